//! Multi-rail: several devices of one transport, bonded so that the engine sees one.
//!
//! Two ranks connect their first rails, their second, and so on, as many as both have. Which rail
//! carries a byte follows from its position alone ([`stripes`]), so striping needs no headers and
//! no fence between rails.

mod buffer;
mod pair;
mod stripes;

use std::sync::Arc;

use self::buffer::BondedBuffer;
use self::pair::BondedPair;
use crate::rma::RmaProvider;
use crate::{
    Buffer, Device, DeviceInfo, Error, ErrorKind, Memory, Pair, PairId, Register, Result, Sleep,
};

/// A bonded remote key holds each rail's, of up to 31 bytes with its length, and must fit in 256.
const MAX_RAILS: usize = 8;

/// A device made of one to [`MAX_RAILS`] others.
pub(crate) struct Bond(Vec<Box<dyn Device>>);

impl Bond {
    pub(crate) fn new(rails: Vec<Box<dyn Device>>) -> Result<Self> {
        match rails.len() {
            0 => Err(Error::new(ErrorKind::Unavailable, "it has no device on this host")),
            1..=MAX_RAILS => Ok(Self(rails)),
            count => Err(Error::new(
                ErrorKind::Config,
                format!("`interface` names {count} rails; name at most {MAX_RAILS}"),
            )),
        }
    }
}

impl Device for Bond {
    fn info(&self) -> DeviceInfo {
        let descriptions: Vec<_> = self.0.iter().map(|rail| rail.info().description).collect();
        DeviceInfo { description: descriptions.join(" and "), ..self.0[0].info() }
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        let rails = self.0.iter_mut().map(|rail| rail.pair(id)).collect::<Result<_>>()?;
        Ok(Box::new(BondedPair::new(rails)))
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        self.0.iter_mut().try_for_each(|rail| rail.poll(active))
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.0.iter_mut().try_for_each(|rail| rail.arm(sleep))
    }

    fn reaches(&self, locator: &[u8]) -> bool {
        self.0[0].reaches(locator)
    }

    unsafe fn registrar(&mut self) -> Option<&mut dyn Register> {
        // SAFETY: a bonded pair only stripes what it is given, and owns its rails.
        self.0.iter_mut().all(|rail| unsafe { rail.registrar() }.is_some()).then_some(self)
    }

    fn rma_provider(&self) -> Option<Arc<dyn RmaProvider>> {
        self.0[0].rma_provider()
    }
}

// SAFETY: the buffer holds every rail's, and lets nothing else reach the memory.
unsafe impl Register for Bond {
    fn register(&mut self, memory: &Memory) -> Result<Box<dyn Buffer>> {
        // SAFETY: as for `registrar`.
        let registrars = self.0.iter_mut().filter_map(|rail| unsafe { rail.registrar() });
        let rails = registrars.map(|rail| rail.register(memory)).collect::<Result<_>>()?;
        Ok(Box::new(BondedBuffer::new(memory.clone(), rails)?))
    }
}
