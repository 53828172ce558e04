//! Grouped GEMM in a process that runs out of memory.

use std::alloc::{GlobalAlloc, Layout as Shape, System};
use std::cell::Cell;
use std::process::Command;
use std::{env, thread};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tenon_cpu_kernels::gemm::{
    self, Format, Layout, PackedWeights, Problem, QuantisedWeights, Weights,
};

thread_local! {
    /// Whether this thread is refused all but small allocations.
    static STARVED: Cell<bool> = const { Cell::new(false) };
}

struct Refusing;

// SAFETY: it returns null, or passes the call on to the system's allocator.
unsafe impl GlobalAlloc for Refusing {
    unsafe fn alloc(&self, shape: Shape) -> *mut u8 {
        if STARVED.get() && shape.size() >= 16 << 10 {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(shape) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, shape: Shape) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, shape) }
    }
}

#[global_allocator]
static ALLOCATOR: Refusing = Refusing;

// Large enough to be shared among threads.
const M: usize = 64;
const N: usize = 64;
const K: usize = 1024;
static ONES: [f32; 4 * N * K] = [1.0; 4 * N * K];

fn starved<R>(work: impl FnOnce() -> R) -> R {
    STARVED.set(true);
    let result = work();
    STARVED.set(false);
    result
}

fn starved_pool() -> ThreadPool {
    ThreadPoolBuilder::new().num_threads(2).start_handler(|_| STARVED.set(true)).build().unwrap()
}

fn weights(k: usize) -> Weights<'static, f32> {
    Weights::new(&ONES[..N * k], 1, N, k).unwrap()
}

fn multiply(y: &mut [f32]) -> Result<(), gemm::Error> {
    gemm::grouped(&ONES[..M * K], weights(K), Layout::contiguous(&[0, M as u32]), y)
}

#[track_caller]
fn assert_no_memory<V>(result: Result<V, gemm::Error>) {
    let error = result.err().expect("an error").to_string();
    assert!(error.contains("no memory for"), "{error}");
}

#[test]
fn a_call_with_no_memory_fails_and_leaves_y_unchanged() {
    let mut y = vec![0.5; M * N];
    assert_no_memory(starved_pool().install(|| multiply(&mut y)));
    assert_eq!(y, [0.5; M * N]);

    assert_no_memory(starved(|| PackedWeights::new(weights(K))));
    assert_no_memory(starved(|| QuantisedWeights::new(weights(K), Format::Int8)));
    assert_no_memory(starved(|| Problem::new(M, &ONES[..4 * M * K], weights(4 * K), &mut y)));
}

#[test]
fn a_batch_whose_problems_were_made_is_computed_with_no_more_memory() {
    let (mut y, mut sums) = (vec![0.5; M * N], vec![0.5f32; 1000]);
    let one = Weights::new(&ONES[..2], 1, 1, 2).unwrap();
    let mut problems = vec![Problem::new(M, &ONES[..M * K], weights(K), &mut y).unwrap()];
    problems.extend(sums.chunks_mut(1).map(|sum| Problem::new(1, &ONES[..2], one, sum).unwrap()));
    starved_pool().install(|| gemm::batch(problems));
    assert!(y == [K as f32; M * N] && sums == [2.0; 1000]);
}

#[test]
fn a_process_that_cannot_start_threads_multiplies_on_the_calling_one() {
    // No address space holds such a stack, so in the child every new thread fails.
    const STACK: &str = "4611686018427387904";
    if env::var("RUST_MIN_STACK").is_ok_and(|size| size == STACK) {
        assert!(thread::Builder::new().spawn(|| ()).is_err());
        let mut y = vec![0.5; M * N];
        multiply(&mut y).unwrap();
        return assert_eq!(y, [K as f32; M * N]);
    }
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["cannot_start_threads", "--test-threads=1"]).env("RUST_MIN_STACK", STACK);
    let output = test.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{output:?}");
}
