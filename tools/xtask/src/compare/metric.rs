//! Extra rows of a table: measurements of Tenon's runs other than the time, such as GFLOP/s.

use anyhow::Result;

use super::job::{Job, Size};
use super::page;
use super::tenon::Row;
use super::verdict::outcome;

/// A field of `tenon bench --json`, or the quotient of two from the same run.
pub(crate) struct Metric {
    pub(crate) label: &'static str,
    field: &'static str,
    divisor: Option<&'static str>,
    pub(crate) show: fn(f64) -> String,
    pub(crate) limit: Option<Limit>,
    /// The largest size at which the metric is shown.
    pub(crate) largest: Size,
}

/// A metric's target.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    /// The largest acceptable value at any size, and the unit that is printed after it.
    AtMost(f64, &'static str),
    /// The least acceptable value, from a size up.
    AtLeast(f64, Size),
}

impl Metric {
    pub(crate) const fn plain(label: &'static str, field: &'static str) -> Self {
        let largest = Size(u64::MAX);
        Self { label, field, divisor: None, show: page::number, limit: None, largest }
    }

    pub(crate) const fn count(label: &'static str, field: &'static str) -> Self {
        Self { show: |count| format!("{count:.0}"), ..Self::plain(label, field) }
    }

    pub(crate) const fn micros(label: &'static str, field: &'static str, limit: f64) -> Self {
        Self { limit: Some(Limit::AtMost(limit, " µs")), ..Self::plain(label, field) }
    }

    pub(crate) const fn at_least(self, limit: f64, from: Size) -> Self {
        Self { limit: Some(Limit::AtLeast(limit, from)), ..self }
    }

    pub(crate) const fn up_to(self, largest: Size) -> Self {
        Self { largest, ..self }
    }

    pub(crate) const fn ratio(
        label: &'static str,
        field: &'static str,
        divisor: &'static str,
        limit: Option<f64>,
    ) -> Self {
        let limit = match limit {
            Some(limit) => Some(Limit::AtMost(limit, "×")),
            None => None,
        };
        Self { divisor: Some(divisor), show: page::factor, limit, ..Self::plain(label, field) }
    }

    /// `field` as a percentage of the field `of`.
    pub(crate) const fn share(label: &'static str, field: &'static str, of: &'static str) -> Self {
        Self {
            show: |share| format!("{:.0}%", share * 100.0),
            ..Self::ratio(label, field, of, None)
        }
    }

    /// Whether the worst of `values` is within the limit, if there is one.
    pub(crate) fn judge(
        &self,
        job: Job,
        values: impl Iterator<Item = (Size, f64)>,
    ) -> Option<String> {
        let Self { label, show, .. } = self;
        Some(match self.limit? {
            Limit::AtMost(limit, unit) => {
                let worst = values.map(|(_, value)| value).reduce(f64::max)?;
                let outcome = outcome(worst <= limit);
                format!("{label}: at most {worst:.2}{unit} (limit {limit}{unit}, {outcome})")
            }
            Limit::AtLeast(limit, from) => {
                let judged = values.filter_map(|(size, value)| (size >= from).then_some(value));
                let worst = judged.reduce(f64::min)?;
                let (from, outcome) = (job.show(from), outcome(worst >= limit));
                let [worst, limit] = [worst, limit].map(show);
                format!("{label} from {from}: at least {worst} (target {limit}, {outcome})")
            }
        })
    }

    pub(crate) fn read(&self, row: &Row) -> Result<f64> {
        Ok(row.number(self.field)? / self.divisor.map_or(Ok(1.0), |field| row.number(field))?)
    }
}
