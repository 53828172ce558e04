//! Where a group keeps its GPU's executor, and who else keeps that alive.
//!
//! A request that was dropped in flight runs on after its group has been dropped, and only leaving
//! the job waits for it. Dropping an executor waits for its calls. So one that still has some
//! *lingers*, until it has none or this rank's last group is dropped.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use tenon_engine::Communicator;
use tenon_transport_core::Result;

use crate::device::{DeviceStream, Executor};

/// The executors that linger. All the groups of a world share one list.
type Lingering = Arc<Mutex<Vec<Arc<dyn Executor>>>>;

/// The GPU of a group's first call on one. The group keeps to it, since peers map its memory.
pub(crate) struct Device {
    pub(crate) ordinal: usize,
    pub(crate) executor: Arc<dyn Executor>,
    lingering: Lingering,
}

impl Drop for Device {
    fn drop(&mut self) {
        let mut lingering = self.lingering.lock().unwrap_or_else(PoisonError::into_inner);
        lingering.push(self.executor.clone());
        let idle: Vec<_> = lingering.extract_if(.., |executor| !executor.is_busy()).collect();
        // Dropping those waits for the GPU.
        drop(lingering);
        drop(idle);
    }
}

/// A group's GPU, once it has one. All handles on the group share it, so that it has one executor,
/// and so do its requests in flight.
#[derive(Clone, Default)]
pub struct DeviceSlot {
    device: Arc<OnceLock<Device>>,
    /// Held while an executor is made. Dropping a second one would cancel the calls of the first.
    filling: Arc<Mutex<()>>,
    lingering: Lingering,
}

impl DeviceSlot {
    /// An empty slot, for a group that is derived from this one's.
    pub(crate) fn for_child(&self) -> Self {
        Self { lingering: self.lingering.clone(), ..Self::default() }
    }

    pub(crate) fn get(&self) -> Option<&Device> {
        self.device.get()
    }

    /// The GPU of `group`, which becomes that of `stream` if it has none yet.
    pub(crate) fn fill(&self, group: &Communicator, stream: &dyn DeviceStream) -> Result<&Device> {
        if let Some(device) = self.get() {
            return Ok(device);
        }
        let _filling = self.filling.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = self.get() {
            return Ok(device);
        }
        let (ordinal, executor) = (stream.ordinal(), stream.executor(group)?);
        let lingering = self.lingering.clone();
        Ok(self.device.get_or_init(|| Device { ordinal, executor, lingering }))
    }
}

impl fmt::Debug for DeviceSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceSlot").field(&self.get().map(|device| device.ordinal)).finish()
    }
}
