//! Measures a wait, leaving out the time during which this process did not run.
//!
//! The system's clock goes on while a job is suspended. So a wait reads the clock at short, regular
//! intervals, and a much longer gap between two readings counts only as a short one.

use std::time::{Duration, Instant};

/// A gap up to this long always counts in full, since a busy machine makes such gaps too.
const JITTER: Duration = Duration::from_millis(100);

/// The time for which this process has run since the first reading.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stopwatch {
    /// `None` until the first reading, at which the time starts.
    last: Option<Instant>,
    elapsed: Duration,
}

impl Stopwatch {
    pub(crate) fn started() -> Self {
        Self { last: Some(Instant::now()), elapsed: Duration::ZERO }
    }

    /// The longest that a wait of `limit` may sleep between two readings.
    pub fn interval(limit: Duration) -> Duration {
        (limit / 32).clamp(JITTER / 4, 5 * JITTER)
    }

    /// Takes a reading for a wait of `limit`, and returns the time so far.
    pub fn read(&mut self, now: Instant, limit: Duration) -> Duration {
        let gap = self.last.replace(now).map_or(Duration::ZERO, |last| now.duration_since(last));
        self.elapsed += gap.min(Self::interval(limit) + JITTER);
        self.elapsed
    }

    /// Takes a reading, and returns how much of `limit` is left.
    pub(crate) fn left(&mut self, now: Instant, limit: Duration) -> Duration {
        limit.saturating_sub(self.read(now, limit))
    }

    /// Sets the time back, or forward, so that `left` remains of `limit`.
    pub(crate) fn set_left(&mut self, left: Duration, limit: Duration) {
        self.elapsed = limit.saturating_sub(left);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regular_readings_count_in_full_and_a_suspension_hardly_at_all() {
        let (limit, mut now) = (Duration::from_secs(600), Instant::now());
        let (mut stopwatch, interval) = (Stopwatch::default(), Stopwatch::interval(limit));
        for reading in 0..100 {
            assert_eq!(stopwatch.left(now, limit), limit - reading * interval);
            now += interval;
        }
        let left = stopwatch.left(now + 10 * limit, limit);
        assert_eq!(left, limit - 100 * interval - JITTER);
    }
}
