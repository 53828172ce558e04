//! Ranks that shrink, grow and merge when the test says so, and answer each order with one line.
//!
//! A group is reported as its members and its newcomers, like `[0, 1, 2] new [1]`, and an error as
//! its kind and its message.

use std::time::{Duration, Instant};
use std::{fs, io, mem, thread};

use tenon::{Group, Op, Result};

use super::processes::{Job, as_unconnected_rank, report, this_program};

/// In a rank's process: connects, reports its group, and then obeys.
pub(crate) fn played_a_rank() -> bool {
    let Some((config, _)) = as_unconnected_rank() else { return false };
    let mut rank = match tenon::connect(config) {
        Ok(world) => Rank { world, former: None },
        Err(error) => {
            report(answer(Err(error)));
            return true;
        }
    };
    report(describe(&rank.world));
    for order in io::stdin().lines().map_while(io::Result::ok) {
        report(answer(rank.obey(&order)));
    }
    true
}

struct Rank {
    world: Group,
    /// The group that `world` was made from, if the order was to keep it.
    former: Option<Group>,
}

impl Rank {
    fn obey(&mut self, order: &str) -> Result<String> {
        let milliseconds = |text: &str| Duration::from_millis(text.parse().unwrap());
        match Vec::from_iter(order.splitn(3, ' '))[..] {
            ["work"] => work(&mut self.world, 1 << 16)?,
            ["shrink"] => self.world = self.world.shrink()?,
            ["grow", wait, ref keep @ ..] => match self.world.grow(milliseconds(wait))? {
                Some(grown) if keep.is_empty() => self.world = grown,
                Some(grown) => self.former = Some(mem::replace(&mut self.world, grown)),
                None => return Ok("nobody".into()),
            },
            ["merge", side, config] => {
                let merged = self.world.merge(config.parse()?, side == "first")?;
                self.former = Some(mem::replace(&mut self.world, merged));
            }
            ["split", colour] => {
                let part = self.world.split(colour.parse().unwrap(), 0)?;
                self.former = Some(mem::replace(&mut self.world, part));
            }
            ["swap"] => mem::swap(&mut self.world, self.former.as_mut().unwrap()),
            ["waiting"] => return Ok(self.world.waiting()?.to_string()),
            ["receive", from] => {
                _ = self.world.recv(&mut [0u8], from.parse::<usize>().unwrap(), 0)?
            }
            ["resources"] => return Ok(resources()),
            _ => panic!("an unknown order: {order}"),
        }
        Ok(describe(&self.world))
    }
}

fn answer(result: Result<String>) -> String {
    result.unwrap_or_else(|error| format!("{:?} {error}", error.kind()))
}

fn describe(group: &Group) -> String {
    format!("{:?} new {:?}", group.members(), group.newcomers())
}

/// Moves data between every two ranks, sums `count` words, and checks both.
pub(crate) fn work(group: &mut Group, count: usize) -> Result<()> {
    let (size, me) = (group.size(), group.members()[group.rank()]);
    let mut senders = vec![0; size];
    group.all_to_all(&vec![me; size], &mut senders)?;
    assert_eq!(senders, group.members());
    let mut ones = vec![1u32; count];
    group.all_reduce(&mut ones, Op::Sum)?;
    assert!(ones.iter().all(|&sum| sum as usize == size));
    Ok(())
}

/// The numbers of this process's descriptors, threads and shared mappings.
fn resources() -> String {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let mappings = fs::read_to_string("/proc/self/maps").unwrap().matches("s 0").count();
    format!("{} {} {mappings}", count("/proc/self/fd"), count("/proc/self/task"))
}

impl Job {
    /// Starts ranks that obey orders, and waits until they have connected.
    pub(crate) fn of_obedient(size: usize, settings: impl Fn(usize) -> String) -> Self {
        let job = Self::start(size, "", settings);
        job.expect(0..size, &format!("{:?} new []", Vec::from_iter(0..size)));
        job
    }

    /// Starts another such process, with the variables of `rank`.
    pub(crate) fn add(&mut self, rank: usize, settings: &str) {
        self.spawn(rank, "", settings, this_program());
    }

    pub(crate) fn kill(&mut self, rank: usize) {
        self.signal(rank, libc::SIGKILL);
        self.status(rank);
    }

    /// Checks that the next line of each of `ranks` starts with `start`.
    #[track_caller]
    pub(crate) fn expect(&self, ranks: impl IntoIterator<Item = usize>, start: &str) {
        for rank in ranks {
            let line = self.line(rank);
            assert!(line.starts_with(start), "rank {rank} said {line:?}, not {start:?}");
        }
    }

    /// Gives `ranks` an order, and checks how their answers start.
    #[track_caller]
    pub(crate) fn order(&self, ranks: &[usize], order: &str, start: &str) {
        ranks.iter().for_each(|&rank| self.tell(rank, order));
        self.expect(ranks.iter().copied(), start);
    }

    /// Repeats an order to one rank until it gives `answer`.
    #[track_caller]
    pub(crate) fn await_answer(&self, rank: usize, order: &str, answer: &str) {
        let start = Instant::now();
        loop {
            self.tell(rank, order);
            let line = self.line(rank);
            if line == answer {
                return;
            }
            assert!(start.elapsed() < Duration::from_secs(30), "{order}: {line}, not {answer}");
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Kills the `victims` of a group of ranks `0..size`, lets `replace` start a process for each,
    /// and checks that all end up in one working group.
    #[track_caller]
    pub(crate) fn cycle(
        &mut self,
        size: usize,
        victims: &[usize],
        replace: impl Fn(&mut Self, usize),
    ) {
        let all = Vec::from_iter(0..size);
        let survivors = Vec::from_iter((0..size).filter(|rank| !victims.contains(rank)));
        victims.iter().for_each(|&rank| self.kill(rank));
        self.order(&survivors, "work", "RankFailed");
        self.order(&survivors, "shrink", &format!("{survivors:?}"));
        victims.iter().for_each(|&rank| replace(self, rank));
        self.await_answer(survivors[0], "waiting", &victims.len().to_string());
        let grown = format!("{all:?} new {victims:?}");
        self.order(&survivors, "grow 0", &grown);
        self.expect(victims.iter().copied(), &grown);
        self.order(&all, "work", &grown);
    }
}
