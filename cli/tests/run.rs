//! `tenon run`, with shell scripts as ranks. No script lives longer than a minute by itself.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

/// Far more than any test needs, and far less than a `sleep 60` that was left to finish.
const SOON: Duration = Duration::from_secs(20);

fn tenon_run(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tenon"));
    command.arg("run").args(flags.split_whitespace());
    command.env_remove("TENON_SECRET").env_remove("TENON_NODE");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn job(flags: &str, script: &str) -> Command {
    let mut command = tenon_run(flags);
    command.args(["--", "sh", "-c", script]);
    command
}

/// What a job left behind. Lines are sorted, since ranks race.
#[derive(Debug)]
struct Outcome {
    status: Option<i32>,
    stdout: Vec<String>,
    stderr: String,
}

fn outcome(launcher: Child) -> Outcome {
    let start = Instant::now();
    let Output { status, stdout, stderr } = launcher.wait_with_output().unwrap();
    assert!(start.elapsed() < SOON, "the job took {:?}", start.elapsed());
    let mut stdout: Vec<_> = String::from_utf8_lossy(&stdout).lines().map(String::from).collect();
    stdout.sort();
    Outcome { status: status.code(), stdout, stderr: String::from_utf8(stderr).unwrap() }
}

fn run(command: &mut Command) -> Outcome {
    outcome(command.spawn().unwrap())
}

fn unprefixed(line: &str) -> String {
    line.split_once("] ").unwrap().1.to_owned()
}

/// Starts two ranks, and returns once each has printed a line, with those lines.
fn start_two(script: &str) -> (Child, Vec<String>) {
    let mut launcher = job("-n 2", script).spawn().unwrap();
    let lines = BufReader::new(launcher.stdout.as_mut().unwrap()).lines().take(2);
    let lines = lines.map(|line| unprefixed(&line.unwrap())).collect();
    (launcher, lines)
}

fn signal(launcher: &Child, signal: Signal) {
    kill_process(Pid::from_child(launcher), signal).unwrap();
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < SOON, "timed out waiting until {what}");
        sleep(Duration::from_millis(10));
    }
}

/// A zombie counts as gone: an orphan stays one in a container with no `init`.
fn is_gone(pid: &str) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn ranks_get_torchruns_variables() {
    let script =
        "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR ${TENON_NODE-none}";
    let outcome = run(&mut job("-n 2", script));
    assert_eq!(outcome.stdout, ["[0] 0/2 0/2 127.0.0.1 none", "[1] 1/2 1/2 127.0.0.1 none"]);
    assert_eq!((outcome.status, &*outcome.stderr), (Some(0), ""));
}

#[test]
fn ranks_share_the_cpus_among_their_openmp_threads_unless_the_user_has_chosen() {
    let threads = |flags, chosen: Option<&str>| {
        let mut job = job(flags, "echo ${OMP_NUM_THREADS-unset}");
        job.env_remove("OMP_NUM_THREADS").envs(chosen.map(|value| ("OMP_NUM_THREADS", value)));
        unprefixed(run(&mut job).stdout.last().unwrap())
    };
    let cpus = std::thread::available_parallelism().unwrap().get();
    assert_eq!(threads("-n 2", None), (cpus / 2).max(1).to_string());
    assert_eq!(threads("-n 5 --simulate-nodes 5", None), (cpus / 5).max(1).to_string());
    assert_eq!(threads("-n 2", Some("7")), "7");
    assert_eq!(threads("-n 1", None), "unset");
}

#[test]
fn ranks_share_a_port_and_a_secret_that_is_new_for_each_job() {
    let secret = || {
        let lines = run(&mut job("-n 2", "echo $MASTER_PORT $TENON_SECRET")).stdout;
        let shared = unprefixed(&lines[0]);
        assert_eq!(shared, unprefixed(&lines[1]));
        let (port, secret) = shared.split_once(' ').unwrap();
        assert_ne!(port.parse::<u16>().unwrap(), 0);
        assert_eq!(secret.len(), 64);
        secret.to_owned()
    };
    assert_ne!(secret(), secret());
}

#[test]
fn ranks_share_an_id_that_is_new_for_each_job() {
    let id = || {
        let lines = run(job("-n 2", "echo $TENONRUN_ID").env("TENONRUN_ID", "outer")).stdout;
        assert_eq!(unprefixed(&lines[0]), unprefixed(&lines[1]));
        unprefixed(&lines[0])
    };
    assert_ne!(id(), id());
}

