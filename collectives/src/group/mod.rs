//! A group of ranks, and the ways to make a call on it: [`Group::run`] blocks, [`Group::start`] owns
//! its buffers, [`Group::scope`] borrows them, and [`Group::enqueue`] leaves it to a GPU's stream.

mod bytes;
mod calls;
mod derive;
mod device;
mod ext;
mod grow;
mod memory;
mod messages;
mod prepare;
mod scope;
mod shape;

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_bootstrap::{Config, JobSettings, Topology};
use tenon_engine::{Call, Communicator, Finished, Pending, Traffic};
use tenon_plans::{Algorithm, Cluster, Plan, PlanSpec};
use tenon_transport_core::{Registry, Result};

pub use self::ext::GroupExt;
use self::prepare::Signature;
pub use self::scope::{Scope, ScopedRequest};
use crate::device_slot::DeviceSlot;
use crate::executor::{Pinned, Received, Run, Transfer};
use crate::operation::{Operation, Spec, View};
use crate::request::received_by;
use crate::{Request, descriptor};

/// Ranks that communicate, like a communicator in MPI or NCCL: the whole world, or a part of it.
///
/// All members must make the same collective calls in the same order.
///
/// A group is used from one thread at a time, and different groups may run at once. A rank leaves
/// the job when its last group is [closed](Self::close) or dropped. One that exits without that
/// counts as dead.
///
/// # Errors
/// Any call that communicates can return these [kinds of error](tenon_transport_core::ErrorKind):
///
/// | Kind | Cause |
/// |---|---|
/// | `InvalidArgument` | A member passed a bad argument |
/// | `Mismatch` | Members made different calls, or passed different types or counts |
/// | `Timeout` | The call did not complete within the group's [timeout](Self::timeout) |
/// | `RankFailed` | A member died, fell silent, or left while it was needed |
/// | `Aborted` | A member called [`abort`](Self::abort), or panicked |
/// | `Fenced` | The other ranks gave this one up, and went on without it |
/// | `Transport`, `Protocol` | A connection or device failed, or a peer broke the protocol |
///
/// Such an error *fails the group*: from then on every call on it, on every member, returns the
/// first cause. The output of a call that failed is unspecified. What a rank had sent before it
/// died can still be received, and [`shrink`](Self::shrink) makes a working group of the survivors.
///
/// A few errors leave the group usable: the timeout of a receive which nothing has matched or of a
/// wait for a [`Request`], a call on more than [`MAX_BYTES`](Self::MAX_BYTES), a probe of a rank that
/// has left, and a send to one that has dropped the group.
///
/// A call from a forked child, or from inside a [custom reduction](crate::Reduction::custom),
/// returns `InvalidArgument`.
pub struct Group {
    communicator: Communicator,
    cluster: Cluster,
    timeout: Duration,
    preferred: Option<Algorithm>,
    last: Option<Algorithm>,
    plans: FxHashMap<PlanSpec, Arc<Plan>>,
    /// The tasks of the last blocking calls, for the next ones to use.
    spare_run: Option<Box<Run>>,
    spare_transfer: Option<Box<Transfer>>,
    /// The call that `spare_run`, if there is one, was last set up for.
    repeatable: Option<(Signature, Call)>,
    /// How many unnamed groups have been made from this one. It gives each the same name on all
    /// ranks.
    children: u64,
    /// A hash of the name and the ranks of each named subgroup.
    named: FxHashSet<u64>,
    /// Made by the first call on a GPU's memory.
    device: DeviceSlot,
    /// `cluster` as calls on a GPU see it, from the first of those on.
    gpu_cluster: Option<Cluster>,
}

impl Group {
    /// Joins the job that `config` describes, and returns the group of all its ranks.
    ///
    /// If that job is running already and no rank has this one's number, it waits for the job to
    /// [`grow`](Self::grow). This is `tenon::connect` with transports of one's own choosing.
    ///
    /// # Errors
    /// - `Config`, `UnknownTransport`, `NotBuiltIn` or `Unavailable` if the settings cannot be
    ///   used.
    /// - `Rendezvous` if the ranks disagree, or the store fails.
    /// - `Timeout` if some ranks never arrive, or a running job never calls for this one.
    pub fn connect(config: Config, registry: &Registry) -> Result<Self> {
        let check = &mut |settings: &JobSettings| preference(settings).map(drop);
        Self::world(Communicator::connect(&config, registry, descriptor::describe, check)?)
    }

