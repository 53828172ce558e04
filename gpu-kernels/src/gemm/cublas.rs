//! Grouped GEMM by cuBLAS, for groups whose sizes are on the host.
//!
//! cuBLAS is column-major, so to it `Y = X · Wᵀ` is `Yᵀ = (Wᵀ)ᵀ · Xᵀ`: its A is `W`, transposed, and
//! its B is `X`.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use tenon_cpu_kernels::gemm::ext::LayoutExt;
use tenon_cpu_kernels::{DType, Float, gemm as cpu};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::Weights;
use super::table::Table;
use crate::runtime::release::Deferred;
use crate::runtime::sys::cublas::*;
use crate::runtime::{Background, Library};
use crate::{Gpu, GpuSlice, Stream};

/// The most products in a grouped call: their addresses must fit in a kernel's parameters.
const BATCH: usize = 128;
/// The grouped call cannot see its matrices' addresses, and assumes this much of them.
const ALIGNMENT: u64 = 16;

/// Calls a function of cuBLAS, or fails if the library lacks it.
macro_rules! cublas {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::runtime::sys::cublas::$function($($argument),*)
            .and_then(|status| check(stringify!($function), status))
    };
}

pub(super) struct Cublas {
    handle: cublasHandle_t,
    _loan: Deferred<Loan>,
    stream: Stream,
    /// Whether the library has the grouped call, which came with 12.5.
    has_grouped: bool,
    /// The addresses of a batch's `W`, then `X`, then `Y`. Each batch rewrites them in its turn on
    /// the stream, when the one before has finished with them.
    table: Table,
}

// SAFETY: any thread may use a handle, and only `&mut self` does.
unsafe impl Send for Cublas {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cublas {}

/// One group that has rows.
struct Product {
    rows: c_int,
    /// Of `W`, `X` and `Y`.
    addresses: [u64; 3],
}

/// What all the products of a call share.
#[derive(Clone, Copy)]
struct Shape {
    n: c_int,
    k: c_int,
    dtype: cudaDataType_t,
}

impl Cublas {
    pub(super) fn new(stream: &Stream) -> Result<Self> {
        Library::Cublas.require("cublasCreate_v2")?;
        let has_grouped = Library::Cublas.require("cublasGemmGroupedBatchedEx").is_ok();
        let table = Table::new(stream)?;
        let (bound, loan) = (stream.bind()?, Loan::new(stream.gpu())?);
        let (handle, _loan, stream) = (loan.handle, Deferred::new(loan), stream.clone());
        let cublas = Self { handle, _loan, stream, has_grouped, table };
        // SAFETY: the handle is live, and keeps the stream so.
        unsafe {
            cublas!(cublasSetStream_v2(handle, bound.raw()))?;
            // Otherwise a sum that is split among blocks may be finished in 16 bits.
            cublas!(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))?;
        }
        Ok(cublas)
    }

