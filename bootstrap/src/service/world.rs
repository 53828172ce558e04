//! What the service knows of one of its rank's worlds.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};

use super::{JobIdentity, Standing};
use crate::lock;
use crate::report::{Fate, WorldReport};

/// One rank of a world, as its service presents it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub rank: usize,
    pub host: String,
    pub pid: u32,
    /// A random id of its process.
    pub process: u64,
    /// Where its service listens.
    pub addresses: Vec<SocketAddr>,
    pub holds_store_port: bool,
}

/// The ranks that a world has lost. The engine keeps it up to date, so that the service needs no
/// lock of the engine's to read it.
#[derive(Debug, Default)]
pub struct Losses(Mutex<BTreeMap<usize, Fate>>);

impl Losses {
    /// Notes what became of `rank`, which may be this one. A failure outweighs having left.
    pub fn note(&self, rank: usize, fate: Fate) {
        let mut losses = lock(&self.0);
        let known = losses.entry(rank).or_insert(fate);
        *known = fate.max(*known);
    }

    pub(crate) fn of(&self, rank: usize) -> Option<Fate> {
        lock(&self.0).get(&rank).copied()
    }
}

/// Reads a world's engine for `tenon inspect`, from the service's thread.
pub trait Observer: Send + Sync {
    /// What the engine is doing, or `None` if it is locked for long. It must change nothing.
    fn report(&self) -> Option<WorldReport>;
}

pub(crate) struct World {
    pub job: JobIdentity,
    /// This rank's number.
    pub rank: usize,
    /// In the order of their numbers.
    pub listings: Vec<Listing>,
    pub losses: Arc<Losses>,
    pub observer: Weak<dyn Observer>,
}

impl World {
    /// Whether this rank is still part of it.
    pub(super) fn is_current(&self) -> bool {
        self.losses.of(self.rank).is_none()
    }

    /// The ranks that are not known to be gone.
    pub(crate) fn live(&self) -> impl Iterator<Item = &Listing> {
        self.listings.iter().filter(|listing| self.losses.of(listing.rank).is_none())
    }

    /// How things stand with the number `rank`, for the `process` that would like to have it.
    pub(super) fn standing(&self, rank: usize, process: Option<u64>) -> Standing {
        let listing = match self.listings.binary_search_by_key(&rank, |listing| listing.rank) {
            Ok(place) => &self.listings[place],
            Err(place) if place < self.listings.len() => return Standing::Failed,
            Err(_) => return Standing::Free,
        };
        match self.losses.of(rank) {
            Some(Fate::Failed) => Standing::Failed,
            Some(Fate::Left) => Standing::Free,
            None if self.listings.iter().any(|it| Some(it.process) == process) => Standing::Asker,
            None if rank == self.rank => Standing::Responder,
            None => Standing::Held(listing.addresses.clone()),
        }
    }
}
