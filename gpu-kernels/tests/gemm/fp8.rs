//! Rows, weights or both in FP8. Scales are powers of two, so that sums stay exact.

use fastrand::Rng;
use tenon_cpu_kernels::gemm::ext::LayoutExt;
use tenon_cpu_kernels::{E4m3, Float, bf16, f16, gemm as cpu};
use tenon_gpu_kernels::gemm::{Gemm, Layout, Weights};
use tenon_gpu_kernels::{Gpu, Stream};

use crate::{LAYOUTS, Rows, UNTOUCHED, assert_refused, with_variable};

/// Which operands are in FP8.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fp8 {
    Rows,
    Weights,
    Both,
}

const ALL: [Fp8; 3] = [Fp8::Rows, Fp8::Weights, Fp8::Both];

/// An operand in both formats. Its scales count only in FP8.
struct Operand<T, S> {
    plain: Vec<T>,
    fp8: Vec<E4m3>,
    scales: Vec<S>,
}

impl<T: Float, S: Float> Operand<T, S> {
    fn new(values: impl Iterator<Item = E4m3>, scales: impl Iterator<Item = f32>) -> Self {
        let fp8 = Vec::from_iter(values);
        let plain = fp8.iter().map(|value| T::from_f32(value.to_f32())).collect();
        Self { plain, fp8, scales: scales.map(S::from_f32).collect() }
    }

    fn random(seed: u64, values: usize, scales: usize) -> Self {
        let (mut a, mut b) = (Rng::with_seed(seed), Rng::with_seed(seed + 100));
        let values = (0..values).map(|_| E4m3::from_f32(a.i8(-4..=4).into()));
        Self::new(values, (0..scales).map(|_| 2f32.powi(b.i32(0..3))))
    }
}

fn stream() -> Stream {
    Gpu::open(0).unwrap().stream().unwrap()
}

/// Asserts that `gemm` gives what the CPU does, and leaves the rest of `y` untouched.
#[track_caller]
fn compare<T: Float, S: Float>(
    gemm: &mut Gemm,
    fp8: Fp8,
    (x, w): (&Operand<T, f32>, &Operand<T, S>),
    rows: Rows<'_>,
    shape @ [groups, n, k]: [usize; 3],
) {
    let (stream, layout) = (gemm.stream().clone(), rows.on_host());
    let mut expected = vec![T::from_f32(UNTOUCHED); layout.check(groups).unwrap() * n];
    let mut y = stream.upload(&expected).unwrap();
    let weights = match fp8 {
        Fp8::Rows => cpu::Weights::new(&w.plain, groups, n, k),
        _ => cpu::Weights::fp8(&w.fp8, &w.scales, groups, n, k),
    };
    match fp8 {
        Fp8::Weights => cpu::grouped(&x.plain, weights.unwrap(), layout, &mut expected),
        _ => cpu::grouped_fp8(&x.fp8, &x.scales, weights.unwrap(), layout, &mut expected),
    }
    .unwrap();

    let [x_plain, w_plain] = [&x.plain, &w.plain].map(|values| stream.upload(values).unwrap());
    let [x_fp8, w_fp8] = [&x.fp8, &w.fp8].map(|values| stream.upload(values).unwrap());
    let (x_scales, w_scales) =
        (stream.upload(&x.scales).unwrap(), stream.upload(&w.scales).unwrap());
    let weights = match fp8 {
        Fp8::Rows => Weights::new(&w_plain, groups, n, k),
        _ => Weights::fp8(&w_fp8, &w_scales, groups, n, k),
    };
    let queued = rows.on_device(&stream, |layout| match fp8 {
        Fp8::Weights => gemm.grouped(&x_plain, weights?, layout, &mut y),
        _ => gemm.grouped_fp8(&x_fp8, &x_scales, weights?, layout, &mut y),
    });
    queued.unwrap();
    let number = |value: &T| Some(value.to_f32()).filter(|value| !value.is_nan());
    for (i, (y, expected)) in stream.download(&y).unwrap().iter().zip(&expected).enumerate() {
        let (row, column) = (i / n, i % n);
        assert_eq!(
            number(y),
            number(expected),
            "{fp8:?} at {row}, {column} of {shape:?}, {rows:?}"
        );
    }
}

/// Compares random operands, whose weights have scales of `S`.
#[track_caller]
fn check<T: Float, S: Float>(gemm: &mut Gemm, fp8: Fp8, rows: Rows<'_>, shape: [usize; 3]) {
    let [groups, n, k] = shape;
    let (count, blocks) = (rows.on_host().check(groups).unwrap(), k.div_ceil(128));
    let x = Operand::<T, f32>::random(1, count * k, count * blocks);
    let w = Operand::<T, S>::random(2, groups * n * k, groups * n.div_ceil(128) * blocks);
    compare(gemm, fp8, (&x, &w), rows, shape);
}

