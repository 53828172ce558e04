//! The calls of an exchange, and the checks of their arguments.
//!
//! Every call has two steps: `begin` checks the arguments, and `execute` has the back end move the
//! data. An error in either is sent to the peers and kept, so that all later calls return it too.

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use tenon_collectives::ext::{CallKind, GroupExt, OperationExt};
use tenon_collectives::{Group, Operation};
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float, Fp8Format};
use tenon_engine::Call;
use tenon_transport_core::{Error, ErrorKind, Result};

use crate::error::invalid;
use crate::layout::Layout;
use crate::peers::Peers;
use crate::settings::ExchangePlan;
use crate::space::{Backend, HandlePool, Routing};
use crate::{Handle, Host, Mode, Rows, Settings, Space};

/// Dispatch and combine for tokens of type `T`. One exchange serves all the layers of one shape.
///
/// All ranks must make the same calls in the same order. If they do not, or if one passes a bad
/// argument or dies, the exchange fails on all of them with the first cause. The group that it was
/// made from lives on, unless a rank has died: then [shrink](Group::shrink) that, and make a new
/// exchange with a new [`Placement`](crate::Placement).
///
/// Besides its own errors, every call fails with `Mismatch` if a peer makes another call, with
/// `RankFailed` if a peer dies, with `Timeout` if a peer is too late, and with the first cause if
/// the exchange has already failed.
///
/// On a GPU's stream, a call returns once its work has been queued. A fault that the GPU finds
/// fails a later call, or [`synchronize`](Self::synchronize). Low-latency calls can be captured in
/// a CUDA graph once they have been made outside it. A call that cannot be captured fails with
/// `InvalidArgument`, and leaves the exchange and the capture as they were.
pub struct Exchange<T, S: Space = Host> {
    /// Dropped first, so that the peers hear of a panic before the back end stops its work.
    pub(crate) peers: Peers,
    pub(crate) backend: S::Backend,
    pub(crate) handles: HandlePool<S>,
    fp8_format: Fp8Format,
    /// The number of dispatches so far, by which handles are numbered.
    dispatches: u64,
    /// The number of calls so far, and whether the latest has yet to appear in the trace.
    calls: u64,
    is_untraced: bool,
    /// The first error, which every later call returns.
    failure: Option<Error>,
    /// Whether the first half of a call has been made, and its second half has not.
    pub(crate) awaits_receive: bool,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Float> Exchange<T> {
    /// Makes an exchange among the members of `group`, who must all call it with the same settings.
    /// It starts with the group's [timeout](Self::timeout), and its calls never match the group's.
    ///
    /// # Errors
    /// `InvalidArgument` if a setting is out of range, the placement does not fit the group, or
    /// there is no memory for its rings. `Mismatch` if the ranks' settings differ. Also if `group`
    /// fails.
    pub fn new(group: &mut Group, settings: Settings) -> Result<Self> {
        Self::on(group, settings, &Host)
    }

    /// Returns one number for each row of `handle`, unchanged, to the rank that the row came from.
    /// `output` is laid out as the weights of the dispatch were, and gets zero for an id of -1.
    /// This takes the gradient of [`Rows::weights`] back to the router.
    ///
    /// # Errors
    /// `InvalidArgument` if `handle` is from another exchange, or a slice has the wrong length.
    /// Also if [the exchange fails](Exchange).
    pub fn combine_scalars(
        &mut self,
        handle: &Handle,
        scalars: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        let routing = self.begin("combine_scalars", |this| {
            let routing = this.handles.check(handle)?;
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
            this.set_call(Call { count: routing.number, op: 2, ..CallKind::Combine.call() });
            Ok(routing)
        })?;
        self.execute("combine_scalars", |backend, peers| {
            backend.combine_scalars(peers, routing, scalars, output)
        })
    }
}

impl<T: Float, S: Space> Exchange<T, S> {
    /// Like [`new`](Exchange::new), for tokens in the memory of `space`, such as a GPU's stream.
    ///
    /// # Errors
    /// As for [`new`](Exchange::new), and if `space` cannot reach every peer.
    pub fn on(group: &mut Group, settings: Settings, space: &S) -> Result<Self> {
        space.check_can_wait("making an exchange")?;
        let exchange = Self::open(duplicate(group)?, &settings, space);
        // Without a barrier, a fast rank's bad first call could fail a slow rank's `new`. The
        // barrier is on the caller's group, because that bad call would fail the exchange's own.
        let all_opened = await_all_opened(group);
        exchange.and_then(|exchange| all_opened.map(|()| exchange))
    }

