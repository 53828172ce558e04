//! The makers of GPUs, and their architectures.

use std::fmt;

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
