//! The symbolic memory of every rank: what each cell holds, and who may touch it when.
//!
//! A send or receive may use its cells at any moment from its start to the next join. A peer may
//! read a cell of shared scratch at any moment after the signal that follows its write.

use rustc_hash::FxHashMap;

use super::value::Value;
use super::{BrokenRule, Call, Size, require};
use crate::{Area, Range};

/// What a step has written to a cell.
#[derive(Clone, Copy)]
struct Content {
    value: Value,
    size: Size,
    /// How many signals its rank had given when it was written.
    phase: u8,
}

/// The latest send or receive that has used a cell.
#[derive(Clone, Copy, Default)]
struct Reservation {
    step: usize,
    /// The cell is free again once its rank has passed this many joins.
    until_join: u32,
    writes: bool,
}

/// One value for each cell of a rank's own four areas. It grows as cells are set.
///
/// Checking 1,024 ranks looks up millions of cells, so they are indexed and not hashed.
#[derive(Default)]
struct CellTable<T>([Vec<T>; 4]);

impl<T: Copy + Default> CellTable<T> {
    #[inline]
    fn row(area: Area) -> usize {
        match area {
            Area::Input => 0,
            Area::Output => 1,
            Area::Scratch => 2,
            Area::Shared(_) => 3,
        }
    }

    #[inline]
    fn get(&self, cell: &Range) -> T {
        let row = &self.0[Self::row(cell.area)];
        if cell.cell < row.len() { row[cell.cell] } else { T::default() }
    }

    /// Sets the value of `cell`, and returns the old one.
    #[inline]
    fn replace(&mut self, cell: &Range, value: T) -> T {
        let row = &mut self.0[Self::row(cell.area)];
        if cell.cell >= row.len() {
            row.resize((cell.cell + 1).next_power_of_two(), T::default());
        }
        std::mem::replace(&mut row[cell.cell], value)
    }
}

#[derive(Default)]
struct Rank {
    contents: CellTable<Option<Content>>,
    reservations: CellTable<Reservation>,
    /// How many joins it has passed.
    joins: u32,
    /// How many signals it has given.
    signals: u8,
    /// The latest phase of each peer that it has waited for.
    seen: FxHashMap<usize, u8>,
}

pub(super) struct Memory<'a> {
    call: &'a Call<'a>,
    ranks: Vec<Rank>,
}

/// Cell number `half` of block number `index` within `range`. A wide block has two cells, and each
/// counts as holding the block's value.
#[inline]
fn cell_of(range: &Range, index: usize, half: usize) -> Range {
    let cell = range.cell + index * range.form.width() + half;
    Range { cell, block: range.block + index, len: 1, ..*range }
}

impl<'a> Memory<'a> {
    pub(super) fn new(call: &'a Call<'a>) -> Self {
        Self { call, ranks: call.parts.iter().map(|_| Rank::default()).collect() }
    }

    /// The value that `rank` reads from block number `index` within `range`.
    pub(super) fn read(
        &self,
        rank: usize,
        range: &Range,
        index: usize,
    ) -> Result<Value, BrokenRule> {
        for half in 1..range.form.width() {
            self.read_cell(rank, &cell_of(range, index, half))?;
        }
        self.read_cell(rank, &cell_of(range, index, 0))
    }

    fn read_cell(&self, rank: usize, cell: &Range) -> Result<Value, BrokenRule> {
        self.check_free(rank, cell, false)?;
        let owner = if let Area::Shared(owner) = cell.area { owner } else { rank };
        let written = self.ranks[owner].contents.get(cell);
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

    /// Stores `value` in block number `index` within `range`.
    pub(super) fn write(
        &mut self,
        rank: usize,
        range: &Range,
        index: usize,
        value: Value,
    ) -> Result<(), BrokenRule> {
        for half in 0..range.form.width() {
            let cell = cell_of(range, index, half);
            self.check_free(rank, &cell, true)?;
            let (size, phase) = (self.call.size(rank, &cell), self.ranks[rank].signals);
            let old =
                self.ranks[rank].contents.replace(&cell, Some(Content { value, size, phase }));
            let published =
                cell.area == Area::Shared(rank) && old.is_some_and(|old| old.phase < phase);
            require!(!published, Publication, "peers may be reading {cell}");
        }
        Ok(())
    }

    /// Reserves `range` for the send or receive at `step`, until the next join. The first pass has
    /// checked that it is not in shared scratch.
    pub(super) fn reserve(
        &mut self,
        rank: usize,
        range: &Range,
        step: usize,
        writes: bool,
    ) -> Result<(), BrokenRule> {
        let reservation = Reservation { step, until_join: self.ranks[rank].joins + 1, writes };
        for index in 0..range.len {
            for half in 0..range.form.width() {
                let cell = cell_of(range, index, half);
                self.check_free(rank, &cell, writes)?;
                self.ranks[rank].reservations.replace(&cell, reservation);
            }
        }
        Ok(())
    }

    /// Ends all reservations of `rank`.
    pub(super) fn join(&mut self, rank: usize) {
        self.ranks[rank].joins += 1;
    }

    pub(super) fn signal(&mut self, rank: usize, phase: u8) -> Result<(), BrokenRule> {
        let next = &mut self.ranks[rank].signals;
        require!(phase == *next, Publication, "phase {next} comes next");
        *next += 1;
        Ok(())
    }

    /// Records that `rank` has waited for `peer` to signal `phase`.
    pub(super) fn see(&mut self, rank: usize, peer: usize, phase: u8) {
        let seen = self.ranks[rank].seen.entry(peer).or_default();
        *seen = phase.max(*seen);
    }

    /// Checks that an access to `cell` conflicts with no transfer in flight. Two reads do not.
    #[inline]
    fn check_free(&self, rank: usize, cell: &Range, writes: bool) -> Result<(), BrokenRule> {
        let state = &self.ranks[rank];
        let Reservation { step, until_join, writes: is_written } = state.reservations.get(cell);
        let conflicts = state.joins < until_join && (writes || is_written);
        require!(!conflicts, Conflict, "step {step} uses {cell} until the next join");
        Ok(())
    }
}
