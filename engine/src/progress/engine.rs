//! All that lies behind the engine's lock, and one pass of moving it forward. Nothing here blocks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use super::departure::Departure;
use super::{Wakeup, control, watchdog};
use crate::connections::Connections;
use crate::failure::{self, Agreements, Deadlines, FinalCheck};
use crate::groups::GroupState;
use crate::panics;
use crate::protocol::UpperLayer;
use crate::scheduler::{Report, Scheduler};
use crate::task::{Task, Work};
use crate::wire::{GroupId, Stamp};

/// However busy the engine is, it polls the devices, handles control events and runs the timers
/// once in so many passes.
const POLL_EVERY: u32 = 32;
const CONTROL_EVERY: u32 = 64;
const TIMERS_EVERY: u32 = 1024;

/// The state of one rank's engine: the scheduler, and the parts that deal with failure and leaving.
pub(crate) struct Engine {
    pub(crate) scheduler: Scheduler,
    pub(crate) final_check: FinalCheck,
    pub(crate) agreements: Agreements,
    pub(crate) departure: Departure,
    pub(super) deadlines: Deadlines,
    /// A number that all ranks of this world share, and no other world has.
    pub(super) world: u64,
    wakeup: Arc<Wakeup>,
    passes: u32,
    /// Counts towards [`TIMERS_EVERY`].
    effort: u32,
}

impl Engine {
    pub(crate) fn new(connections: Connections, wakeup: Arc<Wakeup>, world: u64) -> Self {
        Self {
            scheduler: Scheduler::new(connections),
            final_check: FinalCheck::default(),
            agreements: Agreements::default(),
            departure: Departure::default(),
            deadlines: Deadlines::default(),
            world,
            wakeup,
            passes: 0,
            effort: 0,
        }
    }

