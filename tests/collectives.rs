//! Every collective, by every algorithm, gives what a plain sequential program gives.

mod common;

use common::{WIRES, with, world_of};
use fastrand::Rng;
use tenon::{Algorithm, Config, Group, Op, Operation};
use tenon_transport_core::testkit::{self, Injected, Network};

/// Pipelines of many segments and frames, out of a few hundred bytes.
const TINY: &str = "segment_size=64 frame_size=40 eager_limit=24";
const PROFILES: [&str; 3] = ["", TINY, "eager_limit=0 segment_size=1K"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
}

use Kind::*;

const KINDS: [Kind; 8] =
    [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, Gather, Scatter, AllToAll];

/// One call, as all ranks draw it from the same seed.
#[derive(Debug)]
struct Case {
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
        let has_blocks = !matches!(kind, AllReduce | Reduce | Broadcast);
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

    fn check(&self, world: &mut Group) {
        let me = world.rank();
        let [given, due] = self.blocks(me);
        let blank = |block: &Vec<u32>| vec![0xdead_beef; block.len()];
        let (mut buffer, mut expected) = (Vec::new(), Vec::<u32>::new());
        for (given, due) in given.iter().zip(&due) {
            let given = given.clone().filter(|_| self.in_place[me]);
            buffer.extend(given.clone().or(due.as_ref().map(blank)).unwrap_or_default());
            expected.extend(due.clone().or(given).unwrap_or_default());
        }
        let mut operation = match self.kind {
            AllReduce => Operation::all_reduce(&mut buffer, self.op),
            Reduce => Operation::reduce(&mut buffer, self.op, self.root),
            Broadcast => Operation::broadcast(&mut buffer, self.root),
            AllGather => Operation::all_gather(&mut buffer),
            ReduceScatter => Operation::reduce_scatter(&mut buffer, self.op),
            Gather => Operation::gather(&mut buffer, self.root),
            Scatter => Operation::scatter(&mut buffer, self.root),
            AllToAll => Operation::all_to_all(&mut buffer),
        };
        if self.uneven && self.kind == AllToAll {
            let column: Vec<_> = self.counts.iter().map(|row| row[me]).collect();
            operation = operation.counts(&column).input_counts(&self.counts[me]);
        } else if self.uneven {
            operation = operation.counts(&self.counts[me]);
        }
        let input: Vec<u32> = given.into_iter().flatten().flatten().collect();
        let result = if self.in_place[me] {
            world.run(operation)
        } else {
            world.run(operation.input(&input))
        };
        result.unwrap_or_else(|error| panic!("{error}, in {self:?}"));
        assert!(
            buffer == expected,
            "rank {me} is wrong by {:?}, in {self:?}",
            world.last_algorithm()
        );
    }
}

fn check_everything(mut world: Group, seed: u64, most: usize, rounds: usize) {
    let mut rng = Rng::with_seed(seed);
    for algorithm in Algorithm::ALL.iter().copied().map(Some).chain([None]) {
        world.set_algorithm(algorithm);
        for kind in KINDS.repeat(rounds) {
            let mut case = Case::draw(&mut rng, kind, world.size(), most);
            case.check(&mut world);
            // A call that repeats the last takes a shorter path.
            if rng.bool() {
                case.seed = rng.u64(..);
                case.check(&mut world);
            }
        }
        world.barrier().unwrap();
    }
}

#[test]
fn small_calls_match_the_reference_at_every_size_of_world() {
    for (seed, size) in (0..).zip([1, 2, 3, 4, 5, 8]) {
        for wire in WIRES {
            for profile in PROFILES {
                let settings = |rank| format!("{} {profile}", wire.settings(rank));
                world_of(size, settings, |world| check_everything(world, seed, 200, 2));
            }
        }
    }
}

#[test]
fn large_calls_match_the_reference() {
    for (seed, (wire, size)) in (100..).zip(WIRES.into_iter().zip([3, 2, 4])) {
        world_of(
            size,
            |rank| wire.settings(rank),
            |world| check_everything(world, seed, 700_000, 1),
        );
    }
}

#[test]
fn uneven_and_interleaved_nodes_match_the_reference() {
    for (seed, nodes) in (200..).zip(["aaab", "abab", "abbbcc", "abcabca"]) {
        for profile in ["", TINY] {
            let settings = |rank: usize| format!("node={} {profile}", &nodes[rank..=rank]);
            world_of(nodes.len(), settings, |world| check_everything(world, seed, 300, 2));
        }
    }
}

#[test]
fn calls_over_a_simulated_network_match_the_reference() {
    let mut injected = Vec::new();
    for (seed, size) in (300..).zip([2, 3, 4, 5, 7].repeat(3)) {
        println!("seed {seed}");
        let network = Network::new(seed);
        let registry = tenon::registry().with("simulated", network.opener());
        let profile = PROFILES[seed as usize % PROFILES.len()];
        let most = if profile == TINY { 200 } else { 5000 };
        testkit::threads(size, &Config::new(), |rank, config| {
            // Every other world has two ranks to a node, so that hierarchical plans run too.
            let wire = match seed % 2 {
                0 => "transport=simulated".into(),
                _ => format!("transport=shm,simulated node=node-{}", rank / 2),
            };
            let world = Group::connect(with(config, &format!("{wire} {profile}")), &registry);
            check_everything(world.unwrap(), seed, most, 1);
        });
        injected.push(network.injected());
    }
    let met_all = |n: &Injected| {
        ![n.short_writes, n.short_reads, n.refusals, n.full_buffers, n.loans].contains(&0)
    };
    assert!(injected.iter().any(met_all), "{injected:?}");
}

#[test]
fn no_rank_leaves_a_barrier_before_the_last_has_come() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    for wire in WIRES {
        let arrived = AtomicUsize::new(0);
        world_of(
            5,
            |rank| wire.settings(rank),
            |mut world| {
                for (round, &algorithm) in Algorithm::ALL.iter().enumerate() {
                    world.set_algorithm(Some(algorithm));
                    if round % 5 == world.rank() {
                        std::thread::sleep(std::time::Duration::from_millis(10));
                    }
                    arrived.fetch_add(1, SeqCst);
                    world.barrier().unwrap();
                    assert!(arrived.load(SeqCst) >= 5 * (round + 1), "{algorithm}");
                }
            },
        );
    }
}
