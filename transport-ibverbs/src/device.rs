//! One port of one card.

use std::sync::Arc;

use tenon_transport_core::{
    Buffer, Device, DeviceInfo, Memory, Pair, PairId, Register, Result, Settings, Sleep,
};

use crate::buffer::IbverbsBuffer;
use crate::hub::Shared;
use crate::nic::Nic;
use crate::pair::IbverbsPair;
use crate::survey::Host;
use crate::verbs::{Library, ProtectionDomain, Route};
use crate::{Counters, keys};

/// One port of an InfiniBand or RoCE card.
pub struct IbverbsDevice {
    hub: Shared,
    nic: Arc<Nic>,
}

impl IbverbsDevice {
    /// Opens a device for each rail that `settings` ask for, or says why this host cannot.
    pub fn open(settings: &Settings) -> Result<Vec<Self>> {
        let (library, host) = (Library::load()?, Host::here());
        let rails = host.choose(settings)?.into_iter().map(|choice| {
            let context = library.open(&choice.card)?;
            let context = context.ok_or_else(|| host.why_unlisted(&choice.card))?;
            let route = Route {
                port: choice.port,
                gid_index: choice.gid_index,
                traffic_class: settings.get(&keys::TRAFFIC_CLASS),
                service_level: settings.get(&keys::SERVICE_LEVEL),
            };
            let nic = Arc::new(Nic::new(&context, route)?);
            let mut device = Self { hub: Shared::new(&nic)?, nic };
            // Pairs are made on first use. What would stop that, such as a low limit on locked
            // memory, should show now, while another transport can still be chosen.
            device.pair(PairId(0))?;
            Ok(device)
        });
        rails.collect()
    }

    /// What the device has done so far, and goes on to do.
    #[doc(hidden)]
    pub fn counters(&self) -> Arc<Counters> {
        self.nic.counters.clone()
    }

    /// The domain of its pairs and buffers, and their way out, for queue pairs of another kind.
    #[doc(hidden)]
    pub fn verbs(&self) -> (&Arc<ProtectionDomain>, Route) {
        (&self.nic.domain, self.nic.route)
    }

    /// Its [`info`](Device::info), with what `describe` makes of the port's name.
    #[doc(hidden)]
    pub fn info_as(&self, describe: impl FnOnce(&str) -> String) -> DeviceInfo {
        // Above the limit, a round trip costs less than the copies that it may save.
        DeviceInfo::new(describe(&self.nic.name)).eager_limit(32 << 10).frame_size(256 << 10)
    }
}

impl Device for IbverbsDevice {
    fn info(&self) -> DeviceInfo {
        self.info_as(|port| format!("ibverbs {port}"))
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        Ok(Box::new(IbverbsPair::new(&self.hub, &self.nic, id)?))
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        self.hub.lock().map(|mut hub| hub.poll(active))
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.hub.lock()?.arm(sleep)
    }

    unsafe fn registrar(&mut self) -> Option<&mut dyn Register> {
        Some(self)
    }
}

// SAFETY: the buffer's region holds on to the memory until the card has let go of it. No receive
// ever names it, so only a write that bears its remote key can change it.
unsafe impl Register for IbverbsDevice {
    fn register(&mut self, memory: &Memory) -> Result<Box<dyn Buffer>> {
        let _hub = self.hub.lock()?;
        let buffer = IbverbsBuffer::new(&self.nic.domain, memory)?;
        self.nic.counters.registrations.add(1);
        Ok(Box::new(buffer))
    }
}

impl std::fmt::Debug for IbverbsDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("IbverbsDevice").field("name", &self.nic.name).finish_non_exhaustive()
    }
}
