//! What reductions promise about floating point.

use fastrand::Rng;
use tenon::{Algorithm, Element, Float, Group, Op, Operation, Reduction, bf16, f16};

use crate::common::{WIRES, Wire, on_every_wire, world_of};

/// Numbers whose sum depends on the order in which they are added.
fn awkward(rank: usize, count: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(rank as u64);
    (0..count).map(|_| (rng.f32() - 0.5) * 10f32.powi(rng.i32(-6..6))).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn every_rank_ends_with_the_same_bits() {
    on_every_wire(6, |mut world| {
        for &algorithm in Algorithm::ALL {
            world.set_algorithm(Some(algorithm));
            for op in [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average] {
                let mut values = awkward(world.rank(), 1001);
                values[0] = f32::from_bits(0x7fc0_0000 + world.rank() as u32);
                values[1] = [0.0, -0.0][world.rank() % 2];
                world.all_reduce(&mut values, op).unwrap();
                let mut first = values.clone();
                world.broadcast(&mut first, 0).unwrap();
                assert!(bits(&values) == bits(&first) && values[0].is_nan(), "{algorithm}, {op}");
            }
        }
    });
}

#[test]
fn every_type_is_summed_and_averaged() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(world: &mut Group, of: fn(u8) -> T) {
        for (op, due) in
            [(Op::Sum, 12), (Op::Average, 4), (Op::Product, 48), (Op::Min, 2), (Op::Max, 6)]
        {
            let mut values = vec![of(2 * world.rank() as u8 + 2); 3000];
            world.all_reduce(&mut values, op).unwrap();
            assert_eq!(values, vec![of(due); 3000], "{op}");
        }
    }
    on_every_wire(3, |mut world| {
        macro_rules! each {
            ($($element:ty)*) => { $(check::<$element>(&mut world, |value| value.try_into().unwrap());)* };
        }
        each!(f32 f64 f16 bf16 i8 i16 i32 i64 u8 u16 u32 u64);
    });
}

#[test]
fn the_mean_of_integers_does_not_overflow() {
    on_every_wire(3, |mut world| {
        let mut values = [i8::MAX - world.rank() as i8, i8::MIN];
        world.all_reduce(&mut values, Op::Average).unwrap();
        assert_eq!(values, [i8::MAX - 1, i8::MIN]);
    });
}

#[test]
fn deterministic_sums_depend_on_neither_wire_nor_size_nor_collective() {
    const LONGEST: usize = 400_000;
    let add = |sum: Vec<f32>, next: Vec<f32>| sum.iter().zip(next).map(|(a, b)| a + b).collect();
    let due = bits(&(0..5).map(|rank| awkward(rank, LONGEST)).reduce(add).unwrap());
    for (wire, profile) in WIRES.into_iter().zip(["", "algorithm=ring", "segment_size=4K"]) {
        let settings = |rank| format!("{} deterministic=true {profile}", wire.settings(rank));
        world_of(5, settings, |mut world| {
            for count in [5, 1000, LONGEST] {
                let input = awkward(world.rank(), count);
                let (mut all, mut rooted, mut block) =
                    (input.clone(), input.clone(), vec![0.0; count / 5]);
                world.all_reduce(&mut all, Op::Sum).unwrap();
                world.reduce(&mut rooted, Op::Sum, 3).unwrap();
                world.reduce_scatter(&input, &mut block, Op::Sum).unwrap();
                assert!(bits(&all) == due[..count], "{wire:?}, {count}");
                assert!(world.rank() != 3 || bits(&rooted) == due[..count]);
                assert!(bits(&block) == due[world.rank() * block.len()..][..block.len()]);
            }
        });
    }
}

/// Enough 16-bit elements that their partial results cross between nodes in 16 bits.
const PACKED: usize = 2100;

/// Runs a rank for each letter of `nodes`, on the node of that name.
fn on_nodes<R: Send>(nodes: &str, settings: &str, rank: impl Fn(Group) -> R + Sync) -> Vec<R> {
    println!("{nodes} {settings}");
    world_of(nodes.len(), |me| format!("node={} {settings}", &nodes[me..=me]), rank)
}

/// Runs `check` by every algorithm, on one node and on even, lopsided and interleaved ones.
fn in_every_layout(check: impl Fn(&mut Group) + Sync) {
    let tcp = "transport=tcp";
    for (nodes, settings) in [
        ("aa", tcp),
        ("aaa", ""),
        ("aaaaaaa", tcp),
        ("abcde", ""),
        ("aabb", ""),
        ("abcabca", "segment_size=250 frame_size=150 eager_limit=24"),
        ("abbbbbbbbbbc", ""),
    ] {
        on_nodes(nodes, settings, |mut world| {
            for algorithm in Algorithm::ALL.iter().copied().map(Some).chain([None]) {
                world.set_algorithm(algorithm);
                check(&mut world);
            }
        });
    }
}

