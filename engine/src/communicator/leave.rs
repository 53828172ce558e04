//! Leaving a job without losing what this rank has sent.
//!
//! First the operations that were started and not waited for run to their end. Then every data
//! connection gets its last frame, and each peer confirms that it has read that far: closing a
//! socket earlier could lose what is still in it. Both waits last while the peer lives and the
//! timeout has not passed. Whatever is given up is reported.

use std::cell::Cell;
use std::time::Instant;

use tenon_bootstrap::inspect::Fate;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::Communicator;
use super::endpoint::Endpoint;
use crate::failure;
use crate::progress::{Engine, Guard};
use crate::scheduler::{Entry, Report, Scheduler, Tasks};
use crate::stopwatch::Stopwatch;
use crate::wire::GroupId;

impl Communicator {
    /// Whether this rank must wait for a task of the group on an accelerator before it leaves.
    pub fn has_accelerator_tasks(&self) -> bool {
        let any =
            |engine: &mut Engine| self.accelerator_task(engine, Entry::delays_leaving).is_some();
        self.with_engine(any).unwrap_or(false)
    }

    /// Waits for those tasks as leaving would, for a caller that is about to free what they work
    /// with. Cancels any that are left, which fails the group.
    pub fn finish_accelerator_tasks(&self) {
        let Ok(state) = self.endpoint.driver.enter() else { return };
        let is_done =
            |engine: &Engine| self.accelerator_task(engine, Entry::delays_leaving).is_none();
        let mut state = self.endpoint.wait(state, &Cell::default(), &is_done);
        while let Some(id) = self.accelerator_task(&state.engine, |entry| entry.outcome.is_none()) {
            let scheduler = &mut state.engine.scheduler;
            let peer = scheduler.awaited(id).next().unwrap_or(scheduler.connections.me);
            let error = scheduler.attribute(id, self.endpoint.gave_up(peer, "to do its part"));
            failure::groups::cancel(scheduler, id, error);
        }
        self.endpoint.driver.exit(state);
    }

    fn accelerator_task(&self, engine: &Engine, is_wanted: fn(&Entry) -> bool) -> Option<usize> {
        let is_its = |entry: &Entry| entry.group == self.group && entry.task.is_on_accelerator();
        let mut entries = engine.scheduler.tasks.entries.iter();
        entries.find(|(_, entry)| is_its(entry) && is_wanted(entry)).map(|(id, _)| id)
    }
}

impl Endpoint {
    /// Waits for the neighbours to compare the calls of `group`, which has just been closed.
    pub(super) fn await_final_check(&self, group: GroupId) -> Result<()> {
        let stopwatch = Cell::default();
        let mut state = self.wait(self.driver.enter()?, &stopwatch, &|it| uncompared(it).is_none());
        let late = uncompared(&state.engine).map(|peer| self.gave_up(peer, "to compare its calls"));
        let report = state.engine.report(Some(group));
        self.driver.exit(state);
        report.deliver().and(late.map_or(Ok(()), Err))
    }

