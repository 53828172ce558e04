//! What `tenon plan` found, as text or as JSON.

use std::fmt;

use serde_json::{Value, json};
use tenon_plans::{Algorithm, Cluster, Collective, Link, Model, Plan, PlanSpec, Workload};

/// How many of rank 0's steps are listed.
const SHOWN_STEPS: usize = 16;

pub(super) struct Report {
    pub(super) workload: Workload,
    pub(super) plan_spec: PlanSpec,
    pub(super) cluster: Cluster,
    /// Why the algorithm was chosen.
    pub(super) reason: &'static str,
    /// The other algorithms that fit.
    pub(super) others: Vec<Algorithm>,
    /// Rank 0's plan.
    pub(super) plan: Plan,
    /// How many steps `--check` verified, over all ranks.
    pub(super) checked_steps: Option<usize>,
    pub(super) simulation: Option<Simulation>,
}

pub(super) struct Simulation {
    pub(super) model: Model,
    /// Microseconds for each algorithm, from the fastest.
    pub(super) times: Vec<(Algorithm, f64)>,
}

/// A collective's name on the command line.
pub(super) fn spelling(collective: Collective) -> String {
    collective.name().replace('_', "-")
}

pub(super) fn list(algorithms: &[Algorithm]) -> String {
    let names: Vec<_> = algorithms.iter().map(|algorithm| algorithm.name()).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Report {
    fn segments(&self) -> usize {
        self.plan.segments(&self.workload, self.plan_spec.algorithm)
    }

    pub(super) fn json(&self) -> Value {
        let Self { workload, plan_spec, cluster, plan, .. } = self;
        let first_steps = plan.steps.iter().take(SHOWN_STEPS).map(ToString::to_string);
        json!({
            "collective": spelling(plan_spec.collective),
            "ranks": cluster.size(),
            "nodes": cluster.nodes().len(),
            "bytes": workload.bytes,
            "root": plan_spec.collective.has_root().then_some(plan_spec.root),
            "algorithm": plan_spec.algorithm.name(),
            "reason": self.reason,
            "also_fit": self.others.iter().map(|other| other.name()).collect::<Value>(),
            "segments": self.segments(),
            "blocks": plan.blocks,
            "steps": plan.steps.len(),
            "first_steps": first_steps.collect::<Value>(),
            "checked_steps": self.checked_steps,
            "model": self.simulation.as_ref().map(Simulation::json),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workload, plan_spec, cluster, plan, .. } = self;
        let (name, bytes) = (spelling(plan_spec.collective), counted(workload.bytes, "byte"));
        let (ranks, nodes) =
            (counted(cluster.size(), "rank"), counted(cluster.nodes().len(), "node"));
        write!(f, "{name} of {bytes}: {ranks} on {nodes}")?;
        if plan_spec.collective.has_root() {
            write!(f, ", root {}", plan_spec.root)?;
        }
        writeln!(f, "\nalgorithm  {}, because {}", plan_spec.algorithm, self.reason)?;
        writeln!(f, "also fit   {}", list(&self.others))?;
        writeln!(f, "segments   {}, each of {}", self.segments(), counted(plan.blocks, "block"))?;
        if let Some(steps) = self.checked_steps {
            writeln!(f, "check      passed: {} on {ranks}", counted(steps, "step"))?;
        }

        writeln!(f, "\nRank 0 takes {} in each segment", counted(plan.steps.len(), "step"))?;
        for (index, step) in plan.steps.iter().enumerate().take(SHOWN_STEPS) {
            writeln!(f, "{index:>4}  {step}")?;
        }
        if plan.steps.len() > SHOWN_STEPS {
            writeln!(f, "      and {} more", plan.steps.len() - SHOWN_STEPS)?;
        }
        self.simulation.iter().try_for_each(|simulation| simulation.write(f, plan_spec.algorithm))
    }
}

impl Simulation {
    fn json(&self) -> Value {
        let Model { local, network, reduce_gb_s, copy_gb_s } = self.model;
        let link = |link: Link| {
            json!({
                "overhead_us": link.overhead_us,
                "latency_us": link.latency_us,
                "bandwidth_gb_s": link.bandwidth_gb_s,
            })
        };
        let times = self.times.iter().map(|&(algorithm, time)| (algorithm.name(), time));
        json!({
            "local": link(local),
            "network": link(network),
            "reduce_gb_s": reduce_gb_s,
            "copy_gb_s": copy_gb_s,
            "modelled_time_us": times.collect::<Value>(),
        })
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, chosen: Algorithm) -> fmt::Result {
        let Model { local, network, reduce_gb_s, copy_gb_s } = self.model;
        writeln!(f, "\nTimes from a model, not a measurement")?;
        for &(algorithm, time) in &self.times {
            let mark = if algorithm == chosen { "  (chosen)" } else { "" };
            writeln!(f, "  {algorithm:<18} {time:>14.2} µs{mark}")?;
        }
        writeln!(f, "It assumes")?;
        for (place, link) in [("within a node", local), ("between nodes", network)] {
            let Link { overhead_us, latency_us, bandwidth_gb_s } = link;
            writeln!(
                f,
                "  {place}: overhead {overhead_us} µs, latency {latency_us} µs, {bandwidth_gb_s} GB/s"
            )?;
        }
        writeln!(f, "  reducing at {reduce_gb_s} GB/s and copying at {copy_gb_s} GB/s")
    }
}
