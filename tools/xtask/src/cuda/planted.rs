//! Bugs that are planted in copies of the real kernels, to show that the tests would catch them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::stand_in::{self, Source};
use super::{StandIn, ignored_tests};
use crate::{binaries, process};

/// A test called `name`, in the test program `part`, which runs the kernels of the file
/// `{part}.cu`.
struct Test {
    part: &'static str,
    name: &'static str,
}

const PIPELINES: Test =
    Test { part: "gemm", name: "pipelines_of_every_depth_run_on_from_one_tile_into_the_next" };
const LAYOUTS: Test =
    Test { part: "gemm", name: "the_kernel_agrees_with_the_cpu_in_every_layout_and_type" };
const CUBLAS: Test =
    Test { part: "gemm", name: "cublas_agrees_with_the_cpu_in_every_layout_and_type" };
const RING: Test = Test { part: "channel", name: "a_signal_vouches_for_the_put_before_it" };

struct Bug {
    name: &'static str,
    file: &'static str,
    /// Text that the file has exactly once, and what takes its place.
    change: [&'static str; 2],
    test: Test,
    /// What the failure must say, so that no other failure counts.
    symptom: &'static str,
}

const WRONG_RESULT: &str = "assertion `left == right` failed";

const BUGS: &[Bug] = &[
    Bug {
        name: "missing-barrier",
        file: "gemm.cu",
        change: ["__syncthreads();\n    return ring", "return ring"],
        test: PIPELINES,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "wrong-wait-count",
        file: "gemm.cu",
        change: ["await_copies<2>()", "await_copies<3>()"],
        test: PIPELINES,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "wrong-fragment",
        file: "gemm.cu",
        change: ["pair[0], pair[1])", "pair[1], pair[0])"],
        test: LAYOUTS,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "read-overrun",
        file: "gemm.cu",
        change: ["i32(row) < rows ? 16 : 0", "rows ? 16 : 0"],
        test: LAYOUTS,
        symptom: "an access out of bounds",
    },
    Bug {
        name: "misaligned-matrix",
        file: "gemm.cu",
        change: ["= p.addresses[threadIdx.x]", "= p.addresses[threadIdx.x] + 2"],
        test: CUBLAS,
        symptom: "cuBLAS: a matrix or pointer array is misaligned",
    },
    Bug {
        name: "write-overrun",
        file: "channel.cu",
        change: [", right);\n    __syncwarp()", " + 1, right);\n    __syncwarp()"],
        test: RING,
        symptom: "a store just outside an allocation",
    },
    Bug {
        name: "misaligned-vector",
        file: "channel.cuh",
        change: ["window(channel) + source;", "window(channel) + source + 8;"],
        test: RING,
        symptom: "a misaligned access",
    },
    Bug {
        name: "signal-before-put",
        file: "channel.cuh",
        change: [
            "  put(channel, to, offset, source, bytes);",
            "signal(channel, to, number, value); put(channel, to, offset, source, bytes);",
        ],
        test: RING,
        symptom: WRONG_RESULT,
    },
    Bug {
        name: "divergent-warp",
        file: "channel.cu",
        change: ["ballot(leads && !wait(channel, before", "leads && ballot(!wait(channel, before"],
        test: RING,
        symptom: "different warp operations",
    },
    Bug {
        name: "divergent-barrier",
        file: "channel.cu",
        change: ["if (leads) signal(", "if (leads) __syncthreads(), signal("],
        test: RING,
        symptom: "deadlock",
    },
];

/// Plants the bugs whose names contain `filter`, one at a time.
pub(super) fn check(stand_in: &StandIn, filter: &str, seconds: u32) -> Result<()> {
    let bugs: Vec<_> = BUGS.iter().filter(|bug| bug.name.contains(filter)).collect();
    ensure!(!bugs.is_empty(), "no planted bug has {filter:?} in its name");
    let (programs, sources) = (binaries::tests("gpu-kernels", "--tests")?, stand_in::sources()?);
    let mut missed = Vec::new();
    for bug in bugs {
        match bug.is_caught(stand_in, &programs, &sources, seconds) {
            Ok(()) => println!("{} fails {}", bug.name, bug.test.name),
            Err(error) => {
                eprintln!("{} was not caught: {error:#}", bug.name);
                missed.push(bug.name);
            }
        }
    }
    ensure!(missed.is_empty(), "these planted bugs were not caught: {}", missed.join(", "));
    Ok(())
}

impl Bug {
    fn is_caught(
        &self,
        stand_in: &StandIn,
        programs: &[PathBuf],
        sources: &[Source],
        seconds: u32,
    ) -> Result<()> {
        let Test { part, name } = self.test;
        let is_its = |program: &&PathBuf| {
            let file = program.file_name().and_then(|file| file.to_str()?.rsplit_once('-'));
            file.is_some_and(|(target, _hash)| target == part)
        };
        let program = programs.iter().find(is_its).context("its test program is gone")?;
        let mut test = ignored_tests(stand_in, program, seconds)?;
        test.args(["--exact", name]);
        // `ignored_tests` sets the limit that counts.
        let limit = Duration::from_secs(u64::from(seconds) + 60);
        let sound = process::capture(&mut test, limit)?;
        let passed = sound.check().and_then(|()| binaries::some_passed(&sound.stdout));
        passed.context("its test must pass without it")?;

        let kernels = stand_in.variant(self.name, &self.plant(sources)?, &format!("{part}.cu"))?;
        let broken = process::capture(test.env("STAND_IN_KERNELS", kernels), limit)?;
        let failure = broken.check().err().context("its test passed")?;
        let said = format!("{}{failure}", broken.stdout);
        ensure!(said.contains(self.symptom), "the failure lacks {:?}:\n{said}", self.symptom);
        Ok(())
    }

    fn plant(&self, sources: &[Source]) -> Result<Vec<Source>> {
        stand_in::change(sources.to_vec(), self.file, self.change)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bug_applies_to_the_kernels_as_they_are() {
        let sources = stand_in::sources().unwrap();
        for bug in BUGS {
            bug.plant(&sources).unwrap();
        }
    }
}