    /// Leaves the job, unless this rank has begun to before. `closed` is the group whose `close`
    /// has led to this, if one has.
    pub(super) fn leave<'a>(
        &'a self,
        mut state: Guard<'a>,
        closed: Option<GroupId>,
    ) -> (Guard<'a>, Report) {
        if !std::mem::replace(&mut state.engine.scheduler.connections.closing, true) {
            let stopwatch = Cell::default();
            state.engine.scheduler.ranks.losses.note(self.settings.rank(), Fate::Left);
            state.engine.guarded(close_all_groups);
            state = self.finish_operations(state, &stopwatch);
            if state.engine.scheduler.ranks.fatal.is_none() {
                state = self.confirm_delivery(state, &stopwatch);
            }
        }
        state.engine.scheduler.connections.control.leave();
        let report = state.engine.report(closed);
        (state, report)
    }

    /// Waits for the requests that were dropped while still running, and for the puts of open
    /// windows. Cancels what is left at the timeout.
    fn finish_operations<'a>(&'a self, state: Guard<'a>, stopwatch: &Cell<Stopwatch>) -> Guard<'a> {
        let mut state = self.wait(state, stopwatch, &|Engine { scheduler, .. }| {
            unfinished(&scheduler.tasks).is_none() && are_puts_flushed(&scheduler.tasks)
        });
        let (scheduler, me) = (&mut state.engine.scheduler, self.settings.rank());
        if !are_puts_flushed(&scheduler.tasks) {
            let error = self.gave_up(me, "to complete its writes to its peers' memory");
            scheduler.unreported.loss.get_or_insert(error);
        }
        while let Some(id) = unfinished(&scheduler.tasks) {
            let peer = scheduler.awaited(id).next().unwrap_or(me);
            let error = scheduler.attribute(id, self.gave_up(peer, "to do its part"));
            scheduler.unreported.loss.get_or_insert(error);
            failure::groups::cancel(scheduler, id, scheduler.connections.left_error(me));
        }
        state
    }

    /// Sends every peer the last frame, and waits until those that may still receive have read it.
    fn confirm_delivery<'a>(
        &'a self,
        mut state: Guard<'a>,
        stopwatch: &Cell<Stopwatch>,
    ) -> Guard<'a> {
        let Engine { scheduler, departure, .. } = &mut state.engine;
        let Scheduler { connections, ranks, unreported, .. } = scheduler;
        let mut readers = connections.send_goodbyes();
        // A connection that broke may have lost messages, unless the user knows of the break
        // already.
        readers.extend(ranks.cut.difference(&unreported.blamed).filter(|&&it| !ranks.is_gone(it)));
        readers.retain(|peer| departure.recipients.contains(peer));
        state = self.wait(state, stopwatch, &|engine| {
            let is_over = |&peer: &usize| engine.scheduler.connections.require(peer).is_err();
            engine.scheduler.ranks.fatal.is_some()
                || uncompared(engine).is_none() && readers.iter().all(is_over)
        });
        let late = uncompared(&state.engine).map(|peer| self.gave_up(peer, "to compare its calls"));
        let Scheduler { connections, ranks, unreported, .. } = &mut state.engine.scheduler;
        let unconfirmed = readers.into_iter().find(|&peer| !ranks.has_ended(peer)).map(|peer| {
            let cause = connections.require(peer).err().or(ranks.fatal.clone());
            let cause = cause.unwrap_or_else(|| self.gave_up(peer, "to read them"));
            cause.during(format!("the last messages to rank {peer} may be lost"))
        });
        unreported.loss = unreported.loss.take().or(unconfirmed).or(late);
        state
    }

    /// Drives the engine until `done`, the timeout, or an interrupt.
    fn wait<'a>(
        &'a self,
        mut state: Guard<'a>,
        stopwatch: &Cell<Stopwatch>,
        done: &dyn Fn(&Engine) -> bool,
    ) -> Guard<'a> {
        let has_expired = || {
            let mut reading = stopwatch.get();
            let left = reading.left(Instant::now(), self.settings.timeout());
            stopwatch.set(reading);
            left.is_zero()
        };
        state.engine.departure.waiting += 1;
        state = self.driver.wait(state, |engine| done(engine) || has_expired());
        state.engine.departure.waiting -= 1;
        state
    }

    /// The error for having stopped waiting for `peer`. `for_what` follows its name.
    fn gave_up(&self, peer: usize, for_what: &str) -> Error {
        let message = format!(
            "rank {} stopped waiting for {} {for_what} (the timeout is {:?}); if that is only \
             slowness, raise `timeout`",
            self.settings.rank(),
            self.names.name(peer),
            self.settings.timeout(),
        );
        Error::new(ErrorKind::Timeout, message).blaming([peer])
    }
}

fn close_all_groups(engine: &mut Engine) -> bool {
    for group in Vec::from_iter(engine.scheduler.tasks.groups.open.iter().map(|(group, _)| group)) {
        engine.close_group(group);
    }
    true
}

/// A task that must end before this rank leaves.
fn unfinished(tasks: &Tasks) -> Option<usize> {
    tasks.entries.iter().find(|(_, entry)| entry.delays_leaving()).map(|(id, _)| id)
}

/// Whether no open window has a write under way on an RMA channel, or in a proxy FIFO.
fn are_puts_flushed(tasks: &Tasks) -> bool {
    tasks.groups.healthy().all(|(group, _)| tasks.rma.groups[group].is_flushed())
}

/// A neighbour that has yet to compare this rank's calls with its own.
fn uncompared(engine: &Engine) -> Option<usize> {
    engine.final_check.awaited(&engine.scheduler.ranks)
}