    fn open(mut group: Group, settings: &Settings, space: &S) -> Result<Self> {
        let plan = settings.plan(size_of::<T>(), S::Backend::RING_LIMITS, &group);
        let plan = plan.map_err(|error| group.communicator().reject("Exchange::new", error))?;
        let on_host = TypeId::of::<S>() == TypeId::of::<Host>();
        let fp8_format = settings.agree(T::DTYPE, on_host, space.preferred_fp8(), &mut group)?;
        let handles = HandlePool::new(group.communicator().share()?);
        let (communicator, timeout) = (group.communicator().share()?, group.timeout());
        let peers =
            Peers { communicator, plan: Arc::new(plan), call: CallKind::Exchange.call(), timeout };
        let backend = S::Backend::open::<T>(space, group, &peers)
            .inspect_err(|error| peers.communicator.fail(error.clone()))?;
        Ok(Self {
            backend,
            peers,
            handles,
            fp8_format,
            dispatches: 0,
            calls: 0,
            is_untraced: false,
            failure: None,
            awaits_receive: false,
            element: PhantomData,
        })
    }

    /// The mode that the exchange runs in.
    pub fn mode(&self) -> Mode {
        self.peers.plan.mode
    }

    /// The variant of FP8 that suits all the ranks, and that a layer dispatches in: FNUZ if every
    /// rank is on an AMD gfx942, and otherwise e4m3. The type of its `rows` chooses for a
    /// [`dispatch`](Self::dispatch).
    pub fn fp8_format(&self) -> Fp8Format {
        self.fp8_format
    }

    /// The longest that a call waits for a peer.
    pub fn timeout(&self) -> Duration {
        self.peers.timeout
    }

    /// Changes the timeout of this rank's later calls. On a GPU it also applies to the calls that are
    /// queued, and to those in graphs.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.peers.timeout = timeout;
        if self.failure.is_none() {
            // A failure is kept for the next call.
            let _ = self.execute("set_timeout", |backend, peers| backend.update_timeout(peers));
        }
    }

    /// The stream on which calls are queued, or [`Host`].
    pub fn stream(&self) -> &S {
        self.backend.space()
    }

    /// Queues later calls on another `stream` of the same GPU, within its cap on multiprocessors.
    /// It does not wait, and may be called during a capture. On the host it does nothing.
    ///
    /// The new stream waits for the work that the old one has now, unless only one of them is being
    /// captured. Ordering the replays of a graph with the exchange's other calls is up to the
    /// caller.
    ///
    /// # Errors
    /// `InvalidArgument` if `stream` is on another GPU. The exchange then keeps its stream.
    pub fn set_stream(&mut self, stream: &S) -> Result<()> {
        self.backend.set_space(stream)
    }

    /// The ids of this rank's experts, in the order of their rows.
    pub fn local_experts(&self) -> &[u32] {
        &self.peers.plan.local_experts
    }

    /// For each expert id, the rows that dispatches have brought to this rank. Their sum over the
    /// ranks is what [`Placement::balanced`](crate::Placement::balanced) takes.
    pub fn load(&self) -> &S::Slice<u64> {
        self.backend.load()
    }

