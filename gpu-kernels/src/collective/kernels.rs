//! Works out the parameters of a call's kernel, and launches it.

use tenon_collectives::device::{Blocks, DeviceCollective, Extent};
use tenon_engine::Call;
use tenon_plans::{Algorithm, Collective, Partials};
use tenon_transport_core::Result;

use super::parameters::{
    Arithmetic, Attempt, Buffer, DirectCall, Half, MessageCall, OFFSETS, Offsets, Operand,
    PlanCall, SOURCE, Shared, Shot, THREADS,
};
use super::program::Loaded;
use super::rings::Rings;
use crate::{Channel, Kernel, Launch, Stream};

/// A call's parameters, but for what depends on the sequence and the launch.
pub(super) enum Job {
    Direct(DirectCall),
    /// With the offsets of its uneven blocks, if it has such.
    Plan(PlanCall, Vec<u64>),
    Message(Half),
}

impl Job {
    /// A one-shot or two-shot collective on the group rank `rank`.
    pub(super) fn direct(
        call: Call,
        collective: &DeviceCollective,
        arithmetic: Arithmetic,
        (rings, rank): (&Rings, usize),
    ) -> Self {
        let (ranks, len) = (arithmetic.ranks as usize, collective.len);
        let (input, output) = (collective.input.address, collective.output.address);
        let is_split = collective.plan_spec.algorithm == Algorithm::DirectSplit;
        let block_bytes = if is_split { len.div_ceil(ranks).next_multiple_of(16) } else { len };
        let (stride, own) = (block_bytes as u64, (rank * block_bytes) as u64);
        let (own_input, own_output) = (input.wrapping_add(own), output.wrapping_add(own));
        let shot = |[from, from_stride]: [u64; 2], [into, into_stride]: [u64; 2], reduces: bool| {
            Shot { from, from_stride, into, into_stride, reduces: reduces.into() }
        };
        let first = match collective.plan_spec.collective {
            Collective::AllReduce if !is_split => shot([input, 0], [output, 0], true),
            Collective::AllGather => shot([own_input, 0], [output, stride], false),
            Collective::AllToAll => shot([input, stride], [output, stride], false),
            _ => shot([input, stride], [own_output, 0], true),
        };
        let width = rings.width(block_bytes, false);
        Self::Direct(DirectCall {
            attempt: attempt(call, rings.workers_for(block_bytes.div_ceil(width))),
            arithmetic,
            first,
            second: shot([own_output, 0], [output, stride], false),
            block_bytes: stride,
            total: if is_split { len as u64 } else { u64::MAX },
            shots: if is_split { 2 } else { 1 },
            width: width as u32,
        })
    }

    /// A collective by its plan.
    pub(super) fn plan(
        call: Call,
        collective: &DeviceCollective,
        arithmetic: Arithmetic,
        (rings, loaded): (&Rings, Loaded),
    ) -> Self {
        let DeviceCollective { plan_spec, cut, len, ref input, ref output, .. } = *collective;
        let widens = plan_spec.partials != Partials::Native;
        let (segments, largest) = match cut.stripes {
            0 => (1, len),
            stripes => {
                let cell = len.min(stripes * cut.block_bytes).div_ceil(stripes);
                (cut.segments, cell.next_multiple_of(cut.unit).min(cut.block_bytes))
            }
        };
        let width = match plan_spec.collective {
            // No rank knows the others' counts, so the width cannot depend on them.
            Collective::AllToAll if !output.offsets.is_empty() => rings.widest(widens),
            _ => rings.width(segments * largest, widens),
        };
        let slices_per_segment = largest.div_ceil(width).max(1);
        let slices = segments * slices_per_segment;
        let mut offsets = Vec::new();
        let mut buffer = |blocks: &Blocks| {
            let at = loaded.offsets + size_of_val(&offsets[..]) as u64;
            offsets.extend(blocks.offsets.iter().map(|&offset| offset as u64));
            Buffer {
                address: blocks.address,
                offsets: if blocks.offsets.is_empty() { 0 } else { at },
            }
        };
        let parameters = PlanCall {
            attempt: attempt(call, rings.workers_for(slices)),
            arithmetic,
            program: loaded.program,
            input: buffer(input),
            output: buffer(output),
            scratch: loaded.scratch,
            len: len as u64,
            block_bytes: cut.block_bytes as u64,
            stripes: cut.stripes as u32,
            unit: cut.unit as u32,
            slices: slices as u64,
            slices_per_segment: slices_per_segment as u64,
            width: width as u32,
        };
        Self::Plan(parameters, offsets)
    }
}

