//! The limits that every plan keeps to, and that the executors rely on.
//!
//! Two of them describe the engine's shared scratch memory. This crate does not depend on the engine,
//! so `tenon-collectives` asserts at compile time that the two agree.

/// The most segments of one call that are in flight at once.
pub const MAX_PIPELINE_DEPTH: usize = 4;

/// A message's tag holds its number within the segment below this bit, and the segment's number from
/// this bit up.
pub const SEGMENT_SHIFT: u32 = 24;

/// The most operands of a [merge](crate::Step::Merge). It bounds a plan's scratch memory, and is
/// as many as a GPU's kernel takes.
pub const MAX_MERGE_OPERANDS: usize = 8;

/// The size of a rank's slot in shared scratch memory, which holds all its cells of one segment.
pub const SHARED_SLOT_BYTES: usize = 64 << 10;

/// How many times a rank may [signal](crate::Step::Signal) in one segment.
pub const PHASES: u64 = 4;
