//! The record of a rank's calls that the `trace` setting asks for, and `tenon trace` merges.
//!
//! A rank writes one file for each world that it is in: `TENONTRC`, a byte for the version, a
//! [`Header`], and then [`Record`]s, all in the postcard encoding. A file may end anywhere, since its
//! rank may have been killed. Users keep these files, so a later release must still read them.

mod reader;
mod recorder;

use serde::{Deserialize, Serialize};

pub use self::reader::Reader;
pub(crate) use self::recorder::Recorder;
use crate::wire::Call;

/// The first bytes of a file.
const MAGIC: &[u8; 8] = b"TENONTRC";
/// The version of the format, which includes the codes in a [`Call`].
const VERSION: u8 = 1;
/// The extension of a file's name.
pub const EXTENSION: &str = "tenontrace";

/// Whose calls a file holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The rank's number in the job.
    pub rank: usize,
    /// Its host's name, or its `node` setting.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// The time from which the records count, in nanoseconds since 1970 by that host's clock.
    pub epoch: u64,
}

/// One event. `time` is in nanoseconds, and `id` names a call from its beginning to its end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the enum and its variants describe the fields")]
pub enum Record {
    /// `call` began on `group`, which has that name on all its members. If they all make the call,
    /// it has the same kind and `number` on each.
    Begin { time: u64, id: u64, group: u64, call: Call, number: Option<u64> },
    /// A call ended.
    End { time: u64, id: u64, has_succeeded: bool },
}
