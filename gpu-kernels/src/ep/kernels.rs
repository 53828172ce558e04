//! The kernels of an exchange, and the sizes of their launches. No size depends on data in device
//! memory, so launching never waits for the GPU.
//!
//! A GPU may put each block on a multiprocessor of its own. So a stream's cap on multiprocessors is
//! a cap on blocks, and every kernel loops over its work.

use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_cpu_kernels::DType;
use tenon_ep::backend::ExchangePlan;
use tenon_transport_core::Result;

use super::sizes::{BATCH, PIECE, SPILLED_BLOCKS, Sizes};
use super::step::{BlockScratch, IS_LOCAL, LAYOUTS, LOW_LATENCY_LAYOUTS, Step};
use crate::{Channel, Kernel, KernelSource, Launch, Stream, Vendor};

// Every exchange loads the first, so it checks the structs that all the others share.
static CHUNKS: KernelSource = source!("ep_chunks.cu").mirroring(LAYOUTS);
static ROUTE: KernelSource = source!("ep_route.cu");
static SCATTER: KernelSource = source!("ep_scatter.cu");
static GATHER: KernelSource = source!("ep_gather.cu");
static SEND: KernelSource = source!("ep_ll_send.cu").mirroring(LOW_LATENCY_LAYOUTS);
static RECEIVE: KernelSource = source!("ep_ll_receive.cu");

/// The most threads of a block that moves data, and of one that routes.
const MOST_THREADS: u32 = 512;
const MOST_ROUTING_THREADS: u32 = 1024;
/// With no cap, such blocks have so many warps, and there are at most so many blocks for each
/// multiprocessor.
const WARPS: u32 = 4;
const BLOCKS: u32 = 64;
/// `KEYS` of `ep_route.cu`, which sets the size of its shared memory.
const KEYS: u32 = 256;
const SCRATCH_BYTES: u32 = size_of::<BlockScratch>() as u32;

/// The kernels that both modes use.
#[derive(Debug)]
pub(super) struct CommonKernels {
    close: Kernel,
    gather: Kernel,
    /// The parts of a row of results.
    result_parts: u32,
}

impl CommonKernels {
    pub(super) fn load(
        channel: &Channel,
        plan: &ExchangePlan,
        stream: &Stream,
        dtype: DType,
    ) -> Result<Self> {
        Ok(Self {
            close: channel.kernel(&CHUNKS, "ep_close")?,
            gather: stream.gpu().kernel(&GATHER, &format!("ep_gather_{dtype}"))?,
            result_parts: result_parts(stream, plan),
        })
    }

    pub(super) fn close(&self, stream: &Stream, step: &Step) -> Result<()> {
        launch(&self.close, stream, one_block(stream, step.fixed.ranks - 1), step)
    }

    pub(super) fn gather(&self, stream: &Stream, step: &Step) -> Result<()> {
        launch(&self.gather, stream, in_parts(stream, step, self.result_parts), step)
    }
}

/// The other kernels of throughput mode.
#[derive(Debug)]
pub(super) struct ThroughputKernels {
    wait: Kernel,
    send: Kernel,
    count: Kernel,
    route: Kernel,
    arrange: Kernel,
    pad: Kernel,
    scatter: Kernel,
    scatter_fp8: Kernel,
}

impl ThroughputKernels {
    pub(super) fn load(channel: &Channel, stream: &Stream, dtype: DType) -> Result<Self> {
        let gpu = stream.gpu();
        Ok(Self {
            wait: channel.kernel(&CHUNKS, "ep_wait")?,
            send: channel.kernel(&CHUNKS, "ep_send")?,
            count: gpu.kernel(&ROUTE, "ep_count")?,
            route: gpu.kernel(&ROUTE, "ep_route")?,
            arrange: gpu.kernel(&ROUTE, "ep_arrange")?,
            pad: gpu.kernel(&SCATTER, "ep_pad")?,
            scatter: gpu.kernel(&SCATTER, "ep_scatter")?,
            scatter_fp8: gpu.kernel(&SCATTER, &format!("ep_scatter_fp8_{dtype}"))?,
        })
    }

    /// Waits for the step's incoming chunks, and for free slots.
    pub(super) fn wait(&self, stream: &Stream, step: &Step) -> Result<()> {
        launch(
            &self.wait,
            stream,
            one_block(stream, step.incoming.len().max(step.outgoing.len())),
            step,
        )
    }

