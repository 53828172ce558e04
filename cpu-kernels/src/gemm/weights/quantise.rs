//! The quantisers. Each rounds to the nearest number, and needs no calibration data.
//!
//! A scale is rounded to its own type before any value is divided by it, so that rounding adds no
//! error of its own.

use std::iter;
use std::ops::Range;

use super::dequantise::{RowReader, for_each_slab};
use super::matrices::Matrices;
use super::plane::FP8_BLOCK;
use super::{Format, MX_BLOCK};
use crate::gemm::code::{Code, E2M1, MIDDLE, e8m0};
use crate::gemm::error::{Error, zeros};
use crate::{E4m3, Float, bf16};

/// Quantises `from` into `planes`, which have the lengths that `format` needs.
pub(super) fn fill(
    from: &Matrices<'_>,
    format: Format,
    scale: Code,
    planes: &mut [Vec<u8>; 3],
) -> Result<(), Error> {
    if from.values.bytes.is_empty() {
        return Ok(());
    }
    let shapes = format.planes(scale, [&[]; 3], from.n(), from.k()).0;
    let widths = shapes.map(|plane| plane.code.bytes(plane.columns));
    let scale_rows = if format == Format::Fp8 { 1 } else { FP8_BLOCK };
    let [values, scales, zero_points] = planes;
    let outputs = slabs(values, from.groups, FP8_BLOCK * widths[0])
        .zip(slabs(scales, from.groups, scale_rows * widths[1]))
        .zip(slabs(zero_points, from.groups, FP8_BLOCK * widths[2]));

    for_each_slab(from, outputs, |reader, rows, ((values, scales), zero_points)| {
        if format == Format::Fp8 {
            return fp8(reader, rows, values, scales);
        }
        for (index, row) in rows.enumerate() {
            let part = |plane: usize| index * widths[plane]..(index + 1) * widths[plane];
            let (values, scales) = (&mut values[part(0)], &mut scales[part(1)]);
            let zero_points = &mut zero_points[part(2)];
            let row = in_range(reader.read(row))?;
            match format {
                Format::Int4 { group_size, .. } => {
                    int4(row, group_size, values, scales, zero_points)
                }
                Format::Mxfp4 => mxfp4(row, values, scales),
                _ => int8(row, values, scales),
            }
        }
        Ok(())
    })
}

/// Cuts each of the `groups` matrices of a plane into slabs of `size` bytes. An absent plane has any
/// number of empty ones.
fn slabs(plane: &mut [u8], groups: usize, size: usize) -> impl Iterator<Item = &mut [u8]> {
    let matrices = plane.chunks_mut((plane.len() / groups).max(1));
    matrices
        .flat_map(move |matrix| matrix.chunks_mut(size))
        .chain(iter::repeat_with(Default::default))
}

/// Refuses a row that rounding could take to infinity, or that is not finite to begin with.
fn in_range(row: &[f32]) -> Result<&[f32], Error> {
    match largest(row) {
        largest if largest <= f32::MAX / 2.0 => Ok(row),
        largest => Err(Error::new(format!(
            "`weights` holds {largest:e}, which cannot be quantised: check how they were loaded"
        ))),
    }
}

/// The largest magnitude, or a NaN if there is one.
fn largest(numbers: &[f32]) -> f32 {
    // Magnitudes are ordered like their bits, and there a NaN is the largest.
    f32::from_bits(
        numbers.iter().map(|number| number.abs().to_bits() as i32).fold(0, i32::max) as u32
    )
}

/// The nearest integer from `least` to `most`, with ties to even.
#[inline(always)]
fn round(number: f32, least: f32, most: f32) -> i32 {
    /// The last bit of this `f32` is worth one, so adding it leaves an integer in the mantissa.
    const ANCHOR: f32 = 12_582_912.0;
    (number.clamp(least, most) + ANCHOR).to_bits() as i32 - ANCHOR.to_bits() as i32
}

