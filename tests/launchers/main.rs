//! One program runs unchanged under real launchers. Their programs must be on `PATH`, which
//! `cargo xtask with-peers` sees to for PyTorch and Open MPI.

#[path = "../common/mod.rs"]
mod common;
mod pytorch_store;

use std::path::Path;
use std::process::{self, Command, Stdio};
use std::{env, fs, thread};

use common::programs::{Program, eventually, free_port};
use tempfile::TempDir;
use tenon::{Config, Op};

const SIZE: usize = 3;

/// In a rank's process, does the job, writes its outcome to a file, and does not return.
fn play_rank() {
    let Some(folder) = env::var_os("JOB_FOLDER") else { return };
    let folder = Path::new(&folder);
    let variable = |name| env::var(name).unwrap_or_default();
    let work = || -> tenon::Result<_> {
        let mut world = tenon::connect(Config::new())?;
        let attempt = variable("TORCHELASTIC_RESTART_COUNT");
        if world.rank() == 1 && variable("JOB_FAILS_AT") == attempt && !attempt.is_empty() {
            process::exit(1);
        }
        // Ranks of different jobs would add up different numbers.
        let mut sum = [variable("JOB_NUMBER").parse::<u32>().unwrap()];
        world.all_reduce(&mut sum, Op::Sum)?;
        Ok((world.rank(), format!("{} of {}", sum[0], world.size())))
    };
    let (file, text, status) = match work() {
        Ok((rank, text)) => (rank.to_string(), text, 0),
        Err(error) => ("error".into(), error.to_string(), 1),
    };
    fs::write(folder.join(file), text).unwrap();
    process::exit(status);
}

/// A launcher whose ranks are copies of the calling test.
struct Launch {
    launcher: Program,
    folder: TempDir,
    number: usize,
}

impl Launch {
    fn start(launcher: &mut Command, number: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        launcher
            .arg(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--ignored", "--nocapture"])
            .env("JOB_FOLDER", folder.path())
            .env("JOB_NUMBER", number.to_string())
            .env("TENON_TIMEOUT", "60s")
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        Self { launcher: Program::start(launcher), folder, number }
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.path().join(file)).unwrap_or_default()
    }

    #[track_caller]
    fn expect_success(&mut self) {
        assert!(self.launcher.status().success(), "{}", self.read("error"));
        for rank in 0..SIZE {
            assert_eq!(self.read(&rank.to_string()), format!("{} of {SIZE}", self.number * SIZE));
        }
    }
}

fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

fn torchrun(options: &str) -> Command {
    command(&format!("torchrun --no-python --nproc-per-node {SIZE} {options}"))
}

fn open_mpi() -> Command {
    command(&format!("mpirun --allow-run-as-root --bind-to none --host 127.0.0.1:{SIZE} -n {SIZE}"))
}

fn mpich(hosts: &str) -> Command {
    command(&format!("mpiexec.hydra -launcher fork -localhost 127.0.0.1 -hosts {hosts} -n {SIZE}"))
}

#[test]
#[ignore = "needs torchrun"]
fn ranks_meet_in_the_store_of_torchruns_agent() {
    play_rank();
    let options = format!("--master-addr 127.0.0.1 --master-port {}", free_port());
    Launch::start(&mut torchrun(&options), 1).expect_success();
}

#[test]
#[ignore = "needs torchrun"]
fn torchrun_restarts_a_job_whose_rank_failed() {
    play_rank();
    let options = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1";
    let mut torchrun = torchrun(options);
    Launch::start(torchrun.args(["--max-restarts", "1"]).env("JOB_FAILS_AT", "0"), 1)
        .expect_success();
}

/// Holds back rank 2 until the file `$TMPDIR/go` exists.
const WRAPPER: &str = r#"
    [ "$RANK$OMPI_COMM_WORLD_RANK$PMI_RANK" = 2 ] &&
        for _ in $(seq 1200); do [ -e "$TMPDIR/go" ] && break; sleep 0.05; done
    "$@"; exit"#;

