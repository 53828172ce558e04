//! The quantised formats: every code, the quantisers, and the layouts of checkpoints.

use super::*;

const INT4: Format = Format::Int4 { group_size: 32, zero_points: true };
const SYMMETRIC: Format = Format::Int4 { group_size: 32, zero_points: false };

fn dequantised<T: Float>(weights: Weights<'_, T>) -> Vec<f32> {
    let mut out = vec![f32::NAN; weights.groups() * weights.n() * weights.k()];
    weights.dequantise(&mut out).unwrap();
    out
}

/// Checks that each kernel, with one row and with many, reads the only column of `weights` as `due`.
fn assert_column<T: Float>(weights: Weights<'_, T>, due: &[f32]) {
    let same = |(found, due): (&f32, &f32)| found == due || found.is_nan() && due.is_nan();
    assert!(dequantised(weights).iter().zip(due).all(same), "{weights:?}");
    for (kernel, m) in Kernel::available::<T>().flat_map(|kernel| [(kernel, 1), (kernel, 5)]) {
        let (weights, mut y) = (weights.with_kernel(kernel).unwrap(), vec![0f32; m * due.len()]);
        let x = vec![T::from_f32(1.0); m];
        grouped(&x, weights, Layout::contiguous(&[0, m as u32]), &mut y).unwrap();
        assert!(y.iter().zip(due.iter().cycle()).all(same), "{weights:?} with {m} rows");
    }
}

#[test]
fn subnormals_infinities_and_nans_keep_their_values() {
    let fp8: Vec<_> = (0..=u8::MAX).map(E4m3).collect();
    let due: Vec<_> = fp8.iter().map(|value| value.to_f32()).collect();
    assert_column::<bf16>(Weights::fp8(&fp8, &[1f32; 2], 1, 256, 1).unwrap(), &due);

    let halves: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
    let due: Vec<_> = halves.iter().map(|&half| half.into()).collect();
    assert_column(Weights::new(&halves, 1, halves.len(), 1).unwrap(), &due);

    // The value 4, under the least scales, the largest that leaves it finite, and NaN.
    let weights = Weights::<bf16>::mxfp4(&[6; 4], &[0, 1, 252, 255], 1, 4, 1).unwrap();
    assert_column(weights, &[2f32.powi(-125), 2f32.powi(-124), 2f32.powi(127), f32::NAN]);
}

#[test]
fn dequantising_gives_the_weights_of_any_kind_packed_or_not() {
    let mut rng = Rng::with_seed(7);
    for shape @ [_, _, k] in [[2, 133, 259], [3, 5, 64], [1, 0, 8], [2, 3, 0]] {
        for kind in Kind::all(&mut rng, k) {
            let w = Sample::<bf16>::new(&mut rng, kind, shape);
            assert!(exact(&dequantised(w.weights())) == w.exact, "{kind:?}");
            let packed = PackedWeights::new(w.weights()).unwrap();
            let again = PackedWeights::new(packed.weights()).unwrap();
            assert!(exact(&dequantised(again.weights())) == w.exact, "{kind:?}, packed");
        }
    }
}

#[test]
fn each_quantiser_keeps_within_its_formats_step() {
    let mut rng = Rng::with_seed(8);
    let odd = Format::Int4 { group_size: 259, zero_points: true };
    // The worst error for weights up to 1, and the root of the mean square.
    for (format, k, worst, usual) in [
        (Format::Fp8, 259, 16.0 / 448.0, 0.015),
        (Format::Int8, 259, 0.5 / 127.0, 0.0024),
        (INT4, 256, 1.1 / 15.0, 0.038),
        (odd, 259, 1.1 / 15.0, 0.04),
        (SYMMETRIC, 256, 1.01 / 8.0, 0.04),
        (Format::Mxfp4, 259, 2.0 / 8.0, 0.09),
    ] {
        // The groups' sizes are far apart, so that each has to get scales of its own.
        let (sizes, n) = ([1.0, 2f32.powi(-60), 0.0, 2f32.powi(127)], 131);
        let size = |index: usize| sizes[index / (n * k)];
        let mut w = random::<f32>(&mut rng, sizes.len() * n * k);
        w.iter_mut().enumerate().for_each(|(index, weight)| *weight *= size(index));
        let weights = Weights::new(&w, sizes.len(), n, k).unwrap();
        let back = dequantised::<f32>(QuantisedWeights::new(weights, format).unwrap().weights());
        let mut squares = 0.0;
        for (index, (back, weight)) in back.iter().zip(&w).enumerate() {
            assert!(
                (back - weight).abs() <= worst * size(index),
                "{format:?}: {back} for {weight}"
            );
            squares += if index < n * k { (back - weight).powi(2) } else { 0.0 };
        }
        let error = (squares / (n * k) as f32).sqrt();
        assert!(error < usual, "{format:?}: {error}");
    }
}

#[test]
fn weights_that_came_from_mxfp4_go_back_to_it_unchanged() {
    let w =
        Sample::<bf16>::new(&mut Rng::with_seed(9), Kind::Quantised(Format::Mxfp4), [2, 40, 99]);
    let again = QuantisedWeights::new(w.weights(), Format::Mxfp4).unwrap();
    assert!(exact(&dequantised::<f32>(again.weights())) == w.exact);
}

