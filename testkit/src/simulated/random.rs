//! What the seed decides about one direction of a connection: its speed, and its faults.

use std::time::Duration;

use fastrand::Rng;

/// The fixed properties of a direction, and when its wire is next free.
pub(super) struct Path {
    pub latency: Duration,
    pub jitter: Duration,
    pub bytes_per_second: f64,
    pub capacity: usize,
    pub free_at: Duration,
}

/// Decides which of an end's reads, or of its writes, are refused or cut short.
pub(super) struct Faults {
    pub rng: Rng,
    /// The probability that a call moves nothing.
    pub refuses: f32,
    /// The probability that a call moves only some of what it could.
    pub shortens: f32,
}

/// A number from `2^low` up to `2^high`, with each power of two in between equally likely.
pub(super) fn log_uniform(rng: &mut Rng, low: u32, high: u32) -> usize {
    let floor = 1u64 << rng.u32(low..high);
    rng.u64(floor..2 * floor) as usize
}

impl Path {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        let latency = Duration::from_micros(log_uniform(rng, 0, 20) as u64);
        Self {
            latency,
            jitter: latency.mul_f64(rng.f64()),
            bytes_per_second: log_uniform(rng, 0, 14) as f64 * 1e6,
            capacity: log_uniform(rng, 8, 20),
            free_at: Duration::ZERO,
        }
    }

    /// Puts `len` bytes on the wire, and returns when they are due.
    pub(super) fn transmit(&mut self, len: usize, now: Duration, rng: &mut Rng) -> Duration {
        let busy = Duration::from_secs_f64(len as f64 / self.bytes_per_second);
        self.free_at = self.free_at.max(now) + busy;
        self.free_at + self.latency + self.jitter.mul_f64(rng.f64())
    }
}

impl Faults {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        Self { refuses: rng.f32() / 4.0, shortens: rng.f32() / 2.0, rng: rng.fork() }
    }

    /// How many bytes move, of the one or more that could.
    pub(super) fn allow(&mut self, possible: usize) -> usize {
        match self.rng.f32() - self.refuses {
            ..0.0 => 0,
            // Cuts near the start split headers and elements, which is where mistakes hide.
            roll if roll < self.shortens / 2.0 => self.rng.usize(1..=possible.min(80)),
            roll if roll < self.shortens => self.rng.usize(1..=possible),
            _ => possible,
        }
    }
}
