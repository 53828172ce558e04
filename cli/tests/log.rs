//! `TENON_LOG`.

use std::process::Command;

fn log(level: &str) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_tenon"))
        .args(
            "bench all-reduce -n 3 --simulate-nodes 2 --sizes 8 --iters 1 --timeout 60s".split(' '),
        )
        .env("TENON_LOG", level)
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_log_explains_the_interface_the_transports_and_the_algorithm() {
    let (succeeded, log) = log("info");
    assert!(succeeded, "{log}");
    for choice in
        ["using lo", "the shm connection", "the tcp connection", "uses hierarchical-tree because"]
    {
        assert!(log.contains(choice), "{choice:?} is not in: {log}");
    }
}

#[test]
fn there_is_no_log_unless_asked_for_and_a_wrong_level_is_refused() {
    assert_eq!(log(""), (true, String::new()));
    let (succeeded, message) = log("loud");
    assert!(!succeeded && message.contains("\"loud\"") && message.contains("info"), "{message}");
}
