//! What one round does. It is a pure function of the seed, so every process draws it for itself.

use std::time::Duration;

use fastrand::Rng;

use crate::network::ADDRESS;

/// The heartbeat limit of rounds that test it: short, yet longer than a busy machine's pauses.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);
/// The timeout of calls in rounds that are suspended for longer than it.
pub(crate) const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct Round {
    pub(crate) seed: u64,
    pub(crate) size: usize,
    transports: Transports,
    /// Settings that shrink the protocol's thresholds, so that small messages take every path.
    thresholds: &'static str,
    /// The most elements in a block.
    pub(crate) max_len: usize,
    /// The rate of a slow link that all TCP connections share, in Mbit/s.
    pub(crate) megabits: Option<u32>,
    pub(crate) fault: Fault,
    /// The rank that the fault strikes.
    pub(crate) victim: usize,
    /// How long after the ranks have begun the fault strikes.
    pub(crate) fault_delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transports {
    Shm,
    Tcp,
    /// Two ranks to a node.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    None,
    /// The victim computes for this long between two calls.
    Delay(Duration),
    /// The victim is stopped for a fraction of the heartbeat limit.
    BriefStop(Duration),
    /// The victim is stopped until the others have given it up.
    LongStop(Resume),
    Abort,
    Kill,
    /// A second rank is killed while the survivors learn of the first, shrink, or carry on.
    TwoKills {
        second: usize,
        gap: Duration,
    },
    /// All ranks are stopped for this long, which is longer than their timeout.
    Suspension(Duration),
    /// After this many calls, the victim sends to each of the others and exits.
    Exit {
        exit: Exit,
        after: usize,
    },
    /// A firewall resets the data connection between the victim and `peer`.
    Reset {
        peer: usize,
    },
    /// A firewall silently drops the packets of that connection.
    BlackHole {
        peer: usize,
    },
    /// A firewall answers every packet with a reset, for this long or else for good.
    ResetAll(Option<Duration>),
    /// Ranks other than the victim are killed and replaced, while the job shrinks and grows.
    Churn,
}

/// What a rank that exits early does after it starts its last sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exit {
    /// It waits for them, and calls `close`.
    Close,
    /// It drops their requests, and calls `close`.
    DropAndClose,
    /// It waits for them, and calls `_exit`.
    Abrupt,
}

/// How far the others have come when a stopped rank resumes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resume {
    Failed,
    Shrunk,
    Exited,
}

impl Fault {
    /// `other` is a rank besides the victim.
    fn draw(rng: &mut Rng, size: usize, other: usize) -> Self {
        match rng.u8(..60) {
            0..4 => Self::None,
            // Tenon detects a connection that drops everything within two heartbeat limits. A rank
            // that is merely slow for that long must not be mistaken for one.
            4 => Self::Delay(HEARTBEAT.mul_f64(1.0 + 1.5 * rng.f64())),
            5..7 => Self::Delay(up_to(rng, HEARTBEAT / 5)),
            7..9 => Self::BriefStop(up_to(rng, HEARTBEAT / 5)),
            9..12 => Self::LongStop(pick(rng, &[Resume::Failed, Resume::Shrunk, Resume::Exited])),
            12 => Self::Suspension(SHORT_TIMEOUT + up_to(rng, HEARTBEAT)),
            13..21 => Self::Exit {
                exit: pick(rng, &[Exit::Close, Exit::DropAndClose, Exit::Abrupt, Exit::Abrupt]),
                after: rng.usize(..12),
            },
            21..24 => Self::Reset { peer: other },
            24..26 => Self::BlackHole { peer: other },
            26..28 => Self::ResetAll(Some(HEARTBEAT.mul_f64(rng.f64().powi(2)))),
            28 => Self::ResetAll(None),
            29..32 => Self::Abort,
            32..36 if size > 2 => {
                Self::TwoKills { second: other, gap: up_to(rng, Duration::from_millis(30)) }
            }
            40.. => Self::Churn,
            _ => Self::Kill,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::None => "no fault",
            Self::Delay(_) => "a delay",
            Self::BriefStop(_) => "a brief stop",
            Self::LongStop(_) => "a long stop",
            Self::Abort => "an abort",
            Self::Kill => "a kill",
            Self::TwoKills { .. } => "two kills",
            Self::Suspension(_) => "a suspension",
            Self::Exit { exit: Exit::Abrupt, .. } => "an early _exit",
            Self::Exit { .. } => "an early close",
            Self::Reset { .. } => "a reset data connection",
            Self::BlackHole { .. } => "a black hole",
            Self::ResetAll(Some(_)) => "brief resets of everything",
            Self::ResetAll(None) => "lasting resets of everything",
            Self::Churn => "kills and replacements",
        }
    }
}

