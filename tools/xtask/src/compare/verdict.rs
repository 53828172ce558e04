//! Whether speed-ups reach their targets, in words.

use super::case::{Case, Target};
use super::page;
use super::statistics::geometric_mean;

/// Whether every peer of a case gave times.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Complete,
    /// The peer that is absent might have been the fastest. So a target can be missed, but not met.
    Incomplete,
}

/// Judges `speed_ups`, which has one for each of the case's sizes.
pub(crate) fn judge(
    case: &Case,
    speed_ups: &[f64],
    target: &Target,
    field: Field,
) -> Option<String> {
    let judge = |value: f64, target: Option<f64>| {
        let Some(target) = target else { return page::factor(value) };
        let outcome = match field {
            Field::Incomplete if value >= target => "not measured",
            _ => outcome(value >= target),
        };
        format!("{value:.2}× (target {target}×, {outcome})")
    };
    let least = speed_ups.iter().copied().reduce(f64::min)?;
    Some(match *target {
        Target::Overall { mean, worst } => {
            let mean = judge(geometric_mean(speed_ups)?, Some(mean));
            format!("geometric mean {mean}, worst size {}", judge(least, worst))
        }
        Target::AtEverySize(target) => format!("worst size {}", judge(least, Some(target))),
        Target::AtEachSize(targets) => {
            let each = case.sizes.iter().enumerate().map(|(index, &size)| {
                let judged = judge(speed_ups[index], targets.get(index).copied());
                format!("at {} {judged}", case.job.show(size))
            });
            each.collect::<Vec<_>>().join(", ")
        }
    })
}

pub(crate) fn outcome(met: bool) -> &'static str {
    if met { "met" } else { "missed" }
}
