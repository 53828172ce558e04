//! Which rows belong to which group. The offsets and counts may be on the host or in device memory.

use tenon_cpu_kernels::gemm as cpu;
use tenon_transport_core::Result;

use super::invalid;
use crate::{Gpu, GpuSlice};

/// Where each group's rows lie in `x`, and equally in `y`. Any group may be empty.
///
/// The constructors take offsets and counts in device memory, which are read when the stream
/// reaches the multiplication. The GPU checks them then. An offset that decreases or lies beyond
/// `x`, or a count beyond its room, is an error at the stream's next [check](super::Gemm::check).
///
/// [A layout on the host](cpu::Layout) converts to this type, and is checked as on the CPU.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a>(pub(super) Sizes<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Sizes<'a> {
    Host(cpu::Layout<'a>),
    Device(OnDevice<'a>),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct OnDevice<'a> {
    /// Without offsets, groups start `slab_rows` apart.
    pub(crate) offsets: Option<&'a GpuSlice<u32>>,
    pub(crate) slab_rows: usize,
    /// Without counts, a group fills its room.
    pub(crate) counts: Option<&'a GpuSlice<u32>>,
}

impl<'a> Layout<'a> {
    /// Groups end to end: group `g` is the rows `offsets[g]..offsets[g + 1]`. There may be spare
    /// rows after the last.
    pub fn contiguous(offsets: &'a GpuSlice<u32>) -> Self {
        Self(Sizes::Device(OnDevice { offsets: Some(offsets), slab_rows: 0, counts: None }))
    }

    /// Like [`contiguous`](Self::contiguous), but only the first `counts[g]` rows of group `g` are
    /// in use, as when its start is aligned.
    pub fn padded(offsets: &'a GpuSlice<u32>, counts: &'a GpuSlice<u32>) -> Self {
        Self(Sizes::Device(OnDevice { offsets: Some(offsets), slab_rows: 0, counts: Some(counts) }))
    }

    /// A slab of `slab_rows` rows for each group, of which the first `counts[g]` are in use.
    pub fn masked(slab_rows: usize, counts: &'a GpuSlice<u32>) -> Self {
        Self(Sizes::Device(OnDevice { offsets: None, slab_rows, counts: Some(counts) }))
    }
}

impl<'a> From<cpu::Layout<'a>> for Layout<'a> {
    fn from(layout: cpu::Layout<'a>) -> Self {
        Self(Sizes::Host(layout))
    }
}

impl OnDevice<'_> {
    /// Checks that this describes `groups` groups on `gpu`, and returns the number of rows, used or
    /// not, if it fixes one.
    pub(super) fn check(&self, gpu: &Gpu, groups: usize) -> Result<Option<usize>> {
        let lists = [("offsets", self.offsets, groups + 1), ("counts", self.counts, groups)];
        for (name, list, needed) in lists {
            let Some(list) = list else { continue };
            gpu.check(name, list, size_of::<u32>())?;
            if list.len() != needed {
                return Err(invalid(format!(
                    "`{name}` has {} entries, but `weights` has {groups} groups, which take {needed}",
                    list.len()
                )));
            }
        }
        Ok(self.offsets.is_none().then(|| self.slab_rows.saturating_mul(groups)))
    }
}
