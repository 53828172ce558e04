//! What the executor needs of an accelerator. Addresses are the accelerator's.
//!
//! Every method that returns a `Result` fails with the error of the accelerator's driver.

#![allow(clippy::missing_errors_doc, reason = "they all fail alike, as the module's comment says")]

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use tenon_cpu_kernels::{DType, Form, Op};
use tenon_transport_core::{Memory, Result};

/// The size of the name by which another process maps some memory.
pub const HANDLE: usize = 128;

/// A back end's reductions of one element type, loaded and ready to be queued.
pub type Routine = Arc<dyn Any + Send + Sync>;

/// An accelerator, and the stream of it on which a caller works. Any method may block, except that
/// [`flush`](Self::flush) must be brief.
///
/// # Safety
/// Memory must be as large as was asked for, and each method must do what it says.
pub unsafe trait Compute: Debug + Send + Sync {
    /// The accelerator's number in this process.
    fn ordinal(&self) -> usize;

    /// Checks that the argument `name` lies on this accelerator, and is aligned.
    fn check(&self, name: &str, address: u64, len: usize, alignment: usize) -> Result<()>;

    /// Marks the end of what has been queued on the stream so far.
    fn mark(&self) -> Result<Box<dyn Mark>>;

    /// Makes `count` queues, whose work never waits for the caller's. They may wait for each other.
    fn queues(&self, count: usize) -> Result<Vec<Box<dyn Queue>>>;

    /// Allocates `len` bytes on the accelerator.
    fn allocate(&self, len: usize) -> Result<Memory>;

    /// Allocates `len` bytes on the accelerator for peers to reach, and for a card too if asked.
    fn export(&self, len: usize, for_card: bool) -> Result<Exported>;

    /// Maps what another rank of this node has exported.
    fn import(&self, handle: &[u8; HANDLE]) -> Result<Memory>;

    /// Allocates `len` bytes of the host's, and gives the address at which the accelerator has them.
    fn pin(&self, len: usize) -> Result<(Memory, u64)>;

    /// Makes what a card has written visible to work that is queued from now on.
    fn flush(&self) -> Result<()>;

    /// Loads the reductions of `dtype`.
    fn routine(&self, dtype: DType) -> Result<Routine>;
}

/// An accelerator's memory that peers can reach.
#[derive(Debug)]
pub struct Exported {
    /// The bytes, in a form that a card can register if that was asked for.
    pub memory: Memory,
    /// Their name, or why other processes cannot map them.
    pub handle: Result<[u8; HANDLE]>,
}

/// A point in a stream.
pub trait Mark: Send {
    /// Whether all before it has run. It never blocks.
    fn is_reached(&self) -> Result<bool>;
}

/// Work for an accelerator, which runs in order. No method blocks, but dropping it waits.
///
/// # Safety
/// The work must have ended when [`is_idle`](Self::is_idle) says so or the queue has been dropped,
/// even after an error, and may touch only the bytes that it names.
pub unsafe trait Queue: Send {
    /// Queues a copy of `len` bytes.
    ///
    /// # Safety
    /// The ranges must be disjoint, and stay valid and free of conflicting use until it has run.
    unsafe fn copy(&mut self, into: u64, from: u64, len: usize) -> Result<()>;

    /// Queues a reduction.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), except that an operand may be the very range that is written.
    /// All must be aligned to their elements.
    unsafe fn fold(&mut self, fold: &Fold<'_>) -> Result<()>;

    /// Queues a stage of a reduction of 16-bit floats.
    ///
    /// # Safety
    /// As for [`fold`](Self::fold). A range in [`Form::Wide`] holds `f32`.
    unsafe fn merge(&mut self, merge: &Merge<'_>) -> Result<()>;

    /// Whether all its work has run.
    fn is_idle(&mut self) -> Result<bool>;
}

/// A reduction from left to right, with the bits that [`Reducer`](tenon_cpu_kernels::Reducer) gives.
#[derive(Debug)]
pub struct Fold<'a> {
    /// From [`Compute::routine`], which decides the element type.
    pub routine: &'a Routine,
    /// The operation. An average only adds.
    pub op: Op,
    /// Whether partial results of `f16` and `bf16` are kept in `f32`.
    pub widened: bool,
    /// What to divide the result by, if anything.
    pub divisor: Option<usize>,
    /// One or more.
    pub operands: &'a [u64],
    /// Where the result goes.
    pub into: u64,
    /// The size in bytes of each operand.
    pub len: usize,
}

/// A reduction in `f32`, with the bits that [`Reducer::merge`](tenon_cpu_kernels::Reducer::merge)
/// gives.
#[derive(Debug)]
pub struct Merge<'a> {
    /// From [`Compute::routine`], for `f16` or `bf16`.
    pub routine: &'a Routine,
    /// A sum, a product or an average.
    pub op: Op,
    /// The size of the group, by which a finished average is divided.
    pub ranks: usize,
    /// From one to [`MAX_MERGE_OPERANDS`](tenon_plans::MAX_MERGE_OPERANDS).
    pub operands: &'a [(u64, Form)],
    /// Where the result goes.
    pub into: (u64, Form),
    /// The number of elements in each operand.
    pub count: usize,
}

/// Elements in an accelerator's memory.
///
/// # Safety
/// They must stay allocated, and in one place, for as long as the value lives.
pub unsafe trait Resident {
    /// Their type.
    type Element;

    /// Their address and their number.
    fn extent(&self) -> (u64, usize);
}

/// Such elements, which their holder may write.
///
/// # Safety
/// The holder must have them to itself.
pub unsafe trait ResidentMut: Resident {}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        // SAFETY: it keeps what it points to alive.
        unsafe impl<R: Resident + ?Sized> Resident for $pointer {
            type Element = R::Element;

            fn extent(&self) -> (u64, usize) {
                R::extent(self)
            }
        }
    )*};
}

pointers!(&R, &mut R, Arc<R>);

// SAFETY: the borrow is exclusive.
unsafe impl<R: ResidentMut + ?Sized> ResidentMut for &mut R {}
