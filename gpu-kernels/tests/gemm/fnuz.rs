//! The variant of FP8 that gfx942 has, alone and beside the other. No variant is read as the other.

use fastrand::Rng;
use tenon_cpu_kernels::{E4m3, E4m3Fnuz, Float, bf16, f16};
use tenon_gpu_kernels::gemm::{Gemm, Layout, Weights};
use tenon_gpu_kernels::{Architecture, Gpu, GpuBuffer, Stream};
use tenon_transport_core::Result;

use crate::{assert_refused, with_variable};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Plain,
    E4m3,
    Fnuz,
}

/// The formats of the rows and of the weights.
const PAIRS: [[Format; 2]; 5] = [
    [Format::Fnuz, Format::Fnuz],
    [Format::Fnuz, Format::E4m3],
    [Format::Fnuz, Format::Plain],
    [Format::E4m3, Format::Fnuz],
    [Format::Plain, Format::Fnuz],
];

/// Multiplies one group of `rows`, and asserts that each sum is exact. Each operand's numbers must
/// be ones that its format holds. In FP8 the rows have a scale of 2, and the weights one of 4.
fn compare<T: Float>(
    stream: &Stream,
    formats: [Format; 2],
    [x, w]: [&[f32]; 2],
    k: usize,
) -> Result<()> {
    fn upload<E: bytemuck::Pod>(
        stream: &Stream,
        numbers: &[f32],
        convert: fn(f32) -> E,
    ) -> GpuBuffer<E> {
        stream.upload(&Vec::from_iter(numbers.iter().copied().map(convert))).unwrap()
    }
    let (rows, n, blocks) = (x.len() / k, w.len() / k, k.div_ceil(128));
    let plain = [x, w].map(|numbers| upload(stream, numbers, T::from_f32));
    let e4m3 = [x, w].map(|numbers| upload(stream, numbers, E4m3::from_f32));
    let fnuz = [x, w].map(|numbers| upload(stream, numbers, E4m3Fnuz::from_f32));
    let x_scales = stream.upload(&vec![2f32; rows * blocks])?;
    let w_scales = stream.upload(&vec![4f32; n.div_ceil(128) * blocks])?;
    let (offsets, mut y) = (stream.upload(&[0, rows as u32])?, stream.zeros::<T>(rows * n)?);
    let (mut gemm, layout) = (Gemm::new(stream)?, Layout::contiguous(&offsets));
    let weights = match formats[1] {
        Format::Plain => Weights::new(&plain[1], 1, n, k),
        Format::E4m3 => Weights::fp8(&e4m3[1], &w_scales, 1, n, k),
        Format::Fnuz => Weights::fp8_fnuz(&fnuz[1], &w_scales, 1, n, k),
    }?;
    match formats[0] {
        Format::Plain => gemm.grouped(&plain[0], weights, layout, &mut y),
        Format::E4m3 => gemm.grouped_fp8(&e4m3[0], &x_scales, weights, layout, &mut y),
        Format::Fnuz => gemm.grouped_fp8(&fnuz[0], &x_scales, weights, layout, &mut y),
    }?;

    let scale = |format, scale| if format == Format::Plain { 1.0 } else { scale };
    let scale = scale(formats[0], 2.0) * scale(formats[1], 4.0);
    let number = |value: T| Some(value.to_f32()).filter(|value| !value.is_nan());
    for (i, y) in stream.download(&y)?.into_iter().enumerate() {
        let (row, column) = (i / n, i % n);
        let sum: f32 = (0..k).map(|at| x[row * k + at] * w[column * k + at]).sum();
        assert_eq!(number(y), number(T::from_f32(sum * scale)), "{formats:?} at {row}, {column}");
    }
    Ok(())
}

/// Every number of `format` in 16 rows of 16, and then 8 rows of which one has a NaN.
fn every_code(format: Format) -> Vec<f32> {
    let value = |code| match format {
        Format::Fnuz => E4m3Fnuz(code).to_f32(),
        _ => E4m3(code).to_f32(),
    };
    let finite = (0..=255).map(value).map(|value| if value.is_nan() { 0.0 } else { value });
    finite.chain((0..8 * 16).map(|i| if i == 21 { f32::NAN } else { 0.0 })).collect()
}

fn check_or_expect_refusal() {
    let stream = Gpu::open(0).unwrap().stream().unwrap();
    let mut rng = Rng::with_seed(0);
    let mut random = |len| Vec::from_iter((0..len).map(|_| f32::from(rng.i8(-4..=4))));
    let (x, w) = (random(67 * 144), random(40 * 144));
    let identity = Vec::from_iter((0..16 * 16).map(|i| f32::from(i % 17 == 0)));
    for formats in PAIRS {
        let result = compare::<bf16>(&stream, formats, [&x, &w], 144);
        if stream.gpu().architecture() != Architecture::Gfx("gfx942") {
            let name = if formats[1] == Format::Fnuz { "weights" } else { "x" };
            assert_refused(result.clone(), &format!("`{name}` is in e4m3fnuz"));
            assert_refused(result, "quantise it to e4m3fn");
            continue;
        }
        result.unwrap();
        let [x, w] = formats.map(every_code);
        for operands in [[&x[..], &identity], [&identity, &w]] {
            compare::<bf16>(&stream, formats, operands, 16).unwrap();
            compare::<f16>(&stream, formats, operands, 16).unwrap();
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask hip`"]
fn gfx942_takes_fnuz_beside_any_format_and_other_gpus_refuse_it() {
    check_or_expect_refusal();
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_amd_gfx90a_refuses_fnuz() {
    if with_variable("STAND_IN_ARCHITECTURE", "gfx90a".as_ref()) {
        assert_eq!(Gpu::open(0).unwrap().architecture(), Architecture::Gfx("gfx90a"));
        check_or_expect_refusal();
    }
}
