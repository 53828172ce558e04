//! The cells of every rank: what each holds, and who may touch it when.
//!
//! A transfer may use its cells at any moment from its start to the next join. A peer may read a
//! cell of the board at any moment after the signal that follows its write.

use std::iter::repeat_n;

use rustc_hash::FxHashMap;

use super::value::Value;
use super::{Breach, Call, Rule, Size, require};
use crate::{Area, Range};

#[derive(Clone, Copy)]
struct Cell {
    value: Value,
    size: Size,
    /// How many signals its rank had given when it was written.
    phase: u8,
}

/// A transfer's hold on a cell.
#[derive(Clone, Copy)]
struct Loan {
    step: usize,
    writes: bool,
}

/// A cell of one rank.
type Address = (Area, usize);

#[derive(Default)]
struct Rank {
    /// The cells that have been written.
    cells: FxHashMap<Address, Cell>,
    loans: FxHashMap<Address, Loan>,
    signals: u8,
    /// The latest phase of each peer that it has waited for.
    seen: FxHashMap<usize, u8>,
}

pub(super) struct Memory<'a> {
    call: &'a Call<'a>,
    ranks: Vec<Rank>,
}

/// The blocks of `range`, each at its first cell.
fn blocks(range: &Range) -> impl Iterator<Item = Range> + use<> {
    let range = *range;
    (range.block..range.block + range.len).map(move |block| range.part(block..block + 1))
}

/// Every cell of `range`. A wide block has two, and each counts as holding its value.
fn cells(range: &Range) -> impl Iterator<Item = Range> + use<> {
    let cells = |block: Range| {
        (0..block.form.width()).map(move |half| Range { cell: block.cell + half, ..block })
    };
    blocks(range).flat_map(cells)
}

fn address(cell: &Range) -> Address {
    (cell.area, cell.cell)
}

impl<'a> Memory<'a> {
    pub(super) fn new(call: &'a Call<'a>) -> Self {
        Self { call, ranks: call.parts.iter().map(|_| Rank::default()).collect() }
    }

    pub(super) fn read(&self, rank: usize, range: &Range) -> Result<Vec<Value>, Breach> {
        let read = |block| {
            cells(&block).skip(1).try_for_each(|cell| self.read_cell(rank, &cell).map(drop))?;
            self.read_cell(rank, &block)
        };
        blocks(range).map(read).collect()
    }

    pub(super) fn read_cell(&self, rank: usize, cell: &Range) -> Result<Value, Breach> {
        self.is_free(rank, cell, false)?;
        let owner = if let Area::Shared(owner) = cell.area { owner } else { rank };
        let written = self.ranks[owner].cells.get(&address(cell));
        if owner != rank {
            let seen = self.ranks[rank].seen.get(&owner);
            let published = written.zip(seen).is_some_and(|(cell, &seen)| cell.phase <= seen);
            require!(published, Publication, "it has waited for no signal that publishes {cell}");
        }
        let Some(written) = written else {
            let supplied = self.call.is_supplied(rank, cell.area, cell.block);
            require!(supplied, Contribution, "nothing has been written to {cell}");
            return Ok(Value::of(rank, cell.block));
        };
        let (size, block) = (self.call.size(rank, cell), cell.block);
        require!(written.size == size, Size, "{cell} was not written as block {block}");
        Ok(written.value)
    }

    pub(super) fn write(
        &mut self,
        rank: usize,
        range: &Range,
        values: Vec<Value>,
    ) -> Result<(), Breach> {
        let values = values.into_iter().flat_map(|value| repeat_n(value, range.form.width()));
        for (cell, value) in cells(range).zip(values) {
            self.is_free(rank, &cell, true)?;
            let (size, phase) = (self.call.size(rank, &cell), self.ranks[rank].signals);
            let old = self.ranks[rank].cells.insert(address(&cell), Cell { value, size, phase });
            let published =
                cell.area == Area::Shared(rank) && old.is_some_and(|old| old.phase < phase);
            require!(!published, Publication, "peers may be reading {cell}");
        }
        Ok(())
    }

    /// Gives `range` to the transfer at `step` until the next join.
    pub(super) fn lend(
        &mut self,
        rank: usize,
        range: &Range,
        step: usize,
        writes: bool,
    ) -> Result<(), Breach> {
        for cell in cells(range) {
            self.is_free(rank, &cell, writes)?;
            self.ranks[rank].loans.insert(address(&cell), Loan { step, writes });
        }
        Ok(())
    }

    pub(super) fn join(&mut self, rank: usize) {
        self.ranks[rank].loans.clear();
    }

    pub(super) fn signal(&mut self, rank: usize, phase: u8) -> Result<(), Breach> {
        let next = &mut self.ranks[rank].signals;
        require!(phase == *next, Publication, "phase {next} comes next");
        *next += 1;
        Ok(())
    }

    pub(super) fn see(&mut self, rank: usize, peer: usize, phase: u8) {
        let seen = self.ranks[rank].seen.entry(peer).or_default();
        *seen = phase.max(*seen);
    }

    fn is_free(&self, rank: usize, cell: &Range, writes: bool) -> Result<(), Breach> {
        match self.ranks[rank].loans.get(&address(cell)) {
            Some(&Loan { step, writes: written }) if writes || written => {
                Err(Breach(Rule::Conflict, format!("step {step} uses {cell} until the next join")))
            }
            _ => Ok(()),
        }
    }
}
