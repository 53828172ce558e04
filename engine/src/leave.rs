//! Leaving a job without losing what this rank has sent.
//!
//! First the operations that were started and not waited for run to their end. Then every data
//! connection gets its last frame, and each peer confirms that it has read that far: closing a
//! socket earlier could lose what is still in it. Both waits last while the peer lives and the
//! timeout has not passed. Whatever is given up is reported.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind, Result};

use super::context::GroupId;
use super::driver::Guard;
use super::endpoint::Endpoint;
use super::ledger::Entry;
use super::notice::Notice;
use super::progress::Engine;
use super::stopwatch::Stopwatch;

/// What must be settled before this rank may go.
#[derive(Default)]
pub(super) struct Departure {
    /// The members of closed groups whose messages can still be received.
    pub(super) recipients: BTreeSet<usize>,
    /// A rank for each tally that has not been answered.
    pub(super) comparing: Vec<usize>,
    /// Failures of closed groups, which no call is left to return.
    pub(super) unreported: Vec<(GroupId, Error)>,
    /// The ranks that a caller has seen named in an error, whose broken connections are no news.
    pub(super) blamed: BTreeSet<usize>,
    /// The first thing that leaving has had to give up.
    pub(super) loss: Option<Error>,
    /// How many threads wait here. They watch the time for themselves, so every sweep wakes them.
    pub(super) waiting: usize,
}

/// What closing or dropping a handle has found.
#[derive(Default)]
#[must_use]
pub(super) struct Report {
    /// For the caller of `close`.
    result: Option<Error>,
    /// These have no caller, and go to standard error.
    others: Vec<Error>,
}

impl Report {
    /// Printing may block, so the engine's lock must not be held.
    pub(super) fn deliver(self) -> Result<()> {
        for error in self.others {
            // Unlike `eprintln!`, this cannot panic in a destructor.
            let _ = writeln!(io::stderr(), "tenon: {error}");
        }
        self.result.map_or(Ok(()), Err)
    }
}

impl Entry {
    /// Whether leaving waits for it.
    pub(super) fn must_finish(&self) -> bool {
        self.committed && self.is_promised && self.outcome.is_none()
    }
}

impl Endpoint {
    /// Waits for the neighbours to compare the calls of `group`, which has just been closed.
    pub(super) fn await_comparison(&self, group: GroupId) -> Result<()> {
        let stopwatch = Cell::default();
        let mut state = self.wait(self.driver.enter()?, &stopwatch, |e| e.uncompared().is_none());
        let late = state.engine.uncompared().map(|peer| self.gave_up(peer, "to compare its calls"));
        let report = state.engine.report(Some(group));
        self.driver.leave(state);
        report.deliver().and(late.map_or(Ok(()), Err))
    }

    /// Leaves the job, unless this rank has begun to before. `closed` is the group whose `close`
    /// has led to this, if one has.
    pub(super) fn take_leave<'a>(
        &'a self,
        mut state: Guard<'a>,
        closed: Option<GroupId>,
    ) -> (Guard<'a>, Report) {
        if !std::mem::replace(&mut state.engine.links.closing, true) {
            let stopwatch = Cell::default();
            state.engine.guarded(Engine::close_all_groups);
            state = self.finish_operations(state, &stopwatch);
            if state.engine.failures.fatal.is_none() {
                state = self.see_data_delivered(state, &stopwatch);
            }
        }
        state.engine.links.control.leave();
        let report = state.engine.report(closed);
        (state, report)
    }

    fn finish_operations<'a>(&'a self, state: Guard<'a>, stopwatch: &Cell<Stopwatch>) -> Guard<'a> {
        let mut state = self.wait(state, stopwatch, |engine| {
            engine.unfinished().is_none() && !engine.has_unflushed_puts()
        });
        let engine = &mut state.engine;
        if engine.has_unflushed_puts() {
            let error = self.gave_up(engine.links.me, "to complete the puts of its windows");
            engine.departure.loss.get_or_insert(error);
        }
        while let Some(id) = engine.unfinished() {
            let peer = engine.awaited(id).next().unwrap_or(engine.links.me);
            let error = engine.attribute(id, self.gave_up(peer, "to do its part"));
            engine.departure.loss.get_or_insert(error);
            engine.cancel(id, engine.has_left(engine.links.me));
        }
        state
    }

    fn see_data_delivered<'a>(
        &'a self,
        mut state: Guard<'a>,
        stopwatch: &Cell<Stopwatch>,
    ) -> Guard<'a> {
        let mut readers = state.engine.links.say_goodbye();
        let Engine { failures, departure, .. } = &state.engine;
        readers.extend(
            failures.cut.difference(&departure.blamed).filter(|&&peer| !failures.is_gone(peer)),
        );
        readers.retain(|peer| state.engine.departure.recipients.contains(peer));
        state = self.wait(state, stopwatch, |engine| {
            let is_over = |&peer: &usize| engine.links.require(peer).is_err();
            engine.failures.fatal.is_some()
                || engine.uncompared().is_none() && readers.iter().all(is_over)
        });
        let engine = &mut state.engine;
        let unconfirmed = readers.into_iter().find(|&peer| !engine.failures.has_ended(peer));
        let error = unconfirmed.map(|peer| {
            let cause = engine.links.require(peer).err().or(engine.failures.fatal.clone());
            let cause = cause.unwrap_or_else(|| self.gave_up(peer, "to read them"));
            cause.during(format!("the last messages to rank {peer} may be lost"))
        });
        let late = engine.uncompared().map(|peer| self.gave_up(peer, "to compare its calls"));
        engine.departure.loss = engine.departure.loss.take().or(error).or(late);
        state
    }

    /// Drives the engine until `done`, the timeout, or an interrupt.
    fn wait<'a>(
        &'a self,
        mut state: Guard<'a>,
        stopwatch: &Cell<Stopwatch>,
        done: impl Fn(&Engine) -> bool,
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

    fn gave_up(&self, peer: usize, deed: &str) -> Error {
        let message = format!(
            "rank {} stopped waiting for {} {deed} (the timeout is {:?}); if that is only \
             slowness, raise `timeout`",
            self.settings.rank(),
            self.names.name(peer),
            self.settings.timeout(),
        );
        Error::new(ErrorKind::Timeout, message).blaming([peer])
    }
}

