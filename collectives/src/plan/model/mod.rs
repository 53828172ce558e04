//! Estimates how long a collective takes from its plans and a few figures about the machine.
//!
//! One segment is simulated, with every block at the mean size. Each further segment adds the time
//! that one takes of whichever is scarcest: a rank's CPU, a node's link, or the executor's lanes.

mod script;
#[cfg(test)]
mod tests;
mod timeline;

use tenon_transport_core::{Error, ErrorKind, Result};

use self::script::Script;
use super::{Cluster, Demand, Plan, Recipe};

/// The costs of a message between two ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// The CPU time that it takes at each end, in microseconds.
    pub overhead_us: f64,
    /// The time from its last byte's leaving to its arrival, in microseconds.
    pub latency_us: f64,
    /// The rate in each direction, in 10⁹ bytes a second.
    pub bandwidth_gb_s: f64,
}

/// A machine, as far as the time of a plan depends on it.
///
/// ```
/// use tenon_collectives::plan::{Algorithm, Cluster, Collective, Demand, Link, Model};
/// use tenon_collectives::plan::{Partials, Recipe};
///
/// let link = Link { overhead_us: 0.0, latency_us: 5.0, bandwidth_gb_s: 10.0 };
/// let model = Model { local: link, network: link, reduce_gb_s: 10.0, copy_gb_s: 10.0 };
/// let (collective, algorithm) = (Collective::Barrier, Algorithm::RecursiveDoubling);
/// let (uneven, ordered, partials) = (false, false, Partials::Native);
/// let demand = Demand { collective, bytes: 0, element_size: 1, uneven, ordered, partials };
/// let recipe = Recipe { collective, algorithm, root: 0, in_place: true, partials };
/// assert_eq!(model.time_us(&demand, recipe, &Cluster::new(0..8))?, 3.0 * 5.0);
/// # Ok::<(), tenon_transport_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Model {
    /// Within a node. Each rank has this bandwidth to itself.
    pub local: Link,
    /// Between nodes. The ranks of a node share this bandwidth.
    pub network: Link,
    /// The rate at which a rank reduces one operand into another, in 10⁹ bytes a second.
    pub reduce_gb_s: f64,
    /// The rate at which a rank copies, likewise.
    pub copy_gb_s: f64,
}

impl Model {
    /// The most ranks that can be modelled. The work grows as their square.
    pub const MAX_RANKS: usize = 4096;

    /// The microseconds from all ranks' making the call together until the last one returns.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if a time is negative, a rate is not above zero, the cluster
    /// is too large, or the recipe does not fit the demand and the cluster.
    pub fn time_us(&self, demand: &Demand, recipe: Recipe, cluster: &Cluster) -> Result<f64> {
        self.validate(demand, recipe, cluster)?;
        let first = Plan::new(recipe, cluster, 0);
        let segments = first.segments(demand, recipe.algorithm) as f64;
        let block_bytes = demand.bytes as f64 / segments / first.blocks as f64;
        let segment = timeline::run(self, &Script::new(recipe, cluster), block_bytes);
        Ok(segment.span + (segments - 1.0) * segment.interval)
    }

    fn validate(&self, demand: &Demand, recipe: Recipe, cluster: &Cluster) -> Result<()> {
        let &Self { local, network, reduce_gb_s, copy_gb_s } = self;
        let times = [local.overhead_us, local.latency_us, network.overhead_us, network.latency_us];
        let rates = [local.bandwidth_gb_s, network.bandwidth_gb_s, reduce_gb_s, copy_gb_s];
        let (Recipe { collective, algorithm, root, .. }, size) = (recipe, cluster.size());
        let message = if let Some(time) = times.iter().find(|time| !(0.0..1e12).contains(*time)) {
            format!("the model has a time of {time} µs; give one from 0 to 1e12")
        } else if let Some(rate) = rates.iter().find(|rate| !(1e-12..1e12).contains(*rate)) {
            format!("the model has a rate of {rate} GB/s; give one from 1e-12 to 1e12")
        } else if !(1..=Self::MAX_RANKS).contains(&size) {
            format!("the model takes 1 to {} ranks, not {size}", Self::MAX_RANKS)
        } else if root >= size {
            format!("the root is {root}, but there are {size} ranks, counted from 0")
        } else if (collective, recipe.partials) != (demand.collective, demand.partials)
            || !algorithm.fits(demand, cluster)
        {
            format!("{collective} by {algorithm} does not fit this call; see Algorithm::fits")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }
}
