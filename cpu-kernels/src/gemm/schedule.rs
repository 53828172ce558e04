//! Cuts products into blocks of `Y`, and shares them among threads.
//!
//! Every element of `Y` lies in exactly one block, and a block covers all of `k`, so no sum is split
//! between threads. Blocks are laid end to end on a line, each as long as its [`cost`]. A thread
//! *claims* the next interval of that line, and computes the blocks that start in it. Intervals are
//! long at first, so that threads seldom convert the same rows of `X`, and short at the end, so that
//! they finish together.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::block::Block;
use super::panel::{PANEL, Words};
use super::product::Product;
use super::weights::Order;
use super::{Error, scratch};
use crate::threads;

/// The most rows of `f32` operands in a block, which can have twice as many of `bf16`. With this
/// many, reading `W` again costs little, and a stretch of them stays in the second-level cache.
const MOST_ROWS: usize = 192;

/// The most memory for a block's rows of `X`, unless one strip needs more.
const OPERAND_BYTES: usize = 4 << 20;

/// The most panels in a block of column-major weights. Theirs lie side by side, and memory is read
/// best in long runs. In any other order one panel is such a run, and is a block.
const COLUMN_MAJOR_PANELS: usize = 16;

/// The least [`cost`] that is worth another thread: some tens of microseconds.
const COST_PER_THREAD: usize = 1 << 21;

/// Enough blocks that threads finish at nearly the same time.
const BLOCKS_PER_THREAD: usize = 32;

/// The products of a call, by their numbers. No two share an element of `Y`.
#[derive(Clone, Copy)]
pub(super) struct Products<'a> {
    pub(super) count: usize,
    /// May leave out a product that has no rows.
    pub(super) get: &'a (dyn Fn(usize) -> Option<Product<'a>> + Sync),
}

impl<'a> Products<'a> {
    /// Those whose `Y` has any element.
    fn iter(self) -> impl Iterator<Item = Product<'a>> {
        (0..self.count).filter_map(self.get).filter(|product| product.m > 0 && product.w.n() > 0)
    }
}

/// Computes every product, or none if no thread has the memory for it.
pub(super) fn run(products: Products<'_>) -> Result<(), Error> {
    let (mut total, mut length) = (0, 0);
    for product in products.iter() {
        total +=
            bands(&product).map(|rows| cost(&product, rows.len(), panels(&product))).sum::<usize>();
        length = length.max(scratch_length(&product));
    }
    let threads = (total / COST_PER_THREAD).clamp(1, threads::count());
    let line = Line { total, threads, claimed: AtomicUsize::new(0) };
    let work_here = || scratch::with_own(length, |scratch| line.work(products, scratch));
    // Any thread that gets its scratch memory works until nothing is left, so one success is enough.
    let is_done = AtomicBool::new(false);
    threads::run(threads, &|| _ = is_done.fetch_or(work_here().is_ok(), Relaxed));
    if is_done.into_inner() { Ok(()) } else { work_here() }
}

/// Computes every product on this thread, in `scratch`, which has room for each.
pub(super) fn run_in(products: Products<'_>, scratch: &mut [Words]) {
    Line { total: usize::MAX, threads: 1, claimed: AtomicUsize::new(0) }.work(products, scratch);
}

/// The `Words` of scratch memory for the largest block that the product's weights could have. So a
/// later call that gives them more rows need not allocate.
pub(super) fn scratch_length(product: &Product<'_>) -> usize {
    match product.m == 0 || product.w.n() == 0 {
        true => 0,
        false => product.scratch_length(most_rows(product), most_panels(product)),
    }
}

fn panels(product: &Product<'_>) -> usize {
    product.w.n().div_ceil(PANEL)
}

fn most_panels(product: &Product<'_>) -> usize {
    if product.w.values.order == Order::ColumnMajor { COLUMN_MAJOR_PANELS } else { 1 }
}

