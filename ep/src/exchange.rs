//! The calls of an exchange, and the checks of their arguments.

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use tenon_collectives::Group;
use tenon_collectives::ext::{CallKind, GroupExt};
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float};
use tenon_engine::Call;
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::error::invalid;
use crate::layout::Layout;
use crate::peers::Peers;
use crate::settings::ExchangePlan;
use crate::space::{Backend, Routing, Spares};
use crate::{Handle, Host, Mode, Rows, Settings, Space};

/// Dispatch and combine for tokens of type `T`. One serves all the layers that have its shape.
///
/// All ranks must make the same calls in the same order. If they do not, or if one passes a bad
/// argument or dies, the exchange fails on all of them with the first cause. The group that it was
/// made from lives on, unless a rank has died: then [shrink](Group::shrink) that, and make a new
/// exchange with a new [`Placement`](crate::Placement).
///
/// On a GPU's stream, a call returns once its work has been queued. A fault that the GPU finds
/// fails a later call, or [`synchronize`](Self::synchronize).
pub struct Exchange<T, S: Space = Host> {
    pub(crate) backend: S::Backend,
    pub(crate) peers: Peers,
    spares: Spares<S>,
    dispatches: u64,
    failure: Option<Error>,
    /// Whether a call has been sent and not received.
    pub(crate) half_done: bool,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Float> Exchange<T> {
    /// Makes an exchange among the members of `group`, who must all call it with the same settings.
    /// It takes the group's timeout, and its calls never meet the group's.
    pub fn new(group: &mut Group, settings: Settings) -> Result<Self> {
        Self::on(group, settings, &Host)
    }

    /// Brings home one number for each row of `handle`, as it is. `output` is laid out as the
    /// weights of the dispatch were, and gets zero for an id of -1. This takes the gradient of
    /// [`Rows::weights`] back to the router.
    pub fn combine_scalars(
        &mut self,
        handle: &Handle,
        scalars: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        let routing = self.begin("combine_scalars", |this| {
            let routing = this.spares.check(handle)?;
            let picks = routing.tokens * this.peers.plan.layout.top_k;
            for (name, len, count, of) in [
                ("scalars", scalars.len(), routing.rows, "rows"),
                ("output", output.len(), picks, "picks"),
            ] {
                if len != count {
                    return Err(invalid(format!(
                        "`{name}` has {len} values, but the handle has {count} {of}"
                    )));
                }
            }
            this.peers.call = Call { count: routing.number, op: 2, ..CallKind::Combine.call() };
            Ok(routing)
        })?;
        self.carry_out("combine_scalars", |backend, peers| {
            peers.meet()?;
            backend.combine_scalars(peers, routing, scalars, output)
        })
    }
}

impl<T: Float, S: Space> Exchange<T, S> {
    /// Like [`new`](Exchange::new), for tokens in the memory of `space`, such as a GPU's stream.
    pub fn on(group: &mut Group, settings: Settings, space: &S) -> Result<Self> {
        let exchange = Self::open(group.duplicate()?, &settings, space);
        // Or a fast rank's bad first call would fail a slow rank's `new`. The exchange's own group
        // will not do for this, as that call fails it.
        let all_opened = group.barrier();
        exchange.and_then(|exchange| all_opened.map(|()| exchange))
    }

    fn open(mut group: Group, settings: &Settings, space: &S) -> Result<Self> {
        let plan = settings.plan(size_of::<T>(), S::Backend::BUDGET, &group);
        let plan = plan.map_err(|error| group.communicator().reject("Exchange::new", error))?;
        settings.agree(T::DTYPE, TypeId::of::<S>() == TypeId::of::<Host>(), &mut group)?;
        let spares = Spares::new(group.communicator().share()?);
        let mut peers = Peers { group, plan, call: Call::default() };
        let backend = S::Backend::open::<T>(space, &mut peers)
            .inspect_err(|error| peers.group.communicator().fail(error.clone()))?;
        Ok(Self {
            backend,
            peers,
            spares,
            dispatches: 0,
            failure: None,
            half_done: false,
            element: PhantomData,
        })
    }

