//! `tenon bench ep` as a job of two hosts under torchrun, which must be on `PATH`.

#![cfg(target_os = "linux")]

#[allow(dead_code, reason = "the library's tests use the rest")]
#[path = "../../tests/common/network.rs"]
mod network;

use std::process::Stdio;

use network::{Family, Network};
use serde_json::Value;

#[test]
#[ignore = "needs torchrun, and root to make network namespaces"]
fn dispatch_and_combine_run_under_torchrun_across_two_hosts() {
    let network = Network::of(&[Family::V4; 2]);
    let hosts = &network.hosts;
    let entries: String = hosts.iter().map(|host| host.entries()).collect();
    hosts.iter().for_each(|host| host.resolve(&entries));

    let agents = [0, 1].map(|node| {
        let torchrun = format!(
            "timeout 120 torchrun --nnodes=2 --nproc-per-node=2 --node-rank={node} \
             --master-addr={} --master-port=29500 --no-python",
            hosts[0]
        );
        let mut command = hosts[node].inside.enter();
        command.args(torchrun.split(' ')).arg(env!("CARGO_BIN_EXE_tenon"));
        command.args("bench ep --tokens 300 --hidden 512 --iters 2 --json".split(' '));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap()
    });
    let [first, second] = agents.map(|agent| agent.wait_with_output().unwrap());
    assert!(first.status.success() && second.status.success());

    let row: Value = serde_json::from_slice(&first.stdout).unwrap();
    assert!(row["ranks"] == 4 && row["transport"] == "shm,tcp" && row["wrong"] == 0, "{row}");
    let claimed = row["bytes_crossed"]["tcp"]["dispatch"].as_u64().unwrap();
    let on_the_wire: u64 = hosts.iter().map(|host| host.inside.bytes_sent("eth0")).sum();
    assert!((1000 * 1024..on_the_wire).contains(&claimed), "{on_the_wire} bytes left: {row}");
}
