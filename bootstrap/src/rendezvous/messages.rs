//! What ranks say to rank 0, and the errors that rendezvous ends in.
//!
//! Rank 0 answers each round with a `Result<Vec<_>>`: of [`Entry`] in the first round, and of
//! bytes afterwards. An error reads the same either way.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::occupancy;
use crate::WIRE_VERSION;
use crate::config::{JobSettings, StoreChoice};
use crate::members::Member;

pub(super) const MAX_CARD: usize = 4 << 10;
/// The most that one rank may bring to an exchange.
pub(super) const MAX_PART: usize = 1 << 20;
/// The limit on a message to rank 0, and on each rank's share of an answer.
pub(super) const MAX_MESSAGE: usize = MAX_PART + (4 << 10);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Join(Application),
    Exchange(Result<Vec<u8>>),
    /// This rank's deadline has passed, and it would like to know whom it was waiting for.
    Expired(Duration),
}

/// What a rank says on arrival.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Application {
    pub member: Member,
    pub size: usize,
    pub shared: Vec<(String, String)>,
    pub heartbeat: Duration,
    pub card: Result<Vec<u8>>,
    /// The name of the launch that it belongs to, if it knows one.
    pub launch: Option<String>,
    /// Failing that, its Slurm job.
    pub allocation: Option<u32>,
    pub process: u64,
}

/// What every rank learns about each.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub member: Member,
    pub heartbeat: Duration,
    pub card: Vec<u8>,
}

impl Application {
    pub(super) fn new(settings: &JobSettings, member: Member, card: Result<Vec<u8>>) -> Self {
        let shared =
            settings.shared().into_iter().map(|(key, value)| (key.into(), value)).collect();
        Self {
            member,
            size: settings.size(),
            shared,
            heartbeat: settings.heartbeat(),
            card,
            launch: settings.launch().map(|launch| launch.name.clone()),
            allocation: settings.allocation(),
            process: occupancy::this_process(),
        }
    }

    /// The error for a rank that has reached the rank 0 of another launch.
    pub(super) fn foreign_to(&self, leader: &Self) -> Option<Error> {
        let name = leader.member.name(0);
        if let Some((ours, theirs)) = self.allocation.zip(leader.allocation).filter(|(a, b)| a != b)
        {
            return Some(held(format_args!(
                "its {name} is of Slurm job {theirs}, and this rank is of Slurm job {ours} (if \
                 they do make one world, give all its ranks one `job` name)"
            )));
        }
        let (ours, theirs) = (self.launch.as_ref()?, leader.launch.as_ref()?);
        (ours != theirs)
            .then(|| held(format_args!("its {name} is of {theirs}, and this rank is of {ours}")))
    }

    /// Accepts `rank` if it could set itself up, and agrees with the ranks that came before it.
    pub(super) fn check(self, rank: usize, agreed: &mut Agreed) -> Result<Entry> {
        let name = self.member.name(rank);
        let card = self.card.map_err(|error| passed_on(error, rank, &name))?;
        agreed.require("size", &self.size.to_string(), rank, &name)?;
        if rank >= self.size {
            return Err(refusal(rank, format!("{name} is outside a world of size {}", self.size)));
        }
        for (key, value) in &self.shared {
            agreed.require(key, value, rank, &name)?;
        }
        Ok(Entry { member: self.member, heartbeat: self.heartbeat, card })
    }
}

/// The settings that all ranks must agree on, as far as rank 0 has seen them.
///
/// Each value is that of the first rank to state the key. That is usually rank 0, but ranks may be
/// different programs, and rank 0's need not declare every transport's key that the others' do.
#[derive(Default)]
pub(super) struct Agreed(Vec<Stated>);

struct Stated {
    key: String,
    value: String,
    /// The name of the rank that stated it.
    by: String,
}

impl Agreed {
    /// Fails if an earlier rank has another value for `key` than `rank`, whose name is `name`.
    fn require(&mut self, key: &str, value: &str, rank: usize, name: &str) -> Result<()> {
        let Some(first) = self.0.iter().find(|stated| stated.key == key) else {
            self.0.push(Stated { key: key.into(), value: value.into(), by: name.into() });
            return Ok(());
        };
        if first.value == value {
            return Ok(());
        }
        let message = format!(
            "ranks disagree on `{key}`: {} has {key}={}, but {name} has {key}={value}; give every \
             rank the same value",
            first.by, first.value
        );
        Err(refusal(rank, message))
    }
}

pub(super) fn refusal(rank: usize, message: String) -> Error {
    Error::new(ErrorKind::Rendezvous, message).blaming([rank])
}

/// One rank's error as the others see it.
pub(super) fn passed_on(error: Error, rank: usize, name: &str) -> Error {
    let error = if error.ranks().is_empty() { error.blaming([rank]) } else { error };
    error.during(format_args!("{name} could not start"))
}

/// No rank of this job is to blame.
pub(super) fn held(evidence: impl Display) -> Error {
    let message = format!(
        "another job holds the store: {evidence}; give every job its own `store` (MASTER_PORT) or \
         `job` name"
    );
    Error::new(ErrorKind::Rendezvous, message)
}

/// For a latecomer, whose number belongs to the running process that listens at `holder`.
pub(super) fn taken(rank: usize, holder: SocketAddr, store: &StoreChoice) -> Error {
    let evidence = format_args!(
        "the number {rank} is taken in a job that met in {store:?} and still runs, by the process \
         at {holder}"
    );
    held(evidence).blaming([rank])
}

pub(super) fn duplicate(rank: usize, evidence: impl Display) -> Error {
    let message = format!(
        "two ranks have the number {rank}: {evidence}; either one was given the wrong rank, or \
         another job holds the store; give every process its own rank, and every job its own store \
         or `job` name"
    );
    refusal(rank, message)
}

/// For a rank that could not verify rank 0's record. Exactly one of the two versions is ours.
pub(super) fn outsider(rank: usize, version: u8, leaders_version: u8) -> Error {
    debug_assert!([version, leaders_version].contains(&WIRE_VERSION));
    let message = if version == leaders_version {
        format!(
            "rank {rank} and rank 0 have different secrets, or rank 0's record in the store was \
             altered; give every rank the same `secret` (TENON_SECRET), or none"
        )
    } else {
        format!(
            "rank {rank} speaks wire version {version}, but rank 0 speaks version \
             {leaders_version}; build every rank with the same release of Tenon"
        )
    };
    refusal(rank, message)
}

pub(super) fn lost(rank: usize, name: &str, cause: &std::io::Error) -> Error {
    let message = format!("{name} died or left during start-up ({cause}); see its output");
    Error::new(ErrorKind::RankFailed, message).blaming([rank])
}

/// `what` follows the list of ranks, and must suit one rank as well as many.
pub(super) fn overdue(ranks: Vec<usize>, what: &str, waited: Duration) -> Error {
    const SHOWN: usize = 16;
    let numbers: Vec<_> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let more = match ranks.len().saturating_sub(SHOWN) {
        0 => String::new(),
        rest => format!(" and {rest} more"),
    };
    let message = format!("after {waited:?}, {noun} {}{more} {what}", numbers.join(", "));
    Error::new(ErrorKind::Timeout, message).blaming(ranks)
}
