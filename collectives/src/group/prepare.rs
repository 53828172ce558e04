//! Turns an operation into work for the engine: checks it, and chooses its plan.

use std::sync::Arc;

use tenon_cpu_kernels::Op;
use tenon_engine::{Call, Work};
use tenon_plans::{
    Algorithm, AlgorithmExt, Collective, Numerics, Partials, Plan, PlanSpec, Workload,
};
use tenon_transport_core::Result;

use super::shape;
use super::shape::{Ranks, check_rank};
use crate::Group;
use crate::descriptor::{self, CallKind};
use crate::error::invalid;
use crate::executor::{Layout, Run, Span, Transfer};
use crate::operation::{Action, Source, Spec, View};
use crate::reduction::{Kernel, ReduceOp};

/// The most plans that a group keeps. Only a large group that uses many roots has more.
const CACHED_PLANS: usize = 256;

/// All that decides how a collective of even blocks is carried out. Programs repeat their calls,
/// and one with the same signature as the last needs no checking or planning.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Signature {
    root: usize,
    element_size: usize,
    input: Option<usize>,
    output: usize,
    collective: Collective,
    dtype: u8,
    op: Option<Op>,
    preferred: Option<Algorithm>,
}

/// A collective that has been checked.
pub(super) struct Analysis {
    pub(super) call: Call,
    pub(super) workload: Workload,
    pub(super) root: usize,
    pub(super) layout: Layout,
    pub(super) kernel: Kernel,
}

/// The name by which errors know a call.
pub(super) fn name_of(action: Action) -> &'static str {
    match action {
        Action::Collective { collective, .. } => collective.name(),
        Action::Message { to: Some(_), .. } => "send",
        Action::Message { .. } => "recv",
    }
}

impl Group {
    /// Checks an operation, and makes the task that carries it out. A bad argument fails the group,
    /// since the other ranks would otherwise wait for this one until their timeout.
    #[inline(always)]
    pub(super) fn prepare(&mut self, spec: &Spec, view: View) -> Result<Work> {
        if spec.streams.is_some() {
            return self.prepare_on_device(spec, view);
        }
        let work = match spec.action {
            Action::Collective { collective, root } => {
                self.collective(collective, root, spec, view)
            }
            Action::Message { to, from } => self.message(to, from, spec, view),
        };
        let is_collective = matches!(spec.action, Action::Collective { .. });
        work.map_err(|error| self.communicator.refuse(name_of(spec.action), is_collective, error))
    }

    #[inline(always)]
    fn collective(
        &mut self,
        collective: Collective,
        root: usize,
        spec: &Spec,
        view: View,
    ) -> Result<Work> {
        let signature = self.signature(collective, root, spec, view);
        if let Some((last, call)) = &self.repeatable
            && signature.as_ref() == Some(last)
            && let Some(mut run) = self.spare_run.take()
        {
            run.layout.rebase(view.input.unwrap_or_default(), view.output);
            run.rewind()?;
            return Ok(Work { call: *call, collective: true, task: run });
        }
        self.repeatable = None;
        let work = self.plan_anew(collective, root, spec, view)?;
        self.repeatable = signature.map(|signature| (signature, work.call));
        Ok(work)
    }

    /// The signature of a call, or `None` if it has options that a signature does not record.
    #[inline]
    fn signature(
        &self,
        collective: Collective,
        root: usize,
        spec: &Spec,
        view: View,
    ) -> Option<Signature> {
        let Spec {
            element_size,
            dtype,
            tag: None,
            counts: None,
            input_counts: None,
            described_as: None,
            ..
        } = *spec
        else {
            return None;
        };
        let op = match spec.reduce_op {
            None => None,
            Some(ReduceOp::BuiltIn(_, op)) => Some(op),
            Some(ReduceOp::Custom(_)) => return None,
        };
        let (input, output, preferred) =
            (view.input.map(Span::len), view.output.len(), self.preferred);
        Some(Signature { root, element_size, input, output, collective, dtype, op, preferred })
    }

    /// Checks a collective, and works out all about it that does not depend on its algorithm.
    #[inline]
    pub(super) fn analyse(
        &self,
        collective: Collective,
        root: usize,
        spec: &Spec,
        view: View,
    ) -> Result<Analysis> {
        let ranks = Ranks { rank: self.rank(), size: self.size(), root };
        check_rank("root", root, ranks.size)?;
        if spec.tag.is_some() {
            return Err(invalid("a collective takes no `tag`; use a duplicate of the group"));
        }
        shape::check_whole_elements(spec, view)?;
        let shape = shape::of(collective, spec, view, ranks)?;
        let (kernel, op, ordered, partials) = self.kernel(spec.reduce_op.as_ref(), shape.bytes)?;
        let (bytes, element_size, uneven) =
            (shape.bytes, spec.element_size, shape.counts_hash != 0);
        let workload = Workload { collective, bytes, element_size, uneven, ordered, partials };
        let call = Call {
            count: shape.count as u64,
            root: root as u32,
            counts_hash: shape.counts_hash,
            kind: collective as u8,
            op,
            algorithm: descriptor::preference(self.preferred),
            ..typed(spec)
        };
        Ok(Analysis { call, workload, root, layout: shape.layout, kernel })
    }

