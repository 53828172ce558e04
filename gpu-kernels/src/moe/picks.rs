//! Launching `kernels/experts.cu`, which sorts tokens' picks into rows by expert, and afterwards adds
//! up each token's results.

use tenon_cpu_kernels::{DType, Float};
use tenon_transport_core::{Error, Result};

use super::scratch::Scratch;
use crate::runtime::fault::{self, FaultRecord};
use crate::runtime::layout::Layout;
use crate::{Gpu, GpuSlice, Kernel, KernelSource, Launch, Stream, invalid};

static SOURCE: KernelSource = source!("experts.cu").mirroring(LAYOUTS);
const LAYOUTS: &[Layout] = &[
    layout!(Sort as "tenon::experts::Sort" {
        ids, offsets, sources, rows, fault, picks, top_k, experts, id_bytes,
    }),
    layout!(Sum as "tenon::experts::Sum" { results, rows, weights, output, tokens, top_k, pieces }),
    layout!(SortState as "tenon::experts::SortState" { warp_totals, any_wrong }),
    fault::LAYOUT,
];

const THREADS: u32 = 1024;
/// The sort keeps a word for each expert in shared memory, so a GPU with little of that takes fewer.
const MOST_EXPERTS: usize = 16384;

#[derive(Clone, Copy)]
#[repr(C)]
struct Sort {
    ids: u64,
    offsets: u64,
    sources: u64,
    rows: u64,
    fault: u64,
    picks: u32,
    top_k: u32,
    experts: u32,
    id_bytes: u32,
}

/// Only its size matters to the host.
#[repr(C)]
struct SortState {
    warp_totals: [u32; THREADS as usize / 32],
    any_wrong: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Sum {
    results: u64,
    rows: u64,
    weights: u64,
    output: u64,
    tokens: u32,
    top_k: u32,
    pieces: u32,
}

/// The sizes of a call. Its picks number from 1 to under 2³¹.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub(super) tokens: usize,
    pub(super) top_k: usize,
    pub(super) experts: usize,
}

impl Batch {
    pub(super) fn picks(self) -> usize {
        self.tokens * self.top_k
    }
}

pub(super) struct Picks {
    sort: Kernel,
    sum: Kernel,
    most_experts: usize,
    /// Where the sort reports a wrong id.
    pub(super) fault: FaultRecord,
    /// Each expert's first row, and then the number of rows.
    offsets: Scratch<u32>,
    /// Each row's token.
    sources: Scratch<u32>,
    /// Each pick's row.
    rows: Scratch<u32>,
}

impl Picks {
    pub(super) fn load(gpu: &Gpu, dtype: DType) -> Result<Self> {
        let room = (gpu.shared_memory()? as usize).saturating_sub(size_of::<SortState>());
        Ok(Self {
            most_experts: MOST_EXPERTS.min(room / size_of::<u32>()),
            sort: gpu.kernel(&SOURCE, "experts_sort")?,
            sum: gpu.kernel(&SOURCE, &format!("experts_sum_{dtype}"))?,
            fault: FaultRecord::new(gpu, explain)?,
            offsets: Scratch::new(),
            sources: Scratch::new(),
            rows: Scratch::new(),
        })
    }

    /// Queues the sort of `ids`, and returns the offsets of the experts and the token of each row.
    ///
    /// # Safety
    /// `ids` must be the picks of `batch`, as aligned `i32` or `i64` on the stream's GPU.
    pub(super) unsafe fn sort<I>(
        &mut self,
        stream: &Stream,
        batch: Batch,
        ids: &GpuSlice<I>,
    ) -> Result<(&GpuSlice<u32>, &GpuSlice<u32>)> {
        let (picks, experts, most) = (batch.picks(), batch.experts, self.most_experts);
        if experts > most {
            return Err(invalid(format!(
                "there are {experts} experts, but one GPU takes at most {most}; spread them over \
                 an exchange"
            )));
        }
        self.offsets.reserve(stream, experts + 1)?;
        self.sources.reserve(stream, picks)?;
        self.rows.reserve(stream, picks)?;
        let (offsets, sources) = (self.offsets.first(experts + 1), self.sources.first(picks));
        let parameters = Sort {
            ids: ids.address(),
            offsets: offsets.address(),
            sources: sources.address(),
            rows: self.rows.first(picks).address(),
            fault: self.fault.address(),
            picks: picks as u32,
            top_k: batch.top_k as u32,
            experts: experts as u32,
            id_bytes: size_of::<I>() as u32,
        };
        let shared_bytes = size_of::<SortState>() + experts * size_of::<u32>();
        let launch = Launch::new(1, THREADS).shared_bytes(shared_bytes as u32);
        // SAFETY: the parameters are the kernel's, and it stays within the lists whatever the ids.
        unsafe { self.sort.launch(stream, launch, &parameters) }?;
        Ok((offsets, sources))
    }

    /// Queues the weighted sum of each token's `results`.
    ///
    /// # Safety
    /// `batch` must have just been sorted. `results` and `weights` must have a row and a weight for
    /// each pick, and `output` a row for each token, all on the stream's GPU. Rows must start at
    /// multiples of 16 bytes, and `T` must be the type that this was loaded for.
    pub(super) unsafe fn sum<T: Float>(
        &mut self,
        stream: &Stream,
        batch: Batch,
        results: &GpuSlice<T>,
        weights: &GpuSlice<f32>,
        output: &mut GpuSlice<T>,
    ) -> Result<()> {
        let pieces = output.bytes() / 16;
        let parameters = Sum {
            results: results.address(),
            rows: self.rows.first(batch.picks()).address(),
            weights: weights.address(),
            output: output.address(),
            tokens: batch.tokens as u32,
            top_k: batch.top_k as u32,
            pieces: (pieces / batch.tokens) as u32,
        };
        let blocks = pieces.div_ceil(THREADS as usize).min(stream.multiprocessors() as usize);
        // SAFETY: the parameters are the kernel's, and the sort has left rows that are in `results`.
        unsafe { self.sum.launch(stream, Launch::new(blocks as u32, THREADS), &parameters) }
    }
}

/// Describes the fault that `experts_sort` records.
fn explain([id, token, experts, ..]: [u64; 5]) -> Error {
    invalid(format!(
        "`ids` has {} for token {token}, but there are {experts} experts, and -1 means none; the GPU \
         found that in an earlier `forward`, so correct that call's ids and make it again",
        id.cast_signed()
    ))
}
