//! The device memory of a [`Rows`]: its own, or that of another library's allocator.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use tenon_ep::Rows;
use tenon_ep::backend::{ExchangePlan, RowArrays, RowsExt};
use tenon_ep::layout::TokenFormat;
use tenon_transport_core::Result;

use crate::runtime::buffer::Owner;
use crate::{GpuBuffer, GpuSlice, Stream};

/// One of the arrays of a [`Rows`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowsArray {
    /// [`Rows::values`].
    Values,
    /// [`Rows::scales`].
    Scales,
    /// [`Rows::weights`].
    Weights,
    /// [`Rows::offsets`].
    Offsets,
    /// [`Rows::counts`].
    Counts,
}

/// Rows that own no memory, and take no call of the driver to make or drop. Each dispatch calls
/// `allocate` once for each array, with its number of elements, which may be zero. That returns the
/// array's address, and an error from it fails the exchange.
///
/// # Safety
/// Each address must be that of so many aligned elements on the exchange's GPU. They must stay
/// allocated until the work that uses them has ended, which includes the replays of a graph.
pub unsafe fn borrowed_rows<R: Pod>(
    allocate: impl Fn(RowsArray, usize) -> Result<u64> + Send + Sync + 'static,
) -> Rows<R, Stream> {
    fn array<T>(allocate: &Allocate, which: RowsArray) -> Array<T> {
        Array::Borrowed(Borrowed { allocate: allocate.clone(), which, address: 0, len: 0 })
    }
    let allocate: Allocate = Arc::new(allocate);
    Rows::from_arrays(RowArrays {
        values: array(&allocate, RowsArray::Values),
        scales: array(&allocate, RowsArray::Scales),
        weights: array(&allocate, RowsArray::Weights),
        offsets: array(&allocate, RowsArray::Offsets),
        counts: array(&allocate, RowsArray::Counts),
    })
}

type Allocate = Arc<dyn Fn(RowsArray, usize) -> Result<u64> + Send + Sync>;

/// The memory of one array.
#[derive(Debug, Default)]
pub enum Array<T> {
    #[default]
    Empty,
    Owned(GpuBuffer<T>),
    Borrowed(Borrowed),
}

/// An array of [`borrowed_rows`], with the memory that it was last given.
pub struct Borrowed {
    allocate: Allocate,
    which: RowsArray,
    address: u64,
    len: usize,
}

/// The allocations of the arrays that `rows` own.
pub(super) fn owners<R: Pod>(rows: &Rows<R, Stream>) -> impl Iterator<Item = &Arc<Owner>> {
    let RowArrays { values, scales, weights, offsets, counts } = rows.arrays();
    [values.owner(), scales.owner(), weights.owner(), offsets.owner(), counts.owner()]
        .into_iter()
        .flatten()
}

/// Whether a low-latency dispatch of tokens in `format` can fill `rows` without allocating.
pub(super) fn have_room<R: Pod>(
    rows: &Rows<R, Stream>,
    stream: &Stream,
    plan: &ExchangePlan,
    format: TokenFormat,
) -> bool {
    let RowArrays { values, scales, weights, offsets, counts } = rows.arrays();
    let (len, experts) = (plan.max_rows, plan.local_experts.len());
    values.has_room(stream, len * format.values / size_of::<R>())
        && scales.has_room(stream, len * format.scales() / size_of::<f32>())
        && weights.has_room(stream, len)
        && offsets.has_room(stream, experts + 1)
        && counts.has_room(stream, experts)
}

impl<T: Pod> Array<T> {
    fn owner(&self) -> Option<&Arc<Owner>> {
        match self {
            Self::Owned(buffer) => Some(&buffer.owner),
            _ => None,
        }
    }

    fn has_room(&self, stream: &Stream, len: usize) -> bool {
        matches!(self, Self::Borrowed(_)) || len <= self.capacity_on(stream)
    }

    /// The elements that the array owns on the GPU of `stream`.
    fn capacity_on(&self, stream: &Stream) -> usize {
        match self {
            Self::Owned(buffer) if buffer.gpu().ordinal() == stream.gpu().ordinal() => buffer.len(),
            _ => 0,
        }
    }

    /// Makes room for `len` elements on the GPU of `stream`, and for no more than `most`.
    pub(super) fn grow(&mut self, stream: &Stream, len: usize, most: usize) -> Result<()> {
        let had = self.capacity_on(stream);
        if let Self::Borrowed(array) = self {
            (array.address, array.len) = ((array.allocate)(array.which, len)?, len);
        } else if had < len {
            *self = Self::Empty;
            // Allocating waits for the GPU, so an array that has had to grow once gets spare room.
            let roomy = most.min(len + len / 8).max(len);
            *self = Self::Owned(stream.zeros(if had == 0 { len } else { roomy })?);
        }
        Ok(())
    }

    /// The address of the first element.
    pub(super) fn address(&self) -> u64 {
        match self {
            Self::Empty => 0,
            Self::Owned(buffer) => buffer.address(),
            Self::Borrowed(array) => array.address,
        }
    }

    /// The first `len` elements, or all if there are fewer. The pointer is never null.
    pub(super) fn front(&self, len: usize) -> *mut GpuSlice<T> {
        let (address, held) = match self {
            Self::Empty => (0, 0),
            Self::Owned(buffer) => (buffer.address(), buffer.len()),
            Self::Borrowed(array) => (array.address, array.len),
        };
        GpuSlice::at(address.max(1), len.min(held))
    }
}

impl fmt::Debug for Borrowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{} borrowed elements at {:#x}]", self.len, self.address)
    }
}
