//! A port of the ibverbs transport that can also make conduits.

use std::sync::Arc;

use tenon_transport_core::rma::RmaProvider;
use tenon_transport_core::{
    Device, DeviceInfo, Error, ErrorKind, Pair, PairId, Register, Result, Settings, Sleep,
};
use tenon_transport_ibverbs::IbverbsDevice;

use crate::direct;
use crate::keys::{self, Mode};
use crate::proxy::Proxies;

/// One port of an InfiniBand or RoCE card, to which kernels can hand their puts.
pub struct IbgdaDevice {
    verbs: IbverbsDevice,
    mode: Mode,
    /// Only the first rail has one.
    rma_provider: Option<Arc<dyn RmaProvider>>,
}

impl IbgdaDevice {
    /// Opens a device for each rail that `settings` ask for, or says why this host cannot.
    pub fn open(settings: &Settings) -> Result<Vec<Self>> {
        let rails = IbverbsDevice::open(settings)?.into_iter().enumerate().map(|(rail, verbs)| {
            let rma_provider = (rail == 0).then(|| rma_provider(&verbs, settings)).transpose()?;
            Ok(Self { verbs, mode: settings.get(&keys::MODE), rma_provider })
        });
        rails.collect()
    }
}

fn rma_provider(verbs: &IbverbsDevice, settings: &Settings) -> Result<Arc<dyn RmaProvider>> {
    let (nic, lanes) = (verbs.nic().clone(), settings.get(&keys::QUEUES));
    match settings.get(&keys::MODE) {
        Mode::Direct => direct::open(&nic, lanes).map_err(|error| {
            // A list would pass over a transport that is unavailable, and with it the mode.
            let listed = settings.transports().len() > 1;
            if listed { Error::new(ErrorKind::Config, error.to_string()) } else { error }
        }),
        Mode::Proxy => Ok(Arc::new(Proxies { nic, lanes })),
    }
}

impl Device for IbgdaDevice {
    fn info(&self) -> DeviceInfo {
        let mut info = self.verbs.info();
        info.description = format!("ibgda {} ({})", self.verbs.nic().name(), self.mode);
        info
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        self.verbs.pair(id)
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        self.verbs.poll(active)
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.verbs.arm(sleep)
    }

    unsafe fn registrar(&mut self) -> Option<&mut dyn Register> {
        // SAFETY: this device's pairs are the very ones that `verbs` makes.
        unsafe { self.verbs.registrar() }
    }

    fn rma_provider(&self) -> Option<Arc<dyn RmaProvider>> {
        self.rma_provider.clone()
    }
}

impl std::fmt::Debug for IbgdaDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { verbs, mode, .. } = self;
        f.debug_struct("IbgdaDevice").field("verbs", verbs).field("mode", mode).finish()
    }
}
