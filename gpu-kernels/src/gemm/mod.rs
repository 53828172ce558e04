//! Grouped matrix multiplication on a GPU: `Y_g = X_g · W_gᵀ` for every group `g`, summed in `f32`.
//!
//! The matrices and layouts are those of [the CPU's](tenon_cpu_kernels::gemm). Where the groups'
//! sizes are stored decides which code multiplies them:
//!
//! | Layout | Runs on | Types | Shapes |
//! |---|---|---|---|
//! | This module's [`Layout`], in device memory | Tenon's kernels | `bf16`, `f16`, with rows or weights in FP8 | `n` and `k` are multiples of 8; with FP8, `k` of 16 |
//! | [The CPU's](tenon_cpu_kernels::gemm::Layout) | cuBLAS, or Tenon's kernels on AMD's GPUs | `bf16`, `f16`, `f32` | Any |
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

mod counters;
mod cublas;
mod fault;
mod host_layout;
mod kernel;
mod layout;
pub(crate) mod parameters;
mod product;
mod table;
mod weights;

use std::fmt;

use tenon_cpu_kernels::gemm::ext::LayoutExt;
use tenon_cpu_kernels::rows::SCALE_BLOCK;
use tenon_cpu_kernels::{Float, Fp8, gemm as cpu};
use tenon_transport_core::{Error, ErrorKind, Result};

use self::cublas::Cublas;
use self::host_layout::HostLayouts;
pub(crate) use self::kernel::ALIGNMENT;
use self::kernel::TensorCores;
pub use self::layout::Layout;
pub(crate) use self::layout::OnDevice;
use self::layout::Sizes;
pub(crate) use self::product::{Epilogue, Input, Product};
pub use self::weights::Weights;
use crate::runtime::Event;
use crate::{GpuSlice, Stream, Vendor};

/// Queues multiplications on a stream.
///
/// A call with a [`Layout`] in device memory may be [captured](Stream::capture), and each replay reads
/// the layout anew. One in FP8 must have been made once before.
pub struct Gemm {
    stream: Stream,
    /// Orders a new stream after the old.
    handover: Event,
    tensor_cores: TensorCores,
    cublas: Option<Cublas>,
    /// What takes cuBLAS's place on AMD's GPUs.
    host_layouts: HostLayouts,
}

impl Gemm {
    /// Loads the kernels for `bf16` and `f16`. That waits for whatever the GPU is running, so do it at
    /// set-up.
    ///
    /// # Errors
    ///
    /// If the kernels are not in the cache and the compiler is missing, or `stream` is being captured.
    pub fn new(stream: &Stream) -> Result<Self> {
        stream.refuse_capture("loading the grouped GEMM's kernels", "do it before the capture")?;
        let (handover, tensor_cores) = (Event::new(stream.gpu())?, TensorCores::load(stream)?);
        stream.faults().add(&tensor_cores.fault);
        Ok(Self {
            stream: stream.clone(),
            handover,
            tensor_cores,
            cublas: None,
            host_layouts: HostLayouts::default(),
        })
    }

    /// Limits the shared memory that Tenon's kernels take on each multiprocessor, which leaves the
    /// rest to the kernels of other streams. By default they take up to 195 KiB.
    ///
    /// They take just under 49 KiB for each of two to four pipeline stages. So a limit below 98 KiB
    /// counts as 98 KiB, and a lower limit may be slower. Results do not depend on it. On AMD's GPUs
    /// they always take one stage.
    #[must_use]
    pub fn max_shared_memory(mut self, bytes: usize) -> Self {
        self.tensor_cores.limit_shared_memory(bytes);
        self
    }

