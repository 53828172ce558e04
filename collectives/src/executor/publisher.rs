//! Writes a rank's slot on the board in whichever way is quicker between the cores at hand.
//!
//! A plain store must first take its cache line back from those who last read it. Between cores
//! that share a cache that is cheap. Between those that do not, it is several times slower than
//! going through memory. Ranks move, and a virtual machine hides where its cores are, so both ways
//! are timed now and then. Readers see the same bytes either way.

use std::cell::Cell;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use tenon_cpu_kernels::copy;
use tenon_cpu_kernels::rows::copy_past_cache;

/// A shorter copy is over before the wait for memory is.
const SHORTEST: usize = 4 << 10;
/// A trial makes this many copies in each way, so that one interrupt cannot sway it.
const SAMPLES: usize = 3;
/// A trial begins once in so many copies, which keeps its cost near 1% ...
const PERIOD: usize = 512;
/// ... and only after these, since the first to touch a page pay for that.
const SETTLING: usize = 32;
/// Bypassing the caches slows the readers too, so it must be this much quicker.
const MARGIN: f32 = 1.25;

#[derive(Default)]
pub(super) struct Publisher {
    copies: Cell<usize>,
    bypasses: Cell<bool>,
    /// The seconds for a byte in each sample of the trial: plain, then bypassing.
    costs: Cell<[[f32; SAMPLES]; 2]>,
}

impl Publisher {
    #[inline]
    pub(super) fn publish(&self, slot: &mut [u8], bytes: &[u8]) {
        if bytes.len() < SHORTEST {
            return copy(slot, bytes);
        }
        match self.next_sample() {
            Some(sample) => {
                let start = Instant::now();
                write(sample >= SAMPLES, slot, bytes);
                // Until the stores have left the core, they have not been paid for.
                fence(Ordering::SeqCst);
                self.record(sample, start.elapsed().as_secs_f32() / bytes.len() as f32);
            }
            None => write(self.bypasses.get(), slot, bytes),
        }
    }

    /// Counts a copy, and returns its place in a trial, if it has one.
    #[inline]
    fn next_sample(&self) -> Option<usize> {
        let turn = self.copies.replace((self.copies.get() + 1) % PERIOD);
        turn.checked_sub(SETTLING).filter(|&sample| sample < 2 * SAMPLES)
    }

    fn record(&self, sample: usize, cost: f32) {
        let mut costs = self.costs.get();
        costs.as_flattened_mut()[sample] = cost;
        self.costs.set(costs);
        if sample + 1 == 2 * SAMPLES {
            let [plain, bypassing] = costs.map(|mut costs| {
                costs.sort_unstable_by(f32::total_cmp);
                costs[SAMPLES / 2]
            });
            self.bypasses.set(plain > MARGIN * bypassing);
        }
    }
}

#[inline]
fn write(bypass: bool, slot: &mut [u8], bytes: &[u8]) {
    if bypass { copy_past_cache(slot, bytes) } else { copy(slot, bytes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Goes through one period, in whose trial the copies cost so much.
    fn bypasses_after(publisher: &Publisher, costs: [f32; 2 * SAMPLES]) -> bool {
        let samples = (0..PERIOD).filter_map(|_| publisher.next_sample());
        samples.for_each(|sample| publisher.record(sample, costs[sample]));
        publisher.bypasses.get()
    }

    #[test]
    fn it_follows_the_cores_as_they_move() {
        let publisher = Publisher::default();
        assert!(bypasses_after(&publisher, [12.0, 11.0, 13.0, 4.0, 5.0, 4.0]));
        assert!(!bypasses_after(&publisher, [2.0, 2.0, 2.0, 4.0, 5.0, 4.0]));
    }

    #[test]
    fn neither_one_slow_copy_nor_a_small_gain_sways_it() {
        let publisher = Publisher::default();
        assert!(!bypasses_after(&publisher, [2.0, 900.0, 2.0, 4.0, 4.0, 4.0]));
        assert!(!bypasses_after(&publisher, [4.4, 4.4, 4.4, 4.0, 4.0, 4.0]));
        assert!(bypasses_after(&publisher, [12.0, 12.0, 12.0, 900.0, 4.0, 4.0]));
    }

    #[test]
    fn every_copy_is_whole_in_and_out_of_trials() {
        let (publisher, mut slot) = (Publisher::default(), vec![0; SHORTEST + 7]);
        for turn in 1..=2 * PERIOD {
            let bytes = vec![turn as u8; slot.len()];
            publisher.bypasses.set(turn > PERIOD);
            publisher.publish(&mut slot, &bytes);
            assert_eq!(slot, bytes);
        }
    }
}
