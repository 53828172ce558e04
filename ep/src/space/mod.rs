//! Kinds of memory, and all that depends on the kind: the back end that moves tokens, the rows that
//! it delivers, and the routing that it leaves in a handle.

mod backend;
mod routing;
mod rows;

use bytemuck::Pod;
use tenon_cpu_kernels::Fp8Format;
use tenon_transport_core::Result;

pub use self::backend::{Backend, Usage};
pub use self::routing::{Handle, Routing};
pub(crate) use self::routing::{HandlePool, Origin};
pub(crate) use self::rows::{HostRows, RowsMut};
pub use self::rows::{RowArrays, Rows, RowsExt};

/// A kind of memory: the [`Host`]'s, or that of a GPU's stream. Tokens, and the ids and offsets
/// that describe them, lie in the same kind. Only Tenon implements it.
pub trait Space: Storage<Self> + Sized + 'static {
    /// A slice of elements in this memory, as the calls of an exchange borrow it.
    type Slice<T: Pod>: ?Sized;
}

/// The CPU's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host;

/// The side of a [`Space`] that users do not see: how the library keeps its own arrays there, and
/// which back end serves it. Since the `tenon` crate does not re-export this trait, it also seals
/// `Space`.
///
/// `S` is always the implementing type. It is a parameter so that a supertrait can name `S::Slice`.
pub trait Storage<S: Space> {
    /// A growable array that the library owns. The default is empty.
    type Array<T: Pod>: Default;

    /// What a handle keeps about the tokens that came to this rank, so that combine can send their
    /// results back.
    type Metadata: Default;

    /// What moves tokens and results in this space.
    type Backend: Backend<S>;

    /// Checks that the host may wait for this space now, as the `call` must.
    ///
    /// # Errors
    /// `InvalidArgument` if the space is a stream that is being captured in a graph.
    fn check_can_wait(&self, _call: &str) -> Result<()> {
        Ok(())
    }

    /// The variant of FP8 that this space multiplies fastest.
    fn preferred_fp8(&self) -> Fp8Format {
        Fp8Format::E4m3
    }

    /// The number of elements in `slice`.
    fn len<T: Pod>(slice: &S::Slice<T>) -> usize;

    /// Makes `array` at least `len` long, and need not keep what it held. It may allocate more, for
    /// later calls, but not beyond `most` elements.
    ///
    /// # Errors
    /// If the memory cannot be allocated.
    fn grow<T: Pod>(&self, array: &mut Self::Array<T>, len: usize, most: usize) -> Result<()>;

    /// The first `len` elements of an array that has grown to at least that length.
    fn front<T: Pod>(array: &Self::Array<T>, len: usize) -> &S::Slice<T>;

    /// Like [`front`](Self::front), for writing.
    fn front_mut<T: Pod>(array: &mut Self::Array<T>, len: usize) -> &mut S::Slice<T>;
}
