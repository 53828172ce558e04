//! Counts the wrong elements in the rows that dispatch delivers and in the output of combine. A
//! missing element and a NaN both count as wrong.

use tenon::{DType, E4m3, Float};

use super::Shape;
use super::batch::Batch;
use super::routing::{self, Pick};

/// The values that share a scale in FP8.
const BLOCK: usize = 128;

pub(super) fn wrong_rows<T: Float>(batch: &Batch<T>, expected: &[Pick], values: &[T]) -> usize {
    let hidden = batch.shape.hidden;
    let right = values.chunks(hidden).zip(expected).map(|(row, pick)| {
        let pairs = row.iter().zip(batch.token(pick.token));
        pairs.filter(|(got, expected)| got.to_f32() == expected.to_f32()).count()
    });
    values.len().max(expected.len() * hidden) - right.sum::<usize>()
}

pub(super) fn wrong_fp8_rows<T: Float>(
    batch: &Batch<T>,
    expected: &[Pick],
    values: &[E4m3],
    scales: &[f32],
) -> usize {
    let hidden = batch.shape.hidden;
    let blocks = values.chunks(hidden).flat_map(|row| row.chunks(BLOCK)).zip(scales);
    let originals = expected.iter().flat_map(|pick| batch.token(pick.token).chunks(BLOCK));
    let right = blocks.zip(originals).map(|((block, scale), original)| {
        let original = original.iter().map(|value| value.to_f32());
        let largest = original.clone().map(f32::abs).fold(1e-4, f32::max);
        // E4M3 has three mantissa bits, so rounding is off by at most 1/16 of the value. The second
        // term allows for subnormals, whose step depends on the block's scale.
        let near = |got: f32, expected: f32| {
            (got - expected).abs() <= expected.abs() / 16.0 + largest / 2e5
        };
        block
            .iter()
            .zip(original)
            .filter(|(got, expected)| near(got.to_f32() * scale, *expected))
            .count()
    });
    values.len().max(expected.len() * hidden) - right.sum::<usize>()
}

/// Allows for one rounding to `T`, and for sums in `f32` in any order.
pub(super) fn wrong_output<T: Float>(batch: &Batch<T>, rank: usize, output: &[T]) -> usize {
    let Shape { hidden, top_k, .. } = batch.shape;
    let rounding = match T::DTYPE {
        DType::Bf16 => 2f32.powi(-8),
        DType::F16 => 2f32.powi(-11),
        _ => f32::EPSILON,
    };
    let slack = 1e-6 * (top_k * top_k) as f32;
    let (mut picks, mut sums) = (routing::picks(batch.shape, rank), vec![0.0; hidden]);
    let right = output.chunks(hidden).map(|token| {
        sums.fill(0.0);
        for pick in picks.by_ref().take(top_k) {
            for (sum, value) in sums.iter_mut().zip(batch.expert_output(pick)) {
                *sum += pick.weight * value.to_f32();
            }
        }
        let near =
            |got: f32, expected: f32| (got - expected).abs() <= expected.abs() * rounding + slack;
        token.iter().zip(&sums).filter(|(got, expected)| near(got.to_f32(), **expected)).count()
    });
    output.len() - right.sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> (Batch<f32>, Vec<Pick>) {
        let batch = Batch::new(Shape { tokens: 2, hidden: 5, experts: 4, top_k: 1 }, 1).unwrap();
        let picks = routing::picks(batch.shape, 0).collect();
        (batch, picks)
    }

    #[test]
    fn a_changed_or_missing_element_of_a_row_is_wrong() {
        let (batch, expected) = example();
        let mut values = [batch.token(0), batch.token(1)].concat();
        assert_eq!(wrong_rows(&batch, &expected, &values), 0);
        assert_eq!(wrong_rows(&batch, &expected, &values[..5]), 5);
        values[7] = f32::NAN;
        assert_eq!(wrong_rows(&batch, &expected, &values), 1);
    }

    #[test]
    fn an_fp8_row_with_the_wrong_scale_is_wrong() {
        let (batch, expected) = example();
        let values = [batch.token(0), batch.token(1)].concat();
        let values: Vec<_> = values.iter().map(|value| E4m3::from_f32(value * 64.0)).collect();
        assert_eq!(wrong_fp8_rows(&batch, &expected, &values, &[1.0 / 64.0; 2]), 0);
        assert_eq!(wrong_fp8_rows(&batch, &expected, &values, &[1.0 / 64.0, 1.0 / 32.0]), 5);
    }

    #[test]
    fn an_output_that_was_not_weighted_is_wrong() {
        let (batch, picks) = example();
        let wrong = |weight: fn(&Pick) -> f32| {
            let terms =
                |&pick| batch.expert_output(pick).iter().map(move |value| value * weight(&pick));
            wrong_output(&batch, 0, &picks.iter().flat_map(terms).collect::<Vec<_>>())
        };
        assert_eq!((wrong(|pick| pick.weight), wrong(|_| 1.0)), (0, 10));
    }
}
