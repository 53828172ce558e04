//! Cuts a block's rows into *strips*, each as tall as a tile, and runs the inner loop of each.

use super::code::Code;
use super::kernel::{Decoder, FIRST_STRIP, Kernel, Multiply, Strip, TURN};
use super::panel::{PANEL, Words};
use super::prefetch::{Prefetch, STREAMS};
use super::weights::{Matrices, Order};

/// The most rows whose strips each widen `bf16` for themselves. That takes one instruction, which for
/// a few strips costs less than keeping the result does, since it crowds the first-level cache.
const MOST_DIRECT: usize = 12;

/// Which strips widen the weights.
#[derive(Clone, Copy, PartialEq)]
enum Widening {
    /// Each for itself. All but the last are [`FIRST_STRIP`] rows tall.
    Direct,
    /// The first, for the others.
    First,
    /// None, since the panel's words are operands already, and it is as wide as a tile.
    Needless,
}

/// How some rows, at least one, multiply a stretch of a panel.
pub(super) struct Strips {
    kernel: &'static Kernel,
    decoder: &'static Decoder,
    rows: usize,
    widening: Widening,
    /// The strips that read widened weights: two heights, and the number that have each.
    others: [(usize, usize); 2],
}

impl Strips {
    pub(super) fn new(w: &Matrices<'_>, rows: usize) -> Self {
        let (kernel, code) = (w.kernel, w.values.code);
        let (widening, rest) = match code {
            _ if rows <= FIRST_STRIP => (Widening::Direct, 0),
            _ if code == kernel.operand && kernel.columns == PANEL => (Widening::Needless, rows),
            Code::Bf16 | Code::F32 if rows <= MOST_DIRECT => (Widening::Direct, 0),
            _ => (Widening::First, rows - FIRST_STRIP),
        };
        // Their heights differ by one at most, since a short strip leaves the processor idle.
        let count = rest.div_ceil(kernel.widened.len());
        let (height, taller) = (rest / count.max(1), rest % count.max(1));
        let others = [(height + 1, taller), (height, count - taller)];
        Self { kernel, decoder: kernel.decoder(code), rows, widening, others }
    }

    /// The first row and the height of each direct strip.
    fn direct(&self) -> impl Iterator<Item = (usize, usize)> {
        let rows = self.rows;
        let first = (0..rows.div_ceil(FIRST_STRIP)).map(|index| index * FIRST_STRIP);
        first.map(move |first| (first, FIRST_STRIP.min(rows - first)))
    }

    /// The paces of prefetching while a stretch of `w` is transposed, and while it is multiplied.
    /// Between them they fetch as many bytes as the stretch has, at about one rate.
    pub(super) fn paces(&self, w: &Matrices<'_>) -> [usize; 2] {
        /// Transposing a word takes about as long as this many multiply-adds across a tile. So does
        /// multiplying it by fewer rows than that, since each sum then waits for the last.
        const TRANSPOSING: usize = 6;
        let operands = w.values.code.per_word() / self.kernel.operand.per_word();
        let passes = PANEL / self.kernel.columns;
        let multiplying = operands * (passes * self.rows).max(TRANSPOSING);
        // What each of the cursor's streams has to fetch for one `Words` of weights.
        let (due, transposing) = match (w.values.order, size_of::<Words>() / STREAMS) {
            (Order::Packed, _) => (size_of::<Words>(), 0),
            (_, due) => (due, due * TRANSPOSING / (TRANSPOSING + multiplying)),
        };
        // The ticks for `TURN` words. A strip that widens ticks for each word.
        let others = operands * self.kernel.ticks * (self.others[0].1 + self.others[1].1);
        let direct = |(_, height): (_, usize)| TURN * PANEL / self.decoder.direct[height - 1].1;
        let ticks = match self.widening {
            Widening::Direct => self.direct().map(direct).sum(),
            Widening::First => passes * (TURN + others),
            Widening::Needless => others,
        };
        [transposing, ((due - transposing) * TURN).div_ceil(ticks)]
    }

    /// Multiplies all the rows by the first `columns` of a panel. `all` describes the first row and
    /// column, and its `next_x` is what follows the last.
    ///
    /// # Safety
    ///
    /// The pointers of `all` are valid for those rows.
    pub(super) unsafe fn multiply(&self, all: Strip, columns: usize, prefetch: &mut Prefetch) {
        let Self { kernel, decoder, .. } = *self;
        let end = all.below(self.rows, kernel.operand).x;
        // Returns the strip that lies below those which it has run.
        let mut run = |multiply: Multiply, strip: Strip, height: usize, width: usize| {
            let below = strip.below(strip.repeats * height, kernel.operand);
            let again = if strip.column + width < columns { all.x } else { all.next_x };
            let next_x = if below.x < end { below.x } else { again };
            // SAFETY: the processor has the kernel's instructions, the caller vouches for the rows,
            // and the heights of the strips add up to those.
            unsafe { multiply(&Strip { next_x, ..strip }, prefetch) };
            below
        };
        if self.widening == Widening::Direct {
            for (first, height) in self.direct() {
                let (direct, width) = decoder.direct[height - 1];
                let mut strip = all.below(first, kernel.operand);
                while strip.column < columns {
                    run(direct, strip, height, width);
                    strip.column += width;
                }
            }
            return;
        }
        for column in (0..columns).step_by(kernel.columns) {
            let strip = Strip { column, ..all };
            let mut strip = match self.widening {
                Widening::First => run(decoder.keeping, strip, FIRST_STRIP, kernel.columns),
                // The strips that follow only read these.
                _ => Strip { widened: strip.w.cast_mut(), ..strip },
            };
            for (height, repeats) in self.others.into_iter().filter(|(_, repeats)| *repeats > 0) {
                let widened = kernel.widened[height - 1];
                strip = run(widened, Strip { repeats, ..strip }, height, kernel.columns);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::bf16;
    use crate::gemm::PackedWeights;
    use crate::gemm::ext::WeightsExt;
    use crate::gemm::tests::sample::{Kind, Sample};

    /// A tick asks for two cache lines, so a cursor that went faster would skip some.
    #[test]
    fn prefetching_keeps_up_with_any_number_of_rows_and_skips_nothing() {
        let mut rng = Rng::with_seed(0);
        for kind in Kind::all(&mut rng, 32) {
            let sample = Sample::<bf16>::new(&mut rng, kind, [1, 32, 32]);
            for kernel in Kernel::available::<bf16>() {
                let plain = sample.weights().with_kernel(kernel).unwrap();
                let packed = PackedWeights::new(plain).unwrap();
                for (w, most) in [(plain.matrices, 128 / STREAMS), (packed.weights().matrices, 128)]
                {
                    for rows in 1..100 {
                        let [transposing, multiplying] = Strips::new(&w, rows).paces(&w);
                        let is_right = transposing <= most && (1..=most).contains(&multiplying);
                        assert!(is_right, "{rows} rows of {w:?}: {transposing}, {multiplying}");
                    }
                }
            }
        }
    }
}
