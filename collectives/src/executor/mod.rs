//! The tasks that the engine runs: a plan, or a point-to-point transfer.
//!
//! They reach the caller's buffers through [`Span`]s. Whoever puts a task in the engine must keep
//! those buffers alive and untouched until it has come out again.

mod layout;
mod publisher;
mod run;
mod span;
mod transfer;

pub(crate) use self::layout::{Layout, Segment, Side, is_never_cut, segments};
pub(crate) use self::run::{LANES, Run, SEGMENT_SHIFT};
pub(crate) use self::span::{Pinned, Span};
pub use self::transfer::Received;
pub(crate) use self::transfer::Transfer;
