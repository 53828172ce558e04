//! The check of a few tokens of the layer's output against sums in `f64`.

use tenon::Float;

use super::routing::Routing;
use crate::bench::experts::{self, Matrices};

/// The most tokens to check. They are evenly spaced, from the first to the last.
const SAMPLE: usize = 4;
/// How many roundings' worth of error to allow. The layer may round at each of its four stages.
const ROUNDINGS: f64 = 8.0;
/// The relative error of a long sum in `f32`, counted as part of a rounding.
const DRIFT: f64 = 3e-5;

/// A layer whose `up` matrices hold the gate in their first halves.
pub(super) struct Reference<'a, T> {
    pub(super) up: &'a Matrices<T>,
    pub(super) down: &'a Matrices<T>,
    pub(super) hidden: usize,
    pub(super) inner: usize,
}

impl<T: Float> Reference<'_, T> {
    pub(super) fn count_wrong(&self, x: &[T], routing: &Routing, output: &[T]) -> usize {
        let (hidden, tokens) = (self.hidden, x.len() / self.hidden);
        let (top_k, sample) = (routing.ids.len() / tokens, tokens.min(SAMPLE));
        let (relative, least) = experts::rounding::<T>();
        experts::sum_in_parallel(sample, &|index| {
            let token = index * (tokens - 1) / (sample - 1).max(1);
            let picks = routing.ids.iter().zip(&routing.weights).skip(token * top_k).take(top_k);
            let mut due = vec![Sum::default(); hidden];
            for (&id, &weight) in picks {
                self.add_expert(
                    id as usize,
                    weight.into(),
                    &x[token * hidden..][..hidden],
                    &mut due,
                );
            }
            let is_right = |(y, sum): &(&T, Sum)| {
                let size = sum.value.abs() + sum.squares.sqrt();
                let allowed = ROUNDINGS * ((relative + DRIFT) * size + least);
                (f64::from(y.to_f32()) - sum.value).abs() <= allowed
            };
            hidden - output[token * hidden..].iter().zip(due).filter(is_right).count()
        })
    }

    /// Adds one expert's weighted result for `token` to `output`.
    fn add_expert(&self, expert: usize, weight: f64, token: &[T], output: &mut [Sum]) {
        let project = |row| -> f64 {
            self.up.row(expert, row).iter().zip(token).map(|(w, x)| w * f64::from(x.to_f32())).sum()
        };
        let gate = |row| {
            let (gate, up) = (project(row), project(self.inner + row));
            gate / (1.0 + (-gate).exp()) * up
        };
        let gated = Vec::from_iter((0..self.inner).map(gate));
        for (row, sum) in output.iter_mut().enumerate() {
            for term in self.down.row(expert, row).iter().zip(&gated).map(|(w, x)| weight * w * x) {
                sum.value += term;
                sum.squares += term * term;
            }
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Sum {
    value: f64,
    /// Of the terms. Their rounding errors are independent, so they add up as the root of this.
    squares: f64,
}

#[cfg(test)]
mod tests {
    use tenon::bf16;
    use tenon::moe::{Activation, Experts, Gate, Layer};

    use super::*;
    use crate::bench::experts::Shape;
    use crate::bench::layer::small_tokens;

    #[test]
    fn the_check_finds_one_wrong_pick_of_the_first_or_the_last_token() {
        let (groups, hidden, inner, tokens) = (6, 40, 24, 9);
        let matrices = |n, k| Matrices::<bf16>::random("W", Shape { groups, n, k }, None).unwrap();
        let (up, down) = (&matrices(2 * inner, hidden), &matrices(hidden, inner));
        let (w_up, w_down) = (up.weights().unwrap(), down.weights().unwrap());
        let experts = Experts::new(w_up, w_down, Gate::Halves, Activation::Silu).unwrap();
        let x = small_tokens(tokens, hidden).unwrap();
        let routing =
            Routing { weights: vec![0.5; 18], ..Routing::new(0, tokens, groups, 2).unwrap() };
        let count_wrong = |ids: &[i32]| {
            let mut output = x.clone();
            Layer::new().forward(&experts, &x, ids, &routing.weights, &mut output).unwrap();
            Reference { up, down, hidden, inner }.count_wrong(&x, &routing, &output)
        };
        assert_eq!(count_wrong(&routing.ids), 0);
        for pick in [0, 17] {
            let mut ids = routing.ids.clone();
            ids[pick] = -1;
            assert!(count_wrong(&ids) > 0);
        }
    }
}
