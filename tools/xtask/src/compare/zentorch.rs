//! AMD's zentorch. It is built against one release of PyTorch, so it has an environment of its own.

use std::process::Command;

use anyhow::{Context, Result};

use crate::process;
use crate::venv::Environment;

const PACKAGES: [&str; 3] = ["torch==2.14.0", "zentorch==2.14.0.1", "numpy"];

pub(crate) struct Zentorch {
    environment: Environment,
    /// Its version, and that of its PyTorch.
    pub(crate) description: String,
}

impl Zentorch {
    pub(crate) fn prepare() -> Result<Self> {
        let environment = Environment::lasting("zentorch")?;
        environment.install(PACKAGES).context("cannot install zentorch, which is for x86-64")?;
        // The first import compiles PyTorch to bytecode, which would eat into a run's time limit.
        process::run(environment.command().args(["-c", "import torch, zentorch"]))?;
        let [zentorch, torch] = ["zentorch", "torch"].map(|package| environment.version(package));
        Ok(Self {
            description: format!("zentorch {} on PyTorch {}", zentorch?, torch?),
            environment,
        })
    }

    pub(crate) fn python(&self) -> Command {
        self.environment.command()
    }
}
