//! Decides how a reduction keeps its partial results, and whether the order of operands is fixed.

use tenon_cpu_kernels::{DType, Op, Reducer, Unsupported};

/// Up to this size, partial results cross between nodes as `f32`. Rounding them to 16 bits would
/// save too little time to be worth the lost precision.
const MAX_UNPACKED_BYTES: usize = 4 << 10;

/// How a plan stores and sends the partial results of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Partials {
    /// Keeps them in the element type.
    Native,
    /// Keeps and sends them as `f32`, so that a 16-bit result is rounded once.
    Wide,
    /// Like `Wide`, except that a hierarchical plan rounds each node's partial result to 16 bits
    /// before it crosses the network.
    Packed,
}

/// How a built-in reduction is carried out.
#[derive(Clone, Copy, Debug)]
pub struct Numerics {
    /// The kernels that combine its elements on the host.
    pub reducer: Reducer,
    /// Whether it must see all operands at once, in the order of the ranks.
    pub ordered: bool,
    /// How it keeps its partial results.
    pub partials: Partials,
}

impl Numerics {
    /// The numerics of `op` on `bytes` bytes and `ranks` ranks, under the settings `accumulate` and
    /// `deterministic`.
    ///
    /// # Errors
    /// If `op` is not defined on `dtype`.
    #[inline]
    pub fn of(
        dtype: DType,
        op: Op,
        (bytes, ranks): (usize, usize),
        accumulate_f32: bool,
        deterministic: bool,
    ) -> Result<Self, Unsupported> {
        let reducer = Reducer::new(dtype, op)?;
        let reducer = if accumulate_f32 { reducer.widened() } else { reducer };
        let rounds = matches!(dtype, DType::F32 | DType::F64 | DType::F16 | DType::Bf16)
            && matches!(op, Op::Sum | Op::Product | Op::Average);
        // Two ranks take one step, which rounds only once, unless a division follows it.
        let steps = ranks.saturating_sub(1) + usize::from(op == Op::Average);
        let partials = match reducer.merges() && steps > 1 {
            false => Partials::Native,
            true if reducer.packs() && bytes > MAX_UNPACKED_BYTES => Partials::Packed,
            true => Partials::Wide,
        };
        Ok(Self { reducer, ordered: reducer.needs_fold() || (rounds && deterministic), partials })
    }
}
