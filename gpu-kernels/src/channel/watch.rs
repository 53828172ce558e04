//! Carries failures between a channel's kernels and its group.
//!
//! The caller's thread may be blocked in the driver, behind a kernel that waits for a dead rank.
//! So a thread of the channel's own looks at both sides, and passes on what it finds. Another
//! tells the kernels the time, and takes no lock, so that nothing can hold their deadlines up.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tenon_bootstrap::IbgdaMode;
use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_engine::{Communicator, RmaEndpoint, Stopwatch};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::CALL;
use super::periodic::Periodic;
use super::remote::patience;
use crate::runtime::Pinned;
use crate::{Gpu, invalid};

const PERIOD: Duration = Duration::from_millis(10);

// `tenon::Fault` of the header.
const TIMED_OUT: u64 = 1;
const BAD_PUT: u64 = 2;
const BAD_SIGNAL: u64 = 3;
const STALLED: u64 = 4;
const UNSENT: u64 = 5;
const FOREIGN: u64 = 6;
const GARBLED: u64 = 7;

type Explain = Box<dyn Fn([u64; 4]) -> Error + Send>;

/// `tenon::Status` of the header.
#[repr(C)]
struct Status {
    aborted: AtomicU64,
    fault: [AtomicU64; 4],
    host_ns: AtomicU64,
}

pub(super) struct Watch {
    /// They are joined first, so that neither is the last to hold `shared`.
    _threads: [Periodic; 2],
    shared: Arc<Shared>,
}

struct Shared {
    outlet: Option<RmaEndpoint>,
    /// Until the test writes have arrived.
    is_on_trial: AtomicBool,
    status: Pinned,
    group: Communicator,
    timeout: Duration,
    explain: Mutex<Option<Explain>>,
}

impl Watch {
    pub(super) fn start(group: &Group, gpu: &Gpu, outlet: Option<RmaEndpoint>) -> Result<Self> {
        let shared = Arc::new(Shared {
            is_on_trial: outlet.is_some().into(),
            outlet,
            status: Pinned::new(gpu, size_of::<Status>())?,
            group: group.communicator().share()?,
            timeout: group.timeout(),
            explain: Mutex::default(),
        });
        let (watched, timed, mut stopwatch) =
            (shared.clone(), shared.clone(), Stopwatch::default());
        let watch = Periodic::start("tenon-gpu-watch", PERIOD, move || watched.check().is_ok())?;
        let limit = patience(shared.timeout);
        let clock = Periodic::start("tenon-gpu-clock", Stopwatch::interval(limit), move || {
            let elapsed = stopwatch.read(Instant::now(), limit);
            timed.status().host_ns.store(elapsed.as_nanos() as u64, Release);
            true
        })?;
        Ok(Self { shared, _threads: [watch, clock] })
    }

    /// Where the device sees the status.
    pub(super) fn address(&self) -> u64 {
        self.shared.status.address()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.shared.check()
    }

    /// Fails if the test writes have.
    pub(super) fn end_trial(&self) -> Result<()> {
        self.check().map(|()| self.shared.is_on_trial.store(false, Release))
    }

    pub(super) fn fault(&self) -> Option<[u64; 4]> {
        self.shared.fault()
    }

    pub(super) fn explain_faults(&self, explain: Explain) {
        *self.shared.explain.lock().unwrap_or_else(PoisonError::into_inner) = Some(explain);
    }
}

impl Shared {
    fn status(&self) -> &Status {
        // SAFETY: the bytes are aligned and initialised, and the host touches them only so.
        unsafe { &*self.status.memory().as_ptr().cast() }
    }

    fn fault(&self) -> Option<[u64; 4]> {
        let fault = &self.status().fault;
        (fault[0].load(Acquire) != 0).then(|| fault.each_ref().map(|word| word.load(Relaxed)))
    }

