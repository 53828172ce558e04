//! A network inside one process that is as awkward as the traits allow, for the real engine.
//!
//! Bytes sit in the receiver's inbox from the moment that they are sent, and become readable when
//! its device is polled at or after their due time. Each arrival is reported once and never again,
//! so an engine that stops reading early stalls. A device with bytes on the way never sleeps: it
//! moves the clock to them instead.

mod puts;

use std::collections::VecDeque;
use std::fmt;
use std::io::{IoSlice, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use fastrand::Rng;
use tenon_engine::mix;
use tenon_transport_core::{
    Device, DeviceInfo, Error, ErrorKind, Lend, Memory, Pair, PairId, Put, Register, Result,
    Settings, Sleep,
};

use self::puts::Puts;

/// A simulated network with a virtual clock. Clones are handles on the same one.
///
/// Each direction of each connection draws from the seed its latency (1 µs to 1 s), jitter,
/// bandwidth (1 MB/s to 16 GB/s) and buffer (256 B to 1 MiB), how often its reads and writes are
/// cut short or refused, and whether it lends received bytes. The clock jumps to the next arrival
/// whenever a rank has nothing else to read, so a delay costs no real time.
///
/// # What a seed reproduces
///
/// It fixes every direction's properties and its sequence of random draws. Calls made in the same
/// order, as from one thread, get the same results at the same virtual times.
///
/// It does not replay a job. Ranks are real threads, so which call meets which draw, and hence
/// [`now`](Self::now) and [`injected`](Self::injected), differ from run to run. The engine's
/// deadlines follow the real clock, and its control channel uses real sockets.
///
/// ```
/// use tenon::Registry;
/// use tenon::testkit::Network;
///
/// let network = Network::new(7);
/// let registry = Registry::new().with("simulated", network.opener());
/// ```
#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

/// How often a [`Network`] has done each awkward thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Injected {
    /// Writes that took less than there was room for.
    pub short_writes: u64,
    /// Reads that gave less than had arrived and would fit.
    pub short_reads: u64,
    /// Reads and writes that could have moved bytes, and moved none.
    pub refusals: u64,
    /// Writes that found the buffer full.
    pub full_buffers: u64,
    /// Pieces lent in place.
    pub loans: u64,
    /// Bytes that were put, and so passed through no stream.
    pub bytes_put: u64,
}

struct State {
    seed: u64,
    now: Duration,
    injected: Injected,
    /// By device: how to wake it, if it may be asleep.
    sleepers: Vec<Option<Arc<UnixStream>>>,
    /// By address. A dropped pair keeps its place, so that no address is used twice.
    ends: Vec<End>,
    /// Whether devices register memory and put.
    puts: bool,
    reaches_devices: bool,
    /// By remote key.
    buffers: Vec<Weak<Memory>>,
}

/// One side of a connection, and the direction that leads to it.
struct End {
    device: usize,
    id: PairId,
    peer: Option<usize>,
    closed: bool,
    /// Whether the device's next poll must report it.
    stirred: bool,
    path: Path,
    reader: Dice,
    writer: Dice,
    inbox: VecDeque<u8>,
    /// How much of the inbox may be read.
    arrived: usize,
    /// The due time and length of each write in the rest of the inbox.
    flights: VecDeque<(Duration, usize)>,
    /// Whether the writer has found the inbox full since it was last read.
    overflowed: bool,
    puts: Puts,
}

/// The fixed properties of a direction, and when its wire is next free.
struct Path {
    latency: Duration,
    jitter: Duration,
    bytes_per_second: f64,
    capacity: usize,
    free_at: Duration,
}

/// Decides the fate of successive reads, or of successive writes.
struct Dice {
    rng: Rng,
    refuses: f32,
    shortens: f32,
}

/// A number from `2^low` up to `2^high`, as likely to be in one octave as in another.
fn octaves(rng: &mut Rng, low: u32, high: u32) -> usize {
    let floor = 1u64 << rng.u32(low..high);
    rng.u64(floor..2 * floor) as usize
}

impl Path {
    fn draw(rng: &mut Rng) -> Self {
        let latency = Duration::from_micros(octaves(rng, 0, 20) as u64);
        Self {
            latency,
            jitter: latency.mul_f64(rng.f64()),
            bytes_per_second: octaves(rng, 0, 14) as f64 * 1e6,
            capacity: octaves(rng, 8, 20),
            free_at: Duration::ZERO,
        }
    }

