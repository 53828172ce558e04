//! Whether a benchmark's buffers are in the host's memory or a GPU's, and whether work on that
//! device can be timed.

use tenon::gpu::{Gpu, Stream};
use tenon::{Error, ErrorKind, Group, Result};
use tenon_gpu_kernels::runtime::Event;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Device {
    /// The host's memory
    Cpu,
    /// A GPU's memory, also called cuda. The ranks of a node take its GPUs in turn
    #[value(alias = "cuda")]
    Gpu,
}

impl Device {
    /// This rank's GPU, if it is to use one.
    pub(super) fn open(self, world: &Group) -> Result<Option<BenchGpu>> {
        if self == Self::Cpu {
            return Ok(None);
        }
        let node = world.node(world.rank());
        let local_rank = (0..world.rank()).filter(|&rank| world.node(rank) == node).count();
        BenchGpu::open(local_rank % Gpu::count()?.max(1)).map(Some)
    }
}

/// The GPU that a benchmark runs on.
#[derive(Clone)]
pub(super) struct BenchGpu {
    pub(super) stream: Stream,
    /// `None` if the driver cannot time work, which is how an emulator of a GPU presents itself. A
    /// benchmark then checks its results, reports no times, and sets `stand_in` in its JSON.
    pub(super) timer: Option<Timer>,
}

impl BenchGpu {
    pub(super) fn open(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        Ok(Self { stream: gpu.stream()?, timer: Event::timed(&gpu)?.map(|_| Timer(gpu)) })
    }

    pub(super) fn name(&self) -> &str {
        self.stream.gpu().name()
    }
}

/// The source of timed events on a GPU whose driver supports them.
#[derive(Clone)]
pub(super) struct Timer(Gpu);

impl Timer {
    pub(super) fn event(&self) -> Result<Event> {
        let refused = || Error::new(ErrorKind::Unavailable, "the driver refused a timed event");
        Event::timed(&self.0)?.ok_or_else(refused)
    }
}
