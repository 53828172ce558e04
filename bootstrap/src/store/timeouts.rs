//! How long an operation of a store may block.

use std::time::{Duration, Instant};

use tenon_transport_core::parse::LONGEST;

use crate::clock;

/// A timeout for each operation, and perhaps a deadline for all of them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timeouts {
    each: Duration,
    overall: Option<Instant>,
}

impl Timeouts {
    pub(super) const DEFAULT: Self = Self { each: Duration::from_secs(10), overall: None };

    pub(super) fn each(self, timeout: Duration) -> Self {
        Self { each: timeout.min(LONGEST), ..self }
    }

    pub(super) fn until(self, deadline: Instant) -> Self {
        Self { overall: Some(deadline), ..self }
    }

    /// The deadline of an operation that starts now.
    pub(super) fn deadline(self) -> Instant {
        let deadline = clock::now() + self.each;
        self.overall.map_or(deadline, |overall| overall.min(deadline))
    }
}
