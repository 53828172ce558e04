//! Kinds of memory, and what an exchange asks of each.
//!
//! An [`Exchange`](super::Exchange) checks a call's arguments and keeps its failure. The
//! [`Courier`] of its space moves the data, and may count on every length being right.

use bytemuck::Pod;
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float};
use tenon_transport_core::Result;

use super::Rows;
use super::footprint::Usage;
use super::routing::Routing;
use super::settings::{Budget, Plan};
use super::team::Team;
use crate::Group;

/// Keeps [`Space`] free to grow.
pub trait Sealed {}

impl Sealed for super::Host {}

/// A kind of memory: the [`Host`](super::Host)'s, or that of a GPU's stream. Tokens, and the ids
/// and offsets that describe them, lie in the same kind. Only Tenon implements it.
pub trait Space: Sealed + Sized + 'static {
    /// Elements in it, as calls borrow them.
    type Slice<T: Pod>: ?Sized;

    /// Elements that the library owns. There are none at first.
    #[doc(hidden)]
    type Array<T: Pod>: Default;

    /// What a handle keeps of the tokens that came to this rank.
    #[doc(hidden)]
    type Visits: Default;

    #[doc(hidden)]
    type Courier: Courier<Self>;

    #[doc(hidden)]
    fn len<T: Pod>(slice: &Self::Slice<T>) -> usize;

    /// Makes `array` at least `len` long, with no regard for what it held. Any room to spare ends at
    /// `most`.
    #[doc(hidden)]
    fn grow<T: Pod>(&self, array: &mut Self::Array<T>, len: usize, most: usize) -> Result<()>;

    /// The first `len` elements of an array that has grown so far.
    #[doc(hidden)]
    fn front<T: Pod>(array: &Self::Array<T>, len: usize) -> &Self::Slice<T>;

    #[doc(hidden)]
    fn front_mut<T: Pod>(array: &mut Self::Array<T>, len: usize) -> &mut Self::Slice<T>;
}

/// Moves tokens and results in the space `S`. Only low-latency mode has the halves.
pub trait Courier<S: Space>: Sized {
    /// What it can afford for its rings.
    const BUDGET: Budget;

    /// The most of its space's memory that it would hold on `group`.
    fn footprint(plan: &Plan, group: &Group) -> Result<Usage>;

    /// Every rank makes one, for tokens of type `T`.
    fn open<T: Float>(space: &S, team: &mut Team) -> Result<Self>;

    /// Fails if the argument `name` is out of its reach.
    fn admit<E: Pod>(&self, name: &str, slice: &S::Slice<E>) -> Result<()>;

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
        team: &Team,
        routing: &mut Routing<S>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
    ) -> Result<()>;

    /// Starts a dispatch with the picks of an `earlier` one.
    fn retrace(
        &mut self,
        team: &Team,
        routing: &mut Routing<S>,
        earlier: &Routing<S>,
    ) -> Result<()>;

    /// Carries out the dispatch that has just been started.
    fn move_tokens<T: Float, R: Encoding<T>>(
        &mut self,
        team: &mut Team,
        routing: &mut Routing<S>,
        tokens: &S::Slice<T>,
        rows: &mut Rows<R, S>,
    ) -> Result<()>;

    /// The first half of `move_tokens`.
    fn send_tokens<T: Float, R: Encoding<T>>(
        &mut self,
        team: &Team,
        routing: &mut Routing<S>,
        tokens: &S::Slice<T>,
    ) -> Result<()>;

    /// The second half of `move_tokens`.
    fn receive_tokens<T: Float, R: Encoding<T>>(
        &mut self,
        team: &Team,
        routing: &mut Routing<S>,
        rows: &mut Rows<R, S>,
    ) -> Result<()>;

    /// Carries out a combine.
    fn move_results<T: Float>(
        &mut self,
        team: &Team,
        routing: &Routing<S>,
        results: &S::Slice<T>,
        output: &mut S::Slice<T>,
        weighted: bool,
    ) -> Result<()>;

    /// The first half of a weighted `move_results`.
    fn send_results<T: Float>(
        &mut self,
        team: &Team,
        routing: &Routing<S>,
        results: &S::Slice<T>,
    ) -> Result<()>;

    /// The second half of a weighted `move_results`.
    fn receive_results<T: Float>(
        &mut self,
        team: &Team,
        routing: &Routing<S>,
        output: &mut S::Slice<T>,
    ) -> Result<()>;
}
