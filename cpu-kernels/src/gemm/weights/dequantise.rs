//! Reads weights of any format and order back as floats, a row at a time.

use std::ops::Range;
use std::sync::OnceLock;

use super::matrices::Matrices;
use super::plane::FP8_BLOCK;
use crate::gemm::code::{Code, MIDDLE};
use crate::gemm::convert;
use crate::gemm::error::{Error, zeros};
use crate::threads;

/// Writes `matrices` to `out`, which has exactly the room for them, row-major in `code`.
pub(super) fn dequantise(matrices: &Matrices<'_>, code: Code, out: &mut [u8]) -> Result<(), Error> {
    if out.is_empty() {
        return Ok(());
    }
    let row_bytes = code.bytes(matrices.k());
    let slabs = out
        .chunks_mut(matrices.n() * row_bytes)
        .flat_map(|matrix| matrix.chunks_mut(FP8_BLOCK.saturating_mul(row_bytes)));
    for_each_slab(matrices, slabs, |reader, rows, out| {
        for (row, out) in rows.zip(out.chunks_mut(row_bytes)) {
            convert::narrow(reader.read(row), code, out);
        }
        Ok(())
    })
}

/// Calls `work`, on all threads, for each *slab* of up to [`FP8_BLOCK`] rows of a matrix. It gets a
/// reader of the matrix, the slab's rows, and the next of `outputs`.
pub(super) fn for_each_slab<O: Iterator + Send>(
    matrices: &Matrices<'_>,
    outputs: O,
    work: impl Fn(&mut RowReader<'_>, Range<usize>, O::Item) -> Result<(), Error> + Sync,
) -> Result<(), Error> {
    let (n, failure) = (matrices.n(), OnceLock::new());
    let slabs = (0..matrices.groups).flat_map(|group| {
        (0..n).step_by(FP8_BLOCK).map(move |start| (group, start..n.min(start + FP8_BLOCK)))
    });
    let slabs = slabs.zip(outputs).take_while(|_| failure.get().is_none());
    threads::for_each(matrices.values.bytes.len() >> 17, slabs, |((group, rows), output)| {
        let reader = RowReader::new(matrices.group(group));
        if let Err(error) = reader.and_then(|mut reader| work(&mut reader, rows, output)) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Reads the rows of one matrix, which is not empty, as `f32`.
pub(super) struct RowReader<'a> {
    matrix: Matrices<'a>,
    gathered: Vec<u32>,
    /// A row of each plane.
    rows: [Vec<f32>; 3],
}

impl<'a> RowReader<'a> {
    pub(super) fn new(matrix: Matrices<'a>) -> Result<Self, Error> {
        let what = "a row of weights";
        let (k, scales) = (matrix.k(), matrix.scales.columns);
        let mut rows = [zeros(k, what)?, zeros(scales, what)?, zeros(scales, what)?];
        rows[2].fill(if matrix.values.code == Code::U4 { MIDDLE.into() } else { 0.0 });
        Ok(Self { matrix, gathered: zeros(k, what)?, rows })
    }

    pub(super) fn read(&mut self, row: usize) -> &[f32] {
        for (plane, to) in self.matrix.planes().iter().zip(&mut self.rows) {
            if plane.columns > 0 {
                convert::widen(plane.code, plane.row(row, &mut self.gathered), 1.0, to);
            }
        }
        let [values, scales, zero_points] = &mut self.rows;
        let groups = values.chunks_mut(1 << self.matrix.group_shift);
        for (values, (&scale, &zero_point)) in groups.zip(scales.iter().zip(&*zero_points)) {
            values.iter_mut().for_each(|value| *value = (*value - zero_point) * scale);
        }
        values
    }
}
