//! What is particular to the release that is checked. To move on to a newer one, change [`COMMIT`],
//! and then mend these tables and the wrappers until `cargo xtask released --list` succeeds.

use self::Treatment::*;

pub(super) const COMMIT: &str = "37bad95b0fcc833b901629e85707cee91f2e788f";

/// How a command line of the docs is checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Treatment {
    Run,
    /// It runs on the stand-in for the CUDA driver, with the release's version of its own kernels.
    RunOnStandIn(Option<&'static str>),
    /// It runs, unless the model that it names cannot be downloaded.
    RunIfOnline,
    /// It cannot run, for this reason. With `--help` added, its subcommand and flags are still parsed.
    Parse(&'static str),
    /// It is not checked, for this reason.
    Skip(&'static str),
}

const CARD: Treatment = Parse("it needs an RDMA card");
const MENTION: Treatment = Parse("it is only the start of a command");
const PLACEHOLDER: Treatment = Skip("it has a placeholder, or lacks a value");
const LAUNCHER: Treatment = Skip("it needs another launcher, and tests/launchers runs those");
const DEVELOPERS: Treatment = Skip("it is a developer's tool, which may change");
const INSTALLS: Treatment = Skip("it builds or installs, which `cargo xtask install-check` covers");

/// The first row that matches a command line decides. A `*` at the end matches any rest.
#[rustfmt::skip]
pub(super) const COMMANDS: &[(&str, Treatment)] = &[
    ("tenon bench", MENTION),
    ("tenon bench NAME", PLACEHOLDER),
    ("tenon bench -n", PLACEHOLDER),
    ("tenon bench all-reduce", MENTION),
    ("tenon bench all-reduce -n 2 --transport ibverbs *", CARD),
    ("tenon bench ep", MENTION),
    ("tenon bench ep -n 2 --transport ibgda *", CARD),
    ("tenon bench grouped-gemm", MENTION),
    ("tenon bench grouped-gemm --device cuda *", Parse("it is far too large for the stand-in GPU")),
    ("tenon bench *", Run),
    ("tenon doctor", Run),
    ("tenon doctor --transport ib*", CARD),
    ("tenon plan", MENTION),
    ("tenon plan COLLECTIVE *", PLACEHOLDER),
    ("tenon plan *", Run),
    ("tenon run", MENTION),
    ("tenon run --keep-going", MENTION),
    ("tenon run -n N *", PLACEHOLDER),
    ("tenon run -n 2 -- python train.py", Skip("the Python half runs it")),
    ("tenon run -n 2 -- target/release/examples/device_put", RunOnStandIn(Some("examples/device_put/greet.cu"))),
    ("tenon run -n 4 -- target/release/examples/moe_layer --model *", RunIfOnline),
    ("tenon run *", Run),
    ("target/release/tenon run *", Run),
    ("cargo run --release -- bench *", Run),
    ("export TENON_SECRET=*", Run),
    ("TENON_TRANSPORT=ibgda tenon run *", Skip("it needs an RDMA card")),
    ("TENON_TRANSPORT=tcp TENON_INTERFACE=eth0 *", Skip("it needs an interface called eth0")),
    ("torchrun *", LAUNCHER),
    ("mpirun *", LAUNCHER),
    ("srun *", LAUNCHER),
    ("cargo test --example custom_transport", Skip("its tests are built and run without Cargo")),
    ("cargo test --workspace", DEVELOPERS),
    ("cargo xtask *", DEVELOPERS),
    ("fuzz/run *", DEVELOPERS),
    ("python3 gpu-bundle/run.py", DEVELOPERS),
    ("cargo build *", INSTALLS),
    ("pip install .", INSTALLS),
    ("docker *", Skip("it needs Docker and an RDMA card")),
];

/// Runs that the docs describe only in words, and the runs of the wrappers.
#[rustfmt::skip]
pub(super) const MORE_COMMANDS: &[(&str, Treatment)] = &[
    ("./program", Run),
    ("target/release/examples/moe_layer", Run),
    ("tenon run -n 3 -- target/release/examples/moe_layer --mode throughput", Run),
    ("tenon run -n 2 -- target/release/examples/moe_layer --device cuda", RunOnStandIn(Some("examples/moe_layer/gate.cu"))),
    ("tenon run -n 3 -- ./host", Run),
    ("tenon run -n 2 -- ./gpu", RunOnStandIn(None)),
];

/// Python blocks that are whole programs: the block, the file to save it as, and its command line.
#[rustfmt::skip]
pub(super) const PYTHON_PROGRAMS: &[(&str, &str, &str)] = &[
    ("docs/python.md:9", "train.py", "tenon run -n 2 -- python train.py"),
    ("docs/pytorch.md:5", "init.py", "torchrun --standalone --nproc-per-node 2 init.py"),
];

const NOT_CODE: &str = "it is a message or a diagram, and not code";
const DOCKERFILE: &str = "it is a Dockerfile that needs a vendor's library";
const INNER: &str = "it uses an item of an inner crate that the facade did not export";

/// The blocks that are neither run nor compiled, and why.
pub(super) const UNCHECKED: &[(&str, &str)] = &[
    ("docs/gemm.md:30", NOT_CODE),
    ("docs/plans.md:9", NOT_CODE),
    ("transport-core/src/auth/handshake.rs:3", NOT_CODE),
    ("docs/rdma.md:102", DOCKERFILE),
    ("docs/rdma.md:109", DOCKERFILE),
    ("transport-core/src/store/redis.rs:21", "the tests' build lacks the feature `redis`"),
    ("collectives/src/plan/check/mod.rs:27", INNER),
    ("collectives/src/plan/model/mod.rs:29", INNER),
    ("cpu-kernels/src/copy.rs:9", INNER),
    ("cpu-kernels/src/reduce/mod.rs:33", INNER),
    ("cpu-kernels/src/rows/mod.rs:46", INNER),
    ("cpu-kernels/src/rows/mod.rs:83", INNER),
    ("transport-core/src/config/values.rs:20", INNER),
    ("transport-ibverbs/src/lib.rs:7", INNER),
    ("transport-shm/src/lib.rs:7", INNER),
    ("transport-tcp/src/lib.rs:3", INNER),
];
