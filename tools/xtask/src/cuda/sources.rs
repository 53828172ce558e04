//! The kernels' sources, as the stand-in builds them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Vendor;
use crate::workspace;

const CHANNEL: &str = "channel.cuh";

/// A kernel's file or header.
#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) name: String,
    pub(crate) text: String,
}

impl Source {
    /// Itself, and those of `all` that it includes at any depth. It does not look into the channel's
    /// header.
    fn with_includes<'a>(&'a self, all: &'a [Self]) -> Vec<&'a Self> {
        let (mut found, mut unread) = (Vec::<&Self>::new(), vec![self]);
        while let Some(source) = unread.pop() {
            if found.iter().any(|it| it.name == source.name) {
                continue;
            }
            found.push(source);
            let lines = source.text.lines().filter(|_| source.name != CHANNEL);
            let names =
                lines.filter_map(|line| line.strip_prefix("#include \"")?.split('"').next());
            unread.extend(names.filter_map(|name| find(all, name)));
        }
        found
    }

    pub(super) fn uses_channel(&self, all: &[Self]) -> bool {
        self.with_includes(all).iter().any(|source| source.name == CHANNEL)
    }

    /// Whether it, or a header of its own, calls one of the channel's functions that use `rma.cuh`.
    pub(super) fn sends(&self, all: &[Self]) -> bool {
        let own = self.with_includes(all).into_iter().filter(|source| source.name != CHANNEL);
        let calls = own.flat_map(|source| source.text.split('('));
        let mut names =
            calls.filter_map(|text| text.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next());
        let senders = ["put", "signal", "flush", "post_rma"];
        self.uses_channel(all)
            && names.any(|name| senders.iter().any(|sender| name.starts_with(sender)))
    }

    /// Whether it may differ between AMD's chips. They differ only in FP8, so it does if it or a
    /// header of its own mentions that.
    pub(super) fn depends_on_chip(&self, all: &[Self]) -> bool {
        let shared = ["types.cuh", "vendor.cuh", "ptx.cuh", "amdgcn.cuh", "common.cuh", "mfma.cuh"];
        let mut own = self.with_includes(all);
        own.retain(|source| !shared.contains(&&*source.name));
        own.iter().any(|source| ["FNUZ", "fnuz"].iter().any(|word| source.text.contains(word)))
    }
}

pub(super) fn find<'a>(sources: &'a [Source], name: &str) -> Option<&'a Source> {
    sources.iter().find(|source| source.name == name)
}

/// Those of the product, its tests and its examples, but with the stand-in's header for each vendor.
pub(crate) fn all() -> Result<Vec<Source>> {
    let mut sources: Vec<Source> = Vec::new();
    let folders = [
        "tools/stand-ins/gpu",
        "gpu-kernels/kernels",
        "gpu-kernels/tests",
        "examples",
        "transport-ibgda/kernels",
    ];
    for folder in folders.map(workspace::path) {
        for path in files(&folder, &["cu", "cuh"])? {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if sources.iter().all(|source| source.name != name) {
                sources.push(Source { name, text: fs::read_to_string(&path)? });
            } else {
                let is_replaced = Vendor::ALL.iter().any(|vendor| vendor.header() == name);
                ensure!(is_replaced, "two kernel files are called {name}");
            }
        }
    }
    Ok(sources)
}

/// Replaces text that `file` has exactly once.
pub(crate) fn change(
    mut sources: Vec<Source>,
    file: &str,
    [old, new]: [&str; 2],
) -> Result<Vec<Source>> {
    let source = sources.iter_mut().find(|source| source.name == file);
    let text = &mut source.with_context(|| format!("there is no {file}"))?.text;
    let count = text.matches(old).count();
    ensure!(count == 1, "{file} has {old:?} {count} times; bring the table up to date");
    *text = text.replace(old, new);
    Ok(sources)
}

/// The files at any depth in `folder`, if it exists, that have one of these extensions.
pub(super) fn files(folder: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path, extensions)?);
        } else if extensions.iter().any(|wanted| path.extension() == Some(wanted.as_ref())) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_sends_if_it_or_a_header_but_the_channels_calls_a_sender() {
        let all = [
            ("channel.cuh", "#include \"rma.cuh\"\nvoid put() { rma::put(); }"),
            ("rma.cuh", "void put();"),
            ("outer.cuh", "#include \"inner.cuh\""),
            ("inner.cuh", "#include \"outer.cuh\"\n#include \"channel.cuh\"\n put_signal(c);"),
            ("far.cu", "#include \"outer.cuh\""),
            ("waits.cu", "#include \"channel.cuh\"\n wait(c); output(c);"),
            ("alone.cu", "flush(tile);"),
        ]
        .map(|(name, text)| Source { name: name.into(), text: text.into() });
        let facts = |name| find(&all, name).map(|it| (it.uses_channel(&all), it.sends(&all)));
        assert_eq!(facts("far.cu"), Some((true, true)));
        assert_eq!(facts("waits.cu"), Some((true, false)));
        assert_eq!(facts("alone.cu"), Some((false, false)));
    }
}
