//! A client of Redis.
//!
//! A connection is dropped after any error, so a late reply is never taken for a later request's.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use redis::{Client, Cmd, Connection, FromRedisValue, RedisError, RedisResult, cmd};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::wire::MAX_VALUE;
use super::{RedisUrl, Store, Timeouts, check_size};
use crate::clock;

/// A store in a Redis server, as with `store=redis://host:port`. Needs the feature `redis`.
///
/// Values are limited to 8 MiB. An operation blocks the thread that polls it, and connects first
/// if need be. No error or `Debug` output shows the password.
///
/// ```
/// use std::sync::Arc;
/// use tenon::Config;
/// use tenon::store::RedisStore;
///
/// let store = RedisStore::client("redis://:password@127.0.0.1:6379/2")?;
/// let config = Config::new().rank(0).size(2).with_store(Arc::new(store));
/// # Ok::<(), tenon::Error>(())
/// ```
pub struct RedisStore {
    url: RedisUrl,
    client: Client,
    timeouts: Timeouts,
    connection: Mutex<Option<Connection>>,
}

impl RedisStore {
    /// A client of `redis://[[user]:password@]host[:port][/database]`, which need not be up yet.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if `url` is malformed.
    pub fn client(url: &str) -> Result<Self> {
        Self::at(RedisUrl::parse(url).map_err(malformed)?)
    }

    /// Sets the longest that an operation waits for the server: 10 seconds unless set.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeouts: self.timeouts.each(timeout), ..self }
    }

    pub(crate) fn at(url: RedisUrl) -> Result<Self> {
        let client = Client::open(url.with_password.as_str()).map_err(malformed)?;
        Ok(Self { url, client, timeouts: Timeouts::DEFAULT, connection: Mutex::default() })
    }

    /// No operation will wait beyond `deadline`.
    pub(crate) fn until(self, deadline: Instant) -> Self {
        Self { timeouts: self.timeouts.until(deadline), ..self }
    }

    fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let mut slot = self.connection.lock().unwrap_or_else(PoisonError::into_inner);
        let deadline = self.timeouts.deadline();
        // A socket refuses a timeout of zero.
        let left =
            || deadline.saturating_duration_since(clock::now()).max(Duration::from_millis(1));
        let mut attempt = || {
            let mut connection = match slot.take() {
                Some(connection) => connection,
                None => self.client.get_connection_with_timeout(left())?,
            };
            connection.set_write_timeout(Some(left()))?;
            connection.set_read_timeout(Some(left()))?;
            let answer = command.query(&mut connection)?;
            *slot = Some(connection);
            RedisResult::Ok(answer)
        };
        attempt().map_err(|error| explain(&error).during(&self.url))
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        check_size(MAX_VALUE, "value", value.len())?;
        self.ask(cmd("SET").arg(key).arg(value))
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        // Something else may have left a value that is too long to fetch.
        check_size(MAX_VALUE, "value", self.ask(cmd("STRLEN").arg(key))?)?;
        self.ask(cmd("GET").arg(key))
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.ask(cmd("INCRBY").arg(key).arg(delta))
    }

    fn is_local(&self) -> bool {
        self.url.address.is_loopback()
    }

    fn server(&self) -> Option<(String, u16)> {
        Some(self.url.address.host_and_port())
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("url", &self.url).finish_non_exhaustive()
    }
}

fn explain(error: &RedisError) -> Error {
    if error.kind() == redis::ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"))
    {
        // The server's own message is not shown, since it may repeat the password.
        let message = "the server refuses this login; set `store=redis://user:password@host:port`";
        Error::new(ErrorKind::Config, message)
    } else if error.is_timeout() {
        Error::new(ErrorKind::Timeout, "the server did not answer in time")
    } else {
        Error::new(ErrorKind::Rendezvous, error.to_string())
    }
}

fn malformed(hint: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Config, format!("bad store address: {hint}"))
}