    fn check(&self) -> Result<()> {
        // The fault is read first, so that the conduit has its cause by the time that it is asked.
        if let (fault, Ok(())) = (self.fault(), self.group.check()) {
            match (&self.outlet, fault) {
                (Some(outlet), _) if self.is_on_trial.load(Acquire) => self.judge(outlet, fault),
                (Some(outlet), _) if outlet.check().is_err() => {}
                (_, Some(fault)) => self.report(fault),
                (_, None) => {}
            }
        }
        self.group.check().inspect_err(|_| self.status().aborted.store(1, Release))
    }

    /// Fails the group if a test write has gone wrong.
    fn judge(&self, outlet: &RmaEndpoint, fault: Option<[u64; 4]>) {
        let limit = patience(self.timeout);
        let (way, peer, what) = match (outlet.rma_channel().check(), fault) {
            (Ok(()), None) => return,
            (Err(error), _) => ("to", error.ranks().first().copied(), format!("failed: {error}")),
            (_, Some([code, peer, lane, _])) => {
                let (way, what) = match code {
                    TIMED_OUT => ("from", format!("did not arrive on lane {lane} in {limit:?}")),
                    GARBLED => ("from", format!("arrived damaged on lane {lane}")),
                    STALLED => ("to", format!("did not complete in {limit:?}")),
                    _ => ("to", "failed".into()),
                };
                (way, Some(peer as usize), what)
            }
        };
        let remedy = match self.group.settings().ibgda_mode() {
            IbgdaMode::Direct => "try ibgda_mode=\"proxy\"",
            _ => "check the network, and that the card can reach the GPU's memory",
        };
        let message = format!("the test write {way} {} {what}; {remedy}", self.name(peer));
        self.group.reject(CALL, Error::new(ErrorKind::Transport, message));
    }

    /// What the world calls a rank of the group.
    fn name(&self, rank: Option<usize>) -> String {
        let member = rank.and_then(|rank| self.group.members().get(rank));
        member.map_or("a peer".into(), |member| format!("rank {member}"))
    }

    #[cold]
    fn report(&self, fault @ [code, a, b, c]: [u64; 4]) {
        let (members, rank) = (self.group.members(), a as i64);
        let error = match (code, &*self.explain.lock().unwrap_or_else(PoisonError::into_inner)) {
            (TIMED_OUT, _) => {
                let (me, peer) = (members[self.group.rank()], members.get(a as usize).copied());
                let message = format!(
                    "a kernel on rank {me} timed out after {:?}: rank {} has not raised signal {b} \
                     to {c}; if that is only slowness, raise `timeout`",
                    self.timeout,
                    peer.unwrap_or(me),
                );
                return self.group.fail(Error::new(ErrorKind::Timeout, message).blaming(peer));
            }
            (BAD_PUT, _) => invalid(format!(
                "it put {c} bytes at {b} for rank {rank}; keep within the group and the window, \
                 at multiples of 16"
            )),
            (BAD_SIGNAL, _) => invalid(format!(
                "it named signal {} of rank {rank}, which does not exist",
                b as i64
            )),
            (STALLED, _) => {
                let (peer, timeout) = (self.name(Some(a as usize)), self.timeout);
                let message = format!(
                    "its puts to {peer} did not complete in {timeout:?}; if that is only slowness, \
                     raise `timeout`"
                );
                Error::new(ErrorKind::Timeout, message)
            }
            (UNSENT, _) => {
                let peer = self.name(Some(a as usize));
                Error::new(
                    ErrorKind::Transport,
                    format!("a put to {peer} failed; run `tenon doctor`"),
                )
            }
            (FOREIGN, _) => invalid(
                "it was not compiled for this channel's transport; load it with `Channel::kernel`",
            ),
            (_, Some(explain)) => explain(fault),
            (_, None) => Error::new(ErrorKind::Aborted, format!("it failed with {fault:?}")),
        };
        self.group.reject("a kernel", error);
    }
}