impl Engine {
    /// Takes the errors that no call is left to return. If the caller has `closed` a group, its
    /// result is that group's failure, or else what leaving gave up.
    pub(super) fn report(&mut self, closed: Option<GroupId>) -> Report {
        let Departure { unreported, loss, .. } = &mut self.departure;
        let open = self.ledger.contexts.open.iter().map(|(_, context)| context);
        let over = open.filter(|context| self.links.leaving || Some(context.id) == closed);
        unreported
            .extend(over.filter_map(|context| Some((context.id, context.take_unreported()?))));
        let own = unreported.extract_if(.., |(group, _)| Some(*group) == closed).last();
        let result = own.map(|(_, error)| error).or_else(|| loss.take_if(|_| closed.is_some()));
        let others = unreported.drain(..).map(|(_, error)| error).chain(loss.take()).collect();
        Report { result, others }
    }

    /// Notes that a task has failed, if nobody may be left to hear that from it.
    #[cold]
    pub(super) fn note_loss(&mut self, id: usize, error: &Error) {
        let entry = &self.ledger.tasks[id];
        if entry.must_finish() && self.links.closing {
            let error = self.attribute(id, error.clone());
            self.departure.loss.get_or_insert(error);
        } else if entry.must_finish() && entry.estate.is_some() {
            self.ledger.contexts.open[entry.context].has_lost_request = true;
        }
    }

    fn close_all_groups(&mut self) -> bool {
        let open: Vec<_> = self.ledger.contexts.open.iter().map(|(group, _)| group).collect();
        for group in open {
            if self.ledger.contexts.open.contains(group) {
                self.close_group(group);
            }
        }
        true
    }

    fn unfinished(&self) -> Option<usize> {
        self.ledger.tasks.iter().find(|(_, entry)| entry.must_finish()).map(|(id, _)| id)
    }

    /// Whether a window that is still open has writes under way that go past the engine.
    fn has_unflushed_puts(&self) -> bool {
        let sound = self.ledger.contexts.open.iter().filter(|(_, open)| open.failure.is_none());
        let mut feeds =
            sound.flat_map(|(_, open)| open.conduits.values()).filter_map(|c| c.proxy_fifo());
        feeds.any(|feed| !feed.is_flushed())
    }

    /// A neighbour whose answer to a tally is still to come.
    fn uncompared(&self) -> Option<usize> {
        let mut asked = self.departure.comparing.iter().copied();
        asked.find(|&peer| self.failures.fatal.is_none() && !self.failures.is_gone(peer))
    }

    /// The part of a sweep that serves threads which are leaving. Returns when it is next due.
    pub(super) fn attend_departure(&mut self) -> Option<Duration> {
        if self.departure.waiting == 0 {
            return None;
        }
        self.news = true;
        // Peers that wait for a call which this rank will never make must not wait for it to go.
        let may_post = |entry: &Entry| entry.must_finish() && !entry.collective && !entry.posted;
        if self.links.closing && !self.ledger.tasks.iter().any(|(_, entry)| may_post(entry)) {
            self.links.say_closing();
        }
        Some(Stopwatch::interval(Duration::ZERO))
    }

    /// Answers a peer that is leaving, now that its data connection has ended.
    pub(super) fn see_out(&mut self, peer: usize) {
        let answer = match self.links.get(peer) {
            Some(link) if !link.ended => Notice::Broken { error: self.links.ended_early(peer) },
            _ => Notice::Farewell,
        };
        self.links.tell(peer, &answer);
        self.left(peer, true, self.has_left(peer));
        self.reconsider();
    }

    /// The error of a call that needs `rank`, which has left.
    pub(super) fn has_left(&self, rank: usize) -> Error {
        let message = format!(
            "{} has left the job, but a call still needs it; all ranks must make the same calls",
            self.links.names.name(rank)
        );
        Error::new(ErrorKind::RankFailed, message).blaming([rank])
    }
}
