//! The requests that ranks send to rank 0, and the errors that a rendezvous can end in.
//!
//! Rank 0 answers each round with a `Result<Vec<_>>`: of [`RosterEntry`] in the first round, and of
//! bytes afterwards, with an item for each number that is `None` if no rank has it. An error has
//! the same encoding in both.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::WIRE_VERSION;
use crate::config::JobSettings;
use crate::members::Member;

pub(super) const MAX_RANK_INFO: usize = 4 << 10;
/// The most that one rank may bring to an exchange.
pub(super) const MAX_PART: usize = 1 << 20;
/// The limit on a message to rank 0, and on each rank's share of an answer.
pub(super) const MAX_MESSAGE: usize = MAX_PART + (4 << 10);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Join(JoinRequest),
    Exchange(Result<Vec<u8>>),
    /// This rank's deadline has passed, and it asks rank 0 which ranks are missing.
    Expired(Duration),
}

/// What a rank sends in the first round.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct JoinRequest {
    pub member: Member,
    pub size: usize,
    /// The keys that all ranks must agree on, and this rank's values.
    pub shared: Vec<(String, String)>,
    pub heartbeat: Duration,
    /// Its rank info, which is opaque here, or the error that kept it from starting.
    pub info: Result<Vec<u8>>,
    /// The name of the launch that it belongs to, if it knows one.
    pub launch: Option<String>,
    /// Its Slurm job, if it knows no launch.
    pub allocation: Option<u32>,
}

/// What every rank learns about each rank in the first round.
#[derive(Serialize, Deserialize)]
pub(super) struct RosterEntry {
    pub member: Member,
    pub heartbeat: Duration,
    pub info: Vec<u8>,
}

impl JoinRequest {
    pub(super) fn new(
        settings: &JobSettings,
        addresses: Vec<SocketAddr>,
        info: Result<Vec<u8>>,
    ) -> Self {
        let shared =
            settings.shared().into_iter().map(|(key, value)| (key.into(), value)).collect();
        Self {
            member: Member { host: settings.host(), pid: std::process::id(), addresses },
            size: settings.size(),
            shared,
            heartbeat: settings.heartbeat(),
            info,
            launch: settings.launch().map(|launch| launch.name.clone()),
            allocation: settings.allocation(),
        }
    }

    /// The error for a rank that has reached the rank 0 of another launch.
    pub(super) fn launch_mismatch(&self, leader: &Self) -> Option<Error> {
        let name = leader.member.name(0);
        if let Some((ours, theirs)) = self.allocation.zip(leader.allocation).filter(|(a, b)| a != b)
        {
            return Some(store_held(format_args!(
                "its {name} is of Slurm job {theirs}, and this rank is of Slurm job {ours} (if \
                 they do make one world, give all its ranks one `job` name)"
            )));
        }
        let (ours, theirs) = (self.launch.as_ref()?, leader.launch.as_ref()?);
        (ours != theirs).then(|| {
            store_held(format_args!("its {name} is of {theirs}, and this rank is of {ours}"))
        })
    }

    /// Accepts `rank` if it could set itself up, and agrees with the ranks that came before it.
    pub(super) fn check(self, rank: usize, agreed: &mut Agreed) -> Result<RosterEntry> {
        let name = self.member.name(rank);
        let info = self.info.map_err(|error| forwarded(error, rank, &name))?;
        agreed.require("size", &self.size.to_string(), rank, &name)?;
        if rank >= self.size {
            return Err(rejection(
                rank,
                format!("{name} is outside a world of size {}", self.size),
            ));
        }
        for (key, value) in &self.shared {
            agreed.require(key, value, rank, &name)?;
        }
        Ok(RosterEntry { member: self.member, heartbeat: self.heartbeat, info })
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
        Err(rejection(rank, message))
    }
}

pub(super) fn check_size(limit: usize, bytes: Vec<u8>) -> Result<Vec<u8>> {
    if bytes.len() > limit {
        let length = bytes.len();
        let message = format!("{length} bytes of start-up data are over the limit of {limit}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(bytes)
}

pub(super) fn rejection(rank: usize, message: String) -> Error {
    Error::new(ErrorKind::Rendezvous, message).blaming([rank])
}

/// One rank's error as the others see it.
pub(super) fn forwarded(error: Error, rank: usize, name: &str) -> Error {
    let error = if error.ranks().is_empty() { error.blaming([rank]) } else { error };
    error.during(format_args!("{name} could not start"))
}

/// The error for a store that another job is using. No rank of this job is to blame.
pub(crate) fn store_held(evidence: impl Display) -> Error {
    let message = format!(
        "another job holds the store: {evidence}; give every job its own `store` (MASTER_PORT) or \
         `job` name"
    );
    Error::new(ErrorKind::Rendezvous, message)
}

pub(super) fn duplicate(rank: usize, evidence: impl Display) -> Error {
    let message = format!(
        "two ranks have the number {rank}: {evidence}; either one was given the wrong rank, or \
         another job holds the store; give every process its own rank, and every job its own store \
         or `job` name"
    );
    rejection(rank, message)
}

/// For a rank that could not verify rank 0's record. Exactly one of the two versions is ours.
pub(super) fn auth_failure(rank: usize, version: u8, leaders_version: u8) -> Error {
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
    rejection(rank, message)
}

pub(super) fn lost(rank: usize, name: &str, cause: &std::io::Error) -> Error {
    let message = format!("{name} died or left during start-up ({cause}); see its output");
    Error::new(ErrorKind::RankFailed, message).blaming([rank])
}

/// The error for `ranks` that kept the others waiting. `what` follows the list of ranks in the
/// message, and must suit one rank as well as many.
pub(super) fn timed_out(ranks: Vec<usize>, what: &str, waited: Duration) -> Error {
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
