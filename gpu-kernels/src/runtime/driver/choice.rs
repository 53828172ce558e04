//! The choice of the vendor whose runtime a process uses.

use std::env;
use std::sync::OnceLock;

use tenon_transport_core::{Error, ErrorKind, Result};

use super::Driver;
use crate::Vendor;
use crate::runtime::Library;

/// The variable that chooses a runtime on a host that has GPUs of both vendors.
const SETTING: &str = "TENON_GPU_RUNTIME";

static CHOSEN: OnceLock<Vendor> = OnceLock::new();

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
    pub(super) fn chosen() -> Option<Self> {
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_names_a_runtime_in_any_case_or_lists_the_choices() {
        let named = ["", "auto", "cuda", "HIP"].map(|value| Vendor::named(value).unwrap());
        assert_eq!(named, [None, None, Some(Vendor::Nvidia), Some(Vendor::Amd)]);
        let error = Vendor::named("rocm").unwrap_err().to_string();
        assert!(error.contains("TENON_GPU_RUNTIME is \"rocm\"; choose from auto, cuda, hip"));
    }
}
