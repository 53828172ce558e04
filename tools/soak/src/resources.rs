//! A leak check: the descriptors, threads and shared mappings of the process, which must be the
//! same after it has closed its groups as before it connected.

use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Result, ensure};

#[derive(Debug, PartialEq)]
pub(crate) struct Resources {
    descriptors: usize,
    threads: usize,
    shared_mappings: Vec<String>,
}

impl Resources {
    pub(crate) fn held() -> io::Result<Self> {
        let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|p| p.ends_with('s'));
        let maps = fs::read_to_string("/proc/self/maps")?;
        Ok(Self {
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
            threads: fs::read_dir("/proc/self/task")?.count(),
            shared_mappings: maps.lines().filter(is_shared).map(String::from).collect(),
        })
    }

    /// Fails unless the process is back to holding just these.
    pub(crate) fn check_no_leak(&self) -> Result<()> {
        // The kernel lists a thread for a moment after it has been joined.
        for _ in 0..1000 {
            if Self::held()?.threads == self.threads {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        let now = Self::held()?;
        ensure!(now == *self, "a leak: it began with {self:?} and ends with {now:?}");
        Ok(())
    }
}
