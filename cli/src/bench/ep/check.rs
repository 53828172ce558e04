//! Counting wrong elements. One that is missing, or is not a number, is wrong.

use tenon::{DType, E4m3, Float};

use super::Shape;
use super::batch::{Batch, Pick};

/// The values that share a scale in FP8.
const BLOCK: usize = 128;

pub(super) fn wrong_rows<T: Float>(batch: &Batch<T>, due: &[Pick], values: &[T]) -> usize {
    let hidden = batch.shape.hidden;
    let right = values.chunks(hidden).zip(due).map(|(row, pick)| {
        let pairs = row.iter().zip(batch.token(pick.token));
        pairs.filter(|(got, due)| got.to_f32() == due.to_f32()).count()
    });
    values.len().max(due.len() * hidden) - right.sum::<usize>()
}

pub(super) fn wrong_fp8_rows<T: Float>(
    batch: &Batch<T>,
    due: &[Pick],
    values: &[E4m3],
    scales: &[f32],
) -> usize {
    let hidden = batch.shape.hidden;
    let blocks = values.chunks(hidden).flat_map(|row| row.chunks(BLOCK)).zip(scales);
    let originals = due.iter().flat_map(|pick| batch.token(pick.token).chunks(BLOCK));
    let right = blocks.zip(originals).map(|((block, scale), original)| {
        let original = original.iter().map(|value| value.to_f32());
        let largest = original.clone().map(f32::abs).fold(1e-4, f32::max);
        // Half of the last of three mantissa bits, or of the step between subnormals.
        let near = |got: f32, due: f32| (got - due).abs() <= due.abs() / 16.0 + largest / 2e5;
        block.iter().zip(original).filter(|(got, due)| near(got.to_f32() * scale, *due)).count()
    });
    values.len().max(due.len() * hidden) - right.sum::<usize>()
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
    let (mut picks, mut sums) = (batch.picks(rank), vec![0.0; hidden]);
    let right = output.chunks(hidden).map(|token| {
        sums.fill(0.0);
        for pick in picks.by_ref().take(top_k) {
            for (sum, value) in sums.iter_mut().zip(batch.answer(pick)) {
                *sum += pick.weight * value.to_f32();
            }
        }
        let near = |got: f32, due: f32| (got - due).abs() <= due.abs() * rounding + slack;
        token.iter().zip(&sums).filter(|(got, due)| near(got.to_f32(), **due)).count()
    });
    output.len() - right.sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> (Batch<f32>, Vec<Pick>) {
        let batch = Batch::new(Shape { tokens: 2, hidden: 5, experts: 4, top_k: 1 }, 1).unwrap();
        let picks = batch.picks(0).collect();
        (batch, picks)
    }

    #[test]
    fn a_changed_or_missing_element_of_a_row_is_wrong() {
        let (batch, due) = example();
        let mut values = [batch.token(0), batch.token(1)].concat();
        assert_eq!(wrong_rows(&batch, &due, &values), 0);
        assert_eq!(wrong_rows(&batch, &due, &values[..5]), 5);
        values[7] = f32::NAN;
        assert_eq!(wrong_rows(&batch, &due, &values), 1);
    }

    #[test]
    fn an_fp8_row_with_the_wrong_scale_is_wrong() {
        let (batch, due) = example();
        let values = [batch.token(0), batch.token(1)].concat();
        let values: Vec<_> = values.iter().map(|value| E4m3::from_f32(value * 64.0)).collect();
        assert_eq!(wrong_fp8_rows(&batch, &due, &values, &[1.0 / 64.0; 2]), 0);
        assert_eq!(wrong_fp8_rows(&batch, &due, &values, &[1.0 / 64.0, 1.0 / 32.0]), 5);
    }

    #[test]
    fn an_output_that_was_not_weighted_is_wrong() {
        let (batch, picks) = example();
        let wrong = |weight: fn(&Pick) -> f32| {
            let terms = |&pick| batch.answer(pick).iter().map(move |value| value * weight(&pick));
            wrong_output(&batch, 0, &picks.iter().flat_map(terms).collect::<Vec<_>>())
        };
        assert_eq!((wrong(|pick| pick.weight), wrong(|_| 1.0)), (0, 10));
    }
}
