//! Chores for Tenon's developers, run as `cargo xtask`.

#[cfg(test)]
mod architecture;
mod binaries;
mod case;
mod cliffs;
mod compare;
mod cuda;
mod figure;
mod ibgda;
mod install;
mod install_check;
mod job;
mod machine;
mod memcheck;
mod page;
mod peer;
mod plot;
mod process;
mod python;
mod pytorch;
mod rdma;
mod results;
mod soak;
mod statistics;
mod sweep;
mod tenon;
mod toolbox;
mod with_peers;
mod workspace;

use clap::Parser;

/// Chores for Tenon's developers.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    WithPeers(with_peers::Args),
    Compare(compare::Args),
    Cliffs(cliffs::Args),
    Soak(soak::Args),
    Memcheck(memcheck::Args),
    Rdma(rdma::Args),
    Cuda(cuda::Args),
    Ibgda(ibgda::Args),
    Python(python::Args),
    Wheel(python::wheel::Args),
    InstallCheck(install_check::Args),
    GpuBundle(cuda::bundle::Args),
}

fn main() -> anyhow::Result<()> {
    match Chore::parse() {
        Chore::WithPeers(args) => with_peers::run(&args),
        Chore::Compare(args) => compare::run(&args),
        Chore::Cliffs(args) => cliffs::run(&args),
        Chore::Soak(args) => soak::run(&args),
        Chore::Memcheck(args) => memcheck::run(&args),
        Chore::Rdma(args) => rdma::run(&args),
        Chore::Cuda(args) => cuda::run(&args),
        Chore::Ibgda(args) => ibgda::run(&args),
        Chore::Python(args) => python::run(&args),
        Chore::Wheel(args) => python::wheel::run(&args),
        Chore::InstallCheck(args) => install_check::run(&args),
        Chore::GpuBundle(args) => cuda::bundle::run(&args),
    }
}