/// Holds back rank 2 of both jobs until both have a store, so that they must overlap.
fn two_jobs_keep_apart_and_leave_nothing(mpirun: impl Fn() -> Command) {
    let temporary = tempfile::tempdir().unwrap();
    let stores = || {
        let names = fs::read_dir(&temporary).unwrap().map(|entry| entry.unwrap().file_name());
        names.filter(|name| name.to_string_lossy().starts_with("tenon-")).count()
    };
    let mut jobs = [1, 100].map(|number| {
        let mut mpirun = mpirun();
        mpirun.env("TMPDIR", temporary.path()).args(["sh", "-c", WRAPPER, "sh"]);
        Launch::start(&mut mpirun, number)
    });
    eventually("each job has a store", || {
        jobs.iter().for_each(|job| assert_eq!(job.read("error"), ""));
        stores() == 2
    });
    fs::write(temporary.path().join("go"), "").unwrap();
    jobs.iter_mut().for_each(Launch::expect_success);
    assert_eq!(stores(), 0);
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_jobs_on_one_host_need_no_setting_and_keep_apart() {
    play_rank();
    two_jobs_keep_apart_and_leave_nothing(open_mpi);
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_jobs_on_one_host_need_no_setting_and_keep_apart() {
    play_rank();
    two_jobs_keep_apart_and_leave_nothing(|| mpich("127.0.0.1"));
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_across_hosts_says_what_to_set_and_then_runs() {
    play_rank();
    let two_hosts = || mpich("127.0.0.1:2,127.0.0.2:1");
    let mut lost = Launch::start(two_hosts().arg("-disable-auto-cleanup"), 1);
    assert!(!lost.launcher.status().success());
    assert!(lost.read("error").contains("-genv TENON_STORE=tcp://"), "{}", lost.read("error"));

    let store = format!("TENON_STORE=tcp://127.0.0.1:{}", free_port());
    Launch::start(two_hosts().args(["-genv", &store]), 1).expect_success();
}

/// Holds back rank 2 of both jobs until both have written to the store.
fn two_jobs_share_a_named_store(launcher: impl Fn() -> Command) {
    let [temporary, store] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let mut jobs = [1, 100].map(|number| {
        let mut launcher = launcher();
        launcher.env("TENON_STORE", format!("file://{}", store.path().display()));
        launcher.env("TENON_INTERFACE", "127.0.0.1").env("TMPDIR", temporary.path());
        Launch::start(launcher.args(["sh", "-c", WRAPPER, "sh"]), number)
    });
    eventually("the store has a lock, and a clock and a record for each job", || {
        jobs.iter().for_each(|job| assert_eq!(job.read("error"), ""));
        let parts = fs::read_dir(&store).unwrap().map(|part| part.unwrap().path());
        parts.flat_map(|part| fs::read_dir(part).unwrap()).count() >= 5
    });
    fs::write(temporary.path().join("go"), "").unwrap();
    jobs.iter_mut().for_each(Launch::expect_success);
}

#[test]
#[ignore = "needs torchrun"]
fn torchrun_jobs_keep_apart_in_one_store() {
    play_rank();
    two_jobs_share_a_named_store(|| {
        torchrun(&format!("--master-addr 127.0.0.1 --master-port {}", free_port()))
    });
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_jobs_keep_apart_in_one_store() {
    play_rank();
    two_jobs_share_a_named_store(open_mpi);
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_jobs_across_hosts_keep_apart_in_one_store() {
    play_rank();
    two_jobs_share_a_named_store(|| mpich("127.0.0.1:2,127.0.0.2:1"));
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn mpirun_is_believed_over_a_rank_that_it_inherited() {
    play_rank();
    for mut mpirun in [open_mpi(), mpich("127.0.0.1")] {
        Launch::start(mpirun.envs([("RANK", "0"), ("WORLD_SIZE", "1")]), 1).expect_success();
    }
}
