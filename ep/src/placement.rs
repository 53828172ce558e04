//! Which ranks hold which experts.

use std::ops::Range;

use tenon_transport_core::Result;

use crate::error::invalid;
use crate::layout::Pick;
use crate::memory::{collect, zeros};

/// A [`Pick`] names its rank in 16 bits.
const MOST_RANKS: usize = 1 << 16;

/// The experts of each rank, in the order of their rows.
///
/// An expert that is listed more than once is replicated, and its tokens take turns: token `t` of
/// rank `r` goes to replica `(t + r) % replicas`.
///
/// ```
/// use tenon::ep::Placement;
///
/// // Expert 0 is hot, so both ranks hold it.
/// let placement = Placement::balanced(&[900, 50, 40], 2, 2)?;
/// assert_eq!(placement, Placement::new(vec![vec![0, 1], vec![0, 2]]));
/// # Ok::<(), tenon::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement(Vec<Vec<u32>>);

impl Placement {
    /// Takes a list of expert ids for each rank. An exchange checks that every expert has a place.
    pub fn new(experts_of_each_rank: Vec<Vec<u32>>) -> Self {
        Self(experts_of_each_rank)
    }

    /// Consecutive experts on each rank. Where they do not divide, the first ranks hold one more.
    pub fn even(experts: usize, ranks: usize) -> Self {
        Self(even_shares(experts, ranks).map(Vec::from_iter).collect())
    }

    /// Like [`even`](Self::even), but fails if there is no memory for the lists.
    pub(crate) fn try_even(experts: usize, ranks: usize) -> Result<Self> {
        even_shares(experts, ranks).map(collect).collect::<Result<_>>().map(Self)
    }

    /// Evens out `load`, which has a figure for each expert, over ranks that hold up to `slots`
    /// experts each. Slots to spare go to replicas of the busiest.
    ///
    /// # Errors
    /// If there are fewer slots than experts, or more ranks than an exchange can have.
    pub fn balanced(load: &[u64], ranks: usize, slots: usize) -> Result<Self> {
        if ranks > MOST_RANKS {
            return Err(invalid(format!("`ranks` is {ranks}, but the most is {MOST_RANKS}")));
        }
        let (experts, slots) = (load.len(), slots.min(load.len()));
        let spare = ranks.saturating_mul(slots).checked_sub(experts).ok_or_else(|| {
            invalid(format!(
                "{ranks} ranks with {slots} `slots` each cannot hold {experts} experts"
            ))
        })?;
        let share =
            |expert: usize, replicas: &[usize]| load[expert] as f64 / replicas[expert] as f64;
        let mut replicas = vec![1; experts];
        for _ in 0..spare {
            let growable = (0..experts).rev().filter(|&expert| replicas[expert] < ranks);
            let busiest =
                growable.max_by(|&a, &b| share(a, &replicas).total_cmp(&share(b, &replicas)));
            busiest.into_iter().for_each(|expert| replicas[expert] += 1);
        }

        let mut order: Vec<_> = (0..experts).collect();
        order.sort_by(|&a, &b| share(b, &replicas).total_cmp(&share(a, &replicas)));
        let (mut held, mut totals) = (vec![Vec::new(); ranks], vec![0f64; ranks]);
        for expert in order.into_iter().flat_map(|e| std::iter::repeat_n(e, replicas[e])) {
            // A replica is left out if the only ranks with room hold the expert already.
            let free = |&rank: &usize| {
                held[rank].len() < slots && held[rank].last() != Some(&(expert as u32))
            };
            if let Some(rank) =
                (0..ranks).filter(free).min_by(|&a, &b| totals[a].total_cmp(&totals[b]))
            {
                held[rank].push(expert as u32);
                totals[rank] += share(expert, &replicas);
            }
        }
        held.iter_mut().for_each(|experts| experts.sort_unstable());
        Ok(Self(held))
    }

    /// The experts of `rank`; none if there is no such rank.
    pub fn experts_of(&self, rank: usize) -> &[u32] {
        self.0.get(rank).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn lists(&self) -> &[Vec<u32>] {
        &self.0
    }

    /// The most experts on one rank.
    pub(crate) fn widest(&self) -> usize {
        self.0.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// Checks the placement, and returns the replicas of each expert, with no weight.
    pub(crate) fn replicas(&self, experts: usize, ranks: usize) -> Result<Replicas> {
        if ranks > MOST_RANKS {
            return Err(invalid(format!(
                "the group has {ranks} ranks, and an exchange takes at most {MOST_RANKS}"
            )));
        }
        if self.0.len() != ranks {
            let listed = self.0.len();
            return Err(invalid(format!(
                "`placement` is for {listed} ranks, but the group has {ranks}"
            )));
        }
        if self.widest() > Pick::NO_EXPERT.into() {
            let (widest, most) = (self.widest(), Pick::NO_EXPERT);
            return Err(invalid(format!(
                "a rank would hold {widest} experts, and the most is {most}"
            )));
        }
        let mut starts = zeros::<u32>(experts + 1)?;
        for (rank, held) in self.0.iter().enumerate() {
            for &expert in held {
                *starts[..experts].get_mut(expert as usize).ok_or_else(|| {
                    invalid(format!(
                        "`placement` gives rank {rank} expert {expert}, but there are {experts}"
                    ))
                })? += 1;
            }
        }
        if let Some(expert) = starts[..experts].iter().position(|&replicas| replicas == 0) {
            return Err(invalid(format!("`placement` gives expert {expert} to no rank")));
        }
        // Each count becomes the end of its expert's replicas. Filling those in from the last to
        // the first then moves it down to their start.
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let mut picks = zeros(total as usize)?;
        for (rank, held) in self.0.iter().enumerate().rev() {
            for (place, &expert) in held.iter().enumerate().rev() {
                starts[expert as usize] -= 1;
                picks[starts[expert as usize] as usize] =
                    Pick { rank: rank as u16, local_expert: place as u16, weight: 0.0 };
            }
        }
        Ok(Replicas { starts, picks })
    }
}

/// The ids of each rank in an even placement.
fn even_shares(experts: usize, ranks: usize) -> impl Iterator<Item = Range<u32>> {
    let start = move |rank: usize| (rank * (experts / ranks) + rank.min(experts % ranks)) as u32;
    (0..ranks).map(move |rank| start(rank)..start(rank + 1))
}

/// A placement by expert. Every expert has at least one replica.
#[derive(Debug)]
#[non_exhaustive]
pub struct Replicas {
    /// Where each expert's replicas start in `picks`, and then where the last one's end.
    pub starts: Vec<u32>,
    /// The replicas, by expert and then by rank, with no weight.
    pub picks: Vec<Pick>,
}

impl Replicas {
    /// The number of experts.
    pub fn experts(&self) -> usize {
        self.starts.len() - 1
    }

    /// The replicas of `expert`, if there is such an expert.
    #[inline]
    pub(crate) fn of(&self, expert: usize) -> Option<&[Pick]> {
        let &[start, end] = self.starts.get(expert..)?.first_chunk()?;
        Some(&self.picks[start as usize..end as usize])
    }
}
