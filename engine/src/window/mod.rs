//! One-sided communication: memory that every rank of a group can put into.

mod ext;
mod remote;
mod until;

use std::marker::PhantomData;
use std::ops::Range;
use std::time::Duration;

use bytemuck::Pod;
use rustc_hash::FxHashMap;
use tenon_transport_core::{Error, ErrorKind, Result};

pub use self::ext::WindowExt;
use self::remote::Remote;
use self::until::{Goal, Until};
use crate::communicator::Communicator;
use crate::connections::Connections;
use crate::groups::GroupState;
use crate::rma::{Bytes, PIECE, WindowState};
use crate::scheduler::Scheduler;
use crate::task::Work;
use crate::wire::Call;

/// What a put sends. A slice and a range both convert into one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Payload<'a, T> {
    /// Any elements. They are copied before the put returns.
    Slice(&'a [T]),
    /// These elements of this rank's own window, with no extra copy. They must stay as they are
    /// until [`Window::flush`].
    Range(Range<usize>),
}

impl<'a, T, S: AsRef<[T]> + ?Sized> From<&'a S> for Payload<'a, T> {
    fn from(elements: &'a S) -> Self {
        Self::Slice(elements.as_ref())
    }
}

impl<T> From<Range<usize>> for Payload<'_, T> {
    fn from(range: Range<usize>) -> Self {
        Self::Range(range)
    }
}

/// Elements on every rank of a group that the others can put into, and signals to say so.
///
/// A signal is a 64-bit counter that starts at zero and only grows. Each rank has a set of them for
/// every writer. A rank that sees a signal's value also sees all that its writer put into this
/// window before. Puts themselves may land in any order, even those of one writer. Where they race
/// with each other or with reads, the elements are unspecified.
///
/// An argument out of bounds fails the group. A wait that times out does not.
pub struct Window<T> {
    communicator: Communicator,
    number: u64,
    call: Call,
    len: usize,
    signals: usize,
    timeout: Duration,
    /// The last value written to each (rank, signal).
    sent: FxHashMap<(usize, usize), u64>,
    /// For each rank with operations that may not have left, the count at which they all have.
    unflushed: FxHashMap<usize, u64>,
    remote: Option<Remote>,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Pod> Window<T> {
    /// The number of elements on each rank.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has signals only.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Puts `payload` into the window of the rank `to`, from element `offset` on. That rank need
    /// not be in any call.
    pub fn put<'a>(
        &mut self,
        to: usize,
        offset: usize,
        payload: impl Into<Payload<'a, T>>,
    ) -> Result<()> {
        self.check_rank("put", "to", to)?;
        match payload.into() {
            Payload::Range(range) => {
                if range.start > range.end {
                    return Err(
                        self.reject("put", format!("`payload` is {range:?}, which runs backwards"))
                    );
                }
                let source = self.check_span("put", "payload", range.start, range.len())?;
                let target = self.check_span("put", "offset", offset, range.len())?;
                self.put_bytes(to, target.start, Bytes::Own(source))
            }
            Payload::Slice(elements) => {
                let target = self.check_span("put", "offset", offset, elements.len())?;
                let pieces = bytemuck::cast_slice(elements).chunks(PIECE);
                target.step_by(PIECE).zip(pieces).try_for_each(|(offset, piece)| {
                    self.put_bytes(to, offset, Bytes::Borrowed(piece))
                })
            }
        }
    }

    fn put_bytes(&mut self, to: usize, offset: usize, bytes: Bytes<'_>) -> Result<()> {
        let peer = self.communicator.members()[to];
        match self.remote.as_mut().filter(|remote| remote.rma.reaches(to)) {
            Some(remote) => {
                admit(&self.communicator, peer, bytes.len())?;
                remote.put(&self.communicator, to, offset, bytes)
            }
            None => self.post(to, |window, _, connections| {
                window.put(to, peer, offset, bytes, connections)
            }),
        }
    }

    /// Raises this rank's signal number `signal` on the rank `to`, to `value`.
    pub fn signal(&mut self, to: usize, signal: usize, value: u64) -> Result<()> {
        let peer = self.check_rank("signal", "to", to)?;
        self.check_signal("signal", signal)?;
        let last = self.sent.insert((to, signal), value).unwrap_or(0);
        if value < last {
            let message =
                format!("`value` is {value}, but the signal is at {last} and may only grow");
            return Err(self.reject("signal", message));
        }
        if let Some(remote) = self.remote.as_ref().filter(|remote| remote.rma.reaches(to)) {
            admit(&self.communicator, peer, size_of::<u64>())?;
            return remote.signal(&self.communicator, to, signal, value);
        }
        self.post(to, |window, group, connections| {
            window.signal(group, to, signal, value, connections)
        })
    }

