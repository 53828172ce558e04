//! Decides how each block of the release is checked.
//!
//! Nothing is left out in silence. It is an error if a block or a command line has no treatment, if
//! a row of the tables matches nothing, or if no command runs one of the examples. So the check
//! cannot pass because a search found nothing.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};

use super::release::{Block, Release};
use super::tables::{COMMANDS, MORE_COMMANDS, PYTHON_PROGRAMS, Treatment, UNCHECKED};
use crate::workspace;

/// The block that becomes `./program`, which the docs' command lines start.
pub(super) const README_PROGRAM: &str = "README.md:5";
/// The files in `tools/xtask/released`.
const WRAPPERS: [&str; 4] = ["host.rs", "gpu.rs", "transport.rs", "fragments.py"];

/// How a block is checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Check {
    Program,
    /// It runs inside one of the wrappers.
    Fragment,
    Doctest,
    /// Each of its command lines has a [`Treatment`].
    Commands,
    /// It is not, for this reason.
    Unchecked(&'static str),
}

pub(super) struct Plan {
    pub(super) blocks: Vec<(Block, Check)>,
    /// Each command line once, however many blocks have it.
    pub(super) commands: Vec<(String, Treatment)>,
    /// The name and the root file of each Rust example.
    pub(super) examples: Vec<(String, String)>,
}

impl Plan {
    pub(super) fn new(release: &Release) -> Result<Self> {
        let wrappers = WRAPPERS.into_iter().map(wrapper).collect::<Result<String>>()?;
        let (plan, mut problems) = Self::sort(release.blocks()?, &release.files, &wrappers);
        problems.extend(plan.unused_rows());
        let problems = problems.join("\n");
        ensure!(problems.is_empty(), "mend tools/xtask/src/released/tables.rs:\n{problems}");
        Ok(plan)
    }

    /// Returns the plan, and a line about each thing that it leaves out.
    fn sort(blocks: Vec<Block>, files: &[String], wrappers: &str) -> (Self, Vec<String>) {
        let commands = MORE_COMMANDS.iter().map(|&(line, how)| (line.to_owned(), how)).collect();
        let examples = files.iter().filter_map(|file| Some((example(file)?.into(), file.clone())));
        let mut plan = Self { blocks: Vec::new(), commands, examples: examples.collect() };
        let mut problems = Vec::new();
        for block in blocks {
            let Some(check) = check(&block, wrappers) else {
                problems.push(format!("{} is not run, wrapped or excused", block.place));
                continue;
            };
            let lines = if check == Check::Commands { command_lines(&block.text) } else { vec![] };
            for line in lines {
                match rule(&line) {
                    None => problems.push(format!("{}: no row matches `{line}`", block.place)),
                    Some(_) if plan.commands.iter().any(|(seen, _)| *seen == line) => {}
                    Some(&(_, treatment)) => plan.commands.push((line, treatment)),
                }
            }
            plan.blocks.push((block, check));
        }
        for (name, _) in &plan.examples {
            let program = format!("target/release/examples/{name}");
            let runs = |(line, how): &(String, Treatment)| {
                matches!(how, Treatment::Run | Treatment::RunOnStandIn(_))
                    && line.split(' ').any(|word| word == program)
            };
            if !plan.commands.iter().any(runs) {
                problems.push(format!("no command runs the example {name}"));
            }
        }
        (plan, problems)
    }

    fn unused_rows(&self) -> Vec<String> {
        let documented = &self.commands[MORE_COMMANDS.len()..];
        let patterns = documented.iter().filter_map(|(line, _)| Some(rule(line)?.0));
        let places = self.blocks.iter().map(|(block, _)| &*block.place);
        let used = BTreeSet::from_iter(patterns.chain(places));
        let rows = (COMMANDS.iter().map(|row| row.0))
            .chain(UNCHECKED.iter().map(|row| row.0))
            .chain(PYTHON_PROGRAMS.iter().map(|row| row.0));
        rows.filter(|row| !used.contains(row)).map(|row| format!("nothing is `{row}`")).collect()
    }

