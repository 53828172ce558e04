//! The host's back end: it routes each call's picks, and decides which thread runs the call's
//! [`Schedule`].
//!
//! That is the caller's thread, except for halves in throughput mode. Such a call needs this rank's
//! attention in every round, so a [`Background`] thread makes all of it, on [`Copies`].
//!
//! The generic methods only erase their types, so that the work is compiled here and not in every
//! caller.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tenon_collectives::Group;
use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{DType, Element, Float};
use tenon_engine::Pending;
use tenon_transport_core::Result;

use super::background::Background;
use super::copies::Copies;
use super::dispatch::Input;
use super::footprint;
use super::routes::{Route, RouteTable};
use super::schedule::Schedule;
use crate::layout::Pick;
use crate::memory::{reserve, zeros};
use crate::peers::{Peers, unknown_expert};
use crate::settings::{ExchangePlan, RingLimits};
use crate::space::{Backend, Routing, Usage};
use crate::{Host, Mode, Rows};

/// The back end for [`Host`]. Each whole call is complete when it returns.
pub struct HostBackend {
    /// The thread of the call in flight. It is dropped first, and so has ended before the rings close.
    background: Option<Background>,
    /// The locks are never contended: while that thread runs, the exchange refuses other calls.
    schedule: Arc<Mutex<Schedule>>,
    copies: Arc<Mutex<Copies>>,
    load: Vec<u64>,
}

impl Backend<Host> for HostBackend {
    const RING_LIMITS: RingLimits =
        RingLimits { chunk_bytes: 256 << 10, window_bytes: 256 << 20, maps_neighbours: true };

    fn footprint(plan: &ExchangePlan, group: &Group) -> Result<Usage> {
        footprint::usage(plan, group)
    }

    fn open<T: Float>(_: &Host, group: Group, peers: &Peers) -> Result<Self> {
        let load = zeros(peers.plan.replicas.experts());
        let load = load.map_err(|error| peers.communicator.reject("Exchange::new", error))?;
        let schedule = Arc::new(Schedule::open(group, peers)?.into());
        Ok(Self { background: None, schedule, copies: Arc::default(), load })
    }

    fn space(&self) -> &Host {
        &Host
    }

    fn set_space(&mut self, _: &Host) -> Result<()> {
        Ok(())
    }

    fn check_argument<E: Pod>(&self, _: &str, _: &[E]) -> Result<()> {
        Ok(())
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn load(&self) -> &[u64] {
        &self.load
    }

    fn reset_load(&mut self) -> Result<()> {
        self.load.fill(0);
        Ok(())
    }

    fn route<I: Element + Into<i64>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        ids: &[I],
        weights: &[f32],
    ) -> Result<()> {
        let ExchangePlan { layout, paths, replicas, .. } = &*peers.plan;
        let routes = start(&peers.plan, routing)?;
        for (index, (id, &weight)) in ids.iter().map(|&id| id.into()).zip(weights).enumerate() {
            let token = index / layout.top_k;
            let pick = match usize::try_from(id).ok().and_then(|id| replicas.of(id)) {
                Some(replicas) => Pick { weight, ..replicas[(token + paths.me) % replicas.len()] },
                None if id == -1 => Pick { rank: 0, local_expert: Pick::NO_EXPERT, weight: 0.0 },
                None => return Err(unknown_expert(token, id, replicas.experts())),
            };
            routes.push(Route { pick, row: 0 });
        }
        Ok(())
    }

    fn reuse_routing(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        earlier: &Routing,
    ) -> Result<()> {
        start(&peers.plan, routing)?.extend(&earlier.metadata[peers.plan.paths.me].routes);
        Ok(())
    }

