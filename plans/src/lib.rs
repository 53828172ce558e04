//! Tenon's collectives as data. A [`Plan`] is one rank's steps, over blocks whose sizes are not yet known.
//!
//! A plan does not depend on the count. The executor cuts a call into segments and runs the plan
//! on each, several at a time. Steps start in order. Sends and receives complete later, by the next
//! [`Step::Join`]; all others complete before the next step starts.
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
pub use self::check::{Flaw, Rule, check};
pub use self::cluster::Cluster;
pub use self::collective::Collective;
pub use self::limits::{
    MAX_MERGE_OPERANDS, MAX_PIPELINE_DEPTH, PHASES, SEGMENT_SHIFT, SHARED_SLOT_BYTES,
};
pub use self::model::{Link, Model};
pub use self::numerics::{Numerics, Partials};
pub use self::plan::{Area, Plan, PlanSpec, Range, Step};
pub use self::segments::Segmentation;
