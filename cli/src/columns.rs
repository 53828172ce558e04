//! Prints a table whose columns are as wide as their contents.

use std::io::{self, Write};

pub(crate) fn print<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let lines = Vec::from_iter([headings.map(String::from)].into_iter().chain(rows));
    let width = |column: usize| lines.iter().map(|cells| cells[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for cells in &lines {
        let padded = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(out, "{}", String::from_iter(padded).trim_end())?;
    }
    Ok(())
}