    /// Puts `len` bytes on the wire, and returns when they are due.
    fn carry(&mut self, len: usize, now: Duration, rng: &mut Rng) -> Duration {
        let busy = Duration::from_secs_f64(len as f64 / self.bytes_per_second);
        self.free_at = self.free_at.max(now) + busy;
        self.free_at + self.latency + self.jitter.mul_f64(rng.f64())
    }
}

impl Dice {
    fn draw(rng: &mut Rng) -> Self {
        Self { refuses: rng.f32() / 4.0, shortens: rng.f32() / 2.0, rng: rng.fork() }
    }

    /// How many bytes move, of the one or more that could.
    fn allow(&mut self, possible: usize) -> usize {
        match self.rng.f32() - self.refuses {
            ..0.0 => 0,
            // Cuts near the start split headers and elements, which is where mistakes hide.
            roll if roll < self.shortens / 2.0 => self.rng.usize(1..=possible.min(80)),
            roll if roll < self.shortens => self.rng.usize(1..=possible),
            _ => possible,
        }
    }
}

impl End {
    /// Makes readable what is due. A write that overtook an earlier one waits for it.
    fn land(&mut self, now: Duration) {
        while let Some(&(_, len)) = self.flights.front().filter(|&&(due, _)| due <= now) {
            self.flights.pop_front();
            self.arrived += len;
            self.stirred = true;
        }
    }
}

impl State {
    fn ends_of(&mut self, device: usize) -> impl Iterator<Item = &mut End> {
        self.ends.iter_mut().filter(move |end| end.device == device && !end.closed)
    }

    /// When the device will next have something to report, if that is known.
    fn next_event(&mut self, device: usize) -> Option<Duration> {
        let now = self.now;
        let next = |end: &mut End| match end.stirred {
            true => Some(now),
            false => end.flights.front().map(|&(due, _)| due.max(now)),
        };
        self.ends_of(device).filter_map(next).min()
    }

    fn stir(&mut self, end: usize) {
        self.ends[end].stirred = true;
        self.wake(end);
    }

    fn wake(&mut self, end: usize) {
        if let Some(rope) = self.sleepers[self.ends[end].device].take() {
            // A full socket is ringing already.
            let _ = (&*rope).write(&[0]);
        }
    }

    /// A refused call must be reported, or nothing would make its caller try again.
    fn refuse(&mut self, end: usize) -> usize {
        self.injected.refusals += 1;
        self.stir(end);
        0
    }

    fn send(&mut self, from: usize, slices: &[IoSlice<'_>]) -> usize {
        let listens = |&to: &usize| self.ends[to].peer == Some(from) && !self.ends[to].closed;
        let wanted: usize = slices.iter().map(|slice| slice.len()).sum();
        let Some(to) = self.ends[from].peer.filter(listens).filter(|_| wanted > 0) else {
            return 0;
        };
        let end = &mut self.ends[to];
        let possible = wanted.min(end.path.capacity - end.inbox.len());
        if possible == 0 {
            end.overflowed = true;
            self.injected.full_buffers += 1;
            return 0;
        }
        let count = end.writer.allow(possible);
        if count == 0 {
            return self.refuse(from);
        }
        self.injected.short_writes += u64::from(count < possible);
        let goal = end.inbox.len() + count;
        for slice in slices {
            end.inbox.extend(&slice[..slice.len().min(goal - end.inbox.len())]);
        }
        end.flights.push_back((end.path.carry(count, self.now, &mut end.writer.rng), count));
        self.wake(to);
        count
    }

    fn receive(&mut self, at: usize, into: &mut [u8]) -> Result<usize> {
        let Some(peer) = self.ends[at].peer else { return Ok(0) };
        if self.ends[peer].closed && self.ends[at].inbox.is_empty() {
            return Err(Error::new(ErrorKind::Transport, "the peer closed it"));
        }
        let end = &mut self.ends[at];
        let possible = into.len().min(end.arrived);
        if possible == 0 {
            return Ok(0);
        }
        let count = end.reader.allow(possible);
        if count == 0 {
            return Ok(self.refuse(at));
        }
        self.injected.short_reads += u64::from(count < possible);
        end.inbox.read_exact(&mut into[..count])?;
        end.arrived -= count;
        if std::mem::take(&mut end.overflowed) {
            self.stir(peer);
        }
        Ok(count)
    }
}

impl Network {
    /// A network with no devices yet, at time zero.
    pub fn new(seed: u64) -> Self {
        let (now, injected, sleepers, ends, puts, reaches_devices, buffers) = Default::default();
        Self(Arc::new(Mutex::new(State {
            seed,
            now,
            injected,
            sleepers,
            ends,
            puts,
            reaches_devices,
            buffers,
        })))
    }

