//! A bad argument is an error that names it and both values, on the caller and on its peers.

use tenon::{ErrorKind, Group, Op, Operation, Result};

use crate::common::{WIRES, assert_error, world_of};

type Call = fn(&mut Group) -> Result<()>;

fn run<T, B>(world: &mut Group, operation: Operation<T, B>) -> Result<()> {
    world.run(operation).map(drop)
}

const CASES: &[(Call, &[&str])] = &[
    (|w| w.all_gather(&[0u8; 4], &mut [0; 11]), &["all_gather", "`output` has 11", "needs 12"]),
    (|w| w.reduce_scatter(&[0u8; 11], &mut [0; 4], Op::Sum), &["`input` has 11", "needs 12"]),
    (|w| w.gather(&[0u8; 4], &mut [], 1), &["`output` has 0", "needs 12"]),
    (|w| w.scatter(&[0u8; 5], &mut [0; 2], 1), &["`input` has 5", "needs 6"]),
    (|w| w.all_to_all(&[0u8; 7], &mut [0; 7]), &["`input` has 7", "3 ranks"]),
    (
        |w| run(w, Operation::all_reduce([0u8; 2], Op::Sum).input([0; 3])),
        &["`output` has 2", "needs 3"],
    ),
    (|w| w.broadcast(&mut [0u8], 3), &["`root`", "rank 3", "3 ranks"]),
    (|w| w.all_reduce(&mut [0.0f32], Op::BitOr), &["`op`", "bit-or", "f32"]),
    (
        |w| run(w, Operation::all_gather([0u8; 6]).counts(&[1, 2, 4])),
        &["`buffer` has 6", "`counts` adds up to 7"],
    ),
    (|w| run(w, Operation::all_gather([0u8; 6]).counts(&[3, 3])), &["`counts` has 2", "3 ranks"]),
    (
        |w| run(w, Operation::all_gather([0u8; 6]).counts(&[1, 2, 3]).input([0])),
        &["`input` has 1", "this rank 2"],
    ),
    (
        |w| run(w, Operation::all_gather([0u32]).counts(&[usize::MAX, 1, 1])),
        &["`counts`", "more than memory"],
    ),
    (|w| run(w, Operation::all_to_all([0u8; 3]).counts(&[1; 3])), &["in place", "`input`"]),
    (
        |w| {
            run(
                w,
                Operation::all_to_all([0u8; 3])
                    .counts(&[1; 3])
                    .input([0; 3])
                    .input_counts(&[1, 2, 0]),
            )
        },
        &["itself 2", "says 1"],
    ),
    (|w| run(w, Operation::broadcast([0u8; 3], 0).counts(&[1; 3])), &["no `counts`"]),
    (|w| w.send(&[0u8], 9, 0), &["`to`", "rank 9", "3 ranks"]),
    (|w| w.recv(&mut [0u8], 9, 0).map(drop), &["`from`", "rank 9"]),
    (|w| w.subgroup(&[0, 2, 0]).map(drop), &["`ranks`", "rank 0 twice"]),
    (|w| w.subgroup(&[4]).map(drop), &["`ranks`", "rank 4"]),
    (|w| w.window::<u64>(usize::MAX / 4, 1).map(drop), &["`len`", "more than memory"]),
];

#[test]
fn a_bad_argument_on_one_rank_is_an_error_on_all() {
    for (&(call, words), wire) in CASES.iter().zip(WIRES.into_iter().cycle()) {
        let outcome =
            |mut world: Group| if world.rank() == 1 { call(&mut world) } else { world.barrier() };
        for result in world_of(3, |rank| wire.settings(rank), outcome) {
            let error = result.unwrap_err();
            assert_error(&error, ErrorKind::InvalidArgument, words);
            assert_eq!(error.ranks(), [1]);
        }
    }
}

#[test]
fn a_window_checks_every_argument() {
    type Misuse = fn(&mut tenon::Window<u16>) -> Result<()>;
    let cases: [(Misuse, &[&str]); 7] = [
        (|w| w.put(1, 0, &[1]), &["`to`", "rank 1"]),
        (|w| w.put(0, usize::MAX, &[1, 2]), &["`offset`", "has 8"]),
        (|w| w.put(0, 0, 4..9), &["`payload`", "5 elements from 4"]),
        (|w| w.read(8, &mut [0]), &["`offset`", "from 8"]),
        (|w| w.signal(0, 2, 1), &["`signal` is 2", "has 2"]),
        (|w| w.wait(0, 2, 1).map(drop), &["`signal` is 2"]),
        (|w| w.signal(0, 0, 5).and_then(|()| w.signal(0, 0, 4)), &["is 4", "at 5"]),
    ];
    for (misuse, words) in cases {
        let mut window = tenon::connect(tenon::Config::new()).unwrap().window(8, 2).unwrap();
        assert_error(&misuse(&mut window).unwrap_err(), ErrorKind::InvalidArgument, words);
    }
}

#[test]
fn odd_element_types_move_like_any_other() {
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(transparent)]
    struct Fp8(u8);

    crate::common::on_every_wire(3, |mut world| {
        let me = world.rank() as u8;
        let (mut narrow, mut wide) = ([Fp8(9); 3], vec![[[9u8; 1024]; 96]; 3]);
        world.all_gather(&[Fp8(me)], &mut narrow).unwrap();
        world.all_gather(&[[[me; 1024]; 96]], &mut wide).unwrap();
        world.all_gather(&[(); 5], &mut [(); 15]).unwrap();
        assert_eq!(narrow, [0, 1, 2].map(Fp8));
        assert!(wide == [0, 1, 2].map(|rank| [[rank; 1024]; 96]));
    });
}

#[test]
fn a_gemm_error_becomes_an_invalid_argument() {
    let groups =
        || -> Result<usize> { Ok(tenon::gemm::Weights::new(&[0.0f32; 3], 1, 2, 2)?.groups()) };
    let error = groups().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("grouped GEMM: `weights` has 3 elements"), "{error}");
}

#[test]
fn an_unknown_name_becomes_an_invalid_argument() {
    let dtype = || -> Result<tenon::DType> { Ok("float".parse()?) };
    let error = dtype().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("unknown element type \"float\""), "{error}");
}
