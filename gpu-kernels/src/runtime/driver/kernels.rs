//! Loading compiled kernels, and launching them.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use tenon_transport_core::Result;

use super::{Driver, Handle};
use crate::runtime::sys::cuda::*;
use crate::runtime::sys::hip::*;
use crate::{Vendor, invalid};

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The blocks of the grid. With none, nothing is launched.
    pub blocks: u32,
    /// The threads of a block.
    pub threads: u32,
    /// The dynamic shared memory of a block.
    pub shared_bytes: u32,
}

impl Launch {
    /// A grid with no dynamic shared memory.
    pub const fn new(blocks: u32, threads: u32) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// Gives each block dynamic shared memory.
    #[must_use]
    pub const fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }
}

/// A kernel that is ready to be launched.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    handle: Handle,
    /// The most threads and dynamic shared memory of a block, which CUDA checks itself. HIP reports
    /// too many threads as a crash, and leaves a kernel's static shared memory out of its check.
    most_threads: u32,
    most_shared_bytes: u32,
}

calls! {
    /// Loads what the compiler has made onto the current GPU.
    fn load_module(code: &[u8]) -> module: Handle {
        cuModuleLoadData(&mut module, code.as_ptr().cast()),
        hipModuleLoadData(&mut module, code.as_ptr().cast()),
    }

    /// The handle of the kernel `name`, for [`prepare`](Self::prepare).
    fn find_function(module: Handle, name: &CStr) -> function: Handle {
        cuModuleGetFunction(&mut function, module, name.as_ptr()),
        hipModuleGetFunction(&mut function, module, name.as_ptr()),
    }

    fn static_shared_bytes(function: Handle) -> bytes: c_int {
        cuFuncGetAttribute(&mut bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
        hipFuncGetAttribute(&mut bytes, HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
    }
}

impl Driver {
    /// Lets a block of the kernel take up to `shared_bytes`, static and dynamic together.
    pub(crate) unsafe fn prepare(self, handle: Handle, shared_bytes: u32) -> Result<Function> {
        let mut most_threads = c_int::MAX;
        // SAFETY: the caller's promise. HIP writes one number.
        unsafe {
            let dynamic = shared_bytes.saturating_sub(self.static_shared_bytes(handle)? as u32);
            match self.0 {
                Vendor::Nvidia => {
                    let which = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    cuda!(cuFuncSetAttribute(handle, which, dynamic as c_int))
                }
                Vendor::Amd => {
                    let which = HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
                    hip!(hipFuncGetAttribute(&mut most_threads, which, handle))
                }
            }?;
            Ok(Function { handle, most_threads: most_threads as u32, most_shared_bytes: dynamic })
        }
    }

    /// Queues a kernel whose one parameter is at `parameter`. The runtime copies that at once.
    #[inline]
    pub(crate) unsafe fn launch(
        self,
        function: &Function,
        Launch { blocks, threads, shared_bytes }: Launch,
        stream: Handle,
        parameter: *const c_void,
    ) -> Result<()> {
        let Function { handle, most_threads, most_shared_bytes } = *function;
        let mut list = [parameter.cast_mut()];
        let (list, extra) = (list.as_mut_ptr(), null_mut());
        // SAFETY: the caller's promise.
        unsafe {
            match self.0 {
                Vendor::Nvidia => cuda!(cuLaunchKernel(
                    handle,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream,
                    list,
                    extra
                )),
                Vendor::Amd if threads > most_threads || shared_bytes > most_shared_bytes => {
                    Err(invalid(format!(
                        "a block of this kernel can have {most_threads} threads and \
                         {most_shared_bytes} bytes of dynamic shared memory, but the launch asks \
                         for {threads} and {shared_bytes}"
                    )))
                }
                Vendor::Amd => hip!(hipModuleLaunchKernel(
                    handle,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream,
                    list,
                    extra
                )),
            }
        }
    }
}
