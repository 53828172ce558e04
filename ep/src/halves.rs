//! Low-latency calls in two halves, so that a rank can compute while its data is in flight.
//!
//! A first half never waits for a peer. It copies what the second half will need of this rank's
//! own tokens or results, so the caller may reuse its buffers at once.

use std::marker::PhantomData;

use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float};
use tenon_transport_core::Result;

use crate::error::invalid;
use crate::space::Backend;
use crate::{Exchange, Handle, Host, Mode, Rows, Space};

/// A dispatch that has been sent. If it is not received, the exchange's next call fails.
#[derive(Debug)]
#[must_use = "call `receive`"]
pub struct Dispatching<'a, T, R, S: Space = Host> {
    pub(crate) exchange: &'a mut Exchange<T, S>,
    pub(crate) handle: Handle<S>,
    pub(crate) encoding: PhantomData<R>,
}

/// A combine that has been sent. If it is not received, the exchange's next call fails.
#[derive(Debug)]
#[must_use = "call `receive`"]
pub struct Combining<'a, T, S: Space = Host> {
    pub(crate) exchange: &'a mut Exchange<T, S>,
    pub(crate) handle: &'a Handle<S>,
}

impl<T: Float, S: Space> Exchange<T, S> {
    /// The first half of [`dispatch`](Self::dispatch), in low-latency mode. To have two calls in
    /// flight, make two exchanges.
    ///
    /// ```
    /// # use tenon::ep::{Exchange, Rows};
    /// # fn shared_expert(_: &[f32]) {}
    /// # fn example(exchange: &mut Exchange<f32>, tokens: &[f32], ids: &[i32], weights: &[f32]) -> tenon::Result<()> {
    /// let mut rows = Rows::<f32>::new();
    /// let sent = exchange.send_dispatch(tokens, ids, weights)?;
    /// shared_expert(tokens);
    /// let handle = sent.receive(&mut rows)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`dispatch`](Self::dispatch), and `InvalidArgument` in throughput mode.
    pub fn send_dispatch<R: Encoding<T>, I: Element + Into<i64>>(
        &mut self,
        tokens: &S::Slice<T>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
    ) -> Result<Dispatching<'_, T, R, S>> {
        self.admit("send_dispatch")?;
        let mut handle = self.begin("send_dispatch", |this| {
            this.require_low_latency()?;
            this.route::<R, I>(tokens, ids, weights)
        })?;
        self.execute("send_dispatch", |backend, peers| {
            backend.send_dispatch::<T, R>(peers, &mut handle.routing, tokens)
        })?;
        self.awaits_receive = true;
        Ok(Dispatching { exchange: self, handle, encoding: PhantomData })
    }

    /// The first half of [`combine`](Self::combine), in low-latency mode.
    ///
    /// # Errors
    /// As for [`combine`](Self::combine), and `InvalidArgument` in throughput mode.
    pub fn send_combine<'a>(
        &'a mut self,
        handle: &'a Handle<S>,
        results: &S::Slice<T>,
    ) -> Result<Combining<'a, T, S>> {
        self.admit("send_combine")?;
        let routing = self.begin("send_combine", |this| {
            this.require_low_latency()?;
            this.check_results(handle, results, true)
        })?;
        self.execute("send_combine", |backend, peers| {
            backend.send_combine::<T>(peers, routing, results)
        })?;
        self.awaits_receive = true;
        Ok(Combining { exchange: self, handle })
    }

    fn require_low_latency(&self) -> Result<()> {
        match self.mode() {
            Mode::LowLatency => Ok(()),
            mode => Err(invalid(format!(
                "{mode} mode has no halves; use low-latency mode, or the whole call"
            ))),
        }
    }
}

impl<T: Float, R: Encoding<T>, S: Space> Dispatching<'_, T, R, S> {
    /// Waits for the other ranks' tokens, and fills `rows`.
    ///
    /// # Errors
    /// `InvalidArgument` if there is no memory for the rows. Also if
    /// [the exchange fails](Exchange). If `rows` would have to grow during the capture of a graph,
    /// the dispatch is completed without them, and the exchange lives on.
    pub fn receive(self, rows: &mut Rows<R, S>) -> Result<Handle<S>> {
        let Self { exchange, mut handle, .. } = self;
        exchange.awaits_receive = false;
        if let Err(refusal) = exchange.admit_dispatch("dispatch", rows) {
            let routing = &handle.routing;
            exchange
                .execute("dispatch", |backend, peers| backend.discard_dispatch(peers, routing))?;
            return Err(refusal);
        }
        exchange.execute("dispatch", |backend, peers| {
            backend.receive_dispatch::<T, R>(peers, &mut handle.routing, rows)
        })?;
        Ok(handle)
    }
}

impl<T: Float, S: Space> Combining<'_, T, S> {
    /// Waits for the other ranks' results, and writes each token's sum to `output`.
    ///
    /// # Errors
    /// `InvalidArgument` if `output` has the wrong length. Also if [the exchange fails](Exchange).
    pub fn receive(self, output: &mut S::Slice<T>) -> Result<()> {
        let (exchange, routing) = (self.exchange, &self.handle.routing);
        exchange.awaits_receive = false;
        exchange
            .begin("combine", |this| this.check_len("output", output, routing.tokens, "tokens"))?;
        exchange.execute("combine", |backend, peers| {
            backend.receive_combine::<T>(peers, routing, output)
        })
    }
}