    /// The slow path, for a call that differs from the last: checks it, and chooses its algorithm.
    #[inline(never)]
    fn plan_anew(
        &mut self,
        collective: Collective,
        root: usize,
        spec: &Spec,
        view: View,
    ) -> Result<Work> {
        let Analysis { call, workload, layout, kernel, .. } =
            self.analyse(collective, root, spec, view)?;
        let (algorithm, reason) = Algorithm::choose(&workload, &self.cluster, self.preferred);
        self.last = Some(algorithm);
        let (in_place, partials) = (view.input.is_none(), workload.partials);
        let plan_spec = PlanSpec { collective, algorithm, root, in_place, partials };
        let mut run = match self.spare_run.take() {
            Some(run) if run.plan_spec == plan_spec => run,
            spare => self.replan(spare, plan_spec, workload.bytes, reason),
        };
        (run.layout, run.kernel) = (layout, kernel);
        run.layout.cut(
            &workload,
            algorithm,
            &run.plan,
            self.communicator.settings().segment_size(),
        );
        run.rewind()?;
        let call =
            spec.described_as.map_or(call, |outer| Call { algorithm: call.algorithm, ..outer });
        Ok(Work { call, collective: true, task: run })
    }

    /// A task with the plan for `plan_spec`. It reuses `spare`, and so its scratch memory.
    fn replan(
        &mut self,
        spare: Option<Box<Run>>,
        plan_spec: PlanSpec,
        bytes: usize,
        reason: &str,
    ) -> Box<Run> {
        let plan = self.plan(plan_spec, bytes, reason);
        let Some(mut run) = spare else {
            return Box::new(Run::new(plan_spec, plan, self.cluster.size()));
        };
        (run.plan_spec, run.plan) = (plan_spec, plan);
        run
    }

    /// The cached plan for `plan_spec`. `bytes` and `reason` are logged when it is first made.
    pub(super) fn plan(&mut self, plan_spec: PlanSpec, bytes: usize, reason: &str) -> Arc<Plan> {
        if self.plans.len() == CACHED_PLANS {
            self.plans.clear();
        }
        let plan = self.plans.entry(plan_spec).or_insert_with(|| {
            tracing::info!(
                "{} of {bytes} bytes uses {} because {reason}",
                plan_spec.collective,
                plan_spec.algorithm
            );
            Arc::new(Plan::new(plan_spec, &self.cluster, self.communicator.rank()))
        });
        plan.clone()
    }

    /// The kernel for a reduction, its code in the descriptor, whether it must see all operands in
    /// order, and how it keeps partial results.
    #[inline]
    fn kernel(
        &self,
        reduce_op: Option<&ReduceOp>,
        bytes: usize,
    ) -> Result<(Kernel, u8, bool, Partials)> {
        match reduce_op {
            None => Ok((Kernel::None, 0, false, Partials::Native)),
            Some(ReduceOp::Custom(function)) => {
                Ok((Kernel::Custom(function.clone()), descriptor::OTHER, true, Partials::Native))
            }
            Some(&ReduceOp::BuiltIn(dtype, op)) => {
                let settings = self.communicator.settings();
                let (widens, deterministic) = (settings.accumulate_f32(), settings.deterministic());
                let Numerics { reducer, ordered, partials } =
                    Numerics::of(dtype, op, (bytes, self.size()), widens, deterministic)
                        .map_err(|error| invalid(format!("`op`: {error}")))?;
                Ok((Kernel::BuiltIn(reducer), op as u8, ordered, partials))
            }
        }
    }

    /// Checks a send or a receive. Returns its descriptor, and the rank that it receives from, if it
    /// does, which is `None` for any.
    #[inline]
    pub(super) fn analyse_message(
        &self,
        to: Option<usize>,
        from: Option<Source>,
        spec: &Spec,
        view: View,
    ) -> Result<(Call, Option<Option<usize>>)> {
        if spec.counts.is_some() || spec.input_counts.is_some() {
            return Err(invalid("a send or receive takes no `counts`; pass a shorter slice"));
        }
        if to.is_some() != view.input.is_some() {
            return Err(invalid("a receive takes no `input`; use send_recv"));
        }
        shape::check_whole_elements(spec, view)?;
        let from = from.map(Source::rank);
        to.map(|to| check_rank("to", to, self.size())).transpose()?;
        from.flatten().map(|from| check_rank("from", from, self.size())).transpose()?;
        Ok((Call { kind: CallKind::Message as u8, ..typed(spec) }, from))
    }

    fn message(
        &mut self,
        to: Option<usize>,
        from: Option<Source>,
        spec: &Spec,
        view: View,
    ) -> Result<Work> {
        let (call, from) = self.analyse_message(to, from, spec, view)?;
        let spare = self.spare_transfer.take();
        let mut task =
            spare.unwrap_or_else(|| Box::new(Transfer::new(self.communicator.members().clone())));
        (task.send, task.receive) = (to.zip(view.input), from.map(|from| (from, view.output)));
        (task.tag, task.element_size) = (spec.tag.unwrap_or(0), spec.element_size);
        (task.posted, task.received, task.resize) = (false, None, spec.resize);
        Ok(Work { call, collective: false, task })
    }
}

/// A descriptor with only the element type filled in.
fn typed(spec: &Spec) -> Call {
    Call { element_size: spec.element_size as u32, dtype: spec.dtype, ..Call::default() }
}
