//! What reductions promise about floating point.

mod common;

use common::{WIRES, Wire, on_every_wire, world_of};
use fastrand::Rng;
use tenon::{Algorithm, Element, Group, Op, Reduction, bf16, f16};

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

#[test]
fn half_precision_sums_can_accumulate_in_f32() {
    for wire in WIRES {
        world_of(
            5,
            |rank| format!("{} accumulate=f32", wire.settings(rank)),
            |mut world| {
                // In bf16, 256 + 1 rounds back to 256. In f16, the sum overflows before the division.
                let mut small =
                    vec![bf16::from_f32(if world.rank() == 0 { 256.0 } else { 1.0 }); 50_000];
                let mut large = vec![f16::MAX; 50_000];
                world.all_reduce(&mut small, Op::Sum).unwrap();
                world.all_reduce(&mut large, Op::Average).unwrap();
                assert!(
                    small.iter().all(|sum| sum.to_f32() == 260.0)
                        && large.iter().all(|&mean| mean == f16::MAX)
                );
            },
        );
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
        common::assert_error(&error, tenon::ErrorKind::Aborted, &["rank 1", "no taste for this"]);
    }
}
