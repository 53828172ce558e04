//! Random weight matrices in any format, with every weight between -1 and 1.
//!
//! Quantised values and their scales are drawn as they are stored, which is far quicker than
//! quantising. This file also decodes them itself, so that a check does not rely on the library.

use anyhow::{Result, bail};
use fastrand::Rng;
use tenon::gemm::{Format, Weights};
use tenon::{E4m3, Float, bf16};

use super::random::{drawn, random};

/// The side of the square of FP8 weights that share a scale.
const FP8_BLOCK: usize = 128;
/// The MXFP4 weights of a row that share a scale.
const MXFP4_BLOCK: usize = 32;
/// The value of each MXFP4 code.
const E2M1: [f64; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., 0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// `groups` matrices of `n` rows and `k` columns.
#[derive(Clone, Copy)]
pub(in crate::bench) struct Shape {
    pub(in crate::bench) groups: usize,
    pub(in crate::bench) n: usize,
    pub(in crate::bench) k: usize,
}

pub(in crate::bench) struct Matrices<T> {
    shape: Shape,
    stored: Stored<T>,
}

/// The arguments of each constructor of [`Weights`], with the quantiser's types of scale.
enum Stored<T> {
    Plain(Vec<T>),
    Fp8 { values: Vec<E4m3>, scales: Vec<f32> },
    Int8 { values: Vec<i8>, scales: Vec<f32> },
    Int4 { values: Vec<u8>, scales: Vec<bf16>, zero_points: Option<Vec<u8>>, group_size: usize },
    Mxfp4 { values: Vec<u8>, scales: Vec<u8> },
}

impl<T: Float> Matrices<T> {
    /// `name` seeds them, and stands for them in errors.
    pub(in crate::bench) fn random(
        name: &str,
        shape: Shape,
        format: Option<Format>,
    ) -> Result<Self> {
        let Shape { groups, n, k } = shape;
        let of_scales = &format!("the scales of {name}");
        let nibbles = || drawn(name, [groups, n, k.div_ceil(2)], |bytes, rng| rng.fill(bytes));
        let stored = match format {
            None => Stored::Plain(random(name, [groups, n, k])?),
            Some(Format::Fp8) => {
                let blocks = [groups, n.div_ceil(FP8_BLOCK), k.div_ceil(FP8_BLOCK)];
                Stored::Fp8 {
                    values: drawn(name, [groups, n, k], finite_e4m3)?,
                    scales: drawn(of_scales, blocks, scales::<_, 448>)?,
                }
            }
            Some(Format::Int8) => Stored::Int8 {
                values: drawn(name, [groups, n, k], |values, rng| {
                    rng.fill(bytemuck::cast_slice_mut(values));
                })?,
                scales: drawn(of_scales, [groups, n, 1], scales::<_, 128>)?,
            },
            Some(Format::Int4 { group_size, zero_points }) => {
                let blocks = [groups, n, k / group_size];
                let points = |points: &mut [u8], rng: &mut Rng| points.fill_with(|| rng.u8(..16));
                Stored::Int4 {
                    values: nibbles()?,
                    scales: drawn(of_scales, blocks, scales::<_, 16>)?,
                    zero_points: (zero_points.then(|| drawn("the zero points", blocks, points)))
                        .transpose()?,
                    group_size,
                }
            }
            Some(Format::Mxfp4) => Stored::Mxfp4 {
                values: nibbles()?,
                scales: drawn(of_scales, [groups, n, k.div_ceil(MXFP4_BLOCK)], |scales, rng| {
                    // From 2⁻⁵ to 2⁻³, as exponents with a bias of 127.
                    scales.fill_with(|| rng.u8(122..=124));
                })?,
            },
            Some(other) => bail!("the benchmarks cannot make {other} weights"),
        };
        Ok(Self { shape, stored })
    }

    pub(in crate::bench) fn weights(&self) -> Result<Weights<'_, T>> {
        let Shape { groups, n, k } = self.shape;
        Ok(match &self.stored {
            Stored::Plain(values) => Weights::new(values, groups, n, k),
            Stored::Fp8 { values, scales } => Weights::fp8(values, scales, groups, n, k),
            Stored::Int8 { values, scales } => Weights::int8(values, scales, groups, n, k),
            Stored::Int4 { values, scales, zero_points, group_size } => {
                Weights::int4(values, scales, zero_points.as_deref(), *group_size, groups, n, k)
            }
            Stored::Mxfp4 { values, scales } => Weights::mxfp4(values, scales, groups, n, k),
        }?)
    }

    /// The weights themselves, unless they are quantised.
    pub(in crate::bench) fn plain(&self) -> Option<&[T]> {
        match &self.stored {
            Stored::Plain(values) => Some(values),
            _ => None,
        }
    }

    /// The values and the scales, if the weights are in FP8.
    pub(in crate::bench) fn fp8(&self) -> Option<(&[E4m3], &[f32])> {
        match &self.stored {
            Stored::Fp8 { values, scales } => Some((values, scales)),
            _ => None,
        }
    }

    /// One row of one matrix, dequantised.
    pub(in crate::bench) fn row(&self, group: usize, row: usize) -> Vec<f64> {
        let Shape { n, k, .. } = self.shape;
        let line = group * n + row;
        let nibble = |values: &[u8], i| (values[line * k.div_ceil(2) + i / 2] >> (i % 2 * 4)) & 15;
        match &self.stored {
            Stored::Plain(values) => {
                values[line * k..][..k].iter().map(|value| value.to_f32().into()).collect()
            }
            Stored::Fp8 { values, scales } => {
                let first =
                    (group * n.div_ceil(FP8_BLOCK) + row / FP8_BLOCK) * k.div_ceil(FP8_BLOCK);
                let scale = |i| f64::from(scales[first + i / FP8_BLOCK]);
                (0..k).map(|i| f64::from(values[line * k + i].to_f32()) * scale(i)).collect()
            }
            Stored::Int8 { values, scales } => {
                (0..k).map(|i| f64::from(values[line * k + i]) * f64::from(scales[line])).collect()
            }
            Stored::Int4 { values, scales, zero_points, group_size } => {
                let weight = |i| {
                    let block: usize = (line * k + i) / group_size;
                    let zero = zero_points.as_ref().map_or(8, |points| points[block]);
                    (f64::from(nibble(values, i)) - f64::from(zero)) * scales[block].to_f64()
                };
                (0..k).map(weight).collect()
            }
            Stored::Mxfp4 { values, scales } => {
                let scales = &scales[line * k.div_ceil(MXFP4_BLOCK)..];
                let scale = |i: usize| f32::from_bits(u32::from(scales[i / MXFP4_BLOCK]) << 23);
                (0..k).map(|i| E2M1[usize::from(nibble(values, i))] * f64::from(scale(i))).collect()
            }
        }
    }
}

/// Any codes but the two that mean NaN, which become zero.
fn finite_e4m3(values: &mut [E4m3], rng: &mut Rng) {
    let codes: &mut [u8] = bytemuck::cast_slice_mut(values);
    rng.fill(codes);
    codes.iter_mut().for_each(|code| *code = if *code & 0x7f == 0x7f { 0 } else { *code });
}

/// Scales that bring a value of `LARGEST` to between ½ and 1.
fn scales<S: Float, const LARGEST: u16>(scales: &mut [S], rng: &mut Rng) {
    scales.fill_with(|| S::from_f32((1.0 + rng.f32()) / 2.0 / f32::from(LARGEST)));
}
