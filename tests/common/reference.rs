//! Random calls of every collective, checked against a plain sequential program.

#[path = "../../tools/soak/src/kind.rs"]
mod kind;

use std::ops::DerefMut;

use fastrand::Rng;
use kind::Kind::{self, *};
use tenon::{Algorithm, Group, Input, Op, Output};

/// Pipelines of many segments and frames, out of a few hundred bytes.
pub(crate) const TINY: &str = "segment_size=64 frame_size=40 eager_limit=24";

/// Somewhere that buffers can lie.
pub(crate) trait Place: Copy {
    /// Runs `case` on copies of the buffers that lie there, and returns what became of `buffer`.
    fn call(
        self,
        world: &mut Group,
        case: &Case,
        buffer: Vec<u32>,
        input: Option<Vec<u32>>,
    ) -> tenon::Result<Vec<u32>>;
}

impl Place for Memory {
    fn call(
        self,
        world: &mut Group,
        case: &Case,
        buffer: Vec<u32>,
        input: Option<Vec<u32>>,
    ) -> tenon::Result<Vec<u32>> {
        let (mut buffer, input) =
            (self.hold(world, buffer), input.map(|input| self.hold(world, input)));
        case.run(world, &mut buffer[..], input.as_ref().map(|input| &input[..]))?;
        Ok(buffer.to_vec())
    }
}

/// Whose memory the buffers of a call are.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Memory {
    Plain,
    /// From [`Group::alloc`].
    Allocated,
}

impl Memory {
    pub(crate) fn hold(self, world: &Group, values: Vec<u32>) -> Box<dyn DerefMut<Target = [u32]>> {
        match self {
            Self::Plain => Box::new(values),
            Self::Allocated => {
                let mut allocation = world.alloc(values.len()).unwrap();
                allocation.copy_from_slice(&values);
                Box::new(allocation)
            }
        }
    }
}

const KINDS: [Kind; 8] =
    [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, Gather, Scatter, AllToAll];

/// One call, as all ranks draw it from the same seed.
#[derive(Debug)]
pub(crate) struct Case {
    kind: Kind,
    op: Op,
    root: usize,
    uneven: bool,
    /// `counts[from][to]`. Only an all-to-all has rows that differ.
    counts: Vec<Vec<usize>>,
    in_place: Vec<bool>,
    seed: u64,
}

impl Case {
    fn draw(rng: &mut Rng, kind: Kind, size: usize, most: usize) -> Self {
        let has_blocks = kind.has_blocks();
        let uneven = has_blocks && rng.bool();
        let count = |rng: &mut Rng| {
            [0, 1, rng.usize(..20), rng.usize(..most), rng.usize(..most)][rng.usize(..5)]
        };
        let even = count(rng);
        let row = |rng: &mut Rng| -> Vec<_> {
            (0..if has_blocks { size } else { 1 })
                .map(|_| if uneven { count(rng) } else { even })
                .collect()
        };
        let counts = if kind == AllToAll {
            (0..size).map(|_| row(rng)).collect()
        } else {
            vec![row(rng); size]
        };
        let in_place = (0..size).map(|_| rng.bool() && !(uneven && kind == AllToAll)).collect();
        let op = [Op::Sum, Op::Sum, Op::Max, Op::Product, Op::BitXor, Op::Average][rng.usize(..6)];
        Self { kind, op, root: rng.usize(..size), uneven, counts, in_place, seed: rng.u64(..) }
    }

    /// Block `block` as `rank` starts with it.
    fn block(&self, rank: usize, block: usize) -> Vec<u32> {
        let mut rng = Rng::with_seed(self.seed ^ (rank << 16 | block) as u64);
        (0..self.counts[rank][block]).map(|_| rng.u32(..)).collect()
    }

    fn reduced(&self, block: usize) -> Vec<u32> {
        let size = self.counts.len();
        let combine = |(a, b): (u64, u64)| match self.op {
            Op::Max => a.max(b),
            Op::Product => a.wrapping_mul(b),
            Op::BitXor => a ^ b,
            _ => a + b,
        };
        let wide = (0..size)
            .map(|rank| self.block(rank, block).into_iter().map(u64::from).collect::<Vec<_>>());
        let total = wide.reduce(|a, b| a.into_iter().zip(b).map(combine).collect()).unwrap();
        total
            .into_iter()
            .map(|x| if self.op == Op::Average { x / size as u64 } else { x } as u32)
            .collect()
    }

