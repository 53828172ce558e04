//! One rank's exchange and buffers, and the calls that are timed.
//!
//! In timed rounds the experts do nothing: combine takes the rows that dispatch gave. FP8 rows
//! cannot be combined, so those have a buffer of results beside them.

use std::hint::black_box;

use anyhow::Result;
use tenon::ep::{Exchange, Handle, Mode, Placement, Rows, Settings};
use tenon::{E4m3, Float, Group};

use super::batch::{Batch, Pick, collect, zeros};
use super::check::{wrong_fp8_rows, wrong_output, wrong_rows};
use super::{Args, Shape};

pub(super) struct Workload<T: Float> {
    exchange: Exchange<T>,
    batch: Batch<T>,
    rank: usize,
    ranks: usize,
    tokens: Vec<T>,
    ids: Vec<i32>,
    weights: Vec<f32>,
    received: Received<T>,
    output: Vec<T>,
}

enum Received<T: Float> {
    Plain(Rows<T>),
    Fp8 { rows: Rows<E4m3>, results: Vec<T> },
}

impl<T: Float> Workload<T> {
    pub(super) fn new(world: &mut Group, args: &Args) -> Result<Self> {
        let Shape { tokens, hidden, experts, top_k } = args.shape;
        let (rank, ranks) = (world.rank(), world.size());
        let output = zeros(tokens * hidden)?;
        let batch = Batch::new(args.shape, ranks)?;
        let values = (rank * tokens..).flat_map(|token| batch.token(token)).copied();
        let mode = args.mode.unwrap_or(Mode::suiting(tokens));
        Ok(Self {
            tokens: collect(tokens * hidden, values)?,
            ids: collect(tokens * top_k, batch.picks(rank).map(|pick| pick.expert as i32))?,
            weights: collect(tokens * top_k, batch.picks(rank).map(|pick| pick.weight))?,
            received: match args.fp8 {
                false => Received::Plain(Rows::new()),
                true => Received::Fp8 { rows: Rows::new(), results: Vec::new() },
            },
            exchange: Exchange::new(
                world,
                Settings::new(hidden, experts, top_k, tokens).mode(mode),
            )?,
            batch,
            rank,
            ranks,
            output,
        })
    }

    pub(super) fn mode(&self) -> Mode {
        self.exchange.mode()
    }

    pub(super) fn dispatch(&mut self) -> tenon::Result<Handle> {
        let Self { exchange, tokens, ids, weights, received, .. } = self;
        match received {
            Received::Plain(rows) => exchange.dispatch(tokens, ids, weights, rows),
            Received::Fp8 { rows, .. } => exchange.dispatch(tokens, ids, weights, rows),
        }
    }

    pub(super) fn combine(&mut self, handle: &Handle) -> tenon::Result<()> {
        let results = match &self.received {
            Received::Plain(rows) => rows.values(),
            Received::Fp8 { results, .. } => results,
        };
        self.exchange.combine(handle, results, &mut self.output)
    }

    /// A plain copy of the rows of the last dispatch, ready to be made again and again.
    pub(super) fn copier(&self) -> Result<Box<dyn FnMut() + '_>> {
        fn of<R: Copy>(rows: &[R]) -> Result<Box<dyn FnMut() + '_>> {
            let mut copy = collect(rows.len(), rows.iter().copied())?;
            Ok(Box::new(move || black_box(&mut copy).copy_from_slice(rows)))
        }
        match &self.received {
            Received::Plain(rows) => of(rows.values()),
            Received::Fp8 { rows, .. } => of(rows.values()),
        }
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
        let visits = |ids: &[i32]| {
            let mut nodes: Vec<_> = ids.iter().map(|&id| homes[id as usize]).collect();
            nodes.sort_unstable();
            nodes.dedup();
            nodes.len()
        };
        self.ids.chunks(top_k).map(visits).sum()
    }

    /// Runs a round in which every expert answers differently, and counts the wrong elements of
    /// the rows and the output on this rank.
    pub(super) fn check(&mut self) -> Result<(Handle, usize)> {
        let handle = self.dispatch()?;
        let (due, hidden) = (self.rows_due(), self.batch.shape.hidden);
        let (wrong_rows, results) = match &mut self.received {
            Received::Plain(rows) => {
                (wrong_rows(&self.batch, &due, rows.values()), rows.values_mut())
            }
            Received::Fp8 { rows, results } => {
                *results = zeros(rows.len() * hidden)?;
                (wrong_fp8_rows(&self.batch, &due, rows.values(), rows.scales()), &mut results[..])
            }
        };
        for (result, &pick) in results.chunks_exact_mut(hidden).zip(&due) {
            result.copy_from_slice(self.batch.answer(pick));
        }
        self.combine(&handle)?;
        Ok((handle, wrong_rows + wrong_output(&self.batch, self.rank, &self.output)))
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
