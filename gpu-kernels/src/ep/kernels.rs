//! The kernels of an exchange, and the sizes of their launches. No size depends on data in device
//! memory, so launching never waits for the GPU.

use tenon_cpu_kernels::DType;
use tenon_ep::backend::ExchangePlan;
use tenon_transport_core::Result;

use super::step::Step;
use crate::{Channel, Kernel, KernelSource, Launch, Stream, invalid};

static CHUNKS: KernelSource = source!("ep_chunks.cu");
static ROUTE: KernelSource = source!("ep_route.cu");
static SCATTER: KernelSource = source!("ep_scatter.cu");
static GATHER: KernelSource = source!("ep_gather.cu");

const WARP: u32 = 32;
/// The warps of a block that moves data, and the most such blocks for each multiprocessor.
const WARPS: u32 = 4;
const BLOCKS: u32 = 64;
/// The bytes of a token that a warp moves: in dispatch, in FP8, and in combine.
const PLAIN_PART: usize = 2048;
const FP8_PART: usize = 1024;
const RESULT_PART: usize = 512;
/// `KEYS` of `ep_route.cu`, which sets the size of its shared memory.
const KEYS: u32 = 256;

#[derive(Debug)]
pub(super) struct Kernels {
    pub(super) stream: Stream,
    wait: Kernel,
    send: Kernel,
    close: Kernel,
    count: Kernel,
    route: Kernel,
    arrange: Kernel,
    pad: Kernel,
    scatter: Kernel,
    scatter_fp8: Kernel,
    gather: Kernel,
    /// The bytes of a row of results.
    result: usize,
}

impl Kernels {
    /// Fails if `plan` is too large for the kernels.
    pub(super) fn check_size(plan: &ExchangePlan) -> Result<()> {
        let (layout, result) = (plan.layout, plan.layout.plain.values);
        // Kernels count a step's parts, and the cache lines of a chunk, in 32 bits.
        let parts = plan.paths.size() * layout.chunk * result.div_ceil(RESULT_PART);
        if parts.max(layout.slot() / 64).max(plan.max_rows) > i32::MAX as usize {
            return Err(invalid(
                "that is too many tokens for a GPU; lower `max_tokens` or `chunk`",
            ));
        }
        Ok(())
    }

    pub(super) fn load(
        stream: &Stream,
        channel: &Channel,
        plan: &ExchangePlan,
        dtype: DType,
    ) -> Result<Self> {
        let (gpu, result) = (stream.gpu(), plan.layout.plain.values);
        Ok(Self {
            stream: stream.clone(),
            wait: channel.kernel(&CHUNKS, "ep_wait")?,
            send: channel.kernel(&CHUNKS, "ep_send")?,
            close: channel.kernel(&CHUNKS, "ep_close")?,
            count: gpu.kernel(&ROUTE, "ep_count")?,
            route: gpu.kernel(&ROUTE, "ep_route")?,
            arrange: gpu.kernel(&ROUTE, "ep_arrange")?,
            pad: gpu.kernel(&SCATTER, "ep_pad")?,
            scatter: gpu.kernel(&SCATTER, "ep_scatter")?,
            scatter_fp8: gpu.kernel(&SCATTER, &format!("ep_scatter_fp8_{dtype}"))?,
            gather: gpu.kernel(&GATHER, &format!("ep_gather_{dtype}"))?,
            result,
        })
    }

    /// Waits for the step's incoming chunks and, in throughput mode, for free slots.
    pub(super) fn wait(&self, step: &Step) -> Result<()> {
        let links = step.incoming.len().max(step.outgoing.len() * step.fixed.is_pipelined);
        self.in_one_block(&self.wait, links, step)
    }

    /// Sends the step's chunks and, in throughput mode, frees the slots of those that it has read.
    pub(super) fn send(&self, step: &Step) -> Result<()> {
        let threads =
            (step.outgoing.len() * WARP).max(step.incoming.len() * step.fixed.is_pipelined);
        self.in_one_block(&self.send, threads, step)
    }

    pub(super) fn close(&self, step: &Step) -> Result<()> {
        self.in_one_block(&self.close, step.fixed.ranks - 1, step)
    }

    pub(super) fn count(&self, step: &Step) -> Result<()> {
        let (picks, threads) = (step.tokens * step.fixed.top_k, WARPS * WARP);
        self.launch(&self.count, Launch::new(picks.div_ceil(threads), threads), step)
    }

    pub(super) fn route(&self, step: &Step) -> Result<()> {
        let threads = (step.depth * step.fixed.top_k).max(step.fixed.local_experts);
        self.launch(&self.route, route_launch(step.positions.len(), threads), step)
    }

    pub(super) fn arrange(&self, step: &Step) -> Result<()> {
        self.launch(&self.arrange, route_launch(1, step.fixed.local_experts), step)
    }

    pub(super) fn pad(&self, step: &Step) -> Result<()> {
        self.in_warps(&self.pad, step.fixed.local_experts * (step.fixed.alignment - 1), step)
    }

    pub(super) fn scatter(&self, step: &Step) -> Result<()> {
        match step.scales {
            0 => self.in_parts(&self.scatter, step.values.div_ceil(PLAIN_PART), step),
            _ => self.in_parts(&self.scatter_fp8, step.values.div_ceil(FP8_PART), step),
        }
    }

    pub(super) fn gather(&self, step: &Step) -> Result<()> {
        self.in_parts(&self.gather, self.result.div_ceil(RESULT_PART), step)
    }

    fn in_one_block(&self, kernel: &Kernel, threads: u32, step: &Step) -> Result<()> {
        let (blocks, threads) = (threads.min(1), threads.next_multiple_of(WARP).min(256));
        self.launch(kernel, Launch::new(blocks, threads), step)
    }

    fn in_parts(&self, kernel: &Kernel, parts: usize, step: &Step) -> Result<()> {
        self.in_warps(kernel, step.positions.len() * step.depth * parts as u32, step)
    }

    fn in_warps(&self, kernel: &Kernel, warps: u32, step: &Step) -> Result<()> {
        let blocks = warps.div_ceil(WARPS).min(BLOCKS * self.stream.gpu().multiprocessors());
        self.launch(kernel, Launch::new(blocks, WARPS * WARP), step)
    }

    fn launch(&self, kernel: &Kernel, launch: Launch, step: &Step) -> Result<()> {
        // SAFETY: every kernel takes a `Step`. The back end fills it with the exchange's own memory,
        // and with arguments whose lengths and GPU have been checked, and freeing either waits.
        unsafe { kernel.launch(&self.stream, launch, step) }
    }
}

/// A launch of `ep_route.cu`, with up to as many `threads` as can be used.
fn route_launch(blocks: u32, threads: u32) -> Launch {
    let warps = threads.div_ceil(WARP).clamp(1, 32);
    Launch { blocks, threads: warps * WARP, shared_bytes: 4 * (1 + KEYS + warps * KEYS) }
}