    /// How its tokens travel.
    pub fn mode(&self) -> Mode {
        self.peers.plan.mode
    }

    /// The ids of this rank's experts, in the order of their rows.
    pub fn local_experts(&self) -> &[u32] {
        &self.peers.plan.local
    }

    /// For each expert id, the rows that dispatches have brought to this rank. Their sum over the
    /// ranks is what [`Placement::balanced`](crate::Placement::balanced) takes.
    pub fn load(&self) -> &S::Slice<u64> {
        self.backend.load()
    }

    /// Sets the load to zero.
    pub fn reset_load(&mut self) {
        // A failure is kept for the next call.
        let _ = self.carry_out("reset_load", |backend, _| backend.reset_load());
    }

    /// Sends each of `tokens` to its experts, and fills `rows` with the tokens for this rank's.
    ///
    /// `ids` and `weights` have top-k entries for each token. An id of -1 means no expert, and an
    /// expert that a token names twice gets two rows.
    pub fn dispatch<R: Encoding<T>, I: Element + Into<i64>>(
        &mut self,
        tokens: &S::Slice<T>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
        rows: &mut Rows<R, S>,
    ) -> Result<Handle<S>> {
        let mut handle = self.begin("dispatch", |this| this.route::<R, I>(tokens, ids, weights))?;
        self.carry_out("dispatch", |backend, peers| {
            backend.dispatch::<T, R>(peers, &mut handle.routing, tokens, rows)
        })?;
        Ok(handle)
    }

    /// Dispatches other `tokens` the way that `handle` went. With [`Rows::weights`] applied, this
    /// is the backward pass of combine. It adds nothing to the load.
    pub fn dispatch_again<R: Encoding<T>>(
        &mut self,
        handle: &Handle<S>,
        tokens: &S::Slice<T>,
        rows: &mut Rows<R, S>,
    ) -> Result<()> {
        let mut retraced = self.begin("dispatch_again", |this| {
            let routing = this.spares.check(handle)?;
            this.check_len("tokens", tokens, routing.tokens, "tokens")?;
            let mut retraced = this.spares.take(routing.tokens);
            this.backend.reuse_routing(&this.peers, &mut retraced.routing, routing)?;
            this.peers.call =
                Call { count: routing.number, op: R::FP8.into(), ..CallKind::Dispatch.call() };
            Ok(retraced)
        })?;
        self.carry_out("dispatch_again", |backend, peers| {
            backend.dispatch::<T, R>(peers, &mut retraced.routing, tokens, rows)
        })
    }

    /// Brings `results` home. They are laid out as the rows of `handle` were, and each token's row
    /// of `output` becomes the weighted sum of its results, or zeros if it had no expert.
    pub fn combine(
        &mut self,
        handle: &Handle<S>,
        results: &S::Slice<T>,
        output: &mut S::Slice<T>,
    ) -> Result<()> {
        self.combine_as("combine", handle, results, output, true)
    }

    /// Like [`combine`](Self::combine), with every weight one. This is the backward pass of dispatch.
    pub fn combine_unweighted(
        &mut self,
        handle: &Handle<S>,
        results: &S::Slice<T>,
        output: &mut S::Slice<T>,
    ) -> Result<()> {
        self.combine_as("combine_unweighted", handle, results, output, false)
    }

    /// Waits for the calls that have been queued, and fails if one of them did. On the host, where
    /// none is queued, it only repeats an earlier failure.
    pub fn synchronize(&mut self) -> Result<()> {
        let waited = self.backend.synchronize();
        self.check_earlier()?;
        self.carry_out("synchronize", |_, _| waited)
    }

