//! What an exchange asks of the back end of its space.
//!
//! An [`Exchange`](crate::Exchange) checks a call's arguments and keeps its failure. The
//! [`Backend`] moves the data, and may count on every length being right. If one of its methods
//! returns an error, the exchange fails on all ranks. The exceptions are those that say otherwise,
//! which refuse a call before any of it has run.

use std::sync::Arc;
use std::task::Waker;

use bytemuck::Pod;
use tenon_collectives::Group;
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float, Fp8Format};
use tenon_engine::Pending;
use tenon_transport_core::Result;

use super::Space;
use crate::Rows;
use crate::peers::Peers;
use crate::settings::{ExchangePlan, RingLimits};
use crate::space::Routing;

/// Moves tokens and results in the space `S`.
pub trait Backend<S: Space>: Sized {
    /// The back end's default limits on the size of its rings.
    const RING_LIMITS: RingLimits;

    /// The most memory of the space that a back end with this `plan` would hold on `group`.
    ///
    /// # Errors
    /// If the window would be too large, or the group has failed.
    fn footprint(plan: &ExchangePlan, group: &Group) -> Result<Usage>;

    /// Makes the back end for tokens of type `T`. Every rank calls this together. `group` is the
    /// exchange's own.
    ///
    /// # Errors
    /// If there is no memory, a peer cannot be reached, or the group fails.
    fn open<T: Float>(space: &S, group: Group, peers: &Peers) -> Result<Self>;

    /// The space in which it works.
    fn space(&self) -> &S;

    /// Has later calls work in `space`.
    ///
    /// # Errors
    /// `InvalidArgument` if `space` has other memory than the back end's. The exchange lives on.
    fn set_space(&mut self, space: &S) -> Result<()>;

    /// Applies a change of [`Peers::timeout`] wherever calls do not read it from there.
    ///
    /// # Errors
    /// If the space's driver fails.
    fn update_timeout(&mut self, _peers: &Peers) -> Result<()> {
        Ok(())
    }

    /// Checks that a dispatch or a combine can be made now.
    ///
    /// # Errors
    /// If the space is being captured in a graph, which cannot hold the call. The exchange lives
    /// on.
    fn admit(&self, _plan: &ExchangePlan) -> Result<()> {
        Ok(())
    }

    /// Checks that a dispatch can fill `rows` now.
    ///
    /// # Errors
    /// As for [`admit`](Self::admit).
    fn admit_rows<R: Pod>(
        &self,
        _plan: &ExchangePlan,
        _rows: &Rows<R, S>,
        _fp8: bool,
    ) -> Result<()> {
        Ok(())
    }

    /// Whether the next dispatch may take over the `metadata` of a handle that has been dropped.
    fn can_reuse(&self, _metadata: &S::Metadata) -> bool {
        true
    }

    /// Checks that the back end can access `slice`, which is the argument `name`.
    ///
    /// # Errors
    /// `InvalidArgument`, naming the argument.
    fn check_argument<E: Pod>(&self, name: &str, slice: &S::Slice<E>) -> Result<()>;

    /// Checks that a dispatch can make rows in this variant of FP8.
    ///
    /// # Errors
    /// `InvalidArgument`, naming the variant.
    fn check_fp8(&self, _format: Fp8Format) -> Result<()> {
        Ok(())
    }

    /// Checks, without waiting, whether work that was queued earlier has failed.
    ///
    /// # Errors
    /// The first error of the queued work.
    fn check(&self) -> Result<()>;

    /// Waits for the work that has been queued.
    ///
    /// # Errors
    /// If the wait itself fails.
    fn synchronize(&self) -> Result<()>;

    /// By expert id, the rows that dispatches have brought.
    fn load(&self) -> &S::Slice<u64>;

    /// Sets the load to zero.
    ///
    /// # Errors
    /// If the work cannot be queued.
    fn reset_load(&mut self) -> Result<()>;

    /// Starts a dispatch by choosing each pick's replica. `routing` may hold an earlier call's
    /// data.
    ///
    /// # Errors
    /// If an id is out of range, or there is no memory for the routing.
    fn route<I: Element + Into<i64>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<S>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
    ) -> Result<()>;

    /// Starts a dispatch with the picks of an `earlier` one.
    ///
    /// # Errors
    /// If there is no memory for the routing.
    fn reuse_routing(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<S>,
        earlier: &Routing<S>,
    ) -> Result<()>;

    /// Carries out the dispatch that has just been started.
    ///
    /// # Errors
    /// If a peer fails, times out, makes another call or breaks the protocol, or if there is no
    /// memory.
    fn dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<S>,
        tokens: &S::Slice<T>,
        rows: &mut Rows<R, S>,
    ) -> Result<()>;

    /// The first half of `dispatch`.
    ///
    /// # Errors
    /// As for [`dispatch`](Self::dispatch).
    fn send_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<S>,
        tokens: &S::Slice<T>,
    ) -> Result<()>;

    /// Whether the second half of the call in flight has nothing left to wait for. If it has,
    /// `waker` is woken when that may have changed. `wait` is the engine's wait for a peer, which
    /// the caller keeps from one poll to the next, and drops to give it up.
    ///
    /// # Errors
    /// If a peer has failed, or with a `waker`, has timed out.
    fn poll(
        &mut self,
        _peers: &Peers,
        _wait: &mut Option<Pending>,
        _waker: Option<&Waker>,
    ) -> Result<bool> {
        Ok(true)
    }

    /// The second half of `dispatch`.
    ///
    /// # Errors
    /// As for [`dispatch`](Self::dispatch).
    fn receive_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<S>,
        rows: &mut Rows<R, S>,
    ) -> Result<()>;

    /// Takes the place of `receive_dispatch` when [`admit_rows`](Self::admit_rows) has refused its
    /// rows. It discards the tokens, so that this rank stays in step with its peers.
    ///
    /// # Errors
    /// As for [`dispatch`](Self::dispatch).
    fn discard_dispatch(&mut self, _peers: &Peers, _routing: &Routing<S>) -> Result<()> {
        Ok(())
    }

    /// Carries out a combine, which starts with [`Peers::compare_calls`].
    ///
    /// # Errors
    /// If a peer fails, times out, makes another call or breaks the protocol, or if there is no
    /// memory.
    fn combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<S>,
        results: &S::Slice<T>,
        output: &mut S::Slice<T>,
        weighted: bool,
    ) -> Result<()>;

    /// The first half of a weighted `combine`.
    ///
    /// # Errors
    /// As for [`combine`](Self::combine).
    fn send_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Arc<Routing<S>>,
        results: &S::Slice<T>,
    ) -> Result<()>;

    /// The second half of a weighted `combine`.
    ///
    /// # Errors
    /// As for [`combine`](Self::combine).
    fn receive_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<S>,
        output: &mut S::Slice<T>,
    ) -> Result<()>;
}

/// The part of a [`Footprint`](crate::Footprint) that depends on the space.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// The window, signals included.
    pub window_bytes: usize,
    /// All else that the back end holds, without the routing of `dispatch_again`.
    pub scratch_bytes: usize,
    /// The routing in one handle.
    pub handle_bytes: usize,
    /// What calls in halves add to that.
    pub halves_bytes: usize,
    /// The peers' memory that this rank maps.
    pub mapped_bytes: usize,
}
