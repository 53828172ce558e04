//! Every kernel against sums in `f64`, on shapes that reach each edge of its blocking.

use bytemuck::cast_slice;
use fastrand::Rng;

use super::ext::WeightsExt;
use super::*;
use crate::{bf16, f16};

/// Stands in rows of `y` that nothing may write.
const UNTOUCHED: f32 = -768.0;

fn random<T: Float>(rng: &mut Rng, length: usize) -> Vec<T> {
    (0..length).map(|_| T::from_f32(rng.f32() * 2.0 - 1.0)).collect()
}

/// Compares `y` with sums in `f64`, allowing for summing in `f32` and one rounding to `Y`.
fn assert_product<T: Float, Y: Float>(x: &[T], w: &[T], y: &[Y], [m, n, k]: [usize; 3]) {
    let rounding = match Y::DTYPE {
        crate::DType::Bf16 => 2f64.powi(-8),
        crate::DType::F16 => 2f64.powi(-11),
        _ => 0.0,
    };
    for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
        let terms = (x[row * k..][..k].iter().zip(&w[column * k..][..k]))
            .map(|(x, w)| f64::from(x.to_f32()) * f64::from(w.to_f32()));
        let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), t: f64| (sum + t, size + t.abs()));
        let found = f64::from(y[row * n + column].to_f32());
        assert!(
            (found - sum).abs() <= sum.abs() * rounding + size * 1e-6 + 1e-7,
            "{found} for {sum} at ({row}, {column}) of {m} × {n} × {k}"
        );
    }
}

/// Runs padded groups on every kernel, packed and not. Unused rows of `x` are NaN.
fn check<T: Float, Y: Float>(rng: &mut Rng, counts: &[u32], n: usize, k: usize) {
    let (mut offsets, mut x) = (vec![0], Vec::<T>::new());
    for (group, &count) in counts.iter().enumerate() {
        let padding = rng.u32(0..3);
        offsets.push(offsets[group] + count + padding);
        x.extend(random::<T>(rng, count as usize * k));
        x.extend(vec![T::from_f32(f32::NAN); padding as usize * k]);
    }
    let w = random::<T>(rng, counts.len() * n * k);
    let run = |weights: Weights<'_, T>| {
        let mut y = vec![Y::from_f32(UNTOUCHED); offsets[counts.len()] as usize * n];
        grouped(&x, weights, Layout::padded(&offsets, counts), &mut y).unwrap();
        y
    };
    for kernel in Kernel::available::<T>() {
        println!("{kernel:?}, into {}: {counts:?} × {n} × {k}", Y::DTYPE);
        let weights = Weights::new(&w, counts.len(), n, k).unwrap().with_kernel(kernel).unwrap();
        let y = run(weights);
        for (group, &count) in counts.iter().enumerate() {
            let (start, m) = (offsets[group] as usize, count as usize);
            assert_product(&x[start * k..], &w[group * n * k..], &y[start * n..], [m, n, k]);
            let padding = &y[(start + m) * n..offsets[group + 1] as usize * n];
            assert!(padding.iter().all(|y| y.to_f32() == UNTOUCHED));
        }
        let packed = run(PackedWeights::new(weights).unwrap().weights());
        assert!(cast_slice::<Y, u8>(&packed) == cast_slice::<Y, u8>(&y), "packing changed bits");
    }
}

fn check_every_type(rng: &mut Rng, counts: &[u32], n: usize, k: usize) {
    check::<f32, f32>(rng, counts, n, k);
    check::<bf16, bf16>(rng, counts, n, k);
    check::<bf16, f32>(rng, counts, n, k);
    check::<f16, f16>(rng, counts, n, k);
    check::<f16, f32>(rng, counts, n, k);
}

#[test]
fn every_kernel_matches_f64_on_odd_shapes() {
    let mut rng = Rng::with_seed(1);
    for k in 0..=70 {
        let counts: Vec<_> = (0..rng.usize(1..4)).map(|_| rng.u32(0..15)).collect();
        let n = rng.usize(1..20);
        check_every_type(&mut rng, &counts, n, k);
    }
}

#[test]
fn shapes_may_span_several_stretches_blocks_and_bands() {
    let mut rng = Rng::with_seed(2);
    check_every_type(&mut rng, &[1, 0, 13], 23, 4099);
    check_every_type(&mut rng, &[2, 7, 17], 9, 2049);
    check_every_type(&mut rng, &[67, 3], 203, 45);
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
    let (m, n, k) = (41, 401, 2100);
    let (x, w) = (random::<bf16>(&mut rng, m * k), random::<bf16>(&mut rng, n * k));
    for kernel in Kernel::available::<bf16>() {
        let weights = Weights::new(&w, 1, n, k).unwrap().with_kernel(kernel).unwrap();
        let mut alone = vec![0f32; m * n];
        for (x, y) in x.chunks(k).zip(alone.chunks_mut(n)) {
            grouped(x, weights, Layout::contiguous(&[0, 1]), y).unwrap();
        }
        for threads in [1, 2, 5] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let mut y = vec![0f32; m * n];
            pool.install(|| grouped(&x, weights, Layout::contiguous(&[0, m as u32]), &mut y))
                .unwrap();
            assert!(y == alone, "{kernel:?} on {threads} threads");
        }
    }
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
    let (n, k) = (5, 37);
    let (mut x, mut w) = (vec![bf16::ONE; 3 * k], vec![bf16::ONE; n * k]);
    (x[k], w[2 * k]) = (bf16::INFINITY, bf16::INFINITY);
    for kernel in Kernel::available::<bf16>() {
        let weights = Weights::new(&w, 1, n, k).unwrap().with_kernel(kernel).unwrap();
        let mut y = [0f32; 15];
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
        assert_product(x, &w[n * k..], y, [m, n, k]);
    }
}

#[test]
fn errors_name_the_argument_and_both_values() {
    fn says<T: std::fmt::Debug>(result: Result<T, Error>, expected: &str) {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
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
