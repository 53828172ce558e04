//! Dispatch and combine for device memory: a [`Stream`] is a [`Space`].
//!
//! The calls and their checks are shared with the host's exchange, and so is the layout of chunks,
//! rings and signals, which here lie in a [`Channel`](crate::Channel). `kernels/ep.cuh` describes
//! the kernels and defines the terms that this folder uses.

mod backend;
mod faults;
mod kernels;
mod step;
mod tables;

use bytemuck::Pod;
use tenon_ep::Space;
use tenon_ep::backend::Storage;
use tenon_transport_core::Result;

use crate::{GpuBuffer, GpuSlice, Stream};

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
    type Array<T: Pod> = Option<GpuBuffer<T>>;
    type Metadata = Option<GpuBuffer<u8>>;
    type Backend = backend::GpuBackend;

    fn len<T: Pod>(slice: &GpuSlice<T>) -> usize {
        slice.len()
    }

    fn grow<T: Pod>(
        &self,
        array: &mut Option<GpuBuffer<T>>,
        len: usize,
        most: usize,
    ) -> Result<()> {
        let is_here = |buffer: &GpuBuffer<T>| buffer.gpu().ordinal() == self.gpu().ordinal();
        let had = array.as_ref().filter(|buffer| is_here(buffer)).map_or(0, |buffer| buffer.len());
        if had < len || array.as_ref().is_some_and(|buffer| !is_here(buffer)) {
            *array = None;
            // Allocating waits for the GPU, so an array that has had to grow once gets spare room.
            let roomy = most.min(len + len / 8).max(len);
            *array = Some(self.zeros(if had == 0 { len } else { roomy })?);
        }
        Ok(())
    }

    fn front<T: Pod>(array: &Option<GpuBuffer<T>>, len: usize) -> &GpuSlice<T> {
        array.as_ref().and_then(|buffer| buffer.get(..len)).unwrap_or(GpuSlice::empty())
    }

    fn front_mut<T: Pod>(array: &mut Option<GpuBuffer<T>>, len: usize) -> &mut GpuSlice<T> {
        array.as_mut().and_then(|buffer| buffer.get_mut(..len)).unwrap_or(GpuSlice::empty())
    }
}