    /// A [`put`](Self::put) and then a [`signal`](Self::signal).
    pub fn put_signal<'a>(
        &mut self,
        to: usize,
        offset: usize,
        payload: impl Into<Payload<'a, T>>,
        signal: usize,
        value: u64,
    ) -> Result<()> {
        self.put(to, offset, payload)?;
        self.signal(to, signal, value)
    }

    /// Waits until the signal number `signal` from the rank `from` is at least `value`, and
    /// returns what it is. With a `value` of zero it only looks.
    pub fn wait(&mut self, from: usize, signal: usize, value: u64) -> Result<u64> {
        self.check_rank("wait", "from", from)?;
        self.check_signal("wait", signal)?;
        let look = || self.with(|window, _, _| Ok(window.read_signal(from, signal)));
        match look()? {
            seen if seen >= value => Ok(seen),
            _ => self.until(Goal::Signalled { from, signal, value }).and_then(|()| look()),
        }
    }

    /// Waits until every range that was put may be changed again. It does not mean that the puts
    /// have arrived: only a signal says that.
    pub fn flush(&mut self) -> Result<()> {
        for (&to, &count) in &self.unflushed {
            self.until(Goal::Written { to, count })?;
        }
        self.unflushed.clear();
        self.remote.as_mut().map_or(Ok(()), |remote| remote.flush(&self.communicator))
    }

    /// Copies this rank's elements from `offset` on into `into`.
    pub fn read(&self, offset: usize, into: &mut [T]) -> Result<()> {
        let span = self.check_span("read", "offset", offset, into.len())?;
        let target = into.as_mut_ptr().cast::<u8>();
        self.with(|window, _, _| {
            // SAFETY: both are in bounds, any bytes are a `T`, and the engine's lock is held.
            unsafe { target.copy_from(window.own(span.clone()), span.len()) };
            Ok(())
        })
    }

    /// Copies `elements` into this rank's window, from `offset` on.
    pub fn write(&mut self, offset: usize, elements: &[T]) -> Result<()> {
        self.check_span("write", "offset", offset, elements.len())?;
        self.put(self.communicator.rank(), offset, elements)
    }

    /// This rank's elements, where they lie.
    ///
    /// # Safety
    /// While the view is in use no rank may put into `range`, and every put that reads from it
    /// must have been flushed.
    pub unsafe fn view(&mut self, range: Range<usize>) -> Result<&mut [T]> {
        let span = self.check_span("view", "range", range.start, range.len())?;
        let start = self.with(|window, _, _| Ok(window.own(span)))?.cast::<T>();
        if !start.is_aligned() {
            return Err(
                self.reject("view", "the element type is aligned to more than a page".into())
            );
        }
        // SAFETY: the elements are in bounds and aligned, `self` keeps them alive, any bytes are a
        // `T`, and the caller rules out other access.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, range.len()) })
    }

    /// Does something under the engine's lock, and sends what it queued.
    fn with<R>(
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

    /// Does something to the rank `to`, and waits if too much is then queued for it.
    fn post(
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
        if has_room { Ok(()) } else { self.until(Goal::Room { to }) }
    }

    fn until(&self, goal: Goal) -> Result<()> {
        let task = Box::new(Until { window: self.number, goal });
        self.communicator
            .run(Work { call: self.call, collective: false, task }, self.timeout)
            .result
    }

    fn reject(&self, method: &str, message: String) -> Error {
        self.communicator.reject(method, Error::new(ErrorKind::InvalidArgument, message))
    }

    /// Returns the world's rank.
    fn check_rank(&self, method: &str, argument: &str, rank: usize) -> Result<usize> {
        let members = self.communicator.members();
        members.get(rank).copied().ok_or_else(|| {
            self.reject(
                method,
                format!("`{argument}` is rank {rank}, but the group has {} ranks", members.len()),
            )
        })
    }

    fn check_signal(&self, method: &str, signal: usize) -> Result<()> {
        if signal < self.signals {
            return Ok(());
        }
        Err(self.reject(
            method,
            format!("`signal` is {signal}, but the window has {} signals", self.signals),
        ))
    }

    /// Returns the bytes of `count` elements from `start` on.
    fn check_span(
        &self,
        method: &str,
        argument: &str,
        start: usize,
        count: usize,
    ) -> Result<Range<usize>> {
        if start <= self.len && count <= self.len - start {
            return Ok(start * size_of::<T>()..(start + count) * size_of::<T>());
        }
        let len = self.len;
        Err(self.reject(
            method,
            format!(
                "`{argument}` asks for {count} elements from {start} on, but the window has {len}"
            ),
        ))
    }
}

/// Counts `bytes` that are about to go to the world's rank `peer` by a conduit, if they may.
fn admit(communicator: &Communicator, peer: usize, bytes: usize) -> Result<()> {
    communicator.with_engine(|engine| {
        let Scheduler { tasks, connections, .. } = &mut engine.scheduler;
        tasks.groups.open[communicator.group].health.check()?;
        connections.require(peer)?;
        connections.open(peer).map(|link| link.counters.bytes_sent += bytes as u64)
    })?
}

impl<T> Drop for Window<T> {
    fn drop(&mut self) {
        if let Some(mut remote) = self.remote.take()
            && let Err(error) = remote.flush(&self.communicator)
        {
            // Its last puts are lost, and a peer may be waiting for them.
            self.communicator.fail(error);
        }
        let _ = self.communicator.with_engine(|engine| {
            let Scheduler { tasks, connections, .. } = &mut engine.scheduler;
            tasks.rma.close_window(self.communicator.group, self.number, connections);
        });
    }
}

impl<T> std::fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Window").field("len", &self.len).field("signals", &self.signals).finish()
    }
}
