//! What is run in the guest, and what counts as passing. No step passes by doing nothing.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::guest::{DEVICES, Guest};
use crate::binaries::{self, some_passed};
use crate::cuda::{StandIn, Vendor};
use crate::{install, process, workspace};

pub(super) struct Step {
    pub(super) name: &'static str,
    /// Takes a filter on the names of tests, which may be empty.
    pub(super) run: fn(&Guest, &str) -> Result<()>,
}

/// The error of a step that lacks something which only the internet has.
#[derive(Debug)]
pub(super) struct Skipped;

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("was skipped")
    }
}

impl std::error::Error for Skipped {}

#[rustfmt::skip]
pub(super) const STEPS: &[Step] = &[
    Step { name: "transport", run: transport },
    Step { name: "jobs", run: |guest, only| ignored(guest, only, &binaries::tests("", "--test rdma")?) },
    Step { name: "bench", run: |guest, _| bench(guest, &["all-reduce -n 2 --iters 1 --sizes 8,1K,64K,4M"], "ibverbs") },
    Step { name: "bench-ep", run: |guest, _| bench_ep(guest) },
    Step { name: "fabric", run: |guest, _| fabric(guest) },
    Step { name: "proxy", run: proxy },
    Step { name: "proxy-gpu", run: |guest, _| proxy_gpu(guest) },
    Step { name: "granite", run: |guest, _| granite(guest) },
    Step { name: "doctor", run: |guest, _| doctor(guest) },
    Step { name: "new-rdma-core", run: conformance_on_new_rdma_core },
    Step { name: "crosscheck", run: crosscheck },
];

/// A release with providers for NVIDIA's, Broadcom's and AMD's cards, which Debian 12's is not.
const NEW_RDMA_CORE: &str = "65";

/// Runs programs one after another. Their tests take turns too, as they share two devices.
const RUN_TESTS: &str = r#"
    which=$1 filter=$2
    shift 2
    for program; do "$program" "$which" --test-threads=1 "$filter"; done
"#;

/// Runs the ignored tests of `programs`.
fn ignored(guest: &Guest, filter: &str, programs: &[PathBuf]) -> Result<()> {
    some_passed(&guest.script(RUN_TESTS, arguments(&["--ignored", filter], programs))?)
}

fn transport(guest: &Guest, filter: &str) -> Result<()> {
    // The emulator is slow, and `new-rdma-core` runs these.
    let filter = if filter.is_empty() { "--skip=one_rail::" } else { filter };
    ignored(guest, filter, &binaries::tests("transport-ibverbs", "--tests")?)
}

fn proxy(guest: &Guest, filter: &str) -> Result<()> {
    // Selecting with `--lib` would build the Python module too.
    let mut programs = binaries::tests("transport-ibgda", "--tests")?;
    programs.retain(|program| {
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        // These are for `cargo xtask ibgda`.
        !name.starts_with("cards-") && !name.starts_with("formats-")
    });
    ignored(guest, filter, &programs)
}

fn crosscheck(guest: &Guest, filter: &str) -> Result<()> {
    let programs = binaries::crosscheck()?;
    some_passed(&guest.script(RUN_TESTS, arguments(&["--include-ignored", filter], &programs))?)
}

fn conformance_on_new_rdma_core(guest: &Guest, filter: &str) -> Result<()> {
    let environment = install::cache("rdma-core")?;
    let version = install::conda_version(&environment, "rdma-core").unwrap_or_default();
    if version.split('.').next() != Some(NEW_RDMA_CORE) {
        install::conda(&environment, &[&format!("rdma-core={NEW_RDMA_CORE}")])?;
    }
    let libraries = environment.join("lib");
    let programs = binaries::tests("transport-ibverbs", "--test conformance")?;
    // The dynamic linker's log shows which libraries really ran.
    let script = format!(
        r#"libraries=$1
        shift
        (export LD_LIBRARY_PATH=$libraries LD_DEBUG=libs LD_DEBUG_OUTPUT=$TMPDIR/linker; {RUN_TESTS})
        grep -Eho 'calling init: .*/lib(ibverbs\.|rxe)[^/]*$' "$TMPDIR"/linker.* | sort -u"#
    );
    // Striping lies above the library, so a second rail would show nothing new.
    let filter = if filter.is_empty() { "one_rail" } else { filter };
    let words = [libraries.as_os_str(), "--ignored".as_ref(), filter.as_ref()];
    let output = guest.script(&script, arguments(&words, &programs))?;
    some_passed(&output)?;
    loaded_only_from(&libraries, &output)
}

