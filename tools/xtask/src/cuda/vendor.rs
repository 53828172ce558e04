//! What differs between the stand-ins for the two vendors' GPUs.

use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
}

impl Vendor {
    pub(crate) const ALL: [Self; 2] = [Self::Nvidia, Self::Amd];

    pub(super) fn other(self) -> Self {
        match self {
            Self::Nvidia => Self::Amd,
            Self::Amd => Self::Nvidia,
        }
    }

    /// The name of its task, and of its folder of entry points.
    pub(super) fn runtime(self) -> &'static str {
        ["cuda", "hip"][self as usize]
    }

    pub(super) fn library(self) -> &'static str {
        ["libcuda.so.1", "libamdhip64.so.6"][self as usize]
    }

    /// The header that wraps its instructions.
    pub(super) fn header(self) -> &'static str {
        ["ptx.cuh", "amdgcn.cuh"][self as usize]
    }

    /// The chips for which g++ builds kernels, with the default one first. The stand-in for CUDA
    /// needs one build, since its kernels ask for the architecture as they run.
    pub(super) fn chips(self) -> &'static [&'static str] {
        match self {
            Self::Nvidia => &["sm_90"],
            Self::Amd => &["gfx942", "gfx90a"],
        }
    }

    /// The macros by which a source knows the chip.
    pub(super) fn macros(self, chip: &str) -> Vec<String> {
        match self {
            Self::Nvidia => Vec::new(),
            Self::Amd => vec!["-D__AMDGCN__".into(), format!("-D__{chip}__")],
        }
    }

    /// The option that makes a test program leave out the other vendor's tests.
    pub(crate) fn skip_other(self) -> String {
        format!("--skip={}_", self.other())
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["nvidia", "amd"][*self as usize])
    }
}