    /// The group of all the ranks of a world that has just been made.
    fn world(communicator: Communicator) -> Result<Self> {
        let settings = communicator.settings();
        let (timeout, preferred) = (settings.timeout(), preference(settings)?);
        let cpus = communicator.topology().cpus_per_rank(settings.rank());
        tenon_cpu_kernels::threads::limit_share(cpus);
        Ok(Self::new(communicator, timeout, preferred))
    }

    fn new(communicator: Communicator, timeout: Duration, preferred: Option<Algorithm>) -> Self {
        let cluster = cluster_of(communicator.members(), communicator.topology());
        let (last, plans, spare_run, spare_transfer, repeatable, children) = Default::default();
        Self {
            communicator,
            cluster,
            timeout,
            preferred,
            last,
            plans,
            spare_run,
            spare_transfer,
            repeatable,
            children,
            named: FxHashSet::default(),
            device: DeviceSlot::default(),
            gpu_cluster: None,
        }
    }

    /// A group of `communicator` that takes after this one.
    fn derived(&self, communicator: Communicator) -> Self {
        Self {
            device: self.device.for_child(),
            ..Self::new(communicator, self.timeout, self.preferred)
        }
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> usize {
        self.communicator.rank()
    }

    /// The number of ranks in the group.
    pub fn size(&self) -> usize {
        self.members().len()
    }

    /// Each member's rank in the world, which is how errors name ranks.
    pub fn members(&self) -> &[usize] {
        self.communicator.members()
    }

    /// The node of `rank`, if that is in the group. The group's nodes are numbered from 0.
    pub fn node(&self, rank: usize) -> Option<usize> {
        self.cluster.nodes().iter().position(|ranks| ranks.contains(&rank))
    }

    /// The name of the transport that joins this rank to `peer`, if that is in the group.
    pub fn transport(&self, peer: usize) -> Option<&str> {
        self.communicator
            .topology()
            .transport(self.members()[self.rank()], *self.members().get(peer)?)
    }

    /// What has moved between this rank and each peer that it has talked to, in any group.
    pub fn traffic(&self) -> Vec<Traffic> {
        self.communicator.traffic()
    }

    /// The members known so far to have died, fallen silent or aborted, as the world's ranks. An
    /// error names only the first.
    pub fn failed_ranks(&self) -> Vec<usize> {
        self.communicator.failed_ranks()
    }

    /// The longest that a call waits.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Changes the timeout of this rank's later calls on this group, and on groups made from it.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Makes later collectives use `algorithm` wherever it fits. `None` restores the automatic
    /// choice. All members must do the same.
    pub fn set_algorithm(&mut self, algorithm: Option<Algorithm>) {
        self.preferred = algorithm;
    }

    /// The algorithm of the latest collective.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.last
    }

    /// Takes this rank out of the job. Every group that holds it fails, on every rank, with an
    /// error that gives `reason`. The process carries on.
    pub fn abort(&self, reason: &str) {
        self.communicator.abort(reason);
    }

    /// Drops the group, and returns the error that a plain drop would print.
    ///
    /// Closing compares this rank's calls with those of its neighbours in the group, since a
    /// mismatch in a last broadcast, say, has no later call to show in. It does not wait for them
    /// to close: of two ranks that differ, at least the later one gets the error.
    ///
    /// Closing the last group leaves the job. That waits, for at most the configured timeout, until
    /// dropped requests have run to their end and live peers have read all that was sent to them.
    ///
    /// ```
    /// # fn example(mut world: tenon::Group) -> tenon::Result<()> {
    /// world.broadcast(&mut [0u8; 4], 0)?;
    /// world.close()
    /// # }
    /// ```
    ///
    /// # Errors
    /// `Mismatch` if the members' last calls differ, the error of a dropped request that failed, or
    /// `Timeout` or a broken connection's error if this rank's last messages may have been lost.
    pub fn close(self) -> Result<()> {
        // The group's other fields may hold handles on the communicator, so they are dropped first.
        let communicator = { self }.communicator;
        communicator.close()
    }

