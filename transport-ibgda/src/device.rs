//! The ibgda device. It wraps an ibverbs device, passes its pairs and buffers on unchanged, and
//! adds an [`RmaProvider`].

use std::sync::Arc;

use tenon_transport_core::rma::RmaProvider;
use tenon_transport_core::{
    Device, DeviceInfo, Error, ErrorKind, Pair, PairId, Register, Result, Settings, Sleep,
};
use tenon_transport_ibverbs::IbverbsDevice;

use crate::direct;
use crate::keys::{self, Mode};
use crate::proxy::ProxyProvider;

/// One port of an InfiniBand or RoCE card, to which kernels can hand their puts.
pub struct IbgdaDevice {
    verbs: IbverbsDevice,
    mode: Mode,
    /// `None` on every rail but the first, which carries all RMA channels.
    rma_provider: Option<Arc<dyn RmaProvider>>,
}

impl IbgdaDevice {
    /// Opens a device for each rail that `settings` ask for.
    ///
    /// # Errors
    /// Those of [`IbverbsDevice::open`]. In direct mode, also those of
    /// [`direct_provider`](crate::direct_provider). If several transports are listed, the latter
    /// have the kind [`ErrorKind::Config`], so that none is chosen in place of this one.
    pub fn open(settings: &Settings) -> Result<Vec<Self>> {
        let rails = IbverbsDevice::open(settings)?.into_iter().enumerate().map(|(rail, verbs)| {
            let rma_provider = (rail == 0).then(|| rma_provider(&verbs, settings)).transpose()?;
            Ok(Self { verbs, mode: settings.get(&keys::MODE), rma_provider })
        });
        rails.collect()
    }
}

fn rma_provider(verbs: &IbverbsDevice, settings: &Settings) -> Result<Arc<dyn RmaProvider>> {
    let (nic, queues) = (verbs.nic().clone(), settings.get(&keys::QUEUES));
    match settings.get(&keys::MODE) {
        Mode::Direct => direct::open(&nic, queues).map_err(|error| {
            // A list of transports skips one that is unavailable, which would ignore the mode that
            // the user asked for.
            let listed = settings.transports().len() > 1;
            if listed { Error::new(ErrorKind::Config, error.to_string()) } else { error }
        }),
        Mode::Proxy => Ok(Arc::new(ProxyProvider { nic, queues })),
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

    unsafe fn rma_provider(&self) -> Option<Arc<dyn RmaProvider>> {
        self.rma_provider.clone()
    }
}

impl std::fmt::Debug for IbgdaDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { verbs, mode, .. } = self;
        f.debug_struct("IbgdaDevice").field("verbs", verbs).field("mode", mode).finish()
    }
}