/// Multiplies all 256 codes by one, first as rows and then as weights.
fn check_every_code<T: Float>(gemm: &mut Gemm, fp8: Fp8) {
    // A NaN has a row to itself, since it would hide its neighbours.
    let finite = (0..=255).map(|code| if code & 0x7f == 0x7f { 0 } else { code });
    let nans = (0..8 * 16).map(|i| if i < 64 && i % 17 == 0 { 0x7f | (i % 2 * 0x80) } else { 0 });
    let codes = Operand::<T, f32>::new(finite.chain(nans).map(E4m3), [1.0; 24].into_iter());
    let identity = (0..16 * 16).map(|i| E4m3::from_f32(f32::from(i % 17 == 0)));
    let mut identity = Operand::<T, f32>::new(identity, [1.0; 16].into_iter());
    let weights = Operand { scales: vec![1.0], plain: codes.plain.clone(), fp8: codes.fp8.clone() };
    compare::<T, f32>(gemm, fp8, (&identity, &weights), Rows::Contiguous(&[0, 16]), [1, 24, 16]);
    identity.scales.truncate(1);
    compare(gemm, fp8, (&codes, &identity), Rows::Contiguous(&[0, 24]), [1, 16, 16]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn results_are_the_cpus_in_every_layout_and_type() {
    let gemm = &mut Gemm::new(&stream()).unwrap();
    for (fp8, rows) in ALL.into_iter().zip(LAYOUTS) {
        check::<bf16, f32>(gemm, fp8, rows, [4, 24, 208]);
        check::<f16, bf16>(gemm, fp8, rows, [4, 8, 16]);
    }
    check::<bf16, f16>(gemm, Fp8::Both, LAYOUTS[0], [4, 8, 272]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn each_block_has_its_own_scale_on_both_sides_of_every_edge_of_a_tile() {
    let gemm = &mut Gemm::new(&stream()).unwrap();
    for fp8 in ALL {
        // Groups of 16, 17, 65 and 129 rows.
        check::<bf16, f32>(gemm, fp8, Rows::Contiguous(&[0, 16, 33, 98, 227]), [4, 8, 144]);
        check::<f16, f32>(gemm, fp8, Rows::Contiguous(&[0, 1, 3]), [2, 392, 272]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn pipelines_of_every_depth_run_on_from_one_tile_into_the_next() {
    for (fp8, kib) in ALL.into_iter().zip([99, 163, 227]) {
        let gemm = Gemm::new(&stream().limited_to(2).unwrap()).unwrap();
        let gemm = &mut gemm.max_shared_memory(kib << 10);
        for k in [16, 528] {
            check::<bf16, f32>(gemm, fp8, Rows::Masked(17, &[1, 17, 0, 7, 2, 3]), [6, 8, k]);
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn every_code_keeps_its_value() {
    let gemm = &mut Gemm::new(&stream()).unwrap();
    for fp8 in ALL {
        check_every_code::<bf16>(gemm, fp8);
        check_every_code::<f16>(gemm, fp8);
    }
}

fn check_as_architecture(architecture: &str) {
    if with_variable("STAND_IN_ARCHITECTURE", architecture.as_ref()) {
        let gemm = &mut Gemm::new(&stream()).unwrap();
        for fp8 in ALL {
            check_every_code::<bf16>(gemm, fp8);
            check_every_code::<f16>(gemm, fp8);
        }
        check::<bf16, f32>(gemm, Fp8::Both, Rows::Contiguous(&[0, 3, 133]), [2, 136, 144]);
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_nvidia_sm_80_needs_no_fp8_instruction() {
    check_as_architecture("80");
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_nvidia_sm_89_multiplies_in_fp8() {
    check_as_architecture("89");
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_amd_gfx90a_needs_no_fp8_instruction() {
    check_as_architecture("gfx90a");
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn any_size_may_be_zero() {
    let gemm = &mut Gemm::new(&stream()).unwrap();
    for fp8 in ALL {
        check::<bf16, f32>(gemm, fp8, Rows::Contiguous(&[0]), [0, 8, 16]);
        check::<bf16, f32>(gemm, fp8, Rows::Contiguous(&[0, 0]), [1, 8, 16]);
        check::<bf16, f32>(gemm, fp8, Rows::Masked(3, &[2, 1]), [2, 0, 16]);
        check::<bf16, f32>(gemm, fp8, Rows::Masked(3, &[2, 1]), [2, 8, 0]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn bad_arguments_are_named() {
    let (stream, on_host) = (stream(), cpu::Layout::contiguous(&[0, 1]));
    let (mut gemm, offsets) = (Gemm::new(&stream).unwrap(), stream.upload(&[0, 1]).unwrap());
    let (fp8, scales) = (stream.zeros::<E4m3>(256).unwrap(), stream.zeros::<f32>(8).unwrap());
    let (plain, mut y) = (stream.zeros::<bf16>(128).unwrap(), stream.zeros::<bf16>(8).unwrap());
    let (x, one) = (fp8.get(..16).unwrap(), scales.get(..1).unwrap());
    let (values, layout) = (fp8.get(..128).unwrap(), Layout::contiguous(&offsets));
    let weights = Weights::fp8(values, one, 1, 8, 16).unwrap();

    assert_refused(Weights::<bf16>::fp8(x, one, 1, 8, 16).map(drop), "`values` has 16 elements");
    assert_refused(Weights::<bf16>::fp8(values, &scales, 1, 8, 16).map(drop), "`scales` has 8");
    assert_refused(gemm.grouped_fp8(x, &scales, weights, layout, &mut y), "`scales` has 8");
    assert_refused(gemm.grouped_fp8(&fp8, one, weights, layout, &mut y), "`x` has 256");
    let shifted = fp8.get(8..24).unwrap();
    assert_refused(gemm.grouped_fp8(shifted, one, weights, layout, &mut y), "aligned to 16");
    assert_refused(gemm.grouped_fp8(x, one, weights, on_host, &mut y), "layout in device memory");
    let row = plain.get(..16).unwrap();
    assert_refused(gemm.grouped(row, weights, on_host, &mut y), "layout in device memory");
    let (x, narrow) =
        (x.get(..8).unwrap(), Weights::new(plain.get(..64).unwrap(), 1, 8, 8).unwrap());
    assert_refused(gemm.grouped_fp8(x, one, narrow, layout, &mut y), "a multiple of 16");
    let (weights, mut y) = (Weights::fp8(values, one, 1, 8, 16).unwrap(), stream.zeros(8).unwrap());
    let x = fp8.get(..16).unwrap();
    assert_refused(gemm.grouped_fp8::<f32>(x, one, weights, layout, &mut y), "not f32");
}
