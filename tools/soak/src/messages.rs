//! A run of messages from one rank to another, which must all arrive, whole and in order.

use anyhow::{Result, ensure};
use fastrand::Rng;
use tenon::Received;

use crate::round::length;

#[derive(Debug)]
pub(crate) struct Messages {
    /// Each run has a random tag of its own, so that a receive from any rank matches only this run.
    pub(crate) tag: u32,
    lengths: Vec<usize>,
    seed: u64,
}

impl Messages {
    pub(crate) fn draw(rng: &mut Rng, max_len: usize) -> Self {
        let lengths = (0..rng.usize(1..=4)).map(|_| length(rng, max_len)).collect();
        Self { tag: rng.u32(1..), lengths, seed: rng.u64(..) }
    }

    pub(crate) fn count(&self) -> usize {
        self.lengths.len()
    }

    /// A buffer that any of the messages fits in.
    pub(crate) fn buffer(&self) -> Vec<u32> {
        vec![0; self.lengths.iter().copied().max().unwrap_or(0)]
    }

    /// The message at `index`, as `sender` sends it.
    pub(crate) fn nth(&self, sender: usize, index: usize) -> Vec<u32> {
        let mut rng = Rng::with_seed(self.seed ^ (sender << 16 | index) as u64);
        (0..self.lengths[index]).map(|_| rng.u32(..)).collect()
    }

    /// Fails unless a receive into `buffer` got the message at `index` from `sender`.
    pub(crate) fn expect(
        &self,
        sender: usize,
        index: usize,
        Received { source, count, .. }: Received,
        buffer: &[u32],
    ) -> Result<()> {
        ensure!(
            source == sender && buffer[..count] == self.nth(sender, index),
            "{count} elements from {source} are not message {index} from {sender} of {self:?}"
        );
        Ok(())
    }
}