    /// The blocks that `me` starts with, and those that it must end with.
    fn blocks(&self, me: usize) -> [Vec<Option<Vec<u32>>>; 2] {
        let (root, blocks) = (self.root, 0..self.counts[me].len());
        let given = blocks.clone().map(|block| match self.kind {
            AllGather | Gather if block != me => None,
            Broadcast | Scatter if me != root => None,
            _ => Some(self.block(me, block)),
        });
        let due = blocks.map(|block| match self.kind {
            Reduce | Gather if me != root => None,
            ReduceScatter | Scatter if block != me => None,
            AllReduce | Reduce | ReduceScatter => Some(self.reduced(block)),
            Broadcast | Scatter => Some(self.block(root, block)),
            AllGather | Gather => Some(self.block(block, block)),
            AllToAll => Some(self.block(block, me)),
        });
        [given.collect(), due.collect()]
    }

    /// Makes the call.
    pub(crate) fn run(
        &self,
        world: &mut Group,
        buffer: impl Output<u32>,
        input: Option<impl Input<u32>>,
    ) -> tenon::Result<()> {
        self.make(world, false, buffer, input)
    }

    /// Makes the call, by `enqueue` or else by `run`.
    pub(crate) fn make(
        &self,
        world: &mut Group,
        enqueues: bool,
        buffer: impl Output<u32>,
        input: Option<impl Input<u32>>,
    ) -> tenon::Result<()> {
        let me = world.rank();
        let mut operation = self.kind.on(buffer, self.op, self.root);
        if self.uneven && self.kind == AllToAll {
            let column: Vec<_> = self.counts.iter().map(|row| row[me]).collect();
            operation = operation.counts(&column).input_counts(&self.counts[me]);
        } else if self.uneven {
            operation = operation.counts(&self.counts[me]);
        }
        match input {
            None if enqueues => world.enqueue(operation),
            Some(input) if enqueues => world.enqueue(operation.input(input)),
            None => world.run(operation).map(drop),
            Some(input) => world.run(operation.input(input)).map(drop),
        }
    }

    fn check(&self, world: &mut Group, memory: impl Place) {
        let me = world.rank();
        let [given, due] = self.blocks(me);
        let blank = |block: &Vec<u32>| vec![0xdead_beef; block.len()];
        let (mut buffer, mut expected) = (Vec::new(), Vec::<u32>::new());
        for (given, due) in given.iter().zip(&due) {
            let given = given.clone().filter(|_| self.in_place[me]);
            buffer.extend(given.clone().or(due.as_ref().map(blank)).unwrap_or_default());
            expected.extend(due.clone().or(given).unwrap_or_default());
        }
        let input = (!self.in_place[me]).then(|| given.into_iter().flatten().flatten().collect());
        let buffer = memory.call(world, self, buffer, input);
        let buffer = buffer.unwrap_or_else(|error| panic!("{error}, in {self:?}"));
        assert!(
            buffer == expected,
            "rank {me} is wrong by {:?}, in {self:?}",
            world.last_algorithm()
        );
    }
}

/// Makes each kind of call `rounds` times by every algorithm, with blocks of under `most` elements.
pub(crate) fn check_everything(mut world: Group, seed: u64, most: usize, rounds: usize) {
    check_in(Memory::Plain, &mut world, seed, most, rounds);
}

/// Like [`check_everything`], on buffers in `memory`.
pub(crate) fn check_in(
    memory: impl Place,
    world: &mut Group,
    seed: u64,
    most: usize,
    rounds: usize,
) {
    let mut rng = Rng::with_seed(seed);
    for algorithm in Algorithm::ALL.iter().copied().map(Some).chain([None]) {
        world.set_algorithm(algorithm);
        for kind in KINDS.repeat(rounds) {
            let mut case = Case::draw(&mut rng, kind, world.size(), most);
            case.check(world, memory);
            // A call that repeats the last takes a shorter path.
            if rng.bool() {
                case.seed = rng.u64(..);
                case.check(world, memory);
            }
        }
        world.barrier().unwrap();
    }
}

/// Makes each kind of call once, with even or uneven blocks that come to about `total` elements.
pub(crate) fn check_each_kind(memory: impl Place, world: &mut Group, seed: u64, total: usize) {
    let mut rng = Rng::with_seed(seed);
    for kind in KINDS {
        let mut case = Case::draw(&mut rng, kind, world.size(), 20);
        // The drawn counts are small, and only make the blocks differ.
        for row in &mut case.counts {
            let share = total / row.len();
            row.iter_mut().for_each(|count| *count += share);
        }
        case.check(world, memory);
    }
}
