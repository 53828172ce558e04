//! The one error type. It is cheap to clone, and crosses the wire whole, so that every rank
//! reports a failure in the words of the rank that found it.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The result of any Tenon call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code that reacts to errors.
// A variant's position is its code on the wire, so new kinds go at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A key, value or interface in the configuration is wrong.
    Config,
    /// No transport has this name.
    UnknownTransport,
    /// The transport or store exists, but this build left it out.
    NotBuiltIn,
    /// The transport is built in, but cannot be used on this host or cannot reach a peer.
    Unavailable,
    /// The ranks could not form a job: they disagree, or the store failed.
    Rendezvous,
    /// An argument of a call is wrong.
    InvalidArgument,
    /// Ranks made different calls.
    Mismatch,
    /// A wait reached its deadline.
    Timeout,
    /// A rank died, fell silent, or left while it was needed.
    RankFailed,
    /// A rank called `abort`, or panicked.
    Aborted,
    /// The other ranks gave this one up and went on without it.
    Fenced,
    /// A connection, a device or the operating system failed.
    Transport,
    /// A peer sent bytes that break the protocol.
    Protocol,
}

/// What failed, on which rank, with which peer, and what to try.
///
/// ```
/// use tenon::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::RankFailed, "rank 2 died").blaming([2]).during("barrier");
/// assert_eq!(error.to_string(), "barrier: rank 2 died");
/// assert_eq!(error.ranks(), [2]);
/// ```
#[derive(Clone, Serialize, Deserialize)]
pub struct Error(Arc<Details>);

#[derive(Clone, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<usize>,
}

impl Error {
    /// An error whose `message` names the cause and, where there is one, the remedy.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), ranks: Vec::new() }))
    }

    /// An [`ErrorKind::InvalidArgument`] in the words of `cause`. It converts the errors of other
    /// libraries. Tenon's own `gemm::Error` and `UnknownName` need only `?`.
    ///
    /// ```
    /// # use tenon::{Error, ErrorKind};
    /// let error = "many".parse::<usize>().map_err(Error::invalid_argument).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    /// ```
    #[cold]
    pub fn invalid_argument(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, cause.to_string())
    }

    /// Records which ranks are at fault.
    #[must_use]
    pub fn blaming(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Arc::make_mut(&mut self.0).ranks = ranks.into_iter().collect();
        self
    }

    /// Prefixes the message with `what`, the operation that failed.
    #[must_use]
    pub fn during(mut self, what: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{what}: {}", details.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, numbered as in the world that `connect` returned: those that failed,
    /// did not arrive, aborted, or made the calls that differ. Empty when no rank is to blame.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `fn main() -> Result<()>` prints this form, so it is written for people too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.0.message, self.0.kind)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let remedy = match error.raw_os_error() {
            Some(libc::EMFILE) => "; raise the limit with `ulimit -n`",
            _ => "",
        };
        Self::new(ErrorKind::Transport, format!("{error}{remedy}"))
    }
}
