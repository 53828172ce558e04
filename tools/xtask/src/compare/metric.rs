//! Extra rows of a table: measurements of Tenon's runs other than the time, such as GFLOP/s.

use anyhow::Result;

use super::job::Size;
use super::page;
use super::tenon::Row;

/// A field of `tenon bench --json`, or the quotient of two from the same run.
pub(crate) struct Metric {
    pub(crate) label: &'static str,
    field: &'static str,
    divisor: Option<&'static str>,
    pub(crate) show: fn(f64) -> String,
    /// The target: the largest acceptable value, at any size.
    pub(crate) limit: Option<f64>,
    /// The unit that is printed after the limit.
    pub(crate) unit: &'static str,
    /// The largest size at which the metric is shown.
    pub(crate) largest: Size,
}

impl Metric {
    pub(crate) const fn plain(label: &'static str, field: &'static str) -> Self {
        let largest = Size(u64::MAX);
        Self { label, field, divisor: None, show: page::number, limit: None, unit: "", largest }
    }

    pub(crate) const fn micros(label: &'static str, field: &'static str, limit: f64) -> Self {
        Self { limit: Some(limit), unit: " µs", ..Self::plain(label, field) }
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
        Self {
            divisor: Some(divisor),
            show: page::factor,
            limit,
            unit: "×",
            ..Self::plain(label, field)
        }
    }

    /// `field` as a percentage of the field `of`.
    pub(crate) const fn share(label: &'static str, field: &'static str, of: &'static str) -> Self {
        Self {
            show: |share| format!("{:.0}%", share * 100.0),
            ..Self::ratio(label, field, of, None)
        }
    }

    pub(crate) fn read(&self, row: &Row) -> Result<f64> {
        Ok(row.number(self.field)? / self.divisor.map_or(Ok(1.0), |field| row.number(field))?)
    }
}
