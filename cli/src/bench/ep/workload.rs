//! One rank's exchange and buffers, and the calls that are timed.
//!
//! In timed rounds the experts do nothing: combine takes the rows that dispatch gave. FP8 rows
//! cannot be combined, so those have a buffer of results beside them.

use std::collections::HashSet;
use std::iter;

use anyhow::Result;
use bytemuck::Pod;
use tenon::ep::{Exchange, Handle, Mode, Placement, Rows, Settings};
use tenon::{E4m3, Float, Group};

use super::batch::{Batch, Pick, collect, zeros};
use super::check::{wrong_fp8_rows, wrong_output, wrong_rows};
use super::memory::Memory;
use super::{Args, Shape};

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

enum Received<T: Float, S: Memory> {
    Plain(Rows<T, S>),
    Fp8 { rows: Rows<E4m3, S>, results: S::Buffer<T> },
}

impl<T: Float, S: Memory> Workload<T, S> {
    pub(super) fn new(world: &mut Group, args: &Args, memory: S) -> Result<Self> {
        let Shape { tokens, hidden, experts, top_k } = args.shape;
        let (rank, ranks) = (world.rank(), world.size());
        let output = memory.own(zeros(tokens * hidden)?)?;
        let batch = Batch::new(args.shape, ranks)?;
        let values = (rank * tokens..).flat_map(|token| batch.token(token)).copied();
        let mode = args.mode.unwrap_or(Mode::for_tokens(tokens));
        Ok(Self {
            tokens: memory.own(collect(tokens * hidden, values)?)?,
            ids: memory
                .own(collect(tokens * top_k, batch.picks(rank).map(|pick| pick.expert as i32))?)?,
            weights: memory
                .own(collect(tokens * top_k, batch.picks(rank).map(|pick| pick.weight))?)?,
            received: match args.fp8 {
                false => Received::Plain(Rows::new()),
                true => Received::Fp8 { rows: Rows::new(), results: memory.own(Vec::new())? },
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
        let mut copy = self.memory.own(collect(len, iter::repeat(R::zeroed()))?)?;
        Ok(Box::new(move || self.memory.copy_front::<R>(&mut copy, rows.values())))
    }

    /// How many of `rows` are in use. On a GPU there may be room for more.
    fn used<R: Pod>(&self, rows: &Rows<R, S>) -> tenon::Result<usize> {
        let end = self.memory.read::<u32>(rows.offsets())?.last().copied().unwrap_or(0);
        Ok(rows.len().min(end as usize))
    }

    /// The tokens that reach this rank's experts, once each.
    pub(super) fn tokens_received(&self) -> usize {
        HashSet::<usize>::from_iter(self.rows_due().iter().map(|pick| pick.token)).len()
    }

    /// The distinct pairs of one of this rank's tokens and a node that it goes to.
    pub(super) fn node_visits(&self, world: &Group) -> usize {
        let Shape { experts, top_k, .. } = self.batch.shape;
        let placement = Placement::even(experts, self.ranks);
        let mut homes = vec![None; experts];
        for rank in 0..self.ranks {
            for &expert in placement.experts_of(rank) {
                homes[expert as usize] = world.node(rank);
            }
        }
        let visits = |picks: &[Pick]| {
            let mut nodes: Vec<_> = picks.iter().map(|pick| homes[pick.expert]).collect();
            nodes.sort_unstable();
            nodes.dedup();
            nodes.len()
        };
        Vec::from_iter(self.batch.picks(self.rank)).chunks(top_k).map(visits).sum()
    }

    /// Runs a round in which every expert answers differently, and counts the wrong elements of
    /// the rows and the output on this rank.
    pub(super) fn check(&mut self) -> Result<usize> {
        let handle = self.dispatch()?;
        self.synchronize()?;
        let (due, hidden) = (self.rows_due(), self.batch.shape.hidden);
        let (memory, batch) = (&self.memory, &self.batch);
        let wrong_rows = match &self.received {
            Received::Plain(rows) => wrong_rows(
                batch,
                &due,
                &memory.read::<T>(rows.values())?[..self.used(rows)? * hidden],
            ),
            Received::Fp8 { rows, .. } => {
                let (values, scales) =
                    (memory.read::<E4m3>(rows.values())?, memory.read::<f32>(rows.scales())?);
                wrong_fp8_rows(batch, &due, &values[..self.used(rows)? * hidden], &scales)
            }
        };
        let results = match &mut self.received {
            Received::Plain(rows) => rows.values_mut(),
            Received::Fp8 { rows, results } => {
                *results = memory.own(zeros(rows.len() * hidden)?)?;
                results
            }
        };
        memory.edit::<T>(results, |results| {
            for (result, &pick) in results.chunks_exact_mut(hidden).zip(&due) {
                result.copy_from_slice(batch.answer(pick));
            }
        })?;
        self.combine(&handle)?;
        self.synchronize()?;
        Ok(wrong_rows + wrong_output(&self.batch, self.rank, &self.memory.read::<T>(&self.output)?))
    }

    /// What each of this rank's rows should hold.
    fn rows_due(&self) -> Vec<Pick> {
        let mut places = vec![None; self.batch.shape.experts];
        for (place, &expert) in self.exchange.local_experts().iter().enumerate() {
            places[expert as usize] = Some(place);
        }
        let picks = (0..self.ranks).flat_map(|rank| self.batch.picks(rank));
        let mut due: Vec<_> = picks.filter(|pick| places[pick.expert].is_some()).collect();
        due.sort_by_key(|pick| places[pick.expert]);
        due
    }
}