    /// Sends the step's chunks, and frees the slots of those that it has read.
    pub(super) fn send(&self, stream: &Stream, step: &Step) -> Result<()> {
        let threads = (step.outgoing.len() * lanes(stream)).max(step.incoming.len());
        launch(&self.send, stream, one_block(stream, threads), step)
    }

    pub(super) fn count(&self, stream: &Stream, step: &Step) -> Result<()> {
        let warps = (step.tokens * step.fixed.top_k).div_ceil(lanes(stream));
        launch(&self.count, stream, in_warps(stream, warps), step)
    }

    pub(super) fn route(&self, stream: &Stream, step: &Step) -> Result<()> {
        let threads = (step.depth * step.fixed.top_k).max(step.fixed.local_experts);
        let blocks = step.positions.len().min(stream.multiprocessors());
        launch(&self.route, stream, routing(stream, blocks, threads), step)
    }

    pub(super) fn arrange(&self, stream: &Stream, step: &Step) -> Result<()> {
        launch(&self.arrange, stream, routing(stream, 1, step.fixed.local_experts), step)
    }

    pub(super) fn pad(&self, stream: &Stream, step: &Step) -> Result<()> {
        launch(&self.pad, stream, in_warps(stream, most_padding(step)), step)
    }

    pub(super) fn scatter(&self, stream: &Stream, step: &Step) -> Result<()> {
        let (kernel, pieces) =
            if step.scales == 0 { (&self.scatter, 4) } else { (&self.scatter_fp8, 2) };
        launch(kernel, stream, in_parts(stream, step, token_parts(stream, step, pieces)), step)
    }
}

/// The other kernels of low-latency mode. Each runs at most one block on a multiprocessor.
#[derive(Debug)]
pub(super) struct LowLatencyKernels {
    send_tokens: Kernel,
    receive_tokens: Kernel,
    send_results: Kernel,
    receive_results: Kernel,
    sizes: Sizes,
    result_parts: u32,
    /// The fewest tokens or records that a block of a send kernel takes. They are one put, so
    /// across a network there are several.
    least_share: u32,
}

impl LowLatencyKernels {
    pub(super) fn load(
        channel: &Channel,
        plan: &ExchangePlan,
        stream: &Stream,
        sizes: Sizes,
        group: &Group,
    ) -> Result<Self> {
        let gpu = stream.gpu();
        Ok(Self {
            send_tokens: channel.kernel(&SEND, "ep_ll_send_tokens")?,
            receive_tokens: gpu.kernel(&RECEIVE, "ep_ll_receive_tokens")?,
            send_results: channel.kernel(&SEND, "ep_ll_send_results")?,
            receive_results: gpu.kernel(&RECEIVE, "ep_ll_receive_results")?,
            sizes,
            result_parts: result_parts(stream, plan),
            least_share: if group.cluster().nodes().len() > 1 { BATCH as u32 } else { 1 },
        })
    }

    pub(super) fn send_tokens(&self, stream: &Stream, step: &Step) -> Result<()> {
        let most = self.with_workspaces(stream.multiprocessors());
        let share = step.tokens.div_ceil(most).max(self.least_share);
        let padding = if step.tasks & IS_LOCAL == 0 { 0 } else { most_padding(step) };
        let blocks =
            step.tokens.div_ceil(share).max(padding.div_ceil(most_warps(stream))).clamp(1, most);
        // Every block also has a thread for each pick, and for each count.
        let parts = share * token_parts(stream, step, if step.scales == 0 { 2 } else { 1 });
        let threads = (step.tokens * step.fixed.top_k).max(counts(step));
        let warps = parts.max(padding).max(threads.div_ceil(lanes(stream)));
        let size = resident(stream, blocks, warps, self.sizes.shared() as u32);
        launch(&self.send_tokens, stream, size, &Step { share, ..*step })
    }

    pub(super) fn receive_tokens(&self, stream: &Stream, step: &Step) -> Result<()> {
        let parts = step.fixed.ranks * step.fixed.chunk * token_parts(stream, step, 4);
        let work = parts.max(most_padding(step));
        let blocks = work.div_ceil(WARPS).min(self.with_workspaces(most_waiting(stream)));
        let warps = work.div_ceil(blocks).max(counts(step).div_ceil(lanes(stream)));
        launch(
            &self.receive_tokens,
            stream,
            resident(stream, blocks, warps, self.sizes.shared() as u32),
            step,
        )
    }

    pub(super) fn send_results(&self, stream: &Stream, step: &Step) -> Result<()> {
        let share = self.least_share;
        let shares = step.positions.len() * step.fixed.chunk.div_ceil(share);
        let blocks = shares.min(stream.multiprocessors());
        let size = resident(stream, blocks, share * self.result_parts, SCRATCH_BYTES);
        launch(&self.send_results, stream, size, &Step { share, ..*step })
    }

