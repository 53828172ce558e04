//! Finds libibverbs, and the provider that it would load for a card.
//!
//! libibverbs loads a provider only if a `.driver` file or `RDMAV_DRIVERS` names it, and only as
//! `libNAME-rdmavNN.so`, where NN is its own private ABI number. That number and its two folders
//! are compiled in and no call returns them, so they are read from the strings in its file.

use std::env::consts::ARCH;

use tenon_transport_core::Result;

use super::{Card, FileTree, unavailable};

const SONAME: &str = "libibverbs.so.1";
const INSTALL: &str = "install rdma-core (Debian: libibverbs1 and ibverbs-providers; Fedora: \
                       libibverbs; conda-forge: rdma-core)";

/// One copy of libibverbs.
#[derive(Debug)]
pub struct Libibverbs {
    /// Its file.
    pub path: String,
    /// The NN of its `IBVERBS_PRIVATE_NN`.
    pub abi: Option<u32>,
    /// Where it reads `.driver` files.
    config: String,
    /// Where it looks for providers, in order.
    folders: Vec<String>,
    tree: FileTree,
}

impl Libibverbs {
    pub(super) fn find(tree: &FileTree) -> Result<Self> {
        let search = loader_path(tree);
        let maps = tree.text("/proc/self/maps").unwrap_or_default();
        let mapped = maps.lines().filter_map(|line| Some(line[line.find('/')?..].to_owned()));
        let mut paths = (mapped.filter(|path| path.contains(SONAME)))
            .chain(search.iter().map(|folder| format!("{folder}/{SONAME}")));
        let (contents, path) = (paths.find_map(|path| Some((tree.text(&path)?, path))))
            .ok_or_else(|| unavailable(format!("{SONAME} is missing; {INSTALL}")))?;

        let strings = || contents.split('\0');
        let abi = strings().find_map(|s| s.strip_prefix("IBVERBS_PRIVATE_")?.parse().ok());
        let paths = || strings().filter(|s| s.starts_with('/'));
        let config = paths().find(|s| s.ends_with("/libibverbs.d")).unwrap_or("/etc/libibverbs.d");
        let own = paths().find_map(|s| Some(s.split_once("/lib%s-rdmav")?.0.to_owned()));
        let folders = own.into_iter().chain(search).collect();
        Ok(Self { path, abi, config: config.into(), folders, tree: tree.clone() })
    }

    /// The name and file of every provider that it is told to load and can find.
    pub fn providers(&self) -> Vec<(String, String)> {
        let found = |entry: String| Some((provider_name(&entry).into(), self.file(&entry)?));
        self.entries().into_iter().filter_map(found).collect()
    }

    /// The file of the provider that would drive `card`.
    ///
    /// # Errors
    /// If it is missing, built for another libibverbs, or named in no `.driver` file.
    pub fn provider(&self, card: &Card) -> Result<String> {
        let Self { path, config, .. } = self;
        let Some(name) = card.provider() else {
            let driver = card.driver.as_deref().unwrap_or("unknown");
            return Err(unavailable(format!(
                "the provider for {} (kernel driver: {driver}) is not known; install the one that \
                 its vendor names",
                card.name
            )));
        };
        if let Some((_, file)) = self.providers().into_iter().find(|(found, _)| found == name) {
            return Ok(file);
        }
        let wanted = format!("lib{name}{}", self.suffix());
        let problem = match (self.file(name), self.find_misplaced(name)) {
            (Some(file), _) => format!(
                "libibverbs is not told to load {file}; write `driver {name}` in \
                 {config}/{name}.driver, or set RDMAV_DRIVERS={name}"
            ),
            (None, Some(file)) if file.ends_with(&wanted) => format!(
                "{path} does not look for its provider at {file}; add that folder to \
                 LD_LIBRARY_PATH"
            ),
            (None, Some(file)) => format!(
                "{file} was built for another libibverbs, as {path} loads only {wanted}; install \
                 the two from one release of rdma-core, or put the libibverbs that the provider \
                 was built for first in LD_LIBRARY_PATH"
            ),
            (None, None) => format!(
                "its provider {wanted} is missing; {INSTALL} in a release that has {name}, or the \
                 vendor's own library"
            ),
        };
        Err(unavailable(format!("{} cannot be driven: {problem}", card.name)))
    }

    fn suffix(&self) -> String {
        format!("-rdmav{}.so", self.abi.map_or("NN".into(), |abi| abi.to_string()))
    }

    /// What it is told to load: names, and absolute paths that lack the suffix.
    fn entries(&self) -> Vec<String> {
        let mut entries = ["RDMAV_DRIVERS", "IBV_DRIVERS"].map(|v| self.tree.variable(v)).concat();
        let config = self.tree.under(&self.config);
        for text in config.names("").iter().filter_map(|file| config.text(file)) {
            let named = text.lines().filter_map(|line| line.trim().strip_prefix("driver"));
            entries.extend(named.map(|name| name.trim().to_owned()));
        }
        entries
    }

    fn file(&self, entry: &str) -> Option<String> {
        let suffix = self.suffix();
        let files = match entry.starts_with('/') {
            true => vec![format!("{entry}{suffix}")],
            false => self.folders.iter().map(|at| format!("{at}/lib{entry}{suffix}")).collect(),
        };
        files.into_iter().find(|file| self.tree.has(file))
    }

    /// Searches the usual folders for a provider of this name, built for any ABI, to explain why
    /// libibverbs does not load it.
    fn find_misplaced(&self, name: &str) -> Option<String> {
        let conda = self.tree.variable("CONDA_PREFIX").into_iter().map(|prefix| prefix + "/lib");
        let entries = self.entries();
        let named = entries.iter().filter_map(|entry| Some(entry.rsplit_once('/')?.0.to_owned()));
        let folders = self.folders.iter().cloned().chain(conda).chain(named);
        let prefix = format!("lib{name}-rdmav");
        folders.flat_map(|folder| [format!("{folder}/libibverbs"), folder]).find_map(|folder| {
            let file = self.tree.names(&folder).into_iter().find(|f| f.starts_with(&prefix))?;
            Some(format!("{folder}/{file}"))
        })
    }
}

fn provider_name(entry: &str) -> &str {
    entry.rsplit_once("/lib").map_or(entry, |(_, name)| name)
}

/// The folders in which the dynamic loader looks, in order.
fn loader_path(tree: &FileTree) -> Vec<String> {
    let mut folders = tree.variable("LD_LIBRARY_PATH");
    let config = tree.under("/etc/ld.so.conf.d");
    for text in config.names("").iter().filter_map(|file| config.text(file)) {
        folders.extend(text.lines().filter(|line| line.starts_with('/')).map(String::from));
    }
    folders.extend([format!("/usr/lib/{ARCH}-linux-gnu"), "/usr/lib64".into(), "/usr/lib".into()]);
    folders
}
