//! Writes this rank's slot in shared scratch, with plain or non-temporal stores, whichever is
//! faster.
//!
//! A plain store must first take its cache line back from the cores that last read it. That is
//! cheap between cores that share a cache. Between those that do not, it is several times slower
//! than a non-temporal store, which bypasses the caches. Ranks move between cores, and a virtual
//! machine hides where its cores are, so a periodic *trial* times both. Readers see the same bytes
//! either way.

use std::cell::Cell;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use tenon_cpu_kernels::copy;
use tenon_cpu_kernels::rows::copy_past_cache;

/// Shorter copies always use plain stores, since they take less time than one trip to memory.
const SHORTEST: usize = 4 << 10;
/// A trial times this many copies of each kind and takes the median, which ignores one interrupt.
const SAMPLES: usize = 3;
/// A trial runs once in this many copies, which keeps its cost near 1%.
const PERIOD: usize = 512;
/// The copies in each period before its trial. The very first ones pay for page faults.
const SETTLING: usize = 32;
/// Bypassing the caches slows the readers too, so it must be this much quicker.
const MARGIN: f32 = 1.25;

#[derive(Default)]
pub(super) struct SlotWriter {
    copies: Cell<usize>,
    /// Whether the last trial chose non-temporal stores.
    bypasses: Cell<bool>,
    /// The seconds per byte of each sample in the trial: plain stores, then non-temporal ones.
    costs: Cell<[[f32; SAMPLES]; 2]>,
}

impl SlotWriter {
    #[inline]
    pub(super) fn copy_to_slot(&self, slot: &mut [u8], bytes: &[u8]) {
        if bytes.len() < SHORTEST {
            return copy(slot, bytes);
        }
        match self.next_sample() {
            Some(sample) => {
                let start = Instant::now();
                write(sample >= SAMPLES, slot, bytes);
                // The fence drains the store buffer, so that the time includes the stores.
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

    /// Runs one period whose trial measures `costs`, and returns whether it chose non-temporal
    /// stores.
    fn bypasses_after(slot_writer: &SlotWriter, costs: [f32; 2 * SAMPLES]) -> bool {
        let samples = (0..PERIOD).filter_map(|_| slot_writer.next_sample());
        samples.for_each(|sample| slot_writer.record(sample, costs[sample]));
        slot_writer.bypasses.get()
    }

    #[test]
    fn it_follows_the_cores_as_they_move() {
        let slot_writer = SlotWriter::default();
        assert!(bypasses_after(&slot_writer, [12.0, 11.0, 13.0, 4.0, 5.0, 4.0]));
        assert!(!bypasses_after(&slot_writer, [2.0, 2.0, 2.0, 4.0, 5.0, 4.0]));
    }

    #[test]
    fn neither_one_slow_copy_nor_a_small_gain_sways_it() {
        let slot_writer = SlotWriter::default();
        assert!(!bypasses_after(&slot_writer, [2.0, 900.0, 2.0, 4.0, 4.0, 4.0]));
        assert!(!bypasses_after(&slot_writer, [4.4, 4.4, 4.4, 4.0, 4.0, 4.0]));
        assert!(bypasses_after(&slot_writer, [12.0, 12.0, 12.0, 900.0, 4.0, 4.0]));
    }

    #[test]
    fn every_copy_is_whole_in_and_out_of_trials() {
        let (slot_writer, mut slot) = (SlotWriter::default(), vec![0; SHORTEST + 7]);
        for turn in 1..=2 * PERIOD {
            let bytes = vec![turn as u8; slot.len()];
            slot_writer.bypasses.set(turn > PERIOD);
            slot_writer.copy_to_slot(&mut slot, &bytes);
            assert_eq!(slot, bytes);
        }
    }
}
