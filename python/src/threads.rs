//! Chooses the threads that a call computes on.
//!
//! PyTorch's OpenMP threads spin for some time after each of its operators, and would take the
//! cores from a pool of Tenon's own. So once PyTorch is imported, calls run on those threads.

use std::ffi::{CString, c_uint, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs, mem, ptr};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tenon_cpu_kernels::threads;
use tenon_transport_core::net::forks;

/// `GOMP_parallel`, which the OpenMP runtimes of GCC, LLVM and Intel all export. It takes a
/// function, that function's argument, the size of the team, and flags.
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// The threads for one call. They are chosen with the GIL, and used without it on the same thread.
#[derive(Clone, Copy)]
pub(crate) struct Threads {
    count: usize,
    /// PyTorch's OpenMP runtime and the size of its team, if the call is to run on that.
    openmp: Option<(Parallel, c_uint)>,
}

impl Threads {
    pub(crate) fn choose(py: Python<'_>) -> Self {
        let Some((torch, size)) = Torch::get(py).and_then(|torch| Some((torch, torch.size(py)?)))
        else {
            return Self { count: threads::count(), openmp: None };
        };
        let count = threads::from_environment().unwrap_or_else(|| {
            // PyTorch's default is the whole host, however many ranks share it.
            let is_chosen = env::var_os("OMP_NUM_THREADS").is_some();
            if is_chosen { size as usize } else { threads::share().min(size as usize) }
        });
        let parallel = torch.parallel.filter(|_| count <= size as usize && !is_forked());
        Self { count, openmp: parallel.map(|parallel| (parallel, size)) }
    }

    /// Runs `body`, whose calls of the CPU's kernels use these threads.
    pub(crate) fn run<R>(self, body: impl FnOnce() -> R) -> R {
        extern "C" fn member(work: *mut c_void) {
            // SAFETY: this is the pointer that `fork_join` passed, which outlives the team's work.
            unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
        }
        let Some((parallel, size)) = self.openmp else {
            return threads::with(self.count, None, body);
        };
        // The team has PyTorch's size even if `count` is less, since GCC's runtime ends and starts
        // threads whenever the size changes.
        let fork_join = |mut work: &(dyn Fn() + Sync)| {
            // SAFETY: `work` is `Sync` and never unwinds, and this returns once every member has.
            unsafe { parallel(member, ptr::from_mut(&mut work).cast(), size, 0) }
        };
        threads::with(self.count, Some(&fork_join), body)
    }
}

struct Torch {
    get_num_threads: Py<PyAny>,
    /// `None` if this build of PyTorch has no OpenMP.
    parallel: Option<Parallel>,
}

impl Torch {
    /// PyTorch, if the program has imported it.
    fn get(py: Python<'_>) -> Option<&Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        let load = || -> PyResult<Self> {
            let modules = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?;
            let torch = modules.get_item(intern!(py, "torch"))?;
            let native = torch.getattr("_C")?;
            let parallel = match native.getattr("has_openmp")?.is_truthy()? {
                true => find_parallel(native.getattr("__file__")?.extract()?),
                false => None,
            };
            Ok(Self { get_num_threads: torch.getattr("get_num_threads")?.unbind(), parallel })
        };
        TORCH.get_or_try_init(py, load).ok()
    }

    /// The size of the team that PyTorch's operators use when this thread calls them.
    fn size(&self, py: Python<'_>) -> Option<c_uint> {
        self.get_num_threads.bind(py).call0().ok()?.extract().ok()
    }
}

/// Looks among the dependencies of `library`, since a process may hold several OpenMP runtimes.
fn find_parallel(library: PathBuf) -> Option<Parallel> {
    let path = CString::new(library.into_os_string().into_vec()).ok()?;
    // SAFETY: the path is a C string, and with `RTLD_NOLOAD` no library's code runs. The handle is
    // never closed, so the runtime stays loaded.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if handle.is_null() {
        return None;
    }
    // SAFETY: the handle is open. The symbol has had this signature since GCC 4.9, and null, which
    // means that there is none, is `None`.
    unsafe {
        let symbol = libc::dlsym(handle, c"GOMP_parallel".as_ptr());
        mem::transmute::<*mut c_void, Option<Parallel>>(symbol)
    }
}

/// Whether this process was forked and has not called `exec` since. OpenMP would then wait for ever
/// for the parent's threads.
fn is_forked() -> bool {
    /// The count of forks at the first call, unless the process had been forked by then. It is set
    /// only with the GIL, which a fork holds.
    static UNFORKED_AT: OnceLock<Option<u64>> = OnceLock::new();
    *UNFORKED_AT.get_or_init(|| (has_called_exec() == Some(true)).then(forks)) != Some(forks())
}

/// Asks the kernel, which also knows of a fork that came before this module was loaded.
fn has_called_exec() -> Option<bool> {
    const PF_FORKNOEXEC: u32 = 0x40;
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // The flags are the seventh field after the program's name, which may itself hold anything.
    let flags: u32 = stat.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()?;
    Some(flags & PF_FORKNOEXEC == 0)
}
