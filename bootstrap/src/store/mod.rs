//! Key-value stores, through which ranks find rank 0.

mod address;
mod file;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod memory;
mod prefix;
mod private;
#[cfg(feature = "redis")]
mod redis;
mod server;
mod tcp;
mod temp_folder;
#[cfg(test)]
mod tests;
mod timeouts;
mod url;
mod wire;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

pub(crate) use address::StoreAddress;
use async_trait::async_trait;
pub use file::FileStore;
pub(crate) use file::file_name;
pub use memory::MemoryStore;
pub use prefix::PrefixStore;
pub use tcp::TcpStore;
pub(crate) use temp_folder::TempFolder;
use tenon_transport_core::{Error, ErrorKind, Result};
use timeouts::Timeouts;
#[cfg(feature = "redis")]
pub(crate) use url::RedisUrl;
pub(crate) use url::StoreUrl;

#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
use crate::{clock, interrupt};

/// A map that every rank can reach. It is used only within `connect`, `grow` and `merge`, and may
/// hold anything that earlier jobs left in it.
///
/// Each operation must be atomic, and visible to all ranks once it returns. The futures are
/// polled on the calling thread, outside any async runtime, and dropped at its deadline.
/// One that fails is tried again until then, unless its error is an [`ErrorKind::Config`].
#[async_trait]
pub trait Store: Send + Sync {
    /// Creates or replaces a value.
    ///
    /// # Errors
    /// If the store cannot be reached, or the key or the value is over its limit.
    async fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value, or `None` if there is none yet: this does not wait for one.
    ///
    /// # Errors
    /// If the store cannot be reached. A missing key is not an error.
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Adds to a counter that starts at zero, and returns the sum.
    ///
    /// # Errors
    /// If the store cannot be reached, the value is not a counter, or the sum overflows.
    async fn add(&self, key: &str, delta: i64) -> Result<i64>;

    /// Whether only this host can reach the store, so that its ranks may listen on loopback.
    fn is_local(&self) -> bool {
        false
    }

    /// The host and port of the store's server. Ranks listen on the interface that routes to it.
    fn server(&self) -> Option<(String, u16)> {
        None
    }
}

/// Runs an operation of a store on this thread. Unlike a general `block_on`, it gives up at
/// `deadline` on the [`clock`], and when the thread is interrupted.
pub(crate) fn block_on<T>(future: impl Future<Output = Result<T>>, deadline: Instant) -> Result<T> {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return outcome;
        }
        interrupt::check()?;
        match deadline.checked_duration_since(clock::now()) {
            Some(left) => clock::sleep(left, thread::park_timeout),
            None => return Err(Error::new(ErrorKind::Timeout, "the store did not answer in time")),
        }
    }
}

/// Adds to a counter that is kept as decimal text, as PyTorch keeps it.
fn sum(counter: Option<&[u8]>, delta: i64) -> Option<i64> {
    let Some(text) = counter else { return Some(delta) };
    str::from_utf8(text).ok()?.parse::<i64>().ok()?.checked_add(delta)
}

fn no_counter(key: &str, delta: i64) -> Error {
    let message = format!("cannot add {delta} to `{key}`: it is no counter, or overflows");
    Error::new(ErrorKind::InvalidArgument, message)
}

fn check_size(limit: usize, what: &str, length: usize) -> Result<()> {
    if length > limit {
        let message = format!("a store {what} of {length} bytes is over the limit of {limit}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(())
}
