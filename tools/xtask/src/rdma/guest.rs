//! A QEMU guest that runs the host's programs on the real libibverbs and the kernel's Soft-RoCE.
//!
//! The scripts in `tools/xtask/guest` do the work. Each command gets a guest of its own, which fails
//! before the command starts unless both of its devices are active.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::{install, process, workspace};

pub(super) const DEVICES: [&str; 2] = ["mlx5_0", "mlx5_1"];

const KERNEL: &str = "linux-image-6.12-amd64";
const PACKAGES: [&str; 8] = [
    "busybox-static",
    "cpio",
    "ibverbs-providers",
    "iproute2",
    "kmod",
    "libibverbs1",
    "qemu-system-x86",
    "xz-utils",
];

pub(super) struct Guest {
    folder: PathBuf,
    seconds: u32,
}

impl Guest {
    /// Installs and builds a guest that will run for at most `seconds` at a time.
    pub(super) fn prepare(seconds: u32) -> Result<Self> {
        let folder = install::cache("guest")?;
        install::debian(&PACKAGES)?;
        install::unpack_kernel(KERNEL, &folder.join("kernel"))?;
        process::run(Command::new(workspace::path("tools/xtask/guest/build")).arg(&folder))?;
        Ok(Self { folder, seconds })
    }

    /// A command whose arguments are what to run in the guest.
    pub(super) fn boot(&self) -> Command {
        let mut boot = Command::new(workspace::path("tools/xtask/guest/boot"));
        boot.arg(&self.folder).arg(self.seconds.to_string());
        // Reading the symbols for a backtrace is slow in the emulator.
        boot.env("RUST_BACKTRACE", "0");
        boot
    }

    /// Runs a shell script with `arguments`, and returns what it printed.
    pub(super) fn script(
        &self,
        script: &str,
        arguments: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>,
    ) -> Result<String> {
        let mut boot = self.boot();
        boot.args(["bash", "-ec", script, "bash"]).args(arguments);
        process::watch(boot)
    }
}
