//! Looks at the next message without receiving it.

use tenon_transport_core::Result;

use super::Communicator;
use crate::progress::Engine;
use crate::protocol::Receivable;
use crate::scheduler::Scheduler;
use crate::wire::{Call, Envelope, Header};

/// The most passes that one probe makes, so that other traffic cannot keep it from returning.
const PASSES: usize = 64;

/// A message that has arrived, and that no receive has matched.
#[derive(Clone, Copy, Debug)]
pub struct Probed {
    /// The sender's rank in the group.
    pub source: usize,
    /// The message's length in bytes.
    pub len: usize,
    /// The sender's call, which has the element type.
    pub call: Call,
}

impl Communicator {
    /// The message that a receive with `tag` would get now from the member `from`, or from any. It
    /// reads what has arrived, and does not wait.
    ///
    /// # Errors
    /// If there is no such message and none can come, because the group has failed or `from` has
    /// left. `InvalidArgument` if the group has no rank `from`, and also in a forked child or inside
    /// a user's reduction.
    pub fn probe(&self, from: Option<usize>, tag: u64) -> Result<Option<Probed>> {
        let envelope = Envelope::point_to_point(self.id, tag);
        let found = self.with_engine(|engine| {
            let group = &engine.scheduler.tasks.groups.open[self.group];
            let from = from.map(|from| group.world_rank(from)).transpose()?;
            look(engine, self.group, from, envelope)
        })??;
        Ok(found.and_then(|(peer, header)| {
            let source = from.or_else(|| self.members.iter().position(|&it| it == peer))?;
            Some(Probed { source, len: header.len as usize, call: header.stamp.call })
        }))
    }
}

/// The sender and the header of the next message. `from` is a world rank.
fn look(
    engine: &mut Engine,
    group: usize,
    from: Option<usize>,
    envelope: Envelope,
) -> Result<Option<(usize, Header)>> {
    for _ in 0..PASSES {
        engine.scheduler.connections.poll_soon = true;
        if engine.scheduler.next_message(from, envelope).is_some() || !engine.pass() {
            break;
        }
    }
    let found = engine.scheduler.next_message(from, envelope);
    if found.is_some() || can_arrive(&engine.scheduler, group, from).is_ok() {
        return Ok(found);
    }
    // What was sent before the failure can still be received, so all of it is read first.
    engine.guarded(|Engine { scheduler, .. }| {
        scheduler.connections.read_all(&mut scheduler.tasks, |_| false);
        true
    });
    match engine.scheduler.next_message(from, envelope) {
        None => can_arrive(&engine.scheduler, group, from).map(|()| None),
        found => Ok(found),
    }
}

/// Fails if no further message can arrive on the group from `from`, or from any rank.
fn can_arrive(scheduler: &Scheduler, group: usize, from: Option<usize>) -> Result<()> {
    let (state, connections) = (&scheduler.tasks.groups.open[group], &scheduler.connections);
    let mut senders = from.as_ref().map_or(&state.members[..], std::slice::from_ref).iter();
    if state.health.receivable != Receivable::Nothing
        && senders.any(|&peer| connections.is_ending(peer, false))
    {
        return Ok(());
    }
    state.health.check()?;
    let Some(peer) = from else { return scheduler.require_all_members(group) };
    connections.require(peer)?;
    match connections.get(peer) {
        Some(link) if link.is_closing => Err(connections.left_error(peer)),
        _ => Ok(()),
    }
}
