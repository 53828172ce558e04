//! Everything that one rank's engine sends another's, as plain data.
//!
//! Frames travel on the data connection between two ranks, and control messages on the control
//! plane. A change to the bytes of either needs a new wire version, which `golden` enforces.

mod call;
mod control;
mod frame;
#[cfg(test)]
mod golden;
mod group_id;
mod rank_set;

pub use call::{Call, mix};
pub(crate) use call::{CallLog, Stamp};
pub(crate) use control::{CallSummary, ControlMessage, Position, Vote};
pub(crate) use frame::{
    Envelope, GRAIN, HEADER, Header, Kind, MAX_PAYLOAD, POINT_TO_POINT, violation,
};
pub(crate) use group_id::GroupId;
pub(crate) use rank_set::RankSet;
