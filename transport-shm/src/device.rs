//! The shared-memory device. It finds the pairs that can send or receive by looking at their rings,
//! with no system call. It polls their sockets only after a sleep, or while a pair is connecting.

use std::sync::Arc;

use tenon_transport_core::net::{Listener, nonce};
use tenon_transport_core::{
    Allocate, Buffer, Device, DeviceInfo, Error, ErrorKind, Pair, PairId, Result, Settings, Sleep,
};

use crate::buffer::ShmBuffer;
use crate::pair::{ShmPair, Status};
use crate::socket;

/// Shared memory between the ranks of one host.
pub struct ShmDevice {
    name: Arc<str>,
    listener: Listener,
    /// The status of each pair. An entry is removed once the pair has dropped its own reference.
    pairs: Vec<(PairId, Arc<Status>)>,
    /// Whether the engine may have slept since the last poll, so that a socket may have a wake-up
    /// to read.
    slept: bool,
}

impl ShmDevice {
    /// Opens the device.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`] if this host does not allow `memfd` or abstract Unix sockets.
    pub fn open(_: &Settings) -> Result<Self> {
        let name: Arc<str> = format!("tenon-{:032x}", u128::from_le_bytes(nonce()?)).into();
        let listener = ShmBuffer::new(1).and_then(|_| Ok(socket::listen(name.as_bytes())?));
        let listener = listener.map_err(|error| {
            let message = format!("it needs memfd and Unix sockets, but: {error}; use tcp");
            Error::new(ErrorKind::Unavailable, message)
        })?;
        let listener = Listener::new(vec![listener], false)?;
        Ok(Self { name, listener, pairs: Vec::new(), slept: false })
    }
}

impl Device for ShmDevice {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("shm")
            .locator(self.name.as_bytes().to_vec())
            .eager_limit(64 << 10)
            .frame_size(256 << 10)
    }

    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>> {
        let status = Arc::<Status>::default();
        self.pairs.push((id, status.clone()));
        Ok(Box::new(ShmPair::new(self.listener.connection(id)?, self.name.clone(), status)))
    }

    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()> {
        self.pairs.retain(|(_, status)| Arc::strong_count(status) > 1);
        let slept = std::mem::take(&mut self.slept);
        if slept || self.pairs.iter().any(|(_, status)| status.is_connecting()) {
            let known = active.len();
            self.listener.poll(active)?;
            for (id, status) in &self.pairs {
                status.finish_sleep(active[known..].contains(id));
            }
        }
        active.extend(self.pairs.iter().filter(|(_, status)| status.can_move()).map(|&(id, _)| id));
        Ok(())
    }

    fn arm(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.slept = true;
        sleep.until_readable(&self.listener);
        if !self.pairs.iter().all(|(_, status)| status.prepare_sleep()) {
            sleep.cancel();
        }
        Ok(())
    }

    fn reaches(&self, locator: &[u8]) -> bool {
        socket::dial(locator).is_ok()
    }

    fn allocator(&mut self) -> Option<&mut dyn Allocate> {
        Some(self)
    }
}

// SAFETY: each buffer is a new `memfd`.
unsafe impl Allocate for ShmDevice {
    fn allocate(&mut self, len: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(ShmBuffer::new(len)?))
    }
}

impl std::fmt::Debug for ShmDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ShmDevice").field("name", &self.name).finish_non_exhaustive()
    }
}
