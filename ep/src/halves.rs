//! Calls in two halves, so that a rank can compute while its data is in flight.
//!
//! A first half never waits for a peer. It copies what the second half will need of this rank's
//! own tokens or results, so the caller may reuse its buffers at once.
//!
//! An exchange has at most one call in flight, and a half cannot be cloned. So a half that its own
//! exchange is given, while that has not failed, is the call in flight.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Poll;

use tenon_cpu_kernels::rows::Encoding;
use tenon_cpu_kernels::{Element, Float};
use tenon_transport_core::Result;

use crate::space::{Backend, Origin, Routing};
use crate::{Exchange, Handle, Host, Rows, Space};

/// A dispatch that has been sent. If it is not received, the exchange's next call fails.
#[derive(Debug)]
#[must_use = "call `receive`"]
pub struct Dispatching<'a, T, R, S: Space = Host> {
    exchange: &'a mut Exchange<T, S>,
    sent: DetachedDispatch<T, R, S>,
}

/// A combine that has been sent. If it is not received, the exchange's next call fails.
#[derive(Debug)]
#[must_use = "call `receive`"]
pub struct Combining<'a, T, S: Space = Host> {
    exchange: &'a mut Exchange<T, S>,
    sent: DetachedCombine<T, S>,
}

/// A [`Dispatching`] that borrows nothing, and so can be kept in a struct beside its exchange.
///
/// Its methods take that exchange. Given another, they fail both with `InvalidArgument`.
///
/// ```
/// use tenon::ep::{DetachedDispatch, Exchange, Handle, Rows};
///
/// struct Stage {
///     exchange: Exchange<f32>,
///     sent: Option<DetachedDispatch<f32, f32>>,
///     rows: Rows<f32>,
/// }
///
/// impl Stage {
///     fn start(&mut self, tokens: &[f32], ids: &[i32], weights: &[f32]) -> tenon::Result<()> {
///         self.sent = Some(self.exchange.send_dispatch(tokens, ids, weights)?.detach());
///         Ok(())
///     }
///
///     async fn finish(&mut self) -> tenon::Result<Option<Handle>> {
///         if let Some(sent) = &self.sent {
///             sent.ready(&mut self.exchange).await?;
///         }
///         self.sent.take().map(|sent| sent.receive(&mut self.exchange, &mut self.rows)).transpose()
///     }
/// }
/// ```
#[must_use = "call `receive`"]
pub struct DetachedDispatch<T, R, S: Space = Host> {
    handle: Handle<S>,
    types: PhantomData<fn(T) -> R>,
}

/// A [`Combining`] that borrows nothing, and so can be kept in a struct beside its exchange.
///
/// Its methods take that exchange. Given another, they fail both with `InvalidArgument`.
#[must_use = "call `receive`"]
pub struct DetachedCombine<T, S: Space = Host> {
    routing: Arc<Routing<S>>,
    origin: Origin<S>,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Float, S: Space> Exchange<T, S> {
    /// The first half of [`dispatch`](Self::dispatch). It never waits for a peer, and its arguments
    /// may be changed as soon as it returns. A peer may make the whole call instead. To have two
    /// calls in flight, make two exchanges.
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
    /// In throughput mode it copies its arguments, which takes
    /// [more memory](crate::Footprint::halves_bytes). On the host, a thread then makes the call,
    /// and the timeout counts from now. On a GPU, `receive` makes the call, so nothing travels
    /// before then.
    ///
    /// # Errors
    /// As for [`dispatch`](Self::dispatch).
    pub fn send_dispatch<R: Encoding<T>, I: Element + Into<i64>>(
        &mut self,
        tokens: &S::Slice<T>,
        ids: &S::Slice<I>,
        weights: &S::Slice<f32>,
    ) -> Result<Dispatching<'_, T, R, S>> {
        self.admit("send_dispatch")?;
        let mut handle =
            self.begin("send_dispatch", |this| this.route::<R, I>(tokens, ids, weights))?;
        self.execute("send_dispatch", |backend, peers| {
            backend.send_dispatch::<T, R>(peers, handle.routing_mut(), tokens)
        })?;
        self.awaits_receive = true;
        Ok(Dispatching { exchange: self, sent: DetachedDispatch { handle, types: PhantomData } })
    }

