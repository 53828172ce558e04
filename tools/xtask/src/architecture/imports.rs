//! No folder imports another in a circle.
//!
//! The parts of a crate are the files and folders at its root, and none of those may be in a circle
//! either. Only the files within one folder may use each other freely, since they make one part.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use super::crates;
use super::modules::{Segments, Tree};

/// For each module, the siblings that it or anything inside it uses.
fn uses(tree: &Tree) -> BTreeMap<Segments, BTreeSet<Segments>> {
    let mut uses = BTreeMap::<_, BTreeSet<_>>::new();
    for (user, module) in &tree.0 {
        for used in module.paths.iter().map(|path| tree.home(user, path)) {
            if let Some(depth) = user.iter().zip(&used).position(|(a, b)| a != b) {
                uses.entry(user[..=depth].to_vec()).or_default().insert(used[..=depth].to_vec());
            }
        }
    }
    uses
}

/// The shortest circle through each part of the crate that is in one, as in `a → b → a`.
fn circles(root: &Path) -> Vec<String> {
    let tree = Tree::read(root);
    let uses = uses(&tree);
    let is_folder = |module: &Segments| tree.0.keys().any(|m| m != module && m.starts_with(module));
    let circle = |part: &Segments| {
        let (mut trails, mut seen) = (vec![vec![part]], BTreeSet::new());
        while !trails.is_empty() {
            let trail = trails.remove(0);
            for next in uses.get(*trail.last().unwrap()).into_iter().flatten() {
                let trail = [&trail[..], &[next]].concat();
                if next == part {
                    return Some(Vec::from_iter(trail.iter().map(|m| m.join("::"))).join(" → "));
                }
                trails.extend(seen.insert(next).then_some(trail));
            }
        }
        None
    };
    uses.keys().filter(|module| module.len() == 1 || is_folder(module)).filter_map(circle).collect()
}

#[test]
fn no_folder_imports_another_in_a_circle() {
    let mut found = String::new();
    for root in crates::roots() {
        for circle in circles(&root) {
            found += &format!("{}: {circle}\n", root.display());
        }
    }
    assert!(found.is_empty(), "move what both sides need to a module below them:\n{found}");
}

#[test]
fn a_circle_is_found_through_a_re_export_but_not_within_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("b")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod a; mod b; pub use a::A;"),
        ("a.rs", "pub struct A(crate::b::C);"),
        ("b/mod.rs", "mod c; mod d; pub use c::C;"),
        ("b/c.rs", "use super::d::D; pub struct C(D);"),
        ("b/d.rs", "use {crate::A, super::C}; pub struct D;"),
    ] {
        fs::write(folder.path().join(file), text).unwrap();
    }
    assert_eq!(circles(&folder.path().join("lib.rs")), ["a → b → a", "b → a → b"]);
}
