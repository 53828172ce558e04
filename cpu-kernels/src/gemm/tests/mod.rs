//! Every kernel and format against sums in `f64`, on shapes that reach each edge of the blocking.

mod formats;
pub(crate) mod sample;

use bytemuck::cast_slice;
use fastrand::Rng;

use self::sample::{Kind, Sample, exact, random};
use super::ext::{Kernel, WeightsExt};
use super::*;
use crate::{DType, E4m3, bf16, f16, rows, threads};

/// Stands in rows of `y` that nothing may write.
const UNTOUCHED: f32 = -768.0;

/// Each sum of a product, with the sum of its terms' magnitudes.
fn reference(x: &[f64], w: &[f64], [m, n, k]: [usize; 3]) -> Vec<(f64, f64)> {
    let sum = |index: usize| {
        let terms =
            x[index / n * k..][..k].iter().zip(&w[index % n * k..][..k]).map(|(x, w)| x * w);
        terms.fold((0.0, 0.0), |(sum, size), term: f64| (sum + term, size + term.abs()))
    };
    (0..m * n).map(sum).collect()
}

/// Compares `y` with a [`reference`], allowing for summing in `f32` and one rounding to `Y`.
fn assert_close<Y: Float>(y: &[Y], due: &[(f64, f64)]) {
    let rounding = match Y::DTYPE {
        DType::Bf16 => 2f64.powi(-8),
        DType::F16 => 2f64.powi(-11),
        _ => 0.0,
    };
    for (index, (found, &(sum, size))) in exact(&y[..due.len()]).into_iter().zip(due).enumerate() {
        let allowed = sum.abs() * rounding + size * 1e-6 + 1e-7;
        assert!((found - sum).abs() <= allowed, "{found} for {sum} at {index}");
    }
}

/// Runs padded groups on every kernel, packed and not. Unused rows of `x` are NaN.
fn check<T: Float, S: Float, Y: Float>(
    rng: &mut Rng,
    kind: Kind,
    counts: &[u32],
    [n, k]: [usize; 2],
) {
    let (mut offsets, mut x) = (vec![0], Vec::<T>::new());
    for (group, &count) in counts.iter().enumerate() {
        let padding = rng.u32(0..3);
        offsets.push(offsets[group] + count + padding);
        x.extend(random::<T>(rng, count as usize * k));
        x.extend(vec![T::from_f32(f32::NAN); padding as usize * k]);
    }
    let (all, blocks, is_fp8) = (offsets[counts.len()] as usize, k.div_ceil(128), rng.u8(..3) == 0);
    let (mut fp8, mut scales) = (vec![E4m3(0); all * k], vec![0.0; all * blocks]);
    let mut numbers = exact(&x);
    for row in (0..all).filter(|_| is_fp8) {
        let (fp8, scales) = (&mut fp8[row * k..][..k], &mut scales[row * blocks..][..blocks]);
        rows::quantise(&x[row * k..][..k], fp8, scales, false);
        for (index, number) in numbers[row * k..][..k].iter_mut().enumerate() {
            *number = f64::from(fp8[index].to_f32()) * f64::from(scales[index / 128]);
        }
    }
    let w = Sample::<T, S>::new(rng, kind, [counts.len(), n, k]);
    let run = |weights: Weights<'_, T>| {
        let (mut y, layout) =
            (vec![Y::from_f32(UNTOUCHED); all * n], Layout::padded(&offsets, counts));
        match is_fp8 {
            true => grouped_fp8(&fp8, &scales, weights, layout, &mut y).unwrap(),
            false => grouped(&x, weights, layout, &mut y).unwrap(),
        }
        y
    };
    let groups =
        || (0..counts.len()).map(|group| (group, offsets[group] as usize, counts[group] as usize));
    let due =
        |(group, start, m)| reference(&numbers[start * k..], &w.exact[group * n * k..], [m, n, k]);
    let due: Vec<_> = groups().map(due).collect();
    for kernel in Kernel::available::<T>() {
        println!("{kernel:?}, {kind:?}, {}, FP8 rows {is_fp8}: {counts:?} × {n} × {k}", T::DTYPE);
        let weights = w.weights().with_kernel(kernel).unwrap();
        let y = run(weights);
        for (group, start, m) in groups() {
            assert_close(&y[start * n..], &due[group]);
            let padding = &y[(start + m) * n..offsets[group + 1] as usize * n];
            assert!(padding.iter().all(|y| y.to_f32() == UNTOUCHED));
        }
        let packed = run(PackedWeights::new(weights).unwrap().weights());
        assert!(cast_slice::<Y, u8>(&packed) == cast_slice::<Y, u8>(&y), "packing changed bits");
    }
}

