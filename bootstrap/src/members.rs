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

/// Every rank of a world, by number. A world that has grown may lack some numbers below its highest.
/// Cheap to clone.
#[derive(Clone, Debug, Default)]
pub struct Members(Arc<[Option<Member>]>);

impl Members {
    pub(crate) fn get(&self, rank: usize) -> Option<&Member> {
        self.0.get(rank)?.as_ref()
    }

    pub(crate) fn contains(&self, rank: usize) -> bool {
        self.get(rank).is_some()
    }

    /// One more than the highest number.
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// The numbers of the ranks, in ascending order.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(|&rank| self.contains(rank))
    }

    /// The name of a rank in error messages: `rank 2 (node-b, pid 4411)`.
    pub fn name(&self, rank: usize) -> String {
        self.get(rank).map_or_else(|| format!("rank {rank}"), |member| member.name(rank))
    }

    /// The name of a rank's host, or its `node` setting.
    pub fn host(&self, rank: usize) -> &str {
        self.get(rank).map_or("", |member| &member.host)
    }

    pub(crate) fn endpoint(&self, rank: usize) -> Endpoint {
        let addresses = self.get(rank).map(|member| member.addresses.clone());
        Endpoint { rank, addresses: addresses.unwrap_or_default() }
    }
}

impl<M: Into<Option<Member>>> FromIterator<M> for Members {
    fn from_iter<I: IntoIterator<Item = M>>(members: I) -> Self {
        Self(members.into_iter().map(Into::into).collect())
    }
}