fn most_rows(product: &Product<'_>) -> usize {
    let fit = OPERAND_BYTES / size_of::<Words>() / product.operand_room().max(1);
    let kernel = product.w.kernel;
    fit.clamp(kernel.widened.len(), MOST_ROWS * kernel.operand.per_word())
}

/// A product's rows, in *bands* of about one height. The blocks of a band lie side by side.
fn bands(product: &Product<'_>) -> impl Iterator<Item = Range<usize>> + use<> {
    let m = product.m;
    let height = m.div_ceil(m.div_ceil(most_rows(product)));
    (0..m).step_by(height).map(move |start| start..m.min(start + height))
}

/// Roughly the time that some rows and panels take, in products of two numbers.
fn cost(product: &Product<'_>, rows: usize, panels: usize) -> usize {
    /// Fetching a weight takes about as long as multiplying it by this many rows.
    const FETCH: usize = 8;
    panels * PANEL * product.w.k().max(1) * (rows + FETCH)
}

/// The line on which the blocks of a call lie.
struct Line {
    total: usize,
    threads: usize,
    /// The end of the last claim.
    claimed: AtomicUsize,
}

impl Line {
    /// The most that a block of several panels may cost. The smallest claim is a quarter of this.
    fn grain(&self) -> usize {
        (self.total / (self.threads * BLOCKS_PER_THREAD)).max(COST_PER_THREAD / 8)
    }

    fn left(&self) -> usize {
        self.total.saturating_sub(self.claimed.load(Relaxed))
    }

    fn claim(&self) -> Range<usize> {
        let length = match self.threads {
            1 => self.left(),
            threads => (self.left() / (2 * threads)).max(self.grain() / 4),
        };
        let start = self.claimed.fetch_add(length, Relaxed);
        start..start + length
    }

    /// Claims and computes blocks until none is left.
    fn work(&self, products: Products<'_>, scratch: &mut [Words]) {
        let mut worker = Worker { scratch, held: None, loaded: None };
        let (mut claim, mut position) = (self.claim(), 0);

        for product in products.iter() {
            for rows in bands(&product) {
                let (panels, per_panel) = (panels(&product), cost(&product, rows.len(), 1));
                let width = most_panels(&product).min((self.grain() / per_panel).max(1));
                let (band, per_block) = (position, width * per_panel);
                position += panels * per_panel;

                let mut index = claim.start.saturating_sub(band).div_ceil(per_block);
                while index * width < panels {
                    if band + index * per_block < claim.end {
                        let panels = index * width..panels.min((index + 1) * width);
                        worker.advance(Some((band, Block { product, rows: rows.clone(), panels })));
                        index += 1;
                        continue;
                    }
                    // Near the end, claiming ahead could leave another thread with nothing to do.
                    if self.left() < self.threads * per_block {
                        worker.advance(None);
                    }
                    claim = self.claim();
                    index = claim.start.saturating_sub(band).div_ceil(per_block);
                }
            }
        }
        worker.advance(None);
    }
}

/// One thread's progress. It knows a band by the position at which that starts on the line.
struct Worker<'a, 's> {
    scratch: &'s mut [Words],
    /// A block is held back until the next is known, whose weights it prefetches.
    held: Option<(usize, Block<'a>)>,
    /// The band whose rows are in `scratch`.
    loaded: Option<usize>,
}

impl<'a> Worker<'a, '_> {
    /// Computes the block that is held, and holds `next`, which this thread has claimed.
    fn advance(&mut self, next: Option<(usize, Block<'a>)>) {
        if let Some((band, block)) = &self.held {
            if self.loaded.replace(*band) != Some(*band) {
                block.load_rows(self.scratch);
            }
            // SAFETY: a block starts in only one claim, so no other thread has it.
            unsafe { block.compute(next.as_ref().map(|(_, next)| next), self.scratch) };
        }
        self.held = next;
    }
}