/// Makes each reducing call on about `count` elements, of which `input` gives a rank's at an index.
/// `judge` is given the algorithm, and each element of a result with all ranks' inputs to it.
fn reduce_halves<T: Float>(
    world: &mut Group,
    (op, count): (Op, usize),
    input: impl Fn(usize, usize) -> f32,
    judge: impl Fn(Algorithm, T, &[f64]) -> bool,
) {
    let (me, size, block) = (world.rank(), world.size(), count.div_ceil(world.size()));
    let element = |rank, index| T::from_f32(input(rank, index));
    let mine: Vec<_> = (0..block * size).map(|index| element(me, index)).collect();
    let check = |world: &Group, call: &str, first: usize, results: &[T]| {
        let algorithm = world.last_algorithm().unwrap();
        // In a long result, a stride that is prime to every block's length is enough.
        for (index, &result) in (first..).zip(results).step_by(if count > PACKED { 97 } else { 1 })
        {
            let inputs = Vec::from_iter((0..size).map(|rank| element(rank, index).to_f32().into()));
            assert!(
                judge(algorithm, result, &inputs),
                "{call} by {algorithm}: the {op} of {inputs:?} in {} is {}",
                T::DTYPE,
                result.to_f32()
            );
        }
    };

    let mut all = mine.clone();
    world.all_reduce(&mut all, op).unwrap();
    check(world, "all_reduce", 0, &all);
    let mut first = all.clone();
    world.broadcast(&mut first, 0).unwrap();
    assert!(bytemuck::cast_slice::<T, u8>(&all) == bytemuck::cast_slice::<T, u8>(&first));

    let (mut rooted, root) = (mine.clone(), size - 1);
    world.reduce(&mut rooted, op, root).unwrap();
    check(world, "reduce", 0, if me == root { &rooted } else { &[] });

    let mut own = vec![T::zeroed(); block];
    world.reduce_scatter(&mine, &mut own, op).unwrap();
    check(world, "reduce_scatter", me * block, &own);
}

fn exact(op: Op, inputs: &[f64]) -> f64 {
    match op {
        Op::Product => inputs.iter().product(),
        Op::Average => inputs.iter().sum::<f64>() / inputs.len() as f64,
        _ => inputs.iter().sum(),
    }
}

/// Whether `result` is the exact one, rounded once.
fn is_nearest<T: Float>(op: Op, result: T, inputs: &[f64]) -> bool {
    result.to_f32().to_bits() == T::from_f32(exact(op, inputs) as f32).to_f32().to_bits()
}

/// Numbers from 0.5 to 1.5, whose sums need more bits than a 16-bit float has, and fewer than
/// `f32`.
fn near_one(rank: usize, index: usize) -> f32 {
    0.5 + f32::from(Rng::with_seed((index << 8 | rank) as u64).u16(..2048)) / 2048.0
}

/// Checks that sums and averages of `T`, which has `digits` significant bits, are rounded once, and
/// by hierarchical plans once more for each level between nodes.
fn check_roundings<T: Float>(world: &mut Group, count: usize, digits: i32) {
    for op in [Op::Sum, Op::Average] {
        reduce_halves::<T>(world, (op, count), near_one, |algorithm, result, inputs| {
            let (due, got) = (exact(op, inputs), f64::from(result.to_f32()));
            match algorithm {
                // Each level rounds parts of the total, and a reduce has up to two levels.
                Algorithm::Hierarchical | Algorithm::HierarchicalTree if count >= PACKED => {
                    (got - due).abs() <= 3.0 * due / 2f64.powi(digits)
                }
                _ => is_nearest(op, result, inputs),
            }
        });
    }
}

#[test]
fn sixteen_bit_sums_are_rounded_once_and_at_most_once_more_for_each_level_between_nodes() {
    in_every_layout(|world| {
        check_roundings::<f16>(world, PACKED, 11);
        check_roundings::<bf16>(world, 1, 8);
        check_roundings::<bf16>(world, PACKED, 8);
    });
}

#[test]
fn sixteen_bit_sums_keep_their_precision_at_every_size() {
    let many = "a".repeat(37);
    for (nodes, settings) in
        [("aaaaa", ""), ("aaaaa", "transport=tcp"), (&many, ""), ("abbbcc", "")]
    {
        on_nodes(nodes, settings, |mut world| {
            for count in [40, 30_000, 400_000] {
                check_roundings::<f16>(&mut world, count, 11);
            }
        });
    }
}

#[test]
fn the_f16_average_of_1250_on_64_ranks_is_1250() {
    on_nodes(&"a".repeat(64), "", |mut world| {
        let mut values = [f16::from_f32(1250.0); 4];
        world.all_reduce(&mut values, Op::Average).unwrap();
        assert_eq!(values, [f16::from_f32(1250.0); 4]);
    });
}

#[test]
fn the_average_of_equal_f16_values_is_that_value_however_large_or_small() {
    let values = [f16::MAX, f16::MIN, f16::from_bits(1), f16::NEG_ZERO, f16::PI, f16::INFINITY];
    let input = |_, index: usize| values[index % values.len()].to_f32();
    in_every_layout(|world| {
        reduce_halves::<f16>(world, (Op::Average, PACKED), input, |_, mean, inputs| {
            f64::from(mean).to_bits() == inputs[0].to_bits()
        });
    });
}