    /// Sets the load to zero.
    pub fn reset_load(&mut self) {
        // A failure is kept for the next call.
        let _ = self.execute("reset_load", |backend, _| backend.reset_load());
    }

    /// Sends each of `tokens` to its experts, and fills `rows` with the tokens for this rank's.
    ///
    /// `ids` and `weights` have top-k entries for each token. An id of -1 means no expert, and an
    /// expert that a token names twice gets two rows.
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths do not fit together, there are more than `max_tokens`
    /// tokens, an id is out of range, or there is no memory for the rows. Also if [the exchange
    /// fails](Exchange).
    pub fn dispatch<R: Encoding<T>, I: Element + Into<i64>>(
        &mut self,
        tokens: &S::Slice<T>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
        rows: &mut Rows<R, S>,
    ) -> Result<Handle<S>> {
        self.admit_dispatch("dispatch", rows)?;
        let mut handle = self.begin("dispatch", |this| this.route::<R, I>(tokens, ids, weights))?;
        self.execute("dispatch", |backend, peers| {
            backend.dispatch::<T, R>(peers, handle.routing_mut(), tokens, rows)
        })?;
        Ok(handle)
    }

    /// Dispatches other `tokens` with the routing in `handle`. With [`Rows::weights`] applied, this
    /// is the backward pass of combine. It adds nothing to the load.
    ///
    /// # Errors
    /// `InvalidArgument` if `handle` is from another exchange, `tokens` has the wrong length, or
    /// there is no memory for the rows. Also if [the exchange fails](Exchange).
    pub fn dispatch_again<R: Encoding<T>>(
        &mut self,
        handle: &Handle<S>,
        tokens: &S::Slice<T>,
        rows: &mut Rows<R, S>,
    ) -> Result<()> {
        self.admit_dispatch("dispatch_again", rows)?;
        let mut replayed = self.begin("dispatch_again", |this| {
            let routing = this.handles.check(handle)?;
            this.check_len("tokens", tokens, routing.tokens, "tokens")?;
            let mut replayed = this.handles.take(routing.tokens, &this.backend);
            this.backend.reuse_routing(&this.peers, replayed.routing_mut(), routing)?;
            this.set_dispatch(R::FORMAT, routing.number)?;
            Ok(replayed)
        })?;
        self.execute("dispatch_again", |backend, peers| {
            backend.dispatch::<T, R>(peers, replayed.routing_mut(), tokens, rows)
        })
    }

    /// Returns the experts' `results` to the ranks that their tokens came from. They are laid out
    /// as the rows of `handle` were. Each token's row of `output` becomes the weighted sum of its
    /// results, or zeros if it had no expert.
    ///
    /// # Errors
    /// `InvalidArgument` if `handle` is from another exchange, or a slice has the wrong length.
    /// Also if [the exchange fails](Exchange).
    pub fn combine(
        &mut self,
        handle: &Handle<S>,
        results: &S::Slice<T>,
        output: &mut S::Slice<T>,
    ) -> Result<()> {
        self.combine_as("combine", handle, results, output, true)
    }

    /// Like [`combine`](Self::combine), with every weight one. This is the backward pass of
    /// dispatch.
    ///
    /// # Errors
    /// As for [`combine`](Self::combine).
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
    ///
    /// # Errors
    /// The first cause, if the exchange has failed. `InvalidArgument` during a capture.
    pub fn synchronize(&mut self) -> Result<()> {
        self.stream().check_can_wait("`synchronize`")?;
        let waited = self.backend.synchronize();
        self.check()?;
        self.execute_untraced("synchronize", |_, _| waited)
    }

