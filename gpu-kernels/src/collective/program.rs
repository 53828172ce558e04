//! Turns a plan into the tables that `kernels/collective_plan.cuh` runs, and keeps them on the GPU.

use std::collections::{BTreeMap, HashMap};

use tenon_cpu_kernels::Form;
use tenon_plans::{Area, Partials, Plan, PlanSpec, Range, Step};
use tenon_transport_core::Result;

use super::parameters::{self, Flow, Location, Phase, Program, Run};
use super::rings::Rings;
use crate::{GpuBuffer, Stream, invalid};

/// `Action` of `collective_plan.cuh`.
#[derive(Clone, Copy)]
enum Action {
    Copy,
    Reduce,
    Finish,
    Fold,
    Merge,
    Transfer,
    ReceiveAndReduce,
}

/// One plan's tables. Its steps act on one block each.
#[derive(Default)]
struct Tables {
    phases: Vec<Phase>,
    flows: Vec<Flow>,
    steps: Vec<parameters::Step>,
    locations: Vec<Location>,
}

impl Tables {
    fn of(plan: &Plan) -> Result<Self> {
        let mut this = Self::default();
        // Nothing that a transfer touches may be used before the next join. So the copies and
        // reductions between two joins can all come before the transfers.
        for phase in plan.steps.split(|step| *step == Step::Join).filter(|it| !it.is_empty()) {
            let (mut local, mut flows) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
            for step in phase {
                let (flow, action, first, operands) = match step {
                    Step::Send { peer, from, .. } => {
                        (Some((true, *peer)), Action::Transfer, from, vec![])
                    }
                    Step::Recv { peer, into, .. } => {
                        (Some((false, *peer)), Action::Transfer, into, vec![])
                    }
                    Step::RecvReduce { peer, with, into, .. } => {
                        (Some((false, *peer)), Action::ReceiveAndReduce, into, vec![*with])
                    }
                    Step::Copy { from, into } => (None, Action::Copy, into, vec![*from]),
                    Step::Reduce { from, with, into } => {
                        (None, Action::Reduce, into, vec![*with, *from])
                    }
                    Step::Finish(range) => (None, Action::Finish, range, vec![*range]),
                    Step::Fold { operands, into } => (None, Action::Fold, into, operands.clone()),
                    Step::Merge { operands, into } => (None, Action::Merge, into, operands.clone()),
                    Step::Join | Step::Signal { .. } | Step::Wait { .. } => {
                        return Err(invalid("a GPU cannot run a plan that uses shared scratch"));
                    }
                };
                let steps = flow.map_or(&mut local, |flow| flows.entry(flow).or_default());
                steps.extend((0..first.len).map(|nth| this.step(action, first, &operands, nth)));
            }
            let (steps, first_flow) = (this.append(local), this.flows.len());
            for ((sends, peer), steps) in flows {
                let flow =
                    Flow { peer: peer as u32, sends: sends.into(), steps: this.append(steps) };
                this.flows.push(flow);
            }
            this.phases.push(Phase { steps, flows: run(first_flow, this.flows.len()) });
        }
        Ok(this)
    }

    /// The step for the block number `nth` of each range.
    fn step(
        &mut self,
        action: Action,
        first: &Range,
        operands: &[Range],
        nth: usize,
    ) -> parameters::Step {
        let locations = self.locations.len() as u32;
        self.locations.extend([first].into_iter().chain(operands).map(|range| locate(range, nth)));
        parameters::Step { action: action as u32, locations, operands: operands.len() as u32 }
    }

    fn append(&mut self, steps: Vec<parameters::Step>) -> Run {
        let first = self.steps.len();
        self.steps.extend(steps);
        run(first, self.steps.len())
    }
}

fn run(first: usize, end: usize) -> Run {
    Run { first: first as u32, count: (end - first) as u32 }
}

fn locate(range: &Range, nth: usize) -> Location {
    let area = match range.area {
        Area::Input => 0,
        Area::Output => 1,
        Area::Scratch | Area::Shared(_) => 2,
    };
    let (form, ranks) = match range.form {
        Form::Element => (0, 0),
        Form::Wide => (1, 0),
        Form::Packed(ranks) => (2, ranks),
    };
    let (cell, block) = (range.cell + nth * range.form.width(), range.block + nth);
    Location { area, cell: cell as u32, block: block as u32, form, ranks }
}

/// A plan on the GPU, and the memory that it works in.
#[derive(Clone, Copy)]
pub(super) struct Loaded {
    pub(super) program: Program,
    pub(super) scratch: u64,
    /// Room for the offsets of two buffers' blocks.
    pub(super) offsets: u64,
}

/// The plans that a group has run on its GPU. Nothing is freed before the group is, since a graph
/// may hold its address. A group has a few plans for each root.
#[derive(Default)]
pub(super) struct Programs {
    loaded: HashMap<PlanSpec, (Loaded, GpuBuffer<u32>)>,
    /// Each is at least twice as large as the one before.
    scratch: Vec<GpuBuffer<u8>>,
    offsets: Option<GpuBuffer<u64>>,
}

impl Programs {
    /// The plan for a call on `stream`. The first time, this allocates and copies it.
    pub(super) fn get(
        &mut self,
        (plan_spec, plan): (PlanSpec, &Plan),
        (rings, ranks): (&Rings, usize),
        stream: &Stream,
    ) -> Result<Loaded> {
        if let Some((loaded, _)) = self.loaded.get(&plan_spec) {
            return Ok(*loaded);
        }
        let PlanSpec { collective, algorithm, partials, .. } = plan_spec;
        stream.require_eager(&format!("the group's first such {collective} by {algorithm}"))?;
        let (gpu, tables) = (stream.gpu(), Tables::of(plan)?);
        let parts: [&[u32]; 4] = [
            bytemuck::cast_slice(&tables.phases),
            bytemuck::cast_slice(&tables.flows),
            bytemuck::cast_slice(&tables.steps),
            bytemuck::cast_slice(&tables.locations),
        ];
        // The caller's stream may be held up, and must not be waited for.
        let memory = gpu.stream()?.upload(&parts.concat())?;
        let start = |part: usize| {
            memory.address()
                + parts[..part].iter().map(|words| size_of_val(*words) as u64).sum::<u64>()
        };
        let program = Program {
            phases: start(0),
            flows: start(1),
            steps: start(2),
            locations: start(3),
            phase_count: tables.phases.len() as u32,
            scratch_cells: plan.scratch as u32,
        };
        let needed = rings.workers * plan.scratch * rings.widest(partials != Partials::Native);
        if self.scratch.last().map_or(0, |scratch| scratch.len()) < needed {
            self.scratch.push(GpuBuffer::allocate(gpu, needed.next_power_of_two())?);
        }
        let offsets = match &self.offsets {
            Some(offsets) => offsets,
            None => self.offsets.insert(GpuBuffer::allocate(gpu, 2 * (ranks + 1))?),
        };
        let scratch = self.scratch.last().map_or(0, |scratch| scratch.address());
        let loaded = Loaded { program, scratch, offsets: offsets.address() };
        self.loaded.insert(plan_spec, (loaded, memory));
        Ok(loaded)
    }
}