    /// Carries out `operation`, and returns when it is complete. A receive returns what it got.
    ///
    /// # Errors
    /// As for [any call on a group](Group#errors). If the timeout passes, a receive that nothing
    /// has matched is withdrawn, and any other call fails the group.
    #[inline]
    pub fn run<T, B>(&mut self, mut operation: Operation<T, B>) -> Result<Option<Received>> {
        let view = (operation.view)(&mut operation.buffers);
        // The buffers stay where they are until this returns or unwinds, as `run_view` requires.
        self.run_view(&operation.spec, view)
    }

    /// The part of [`run`](Self::run) that is not generic. The engine has stopped using the buffers
    /// by the time that this returns or unwinds.
    fn run_view(&mut self, spec: &Spec, view: View) -> Result<Option<Received>> {
        let work = self.prepare(spec, view).map_err(|error| self.communicator.reported(error))?;
        let Finished { task, result } = self.communicator.run(work, self.timeout);
        if spec.streams.is_some() {
            return result.map(|()| received_by(&*task));
        }
        let mut received = None;
        match (task as Box<dyn Any>).downcast::<Run>() {
            Ok(run) => self.spare_run = Some(run),
            Err(task) => {
                self.spare_transfer = task.downcast().ok();
                received = self.spare_transfer.as_ref().and_then(|task| task.received);
            }
        }
        result.map(|()| received)
    }

    /// Starts `operation` on buffers that it owns. It goes on while the caller computes, and the
    /// request gives the buffers back. Any error, even a bad argument, comes from the request.
    pub fn start<T, B: Send + 'static>(&mut self, operation: Operation<T, B>) -> Request<B> {
        let (buffers, view) = Pinned::new(operation.buffers, operation.view);
        let pending = self.launch(&operation.spec, view);
        let device = operation.spec.streams.is_some().then(|| self.device.clone());
        Request::new(buffers, pending, &self.communicator, self.timeout, device)
    }

    /// Runs `body`, which may start any number of operations on borrowed buffers, and then waits
    /// for those still in flight. If it fails or panics they are cancelled instead, as by a timeout.
    ///
    /// ```
    /// # use tenon::{Group, Operation};
    /// # use tenon::Op;
    /// # fn backward(_: &mut [f32]) {}
    /// # fn example(group: &mut Group, layers: &mut [Vec<f32>]) -> tenon::Result<()> {
    /// group.scope(|scope| {
    ///     for gradients in layers {
    ///         backward(gradients); // while the earlier layers are being reduced
    ///         scope.start(Operation::all_reduce(gradients, Op::Average));
    ///     }
    ///     Ok(())
    /// })
    /// # }
    /// ```
    ///
    /// # Errors
    /// The error of `body`. Otherwise, the first [error of an operation](Group#errors) that its
    /// [`ScopedRequest`] has not returned already.
    pub fn scope<'env, R>(
        &'env mut self,
        body: impl FnOnce(&Scope<'env>) -> Result<R>,
    ) -> Result<R> {
        let scope = Scope::new(self);
        let value = body(&scope)?;
        scope.finish().map(|()| value)
    }

    /// Starts an operation in the engine. The caller must keep its buffers valid until it has
    /// ended.
    pub(crate) fn launch(&mut self, spec: &Spec, view: View) -> Result<Pending> {
        self.prepare(spec, view).map(|work| self.communicator.start(work))
    }
}

/// The algorithm that `settings` force, if any.
fn preference(settings: &JobSettings) -> Result<Option<Algorithm>> {
    settings.algorithm().map(str::parse).transpose()
}

/// How `members`, which are ranks of the world, are laid out over nodes.
fn cluster_of(members: &[usize], topology: &Topology) -> Cluster {
    let first = members.first().copied().unwrap_or_default();
    Cluster::new(members.iter().map(|&member| topology.node(member)))
        .sharing_memory(members.iter().all(|&member| topology.shares_memory(first, member)))
        .crowded(members.iter().any(|&member| topology.crowded(member)))
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
