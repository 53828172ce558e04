//! Joining a job, from the config to a running control plane.

use std::fmt;
use std::task::Waker;

use tenon_transport_core::{Device, Registry, Result};

use crate::auth::JobKey;
use crate::config::{Config, JobSettings};
use crate::control::Control;
use crate::members::Members;
use crate::topology::Topology;
use crate::{rendezvous, transports};

/// What a rank has once all ranks have joined.
pub struct Job {
    /// This rank's settings.
    pub settings: JobSettings,
    /// Every rank's host and process.
    pub members: Members,
    /// Which transport joins each two ranks.
    pub topology: Topology,
    /// The key with which data connections prove that they belong to the job.
    pub key: JobKey,
    /// The control plane, whose links to this rank's neighbours are up.
    pub control: Control,
    /// A device for each transport in the config, or `None` where this host cannot open it.
    /// [`Topology::route`] gives an index into this list.
    pub devices: Vec<Option<Box<dyn Device>>>,
}

/// Finds the other ranks of the job that `config` and the environment describe.
///
/// `prepare` runs once the settings are known, and before any other rank is contacted. It returns
/// the waker that the control thread calls whenever it has queued events.
///
/// # Errors
/// The first thing that went wrong on any rank, which may be an error from `prepare`. A rank tries
/// for about two seconds to pass its own error on to the others.
pub fn join(
    config: &Config,
    registry: &Registry,
    prepare: impl FnOnce(&JobSettings) -> Result<Waker>,
) -> Result<Job> {
    join_boxed(config, registry, Box::new(prepare))
}

type Prepare<'a> = Box<dyn FnOnce(&JobSettings) -> Result<Waker> + 'a>;

/// Not generic, so that it is compiled once here and not again in each crate that joins.
fn join_boxed(config: &Config, registry: &Registry, prepare: Prepare) -> Result<Job> {
    #[cfg(feature = "log")]
    crate::log::start()?;
    let (mut ranks, (candidates, waker)) = rendezvous::start(config, |settings| {
        let waker = prepare(settings)?;
        let mut candidates = transports::open(registry, settings)?;
        let info = Topology::rank_info(&mut candidates, settings.node())?;
        Ok(((candidates, waker), info))
    })?;
    let topology = Topology::discover(&mut ranks, &candidates)?;
    Ok(Job {
        settings: ranks.settings().clone(),
        members: ranks.members().clone(),
        topology,
        key: ranks.key().clone(),
        control: ranks.into_control(Box::new(move || waker.wake_by_ref()))?,
        devices: candidates.into_iter().map(|candidate| candidate.device.ok()).collect(),
    })
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("settings", &self.settings).finish_non_exhaustive()
    }
}
