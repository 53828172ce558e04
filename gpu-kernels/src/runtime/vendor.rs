//! The makers of GPUs, their architectures, and the choice of the one whose runtime a process uses.

use std::sync::OnceLock;
use std::{env, fmt};

use tenon_transport_core::{Error, ErrorKind, Result};

use super::Library;
use super::driver::Driver;

/// The variable that chooses a runtime on a host that has GPUs of both vendors.
const SETTING: &str = "TENON_GPU_RUNTIME";

static CHOSEN: OnceLock<Vendor> = OnceLock::new();

/// The maker of a GPU. A process uses the GPUs of only one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// NVIDIA, whose runtime is CUDA.
    Nvidia,
    /// AMD, whose runtime is HIP.
    Amd,
}

impl Vendor {
    /// The vendor whose GPUs this process uses. The first call that succeeds decides for good.
    ///
    /// `TENON_GPU_RUNTIME=cuda` or `hip` names it. Otherwise it is the vendor that has a GPU here.
    /// If both have, it is AMD in a process that has already loaded HIP, as PyTorch for ROCm does,
    /// and NVIDIA in any other.
    ///
    /// # Errors
    /// `Unavailable` if there is no driver or no GPU, and `Config` if the variable names
    /// no runtime.
    pub fn of_process() -> Result<Self> {
        match Self::chosen() {
            Some(vendor) => Ok(vendor),
            None => Self::choose().map(|vendor| *CHOSEN.get_or_init(|| vendor)),
        }
    }

    /// Like [`of_process`](Self::of_process), but loads nothing if the choice has not been made.
    #[inline]
    pub(crate) fn chosen() -> Option<Self> {
        CHOSEN.get().copied()
    }

    fn choose() -> Result<Self> {
        let has_gpu = |vendor| Driver(vendor).count().map(|_| vendor);
        if let Some(vendor) =
            Self::named(&env::var_os(SETTING).unwrap_or_default().to_string_lossy())?
        {
            let runtime = vendor.runtime().to_lowercase();
            return has_gpu(vendor).map_err(|error| error.during(format!("{SETTING}={runtime}")));
        }
        let (first, second) = match Library::Hip.was_loaded_by_another() {
            true => (Self::Amd, Self::Nvidia),
            false => (Self::Nvidia, Self::Amd),
        };
        has_gpu(first).or_else(|error| {
            has_gpu(second).map_err(|other| {
                let message =
                    format!("no GPU is usable. For {first}: {error}. For {second}: {other}");
                Error::new(ErrorKind::Unavailable, message)
            })
        })
    }

    /// The vendor that a value of the setting names, if it does not leave the choice to Tenon.
    fn named(value: &str) -> Result<Option<Self>> {
        match &*value.trim().to_lowercase() {
            "" | "auto" => Ok(None),
            "cuda" => Ok(Some(Self::Nvidia)),
            "hip" => Ok(Some(Self::Amd)),
            _ => Err(Error::new(
                ErrorKind::Config,
                format!("{SETTING} is {value:?}; choose from auto, cuda, hip"),
            )),
        }
    }

    /// The name of its runtime: `CUDA` or `HIP`.
    pub fn runtime(self) -> &'static str {
        match self {
            Self::Nvidia => "CUDA",
            Self::Amd => "HIP",
        }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
        })
    }
}

/// The instruction set of a GPU. It displays as its compiler names it, such as `sm_90` or `gfx942`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Architecture {
    /// One of NVIDIA's: 90 is sm_90.
    Sm(u32),
    /// One of AMD's, such as `"gfx942"`.
    Gfx(&'static str),
}

impl Architecture {
    /// Its maker.
    pub fn vendor(self) -> Vendor {
        match self {
            Self::Sm(_) => Vendor::Nvidia,
            Self::Gfx(_) => Vendor::Amd,
        }
    }

    /// The threads of a warp, which AMD calls a wave, on the GPUs of its vendor that Tenon runs on.
    pub(crate) fn lanes(self) -> u32 {
        match self {
            Self::Sm(_) => 32,
            Self::Gfx(_) => 64,
        }
    }

    /// Why Tenon's kernels cannot run on a GPU of this architecture with warps of `lanes`, and the
    /// remedy, if they cannot.
    pub(super) fn shortcoming(self, lanes: u32) -> Option<String> {
        const INSTINCT: &str = "use an Instinct GPU from gfx90a (MI200) on";
        match self {
            // It is the oldest that has `cp.async` and tensor cores for bf16.
            Self::Sm(number) => (number < 80).then(|| format!("is {self}; use sm_80 or later")),
            Self::Gfx(_) if lanes != self.lanes() => {
                Some(format!("is {self}, whose waves have {lanes} lanes and not 64; {INSTINCT}"))
            }
            Self::Gfx(name) => {
                // The digits are the major version, the minor one and the stepping. gfx90c is the
                // graphics of a Ryzen.
                let digits = name.strip_prefix("gfx").unwrap_or_default();
                let is_older =
                    u32::from_str_radix(digits, 16).is_ok_and(|it| it < 0x940 && it != 0x90a);
                is_older.then(|| {
                    format!("is {self}, which lacks gfx90a's matrix instructions; {INSTINCT}")
                })
            }
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sm(number) => write!(f, "sm_{number}"),
            Self::Gfx(name) => f.write_str(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Architecture::{Gfx, Sm};
    use super::*;

    #[test]
    fn the_setting_names_a_runtime_in_any_case_or_lists_the_choices() {
        let named = ["", "auto", "cuda", "HIP"].map(|value| Vendor::named(value).unwrap());
        assert_eq!(named, [None, None, Some(Vendor::Nvidia), Some(Vendor::Amd)]);
        let error = Vendor::named("rocm").unwrap_err().to_string();
        assert!(error.contains("TENON_GPU_RUNTIME is \"rocm\"; choose from auto, cuda, hip"));
    }

    #[test]
    fn only_chips_that_have_the_kernels_instructions_are_accepted() {
        for (architecture, lanes) in
            [(Sm(80), 32), (Gfx("gfx90a"), 64), (Gfx("gfx942"), 64), (Gfx("gfx950"), 64)]
        {
            assert_eq!(architecture.shortcoming(lanes), None);
        }
        for (architecture, lanes, reason) in [
            (Sm(75), 32, "sm_75; use sm_80"),
            (Gfx("gfx908"), 64, "gfx908, which lacks"),
            (Gfx("gfx90c"), 64, "gfx90c, which lacks"),
            (Gfx("gfx1100"), 32, "gfx1100, whose waves have 32 lanes"),
        ] {
            assert!(architecture.shortcoming(lanes).unwrap().contains(reason));
        }
    }
}