/// Runs `tenon bench` with each of `runs` for its options.
fn bench(guest: &Guest, runs: &[impl fmt::Display], transport: &str) -> Result<()> {
    let shared = format!("--transport {transport} --interface {} --json", DEVICES[0]);
    let lines: Vec<_> = runs.iter().map(|run| format!(r#""$1" bench {run} {shared}"#)).collect();
    all_right(&guest.script(&lines.join("\n"), [binaries::tenon()?])?, transport)
}

fn bench_ep(guest: &Guest) -> Result<()> {
    let runs = ["low-latency", "throughput"]
        .map(|mode| format!("ep -n 2 --mode {mode} --tokens 16 --hidden 512 --iters 1"));
    ["ibverbs", "ibgda"].into_iter().try_for_each(|transport| bench(guest, &runs, transport))
}

/// Three ranks, of which the last has a card that is cabled to nothing.
fn fabric(guest: &Guest) -> Result<()> {
    const SCRIPT: &str = r#"
        ip link add lone up type dummy
        ip address add 10.77.0.3/32 dev lone
        rdma link add mlx5_2 type rxe netdev lone
        for _ in {1..500}; do
            grep -qs :ffff:0a4d: /sys/class/infiniband/mlx5_2/ports/1/gids/{0..3} && break
            sleep 0.02
        done
        rank='exec "$0" bench fabric --transport ibverbs --interface mlx5_$RANK --bytes 64K --json'
        rank+=' --slow-below 0'
        ! "$1" run -n 3 -- sh -c "$rank" "$1"
    "#;
    let output = guest.script(SCRIPT, [binaries::tenon()?])?;
    let objects = output.lines().filter_map(|line| line.find('{').map(|start| &line[start..]));
    let rows = objects.map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let link = |ranks: [u32; 2]| {
        let link = rows.iter().find(|row| row["kind"] == "link" && row["ranks"] == json!(ranks));
        link.with_context(|| format!("the link {ranks:?} is not in the report"))
    };
    ensure!(link([0, 1])?["status"] == "good", "the sound link was not measured as good");
    for rank in [0, 1] {
        let link = link([rank, 2])?;
        let error = link["error"].as_str().unwrap_or_default();
        let ports = [&format!("mlx5_{rank}:1 (10.77.0.{})", rank + 1), "mlx5_2:1 (10.77.0.3)"];
        ensure!(
            link["status"] == "broken" && ports.iter().all(|port| error.contains(port)),
            "this link should be broken, and name {ports:?}: {link}"
        );
    }
    Ok(())
}

/// Kernels on the stand-in for the CUDA driver, whose puts the proxy posts.
fn proxy_gpu(guest: &Guest) -> Result<()> {
    const SCRIPT: &str = r#"
        export TENON_TRANSPORT=ibgda TENON_IBGDA_QUEUES=2
        "$1" --ignored --test-threads=1 small_puts_of_many_warps killed_among_puts
        "$2" --ignored two_ranks_get_the_hosts_bytes
        "$4" run -n 2 -- "$5"
        TENON_TRANSPORT=ibverbs "$3" --ignored --format=pretty a_sender_that_runs_ahead
    "#;
    let mut programs = binaries::tests("gpu-kernels", "--test channel")?;
    for test in ["--test ep", "--test enqueue"] {
        programs.extend(binaries::tests("gpu-kernels", test)?);
    }
    programs.extend([binaries::tenon()?, binaries::example("device_put")?]);
    let cache = &install::cache_home()?;

    // NVRTC is slow in the emulator, so a run on a card's model leaves the kernels in the cache.
    let mut warm = Command::new(env::current_exe()?);
    warm.args(["ibgda", "--card", "mlx5", "--", "timeout", "300", "bash", "-ec", SCRIPT, "bash"]);
    warm.args(&programs).env("XDG_CACHE_HOME", cache);
    process::watch(warm)?;

    let mut variables = StandIn::prepare_with_cards(Vendor::Nvidia)?.environment()?;
    variables.extend([("XDG_CACHE_HOME", cache.into()), ("TENON_INTERFACE", DEVICES[0].into())]);
    let mut boot = guest.boot();
    boot.arg("env").args(variables.iter().map(|(name, value)| {
        OsString::from_iter([name.as_ref(), "=".as_ref(), value.as_os_str()])
    }));
    boot.args(["bash", "-ec", SCRIPT, "bash"]).args(&programs);
    let output = process::watch(boot)?;
    for due in ["ok. 2 passed", "ok. 1 passed", "words arrived", "overwrites_nothing ... ok"] {
        ensure!(output.contains(due), "the guest did not print {due:?}");
    }
    Ok(())
}

/// A block of a real model, on one to four ranks.
fn granite(guest: &Guest) -> Result<()> {
    let check =
        [workspace::path(".ci/granite"), binaries::tenon()?, binaries::example("moe_layer")?];
    // The guest has no network, so a run on the host leaves the layer where it can read it.
    let downloads = install::cache("huggingface")?;
    let mut fetch = Command::new(&check[0]);
    fetch
        .args(&check[1..])
        .env("HF_HOME", &downloads)
        .env_remove("HF_HUB_CACHE")
        .env_remove("HF_ASSETS_CACHE");
    if process::watch(fetch)?.contains("SKIPPED") {
        return Err(Skipped.into());
    }
    let device = DEVICES[0];
    let runs = [(1, "throughput"), (2, "low-latency"), (3, "throughput"), (4, "low-latency")].map(
        |(ranks, mode)| {
            format!("'-n {ranks} -- --mode {mode} --transport ibverbs --interface {device}'")
        },
    );
    let script = format!(r#"export HF_HOME=$1; shift; "$@" {}"#, runs.join(" "));
    let output = guest.script(&script, arguments(&[downloads], &check))?;
    ensure!(!output.contains("SKIPPED"), "the guest cannot read the downloaded layer");
    Ok(())
}

fn doctor(guest: &Guest) -> Result<()> {
    let output = guest.script(r#""$1" doctor; "$1" doctor --json"#, [binaries::tenon()?])?;
    let rows: Vec<Value> = output.lines().flat_map(serde_json::from_str).collect();
    let row = |name: &str| rows.iter().find(|row| row["name"] == name);
    for device in DEVICES {
        ensure!(row(device).is_some_and(|row| row["problem"].is_null()), "{device} is not sound");
    }
    ensure!(row("ibverbs").is_some_and(|row| row["usable"] == true), "ibverbs is not usable");
    ensure!(row("ibgda").is_some_and(|row| row["usable"] == true), "ibgda is not usable");
    Ok(())
}

fn arguments<'a, W: AsRef<OsStr>>(
    words: &'a [W],
    programs: &'a [PathBuf],
) -> impl Iterator<Item = &'a OsStr> {
    words.iter().map(W::as_ref).chain(programs.iter().map(|program| program.as_os_str()))
}

fn loaded_only_from(folder: &Path, output: &str) -> Result<()> {
    let loaded = output.lines().filter_map(|line| line.strip_prefix("calling init: "));
    let loaded: Vec<_> = loaded.map(Path::new).collect();
    let provider = format!("librxe-rdmav{NEW_RDMA_CORE}.so");
    ensure!(
        loaded.iter().all(|path| path.starts_with(folder))
            && loaded.iter().any(|path| path.ends_with(&provider)),
        "the tests should have run on rdma-core {NEW_RDMA_CORE}, but loaded {loaded:?}"
    );
    Ok(())
}

fn all_right(rows: &str, transport: &str) -> Result<()> {
    ensure!(!rows.is_empty(), "nothing was measured");
    for line in rows.lines() {
        let row: Value = serde_json::from_str(line)?;
        ensure!(row["transport"] == transport, "this did not run over {transport}: {line}");
        ensure!(row["wrong"] == 0, "this has wrong elements: {line}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_touched_the_systems_rdma_core_does_not_count_for_the_new_one() {
        let check = |output: &str| loaded_only_from(Path::new("/new"), output);
        let new = "calling init: /new/libibverbs/librxe-rdmav65.so\n";
        check(new).unwrap();
        check("").unwrap_err();
        check(&format!("{new}calling init: /lib/libibverbs.so.1\n")).unwrap_err();
    }

    #[test]
    fn a_benchmark_must_be_right_and_over_the_transport_that_was_asked_for() {
        all_right(r#"{"transport":"ibverbs","wrong":0}"#, "ibverbs").unwrap();
        for rows in ["", r#"{"transport":"tcp","wrong":0}"#, r#"{"transport":"ibverbs","wrong":1}"#]
        {
            all_right(rows, "ibverbs").unwrap_err();
        }
    }
}