    pub(super) fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        if stream.as_raw() != self.stream.as_raw() {
            let _bound = stream.gpu().bind()?;
            // SAFETY: the handle is live, and keeps the stream so.
            unsafe { cublas!(cublasSetStream_v2(self.handle, stream.as_raw())) }?;
            self.stream = stream.clone();
        }
        Ok(())
    }

    /// Queues the products of plain `weights`. `layout` has been checked, and covers exactly the
    /// rows of `x` and `y`. All three matrices are on the stream's GPU, and every size fits an `i32`.
    pub(super) fn multiply<T: Float>(
        &mut self,
        x: &GpuSlice<T>,
        weights: Weights<'_, T>,
        layout: cpu::Layout<'_>,
        y: &mut GpuSlice<T>,
    ) -> Result<()> {
        if y.is_empty() {
            return Ok(());
        }
        let Weights { values, groups, n, k, .. } = weights;
        let dtype = match T::DTYPE {
            DType::Bf16 => CUDA_R_16BF,
            DType::F16 => CUDA_R_16F,
            _ => CUDA_R_32F,
        };
        let shape = Shape { n: n as c_int, k: k as c_int, dtype };
        let product = |group| {
            let rows = Some(layout.rows(group)).filter(|rows| !rows.is_empty())?;
            let at = |all: u64, start: usize| all + (start * size_of::<T>()) as u64;
            let addresses = [
                at(values.address(), group * n * k),
                at(x.address(), rows.start * k),
                at(y.address(), rows.start * n),
            ];
            Some(Product { rows: rows.len() as c_int, addresses })
        };
        let products: Vec<_> = (0..groups).filter_map(product).collect();
        let mut addresses = products.iter().flat_map(|product| product.addresses);
        let aligned = addresses.all(|address| address.is_multiple_of(ALIGNMENT));

        let stream = self.stream.clone();
        let _bound = stream.bind()?;
        // SAFETY: every product lies within the operands, which outlive the work queued on them.
        unsafe {
            if self.has_grouped && aligned && k > 0 {
                products.chunks(BATCH).try_for_each(|batch| self.together(batch, shape))
            } else {
                products.iter().try_for_each(|product| self.alone(product, shape))
            }
        }
    }

    /// # Safety
    /// As for [`alone`](Self::alone), and every address must be aligned.
    unsafe fn together(&mut self, batch: &[Product], Shape { n, k, dtype }: Shape) -> Result<()> {
        let (mut addresses, mut rows) = ([[0; BATCH]; 3], [0; BATCH]);
        for (i, product) in batch.iter().enumerate() {
            rows[i] = product.rows;
            for (column, address) in addresses.iter_mut().zip(product.addresses) {
                column[i] = address;
            }
        }
        let [w, x, y] = self.table.write(&self.stream, &addresses)?.map(GpuSlice::address);
        // SAFETY: cuBLAS reads the arrays on the host before it returns, and each has an entry for
        // every product.
        unsafe {
            cublas!(cublasGemmGroupedBatchedEx(
                self.handle,
                [CUBLAS_OP_T; BATCH].as_ptr(),
                [CUBLAS_OP_N; BATCH].as_ptr(),
                [n; BATCH].as_ptr(),
                rows.as_ptr(),
                [k; BATCH].as_ptr(),
                [1.0f32; BATCH].as_ptr().cast(),
                w as _,
                dtype,
                [k; BATCH].as_ptr(),
                x as _,
                dtype,
                [k; BATCH].as_ptr(),
                [0.0f32; BATCH].as_ptr().cast(),
                y as _,
                dtype,
                [n; BATCH].as_ptr(),
                batch.len() as c_int,
                [1; BATCH].as_ptr(),
                CUBLAS_COMPUTE_32F,
            ))
        }
    }

    /// # Safety
    /// The matrices must have this shape, and stay allocated until the stream has passed them.
    unsafe fn alone(&mut self, product: &Product, Shape { n, k, dtype }: Shape) -> Result<()> {
        let [w, x, y] = product.addresses.map(|address| address as *mut c_void);
        let (alpha, beta, stride) = (1.0f32, 0.0f32, k.max(1));
        // SAFETY: the caller vouches for the matrices, and cuBLAS reads the factors at once.
        unsafe {
            cublas!(cublasGemmEx(
                self.handle,
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                n,
                product.rows,
                k,
                (&raw const alpha).cast(),
                w,
                dtype,
                stride,
                x,
                dtype,
                stride,
                (&raw const beta).cast(),
                y,
                dtype,
                n,
                CUBLAS_COMPUTE_32F,
                CUBLAS_GEMM_DFALT,
            ))
        }
    }
}

/// The use of a handle. Destroying one would wait for its whole GPU, which spoils any capture there.
/// So a handle is never destroyed, and is lent again once its work has finished.
struct Loan {
    gpu: Gpu,
    handle: cublasHandle_t,
}

// SAFETY: any thread may use a handle.
unsafe impl Send for Loan {}

/// The addresses of the handles that are not lent, each after the number of its GPU.
static SPARE: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

impl Loan {
    fn new(gpu: &Gpu) -> Result<Self> {
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        let found = spare.extract_if(.., |(ordinal, _)| *ordinal == gpu.ordinal()).next();
        drop(spare);
        let mut handle = found.map_or(null_mut(), |(_, handle)| handle as cublasHandle_t);
        if handle.is_null() {
            let (_bound, _background) = (gpu.bind()?, Background::enter());
            // SAFETY: cuBLAS writes one handle, for the current context.
            unsafe { cublas!(cublasCreate_v2(&mut handle)) }?;
        }
        Ok(Self { gpu: gpu.clone(), handle })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.gpu.quiesce();
        let spare = (self.gpu.ordinal(), self.handle as usize);
        SPARE.lock().unwrap_or_else(PoisonError::into_inner).push(spare);
    }
}

fn check(function: &str, status: cublasStatus_t) -> Result<()> {
    let (kind, remedy) = match status {
        CUBLAS_STATUS_SUCCESS => return Ok(()),
        CUBLAS_STATUS_ALLOC_FAILED => {
            (ErrorKind::InvalidArgument, "the GPU is out of memory; free some")
        }
        CUBLAS_STATUS_NOT_INITIALIZED | CUBLAS_STATUS_ARCH_MISMATCH => {
            (ErrorKind::Unavailable, "install a cuBLAS that suits this driver and GPU")
        }
        _ => (
            ErrorKind::Transport,
            "set CUBLAS_LOGINFO_DBG=1 and CUBLAS_LOGDEST_DBG=stderr to see why",
        ),
    };
    Err(Error::new(kind, format!("{function} failed with {status:?}: {remedy}")))
}
