//! Grouped matrix multiplication on a GPU: `Y_g = X_g · W_gᵀ` for every group `g`, summed in `f32`.
//!
//! The matrices and layouts are those of [the CPU's](tenon_cpu_kernels::gemm). Where the groups'
//! sizes are stored decides which code multiplies them:
//!
//! | Layout | Runs on | Types | Shapes |
//! |---|---|---|---|
//! | This module's [`Layout`], in device memory | Tenon's kernel | `bf16`, `f16` | `n` and `k` are multiples of 8 |
//! | [The CPU's](tenon_cpu_kernels::gemm::Layout) | cuBLAS | `bf16`, `f16`, `f32` | Any |
//!
//! ```no_run
//! use tenon::bf16;
//! use tenon::gpu::Gpu;
//! use tenon::gpu::gemm::{Gemm, Layout, Weights};
//!
//! let stream = Gpu::open(0)?.stream()?;
//! let mut gemm = Gemm::new(&stream)?;
//!
//! // Two experts of 64 × 128. The first has two rows, and the second has one.
//! let w = stream.upload(&[bf16::ONE; 2 * 64 * 128])?;
//! let x = stream.upload(&[bf16::ONE; 3 * 128])?;
//! let offsets = stream.upload(&[0, 2, 3])?;
//! let mut y = stream.zeros(3 * 64)?;
//! gemm.grouped(&x, Weights::new(&w, 2, 64, 128)?, Layout::contiguous(&offsets), &mut y)?;
//! assert_eq!(stream.download(&y)?, [bf16::from_f32(128.0); 3 * 64]);
//! # Ok::<(), tenon::Error>(())
//! ```

mod cublas;
mod fault;
mod kernel;
mod layout;

use std::fmt;

use tenon_cpu_kernels::gemm::ext::LayoutExt;
use tenon_cpu_kernels::{Float, gemm as cpu};
use tenon_transport_core::{Error, ErrorKind, Result};

use self::cublas::Cublas;
use self::kernel::TensorCores;
pub use self::layout::Layout;
use self::layout::Sizes;
use crate::{GpuSlice, Stream};

/// A borrowed matrix of `n × k` for each group.
#[derive(Clone, Copy, Debug)]
pub struct Weights<'a, T> {
    elements: &'a GpuSlice<T>,
    groups: usize,
    n: usize,
    k: usize,
}

impl<'a, T: Float> Weights<'a, T> {
    /// Views `weights` as `groups` row-major matrices of `n × k`. Nothing is copied.
    ///
    /// # Errors
    ///
    /// If `weights` does not have `groups × n × k` elements.
    pub fn new(weights: &'a GpuSlice<T>, groups: usize, n: usize, k: usize) -> Result<Self> {
        check_length("weights", weights.len(), &[("groups", groups), ("n", n), ("k", k)])?;
        // cuBLAS counts in `int`, and the kernel rounds these up in 32 bits.
        for (name, size) in [("groups", groups), ("n", n), ("k", k)] {
            check_size(name, size)?;
        }
        Ok(Self { elements: weights, groups, n, k })
    }

    /// The number of matrices.
    pub fn groups(&self) -> usize {
        self.groups
    }

    /// The rows of each matrix, which are the columns of `Y`.
    pub fn n(&self) -> usize {
        self.n
    }

    /// The columns of each matrix, and of `X`.
    pub fn k(&self) -> usize {
        self.k
    }
}

/// Queues multiplications on one stream.
pub struct Gemm {
    stream: Stream,
    tensor_cores: TensorCores,
    cublas: Option<Cublas>,
}

impl Gemm {
    /// Loads the kernel. That waits for whatever the GPU is running, so do it at set-up.
    ///
    /// # Errors
    ///
    /// If the kernel is not in the cache and NVRTC is missing.
    pub fn new(stream: &Stream) -> Result<Self> {
        let tensor_cores = TensorCores::load(stream)?;
        Ok(Self { stream: stream.clone(), tensor_cores, cublas: None })
    }

