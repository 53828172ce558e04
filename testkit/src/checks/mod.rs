//! What [`conformance!`](crate::conformance) expands to: one function for each test.
//!
//! This module is public only because the macro's expansion must name it. It may change in any
//! release.

pub mod allocations;
pub mod messages;
pub mod pairs;
mod script;
pub mod windows;

use crate::Subject;

/// `subject` with other thresholds, so that small messages take the paths of large ones.
pub fn with_thresholds(subject: Subject, eager_limit: usize, frame_size: usize) -> Subject {
    Subject { config: subject.config.eager_limit(eager_limit).frame_size(frame_size), ..subject }
}
