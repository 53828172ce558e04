//! The engine's state, and one pass of moving everything forward. Nothing here blocks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use tenon_transport_core::{Error, ErrorKind, Result};

use super::call::{Call, Stamp};
use super::failure::Failures;
use super::frame::{Header, Kind, POINT_TO_POINT};
use super::leave::Departure;
use super::ledger::{Entry, Ledger, Owner, Receive};
use super::links::Links;
use super::panics;
use super::pending::Finished;
use super::task::{Activity, Io, Post, Task};
use super::watchdog::Watch;

/// However busy the engine is, it polls the devices, reads its mail and looks at the clock once in
/// so many passes.
const POLL_EVERY: u32 = 32;
const MAIL_EVERY: u32 = 64;
const SWEEP_EVERY: u32 = 1024;
/// How often a brief task is advanced before it is treated like any other.
const SPRINT: u32 = 24;

/// A task, and the call that it carries out.
pub struct Work {
    /// What the call's peers must agree with.
    pub call: Call,
    /// Whether all members make the call, in the same order.
    pub collective: bool,
    /// The state machine.
    pub task: Box<dyn Task>,
}

impl std::fmt::Debug for Work {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Work").field("call", &self.call).finish_non_exhaustive()
    }
}

/// What must happen outside the lock, because it runs the user's code.
#[derive(Default)]
pub(super) struct Deferred {
    pub(super) wakers: Vec<Waker>,
    pub(super) orphans: Vec<(Box<dyn Task>, Box<dyn Send>)>,
}

impl Deferred {
    pub(super) fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.orphans.is_empty()
    }

    /// A panic in one user's waker or destructor must not stop the thread that drives all others.
    #[cold]
    pub(super) fn run(self) {
        for waker in self.wakers {
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        for orphan in self.orphans {
            let _ = catch_unwind(AssertUnwindSafe(|| drop(orphan)));
        }
    }
}

pub(super) struct Engine {
    pub(super) links: Links,
    pub(super) ledger: Ledger,
    pub(super) failures: Failures,
    pub(super) departure: Departure,
    pub(super) deferred: Deferred,
    /// Whether a task has ended or expired since the other waiting threads were last told.
    pub(super) news: bool,
    /// Whether a task has asked for a [nap](Io::nap) since this was cleared.
    pub(super) naps: bool,
    /// Raised by the control thread when it has events.
    mail: Arc<AtomicBool>,
    pub(super) posts: Vec<Post>,
    passes: u32,
    effort: u32,
}

impl Engine {
    pub(super) fn new(links: Links, mail: Arc<AtomicBool>) -> Self {
        let (ledger, failures, departure, deferred) = Default::default();
        let posts = Vec::with_capacity(64);
        Self {
            links,
            ledger,
            failures,
            departure,
            deferred,
            news: false,
            naps: false,
            mail,
            posts,
            passes: 0,
            effort: 0,
        }
    }

    /// Whether anything needs driving.
    pub(super) fn has_work(&self) -> bool {
        self.ledger.running > 0
            || self.links.busy > 0
            || self.ledger.emulated_windows > 0
            // The peer may have noticed nothing, and is told only by a sweep.
            || !self.links.broken.is_empty()
            || self.has_mail()
    }

    fn has_mail(&self) -> bool {
        self.mail.load(Ordering::Relaxed)
    }

    /// Numbers a new call.
    #[inline]
    pub(super) fn stamp(&mut self, group: usize, work: &Work) -> Stamp {
        if self.has_mail() {
            self.guarded(Self::collect_mail);
        }
        match work.collective {
            true => self.ledger.contexts.open[group].log.record(work.call),
            false => Stamp { call: work.call, ..Stamp::default() },
        }
    }

