//! What an operation takes as a buffer: a slice of the host's memory, or a GPU's on a stream.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use crate::device::{DeviceStream, Resident, ResidentMut};
use crate::executor::Span;

/// A buffer that an operation can read: any `AsRef<[T]>`, or a GPU's memory [`On`] a stream.
pub trait Input<T>: sealed::Input<T> {}

/// A buffer that an operation can write: any `AsMut<[T]>`, or a GPU's memory [`On`] a stream.
pub trait Output<T>: sealed::Output<T> {}

/// A GPU's memory, and the stream on which it is used. `stream.on(buffer)` makes one.
///
/// An operation touches the memory only once the stream has run all that was queued on it before
/// the operation started. When one that was run or started is complete, so is all its work on the
/// GPU. One that is [enqueued](crate::Group::enqueue) is itself work on the stream.
pub struct On<B> {
    buffer: B,
    stream: Arc<dyn DeviceStream>,
}

/// Pairs a GPU's `buffer` with the stream on which it is used. A back end offers this to its users as
/// `stream.on(buffer)`.
pub fn on_stream<B>(buffer: B, stream: Arc<dyn DeviceStream>) -> On<B> {
    On { buffer, stream }
}

impl<B> On<B> {
    /// The buffer, such as one that a request has given back.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<B: fmt::Debug> fmt::Debug for On<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("On").field(&self.buffer).finish()
    }
}

mod sealed {
    use super::{Arc, DeviceStream, Span};

    pub trait Input<T> {
        fn span(this: &Self) -> Span;

        fn stream(_: &Self) -> Option<Arc<dyn DeviceStream>> {
            None
        }
    }

    pub trait Output<T> {
        fn span(this: &mut Self) -> Span;

        fn stream(_: &Self) -> Option<Arc<dyn DeviceStream>> {
            None
        }
    }
}

impl<T: Pod, B: AsRef<[T]>> Input<T> for B {}
impl<T: Pod, B: AsMut<[T]>> Output<T> for B {}
impl<T: Pod, B: Resident<Element = T>> Input<T> for On<B> {}
impl<T: Pod, B: ResidentMut<Element = T>> Output<T> for On<B> {}

impl<T: Pod, B: AsRef<[T]>> sealed::Input<T> for B {
    #[inline]
    fn span(this: &Self) -> Span {
        Span::of(this.as_ref())
    }
}

impl<T: Pod, B: AsMut<[T]>> sealed::Output<T> for B {
    #[inline]
    fn span(this: &mut Self) -> Span {
        Span::of_mut(this.as_mut())
    }
}

impl<T: Pod, B: Resident<Element = T>> sealed::Input<T> for On<B> {
    fn span(this: &Self) -> Span {
        let (address, len) = this.buffer.extent();
        Span::at(address, len * size_of::<T>())
    }

    fn stream(this: &Self) -> Option<Arc<dyn DeviceStream>> {
        Some(this.stream.clone())
    }
}

impl<T: Pod, B: ResidentMut<Element = T>> sealed::Output<T> for On<B> {
    fn span(this: &mut Self) -> Span {
        <Self as sealed::Input<T>>::span(this)
    }

    fn stream(this: &Self) -> Option<Arc<dyn DeviceStream>> {
        Some(this.stream.clone())
    }
}
