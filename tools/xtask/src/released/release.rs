//! The files of the released commit, and the blocks of code in its Markdown and its rustdoc.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};
use tempfile::TempDir;

use super::tables::COMMIT;
use crate::{process, workspace};

/// The released tree, in a folder that is deleted when this is dropped.
pub(super) struct Release {
    folder: TempDir,
    /// Every file, as a path from the root.
    pub(super) files: Vec<String>,
}

/// A block of code, or a `tenon` command that a sentence quotes.
#[derive(Debug, PartialEq)]
pub(super) struct Block {
    /// The file and the line at which it starts, such as `docs/gemm.md:6`.
    pub(super) place: String,
    /// What follows the opening fence, such as `rust` or `no_run`. The release uses indented blocks
    /// only for command lines, so those are `sh`, as quoted commands are.
    pub(super) language: String,
    pub(super) text: String,
}

impl Release {
    pub(super) fn unpack() -> Result<Self> {
        let git = || {
            let mut git = Command::new("git");
            git.current_dir(workspace::path(""));
            git
        };
        let files = process::output(git().args(["ls-tree", "-r", "--name-only", COMMIT]));
        let files = files.with_context(|| {
            format!(
                "cannot read the released commit {COMMIT} from git; \
                 in a shallow clone, run `git fetch --unshallow`"
            )
        })?;
        // Programs are built and run here, which /tmp may not allow.
        let folder =
            tempfile::Builder::new().prefix("released-").tempdir_in(workspace::target()?)?;
        let archive = folder.path().join("release.tar");
        process::run(git().args(["archive", COMMIT, "--output"]).arg(&archive))?;
        process::run(Command::new("tar").arg("-xf").arg(&archive).current_dir(&folder))?;
        Ok(Self { folder, files: files.lines().map(str::to_owned).collect() })
    }

    pub(super) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(relative)
    }

    pub(super) fn read(&self, file: &str) -> Result<String> {
        fs::read_to_string(self.path(file)).with_context(|| format!("the release has no {file}"))
    }

    /// Adds a file of our own beside the released ones.
    pub(super) fn write(&self, file: &str, text: &str) -> Result<()> {
        ensure!(!self.files.iter().any(|released| released == file), "{file} must stay unchanged");
        Ok(fs::write(self.path(file), text)?)
    }

    /// The blocks of all its Markdown files, and of the doc comments in all its Rust files.
    pub(super) fn blocks(&self) -> Result<Vec<Block>> {
        let mut found = Vec::new();
        for file in &self.files {
            if file.ends_with(".md") {
                found.extend(blocks(file, &self.read(file)?));
            } else if file.ends_with(".rs") {
                found.extend(blocks(file, &doc_comments(&self.read(file)?)));
            }
        }
        Ok(found)
    }
}

/// The Markdown in the doc comments of `source`. Other lines are blanked, to keep line numbers.
fn doc_comments(source: &str) -> String {
    let lines = source.lines().map(str::trim_start).map(|line| {
        let text = line.strip_prefix("///").or(line.strip_prefix("//!")).unwrap_or_default();
        text.strip_prefix(' ').unwrap_or(text)
    });
    Vec::from_iter(lines).join("\n")
}

fn blocks(file: &str, markdown: &str) -> Vec<Block> {
    let mut found = Vec::new();
    let mut events = Parser::new(markdown).into_offset_iter();
    while let Some((event, range)) = events.next() {
        let (language, text) = match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                let mut text = String::new();
                while let Some((Event::Text(line), _)) = events.next() {
                    text += &line;
                }
                match kind {
                    CodeBlockKind::Fenced(language) => (language.into_string(), text),
                    CodeBlockKind::Indented => ("sh".into(), text),
                }
            }
            Event::Code(code) if file.ends_with(".md") && code.starts_with("tenon ") => {
                ("sh".into(), code.into_string())
            }
            _ => continue,
        };
        let line = markdown[..range.start].matches('\n').count() + 1;
        found.push(Block { place: format!("{file}:{line}"), language, text });
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(place: &str, language: &str, text: &str) -> Block {
        Block { place: place.into(), language: language.into(), text: text.into() }
    }

    #[test]
    fn blocks_are_found_in_lists_and_commands_in_sentences() {
        let page = "Run `tenon doctor`, not `ls`.\n\n- An item:\n\n  ```rust\n  a;\n  b;\n  ```\n";
        let due = [block("a.md:1", "sh", "tenon doctor"), block("a.md:5", "rust", "a;\nb;\n")];
        assert_eq!(blocks("a.md", page), due);
    }

    #[test]
    fn blocks_in_doc_comments_keep_their_line_numbers() {
        let source = "//! Usage:\n//!\n//!     tenon run\nuse x;\n    /// ```no_run\n    /// # a;\n    /// ```";
        let due = [block("a.rs:3", "sh", "tenon run\n"), block("a.rs:5", "no_run", "# a;\n")];
        assert_eq!(blocks("a.rs", &doc_comments(source)), due);
    }
}