    /// The first half of [`combine`](Self::combine), with the same rules as
    /// [`send_dispatch`](Self::send_dispatch).
    ///
    /// # Errors
    /// As for [`combine`](Self::combine).
    pub fn send_combine(
        &mut self,
        handle: &Handle<S>,
        results: &S::Slice<T>,
    ) -> Result<Combining<'_, T, S>> {
        self.admit("send_combine")?;
        let routing =
            self.begin("send_combine", |this| this.check_results(handle, results, true))?;
        self.execute("send_combine", |backend, peers| {
            backend.send_combine::<T>(peers, routing, results)
        })?;
        self.awaits_receive = true;
        let (routing, origin) = (routing.clone(), self.handles.origin());
        Ok(Combining {
            exchange: self,
            sent: DetachedCombine { routing, origin, element: PhantomData },
        })
    }

    /// Checks that the exchange has not failed, and is the `origin` of a half of `call`.
    fn check_half(&mut self, call: &str, origin: &Origin<S>) -> Result<()> {
        let was_sent = std::mem::take(&mut self.awaits_receive);
        let checked = self.begin(call, |this| this.handles.check_origin("the half", origin));
        self.awaits_receive = was_sent;
        checked
    }

    fn test_half(&mut self, call: &str, origin: &Origin<S>) -> Result<bool> {
        self.check_half(call, origin)?;
        self.execute_untraced(call, |backend, peers| backend.poll(peers, &mut None, None))
    }

    async fn await_half(&mut self, call: &str, origin: &Origin<S>) -> Result<()> {
        self.check_half(call, origin)?;
        // The future owns the wait, so that dropping it leaves no deadline running.
        let mut wait = None;
        poll_fn(|context| {
            let waker = Some(context.waker());
            match self
                .execute_untraced(call, |backend, peers| backend.poll(peers, &mut wait, waker))
            {
                Ok(false) => Poll::Pending,
                outcome => Poll::Ready(outcome.map(drop)),
            }
        })
        .await
    }
}

impl<T: Float, R: Encoding<T>, S: Space> Dispatching<'_, T, R, S> {
    /// Whether the other ranks' tokens have arrived, so that [`receive`](Self::receive) will not
    /// wait. It does not wait itself, and in low-latency mode it never times out.
    ///
    /// On a GPU it is always true, since `receive` queues the rest of the call. In throughput mode
    /// there, `receive` still waits for the peers as the whole call does.
    ///
    /// # Errors
    /// If [the exchange fails](Exchange).
    pub fn test(&mut self) -> Result<bool> {
        self.sent.test(self.exchange)
    }

    /// Waits until [`test`](Self::test) is true, on any executor and without blocking its thread.
    /// If the future is dropped, the call stays in flight, and can be awaited again or received.
    ///
    /// # Errors
    /// If [the exchange fails](Exchange), as it does at its timeout.
    pub async fn ready(&mut self) -> Result<()> {
        self.sent.ready(self.exchange).await
    }

    /// Waits for the other ranks' tokens, and fills `rows`.
    ///
    /// # Errors
    /// `InvalidArgument` if there is no memory for the rows. Also if
    /// [the exchange fails](Exchange). If `rows` would have to grow during the capture of a graph,
    /// the dispatch is completed without them, and the exchange lives on.
    pub fn receive(self, rows: &mut Rows<R, S>) -> Result<Handle<S>> {
        self.sent.receive(self.exchange, rows)
    }

    /// Ends the borrow of the exchange. Its next dispatch or combine must still come after `receive`.
    pub fn detach(self) -> DetachedDispatch<T, R, S> {
        self.sent
    }
}

