//! A transport that wraps a built-in one: TCP held to a given rate, to imitate a slow network.
//!
//! A wrapper must pass on the inner device's `info` and `reaches`, and each pair's `check_sending`,
//! since the engine relies on them. The optional capabilities (`allocator`, `registrar`, `lender`
//! and the like) are faster ways round `try_send` and `try_recv`. This wrapper has to see every
//! byte that is sent, so it offers none, and the engine does without.

use std::collections::HashSet;
use std::io::IoSlice;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tenon::Result;
use tenon::transport::tcp::TcpDevice;
use tenon::transport::{Device, DeviceInfo, Key, Pair, PairId, Settings, Sleep, keys, parse};

keys! {
    /// The bytes a second that a rank may send on each rail. Ranks must agree, so that a link is
    /// as fast in one direction as in the other.
    static RATE: Key<usize> =
        Key::new("throttled_rate", 1 << 30, |text| parse::size(text, 1 << 10..=64 << 30))
            .same_on_all_ranks();
}

/// How much unused time a sender may make up for. Without it, every late wake-up would lower the
/// rate.
const BURST: Duration = Duration::from_millis(2);

pub(crate) struct ThrottledDevice {
    tcp: TcpDevice,
    throttle: Throttle,
}

struct ThrottledPair {
    id: PairId,
    tcp: Box<dyn Pair>,
    throttle: Throttle,
}

/// The rate limit, which all pairs of a device share.
#[derive(Clone)]
struct Throttle {
    bytes_per_second: usize,
    state: Arc<Mutex<State>>,
}

struct State {
    /// When the bytes sent so far will have taken their time, and more may be sent.
    next_send: Instant,
    /// The pairs that tried to send before then, which `poll` must report once it has passed.
    waiting: HashSet<PairId>,
}

impl Throttle {
    fn new(bytes_per_second: usize) -> Self {
        let state = State { next_send: Instant::now(), waiting: HashSet::new() };
        Self { bytes_per_second, state: Arc::new(Mutex::new(state)) }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64)
    }
}

impl ThrottledDevice {
    /// Opens a device on each rail, as TCP does.
    pub(crate) fn open(settings: &Settings) -> Result<Vec<Self>> {
        let wrap = |tcp| Self { tcp, throttle: Throttle::new(settings.get(&RATE)) };
        Ok(TcpDevice::open(settings)?.into_iter().map(wrap).collect())
    }
}

impl Device for ThrottledDevice {
    fn info(&self) -> DeviceInfo {
        let mut info = self.tcp.info();
        let rate = parse::show_size(self.throttle.bytes_per_second);
        info.description += &format!(", at {rate} bytes a second");
        info
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        Ok(Box::new(ThrottledPair { id, tcp: self.tcp.pair(id)?, throttle: self.throttle.clone() }))
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        let mut state = self.throttle.lock();
        if Instant::now() >= state.next_send {
            active.extend(state.waiting.drain());
        }
        self.tcp.poll(active)
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        let state = self.throttle.lock();
        if !state.waiting.is_empty() {
            sleep.until(state.next_send);
        }
        self.tcp.arm(sleep)
    }

    fn reaches(&self, locator: &[u8]) -> bool {
        self.tcp.reaches(locator)
    }
}

impl Pair for ThrottledPair {
    fn address(&self) -> Vec<u8> {
        self.tcp.address()
    }

    fn connect(&mut self, remote: &[u8]) -> Result<()> {
        self.tcp.connect(remote)
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        let (mut state, now) = (self.throttle.lock(), Instant::now());
        if now < state.next_send {
            state.waiting.insert(self.id);
            return Ok(0);
        }
        let sent = self.tcp.try_send(bytes)?;
        state.next_send = state.next_send.max(now - BURST) + self.throttle.time_for(sent);
        Ok(sent)
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        self.tcp.try_recv(into)
    }

    fn check_sending(&mut self) -> Result<()> {
        self.tcp.check_sending()
    }
}

impl Drop for ThrottledPair {
    fn drop(&mut self) {
        self.throttle.lock().waiting.remove(&self.id);
    }
}
