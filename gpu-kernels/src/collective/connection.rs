//! The channel on which a group's collectives run, or its messages with one peer.
//!
//! Making a channel takes collectives of its own, and waits for the other ranks. A call that is only
//! started must not wait, so a thread does that, on a group that is derived for the purpose.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tenon_collectives::device::Extent;
use tenon_collectives::ext::{GroupExt, RequestExt};
use tenon_collectives::{Group, Operation};
use tenon_engine::{Call, Communicator};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::faults::{CLOSED, Faults};
use super::kernels::{Job, Kernels, half};
use super::rings::Rings;
use super::sequence::Sequence;
use crate::channel;
use crate::{Channel, Gpu, Stream};

/// How often a thread that waits for the other ranks looks at the user's group.
const PERIOD: Duration = Duration::from_millis(50);

/// Whom a connection joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scope {
    Everyone,
    /// This rank and that member, which may be itself.
    Pair(usize),
}

/// What a sequence of a connection is for. Enqueued messages are matched by their order, and the
/// others by the engine, so the two kinds have separate rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Collectives,
    Requests { sends: bool },
    Enqueued { sends: bool },
}

impl Purpose {
    /// The place of its sequence in a connection. Each two share a set of rings.
    pub(super) fn index(self) -> usize {
        match self {
            Self::Collectives => 0,
            Self::Requests { sends } => usize::from(sends),
            Self::Enqueued { sends } => 2 + usize::from(sends),
        }
    }
}

/// Gives the calls of a sequence that are run or started their turns, in order.
#[derive(Default)]
pub(super) struct Turns {
    pub(super) issued: u64,
    pub(super) ended: u64,
}

impl Turns {
    pub(super) fn issue(&mut self) -> u64 {
        self.issued += 1;
        self.issued - 1
    }
}

pub(super) struct Connection {
    /// The channel's ranks, as members of the user's group.
    pub(super) members: Vec<usize>,
    pub(super) turns: [Turns; 2],
    setup: Option<JoinHandle<Result<Established>>>,
    pub(super) established: Option<Established>,
}

pub(super) struct Established {
    /// First, since dropping it waits for the kernels that use the rest.
    pub(super) channel: Channel,
    pub(super) kernels: Kernels,
    pub(super) sequences: Vec<Sequence>,
}

impl Connection {
    /// Starts to connect. It does not block, and does not enter the engine.
    pub(super) fn start(
        parent: &Arc<Communicator>,
        gpu: &Gpu,
        (scope, rings): (Scope, Rings),
        timeout: Duration,
    ) -> Result<Self> {
        let mut members: Vec<_> = match scope {
            Scope::Everyone => (0..parent.members().len()).collect(),
            Scope::Pair(peer) => vec![peer.min(parent.rank()), peer.max(parent.rank())],
        };
        members.dedup();
        let (parent, gpu, ranks) = (parent.clone(), gpu.clone(), members.clone());
        let connect = move || {
            let made = Established::new(&parent, &gpu, (scope, rings), &ranks, timeout);
            made.inspect_err(|error| parent.fail(error.clone()))
        };
        let setup = thread::Builder::new().name("tenon-gpu-setup".into()).spawn(connect)?;
        Ok(Self { members, turns: Default::default(), setup: Some(setup), established: None })
    }

    /// The connection, if it has been made. It does not block.
    pub(super) fn poll(&mut self) -> Result<Option<&mut Established>> {
        if self.setup.as_ref().is_some_and(JoinHandle::is_finished) {
            self.join()?;
        }
        Ok(self.established.as_mut())
    }

    /// Waits for the thread, which ends soon after the user's group has failed.
    pub(super) fn join(&mut self) -> Result<()> {
        if let Some(setup) = self.setup.take() {
            let panicked = |_| Error::new(ErrorKind::Aborted, "setting up GPU calls has panicked");
            self.established = Some(setup.join().map_err(panicked)??);
        }
        Ok(())
    }

    /// The channel's rank of the member `rank`.
    pub(super) fn rank_of(&self, rank: usize) -> Option<usize> {
        self.members.binary_search(&rank).ok()
    }
}

impl Established {
    fn new(
        parent: &Communicator,
        gpu: &Gpu,
        (scope, rings): (Scope, Rings),
        members: &[usize],
        timeout: Duration,
    ) -> Result<Self> {
        let is_for_messages = scope != Scope::Everyone;
        let mut group = Group::over(parent.derive_internal(members, is_for_messages.into())?);
        let mut arrival = group.start(Operation::barrier());
        while let Err(error) = arrival.wait_timeout(PERIOD) {
            if !arrival.is_in_flight() {
                return Err(error);
            }
            parent.failure().into_iter().for_each(|error| group.communicator().fail(error));
        }
        group.set_timeout(timeout);

        let (sets, sequences): (usize, usize) = if is_for_messages { (2, 4) } else { (1, 1) };
        let shape = [sets * 2 * rings.incoming_bytes(), sets * rings.signals()];
        let mut channel = Channel::open(
            &mut group,
            gpu,
            shape,
            channel::Purpose::Collectives,
            Some(parent.share()?),
        )?;
        let ranks = members.len();
        let equip = || {
            let sequences =
                (0..sequences).map(|nth| Sequence::new(&channel, ranks, &rings, nth / 2));
            Ok((Kernels::load(&channel, ranks)?, sequences.collect::<Result<Vec<_>>>()?))
        };
        let (kernels, sequences) =
            equip().map_err(|error| group.communicator().reject("a first call on a GPU", error))?;
        let reports = sequences.iter().map(|sequence| sequence.reports.clone()).collect();
        let faults = Faults { group: group.communicator().share()?, reports, is_for_messages };
        channel.explain_faults(move |fault| faults.explain(fault));
        // No kernel starts to wait for a rank that is still compiling its own.
        group.barrier()?;
        Ok(Self { channel, kernels, sequences })
    }

    /// Queues word that `stream` has reached the `count`th collective that was run or started. A
    /// graph that is launched behind it then fails, instead of overtaking that call.
    pub(super) fn announce(&self, stream: &Stream, count: u64) -> Result<()> {
        let requested = self.sequences[Purpose::Collectives.index()].requested();
        // SAFETY: it is a word of the sequence, and dropping the connection waits for the kernel.
        requested.map_or(Ok(()), |word| unsafe { self.kernels.store(stream, word, &[count]) })
    }

    /// Tells the next rank that no more calls will come in the sequence for `purpose`, if its ring
    /// has room. Otherwise that rank finds out by a timeout. The GPU must be idle.
    pub(super) fn close(&mut self, purpose: Purpose, rings: &Rings, next: usize) -> Result<()> {
        let sequence = &mut self.sequences[purpose.index()];
        let (call, id) = (Call { kind: CLOSED, ..Call::default() }, sequence.next_id());
        let job = Job::Message(half(call, rings, (next, true), Extent { address: 0, bytes: 0 }));
        // SAFETY: it has no buffer, and the wait below ends the kernel.
        unsafe { self.kernels.launch(&sequence.stream, 1, &job, |it| sequence.yielding(it, id)) }?;
        sequence.stream.synchronize()
    }
}
