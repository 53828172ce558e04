//! Describes the engine's groups, calls and traffic, for `tenon inspect`. It only reads.

use std::collections::BTreeMap;
use std::time::Duration;

use tenon_bootstrap::Observer;
use tenon_bootstrap::inspect::{CallReport, GroupReport, TransportTraffic, WorldReport};

use super::{Driver, Engine};
use crate::scheduler::Scheduler;

/// An engine that stays locked for this long is reported as busy.
const LOCK_WAIT: Duration = Duration::from_millis(100);
/// The most calls of one group that are described.
const MAX_CALLS: usize = 4;

impl Observer for Driver {
    fn report(&self) -> Option<WorldReport> {
        self.peek(LOCK_WAIT, |engine| WorldReport {
            groups: groups(engine),
            traffic: traffic(&engine.scheduler),
        })
    }
}

fn groups(Engine { scheduler, world, .. }: &Engine) -> Vec<GroupReport> {
    let mut running = BTreeMap::<usize, Vec<usize>>::new();
    for (id, entry) in scheduler.tasks.unfinished() {
        running.entry(entry.group).or_default().push(id);
    }
    let reports = scheduler.tasks.groups.open.iter().map(|(group, state)| {
        let mut tasks = running.remove(&group).unwrap_or_default();
        tasks.sort_by_key(|&id| {
            let timers = &scheduler.timers[id];
            (timers.limit.is_none(), timers.since.is_none(), timers.since)
        });
        GroupReport {
            id: state.id.within(*world),
            size: state.members.len(),
            collectives: state.log.calls(),
            failure: state.health.failure().map(ToString::to_string),
            in_flight: tasks.len(),
            calls: tasks.iter().take(MAX_CALLS).map(|&id| call(scheduler, id)).collect(),
        }
    });
    reports.collect()
}

fn call(scheduler: &Scheduler, id: usize) -> CallReport {
    let timers = &scheduler.timers[id];
    let mut waits_for = Vec::from_iter(scheduler.awaited(id));
    waits_for.sort_unstable();
    CallReport {
        call: scheduler.describe(id),
        age: timers.since.map_or(Duration::ZERO, |since| since.elapsed()),
        is_awaited: timers.limit.is_some(),
        waits_for,
    }
}

fn traffic(scheduler: &Scheduler) -> Vec<TransportTraffic> {
    let of_peers = scheduler.connections.traffic().into_iter();
    let mut totals = BTreeMap::<String, TransportTraffic>::new();
    for peer in of_peers {
        let total = totals.entry(peer.transport.clone()).or_default();
        total.transport = peer.transport;
        total.bytes_sent += peer.bytes_sent;
        total.bytes_received += peer.bytes_received;
        total.bytes_mapped += peer.bytes_mapped;
    }
    totals.into_values().collect()
}
