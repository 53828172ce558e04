//! What is compared with what, and how well Tenon should do. A new comparison is a row of [`CASES`]
//! and a pair of markers in `docs/performance.md`.

use std::fmt;

use crate::peer::Peer::{self, Gloo, OpenMpi, OpenMpiUnpinned, PyTorch};
use crate::peer::{GlooMode, GlooMode::Poll, GlooMode::Sync};

const SIZES: &[Size] =
    &[Size(8), Size(1 << 10), Size(64 << 10), Size(1 << 20), Size(16 << 20), Size(64 << 20)];
const NO_DATA: &[Size] = &[Size(0)];

pub(crate) const CASES: &[Case] = &[
    Case {
        job: Job { collective: ALL_REDUCE, transport: Transport::Shm, ranks: 2 },
        sizes: SIZES,
        peers: &[OpenMpi],
        target: Target { mean: 1.5, worst: Some(0.9) },
    },
    Case {
        job: Job { collective: ALL_REDUCE, transport: Transport::Tcp, ranks: 2 },
        sizes: SIZES,
        peers: &[OpenMpi, Gloo(GlooMode::Default), Gloo(Sync), Gloo(Poll), PyTorch],
        target: Target { mean: 1.1, worst: Some(0.9) },
    },
    Case {
        job: Job { collective: ALL_REDUCE, transport: Transport::Shm, ranks: 4 },
        sizes: SIZES,
        peers: &[OpenMpi, OpenMpiUnpinned],
        target: Target { mean: 1.2, worst: Some(0.9) },
    },
    Case {
        job: Job { collective: ALL_REDUCE, transport: Transport::Tcp, ranks: 4 },
        sizes: SIZES,
        peers: &[
            OpenMpi,
            OpenMpiUnpinned,
            Gloo(GlooMode::Default),
            Gloo(Sync),
            Gloo(Poll),
            PyTorch,
        ],
        target: Target { mean: 1.2, worst: Some(0.9) },
    },
    against_open_mpi("broadcast", Transport::Shm, SIZES),
    against_open_mpi("broadcast", Transport::Tcp, SIZES),
    against_open_mpi("all-gather", Transport::Shm, SIZES),
    against_open_mpi("all-gather", Transport::Tcp, SIZES),
    against_open_mpi("reduce-scatter", Transport::Shm, SIZES),
    against_open_mpi("reduce-scatter", Transport::Tcp, SIZES),
    against_open_mpi("all-to-all", Transport::Shm, SIZES),
    against_open_mpi("all-to-all", Transport::Tcp, SIZES),
    against_open_mpi("barrier", Transport::Shm, NO_DATA),
    against_open_mpi("barrier", Transport::Tcp, NO_DATA),
];

/// Two ranks, with a target for the mean alone.
const fn against_open_mpi(
    collective: &'static str,
    transport: Transport,
    sizes: &'static [Size],
) -> Case {
    let mean = match transport {
        Transport::Shm => 1.2,
        Transport::Tcp => 1.0,
    };
    let job = Job { collective, transport, ranks: 2 };
    Case { job, sizes, peers: &[OpenMpi], target: Target { mean, worst: None } }
}

pub(crate) const ALL_REDUCE: &str = "all-reduce";

pub(crate) struct Case {
    pub(crate) job: Job,
    pub(crate) sizes: &'static [Size],
    pub(crate) peers: &'static [Peer],
    pub(crate) target: Target,
}

/// The least speed-ups over the fastest peer that will do.
pub(crate) struct Target {
    /// The geometric mean over all sizes.
    pub(crate) mean: f64,
    pub(crate) worst: Option<f64>,
}

/// What every contender is asked to do.
#[derive(Clone, Copy)]
pub(crate) struct Job {
    /// As `tenon bench` and the MPI driver both spell it.
    pub(crate) collective: &'static str,
    pub(crate) transport: Transport,
    pub(crate) ranks: usize,
}

impl Job {
    pub(crate) fn name(self) -> String {
        format!("{}-{}-{}", self.collective, self.transport.name(), self.ranks)
    }

    pub(crate) fn has_bare_loop(self) -> bool {
        self.collective == ALL_REDUCE && self.ranks == 2
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Shm,
    Tcp,
}

impl Transport {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        }
    }
}

/// The bytes in the largest buffer on a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Size(pub(crate) u64);

impl Size {
    pub(crate) fn as_argument(&self) -> String {
        self.0.to_string()
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("MiB", 1 << 20), ("KiB", 1 << 10)];
        let (unit, scale) = units.into_iter().find(|unit| self.0 >= unit.1).unwrap_or(("B", 1));
        write!(f, "{} {unit}", self.0 as f64 / scale as f64)
    }
}
