//! The copies and reductions of collectives, on a stream of Tenon's own.

use tenon_collectives::device::{Fold, Merge, Queue};
use tenon_cpu_kernels::Form;
use tenon_plans::MAX_MERGE_OPERANDS;
use tenon_transport_core::Result;

use crate::runtime::Event;
use crate::{Kernel, Launch, Stream, invalid};

/// These and the structs below mirror `reduce.cu`.
const THREADS: u32 = 256;
const RUNS: usize = 4;
/// Enough blocks on each multiprocessor to hide the latency of memory.
const BLOCKS_EACH: u32 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
struct Run {
    first: u64,
    stride: u64,
    count: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    runs: [Run; RUNS],
    into: u64,
    count: u64,
    wide: u64,
    op: u32,
    divisor: u32,
    widened: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Stored {
    address: u64,
    form: u32,
    ranks: u32,
}

impl From<(u64, Form)> for Stored {
    fn from((address, form): (u64, Form)) -> Self {
        let (form, ranks) = match form {
            Form::Element => (0, 0),
            Form::Wide => (1, 0),
            Form::Packed(ranks) => (2, ranks),
        };
        Self { address, form, ranks }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct MergeParameters {
    operands: [Stored; MAX_MERGE_OPERANDS],
    into: Stored,
    count: u64,
    wide: u64,
    operand_count: u32,
    op: u32,
    ranks: u32,
}

/// The kernels for one element type.
pub(super) struct Reducer {
    pub(super) kernel: Kernel,
    /// Only for 16-bit floats.
    pub(super) merge: Option<Kernel>,
    pub(super) size: usize,
}

/// One user's share of a stream.
pub(super) struct CudaQueue {
    stream: Stream,
    /// After its latest work.
    end: Event,
}

impl CudaQueue {
    pub(super) fn new(stream: Stream) -> Result<Self> {
        Ok(Self { end: Event::new(stream.gpu())?, stream })
    }

    /// A launch for a kernel whose threads have so many `items` to share.
    fn launch_for(&self, items: usize) -> Launch {
        let most = BLOCKS_EACH * self.stream.gpu().multiprocessors();
        Launch::new(items.div_ceil(THREADS as usize).min(most as usize) as u32, THREADS)
    }
}

// SAFETY: the event follows each piece of work, and dropping waits for the whole stream.
unsafe impl Queue for CudaQueue {
    unsafe fn copy(&mut self, into: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise. Addresses are unified, so they tell the driver the direction.
        unsafe { call!(cuMemcpyAsync(into, from, len, self.stream.bind()?.raw())) }?;
        self.end.record(&self.stream)
    }

    unsafe fn fold(&mut self, fold: &Fold<'_>) -> Result<()> {
        let &Fold { routine, op, widened, divisor, operands, into, len } = fold;
        let reducer = routine.downcast_ref::<Reducer>().zip(runs(operands));
        let (Reducer { kernel, size, .. }, runs) =
            reducer.ok_or_else(|| invalid("the GPU has no kernel for this plan's reduction"))?;
        let is_aligned = operands.iter().chain([&into]).all(|address| address.is_multiple_of(16));
        let (count, packs) = (len / size, if is_aligned { len / 16 } else { 0 });
        let wide = packs * 16 / size;
        let parameters = Parameters {
            runs,
            into,
            count: count as u64,
            wide: wide as u64,
            op: op as u32,
            divisor: divisor.unwrap_or(0) as u32,
            widened: widened.into(),
        };
        let launch = self.launch_for(packs.max(count - wide));
        // SAFETY: the kernel touches `len` bytes of each range, for which the caller vouches.
        unsafe { kernel.launch(&self.stream, launch, &parameters) }?;
        self.end.record(&self.stream)
    }

    unsafe fn merge(&mut self, merge: &Merge<'_>) -> Result<()> {
        let &Merge { routine, op, ranks, operands, into, count } = merge;
        let kernel = routine.downcast_ref::<Reducer>().and_then(|reducer| reducer.merge.as_ref());
        let kernel = kernel
            .filter(|_| (1..=MAX_MERGE_OPERANDS).contains(&operands.len()))
            .ok_or_else(|| invalid("the GPU has no kernel for this plan's reduction"))?;
        let is_aligned = operands.iter().chain([&into]).all(|range| range.0.is_multiple_of(16));
        let packs = if is_aligned { count / 8 } else { 0 };
        let stored = |index| operands.get(index).copied().map(Stored::from).unwrap_or_default();
        let parameters = MergeParameters {
            operands: std::array::from_fn(stored),
            into: into.into(),
            count: count as u64,
            wide: 8 * packs as u64,
            operand_count: operands.len() as u32,
            op: op as u32,
            ranks: ranks as u32,
        };
        let launch = self.launch_for(packs.max(count - 8 * packs));
        // SAFETY: the kernel touches `count` elements of each range, for which the caller vouches.
        unsafe { kernel.launch(&self.stream, launch, &parameters) }?;
        self.end.record(&self.stream)
    }

    fn is_idle(&mut self) -> Result<bool> {
        self.end.is_done()
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        // After an error the context is dead, and nothing is running either.
        let _ = self.stream.synchronize();
    }
}

/// Describes `operands` as evenly spaced runs. A plan's lie in at most three however many ranks
/// there are: in scratch memory, before and after this rank's own.
fn runs(operands: &[u64]) -> Option<[Run; RUNS]> {
    let (mut runs, mut rest) = ([Run::default(); RUNS], operands);
    for run in &mut runs {
        let Some(&first) = rest.first() else { break };
        let stride = rest.get(1).map_or(0, |second| second.wrapping_sub(first));
        let count =
            1 + rest.windows(2).take_while(|pair| pair[1].wrapping_sub(pair[0]) == stride).count();
        (*run, rest) = (Run { first, stride, count: count as u64 }, &rest[count..]);
    }
    (rest.is_empty() && !operands.is_empty()).then_some(runs)
}

#[cfg(test)]
mod tests {
    use tenon_plans::{Algorithm, Area, Cluster, Collective, Partials, Plan, PlanSpec, Step};

    use super::*;

    #[test]
    fn the_operands_of_every_ranks_fold_fit_the_kernels_runs() {
        let (collective, algorithm) = (Collective::AllReduce, Algorithm::Pairwise);
        let plan_spec =
            PlanSpec { collective, algorithm, root: 0, in_place: true, partials: Partials::Native };
        for (size, rank) in [1, 2, 3, 5, 100].into_iter().flat_map(|n| (0..n).map(move |r| (n, r)))
        {
            let plan = Plan::new(plan_spec, &Cluster::new(0..size), rank);
            let fold = plan.steps.iter().find(|step| matches!(step, Step::Fold { .. }));
            let Some(Step::Fold { operands, .. }) = fold else { panic!("no fold in {plan:?}") };
            let start = |area| if area == Area::Scratch { 1 << 40 } else { 1 << 30 };
            let operands: Vec<_> =
                operands.iter().map(|r| start(r.area) + 4096 * r.cell as u64).collect();
            let expand = |run: Run| {
                (0..run.count).map(move |n| run.first.wrapping_add(n.wrapping_mul(run.stride)))
            };
            assert!(runs(&operands).unwrap().into_iter().flat_map(expand).eq(operands));
        }
    }
}
