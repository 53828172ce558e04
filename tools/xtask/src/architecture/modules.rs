//! Reads a crate's source as a tree of modules, and finds which module defines what a path names.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};

/// The names of the modules from the crate's root down, or the segments of any other path.
pub(super) type Segments = Vec<String>;

#[derive(Default)]
pub(super) struct Module {
    /// Every path that its code mentions, its imports included.
    pub(super) paths: Vec<Segments>,
    /// What each name that it imports stands for.
    imports: BTreeMap<String, Segments>,
}

/// The modules of one crate, without those that only its tests have.
#[derive(Default)]
pub(super) struct Tree(pub(super) BTreeMap<Segments, Module>);

impl Tree {
    /// Reads the crate whose root is the file `root`.
    pub(super) fn read(root: &Path) -> Self {
        let mut tree = Self::default();
        tree.add(Vec::new(), root, root.parent().unwrap());
        tree
    }

    fn add(&mut self, name: Segments, file: &Path, folder: &Path) {
        let mut reader = Reader::default();
        reader.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
        for child in reader.children {
            let (file, folder) = (folder.join(format!("{child}.rs")), folder.join(&child));
            let file = if file.exists() { file } else { folder.join("mod.rs") };
            self.add([&name[..], &[child]].concat(), &file, &folder);
        }
        self.0.insert(name, reader.module);
    }

    /// The module that defines what `path` names in the module `from`, through any re-exports.
    /// For an item of another crate, that is the module which imports it.
    pub(super) fn home(&self, from: &[String], path: &[String]) -> Segments {
        let [first, rest @ ..] = path else { return from.to_vec() };
        let child = [from, &path[..1]].concat();
        match (first.as_str(), self.0[from].imports.get(first)) {
            ("crate", _) => self.home(&[], rest),
            ("super", _) => self.home(&from[..from.len().saturating_sub(1)], rest),
            ("self", _) => self.home(from, rest),
            _ if self.0.contains_key(&child) => self.home(&child, rest),
            (_, Some(import)) if import[0] != *first => self.home(from, &[import, rest].concat()),
            _ => from.to_vec(),
        }
    }
}

#[derive(Default)]
struct Reader {
    module: Module,
    /// The modules that it declares, and that lie in files of their own.
    children: Vec<String>,
}

impl Reader {
    fn import(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (name, path) = match tree {
            syn::UseTree::Path(path) => return self.import(&with(&path.ident), &path.tree),
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(prefix, tree));
            }
            syn::UseTree::Glob(_) => return self.module.paths.push(prefix.to_vec()),
            syn::UseTree::Name(name) => (&name.ident, with(&name.ident)),
            syn::UseTree::Rename(rename) => (&rename.rename, with(&rename.ident)),
        };
        self.module.paths.push(path.clone());
        self.module.imports.insert(name.to_string(), path);
    }
}

impl Visit<'_> for Reader {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let is_for_tests = item
            .attrs
            .iter()
            .filter_map(|a| a.meta.require_list().ok())
            .any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test");
        if item.content.is_none() && !is_for_tests {
            self.children.push(item.ident.to_string());
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.module.paths.push(path.segments.iter().map(|part| part.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}
