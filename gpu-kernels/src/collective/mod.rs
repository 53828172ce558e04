//! Device memory in collectives and messages: CUDA as the executor's [`Compute`].

mod pool;
mod queue;

use std::ptr::NonNull;
use std::sync::Arc;

use tenon_collectives::On;
use tenon_collectives::device::{
    Compute, Exported, HANDLE, Mark, Queue, Resident, ResidentMut, Routine,
};
use tenon_collectives::ext::on_stream;
use tenon_cpu_kernels::DType;
use tenon_transport_core::{Memory, Result};

use self::queue::CudaQueue;
use crate::runtime::sys::cuda::*;
use crate::runtime::{Event, Pinned, ipc};
use crate::{GpuBuffer, GpuSlice, KernelSource, Stream};

static SOURCE: KernelSource = source!("reduce.cu");

const HANDLE_BYTES: usize = size_of::<ipc::Handle>();
const _: () = assert!(HANDLE_BYTES <= HANDLE);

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
        on_stream(buffer, Arc::new(Cuda(self.clone())))
    }
}

// SAFETY: a slice is borrowed from a buffer.
unsafe impl<T> Resident for GpuSlice<T> {
    type Element = T;

    fn extent(&self) -> (u64, usize) {
        (self.address(), self.len())
    }
}

// SAFETY: a buffer keeps its memory allocated.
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

#[derive(Debug)]
struct Cuda(Stream);

// SAFETY: each method is the driver's call of that meaning.
unsafe impl Compute for Cuda {
    fn ordinal(&self) -> usize {
        self.0.gpu().ordinal()
    }

    fn check(&self, name: &str, address: u64, len: usize, alignment: usize) -> Result<()> {
        // SAFETY: a reference to no bytes needs only not to be null.
        self.0.gpu().check(name, unsafe { &*GpuSlice::<u8>::at(address.max(1), len) }, alignment)
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        let event = Event::new(self.0.gpu())?;
        event.record(&self.0)?;
        Ok(Box::new(event))
    }

    fn queues(&self, count: usize) -> Result<Vec<Box<dyn Queue>>> {
        // A GPU has only eight hardware queues, and streams that share one wait for each other.
        let stream = self.0.gpu().stream()?;
        (0..count).map(|_| Ok(Box::new(CudaQueue::new(stream.clone())?) as _)).collect()
    }

    fn allocate(&self, len: usize) -> Result<Memory> {
        GpuBuffer::allocate(self.0.gpu(), len).map(memory_of)
    }

    fn export(&self, len: usize, for_card: bool) -> Result<Exported> {
        let (buffer, handle) = pool::take(self.0.gpu(), len)?;
        let handle = handle.map(|handle| {
            let mut padded = [0; HANDLE];
            padded[..HANDLE_BYTES].copy_from_slice(bytemuck::bytes_of(&handle));
            padded
        });
        Ok(Exported {
            handle,
            memory: if for_card { buffer.for_card() } else { memory_of(buffer) },
        })
    }

    fn import(&self, handle: &[u8; HANDLE]) -> Result<Memory> {
        let handle = bytemuck::pod_read_unaligned(&handle[..HANDLE_BYTES]);
        ipc::import(self.0.gpu(), &handle).map(memory_of)
    }

    fn pin(&self, len: usize) -> Result<(Memory, u64)> {
        Pinned::new(self.0.gpu(), len).map(|pinned| (pinned.memory().clone(), pinned.address()))
    }

    fn flush(&self) -> Result<()> {
        let (gpu, scope) = (self.0.gpu(), CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
        let target = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let _bound = gpu.bind()?;
        // SAFETY: it takes no pointer.
        unsafe { call!(cuFlushGPUDirectRDMAWrites(target, scope)) }.or_else(|error| {
            // A GPU that orders a card's writes by itself need not offer the call.
            let ordering = gpu.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)?;
            if ordering >= scope.0 as u32 { Ok(()) } else { Err(error) }
        })
    }

    fn routine(&self, dtype: DType) -> Result<Routine> {
        let kernel = self.0.gpu().kernel(&SOURCE, &format!("reduce_{dtype}"))?;
        let merges = matches!(dtype, DType::F16 | DType::Bf16);
        let merge = merges.then(|| self.0.gpu().kernel(&SOURCE, &format!("merge_{dtype}")));
        Ok(Arc::new(queue::Reducer { kernel, merge: merge.transpose()?, size: dtype.size() }))
    }
}

impl Mark for Event {
    fn is_reached(&self) -> Result<bool> {
        self.is_done()
    }
}

fn memory_of(buffer: GpuBuffer<u8>) -> Memory {
    let start = NonNull::new(buffer.address() as *mut u8).unwrap_or(NonNull::dangling());
    // SAFETY: the buffer keeps its bytes allocated.
    unsafe { Memory::from_device(start, buffer.len(), None, buffer) }
}
