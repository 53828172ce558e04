//! `cargo xtask install-check`: getting Tenon in each way that a user would, outside the checkout.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::cuda::{StandIn, Vendor};
use crate::{install, process, python, workspace};

const FEATURES: [&str; 10] =
    ["", "gpu", "ibgda", "ibverbs", "log", "redis", "shm", "tcp", "testkit", "tls"];
/// What a program that wants only TCP must not compile.
const HEAVY: [&str; 5] = ["clap", "ibgda", "ibverbs", "libloading", "rustls"];
/// cudarc as candle configures it, for another version of CUDA than the stand-in's.
const CUDARC: &str = r#"
[dependencies.cudarc]
version = "0.19"
default-features = false
features = ["cublas", "cuda-12080", "driver", "dynamic-linking", "nvrtc", "std"]
"#;

type Check = fn(&UserProject) -> Result<()>;

const CHECKS: [(&str, Check); 7] = [
    ("dependency", dependency),
    ("features", features),
    ("cudarc", beside_cudarc),
    ("oldest-rust", oldest_rust),
    ("command", command),
    ("package", package),
    ("pip", pip),
];

/// Installs the last commit by git, as packages and with pip, and runs what was installed.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only this check
    #[arg(value_parser = CHECKS.map(|(name, _)| name))]
    only: Option<String>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let url = format!("file://{}", workspace::path("").canonicalize()?.display());
    let project = UserProject { folder: folder.path(), url };
    for (name, check) in CHECKS {
        if args.only.as_ref().is_none_or(|only| only == name) {
            println!("\n-- {name}");
            check(&project).with_context(|| format!("the check `{name}` failed"))?;
        }
    }
    Ok(())
}

/// An empty folder that stands for a user's project, and the git URL of this repository.
struct UserProject<'a> {
    folder: &'a Path,
    url: String,
}

impl UserProject<'_> {
    fn cargo(&self, arguments: &str) -> Command {
        let mut cargo = workspace::cargo();
        cargo.args(arguments.split(' ')).current_dir(self.folder);
        cargo.env("CARGO_TARGET_DIR", self.folder.join("target"));
        cargo
    }

    /// Makes the folder a crate with the README's first program, and these keys for `tenon-ccl`.
    fn write_crate(&self, keys: &str, rest: &str) -> Result<()> {
        let readme = fs::read_to_string(workspace::path("README.md"))?;
        let block = readme.split_once("```rust\n").and_then(|(_, rest)| rest.split_once("```"));
        fs::create_dir_all(self.folder.join("src"))?;
        fs::write(self.folder.join("src/main.rs"), block.context("the README has no program")?.0)?;
        let manifest = format!(
            "[package]\nname = \"first\"\nedition = \"2024\"\n[workspace]\n\
             [dependencies]\ntenon-ccl = {{ {keys} }}\n{rest}"
        );
        Ok(fs::write(self.folder.join("Cargo.toml"), manifest)?)
    }

    fn run_program(&self) -> Result<()> {
        let output = process::output(&mut self.cargo("run --quiet"))?;
        ensure!(output == "rank 0 of 1 has 1\n", "the README's program printed {output:?}");
        Ok(())
    }
}

fn dependency(project: &UserProject) -> Result<()> {
    project.write_crate(&format!("git = {:?}", project.url), "")?;
    project.run_program()
}

fn features(project: &UserProject) -> Result<()> {
    for feature in FEATURES {
        let list = Vec::from_iter(Some(feature).filter(|feature| !feature.is_empty()));
        let keys =
            format!("git = {:?}, default-features = false, features = {list:?}", project.url);
        project.write_crate(&keys, "")?;
        process::run(&mut project.cargo("check --quiet"))?;
        if feature == "tcp" {
            let tree = process::output(&mut project.cargo("tree --prefix none --format {lib}"))?;
            let heavy = Vec::from_iter(HEAVY.into_iter().filter(|name| tree.contains(name)));
            ensure!(heavy.is_empty(), "the feature `tcp` alone compiles {heavy:?}");
        }
    }
    Ok(())
}