    /// Fails if an earlier call has, even after it returned.
    fn check_earlier(&mut self) -> Result<()> {
        if self.failure.is_none() {
            self.failure = self.backend.check().err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Checks a call's arguments. If they are wrong, the peers are told.
    pub(crate) fn begin<V>(
        &mut self,
        call: &str,
        check: impl FnOnce(&mut Self) -> Result<V>,
    ) -> Result<V> {
        self.check_earlier()?;
        let checked = match self.half_done {
            true => {
                Err(invalid("the call before was sent and never received; call `receive` on it"))
            }
            false => check(self),
        };
        checked.map_err(|error| {
            self.failure.insert(self.peers.group.communicator().reject(call, error)).clone()
        })
    }

    /// Does a part of a call that involves the peers. If it fails, so does the exchange.
    pub(crate) fn carry_out(
        &mut self,
        call: &str,
        work: impl FnOnce(&mut S::Backend, &mut Peers) -> Result<()>,
    ) -> Result<()> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut self.backend, &mut self.peers)));
        let outcome = outcome.unwrap_or_else(|panic| {
            // Another call would take its slots for free, while peers may still be reading them.
            let communicator = self.peers.group.communicator();
            let error = communicator.reject(call, Error::new(ErrorKind::Aborted, "it panicked"));
            self.failure = Some(communicator.check().err().unwrap_or(error));
            resume_unwind(panic)
        });
        outcome.map_err(|error| {
            self.peers.group.communicator().fail(error.clone());
            self.failure.insert(error.during(call)).clone()
        })
    }

    pub(crate) fn check_len(
        &self,
        argument: &str,
        values: &S::Slice<T>,
        count: usize,
        of: &str,
    ) -> Result<()> {
        let (len, hidden) = (S::len::<T>(values), self.peers.plan.layout.hidden);
        match len == count * hidden {
            true => self.backend.check_argument::<T>(argument, values),
            false => Err(invalid(format!(
                "`{argument}` has {len} values, but the handle has {count} {of} of {hidden}"
            ))),
        }
    }

    /// Checks the arguments of a dispatch, and chooses each pick's replica.
    pub(crate) fn route<R: Encoding<T>, I: Element + Into<i64>>(
        &mut self,
        tokens: &S::Slice<T>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
    ) -> Result<Handle<S>> {
        let ExchangePlan { layout: Layout { hidden, top_k, .. }, max_tokens: most, .. } =
            self.peers.plan;
        let len = S::len::<T>(tokens);
        let count = len / hidden;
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
        let lens = [("ids", S::len::<I>(ids)), ("weights", S::len::<f32>(weights))];
        if let Some((name, len)) = lens.into_iter().find(|&(_, len)| len != count * top_k) {
            return Err(invalid(format!(
                "`{name}` has {len} entries, but there are {count} tokens with top-{top_k}"
            )));
        }
        self.backend.check_argument::<T>("tokens", tokens)?;
        self.backend.check_argument::<I>("ids", ids)?;
        self.backend.check_argument::<f32>("weights", weights)?;
        let mut handle = self.spares.take(count);
        self.backend.route::<I>(&self.peers, &mut handle.routing, ids, weights)?;
        self.dispatches += 1;
        handle.routing.number = self.dispatches;
        self.peers.call = Call { op: R::FP8.into(), ..CallKind::Dispatch.call() };
        Ok(handle)
    }

    /// Checks the arguments that both halves of a combine have.
    pub(crate) fn check_results<'a>(
        &mut self,
        handle: &'a Handle<S>,
        results: &S::Slice<T>,
        weighted: bool,
    ) -> Result<&'a Routing<S>> {
        let routing = self.spares.check(handle)?;
        self.check_len("results", results, routing.rows, "rows")?;
        self.peers.call =
            Call { count: routing.number, op: (!weighted).into(), ..CallKind::Combine.call() };
        Ok(routing)
    }

    fn combine_as(
        &mut self,
        call: &str,
        handle: &Handle<S>,
        results: &S::Slice<T>,
        output: &mut S::Slice<T>,
        weighted: bool,
    ) -> Result<()> {
        let routing = self.begin(call, |this| {
            let routing = this.check_results(handle, results, weighted)?;
            this.check_len("output", output, routing.tokens, "tokens").map(|()| routing)
        })?;
        self.carry_out(call, |backend, peers| {
            peers.meet()?;
            backend.combine::<T>(peers, routing, results, output, weighted)
        })
    }
}

impl<T, S: Space> fmt::Debug for Exchange<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("group", &self.peers.group)
            .field("mode", &self.peers.plan.mode)
            .finish_non_exhaustive()
    }
}
