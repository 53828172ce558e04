//! Grouped GEMM for groups whose sizes are on the host, on AMD's GPUs, which have no cuBLAS.
//!
//! If the kernel for matrix cores takes the type and the shape, it gets a copy of the layout.
//! Otherwise each group gets a launch of `kernels/gemm_any.cu`.

use tenon_cpu_kernels::gemm::ext::LayoutExt;
use tenon_cpu_kernels::{Float, gemm as cpu};
use tenon_transport_core::Result;

use super::kernel::{self, ALIGNMENT, TensorCores};
use super::table::Table;
use super::{Epilogue, Input, OnDevice, Product, Weights};
use crate::runtime::layout::Layout;
use crate::{GpuSlice, KernelSource, Launch, Stream};

static ANY: KernelSource = source!("gemm_any.cu").mirroring(&[GROUP]);

// `kernels/gemm_any.cu` has the same sizes.
const THREADS: u32 = 256;
const SIDE: usize = 64;
const SHARED_BYTES: usize = 2 * SIDE * 17 * size_of::<f32>();
/// Enough to fill any GPU. With more squares than this, a block takes several.
const MOST_BLOCKS: usize = 1 << 16;

/// The most groups whose offsets, with the end of the last, fit in a list of the table.
const BATCH: usize = 255;

#[derive(Clone, Copy)]
#[repr(C)]
struct Group {
    x: u64,
    w: u64,
    y: u64,
    rows: u32,
    n: u32,
    k: u32,
}

const GROUP: Layout = layout!(Group as "tenon::gemm::Group" { x, w, y, rows, n, k });

#[derive(Default)]
pub(super) struct HostLayouts {
    table: Option<Table>,
}

impl HostLayouts {
    /// Queues the products of plain `weights`.
    ///
    /// # Safety
    /// `layout` must have been checked, and cover exactly the rows of `x` and `y`. All three matrices
    /// must be on the stream's GPU, and every size must fit an `i32`.
    pub(super) unsafe fn multiply<T: Float>(
        &mut self,
        (stream, tensor_cores): (&Stream, &mut TensorCores),
        x: &GpuSlice<T>,
        weights: Weights<'_, T>,
        layout: cpu::Layout<'_>,
        y: &mut GpuSlice<T>,
    ) -> Result<()> {
        if y.is_empty() {
            return Ok(());
        }
        let addresses = [x.address(), weights.values.address(), y.address()];
        let is_aligned = addresses.iter().all(|address| address.is_multiple_of(ALIGNMENT as u64));
        if !is_aligned || kernel::check_shape(&weights, false).is_err() {
            // SAFETY: the caller's promise.
            return unsafe { one_by_one(stream, x, weights, layout, y) };
        }
        let table = match &mut self.table {
            Some(table) => table,
            none => none.insert(Table::new(stream)?),
        };
        let rows = y.len() / weights.n;
        for first in (0..weights.groups).step_by(BATCH) {
            let groups = first..weights.groups.min(first + BATCH);
            // The offset after the last group's only has to leave it room.
            let mut lists = [[rows as u32; BATCH + 1]; 3];
            for (i, used) in groups.clone().map(|group| layout.rows(group)).enumerate() {
                (lists[0][i], lists[1][i]) = (used.start as u32, used.len() as u32);
            }
            let [offsets, counts, _] = table.write(stream, &lists)?.map(Some);
            let layout = OnDevice { offsets, slab_rows: 0, counts };
            let (x, weights) = (Input::Plain(x), weights.plain_groups(groups));
            let product = Product { x, weights, layout, rows, epilogue: Epilogue::default(), y };
            // SAFETY: the caller vouches for the lengths, and the rest has just been checked.
            unsafe { tensor_cores.multiply(stream, &product) }?;
        }
        Ok(())
    }
}

/// # Safety
/// As for [`HostLayouts::multiply`].
unsafe fn one_by_one<T: Float>(
    stream: &Stream,
    x: &GpuSlice<T>,
    weights: Weights<'_, T>,
    layout: cpu::Layout<'_>,
    y: &mut GpuSlice<T>,
) -> Result<()> {
    let kernel = stream.gpu().kernel(&ANY, &format!("gemm_any_{}", T::DTYPE))?;
    let Weights { values, groups, n, k, .. } = weights;
    let at = |all: u64, start: usize| all + (start * size_of::<T>()) as u64;
    for (group, rows) in (0..groups).map(|group| layout.rows(group)).enumerate() {
        let squares = rows.len().div_ceil(SIDE) * n.div_ceil(SIDE);
        let launch = Launch::new(squares.min(MOST_BLOCKS) as u32, THREADS);
        let parameters = Group {
            x: at(x.address(), rows.start * k),
            w: at(values.address(), group * n * k),
            y: at(y.address(), rows.start * n),
            rows: rows.len() as u32,
            n: n as u32,
            k: k as u32,
        };
        // SAFETY: the group lies within the operands, which outlive the work queued on them.
        unsafe { kernel.launch(stream, launch.shared_bytes(SHARED_BYTES as u32), &parameters) }?;
    }
    Ok(())
}
