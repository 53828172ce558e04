//! Gets callers' memory back from devices and peers.
//!
//! A call that fails may have given a peer the remote key to its buffers, or a device may still be
//! reading them. So no thread leaves the engine until each such peer has confirmed that it has
//! stopped, or its pair has been dropped.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use super::Engine;

/// How long a peer has to answer. After that, dropping the pair is what stops the device.
const LIMIT: Duration = Duration::from_secs(5);
/// An answer that has not come at once is polled for this often.
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// A pass that takes longer is this rank's own delay, and is not held against a peer.
const LONGEST_PASS: Duration = Duration::from_millis(10);

/// Drives the engine until every revocation of a call's memory has been answered.
#[cold]
pub(super) fn await_all(engine: &mut Engine) {
    let mut waited = HashMap::<usize, Duration>::new();
    while !engine.scheduler.connections.unrevoked.is_empty() {
        let start = Instant::now();
        if !engine.pass() {
            thread::sleep(POLL_INTERVAL);
        }
        let elapsed = start.elapsed().min(LONGEST_PASS);
        for peer in engine.scheduler.connections.unrevoked.clone() {
            let waited = waited.entry(peer).or_default();
            *waited += elapsed;
            if *waited > LIMIT {
                engine.guarded(|engine| engine.scheduler.connections.drop_unrevoked(peer, LIMIT));
            }
        }
    }
}