#[test]
fn the_quantisers_arrays_are_those_that_the_views_take() {
    let w = random::<f32>(&mut Rng::with_seed(10), 2 * 3 * 64);
    let owned = QuantisedWeights::new(Weights::new(&w, 2, 3, 64).unwrap(), INT4).unwrap();
    assert_eq!(owned.scale_type(), DType::Bf16);
    let scales: Vec<bf16> = bytemuck::pod_collect_to_vec(owned.scales());
    let view = Weights::<f32>::int4(owned.values(), &scales, owned.zero_points(), 32, 2, 3, 64);
    assert_eq!(dequantised(view.unwrap()), dequantised::<f32>(owned.weights()));
}

#[test]
fn every_int4_layout_gives_the_same_weights() {
    let (mut rng, shape @ [groups, n, k], size) = (Rng::with_seed(11), [2, 20, 48], 16);
    let mut nibbles = |count| (0..count).map(|_| rng.u32(..16)).collect::<Vec<_>>();
    let (values, zero_points) = (nibbles(groups * n * k), nibbles(groups * n * k / size));
    let scales = random::<f16>(&mut rng, zero_points.len());
    let weight = |index: usize| {
        (values[index] as f32 - zero_points[index / size] as f32) * scales[index / size].to_f32()
    };
    let due: Vec<_> = (0..values.len()).map(weight).collect();

    fn transpose<T: Copy>(matrices: &[T], [rows, columns]: [usize; 2]) -> Vec<T> {
        let indices = || (0..rows * columns).map(|index| index % rows * columns + index / rows);
        matrices.chunks(rows * columns).flat_map(|all| indices().map(|index| all[index])).collect()
    }
    let pack = |numbers: &[u32], row: usize, order: [usize; 8]| -> Vec<i32> {
        let word = |eight: &[u32]| {
            order.iter().rfold(0, |all, &at| all << 4 | eight.get(at).unwrap_or(&0))
        };
        numbers.chunks(row).flat_map(|row| row.chunks(8)).map(|eight| word(eight) as i32).collect()
    };
    let (in_order, awq) = ([0, 1, 2, 3, 4, 5, 6, 7], [0, 2, 4, 6, 1, 3, 5, 7]);
    let (along_k, points) = (pack(&values, k, in_order), transpose(&zero_points, [n, k / size]));
    let less_one =
        pack(&points, n, in_order).into_iter().map(|word| word.wrapping_sub(0x1111_1111));
    let (gptq, by_group) = (transpose(&along_k, [n, k / 8]), transpose(&scales, [n, k / size]));
    let along_n = transpose(&pack(&points, n, in_order), [k / size, n.div_ceil(8)]);

    for (name, values, scales, zero_points) in [
        ("gptq", &gptq, &by_group, less_one.collect()),
        ("GPTQ_v2", &gptq, &by_group, pack(&points, n, in_order)),
        ("awq", &pack(&transpose(&values, [n, k]), n, awq), &by_group, pack(&points, n, awq)),
        ("compressed-tensors", &along_k, &scales, along_n),
    ] {
        let read = |zero_points| {
            QuantisedWeights::from_int4(
                name.parse().unwrap(),
                values,
                scales,
                Some(zero_points),
                size,
                shape,
            )
        };
        assert_eq!(dequantised::<f32>(read(&zero_points).unwrap().weights()), due, "{name}");
        says(read(&zero_points[1..]), "`zero_points` has 17 elements");
    }
}

#[test]
fn errors_name_the_scales_or_the_group_size() {
    type W<'a> = Weights<'a, f32>;
    let (bytes, scales) = ([0u8; 2 * 129 * 96], [1f32; 2 * 129 * 3]);
    let nibbles = &bytes[..2 * 129 * 48];
    says(
        W::fp8(cast_slice(&bytes), &scales[..2], 2, 129, 96),
        "`scales` has 2 elements, but groups × ⌈n / 128⌉ × ⌈k / 128⌉ is 2 × 2 × 1 = 4",
    );
    says(W::int8(cast_slice(&bytes), &scales, 2, 129, 96), "`scales` has 774 elements");
    says(W::mxfp4(nibbles, &bytes[..5], 2, 129, 96), "`scales` has 5 elements");
    says(W::mxfp4(&bytes, &bytes[..774], 2, 129, 96), "`values` has 24768 elements");
    says(W::int4(nibbles, &scales, None, 16, 2, 129, 96), "`scales` has 774 elements");
    says(W::int4(nibbles, &scales, Some(&[]), 32, 2, 129, 96), "`zero_points` has 0 elements");
    let weights = Weights::new(&scales[..96], 1, 1, 96).unwrap();
    for group_size in [0, 4, 48, 64, usize::MAX] {
        says(W::int4(nibbles, &scales, None, group_size, 2, 129, 96), "`group_size` is");
        says(
            QuantisedWeights::new(weights, Format::Int4 { group_size, zero_points: true }),
            "try 32",
        );
    }
    let layout = Layout::contiguous(&[0, 1]);
    says(grouped_fp8(&[E4m3(0); 96], &[], weights, layout, &mut [0f32]), "`scales` has 0 elements");
    says(weights.dequantise(&mut [0f32]), "`out` has 1 elements");

    for (wrong, format) in [f32::NAN, f32::NEG_INFINITY, f32::MAX].into_iter().zip([
        Format::Fp8,
        Format::Mxfp4,
        Format::Int4 { group_size: 2, zero_points: false },
    ]) {
        says(
            QuantisedWeights::new(Weights::new(&[0.0, wrong], 1, 1, 2).unwrap(), format),
            "`weights` holds",
        );
    }
}