    /// Has its devices register memory and put, as RDMA cards do. Call it before opening any.
    #[must_use]
    pub fn with_puts(self) -> Self {
        self.lock().puts = true;
        self
    }

    /// Like [`with_puts`](Self::with_puts), for cards that register an accelerator's memory too.
    ///
    /// # Safety
    /// The CPU must be able to load and store all such memory, as it can an emulated GPU's.
    #[must_use]
    pub unsafe fn with_device_puts(self) -> Self {
        self.lock().reaches_devices = true;
        self.with_puts()
    }

    /// Opens devices on this network. Pass it to [`Registry::with`](tenon_transport_core::Registry::with).
    pub fn opener(&self) -> impl Fn(&Settings) -> Result<SimulatedDevice> + use<> {
        let network = self.clone();
        move |settings| network.device(settings.rank())
    }

    /// Opens a device, whose pairs draw their properties from the seed, `rank` and their ids.
    pub fn device(&self, rank: usize) -> Result<SimulatedDevice> {
        let (rope, ear) = UnixStream::pair()?;
        rope.set_nonblocking(true)?;
        ear.set_nonblocking(true)?;
        let sleepers = &mut self.lock().sleepers;
        let index = sleepers.len();
        sleepers.push(None);
        Ok(SimulatedDevice { network: self.clone(), index, rank, ear, rope: rope.into() })
    }

    /// The virtual time since the network was made.
    pub fn now(&self) -> Duration {
        self.lock().now
    }

    /// What it has done to its users so far.
    pub fn injected(&self) -> Injected {
        self.lock().injected
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.lock();
        f.debug_struct("Network").field("seed", &state.seed).field("now", &state.now).finish()
    }
}

/// One rank's device on a [`Network`].
#[derive(Debug)]
pub struct SimulatedDevice {
    network: Network,
    index: usize,
    rank: usize,
    /// The engine sleeps on descriptors, so waking it takes a real one.
    ear: UnixStream,
    rope: Arc<UnixStream>,
}

impl Device for SimulatedDevice {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("a simulated network")
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        let mut state = self.network.lock();
        // Ranks race to make their pairs, so the draws must not depend on who came first.
        let rng = &mut Rng::with_seed(mix(mix(state.seed, self.rank as u64), id.0 as u64));
        state.ends.push(End {
            device: self.index,
            id,
            peer: None,
            closed: false,
            stirred: false,
            path: Path::draw(rng),
            reader: Dice::draw(rng),
            writer: Dice::draw(rng),
            inbox: VecDeque::new(),
            arrived: 0,
            flights: VecDeque::new(),
            overflowed: false,
            puts: Puts::default(),
        });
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
            end.land(now);
            active.extend(std::mem::take(&mut end.stirred).then_some(end.id));
        }
        Ok(())
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        let mut state = self.network.lock();
        if state.next_event(self.index).is_some() {
            sleep.cancel();
        } else {
            while matches!(self.ear.read(&mut [0; 64]), Ok(64)) {}
            state.sleepers[self.index] = Some(self.rope.clone());
            sleep.until_readable(&self.ear);
        }
        Ok(())
    }

    unsafe fn registrar(&mut self) -> Option<&mut dyn Register> {
        let puts = self.network.lock().puts;
        puts.then_some(self)
    }
}

struct SimulatedPair {
    network: Network,
    end: usize,
    lends: bool,
    rng: Rng,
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
        state.stir(peer);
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
            let mut piece = vec![0; arrived.min(octaves(&mut self.rng, 0, 14) | 1)];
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
        (end.closed, end.inbox, end.flights) = (true, VecDeque::new(), VecDeque::new());
        end.puts = Puts::default();
        if let Some(peer) = state.ends.iter().position(|end| end.peer == Some(self.end)) {
            state.stir(peer);
        }
    }
}
