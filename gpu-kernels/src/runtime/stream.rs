//! Streams, and the allocations and copies that are queued on them. A copy to or from the host
//! waits for the stream, so that it never outlives the borrow of the host's slice.

use std::ffi::c_void;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use bytemuck::Pod;
use tenon_transport_core::Result;

use super::driver::{Handle, PER_THREAD};
use super::fault::Watched;
use super::gpu::Bound;
use super::{Background, release};
use crate::{Gpu, GpuBuffer, GpuSlice, invalid};

/// A stream's handle. The per-thread default streams share one, so they also need their thread.
pub(crate) type StreamKey = (usize, Option<ThreadId>);

/// The remedy for a call that no capture can hold, however warm.
const OUTSIDE: &str = "do it before or after the capture";

/// A stream of CUDA or HIP, whose work runs in order. Clones are handles on the same one.
///
/// Each method that waits for it also makes the [check](crate::gemm::Gemm::check) of its grouped
/// GEMMs. Methods that wait or allocate fail during a [capture](Self::capture). Dropping a handle
/// never waits.
#[derive(Clone, Debug)]
pub struct Stream {
    raw: Arc<Raw>,
    multiprocessors: u32,
}

#[derive(Debug)]
struct Raw {
    gpu: Gpu,
    stream: Handle,
    owned: bool,
    faults: Watched,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Raw {}
// SAFETY: as for `Send`.
unsafe impl Sync for Raw {}

impl Drop for Raw {
    fn drop(&mut self) {
        if self.owned
            && let Ok(_bound) = self.gpu.bind()
        {
            // SAFETY: nothing else has the stream.
            unsafe { self.gpu.driver().release_stream(self.gpu.ordinal(), self.stream) };
        }
    }
}

/// A stream on which work is being queued. Its GPU's context is current while this lives.
#[must_use = "the context is current only until this is dropped"]
pub(crate) struct BoundStream<'a> {
    stream: &'a Stream,
    _context: Bound,
}

impl BoundStream<'_> {
    /// The stream, for a call of the driver.
    pub(crate) fn raw(&self) -> Handle {
        self.stream.as_raw()
    }
}

impl Drop for BoundStream<'_> {
    #[inline]
    fn drop(&mut self) {
        self.stream.gpu().progress().note(self.stream);
    }
}

impl Gpu {
    /// Makes a stream, which does not wait for the default one.
    ///
    /// # Errors
    /// If the driver fails, as it does after a kernel has crashed.
    pub fn stream(&self) -> Result<Stream> {
        let _bound = self.bind()?;
        Ok(Stream::new(self, self.driver().create_stream(self.ordinal())?, true))
    }

    /// The legacy default stream, which is PyTorch's default. It waits for the per-thread
    /// default streams, and they for it. It cannot be captured.
    pub fn default_stream(&self) -> Stream {
        Stream::new(self, self.driver().legacy_stream(), false)
    }

    /// The per-thread default stream, which is candle's default. The handle always means the
    /// stream of the thread that uses it, so work that two threads queue through it is not ordered.
    pub fn per_thread_stream(&self) -> Stream {
        Stream::new(self, PER_THREAD, false)
    }
}

impl Stream {
    fn new(gpu: &Gpu, stream: Handle, owned: bool) -> Self {
        let raw = Raw { gpu: gpu.clone(), stream, owned, faults: Watched::default() };
        Self { raw: Arc::new(raw), multiprocessors: gpu.multiprocessors() }
    }

    /// Takes another library's `CUstream`, `cudaStream_t` or `hipStream_t`. Null is the legacy
    /// default stream. This makes no call of the driver.
    ///
    /// # Safety
    /// It must belong to the primary context of `gpu`, and outlive all clones of the result.
    pub unsafe fn from_raw(gpu: &Gpu, stream: *mut c_void) -> Self {
        Self::new(gpu, gpu.driver().spelling_of(stream), false)
    }

