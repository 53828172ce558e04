//! Remote memory access: the memory of a group that its members read and write without messages.
//!
//! The shared scratch serves collectives among ranks that share memory. Windows serve users, on any
//! transport. Both are built on `shared_buffers`. Proxied windows serve GPU kernels.
//! RMA channels are a transport's own one-sided
//! connections, which the engine only watches.

mod channels;
mod proxied;
mod scratch;
mod shared_buffers;
mod window;

use rustc_hash::FxHashMap;

use self::channels::RmaChannels;
pub(crate) use self::channels::blame;
pub(crate) use self::proxied::ProxiedState;
pub use self::proxied::{Landing, ProxiedMemory};
use self::scratch::ScratchState;
pub use self::scratch::{PHASES, SLOT_BYTES, SLOTS, SharedScratch};
pub(crate) use self::window::{Bytes, Layout, PIECE, WindowState};
use crate::connections::Connections;

/// One group's memory.
#[derive(Default)]
pub(crate) struct GroupRma {
    pub(crate) scratch: ScratchState,
    /// By the number that frames name them with.
    pub(crate) windows: FxHashMap<u64, WindowState>,
    /// Those of GPU kernels, whose numbers are from the same series.
    pub(crate) proxied: FxHashMap<u64, ProxiedState>,
    pub(crate) channels: RmaChannels,
}

impl GroupRma {
    /// Whether no write that is outside the links' queues is still to be made.
    pub(crate) fn is_flushed(&self) -> bool {
        self.channels.are_flushed() && self.proxied.values().all(ProxiedState::is_flushed)
    }

    /// Asks the peers that can store to any of this memory to wake this rank when they do.
    pub(crate) fn request_wakeup(&self) {
        let windows = self.windows.values().map(|window| &window.buffers);
        self.scratch.buffers.iter().chain(windows).for_each(|buffers| buffers.request_wakeup());
    }
}

/// The memory of every open group.
#[derive(Default)]
pub(crate) struct RmaTable {
    /// Indexed like the open groups.
    pub(crate) groups: Vec<GroupRma>,
    /// How many open windows [are emulated](WindowState::is_emulated).
    emulated_windows: usize,
}

impl RmaTable {
    /// Empties the entry of a group that is being opened or dropped.
    pub(crate) fn reset(&mut self, group: usize) {
        self.groups.resize_with(self.groups.len().max(group + 1), GroupRma::default);
        self.groups[group] = GroupRma::default();
    }

    pub(crate) fn open_window(&mut self, group: usize, number: u64, window: WindowState) {
        self.emulated_windows += usize::from(window.is_emulated);
        self.groups[group].windows.insert(number, window);
    }

    /// Removes a window, and revokes the remote keys to it.
    pub(crate) fn close_window(
        &mut self,
        group: usize,
        number: u64,
        connections: &mut Connections,
    ) {
        if let Some(window) = self.groups[group].windows.remove(&number) {
            self.emulated_windows -= usize::from(window.is_emulated);
            window.close(connections);
        }
    }

    /// Whether some peer reaches an open window by frames, which must be read even if nobody waits.
    #[inline]
    pub(crate) fn has_emulated_windows(&self) -> bool {
        self.emulated_windows > 0
    }
}
