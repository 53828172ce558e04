//! Loses rank 0 in the middle of training, gets it back with the weights from a peer, and ends with
//! the loss of an undisturbed run.
//!
//!     tenon run -n 4 --restart -- target/release/examples/elastic
//!
//! With `--keep-going` in place of `--restart`, no replacement comes, and the others finish alone.

use std::time::Duration;

use tenon::{Config, ErrorKind, Group, Op, Result};

const SAMPLES: usize = 120;
const STEPS: usize = 60;
const RATE: f64 = 0.1;
/// How long the survivors wait for a replacement.
const PATIENCE: Duration = Duration::from_secs(5);

/// A line that is fitted to `y = 3 x + 0.5`.
#[derive(Default)]
struct Model {
    steps: usize,
    weights: [f64; 2],
}

fn main() -> Result<()> {
    let mut group = tenon::connect(Config::new())?;
    let is_replacement = group.newcomers().contains(&group.rank());
    let is_doomed = group.rank() == 0 && group.size() > 1 && !is_replacement;
    let (mut model, mut has_shrunk) = (Model::default(), false);

    while let Err(error) = train(&mut group, &mut model, has_shrunk, is_doomed) {
        if error.kind() != ErrorKind::RankFailed {
            return Err(error);
        }
        println!("lost ranks {:?}: {error}", error.ranks());
        (group, has_shrunk) = (group.shrink()?, true);
    }

    let mut undisturbed = Model::default();
    (0..STEPS).for_each(|_| undisturbed.update(undisturbed.gradient(0, 1)));
    let (loss, expected) = (model.loss(), undisturbed.loss());
    println!("ranks {:?} end with loss {loss:.9}; undisturbed: {expected:.9}", group.members());
    assert!((loss - expected).abs() < 1e-9 * expected);
    Ok(())
}

/// Trains to the end, with the samples shared among today's ranks.
fn train(group: &mut Group, model: &mut Model, has_shrunk: bool, is_doomed: bool) -> Result<()> {
    if has_shrunk && let Some(grown) = group.grow(PATIENCE)? {
        *group = grown;
    }
    catch_up(group, model)?;
    while model.steps < STEPS {
        if is_doomed && model.steps == STEPS / 2 {
            std::process::abort();
        }
        // A failed call leaves its buffer unspecified, so the weights change only after it.
        let mut gradient = model.gradient(group.rank(), group.size());
        group.all_reduce(&mut gradient, Op::Sum)?;
        model.update(gradient);
    }
    Ok(())
}

/// Gives all the model of the rank that has come furthest. A replacement has none yet, and the step
/// that failed on one survivor may have succeeded on another.
fn catch_up(group: &mut Group, model: &mut Model) -> Result<()> {
    let mut steps = vec![0; group.size()];
    group.all_gather(&[model.steps], &mut steps)?;
    let donor = (0..group.size()).max_by_key(|&rank| steps[rank]).expect("a group has a rank");
    let mut weights = model.weights;
    group.broadcast(&mut weights, donor)?;
    if model.steps < steps[donor] {
        println!("took the weights of step {} from rank {}", steps[donor], group.members()[donor]);
    }
    *model = Model { steps: steps[donor], weights };
    Ok(())
}

impl Model {
    /// A sample's input, and how far off the model is there.
    fn error(&self, sample: usize) -> (f64, f64) {
        let ([slope, intercept], x) = (self.weights, 2.0 * sample as f64 / SAMPLES as f64 - 1.0);
        (x, slope * x + intercept - (3.0 * x + 0.5))
    }

    fn loss(&self) -> f64 {
        (0..SAMPLES).map(|sample| self.error(sample).1.powi(2)).sum::<f64>() / SAMPLES as f64
    }

    /// The sum over the samples that `rank` of `size` has.
    fn gradient(&self, rank: usize, size: usize) -> [f64; 2] {
        let errors = (rank..SAMPLES).step_by(size).map(|sample| self.error(sample));
        errors
            .fold([0.0; 2], |[slope, intercept], (x, error)| [slope + error * x, intercept + error])
    }

    fn update(&mut self, gradient: [f64; 2]) {
        self.weights = [0, 1].map(|at| self.weights[at] - RATE * gradient[at] / SAMPLES as f64);
        self.steps += 1;
    }
}