#[test]
fn an_inherited_secret_is_kept_but_an_inherited_identity_is_not() {
    let names = [
        "TENON_RANK",
        "TENON_SIZE",
        "TENON_STORE",
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_USE_AGENT_STORE",
    ];
    let mut job = job("-n 1", &format!("echo $TENON_SECRET ${}", names.join(" $")));
    job.env("TENON_SECRET", "mine").envs(names.map(|name| (name, "stale")));
    assert_eq!(run(&mut job).stdout, ["[0] mine"]);
}

#[test]
fn simulated_nodes_are_contiguous_blocks() {
    let nodes =
        |flags| run(&mut job(flags, "echo $TENON_NODE $LOCAL_RANK/$LOCAL_WORLD_SIZE")).stdout;
    let by_count = ["[0] node-0 0/2", "[1] node-0 1/2", "[2] node-1 0/1"];
    let by_sizes = ["[0] node-0 0/1", "[1] node-1 0/2", "[2] node-1 1/2"];
    assert_eq!(nodes("-n 3 --simulate-nodes 2"), by_count);
    assert_eq!(nodes("-n 3 --simulate-nodes 1+2"), by_sizes);
}

#[test]
fn each_stream_keeps_its_bytes_even_if_they_are_not_text_or_end_no_line() {
    let output = job("-n 1", r"printf 'a\377\n\nlast'; printf oops >&2").output().unwrap();
    assert_eq!(output.stdout, b"[0] a\xff\n[0] \n[0] last\n");
    assert_eq!(output.stderr, b"[0] oops\n");
}

#[test]
fn lines_of_different_ranks_never_mix() {
    let script = "for i in $(seq 2000); do printf $RANK; printf '%s\n' $RANK; done";
    let lines = run(&mut job("-n 3", script)).stdout;
    assert_eq!(lines, [["[0] 00"; 2000], ["[1] 11"; 2000], ["[2] 22"; 2000]].concat());
}

#[test]
fn a_slow_reader_loses_no_output() {
    // More than one pipe holds and less than two, so the rank ends with its output still queued.
    let launcher = job("-n 1", "seq 12000").spawn().unwrap();
    sleep(Duration::from_secs(2));
    assert_eq!(outcome(launcher).stdout.len(), 12000);
}

#[test]
fn a_job_ends_when_nobody_reads_its_output() {
    let (mut launcher, _) = start_two("exec seq 100000000");
    launcher.stdout = None;
    let outcome = outcome(launcher);
    assert!(outcome.stderr.contains("was killed by SIGPIPE"), "{outcome:?}");
}

#[test]
fn a_plain_rank_0_has_no_prefix() {
    assert_eq!(run(&mut job("-n 2 --plain-rank-0", "echo hi")).stdout, ["[1] hi", "hi"]);
}

#[test]
fn no_rank_reads_standard_input() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"typed\n").unwrap();
    drop(writer);
    assert_eq!(run(job("-n 2", "cat; echo end").stdin(reader)).stdout, ["[0] end", "[1] end"]);
}

#[test]
fn after_a_failure_ranks_may_report_and_are_then_stopped_and_then_killed() {
    let script = "case $RANK in
        0) sleep 0.3; echo lost my peer; exit 1;;
        1) exit 7;;
        2) trap 'echo told to stop; exit' TERM; sleep 60 & wait;;
        3) trap '' TERM; sleep 60;;
    esac";
    let Outcome { status, stdout, stderr } = run(&mut job("-n 4", script));
    assert_eq!(status, Some(7));
    assert_eq!(stdout, ["[0] lost my peer", "[2] told to stop"]);
    let said: Vec<_> = stderr.lines().collect();
    assert!(said[0].starts_with("tenon: rank 1 (pid ") && said[0].ends_with("with status 7"));
    assert_eq!(said[2..], ["tenon: stopping ranks 2, 3", "tenon: killing rank 3"]);
}

#[test]
fn a_rank_killed_by_a_signal_fails_the_job() {
    let outcome = run(&mut job("-n 2", "[ $RANK = 0 ] || kill -KILL $$"));
    assert_eq!(outcome.status, Some(128 + 9));
    assert!(outcome.stderr.contains("was killed by SIGKILL"), "{outcome:?}");
}

#[test]
fn survivors_that_keep_going_decide_the_status() {
    let survivor = |script: &str| {
        run(&mut job("-n 2 --keep-going", &format!("[ $RANK = 1 ] || kill -KILL $$; {script}")))
    };
    let outcome = survivor("sleep 2.5; echo done");
    assert_eq!((outcome.status, outcome.stdout), (Some(0), vec!["[1] done".to_owned()]));
    assert_eq!(survivor("exit 3").status, Some(3));
    assert_eq!(survivor("kill -KILL $$").status, Some(128 + 9));
}

