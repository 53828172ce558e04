//! CUDA streams, and the allocations and copies that are queued on them. A copy to or from the host
//! waits for the stream, so that it never outlives the borrow of the host's slice.

use std::ffi::c_void;
use std::io::Write;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use cudarc::driver::sys::{CUstream, CUstream_flags};
use tenon_transport_core::Result;

use super::fault::{Explain, FaultRecord};
use crate::{Gpu, GpuBuffer, GpuSlice, invalid};

/// A CUDA stream, whose work runs in order. Clones are handles on the same one.
///
/// Each method that waits for it also makes the [check](crate::gemm::Gemm::check) of its grouped
/// GEMMs. Once it has had a `Gemm`, dropping its last handle waits for the work queued on its GPU.
#[derive(Clone, Debug)]
pub struct Stream(Arc<Raw>);

#[derive(Debug)]
struct Raw {
    gpu: Gpu,
    stream: CUstream,
    owned: bool,
    fault: OnceLock<FaultRecord>,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Raw {}
// SAFETY: as for `Send`.
unsafe impl Sync for Raw {}

impl Drop for Raw {
    fn drop(&mut self) {
        if let Some(fault) = self.fault.get() {
            self.gpu.quiesce();
            if let Err(error) = fault.take() {
                // Unlike `eprintln!`, this cannot panic in a destructor.
                let _ = writeln!(std::io::stderr(), "tenon: on a stream that was dropped: {error}");
            }
        }
        if self.owned && self.gpu.bind().is_ok() {
            // SAFETY: nothing else has the stream. The driver finishes its work first.
            let _ = unsafe { call!(cuStreamDestroy_v2(self.stream)) };
        }
    }
}

impl Gpu {
    /// Makes a stream, which does not wait for the default one.
    ///
    /// # Errors
    /// If the driver fails, as it does after a kernel has crashed.
    pub fn stream(&self) -> Result<Stream> {
        let mut stream = null_mut();
        self.bind()?;
        // SAFETY: the driver writes one stream.
        unsafe { call!(cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as _)) }?;
        Ok(Stream::new(self, stream, true))
    }
}

impl Stream {
    fn new(gpu: &Gpu, stream: CUstream, owned: bool) -> Self {
        Self(Arc::new(Raw { gpu: gpu.clone(), stream, owned, fault: OnceLock::new() }))
    }

    /// Takes another library's `CUstream` or `cudaStream_t`. Null is the default stream.
    ///
    /// # Safety
    /// It must belong to the primary context of `gpu`, and outlive all clones of the result.
    pub unsafe fn from_raw(gpu: &Gpu, stream: *mut c_void) -> Self {
        Self::new(gpu, stream.cast(), false)
    }

