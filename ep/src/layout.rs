//! Where everything lies in an exchange's window, and what its signals mean. Host code and kernels
//! both follow it.
//!
//! Two ranks that communicate have a *ring* of equal slots in each other's windows. Their `n`th
//! *chunk* goes into slot `n % slots`, and its writer then raises [`WRITTEN`] to `n + 1`. A chunk
//! is a [`ChunkHeader`] and then records, each of which starts on a cache line:
//!
//! | Call | A record for each token | Holds |
//! |---|---|---|
//! | Dispatch | that the reader, or a rank below it, has an expert for | Its [`Pick`]s, then its values, and for FP8 their scales |
//! | Combine | that the reader sent, in the same order | The one row, if the writer and those below it had only one; else their weighted sum in `f32` |
//!
//! A *pick* is one of a token's top-k experts. "Below" refers to the tree along which a source's
//! tokens are forwarded, which [`Paths`](crate::backend::Paths) defines.
//!
//! A combine of scalars has an `f32` for each pick that the writer and those below it hold, end to
//! end. Its header counts top-k of them, or fewer at the end, as a record.
//!
//! A GPU's low-latency dispatch carries more of its routing than this, as `ep_ll.cuh` describes.
//!
//! In throughput mode the reader raises [`READ`] to `n + 1` to free the slot. In low-latency mode
//! it need not. Every call is one chunk each way, so a rank that has its peer's chunk `n + 1`
//! knows that its own chunk `n` has been read, and two slots are enough.

use bytemuck::{Pod, Zeroable};
use tenon_cpu_kernels::rows::SCALE_BLOCK;
use tenon_engine::Call;

/// The signal that counts the chunks that its writer has sent.
pub const WRITTEN: usize = 0;
/// The signal that counts the chunks that its writer has finished with.
pub const READ: usize = 1;
/// Added to both signals when their writer drops its exchange, which ends any wait for them.
pub const CLOSED: u64 = 1 << 62;
/// The signals that each writer has.
pub const SIGNALS: usize = 2;
/// Slots, records and a token's values all start at a multiple of this.
pub const LINE: usize = 64;

/// The start of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ChunkHeader {
    /// The call that the writer is in. The reader must be in the same one.
    pub call: Call,
    /// The rank whose tokens the chunk carries, or carries results for.
    pub source: u32,
    /// The round of that rank's tokens.
    pub round: u32,
    /// The number of records.
    pub count: u32,
    /// Padding to a cache line, which is zero.
    pub spare: [u32; 7],
}

const _: () = assert!(size_of::<ChunkHeader>() == LINE);

/// One of a token's top-k experts, once a replica has been chosen.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pick {
    /// The rank that holds the expert.
    pub rank: u16,
    /// The expert's index among that rank's experts, or [`Pick::NO_EXPERT`].
    pub local_expert: u16,
    /// The expert's weight in the token's output.
    pub weight: f32,
}

impl Pick {
    /// The `local_expert` of an id of -1.
    pub const NO_EXPERT: u16 = u16::MAX;

    /// The rank that holds the expert, or `None` for an id of -1.
    #[inline]
    pub fn holder(self) -> Option<usize> {
        (self.local_expert != Self::NO_EXPERT).then_some(self.rank.into())
    }
}

/// One token as dispatch carries it, in bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TokenFormat {
    /// The size of its values.
    pub values: usize,
    /// Where its scales start, if it has any.
    pub scales_at: usize,
    /// Its whole size.
    pub len: usize,
}

impl TokenFormat {
    /// The bytes of its scales.
    #[inline]
    pub fn scales(&self) -> usize {
        self.len - self.scales_at
    }
}

/// The sizes in an exchange's window, in bytes. They are the same on every rank.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    /// The values in a token.
    pub hidden: usize,
    /// The picks of a token.
    pub top_k: usize,
    /// The most records in a chunk. A rank's tokens travel in rounds of so many.
    pub chunk: usize,
    /// Where a token starts in its record.
    pub token_at: usize,
    /// A token in its own element type.
    pub plain: TokenFormat,
    /// A token in FP8.
    pub fp8: TokenFormat,
}

impl Layout {
    /// For sizes that the settings have checked.
    pub(crate) fn new(hidden: usize, top_k: usize, element: usize, chunk: usize) -> Self {
        let (row, scales_at) = (hidden * element, hidden.next_multiple_of(16));
        let len = scales_at + hidden.div_ceil(SCALE_BLOCK) * size_of::<f32>();
        Self {
            hidden,
            top_k,
            chunk,
            token_at: (top_k * size_of::<Pick>()).next_multiple_of(LINE),
            plain: TokenFormat { values: row, scales_at: row, len: row },
            fp8: TokenFormat { values: hidden, scales_at, len },
        }
    }

    /// The form in which tokens travel.
    pub fn token_format(&self, fp8: bool) -> TokenFormat {
        if fp8 { self.fp8 } else { self.plain }
    }

    /// The size of a record of dispatch.
    pub fn record(&self, format: TokenFormat) -> usize {
        self.token_at + format.len.next_multiple_of(LINE)
    }

    /// The size of a record of combine that holds values of `element` bytes.
    pub fn result(&self, element: usize) -> usize {
        (self.hidden * element).next_multiple_of(LINE)
    }

    /// The size of a slot, which holds the longest chunk.
    pub fn slot(&self) -> usize {
        let record = self.record(self.plain).max(self.record(self.fp8));
        size_of::<ChunkHeader>() + self.chunk * record.max(self.result(size_of::<f32>()))
    }
}

/// The two rings that join this rank to a peer, counted in slots.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Ring {
    /// The length of each ring. Zero if the two never communicate.
    pub slots: usize,
    /// Where the peer's chunks start in this rank's window.
    pub recv_start: usize,
    /// Where this rank's chunks start in the peer's.
    pub send_start: usize,
}
