//! One rank's place in a job, from joining it to leaving it. All its groups share it.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread::{self, JoinHandle};

use tenon_bootstrap::{Config, Job, JobSettings, Members, Topology};
use tenon_transport_core::{Error, ErrorKind, Registry, Result};

use super::context::GroupId;
use super::driver::{Bell, Driver};
use super::links::Links;
use super::progress::Engine;

pub(super) struct Endpoint {
    pub(super) driver: Arc<Driver>,
    pub(super) settings: JobSettings,
    pub(super) topology: Arc<Topology>,
    pub(super) names: Members,
    background: Option<JoinHandle<()>>,
}

impl Endpoint {
    pub(super) fn connect(
        config: &Config,
        registry: &Registry,
        check: impl FnOnce(&JobSettings) -> Result<()>,
    ) -> Result<Self> {
        super::panics::listen();
        let bell = Bell::new().map(Arc::new);
        let job = tenon_bootstrap::join(config, registry, |settings| {
            check(settings)?;
            bell.clone().map(Waker::from)
        })?;
        let Job { settings, members: names, topology, key, control, devices } = job;
        let (bell, topology, control) = (bell?, Arc::new(topology), Arc::new(control));
        let links = Links::new(&settings, devices, topology.clone(), control, names.clone(), key);
        let crowded = links.crowded;
        if crowded {
            tracing::info!("this machine has more ranks than CPUs, so waits will not spin");
        }
        let driver =
            Arc::new(Driver::new(Engine::new(links, bell.mail.clone()), bell.clone(), crowded));
        let served = driver.clone();
        let background =
            thread::Builder::new().name("tenon-progress".into()).spawn(move || served.serve())?;
        // Mail may have come before there was a thread to summon.
        bell.background.get_or_init(|| background.thread().clone()).unpark();
        Ok(Self { driver, settings, topology, names, background: Some(background) })
    }

    /// Leaves the job, and stops the threads. Errors are returned only if a group was `closed`, and
    /// are otherwise printed.
    pub(super) fn stop(&mut self, closed: Option<GroupId>) -> Result<()> {
        let Some(thread) = self.background.take() else { return Ok(()) };
        // A forked child has no threads to stop, and must not speak for its parent.
        let Ok(state) = self.driver.enter() else {
            std::mem::forget(thread);
            return Ok(());
        };
        let (mut state, report) = self.take_leave(state, closed);
        state.engine.links.shut_down();
        state.stopped = true;
        self.driver.leave(state);
        // The last handle may be dropped by a waker, on the background thread itself.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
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
        let (mut state, report) = endpoint.take_leave(state, None);
        state.engine.withdraw(Error::new(ErrorKind::Aborted, "this rank has left the job"));
        endpoint.driver.leave(state);
        let _ = report.deliver();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let _ = self.stop(None);
    }
}
