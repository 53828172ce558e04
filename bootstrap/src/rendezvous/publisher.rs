//! Rank 0's side of the store: it publishes its address, and watches for another rank 0.

use std::time::Instant;

use tenon_transport_core::{Error, ErrorKind, Result};

use super::keys::{LeaderRecord, RendezvousKeys};
use super::{messages, pause_after};
use crate::auth::{Identity, Nonce};
use crate::clock;

/// Rewrites rank 0's record in the store whenever a follower takes a ticket.
pub(super) struct Publisher {
    keys: RendezvousKeys,
    job: Nonce,
    /// The counter in the record that was last written, and when that was.
    written: Option<i64>,
    changed: Instant,
    /// When to poll the store next.
    pub due: Instant,
    /// The number and wire version of a rank that could not verify the record, and when its report
    /// was read.
    pub auth_failure: Option<(usize, u8, Instant)>,
    /// Whether another rank 0 has overwritten the record.
    pub displaced: bool,
    /// The store's last error. It is retried, as it may not have started yet.
    pub store_error: Option<Error>,
}

impl Publisher {
    pub(super) fn new(keys: RendezvousKeys, job: Nonce) -> Self {
        let now = clock::now();
        let (written, auth_failure, displaced, store_error) = Default::default();
        Self { keys, job, written, changed: now, due: now, auth_failure, displaced, store_error }
    }

    /// Polls the store if that is due. Fails only if another rank 0 is writing too, or if
    /// the store is misconfigured.
    pub(super) fn refresh(&mut self, me: &Identity, now: Instant) -> Result<()> {
        if now >= self.due {
            self.store_error = self.rewrite(me, now).err();
            self.due = clock::now() + pause_after(now - self.changed);
        }
        if let Some(error) = self.store_error.as_ref().filter(|e| e.kind() == ErrorKind::Config) {
            return Err(error.clone());
        }
        if self.displaced {
            return Err(messages::duplicate(
                0,
                "another one overwrote this one's record in the store",
            ));
        }
        Ok(())
    }

    fn rewrite(&mut self, me: &Identity, now: Instant) -> Result<()> {
        let other = self.keys.leader()?.filter(|found| found.job != self.job);
        self.displaced = self.written.is_some() && other.is_some();
        if self.displaced {
            return Ok(());
        }
        let counter = self.keys.counter()?;
        if self.written != Some(counter) {
            let record =
                LeaderRecord::new(&me.key, self.job, counter, me.endpoint.addresses.clone());
            self.keys.set_leader(&record)?;
            (self.written, self.changed) = (Some(counter), now);
            let auth_failure =
                self.keys.auth_failure()?.filter(|auth_failure| auth_failure.job == self.job);
            let known = self.auth_failure.map(|(rank, ..)| rank);
            if let Some(auth_failure) =
                auth_failure.filter(|auth_failure| Some(auth_failure.rank) != known)
            {
                self.auth_failure = Some((auth_failure.rank, auth_failure.version, now));
            }
        }
        Ok(())
    }
}