fn check_every_type(rng: &mut Rng, counts: &[u32], n: usize, k: usize) {
    for kind in Kind::all(rng, k) {
        check::<bf16, f32, f32>(rng, kind, counts, [n, k]);
        match rng.u8(..4) {
            0 => check::<f32, f16, f32>(rng, kind, counts, [n, k]),
            1 => check::<bf16, bf16, bf16>(rng, kind, counts, [n, k]),
            2 => check::<f16, bf16, f16>(rng, kind, counts, [n, k]),
            _ => check::<f16, f16, f32>(rng, kind, counts, [n, k]),
        }
    }
}

#[test]
fn every_byte_of_a_row_is_read_in_its_own_variant_of_fp8() {
    fn check<X: crate::Fp8>() {
        let bytes: Vec<u8> = (0..=u8::MAX).collect();
        let (x, one) = (cast_slice::<u8, X>(&bytes), [bf16::ONE]);
        for kernel in Kernel::available::<bf16>() {
            let weights = Weights::new(&one, 1, 1, 1).unwrap().with_kernel(kernel).unwrap();
            let mut y = [UNTOUCHED; 256];
            grouped_fp8(x, &[3.0; 256], weights, Layout::contiguous(&[0, 256]), &mut y).unwrap();
            for (found, due) in y.into_iter().zip(x.iter().map(|x| 3.0 * x.to_f32())) {
                assert!(found == due || found.is_nan() && due.is_nan(), "{found} for {due}");
            }
        }
    }
    check::<E4m3>();
    check::<crate::E4m3Fnuz>();
}

#[test]
fn every_kernel_matches_f64_on_odd_shapes() {
    let mut rng = Rng::with_seed(1);
    for k in 0..=70 {
        let counts: Vec<_> = (0..rng.usize(1..4)).map(|_| rng.u32(0..15)).collect();
        let n = rng.usize(1..70);
        check_every_type(&mut rng, &counts, n, k);
    }
}

#[test]
fn shapes_may_span_several_stretches_blocks_and_bands() {
    let mut rng = Rng::with_seed(2);
    check_every_type(&mut rng, &[1, 0, 13], 33, 1027);
    check_every_type(&mut rng, &[2, 3, 4], 65, 3072);
    check_every_type(&mut rng, &[67, 3], 299, 40);
    check_every_type(&mut rng, &[2, 25], 131, 384);
    check_every_type(&mut rng, &[531], 5, 33);
}

#[test]
fn any_size_may_be_zero() {
    let mut rng = Rng::with_seed(3);
    check_every_type(&mut rng, &[], 3, 3);
    check_every_type(&mut rng, &[0, 0], 3, 3);
    check_every_type(&mut rng, &[2, 1], 0, 3);
    check_every_type(&mut rng, &[2, 1], 3, 0);
    let vast = Weights::<f32>::new(&[], 1, 0, usize::MAX).unwrap();
    let packed = PackedWeights::new(vast).unwrap();
    grouped::<_, f32>(&[], packed.weights(), Layout::contiguous(&[0, 0]), &mut []).unwrap();
}

#[test]
fn a_row_gives_the_same_bits_on_any_threads_and_beside_any_rows() {
    let mut rng = Rng::with_seed(4);
    let (m, n, k) = (61, 161, 1152);
    let x = random::<bf16>(&mut rng, m * k);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    for kind in Kind::all(&mut rng, k) {
        let w = Sample::<bf16>::new(&mut rng, kind, [1, n, k]);
        for kernel in Kernel::available::<bf16>() {
            let weights = w.weights().with_kernel(kernel).unwrap();
            let in_calls_of = |rows: usize| {
                let mut y = vec![0f32; m * n];
                for (x, y) in x.chunks(rows * k).zip(y.chunks_mut(rows * n)) {
                    grouped(x, weights, Layout::contiguous(&[0, (x.len() / k) as u32]), y).unwrap();
                }
                y
            };
            let alone = threads::with(1, None, || in_calls_of(1));
            for (threads, rows) in [(1, 2), (2, 3), (2, 4), (1, 7), (5, m)] {
                let y = threads::with(threads, None, || in_calls_of(rows));
                assert!(y == alone, "{kernel:?}, {kind:?}, {rows} rows on {threads} threads");
            }
            assert!(pool.install(|| in_calls_of(m)) == alone, "{kernel:?}, {kind:?} on rayon");
        }
    }
}

#[test]
fn transposed_weights_give_the_same_bits() {
    let mut rng = Rng::with_seed(6);
    let (n, k) = (45, 301);
    let (x, w) = (random::<bf16>(&mut rng, k), random::<bf16>(&mut rng, n * k));
    let transposed: Vec<_> = (0..k * n).map(|index| w[index % n * k + index / n]).collect();
    let [plain, turned] = [Weights::new(&w, 1, n, k), Weights::transposed(&transposed, 1, n, k)]
        .map(|weights| {
            let mut y = vec![0f32; n];
            grouped(&x, weights.unwrap(), Layout::contiguous(&[0, 1]), &mut y).unwrap();
            y
        });
    assert_eq!(plain, turned);
}

