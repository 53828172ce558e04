//! Collectives and messages on device memory, as kernels on a [`Channel`](crate::Channel).
//! `kernels/collective.cuh` is the device's side, and defines the terms.
//!
//! | Module | Job |
//! |---|---|
//! | `executor` | Where a group's calls come in. It launches those that are enqueued |
//! | `tasks`, `message`, `attempts` | Calls that are run or started, which the engine drives |
//! | `state`, `connection` | A group's channels, and making them |
//! | `sequence`, `rings` | The order of calls, and the memory that they pass through |
//! | `kernels`, `program`, `parameters` | From a call to a launch |
//! | `faults` | From a kernel's fault to an error |

mod attempts;
mod connection;
mod executor;
mod faults;
mod kernels;
mod message;
mod parameters;
mod program;
mod rings;
mod sequence;
mod state;
mod tasks;

use std::sync::Arc;

use tenon_collectives::On;
use tenon_collectives::device::{DeviceStream, Executor, Resident, ResidentMut};
use tenon_collectives::ext::on_stream;
use tenon_engine::Communicator;
use tenon_transport_core::Result;

use self::executor::GpuExecutor;
use crate::{GpuBuffer, GpuSlice, Stream};

impl Stream {
    /// Makes device memory a buffer for any [`Operation`](tenon_collectives::Operation), which then
    /// comes after all that has been queued on this stream. `buffer` is a [`GpuBuffer`], or a
    /// reference to one or to a [`GpuSlice`].
    ///
    /// ```no_run
    /// use tenon::gpu::Gpu;
    /// use tenon::{Op, Operation};
    ///
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// let stream = Gpu::open(0)?.stream()?;
    /// let mut gradients = stream.upload(&[0.5f32; 1024])?;
    /// world.run(Operation::all_reduce(stream.on(&mut gradients), Op::Sum))?;
    /// # Ok(()) }
    /// ```
    pub fn on<B: Resident>(&self, buffer: B) -> On<B> {
        on_stream(buffer, Arc::new(self.clone()))
    }
}

// SAFETY: a slice is borrowed from a buffer, or its maker has promised as much.
unsafe impl<T> Resident for GpuSlice<T> {
    type Element = T;

    fn extent(&self) -> (u64, usize) {
        (self.address(), self.len())
    }
}

// SAFETY: a buffer keeps its memory allocated, and for the work that is queued on it too.
unsafe impl<T> Resident for GpuBuffer<T> {
    type Element = T;

    fn extent(&self) -> (u64, usize) {
        (self.address(), self.len())
    }
}

// SAFETY: they are borrowed as a slice and a `Vec` are.
unsafe impl<T> ResidentMut for GpuSlice<T> {}
// SAFETY: likewise.
unsafe impl<T> ResidentMut for GpuBuffer<T> {}

impl DeviceStream for Stream {
    fn ordinal(&self) -> usize {
        self.gpu().ordinal()
    }

    fn check(&self, name: &str, address: u64, len: usize, alignment: usize) -> Result<()> {
        // SAFETY: the slice is only checked, and no work is queued on it.
        self.gpu().check(name, unsafe { GpuSlice::<u8>::from_raw_parts(address, len) }, alignment)
    }

    fn is_capturing(&self) -> Result<bool> {
        Self::is_capturing(self)
    }

    fn executor(&self, group: &Communicator) -> Result<Arc<dyn Executor>> {
        Ok(Arc::new(GpuExecutor::new(group, self.gpu())?))
    }
}