    /// Gives a [brief](Task::is_brief) task a moment to complete without being taken in, which
    /// is a good part of its cost. Returns whether it did.
    #[inline]
    pub(super) fn sprint(&mut self, group: usize, task: &mut dyn Task, stamp: &Stamp) -> bool {
        let mut done = false;
        self.guarded(|Self { ledger, links, posts, .. }| {
            let (context, activity) = (&mut ledger.contexts.open[group], Activity::default());
            let tries = if context.failure.is_some() {
                0
            } else if links.crowded {
                1
            } else {
                SPRINT
            };
            let mut io = Io { context, links, posts, stamp, activity };
            // An error is met again, and dealt with, once the task has been taken in.
            done = (0..tries)
                .map(|_| task.advance(&mut io))
                .find(|done| !matches!(done, Ok(false)))
                .is_some_and(|done| done.is_ok());
            io.context.board.rouse(&io.context.members, io.links);
            links.has_writable() && links.flush(ledger)
        });
        done
    }

    /// Takes a task in. The caller then arranges to take it out again
    /// whatever happens, and calls [`launch`](Self::launch).
    #[inline]
    pub(super) fn admit(
        &mut self,
        group: usize,
        work: Work,
        stamp: Stamp,
        limit: Option<Duration>,
    ) -> usize {
        self.ledger.contexts.open[group].holders += 1;
        self.ledger.running += 1;
        let id = self.ledger.tasks.vacant_key();
        if id == self.ledger.watches.len() {
            self.ledger.watches.push(Watch::default());
        }
        self.ledger.watches[id].begin(limit);
        self.ledger.tasks.insert(Entry::new(work, group, stamp, limit.is_none()))
    }

    /// Takes a new task as far as it goes without waiting.
    #[inline]
    pub(super) fn launch(&mut self, id: usize) {
        self.guarded(|engine| engine.advance(id) | engine.push_on());
    }

    /// Moves everything that can move, a little. Returns whether anything did.
    pub(super) fn pass(&mut self) -> bool {
        self.guarded(|engine| {
            engine.passes = engine.passes.wrapping_add(1);
            let running = engine.ledger.running;
            let mut progressed = engine.push_on();
            if engine.ledger.running < running {
                return true;
            }
            progressed |= engine.pull_in();
            // Mail comes last, so that what a rank sent before it died is still received.
            if engine.has_mail() && (!progressed || engine.passes.is_multiple_of(MAIL_EVERY)) {
                progressed |= engine.collect_mail();
            }
            // A pass that moves data can take a thousand times as long as one that does not.
            engine.effort += if progressed { SWEEP_EVERY / 16 } else { 1 };
            if engine.effort >= SWEEP_EVERY {
                engine.effort = 0;
                engine.sweep(Instant::now());
            }
            progressed
        })
    }

    /// Runs code that calls into transports and tasks. If one panics, the world fails with that.
    #[inline]
    pub(super) fn guarded(&mut self, step: impl FnOnce(&mut Self) -> bool) -> bool {
        catch_unwind(AssertUnwindSafe(|| step(self) | self.settle())).unwrap_or_else(|panic| {
            let text = panics::text(&*panic);
            self.posts.clear();
            self.abort(&format!("panicked in a transport or a reduction: {text}"));
            true
        })
    }

    fn collect_mail(&mut self) -> bool {
        self.mail.swap(false, Ordering::Acquire) && self.read_mail()
    }

    /// Advances the runnable tasks, and writes what they posted.
    #[inline]
    fn push_on(&mut self) -> bool {
        let mut progressed = false;
        for _ in 0..self.ledger.runnable.len() {
            if let Some(id) = self.ledger.runnable.pop_front() {
                self.ledger.tasks[id].queued = false;
                progressed |= self.advance(id);
            }
        }
        progressed | (self.links.has_writable() && self.links.flush(&mut self.ledger))
    }

