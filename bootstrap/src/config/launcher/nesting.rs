//! Which launcher to believe when the variables of several are set.
//!
//! A process inherits the variables of every launcher above it, and only the innermost describes
//! its job. The ancestors of the process show the order where they can be seen. Otherwise only an
//! order that is usual is assumed, and any other disagreement is an error: a wrong guess could
//! leave every rank in a world of its own.

use tenon_transport_core::Error;

use super::{Environment, Launcher, invalid, printable};

/// Two launchers give different ranks or sizes, and either could be the inner one.
pub(in crate::config) struct Disagreement {
    pub error: Error,
    /// The one whose variables are the less likely to be left over. Through it, ranks can still
    /// find each other to pass on the error.
    pub likelier: Launcher,
}

pub(super) fn innermost(env: &Environment) -> Result<Option<Launcher>, Disagreement> {
    let mut present = Launcher::present(env);
    let Some(first) = present.next() else { return Ok(None) };
    let choose =
        |first, second| inner(first, second, env).ok_or_else(|| disagreement(first, second, env));
    present.try_fold(first, choose).map(Some)
}

/// The inner of two launchers, or `None` if that cannot be told. `first` comes before `second` in
/// [`Launcher::USUALLY_INNERMOST_FIRST`].
fn inner(first: Launcher, second: Launcher, env: &Environment) -> Option<Launcher> {
    let (size, other_size) = (first.size(env), second.size(env));
    // A launch of one process is only a shell or a wrapper, whether it is inside or outside.
    if other_size == Some(1) {
        return Some(first);
    }
    let shown = inner_by_ancestry(first, second, env);
    if shown == Some(second) {
        return shown;
    }
    let believed = match first {
        _ if (first.rank(env), size) == (second.rank(env), other_size) => true,
        // Images and scripts set RANK=0 WORLD_SIZE=1 as a default, at any depth.
        Launcher::Plain if size == Some(1) => false,
        // Whatever runs inside each of several processes makes the world larger.
        Launcher::Plain => shown.is_some() || size > other_size,
        Launcher::Torchrun | Launcher::TenonRun => true,
        _ => shown.is_some() || second == Launcher::Srun,
    };
    believed.then_some(first)
}

/// The inner of two launchers, as the process's ancestors show it. The nearest ancestor that has
/// the variables of only one launcher runs inside that one and outside the other, so the other is
/// the inner.
fn inner_by_ancestry(first: Launcher, second: Launcher, env: &Environment) -> Option<Launcher> {
    for (depth, process) in env.ancestry().iter().enumerate() {
        let inherits = |launcher: Launcher| {
            let (rank, size) = launcher.variables();
            let mut names =
                [rank, size].into_iter().chain(launcher.name_variables().iter().copied());
            names.all(|name| process.variables.get(name) == env.get(name))
        };
        match (inherits(first), inherits(second)) {
            (true, true) => {}
            (true, false) => return Some(second),
            (false, true) => return Some(first),
            // Slurm's daemon gives a task the variables that srun itself had. If the task has a
            // launcher's from its start, that launcher ran srun. A script, however, may have set
            // RANK within the task, and then replaced itself with the program.
            (false, false) => {
                let started_by_srun = depth > 0 && process.name == "slurmstepd";
                let is_inner = second == Launcher::Srun && first != Launcher::Plain;
                return (started_by_srun && is_inner).then_some(second);
            }
        }
    }
    None
}

fn disagreement(first: Launcher, second: Launcher, env: &Environment) -> Disagreement {
    let show = |launcher: Launcher| {
        let (rank, size) = launcher.variables();
        let pair = |name| Some(format!("{name}={}", printable(env.get(name)?)));
        [rank, size].into_iter().filter_map(pair).collect::<Vec<_>>().join(" ")
    };
    let (rank, size) = first.variables();
    let error = invalid(format!(
        "two launchers disagree, and it cannot be told which started this process: one set {}, \
         and the other {}; if the first is left over, unset {rank} and {size}, or else give the \
         right values as TENON_RANK and TENON_SIZE",
        show(first),
        show(second)
    ));
    Disagreement { error, likelier: second }
}
