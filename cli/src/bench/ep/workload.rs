//! One rank's exchange and buffers, and the calls that are timed.
//!
//! In timed rounds the experts do nothing: combine takes the rows that dispatch gave. FP8 rows
//! cannot be combined, so those have a buffer of results beside them.

use std::iter;

use anyhow::Result;
use bytemuck::Pod;
use tenon::ep::{Exchange, Handle, Mode, Rows, Settings};
use tenon::{E4m3, Float, Group};

use super::batch::{Batch, collect, zeros};
use super::check::{wrong_fp8_rows, wrong_output, wrong_rows};
use super::memory::Memory;
use super::routing::{self, Pick};
use super::{Args, Shape};

/// Copies the received rows once, as a baseline for the times of dispatch and combine.
pub(super) type Copier<'a> = Box<dyn FnMut() -> tenon::Result<()> + 'a>;

pub(super) struct Workload<T: Float, S: Memory> {
    memory: S,
    exchange: Exchange<T, S>,
    batch: Batch<T>,
    rank: usize,
    ranks: usize,
    tokens: S::Buffer<T>,
    ids: S::Buffer<i32>,
    weights: S::Buffer<f32>,
    received: Received<T, S>,
    output: S::Buffer<T>,
}

/// Where dispatch puts the rows for this rank's experts.
enum Received<T: Float, S: Memory> {
    Plain(Rows<T, S>),
    Fp8 { rows: Rows<E4m3, S>, results: S::Buffer<T> },
}

impl<T: Float, S: Memory> Workload<T, S> {
    pub(super) fn new(world: &mut Group, args: &Args, memory: S) -> Result<Self> {
        let Shape { tokens, hidden, experts, top_k } = args.shape;
        let (rank, ranks) = (world.rank(), world.size());
        let output = memory.buffer(zeros(tokens * hidden)?)?;
        let batch = Batch::new(args.shape, ranks)?;
        let values = (rank * tokens..).flat_map(|token| batch.token(token)).copied();
        let picks = || routing::picks(args.shape, rank);
        let mode = args.mode.unwrap_or(Mode::for_tokens(tokens));
        Ok(Self {
            tokens: memory.buffer(collect(tokens * hidden, values)?)?,
            ids: memory.buffer(collect(tokens * top_k, picks().map(|pick| pick.expert as i32))?)?,
            weights: memory.buffer(collect(tokens * top_k, picks().map(|pick| pick.weight))?)?,
            received: match args.fp8 {
                false => Received::Plain(Rows::new()),
                true => Received::Fp8 { rows: Rows::new(), results: memory.buffer(Vec::new())? },
            },
            exchange: Exchange::on(
                world,
                Settings::new(hidden, experts, top_k, tokens).mode(mode),
                &memory,
            )?,
            memory,
            batch,
            rank,
            ranks,
            output,
        })
    }

    pub(super) fn mode(&self) -> Mode {
        self.exchange.mode()
    }

    pub(super) fn dispatch(&mut self) -> tenon::Result<Handle<S>> {
        let Self { exchange, tokens, ids, weights, received, .. } = self;
        match received {
            Received::Plain(rows) => exchange.dispatch::<T, i32>(tokens, ids, weights, rows),
            Received::Fp8 { rows, .. } => {
                exchange.dispatch::<E4m3, i32>(tokens, ids, weights, rows)
            }
        }
    }

    pub(super) fn combine(&mut self, handle: &Handle<S>) -> tenon::Result<()> {
        let results = match &self.received {
            Received::Plain(rows) => rows.values(),
            Received::Fp8 { results, .. } => results,
        };
        self.exchange.combine(handle, results, &mut self.output)
    }

    pub(super) fn synchronize(&mut self) -> tenon::Result<()> {
        self.exchange.synchronize()
    }

    /// A plain copy of the rows of the last dispatch, ready to be made again and again.
    pub(super) fn copier(&self) -> Result<Copier<'_>> {
        match &self.received {
            Received::Plain(rows) => self.copier_of(rows),
            Received::Fp8 { rows, .. } => self.copier_of(rows),
        }
    }

    fn copier_of<'a, R: Pod>(&'a self, rows: &'a Rows<R, S>) -> Result<Copier<'a>> {
        let len = self.used(rows)? * self.batch.shape.hidden;
        let mut copy = self.memory.buffer(collect(len, iter::repeat(R::zeroed()))?)?;
        Ok(Box::new(move || self.memory.copy_front::<R>(&mut copy, rows.values())))
    }

    /// How many of `rows` are in use. On a GPU there may be room for more.
    fn used<R: Pod>(&self, rows: &Rows<R, S>) -> tenon::Result<usize> {
        let end = self.memory.read::<u32>(rows.offsets())?.last().copied().unwrap_or(0);
        Ok(rows.len().min(end as usize))
    }

    /// Runs a round in which every expert gives a different output, and counts the wrong elements
    /// of the rows and the output on this rank.
    pub(super) fn check(&mut self) -> Result<usize> {
        let handle = self.dispatch()?;
        self.synchronize()?;
        let (expected, hidden) = (self.expected_rows(), self.batch.shape.hidden);
        let (memory, batch) = (&self.memory, &self.batch);
        let wrong_rows = match &self.received {
            Received::Plain(rows) => wrong_rows(
                batch,
                &expected,
                &memory.read::<T>(rows.values())?[..self.used(rows)? * hidden],
            ),
            Received::Fp8 { rows, .. } => {
                let (values, scales) =
                    (memory.read::<E4m3>(rows.values())?, memory.read::<f32>(rows.scales())?);
                wrong_fp8_rows(batch, &expected, &values[..self.used(rows)? * hidden], &scales)
            }
        };
        let results = match &mut self.received {
            Received::Plain(rows) => rows.values_mut(),
            Received::Fp8 { rows, results } => {
                *results = memory.buffer(zeros(rows.len() * hidden)?)?;
                results
            }
        };
        memory.edit::<T>(results, |results| {
            for (result, &pick) in results.chunks_exact_mut(hidden).zip(&expected) {
                result.copy_from_slice(batch.expert_output(pick));
            }
        })?;
        self.combine(&handle)?;
        self.synchronize()?;
        Ok(wrong_rows + wrong_output(&self.batch, self.rank, &self.memory.read::<T>(&self.output)?))
    }

    /// The pick behind each row that dispatch should give this rank.
    pub(super) fn expected_rows(&self) -> Vec<Pick> {
        routing::expected_rows(self.batch.shape, self.ranks, self.exchange.local_experts())
    }
}
