//! `cargo xtask memcheck`: the tests under AddressSanitizer, in a target directory of their own.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{binaries, process, workspace};

/// The crates whose unsafe code runs with no GPU and no RDMA card.
const PACKAGES: [&str; 11] = [
    "bootstrap",
    "ccl",
    "collectives",
    "cpu-kernels",
    "engine",
    "ep",
    "plans",
    "testkit",
    "transport-core",
    "transport-shm",
    "transport-tcp",
];

/// Parts of the names of tests that the sanitizer would spoil, or learn nothing from.
const SKIPPED: [&str; 5] = [
    // These measure the process's memory, to which it adds its own.
    "extra_memory_does_not_grow",
    "the_footprint_is_the_memory",
    "holds_under_128_mib",
    "over_four_gibibytes",
    // This one only runs the compiler.
    "a_buffer_in_flight_cannot_be_read",
];

/// Tests leak on purpose, and ask for more memory than there is.
const OPTIONS: &str = "detect_leaks=0:allocator_may_return_null=1:detect_stack_use_after_return=1";

/// Runs the suites under AddressSanitizer.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Which tests to run, as for `cargo test`: `--lib`, `--test api`, or a part of a name
    #[arg(allow_hyphen_values = true, default_value = "--tests")]
    selection: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let host = process::output(Command::new("rustc").args(["--print", "host-tuple"]))?;
    let (host, reports) = (host.trim(), tempfile::tempdir()?);
    let runner = format!("CARGO_TARGET_{}_RUNNER", host.to_uppercase().replace('-', "_"));

    let mut cargo = workspace::cargo();
    // Naming the target keeps the sanitizer out of build scripts and macros.
    cargo.current_dir(workspace::path("")).args(["test", "--no-fail-fast", "--target", host]);
    cargo.arg("--target-dir").arg(workspace::target()?.join("memcheck"));
    cargo.args(PACKAGES.map(|name| format!("--package=tenon-{name}")));
    cargo.args(["--no-default-features", "--features=tenon-ccl/log,tenon-ccl/shm,tenon-ccl/tcp"]);
    cargo.args(&args.selection).arg("--").args(SKIPPED.map(|name| format!("--skip={name}")));
    cargo.envs([("RUSTC_BOOTSTRAP", "1"), ("CARGO_ENCODED_RUSTFLAGS", "-Zsanitizer=address")]);
    cargo.env(runner, "timeout --kill-after=10 1200");
    // Reports go to files and are read afterwards. A test that kills a rank ignores that rank's
    // exit status, and so would miss its fault.
    let log = reports.path().join("process");
    cargo.env("ASAN_OPTIONS", format!("{OPTIONS}:log_path=\"{}\"", log.display()));
    let output = process::watch(cargo);

    let mut faults = 0;
    for entry in fs::read_dir(&reports)? {
        let report = fs::read_to_string(entry?.path())?;
        // A report with no error is only a warning that an allocation was refused.
        if report.contains("ERROR: ") {
            eprintln!("{report}");
            faults += 1;
        }
    }
    ensure!(faults == 0, "AddressSanitizer found a fault in {faults} of the processes");
    binaries::some_passed(&output?)
}