    pub(super) fn receive_results(&self, stream: &Stream, step: &Step) -> Result<()> {
        let parts = step.tokens * self.result_parts;
        let blocks = parts.div_ceil(WARPS).clamp(1, most_waiting(stream));
        let warps = parts.div_ceil(blocks).max(step.incoming.len().div_ceil(lanes(stream)));
        launch(&self.receive_results, stream, resident(stream, blocks, warps, SCRATCH_BYTES), step)
    }

    /// As many of `blocks` as can have a workspace.
    fn with_workspaces(&self, blocks: u32) -> u32 {
        if self.sizes.spills() { blocks.min(SPILLED_BLOCKS as u32) } else { blocks }
    }
}

fn launch(kernel: &Kernel, stream: &Stream, size: Launch, step: &Step) -> Result<()> {
    // SAFETY: every kernel takes a `Step`. The back end fills it with the exchange's own memory,
    // and with arguments whose lengths and GPU have been checked, and freeing either waits.
    unsafe { kernel.launch(stream, size, step) }
}

/// The threads of a warp.
fn lanes(stream: &Stream) -> u32 {
    stream.gpu().lanes()
}

/// The most warps of a block that moves data.
fn most_warps(stream: &Stream) -> u32 {
    MOST_THREADS / lanes(stream)
}

/// The parts of a token in a dispatch, if each has so many 16-byte `pieces` for each lane.
fn token_parts(stream: &Stream, step: &Step, pieces: usize) -> u32 {
    step.values.div_ceil(pieces * PIECE * lanes(stream) as usize) as u32
}

fn result_parts(stream: &Stream, plan: &ExchangePlan) -> u32 {
    plan.layout.plain.values.div_ceil(PIECE * lanes(stream) as usize) as u32
}

/// The length of a table of counts.
fn counts(step: &Step) -> u32 {
    step.fixed.ranks * step.fixed.counts_stride
}

/// The most rows of padding.
fn most_padding(step: &Step) -> u32 {
    step.fixed.local_experts * (step.fixed.alignment - 1)
}

/// The most blocks of a kernel that waits for peers. It leaves some multiprocessors free, since the
/// peers may in turn be waiting for a kernel on another of this rank's streams.
fn most_waiting(stream: &Stream) -> u32 {
    let all = stream.gpu().multiprocessors();
    let free = match stream.gpu().vendor() {
        Vendor::Nvidia => 1,
        // Blocks are dealt in turn to up to 32 shader engines, and wait for room on the one that
        // they were dealt to. So each of those needs a free compute unit.
        Vendor::Amd => all.div_ceil(8),
    };
    stream.multiprocessors().min(all - free).max(1)
}

/// One block of up to so many `threads`, or none for no threads.
fn one_block(stream: &Stream, threads: u32) -> Launch {
    Launch::new(threads.min(1), threads.next_multiple_of(lanes(stream)).min(256))
}

/// A low-latency kernel's `blocks`, each with up to so many `warps`.
fn resident(stream: &Stream, blocks: u32, warps: u32, shared_bytes: u32) -> Launch {
    Launch::new(blocks, warps.clamp(1, most_warps(stream)) * lanes(stream))
        .shared_bytes(shared_bytes)
}

/// A warp for each of the `parts` of each token of the step, as far as the stream allows.
fn in_parts(stream: &Stream, step: &Step, parts: u32) -> Launch {
    in_warps(stream, step.positions.len() * step.depth * parts)
}

/// Up to so many `warps`: in small blocks, which balance the load best, unless there is a cap.
fn in_warps(stream: &Stream, warps: u32) -> Launch {
    let (allowed, all) = (stream.multiprocessors(), stream.gpu().multiprocessors());
    let (most, of_block) =
        if allowed < all { (allowed, most_warps(stream)) } else { (BLOCKS * all, WARPS) };
    Launch::new(warps.div_ceil(of_block).min(most), of_block * lanes(stream))
}

/// A launch of `ep_route.cu`, with up to as many `threads` as can be used.
fn routing(stream: &Stream, blocks: u32, threads: u32) -> Launch {
    let warps = threads.div_ceil(lanes(stream)).clamp(1, MOST_ROUTING_THREADS / lanes(stream));
    Launch::new(blocks, warps * lanes(stream))
        .shared_bytes(SCRATCH_BYTES + 4 * (KEYS + warps * KEYS))
}
