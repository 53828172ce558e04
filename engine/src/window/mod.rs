//! One-sided communication: memory that every rank of a group can put into.
//!
//! This file has [`Window`] and the methods that users call. `checks` validates their arguments,
//! and `submit` passes them to the engine or to an RMA `channel`. `ext` makes windows, and
//! `proxied` has those of GPU kernels.

mod channel;
mod checks;
mod ext;
mod proxied;
mod submit;
mod wait;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use bytemuck::Pod;
use rustc_hash::FxHashMap;
use tenon_transport_core::Result;

use self::channel::ChannelWriter;
pub use self::ext::WindowExt;
pub use self::proxied::ProxiedWindow;
use self::submit::check_and_count;
use self::wait::{Condition, WindowWait};
use crate::communicator::Communicator;
use crate::rma::{Bytes, PIECE};
use crate::scheduler::Scheduler;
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

/// Elements on every rank of a group that the others can put into, and signals that tell a rank
/// when puts have arrived.
///
/// A signal is a 64-bit counter that starts at zero and only grows. Each rank has a set of them for
/// every writer. A rank that sees a signal's value also sees all that its writer put into this
/// window before. Puts themselves may land in any order, even those of one writer. Where they race
/// with each other or with reads, the elements are unspecified.
///
/// An argument out of bounds fails the group. A wait that times out does not.
///
/// Every method that can fail returns `InvalidArgument` in a forked child of the process that made
/// the window, and inside a user's reduction.
pub struct Window<T> {
    communicator: Communicator,
    /// Names the window within its group.
    number: u64,
    /// Describes the window in errors.
    call: Call,
    /// Whether `call` is a call of the whole group that the window only carries, such as a dispatch.
    serves_call: bool,
    len: usize,
    signals: usize,
    timeout: Duration,
    /// The last value written to each (rank, signal).
    sent: FxHashMap<(usize, usize), u64>,
    /// For each rank with operations that may not have been sent yet, the count of written
    /// operations on its link at which they all have.
    unflushed: FxHashMap<usize, u64>,
    /// `None` if no member is reached by an RMA channel.
    writer: Option<ChannelWriter>,
    /// The task of the last wait, kept so that the next need not allocate one.
    spare_wait: Mutex<Option<Box<WindowWait>>>,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Pod> Window<T> {
    /// The number of elements on each rank.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the window has no elements, and so holds signals only.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Puts `payload` into the window of the rank `to`, from element `offset` on. That rank need
    /// not be in any call.
    ///
    /// # Errors
    /// - `InvalidArgument` if the group has no rank `to`, or the elements do not lie within the
    ///   window. This fails the group.
    /// - `Timeout` if so much is queued for `to` that the put had to wait, and no room came in
    ///   time.
    /// - `RankFailed` if `to` has left or died, and `Transport` if the connection to it has broken.
    /// - The group's first error, if it has failed.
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

    /// Raises this rank's signal number `signal` on the rank `to`, to `value`.
    ///
    /// # Errors
    /// - `InvalidArgument` if there is no such rank or signal, or `value` is less than this rank
    ///   last sent. This fails the group.
    /// - `Timeout`, `RankFailed`, `Transport` or the group's first error, as for
    ///   [`put`](Self::put).
    pub fn signal(&mut self, to: usize, signal: usize, value: u64) -> Result<()> {
        let peer = self.check_rank("signal", "to", to)?;
        self.check_signal("signal", signal)?;
        let last = self.sent.insert((to, signal), value).unwrap_or(0);
        if value < last {
            let message =
                format!("`value` is {value}, but the signal is at {last} and may only grow");
            return Err(self.reject("signal", message));
        }
        if let Some(writer) = self.writer.as_ref().filter(|writer| writer.rma.reaches(to)) {
            check_and_count(&self.communicator, peer, size_of::<u64>())?;
            return writer.signal(&self.communicator, to, signal, value);
        }
        self.post(to, |window, group, connections| {
            window.signal(group, to, signal, value, connections)
        })
    }

    /// A [`put`](Self::put) and then a [`signal`](Self::signal).
    ///
    /// # Errors
    /// Those of either call. If the put fails, the signal is not raised.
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
    /// returns what it is. With a `value` of zero it reads the signal without waiting.
    ///
    /// # Errors
    /// - `InvalidArgument` if there is no such rank or signal. This fails the group.
    /// - `Timeout` if the signal does not reach `value` in time. The window stays usable.
    /// - `RankFailed` if `from` has left or died without raising it, or else the group's first
    ///   error if the group has failed. A signal that has already arrived is returned all the same.
    pub fn wait(&mut self, from: usize, signal: usize, value: u64) -> Result<u64> {
        self.check_rank("wait", "from", from)?;
        self.check_signal("wait", signal)?;
        let look = || self.with(|window, _, _| Ok(window.read_signal(from, signal)));
        match look()? {
            seen if seen >= value => Ok(seen),
            _ => {
                self.wait_until(Condition::Signalled { from, signal, value }).and_then(|()| look())
            }
        }
    }

    /// Waits until every range that was put may be changed again. It does not mean that the puts
    /// have arrived: only a signal says that.
    ///
    /// # Errors
    /// `Timeout` if the puts are not sent in time, `Transport` if the network card could not
    /// complete one, or the group's first error if it has failed while puts were outstanding.
    pub fn flush(&mut self) -> Result<()> {
        for (&to, &count) in &self.unflushed {
            self.wait_until(Condition::Written { to, count })?;
        }
        self.unflushed.clear();
        self.writer.as_mut().map_or(Ok(()), |writer| writer.flush(&self.communicator))
    }

    /// Copies this rank's elements from `offset` on into `into`.
    ///
    /// # Errors
    /// `InvalidArgument` if the elements do not lie within the window. This fails the group.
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
    ///
    /// # Errors
    /// `InvalidArgument` if the elements do not lie within the window, which fails the group, or
    /// the group's first error if it has failed already.
    pub fn write(&mut self, offset: usize, elements: &[T]) -> Result<()> {
        self.check_span("write", "offset", offset, elements.len())?;
        self.put(self.communicator.rank(), offset, elements)
    }

    /// Borrows this rank's elements in `range`, with no copy.
    ///
    /// # Safety
    /// While the view is in use no rank may put into `range`, and every put that reads from it
    /// must have been flushed.
    ///
    /// # Errors
    /// `InvalidArgument` if `range` does not lie within the window, or `T` is aligned to more than
    /// a page. This fails the group.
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
}

impl<T> Drop for Window<T> {
    fn drop(&mut self) {
        if let Some(mut writer) = self.writer.take()
            && let Err(error) = writer.flush(&self.communicator)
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
