//! A window whose puts and signals come from GPU kernels, and that the engine carries over any
//! transport. `rma::proxied` has the engine's side.

use std::time::{Duration, Instant};

use tenon_transport_core::Result;

use crate::communicator::{Communicator, Pending};
use crate::rma::{ProxiedMemory, ProxiedState};
use crate::scheduler::Scheduler;
use crate::task::{Io, Task, Work};
use crate::wire::Call;

/// A kernel cannot wake a thread. So after a write the proxy keeps its CPU for this long, since more
/// are likely to follow, unless ranks outnumber CPUs.
const SPIN: Duration = Duration::from_millis(1);

/// This rank's end of such a window. While it lives, the thread that drives the engine is the
/// kernels' proxy. [Flush](Self::flush) it before dropping it, or writes may be lost.
pub struct ProxiedWindow {
    _proxy: Pending,
    communicator: Communicator,
    number: u64,
    call: Call,
}

impl ProxiedWindow {
    /// Opens the window. The members that it serves must open theirs after the same collective, and
    /// all must pass a barrier and [`connect`](Self::connect) before any writes. `call` describes
    /// the window in errors.
    ///
    /// # Errors
    /// If a peer cannot be reached, and also in a forked child or inside a user's reduction.
    pub fn open(communicator: &Communicator, call: Call, memory: ProxiedMemory) -> Result<Self> {
        let communicator = communicator.share()?;
        let number = communicator.with_engine(|engine| -> Result<_> {
            let Scheduler { tasks, connections, .. } = &mut engine.scheduler;
            let group = &tasks.groups.open[communicator.group];
            let number = group.next_number();
            let state = ProxiedState::new(group, connections, number, memory)?;
            tasks.rma.groups[communicator.group].proxied.insert(number, state);
            Ok(number)
        })??;
        let task = Box::new(Proxy { number, last_write: None });
        let _proxy = communicator.start(Work { call, collective: false, task });
        Ok(Self { _proxy, communicator, number, call })
    }

    /// Waits for the remote keys of the peers whose bytes land in GPU memory.
    ///
    /// # Errors
    /// `Timeout` after `limit`, or the group's failure.
    pub fn connect(&self, limit: Duration) -> Result<()> {
        self.wait(Until::Connected, limit)
    }

    /// Waits until the writes of the kernels that have ended have been sent.
    ///
    /// # Errors
    /// `Timeout` after `limit`, or the group's failure.
    pub fn flush(&self, limit: Duration) -> Result<()> {
        self.wait(Until::Flushed, limit)
    }

    /// Whether they have been.
    pub fn is_flushed(&self) -> bool {
        let look = self.communicator.with_engine(|engine| {
            let windows = &engine.scheduler.tasks.rma.groups[self.communicator.group].proxied;
            windows.get(&self.number).is_none_or(ProxiedState::is_flushed)
        });
        look.unwrap_or(true)
    }

    fn wait(&self, until: Until, limit: Duration) -> Result<()> {
        let task = Box::new(Wait { number: self.number, until });
        self.communicator.run(Work { call: self.call, collective: false, task }, limit).result
    }
}

impl Drop for ProxiedWindow {
    fn drop(&mut self) {
        let _ = self.communicator.with_engine(|engine| {
            let Scheduler { tasks, connections, .. } = &mut engine.scheduler;
            if let Some(state) =
                tasks.rma.groups[self.communicator.group].proxied.remove(&self.number)
            {
                state.close(connections);
            }
        });
    }
}

impl std::fmt::Debug for ProxiedWindow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ProxiedWindow").field("number", &self.number).finish_non_exhaustive()
    }
}

/// The task that serves the FIFO of the window `number`, for as long as that is open.
struct Proxy {
    number: u64,
    last_write: Option<Instant>,
}

// SAFETY: it makes no transfers.
unsafe impl Task for Proxy {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let Some(window) = io.rma.proxied.get_mut(&self.number) else { return Ok(true) };
        // No transfer tells the engine that frames are due.
        io.connections.poll_soon = true;
        if window.serve(io.group, io.connections)? {
            self.last_write = Some(Instant::now());
        } else {
            self.last_write.take_if(|at| io.connections.crowded || at.elapsed() > SPIN);
        }
        match self.last_write {
            Some(_) => io.yield_now(),
            None => io.poll_later(),
        }
        Ok(false)
    }

    fn is_on_accelerator(&self) -> bool {
        true
    }
}

enum Until {
    Connected,
    Flushed,
}

/// A wait for the window `number`, as a task, so that it gets the engine's deadline and failures.
struct Wait {
    number: u64,
    until: Until,
}

// SAFETY: it makes no transfers.
unsafe impl Task for Wait {
    fn advance(&mut self, io: &mut Io<'_>) -> Result<bool> {
        let Some(window) = io.rma.proxied.get(&self.number) else { return Ok(true) };
        match self.until {
            Until::Connected => window
                .awaited(io.group, io.connections)
                .map_or(Ok(true), |peer| io.activity.wait_for(peer, io.connections)),
            Until::Flushed if window.is_flushed() => Ok(true),
            Until::Flushed => {
                io.poll_later();
                Ok(false)
            }
        }
    }

    fn is_on_accelerator(&self) -> bool {
        true
    }

    fn local_cause(&self) -> Option<&'static str> {
        matches!(self.until, Until::Flushed).then_some("its kernels' last puts have not been sent")
    }
}
