//! Decides when memory that has been dropped is let go.
//!
//! Queued work may still use the memory, so it cannot go at once.
//!
//! - Another library's memory is [`Borrowed`]. Its owner is kept until the work has finished, and
//!   nothing ever waits for that.
//! - Tenon's own is an [`Allocation`]. Freeing it waits for its GPU, and for GPUs with peer access.
//!
//! Frees are postponed while they could do harm: during a capture, and while ranks that are threads
//! of this process are connected. One such rank's kernel may be spinning until another rank's next
//! call, so a free by that other rank would wait for ever. Meanwhile new allocations reuse the
//! postponed blocks whose work has finished, so that memory does not pile up.

use std::any::Any;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tenon_transport_core::Result;

use super::Background;
use super::block::{Block, Kind, wait_by_freeing};
use super::progress::{Marks, Watch};
use crate::Gpu;

type Owner = Box<dyn Any + Send>;

/// One for the process, since a free on one GPU may wait for another.
static STATE: Mutex<State> = Mutex::new(State {
    postponements: 0,
    thread_peers: 0,
    blocks: Vec::new(),
    others: Vec::new(),
    lent: Vec::new(),
});

/// Nothing is dropped under its lock, since a drop may wait, or come back here.
struct State {
    postponements: usize,
    /// How many of the postponements are those of a [`ThreadPeer`].
    thread_peers: usize,
    /// Blocks to free. One has marks if all the work that could use it was watched.
    blocks: Vec<(Block, Option<Marks>)>,
    /// Other things whose drop waits for a GPU.
    others: Vec<Owner>,
    /// The owners of borrowed memory, each to be dropped once its marks are reached.
    lent: Vec<(Owner, Marks)>,
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Drops the owners of the borrowed memory that no queued work uses any longer. It does not wait.
pub(super) fn return_borrowed() {
    let done: Vec<_> = state().lent.extract_if(.., |(_, marks)| marks.are_reached()).collect();
    if !done.is_empty() {
        let _background = Background::enter();
        drop(done);
    }
}

/// Frees all that has been dropped, unless frees are postponed.
fn free_unless_postponed() {
    let mut state = state();
    if state.postponements > 0 {
        return;
    }
    let due = (std::mem::take(&mut state.others), std::mem::take(&mut state.blocks));
    drop(state);
    let _background = Background::enter();
    drop(due);
    return_borrowed();
}

/// Holds a value whose drop waits for a GPU, and postpones that drop as it would a free.
/// Postponed values are dropped in the order in which their holders were.
pub(crate) struct Deferred<T: Any + Send>(Option<T>);

impl<T: Any + Send> Deferred<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Any + Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        state().others.push(Box::new(self.0.take()));
        free_unless_postponed();
    }
}

/// Holds a value whose drop waits for a GPU, for an owner that must never wait. The value is dropped
/// at the next drop that has to wait anyway.
pub(crate) struct Later<T: Any + Send>(Option<T>);

impl<T: Any + Send> Later<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Any + Send> Drop for Later<T> {
    fn drop(&mut self) {
        state().others.push(Box::new(self.0.take()));
    }
}

/// Postpones every free of this process while it lives.
#[must_use]
pub(super) struct Postponement(());

impl Postponement {
    pub(super) fn begin() -> Self {
        state().postponements += 1;
        Self(())
    }
}

impl Drop for Postponement {
    fn drop(&mut self) {
        state().postponements -= 1;
        free_unless_postponed();
    }
}

/// Held by a rank for as long as its kernels may wait for a rank that is a thread of this process,
/// on any transport. Nothing that is dropped meanwhile waits for a GPU.
#[must_use]
pub(crate) struct ThreadPeer {
    _watch: Watch,
    _frees: Postponement,
}

impl ThreadPeer {
    pub(crate) fn new(gpu: &Gpu) -> Self {
        state().thread_peers += 1;
        Self { _watch: Watch::new(gpu), _frees: Postponement::begin() }
    }
}

impl Drop for ThreadPeer {
    fn drop(&mut self) {
        state().thread_peers -= 1;
    }
}

impl Gpu {
    /// Waits for the work that is queued on the GPU, and spoils no capture. If the GPU has a
    /// [`ThreadPeer`], it waits only for Tenon's own work, and for no other GPU. It ignores errors,
    /// since a context that has failed runs nothing either.
    pub(crate) fn quiesce(&self) {
        let has_thread_peers = state().thread_peers > 0;
        match has_thread_peers && self.progress().is_watched() {
            true => self.progress().marks().wait(),
            false => wait_by_freeing(self),
        }
    }
}

/// A block that is in use. Dropping it frees the block, unless frees are postponed.
pub(super) struct Allocation {
    pub(super) address: u64,
    block: Option<Block>,
    /// Makes the block reusable. It is taken only if the block is likely to be postponed.
    watch: Option<Watch>,
}

impl Allocation {
    /// At least `bytes`, with unspecified contents.
    pub(super) fn new(gpu: &Gpu, kind: Kind, bytes: usize) -> Result<Self> {
        return_borrowed();
        let is_reusable = |(block, marks): &(Block, Option<Marks>)| {
            block.suits(gpu, kind, bytes) && marks.as_ref().is_some_and(Marks::are_reached)
        };
        let (reused, watch) = {
            let mut state = state();
            let index = state.blocks.iter().position(is_reusable);
            let watch = (state.postponements > 0).then(|| Watch::new(gpu));
            (index.map(|index| state.blocks.swap_remove(index).0), watch)
        };
        let block = reused.map_or_else(|| Self::fresh(gpu, kind, bytes), Ok)?;
        Ok(Self { address: block.address, block: Some(block), watch })
    }

    fn fresh(gpu: &Gpu, kind: Kind, bytes: usize) -> Result<Block> {
        Block::new(gpu, kind, bytes).or_else(|error| {
            let postponed = std::mem::take(&mut state().blocks);
            if postponed.is_empty() {
                return Err(error);
            }
            // The alternative is to fail for certain. If these frees do wait for a peer's kernel
            // that waits for this rank, that kernel's own deadline ends both waits.
            drop(postponed);
            Block::new(gpu, kind, bytes)
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let marks = self.watch.as_ref().map(Watch::marks);
        state().blocks.extend(self.block.take().map(|block| (block, marks)));
        free_unless_postponed();
    }
}

/// Keeps the owner of someone else's memory until it has been dropped itself, and the work that
/// Tenon queued before then has finished.
pub(super) struct Borrowed<T: Any + Send> {
    owner: Option<T>,
    watch: Watch,
}

impl<T: Any + Send> Borrowed<T> {
    pub(super) fn new(gpu: &Gpu, owner: T) -> Self {
        Self { owner: Some(owner), watch: Watch::new(gpu) }
    }
}

impl<T: Any + Send> Drop for Borrowed<T> {
    fn drop(&mut self) {
        let lent = (Box::new(self.owner.take()) as Owner, self.watch.marks());
        state().lent.push(lent);
        return_borrowed();
    }
}
