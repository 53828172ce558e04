//! Two jobs that were given one store.

use super::*;

/// The variables of a launch of two ranks, with `{rank}` and `{job}` to be filled in.
const LAUNCHERS: [&str; 6] = [
    SRUN,
    "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=1 SLURM_STEP_ID={job}",
    "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=prterun-a-{job}@1",
    "PMI_RANK={rank} PMI_SIZE=2 PMI_JOBID={job}",
    "RANK={rank} WORLD_SIZE=2 TORCHELASTIC_RUN_ID=run-{job}",
    "RANK={rank} WORLD_SIZE=2 TENONRUN_ID={job} TENON_SECRET=secret-{job}",
];
const SRUN: &str = "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID={job} SLURM_STEP_ID=0";

/// Joins with the job's number as the rank info, and returns every rank's.
fn launch(variables: &str, job: u8, rank: usize, config: &Config) -> Result<Vec<u8>> {
    let text = variables.replace("{rank}", &rank.to_string()).replace("{job}", &job.to_string());
    let env = text.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
    let (rendezvous, ()) = start_in(&env, config, |_| Ok(((), vec![job])))?;
    Ok(rendezvous.infos().iter().flatten().flatten().copied().collect())
}

/// Starts each `(job, rank)` a little after the one before.
fn in_order<T: Send>(order: &[(u8, usize)], body: impl Fn(u8, usize) -> T + Sync) -> Vec<T> {
    together(order.iter().zip(0..).collect(), |(&(job, rank), turn)| {
        thread::sleep(Duration::from_millis(40) * turn);
        body(job, rank)
    })
}

fn base() -> Config {
    Config::new().interface("127.0.0.1").timeout(TIMEOUT)
}

fn hosted() -> Config {
    base().store(format!("tcp://{}", free_address()))
}

#[test]
fn the_jobs_of_every_launcher_both_complete_on_any_store() {
    let orders = [[(7, 1), (8, 0), (8, 1), (7, 0)], [(7, 0), (8, 0), (8, 1), (7, 1)]];
    together(LAUNCHERS.into(), |launcher| {
        let folder = tempfile::tempdir().unwrap();
        let file = base().store(format!("file://{}", folder.path().display()));
        let given = base().with_store(Arc::new(MemoryStore::new()));
        for config in [hosted(), file, given.clone(), given.job("shared")] {
            for order in orders {
                in_order(&order, |job, rank| {
                    let infos = launch(launcher, job, rank, &config);
                    assert_eq!(infos.unwrap(), [job; 2], "{launcher} {config:?}");
                });
            }
        }
    });
}

#[test]
fn unnamed_torchruns_of_different_hosts_both_complete_on_a_shared_store() {
    const STATIC: &str = "RANK={rank} WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none MASTER_PORT=29500 \
                          MASTER_ADDR=node-{job}";
    let config = base().with_store(Arc::new(MemoryStore::new()));
    in_order(&[(7, 0), (8, 1), (8, 0), (7, 1)], |job, rank| {
        assert_eq!(launch(STATIC, job, rank, &config).unwrap(), [job; 2]);
    });
}

#[test]
fn ranks_that_never_get_their_port_are_told_that_another_job_holds_it() {
    let config = hosted();
    let hasty = config.clone().timeout(Duration::from_millis(500));
    thread::scope(|scope| {
        let holder = scope.spawn(|| launch(SRUN, 7, 0, &config));
        let client = keys_of(&config.clone().rank(1).size(2));
        eventually(|| client.belongs_to_another_job().ok().flatten());
        for error in together(vec![0, 1], |rank| launch(SRUN, 8, rank, &hasty).unwrap_err()) {
            assert!(error.to_string().contains("another job holds the store"), "{error}");
        }
        assert_eq!(launch(SRUN, 7, 1, &config).unwrap(), [7; 2]);
        assert_eq!(holder.join().unwrap().unwrap(), [7; 2]);
    });
}

#[test]
fn a_rank_that_was_copied_from_its_launcher_is_turned_away_by_another_launch() {
    let steps = ["Slurm step 7.0", "Slurm step 8.0"];
    for (copy, names) in [
        ("RANK={rank} WORLD_SIZE=2", steps),
        ("TENON_RANK={rank} TENON_SIZE=2", steps),
        ("RANK={rank} WORLD_SIZE=2 TENON_JOB=train", steps),
        // Each job has one task, which starts the ranks itself.
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 RANK={rank} WORLD_SIZE=2", ["job 7", "job 8"]),
    ] {
        let (variables, config) = (format!("{SRUN} {copy}"), hosted());
        thread::scope(|scope| {
            let holder = scope.spawn(|| launch(&variables, 7, 0, &config));
            let error = launch(&variables, 8, 1, &config).unwrap_err();
            for part in ["another job holds the store", names[0], names[1]] {
                assert!(error.to_string().contains(part), "{error}");
            }
            assert_eq!(launch(&variables, 7, 1, &config).unwrap(), [7; 2]);
            assert_eq!(holder.join().unwrap().unwrap(), [7; 2]);
        });
    }
}

#[test]
fn one_job_may_come_from_several_launches() {
    const NODE: &str = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID={job} SLURM_STEP_ID=0";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_NAMESPACE={job}";
    const BY_HAND: &str = "TENON_RANK={rank} TENON_SIZE=2";
    for variables in [
        format!("{NODE} RANK={{rank}} WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none"),
        format!("{NODE} RANK={{rank}} WORLD_SIZE=2 TORCHELASTIC_RUN_ID=shared"),
        format!("{MPIRUN} RANK={{rank}} WORLD_SIZE=2"),
        format!("{MPIRUN} {BY_HAND}"),
        format!("RANK=0 WORLD_SIZE=1 TENONRUN_ID={{job}} {BY_HAND}"),
        "RANK={rank} WORLD_SIZE=2 ROLE_WORLD_SIZE=1 TENONRUN_ID={job}".into(),
        // The first ranks of two launches of two pair up.
        format!("{SRUN} SLURM_JOB_ID=1 SLURM_STEP_ID={{job}} SLURM_PROCID=0 {BY_HAND}"),
        format!("{NODE} {BY_HAND} TENON_JOB=pair"),
        format!("{NODE} {BY_HAND} SLURM_JOB_ID_HET_GROUP_0=7"),
    ] {
        let config = hosted();
        together(vec![(7, 0), (8, 1)], |(job, rank)| {
            assert_eq!(launch(&variables, job, rank, &config).unwrap(), [7, 8], "{variables}");
        });
    }
}
