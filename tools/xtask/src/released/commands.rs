//! Runs the command lines of the release's docs, which is also how its examples are run.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::plan::Plan;
use super::release::Release;
use super::shell::{self, Shell};
use super::tables::Treatment;
use crate::cuda::{StandIn, Vendor, sources};

/// Failures are left in `shell`.
pub(super) fn run(release: &Release, plan: &Plan, shell: &Shell) -> Result<()> {
    // The checkpoints that the example `average_weights` is shown with.
    for name in ["a.safetensors", "b.safetensors"] {
        symlink("examples/moe_layer/granite-layer0.safetensors", release.path(name))?;
    }
    let stand_in = StandIn::prepare(Vendor::Nvidia)?;
    for (line, treatment) in &plan.commands {
        // Cargo would build the released library, which is not what is being checked.
        let mut line = line.replace("cargo run --release --", "tenon");
        match treatment {
            Treatment::Skip(_) => continue,
            Treatment::Parse(_) => line += " --help",
            _ => {}
        }
        shell.step(&line, || {
            let mut bash = shell.bash(&line);
            if let Treatment::RunOnStandIn(kernel) = *treatment {
                bash.envs(stand_in.environment()?);
                if let Some(file) = kernel {
                    bash.env("STAND_IN_KERNELS", released_kernels(&stand_in, release, file)?);
                }
            }
            match shell::output(&mut bash) {
                Err(error) if *treatment == Treatment::RunIfOnline && is_offline(&error) => {
                    println!("SKIPPED: the model for the next line cannot be downloaded");
                    Ok(())
                }
                outcome => outcome.map(drop),
            }
        });
    }
    Ok(())
}

fn is_offline(error: &anyhow::Error) -> bool {
    format!("{error:#}").contains("cannot download")
}

/// The stand-in runs kernels that g++ has built from the checkout, whatever source a program gives
/// to NVRTC. This builds the release's `file` against today's headers, for it to run instead.
fn released_kernels(stand_in: &StandIn, release: &Release, file: &str) -> Result<PathBuf> {
    let name = file.rsplit('/').next().context("a kernel file has no name")?;
    let mut sources = sources::all()?;
    sources.retain(|source| source.name != name);
    sources.push(sources::Source { name: name.into(), text: release.read(file)? });
    stand_in.variant(&format!("released-{name}"), &sources, name, None)
}
