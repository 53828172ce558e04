//! The environment variables of this process, and those that its ancestors started with.

use std::cell::OnceCell;
use std::{fs, iter};

use tenon_transport_core::Result;

use super::{alternatives, invalid, keys};

/// A snapshot of environment variables, in which an empty one is unset.
pub(crate) struct Environment {
    /// Names and values. Of two entries with one name, the later counts.
    variables: Vec<(String, String)>,
    /// Read from `/proc` only when it is needed, which few jobs do.
    ancestry: OnceCell<Vec<Process>>,
}

impl Environment {
    pub(crate) fn of_process() -> Self {
        let text = |raw: std::ffi::OsString| raw.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self { ancestry: OnceCell::new(), ..variables.collect() }
    }

    #[cfg(test)]
    pub(super) fn with_ancestry(self, ancestry: Vec<Process>) -> Self {
        Self { ancestry: ancestry.into(), ..self }
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.variables.iter().rfind(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    /// The key that each `TENON_*` variable would set, whether or not this build has such a key.
    pub(super) fn keys(&self) -> impl Iterator<Item = String> {
        self.variables
            .iter()
            .filter_map(|(name, _)| Some(name.strip_prefix("TENON_")?.to_lowercase()))
    }

    /// This process, its parent, and so on, as far as `/proc` shows them.
    pub(super) fn ancestry(&self) -> &[Process] {
        const MAX_DEPTH: usize = 64;
        self.ancestry.get_or_init(|| {
            let all = iter::successors(Process::read("self"), |child| Process::read(&child.parent));
            all.take(MAX_DEPTH).collect()
        })
    }

    /// Fails if a variable looks like a misspelling of one of Tenon's. Any other may belong to
    /// something else, as `TENON_HOME` does.
    pub(super) fn check_names(&self) -> Result<()> {
        // These belong to a whole process, so they are variables and not keys of a `Config`.
        const OF_THE_PROCESS: [&str; 2] = ["log", "gpu_runtime"];
        let keys: Vec<_> =
            keys::all().map(|key| key.name).chain(OF_THE_PROCESS).map(str::to_uppercase).collect();
        for (name, _) in &self.variables {
            let Some(word) = name.strip_prefix("TENON_") else { continue };
            if !keys.iter().any(|key| key == word) && keys.iter().any(|key| is_near(word, key)) {
                let known: Vec<_> = keys.iter().map(|key| format!("TENON_{key}")).collect();
                let choices = alternatives(name, &known);
                return Err(invalid(format!("unknown variable {name}: {choices}")));
            }
        }
        Ok(())
    }
}

impl Default for Environment {
    fn default() -> Self {
        Self { variables: Vec::new(), ancestry: Vec::new().into() }
    }
}

impl<S: Into<String>> FromIterator<(S, S)> for Environment {
    fn from_iter<I: IntoIterator<Item = (S, S)>>(variables: I) -> Self {
        let owned = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        let kept = owned.filter(|(name, value)| !value.is_empty() && !is_service_link(name, value));
        Self { variables: kept.collect(), ..Self::default() }
    }
}

/// Two edits turn one short word into another, such as `SOCKET` into `SECRET`, so a short key
/// allows only one.
fn is_near(word: &str, key: &str) -> bool {
    strsim::osa_distance(&word.to_uppercase(), key) <= if key.len() < 8 { 1 } else { 2 }
}

/// Kubernetes gives every pod `NAME_PORT=tcp://address:port` for each Service in its namespace.
/// Services called `tenon` and `master` thus set `TENON_PORT` and `MASTER_PORT`, which no user
/// meant.
fn is_service_link(name: &str, value: &str) -> bool {
    name.ends_with("_PORT") && matches!(value.split_once("://"), Some(("tcp" | "udp" | "sctp", _)))
}

/// What `/proc` shows of a process.
#[derive(Default)]
pub(super) struct Process {
    pub id: String,
    pub name: String,
    pub parent: String,
    pub started: String,
    pub arguments: Vec<String>,
    /// The variables that it started with; none if it is another user's.
    pub variables: Environment,
}

impl Process {
    fn read(id: &str) -> Option<Self> {
        let read = |file| {
            let bytes = fs::read(format!("/proc/{id}/{file}")).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let stat = read("stat");
        let (id, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        // Numbered as in proc(5), where the name is the second.
        let field = |number: usize| rest.split(' ').nth(number - 3).map(String::from);
        Some(Self {
            id: id.into(),
            name: name.into(),
            parent: field(4)?,
            started: field(22)?,
            arguments: read("cmdline").split('\0').map(String::from).collect(),
            variables: read("environ").split('\0').filter_map(|v| v.split_once('=')).collect(),
        })
    }
}
