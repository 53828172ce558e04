//! Numbers besides the time that a table shows of Tenon's runs.

use anyhow::Result;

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
}

impl Figure {
    pub(crate) const fn plain(label: &'static str, field: &'static str) -> Self {
        Self { label, field, divisor: None, show: page::number, limit: None }
    }

    pub(crate) const fn ratio(
        label: &'static str,
        field: &'static str,
        divisor: &'static str,
        limit: Option<f64>,
    ) -> Self {
        Self { label, field, divisor: Some(divisor), show: page::factor, limit }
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
