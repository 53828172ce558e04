//! `cargo xtask python`: builds the Python package's wheel, and tests it as a user would get it,
//! installed in a fresh environment with PyTorch from PyPI.
//!
//! A full run checks the types with mypy, tries the wheel without PyTorch, and runs the last
//! release's Python programs, Tenon's own tests, and PyTorch's tests of a distributed back end.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, ensure};

use crate::venv::{Environment, Torch};
use crate::wheel::{OLDEST_PYTHON, Wheel};
use crate::{install, process, released, workspace};

/// PyTorch's own tests import `expecttest` and `hypothesis`.
const TEST_PACKAGES: [&str; 5] = ["expecttest", "hypothesis", "mypy", "pytest", "pytest-timeout"];
/// What the examples in `docs/pytorch.md` import, which `python/tests/test_recipes.py` runs, and
/// the packer of a checkpoint format that `tenon.gemm` reads.
const FRAMEWORKS: [&str; 4] = ["accelerate", "compressed-tensors", "lightning", "transformers"];
/// A skipped test is an error unless its reason starts with one of these, as in "needs PyTorch
/// 2.14". No package can supply a model, which comes from a hub that may be out of reach.
const ALLOWED_SKIPS: [&str; 2] = ["needs PyTorch", "cannot download"];

/// A script that must work where neither PyTorch, NumPy nor CUDA is installed.
const ALONE: &str = "
import array, importlib.util, tenon
assert not any(map(importlib.util.find_spec, ['numpy', 'torch']))
numbers, out = array.array('f', [1, 2]), array.array('f', [0, 0])
tenon.connect().all_gather(numbers, out)
assert out == numbers
assert 'libcuda' not in open('/proc/self/maps').read()
";

/// Builds the wheel, installs it in a fresh environment, and runs Tenon's tests and PyTorch's own.
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    torch: Torch,

    /// Run only the tests that are marked `short`
    #[arg(long)]
    short: bool,

    /// Run only the Python examples and documented programs of the last release
    #[arg(long, conflicts_with_all = ["short", "pytest"])]
    released: bool,

    /// Run only pytest, with these arguments, such as -k ddp. They must come last
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pytest: Vec<String>,
}

/// Names and values for the environment.
type Variables = Vec<(&'static str, OsString)>;

/// `stand_ins` builds the stand-ins for CUDA and HIP, and returns the variables that lead to them.
pub(crate) fn run(args: &Args, stand_ins: fn() -> Result<Variables>) -> Result<()> {
    let wheel = Wheel::build()?;
    let python = Environment::with_tenon(&wheel.path(), &args.torch)?;
    if args.released {
        return released::run_python(&python.programs());
    }
    python.install(TEST_PACKAGES)?;
    if !args.short {
        // Pin PyTorch to the installed version, or installing a framework might replace it.
        let torch = format!("torch=={}", python.version("torch")?);
        python.install(FRAMEWORKS.into_iter().chain([&*torch]))?;
    }
    if args.short || !args.pytest.is_empty() {
        return pytest(&python, args, stand_ins()?);
    }
    // Tenon's type annotations are written for the newest PyTorch, so mypy runs only with that.
    if args.torch.is_newest() {
        mypy(&python)?;
    }
    try_alone(wheel.path())?;
    released::run_python(&python.programs())?;
    pytest(&python, args, stand_ins()?)?;
    process::run(python.command().arg(workspace::path("python/tests/pytorch_suite.py")))
}

/// Type-checks every file that `mypy.ini` names. Those include CI's scripts, so this first installs
/// the packages that they import.
fn mypy(python: &Environment) -> Result<()> {
    python.install(["--requirements".into(), workspace::path(".ci/requirements.txt")])?;
    process::run(python.command().args(["-m", "mypy"]).current_dir(workspace::path("")))
}

fn pytest(python: &Environment, args: &Args, stand_ins: Variables) -> Result<()> {
    let mut pytest = python.command();
    pytest.args(["-m", "pytest", "-rfEs", "--color=no", "-p", "no:cacheprovider", "--durations=5"]);
    if args.short {
        // These cannot even be collected, since a short run does not install transformers.
        let ignored = workspace::path("python/tests/test_transformers*.py");
        pytest.args(["-m", "short", "--ignore-glob"]).arg(ignored);
    }
    // Only the tests of GPU arrays give their ranks these paths. The rest must find no driver.
    pytest.envs(stand_ins);
    pytest.arg(workspace::path("python/tests")).args(&args.pytest);
    let output = process::watch(pytest)?;
    let skips = wrong_skips(&output).join("\n");
    ensure!(skips.is_empty(), "this environment should lack nothing that a test needs:\n{skips}");
    Ok(())
}

/// The lines of pytest's `output` for tests that were skipped for any reason but
/// [`ALLOWED_SKIPS`]. Each has the form `SKIPPED [count] file:line: reason`.
fn wrong_skips(output: &str) -> Vec<&str> {
    let is_allowed = |why: &str| ALLOWED_SKIPS.iter().any(|reason| why.starts_with(reason));
    let allowed = |line: &str| line.split_once(": ").is_some_and(|(_, why)| is_allowed(why));
    output.lines().filter(|line| line.starts_with("SKIPPED") && !allowed(line)).collect()
}

/// Installs Tenon from `source` with pip, on the oldest Python and with nothing else, and makes
/// a call.
pub(crate) fn try_alone(source: impl AsRef<OsStr>) -> Result<()> {
    let conda = install::cache(&format!("python-{OLDEST_PYTHON}"))?;
    install::conda_once(&conda, "python", OLDEST_PYTHON)?;
    let bare = Environment::new(&conda.join("bin/python"))?;
    bare.install(["pip"])?;
    process::run(bare.command().args(["-m", "pip", "install", "--quiet"]).arg(source))?;
    process::run(bare.command().args(["-c", ALONE]))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::Task;

    #[test]
    fn only_a_test_for_another_pytorch_or_a_missing_model_may_be_skipped() {
        let wrong = "SKIPPED [1] test_a.py:9: could not import 'x': it needs PyTorch";
        let output = format!(
            "SKIPPED [2] test_a.py:3: needs PyTorch 2.14\n{wrong}\n\
             SKIPPED [1] test_b.py: needs PyTorch before 2.14\n\
             SKIPPED [3] test_c.py:7: cannot download a/model: no route\n"
        );
        assert_eq!(wrong_skips(&output), [wrong]);
    }

    #[test]
    fn arguments_after_our_own_go_to_pytest() {
        for (line, newest) in [("- python -k ddp", true), ("- python --torch 2.11 -k ddp", false)] {
            let Task::Python(args) = Task::parse_from(line.split(' ')) else { panic!("{line}") };
            assert_eq!(args.pytest, ["-k", "ddp"]);
            assert_eq!(args.torch.is_newest(), newest);
        }
    }
}
