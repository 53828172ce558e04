//! The counters and modes of the stand-in driver. A real driver has neither, so a test that needs
//! them has a name that starts with `on_the_stand_in_`.

#![allow(dead_code, reason = "each test program uses only some of this")]

use std::ffi::{CStr, c_char, c_void};
use std::ops::Sub;

/// With this variable set, all of a context's streams share one hardware queue.
pub(crate) const ONE_QUEUE: &str = "STAND_IN_ONE_QUEUE";
/// With this variable set, a kernel's stores stay hidden until a fence, a release or its end.
pub(crate) const DELAY_STORES: &str = "STAND_IN_DELAY_STORES";

/// Whether the driver that this process has loaded is the stand-in.
pub(crate) fn is_loaded() -> bool {
    symbol(c"stand_in_count").is_some()
}

/// Whether the tests were started on the stand-in for HIP.
pub(crate) fn is_amd() -> bool {
    std::env::var_os("STAND_IN_VENDOR").is_some_and(|vendor| vendor == "amd")
}

/// A function of the driver, if the process has loaded one that has it.
pub(crate) fn symbol(name: &CStr) -> Option<*mut c_void> {
    // Nothing tells the tests the vendor of a real GPU, so they then try every runtime.
    let libraries = [c"libcuda.so.1", c"libamdhip64.so.6", c"libamdhip64.so.7"];
    // SAFETY: both names end in a zero, and `RTLD_NOLOAD` runs no code of the library.
    libraries[usize::from(is_amd())..].iter().find_map(|library| unsafe {
        let driver = libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        (!driver.is_null()).then(|| libc::dlsym(driver, name.as_ptr())).filter(|it| !it.is_null())
    })
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Calls of the driver. One that is captured counts once, however often its graph runs.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub(crate) struct Counters {
            $($(#[$doc])* pub(crate) $name: u64,)*
        }

        impl Counters {
            fn read(function: &CStr) -> Self {
                Self { $($name: count(function, concat!(stringify!($name), "\0")),)* }
            }
        }

        impl Sub for Counters {
            type Output = Self;

            fn sub(self, earlier: Self) -> Self {
                Self { $($name: self.$name - earlier.$name,)* }
            }
        }
    };
}

counters! {
    /// Calls of any kind.
    calls,
    /// Launches of kernels.
    launches,
    graph_launches,
    /// Waits for a stream, an event or a context, and copies that block.
    synchronizations,
    /// Polls of a stream or an event.
    queries,
    /// Device or pinned memory that was allocated, registered or opened by IPC.
    allocations,
    /// The reverse of those. Each one waits for the GPU too.
    frees,
    copies,
    /// Memsets.
    fills,
    module_loads,
}

impl Counters {
    /// The counts of the whole process, which include those of any test that runs beside this one.
    pub(crate) fn of_process() -> Self {
        Self::read(c"stand_in_count")
    }

    /// The counts of this thread.
    pub(crate) fn of_thread() -> Self {
        Self::read(c"stand_in_thread_count")
    }

    /// What the whole process called while `body` ran.
    pub(crate) fn during(body: impl FnOnce()) -> Self {
        let before = Self::of_process();
        body();
        Self::of_process() - before
    }

    /// What this thread called while `body` ran.
    pub(crate) fn on_this_thread(body: impl FnOnce()) -> Self {
        let before = Self::of_thread();
        body();
        Self::of_thread() - before
    }
}

/// The most blocks of any kernel that this thread launched while `body` ran.
pub(crate) fn largest_grid(body: impl FnOnce()) -> u32 {
    let take = symbol(c"stand_in_take_largest_grid").expect("run this by `cargo xtask cuda`");
    // SAFETY: counters.cc gives the function this type.
    let take: extern "C" fn() -> u32 = unsafe { std::mem::transmute(take) };
    take();
    body();
    take()
}

fn count(function: &CStr, name: &str) -> u64 {
    let function = symbol(function).expect("open a GPU first, and run this by `cargo xtask cuda`");
    // SAFETY: counters.cc gives both functions this type, and the name ends in a zero.
    let count = unsafe {
        let function: unsafe extern "C" fn(*const c_char) -> i64 = std::mem::transmute(function);
        function(name.as_ptr().cast())
    };
    count.try_into().expect("the stand-in has no counter of this name")
}
