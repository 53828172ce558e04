//! The calls of an exchange, and the checks of their arguments.

use std::fmt;
use std::marker::PhantomData;

use tenon_cpu_kernels::Float;
use tenon_cpu_kernels::rows::Encoding;
use tenon_transport_core::engine::Call;
use tenon_transport_core::{Error, Result};

use super::dispatch::Places;
use super::layout::Pick;
use super::mailbox::Mailbox;
use super::routing::{Routing, Spares, Stop};
use super::{Handle, Mode, Placement, Rows, Settings};
use crate::Group;
use crate::descriptor::Errand;
use crate::group::invalid;

/// Dispatch and combine for tokens of type `T`. One serves all the layers that have its shape.
///
/// All ranks must make the same calls in the same order. If they do not, or if one passes a bad
/// argument or dies, the exchange fails on all of them with the first cause. The group that it was
/// made from lives on, unless a rank has died: then [shrink](Group::shrink) that, and make a new
/// exchange with a new [`Placement`].
pub struct Exchange<T> {
    pub(super) group: Group,
    pub(super) mail: Mailbox,
    pub(super) settings: Settings,
    pub(super) placement: Placement,
    /// By expert.
    replicas: Vec<Vec<Pick>>,
    load: Vec<u64>,
    pub(super) spares: Spares,
    dispatches: u64,
    pub(super) places: Places,
    /// A round of this rank's tokens or sums, when the caller's own memory will not do.
    pub(super) scratch: Vec<f32>,
    /// For each rank, its number of tokens and then its rows for each expert.
    pub(super) counts: Vec<u32>,
    failure: Option<Error>,
    /// Whether a call has been sent and not received.
    pub(super) half_done: bool,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Float> Exchange<T> {
    /// Makes an exchange among the members of `group`, who must all call it with the same settings.
    /// It takes the group's timeout, and its calls never meet the group's.
    pub fn new(group: &mut Group, settings: Settings) -> Result<Self> {
        let exchange = Self::open(group.duplicate()?, settings);
        // Or a fast rank's bad first call would fail a slow rank's `new`. The exchange's own group
        // will not do for this, as that call fails it.
        let all_opened = group.barrier();
        exchange.and_then(|exchange| all_opened.map(|()| exchange))
    }

    fn open(mut group: Group, settings: Settings) -> Result<Self> {
        let checked = settings.plan(size_of::<T>(), &group).and_then(|plan| {
            let placement = settings.placed_on(group.size()).into_owned();
            Ok((plan, placement.replicas(settings.experts, group.size())?, placement))
        });
        let (plan, replicas, placement) =
            checked.map_err(|error| group.channel().reject("Exchange::new", error))?;
        settings.agree(T::DTYPE, &mut group)?;
        let spares = Spares::new(group.channel().share()?);
        let (places, scratch, counts) = Default::default();
        Ok(Self {
            mail: Mailbox::open(&mut group, plan)?,
            group,
            load: vec![0; settings.experts],
            settings,
            placement,
            replicas,
            spares,
            dispatches: 0,
            places,
            scratch,
            counts,
            failure: None,
            half_done: false,
            element: PhantomData,
        })
    }

    /// How its tokens travel.
    pub fn mode(&self) -> Mode {
        self.settings.mode
    }

    /// The ids of this rank's experts, in the order of their rows.
    pub fn local_experts(&self) -> &[u32] {
        self.placement.experts_of(self.group.rank())
    }

    /// For each expert id, the rows that dispatches have brought to this rank. Their sum over the
    /// ranks is what [`Placement::balanced`] takes.
    pub fn load(&self) -> &[u64] {
        &self.load
    }

    /// Sets the load to zero.
    pub fn reset_load(&mut self) {
        self.load.fill(0);
    }

    /// Sends each of `tokens` to its experts, and fills `rows` with the tokens for this rank's.
    ///
    /// `ids` and `weights` have top-k entries for each token. An id of -1 means no expert, and an
    /// expert that a token names twice gets two rows.
    pub fn dispatch<R: Encoding<T>, I: Copy + Into<i64>>(
        &mut self,
        tokens: &[T],
        ids: &[I],
        weights: &[f32],
        rows: &mut Rows<R>,
    ) -> Result<Handle> {
        let mut handle = self.begin("dispatch", |this| this.route::<R, I>(tokens, ids, weights))?;
        self.carry_out("dispatch", |this| this.move_tokens(&mut handle.routing, tokens, rows))?;
        self.note_load(rows);
        Ok(handle)
    }

    /// Dispatches other `tokens` the way that `handle` went. With [`Rows::weights`] applied, this
    /// is the backward pass of combine. It adds nothing to the load.
    pub fn dispatch_again<R: Encoding<T>>(
        &mut self,
        handle: &Handle,
        tokens: &[T],
        rows: &mut Rows<R>,
    ) -> Result<()> {
        let mut retraced = self.begin("dispatch_again", |this| {
            let (routing, me) = (this.spares.check(handle)?, this.group.rank());
            this.check_len("tokens", tokens, routing.tokens, "tokens")?;
            let mut retraced = this.spares.take(this.group.size());
            retraced.routing.visits[me].stops.extend(&routing.visits[me].stops);
            this.mail.call =
                Call { count: routing.number, op: R::FP8.into(), ..Errand::Dispatch.call() };
            Ok(this.in_rounds(retraced, routing.tokens))
        })?;
        self.carry_out("dispatch_again", |this| {
            this.move_tokens(&mut retraced.routing, tokens, rows)
        })
    }

    /// Brings `results` home. They are laid out as the rows of `handle` were, and each token's row
    /// of `output` becomes the weighted sum of its results, or zeros if it had no expert.
    pub fn combine(&mut self, handle: &Handle, results: &[T], output: &mut [T]) -> Result<()> {
        self.combine_as("combine", handle, results, output, true)
    }

    /// Like [`combine`](Self::combine), with every weight one. This is the backward pass of dispatch.
    pub fn combine_unweighted(
        &mut self,
        handle: &Handle,
        results: &[T],
        output: &mut [T],
    ) -> Result<()> {
        self.combine_as("combine_unweighted", handle, results, output, false)
    }

    /// Checks a call's arguments. If they are wrong, the peers are told.
    pub(super) fn begin<V>(
        &mut self,
        call: &str,
        check: impl FnOnce(&mut Self) -> Result<V>,
    ) -> Result<V> {
        let checked = match (&self.failure, self.half_done) {
            (Some(error), _) => return Err(error.clone()),
            (None, true) => {
                Err(invalid("the call before was sent and never received; call `receive` on it"))
            }
            (None, false) => check(self),
        };
        checked
            .map_err(|error| self.failure.insert(self.group.channel().reject(call, error)).clone())
    }

    /// Does a part of a call that involves the peers. If it fails, so does the exchange.
    pub(super) fn carry_out<V>(
        &mut self,
        call: &str,
        work: impl FnOnce(&mut Self) -> Result<V>,
    ) -> Result<V> {
        work(self).map_err(|error| {
            self.group.channel().fail(error.clone());
            self.failure.insert(error.during(call)).clone()
        })
    }

    pub(super) fn check_len(
        &self,
        argument: &str,
        values: &[T],
        count: usize,
        of: &str,
    ) -> Result<()> {
        let (len, hidden) = (values.len(), self.mail.layout.hidden);
        match len == count * hidden {
            true => Ok(()),
            false => Err(invalid(format!(
                "`{argument}` has {len} values, but the handle has {count} {of} of {hidden}"
            ))),
        }
    }

    /// Checks the arguments of a dispatch, and chooses each pick's replica.
    pub(super) fn route<R: Encoding<T>, I: Copy + Into<i64>>(
        &mut self,
        tokens: &[T],
        ids: &[I],
        weights: &[f32],
    ) -> Result<Handle> {
        let (hidden, top_k, me) =
            (self.mail.layout.hidden, self.mail.layout.top_k, self.group.rank());
        let (len, count, most) = (tokens.len(), tokens.len() / hidden, self.settings.max_tokens);
        if len != count * hidden {
            return Err(invalid(format!(
                "`tokens` has {len} values, which is no multiple of `hidden`, {hidden}"
            )));
        }
        if count > most {
            return Err(invalid(format!(
                "{count} tokens are too many, as `max_tokens` is {most}; raise it or split the call"
            )));
        }
        let lens = [("ids", ids.len()), ("weights", weights.len())];
        if let Some((name, len)) = lens.into_iter().find(|&(_, len)| len != count * top_k) {
            return Err(invalid(format!(
                "`{name}` has {len} entries, but there are {count} tokens with top-{top_k}"
            )));
        }
        let mut handle = self.spares.take(self.group.size());
        let stops = &mut handle.routing.visits[me].stops;
        for (index, (id, &weight)) in ids.iter().map(|&id| id.into()).zip(weights).enumerate() {
            let token = index / top_k;
            let pick = match usize::try_from(id).ok().and_then(|id| self.replicas.get(id)) {
                Some(replicas) => Pick { weight, ..replicas[(token + me) % replicas.len()] },
                None if id == -1 => Pick { rank: 0, place: Pick::NOWHERE, weight: 0.0 },
                None => {
                    let experts = self.replicas.len();
                    return Err(invalid(format!(
                        "token {token} names expert {id}, but there are {experts}; use an id from 0 to {}, or -1 for none",
                        experts - 1
                    )));
                }
            };
            stops.push(Stop { pick, row: 0 });
        }
        self.dispatches += 1;
        handle.routing.number = self.dispatches;
        self.mail.call = Call { op: R::FP8.into(), ..Errand::Dispatch.call() };
        Ok(self.in_rounds(handle, count))
    }

    /// Cuts this rank's own stops into rounds.
    fn in_rounds(&self, mut handle: Handle, tokens: usize) -> Handle {
        let (layout, routing) = (&self.mail.layout, &mut handle.routing);
        (routing.tokens, routing.rounds) = (tokens, 1);
        let ends = (0..tokens).step_by(layout.chunk).skip(1).map(|token| token * layout.top_k);
        routing.visits[self.group.rank()].ends.extend(ends);
        handle
    }

    pub(super) fn note_load<R: Encoding<T>>(&mut self, rows: &Rows<R>) {
        for (&expert, &count) in
            self.placement.experts_of(self.group.rank()).iter().zip(rows.counts())
        {
            self.load[expert as usize] += u64::from(count);
        }
    }

    /// Checks the arguments that both halves of a combine have.
    pub(super) fn check_results<'a>(
        &mut self,
        handle: &'a Handle,
        results: &[T],
        weighted: bool,
    ) -> Result<&'a Routing> {
        let routing = self.spares.check(handle)?;
        self.check_len("results", results, routing.rows, "rows")?;
        self.mail.call =
            Call { count: routing.number, op: (!weighted).into(), ..Errand::Combine.call() };
        Ok(routing)
    }

    fn combine_as(
        &mut self,
        call: &str,
        handle: &Handle,
        results: &[T],
        output: &mut [T],
        weighted: bool,
    ) -> Result<()> {
        let routing = self.begin(call, |this| {
            let routing = this.check_results(handle, results, weighted)?;
            this.check_len("output", output, routing.tokens, "tokens").map(|()| routing)
        })?;
        self.carry_out(call, |this| this.move_results(routing, results, output, weighted))
    }
}

impl<T> fmt::Debug for Exchange<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("group", &self.group)
            .field("mode", &self.settings.mode)
            .finish_non_exhaustive()
    }
}
