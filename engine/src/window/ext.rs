//! What Tenon's other crates need of a window, beyond what its users see.

use std::marker::PhantomData;
use std::time::Duration;

use bytemuck::Pod;
use rustc_hash::FxHashMap;
use tenon_transport_core::{Memory, Result};

use super::Window;
use super::channel::ChannelWriter;
use super::wait::{Condition, WindowWait};
use crate::communicator::{Communicator, Pending, RmaEndpoint};
use crate::rma::{Layout, WindowState};
use crate::scheduler::Scheduler;
use crate::task::Work;
use crate::wire::Call;

/// Making a [`Window`], reaching its memory directly, and building other calls on it. The facade
/// does not re-export this trait.
pub trait WindowExt: Sized {
    /// Makes a window of `len` elements and `signals` signals on each member. All members pass the
    /// same arguments. `all_to_all` must be that collective on the group, or with no bytes a
    /// barrier. `call` describes the window in errors, and `name` the making of it.
    ///
    /// # Errors
    /// If the memory cannot be allocated, mapped or registered, or the group fails meanwhile. An
    /// error on this rank fails the group.
    fn open(
        communicator: Communicator,
        name_and_call: (&str, Call),
        len_and_signals: (usize, usize),
        timeout: Duration,
        all_to_all: impl FnMut(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Self>;

    /// The bytes that each rank would allocate for such a window.
    ///
    /// # Errors
    /// `InvalidArgument` if they are more than a `usize` can count.
    fn footprint(communicator: &Communicator, len: usize, signals: usize) -> Result<usize>;

    /// Where the elements of `rank` start, if they are mapped here. A signal orders stores to them
    /// as it does puts.
    ///
    /// # Errors
    /// In a forked child, and inside a user's reduction.
    fn mapping(&self, rank: usize) -> Result<Option<*mut u8>>;

    /// The memory that holds this rank's elements, and the byte at which they start. It stays
    /// mapped after the window has gone, so a binding can lend it to arrays that outlive the
    /// window.
    ///
    /// # Errors
    /// In a forked child, and inside a user's reduction.
    fn memory(&self) -> Result<(Memory, usize)>;

    /// Adds `bytes` that were stored through a [mapping](Self::mapping) to the traffic counters.
    ///
    /// # Errors
    /// `InvalidArgument` if the group has no such `rank`, which also fails the group.
    fn count_stored(&self, rank: usize, bytes: usize) -> Result<()>;

    /// Makes later operations part of `call`, which the whole group makes. Errors name that call,
    /// and a blocking wait that lasts `timeout` fails the group, as that of a collective does.
    fn serve(&mut self, call: Call, timeout: Duration);

    /// Starts a [`wait`](Window::wait) that goes on in the background. Dropping it does no harm.
    ///
    /// # Errors
    /// `InvalidArgument` if there is no such rank or signal, which also fails the group.
    fn start_wait(&self, from: usize, signal: usize, value: u64) -> Result<Pending>;
}

fn layout<T>(communicator: &Communicator, len: usize, signals: usize) -> Result<Layout> {
    let (ranks, queues) = (communicator.members().len(), communicator.rma_queues(false));
    Layout::new(ranks, queues, len.saturating_mul(size_of::<T>()), signals)
}

/// Allocates a window's memory and enters it in the engine. Returns its number and that memory.
fn allocate(communicator: &Communicator, name: &str, layout: &Layout) -> Result<(u64, Memory)> {
    let by_rma = communicator.rma_peers(false);
    let made = communicator.with_engine(|engine| {
        let Scheduler { tasks, connections, .. } = &mut engine.scheduler;
        let group = &tasks.groups.open[communicator.group];
        let number = group.next_number();
        let window = WindowState::new(group, connections, number, layout.clone(), by_rma)?;
        let block = window.buffers.own().memory().clone();
        tasks.rma.open_window(communicator.group, number, window);
        Ok((number, block))
    })?;
    made.map_err(|error| communicator.reject(name, error))
}

impl<T: Pod> WindowExt for Window<T> {
    fn open(
        communicator: Communicator,
        (name, call): (&str, Call),
        (len, signals): (usize, usize),
        timeout: Duration,
        mut all_to_all: impl FnMut(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let layout = layout::<T>(&communicator, len, signals);
        let layout = layout.map_err(|error| communicator.reject(name, error))?;
        let (number, block) = allocate(&communicator, name, &layout)?;
        // From here on, dropping the window on an error takes it out of the engine again.
        let mut window = Self {
            communicator,
            number,
            call,
            serves_call: false,
            len,
            signals,
            timeout,
            sent: FxHashMap::default(),
            unflushed: FxHashMap::default(),
            spare_wait: Default::default(),
            writer: None,
            element: PhantomData,
        };
        let rma = RmaEndpoint::open(&window.communicator, name, &block, None, &mut all_to_all)?;
        window.writer = rma.map(|rma| ChannelWriter {
            rma,
            block,
            layout,
            call,
            timeout,
            stripes: 0,
            staged: 0,
        });
        all_to_all(&[], &mut [])?;
        window
            .wait_until(Condition::Mapped)
            .map_err(|error| window.communicator.reject(name, error))?;
        Ok(window)
    }

    fn footprint(communicator: &Communicator, len: usize, signals: usize) -> Result<usize> {
        Ok(layout::<T>(communicator, len, signals)?.staging.end)
    }

    fn mapping(&self, rank: usize) -> Result<Option<*mut u8>> {
        self.with(|window, _, _| Ok(window.data_of(rank)))
    }

    fn memory(&self) -> Result<(Memory, usize)> {
        self.with(|window, _, _| Ok(window.memory()))
    }

    fn count_stored(&self, rank: usize, bytes: usize) -> Result<()> {
        let peer = self.check_rank("put", "to", rank)?;
        self.with(|_, _, connections| {
            connections.count_mapped(peer, bytes);
            Ok(())
        })
    }

    fn serve(&mut self, call: Call, timeout: Duration) {
        (self.call, self.timeout, self.serves_call) = (call, timeout, true);
        if let Some(writer) = &mut self.writer {
            (writer.call, writer.timeout) = (call, timeout);
        }
    }

    fn start_wait(&self, from: usize, signal: usize, value: u64) -> Result<Pending> {
        self.check_rank("wait", "from", from)?;
        self.check_signal("wait", signal)?;
        let condition = Condition::Signalled { from, signal, value };
        let task = Box::new(WindowWait { window: self.number, condition, commits: false });
        Ok(self.communicator.start(Work { call: self.call, collective: false, task }))
    }
}