#[test]
fn ctrl_c_and_sigterm_are_passed_on() {
    for (name, sent) in [("INT", Signal::INT), ("TERM", Signal::TERM)] {
        let wait = "for i in $(seq 600); do sleep 0.1; done";
        let (launcher, _) = start_two(&format!("trap 'echo saved; exit' {name}; echo up; {wait}"));
        signal(&launcher, sent);
        let outcome = outcome(launcher);
        assert_eq!(outcome.stdout, ["[0] saved", "[1] saved"]);
        assert_eq!(outcome.status, Some(128 + sent.as_raw()));
    }
}

#[test]
fn a_second_signal_kills_ranks_that_ignored_the_first() {
    let (launcher, _) = start_two("trap '' INT TERM; echo up; sleep 60");
    signal(&launcher, Signal::INT);
    signal(&launcher, Signal::TERM);
    assert!(outcome(launcher).stderr.ends_with("tenon: killing ranks 0, 1\n"));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn no_rank_outlives_a_killed_launcher() {
    let (mut launcher, pids) = start_two("echo $$; exec sleep 60");
    assert!(!pids.iter().any(|pid| is_gone(pid)));
    signal(&launcher, Signal::KILL);
    launcher.wait().unwrap();
    eventually("the ranks are gone", || pids.iter().all(|pid| is_gone(pid)));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn what_a_rank_leaves_running_ends_with_the_job() {
    let outcome = run(&mut job("-n 1", "sleep 60 & echo $!"));
    assert_eq!(outcome.status, Some(0));
    eventually("the rank's child is gone", || is_gone(&unprefixed(&outcome.stdout[0])));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn a_daemon_that_keeps_a_ranks_output_open_does_not_hold_up_the_job() {
    let outcome = run(&mut job("-n 1", "setsid sleep 60 & printf $!"));
    let daemon = Pid::from_raw(unprefixed(&outcome.stdout[0]).parse().unwrap()).unwrap();
    kill_process(daemon, Signal::KILL).expect("the daemon outlives the job");
    assert_eq!(outcome.status, Some(0));
}

#[test]
fn mistakes_are_explained_before_anything_runs() {
    for (flags, explanation) in [
        ("-n 0 echo", "at least one rank"),
        ("-n 2 --simulate-nodes 3 echo", "every node needs a rank"),
        ("-n 2 --simulate-nodes 0 echo", "none may be 0"),
        ("-n 2 --simulate-nodes 1+ echo", "sizes such as 3+1"),
        ("-n 2 --simulate-nodes 2+1 echo", "adds up to 3 ranks, but -n is 2"),
        ("-n 2 ./no-such-program", "cannot start \"./no-such-program\""),
        ("-n 2 ./Cargo.toml", "make it executable"),
        ("-n 2", "<PROGRAM>"),
    ] {
        let Outcome { status, stdout, stderr } = run(&mut tenon_run(flags));
        assert!(status != Some(0) && stdout.is_empty(), "{flags}");
        assert!(stderr.contains(explanation), "{flags}: {stderr}");
    }
}

#[test]
fn usage_and_errors_name_the_running_program() {
    let stderr = |flags| run(tenon_run(flags).arg0("/opt/pigeon")).stderr;
    assert!(stderr("").contains("Usage: pigeon run"));
    assert!(stderr("-n 0 true").starts_with("pigeon: "));
}

#[test]
fn restart_replaces_a_rank_that_fails_as_often_as_it_says() {
    let script = "echo $TENONRUN_RESTARTS; if [ $RANK = 0 ]; then sleep 1; else exit 3; fi";
    let outcome = run(&mut job("-n 2 --restart=2", script));
    assert_eq!(outcome.stdout, ["[0] 0", "[1] 0", "[1] 1", "[1] 2"]);
    assert!(outcome.stderr.contains("restarting rank 1 (2 of 2)"), "{outcome:?}");
    assert_eq!(outcome.status, Some(3));

    let outcome = run(&mut job("-n 2 --restart", "[ $TENONRUN_RESTARTS = 1 ] || exit 3; sleep 1"));
    assert_eq!(outcome.status, Some(0), "{outcome:?}");
}

#[test]
fn a_replacement_that_nobody_is_left_to_admit_is_stopped() {
    if std::env::var_os("TENONRUN_RESTARTS").is_some() {
        let mut world = tenon::connect(tenon::Config::new()).unwrap();
        if world.rank() == 1 {
            std::process::exit(3);
        }
        world.barrier().unwrap_err();
        return eventually("the replacement waits", || world.waiting().unwrap() == 1);
    }
    let mut command = tenon_run("-n 2 --restart --");
    command.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
    let outcome = run(&mut command);
    assert!(outcome.stderr.contains("nobody is left to admit a replacement"), "{outcome:?}");
    assert_eq!(outcome.status, Some(3));
}
