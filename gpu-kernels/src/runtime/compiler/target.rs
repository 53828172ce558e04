//! What a source is compiled for, and the options that say so to its vendor's compiler.

use std::ffi::CStr;

use tenon_transport_core::{Error, ErrorKind, Result};

use crate::runtime::Library;
use crate::runtime::sys::comgr::*;
use crate::{Architecture, Vendor};

/// Both lists turn fused multiply-adds off, so that sums have the same bits as on the CPU.
const NVRTC_OPTIONS: [&str; 3] = ["--std=c++17", "--fmad=false", "--generate-line-info"];
const HIPRTC_OPTIONS: [&str; 3] = ["-std=c++17", "-O3", "-ffp-contract=off"];

/// The GPU that a source is compiled for. It is made from NVIDIA's number, such as 90, or from AMD's
/// target id, such as `"gfx942"` or `"gfx942:sramecc+:xnack-"`.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub(crate) architecture: Architecture,
    /// What follows the name in AMD's target id. Code for one setting of a feature does not load on
    /// a GPU that has the other.
    features: &'static str,
    /// The rate of the clock by which AMD's kernels time their waits.
    clock_kilohertz: u32,
}

impl From<u32> for Target {
    fn from(number: u32) -> Self {
        Self { architecture: Architecture::Sm(number), features: "", clock_kilohertz: 0 }
    }
}

impl From<&'static str> for Target {
    fn from(id: &'static str) -> Self {
        let (name, features) = id.split_at(id.find(':').unwrap_or(id.len()));
        // This is an MI300's rate. The target of an open GPU has the rate that HIP reports.
        Self { architecture: Architecture::Gfx(name), features, clock_kilohertz: 100_000 }
    }
}

impl Target {
    pub(crate) fn with_clock(self, clock_kilohertz: u32) -> Self {
        Self { clock_kilohertz, ..self }
    }

    pub(super) fn vendor(self) -> Vendor {
        self.architecture.vendor()
    }

    pub(super) fn options(self) -> Vec<String> {
        let Self { architecture, features, clock_kilohertz } = self;
        let (common, own) = match self.vendor() {
            Vendor::Nvidia => (NVRTC_OPTIONS, vec![format!("--gpu-architecture={architecture}")]),
            Vendor::Amd => {
                let clock = format!("-DTENON_CLOCK_KHZ={clock_kilohertz}");
                (HIPRTC_OPTIONS, vec![format!("--offload-arch={architecture}{features}"), clock])
            }
        };
        common.into_iter().map(String::from).chain(own).collect()
    }

    /// Fails if this is a chip of AMD's that the compiler does not know. hipRTC ends the process if
    /// it is asked for one, whereas NVRTC returns an error.
    pub(super) fn require_known(self) -> Result<()> {
        let Architecture::Gfx(name) = self.architecture else { return Ok(()) };
        Library::Hiprtc.require("hiprtcCompileProgram")?;
        if amd_chips()?.contains(&name) {
            return Ok(());
        }
        let compiler = Library::Hiprtc.file()?;
        let message = format!(
            "the hipRTC at {} does not know the chip {name}; install a ROCm that supports it",
            compiler.display()
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}

/// The names of the chips that hipRTC can compile for.
fn amd_chips() -> Result<Vec<&'static str>> {
    let (mut count, mut chips) = (0, Vec::new());
    // SAFETY: comgr writes one number, and then pointers to strings that it keeps for good.
    unsafe {
        amd_comgr_get_isa_count(&mut count)?;
        for index in 0..count {
            let mut name = std::ptr::null();
            if amd_comgr_get_isa_name(index, &mut name)? == AMD_COMGR_STATUS_SUCCESS {
                let name = CStr::from_ptr(name).to_str().unwrap_or_default();
                chips.extend(name.strip_prefix("amdgcn-amd-amdhsa--"));
            }
        }
    }
    Ok(chips)
}