    /// Fails if an earlier call has failed, which on a GPU can happen after the call has returned,
    /// or in the replay of a graph. It does not wait.
    ///
    /// # Errors
    /// The first cause, if the exchange has failed.
    pub fn check(&mut self) -> Result<()> {
        if self.failure.is_none() {
            self.failure = self.backend.check().err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Refuses a call that a capture in progress cannot hold. Nothing of it has run, so the
    /// exchange does not fail.
    pub(crate) fn admit(&self, call: &str) -> Result<()> {
        self.backend.admit(&self.peers.plan).map_err(|error| error.during(call))
    }

    /// Like [`admit`](Self::admit), for a call that fills `rows`.
    pub(crate) fn admit_dispatch<R: Encoding<T>>(
        &self,
        call: &str,
        rows: &Rows<R, S>,
    ) -> Result<()> {
        self.admit(call)?;
        self.backend.admit_rows(&self.peers.plan, rows, R::FP8).map_err(|error| error.during(call))
    }

    /// Checks a call's arguments with `check`. A bad argument fails the exchange on all ranks.
    pub(crate) fn begin<V>(
        &mut self,
        call: &str,
        check: impl FnOnce(&mut Self) -> Result<V>,
    ) -> Result<V> {
        self.check()?;
        let checked = match self.awaits_receive {
            true => {
                Err(invalid("the call before was sent and never received; call `receive` on it"))
            }
            false => check(self),
        };
        checked.map_err(|error| {
            self.failure.insert(self.peers.communicator.reject(call, error)).clone()
        })
    }

    fn set_call(&mut self, call: Call) {
        (self.peers.call, self.calls, self.is_untraced) = (call, self.calls + 1, true);
    }

    /// Starts a dispatch, with the handle of the dispatch numbered `earlier` unless that is zero.
    /// The call names its variant of FP8, so ranks that differ in that get a `Mismatch`.
    fn set_dispatch(&mut self, fp8: Option<Fp8Format>, earlier: u64) -> Result<()> {
        fp8.map_or(Ok(()), |format| self.backend.check_fp8(format))?;
        let op = fp8.map_or(0, |format| 1 + format as u8);
        self.set_call(Call { count: earlier, op, ..CallKind::Dispatch.call() });
        Ok(())
    }

    /// Does a part of a call that involves the peers. If it fails, so does the exchange.
    pub(crate) fn execute<V>(
        &mut self,
        call: &str,
        work: impl FnOnce(&mut S::Backend, &Peers) -> Result<V>,
    ) -> Result<V> {
        // A rank arrives with the first part of its call. In throughput mode that makes a collective,
        // which shows the arrival under a number of its own.
        let is_arrival = take(&mut self.is_untraced) && self.peers.plan.mode == Mode::LowLatency;
        let span = self.peers.communicator.trace(self.peers.call, is_arrival.then_some(self.calls));
        let outcome = self.execute_untraced(call, work);
        span.end(outcome.is_ok());
        outcome
    }

    /// Like [`execute`](Self::execute), for a part that only asks how a call stands.
    pub(crate) fn execute_untraced<V>(
        &mut self,
        call: &str,
        work: impl FnOnce(&mut S::Backend, &Peers) -> Result<V>,
    ) -> Result<V> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut self.backend, &self.peers)));
        let outcome = outcome.unwrap_or_else(|panic| {
            // The rings are in an unknown state: another call could overwrite slots that peers are
            // still reading.
            self.failure = Some(fail_after_panic(&self.peers, call));
            resume_unwind(panic)
        });
        outcome.map_err(|error| {
            self.peers.communicator.fail(error.clone());
            self.failure.insert(self.peers.attribute(call, error)).clone()
        })
    }

    /// Checks that `values` is `count` whole rows, in memory that the back end can use.
    pub(crate) fn check_len(
        &self,
        argument: &str,
        values: &S::Slice<T>,
        count: usize,
        of: &str,
    ) -> Result<()> {
        check_rows(&self.peers.plan, argument, S::len::<T>(values), count, of)?;
        self.backend.check_argument::<T>(argument, values)
    }

    /// Checks the arguments of a dispatch, and chooses each pick's replica.
    pub(crate) fn route<R: Encoding<T>, I: Element + Into<i64>>(
        &mut self,
        tokens: &S::Slice<T>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
    ) -> Result<Handle<S>> {
        let lens = [S::len::<T>(tokens), S::len::<I>(ids), S::len::<f32>(weights)];
        let count = count_tokens(&self.peers.plan, lens)?;
        self.backend.check_argument::<T>("tokens", tokens)?;
        self.backend.check_argument::<I>("ids", ids)?;
        self.backend.check_argument::<f32>("weights", weights)?;
        let mut handle = self.handles.take(count, &self.backend);
        self.backend.route::<I>(&self.peers, handle.routing_mut(), ids, weights)?;
        self.dispatches += 1;
        handle.routing_mut().number = self.dispatches;
        self.set_dispatch(R::FORMAT, 0)?;
        Ok(handle)
    }

    /// Checks the arguments that both halves of a combine have.
    pub(crate) fn check_results<'a>(
        &mut self,
        handle: &'a Handle<S>,
        results: &S::Slice<T>,
        weighted: bool,
    ) -> Result<&'a Arc<Routing<S>>> {
        let routing = self.handles.check(handle)?;
        self.check_len("results", results, routing.rows, "rows")?;
        self.set_call(Call {
            count: routing.number,
            op: (!weighted).into(),
            ..CallKind::Combine.call()
        });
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
        self.admit(call)?;
        let routing = self.begin(call, |this| {
            let routing = this.check_results(handle, results, weighted)?;
            this.check_len("output", output, routing.tokens, "tokens").map(|()| routing)
        })?;
        self.execute(call, |backend, peers| {
            backend.combine::<T>(peers, routing, results, output, weighted)
        })
    }
}

