//! Every instruction set against one-value-at-a-time references, bit for bit.

use bytemuck::cast_slice;

use super::isa::{self, Table};
use super::*;
use crate::{bf16, f16};

const LENGTHS: [usize; 10] = [0, 1, 15, 16, 63, 64, 127, 128, 200, 2880];

/// Numbers of both signs over many magnitudes.
fn row<T: Float>(len: usize, seed: usize) -> Vec<T> {
    let number = |index: usize| {
        let bits = ((index + 7919 * seed) as u32).wrapping_mul(0x9e37_79b1);
        (bits as i32 as f32) * 2f32.powi(-20 - (bits % 24) as i32)
    };
    (0..len).map(|index| T::from_f32(number(index))).collect()
}

fn bits<T: Float>(row: &[T]) -> &[u8] {
    cast_slice(row)
}

fn check_scaling<T: Float, X: Fp8>(table: &Table, largest: f32) {
    for (len, power_of_two) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
        let mut row = row::<T>(len, len);
        row.iter_mut().skip(256).take(SCALE_BLOCK).for_each(|value| *value = T::zeroed());
        let (mut values, mut scales) =
            (vec![X::from_f32(1.0); len], vec![0.0; len.div_ceil(SCALE_BLOCK)]);
        let mut back = vec![T::zeroed(); len];
        table.quantise(&row, &mut values, &mut scales, power_of_two);
        table.dequantise(&values, &scales, &mut back);

        for (block, &scale) in row.chunks(SCALE_BLOCK).zip(&scales) {
            let exact =
                block.iter().map(|value| value.to_f32().abs()).fold(1e-4, f32::max) / largest;
            let power = f64::from(exact).log2().ceil().exp2() as f32;
            assert_eq!(scale, if power_of_two { power } else { exact });
        }
        for index in 0..len {
            let scale = scales[index / SCALE_BLOCK];
            let due = X::from_f32(row[index].to_f32() / scale);
            assert_eq!(bytemuck::bytes_of(&values[index]), bytemuck::bytes_of(&due));
            assert_eq!(bits(&[back[index]]), bits(&[T::from_f32(values[index].to_f32() * scale)]));
        }
    }

    for (odd, power_of_two) in [(f32::NAN, false), (-f32::NAN, true), (f32::INFINITY, true)] {
        let (mut row, mut values, mut scales) = (row::<T>(200, 0), [X::zeroed(); 200], [0.0; 2]);
        row[150] = T::from_f32(odd);
        table.quantise(&row, &mut values, &mut scales, power_of_two);
        table.dequantise(&values, &scales, &mut row);
        assert!(row[..SCALE_BLOCK].iter().all(|value| value.to_f32().is_finite()));
        assert!(row[SCALE_BLOCK..].iter().all(|value| value.to_f32().is_nan()));
    }
}

fn check_sums<T: Float, O: Float>(table: &Table, add: fn(&Table, &[Term<'_, T>], &mut [O])) {
    for (len, count) in LENGTHS.into_iter().flat_map(|len| [0, 1, 3, 40].map(|count| (len, count)))
    {
        let rows: Vec<_> =
            (0..count).map(|seed| (row::<T>(len, seed), row(len, seed + 50))).collect();
        let terms: Vec<_> = (rows.iter().enumerate())
            .map(|(index, (row, partial))| match index % 3 {
                1 => Term::Partial(partial),
                _ => Term::Weighted(row, 0.3 - 0.07 * index as f32),
            })
            .collect();
        let sum = |index: usize| {
            let numbers = terms.iter().map(|term| match term {
                Term::Weighted(row, weight) => row[index].to_f32() * weight,
                Term::Partial(row) => row[index],
            });
            O::from_f32(numbers.reduce(|total, number| total + number).unwrap_or(0.0))
        };
        let mut out = row::<O>(len, 99);
        add(table, &terms, &mut out);
        assert_eq!(bits(&out), bits(&(0..len).map(sum).collect::<Vec<_>>()), "{count} × {len}");
    }
}

fn check<T: Float>(table: &Table) {
    check_scaling::<T, E4m3>(table, 448.0);
    check_scaling::<T, E4m3Fnuz>(table, 240.0);
    check_sums::<T, T>(table, Table::weighted_sum);
    check_sums::<T, f32>(table, Table::partial_sum);
}

fn check_table(table: &Table) {
    check::<f32>(table);
    check::<f16>(table);
    check::<bf16>(table);
}

crate::isa::test_each_set!(check_table);

#[test]
fn only_the_values_that_all_slices_have_are_touched() {
    let mut out = [9.0f32; 3];
    weighted_sum(&[Term::Weighted(&[1.0f32; 70], 2.0), Term::Partial(&[1.0; 2])], &mut out);
    assert_eq!(out, [3.0, 3.0, 9.0]);

    let (mut values, mut scales) = ([E4m3(0); 200], [0.0]);
    quantise(&[448.0f32; 300], &mut values, &mut scales, false);
    assert_eq!(values.iter().filter(|&&value| value == E4m3::MAX).count(), SCALE_BLOCK);
    dequantise(&values[..2], &scales, &mut out);
    assert_eq!(out, [448.0, 448.0, 9.0]);
}

#[test]
fn a_row_comes_back_from_fp8_rounded() {
    let (mut values, mut scales, mut back) = ([E4m3(0); 2], [0.0], [0.0f32; 2]);
    quantise(&[896.0f32, 6.1], &mut values, &mut scales, false);
    dequantise(&values, &scales, &mut back);
    assert_eq!((scales, back), ([2.0], [896.0, 6.0]));
}

#[test]
fn a_partial_sum_is_added_with_no_weight() {
    let mut sum = [0.0f32; 2];
    weighted_sum(&[Term::Weighted(&[2.0f32, 4.0], 0.5), Term::Partial(&[10.0, 20.0])], &mut sum);
    assert_eq!(sum, [11.0, 22.0]);
}