    /// Reads what has arrived.
    fn pull_in(&mut self) -> bool {
        // Tasks that only watch shared memory need no system call between looks.
        let ledger = &self.ledger;
        let only_memory = ledger.transfers == 0 && ledger.running > 0 && self.links.busy == 0;
        // Nor does a single receive need the devices to say where to look.
        let only_one = ledger.transfers == 1 && self.links.has_readable() && self.links.busy == 0;
        let wanted = !only_memory && !only_one;
        if (wanted || self.links.poll_soon || self.passes.is_multiple_of(POLL_EVERY))
            && let Err(error) = self.links.poll()
        {
            self.abort(&format!("lost a device: {error}"));
        }
        // A read that got nothing may still mean that there is room to write.
        self.links.has_readable() && (self.links.read(&mut self.ledger) | self.push_on())
    }

    /// Lets a task start what it can. What it asks for is left in `posts`.
    #[inline(always)]
    pub(super) fn step(&mut self, id: usize) -> (Result<bool>, Activity) {
        let entry = &mut self.ledger.tasks[id];
        let mut io = Io {
            context: &mut self.ledger.contexts.open[entry.context],
            links: &mut self.links,
            posts: &mut self.posts,
            stamp: &entry.stamp,
            activity: Activity::default(),
        };
        let result = entry.task.advance(&mut io);
        let Io { context, links, activity, .. } = io;
        self.naps |= activity.naps;
        entry.posted = matches!(result, Ok(true));
        entry.received |= activity.received;
        if !entry.disputed {
            (entry.awaits, entry.disputed) = (activity.awaits, activity.disputed);
        }
        // Looking for sleepers takes a fence, so it waits until the task has nothing better to do.
        if !(activity.worked && activity.polls && matches!(result, Ok(false))) {
            context.board.rouse(&context.members, links);
        }
        (result, activity)
    }

    fn advance(&mut self, id: usize) -> bool {
        let group = self.ledger.tasks[id].context;
        if self.ledger.contexts.open[group].failure.is_some() {
            return self.salvage(id);
        }
        let (mut result, activity) = self.step(id);
        let posted = !self.posts.is_empty();
        if posted {
            let mut posts = std::mem::take(&mut self.posts);
            for post in posts.drain(..) {
                result = result.and_then(|done| self.post(id, post).map(|()| done));
            }
            self.posts = posts;
        }
        match result {
            Ok(true) if self.ledger.tasks[id].transfers == 0 => {
                self.finish(id, Ok(()));
                return true;
            }
            Ok(_) if activity.polls => self.ledger.schedule(id),
            Ok(_) => {}
            Err(error) => self.ledger.faults.push((group, error)),
        }
        posted || activity.worked
    }

    pub(super) fn post(&mut self, id: usize, post: Post) -> Result<()> {
        let ticket = self.ledger.ticket();
        self.ledger.transfers += 1;
        let entry = &mut self.ledger.tasks[id];
        entry.transfers += 1;
        entry.committed |= post.sends;
        let mut header = Header::new(Kind::Eager);
        header.group = self.ledger.contexts.open[entry.context].id;
        header.tag =
            if entry.collective { post.tag & !POINT_TO_POINT } else { post.tag | POINT_TO_POINT };
        (header.len, header.stamp) = (post.len as u64, entry.stamp);
        let (owner, label) = (Owner { task: id, transfer: post.transfer }, header.label());
        let receive = Receive::new(owner, label, ticket, post.len);
        if !post.sends
            && !self.ledger.requeued.is_empty()
            && self.ledger.receive_requeued(receive, post.peer)
        {
            return Ok(());
        }
        let peer = post.peer.or_else(|| {
            let peers = self.links.talked_to.iter();
            let waiting =
                peers.filter_map(|&peer| Some((self.links.get(peer)?.oldest(label)?, peer)));
            waiting.min().map(|(_, peer)| peer)
        });
        match peer {
            Some(peer) if post.sends => {
                self.links.require(peer)?;
                let link = self.links.open(peer)?;
                if link.is_closing && !label.is_collective() {
                    return Err(self.has_left(peer));
                }
                link.send(header, owner, post.placed)?;
            }
            Some(peer) => {
                // A rank that has left may have sent the message first.
                let link = self.links.open(peer)?;
                link.receive(receive, header, &mut self.ledger);
                if link.is_closing || self.links.require(peer).is_err() {
                    self.strand(peer);
                }
            }
            None => {
                self.require_all_members(self.ledger.tasks[id].context)?;
                self.ledger.from_any.push_back(receive);
            }
        }
        Ok(())
    }