#[test]
fn an_f16_result_within_range_survives_partial_results_beyond_it() {
    in_every_layout(|world| {
        // The ranks of the first half cancel those of the second, and any rank between them stays.
        let size = world.size();
        let side = |rank: usize| (2 * rank + 1).cmp(&size) as i32;
        let huge = |rank, index: usize| [-49_152.0, 49_152.0][index % 2] * side(rank) as f32;
        let tiny = |rank, _| f16::from_bits(rank as u16).to_f32();
        let mixed =
            |rank, index| if index % 3 == 0 { tiny(rank, index) } else { huge(rank, index) };
        reduce_halves::<f16>(world, (Op::Sum, PACKED), mixed, |_, sum, inputs| {
            f64::from(sum) == exact(Op::Sum, inputs)
        });
        let factor = |rank, _| 2f32.powi(14 * side(rank));
        reduce_halves::<f16>(world, (Op::Product, PACKED), factor, |_, got, _| got == f16::ONE);
    });
}

#[test]
fn an_f16_sum_that_is_not_finite_says_so() {
    in_every_layout(|world| {
        let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 60_000.0];
        let input = |rank, index: usize| if rank == 1 { odd[index % 4] } else { 60_000.0 };
        reduce_halves::<f16>(world, (Op::Sum, PACKED), input, |_, sum, inputs| {
            is_nearest(Op::Sum, sum, inputs) || (sum.is_nan() && inputs[1].is_nan())
        });
    });
}

#[test]
fn accumulating_in_f32_sends_no_more_bytes_between_nodes() {
    const COUNT: usize = 3 << 20;
    type Call = fn(&mut Group, &mut [f16]) -> tenon::Result<()>;
    let calls: [Call; 3] = [
        |world, data| world.all_reduce(data, Op::Average),
        |world, data| world.reduce(data, Op::Sum, 1),
        |world, data| world.run(Operation::reduce_scatter(data, Op::Sum)).map(drop),
    ];
    for nodes in ["aabb", "aaab", "abcd", "aabbbc"] {
        let [native, wide] = ["accumulate=native", ""].map(|settings| {
            let sent = on_nodes(nodes, settings, |mut world| {
                calls.map(|call| {
                    call(&mut world, &mut vec![f16::ONE; COUNT]).unwrap();
                    world.barrier().unwrap();
                    let tcp = world.traffic().into_iter().filter(|link| link.transport == "tcp");
                    tcp.map(|link| link.bytes_sent).sum::<u64>()
                })
            });
            [0, 1, 2].map(|call| sent.iter().map(|sent| sent[call]).sum::<u64>())
        });
        // The totals run on from call to call. Headers differ a little.
        let agree = |(&native, &wide): (&u64, &u64)| native.abs_diff(wide) < COUNT as u64 / 100;
        assert!(
            native[0] > COUNT as u64 && native.iter().zip(&wide).all(agree),
            "{native:?} {wide:?}"
        );
    }
}

#[test]
fn only_native_accumulation_rounds_at_every_step() {
    // In bf16, 256 + 1 rounds back to 256.
    for (settings, due) in
        [("", 260.0), ("deterministic=true", 260.0), ("accumulate=native", 256.0)]
    {
        on_nodes("aaaaa", settings, |mut world| {
            let mut sum = [bf16::from_f32(if world.rank() == 0 { 256.0 } else { 1.0 })];
            world.all_reduce(&mut sum, Op::Sum).unwrap();
            assert_eq!(sum[0].to_f32(), due);
        });
    }
}

#[test]
fn a_users_function_sees_the_ranks_in_order() {
    // Three bytes wide, and neither commutative nor associative.
    let digits = Reduction::custom(|a: [u8; 3], b: [u8; 3]| [a[0] * 3 + b[0], a[1], b[2]]);
    on_every_wire(4, |mut world| {
        for count in [1, 100_001] {
            let mut values = vec![[world.rank() as u8 + 1; 3]; count];
            world.all_reduce(&mut values, digits.clone()).unwrap();
            assert!(values == vec![[((3 + 2) * 3 + 3) * 3 + 4, 1, 4]; count]);
        }
    });
}

#[test]
fn a_users_function_that_panics_is_an_error_on_every_rank() {
    let errors = world_of(
        2,
        |rank| Wire::Shm.settings(rank),
        |mut world| {
            let rank = world.rank();
            let fussy = Reduction::custom(
                move |a: u32, _| if rank == 1 { panic!("no taste for this") } else { a },
            );
            world.all_reduce(&mut [1], fussy).and_then(|()| world.barrier()).unwrap_err()
        },
    );
    for error in errors {
        crate::common::assert_error(
            &error,
            tenon::ErrorKind::Aborted,
            &["rank 1", "no taste for this"],
        );
    }
}
