//! Progress on a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Drawn between timed steps and never by a timer, which would disturb them. Hidden off a terminal.
pub(super) fn bar(steps: usize, unit: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}");
    ProgressBar::new(steps as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(unit)
        .with_finish(ProgressFinish::AndClear)
}
