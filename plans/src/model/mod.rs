//! Estimates how long a collective takes from its plans and a few figures about the machine.
//!
//! One segment is simulated, with every block at the mean size. Each further segment adds the time
//! that one takes of whichever is scarcest: a rank's CPU, a node's link, or the pipeline's depth.

mod schedule;
#[cfg(test)]
mod tests;
mod timeline;

use tenon_transport_core::{Error, ErrorKind, Result};

use self::schedule::Schedule;
use super::{Cluster, Plan, PlanSpec, Workload};
use crate::AlgorithmExt;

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
    /// is too large, or the plan spec does not fit the workload and the cluster.
    pub fn time_us(
        &self,
        workload: &Workload,
        plan_spec: PlanSpec,
        cluster: &Cluster,
    ) -> Result<f64> {
        self.validate(workload, plan_spec, cluster)?;
        let first = Plan::new(plan_spec, cluster, 0);
        let segments = first.segments(workload, plan_spec.algorithm) as f64;
        let block_bytes = workload.bytes as f64 / segments / first.blocks as f64;
        let segment = timeline::run(self, &Schedule::new(plan_spec, cluster), block_bytes);
        Ok(segment.span + (segments - 1.0) * segment.interval)
    }

    fn validate(&self, workload: &Workload, plan_spec: PlanSpec, cluster: &Cluster) -> Result<()> {
        let &Self { local, network, reduce_gb_s, copy_gb_s } = self;
        let times = [local.overhead_us, local.latency_us, network.overhead_us, network.latency_us];
        let rates = [local.bandwidth_gb_s, network.bandwidth_gb_s, reduce_gb_s, copy_gb_s];
        let (PlanSpec { collective, algorithm, root, .. }, size) = (plan_spec, cluster.size());
        let message = if let Some(time) = times.iter().find(|time| !(0.0..1e12).contains(*time)) {
            format!("the model has a time of {time} µs; give one from 0 to 1e12")
        } else if let Some(rate) = rates.iter().find(|rate| !(1e-12..1e12).contains(*rate)) {
            format!("the model has a rate of {rate} GB/s; give one from 1e-12 to 1e12")
        } else if !(1..=Self::MAX_RANKS).contains(&size) {
            format!("the model takes 1 to {} ranks, not {size}", Self::MAX_RANKS)
        } else if root >= size {
            format!("the root is {root}, but there are {size} ranks, counted from 0")
        } else if (collective, plan_spec.partials) != (workload.collective, workload.partials)
            || !algorithm.fits(workload, cluster)
        {
            format!("{collective} by {algorithm} does not fit this call; see AlgorithmExt::fits")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }
}
