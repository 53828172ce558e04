//! Which rows belong to which group.
//!
//! In a layout that has passed its check, the groups' rows ascend and do not overlap.

use std::ops::Range;

use super::Error;

/// Where each group's rows lie in `x`, and equally in `y`. Any group may be empty.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    starts: Starts<'a>,
    /// Without counts, a group fills its room.
    counts: Option<&'a [u32]>,
}

#[derive(Clone, Copy, Debug)]
enum Starts<'a> {
    At(&'a [u32]),
    Every(usize),
}

impl<'a> Layout<'a> {
    /// Groups end to end: group `g` is the rows `offsets[g]..offsets[g + 1]`. The last offset is
    /// the number of rows.
    pub fn contiguous(offsets: &'a [u32]) -> Self {
        Self { starts: Starts::At(offsets), counts: None }
    }

    /// Like [`contiguous`](Self::contiguous), but only the first `counts[g]` rows of group `g` are
    /// in use, as when its start is aligned.
    pub fn padded(offsets: &'a [u32], counts: &'a [u32]) -> Self {
        Self { starts: Starts::At(offsets), counts: Some(counts) }
    }

    /// A slab of `slab_rows` rows for each group, of which the first `counts[g]` are in use.
    pub fn masked(slab_rows: usize, counts: &'a [u32]) -> Self {
        Self { starts: Starts::Every(slab_rows), counts: Some(counts) }
    }

    fn start(&self, group: usize) -> usize {
        match self.starts {
            Starts::At(offsets) => offsets[group] as usize,
            Starts::Every(rows) => group * rows,
        }
    }
}

/// Reads a [`Layout`], for a GEMM on another device that takes the same layouts.
pub trait LayoutExt {
    /// Checks that this describes `groups` groups, and returns the number of rows, used or not.
    ///
    /// # Errors
    /// If it has another number of groups, its offsets decrease, or a count exceeds its group's
    /// room.
    fn check(&self, groups: usize) -> Result<usize, Error>;

    /// The rows that `group` uses. The layout must have passed [`check`](Self::check).
    fn rows(&self, group: usize) -> Range<usize>;
}

impl LayoutExt for Layout<'_> {
    fn check(&self, groups: usize) -> Result<usize, Error> {
        let fail = |message| Err(Error::new(message));
        if let Some(counts) = self.counts.filter(|counts| counts.len() != groups) {
            let given = counts.len();
            return fail(format!(
                "`counts` has {given} entries, but `weights` has {groups} groups"
            ));
        }
        match self.starts {
            Starts::At(offsets) if offsets.len().checked_sub(1) != Some(groups) => {
                return fail(format!(
                    "`offsets` has {} entries, but `weights` has {groups} groups: give the start \
                     of each group, and then the end of the last",
                    offsets.len()
                ));
            }
            Starts::Every(rows) if rows.checked_mul(groups).is_none() => {
                return fail(format!("`slab_rows` is {rows}, too many for {groups} groups"));
            }
            _ => {}
        }
        for group in 0..groups {
            let (start, end) = (self.start(group), self.start(group + 1));
            let Some(room) = end.checked_sub(start) else {
                return fail(format!(
                    "`offsets[{}]` is {end}, but `offsets[{group}]` is {start}: offsets must not \
                     decrease",
                    group + 1
                ));
            };
            let count = self.counts.map_or(room, |counts| counts[group] as usize);
            if count > room {
                return fail(format!(
                    "`counts[{group}]` is {count}, but the group has room for {room} rows"
                ));
            }
        }
        Ok(self.start(groups))
    }

    fn rows(&self, group: usize) -> Range<usize> {
        let start = self.start(group);
        start..self.counts.map_or(self.start(group + 1), |counts| start + counts[group] as usize)
    }
}
