//! Writing into `docs/performance.md`. Only the text between a pair of markers is ever changed.

use std::fs;

use anyhow::{Context, Result};

use crate::workspace;

const PATH: &str = "docs/performance.md";

/// The text of the page, which is edited in memory and then saved.
pub(crate) struct Page(String);

impl Page {
    pub(crate) fn open() -> Result<Self> {
        let text = fs::read_to_string(workspace::path(PATH));
        text.map(Self).with_context(|| format!("cannot read {PATH}"))
    }

    /// Puts `text`, which is whole lines, between the markers called `name`.
    pub(crate) fn replace(&mut self, name: &str, text: &str) -> Result<()> {
        let (open, close) =
            (format!("<!-- compare:{name} -->"), format!("<!-- /compare:{name} -->"));
        let missing = || format!("{PATH} has no place for {name}; add {open} and then {close}");
        let start = self.0.find(&open).with_context(missing)? + open.len();
        let length = self.0[start..].find(&close).with_context(missing)?;
        self.0.replace_range(start..start + length, &format!("\n{text}"));
        Ok(())
    }

    pub(crate) fn save(self) -> Result<()> {
        fs::write(workspace::path(PATH), self.0).with_context(|| format!("cannot write {PATH}"))
    }

    /// Returns the link from the page to the plot.
    pub(crate) fn save_plot(name: &str, svg: &str) -> Result<String> {
        let (docs, link) = (workspace::path("docs"), format!("plots/{name}.svg"));
        fs::create_dir_all(docs.join("plots"))
            .and_then(|()| fs::write(docs.join(&link), svg))
            .with_context(|| format!("cannot write docs/{link}"))?;
        Ok(link)
    }
}

/// A Markdown table that also lines up in a terminal. The first row is the heading, and the first
/// column holds labels.
pub(crate) fn table(rows: &[Vec<String>]) -> String {
    let Some((heading, body)) = rows.split_first() else { return String::new() };
    let width = |column| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell: &String| cell.chars().count()).fold(3, usize::max)
    };
    let widths: Vec<_> = (0..heading.len()).map(width).collect();
    let rule = widths.iter().enumerate().map(|(column, &width)| match column {
        0 => format!("{:-<width$}", ':'),
        _ => format!("{:->width$}", ':'),
    });
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| match column {
                0 => format!("| {cell:<width$} "),
                _ => format!("| {cell:>width$} "),
            });
        cells.collect::<String>() + "|\n"
    };
    [heading, &rule.collect()].into_iter().chain(body).map(line).collect()
}

/// To about three significant figures, or to the nearest whole number if that is more.
pub(crate) fn number(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => with_commas(value.round() as u64),
    }
}

/// A ratio, such as `1.50×`.
pub(crate) fn factor(value: f64) -> String {
    format!("{value:.2}×")
}

pub(crate) fn with_commas(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_text_between_the_named_markers_is_replaced() {
        let text =
            |a| format!("x\n<!-- compare:a -->\n{a}<!-- /compare:a -->\n<!-- compare:ab -->");
        let mut page = Page(text("old\n"));
        page.replace("a", "new\n").unwrap();
        assert_eq!(page.0, text("new\n"));

        let error = page.replace("ab", "").unwrap_err().to_string();
        assert!(error.ends_with("add <!-- compare:ab --> and then <!-- /compare:ab -->"));
    }

    #[test]
    fn times_keep_the_digits_that_matter() {
        let shown = [0.094, 14.26, 666.4, 1_002_003.0].map(number);
        assert_eq!(shown, ["0.09", "14.3", "666", "1,002,003"]);
    }
}
