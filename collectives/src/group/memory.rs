//! Memory that the library owns.

use bytemuck::Pod;
use tenon_engine::{Allocation, Call, Window};
use tenon_transport_core::Result;

use crate::descriptor::{Errand, dtype_of};
use crate::{Group, Operation, Scalar};

impl Group {
    /// Allocates `len` zeroed elements on this rank alone. Any call takes them as a buffer.
    /// They are registered once with the world's RDMA cards, which then move them with no copy.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        self.channel.alloc(len).map_err(|error| error.during("alloc"))
    }

    /// Makes a window of `len` zeroed elements on every rank, with `signals` signals for each
    /// writer. Every member must call it, with the same arguments.
    ///
    /// ```
    /// # fn example(world: &mut tenon_collectives::Group) -> tenon_transport_core::Result<()> {
    /// let (rank, size) = (world.rank(), world.size());
    /// let mut window = world.window::<f32>(1024, 1)?;
    /// window.put_signal((rank + 1) % size, 0, &[rank as f32; 1024], 0, 1)?;
    ///
    /// window.wait((rank + size - 1) % size, 0, 1)?;
    /// let mut arrived = [0.0; 1024];
    /// window.read(0, &mut arrived)?;
    /// # Ok(()) }
    /// ```
    pub fn window<T: Pod>(&mut self, len: usize, signals: usize) -> Result<Window<T>> {
        self.open_window(describe(dtype_of::<T>(), size_of::<T>(), len, signals), len, signals)
    }

    /// A [`window`](Self::window) whose element type is known only at run time, for the bindings of
    /// other languages. `len` is in elements, but the result counts in bytes.
    #[doc(hidden)]
    pub fn window_of(&mut self, scalar: Scalar, len: usize, signals: usize) -> Result<Window<u8>> {
        let call = describe(scalar.code(), scalar.size(), len, signals);
        self.open_window(call, len.saturating_mul(scalar.size()), signals)
    }

    fn open_window<T: Pod>(&mut self, call: Call, len: usize, signals: usize) -> Result<Window<T>> {
        let (channel, timeout) = (self.channel.share()?, self.timeout);
        let swap = |mine: &[u8], theirs: &mut [u8]| match mine {
            [] => self.run(Operation::barrier().errand(call)).map(drop),
            _ => self.run(Operation::all_to_all(theirs).input(mine).errand(call)).map(drop),
        };
        Window::open(channel, call, (len, signals), timeout, swap)
    }
}

/// What the ranks compare when they make a window.
fn describe(dtype: u8, element_size: usize, len: usize, signals: usize) -> Call {
    Call {
        count: len as u64,
        root: signals.try_into().unwrap_or(u32::MAX),
        element_size: element_size as u32,
        dtype,
        ..Errand::Window.call()
    }
}
