//! Where everything lies in an exchange's window, and what its signals mean. Host code and kernels
//! both follow it.
//!
//! Two ranks that talk have a *ring* of equal slots in each other's windows. Their `n`th *chunk*
//! goes into slot `n % slots`, and its writer then raises [`WRITTEN`] to `n + 1`. A chunk is a
//! [`ChunkHeader`] and then records, each of which starts on a cache line:
//!
//! | Call | A record for each token | Holds |
//! |---|---|---|
//! | Dispatch | that the reader, or a rank behind it, has an expert for | Its [`Pick`]s, then its values, and for FP8 their scales |
//! | Combine | that the reader sent, in the same order | The one row, if the writer and those behind it had only one; else their weighted sum in `f32` |
//!
//! A combine of scalars has an `f32` for each pick that the writer and those behind it hold, end to
//! end. Its header counts top-k of them, or fewer at the end, as a record.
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
    /// What its writer called, which its reader must have called too.
    pub call: Call,
    /// The rank whose tokens it is about.
    pub source: u32,
    /// Which round of them.
    pub round: u32,
    /// The number of records.
    pub count: u32,
    /// Zero.
    pub spare: [u32; 7],
}

const _: () = assert!(size_of::<ChunkHeader>() == LINE);

/// One of a token's top-k experts, once a replica has been chosen.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pick {
    /// The rank that holds it.
    pub rank: u16,
    /// Its place among that rank's experts, or [`Pick::NO_EXPERT`].
    pub place: u16,
    /// Its share of the token's output.
    pub weight: f32,
}

impl Pick {
    /// The `place` of an id of -1.
    pub const NO_EXPERT: u16 = u16::MAX;

    /// The rank that holds it, if it is an expert at all.
    #[inline]
    pub fn holder(self) -> Option<usize> {
        (self.place != Self::NO_EXPERT).then_some(self.rank.into())
    }
}

/// One token as dispatch carries it, in bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TokenFormat {
    /// Its values.
    pub values: usize,
    /// Where its scales start, if it has any.
    pub scales_at: usize,
    /// All of it.
    pub len: usize,
}

impl TokenFormat {
    /// The bytes of its scales.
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
    /// A token as it is.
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
    pub fn form(&self, fp8: bool) -> TokenFormat {
        if fp8 { self.fp8 } else { self.plain }
    }

    /// A record of dispatch.
    pub fn record(&self, form: TokenFormat) -> usize {
        self.token_at + form.len.next_multiple_of(LINE)
    }

    /// A record of combine that holds values of `element` bytes.
    pub fn result(&self, element: usize) -> usize {
        (self.hidden * element).next_multiple_of(LINE)
    }

    /// A slot, which holds the longest chunk.
    pub fn slot(&self) -> usize {
        let record = self.record(self.plain).max(self.record(self.fp8));
        size_of::<ChunkHeader>() + self.chunk * record.max(self.result(size_of::<f32>()))
    }
}

/// The two rings that join this rank to a peer, counted in slots.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Ring {
    /// The length of each. Zero if the two never talk.
    pub slots: usize,
    /// Where the peer's chunks start in this rank's window.
    pub recv_start: usize,
    /// Where this rank's chunks start in the peer's.
    pub send_start: usize,
}
