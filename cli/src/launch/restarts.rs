//! Which ranks `--restart` replaces, and which replacements still wait to be admitted.
//!
//! A replacement may come too late, and would then wait out its timeout for a job that has ended.
//! So it is given `TENONRUN_NOTIFY`, and `connect` sends a datagram to say when it begins and ends.

use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;
use std::sync::mpsc::Sender;
use std::thread;

use anyhow::{Context, Result};

use super::environment::random_text;
use super::event::Event;
use super::process::Exit;

pub(super) struct Restarts {
    /// How often each rank may be replaced.
    limit: u32,
    ranks: Vec<Replaced>,
    /// The port for the datagrams, and a word that only this launcher's ranks know.
    address: String,
}

#[derive(Clone, Default)]
struct Replaced {
    times: u32,
    /// How the process before this one ended, until this one has joined.
    predecessor: Option<Exit>,
    is_connecting: bool,
}

impl Restarts {
    pub(super) fn new(limit: u32, size: usize, events: Sender<Event>) -> Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot open a socket")?;
        let word = random_text::<8>()?;
        let address = format!("{} {word}", socket.local_addr()?.port());
        let mut buffer = [0; 128];
        thread::Builder::new().name("replacements".into()).spawn(move || {
            while let Ok(length) = socket.recv(&mut buffer)
                && parse(&buffer[..length], &word).is_none_or(|event| events.send(event).is_ok())
            {
            }
        })?;
        Ok(Self { limit, ranks: vec![Replaced::default(); size], address })
    }

    /// Counts a replacement of `rank`, which ended with `exit`. Returns which one it is, out of how
    /// many, or `None` if the rank has had them all.
    pub(super) fn grant(&mut self, rank: usize, exit: Exit) -> Option<(u32, u32)> {
        let times = self.ranks[rank].times.checked_add(1).filter(|&times| times <= self.limit)?;
        self.ranks[rank] = Replaced { times, predecessor: Some(exit), is_connecting: false };
        Some((times, self.limit))
    }

    pub(super) fn apply(&self, command: &mut Command, rank: usize) {
        let times = self.ranks[rank].times;
        command.env("TENONRUN_RESTARTS", times.to_string());
        command.env("TENONRUN_NOTIFY", format!("{} {rank} {times}", self.address));
    }

    /// Notes that replacement number `times` of `rank` has begun or ended a `connect`.
    pub(super) fn note(&mut self, rank: usize, times: u32, is_connecting: bool) {
        if let Some(replaced) = self.ranks.get_mut(rank).filter(|it| it.times == times) {
            replaced.is_connecting = is_connecting;
            replaced.predecessor.take_if(|_| !is_connecting);
        }
    }

    /// If `rank` is a replacement that waits to be admitted, how the one that it replaces ended.
    pub(super) fn unadmitted(&self, rank: usize) -> Option<Exit> {
        self.ranks[rank].predecessor.filter(|_| self.ranks[rank].is_connecting)
    }
}

fn parse(datagram: &[u8], word: &str) -> Option<Event> {
    let mut words = str::from_utf8(datagram).ok()?.strip_prefix(word)?.split_whitespace();
    let (rank, times) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
    Some(Event::Connecting { rank, times, has_begun: words.next()? == "waiting" })
}
