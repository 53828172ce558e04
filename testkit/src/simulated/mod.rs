//! An in-process transport that behaves as badly as the traits allow, to test the real engine on.
//!
//! Bytes sit in the receiver's inbox from the moment that they are sent, and become readable when
//! its device is polled at or after their due time. Each arrival is reported only once, so an
//! engine that stops reading early stalls. A device with bytes in flight never sleeps: it advances
//! the virtual clock to their arrival instead.

mod device;
mod puts;
mod random;
mod state;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tenon_transport_core::{Result, Settings};

pub use self::device::SimulatedDevice;
pub use self::state::Injected;
use self::state::State;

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
/// It does not replay a job. Ranks are real threads, so which call gets which draw, and hence
/// [`now`](Self::now) and [`injected`](Self::injected), differ from run to run. The engine's
/// deadlines follow the real clock, and the control plane uses real sockets.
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

impl Network {
    /// A network with no devices yet, at time zero.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State { seed, ..State::default() })))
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

    /// Opens devices on this network. Pass it to
    /// [`Registry::with`](tenon_transport_core::Registry::with).
    pub fn opener(&self) -> impl Fn(&Settings) -> Result<SimulatedDevice> + use<> {
        let network = self.clone();
        move |settings| network.device(settings.rank())
    }

    /// Opens a device, whose pairs draw their properties from the seed, `rank` and their ids.
    ///
    /// # Errors
    /// [`ErrorKind::Transport`](tenon_transport_core::ErrorKind::Transport) if the process is out
    /// of file descriptors.
    pub fn device(&self, rank: usize) -> Result<SimulatedDevice> {
        SimulatedDevice::open(self.clone(), rank)
    }

    /// The virtual time since the network was made.
    pub fn now(&self) -> Duration {
        self.lock().now
    }

    /// How many faults of each kind the network has injected so far.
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
