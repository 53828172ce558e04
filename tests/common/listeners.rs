//! Finds where a process listens for TCP, from `/proc`.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

/// The listeners that process `pid` itself holds, and no other's.
pub(super) fn of_process(pid: u32) -> Vec<SocketAddr> {
    const LISTENING: &str = "0A";
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let held: HashSet<_> = descriptors.filter_map(|fd| fs::read_link(fd.path()).ok()).collect();
    // A kernel without IPv6 has no table for it.
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap_or_default());
    let listener = |row: &str| {
        let fields: Vec<_> = row.split_whitespace().collect();
        let socket = PathBuf::from(format!("socket:[{}]", fields[9]));
        (fields[3] == LISTENING && held.contains(&socket)).then(|| address(fields[1]))
    };
    let mut found: Vec<_> = tables.concat().lines().filter_map(listener).collect();
    // A table that changes while it is read can repeat a row.
    found.sort();
    found.dedup();
    found
}

/// The kernel prints an address as 32-bit words in the machine's own byte order.
fn address(text: &str) -> SocketAddr {
    let (words, port) = text.split_once(':').unwrap();
    let word = |at| u32::from_str_radix(&words[at..at + 8], 16).unwrap().to_ne_bytes();
    let bytes: Vec<u8> = (0..words.len()).step_by(8).flat_map(word).collect();
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(short) => IpAddr::from(short),
        Err(long) => IpAddr::from(<[u8; 16]>::try_from(long).unwrap()),
    };
    SocketAddr::new(ip, u16::from_str_radix(port, 16).unwrap())
}
