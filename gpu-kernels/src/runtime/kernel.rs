//! Loading kernels onto a GPU, and launching them. A source is loaded once for each GPU, and is
//! never unloaded.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Mutex, PoisonError};

use tenon_transport_core::Result;

use super::compiler;
use super::driver::{Background, Function, Handle};
use crate::{Gpu, KernelSource, Launch, Stream, invalid};

/// A kernel that has been loaded onto a GPU.
#[derive(Clone, Debug)]
pub struct Kernel {
    gpu: Gpu,
    function: Function,
}

// SAFETY: any thread may launch a function, and its module is never unloaded.
unsafe impl Send for Kernel {}
// SAFETY: as for `Send`.
unsafe impl Sync for Kernel {}

/// The sources that have been loaded onto one GPU.
#[derive(Default)]
pub(crate) struct Modules(Mutex<HashMap<KernelSource, Handle>>);

/// Checks that the compiler for `gpu` is installed and, if it is hipRTC, that it knows the chip.
///
/// # Errors
/// `Unavailable`, saying what to install.
pub fn check_compiler(gpu: &Gpu) -> Result<()> {
    compiler::check(gpu.target())
}

impl Gpu {
    /// The `extern "C"` kernel `name` of `source`, which is compiled for this GPU unless it is in the
    /// cache. Loading may wait for running kernels, so do it before any waits for a peer. One that
    /// sends on a channel comes from [`Channel::kernel`](crate::Channel::kernel) instead.
    ///
    /// # Errors
    /// If the compiler is missing or does not know this GPU, the source does not compile, or it has
    /// no such kernel.
    pub fn kernel(&self, source: &KernelSource, name: &str) -> Result<Kernel> {
        let symbol = CString::new(name).map_err(|_| invalid("a kernel's name has a zero byte"))?;
        let (_bound, _background) = (self.bind()?, Background::enter());
        let (module, driver) = (self.module(source)?, self.driver());
        let missing = |_| invalid(format!("{} has no `extern \"C\"` kernel {name}", source.name));
        // SAFETY: the module is never unloaded.
        let function = unsafe {
            let handle = driver.find_function(module, &symbol).map_err(missing)?;
            driver.prepare(handle, self.shared_memory()?)
        }?;
        Ok(Kernel { gpu: self.clone(), function })
    }

    fn module(&self, source: &KernelSource) -> Result<Handle> {
        let mut modules = self.modules().0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&module) = modules.get(source) {
            return Ok(module);
        }
        let (code, name) = (compiler::cached(source, self.target())?, source.name);
        // SAFETY: the bytes are all that the compiler made for this GPU.
        let module = unsafe { self.driver().load_module(&code) }.map_err(|error| {
            error.during(format!("loading {name}, which takes a driver as new as the compiler"))
        })?;
        Ok(*modules.entry(*source).or_insert(module))
    }
}

impl Kernel {
    /// Queues the kernel on `stream`.
    ///
    /// # Safety
    /// The kernel must take one struct with the layout of `P`, and touch no memory but what that
    /// lets it, which must stay allocated until it has ended.
    ///
    /// # Errors
    /// If `stream` is on another GPU, or the driver refuses the launch, as it does with too many
    /// threads or too much shared memory. A crash of the kernel shows only when the stream is
    /// synchronised.
    pub unsafe fn launch<P: Copy>(
        &self,
        stream: &Stream,
        launch: Launch,
        parameters: &P,
    ) -> Result<()> {
        stream.require_gpu("kernel", &self.gpu)?;
        if launch.blocks == 0 {
            return Ok(());
        }
        let (stream, parameters) = (stream.bind()?, std::ptr::from_ref(parameters).cast());
        // SAFETY: the driver copies the parameters at once, and the caller vouches for the rest.
        unsafe { self.gpu.driver().launch(&self.function, launch, stream.raw(), parameters) }
    }
}
