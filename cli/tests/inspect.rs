//! `tenon inspect`, on jobs of real processes.

#![cfg(target_os = "linux")]

mod common;
#[path = "common/jobs.rs"]
mod jobs;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use common::{assert_fails, rows, text};
use jobs::healing::played_a_rank;
use jobs::network::{Family, Network};
use jobs::processes::Job;
use serde_json::{Value, json};

/// The rows of `inspect arguments`, once the ranks are in `states`.
#[track_caller]
fn rows_in(states: &[&str], arguments: &str) -> Vec<Value> {
    let start = Instant::now();
    loop {
        let rows = rows(&format!("inspect {arguments}"));
        if Vec::from_iter(rows.iter().map(|row| &row["state"])) == states {
            return rows;
        }
        assert!(start.elapsed() < Duration::from_secs(20), "{rows:?}");
        sleep(Duration::from_millis(20));
    }
}

#[test]
fn it_names_the_rank_that_a_stuck_job_waits_for_even_if_that_is_stopped() {
    if played_a_rank() {
        return;
    }
    let settings = |rank| format!("transport=shm,tcp node=node-{}", rank / 2);
    let job = Job::of_obedient(3, settings);
    let by_pid = format!("--pid {}", job.pid(0));
    job.order(&[0, 1, 2], "work", "[0, 1, 2]");
    (0..2).for_each(|rank| job.tell(rank, "work"));
    rows_in(&["waiting", "waiting", "running"], &by_pid);
    sleep(Duration::from_millis(300));

    let rows = rows_in(&["waiting", "waiting", "running"], &by_pid);
    let column = |name: &str| Value::from_iter(rows.iter().map(|row| row[name].clone()));
    assert_eq!(column("host"), json!(["node-0", "node-0", "node-1"]));
    assert_eq!(column("pid"), json!([job.pid(0), job.pid(1), job.pid(2)]));
    assert_eq!(column("is_behind"), json!([false, false, true]));
    assert_eq!(column("behind_by"), json!([0, 0, 1]));
    assert!(rows[0]["call"].as_str().unwrap().starts_with("all_to_all(1 × "), "{}", rows[0]);
    assert!(rows[0]["call_seconds"].as_f64().unwrap() > 0.2, "{}", rows[0]);
    assert_eq!(rows[0]["waits_for"], json!([2]));
    assert!(rows[2]["traffic"]["tcp"]["bytes_sent"].as_u64().unwrap() > 1 << 16, "{}", rows[2]);
    assert!(rows[0]["traffic"]["shm"].is_object() && rows[2]["traffic"]["shm"].is_null());
    let table = text(&format!("inspect {by_pid}"));
    assert!(table.contains("rank 2 is behind: it has not begun a collective"), "{table}");

    job.signal(2, libc::SIGSTOP);
    let rows = rows_in(&["waiting", "waiting", "stopped"], &format!("--pid {}", job.pid(2)));
    assert_eq!(rows[2]["is_behind"], true);
    job.signal(2, libc::SIGCONT);
    job.tell(2, "work");
    job.expect(0..3, "[0, 1, 2]");
}

#[test]
fn it_shows_a_dead_rank_and_then_its_replacement() {
    if played_a_rank() {
        return;
    }
    let mut job = Job::of_obedient(2, |_| String::new());
    let by_pid = format!("--pid {}", job.pid(1));
    job.tell(1, "receive 0");
    assert_eq!(rows_in(&["running", "waiting"], &by_pid)[0]["is_behind"], true);
    job.kill(0);
    job.expect([1], "RankFailed");
    let rows = rows_in(&["failed", "running"], &by_pid);
    assert!(rows[1]["failures"][0].as_str().unwrap().contains("rank 0 ("), "{}", rows[1]);
    job.order(&[1], "shrink", "[1]");
    job.add(0, "");
    job.order(&[1], "grow 60000", "[0, 1]");
    job.expect([0], "[0, 1]");
    assert_eq!(rows_in(&["running"; 2], &by_pid)[0]["pid"], job.pid(0));
}

#[test]
fn a_job_answers_only_those_who_have_its_secret_or_else_only_on_its_own_host() {
    if played_a_rank() {
        return;
    }
    let job = Job::of_obedient(2, |_| "secret=right".into());
    for target in [format!("--pid {}", job.pid(0)), format!("--store {}", job.store())] {
        rows_in(&["running"; 2], &format!("{target} --set secret=right"));
        assert_fails(&format!("inspect {target} --set secret=wrong"), "secret");
        assert_fails(&format!("inspect {target}"), "secret");
    }
    let open = Job::of_obedient(2, |_| String::new());
    assert_fails(&format!("inspect --store {}", open.store()), "only its own user on its own host");
    assert_fails(&format!("inspect --pid {}", std::process::id()), "not a rank");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn it_reaches_a_job_from_another_host_but_not_as_another_user() {
    if played_a_rank() {
        return;
    }
    let network = Network::of(&[Family::V4; 3]);
    // Another user may not be able to reach the build folder.
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("tenon");
    std::fs::copy(env!("CARGO_BIN_EXE_tenon"), &program).unwrap();
    assert!(Command::new("chmod").arg("755").arg(folder.path()).status().unwrap().success());
    let answers = |host: usize, user: u32, arguments: &str| {
        let mut command = network.hosts[host].inside.enter();
        command.args(["setpriv", &format!("--reuid={user}")]).arg(&program);
        let output =
            command.args(format!("inspect --json {arguments}").split_whitespace()).output();
        String::from_utf8(output.unwrap().stdout).unwrap().matches("running").count()
    };
    let store = "tcp://192.0.2.1:5000";
    for (secret, from_afar) in [("secret=s", 2), ("", 0)] {
        let job = network.start(&[0, 1], "", &format!("store={store} {secret}"));
        job.expect(0..2, "[0, 1]");
        let given = secret.replace("secret", "--set secret");
        assert_eq!(answers(2, 0, &format!("--store {store} {given}")), from_afar);
        assert_eq!(answers(1, 0, &given), 2);
        assert_eq!(answers(1, 65534, ""), 0);
        assert_eq!(answers(0, 65534, &format!("--store {store}")), 0);
    }
}

#[test]
fn watch_goes_on_until_the_job_ends() {
    if played_a_rank() {
        return;
    }
    let job = Job::of_obedient(2, |_| String::new());
    let mut watcher = Command::new(env!("CARGO_BIN_EXE_tenon"))
        .args(["inspect", "--json", "--watch", "20ms", "--pid", &job.pid(0).to_string()])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watcher.stdout.take().unwrap()).lines();
    assert_eq!(lines.by_ref().take(6).count(), 6);
    drop(job);
    assert!(lines.take(1000).count() < 1000);
    assert!(watcher.wait().unwrap().success());
}
