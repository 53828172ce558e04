//! Fetches parts of a model's files from Hugging Face, with `curl`.
//!
//! A file that Hugging Face's own tools have cached is read in place. Of any other, only the bytes
//! that are asked for are fetched, once for all ranks of a host, into `$HF_HOME/assets/tenon`.
//! Delete that folder to see a newer revision.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use etcetera::BaseStrategy;

pub(crate) struct Hub {
    url: String,
    snapshot: Option<PathBuf>,
    pieces: PathBuf,
}

impl Hub {
    pub(crate) fn new(model: &str) -> Result<Self> {
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            model.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name)),
            "{model} is neither a folder nor a name such as ibm-granite/granite-3.1-1b-a400m-instruct"
        );
        let folder = |name| variable(name).map(PathBuf::from);
        let cache = etcetera::choose_base_strategy().ok().map(|folders| folders.cache_dir());
        let home = folder("HF_HOME").or(cache.map(|cache| cache.join("huggingface")));
        let home = home.context("set HF_HOME to a folder for downloads")?;
        let name = format!("models--{}", model.replace('/', "--"));
        let cached = folder("HF_HUB_CACHE").unwrap_or(home.join("hub")).join(&name);
        let revision = fs::read_to_string(cached.join("refs/main")).ok();
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            url: format!("{}/{model}/resolve/main", endpoint.trim_end_matches('/')),
            snapshot: revision.map(|revision| cached.join("snapshots").join(revision.trim())),
            pieces: folder("HF_ASSETS_CACHE")
                .unwrap_or(home.join("assets"))
                .join("tenon")
                .join(name),
        })
    }

    /// A path that holds `bytes` of `file`, or all of it, and where they start there.
    pub(crate) fn fetch(&self, file: &str, bytes: Option<Range<u64>>) -> Result<(PathBuf, u64)> {
        let whole = self.snapshot.as_ref().map(|snapshot| snapshot.join(file));
        if let Some(whole) = whole.filter(|path| path.exists()) {
            return Ok((whole, bytes.map_or(0, |bytes| bytes.start)));
        }
        let range = bytes.as_ref().map_or("all".into(), |bytes| format!("{bytes:?}"));
        let piece = self.pieces.join(format!("{}@{range}", file.replace('/', "--")));
        if !piece.exists() {
            let url = format!("{}/{file}", self.url);
            self.download(&url, bytes, &piece).with_context(|| format!("cannot download {url}"))?;
        }
        Ok((piece, 0))
    }

    fn download(&self, url: &str, bytes: Option<Range<u64>>, piece: &Path) -> Result<()> {
        ensure!(
            variable("HF_HUB_OFFLINE").is_none_or(|value| value == "0"),
            "HF_HUB_OFFLINE is set"
        );
        fs::create_dir_all(&self.pieces).with_context(|| self.pieces.display().to_string())?;
        let lock = File::create(self.pieces.join("lock"))?;
        lock.lock()?;
        // Another rank may have had the lock for the same piece.
        if piece.exists() {
            return Ok(());
        }
        let partial = tempfile::NamedTempFile::new_in(&self.pieces)?;
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--show-error",
            "--fail",
            "--location",
            "--globoff",
            "--retry",
            "2",
        ]);
        curl.args(["--connect-timeout", "20", "--speed-time", "300", "--header", "@-"]);
        let length = bytes.as_ref().map(|bytes| bytes.end - bytes.start);
        if let Some(Range { start, end }) = bytes {
            curl.args(["--range", &format!("{start}-{}", end - 1)]);
        }
        curl.arg("--output").arg(partial.path()).args(["--url", url]);
        let curl = curl.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let curl = curl.context("install curl, or pass the model as a folder")?;
        // As an argument, the token would show in the list of processes.
        if let (Some(token), Some(mut input)) = (variable("HF_TOKEN"), curl.stdin.as_ref()) {
            writeln!(input, "Authorization: Bearer {token}")?;
        }
        let output = curl.wait_with_output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        let got = fs::metadata(partial.path())?.len();
        ensure!(
            length.is_none_or(|length| length == got),
            "the server sent other bytes than asked for"
        );
        partial.persist(piece)?;
        Ok(())
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
