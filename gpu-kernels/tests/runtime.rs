//! Streams, graphs and frees: what they wait for, and what they leave undisturbed.

#[path = "../../tests/common/mod.rs"]
mod common;
mod stand_in;

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError};
use std::thread;

use common::assert_error;
use stand_in::Counters;
use tenon::{ErrorKind, Group, Result};
use tenon_gpu_kernels::runtime::{Event, Pinned};
use tenon_gpu_kernels::{
    Channel, Gpu, GpuBuffer, GpuSlice, Kernel, KernelSource, Launch, Stream, Vendor,
};

const SOURCE_TEXT: &str = include_str!("runtime.cu");
const SOURCE: KernelSource = KernelSource::new("runtime.cu", SOURCE_TEXT);

/// Captures and frees act on the whole process, so these tests take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number on a GPU, and a kernel that adds one to it.
struct Counter {
    stream: Stream,
    kernel: Kernel,
    count: GpuBuffer<u64>,
    /// The word that lets the kernel of `add_when_opened` go on.
    gate: Pinned,
}

impl Counter {
    fn new(ordinal: usize) -> Self {
        let gpu = Gpu::open(ordinal).unwrap();
        let (stream, gate) = (gpu.stream().unwrap(), Pinned::new(&gpu, 8).unwrap());
        let kernel = gpu.kernel(&SOURCE, "count_when_opened").unwrap();
        Self { count: stream.upload(&[0]).unwrap(), stream, kernel, gate }
    }

    fn gpu(&self) -> &Gpu {
        self.stream.gpu()
    }

    fn launch(&self, stream: &Stream, gate: u64) -> Result<()> {
        // SAFETY: the kernel takes these two words, and freeing either memory waits for it.
        unsafe { self.kernel.launch(stream, Launch::new(1, 1), &[self.count.address(), gate]) }
    }

    fn add(&self, stream: &Stream) -> Result<()> {
        self.launch(stream, 0)
    }

    /// Keeps `stream` busy until `open` is called. If the host waits for the stream before then,
    /// the kernel gives up and adds nothing.
    fn add_when_opened(&self, stream: &Stream) {
        self.launch(stream, self.gate.address()).unwrap();
    }

    fn open(&self) {
        // SAFETY: the word is aligned, and is only ever used atomically.
        let gate = unsafe { AtomicU64::from_ptr(self.gate.memory().as_ptr().cast()) };
        gate.store(1, Ordering::Release);
    }

    fn read(&self) -> u64 {
        self.stream.download(&self.count).unwrap()[0]
    }
}

/// Calls a function of the driver as another library would, and returns its status. The `names` are
/// CUDA's and HIP's.
///
/// # Safety
/// It must take up to three arguments that are pointers or integers, and these must suit it.
unsafe fn driver(names: [&CStr; 2], [a, b, c]: [*mut c_void; 3]) -> i32 {
    type Function = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void) -> i32;
    let function = stand_in::symbol(names[usize::from(is_amd())]).unwrap();
    // SAFETY: the caller's promise. A C function ignores extra arguments.
    unsafe { std::mem::transmute::<*mut c_void, Function>(function)(a, b, c) }
}

fn is_amd() -> bool {
    Vendor::of_process().unwrap() == Vendor::Amd
}

/// In HIP, the number of the current GPU.
fn current_context() -> *mut c_void {
    let mut context = null_mut::<c_void>();
    // SAFETY: the driver writes one context, or a smaller number.
    let status =
        unsafe { driver([c"cuCtxGetCurrent", c"hipGetDevice"], [(&raw mut context).cast(); 3]) };
    assert_eq!(status, 0);
    context
}