    /// Gives a task its outcome. No link may still name it.
    #[inline]
    pub(super) fn finish(&mut self, id: usize, outcome: Result<()>) {
        if let Err(error) = &outcome {
            self.note_loss(id, error);
        }
        let entry = &mut self.ledger.tasks[id];
        self.ledger.running -= 1;
        self.ledger.transfers -= std::mem::take(&mut entry.transfers);
        if std::mem::take(&mut entry.queued) {
            self.ledger.runnable.retain(|&other| other != id);
        }
        entry.outcome = Some(outcome);
        self.news = true;
        if let Some(waker) = self.ledger.watches[id].waker.take() {
            self.deferred.wakers.push(waker);
        }
        if let Some(buffers) = entry.estate.take() {
            let orphan = self.remove(id);
            self.deferred.orphans.push((orphan, buffers));
        }
    }

    /// Takes a task that has its outcome out of the engine.
    #[inline]
    pub(super) fn collect(&mut self, id: usize) -> Finished {
        let outcome = self.ledger.tasks[id].outcome.take();
        let outcome = outcome.unwrap_or_else(|| Err(Error::new(ErrorKind::Aborted, "cancelled")));
        let result = outcome.map_err(|error| {
            let _ = self.ledger.contexts.open[self.ledger.tasks[id].context].check();
            self.departure.blamed.extend(error.ranks());
            self.attribute(id, error)
        });
        Finished { task: self.remove(id), result }
    }

    /// Like [`collect`](Self::collect), when nobody will hear of the outcome.
    #[inline]
    pub(super) fn remove(&mut self, id: usize) -> Box<dyn Task> {
        let Entry { task, context, .. } = self.ledger.tasks.remove(id);
        self.release(context);
        task
    }

    /// Says in which call `error` struck.
    #[cold]
    pub(super) fn attribute(&self, id: usize, error: Error) -> Error {
        let entry = &self.ledger.tasks[id];
        let context = &self.ledger.contexts.open[entry.context];
        let mut call = (context.describe)(&entry.stamp.call);
        if entry.collective {
            call += &format!(" #{}", context.log.ordinal(entry.stamp.seq));
        }
        error.during(format!("{call} on rank {}", self.links.me))
    }

    /// Gives up one hold on a group, and closes it if that was the last.
    #[inline]
    pub(super) fn release(&mut self, group: usize) {
        let context = &mut self.ledger.contexts.open[group];
        context.holders -= 1;
        if context.holders == 0 {
            self.drop_group(group);
        }
    }

    #[cold]
    fn drop_group(&mut self, group: usize) {
        self.close_group(group);
        let context = self.ledger.contexts.remove(group);
        self.departure
            .unreported
            .extend(context.take_unreported().map(|error| (context.id, error)));
        self.ledger.faults.retain(|&(faulty, _)| faulty != group);
        self.forget(context.id);
    }

    /// Asks the peers on every board and window that is in use to wake this rank.
    pub(super) fn doze(&mut self) {
        self.links.poll_soon = true;
        for &id in &self.ledger.runnable {
            let context = &self.ledger.contexts.open[self.ledger.tasks[id].context];
            let windows = context.windows.values().map(|window| &window.mesh);
            context.board.mesh.iter().chain(windows).for_each(|mesh| mesh.doze());
        }
    }
}
