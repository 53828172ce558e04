//! Random weights of every kind, beside the numbers that they stand for, which are worked out here
//! from each format's definition.

use bytemuck::cast_slice;
use fastrand::Rng;

use crate::gemm::{Format, Weights};
use crate::{E4m3, Float, f16};

pub(crate) fn random<T: Float>(rng: &mut Rng, length: usize) -> Vec<T> {
    (0..length).map(|_| T::from_f32(rng.f32() * 2.0 - 1.0)).collect()
}

pub(crate) fn exact<T: Float>(numbers: &[T]) -> Vec<f64> {
    numbers.iter().map(|number| number.to_f32().into()).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Plain,
    Transposed,
    Quantised(Format),
}

impl Kind {
    /// Every kind, with a group size for int4 that fits `k`.
    pub(crate) fn all(rng: &mut Rng, k: usize) -> [Self; 7] {
        let sizes: Vec<_> =
            (3..11).map(|bits| 1 << bits).filter(|&size| k.is_multiple_of(size)).collect();
        let mut int4 = |zero_points| {
            let group_size = rng.choice(&sizes).copied().unwrap_or(k);
            Self::Quantised(Format::Int4 { group_size, zero_points })
        };
        let [fp8, int8, mxfp4] = [Format::Fp8, Format::Int8, Format::Mxfp4].map(Self::Quantised);
        [Self::Plain, Self::Transposed, fp8, int8, int4(false), int4(true), mxfp4]
    }
}

/// Weights for rows of `T`, with scales of `S`.
pub(crate) struct Sample<T, S = f16> {
    kind: Kind,
    shape: [usize; 3],
    floats: Vec<T>,
    values: Vec<u8>,
    scales: Vec<S>,
    /// Zero points, or the scales of MXFP4.
    bytes: Vec<u8>,
    /// Row-major.
    pub(crate) exact: Vec<f64>,
}

impl<T: Float, S: Float> Sample<T, S> {
    pub(crate) fn new(rng: &mut Rng, kind: Kind, shape @ [groups, n, k]: [usize; 3]) -> Self {
        let (floats, values, scales, bytes, exact) = Default::default();
        let mut this = Self { kind, shape, floats, values, scales, bytes, exact };
        let rows = groups * n;
        let mut scales = |count, size: f32| {
            random::<f32>(rng, count).iter().map(|scale| S::from_f32(scale / size)).collect()
        };
        match kind {
            Kind::Plain | Kind::Transposed => this.floats = random(rng, rows * k),
            Kind::Quantised(Format::Fp8) => {
                this.scales = scales(groups * n.div_ceil(128) * k.div_ceil(128), 128.0);
                this.values = (0..rows * k).map(|_| rng.u8(..0x7f) | rng.u8(..) & 0x80).collect();
            }
            Kind::Quantised(Format::Int8) => {
                this.scales = scales(rows, 64.0);
                this.values = (0..rows * k).map(|_| rng.u8(..)).collect();
            }
            Kind::Quantised(format) => {
                if let Format::Int4 { group_size, .. } = format {
                    this.scales = scales(rows * k.checked_div(group_size).unwrap_or(1), 4.0);
                    this.bytes = this.scales.iter().map(|_| rng.u8(..16)).collect();
                } else {
                    this.bytes = (0..rows * k.div_ceil(32)).map(|_| rng.u8(121..126)).collect();
                }
                this.values = (0..rows * k.div_ceil(2)).map(|_| rng.u8(..)).collect();
            }
        }
        this.exact = (0..rows * k).map(|index| this.weight(index / k, index % k)).collect();
        this
    }

    /// `row` counts through all the groups.
    fn weight(&self, row: usize, column: usize) -> f64 {
        let [_, n, k] = self.shape;
        let scale = |index: usize| f64::from(self.scales[index].to_f32());
        let nibble = || self.values[row * k.div_ceil(2) + column / 2] >> (column % 2 * 4) & 0xf;
        match self.kind {
            Kind::Plain => self.floats[row * k + column].to_f32().into(),
            Kind::Transposed => self.floats[(row / n * k + column) * n + row % n].to_f32().into(),
            Kind::Quantised(Format::Fp8) => {
                let block = (row / n * n.div_ceil(128) + row % n / 128) * k.div_ceil(128);
                f64::from(E4m3(self.values[row * k + column]).to_f32())
                    * scale(block + column / 128)
            }
            Kind::Quantised(Format::Int8) => {
                f64::from(self.values[row * k + column] as i8) * scale(row)
            }
            Kind::Quantised(Format::Int4 { group_size, zero_points }) => {
                let group = (row * k + column) / group_size;
                let zero_point = if zero_points { self.bytes[group] } else { 8 };
                (f64::from(nibble()) - f64::from(zero_point)) * scale(group)
            }
            Kind::Quantised(Format::Mxfp4) => {
                let (sign, exponent, mantissa) = (nibble() >> 3, nibble() >> 1 & 3, nibble() & 1);
                let significand = f64::from(exponent.min(1)) + f64::from(mantissa) / 2.0;
                let scale = i32::from(self.bytes[row * k.div_ceil(32) + column / 32]) - 127;
                let magnitude = significand * 2f64.powi(i32::from(exponent.max(1)) - 1 + scale);
                if sign == 0 { magnitude } else { -magnitude }
            }
        }
    }

    pub(crate) fn weights(&self) -> Weights<'_, T> {
        let (Self { floats, values, scales, bytes, .. }, [groups, n, k]) = (self, self.shape);
        let weights = match self.kind {
            Kind::Plain => Weights::new(floats, groups, n, k),
            Kind::Transposed => Weights::transposed(floats, groups, n, k),
            Kind::Quantised(Format::Fp8) => Weights::fp8(cast_slice(values), scales, groups, n, k),
            Kind::Quantised(Format::Int8) => {
                Weights::int8(cast_slice(values), scales, groups, n, k)
            }
            Kind::Quantised(Format::Int4 { group_size, zero_points }) => Weights::int4(
                values,
                scales,
                zero_points.then_some(bytes),
                group_size,
                groups,
                n,
                k,
            ),
            Kind::Quantised(Format::Mxfp4) => Weights::mxfp4(values, bytes, groups, n, k),
        };
        weights.unwrap()
    }
}
