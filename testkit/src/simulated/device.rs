//! The [`Device`] and [`Pair`] of the simulated network, which are handles on its shared state.

use std::collections::VecDeque;
use std::io::{IoSlice, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use fastrand::Rng;
use tenon_engine::mix;
use tenon_transport_core::{
    Device, DeviceInfo, Error, ErrorKind, Lend, Pair, PairId, Put, Register, Result, Sleep,
};

use super::Network;
use super::puts::Puts;
use super::random::log_uniform;
use super::state::End;

/// One rank's device on a [`Network`].
#[derive(Debug)]
pub struct SimulatedDevice {
    pub(super) network: Network,
    index: usize,
    rank: usize,
    /// The engine sleeps on file descriptors, so waking it takes a real socket pair.
    wake_receiver: UnixStream,
    wake_sender: Arc<UnixStream>,
}

impl SimulatedDevice {
    pub(super) fn open(network: Network, rank: usize) -> Result<Self> {
        let (wake_sender, wake_receiver) = UnixStream::pair()?;
        wake_sender.set_nonblocking(true)?;
        wake_receiver.set_nonblocking(true)?;
        let wakers = &mut network.lock().wakers;
        let index = wakers.len();
        wakers.push(None);
        Ok(Self {
            network: network.clone(),
            index,
            rank,
            wake_receiver,
            wake_sender: wake_sender.into(),
        })
    }
}

impl Device for SimulatedDevice {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("a simulated network")
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        let mut state = self.network.lock();
        // Ranks race to make their pairs, so the draws must not depend on who came first.
        let rng = &mut Rng::with_seed(mix(mix(state.seed, self.rank as u64), id.0 as u64));
        state.ends.push(End::new(self.index, id, rng));
        Ok(Box::new(SimulatedPair {
            network: self.network.clone(),
            end: state.ends.len() - 1,
            lends: rng.bool(),
            rng: rng.fork(),
            loan: Vec::new(),
        }))
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        let mut state = self.network.lock();
        let Some(now) = state.next_event(self.index) else { return Ok(()) };
        state.now = now;
        for end in state.ends_of(self.index) {
            end.deliver_due(now);
            active.extend(std::mem::take(&mut end.ready).then_some(end.id));
        }
        Ok(())
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        let mut state = self.network.lock();
        if state.next_event(self.index).is_some() {
            sleep.cancel();
        } else {
            while matches!(self.wake_receiver.read(&mut [0; 64]), Ok(64)) {}
            state.wakers[self.index] = Some(self.wake_sender.clone());
            sleep.until_readable(&self.wake_receiver);
        }
        Ok(())
    }

    unsafe fn registrar(&mut self) -> Option<&mut dyn Register> {
        let puts = self.network.lock().puts;
        puts.then_some(self)
    }
}

pub(super) struct SimulatedPair {
    pub network: Network,
    /// Its index in `State::ends`, which is also its address.
    pub end: usize,
    lends: bool,
    pub rng: Rng,
    /// Bytes that have left the inbox to be lent, and have not been consumed.
    loan: Vec<u8>,
}

impl Pair for SimulatedPair {
    fn address(&self) -> Vec<u8> {
        self.end.to_le_bytes().into()
    }

    fn connect(&mut self, remote: &[u8]) -> Result<()> {
        let mut state = self.network.lock();
        let peer = remote.try_into().ok().map(usize::from_le_bytes);
        let Some(peer) = peer.filter(|&peer| peer < state.ends.len()) else {
            return Err(Error::new(ErrorKind::Protocol, "no simulated pair has that address"));
        };
        state.ends[self.end].peer = Some(peer);
        state.mark_ready(peer);
        Ok(())
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        Ok(self.network.lock().send(self.end, bytes))
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        if self.loan.is_empty() {
            return self.network.lock().receive(self.end, into);
        }
        let count = self.loan.as_slice().read(into)?;
        self.consume(count);
        Ok(count)
    }

    fn lender(&mut self) -> Option<&mut dyn Lend> {
        self.lends.then_some(self)
    }

    fn putter(&mut self) -> Option<&mut dyn Put> {
        let puts = self.network.lock().puts;
        puts.then_some(self)
    }
}

impl Lend for SimulatedPair {
    fn peek(&mut self) -> Result<&[u8]> {
        if self.loan.is_empty() {
            let mut state = self.network.lock();
            let arrived = state.ends[self.end].arrived;
            let mut piece = vec![0; arrived.min(log_uniform(&mut self.rng, 0, 14) | 1)];
            let count = state.receive(self.end, &mut piece)?;
            piece.truncate(count);
            state.injected.loans += u64::from(count > 0);
            self.loan = piece;
        }
        Ok(&self.loan)
    }

    fn consume(&mut self, count: usize) {
        self.loan.drain(..count);
    }
}

impl Drop for SimulatedPair {
    fn drop(&mut self) {
        let mut state = self.network.lock();
        let end = &mut state.ends[self.end];
        (end.closed, end.inbox, end.in_flight) = (true, VecDeque::new(), VecDeque::new());
        end.puts = Puts::default();
        if let Some(peer) = state.ends.iter().position(|end| end.peer == Some(self.end)) {
            state.mark_ready(peer);
        }
    }
}
