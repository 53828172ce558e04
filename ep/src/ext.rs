//! What the bindings of other languages need of an exchange, beyond what a Rust user can call.
//!
//! A binding finds some bad arguments before Rust sees them, and must still tell the other ranks.
//! Its objects also cannot borrow an exchange between the two halves of a call. The `tenon` crate
//! does not re-export this module, and it may change in any release.

use std::convert::Infallible;
use std::marker::PhantomData;

use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_cpu_kernels::Float;
use tenon_transport_core::{Error, Result};

use crate::error::invalid;
use crate::{Combining, Dispatching, Exchange, Handle, Host, Space};

/// The methods of an [`Exchange`] that are for the bindings of other languages.
pub trait ExchangeExt<T, S: Space = Host> {
    /// Fails the exchange on all ranks, for a bad argument to `call` that a binding has found.
    /// Returns the error to raise.
    fn reject(&mut self, call: &str, error: Error) -> Error;

    /// Resumes the dispatch that was [suspended](suspend), with the same `R`.
    ///
    /// # Errors
    /// If no first half is in flight, or the exchange has failed, as a call between the halves
    /// makes it.
    fn resume_dispatch<R>(&mut self, handle: Handle<S>) -> Result<Dispatching<'_, T, R, S>>;

    /// Resumes the combine of `handle` whose [`Combining`] was dropped.
    ///
    /// # Errors
    /// As for [`resume_dispatch`](Self::resume_dispatch).
    fn resume_combine<'a>(&'a mut self, handle: &'a Handle<S>) -> Result<Combining<'a, T, S>>;
}

impl<T: Float, S: Space> ExchangeExt<T, S> for Exchange<T, S> {
    fn reject(&mut self, call: &str, error: Error) -> Error {
        // `call` may be a second half, so report `error` and not that a `receive` is missing.
        self.awaits_receive = false;
        let Err(error) = self.begin::<Infallible>(call, |_| Err(error));
        error
    }

    fn resume_dispatch<R>(&mut self, handle: Handle<S>) -> Result<Dispatching<'_, T, R, S>> {
        self.resume("dispatch")?;
        Ok(Dispatching { exchange: self, handle, encoding: PhantomData })
    }

    fn resume_combine<'a>(&'a mut self, handle: &'a Handle<S>) -> Result<Combining<'a, T, S>> {
        self.resume("combine")?;
        Ok(Combining { exchange: self, handle })
    }
}

impl<T: Float, S: Space> Exchange<T, S> {
    /// Fails unless a first half is in flight. A call between the halves has failed the exchange.
    fn resume(&mut self, call: &str) -> Result<()> {
        let was_sent = std::mem::take(&mut self.awaits_receive);
        self.begin(call, |this| {
            this.awaits_receive = was_sent;
            if was_sent { Ok(()) } else { Err(invalid("nothing has been sent to `receive`")) }
        })
    }
}

/// Ends a dispatch's borrow of its exchange, until [`ExchangeExt::resume_dispatch`] is given the
/// result.
pub fn suspend<T, R, S: Space>(sent: Dispatching<'_, T, R, S>) -> Handle<S> {
    sent.handle
}

/// Takes the place of [`Exchange::new`] on a rank whose settings a binding has found to be bad. The
/// others get `error` too, and `group` stays usable.
pub fn refuse(group: &mut Group, error: Error) -> Error {
    let error = match group.duplicate() {
        Ok(own) => own.communicator().reject("Exchange::new", error),
        Err(earlier) => return earlier,
    };
    let _ = group.barrier();
    error
}
