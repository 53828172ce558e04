//! How long an operation of a store may block.

use std::time::{Duration, Instant};

use tenon_transport_core::parse::LONGEST;

use crate::clock;

#[derive(Clone, Copy, Debug)]
pub(super) struct Patience {
    each: Duration,
    last: Option<Instant>,
}

impl Patience {
    pub(super) const DEFAULT: Self = Self { each: Duration::from_secs(10), last: None };

    pub(super) fn each(self, timeout: Duration) -> Self {
        Self { each: timeout.min(LONGEST), ..self }
    }

    pub(super) fn until(self, deadline: Instant) -> Self {
        Self { last: Some(deadline), ..self }
    }

    /// The deadline of an operation that starts now.
    pub(super) fn deadline(self) -> Instant {
        let deadline = clock::now() + self.each;
        self.last.map_or(deadline, |last| last.min(deadline))
    }
}