impl Round {
    pub(crate) fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let size = rng.usize(2..=5);
        let (thresholds, mut max_len) = pick(
            rng,
            &[
                ("", 2_000),
                ("", 300_000),
                ("segment_size=64 frame_size=40 eager_limit=24", 200),
                ("segment_size=1K eager_limit=0", 5_000),
            ],
        );
        let victim = rng.usize(..size);
        let other = (victim + rng.usize(1..size)) % size;
        let fault = Fault::draw(rng, size, other);
        let fault_delay = up_to(rng, Duration::from_millis(150));
        let transports =
            match (pick(rng, &[Transports::Shm, Transports::Tcp, Transports::Mixed]), fault) {
                (Transports::Mixed, _) if victim / 2 != other / 2 => Transports::Mixed,
                (_, Fault::Reset { .. } | Fault::BlackHole { .. }) => Transports::Tcp,
                (transports, _) => transports,
            };
        let slow_one_in = if matches!(fault, Fault::None | Fault::Exit { .. }) { 2 } else { 10 };
        let is_slow = transports != Transports::Shm && rng.u8(..slow_one_in) == 0;
        let megabits = is_slow.then(|| rng.u32(30..=100));
        if is_slow {
            max_len = max_len.min(40_000);
        }
        Self { seed, size, transports, thresholds, max_len, megabits, fault, victim, fault_delay }
    }

    pub(crate) fn needs_a_network(&self) -> bool {
        let has_firewall = self.broken_pair().is_some() || matches!(self.fault, Fault::ResetAll(_));
        has_firewall || self.megabits.is_some()
    }

    pub(crate) fn settings(&self, rank: usize) -> String {
        let transports = match self.transports {
            Transports::Shm => "transport=shm".into(),
            Transports::Tcp => "transport=tcp".into(),
            Transports::Mixed => format!("transport=shm,tcp node=node-{}", rank / 2),
        };
        let heartbeat = match self.fault {
            // These faults must be noticed without a missed heartbeat, so the limit is longer than
            // the round.
            Fault::Abort | Fault::Kill | Fault::TwoKills { .. } => Duration::from_secs(600),
            Fault::Exit { .. } | Fault::Reset { .. } | Fault::Churn => Duration::from_secs(600),
            _ => HEARTBEAT,
        };
        let Self { size, thresholds, .. } = self;
        let all =
            format!("rank={rank} size={size} heartbeat={heartbeat:?} {transports} {thresholds}");
        if self.needs_a_network() { format!("{all} interface={ADDRESS}") } else { all }
    }

    /// The ranks that the fault is sure to take out of the job.
    pub(crate) fn lost(&self) -> Vec<usize> {
        match self.fault {
            Fault::None | Fault::Delay(_) | Fault::BriefStop(_) | Fault::Suspension(_) => vec![],
            Fault::Reset { .. } | Fault::BlackHole { .. } | Fault::ResetAll(_) => vec![],
            Fault::Churn => vec![],
            Fault::LongStop(_) | Fault::Abort | Fault::Kill => vec![self.victim],
            Fault::Exit { .. } => vec![self.victim],
            Fault::TwoKills { second, .. } => vec![self.victim, second],
        }
    }

    /// The ends of the data connection that the fault breaks, in ascending order.
    pub(crate) fn broken_pair(&self) -> Option<[usize; 2]> {
        let (Fault::Reset { peer } | Fault::BlackHole { peer }) = self.fault else { return None };
        Some([self.victim.min(peer), self.victim.max(peer)])
    }

    pub(crate) fn survivors(&self) -> Vec<usize> {
        let lost = self.lost();
        (0..self.size).filter(|rank| !lost.contains(rank)).collect()
    }
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A number of elements, which is as likely to be tiny as to be near `max_len`.
pub(crate) fn length(rng: &mut Rng, max_len: usize) -> usize {
    let max_len = pick(rng, &[1, 20, max_len / 10, max_len]);
    rng.usize(..=max_len)
}

/// A random time of at most `limit`. It is usually much shorter, since races happen soon after the
/// event that came before.
pub(crate) fn up_to(rng: &mut Rng, limit: Duration) -> Duration {
    limit.mul_f64(rng.f64().powi(3))
}
