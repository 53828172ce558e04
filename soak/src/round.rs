//! What one round does. It is a pure function of the seed, so every process draws it for itself.

use std::time::Duration;

use fastrand::Rng;

/// The heartbeat limit of rounds that test it: short, yet beyond a busy machine's own pauses.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Round {
    pub(crate) seed: u64,
    pub(crate) size: usize,
    wire: Wire,
    thresholds: &'static str,
    /// The most elements in a block.
    pub(crate) most: usize,
    pub(crate) fault: Fault,
    pub(crate) victim: usize,
    /// How long after the last rank has connected the fault strikes.
    pub(crate) moment: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Wire {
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
    /// The second falls while the survivors learn of the first, shrink, or carry on.
    TwoKills {
        second: usize,
        gap: Duration,
    },
}

/// How far the others have come when a stopped rank resumes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resume {
    Failed,
    Shrunk,
    Exited,
}

impl Fault {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::None => "no fault",
            Self::Delay(_) => "a delay",
            Self::BriefStop(_) => "a brief stop",
            Self::LongStop(_) => "a long stop",
            Self::Abort => "an abort",
            Self::Kill => "a kill",
            Self::TwoKills { .. } => "two kills",
        }
    }
}

impl Round {
    pub(crate) fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let size = rng.usize(2..=5);
        let wire = pick(rng, &[Wire::Shm, Wire::Tcp, Wire::Mixed]);
        let (thresholds, most) = pick(
            rng,
            &[
                ("", 2_000),
                ("", 300_000),
                ("segment_size=64 frame_size=40 eager_limit=24", 200),
                ("segment_size=1K eager_limit=0", 5_000),
            ],
        );
        let victim = rng.usize(..size);
        let fault = match rng.u8(..20) {
            0..2 => Fault::None,
            2 => Fault::Delay(HEARTBEAT.mul_f64(1.0 + rng.f64() / 2.0)),
            3..5 => Fault::Delay(up_to(rng, HEARTBEAT / 5)),
            5..7 => Fault::BriefStop(up_to(rng, HEARTBEAT / 5)),
            7..10 => Fault::LongStop(pick(rng, &[Resume::Failed, Resume::Shrunk, Resume::Exited])),
            10..12 => Fault::Abort,
            12..16 if size > 2 => Fault::TwoKills {
                second: (victim + rng.usize(1..size)) % size,
                gap: up_to(rng, Duration::from_millis(30)),
            },
            _ => Fault::Kill,
        };
        let moment = up_to(rng, Duration::from_millis(150));
        Self { seed, size, wire, thresholds, most, fault, victim, moment }
    }

    pub(crate) fn settings(&self, rank: usize) -> String {
        let wire = match self.wire {
            Wire::Shm => "transport=shm".into(),
            Wire::Tcp => "transport=tcp".into(),
            Wire::Mixed => format!("transport=shm,tcp node=node-{}", rank / 2),
        };
        // Other faults must be noticed without its help, so it outlasts their rounds.
        let heartbeat = match self.fault {
            Fault::Delay(_) | Fault::BriefStop(_) | Fault::LongStop(_) => HEARTBEAT,
            _ => Duration::from_secs(600),
        };
        let Self { size, thresholds, .. } = self;
        format!("rank={rank} size={size} heartbeat={heartbeat:?} {wire} {thresholds}")
    }

    /// The ranks that the fault takes out of the job.
    pub(crate) fn lost(&self) -> Vec<usize> {
        match self.fault {
            Fault::None | Fault::Delay(_) | Fault::BriefStop(_) => vec![],
            Fault::LongStop(_) | Fault::Abort | Fault::Kill => vec![self.victim],
            Fault::TwoKills { second, .. } => vec![self.victim, second],
        }
    }

    pub(crate) fn survivors(&self) -> Vec<usize> {
        let lost = self.lost();
        (0..self.size).filter(|rank| !lost.contains(rank)).collect()
    }
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Mostly much less than `most`, since races lie close to the event before.
fn up_to(rng: &mut Rng, most: Duration) -> Duration {
    most.mul_f64(rng.f64().powi(3))
}
