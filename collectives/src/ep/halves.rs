//! Low-latency calls in two halves, so that a rank can compute while its letters travel.
//!
//! A first half never waits for a peer. It keeps what the second will need of this rank's own
//! tokens or results, so the caller has its memory back at once.

use std::marker::PhantomData;

use tenon_cpu_kernels::Float;
use tenon_cpu_kernels::rows::Encoding;
use tenon_transport_core::Result;

use super::combine::{Combine, Own};
use super::dispatch::{self, Tokens};
use super::rows::grow;
use super::{Exchange, Handle, Mode, Rows};
use crate::group::invalid;

/// A dispatch that has been sent. If it is not received, the exchange's next call fails.
#[derive(Debug)]
#[must_use = "call `receive`"]
pub struct Dispatching<'a, T, R> {
    exchange: &'a mut Exchange<T>,
    handle: Handle,
    encoding: PhantomData<R>,
}

/// A combine that has been sent. If it is not received, the exchange's next call fails.
#[derive(Debug)]
#[must_use = "call `receive`"]
pub struct Combining<'a, T> {
    exchange: &'a mut Exchange<T>,
    handle: &'a Handle,
}

impl<T: Float> Exchange<T> {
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
    pub fn send_dispatch<R: Encoding<T>, I: Copy + Into<i64>>(
        &mut self,
        tokens: &[T],
        ids: &[I],
        weights: &[f32],
    ) -> Result<Dispatching<'_, T, R>> {
        let handle = self.begin("send_dispatch", |this| {
            this.require_halves()?;
            this.route::<R, I>(tokens, ids, weights)
        })?;
        self.carry_out("send_dispatch", |this| {
            let mut scratch = std::mem::take(&mut this.scratch);
            dispatch::send(
                &this.mail,
                &handle.routing,
                0,
                this.encode::<R>(tokens, &mut scratch)?,
            )?;
            if !R::FP8 {
                grow(&mut scratch, size_of_val(tokens).div_ceil(size_of::<f32>()))?;
                tenon_cpu_kernels::copy(
                    bytemuck::cast_slice_mut(&mut scratch),
                    bytemuck::cast_slice(tokens),
                );
            }
            (this.scratch, this.half_done) = (scratch, true);
            Ok(())
        })?;
        Ok(Dispatching { exchange: self, handle, encoding: PhantomData })
    }

    /// The first half of [`combine`](Self::combine), in low-latency mode.
    pub fn send_combine<'a>(
        &'a mut self,
        handle: &'a Handle,
        results: &[T],
    ) -> Result<Combining<'a, T>> {
        let routing = self.begin("send_combine", |this| {
            this.require_halves()?;
            this.check_results(handle, results, true)
        })?;
        self.carry_out("send_combine", |this| {
            let combine =
                Combine { mail: &this.mail, routing, own: Own::Rows(results), weighted: true };
            this.mail.paths.sources(true).try_for_each(|source| combine.send(source, 0))?;
            grow(&mut this.scratch, routing.tokens * this.mail.layout.hidden)?;
            this.half_done = true;
            combine.sum_own(0, &mut [], &mut this.scratch)
        })?;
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

impl<T: Float, R: Encoding<T>> Dispatching<'_, T, R> {
    /// Waits for the other ranks' tokens, and fills `rows`.
    pub fn receive(self, rows: &mut Rows<R>) -> Result<Handle> {
        let Self { exchange, mut handle, .. } = self;
        exchange.half_done = false;
        exchange.carry_out("dispatch", |this| {
            let (scratch, form) = (std::mem::take(&mut this.scratch), this.form::<R>());
            let bytes = &bytemuck::cast_slice(&scratch)[..handle.tokens() * form.len];
            this.receive_tokens(&mut handle.routing, Tokens { bytes, form }, rows)?;
            this.scratch = scratch;
            Ok(())
        })?;
        exchange.note_load(rows);
        Ok(handle)
    }
}

impl<T: Float> Combining<'_, T> {
    /// Waits for the other ranks' results, and writes each token's sum to `output`.
    pub fn receive(self, output: &mut [T]) -> Result<()> {
        let (exchange, routing) = (self.exchange, &self.handle.routing);
        exchange.half_done = false;
        exchange
            .begin("combine", |this| this.check_len("output", output, routing.tokens, "tokens"))?;
        exchange.carry_out("combine", |this| {
            let own = Own::Sums(&this.scratch);
            Combine { mail: &this.mail, routing, own, weighted: true }.receive(0, output)
        })
    }
}
