//! What an exchange asks of the back end of its space.
//!
//! An [`Exchange`](crate::Exchange) checks a call's arguments and keeps its failure. The
//! [`Backend`] moves the data, and may count on every length being right. If one of its methods
//! returns an error, the exchange fails on all ranks.

use bytemuck::Pod;
use tenon_collectives::Group;
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float};
use tenon_transport_core::Result;

use super::Space;
use crate::Rows;
use crate::peers::Peers;
use crate::settings::{Budget, ExchangePlan};
use crate::space::Routing;

/// Moves tokens and results in the space `S`. Only low-latency mode has the halves.
pub trait Backend<S: Space>: Sized {
    /// What it can afford for its rings.
    const BUDGET: Budget;

    /// The most of its space's memory that it would hold on `group`.
    fn footprint(plan: &ExchangePlan, group: &Group) -> Result<Usage>;

    /// Every rank makes one, for tokens of type `T`.
    fn open<T: Float>(space: &S, peers: &mut Peers) -> Result<Self>;

    /// Fails if the argument `name` is out of its reach.
    fn check_argument<E: Pod>(&self, name: &str, slice: &S::Slice<E>) -> Result<()>;

    /// Fails if work that was queued earlier has. It never waits.
    fn check(&self) -> Result<()>;

    /// Waits for the work that has been queued.
    fn synchronize(&self) -> Result<()>;

    /// By expert id, the rows that dispatches have brought.
    fn load(&self) -> &S::Slice<u64>;

    /// Sets the load to zero.
    fn reset_load(&mut self) -> Result<()>;

    /// Starts a dispatch, in a `routing` that may have served another.
    fn route<I: Element + Into<i64>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<S>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
    ) -> Result<()>;

    /// Starts a dispatch with the picks of an `earlier` one.
    fn reuse_routing(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<S>,
        earlier: &Routing<S>,
    ) -> Result<()>;

    /// Carries out the dispatch that has just been started.
    fn dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &mut Peers,
        routing: &mut Routing<S>,
        tokens: &S::Slice<T>,
        rows: &mut Rows<R, S>,
    ) -> Result<()>;

    /// The first half of `dispatch`.
    fn send_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<S>,
        tokens: &S::Slice<T>,
    ) -> Result<()>;

    /// The second half of `dispatch`.
    fn receive_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing<S>,
        rows: &mut Rows<R, S>,
    ) -> Result<()>;

    /// Carries out a combine.
    fn combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<S>,
        results: &S::Slice<T>,
        output: &mut S::Slice<T>,
        weighted: bool,
    ) -> Result<()>;

    /// The first half of a weighted `combine`.
    fn send_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<S>,
        results: &S::Slice<T>,
    ) -> Result<()>;

    /// The second half of a weighted `combine`.
    fn receive_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing<S>,
        output: &mut S::Slice<T>,
    ) -> Result<()>;
}

/// The part of a [`Footprint`](crate::Footprint) that depends on the space. The fields mean the same.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "`Footprint` has the words")]
pub struct Usage {
    pub window_bytes: usize,
    /// Without the routing of `dispatch_again`.
    pub scratch_bytes: usize,
    pub handle_bytes: usize,
    pub mapped_bytes: usize,
}
