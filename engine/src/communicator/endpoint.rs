//! One rank's place in a world, from joining it to leaving it. All its groups there share it.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread::{self, JoinHandle};

use tenon_bootstrap::{Config, Job, JobSettings, Members, Observer, Presence, Topology};
use tenon_transport_core::{Error, ErrorKind, Registry, Result};

use crate::connections::Connections;
use crate::failure;
use crate::progress::{Driver, Engine, Wakeup};
use crate::trace::Recorder;
use crate::wire::GroupId;

/// One rank's engine and its progress thread. Dropping it leaves the job.
pub(super) struct Endpoint {
    pub(super) driver: Arc<Driver>,
    pub(super) settings: JobSettings,
    pub(super) topology: Arc<Topology>,
    pub(super) names: Members,
    /// The ranks that a running job admitted to make this world.
    pub(super) newcomers: Vec<usize>,
    pub(super) presence: Presence,
    /// Set if calls are traced.
    pub(super) recorder: Option<Arc<Recorder>>,
    /// `None` once the rank has left.
    progress_thread: Option<JoinHandle<()>>,
}

impl Endpoint {
    /// Joins the job, and starts the engine.
    pub(super) fn connect(
        config: &Config,
        registry: &Registry,
        check: &mut dyn FnMut(&JobSettings) -> Result<()>,
    ) -> Result<Self> {
        crate::panics::listen();
        let wakeup = Wakeup::new().map(Arc::new);
        let job = tenon_bootstrap::join(config, registry, &mut |settings| {
            check(settings)?;
            Recorder::check(settings)?;
            wakeup.clone().map(Waker::from)
        })?;
        let endpoint = Self::start(job, wakeup?)?;
        endpoint.presence.publish();
        Ok(endpoint)
    }

    /// Starts the engine of a world whose control thread calls `wakeup`.
    pub(super) fn start(job: Job, wakeup: Arc<Wakeup>) -> Result<Self> {
        let Job {
            settings,
            members: names,
            newcomers,
            topology,
            key,
            control,
            devices,
            mut presence,
        } = job;
        let world = u64::from_le_bytes(bytemuck::cast::<_, [[u8; 8]; 4]>(key.prove(&[b"name"]))[0]);
        let recorder = Recorder::start(&settings, &names, world)?;
        let topology = Arc::new(topology);
        let connections =
            Connections::new(&settings, devices, topology.clone(), control, names.clone(), key);
        let crowded = connections.crowded;
        if crowded {
            tracing::info!("this machine has more ranks than CPUs, so waits will not spin");
        }
        let mut engine = Engine::new(connections, wakeup.clone(), world);
        engine.scheduler.ranks.losses = presence.losses();
        engine.scheduler.recorder = recorder.clone();
        let driver = Arc::new(Driver::new(engine, wakeup.clone(), crowded));
        presence.set_observer(Arc::downgrade(&driver) as Weak<dyn Observer>);
        let shared = driver.clone();
        let progress_thread = thread::Builder::new()
            .name("tenon-progress".into())
            .spawn(move || shared.run_progress_thread())?;
        wakeup.set_progress_thread(progress_thread.thread().clone());
        let progress_thread = Some(progress_thread);
        Ok(Self {
            driver,
            settings,
            topology,
            names,
            newcomers,
            presence,
            recorder,
            progress_thread,
        })
    }

    /// Leaves the job, and stops the threads. Errors are returned only if a group was `closed`, and
    /// are otherwise printed.
    pub(super) fn stop(&mut self, closed: Option<GroupId>) -> Result<()> {
        let Some(thread) = self.progress_thread.take() else { return Ok(()) };
        // A forked child has no threads to stop, and must not send goodbyes in its parent's name.
        let Ok(state) = self.driver.enter() else {
            std::mem::forget(thread);
            return Ok(());
        };
        let (mut state, report) = self.leave(state, closed);
        state.engine.scheduler.connections.shut_down();
        state.stopped = true;
        self.driver.exit(state);
        // The last handle may be dropped by a waker, on the progress thread itself.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
        self.recorder.iter().for_each(|recorder| recorder.finish());
        report.deliver()
    }
}

/// A rank's place in a job, for a runtime that may exit without dropping its handles.
#[derive(Clone, Debug)]
pub struct Membership(pub(super) Weak<Endpoint>);

impl Membership {
    /// Whether any handle is left.
    pub fn is_held(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// Leaves the job as if every handle had been dropped, or with a `reason` aborts. Calls on
    /// those handles then fail.
    pub fn end(&self, reason: Option<&str>) {
        let Some(endpoint) = self.0.upgrade() else { return };
        let Ok(mut state) = endpoint.driver.enter() else { return };
        if let Some(reason) = reason {
            state.engine.abort(&format!("aborted: {reason}"));
        }
        let (mut state, report) = endpoint.leave(state, None);
        let error = Error::new(ErrorKind::Aborted, "this rank has left the job");
        failure::ranks::shut_down(&mut state.engine.scheduler, error);
        endpoint.driver.exit(state);
        endpoint.recorder.iter().for_each(|recorder| recorder.finish());
        let _ = report.deliver();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let _ = self.stop(None);
    }
}
