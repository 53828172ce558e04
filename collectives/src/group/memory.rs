//! Memory that the library allocates: registered buffers, and windows for one-sided puts.

use bytemuck::Pod;
use tenon_engine::{Allocation, Call, Window, WindowExt};
use tenon_transport_core::Result;

use crate::descriptor::{CallKind, dtype_of};
use crate::operation::OperationExt;
use crate::{Group, Operation};

impl Group {
    /// Allocates `len` zeroed elements on this rank alone. Any call takes them as a buffer.
    /// They are registered once with the world's RDMA cards, which then move them with no copy.
    ///
    /// # Errors
    /// `Transport` if the memory cannot be allocated or registered, and `InvalidArgument` if `T` is
    /// aligned to more than a page.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        self.communicator.alloc(len).map_err(|error| error.during("alloc"))
    }

    /// Makes a window of `len` zeroed elements on every rank, with `signals` signals for each
    /// writer. Every member must call it, with the same arguments.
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
        self.open_window(describe(dtype_of::<T>(), size_of::<T>(), len, signals), len, signals)
    }

    pub(super) fn open_window<T: Pod>(
        &mut self,
        call: Call,
        len: usize,
        signals: usize,
    ) -> Result<Window<T>> {
        let (communicator, timeout) = (self.communicator.share()?, self.timeout);
        let exchange = |mine: &[u8], theirs: &mut [u8]| self.exchange(call, mine, theirs);
        Window::open(communicator, call, (len, signals), timeout, exchange)
    }

    /// The collective with which a window is set up: an all-to-all, or with no bytes a barrier.
    fn exchange(&mut self, call: Call, mine: &[u8], theirs: &mut [u8]) -> Result<()> {
        match mine {
            [] => self.run(Operation::barrier().described_as(call)).map(drop),
            _ => self.run(Operation::all_to_all(theirs).input(mine).described_as(call)).map(drop),
        }
    }
}

/// What the ranks compare when they make a window.
pub(super) fn describe(dtype: u8, element_size: usize, len: usize, signals: usize) -> Call {
    Call {
        count: len as u64,
        root: signals.try_into().unwrap_or(u32::MAX),
        element_size: element_size as u32,
        dtype,
        ..CallKind::Window.call()
    }
}
