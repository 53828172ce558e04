//! Building the models of the cards, and the environment in which a program sees one.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, thread};

use anyhow::{Context, Result};

use crate::cuda::{StandIn, Vendor};
use crate::{install, process, workspace};

const FLAGS: &str = "-std=c++17 -O1 -g1 -fPIC -pthread -Wall -Wno-parentheses -U_FORTIFY_SOURCE \
    -fno-working-directory";
const VERBS: &str = "libibverbs.so.1";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Card {
    Mlx5,
    BnxtRe,
    Ionic,
}

/// What a card's model is made to look like.
struct Facts {
    name: &'static str,
    driver: &'static str,
    pci_id: [&'static str; 2],
    /// What the library lacks when it is asked to lack a symbol.
    symbol: &'static str,
}

impl Card {
    pub(super) const ALL: [Self; 3] = [Self::Mlx5, Self::BnxtRe, Self::Ionic];

    fn facts(self) -> Facts {
        let (name, driver, pci_id, symbol) = match self {
            Self::Mlx5 => ("mlx5", "mlx5_core", ["0x15b3", "0x1021"], "mlx5dv_init_obj"),
            Self::BnxtRe => ("bnxt_re", "bnxt_en", ["0x14e4", "0x1760"], "bnxt_re_dv_create_qp"),
            Self::Ionic => ("ionic", "ionic", ["0x1dd8", "0x1002"], "ionic_dv_get_qp"),
        };
        Facts { name, driver, pci_id, symbol }
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.facts().name)
    }
}

pub(super) struct Models {
    pub(super) gpu: StandIn,
    folder: PathBuf,
}

impl Models {
    /// Builds whatever has changed, here and in the stand-in for the vendor's GPU.
    pub(super) fn prepare(vendor: Vendor) -> Result<Self> {
        install::debian(&["g++", "libibverbs-dev"])?;
        let folder = workspace::target()?.join("cards");
        thread::scope(|scope| {
            let gpu = scope.spawn(|| StandIn::prepare_with_cards(vendor));
            build(&folder)?;
            let gpu = gpu.join().ok().context("cannot build the stand-in for the GPU")??;
            Ok(Self { gpu, folder })
        })
    }

    /// The variables that show a program `card`, and a GPU.
    pub(super) fn environment(&self, card: Card) -> Result<Vec<(&'static str, OsString)>> {
        let mut variables = self.gpu.environment()?;
        for (_, path) in variables.iter_mut().filter(|(name, _)| *name == "LD_LIBRARY_PATH") {
            *path =
                env::join_paths([self.folder.clone()].into_iter().chain(env::split_paths(path)))?;
        }
        variables.extend([
            ("LD_PRELOAD", self.folder.join(VERBS).into()),
            ("STAND_IN_CARD", card.to_string().into()),
            ("STAND_IN_CARD_FOLDER", self.folder.clone().into()),
        ]);
        Ok(variables)
    }
}

fn build(folder: &Path) -> Result<()> {
    let (providers, lacking) = (folder.join("providers"), folder.join("lacks-symbol"));
    [&providers, &lacking].into_iter().try_for_each(fs::create_dir_all)?;
    let turn = File::create(folder.join("lock"))?;
    turn.lock()?;

    let sources = workspace::path("tools/stand-ins/cards");
    let mut parts: Vec<_> =
        fs::read_dir(sources.join("verbs"))?.flatten().map(|entry| entry.path()).collect();
    parts.retain(|path| path.extension() == Some("cc".as_ref()));
    parts.sort();
    compile(&parts, &folder.join("verbs"), |object| link(object, folder, VERBS, &[]))?;

    for card in Card::ALL {
        let Facts { name, symbol, .. } = card.facts();
        compile(&[sources.join(format!("{name}.cc"))], &folder.join(name), |object| {
            let (verbs, script) = (folder.join(VERBS), object.with_extension("map"));
            fs::write(&script, format!("{{ local: {symbol}; }};"))?;
            let hide = format!("-Wl,--version-script={}", script.display());
            let provider = format!("lib{name}-rdmav99.so");
            link(object, &providers, &provider, &[verbs.clone().into()])?;
            link(object, &lacking, &provider, &[verbs.clone().into(), hide.into()])?;
            // A second copy on the loader's path, which direct mode must not take for the provider.
            link(object, folder, &format!("lib{name}.so.1"), &[verbs.into()])
        })?;
        make_tree(card, &folder.join(name))?;
    }
    Ok(())
}

/// Compiles `files` as one unit and passes the object to `link`. Does nothing if their preprocessed
/// text has not changed.
fn compile(files: &[PathBuf], stem: &Path, link: impl Fn(&Path) -> Result<()>) -> Result<()> {
    let mut preprocess = compiler();
    for file in files {
        preprocess.arg("-include").arg(file);
    }
    let text = process::output(preprocess.args(["-E", "-xc++", "-"]))? + "// " + FLAGS + "\n";
    let [built, next, object] = ["ii", "next.ii", "o"].map(|end| stem.with_extension(end));
    if fs::read_to_string(&built).is_ok_and(|built| built == text) {
        return Ok(());
    }
    fs::write(&next, text)?;
    process::run(compiler().arg("-c").arg(&next).arg("-o").arg(&object))?;
    link(&object)?;
    Ok(fs::rename(next, built)?)
}

/// Links the library `name`. If that ends in a version, it also gets its name without one, so that
/// a real library is not found under that.
fn link(object: &Path, folder: &Path, name: &str, more: &[OsString]) -> Result<()> {
    let (library, next) = (folder.join(name), folder.join("next"));
    let flags = format!("-Wl,--no-undefined,-z,nodelete,-soname,{name}");
    process::run(compiler().args(["-shared", &flags, "-o"]).arg(&next).arg(object).args(more))?;
    fs::rename(next, &library)?;
    if name.ends_with(".so") { Ok(()) } else { symlink(name, &library.with_extension("")) }
}

/// Writes the files that sysfs and /dev would have for the card.
fn make_tree(card: Card, root: &Path) -> Result<()> {
    let Facts { name, driver, pci_id: [vendor, device], .. } = card.facts();
    let name = format!("{name}_0");
    let folder = root.join("sys/class/infiniband").join(&name);
    let files = [
        (folder.join("node_type"), "1: CA"),
        (folder.join("device/vendor"), vendor),
        (folder.join("device/device"), device),
        (folder.join("ports/1/state"), "4: ACTIVE"),
        (folder.join("ports/1/link_layer"), "Ethernet"),
        (folder.join("ports/1/rate"), "400 Gb/sec (4X NDR)"),
        (folder.join("ports/1/gids/0"), "fd00::1"),
        (folder.join("ports/1/gid_attrs/types/0"), "RoCE v2"),
        (root.join("sys/class/infiniband_verbs/uverbs0/ibdev"), &name),
        (root.join("dev/infiniband/uverbs0"), ""),
    ];
    for (path, text) in files.iter().filter(|(path, _)| !path.exists()) {
        fs::create_dir_all(path.parent().unwrap_or(root))?;
        fs::write(path, text)?;
    }
    symlink(driver, &folder.join("device/driver"))
}

fn symlink(target: &str, link: &Path) -> Result<()> {
    if !link.is_symlink() {
        std::os::unix::fs::symlink(target, link)?;
    }
    Ok(())
}

fn compiler() -> Command {
    let mut compiler = Command::new("g++");
    compiler.args(FLAGS.split_whitespace());
    compiler
}
