//! The comparisons that run on PyPI's PyTorch: their environment, and how their drivers start.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::job::{OVERHEAD, TENSOR_ALL_REDUCE};
use crate::python::environment::{Environment, Torch};
use crate::python::wheel::Wheel;
use crate::{process, workspace};

/// DeepSpeed compiles its operator through `torch.utils.cpp_extension`, which needs the other two.
const DEEPSPEED: [&str; 3] = ["deepspeed", "ninja", "setuptools"];

/// One environment for Tenon and its peers, so that all of them run on the same PyTorch.
pub(crate) struct PyTorch {
    environment: Environment,
    /// The versions of the peers.
    pub(crate) description: String,
}

impl PyTorch {
    pub(crate) fn prepare(torch: &Torch, with_deepspeed: bool) -> Result<Self> {
        let environment = Environment::with_tenon(&Wheel::build()?, torch)?;
        let description = format!("PyTorch {}", environment.version("torch")?);
        let mut this = Self { environment, description };
        if with_deepspeed {
            this.add_deepspeed().context("cannot build DeepSpeed; try an older --torch")?;
        }
        Ok(this)
    }

    fn add_deepspeed(&mut self) -> Result<()> {
        self.environment.install(DEEPSPEED)?;
        self.description += &format!(", DeepSpeed {}", self.environment.version("deepspeed")?);
        // Compiling on first use would take up the time limit of the first round.
        eprintln!("Compiling DeepSpeed's operator");
        let mut python = self.environment.command();
        python.args(["-c", "import tensor_all_reduce; tensor_all_reduce.load_deepspeed()"]);
        process::run(python.current_dir(workspace::path("tools/xtask/peers")))
    }

    /// Adds to `launcher` the script that times `job` on `library`. The caller appends the sizes.
    pub(crate) fn add_driver(
        &self,
        launcher: &mut Command,
        job: &str,
        library: &str,
        store: &Path,
    ) {
        let (script, arguments): (_, &[_]) = match job {
            OVERHEAD => ("overhead.py", &[]),
            TENSOR_ALL_REDUCE => ("tensor_all_reduce.py", &[library]),
            _ => ("pytorch.py", &[library, job]),
        };
        launcher.arg(self.environment.program("python"));
        launcher.arg(workspace::path("tools/xtask/peers").join(script)).args(arguments).arg(store);
        self.environment.activate(launcher.env("GLOO_SOCKET_IFNAME", "lo"));
    }
}
