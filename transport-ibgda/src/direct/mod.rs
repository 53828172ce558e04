//! Direct mode: kernels build the card's own requests, ring its doorbell and read its completions.
//!
//! A [`Provider`] makes queues through its vendor's library and says where their rings are. The
//! rest is the same for all cards. Rings are in the host's memory, which a GPU does not cache.

mod bnxt_re;
mod conduit;
mod ionic;
mod mlx5;
mod state;
mod vendor;
mod watch;

use std::ffi::c_uint;
use std::ptr::NonNull;
use std::sync::Arc;

use tenon_transport_core::rma::{Accelerator, RmaChannel, RmaProvider};
use tenon_transport_core::{Error, ErrorKind, Memory, Result};
use tenon_verbs::{Context, Nic, QueuePair};

use self::conduit::DirectConduit;
use self::watch::Entry;
use crate::lanes;

/// The entries that each ring is meant to have. A provider may give another power of two.
const DEPTH: u32 = 1024;

/// One vendor's way to make queues that kernels can drive.
trait Provider: Sync {
    fn format(&self) -> &'static Format;

    /// Makes the queues of one conduit.
    fn queues(&'static self, nic: &Nic, count: usize) -> Result<Vec<Queue>>;
}

/// What goes with a vendor's device code.
struct Format {
    name: &'static str,
    /// Its `KIND`.
    kind: u64,
    headers: &'static [(&'static str, &'static str)],
    /// The card's own statuses, each with the `ibv_wc_status` that it stands for.
    statuses: &'static [(u32, c_uint)],
    /// Reads the last 16 bytes of a completion, given whether its lap is the second, fourth...
    read: fn([u8; 16], bool) -> Entry,
}

/// A queue pair that is ready to connect, and what a kernel needs to drive it. The names are those
/// of `Lane` in queue.cuh. Registers stay mapped in this process for as long as `registers` lives.
struct Queue {
    pair: QueuePair,
    requests: Place,
    completions: Place,
    doorbell: Place,
    receipt: Place,
    extra: Option<Place>,
    doorbell_tag: u64,
    receipt_tag: u64,
    depth: u32,
    completion_depth: u32,
    completion_bytes: u32,
    /// The entries of the send ring that must stay empty.
    spare: u32,
    registers: Arc<dyn Send + Sync>,
}

/// Something that a kernel must reach.
enum Place {
    /// At an offset in whole pages of the host's.
    Host(Memory, usize),
    Register(NonNull<u8>),
}

/// Loads what the card of `nic` needs for direct mode.
pub(crate) fn open(nic: &Arc<Nic>, lanes: usize) -> Result<Arc<dyn RmaProvider>> {
    let provider = choose(nic.context())?;
    Ok(Arc::new(Direct { provider, nic: nic.clone(), lanes }))
}

/// The name of the provider that direct mode would use for this card, such as `mlx5`.
///
/// This loads the vendor's library. Whether the GPU can map the card's doorbell shows only when a
/// channel is made.
///
/// # Errors
/// [`ErrorKind::Unavailable`] if the vendor is unknown, or its library is missing or lacks a call.
/// [`ErrorKind::Transport`] if the card does not answer.
pub fn provider(context: &Context) -> Result<&'static str> {
    Ok(choose(context)?.format().name)
}

fn choose(context: &Context) -> Result<&'static dyn Provider> {
    let loaded = match context.attributes()?.vendor_id {
        0x02c9 => mlx5::load(),
        0x14e4 => bnxt_re::load(),
        0x1dd8 => ionic::load(),
        other => Err(format!(
            "its vendor id is {other:#06x}, and only NVIDIA's (0x02c9), Broadcom's (0x14e4) and \
             AMD's (0x1dd8) cards have a provider"
        )),
    };
    loaded.map_err(|cause| unavailable(context, cause))
}

fn unavailable(context: &Context, cause: impl std::fmt::Display) -> Error {
    let message = format!(
        "kernels cannot drive {} themselves: {cause}; set ibgda_mode=\"proxy\", which works on any \
         card",
        context.name()
    );
    Error::new(ErrorKind::Unavailable, message)
}

struct Direct {
    provider: &'static dyn Provider,
    nic: Arc<Nic>,
    lanes: usize,
}

// SAFETY: a `DirectConduit` registers its block, and destroys its queue pairs before it lets go.
unsafe impl RmaProvider for Direct {
    fn queues(&self) -> usize {
        self.lanes
    }

    fn serves_threads(&self) -> bool {
        false
    }

    fn footprint(&self, peers: &[bool], lanes: usize, _: bool) -> usize {
        DirectConduit::footprint(peers, lanes)
    }

    fn open(
        &self,
        block: &Memory,
        peers: &[bool],
        lanes: usize,
        accelerator: Option<Arc<dyn Accelerator>>,
    ) -> Result<Box<dyn RmaChannel>> {
        lanes::check(lanes, self.lanes)?;
        let accelerator = accelerator.ok_or_else(|| {
            let message =
                "only kernels can feed a conduit in direct mode; set ibgda_mode=\"proxy\"";
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        let Self { provider, nic, .. } = self;
        Ok(Box::new(DirectConduit::new(*provider, nic, block, peers, lanes, accelerator)?))
    }
}
