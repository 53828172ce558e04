//! `tenon plan`: chooses an algorithm as a real call would, and builds, checks and models its
//! plans. It starts no ranks.

mod machine;
mod report;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tenon::{DType, Op};
use tenon_bootstrap::parse_size;
use tenon_plans::{
    Algorithm, AlgorithmExt, Cluster, Collective, Model, Numerics, Partials, Plan, PlanSpec,
    Workload,
};

use self::machine::{Machine, Transport};
use self::report::{Report, Simulation, spelling};
use crate::launch::{Layout, Nodes};

/// A check holds every rank's plan at once, which for a ring of this many is about 1 GB.
const MAX_CHECKED_RANKS: usize = 1024;

/// Shows how a collective would be carried out, without running it
#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to plan
    #[arg(value_parser = collectives())]
    collective: Collective,

    /// The number of ranks, up to 4096
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,

    /// The size of the largest buffer; K, M and G are powers of 1024
    #[arg(long, value_parser = parse_size, default_value = "1M")]
    bytes: usize,

    /// Put the ranks on K nodes, or on nodes of given sizes such as 3+1
    #[arg(long, visible_alias = "simulate-nodes", value_name = "K")]
    nodes: Option<Nodes>,

    /// What joins the ranks of one node
    #[arg(long, default_value = "shm", ignore_case = true)]
    transport: Transport,

    /// The algorithm to use, or auto
    #[arg(long, default_value = "auto")]
    algorithm: String,

    /// The root of a reduce, broadcast, gather or scatter
    #[arg(long, default_value_t = 0)]
    root: usize,

    /// The element type
    #[arg(long, default_value = "f32")]
    dtype: DType,

    /// The reduction
    #[arg(long, default_value = "sum")]
    op: Op,

    /// The type in which f16 and bf16 are accumulated, as in the setting of that name
    #[arg(long, default_value = "f32", value_parser = ["f32", "native"])]
    accumulate: String,

    /// Reduce in the order of the ranks, as the setting of that name does
    #[arg(long)]
    deterministic: bool,

    /// The ranks pass one buffer, rather than an input and an output
    #[arg(long)]
    in_place: bool,

    /// The ranks outnumber the CPUs
    #[arg(long)]
    crowded: bool,

    /// Verify the plans of all ranks, up to 1024 of them
    #[arg(long)]
    check: bool,

    /// Model the time of every algorithm that fits; nothing is measured
    #[arg(long)]
    simulate: bool,

    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    machine: Machine,
}

fn collectives() -> impl TypedValueParser<Value = Collective> {
    let all = || Collective::ALL.iter().copied();
    PossibleValuesParser::new(all().map(|collective| &*spelling(collective).leak()))
        .try_map(move |name| all().find(|&each| spelling(each) == name).ok_or("no such collective"))
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let &Args { collective, root, in_place, .. } = args;
    let cluster = cluster(args)?;
    let widens = args.accumulate == "f32";
    let numerics =
        Numerics::of(args.dtype, args.op, (args.bytes, args.ranks), widens, args.deterministic)?;
    let partials = if collective.reduces() { numerics.partials } else { Partials::Native };
    let workload = Workload {
        collective,
        bytes: if collective == Collective::Barrier { 0 } else { args.bytes },
        element_size: args.dtype.size(),
        uneven: false,
        ordered: numerics.ordered && collective.reduces(),
        partials,
    };
    let fitting: Vec<_> =
        Algorithm::ALL.iter().copied().filter(|each| each.fits(&workload, &cluster)).collect();
    let (algorithm, reason) = Algorithm::choose(&workload, &cluster, preferred(args, &fitting)?);
    let plan_spec = PlanSpec { collective, algorithm, root, in_place, partials };

    let checked_steps = args.check.then(|| check(plan_spec, &cluster)).transpose()?;
    let simulate = || {
        let model = args.machine.model(args.transport);
        let time = |&algorithm| {
            Ok((
                algorithm,
                model.time_us(&workload, PlanSpec { algorithm, ..plan_spec }, &cluster)?,
            ))
        };
        let mut times = fitting.iter().map(time).collect::<Result<Vec<_>>>()?;
        times.sort_by(|a, b| a.1.total_cmp(&b.1));
        anyhow::Ok(Simulation { model, times })
    };
    let simulation = args.simulate.then(simulate).transpose()?;

    let plan = Plan::new(plan_spec, &cluster, 0);
    let others = fitting.into_iter().filter(|&other| other != algorithm).collect();
    let report =
        Report { workload, plan_spec, cluster, reason, others, plan, checked_steps, simulation };
    if args.json {
        writeln!(io::stdout(), "{}", report.json())?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    Ok(ExitCode::SUCCESS)
}

fn cluster(args: &Args) -> Result<Cluster> {
    let &Args { collective, ranks, root, .. } = args;
    let most = Model::MAX_RANKS;
    ensure!((1..=most).contains(&ranks), "--ranks is {ranks}; give a number from 1 to {most}");
    ensure!(root < ranks, "--root is {root}, but there are {ranks} ranks, counted from 0");
    ensure!(
        root == 0 || collective.has_root(),
        "{} has no root; leave out --root",
        spelling(collective)
    );
    let layout = Layout::new(ranks.try_into()?, args.nodes.clone())?;
    let cluster = Cluster::new(layout.node_of_each_rank()).crowded(args.crowded);
    let shares_memory = args.transport == Transport::Shm && cluster.nodes().len() == 1;
    Ok(cluster.sharing_memory(shares_memory))
}

/// The algorithm that `--algorithm` names, if any. A real call falls back to another when that one
/// does not fit. Here it is an error, since the user asked to see this algorithm.
fn preferred(args: &Args, fitting: &[Algorithm]) -> Result<Option<Algorithm>> {
    if args.algorithm.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let algorithm = args.algorithm.parse()?;
    ensure!(
        fitting.contains(&algorithm),
        "{algorithm} does not fit this {}; choose from {}",
        spelling(args.collective),
        report::list(fitting)
    );
    Ok(Some(algorithm))
}

/// Verifies the plans of all ranks together, and returns how many steps they have.
fn check(plan_spec: PlanSpec, cluster: &Cluster) -> Result<usize> {
    let ranks = cluster.size();
    ensure!(
        ranks <= MAX_CHECKED_RANKS,
        "--check takes up to {MAX_CHECKED_RANKS} ranks, but --ranks is {ranks}"
    );
    let parts: Vec<_> =
        (0..ranks).map(|rank| (plan_spec, Plan::new(plan_spec, cluster, rank))).collect();
    tenon_plans::check(cluster, &parts).context("the plan is wrong, which is a bug in Tenon")?;
    Ok(parts.iter().map(|(_, plan)| plan.steps.len()).sum())
}
