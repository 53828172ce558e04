//! Passes a window's operations to the engine or to its RMA channel, and waits for them.

use std::any::Any;
use std::sync::PoisonError;

use bytemuck::Pod;
use tenon_transport_core::Result;

use super::Window;
use super::wait::{Condition, WindowWait};
use crate::communicator::Communicator;
use crate::connections::Connections;
use crate::groups::GroupState;
use crate::rma::{Bytes, WindowState};
use crate::scheduler::Scheduler;
use crate::task::{Finished, Work};

impl<T: Pod> Window<T> {
    /// Puts bytes that are in bounds, by the RMA channel if that reaches `to`, and else by the
    /// engine.
    pub(super) fn put_bytes(&mut self, to: usize, offset: usize, bytes: Bytes<'_>) -> Result<()> {
        let peer = self.communicator.members()[to];
        match self.writer.as_mut().filter(|writer| writer.rma.reaches(to)) {
            Some(writer) => {
                check_and_count(&self.communicator, peer, bytes.len())?;
                writer.put(&self.communicator, to, offset, bytes)
            }
            None => self.post(to, |window, _, connections| {
                window.put(to, peer, offset, bytes, connections)
            }),
        }
    }

    /// Runs `act` on the window under the engine's lock, and sends the frames that it queued.
    pub(super) fn with<R>(
        &self,
        act: impl FnOnce(&WindowState, &GroupState, &mut Connections) -> Result<R>,
    ) -> Result<R> {
        self.communicator.with_engine(|engine| {
            let (Scheduler { tasks, connections, .. }, group) =
                (&mut engine.scheduler, self.communicator.group);
            let window = &tasks.rma.groups[group].windows[&self.number];
            let result = act(window, &tasks.groups.open[group], connections);
            if connections.has_writable() {
                engine.guarded(|engine| engine.scheduler.flush());
            }
            result
        })?
    }

    /// Runs a put or a signal for the rank `to` in the engine, and waits if too much is then queued
    /// for that rank.
    pub(super) fn post(
        &mut self,
        to: usize,
        act: impl FnOnce(&WindowState, &GroupState, &mut Connections) -> Result<()>,
    ) -> Result<()> {
        let queue = self.with(|window, group, connections| {
            group.health.check()?;
            connections.require(group.members[to])?;
            act(window, group, connections)?;
            let link = connections
                .get_mut(group.members[to])
                .filter(|_| window.buffers.mapping(to).is_none());
            Ok(link.map(|link| (link.puts().queued, link.puts().has_room())))
        })?;
        let Some((queued, has_room)) = queue else { return Ok(()) };
        self.unflushed.insert(to, queued);
        if has_room { Ok(()) } else { self.wait_until(Condition::Room { to }) }
    }

    /// Drives the engine until `condition` holds, or the window's timeout has passed.
    pub(super) fn wait_until(&self, condition: Condition) -> Result<()> {
        let spare = || self.spare_wait.lock().unwrap_or_else(PoisonError::into_inner);
        let wait = WindowWait { window: self.number, condition, commits: self.serves_call };
        let mut task = spare().take().unwrap_or_else(|| Box::new(wait));
        *task = wait;
        let work = Work { call: self.call, collective: false, task };
        let Finished { task, result } = self.communicator.run(work, self.timeout);
        *spare() = (task as Box<dyn Any>).downcast().ok();
        result
    }
}

/// Checks that the group and the world rank `peer` are healthy before a write by an RMA channel,
/// and adds its `bytes` to the traffic counters.
pub(super) fn check_and_count(
    communicator: &Communicator,
    peer: usize,
    bytes: usize,
) -> Result<()> {
    communicator.with_engine(|engine| {
        let Scheduler { tasks, connections, .. } = &mut engine.scheduler;
        tasks.groups.open[communicator.group].health.check()?;
        connections.require(peer)?;
        connections.open(peer).map(|link| link.counters.bytes_sent += bytes as u64)
    })?
}
