//! What Tenon's other crates need of a [`Group`].

use tenon_engine::{Call, Communicator, Window};
use tenon_plans::Cluster;
use tenon_transport_core::Result;

use super::Group;
use super::memory::describe;
use crate::descriptor::{self, CallKind};
use crate::device_slot::DeviceSlot;
use crate::scalar::Scalar;

/// The methods of a [`Group`] that are for Tenon's other crates.
pub trait GroupExt: Sized {
    /// The group of a `communicator` that no other group uses, for Tenon's own collectives.
    fn over(communicator: Communicator) -> Self;

    /// A second handle on the group of `communicator`, for a thread that sends and receives while
    /// another makes collective calls. It must make no collective calls itself, since only those of
    /// the first handle are planned alike on all ranks. `device` is the first handle's.
    ///
    /// # Errors
    /// If the communicator cannot be [shared](Communicator::share).
    fn for_messages(communicator: &Communicator, device: DeviceSlot) -> Result<Self>;

    /// What other handles on this group must share with it, to make calls on a GPU.
    fn device_slot(&self) -> DeviceSlot;

    /// The engine's handle on this group, through which it can be failed or given other work.
    fn communicator(&self) -> &Communicator;

    /// How the members are laid out over nodes. It is the same on all of them.
    fn cluster(&self) -> &Cluster;

    /// A [`window`](Group::window) whose element type is known only at run time, for the bindings of
    /// other languages. `len` is in elements, but the result counts in bytes.
    ///
    /// # Errors
    /// As for [`Group::window`].
    fn window_of(&mut self, scalar: Scalar, len: usize, signals: usize) -> Result<Window<u8>>;

    /// A [`window`](Group::window) that is made as a step of a call of this `kind`, which errors
    /// name instead.
    ///
    /// # Errors
    /// As for [`Group::window`].
    fn window_for(&mut self, kind: CallKind, bytes: usize, signals: usize) -> Result<Window<u8>>;
}

impl GroupExt for Group {
    fn over(communicator: Communicator) -> Self {
        let timeout = communicator.settings().timeout();
        Self::new(communicator, timeout, None)
    }

    fn for_messages(communicator: &Communicator, device: DeviceSlot) -> Result<Self> {
        Ok(Self { device, ..Self::over(communicator.share()?) })
    }

    fn device_slot(&self) -> DeviceSlot {
        self.device.clone()
    }

    #[inline]
    fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    fn window_of(&mut self, scalar: Scalar, len: usize, signals: usize) -> Result<Window<u8>> {
        let call = describe(scalar.code(), scalar.size(), len, signals);
        self.open_window(("window", call), len.saturating_mul(scalar.size()), signals)
    }

    fn window_for(&mut self, kind: CallKind, bytes: usize, signals: usize) -> Result<Window<u8>> {
        let call = Call { kind: kind as u8, ..describe(0, 1, bytes, signals) };
        self.open_window((&descriptor::describe(&call), call), bytes, signals)
    }
}