fn fp8(
    reader: &mut RowReader<'_>,
    rows: Range<usize>,
    values: &mut [u8],
    to: &mut [u8],
) -> Result<(), Error> {
    let mut scales: Vec<f32> = zeros(to.len() / size_of::<f32>(), "scales")?;
    for row in rows.clone() {
        for (scale, block) in scales.iter_mut().zip(in_range(reader.read(row))?.chunks(FP8_BLOCK)) {
            *scale = scale.max(largest(block) / E4m3::MAX.to_f32()).max(f32::MIN_POSITIVE);
        }
    }
    to.copy_from_slice(bytemuck::cast_slice(&scales));
    for (values, row) in values.chunks_mut(values.len() / rows.len()).zip(rows) {
        let blocks = values.chunks_mut(FP8_BLOCK).zip(reader.read(row).chunks(FP8_BLOCK));
        for ((values, block), scale) in blocks.zip(&scales) {
            for (value, weight) in values.iter_mut().zip(block) {
                *value = E4m3::from_f32(weight / scale).0;
            }
        }
    }
    Ok(())
}

fn int8(row: &[f32], values: &mut [u8], to: &mut [u8]) {
    let scale = (largest(row) / 127.0).max(f32::MIN_POSITIVE);
    to.copy_from_slice(&scale.to_le_bytes());
    for (value, weight) in values.iter_mut().zip(row) {
        *value = round(weight / scale, -127.0, 127.0) as u8;
    }
}

/// Gives each group a zero point, unless `zero_points` is empty.
fn int4(row: &[f32], size: usize, values: &mut [u8], scales: &mut [u8], zero_points: &mut [u8]) {
    let groups = row.chunks(size).zip(values.chunks_mut(size.div_ceil(2)));
    for (index, ((group, values), to)) in groups.zip(scales.as_chunks_mut().0).enumerate() {
        let (mut least, mut most) = (0.0, 0.0);
        for &weight in group {
            least = if weight < least { weight } else { least };
            most = if weight > most { weight } else { most };
        }
        let scale = match zero_points.is_empty() {
            false => most / 15.0 - least / 15.0,
            // The weight of largest magnitude becomes -8, which has no positive counterpart.
            true => (if most > -least { most } else { least }) / -8.0,
        };
        let scale = <bf16 as Float>::from_f32(scale.abs().max(f32::MIN_POSITIVE).copysign(scale));
        *to = scale.to_le_bytes();
        let scale = Float::to_f32(scale);
        let zero_point = zero_points.get_mut(index).map_or(MIDDLE, |to| {
            *to = round(-least / scale, 0.0, 15.0) as u8;
            *to
        });
        nibbles(group, values, |weight| {
            round(weight / scale + f32::from(zero_point), 0.0, 15.0) as u8
        });
    }
}

/// The scale is the one that the OCP's MX specification gives: it puts a block's largest magnitude
/// from 4 to below 8. So weights that came from MXFP4 get their values back exactly.
fn mxfp4(row: &[f32], values: &mut [u8], scales: &mut [u8]) {
    for ((block, values), to) in
        row.chunks(MX_BLOCK).zip(values.chunks_mut(MX_BLOCK / 2)).zip(scales)
    {
        *to = ((largest(block).to_bits() >> 23) as u8).saturating_sub(2);
        let scale = e8m0(*to);
        nibbles(block, values, |weight| {
            let magnitude = weight.abs() / scale;
            // Counts the midpoints that it passes. A tie goes to the even neighbour.
            let passes = |upper: usize| {
                let midpoint = (E2M1[upper - 1] + E2M1[upper]) / 2.0;
                if upper.is_multiple_of(2) { magnitude >= midpoint } else { magnitude > midpoint }
            };
            (1..E2M1.len()).filter(|&upper| passes(upper)).count() as u8
                | u8::from(weight < 0.0) << 3
        });
    }
}

#[inline(always)]
fn nibbles(weights: &[f32], values: &mut [u8], nibble: impl Fn(f32) -> u8) {
    let (pairs, odd) = weights.as_chunks();
    for (value, &[first, second]) in values.iter_mut().zip(pairs) {
        *value = nibble(first) | nibble(second) << 4;
    }
    if let &[last] = odd {
        values[pairs.len()] = nibble(last);
    }
}