    /// Limits the shared memory that Tenon's kernel takes on each multiprocessor, which leaves the
    /// rest to the kernels of other streams. By default it takes up to 195 KiB.
    ///
    /// The kernel takes 3 KiB, and 48 KiB for each of two to four pipeline stages. So a limit below
    /// 99 KiB counts as 99 KiB, and a lower limit may be slower. Results do not depend on it.
    #[must_use]
    pub fn max_shared_memory(mut self, bytes: usize) -> Self {
        self.tensor_cores.limit_shared_memory(bytes);
        self
    }

    /// Queues the product of each group of rows of `x` and the transpose of that group's weights.
    ///
    /// `x` holds rows of `k` elements, and `y` as many of `n`. Rows that belong to no group are
    /// neither read nor written. Each sum is rounded once.
    ///
    /// With a [`Layout`] in device memory this never waits for the GPU. The first call with a
    /// layout on the host starts cuBLAS, which may.
    ///
    /// # Errors
    ///
    /// If a slice has the wrong length, is misaligned or is on another GPU; if the type or shape
    /// is not one that [the layout allows](self); or if a layout on the host contradicts itself.
    /// Then nothing is queued. Also if cuBLAS is needed and missing, or if [`check`](Self::check)
    /// fails.
    pub fn grouped<'a, T: Float>(
        &mut self,
        x: &GpuSlice<T>,
        weights: Weights<'_, T>,
        layout: impl Into<Layout<'a>>,
        y: &mut GpuSlice<T>,
    ) -> Result<()> {
        self.check()?;
        let Layout(sizes) = layout.into();
        let Weights { elements, groups, n, k } = weights;
        let gpu = self.stream.gpu();
        let (rows, alignment) = match sizes {
            Sizes::Host(layout) => (layout.check(groups)?, size_of::<T>()),
            Sizes::Device(layout) => {
                let held = y.len().checked_div(n).or(x.len().checked_div(k)).unwrap_or(0);
                (layout.check(gpu, groups)?.unwrap_or(held), kernel::ALIGNMENT)
            }
        };
        check_length("y", y.len(), &[("rows", rows), ("n", n)])?;
        check_length("x", x.len(), &[("rows", rows), ("k", k)])?;
        check_size("rows", rows)?;
        for (name, slice) in [("x", x), ("weights", elements), ("y", y)] {
            gpu.check(name, slice, alignment)?;
        }

        let operands = Operands { x, weights, y, rows };
        match sizes {
            Sizes::Device(layout) => self.tensor_cores.multiply(&self.stream, operands, layout),
            Sizes::Host(layout) => match &mut self.cublas {
                Some(cublas) => cublas.multiply(operands, layout),
                none => none.insert(Cublas::new(&self.stream)?).multiply(operands, layout),
            },
        }
    }

    /// Checks whether the GPU has found a wrong [`Layout`] in an earlier call on this stream. It
    /// does not wait, so use it after waiting by other means, such as another library's.
    /// [`Stream::synchronize`] and [`Stream::download`] make the same check.
    ///
    /// # Errors
    /// `InvalidArgument`, naming the first wrong offset or count. A fault is reported once, and
    /// stands for all the calls that had run by then. The stream stays usable.
    pub fn check(&self) -> Result<()> {
        self.stream.check()
    }
}

impl fmt::Debug for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gemm").field("stream", &self.stream).finish_non_exhaustive()
    }
}

/// Matrices on the stream's GPU, aligned for whoever multiplies them. `x` is `rows × k`, `y` is
/// `rows × n`, and every size fits an `i32`.
struct Operands<'a, T> {
    x: &'a GpuSlice<T>,
    weights: Weights<'a, T>,
    y: &'a mut GpuSlice<T>,
    rows: usize,
}

fn check_length(argument: &str, length: usize, shape: &[(&str, usize)]) -> Result<()> {
    Ok(cpu::ext::check_length(argument, length, shape)?)
}

fn check_size(name: &str, size: usize) -> Result<()> {
    match i32::try_from(size) {
        Ok(_) => Ok(()),
        Err(_) => Err(invalid(format!("{name} is {size}, but must be under 2³¹: split the call"))),
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("grouped GEMM: {message}"))
}
