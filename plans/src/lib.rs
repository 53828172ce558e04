//! Tenon's collective algorithms as data. A [`Plan`] lists the steps that one rank takes, much as a
//! schedule does in MSCCL.
//!
//! - A *segment* is the part of a call's data that one run of the plan handles. The executor cuts a
//!   call into segments, and pipelines several at a time.
//! - A *block* is the part of a segment that a step names. Plans count in blocks and never in
//!   bytes, so one plan serves every count and element type.
//! - A *cell* is room for one block, in the caller's buffers or in scratch memory.
//! - *Shared scratch* is memory that the ranks of one node all map. Each rank writes its own
//!   *slot*.
//! - A plan *widens* if it keeps the partial results of a 16-bit reduction in `f32`.
//!
//! Steps start in order. Sends and receives complete by the next [`Step::Join`], which is like
//! `MPI_Waitall`. All other steps complete before the next one starts.
//!
//! Since plans are data, [`check()`] can verify them and a [`Model`] can time them with no I/O.
//!
//! This crate is an interface between Tenon's own crates. Programs see only [`Algorithm`], through
//! the `tenon` crate.

#![forbid(unsafe_code)]

mod algorithm;
mod algorithms;
mod check;
mod cluster;
mod collective;
mod display;
mod limits;
mod model;
mod numerics;
mod plan;
mod segments;

pub use tenon_cpu_kernels::Form;

pub use self::algorithm::{Algorithm, AlgorithmExt, Workload};
pub use self::check::{Rule, Violation, check};
pub use self::cluster::Cluster;
pub use self::collective::Collective;
pub use self::limits::{
    MAX_MERGE_OPERANDS, MAX_PIPELINE_DEPTH, PHASES, SEGMENT_SHIFT, SHARED_SLOT_BYTES,
};
pub use self::model::{Link, Model};
pub use self::numerics::{Numerics, Partials};
pub use self::plan::{Area, Plan, PlanSpec, Range, Step};
pub use self::segments::Segmentation;
