//! Decodes with experts spread over the ranks, loses rank 0, decodes on without it, and takes its
//! replacement in. Each time, the experts' weights move to the new placement. The text ends up as
//! that of one undisturbed process.
//!
//!     tenon run -n 4 --restart -- target/release/examples/elastic_experts
//!
//! Only the first ranks read the "checkpoint". Each also keeps a copy of the next one's experts, so
//! that a death loses none.

use std::collections::BTreeMap;
use std::time::Duration;

use tenon::ep::{Exchange, Placement, Rows, Settings};
use tenon::{Config, ErrorKind, Group, Op, Result};

/// The width of a token's vector, and the size of the vocabulary.
const HIDDEN: usize = 32;
const EXPERTS: usize = 8;
const TOP_K: usize = 2;
const SEQUENCES: usize = 12;
const STEPS: usize = 200;
/// How long each step waits for a replacement, while one is missing. A server would not wait at all,
/// but these steps are too short to leave one time to start.
const PATIENCE: Duration = Duration::from_millis(50);

struct Server {
    group: Group,
    is_short_of_a_rank: bool,
    /// The matrix of each expert that this rank runs or keeps a copy of.
    experts: BTreeMap<u32, Vec<f32>>,
    /// One token of every sequence for each step so far, after the prompts. All ranks have it.
    text: Vec<u8>,
}

fn main() -> Result<()> {
    let group = tenon::connect(Config::new())?;
    let is_replacement = group.newcomers().contains(&group.rank());
    let is_doomed = group.rank() == 0 && group.size() > 1 && !is_replacement;
    let stored = if is_replacement { Vec::new() } else { share_of(group.rank(), group.size()) };
    let experts = stored.into_iter().map(|expert| (expert, checkpoint(expert))).collect();
    let mut server = Server { group, is_short_of_a_rank: false, experts, text: prompts() };

    loop {
        match server.serve(is_doomed) {
            Ok(None) => break,
            Ok(Some(grown)) => (server.group, server.is_short_of_a_rank) = (grown, false),
            Err(error) if error.kind() == ErrorKind::RankFailed => {
                println!("lost ranks {:?}: {error}", error.ranks());
                (server.group, server.is_short_of_a_rank) = (server.group.shrink()?, true);
            }
            Err(error) => return Err(error),
        }
    }
    assert!(server.text == decode_alone(), "the text differs from an undisturbed run's");
    println!("ranks {:?} decoded the text of an undisturbed run", server.group.members());
    Ok(())
}

impl Server {
    /// Decodes on the present group, until the text is complete or a larger group is returned.
    fn serve(&mut self, is_doomed: bool) -> Result<Option<Group>> {
        let texts = self.group.all_gather_bytes(&self.text)?;
        self.text = texts.into_iter().max_by_key(Vec::len).expect("a group has a rank");
        self.move_experts()?;
        let placement = Placement::even(EXPERTS, self.group.size());
        let settings = Settings::new(HIDDEN, EXPERTS, TOP_K, SEQUENCES).placement(placement);
        let (mut exchange, mut rows) = (Exchange::new(&mut self.group, settings)?, Rows::new());
        println!("step {}: runs experts {:?}", steps(&self.text), exchange.local_experts());

        while steps(&self.text) < STEPS {
            if is_doomed && steps(&self.text) == STEPS / 2 {
                std::process::abort();
            }
            self.step(&mut exchange, &mut rows)?;
            if self.is_short_of_a_rank
                && let Some(grown) = self.group.grow(PATIENCE)?
            {
                return Ok(Some(grown));
            }
        }
        Ok(None)
    }

    /// Has the first rank that holds an expert send it to each one that should and does not.
    fn move_experts(&mut self) -> Result<()> {
        let (me, size) = (self.group.rank(), self.group.size());
        let held = self
            .group
            .all_gather_bytes(&Vec::from_iter(self.experts.keys().map(|&id| id as u8)))?;
        let holds = |rank: usize, expert: u32| held[rank].contains(&(expert as u8));
        for to in 0..size {
            for expert in share_of(to, size).into_iter().filter(|&expert| !holds(to, expert)) {
                let from = (0..size).find(|&rank| holds(rank, expert)).expect("one copy is left");
                if me == from {
                    self.group.send(&self.experts[&expert], to, expert)?;
                } else if me == to {
                    let mut matrix = Vec::new();
                    self.group.recv_vec(&mut matrix, from, expert)?;
                    self.experts.insert(expert, matrix);
                }
            }
        }
        // No rank drops a copy until all have their new ones.
        self.group.barrier()?;
        self.experts.retain(|expert, _| share_of(me, size).contains(expert));
        Ok(())
    }

