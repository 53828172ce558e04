//! Weights with their types erased, so that the code which reads them is compiled once.

use std::fmt;

use super::plane::Plane;
use crate::gemm::kernel::Kernel;

/// A matrix of `n × k` for each group. A weight is its value, less its zero point, times its scale.
#[derive(Clone, Copy)]
pub(crate) struct Matrices<'a> {
    pub(crate) groups: usize,
    pub(in crate::gemm) values: Plane<'a>,
    pub(in crate::gemm) scales: Plane<'a>,
    pub(in crate::gemm) zero_points: Plane<'a>,
    /// Along `k`, `1 << group_shift` weights share a scale. It is [`WHOLE_ROW`] if all of them do.
    pub(in crate::gemm) group_shift: u32,
    pub(in crate::gemm) kernel: &'static Kernel,
}

/// A `group_shift` that exceeds any `k`.
pub(super) const WHOLE_ROW: u32 = usize::BITS - 1;

impl<'a> Matrices<'a> {
    pub(crate) fn n(&self) -> usize {
        self.values.rows
    }

    pub(crate) fn k(&self) -> usize {
        self.values.columns
    }

    pub(super) fn planes(&self) -> [Plane<'a>; 3] {
        [self.values, self.scales, self.zero_points]
    }

    /// The same description, of other planes.
    pub(super) fn with_planes<'b>(&self, planes: [Plane<'b>; 3]) -> Matrices<'b> {
        let ([values, scales, zero_points], &Self { groups, group_shift, kernel, .. }) =
            (planes, self);
        Matrices { groups, values, scales, zero_points, group_shift, kernel }
    }

    /// The same description, of other memory.
    pub(super) fn with_bytes<'b>(&self, bytes: [&'b [u8]; 3]) -> Matrices<'b> {
        let planes = self.planes();
        self.with_planes([0, 1, 2].map(|index| Plane { bytes: bytes[index], ..planes[index] }))
    }

    /// One group's matrix.
    pub(in crate::gemm) fn group(&self, group: usize) -> Self {
        let planes = self.planes().map(|plane| plane.matrix(group, self.groups));
        Self { groups: 1, ..self.with_planes(planes) }
    }
}

impl fmt::Debug for Matrices<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights")
            .field("shape", &[self.groups, self.n(), self.k()])
            .field("values", &self.values.code)
            .field("order", &self.values.order)
            .field("kernel", self.kernel)
            .finish()
    }
}