// These functions are not methods, so that they are compiled once and not for every element type.

/// The first step in making an exchange: its own group.
pub(crate) fn duplicate(group: &mut Group) -> Result<Group> {
    group.duplicate().map_err(|error| error.during("Exchange::new"))
}

/// The last step in making an exchange: a barrier on the `group` that it is made from.
pub(crate) fn await_all_opened(group: &mut Group) -> Result<()> {
    group.run(Operation::barrier().described_as(CallKind::Exchange.call())).map(drop)
}

/// Checks the lengths of a dispatch's tokens, ids and weights, and returns the number of tokens.
fn count_tokens(plan: &ExchangePlan, [len, ids, weights]: [usize; 3]) -> Result<usize> {
    let ExchangePlan { layout: Layout { hidden, top_k, .. }, max_tokens: most, .. } = *plan;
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
    let lens = [("ids", ids), ("weights", weights)];
    if let Some((name, len)) = lens.into_iter().find(|&(_, len)| len != count * top_k) {
        return Err(invalid(format!(
            "`{name}` has {len} entries, but there are {count} tokens with top-{top_k}"
        )));
    }
    Ok(count)
}

/// Checks that the `len` values of `argument` are `count` rows, which the message calls `of`.
fn check_rows(
    plan: &ExchangePlan,
    argument: &str,
    len: usize,
    count: usize,
    of: &str,
) -> Result<()> {
    let hidden = plan.layout.hidden;
    if len == count * hidden {
        return Ok(());
    }
    Err(invalid(format!(
        "`{argument}` has {len} values, but the handle has {count} {of} of {hidden}"
    )))
}

/// Tells the peers that `call` panicked, and returns the error that later calls should return.
#[cold]
fn fail_after_panic(peers: &Peers, call: &str) -> Error {
    let communicator = &peers.communicator;
    let error = communicator.reject(call, Error::new(ErrorKind::Aborted, "it panicked"));
    communicator.check().err().unwrap_or(error)
}

impl<T, S: Space> fmt::Debug for Exchange<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("group", &self.peers.communicator)
            .field("mode", &self.peers.plan.mode)
            .finish_non_exhaustive()
    }
}
