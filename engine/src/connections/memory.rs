//! Memory that peers can reach: allocating it, sharing or registering it, and revoking its keys.

use std::sync::Arc;
use std::time::Duration;

use tenon_transport_core::rma::RmaProvider;
use tenon_transport_core::{Buffer, Error, ErrorKind, Memory, Result};

use super::Connections;
use crate::memory::Registration;
use crate::protocol::Revocation;
use crate::wire::{ControlMessage, GroupId, Header, Kind};

impl Connections {
    /// Sends `peer` the key with which to map `buffer`, as the group's buffer `number`. Returns
    /// `false` if the pair is not ready for that, and the caller must try again.
    pub(crate) fn share_buffer(
        &mut self,
        peer: usize,
        group: GroupId,
        number: u64,
        buffer: &dyn Buffer,
    ) -> Result<bool> {
        self.require(peer)?;
        let connection = self.connection(peer)?;
        let pair = connection.pair.as_mut().filter(|_| connection.published.is_none());
        let Some(sharer) = pair.and_then(|pair| pair.sharer()) else { return Ok(false) };
        match sharer.export(buffer) {
            Ok(true) => {
                let mut header = Header::new(Kind::Share);
                (header.group, header.tag) = (group, number);
                connection.link.send_frame(header, buffer.remote_key());
                Ok(true)
            }
            Ok(false) => Ok(false),
            Err(error) => {
                self.break_connection(peer, error);
                Ok(false)
            }
        }
    }

    /// The group's buffer `number` of `peer`, once `peer` has shared it and it has been mapped.
    pub(crate) fn take_shared(
        &mut self,
        peer: usize,
        group: GroupId,
        number: u64,
    ) -> Option<Memory> {
        self.slots[peer].as_mut()?.receiver.take_imported(group, number)
    }

    pub(crate) fn shares_memory(&self, peer: usize) -> bool {
        self.topology.shares_memory(self.me, peer)
    }

    /// Adds `bytes` that were loaded from or stored to the memory of `peer` to its traffic.
    #[inline]
    pub(crate) fn count_mapped(&mut self, peer: usize, bytes: usize) {
        if let Some(link) = self.get_mut(peer) {
            link.counters.bytes_mapped += bytes as u64;
        }
    }

    /// Makes a buffer that the peers which share memory with this rank can map.
    pub(crate) fn allocate(&mut self, len: usize) -> Option<Result<Box<dyn Buffer>>> {
        self.routes
            .iter_mut()
            .flatten()
            .find_map(|route| Some(route.device.allocator()?.allocate(len)))
    }

    /// Whether this rank and `peer` can put into each other's registered memory.
    pub(crate) fn puts_to(&self, peer: usize) -> bool {
        peer != self.me && self.route(peer).is_some_and(|route| route.regions.is_some())
    }

    /// What makes RMA channels on the device of `route`, if it has them.
    pub(crate) fn rma_provider(&self, route: usize) -> Option<Arc<dyn RmaProvider>> {
        let device = &self.routes.get(route)?.as_ref()?.device;
        // SAFETY: the engine opens RMA channels only on the blocks of windows and GPU channels, and
        // connects them to the addresses that their peers sent.
        unsafe { device.rma_provider() }
    }

    /// Registers `memory` with each device that can put, and leads to one of `peers`.
    pub(crate) fn register(
        &mut self,
        memory: &Memory,
        peers: impl Iterator<Item = usize>,
    ) -> Result<Vec<Registration>> {
        let mut wanted = vec![false; self.routes.len()];
        let others = peers.filter(|&peer| peer != self.me && !memory.is_empty());
        others.filter_map(|peer| self.topology.route(self.me, peer)).for_each(|r| wanted[r] = true);
        let routes = self.routes.iter_mut().zip(wanted).filter(|&(_, wanted)| wanted);
        let registrations = routes.filter_map(|(route, _)| {
            let route = route.as_mut()?;
            // SAFETY: the caller must be the engine, or forward to it, and this is the engine.
            let (regions, registrar) =
                (route.regions.as_ref()?, unsafe { route.device.registrar() }?);
            Some(registrar.register(memory).map(|buffer| regions.insert(buffer)))
        });
        registrations.collect()
    }

    /// Asks `peer` to stop using remote keys of this rank, unless the pair is gone anyway.
    pub(crate) fn revoke_keys(&mut self, peer: usize, group: GroupId, revocation: Revocation) {
        if let Ok(connection) = self.connection(peer)
            && connection.pair.is_some()
        {
            connection.link.revoke_keys(group, revocation);
            self.send_control(peer, &ControlMessage::Revoke);
            self.refresh(peer);
        }
    }

    /// Keeps reading from `peer` until its `Revoke` or `Withdraw` frame arrives. The peer has said
    /// on the control plane that one is coming.
    pub(crate) fn expect_revocation(&mut self, peer: usize) {
        if let Some(link) = self.get_mut(peer) {
            link.expect_revocation();
            self.refresh(peer);
        }
    }

    /// Drops the pair of a peer that has not answered a revocation `within` its time, which stops
    /// the device's access. Returns `true`, since that is progress.
    pub(crate) fn drop_unrevoked(&mut self, peer: usize, within: Duration) -> bool {
        let message = format!(
            "a call failed, and the peer did not confirm within {within:?} that it had stopped \
             writing to the call's memory; check that it is running"
        );
        self.break_connection(peer, Error::new(ErrorKind::Timeout, message));
        true
    }
}
