//! The host, process and address of every rank, for connecting to it and for naming it in errors.

use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::auth::Endpoint;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    /// The host's name, or the `node` setting.
    pub host: String,
    pub pid: u32,
    /// Where its control thread listens.
    pub addresses: Vec<SocketAddr>,
}

impl Member {
    pub(crate) fn name(&self, rank: usize) -> String {
        format!("rank {rank} ({}, pid {})", self.host, self.pid)
    }
}

/// Every rank of a world, in order. Cheap to clone.
#[derive(Clone, Debug, Default)]
pub struct Members(Arc<[Member]>);

impl Members {
    /// `rank` must be below [`len`](Self::len).
    pub(crate) fn get(&self, rank: usize) -> &Member {
        &self.0[rank]
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// The name of a rank in error messages: `rank 2 (node-b, pid 4411)`.
    pub fn name(&self, rank: usize) -> String {
        self.0.get(rank).map_or_else(|| format!("rank {rank}"), |member| member.name(rank))
    }

    pub(crate) fn endpoint(&self, rank: usize) -> Endpoint {
        Endpoint { rank, addresses: self.get(rank).addresses.clone() }
    }
}

impl FromIterator<Member> for Members {
    fn from_iter<I: IntoIterator<Item = Member>>(members: I) -> Self {
        Self(members.into_iter().collect())
    }
}
