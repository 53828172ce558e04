//! Low-latency calls in two halves, so that a rank can compute while its letters travel.
//!
//! A first half never waits for a peer. It keeps what the second will need of this rank's own
//! tokens or results, so the caller has its memory back at once.

use std::marker::PhantomData;

use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float};
use tenon_transport_core::Result;

use super::space::Courier;
use super::{Exchange, Handle, Host, Mode, Rows, Space};
use crate::group::invalid;

/// A dispatch that has been sent. If it is not received, the exchange's next call fails.
#[derive(Debug)]
#[must_use = "call `receive`"]
pub struct Dispatching<'a, T, R, S: Space = Host> {
    exchange: &'a mut Exchange<T, S>,
    handle: Handle<S>,
    encoding: PhantomData<R>,
}

/// A combine that has been sent. If it is not received, the exchange's next call fails.
#[derive(Debug)]
#[must_use = "call `receive`"]
pub struct Combining<'a, T, S: Space = Host> {
    exchange: &'a mut Exchange<T, S>,
    handle: &'a Handle<S>,
}

impl<T: Float, S: Space> Exchange<T, S> {
    /// The first half of [`dispatch`](Self::dispatch), in low-latency mode. To have two calls in
    /// flight, make two exchanges.
    ///
    /// ```
    /// # use tenon_collectives::ep::{Exchange, Rows};
    /// # fn shared_expert(_: &[f32]) {}
    /// # fn example(exchange: &mut Exchange<f32>, tokens: &[f32], ids: &[i32], weights: &[f32]) -> tenon_transport_core::Result<()> {
    /// let mut rows = Rows::<f32>::new();
    /// let sent = exchange.send_dispatch(tokens, ids, weights)?;
    /// shared_expert(tokens);
    /// let handle = sent.receive(&mut rows)?;
    /// # Ok(()) }
    /// ```
    pub fn send_dispatch<R: Encoding<T>, I: Element + Into<i64>>(
        &mut self,
        tokens: &S::Slice<T>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
    ) -> Result<Dispatching<'_, T, R, S>> {
        let mut handle = self.begin("send_dispatch", |this| {
            this.require_halves()?;
            this.route::<R, I>(tokens, ids, weights)
        })?;
        self.carry_out("send_dispatch", |courier, team| {
            courier.send_tokens::<T, R>(team, &mut handle.routing, tokens)
        })?;
        self.half_done = true;
        Ok(Dispatching { exchange: self, handle, encoding: PhantomData })
    }

    /// The first half of [`combine`](Self::combine), in low-latency mode.
    pub fn send_combine<'a>(
        &'a mut self,
        handle: &'a Handle<S>,
        results: &S::Slice<T>,
    ) -> Result<Combining<'a, T, S>> {
        let routing = self.begin("send_combine", |this| {
            this.require_halves()?;
            this.check_results(handle, results, true)
        })?;
        self.carry_out("send_combine", |courier, team| {
            courier.send_results::<T>(team, routing, results)
        })?;
        self.half_done = true;
        Ok(Combining { exchange: self, handle })
    }

    fn require_halves(&self) -> Result<()> {
        match self.mode() {
            Mode::LowLatency => Ok(()),
            mode => Err(invalid(format!(
                "{mode} mode has no halves; use low-latency mode, or the whole call"
            ))),
        }
    }
}

/// For the bindings of other languages, whose objects cannot borrow an exchange between two calls.
#[doc(hidden)]
impl<T: Float> Exchange<T> {
    /// Takes up the dispatch that was [suspended](Dispatching::suspend), with the same `R`.
    pub fn resume_dispatch<R>(&mut self, handle: Handle) -> Result<Dispatching<'_, T, R>> {
        self.resume("dispatch")?;
        Ok(Dispatching { exchange: self, handle, encoding: PhantomData })
    }

    /// Takes up the combine of `handle` whose [`Combining`] was dropped.
    pub fn resume_combine<'a>(&'a mut self, handle: &'a Handle) -> Result<Combining<'a, T>> {
        self.resume("combine")?;
        Ok(Combining { exchange: self, handle })
    }

    /// Fails unless a first half is in flight. A call between the halves has failed the exchange.
    fn resume(&mut self, call: &str) -> Result<()> {
        let was_sent = std::mem::take(&mut self.half_done);
        self.begin(call, |this| {
            this.half_done = was_sent;
            if was_sent { Ok(()) } else { Err(invalid("nothing has been sent to `receive`")) }
        })
    }
}

impl<T, R> Dispatching<'_, T, R> {
    /// Ends the borrow of the exchange, until [`Exchange::resume_dispatch`] is given the result.
    #[doc(hidden)]
    pub fn suspend(self) -> Handle {
        self.handle
    }
}

impl<T: Float, R: Encoding<T>, S: Space> Dispatching<'_, T, R, S> {
    /// Waits for the other ranks' tokens, and fills `rows`.
    pub fn receive(self, rows: &mut Rows<R, S>) -> Result<Handle<S>> {
        let Self { exchange, mut handle, .. } = self;
        exchange.half_done = false;
        exchange.carry_out("dispatch", |courier, team| {
            courier.receive_tokens::<T, R>(team, &mut handle.routing, rows)
        })?;
        Ok(handle)
    }
}

impl<T: Float, S: Space> Combining<'_, T, S> {
    /// Waits for the other ranks' results, and writes each token's sum to `output`.
    pub fn receive(self, output: &mut S::Slice<T>) -> Result<()> {
        let (exchange, routing) = (self.exchange, &self.handle.routing);
        exchange.half_done = false;
        exchange
            .begin("combine", |this| this.check_len("output", output, routing.tokens, "tokens"))?;
        exchange.carry_out("combine", |courier, team| {
            courier.receive_results::<T>(team, routing, output)
        })
    }
}
