//! Loses a rank in the middle of training, and finishes with the others.
//!
//!     tenon run -n 4 --keep-going -- target/release/examples/elastic

use tenon::{Config, ErrorKind, Group, Op, Result};

const SAMPLES: usize = 120;
const STEPS: usize = 200;

fn main() -> Result<()> {
    let mut group = tenon::connect(Config::new())?;
    let doomed = group.rank() == 0 && group.size() > 1;
    // The weights after each step. A real job would keep only the last two.
    let mut history = vec![[0.0; 2]];
    let mut recovering = false;

    while recovering || history.len() <= STEPS {
        if doomed && history.len() == STEPS / 2 {
            std::process::abort();
        }
        let outcome = if recovering {
            rewind(&mut group, &mut history)
        } else {
            step(&mut group, &mut history)
        };
        recovering = match outcome {
            Ok(()) => false,
            Err(error) if error.kind() == ErrorKind::RankFailed => {
                println!("lost ranks {:?}: {error}", error.ranks());
                group = group.shrink()?;
                true
            }
            Err(error) => return Err(error),
        };
    }

    let [slope, intercept] = history[STEPS];
    println!("ranks {:?} fitted y = {slope:.3} x + {intercept:.3}", group.members());
    assert!((slope - 3.0).abs() < 1e-3 && (intercept - 0.5).abs() < 1e-3);
    Ok(())
}

/// The step that failed here may have succeeded elsewhere, so all go back to one that all have.
fn rewind(group: &mut Group, history: &mut Vec<[f64; 2]>) -> Result<()> {
    let mut steps = [history.len() as u64];
    group.all_reduce(&mut steps, Op::Min)?;
    history.truncate(steps[0] as usize);
    Ok(())
}

/// One step of fitting a line to `y = 3 x + 0.5`, with the samples shared among today's ranks.
fn step(group: &mut Group, history: &mut Vec<[f64; 2]>) -> Result<()> {
    let [slope, intercept] = history[history.len() - 1];
    let mut gradient = [0.0; 2];
    for sample in (group.rank()..SAMPLES).step_by(group.size()) {
        let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
        let error = slope * x + intercept - (3.0 * x + 0.5);
        gradient = [gradient[0] + error * x, gradient[1] + error];
    }
    // A failed call leaves its buffer unspecified, so the weights change only after it.
    group.all_reduce(&mut gradient, Op::Sum)?;
    let rate = 0.5 / SAMPLES as f64;
    history.push([slope - rate * gradient[0], intercept - rate * gradient[1]]);
    Ok(())
}
