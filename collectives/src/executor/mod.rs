//! The tasks that the engine runs: a plan, or a point-to-point transfer.
//!
//! They reach the caller's buffers through [`Span`]s. Whoever puts a task in the engine must keep
//! those buffers alive and untouched until it has come out again.

mod layout;
mod run;
mod slot_writer;
mod span;
mod transfer;
mod vector;

pub(crate) use self::layout::{Layout, Side};
pub(crate) use self::run::Run;
pub(crate) use self::span::Pinned;
pub use self::span::Span;
pub use self::transfer::Received;
pub(crate) use self::transfer::Transfer;
pub(crate) use self::vector::{Resize, resize_vec};

// Plans are made and checked without the engine, for shared scratch memory of this shape.
const _: () = assert!(tenon_plans::SHARED_SLOT_BYTES == tenon_engine::SLOT_BYTES);
const _: () = assert!(tenon_plans::PHASES == tenon_engine::PHASES);