/// A program that links to CUDA through cudarc, as candle does, and shares memory with Tenon on the
/// stand-in. Building it also compares Tenon's tables of CUDA's functions with cudarc's.
fn beside_cudarc(project: &UserProject) -> Result<()> {
    project.write_crate(&format!("git = {:?}", project.url), CUDARC)?;
    let copy = |from: &str, to: &str| fs::copy(workspace::path(from), project.folder.join(to));
    copy("tools/xtask/cudarc/main.rs", "src/main.rs")?;
    copy("tools/xtask/cudarc/tables.rs", "src/tables.rs")?;
    for table in ["cublas", "cuda", "nvrtc"] {
        copy(&format!("gpu-kernels/src/runtime/sys/{table}.rs"), &format!("src/{table}.rs"))?;
    }

    // The linker wants names without a version, which NVRTC's wheel does not have.
    let (environment, links) =
        (StandIn::prepare(Vendor::Nvidia)?.environment()?, project.folder.join("links"));
    let path = environment.iter().find(|(name, _)| *name == "LD_LIBRARY_PATH");
    let folders = Vec::from_iter(env::split_paths(&path.context("no stand-in is on the path")?.1));
    fs::create_dir(&links)?;
    for (name, library) in [
        ("libcuda.so", "libcuda.so.1"),
        ("libcublas.so", "libcublas.so.13"),
        // cudarc asks for this too, and the program calls nothing in it.
        ("libcublasLt.so", "libcublas.so.13"),
        ("libnvrtc.so", "libnvrtc.so.13"),
    ] {
        let mut files = folders.iter().map(|folder| folder.join(library));
        symlink(files.find(|file| file.exists()).context(library)?, links.join(name))?;
    }
    let mut cargo = project.cargo("run --quiet");
    let output = process::output(cargo.envs(environment).env("LIBRARY_PATH", links))?;
    ensure!(output == "[7, 7, 7, 7]\n", "the program printed {output:?}");
    Ok(())
}

fn oldest_rust(project: &UserProject) -> Result<()> {
    let rust = project.folder.join("rust");
    install::conda(&rust, &[concat!("rust=", env!("CARGO_PKG_RUST_VERSION"))])?;
    let mut cargo = project.cargo("check --quiet --locked --workspace --all-features");
    process::run(cargo.env("RUSTC", rust.join("bin/rustc")).current_dir(workspace::path("")))
}

fn command(project: &UserProject) -> Result<()> {
    let mut install = project.cargo("install --quiet --locked tenon-cli --root . --git");
    process::run(install.arg(&project.url))?;
    let mut tenon = Command::new(project.folder.join("bin/tenon"));
    process::run(tenon.args(["bench", "all-reduce", "-n", "2", "--sizes", "8,1M"]))
}

#[derive(Deserialize)]
struct Package {
    name: String,
    /// The registries that it may go to. `publish = false` is an empty list.
    publish: Option<Vec<String>>,
}

/// Cargo builds each published package, and then the README's program runs on the unpacked ones.
fn package(project: &UserProject) -> Result<()> {
    let mut cargo = project.cargo("package --quiet --locked --workspace");
    // Cargo would pack the developers' tools too, and they build only inside the checkout.
    for package in workspace::packages::<Package>("")? {
        if package.publish.is_some_and(|registries| registries.is_empty()) {
            cargo.args(["--exclude", &package.name]);
        }
    }
    process::run(cargo.current_dir(workspace::path("")))?;
    let mut patches = String::from("[patch.crates-io]\n");
    for entry in fs::read_dir(project.folder.join("target/package"))? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.rsplit_once('-'));
        if let Some((name, _)) = name.filter(|_| path.join("src/lib.rs").exists()) {
            patches += &format!("{name} = {{ path = {path:?} }}\n");
        }
    }
    project.write_crate("version = \"*\"", &patches)?;
    project.run_program()
}

/// This builds from source, for the host's glibc. `cargo xtask python` installs from the wheel.
fn pip(project: &UserProject) -> Result<()> {
    python::try_alone(format!("git+{}", project.url))
}