    /// Decodes one more token of each sequence. The ranks take turns at the sequences.
    fn step(&mut self, exchange: &mut Exchange<f32>, rows: &mut Rows<f32>) -> Result<()> {
        let mine = (self.group.rank()..SEQUENCES).step_by(self.group.size());
        let tokens = Vec::from_iter(mine.clone().flat_map(|sequence| embed(&self.text, sequence)));
        let (ids, weights): (Vec<_>, Vec<_>) = tokens.chunks(HIDDEN).flat_map(route).unzip();
        let handle = exchange.dispatch(&tokens, &ids, &weights, rows)?;

        let counts = exchange.local_experts().iter().zip(rows.counts());
        let of_each_row = counts.flat_map(|(id, &count)| vec![&self.experts[id]; count as usize]);
        let inputs = of_each_row.zip(rows.values().chunks(HIDDEN));
        let results = Vec::from_iter(inputs.flat_map(|(matrix, row)| apply(matrix, row)));
        let mut logits = vec![0.0; tokens.len()];
        exchange.combine(&handle, &results, &mut logits)?;

        let mut next = [0; SEQUENCES];
        mine.zip(logits.chunks(HIDDEN))
            .for_each(|(sequence, row)| next[sequence] = ranking(row)[0]);
        self.group.all_reduce(&mut next, Op::Max)?;
        self.text.extend(next);
        Ok(())
    }
}

/// The experts that `rank` runs, and those of the next rank.
fn share_of(rank: usize, size: usize) -> Vec<u32> {
    let placement = Placement::even(EXPERTS, size);
    let mut experts = [rank, (rank + 1) % size].map(|rank| placement.experts_of(rank)).concat();
    experts.sort_unstable();
    experts.dedup();
    experts
}

fn decode_alone() -> Vec<u8> {
    let (experts, mut text) = (Vec::from_iter((0..EXPERTS as u32).map(checkpoint)), prompts());
    while steps(&text) < STEPS {
        let next = Vec::from_iter((0..SEQUENCES).map(|sequence| {
            let (token, mut logits) = (embed(&text, sequence), [0.0; HIDDEN]);
            for (expert, weight) in route(&token) {
                let results = apply(&experts[usize::from(expert)], &token);
                logits.iter_mut().zip(results).for_each(|(sum, result)| *sum += weight * result);
            }
            ranking(&logits)[0]
        }));
        text.extend(next);
    }
    text
}

// The model. Its numbers are small integers, so that sums are exact in any order.

fn numbers(seed: usize, count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..count).map(|_| f32::from(rng.i8(-8..=8))).collect()
}

fn checkpoint(expert: u32) -> Vec<f32> {
    numbers(!(expert as usize), HIDDEN * HIDDEN)
}

fn prompts() -> Vec<u8> {
    (0..SEQUENCES as u8).collect()
}

fn steps(text: &[u8]) -> usize {
    text.len() / SEQUENCES - 1
}

/// The vector for the last token of `sequence`, at its place in the text.
fn embed(text: &[u8], sequence: usize) -> Vec<f32> {
    let place = text.len() - SEQUENCES + sequence;
    numbers(place * HIDDEN + usize::from(text[place]), HIDDEN)
}

/// A token's experts and their weights.
fn route(token: &[f32]) -> impl Iterator<Item = (u8, f32)> + use<> {
    ranking(&token[..EXPERTS]).into_iter().zip([0.75, 0.25])
}

fn apply(matrix: &[f32], row: &[f32]) -> impl Iterator<Item = f32> {
    matrix.chunks(HIDDEN).map(move |weights| weights.iter().zip(row).map(|(a, b)| a * b).sum())
}

/// The places of `scores`, from the highest down.
fn ranking(scores: &[f32]) -> Vec<u8> {
    let mut places = Vec::from_iter(0..scores.len() as u8);
    places.sort_by_key(|&place| (-4.0 * scores[usize::from(place)]) as i32);
    places
}
