//! Top-k routing: from a token's logits to its experts and their weights.

use tenon_transport_core::{Error, Result};

use crate::Float;

/// The most groups of experts.
const MOST_GROUPS: usize = 64;

/// Picks each token's `top_k` experts from its logits, and weighs them.
///
/// | Model | Router |
/// |---|---|
/// | Mixtral, Qwen3-MoE, Granite, gpt-oss | `Router::softmax(experts, top_k)` |
/// | OLMoE, DeepSeek-V2-Lite | `Router::softmax(experts, top_k).normalise(false)` |
/// | DeepSeek-V3 | `Router::sigmoid(256, 8).bias(&correction).groups(8, 4).scale(2.5)` |
///
/// ```
/// use tenon::moe::Router;
///
/// let (mut ids, mut weights) = ([0; 2], [0.0; 2]);
/// Router::softmax(4, 2).route(&[0.0f32, 5.0, -1.0, 5.0], &mut ids, &mut weights)?;
/// assert_eq!((ids, weights), ([1, 3], [0.5, 0.5]));
/// # Ok::<(), tenon::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Router<'a> {
    experts: usize,
    top_k: usize,
    is_softmax: bool,
    normalise: bool,
    bias: Option<&'a [f32]>,
    groups: usize,
    top_groups: usize,
    scale: f32,
}

impl<'a> Router<'a> {
    /// An expert's score is the softmax of the token's logits.
    pub fn softmax(experts: usize, top_k: usize) -> Self {
        let (normalise, bias, groups, top_groups, scale) = (true, None, 1, 1, 1.0);
        Self { experts, top_k, is_softmax: true, normalise, bias, groups, top_groups, scale }
    }

    /// An expert's score is the sigmoid of its logit.
    pub fn sigmoid(experts: usize, top_k: usize) -> Self {
        Self { is_softmax: false, ..Self::softmax(experts, top_k) }
    }

    /// Whether a token's weights are its picks' scores divided by their sum, as by default, or the
    /// scores as they are.
    pub fn normalise(self, normalise: bool) -> Self {
        Self { normalise, ..self }
    }

    /// Adds a number to each expert's score for picking, but not for weighing.
    pub fn bias(self, bias: &'a [f32]) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Splits the experts into at most 64 equal `groups`, and picks only from the `top_groups` whose
    /// two best scores have the largest sums.
    pub fn groups(self, groups: usize, top_groups: usize) -> Self {
        Self { groups, top_groups, ..self }
    }

    /// Multiplies the weights by `scale`, last of all.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Fills `top_k` of `ids` and of `weights` for each token of `logits`, best first. A tie goes to
    /// the lower id. A NaN counts as the best of logits, so that it shows in the weights.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the settings or the lengths do not fit together.
    pub fn route<T: Float>(
        &self,
        logits: &[T],
        ids: &mut [i32],
        weights: &mut [f32],
    ) -> Result<()> {
        self.check([logits.len(), ids.len(), weights.len()])?;
        let picks = ids.chunks_mut(self.top_k).zip(weights.chunks_mut(self.top_k));
        for (logits, (ids, weights)) in logits.chunks(self.experts).zip(picks) {
            self.route_one(|expert| logits[expert].to_f32(), ids, weights);
        }
        Ok(())
    }

    fn check(&self, [logits, ids, weights]: [usize; 3]) -> Result<()> {
        let Self { experts, top_k, groups, top_groups, .. } = *self;
        let bias = self.bias.map_or(experts, <[f32]>::len);
        let picks = || logits / experts * top_k;
        Err(Error::invalid_argument(if !(1..=i32::MAX as usize).contains(&experts) {
            format!("`experts` is {experts}, but must be from 1 to {}", i32::MAX)
        } else if !(1..=MOST_GROUPS).contains(&groups) || !experts.is_multiple_of(groups) {
            format!("`groups` is {groups}, but must divide {experts}, and be at most {MOST_GROUPS}")
        } else if !(1..=groups).contains(&top_groups) {
            format!("`top_groups` is {top_groups}, but must be from 1 to {groups}")
        } else if !(1..=experts / groups * top_groups).contains(&top_k) {
            format!("`top_k` is {top_k}, but must be from 1 to {}", experts / groups * top_groups)
        } else if bias != experts {
            format!("`bias` has {bias} values, but there are {experts} experts")
        } else if !logits.is_multiple_of(experts) {
            format!("`logits` has {logits} values, which is no multiple of the {experts} experts")
        } else if ids != picks() || weights != picks() {
            format!("`ids` and `weights` have {ids} and {weights} entries, but need {}", picks())
        } else {
            return Ok(());
        }))
    }

    fn route_one(&self, logit: impl Fn(usize) -> f32, ids: &mut [i32], weights: &mut [f32]) {
        let all = || (0..self.experts).map(&logit);
        let largest = all().fold(f32::NEG_INFINITY, f32::max);
        // The softmax's denominator cancels if the scores are only compared and normalised.
        let is_plain = self.bias.is_none() && self.groups == 1;
        let total = match self.is_softmax && !(is_plain && self.normalise) {
            true => all().map(|logit| (logit - largest).exp()).sum(),
            false => 1.0,
        };
        let score = |expert| match self.is_softmax {
            true => (logit(expert) - largest).exp() / total,
            false => 1.0 / (1.0 + (-logit(expert)).exp()),
        };
        // Logits are in the order of their scores, and stay distinct where scores would round alike.
        let merit = |expert| match is_plain {
            true => logit(expert),
            false => score(expert) + self.bias.map_or(0.0, |bias| bias[expert]),
        };

        let size = self.experts / self.groups;
        let members = |group: usize| group * size..(group + 1) * size;
        let mut open = [0; MOST_GROUPS];
        let open = &mut open[..self.top_groups];
        if self.groups > 1 {
            let best_two = |group| {
                let mut merits = [0.0; 2];
                select(
                    members(group).map(|expert| (expert, merit(expert))),
                    &mut [0; 2],
                    &mut merits,
                );
                (group, merits[0] + merits[1])
            };
            select((0..self.groups).map(best_two), open, &mut [0.0; MOST_GROUPS]);
            open.sort_unstable();
        }
        let candidates = open.iter().flat_map(|&group| members(group as usize));
        select(candidates.map(|expert| (expert, merit(expert))), ids, weights);

        for (weight, &id) in weights.iter_mut().zip(&*ids) {
            *weight = score(id as usize);
        }
        let sum: f32 = weights.iter().sum();
        // Scores that all vanish give weights of zero.
        let divisor = if self.normalise && sum != 0.0 { sum } else { 1.0 };
        weights.iter_mut().for_each(|weight| *weight = *weight / divisor * self.scale);
    }
}

/// Fills `ids` with the best `candidates`, best first, and as many of `merits` with their merits.
fn select(candidates: impl Iterator<Item = (usize, f32)>, ids: &mut [i32], merits: &mut [f32]) {
    let beats = |merit: f32, other: f32| merit > other || merit.is_nan() && !other.is_nan();
    for (seen, (id, merit)) in candidates.enumerate() {
        let mut place = seen.min(ids.len());
        while place > 0 && beats(merit, merits[place - 1]) {
            if place < ids.len() {
                (ids[place], merits[place]) = (ids[place - 1], merits[place - 1]);
            }
            place -= 1;
        }
        if place < ids.len() {
            (ids[place], merits[place]) = (id as i32, merit);
        }
    }
}