    /// Whether anything needs driving.
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        let Scheduler { tasks, connections, .. } = &self.scheduler;
        tasks.running > 0
            || connections.busy > 0
            || tasks.rma.has_emulated_windows()
            // The peer may not have noticed the break, and only the watchdog tells it.
            || !connections.broken.is_empty()
            || self.wakeup.has_events()
    }

    /// Moves everything that can move, a little. Returns whether anything did.
    pub(crate) fn pass(&mut self) -> bool {
        self.guarded(|engine| {
            engine.passes = engine.passes.wrapping_add(1);
            let running = engine.scheduler.tasks.running;
            let mut progressed = engine.scheduler.advance_runnable();
            if engine.scheduler.tasks.running < running {
                return true;
            }
            progressed |= engine.read();
            // Control events come last, so that what a rank sent before it died is still received.
            if engine.wakeup.has_events()
                && (!progressed || engine.passes.is_multiple_of(CONTROL_EVERY))
            {
                progressed |= engine.take_control_events();
            }
            // A pass that moves data can take a thousand times as long as one that does not.
            engine.effort += if progressed { TIMERS_EVERY / 16 } else { 1 };
            if engine.effort >= TIMERS_EVERY {
                engine.effort = 0;
                watchdog::run_timers(engine, Instant::now());
            }
            progressed
        })
    }

    /// Reads what has arrived, and advances the tasks that were waiting for it.
    fn read(&mut self) -> bool {
        let Scheduler { tasks, connections, .. } = &mut self.scheduler;
        // Tasks that only watch shared memory need no system call between looks.
        let only_memory = tasks.transfers == 0 && tasks.running > 0 && connections.busy == 0;
        // Nor does a single receive need the devices to say where to look.
        let only_one = tasks.transfers == 1 && connections.has_readable() && connections.busy == 0;
        let wanted = !only_memory && !only_one;
        if (wanted || connections.poll_soon || self.passes.is_multiple_of(POLL_EVERY))
            && let Err(error) = connections.poll()
        {
            self.abort(&format!("lost a device: {error}"));
        }
        let scheduler = &mut self.scheduler;
        // A read that got nothing may still mean that there is room to write.
        scheduler.connections.has_readable()
            && (scheduler.connections.read(&mut scheduler.tasks) | scheduler.advance_runnable())
    }

    fn take_control_events(&mut self) -> bool {
        self.wakeup.take_events() && control::handle_events(self)
    }

    /// Handles the control events that have been queued by now, for a caller that must know of
    /// every failure so far.
    pub(crate) fn catch_up(&mut self) {
        self.guarded(control::handle_events);
    }

    /// Runs a step that calls into transports and tasks, and then acts on what it found. If one of
    /// those panics, this rank aborts. Returns whether anything happened.
    #[inline]
    pub(crate) fn guarded(&mut self, step: impl FnOnce(&mut Self) -> bool) -> bool {
        catch_unwind(AssertUnwindSafe(|| step(self) | self.settle())).unwrap_or_else(|panic| {
            self.on_panic(&*panic);
            true
        })
    }

    #[cold]
    fn on_panic(&mut self, panic: &(dyn std::any::Any + Send)) {
        self.scheduler.discard_posts();
        self.abort(&format!("panicked in a transport or a reduction: {}", panics::text(panic)));
    }

    /// Takes this rank out of the job. `what` completes a sentence that begins with its name.
    pub(crate) fn abort(&mut self, what: &str) {
        failure::ranks::abort(&mut self.scheduler, what);
    }

    /// Acts on what the layers below have queued: failures, departed peers and released groups.
    /// Returns whether there was anything.
    #[inline]
    fn settle(&mut self) -> bool {
        let Scheduler { tasks, connections, released, .. } = &self.scheduler;
        let any = !tasks.faults.is_empty()
            || !tasks.stranded.is_empty()
            || !connections.departed.is_empty()
            || !connections.exhausted.is_empty()
            || !released.is_empty();
        if any {
            self.settle_all();
        }
        any
    }

    #[cold]
    fn settle_all(&mut self) {
        self.drop_released();
        let scheduler = &mut self.scheduler;
        while let Some(peer) = scheduler.connections.departed.pop() {
            Departure::acknowledge(scheduler, peer);
            self.agreements.reconsider(scheduler);
        }
        while let Some(peer) = scheduler.connections.exhausted.pop() {
            failure::ranks::on_exhausted(scheduler, peer);
        }
        while !scheduler.tasks.faults.is_empty() {
            let (group, error) = scheduler.tasks.faults.remove(0);
            failure::groups::fail(scheduler, group, error);
        }
        for (id, error) in std::mem::take(&mut scheduler.tasks.stranded) {
            if scheduler.tasks.entries.contains(id) {
                failure::groups::cancel(scheduler, id, error);
            }
        }
        self.drop_released();
    }

    /// Gives a new call its stamp. A collective also takes the next place in its group's history.
    #[inline(always)]
    pub(crate) fn stamp(&mut self, group: usize, work: &Work) -> Stamp {
        if self.wakeup.has_events() {
            self.guarded(Self::take_control_events);
        }
        match work.collective {
            true => self.scheduler.tasks.groups.open[group].log.record(work.call),
            false => Stamp { call: work.call, ..Stamp::default() },
        }
    }

    /// Tries to complete a [brief](Task::is_brief) task on the spot. Returns whether it did.
    #[inline(always)]
    pub(crate) fn try_inline(&mut self, group: usize, task: &mut dyn Task, stamp: &Stamp) -> bool {
        let mut done = false;
        self.guarded(|Self { scheduler, .. }| {
            done = scheduler.try_inline(group, task, stamp);
            scheduler.connections.has_writable() && scheduler.flush()
        });
        done
    }

    /// Takes a task that has just been admitted as far as it goes without waiting.
    #[inline(always)]
    pub(crate) fn launch(&mut self, id: usize) {
        self.guarded(|Self { scheduler, .. }| scheduler.advance(id) | scheduler.advance_runnable());
    }

    /// Gives up the receive of a task that nobody will collect, so that its message goes to the
    /// next.
    pub(crate) fn requeue(&mut self, id: usize) {
        if self.scheduler.requeue(id) {
            self.guarded(|engine| {
                engine.scheduler.match_requeued();
                true
            });
        }
    }

    /// Takes a task out of the engine, whatever its state.
    pub(crate) fn evict(&mut self, id: usize) -> Box<dyn Task> {
        if !failure::groups::cancel_abandoned(&mut self.scheduler, id) {
            self.requeue(id);
        }
        self.scheduler.remove(id)
    }

    /// Opens a group, and returns its index. If a member has already failed, so has the group.
    pub(crate) fn open_group(&mut self, state: GroupState) -> usize {
        let Scheduler { tasks, ranks, .. } = &mut self.scheduler;
        let cause = ranks.failure_among(&state.members);
        let group = tasks.groups.insert(state, cause);
        tasks.rma.reset(group);
        group
    }

    /// Notes that this rank will make no more calls on a group, unless that has been noted before.
    pub(crate) fn close_group(&mut self, group: usize) {
        let groups = &self.scheduler.tasks.groups;
        if !groups.closed.contains_key(&groups.open[group].id) {
            self.departure.note_recipients(&groups.open[group]);
            self.final_check.close(&mut self.scheduler, group);
        }
    }

    /// Drops the groups that no handle and no task holds any longer.
    #[inline]
    pub(super) fn drop_released(&mut self) {
        while let Some(group) = self.scheduler.released.pop() {
            self.drop_group(group);
        }
    }

    #[cold]
    fn drop_group(&mut self, group: usize) {
        self.close_group(group);
        let Scheduler { tasks, unreported, .. } = &mut self.scheduler;
        let state = tasks.groups.remove(group);
        unreported.failures.extend(state.health.take_unreported().map(|error| (state.id, error)));
        tasks.faults.retain(|&(faulty, _)| faulty != group);
        tasks.rma.reset(group);
        self.deadlines.forget(state.id);
        if self.scheduler.tasks.declines(state.id) {
            self.scheduler.connections.decline(state.id);
        }
        self.scheduler.forget(state.id);
    }

    /// Takes the errors that no call is left to return. `closed` is the group whose `close` asks.
    pub(crate) fn report(&mut self, closed: Option<GroupId>) -> Report {
        self.drop_released();
        self.scheduler.take_report(closed)
    }
}