    fn dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        tokens: &[T],
        rows: &mut Rows<R>,
    ) -> Result<()> {
        lock(&self.schedule).dispatch(peers, routing, Input::new::<T, R>(tokens), rows)?;
        self.add_load(&peers.plan, routing, rows.counts());
        Ok(())
    }

    fn send_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        tokens: &[T],
    ) -> Result<()> {
        let input = Input::new::<T, R>(tokens);
        if peers.plan.mode == Mode::LowLatency {
            return lock(&self.schedule).send_dispatch(peers, routing, input);
        }
        lock(&self.copies).keep_dispatch::<R>(&peers.plan, routing, input.bytes)?;
        self.start_dispatch(peers, input.at(&[]))
    }

    fn poll(
        &mut self,
        peers: &Peers,
        wait: &mut Option<Pending>,
        waker: Option<&Waker>,
    ) -> Result<bool> {
        match &self.background {
            Some(background) => background.poll(waker),
            None => lock(&self.schedule).poll(peers, wait, waker),
        }
    }

    fn receive_dispatch<T: Float, R: Encoding<T>>(
        &mut self,
        peers: &Peers,
        routing: &mut Routing,
        rows: &mut Rows<R>,
    ) -> Result<()> {
        match self.background.take() {
            Some(background) => {
                background.finish()?;
                lock(&self.copies).take_dispatch(routing, rows);
            }
            None => lock(&self.schedule).receive_dispatch(peers, routing, R::FP8, rows)?,
        }
        self.add_load(&peers.plan, routing, rows.counts());
        Ok(())
    }

    fn combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        results: &[T],
        output: &mut [T],
        weighted: bool,
    ) -> Result<()> {
        let (results, output) = (cast_slice(results), cast_slice_mut(output));
        lock(&self.schedule).combine(peers, T::DTYPE, routing, (results, output), weighted)
    }

    fn send_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Arc<Routing>,
        results: &[T],
    ) -> Result<()> {
        let results = cast_slice(results);
        if peers.plan.mode == Mode::LowLatency {
            return lock(&self.schedule).send_combine(peers, T::DTYPE, routing, results);
        }
        lock(&self.copies).keep_combine(&peers.plan, routing, results)?;
        self.start_combine(peers, T::DTYPE, routing.clone())
    }

    fn receive_combine<T: Float>(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        output: &mut [T],
    ) -> Result<()> {
        let output = cast_slice_mut(output);
        match self.background.take() {
            Some(background) => {
                background.finish().map(|()| lock(&self.copies).take_combine(output))
            }
            None => lock(&self.schedule).receive_combine(peers, T::DTYPE, routing, output),
        }
    }
}

impl HostBackend {
    /// Carries out a combine of scalars.
    pub(crate) fn combine_scalars(
        &mut self,
        peers: &Peers,
        routing: &Routing,
        scalars: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        lock(&self.schedule).combine_scalars(peers, routing, scalars, output)
    }

    /// Has a thread dispatch the copied tokens, which are of the same `kind` as these.
    fn start_dispatch(&mut self, peers: &Peers, kind: Input<'static>) -> Result<()> {
        self.start(peers, move |schedule, copies, peers| {
            let (routing, tokens, rows) = copies.for_dispatch();
            schedule.dispatch(peers, routing, kind.at(tokens), rows)
        })
    }

    /// Has a thread combine the copied results.
    fn start_combine(&mut self, peers: &Peers, dtype: DType, routing: Arc<Routing>) -> Result<()> {
        self.start(peers, move |schedule, copies, peers| {
            schedule.combine(peers, dtype, &routing, copies.for_combine(), true)
        })
    }

    fn start(
        &mut self,
        peers: &Peers,
        call: impl FnOnce(&mut Schedule, &mut Copies, &Peers) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (schedule, copies) = (self.schedule.clone(), self.copies.clone());
        let call = move |peers: &Peers| call(&mut lock(&schedule), &mut lock(&copies), peers);
        self.background = Some(Background::start(peers, Box::new(call))?);
        Ok(())
    }

    /// Adds each local expert's `counts` to the load, unless the routing has been counted before.
    fn add_load(&mut self, plan: &ExchangePlan, routing: &Routing, counts: &[u32]) {
        if routing.is_new() {
            for (&expert, &count) in plan.local_experts.iter().zip(counts) {
                self.load[expert as usize] += u64::from(count);
            }
        }
    }
}

impl fmt::Debug for HostBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBackend").finish_non_exhaustive()
    }
}

/// A panic under the lock fails the exchange, so nothing reads what it left half done.
fn lock<V>(mutex: &Mutex<V>) -> MutexGuard<'_, V> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Empties `routing`, cuts this rank's own tokens into rounds, and returns the list for their
/// routes, with room for them all.
fn start<'a>(plan: &ExchangePlan, routing: &'a mut Routing) -> Result<&'a mut Vec<Route>> {
    let ExchangePlan { layout, paths, .. } = plan;
    let missing = paths.size() - routing.metadata.len();
    reserve(&mut routing.metadata, missing, paths.size())?;
    routing.metadata.resize_with(paths.size(), RouteTable::default);
    for RouteTable { routes, ends } in &mut routing.metadata {
        routes.clear();
        ends.clear();
    }
    let own = &mut routing.metadata[paths.me];
    let firsts = (0..routing.tokens).step_by(layout.chunk);
    own.reserve(plan, routing.tokens * layout.top_k, firsts.len())?;
    own.ends.extend(firsts.skip(1).map(|token| token * layout.top_k));
    Ok(&mut own.routes)
}
