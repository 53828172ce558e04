//! Carries failures between a channel's kernels and its group.
//!
//! The caller's thread may be blocked in the driver, behind a kernel that waits for a dead rank. So
//! a watchdog thread polls both sides: a kernel's fault fails the group, and the group's failure
//! raises the kernels' abort flag. A second thread publishes the host's running time to the
//! kernels. It takes no lock, so that nothing can delay their deadlines.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tenon_collectives::Group;
use tenon_collectives::ext::GroupExt;
use tenon_engine::{Communicator, RmaEndpoint, Stopwatch};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::Purpose;
use super::periodic::Periodic;
use super::remote::self_test_timeout;
use crate::runtime::Pinned;
use crate::{Gpu, invalid};

const PERIOD: Duration = Duration::from_millis(10);

// `tenon::Fault` of `channel.cuh`.
const TIMED_OUT: u64 = 1;
const BAD_PUT: u64 = 2;
const BAD_SIGNAL: u64 = 3;
const STALLED: u64 = 4;
const WRITE_FAILED: u64 = 5;
const WRONG_TRANSPORT: u64 = 6;
const CORRUPTED: u64 = 7;
const PARTIAL_WARP: u64 = 8;

type Explain = Box<dyn Fn([u64; 4]) -> Error + Send>;

/// `tenon::Status` of `channel.cuh`.
#[repr(C)]
pub(super) struct Status {
    pub(super) aborted: AtomicU64,
    pub(super) fault: [AtomicU64; 4],
    pub(super) host_ns: AtomicU64,
}

/// A timeout as kernels take it.
pub(crate) fn nanoseconds(timeout: Duration) -> u64 {
    timeout.as_nanos().min(i64::MAX as u128) as u64
}

/// The two threads of one channel, and the status that they share with its kernels.
pub(super) struct Watchdog {
    /// Dropped first, which joins the threads, so that neither is the last to hold `shared`.
    _threads: [Periodic; 2],
    shared: Arc<Shared>,
}

struct Shared {
    endpoint: Option<RmaEndpoint>,
    /// True until the self-test has passed. Meanwhile a fault is reported as a failed test write.
    is_testing: AtomicBool,
    status: Pinned,
    group: Communicator,
    /// The user's group, if `group` only serves that.
    parent: Option<Communicator>,
    purpose: Purpose,
    timeout: Mutex<Duration>,
    explain: Mutex<Option<Explain>>,
}

impl Watchdog {
    pub(super) fn start(
        group: &Group,
        gpu: &Gpu,
        endpoint: Option<RmaEndpoint>,
        purpose: Purpose,
        parent: Option<Communicator>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            is_testing: endpoint.is_some().into(),
            endpoint,
            status: Pinned::new(gpu, size_of::<Status>())?,
            group: group.communicator().share()?,
            parent,
            purpose,
            timeout: group.timeout().into(),
            explain: Mutex::default(),
        });
        let (watched, timed, mut stopwatch) =
            (shared.clone(), shared.clone(), Stopwatch::default());
        let watchdog = Periodic::start("tenon-gpu-watch", PERIOD, move || watched.check().is_ok())?;
        let limit = self_test_timeout(shared.timeout());
        let clock = Periodic::start("tenon-gpu-clock", Stopwatch::interval(limit), move || {
            let elapsed = stopwatch.read(Instant::now(), limit);
            timed.status().host_ns.store(elapsed.as_nanos() as u64, Release);
            true
        })?;
        Ok(Self { shared, _threads: [watchdog, clock] })
    }

    /// Where the device sees the status.
    pub(super) fn address(&self) -> u64 {
        self.shared.status.address()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.shared.check()
    }

    /// Fails the group because the channel's last puts were not sent, and a peer may be waiting for
    /// them. Closing the user's group reports that, unless a rank has gone and so needs none.
    pub(super) fn lose_puts(&self, error: Error) {
        let Shared { group, parent, .. } = &*self.shared;
        if error.kind() != ErrorKind::RankFailed {
            parent.as_ref().unwrap_or(group).note_lost_work();
        }
        group.fail(error);
        let _ = self.check();
    }

    /// Changes the timeout that errors report.
    pub(super) fn set_timeout(&self, timeout: Duration) {
        *self.shared.timeout.lock().unwrap_or_else(PoisonError::into_inner) = timeout;
    }

    /// Ends the self-test, or returns its error.
    pub(super) fn end_self_test(&self) -> Result<()> {
        self.check().map(|()| self.shared.is_testing.store(false, Release))
    }

    pub(super) fn fault(&self) -> Option<[u64; 4]> {
        self.shared.fault()
    }

    pub(super) fn explain_faults(&self, explain: Explain) {
        *self.shared.explain.lock().unwrap_or_else(PoisonError::into_inner) = Some(explain);
    }
}