/// Makes a GPU current on this thread, as `cudaSetDevice` does.
fn set_device(ordinal: usize) {
    let device = ordinal as *mut c_void;
    // HIP takes the number where CUDA takes a context.
    let mut context = device;
    // SAFETY: the driver writes one context, and is then given it.
    unsafe {
        if !is_amd() {
            let answer = (&raw mut context).cast();
            assert_eq!(driver([c"cuDevicePrimaryCtxRetain", c""], [answer, device, device]), 0);
        }
        assert_eq!(driver([c"cuCtxSetCurrent", c"hipSetDevice"], [context; 3]), 0);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_graph_runs_its_work_at_each_launch_and_not_before() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let (stream, other) = (&counter.stream, counter.gpu().stream().unwrap());
    let mut copy = stream.zeros::<u64>(1).unwrap();
    let body = || {
        counter.add(stream)?;
        stream.copy(&mut copy, &counter.count)?;
        Ok((stream.is_capturing()?, other.is_capturing()?))
    };
    // SAFETY: the counter and the copy outlive the launches.
    let (graph, capturing) = unsafe { stream.capture(body) }.unwrap();
    assert_eq!((capturing, stream.is_capturing().unwrap()), ((true, false), false));
    assert_eq!(counter.read(), 0);
    (0..3).try_for_each(|_| graph.launch(&other)).unwrap();
    drop(graph);
    assert_eq!(other.download(&copy).unwrap(), [3]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_call_that_cannot_be_captured_is_refused_and_spoils_nothing() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let (stream, mut spare) = (&counter.stream, counter.stream.zeros::<u8>(1).unwrap());
    let body = || {
        let refused = [
            stream.zeros::<u8>(1).map(drop),
            stream.upload(&[1u8]).map(drop),
            stream.write(&mut spare, &[1]),
            stream.download(&spare).map(drop),
            stream.synchronize(),
        ];
        for error in refused.map(Result::unwrap_err) {
            assert_error(&error, ErrorKind::InvalidArgument, &["cannot be captured", "before"]);
        }
        // SAFETY: it captures nothing.
        let nested = unsafe { stream.capture(|| Ok(())) }.unwrap_err();
        assert_error(&nested, ErrorKind::InvalidArgument, &["already being captured"]);
        // These concern the GPU or another stream, so they work.
        counter.gpu().kernel(&KernelSource::new("cold.cu", SOURCE_TEXT), "count_when_opened")?;
        counter.gpu().memory()?;
        counter.gpu().stream()?.upload(&[1u8])?;
        counter.add(stream)
    };
    // SAFETY: the counter outlives the launch.
    unsafe { stream.capture(body) }.unwrap().0.launch(stream).unwrap();
    assert_eq!(counter.read(), 1);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn an_error_or_a_panic_ends_the_capture() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let stream = &counter.stream;
    // SAFETY: no graph is made.
    unsafe {
        stream.capture(|| counter.add(stream).and_then(|()| stream.synchronize())).unwrap_err();
        let panics = || stream.capture::<()>(|| panic!("on purpose"));
        catch_unwind(AssertUnwindSafe(panics)).unwrap_err();
    }
    counter.add(stream).unwrap();
    assert_eq!(counter.read(), 1);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_drop_during_a_capture_waits_for_nothing() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let (busy, stream) = (&counter.stream, counter.gpu().stream().unwrap());
    let memory = (busy.zeros::<u8>(1).unwrap(), Pinned::new(counter.gpu(), 1).unwrap());
    counter.add_when_opened(busy);
    let body = || {
        drop(memory);
        counter.open();
        counter.add(&stream)
    };
    // SAFETY: the counter outlives the launch.
    unsafe { stream.capture(body) }.unwrap().0.launch(busy).unwrap();
    assert_eq!(counter.read(), 2);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_drop_on_any_thread_leaves_another_librarys_capture_intact() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let (gpu, stream) = (counter.gpu(), &counter.stream);
    let [here, there] = [(); 2].map(|()| {
        let other = gpu.stream().unwrap();
        // SAFETY: it captures nothing.
        let graph = unsafe { other.capture(|| Ok(())) }.unwrap();
        (other.zeros::<u8>(1).unwrap(), Pinned::new(gpu, 1).unwrap(), graph, other)
    });
    set_device(0);
    let (global_mode, mut graph) = (null_mut(), null_mut::<c_void>());
    // SAFETY: the stream is live, and the driver writes one graph.
    unsafe {
        assert_eq!(
            driver(
                [c"cuStreamBeginCapture_v2", c"hipStreamBeginCapture"],
                [stream.as_raw(), global_mode, global_mode]
            ),
            0
        );
        drop(here);
        thread::spawn(|| drop(there)).join().unwrap();
        counter.add(stream).unwrap();
        let answer = (&raw mut graph).cast();
        assert_eq!(
            driver(
                [c"cuStreamEndCapture", c"hipStreamEndCapture"],
                [stream.as_raw(), answer, answer]
            ),
            0
        );
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_borrowed_buffer_is_dropped_at_once_and_its_owner_when_the_work_is_done() {
    let (_turn, counter, owner) = (alone(), Counter::new(0), Arc::new(()));
    let (gpu, address) = (counter.gpu(), counter.count.address());
    // SAFETY: the counter outlives the buffers and the handles.
    let borrow = || unsafe {
        let buffer = GpuBuffer::<u64>::from_raw_parts(gpu, address, 1, owner.clone()).unwrap();
        (Stream::from_raw(gpu, counter.stream.as_raw()), buffer)
    };
    drop(borrow());
    assert_eq!(Arc::strong_count(&owner), 1, "nothing was queued");

    let borrowed = borrow();
    counter.add_when_opened(&borrowed.0);
    drop((borrowed, gpu.stream().unwrap()));
    assert_eq!(Arc::strong_count(&owner), 2);
    counter.open();
    assert_eq!((counter.read(), Arc::strong_count(&owner)), (1, 1));
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn dropping_a_busy_stream_waits_for_nothing_and_a_new_one_is_idle() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let (busy, end) = (counter.gpu().stream().unwrap(), Event::new(counter.gpu()).unwrap());
    counter.add_when_opened(&busy);
    end.record(&busy).unwrap();
    drop(busy);
    let fresh = [(); 8].map(|()| counter.gpu().stream().unwrap());
    fresh.iter().try_for_each(Stream::synchronize).unwrap();
    counter.open();
    end.synchronize().unwrap();
    assert_eq!(counter.read(), 1);
}

#[test]
#[ignore = "needs the stand-in's counters; run `cargo xtask cuda`"]
fn on_the_stand_in_views_and_handles_are_free_and_a_launch_is_two_calls() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let (gpu, raw) = (counter.gpu(), counter.stream.as_raw());
    set_device(0);
    let calls = Counters::on_this_thread(|| {
        // SAFETY: the counter outlives both.
        let (view, stream) = unsafe {
            let view = GpuSlice::<u64>::from_raw_parts(counter.count.address(), 1);
            (view, Stream::from_raw(gpu, raw))
        };
        assert_eq!((view.address(), view.bytes()), (counter.count.address(), 8));
        drop((stream.limited_to(1), gpu.default_stream(), gpu.per_thread_stream()));
    });
    assert_eq!(calls, Counters::default());
    let calls = Counters::on_this_thread(|| counter.add(&counter.stream).unwrap());
    assert_eq!(calls, Counters { calls: 2, launches: 1, ..Counters::default() });
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn the_default_streams_work_and_wait_for_each_other() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let (legacy, per_thread) = (counter.gpu().default_stream(), counter.gpu().per_thread_stream());
    // SAFETY: the null stream always exists, and the counter outlives the launches.
    let graph = unsafe {
        for stream in [&legacy, &Stream::from_raw(counter.gpu(), null_mut())] {
            let error = stream.capture(|| Ok(())).unwrap_err();
            assert_error(&error, ErrorKind::InvalidArgument, &["legacy", "Gpu::stream"]);
        }
        per_thread.capture(|| counter.add(&per_thread)).unwrap().0
    };
    graph.launch(&legacy).unwrap();
    counter.add(&per_thread).unwrap();
    assert_eq!(legacy.download(&counter.count).unwrap(), [2]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn an_event_holds_another_stream_back_and_not_the_host() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let (other, event) = (counter.gpu().stream().unwrap(), Event::new(counter.gpu()).unwrap());
    let mut copy = other.zeros::<u64>(1).unwrap();
    counter.add_when_opened(&counter.stream);
    event.record(&counter.stream).unwrap();
    event.block(&other).unwrap();
    other.copy(&mut copy, &counter.count).unwrap();
    // Time for the copy to run, if nothing holds it back.
    thread::sleep(std::time::Duration::from_millis(50));
    counter.open();
    assert_eq!(other.download(&copy).unwrap(), [1]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_limit_belongs_to_one_handle_on_a_stream() {
    let _turn = alone();
    let stream = Gpu::open(0).unwrap().stream().unwrap();
    let (all, limited) = (stream.gpu().multiprocessors(), stream.limited_to(2).unwrap());
    assert_eq!((limited.multiprocessors(), limited.as_raw()), (2, stream.as_raw()));
    assert_eq!(stream.multiprocessors(), all);
    assert_eq!(stream.limited_to(u32::MAX).unwrap().multiprocessors(), all);
    assert_error(&stream.limited_to(0).unwrap_err(), ErrorKind::InvalidArgument, &["at least 1"]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn no_call_changes_the_threads_current_device() {
    let (_turn, last) = (alone(), Gpu::count().unwrap() - 1);
    let check = || {
        let before = current_context();
        let counter = Counter::new(last);
        // SAFETY: the counter outlives the launch.
        let (graph, ()) =
            unsafe { counter.stream.capture(|| counter.add(&counter.stream)) }.unwrap();
        graph.launch(&counter.stream).unwrap();
        assert_eq!((counter.read(), current_context()), (1, before));
        drop((graph, counter));
        assert_eq!(current_context(), before);
    };
    // First on a thread that has no device, and then with another GPU if there is one.
    thread::scope(|scope| scope.spawn(check).join()).unwrap();
    set_device(0);
    check();
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_kernel_may_have_all_the_shared_memory_that_its_static_share_leaves() {
    let (_turn, counter) = (alone(), Counter::new(0));
    let kernel = counter.gpu().kernel(&SOURCE, "count_through_shared_memory").unwrap();
    let (left, words) =
        (counter.gpu().shared_memory().unwrap() - 2048, [counter.count.address(), 0]);
    // SAFETY: the kernel takes these two words, and freeing the counter waits for it.
    let launch = |bytes| unsafe {
        kernel.launch(&counter.stream, Launch::new(1, 1).shared_bytes(bytes), &words)
    };
    launch(left).unwrap();
    launch(left + 1).unwrap_err();
    assert_eq!(counter.read(), 1);
}

/// Runs two ranks as threads, each with a GPU of its own, while a channel connects them.
fn on_two_gpus(rank: impl Fn(usize, &Channel, &Barrier) + Sync) {
    let (_turn, barrier) = (alone(), Barrier::new(2));
    let connected = |mut world: Group| {
        let gpu = Gpu::open(world.rank()).unwrap();
        rank(world.rank(), &Channel::new(&mut world, &gpu, 64, 8).unwrap(), &barrier);
    };
    common::world_of(2, |_| "transport=shm".into(), connected);
}

#[test]
#[ignore = "needs the stand-in's two GPUs; run `cargo xtask cuda`"]
fn on_the_stand_in_a_free_does_not_wait_for_the_kernel_of_a_peer_thread() {
    let free_bytes = || [0, 1].map(|ordinal| Gpu::open(ordinal).unwrap().memory().unwrap().0);
    let while_connected = Mutex::new([0; 2]);
    on_two_gpus(|rank, _, barrier| {
        let counter = Counter::new(rank);
        counter.add_when_opened(&counter.stream);
        barrier.wait();
        // Each rank's kernel now runs until both have dropped memory of each kind.
        let other = counter.gpu().stream().unwrap();
        drop((other.zeros::<u8>(16 << 20).unwrap(), Pinned::new(counter.gpu(), 8).unwrap()));
        barrier.wait();
        *while_connected.lock().unwrap() = free_bytes();
        barrier.wait();
        counter.open();
        assert_eq!(counter.read(), 1);
    });
    let (_turn, before) = (alone(), while_connected.into_inner().unwrap());
    let freed = |gpu: usize| free_bytes()[gpu] - before[gpu];
    assert!(freed(0) >= 16 << 20 && freed(1) >= 16 << 20, "the buffers were never freed");
}

#[test]
#[ignore = "needs the stand-in's two GPUs; run `cargo xtask cuda`"]
fn on_the_stand_in_threads_reuse_a_dropped_block_once_its_work_is_done() {
    on_two_gpus(|rank, _, barrier| {
        let counter = Counter::new(rank);
        let (busy, other) = (&counter.stream, counter.gpu().stream().unwrap());
        barrier.wait();
        counter.add_when_opened(busy);
        // Setting this to zero is queued behind the kernel, so the block is still in use.
        let first = busy.zeros::<u8>(5000).unwrap().address();
        let second = other.zeros::<u8>(5000).unwrap();
        assert_ne!(second.address(), first);
        counter.open();
        busy.synchronize().unwrap();
        assert_ne!(other.zeros::<u8>(100).unwrap().address(), first, "too large a block");
        assert_eq!(other.zeros::<u8>(4000).unwrap().address(), first);
        barrier.wait();
    });
}

#[test]
#[ignore = "needs the stand-in's two GPUs; run `cargo xtask cuda`"]
fn on_the_stand_in_an_exported_window_fills_whole_blocks_of_2_mib() {
    on_two_gpus(|rank, channel, _| {
        let (mut start, mut bytes) = (0u64, 0usize);
        set_device(rank);
        let window = channel.window().address() as *mut c_void;
        let arguments = [(&raw mut start).cast(), (&raw mut bytes).cast(), window];
        let names = [c"cuMemGetAddressRange_v2", c"hipMemGetAddressRange"];
        // SAFETY: the driver writes two numbers.
        assert_eq!(unsafe { driver(names, arguments) }, 0);
        assert!(bytes.is_multiple_of(2 << 20), "{bytes}");
    });
}
