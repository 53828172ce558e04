//! The loops over rows, written for the compiler to vectorise.
//!
//! Each is always inlined, so that it takes on the instruction set of its caller in
//! [`isa`](super::isa).

use bytemuck::{Pod, Zeroable, cast_slice};

use super::{SCALE_BLOCK, Term};
use crate::Fp8;
use crate::format::{BLOCK, Format};

/// Keeps a block of zeros from getting a scale of zero.
const LEAST_MAGNITUDE: f32 = 1e-4;
/// Values that a sum adds at a time. With AVX2 their totals take half of the registers.
const STRIP: usize = 4 * BLOCK;

#[inline(always)]
pub(super) fn quantise<F: Format<Value = f32>, X: Fp8>(
    row: &[F::Stored],
    values: &mut [X],
    scales: &mut [f32],
    power_of_two: bool,
) {
    let row = &row[..row.len().min(values.len())];
    let mut wide = [0.0; SCALE_BLOCK];
    let blocks = row.chunks(SCALE_BLOCK).zip(values.chunks_mut(SCALE_BLOCK));
    for ((row, values), scale) in blocks.zip(scales) {
        let wide = &mut wide[..row.len()];
        widen::<F>(row, wide, |value, number| *value = number);
        *scale = scale_for::<X>(wide, power_of_two);
        for (value, number) in values.iter_mut().zip(wide) {
            *value = X::from_f32(*number / *scale);
        }
    }
}

#[inline(always)]
fn scale_for<X: Fp8>(block: &[f32], power_of_two: bool) -> f32 {
    const MANTISSA: u32 = (1 << 23) - 1;
    // Magnitudes are ordered like their bits, and there a NaN is the largest.
    let mut largest = LEAST_MAGNITUDE.to_bits();
    for number in block {
        largest = largest.max(number.abs().to_bits());
    }
    let scale = f32::from_bits(largest) / X::FORMAT.largest();
    let bits = f32::store(scale);
    let rounds = power_of_two && scale.is_finite();
    f32::from_bits(if rounds { (bits + MANTISSA) & !MANTISSA } else { bits })
}

#[inline(always)]
pub(super) fn dequantise<F: Format<Value = f32>, X: Fp8>(
    values: &[X],
    scales: &[f32],
    row: &mut [F::Stored],
) {
    let values = &values[..values.len().min(row.len())];
    let mut wide = [0.0; SCALE_BLOCK];
    let blocks = values.chunks(SCALE_BLOCK).zip(row.chunks_mut(SCALE_BLOCK));
    for ((values, row), scale) in blocks.zip(scales) {
        let wide = &mut wide[..values.len()];
        for (number, value) in wide.iter_mut().zip(values) {
            *number = value.to_f32() * scale;
        }
        narrow::<F>(wide, &mut row[..values.len()]);
    }
}

#[inline(always)]
pub(super) fn weighted_sum<T, In, Out>(terms: &[Term<'_, T>], out: &mut [Out::Stored])
where
    T: Pod,
    In: Format<Value = f32>,
    Out: Format<Value = f32>,
{
    if terms.is_empty() {
        return out.fill(Zeroable::zeroed());
    }
    let len = terms.iter().map(Term::len).fold(out.len(), usize::min);
    let (strips, rest) = out[..len].as_chunks_mut::<STRIP>();
    for (index, strip) in strips.iter_mut().enumerate() {
        sum_strip::<T, In, Out>(terms, index * STRIP, strip);
    }
    if !rest.is_empty() {
        sum_strip::<T, In, Out>(terms, len - rest.len(), rest);
    }
}

#[inline(always)]
fn sum_strip<T, In, Out>(terms: &[Term<'_, T>], start: usize, out: &mut [Out::Stored])
where
    T: Pod,
    In: Format<Value = f32>,
    Out: Format<Value = f32>,
{
    // Only the negative zero leaves everything that is added to it as it was.
    let totals = &mut [-0.0; STRIP][..out.len()];
    for term in terms {
        match *term {
            Term::Weighted(row, weight) => {
                let row = cast_slice(&row[start..][..out.len()]);
                widen::<In>(row, totals, |total, number| *total += number * weight);
            }
            Term::Partial(row) => {
                let row = cast_slice(&row[start..][..out.len()]);
                widen::<f32>(row, totals, |total, number| *total += number);
            }
        }
    }
    narrow::<Out>(totals, out);
}

/// Applies each number of `from` to its place in `into`, which is as long.
#[inline(always)]
fn widen<F: Format<Value = f32>>(
    from: &[F::Stored],
    into: &mut [f32],
    apply: impl Fn(&mut f32, f32),
) {
    let ((blocks, rest), (into_blocks, into_rest)) =
        (from.as_chunks(), into.as_chunks_mut::<BLOCK>());
    for (into, &block) in into_blocks.iter_mut().zip(blocks) {
        let numbers = F::load_block(block);
        for i in 0..BLOCK {
            apply(&mut into[i], numbers[i]);
        }
    }
    for (into, &stored) in into_rest.iter_mut().zip(rest) {
        apply(into, F::load(stored));
    }
}

/// Rounds `from` into `into`, which is as long.
#[inline(always)]
fn narrow<F: Format<Value = f32>>(from: &[f32], into: &mut [F::Stored]) {
    // Given blocks of plain code, the compiler vectorises across them, with scatters.
    let done = if F::PREFERS_BLOCKS { from.len() / BLOCK * BLOCK } else { 0 };
    for (into, &block) in into[..done].as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
        *into = F::store_block(block);
    }
    for (into, &number) in into[done..].iter_mut().zip(&from[done..]) {
        *into = F::store(number);
    }
}
