//! Times a round trip of 8 bytes between two ranks while many other messages are pending.
//!
//!     cargo bench --bench pending            # on shm and tcp
//!     cargo bench --bench pending -- tcp
//!
//! The ranks are threads, pinned to a CPU each. Each figure is the median of several batches, in microseconds.

use std::time::Instant;

use tenon::{Config, Group, Operation, Request, Result, Source, testkit};

const COUNTS: [u32; 4] = [0, 100, 10_000, 60_000];
const BATCHES: usize = 21;
const ROUND_TRIPS: u32 = 500;
/// Too long to be sent before its receive is posted.
static LARGE: [u8; 1 << 20] = [0; 1 << 20];

/// What is pending on each rank. Each message has a tag of its own.
#[derive(Clone, Copy, Debug)]
enum Pending {
    Receives,
    ReceivesFromAny,
    /// Large sends, which are also unexpected messages for the other rank.
    Sends,
    /// Empty messages that nothing receives. Those beyond the sender's credit wait as sends.
    UnexpectedMessages,
}

fn main() -> Result<()> {
    let mut transports = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with('-')));
    if transports.is_empty() {
        transports = vec!["shm".into(), "tcp".into()];
    }
    println!("{:<28}{}", "pending", COUNTS.map(|count| format!("{count:>9}")).concat());
    for transport in transports {
        let config = Config::new().set("transport", &transport)?;
        use Pending::*;
        for pending in [Receives, ReceivesFromAny, Sends, UnexpectedMessages] {
            print!("{:<28}", format!("{transport} {pending:?}"));
            for count in COUNTS {
                let times =
                    testkit::threads(2, &config, |_, config| measure(config, pending, count));
                print!("{:>9.2}", times.into_iter().collect::<Result<Vec<_>>>()?[0]);
            }
            println!();
        }
    }
    Ok(())
}

/// One rank's part. Returns the microseconds of a round trip.
fn measure(config: Config, pending: Pending, count: u32) -> Result<f64> {
    let mut world = tenon::connect(config)?;
    #[cfg(target_os = "linux")]
    pin(world.rank())?;
    let other = 1 - world.rank();
    let (mut receives, mut sends) = (Vec::new(), Vec::<Request<&[u8]>>::new());
    for tag in 1..=count {
        let receive = |from: Source| Operation::recv([0u8], from).tag(tag);
        let send = |bytes| Operation::send(bytes, other).tag(tag);
        match pending {
            Pending::Receives => receives.push(world.start(receive(other.into()))),
            Pending::ReceivesFromAny => receives.push(world.start(receive(Source::Any))),
            Pending::Sends => sends.push(world.start(send(&LARGE[..]))),
            Pending::UnexpectedMessages => sends.push(world.start(send(&LARGE[..0]))),
        }
    }
    let mut times = (0..BATCHES).map(|_| batch(&mut world)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    drop(receives);
    for mut send in sends {
        send.withdraw()?;
    }
    world.barrier()?;
    world.close().map(|()| times[BATCHES / 2])
}

/// Two ranks that spin on one CPU would time the scheduler.
#[cfg(target_os = "linux")]
fn pin(rank: usize) -> std::io::Result<()> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let (allowed, mut own) = (sched_getaffinity(None)?, CpuSet::new());
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    own.set(cpus.cycle().nth(rank).unwrap_or_default());
    Ok(sched_setaffinity(None, &own)?)
}

fn batch(world: &mut Group) -> Result<f64> {
    let (start, mut word) = (Instant::now(), [0u64]);
    for _ in 0..ROUND_TRIPS {
        if world.rank() == 0 {
            world.send(&word, 1, 0)?;
            world.recv(&mut word, 1, 0)?;
        } else {
            world.recv(&mut word, 0, 0)?;
            world.send(&word, 0, 0)?;
        }
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(ROUND_TRIPS))
}
