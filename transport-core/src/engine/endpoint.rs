//! One rank's place in a job, from joining it to leaving it. All its groups share it.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::driver::{Bell, Driver};
use super::links::Links;
use super::progress::Engine;
use crate::rendezvous::{self, Members};
use crate::topology::Topology;
use crate::{Config, Registry, Result, Settings};

/// The longest that leaving waits: first for dropped requests, then for peers to read to the end.
const LINGER: Duration = Duration::from_secs(5);

pub(super) struct Endpoint {
    pub(super) driver: Arc<Driver>,
    pub(super) settings: Settings,
    pub(super) topology: Arc<Topology>,
    pub(super) names: Members,
    background: Option<JoinHandle<()>>,
}

impl Endpoint {
    pub(super) fn connect(
        config: &Config,
        registry: &Registry,
        check: impl FnOnce(&Settings) -> Result<()>,
    ) -> Result<Self> {
        #[cfg(feature = "log")]
        crate::log::start()?;
        super::panics::listen();
        let (mut meeting, (candidates, bell)) = rendezvous::meet(config, |settings| {
            check(settings)?;
            let mut candidates = registry.open(settings)?;
            let card = Topology::card(&mut candidates, settings.node())?;
            Ok(((candidates, Arc::new(Bell::new()?)), card))
        })?;
        let topology = Arc::new(Topology::survey(&mut meeting, &candidates)?);
        let (settings, names) = (meeting.settings().clone(), meeting.members().clone());
        let (key, postman) = (meeting.key().clone(), bell.clone());
        let control = Arc::new(meeting.into_control(Box::new(move || postman.post()))?);

        let devices = candidates.into_iter().map(|candidate| candidate.device.ok()).collect();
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
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // A forked child has no threads to stop, and must not speak for its parent.
        let Ok(mut state) = self.driver.enter() else {
            std::mem::forget(self.background.take());
            return;
        };
        let linger = LINGER.min(self.settings.timeout());
        let deadline = Instant::now() + linger;
        state = self
            .driver
            .wait(state, |engine| engine.ledger.running == 0 || Instant::now() > deadline);
        if state.engine.failures.fatal.is_none() {
            state.engine.links.say_goodbye();
            let deadline = Instant::now() + linger;
            state = self
                .driver
                .wait(state, |engine| !engine.links.lingers() || Instant::now() > deadline);
        }
        state.engine.links.control.leave();
        state.engine.links.shut_down();
        state.stopped = true;
        self.driver.leave(state);
        // The last handle may be dropped by a waker, on the background thread itself.
        if let Some(thread) =
            self.background.take().filter(|t| t.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }
}
