//! Gets callers' memory back from devices and peers.
//!
//! A call that fails may have let a peer put into its buffers, or a device read from them. No
//! thread leaves the engine until each such peer has answered a recall or its pair is gone.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use super::progress::Engine;

/// How long a peer has to answer. After that, dropping the pair is what stops the device.
const PATIENCE: Duration = Duration::from_secs(5);
/// An answer that has not come at once is polled for this often.
const NAP: Duration = Duration::from_micros(100);
/// A turn that takes longer is this rank's own delay, and is not held against a peer.
const LONGEST_TURN: Duration = Duration::from_millis(10);

impl Engine {
    #[inline]
    pub(super) fn reclaim(&mut self) {
        if !self.links.debtors.is_empty() {
            self.await_debtors();
        }
    }

    #[cold]
    fn await_debtors(&mut self) {
        let mut waited = HashMap::<usize, Duration>::new();
        while !self.links.debtors.is_empty() {
            let start = Instant::now();
            if !self.pass() {
                thread::sleep(NAP);
            }
            let turn = start.elapsed().min(LONGEST_TURN);
            for peer in self.links.debtors.clone() {
                let waited = waited.entry(peer).or_default();
                *waited += turn;
                if *waited > PATIENCE {
                    self.guarded(|engine| engine.links.write_off(peer, PATIENCE));
                }
            }
        }
    }
}
