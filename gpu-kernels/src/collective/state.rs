//! All that one group holds on its GPU, behind the lock that its calls and their tasks share.
//!
//! The engine advances a task under its own lock, and callers enter the engine under this one. So a
//! task only ever *tries* this lock.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use tenon_collectives::device::DeviceCollective;
use tenon_engine::{Call, Communicator};
use tenon_plans::Algorithm;
use tenon_transport_core::Result;

use super::connection::{Connection, Purpose, Scope};
use super::kernels::Job;
use super::parameters::Arithmetic;
use super::program::Programs;
use super::rings::Rings;
use crate::{Gpu, Stream};

pub(super) struct State {
    pub(super) connections: HashMap<Scope, Connection>,
    programs: Programs,
    /// `None` once the executor has been dropped, so that no task keeps this rank in the job.
    group: Option<Arc<Communicator>>,
    gpu: Gpu,
    pub(super) collective_rings: Rings,
    pub(super) message_rings: Rings,
    /// The timeout of the latest call.
    pub(super) timeout: Duration,
}

/// A handle on a [`State`].
#[derive(Clone)]
pub(super) struct Shared(Arc<Mutex<State>>);

impl Shared {
    pub(super) fn new(group: Arc<Communicator>, gpu: &Gpu) -> Self {
        let (ranks, segment_size) = (group.members().len(), group.settings().segment_size());
        Self(Arc::new(Mutex::new(State {
            connections: HashMap::new(),
            programs: Programs::default(),
            timeout: group.settings().timeout(),
            group: Some(group),
            gpu: gpu.clone(),
            collective_rings: Rings::for_collectives(ranks, segment_size),
            message_rings: Rings::for_messages(segment_size),
        })))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        match self.0.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

impl State {
    fn rings(&self, scope: Scope) -> Rings {
        if scope == Scope::Everyone { self.collective_rings } else { self.message_rings }
    }

    /// The connection for `scope`, which this starts to make if there is none. It does not block.
    pub(super) fn connection(&mut self, scope: Scope) -> Result<&mut Connection> {
        let rings = self.rings(scope);
        match (self.connections.entry(scope), &self.group) {
            (Entry::Occupied(entry), _) => Ok(entry.into_mut()),
            (Entry::Vacant(entry), Some(group)) => {
                Ok(entry.insert(Connection::start(group, &self.gpu, (scope, rings), self.timeout)?))
            }
            (Entry::Vacant(_), None) => Err(crate::invalid("the group has been dropped")),
        }
    }

    /// The kernel and parameters for a collective of `group`. A new plan is first copied to the GPU.
    pub(super) fn job(
        &mut self,
        group: &Communicator,
        (call, collective): (Call, &DeviceCollective),
        stream: &Stream,
    ) -> Result<Job> {
        let (ranks, rings) = (group.members().len(), &self.collective_rings);
        let (dtype, op) =
            collective.reduction.map_or((0, 0), |(dtype, op)| (dtype as u32, op as u32));
        let widened = group.settings().accumulate_f32().into();
        let arithmetic = Arithmetic { dtype, op, widened, ranks: ranks as u32 };
        if let Algorithm::Direct | Algorithm::DirectSplit = collective.plan_spec.algorithm {
            return Ok(Job::direct(call, collective, arithmetic, (rings, group.rank())));
        }
        let plan = (collective.plan_spec, &*collective.plan);
        let loaded = self.programs.get(plan, (rings, ranks), stream)?;
        Ok(Job::plan(call, collective, arithmetic, (rings, loaded)))
    }

    /// Waits for the enqueued calls, tells the peers that no more will come, and frees everything.
    /// No task may be left that has a turn, unless `group` has failed.
    pub(super) fn close(&mut self, group: &Communicator) {
        self.group = None;
        self.connections.values_mut().for_each(|connection| drop(connection.join()));
        if !self.connections.is_empty() {
            self.gpu.quiesce();
        }
        for (scope, mut connection) in std::mem::take(&mut self.connections) {
            let next = connection.rank_of(group.rank()).map_or(0, |rank| rank + 1);
            let next = next % connection.members.len();
            let Some(established) = &mut connection.established else { continue };
            if established.channel.check().is_ok() {
                let purpose = match scope {
                    Scope::Everyone => Purpose::Collectives,
                    Scope::Pair(_) => Purpose::Enqueued { sends: true },
                };
                let _ = established.close(purpose, &self.rings(scope), next);
            } else if established.sequences.iter().any(|sequence| sequence.has_lost_a_call()) {
                group.note_lost_work();
            }
        }
        self.programs = Programs::default();
    }
}
