//! The comparisons that run on PyPI's PyTorch: their environment, and how their drivers start.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::job::{OVERHEAD, TENSOR_ALL_REDUCE};
use crate::venv::{Environment, Torch};
use crate::wheel::Wheel;
use crate::{process, workspace};

/// DeepSpeed compiles its operator through `torch.utils.cpp_extension`, which needs the other two.
const DEEPSPEED: [&str; 3] = ["deepspeed", "ninja", "setuptools"];
/// transformers needs accelerate to spread a model over ranks.
const TRANSFORMERS: [&str; 2] = ["transformers", "accelerate"];

/// How transformers runs Granite.
#[derive(Clone, Copy)]
pub(crate) struct GraniteSetup {
    /// Its `experts_implementation`.
    pub(crate) experts: &'static str,
    /// On several ranks, the back end and the `ep_implementation`. The whole step is then timed,
    /// and otherwise only the expert blocks.
    pub(crate) ranks: Option<[&'static str; 2]>,
}

/// One environment for Tenon and its peers, so that all of them run on the same PyTorch.
pub(crate) struct PyTorch {
    environment: Environment,
    /// The versions of the peers.
    pub(crate) description: String,
}

impl PyTorch {
    pub(crate) fn prepare(torch: &Torch, with_deepspeed: bool, with_granite: bool) -> Result<Self> {
        let environment = Environment::with_tenon(&Wheel::build()?.path(), torch)?;
        let description = format!("PyTorch {}", environment.version("torch")?);
        let mut this = Self { environment, description };
        if with_deepspeed {
            this.add_deepspeed().context("cannot build DeepSpeed; try an older --torch")?;
        }
        if with_granite {
            this.add_transformers().context("cannot get transformers and Granite")?;
        }
        Ok(this)
    }

    fn add_transformers(&mut self) -> Result<()> {
        self.environment.install(TRANSFORMERS)?;
        self.description +=
            &format!(", transformers {}", self.environment.version("transformers")?);
        let mut python = self.environment.command();
        python.args(["-c", "import granite; granite.fetch()"]);
        process::run(python.current_dir(workspace::path("tools/xtask/peers")))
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
        self.add_script(launcher, script).args(arguments).arg(store);
    }

    /// Adds to `launcher` the script that times Granite. The caller appends the sizes.
    pub(crate) fn add_granite(&self, launcher: &mut Command, setup: GraniteSetup, store: &Path) {
        let script = self.add_script(launcher, "granite.py");
        match setup.ranks {
            Some(ranks) => script.args(["step", setup.experts, "--ranks"]).args(ranks).arg(store),
            None => script.args(["experts", setup.experts]),
        };
    }

    fn add_script<'a>(&self, launcher: &'a mut Command, script: &str) -> &'a mut Command {
        self.environment.activate(launcher.env("GLOO_SOCKET_IFNAME", "lo"));
        launcher.arg(self.environment.program("python"));
        launcher.arg(workspace::path("tools/xtask/peers").join(script))
    }
}
