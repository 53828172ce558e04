//! Weights that have been put in [panels](crate::gemm::panel) once, so that no call has to.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice};

use super::Weights;
use super::matrices::Matrices;
use super::plane::{Order, Plane};
use crate::Float;
use crate::gemm::error::Error;
use crate::gemm::panel::{DEPTH, PANEL, Words};
use crate::gemm::prefetch::Prefetch;

/// A copy of weights of any format, aligned and in the order in which kernels read them.
///
/// ```
/// use tenon::gemm::{self, Layout, PackedWeights, Weights};
///
/// let packed = PackedWeights::new(Weights::new(&[2.0f32, 3.0], 1, 1, 2)?)?;
/// let mut y = [0.0f32];
/// gemm::grouped(&[10.0, 1.0], packed.weights(), Layout::contiguous(&[0, 1]), &mut y)?;
/// assert_eq!(y, [23.0]);
/// # Ok::<(), tenon::Error>(())
/// ```
#[derive(Clone)]
pub struct PackedWeights<T> {
    planes: [Vec<Words>; 3],
    /// Describes the planes, but has none of their bytes.
    matrices: Matrices<'static>,
    rows: PhantomData<T>,
}

impl<T: Float> PackedWeights<T> {
    /// Copies and packs `weights`.
    ///
    /// # Errors
    ///
    /// If there is no memory for the copy.
    pub fn new(weights: Weights<'_, T>) -> Result<Self, Error> {
        let from = weights.matrices;
        let [values, scales, zero_points] = from.planes().map(|plane| pack(plane, &from));
        let packed = from.planes().map(|plane| Plane { bytes: &[], order: Order::Packed, ..plane });
        let planes = [values?, scales?, zero_points?];
        Ok(Self { planes, matrices: from.with_planes(packed), rows: PhantomData })
    }

    /// The weights, to multiply by.
    pub fn weights(&self) -> Weights<'_, T> {
        Weights::of(self.matrices.with_bytes(self.planes.each_ref().map(|plane| cast_slice(plane))))
    }
}

impl<T: Float> fmt::Debug for PackedWeights<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PackedWeights").field(&self.weights()).finish()
    }
}

fn pack(
    plane: Plane<'_>,
    &Matrices { groups, kernel, .. }: &Matrices<'_>,
) -> Result<Vec<Words>, Error> {
    let mut packed = Vec::new();
    if plane.bytes.is_empty() {
        return Ok(packed);
    }
    let (panels, words) = (plane.rows.div_ceil(PANEL), plane.words());
    let total = (groups * panels).saturating_mul(words);
    packed.try_reserve_exact(total).map_err(|_| {
        let size = total.saturating_mul(size_of::<Words>());
        Error::new(format!("no memory for {size} bytes of packed weights: use them as they lie"))
    })?;
    let mut buffer = [Words::zeroed(); DEPTH];
    for matrix in (0..groups).map(|group| plane.matrix(group, groups)) {
        for panel in 0..panels {
            for start in (0..words).step_by(DEPTH) {
                let part = (panel, start..words.min(start + DEPTH));
                packed.extend(matrix.read(part, kernel, &mut buffer, &mut Prefetch::idle()));
            }
        }
    }
    Ok(packed)
}
