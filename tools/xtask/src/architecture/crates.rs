//! Tests that the crates' manifests declare exactly the dependencies on each other that the table
//! of crates in `docs/architecture.md` lists.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::workspace;

/// The folders of the repository's Cargo workspaces. The empty one is the root.
const WORKSPACES: [&str; 4] = ["", "examples/candle", "tools/fuzz", "tools/crosscheck"];
/// The table's name for the root package.
const FACADE: &str = "src";

/// Each crate's folder, and the folders of the crates that it uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

#[derive(Deserialize)]
struct Package {
    manifest_path: PathBuf,
    dependencies: Vec<Dependency>,
}

#[derive(Deserialize)]
struct Dependency {
    /// The dependency's folder. It is `None` for a crate from outside this repository.
    path: Option<PathBuf>,
    kind: Option<String>,
}

/// The graph that the table gives. In each row, every name in backticks in the first column is a
/// crate's folder, and every one in the third is a dependency of it.
fn drawn() -> Graph {
    let page = fs::read_to_string(workspace::path("docs/architecture.md")).unwrap();
    let rows = page.lines().skip_while(|line| *line != "| Folder | Job | Depends on |").skip(2);
    let quoted = |cell: &str| Vec::from_iter(cell.split('`').skip(1).step_by(2).map(str::to_owned));
    let mut graph = Graph::new();
    for row in rows.take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').collect();
        for folder in quoted(cells[1]) {
            graph.insert(folder, BTreeSet::from_iter(quoted(cells[3])));
        }
    }
    graph
}

/// The graph that the manifests give, over all platforms and features, without dev-dependencies.
fn declared() -> Graph {
    let folder = |path: &Path| {
        let folder = path.strip_prefix(workspace::path("")).unwrap().to_str().unwrap();
        if folder.is_empty() { FACADE } else { folder }.to_owned()
    };
    let mut graph = Graph::new();
    for package in packages() {
        let used = package.dependencies.iter().filter(|it| it.kind.as_deref() != Some("dev"));
        let used = used.filter_map(|dependency| dependency.path.as_deref()).map(folder);
        graph.insert(folder(package.manifest_path.parent().unwrap()), used.collect());
    }
    graph
}

fn packages() -> impl Iterator<Item = Package> {
    WORKSPACES.into_iter().flat_map(|root| workspace::packages(root).unwrap())
}

/// The root file of every crate's library and main program.
pub(super) fn roots() -> impl Iterator<Item = PathBuf> {
    let roots = |package: Package| {
        ["src/lib.rs", "src/main.rs"].map(|file| package.manifest_path.with_file_name(file))
    };
    packages().flat_map(roots).filter(|root| root.exists())
}

#[test]
fn crates_depend_on_each_other_exactly_as_the_table_says() {
    let (declared, drawn) = (declared(), drawn());
    for folder in declared.keys().chain(drawn.keys()) {
        assert_eq!(declared.get(folder), drawn.get(folder), "`{folder}`: manifest, then table");
    }
}