    /// The blocks that are checked in this way.
    pub(super) fn all(&self, wanted: Check) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(move |(_, check)| *check == wanted).map(|(block, _)| block)
    }

    /// The text of the block at `place`.
    pub(super) fn text(&self, place: &str) -> Option<&str> {
        self.blocks.iter().find(|(block, _)| block.place == place).map(|(block, _)| &*block.text)
    }

    /// Every block and command line with its treatment, in Markdown.
    pub(super) fn table(&self) -> String {
        let blocks = self.blocks.iter().filter(|(_, check)| *check != Check::Commands);
        let blocks = blocks.map(|(block, check)| format!("| {} | {check:?} |\n", block.place));
        let lines = self.commands.iter().map(|(line, how)| format!("| `{line}` | {how:?} |\n"));
        "| Block or command | Check |\n|---|---|\n".to_owned()
            + &String::from_iter(blocks.chain(lines))
    }

    /// How much the Rust half checks, in one line.
    pub(super) fn summary(&self) -> String {
        let rust = |check| self.all(check).filter(|block| block.language != "python").count();
        let lines = |is: fn(&Treatment) -> bool| self.commands.iter().filter(|c| is(&c.1)).count();
        let parsed = lines(|how| matches!(how, Treatment::Parse(_)));
        let skipped = lines(|how| matches!(how, Treatment::Skip(_)));
        format!(
            "Passed: {} examples, {} blocks of Markdown, {} of rustdoc, and {} command lines. \
             {parsed} more lines were only parsed. `--list` says why {} blocks and {skipped} lines \
             are left out.",
            self.examples.len(),
            rust(Check::Program) + rust(Check::Fragment),
            rust(Check::Doctest),
            self.commands.len() - parsed - skipped,
            UNCHECKED.len(),
        )
    }
}

/// The text of one of the [`WRAPPERS`].
pub(super) fn wrapper(name: &str) -> Result<String> {
    Ok(fs::read_to_string(workspace::path("tools/xtask/released").join(name))?)
}

fn check(block: &Block, wrappers: &str) -> Option<Check> {
    let place = &*block.place;
    if let Some((_, reason)) = UNCHECKED.iter().find(|row| row.0 == place) {
        Some(Check::Unchecked(reason))
    } else if block.language == "sh" {
        Some(Check::Commands)
    } else if place.contains(".rs:") {
        (block.language != "text").then_some(Check::Doctest)
    } else if place == README_PROGRAM || PYTHON_PROGRAMS.iter().any(|row| row.0 == place) {
        Some(Check::Program)
    } else {
        wrappers.contains(&format!("released(\"{place}\")")).then_some(Check::Fragment)
    }
}

/// The name of the example whose root is `file`.
fn example(file: &str) -> Option<&str> {
    let file = file.strip_prefix("examples/")?;
    file.strip_suffix("/main.rs").or(file.strip_suffix(".rs")).filter(|name| !name.contains('/'))
}

/// The commands of a shell block, each on one line and without its comment.
fn command_lines(text: &str) -> Vec<String> {
    let text = text.replace("\\\n", " ");
    let words = text.lines().map(|line| line.split_whitespace().take_while(|&word| word != "#"));
    words.map(|words| Vec::from_iter(words).join(" ")).filter(|line| !line.is_empty()).collect()
}

fn rule(line: &str) -> Option<&'static (&'static str, Treatment)> {
    COMMANDS.iter().find(|(pattern, _)| match pattern.strip_suffix('*') {
        Some(start) => line.starts_with(start),
        None => line == *pattern,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_has_no_treatment_is_reported() {
        let block = |place: &str, language: &str, text: &str| Block {
            place: place.into(),
            language: language.into(),
            text: text.into(),
        };
        let blocks = vec![
            block("a.md:1", "rust", ""),
            block("a.md:10", "rust", ""),
            block("a.md:20", "sh", "tenon plan x \\\n  --check # why\ntenon frobnicate\n"),
        ];
        let files = ["examples/new/main.rs", "examples/new/part.rs"].map(String::from);
        let (plan, problems) = Plan::sort(blocks, &files, r#"released("a.md:10");"#);
        assert_eq!(plan.commands.last(), Some(&("tenon plan x --check".into(), Treatment::Run)));
        let due = [
            "a.md:1 is not run, wrapped or excused",
            "a.md:20: no row matches `tenon frobnicate`",
            "no command runs the example new",
        ];
        assert_eq!(problems, due);
    }

    #[test]
    fn finding_no_block_leaves_every_row_unused() {
        let rows = COMMANDS.len() + UNCHECKED.len() + PYTHON_PROGRAMS.len();
        assert_eq!(Plan::sort(vec![], &[], "").0.unused_rows().len(), rows);
    }
}
