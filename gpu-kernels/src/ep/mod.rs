//! Dispatch and combine for device memory: a [`Stream`] is a [`Space`].
//!
//! The calls and their checks are shared with the host's exchange, and so is the layout of chunks,
//! rings and signals, which here lie in a [`Channel`](crate::Channel). `kernels/ep.cuh` describes
//! the kernels and defines the terms that this folder uses.
//!
//! The `tenon` crate does not re-export this module. Its items are for language bindings.

mod backend;
mod copies;
mod faults;
mod handles;
mod kernels;
mod low_latency;
mod rows;
mod sizes;
mod step;
mod tables;
mod throughput;

use bytemuck::Pod;
use tenon_cpu_kernels::Fp8Format;
use tenon_ep::Space;
use tenon_ep::backend::Storage;
use tenon_transport_core::Result;

use self::rows::Array;
pub use self::rows::{RowsArray, borrowed_rows};
use crate::{GpuSlice, Stream, invalid};

/// An exchange on a stream takes and gives memory of its GPU, and queues its work there.
///
/// ```no_run
/// use tenon::bf16;
/// use tenon::ep::{Exchange, Rows, Settings};
/// use tenon::gpu::Gpu;
///
/// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
/// let stream = Gpu::open(0)?.stream()?;
/// let mut exchange = Exchange::on(world, Settings::new(64, 8, 2, 128), &stream)?;
/// let mut rows = Rows::<bf16, _>::new();
///
/// let (token, mut output) = (stream.upload(&[bf16::ONE; 64])?, stream.zeros::<bf16>(64)?);
/// let (ids, weights) = (stream.upload(&[3, 5])?, stream.upload(&[0.75, 0.25])?);
/// let handle = exchange.dispatch(&token, &ids, &weights, &mut rows)?;
/// exchange.combine(&handle, rows.values(), &mut output)?;
/// exchange.synchronize()
/// # }
/// ```
impl Space for Stream {
    type Slice<T: Pod> = GpuSlice<T>;
}

impl Storage<Stream> for Stream {
    type Array<T: Pod> = Array<T>;
    type Metadata = handles::HandleMemory;
    type Backend = backend::GpuBackend;

    fn check_can_wait(&self, call: &str) -> Result<()> {
        match self.is_capturing()? {
            true => Err(invalid(format!(
                "{call} cannot be captured in a CUDA graph; do it before or after the capture"
            ))),
            false => Ok(()),
        }
    }

    fn preferred_fp8(&self) -> Fp8Format {
        self.gpu().fp8_format()
    }

    fn len<T: Pod>(slice: &GpuSlice<T>) -> usize {
        slice.len()
    }

    fn grow<T: Pod>(&self, array: &mut Array<T>, len: usize, most: usize) -> Result<()> {
        array.grow(self, len, most)
    }

    fn front<T: Pod>(array: &Array<T>, len: usize) -> &GpuSlice<T> {
        // SAFETY: a reference to no bytes needs only not to be null.
        unsafe { &*array.front(len) }
    }

    fn front_mut<T: Pod>(array: &mut Array<T>, len: usize) -> &mut GpuSlice<T> {
        // SAFETY: as for `front`.
        unsafe { &mut *array.front(len) }
    }
}
