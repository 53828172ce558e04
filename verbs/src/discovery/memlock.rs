//! The limit on locked memory, which all registered memory counts against.

use std::fmt;

use tenon_transport_core::{Error, Result};

use super::{FileTree, unavailable};

const CAP_IPC_LOCK: u64 = 1 << 14;
/// The usual defaults are 64 KiB and 8 MiB, and a job's tensors soon pass this too.
const RECOMMENDED: u64 = 1 << 30;
const REMEDY: &str = "raise it with `ulimit -l unlimited`, `docker run --ulimit memlock=-1`, \
                      `LimitMEMLOCK=infinity` in a systemd unit, or /etc/security/limits.conf";

/// How much memory a process may register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LockedMemory {
    /// The limit in bytes, if there is one.
    pub limit: Option<u64>,
    /// Whether `CAP_IPC_LOCK` lifts it.
    pub exempt: bool,
}

impl LockedMemory {
    pub(super) fn read(tree: &FileTree) -> Self {
        let limit = tree.field("/proc/self/limits", "Max locked memory");
        let held = tree.field("/proc/self/status", "CapEff:");
        let held = held.and_then(|bits| u64::from_str_radix(&bits, 16).ok()).unwrap_or(0);
        // The root of a user namespace holds every capability, but the kernel does not count this.
        let whole = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
        let exempt = held & CAP_IPC_LOCK != 0 && tree.text("/proc/self/uid_map").is_none_or(whole);
        Self { limit: limit.and_then(|limit| limit.parse().ok()), exempt }
    }

    /// Checks that a job is unlikely to reach the limit.
    ///
    /// # Errors
    /// If it is below 1 GiB.
    pub fn check(&self) -> Result<()> {
        if self.exempt || self.limit.is_none_or(|limit| limit >= RECOMMENDED) {
            return Ok(());
        }
        Err(unavailable(format!("RDMA can register only {self} of memory; {REMEDY}")))
    }

    /// The error for a registration of `bytes` that the kernel refused for want of memory.
    pub fn registration_error(&self, bytes: usize) -> Error {
        let cause = match self.limit.filter(|_| !self.exempt) {
            Some(_) => format!("the locked-memory limit is {self}; {REMEDY}"),
            None => "the host or the card is out of memory, as no locked-memory limit applies; \
                     free some, or register less"
                .into(),
        };
        unavailable(format!("cannot register {} for RDMA: {cause}", size(bytes as u64)))
    }
}

impl fmt::Display for LockedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.limit {
            None => f.write_str("unlimited"),
            Some(limit) if self.exempt => write!(f, "{}, lifted by CAP_IPC_LOCK", size(limit)),
            Some(limit) => f.write_str(&size(limit)),
        }
    }
}

/// The error for a registration that failed with `ENOMEM`, or `EPERM` under a limit of zero. It
/// gives the size, this process's limit and the remedy.
pub(crate) fn locked_memory_error(bytes: usize) -> Error {
    LockedMemory::read(&FileTree::new("/".into())).registration_error(bytes)
}

fn size(bytes: u64) -> String {
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    match units.into_iter().find(|&(_, scale)| bytes >= scale) {
        Some((unit, scale)) if bytes.is_multiple_of(scale) => format!("{} {unit}", bytes / scale),
        Some((unit, scale)) => format!("{:.1} {unit}", bytes as f64 / scale as f64),
        None => format!("{bytes} bytes"),
    }
}
