//! A job of real processes is killed, and started again on the store that it left behind.

use std::net::{Ipv4Addr, TcpListener};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;
use std::{env, io, process, thread};

use tenon::Op;
use tenon::store::Store;

use crate::common::processes::{Job, as_rank, await_release, report};
use crate::common::programs::{block_on, eventually};

const SIZE: usize = 3;

/// In a rank's process, connects when released, and does not return.
pub(crate) fn play_rank() {
    if env::var_os("JOB_ARGUMENT").is_none() {
        return;
    }
    await_release();
    let (mut world, _) = as_rank().unwrap();
    let mut sum = [world.rank() as u32];
    world.all_reduce(&mut sum, Op::Sum).unwrap();
    report(sum[0]);
    await_release();
    drop(world);
    process::exit(0);
}

pub(crate) fn check(url: &str, store: &impl Store) {
    // The first dies while it waits for rank 2, the second once it has formed.
    for (killed, restarted) in [(&[0, 1][..], [2, 1, 0]), (&[0, 1, 2], [1, 0, 2])] {
        let (ip, ports) = unused_addresses();
        let settings =
            format!("store={url} interface={ip} ports={}-{}", ports.start(), ports.end());
        let doomed = start(store, &settings, killed);
        if killed.len() == SIZE {
            expect_sums(&doomed);
        }
        // Stopped first, so that none outlives another for long enough to react.
        (0..SIZE).for_each(|rank| doomed.signal(rank, libc::SIGSTOP));
        drop(doomed);

        let tripwires: Vec<_> = ports.map(|port| TcpListener::bind((ip, port)).unwrap()).collect();
        let mut job = start(store, &format!("store={url} interface=127.0.0.1"), &restarted);
        expect_sums(&job);
        (0..SIZE).for_each(|rank| job.release(rank));
        job.expect_success(0..SIZE);
        for tripwire in tripwires {
            tripwire.set_nonblocking(true).unwrap();
            let silence = tripwire.accept().expect_err("a rank dialled the killed job");
            assert_eq!(silence.kind(), io::ErrorKind::WouldBlock);
        }
    }
}

/// Lets each rank of `order` reach the store before the next starts.
fn start(store: &impl Store, settings: &str, order: &[usize]) -> Job {
    let contents = || ["tenon/clock", "tenon/leader"].map(|key| block_on(store.get(key)).unwrap());
    let mut job = Job::start(SIZE, "", |_| settings.into());
    for &rank in order {
        let (before, written) = (contents(), usize::from(rank == 0));
        job.release(rank);
        eventually("the rank writes to the store", || contents()[written] != before[written]);
        // Time enough to dial whatever it found there.
        thread::sleep(Duration::from_millis(100));
    }
    job
}

fn expect_sums(job: &Job) {
    (0..SIZE).for_each(|rank| assert_eq!(job.line(rank), "3"));
}

/// Ports of the caller's own, on a loopback address of this process's own.
pub(crate) fn unused_addresses() -> (Ipv4Addr, RangeInclusive<u16>) {
    const COUNT: u16 = 16;
    static NEXT: AtomicU16 = AtomicU16::new(19_000);
    let first = NEXT.fetch_add(COUNT, Ordering::Relaxed);
    let [_, _, high, low] = process::id().to_be_bytes();
    (Ipv4Addr::new(127, high, low, 2), first..=first + COUNT - 1)
}
