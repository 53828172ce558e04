//! Where things are in the checkout.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::process;

/// A path from the root of the workspace.
pub(crate) fn path(relative: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    root.expect("this crate lies in tools/xtask").join(relative)
}

/// The Cargo that runs this program.
pub(crate) fn cargo() -> Command {
    Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// The packages of the workspace in the folder `root`. `P` picks fields of `cargo metadata`.
pub(crate) fn packages<P: DeserializeOwned>(root: &str) -> Result<Vec<P>> {
    #[derive(Deserialize)]
    struct Metadata<P> {
        packages: Vec<P>,
    }
    let mut cargo = cargo();
    cargo.args(["metadata", "--format-version=1", "--no-deps", "--manifest-path"]);
    let json = process::output(cargo.arg(path(root).join("Cargo.toml")))?;
    Ok(serde_json::from_str::<Metadata<P>>(&json)?.packages)
}

/// Cargo's target directory, wherever it has been configured to be.
pub(crate) fn target() -> Result<PathBuf> {
    let this_program = env::current_exe()?;
    let target = this_program.ancestors().nth(2).context("run this program as `cargo xtask`")?;
    Ok(target.to_owned())
}