    /// The stream on which calls are queued.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Queues later calls on another `stream` of the same GPU, within its cap on multiprocessors. It
    /// does not wait, and may be called during a capture.
    ///
    /// The new stream waits for the work that the old one has now, unless only one of them is being
    /// captured. For multiplications that overlap, make a `Gemm` for each stream.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `stream` is on another GPU. The old stream is then kept.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        stream.require_gpu("grouped GEMM", self.stream.gpu())?;
        self.handover.hand_over(&self.stream, stream)?;
        stream.faults().add(&self.tensor_cores.fault);
        self.stream = stream.clone();
        Ok(())
    }

    /// Queues the product of each group of rows of `x` and the transpose of that group's weights.
    ///
    /// `x` holds rows of `k` elements, and `y` as many of `n`. Rows that belong to no group are
    /// neither read nor written. Each sum is rounded once.
    ///
    /// This does not wait for the GPU, except that the first call in FP8 loads its kernels, and the
    /// first with a layout on the host starts cuBLAS, or on AMD's GPUs loads a kernel.
    ///
    /// # Errors
    ///
    /// If a slice has the wrong length, is misaligned or is on another GPU; if the type or shape
    /// is not one that [the layout allows](self); if a layout on the host contradicts itself; or if
    /// the call [cannot be captured](Self). Then nothing is queued. Also if cuBLAS is needed and
    /// missing, or if [`check`](Self::check) fails.
    pub fn grouped<'a, T: Float>(
        &mut self,
        x: &GpuSlice<T>,
        weights: Weights<'_, T>,
        layout: impl Into<Layout<'a>>,
        y: &mut GpuSlice<T>,
    ) -> Result<()> {
        self.check()?;
        let layout = match layout.into().0 {
            Sizes::Host(layout) => return self.with_host_layout(x, weights, layout, y),
            Sizes::Device(layout) => layout,
        };
        let rows = self.check_for_kernel(x, weights, layout, y)?;
        let (x, epilogue) = (Input::Plain(x), Epilogue::default());
        // SAFETY: all of it has just been checked.
        unsafe { self.queue(&Product { x, weights, layout, rows, epilogue, y }) }
    }

    /// Like [`grouped`](Self::grouped), for rows in FP8 as dispatch gives them: each 128 values of a
    /// row, or fewer at its end, have one of `scales`. The weights may be plain or in FP8, of either
    /// variant.
    ///
    /// # Errors
    ///
    /// As for [`grouped`](Self::grouped). The layout must be in device memory, and only gfx942 takes
    /// [`E4m3Fnuz`](tenon_cpu_kernels::E4m3Fnuz).
    pub fn grouped_fp8<'a, T: Float>(
        &mut self,
        x: &GpuSlice<impl Fp8>,
        scales: &GpuSlice<f32>,
        weights: Weights<'_, T>,
        layout: impl Into<Layout<'a>>,
        y: &mut GpuSlice<T>,
    ) -> Result<()> {
        self.check()?;
        let Sizes::Device(layout) = layout.into().0 else { return Err(fp8_with_host_layout()) };
        let rows = self.check_for_kernel(x, weights, layout, y)?;
        let blocks = ("⌈k / 128⌉", weights.k.div_ceil(SCALE_BLOCK));
        check_length("scales", scales.len(), &[("rows", rows), blocks])?;
        self.stream.gpu().check("scales", scales, size_of::<f32>())?;
        let (x, epilogue) = (Input::fp8(x, scales), Epilogue::default());
        // SAFETY: all of it has just been checked.
        unsafe { self.queue(&Product { x, weights, layout, rows, epilogue, y }) }
    }

    /// Checks whether the GPU has found a wrong [`Layout`] in an earlier call, or in a graph's replay
    /// of one. It does not wait, so use it after waiting by other means, such as another library's.
    /// [`Stream::synchronize`] and [`Stream::download`] make the same check, on any stream that this
    /// has used.
    ///
    /// # Errors
    /// `InvalidArgument`, naming the first wrong offset or count. A fault is reported once, and
    /// stands for all the calls that had run by then. The stream stays usable.
    pub fn check(&self) -> Result<()> {
        self.stream.faults().check()
    }

    /// Loads the kernels for FP8, unless they have been.
    pub(crate) fn load_fp8(&mut self) -> Result<()> {
        self.tensor_cores.load_fp8(&self.stream).map(drop)
    }

    /// Queues a product on Tenon's kernels, or fails if the GPU does not take its rows' variant of FP8.
    ///
    /// # Safety
    /// Its slices must lie on this GPU and have the lengths that `rows` and the weights' shape imply,
    /// with matrices at multiples of [`ALIGNMENT`]. The kernels must take its type and shape, `rows`
    /// must fit an `i32`, and the sources of gathered rows must be tokens.
    pub(crate) unsafe fn queue<T: Float>(&mut self, product: &Product<'_, T>) -> Result<()> {
        kernel::check_variant(self.stream.gpu(), "x", product.x.fp8_format())?;
        // SAFETY: the caller's promise.
        unsafe { self.tensor_cores.multiply(&self.stream, product) }
    }

    /// Checks the operands of Tenon's kernels, and returns the number of rows.
    fn check_for_kernel<X, T: Float>(
        &self,
        x: &GpuSlice<X>,
        weights: Weights<'_, T>,
        layout: OnDevice<'_>,
        y: &GpuSlice<T>,
    ) -> Result<usize> {
        let held = y.len().checked_div(weights.n).or(x.len().checked_div(weights.k)).unwrap_or(0);
        let rows = layout.check(self.stream.gpu(), weights.groups)?.unwrap_or(held);
        self.check_matrices(x, weights, y, rows, ALIGNMENT)?;
        kernel::check_shape(&weights, size_of::<X>() == 1).map(|()| rows)
    }

    fn check_matrices<X, T: Float>(
        &self,
        x: &GpuSlice<X>,
        weights: Weights<'_, T>,
        y: &GpuSlice<T>,
        rows: usize,
        alignment: usize,
    ) -> Result<()> {
        check_length("y", y.len(), &[("rows", rows), ("n", weights.n)])?;
        check_length("x", x.len(), &[("rows", rows), ("k", weights.k)])?;
        check_size("rows", rows)?;
        let gpu = self.stream.gpu();
        gpu.check("x", x, alignment)?;
        weights.check(gpu, "weights", alignment)?;
        gpu.check("y", y, alignment)
    }

    fn with_host_layout<T: Float>(
        &mut self,
        x: &GpuSlice<T>,
        weights: Weights<'_, T>,
        layout: cpu::Layout<'_>,
        y: &mut GpuSlice<T>,
    ) -> Result<()> {
        if weights.is_fp8() {
            return Err(fp8_with_host_layout());
        }
        self.check_matrices(x, weights, y, layout.check(weights.groups)?, size_of::<T>())?;
        // Every replay would have this call's sizes, whatever its tokens had picked.
        self.stream.refuse_capture(
            "a grouped GEMM with its layout on the host",
            "put the offsets and counts in device memory",
        )?;
        if self.stream.gpu().vendor() == Vendor::Amd {
            let on = (&self.stream, &mut self.tensor_cores);
            // SAFETY: the layout and the matrices have just been checked.
            return unsafe { self.host_layouts.multiply(on, x, weights, layout, y) };
        }
        let cublas = match &mut self.cublas {
            Some(cublas) => cublas,
            none => none.insert(Cublas::new(&self.stream)?),
        };
        cublas.set_stream(&self.stream)?;
        cublas.multiply(x, weights, layout, y)
    }
}

impl fmt::Debug for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gemm").field("stream", &self.stream).finish_non_exhaustive()
    }
}

fn fp8_with_host_layout() -> Error {
    invalid("FP8 takes a layout in device memory: upload the offsets and counts".into())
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