#[test]
fn masked_slabs_keep_the_rows_past_their_counts() {
    let weights = Weights::new(&[2.0f32, 3.0, 5.0], 3, 1, 1).unwrap();
    let mut y = [UNTOUCHED; 6];
    let x = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    grouped(&x, weights, Layout::masked(2, &[1, 0, 2]), &mut y).unwrap();
    assert_eq!(y, [2.0, UNTOUCHED, UNTOUCHED, UNTOUCHED, 25.0, 30.0]);
}

#[test]
fn an_infinity_stays_in_its_own_row_and_column() {
    let (n, k) = (70, 37);
    let (mut x, mut w) = (vec![bf16::ONE; 3 * k], vec![bf16::ONE; n * k]);
    (x[k], w[2 * k]) = (bf16::INFINITY, bf16::INFINITY);
    for kernel in Kernel::available::<bf16>() {
        let weights = Weights::new(&w, 1, n, k).unwrap().with_kernel(kernel).unwrap();
        let mut y = [0f32; 3 * 70];
        grouped(&x, weights, Layout::contiguous(&[0, 3]), &mut y).unwrap();
        let expected = |i| if i / n == 1 || i % n == 2 { f32::INFINITY } else { k as f32 };
        assert_eq!(y, std::array::from_fn(expected), "{kernel:?}");
    }
}

#[test]
fn a_batch_takes_problems_of_different_shapes() {
    let mut rng = Rng::with_seed(5);
    let shapes = [[3, 8, 700], [0, 4, 4], [50, 300, 16], [2, 3, 0], [19, 64, 3000]];
    let mut data = shapes.map(|[m, n, k]| {
        (random::<f16>(&mut rng, m * k), random(&mut rng, 2 * n * k), vec![UNTOUCHED; m * n])
    });
    batch(data.iter_mut().zip(shapes).map(|((x, w, y), [m, n, k])| {
        Problem::new(m, x, Weights::new(w, 2, n, k).unwrap().group(1).unwrap(), y).unwrap()
    }));
    for ((x, w, y), [m, n, k]) in data.iter().zip(shapes) {
        assert_close(y, &reference(&exact(x), &exact(&w[n * k..]), [m, n, k]));
    }
}

#[track_caller]
fn says<T: std::fmt::Debug>(result: Result<T, Error>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn errors_name_the_argument_and_both_values() {
    let w = [0f32; 24];
    says(
        Weights::new(&w, 2, 3, 5),
        "`weights` has 24 elements, but groups × n × k is 2 × 3 × 5 = 30",
    );
    says(Weights::new(&w, usize::MAX, usize::MAX, usize::MAX), "`weights` has 24 elements");

    let weights = Weights::new(&w, 2, 3, 4).unwrap();
    let run = |layout, x, y| grouped(&vec![0.0; x], weights, layout, &mut vec![0f32; y]);
    let good = Layout::contiguous(&[0, 1, 2]);
    says(run(good, 7, 6), "`x` has 7 elements, but rows × k is 2 × 4 = 8");
    says(run(good, 8, 9), "`y` has 9 elements, but rows × n is 2 × 3 = 6");
    for (layout, expected) in [
        (Layout::contiguous(&[]), "`offsets` has 0 entries, but `weights` has 2 groups"),
        (Layout::contiguous(&[0, 3, 2]), "`offsets[2]` is 2, but `offsets[1]` is 3"),
        (Layout::padded(&[0, 1, 2], &[1]), "`counts` has 1 entries, but `weights` has 2 groups"),
        (Layout::padded(&[0, 1, 2], &[2, 0]), "`counts[0]` is 2, but the group has room for 1"),
        (Layout::masked(1, &[0, 5]), "`counts[1]` is 5, but the group has room for 1"),
        (Layout::masked(usize::MAX, &[0, 0]), "too many for 2 groups"),
    ] {
        says(run(layout, 8, 6), expected);
    }

    says(weights.group(2), "`group` is 2, but there are 2 groups");
    says(Problem::new(1, &w[..4], weights, &mut [0f32; 3]), "`weights` has 2 groups");
    let one = weights.group(0).unwrap();
    says(Problem::new(2, &w[..4], one, &mut [0f32; 6]), "`x` has 4 elements, but m × k is 2 × 4");
    says(Problem::new(1, &w[..4], one, &mut [0f32; 6]), "`y` has 6 elements, but m × n is 1 × 3");
}