    /// Its `CUstream`, for another library.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.stream.cast()
    }

    /// Its GPU.
    pub fn gpu(&self) -> &Gpu {
        &self.0.gpu
    }

    /// Makes the GPU's context current, and returns the raw stream for a call of the driver.
    pub(crate) fn bind(&self) -> Result<CUstream> {
        self.gpu().bind().map(|()| self.0.stream)
    }

    /// Waits for all the work that has been queued on the stream.
    ///
    /// # Errors
    /// If that work has failed: a kernel has crashed, or a grouped GEMM had wrong offsets.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.bind()?)) }?;
        self.check()
    }

    /// Fails if one of its kernels has found a fault since the last check. It does not wait.
    pub(crate) fn check(&self) -> Result<()> {
        self.0.fault.get().map_or(Ok(()), FaultRecord::take)
    }

    /// Where the stream's kernels record a bad argument. The first call allocates the record, and
    /// its `explain` describes every fault from then on.
    pub(crate) fn fault_record(&self, explain: Explain) -> Result<&FaultRecord> {
        if let Some(fault) = self.0.fault.get() {
            return Ok(fault);
        }
        let fault = FaultRecord::new(self.gpu(), explain)?;
        Ok(self.0.fault.get_or_init(|| fault))
    }

    /// Allocates `len` elements, and queues setting them to zero.
    ///
    /// # Errors
    /// `InvalidArgument` if the GPU is out of memory.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<GpuBuffer<T>> {
        let mut buffer = GpuBuffer::allocate(self.gpu(), len)?;
        self.clear(&mut buffer).map(|()| buffer)
    }

    /// Queues setting `elements` of its GPU to zero.
    pub(crate) fn clear<T: Pod>(&self, elements: &mut GpuSlice<T>) -> Result<()> {
        if elements.bytes() > 0 {
            // SAFETY: the bytes are a buffer's, which outlives the work.
            unsafe {
                call!(cuMemsetD8Async(elements.address(), 0, elements.bytes(), self.bind()?))
            }?;
        }
        Ok(())
    }

    /// Allocates a copy of `elements`, and waits for the stream.
    ///
    /// # Errors
    /// `InvalidArgument` if the GPU is out of memory, and those of
    /// [`synchronize`](Self::synchronize).
    pub fn upload<T: Pod>(&self, elements: &[T]) -> Result<GpuBuffer<T>> {
        let mut buffer = GpuBuffer::allocate(self.gpu(), elements.len())?;
        self.write(&mut buffer, elements).map(|()| buffer)
    }

    /// Copies `from` into `to`, which must be as long, and waits for the stream.
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths differ or `to` is on another GPU, and those of
    /// [`synchronize`](Self::synchronize).
    pub fn write<T: Pod>(&self, to: &mut GpuSlice<T>, from: &[T]) -> Result<()> {
        if self.check_copy(to, from.len())? {
            let (source, stream) = (from.as_ptr().cast(), self.bind()?);
            // SAFETY: both are that long, and the wait below ends the copy before the borrows.
            unsafe { call!(cuMemcpyHtoDAsync_v2(to.address(), source, to.bytes(), stream)) }?;
        }
        self.synchronize()
    }

    /// Waits for the stream, and returns a copy of `from`.
    ///
    /// # Errors
    /// `InvalidArgument` if `from` is on another GPU or the host is out of memory, and those of
    /// [`synchronize`](Self::synchronize).
    pub fn download<T: Pod>(&self, from: &GpuSlice<T>) -> Result<Vec<T>> {
        self.gpu().check("from", from, 1)?;
        let mut elements = bytemuck::try_zeroed_vec::<T>(from.len())
            .map_err(|()| invalid(format!("cannot allocate {} bytes on the host", from.bytes())))?;
        if from.bytes() > 0 {
            let (target, stream) = (elements.as_mut_ptr().cast(), self.bind()?);
            // SAFETY: both are that long, and the wait below ends the copy.
            unsafe { call!(cuMemcpyDtoHAsync_v2(target, from.address(), from.bytes(), stream)) }?;
        }
        self.synchronize().map(|()| elements)
    }

    /// Queues a copy of `from` into `to`, which must be as long.
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths differ, or either slice is on another GPU.
    pub fn copy<T: Pod>(&self, to: &mut GpuSlice<T>, from: &GpuSlice<T>) -> Result<()> {
        self.gpu().check("from", from, 1)?;
        if self.check_copy(to, from.len())? {
            // SAFETY: both are that long, and outlive the work.
            unsafe {
                call!(cuMemcpyDtoDAsync_v2(to.address(), from.address(), to.bytes(), self.bind()?))
            }?;
        }
        Ok(())
    }

    /// Checks the target of a copy of `len` elements, and returns whether there is anything to
    /// copy.
    fn check_copy<T>(&self, to: &GpuSlice<T>, len: usize) -> Result<bool> {
        if to.len() != len {
            return Err(invalid(format!("`to` has {} elements, but `from` has {len}", to.len())));
        }
        self.gpu().check("to", to, 1).map(|()| to.bytes() > 0)
    }
}
