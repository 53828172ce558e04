//! `--set`, which `tenon bench` and `tenon doctor` share.

mod common;

use common::{assert_fails, rows};

#[test]
fn every_rank_of_a_benchmark_gets_each_setting() {
    let flags = "-n 2 --no-pin --iters 1 --set transport=tcp --set";
    let row = &rows(&format!("bench all-reduce --sizes 1K {flags} ALGORITHM=ring"))[0];
    assert!(row["transport"] == "tcp" && row["algorithm"] == "ring", "{row}");
    let row = &rows(&format!("bench ep --tokens 2 --hidden 128 {flags} frame_size=4K"))[0];
    assert!(row["transport"] == "tcp" && row["wrong"] == 0, "{row}");
}

#[test]
fn the_last_set_wins_and_also_over_a_flag() {
    let flags = "--transport udp --set transport=shm --set transport=shm,tcp --simulate-nodes 2";
    assert_eq!(rows(&format!("bench barrier -n 2 --iters 1 {flags}"))[0]["transport"], "tcp");
}

#[test]
fn the_doctor_uses_each_setting() {
    assert!(!rows("doctor --set transport=tcp --set gid_index=3").is_empty());
    assert_fails("doctor --set transport=pigeon", "there is no transport \"pigeon\"");
}

#[test]
fn a_bad_setting_is_explained() {
    for command in ["bench barrier -n 2", "bench ep -n 2", "doctor"] {
        for (setting, words) in [
            ("frame_szie=4K", "did you mean `frame_size`?"),
            ("frame_size=huge", "bad frame_size `huge`"),
            ("service_level=16", "from 0 to 15"),
            ("timeout=", "`timeout` has no value"),
            ("timeout", "--set takes KEY=VALUE"),
        ] {
            assert_fails(&format!("{command} --set {setting}"), words);
        }
    }
}

#[test]
fn ranks_that_the_benchmark_starts_cannot_be_renumbered() {
    assert_fails("bench barrier -n 2 --set size=3", "-n sets `size`");
    assert_fails("bench barrier -n 2 --set RANK=0", "-n sets `rank`");
}
