//! Numbers besides the time that a table shows of Tenon's runs.

use anyhow::Result;

use crate::job::Size;
use crate::page;
use crate::tenon::Row;

/// A field of `tenon bench --json`, or the quotient of two from the same run.
pub(crate) struct Figure {
    pub(crate) label: &'static str,
    field: &'static str,
    divisor: Option<&'static str>,
    pub(crate) show: fn(f64) -> String,
    /// The most that will do, at any size.
    pub(crate) limit: Option<f64>,
    /// What follows the number of the limit.
    pub(crate) unit: &'static str,
    /// The last size at which it means anything.
    pub(crate) largest: Size,
}

impl Figure {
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