fn attempt(call: Call, workers: usize) -> Attempt {
    Attempt { call, workers: workers as u32, ..Attempt::default() }
}

/// A send to, or a receive from, the rank `peer` of a channel.
pub(super) fn half(call: Call, rings: &Rings, (peer, sends): (usize, bool), bytes: Extent) -> Half {
    let width = rings.width(bytes.bytes, false);
    Half {
        attempt: attempt(call, bytes.bytes.div_ceil(width).clamp(1, rings.workers)),
        address: bytes.address,
        bytes: bytes.bytes as u64,
        width: width as u32,
        peer: peer as u32,
        sends: sends.into(),
        blocks: 0,
    }
}

/// The kernels of `collective.cu`, loaded for one channel.
pub(super) struct Kernels {
    direct: Kernel,
    plan: Kernel,
    offsets: Kernel,
    message: Kernel,
    shared_bytes: u32,
}

impl Kernels {
    pub(super) fn load(channel: &Channel, ranks: usize) -> Result<Self> {
        let operands = ranks.max(tenon_plans::MAX_MERGE_OPERANDS);
        Ok(Self {
            direct: channel.kernel(&SOURCE, "collective_direct")?,
            plan: channel.kernel(&SOURCE, "collective_plan")?,
            offsets: channel.kernel(&SOURCE, "collective_offsets")?,
            message: channel.kernel(&SOURCE, "collective_message")?,
            shared_bytes: (size_of::<Shared>() + operands * size_of::<Operand>()) as u32,
        })
    }

    /// Queues `job`, with `fill` completing its attempt, on at most `multiprocessors`.
    ///
    /// # Safety
    /// The job's buffers and its sequence must stay allocated until the kernel has ended.
    pub(super) unsafe fn launch(
        &self,
        stream: &Stream,
        multiprocessors: u32,
        job: &Job,
        fill: impl FnOnce(Attempt) -> Attempt,
    ) -> Result<()> {
        let blocks = |attempt: &Attempt| attempt.workers.min(multiprocessors);
        // SAFETY: each kernel gets its own struct, and the caller vouches for the addresses.
        unsafe {
            match *job {
                Job::Direct(call) => {
                    let call = DirectCall { attempt: fill(call.attempt), ..call };
                    self.direct.launch(stream, self.grid(blocks(&call.attempt)), &call)
                }
                Job::Plan(call, ref offsets) => {
                    let start =
                        [call.input, call.output].iter().map(|it| it.offsets).find(|&at| at != 0);
                    self.store(stream, start.unwrap_or(0), offsets)?;
                    let call = PlanCall { attempt: fill(call.attempt), ..call };
                    self.plan.launch(stream, self.grid(blocks(&call.attempt)), &call)
                }
                Job::Message(half) => {
                    let half = Half { attempt: fill(half.attempt), ..half };
                    self.launch_halves(stream, multiprocessors, half, None)
                }
            }
        }
    }

    /// Queues a send or a receive, or both in one kernel, which takes at least a block for each.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub(super) unsafe fn launch_halves(
        &self,
        stream: &Stream,
        multiprocessors: u32,
        first: Half,
        second: Option<Half>,
    ) -> Result<()> {
        let halves = 1 + u32::from(second.is_some());
        let workers = first.attempt.workers.max(second.map_or(0, |half| half.attempt.workers));
        let blocks = workers.min(multiprocessors / halves).max(1);
        let second = second.map(|half| Half { blocks, ..half }).unwrap_or_default();
        let call = MessageCall { first: Half { blocks, ..first }, second };
        // SAFETY: it is the kernel's struct, and the caller vouches for the addresses.
        unsafe { self.message.launch(stream, self.grid(halves * blocks), &call) }
    }

    fn grid(&self, blocks: u32) -> Launch {
        Launch::new(blocks, THREADS).shared_bytes(self.shared_bytes)
    }

    /// Queues storing `values` at `address`.
    ///
    /// # Safety
    /// There must be room for them there until the kernels have ended.
    pub(super) unsafe fn store(&self, stream: &Stream, address: u64, values: &[u64]) -> Result<()> {
        for (part, to) in values.chunks(OFFSETS).zip((address..).step_by(8 * OFFSETS)) {
            let mut offsets = Offsets { to, count: part.len() as u64, values: [0; OFFSETS] };
            offsets.values[..part.len()].copy_from_slice(part);
            // SAFETY: it is the kernel's struct, and the caller vouches for the room.
            unsafe { self.offsets.launch(stream, Launch::new(1, 128), &offsets) }?;
        }
        Ok(())
    }
}
