//! How long a killed rank's replacement takes, from its start, to be in a working group of 8.
//!
//!     cargo bench --bench replacement
//!
//! The replacement starts as soon as its predecessor has been reaped, so the time includes what is
//! left of the survivors' shrink. It ends when the replacement has the result of an allreduce.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use tenon::{Group, Op};

const SIZE: usize = 8;
const CYCLES: usize = 104;
const TARGET: Duration = Duration::from_millis(200);

fn main() -> Result<()> {
    if let Ok(settings) = env::var("BENCH_RANK") {
        return play(&settings);
    }
    println!("transport  median   slowest  of {CYCLES}, target {TARGET:?}");
    for transport in ["shm", "tcp"] {
        let mut times = measure(transport)?;
        times.sort();
        let (median, slowest) = (times[CYCLES / 2], times[CYCLES - 1]);
        let verdict = if slowest <= TARGET { "met" } else { "MISSED" };
        println!("{transport:9}  {median:7.1?}  {slowest:7.1?}  {verdict}");
    }
    Ok(())
}

/// Replaces each rank in turn.
fn measure(transport: &str) -> Result<Vec<Duration>> {
    let store = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let settings = format!("store=tcp://{store} size={SIZE} transport={transport} timeout=20s");
    let start = |rank| Rank::start(&format!("{settings} rank={rank}"));
    let mut ranks = (0..SIZE).map(start).collect::<Result<Vec<_>>>()?;
    ranks.iter_mut().try_for_each(Rank::await_working)?;
    let cycle = |rank: usize| {
        thread::sleep(Duration::from_millis(50));
        drop(ranks.remove(rank));
        let started = Instant::now();
        ranks.insert(rank, start(rank)?);
        ranks[rank].await_working().map(|()| started.elapsed())
    };
    (0..SIZE).cycle().take(CYCLES).map(cycle).collect()
}

/// A rank's process, which is killed when this is dropped.
struct Rank(Child);

impl Rank {
    fn start(settings: &str) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        Ok(Self(command.env("BENCH_RANK", settings).stdout(Stdio::piped()).spawn()?))
    }

    fn await_working(&mut self) -> Result<()> {
        let output = BufReader::new(self.0.stdout.take().context("it has spoken already")?);
        output.lines().next().context("a rank has failed")?.map(drop).map_err(Into::into)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Makes a call every millisecond, and heals the group whenever one fails.
fn play(settings: &str) -> Result<()> {
    let mut world = tenon::connect(settings.parse()?)?;
    ensure!(count(&mut world)? == SIZE, "the group is not whole");
    println!("working");
    for _ in 0..1_000_000 {
        if count(&mut world).is_err() {
            world = world.shrink()?.grow(Duration::from_secs(20))?.context("nobody came")?;
        } else {
            thread::sleep(Duration::from_millis(1));
        }
    }
    Ok(())
}

fn count(group: &mut Group) -> tenon::Result<usize> {
    let mut ones = [1];
    group.all_reduce(&mut ones, Op::Sum).map(|()| ones[0])
}