impl Shared {
    fn timeout(&self) -> Duration {
        *self.timeout.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn status(&self) -> &Status {
        // SAFETY: the bytes are aligned and initialised, and the host touches them only as atomics.
        unsafe { &*self.status.memory().as_ptr().cast() }
    }

    fn fault(&self) -> Option<[u64; 4]> {
        let fault = &self.status().fault;
        (fault[0].load(Acquire) != 0).then(|| fault.each_ref().map(|word| word.load(Relaxed)))
    }

    fn check(&self) -> Result<()> {
        if let Some(error) = self.parent.as_ref().and_then(Communicator::failure) {
            self.group.fail(error);
        }
        // Read the kernel's fault before asking the RMA endpoint. If a failed write caused the
        // fault, the endpoint is then sure to have the card's own error, which says more.
        if let (fault, Ok(())) = (self.fault(), self.group.check()) {
            match (&self.endpoint, fault) {
                (Some(endpoint), _) if self.is_testing.load(Acquire) => {
                    self.check_self_test(endpoint, fault)
                }
                (Some(endpoint), _) if endpoint.check().is_err() => {}
                (_, Some(fault)) => self.report(fault),
                (_, None) => {}
            }
        }
        self.group.check().inspect_err(|error| {
            // The parent comes first, so that it has failed by the time that a kernel gives up.
            self.parent.iter().for_each(|parent| parent.fail(error.clone()));
            self.status().aborted.store(1, Release);
        })
    }

    /// Fails the group if a test write has gone wrong.
    fn check_self_test(&self, endpoint: &RmaEndpoint, fault: Option<[u64; 4]>) {
        let limit = self_test_timeout(self.timeout());
        let on_path = |peer: u64| {
            let path = endpoint.rma_channel().path(peer as usize);
            path.map(|path| format!(", on the path {path}")).unwrap_or_default()
        };
        let (way, peer, what) = match (endpoint.rma_channel().check(), fault) {
            (Ok(()), None) => return,
            (Err(error), _) => ("to", error.ranks().first().copied(), format!("failed: {error}")),
            (_, Some([code, peer, queue, _])) => {
                let (way, what) = match code {
                    TIMED_OUT => ("from", format!("did not arrive on queue {queue} in {limit:?}")),
                    CORRUPTED => ("from", format!("arrived damaged on queue {queue}")),
                    STALLED => ("to", format!("did not complete in {limit:?}")),
                    _ => ("to", "failed".into()),
                };
                (way, Some(peer as usize), what + &on_path(peer))
            }
        };
        let side = endpoint.rma_channel().device_side();
        let remedy = side.map_or("run `tenon doctor`", |side| side.remedy);
        let message = format!("the test write {way} {} {what}; {remedy}", self.name(peer));
        self.group.reject(self.purpose.call(), Error::new(ErrorKind::Transport, message));
    }

    /// Names a rank of the group by its rank in the world, as errors do.
    fn name(&self, rank: Option<usize>) -> String {
        let member = rank.and_then(|rank| self.group.members().get(rank));
        member.map_or("a peer".into(), |member| format!("rank {member}"))
    }

    /// Fails the group with the error that describes a kernel's fault.
    #[cold]
    fn report(&self, fault @ [code, a, b, c]: [u64; 4]) {
        let (members, rank) = (self.group.members(), a as i64);
        let subject =
            if self.purpose == Purpose::Exchange { "a dispatch or combine" } else { "a kernel" };
        let error = match (code, &*self.explain.lock().unwrap_or_else(PoisonError::into_inner)) {
            (TIMED_OUT, _) => {
                let (me, peer) = (members[self.group.rank()], members.get(a as usize).copied());
                let omission = match self.purpose {
                    Purpose::Exchange => "done its part".into(),
                    _ => format!("raised signal {b} to {c}"),
                };
                let message = format!(
                    "{subject} on rank {me} timed out after {:?}: rank {} has not {omission}; \
                     if that is only slowness, raise `timeout`",
                    self.timeout(),
                    peer.unwrap_or(me),
                );
                return self.group.fail(Error::new(ErrorKind::Timeout, message).blaming(peer));
            }
            (BAD_PUT, _) => invalid(format!(
                "it put {c} bytes at {b} for rank {rank}; keep within the group and the window, \
                 at multiples of 16"
            )),
            (PARTIAL_WARP, _) => invalid(format!(
                "it put from a block of {b} threads, but that takes a whole warp, which has {c} on \
                 this GPU; launch a multiple of `Gpu::lanes`"
            )),
            (BAD_SIGNAL, _) => invalid(format!(
                "it named signal {} of rank {rank}, which does not exist",
                b as i64
            )),
            (STALLED, _) => {
                let (peer, timeout) = (self.name(Some(a as usize)), self.timeout());
                let message = format!(
                    "its puts to {peer} did not complete in {timeout:?}; if that is only slowness, \
                     raise `timeout`"
                );
                Error::new(ErrorKind::Timeout, message)
            }
            (WRITE_FAILED, _) => {
                let peer = self.name(Some(a as usize));
                Error::new(
                    ErrorKind::Transport,
                    format!("a put to {peer} failed; run `tenon doctor`"),
                )
            }
            (WRONG_TRANSPORT, _) => invalid(
                "it was not compiled for this channel's transport; load it with `Channel::kernel`",
            ),
            (_, Some(explain)) => explain(fault),
            (_, None) => Error::new(ErrorKind::Aborted, format!("it failed with {fault:?}")),
        };
        match error.ranks() {
            [] => drop(self.group.reject(subject, error)),
            _ => self.group.fail(error),
        }
    }
}
