//! Tasks for Tenon's developers, run as `cargo xtask`.
//!
//! Each task is a file or a folder here, named after its subcommand. Four modules serve them all:
//! `binaries` builds programs, `install` fetches packages, `process` runs commands under a time
//! limit, and `workspace` finds paths. `architecture` holds tests of the whole repository.
//!
//! This crate does not depend on Tenon, so that it builds in seconds.

#[cfg(test)]
mod architecture;
mod binaries;
mod compare;
mod cuda;
mod ibgda;
mod install;
mod install_check;
mod memcheck;
mod process;
mod python;
mod rdma;
mod released;
mod rocm;
mod soak;
mod venv;
mod wheel;
mod with_peers;
mod workspace;

use std::env;

use clap::Parser;

use crate::cuda::Vendor;

/// Tasks for Tenon's developers.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    WithPeers(with_peers::Args),
    Compare(compare::Args),
    Cliffs(compare::cliffs::Args),
    Soak(soak::Args),
    Memcheck(memcheck::Args),
    Rdma(rdma::Args),
    /// Compiles every kernel with NVRTC, and runs the GPU tests on a stand-in for CUDA.
    Cuda(cuda::Args),
    /// Compiles every kernel with hipRTC, and runs the GPU tests on a stand-in for HIP.
    Hip(cuda::Args),
    Ibgda(ibgda::Args),
    Python(python::Args),
    Wheel(wheel::Args),
    Released(released::Args),
    InstallCheck(install_check::Args),
    GpuBundle(cuda::bundle::Args),
}

/// Removes the variables in which `cargo run` has described this package. Some build scripts, such as
/// ring's, run again whenever those differ, and all that depends on them is then rebuilt.
fn forget_own_package() {
    let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_"];
    for (name, _) in env::vars_os() {
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            // SAFETY: the program has no other thread yet.
            unsafe { env::remove_var(name) };
        }
    }
}

fn main() -> anyhow::Result<()> {
    forget_own_package();
    match Task::parse() {
        Task::WithPeers(args) => with_peers::run(&args),
        Task::Compare(args) => compare::run(&args),
        Task::Cliffs(args) => compare::cliffs::run(&args),
        Task::Soak(args) => soak::run(&args),
        Task::Memcheck(args) => memcheck::run(&args),
        Task::Rdma(args) => rdma::run(&args),
        Task::Cuda(args) => cuda::run(Vendor::Nvidia, &args),
        Task::Hip(args) => cuda::run(Vendor::Amd, &args),
        Task::Ibgda(args) => ibgda::run(&args),
        Task::Python(args) => python::run(&args, cuda::variables_for_pytest),
        Task::Wheel(args) => wheel::run(&args),
        Task::Released(args) => released::run(&args),
        Task::InstallCheck(args) => install_check::run(&args),
        Task::GpuBundle(args) => cuda::bundle::run(&args),
    }
}