    /// Its `CUstream` or `hipStream_t`, for another library.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.stream
    }

    /// Its GPU.
    pub fn gpu(&self) -> &Gpu {
        &self.raw.gpu
    }

    /// Another handle on the same stream. Tenon's kernels that are queued through it take at most
    /// this many multiprocessors, which leaves the rest to other streams.
    ///
    /// # Errors
    /// `InvalidArgument` if `multiprocessors` is zero.
    pub fn limited_to(&self, multiprocessors: u32) -> Result<Self> {
        if multiprocessors == 0 {
            return Err(invalid("a kernel needs a multiprocessor; set a limit of at least 1"));
        }
        let multiprocessors = multiprocessors.min(self.gpu().multiprocessors());
        Ok(Self { raw: self.raw.clone(), multiprocessors })
    }

    /// The most multiprocessors that Tenon's kernels take through this handle: its
    /// [limit](Self::limited_to), or else all that the GPU has.
    pub fn multiprocessors(&self) -> u32 {
        self.multiprocessors
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.as_raw().is_null() || self.as_raw() == self.gpu().driver().legacy_stream()
    }

    /// Tells the stream that this handle means, on this thread, from all others.
    pub(crate) fn key(&self) -> StreamKey {
        (self.as_raw().addr(), (self.as_raw() == PER_THREAD).then(|| thread::current().id()))
    }

    /// Fails unless the stream is on `gpu`, where the `thing` is that it is being used with.
    #[inline]
    pub(crate) fn require_gpu(&self, thing: &str, gpu: &Gpu) -> Result<()> {
        let (theirs, own) = (gpu.ordinal(), self.gpu().ordinal());
        if theirs == own {
            return Ok(());
        }
        Err(invalid(format!(
            "the {thing} is on GPU {theirs}, but the stream on GPU {own}; use one GPU for both"
        )))
    }

    /// Prepares for a call of the driver that queues work. Keep the result until after that call.
    #[inline]
    pub(crate) fn bind(&self) -> Result<BoundStream<'_>> {
        Ok(BoundStream { stream: self, _context: self.gpu().bind()? })
    }

    /// Waits for all the work that has been queued on the stream.
    ///
    /// # Errors
    /// If that work has failed: a kernel has crashed, or a grouped GEMM had wrong offsets.
    /// `InvalidArgument` during a capture.
    pub fn synchronize(&self) -> Result<()> {
        let (_bound, _background) = (self.gpu().bind()?, Background::enter());
        self.refuse_capture("waiting for a stream", OUTSIDE)?;
        // SAFETY: the stream is live.
        unsafe { self.gpu().driver().synchronize_stream(self.as_raw()) }?;
        release::return_borrowed();
        self.faults().check()
    }

    /// The records in which the stream's kernels report a bad argument.
    pub(crate) fn faults(&self) -> &Watched {
        &self.raw.faults
    }

    /// Allocates `len` elements, and queues setting them to zero.
    ///
    /// # Errors
    /// `InvalidArgument` if the GPU is out of memory, and during a capture.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<GpuBuffer<T>> {
        self.require_eager("allocating memory")?;
        let mut buffer = GpuBuffer::allocate(self.gpu(), len)?;
        self.clear(&mut buffer).map(|()| buffer)
    }

    /// Queues setting `elements` of its GPU to zero.
    pub(crate) fn clear<T: Pod>(&self, elements: &mut GpuSlice<T>) -> Result<()> {
        if elements.bytes() > 0 {
            // SAFETY: the bytes are a buffer's, which outlives the work.
            unsafe {
                self.gpu().driver().clear(elements.address(), elements.bytes(), self.bind()?.raw())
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
        self.refuse_capture("a copy from the host", OUTSIDE)?;
        let mut buffer = GpuBuffer::allocate(self.gpu(), elements.len())?;
        self.write(&mut buffer, elements).map(|()| buffer)
    }

    /// Copies `from` into `to`, which must be as long, and waits for the stream.
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths differ or `to` is on another GPU, and those of
    /// [`synchronize`](Self::synchronize).
    pub fn write<T: Pod>(&self, to: &mut GpuSlice<T>, from: &[T]) -> Result<()> {
        self.refuse_capture("a copy from the host", OUTSIDE)?;
        self.check_target(to, from.len())?;
        let _background = Background::enter();
        // SAFETY: both are that long, and the wait below ends the copy before the borrows.
        unsafe { self.copy_bytes(to.address(), from.as_ptr() as u64, to.bytes()) }?;
        self.synchronize()
    }

    /// Waits for the stream, and returns a copy of `from`.
    ///
    /// # Errors
    /// `InvalidArgument` if `from` is on another GPU or the host is out of memory, and those of
    /// [`synchronize`](Self::synchronize).
    pub fn download<T: Pod>(&self, from: &GpuSlice<T>) -> Result<Vec<T>> {
        self.refuse_capture("a copy to the host", OUTSIDE)?;
        self.gpu().check("from", from, 1)?;
        let mut elements = bytemuck::try_zeroed_vec::<T>(from.len())
            .map_err(|()| invalid(format!("cannot allocate {} bytes on the host", from.bytes())))?;
        let _background = Background::enter();
        // SAFETY: both are that long, and the wait below ends the copy.
        unsafe { self.copy_bytes(elements.as_mut_ptr() as u64, from.address(), from.bytes()) }?;
        self.synchronize().map(|()| elements)
    }

    /// Queues a copy of `from` into `to`, which must be as long.
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths differ, or either slice is on another GPU.
    pub fn copy<T: Pod>(&self, to: &mut GpuSlice<T>, from: &GpuSlice<T>) -> Result<()> {
        self.gpu().check("from", from, 1)?;
        self.check_target(to, from.len())?;
        // SAFETY: both are that long, and outlive the work.
        unsafe { self.copy_bytes(to.address(), from.address(), to.bytes()) }
    }

    /// Queues a copy between any two kinds of memory. The driver tells them by their addresses.
    ///
    /// # Safety
    /// Both ranges must stay allocated until the stream has passed the copy.
    pub(crate) unsafe fn copy_bytes(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.gpu().driver().copy(to, from, bytes, self.bind()?.raw()) }
    }

    /// Checks the target of a copy of `len` elements.
    fn check_target<T>(&self, to: &GpuSlice<T>, len: usize) -> Result<()> {
        if to.len() != len {
            return Err(invalid(format!("`to` has {} elements, but `from` has {len}", to.len())));
        }
        self.gpu().check("to", to, 1)
    }
}
