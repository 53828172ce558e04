//! The arguments of a first half in throughput mode, copied for the second half.
//!
//! The host waits for the peers at the start of such a call, which a first half must not do. So it
//! only queues these copies, and the second half makes the whole call on them.

use bytemuck::Pod;
use tenon_ep::backend::ExchangePlan;
use tenon_transport_core::Result;

use super::rows::Array;
use super::step::Picks;
use crate::{GpuSlice, Stream};

/// The memory of the copies, which is kept for the next call.
#[derive(Default)]
pub(super) struct Copies {
    /// The tokens of a dispatch, or the results of a combine.
    input: Array<u8>,
    ids: Array<u8>,
    weights: Array<u8>,
}

impl Copies {
    /// The most bytes of the input, of the ids and of the weights.
    pub(super) fn most_bytes(plan: &ExchangePlan) -> [usize; 3] {
        let picks = plan.max_picks();
        [plan.max_rows * plan.layout.plain.len, picks * size_of::<i64>(), picks * size_of::<f32>()]
    }

    /// Queues a copy of a call's tokens or results.
    pub(super) fn keep_input<T: Pod>(
        &mut self,
        stream: &Stream,
        plan: &ExchangePlan,
        input: &GpuSlice<T>,
    ) -> Result<()> {
        let [most, ..] = Self::most_bytes(plan);
        // SAFETY: a caller's slice outlives the work that is queued on it.
        unsafe { keep(stream, &mut self.input, input.address(), input.bytes(), most) }.map(drop)
    }

    /// The address of that copy.
    pub(super) fn input(&self) -> u64 {
        self.input.address()
    }

    /// Queues a copy of the ids and weights of so many `tokens`, and returns where it will lie.
    ///
    /// # Safety
    /// `picks` must be the addresses of that many tokens' ids and weights, which outlive the work.
    pub(super) unsafe fn keep_picks(
        &mut self,
        stream: &Stream,
        plan: &ExchangePlan,
        picks: Picks,
        tokens: usize,
    ) -> Result<Picks> {
        let ([_, most_ids, most_weights], count) =
            (Self::most_bytes(plan), tokens * plan.layout.top_k);
        let (id_bytes, weight_bytes) = (count * picks.id_bytes as usize, count * size_of::<f32>());
        // SAFETY: the caller's promise.
        unsafe {
            let ids = keep(stream, &mut self.ids, picks.ids, id_bytes, most_ids)?;
            let weights =
                keep(stream, &mut self.weights, picks.weights, weight_bytes, most_weights)?;
            Ok(Picks { ids, weights, ..picks })
        }
    }
}

/// Queues a copy of the `bytes` at `from` into `array`, which grows to no more than `most`, and
/// returns its address.
///
/// # Safety
/// Those bytes must stay allocated until the stream has passed the copy.
unsafe fn keep(
    stream: &Stream,
    array: &mut Array<u8>,
    from: u64,
    bytes: usize,
    most: usize,
) -> Result<u64> {
    array.grow(stream, bytes, most)?;
    // SAFETY: the array is that long, and its memory is freed only after the work that is queued.
    unsafe { stream.copy_bytes(array.address(), from, bytes) }.map(|()| array.address())
}
