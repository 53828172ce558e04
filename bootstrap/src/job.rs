//! From a first round to a running control plane. A new job and one that grows both take this path.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;

use tenon_transport_core::{Device, Registry, Result};

use crate::auth::{JobKey, Listeners};
use crate::config::JobSettings;
use crate::control::Control;
use crate::members::Members;
use crate::presence::{Origin, Presence};
use crate::rendezvous::{Entrant, Invitation, Rendezvous};
use crate::service::{JobIdentity, Listing, Service};
use crate::topology::Topology;
use crate::transports::{self, Candidate};

/// What a rank has once all ranks of a world have joined.
pub struct Job {
    /// This rank's settings.
    pub settings: JobSettings,
    /// Every rank's host and process.
    pub members: Members,
    /// The ranks that a running job admitted to make this world. A new job has none.
    pub newcomers: Vec<usize>,
    /// Which transport joins each two ranks.
    pub topology: Topology,
    /// The key with which data connections prove that they belong to the world.
    pub key: JobKey,
    /// The control plane, whose links to this rank's neighbours are up.
    pub control: Control,
    /// A device for each transport in the config, or `None` where this host cannot open it.
    /// [`Topology::route`] gives an index into this list.
    pub devices: Vec<Option<Box<dyn Device>>>,
    /// What shows the world to newcomers and to `tenon inspect`.
    pub presence: Presence,
}

/// A rank's open devices, and the waker that its control thread will call.
pub(crate) struct Equipment {
    candidates: Vec<Candidate>,
    waker: Waker,
}

impl Equipment {
    /// Also returns the rank's info for the first round.
    pub(crate) fn open(
        registry: &Registry,
        settings: &JobSettings,
        waker: Waker,
    ) -> Result<(Self, Vec<u8>)> {
        let mut candidates = transports::open(registry, settings)?;
        let info = Topology::rank_info(&mut candidates, settings.node());
        Ok((Self { candidates, waker }, info))
    }

    /// Like [`open`](Self::open), for a rank that will be told where its rendezvous is.
    pub(crate) fn with_entrant(
        registry: &Registry,
        settings: &JobSettings,
        waker: Waker,
    ) -> Result<(Self, Entrant)> {
        let (equipment, info) = Self::open(registry, settings, waker)?;
        Ok((equipment, Entrant::new(settings, Listeners::open(settings.ip_interface())?, info)?))
    }

    /// Runs the remaining rounds. `service` is this rank's, unless the world has no other rank.
    /// `identity` is the job's, if this rank leads. `invitation` is given if the job is growing.
    pub(crate) fn finish(
        self,
        mut rendezvous: Rendezvous,
        origin: &Arc<Origin>,
        service: Option<Result<Arc<Service>>>,
        identity: Option<JobIdentity>,
        invitation: Option<&Invitation>,
    ) -> Result<Job> {
        let Self { candidates, waker } = self;
        let topology = Topology::discover(&mut rendezvous, &candidates)?;
        let (settings, members) = (rendezvous.settings().clone(), rendezvous.members().clone());
        let mut presence = Presence::new(origin.clone(), settings.rank());
        if let Some(service) = service {
            let is_leader = identity.is_some();
            let mine = service.clone().map(|it| (Listing::new(&it, &settings), identity));
            let (listings, identities): (_, Vec<_>) =
                rendezvous.all_gather(mine)?.into_iter().flatten().unzip();
            if let Some(identity) = identities.into_iter().flatten().next() {
                presence.attach(service?, identity, listings, is_leader);
            }
        }
        Ok(Job {
            settings,
            members,
            newcomers: invitation.map(|it| it.newcomers.clone()).unwrap_or_default(),
            topology,
            key: rendezvous.key().clone(),
            control: rendezvous.into_control(Box::new(move || waker.wake_by_ref()))?,
            devices: candidates.into_iter().map(|candidate| candidate.device.ok()).collect(),
            presence,
        })
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("settings", &self.settings).finish_non_exhaustive()
    }
}
