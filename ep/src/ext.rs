//! What the bindings of other languages need of an exchange, beyond what a Rust user can call.
//!
//! A binding finds some bad arguments before Rust sees them, and must still tell the other ranks.
//! The `tenon` crate does not re-export this module, and it may change in any release.

use std::convert::Infallible;

use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_cpu_kernels::Float;
use tenon_transport_core::Error;

use crate::exchange::{await_all_opened, duplicate};
use crate::{Exchange, Host, Space};

/// The methods of an [`Exchange`] that are for the bindings of other languages.
pub trait ExchangeExt<T, S: Space = Host> {
    /// Fails the exchange on all ranks, for a bad argument to `call` that a binding has found.
    /// Returns the error to raise.
    fn reject(&mut self, call: &str, error: Error) -> Error;
}

impl<T: Float, S: Space> ExchangeExt<T, S> for Exchange<T, S> {
    fn reject(&mut self, call: &str, error: Error) -> Error {
        // `call` may be a second half, so report `error` and not that a `receive` is missing.
        self.awaits_receive = false;
        let Err(error) = self.begin::<Infallible>(call, |_| Err(error));
        error
    }
}

/// Takes the place of [`Exchange::new`] on a rank whose settings a binding has found to be bad. The
/// others get `error` too, and `group` stays usable.
pub fn refuse(group: &mut Group, error: Error) -> Error {
    let error = match duplicate(group) {
        Ok(own) => own.communicator().reject("Exchange::new", error),
        Err(earlier) => return earlier,
    };
    let _ = await_all_opened(group);
    error
}
