//! Calls of the driver by name, with every handle and address as a plain word.

use std::ffi::{CStr, CString};
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{env, thread};

use tenon_gpu_kernels::runtime::compiler;
use tenon_gpu_kernels::{Gpu, KernelSource};

use crate::stand_in::{self, DELAY_STORES, ONE_QUEUE};

pub(crate) const SUCCESS: &str = "SUCCESS";
/// The handles of the default streams.
pub(crate) const LEGACY: u64 = 1;
pub(crate) const PER_THREAD: u64 = 2;

/// Calls the driver, and returns the name of its status, less CUDA's `CUDA_` and `ERROR_`.
macro_rules! status {
    ($function:ident($($argument:expr),*)) => {
        $crate::driver::call_by_name(stringify!($function), &[$($argument as u64),*])
    };
}

/// Makes a call that must succeed.
macro_rules! call {
    ($($call:tt)*) => { assert_eq!(status!($($call)*), $crate::driver::SUCCESS) };
}

/// Returns what a call writes through its first argument, which is left out.
macro_rules! get {
    ($function:ident($($argument:expr),*)) => {{
        let mut answer = 0u64;
        call!($function(&raw mut answer $(, $argument)*));
        answer
    }};
}

/// HIP's names for the calls that the tests of both vendors make.
const ON_HIP: [(&str, &str); 7] = [
    ("cuGetErrorName", "hipDrvGetErrorName"),
    ("cuLaunchKernel", "hipModuleLaunchKernel"),
    ("cuMemHostAlloc", "hipHostMalloc"),
    ("cuModuleGetFunction", "hipModuleGetFunction"),
    ("cuModuleLoadData", "hipModuleLoadData"),
    ("cuStreamCreate", "hipStreamCreateWithFlags"),
    ("cuStreamSynchronize", "hipStreamSynchronize"),
];

pub(crate) fn call_by_name(name: &str, arguments: &[u64]) -> &'static str {
    type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, Rest) -> u32;
    #[repr(C)]
    struct Rest([u64; 5]);

    let call = |name: &str, arguments: &[u64]| {
        let on_hip = ON_HIP.iter().find(|(cuda, _)| *cuda == name && stand_in::is_amd());
        let name = on_hip.map_or(name, |(_, hip)| hip);
        let function = stand_in::symbol(&CString::new(name).unwrap()).expect(name);
        let mut all = [0; 11];
        all[..arguments.len()].copy_from_slice(arguments);
        let [a, b, c, d, e, f, rest @ ..] = all;
        // SAFETY: the stand-in runs only on x86-64, where each argument takes a word of its own and
        // spare ones are ignored. The tests pass live addresses.
        unsafe { std::mem::transmute::<*mut _, Function>(function)(a, b, c, d, e, f, Rest(rest)) }
    };
    let mut text = std::ptr::null();
    assert_eq!(call("cuGetErrorName", &[call(name, arguments).into(), &raw mut text as u64]), 0);
    // SAFETY: the driver keeps its names for good.
    let text = unsafe { CStr::from_ptr(text) }.to_str().unwrap();
    if text == "hipSuccess" {
        return SUCCESS;
    }
    text.trim_start_matches("CUDA_").trim_start_matches("ERROR_")
}

/// Runs the calling test's `body` in a process of its own, with only these `modes`, and on GPU 0.
/// A capture's rules and the counters reach across a whole process.
pub(crate) fn alone(modes: &[&str], body: impl FnOnce()) {
    const ALONE: &str = "TEST_IS_ALONE";
    if env::var_os(ALONE).is_some() {
        Gpu::open(0).unwrap();
        if !stand_in::is_amd() {
            use_gpu(0);
        }
        return body();
    }
    let mut test = Command::new(env::current_exe().unwrap());
    test.args([thread::current().name().unwrap(), "--exact", "--ignored", "--nocapture"]);
    test.env_remove(ONE_QUEUE).env_remove(DELAY_STORES).env(ALONE, "1");
    let output = test.envs(modes.iter().map(|mode| (mode, "1"))).output().unwrap();
    let [said, complained] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && said.contains("1 passed"), "{said}{complained}");
}

/// Makes the GPU's context current, and returns it.
pub(crate) fn use_gpu(ordinal: u64) -> u64 {
    let context = get!(cuDevicePrimaryCtxRetain(ordinal));
    call!(cuCtxSetCurrent(context));
    context
}

pub(crate) fn on_another_thread<R: Send>(body: impl FnOnce() -> R + Send) -> R {
    let on_gpu = || {
        use_gpu(0);
        body()
    };
    thread::scope(|scope| scope.spawn(on_gpu).join().unwrap())
}

/// One that does not synchronise with the legacy stream.
pub(crate) fn new_stream() -> u64 {
    get!(cuStreamCreate(1))
}

pub(crate) fn new_event() -> u64 {
    get!(cuEventCreate(2))
}

/// Zeroed words of pinned memory.
pub(crate) fn words<const N: usize>() -> &'static [AtomicU64; N] {
    let start = get!(cuMemHostAlloc(8 * N, 0)) as *mut [AtomicU64; N];
    // SAFETY: the memory is that large, and is never freed.
    unsafe {
        start.write_bytes(0, 1);
        &*start
    }
}

/// Whether the word becomes `value` in far more time than the stand-in needs to get there.
pub(crate) fn becomes(word: &AtomicU64, value: u64) -> bool {
    let deadline = Instant::now() + Duration::from_secs(20);
    while word.load(SeqCst) != value && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
    word.load(SeqCst) == value
}

/// Lets work run that ought to be held up.
pub(crate) fn give_time() {
    thread::sleep(Duration::from_millis(100));
}

/// The kernels of `stand_in_rules.cu`, on the current GPU.
pub(crate) struct Kernels(u64);

impl Kernels {
    pub(crate) fn load() -> Self {
        let code = if stand_in::is_amd() { Self::code("gfx942") } else { Self::code(90) };
        Self(get!(cuModuleLoadData(code.as_ptr())))
    }

    pub(crate) fn code(target: impl Into<compiler::Target>) -> Vec<u8> {
        let source = KernelSource::new("stand_in_rules.cu", include_str!("stand_in_rules.cu"));
        compiler::cached_in(env!("CARGO_TARGET_TMPDIR").as_ref(), &source, target).unwrap()
    }

    pub(crate) fn function(&self, name: &CStr) -> u64 {
        get!(cuModuleGetFunction(self.0, name.as_ptr()))
    }

    pub(crate) fn launch(
        &self,
        name: &CStr,
        [blocks, threads]: [u64; 2],
        stream: u64,
        parameters: &[u64; 4],
    ) -> &'static str {
        let (function, list) = (self.function(name), [parameters.as_ptr()]);
        status!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, list.as_ptr(), 0))
    }

    /// Queues putting a decimal `digit` on the end of the word, which so records an order.
    pub(crate) fn append(&self, stream: u64, word: &AtomicU64, digit: u64) {
        let parameters = [word.as_ptr() as u64, digit, 0, 0];
        assert_eq!(self.launch(c"append_digit", [1, 1], stream, &parameters), SUCCESS);
    }

    /// Queues a kernel that spins until the word is not zero.
    pub(crate) fn hold(&self, stream: u64, word: &AtomicU64) {
        let parameters = [word.as_ptr() as u64, 0, 0, 0];
        assert_eq!(self.launch(c"await_word", [1, 1], stream, &parameters), SUCCESS);
    }
}
