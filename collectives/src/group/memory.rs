//! Memory that the library allocates: registered buffers, and windows for one-sided puts.

use bytemuck::Pod;
use tenon_engine::{Allocation, Call, Window, WindowExt};
use tenon_transport_core::Result;

use crate::descriptor::{CallKind, dtype_of};
use crate::operation::OperationExt;
use crate::{Group, Operation};

impl Group {
    /// Allocates `len` zeroed elements, for use as the buffer of any call on any group. This is not
    /// a collective, so other ranks need not call it.
    ///
    /// If this rank uses RDMA, the memory is registered with its network cards here, once. Large
    /// messages then leave from it and land in it with no copy.
    ///
    /// # Errors
    /// `Transport` if the memory cannot be allocated or registered, and `InvalidArgument` if `T` is
    /// aligned to more than a page.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        self.communicator.alloc(len).map_err(|error| error.during("alloc"))
    }

    /// Makes a window: `len` zeroed elements on every rank, which any member can put into. Every
    /// member must call it, with the same arguments.
    ///
    /// Each rank also has `signals` counters for each member that may write to it. A writer raises
    /// one to say that its earlier puts have landed, and the rank can wait for that.
    ///
    /// ```
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// let (rank, size) = (world.rank(), world.size());
    /// let mut window = world.window::<f32>(1024, 1)?;
    /// window.put_signal((rank + 1) % size, 0, &[rank as f32; 1024], 0, 1)?;
    ///
    /// window.wait((rank + size - 1) % size, 0, 1)?;
    /// let mut arrived = [0.0; 1024];
    /// window.read(0, &mut arrived)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// `Mismatch` if members pass different arguments. It also fails, and fails the group, if a
    /// member cannot allocate, map or register the memory. Otherwise as for [any call on a
    /// group](Group#errors).
    pub fn window<T: Pod>(&mut self, len: usize, signals: usize) -> Result<Window<T>> {
        let call = describe(dtype_of::<T>(), size_of::<T>(), len, signals);
        self.open_window(("window", call), len, signals)
    }

    /// Like [`window`](Self::window), but the ranks compare `call`, and errors name it or `name`.
    pub(super) fn open_window<T: Pod>(
        &mut self,
        (name, call): (&str, Call),
        len: usize,
        signals: usize,
    ) -> Result<Window<T>> {
        let (communicator, timeout) = (self.communicator.share()?, self.timeout);
        let exchange = |mine: &[u8], theirs: &mut [u8]| self.exchange(call, mine, theirs);
        Window::open(communicator, (name, call), (len, signals), timeout, exchange)
    }

    /// The collective with which the ranks set up a window. It is an all-to-all from `mine` into
    /// `theirs`, which swaps their addresses, or a barrier if `mine` is empty.
    fn exchange(&mut self, call: Call, mine: &[u8], theirs: &mut [u8]) -> Result<()> {
        match mine {
            [] => self.run(Operation::barrier().described_as(call)).map(drop),
            _ => self.run(Operation::all_to_all(theirs).input(mine).described_as(call)).map(drop),
        }
    }
}

/// Describes the making of a window, so that the engine can check that all ranks passed the same
/// arguments. A window has no root, so that field holds the number of signals.
pub(super) fn describe(dtype: u8, element_size: usize, len: usize, signals: usize) -> Call {
    Call {
        count: len as u64,
        root: signals.try_into().unwrap_or(u32::MAX),
        element_size: element_size as u32,
        dtype,
        ..CallKind::Window.call()
    }
}
