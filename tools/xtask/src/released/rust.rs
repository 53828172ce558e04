//! Compiles the release's Rust against today's library, and runs the tests among it.
//!
//! A Cargo package of its own would build Tenon a second time. So this calls `rustc` and `rustdoc`
//! directly, on the libraries that the workspace's tests have built. The programs are given only
//! the facade and third-party crates, as a user's are.

use std::process::Command;
use std::sync::Mutex;
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use super::plan::{self, Check, Plan, README_PROGRAM};
use super::release::Release;
use super::shell::{self, Shell};
use crate::binaries;

/// What the release's programs import. The root package must keep these as dev-dependencies.
const CRATES: [&str; 9] = [
    "anyhow",
    "bytemuck",
    "clap",
    "fastrand",
    "safetensors",
    "serde_json",
    "tempfile",
    "tenon",
    "tokio",
];

/// Most of the rustdoc that the facade showed lay in inner crates, and imported from them, often in
/// hidden lines. Each of those crates is replaced by one that re-exports the facade, so that the
/// examples stay unchanged and still test only the public API.
const ALIASES: [(&str, &str); 4] = [
    ("tenon_collectives", "pub use tenon::*;"),
    ("tenon_cpu_kernels", "pub use tenon::*;"),
    ("tenon_gpu_kernels", "pub use tenon::gpu::*;"),
    ("tenon_transport_core", "pub use tenon::{store::*, transport::*, *};"),
];

/// The programs that are built with `--test`, and their sources.
const TESTS: [(&str, &str); 2] =
    [("custom_transport-tests", "examples/custom_transport.rs"), ("transport", "transport.rs")];

/// Compiles every program, and runs the rustdoc examples. Failures are left in `shell`.
pub(super) fn build(release: &Release, plan: &Plan, shell: &Shell) -> Result<()> {
    let libraries = binaries::library_options(&CRATES)?;
    let tool = |variable, name: &str, source: &str| {
        let mut tool = shell.command(env::var_os(variable).unwrap_or(name.into()));
        tool.args([source, "--edition=2024"]).args(&libraries);
        tool
    };
    let rustc = |source: &str, output: &str, options: &[&str]| {
        let mut rustc = tool("RUSTC", "rustc", source);
        rustc.args(["-o", output]).args(options);
        (format!("compile {source} {}", options.join(" ")), rustc)
    };

    let mut rustdoc = tool("RUSTDOC", "rustdoc", "rustdoc.md");
    release.write("rustdoc.md", &doctests(plan))?;
    for (name, text) in ALIASES {
        let (source, library) = (format!("{name}.rs"), format!("lib{name}.rlib"));
        release.write(&source, text)?;
        shell::output(&mut rustc(&source, &library, &["--crate-type=lib"]).1)?;
        rustdoc.arg(format!("--extern={name}={}", release.path(library).display()));
    }
    rustdoc.arg("--test");
    shell.step("compile and run the rustdoc examples", || {
        let (output, due) = (shell::output(&mut rustdoc)?, plan.all(Check::Doctest).count());
        let passed = output.lines().filter(|line| line.ends_with(" ... ok")).count();
        ensure!(passed == due, "rustdoc ran {passed} of {due} examples:\n{output}");
        Ok(())
    });

    release.write("program.rs", plan.text(README_PROGRAM).context("the README has no program")?)?;
    for name in ["host.rs", "gpu.rs", "transport.rs"] {
        release.write(name, &fill(&plan::wrapper(name)?, release, plan)?)?;
    }
    let mut jobs = Vec::new();
    for (name, source) in &plan.examples {
        jobs.push(rustc(source, &format!("target/release/examples/{name}"), &[]));
    }
    jobs.extend(["program", "host", "gpu"].map(|name| rustc(&format!("{name}.rs"), name, &[])));
    jobs.extend(TESTS.map(|(name, source)| rustc(source, name, &["--test"])));
    run_in_parallel(jobs, shell);
    Ok(())
}

/// Runs the example transport's conformance suite, and the fragments of `docs/transports.md`.
pub(super) fn run_tests(shell: &Shell) {
    // The wrapper's own conformance suite would only repeat the example's, so it is just compiled.
    for line in ["./custom_transport-tests", "./transport fragments::"] {
        shell.step(line, || binaries::some_passed(&shell::output(&mut shell.bash(line))?));
    }
}

/// A page for rustdoc to test, on which each example's heading is its place in the release.
fn doctests(plan: &Plan) -> String {
    let examples = plan.all(Check::Doctest);
    examples.map(|it| format!("# {}\n```{}\n{}```\n", it.place, it.language, it.text)).collect()
}

/// Replaces each line `released("PLACE");` of a wrapper with that block or file of the release.
fn fill(wrapper: &str, release: &Release, plan: &Plan) -> Result<String> {
    let mut filled = String::new();
    for line in wrapper.lines() {
        let place = line.trim().strip_prefix("released(\"").and_then(|it| it.strip_suffix("\");"));
        match place.map(|place| (place, plan.text(place))) {
            Some((_, Some(block))) => filled += block,
            Some((file, None)) => filled += &release.read(file)?,
            None => filled.extend([line, "\n"]),
        }
    }
    Ok(filled)
}

fn run_in_parallel(jobs: Vec<(String, Command)>, shell: &Shell) {
    let jobs = Mutex::new(jobs.into_iter());
    let next = || jobs.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((name, mut command)) = next() {
                    shell.step(name.trim_end(), || shell::output(&mut command).map(drop));
                }
            });
        }
    });
}