impl<T: Float, S: Space> Combining<'_, T, S> {
    /// Whether the other ranks' results have arrived, with the same rules as [`Dispatching::test`].
    ///
    /// # Errors
    /// If [the exchange fails](Exchange).
    pub fn test(&mut self) -> Result<bool> {
        self.sent.test(self.exchange)
    }

    /// Waits until [`test`](Self::test) is true, with the same rules as [`Dispatching::ready`].
    ///
    /// # Errors
    /// If [the exchange fails](Exchange), as it does at its timeout.
    pub async fn ready(&mut self) -> Result<()> {
        self.sent.ready(self.exchange).await
    }

    /// Waits for the other ranks' results, and writes each token's sum to `output`.
    ///
    /// # Errors
    /// `InvalidArgument` if `output` has the wrong length. Also if [the exchange fails](Exchange).
    pub fn receive(self, output: &mut S::Slice<T>) -> Result<()> {
        self.sent.receive(self.exchange, output)
    }

    /// Ends the borrow of the exchange. Its next dispatch or combine must still come after `receive`.
    pub fn detach(self) -> DetachedCombine<T, S> {
        self.sent
    }
}

impl<T: Float, R: Encoding<T>, S: Space> DetachedDispatch<T, R, S> {
    /// Like [`Dispatching::test`].
    ///
    /// # Errors
    /// As for that, and `InvalidArgument` if `exchange` did not send the dispatch.
    pub fn test(&self, exchange: &mut Exchange<T, S>) -> Result<bool> {
        exchange.test_half("dispatch", &self.handle.origin)
    }

    /// Like [`Dispatching::ready`].
    ///
    /// # Errors
    /// As for that, and `InvalidArgument` if `exchange` did not send the dispatch.
    pub async fn ready(&self, exchange: &mut Exchange<T, S>) -> Result<()> {
        exchange.await_half("dispatch", &self.handle.origin).await
    }

    /// Like [`Dispatching::receive`].
    ///
    /// # Errors
    /// As for that, and `InvalidArgument` if `exchange` did not send the dispatch.
    pub fn receive(
        self,
        exchange: &mut Exchange<T, S>,
        rows: &mut Rows<R, S>,
    ) -> Result<Handle<S>> {
        let mut handle = self.handle;
        exchange.check_half("dispatch", &handle.origin)?;
        exchange.awaits_receive = false;
        if let Err(refusal) = exchange.admit_dispatch("dispatch", rows) {
            let routing = &handle.routing;
            exchange
                .execute("dispatch", |backend, peers| backend.discard_dispatch(peers, routing))?;
            return Err(refusal);
        }
        exchange.execute("dispatch", |backend, peers| {
            backend.receive_dispatch::<T, R>(peers, handle.routing_mut(), rows)
        })?;
        Ok(handle)
    }
}

impl<T: Float, S: Space> DetachedCombine<T, S> {
    /// Like [`Combining::test`].
    ///
    /// # Errors
    /// As for that, and `InvalidArgument` if `exchange` did not send the combine.
    pub fn test(&self, exchange: &mut Exchange<T, S>) -> Result<bool> {
        exchange.test_half("combine", &self.origin)
    }

    /// Like [`Combining::ready`].
    ///
    /// # Errors
    /// As for that, and `InvalidArgument` if `exchange` did not send the combine.
    pub async fn ready(&self, exchange: &mut Exchange<T, S>) -> Result<()> {
        exchange.await_half("combine", &self.origin).await
    }

    /// Like [`Combining::receive`].
    ///
    /// # Errors
    /// As for that, and `InvalidArgument` if `exchange` did not send the combine.
    pub fn receive(self, exchange: &mut Exchange<T, S>, output: &mut S::Slice<T>) -> Result<()> {
        let routing = &self.routing;
        exchange.check_half("combine", &self.origin)?;
        exchange.awaits_receive = false;
        exchange
            .begin("combine", |this| this.check_len("output", output, routing.tokens, "tokens"))?;
        exchange.execute("combine", |backend, peers| {
            backend.receive_combine::<T>(peers, routing, output)
        })
    }
}

impl<T, R, S: Space> fmt::Debug for DetachedDispatch<T, R, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DetachedDispatch").field(&self.handle).finish()
    }
}

impl<T, S: Space> fmt::Debug for DetachedCombine<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DetachedCombine").field(&self.routing).finish()
    }
}
