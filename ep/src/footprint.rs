//! Upper bounds on the memory of an exchange.
//!
//! Every array that grows from call to call is capped at the size that is counted here, so its
//! spare capacity never breaks the bound.

use tenon_collectives::Group;
use tenon_cpu_kernels::Float;
use tenon_transport_core::Result;

use crate::space::Backend;
use crate::{Host, Settings, Space};

/// The most memory that an exchange needs on this rank, whatever its calls send.
///
/// It holds no more than `window_bytes + scratch_bytes`, plus `handle_bytes` for each handle that
/// is alive at one time, plus `rows_bytes` for each [`Rows`](crate::Rows), plus `halves_bytes` if
/// it makes calls in halves. The figures are bytes that are asked of the allocator and the system,
/// or on a GPU, of the GPU's driver. Connections between ranks belong to the world, which all its
/// groups and exchanges share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Its window, signals included, which it holds from start to end.
    pub window_bytes: usize,
    /// All that it holds besides: its tables, its group's shared scratch memory, the queues of
    /// `ibgda`, this rank's own tokens in FP8 or between two halves, and the routing of
    /// [`dispatch_again`](crate::Exchange::dispatch_again).
    pub scratch_bytes: usize,
    /// The routing in one [`Handle`](crate::Handle). A dropped handle's memory is reused.
    pub handle_bytes: usize,
    /// One [`Rows`](crate::Rows), in FP8 or not, when `max_rows` come.
    pub rows_bytes: usize,
    /// What calls in halves add in throughput mode, from the first one on: copies of their
    /// arguments, and on the host the rows or sums that wait to be received. These grow only to
    /// about what the calls bring. The stack of the host's thread is not counted. It is zero in
    /// low-latency mode.
    pub halves_bytes: usize,
    /// The address space in which it maps its peers' windows and shared scratch memory. That memory
    /// is in their own footprints.
    pub mapped_bytes: usize,
    /// The most rows that one dispatch can bring, padding included: all that every rank could
    /// send. [`Rows`](crate::Rows) grows only to about what does come, except in low-latency mode
    /// on a GPU.
    pub max_rows: usize,
}

impl Settings {
    /// The most memory that an exchange of `T` on `group` would need. No other rank takes part.
    ///
    /// # Errors
    /// If a setting is out of range, or the placement does not fit.
    pub fn footprint<T: Float>(&self, group: &Group) -> Result<Footprint> {
        self.footprint_in::<T, Host>(group)
    }

    /// The [`footprint`](Self::footprint) of an exchange in the memory of the space `S`.
    ///
    /// # Errors
    /// As for [`footprint`](Self::footprint).
    pub fn footprint_in<T: Float, S: Space>(&self, group: &Group) -> Result<Footprint> {
        let plan = self.plan(size_of::<T>(), S::Backend::RING_LIMITS, group)?;
        let usage = S::Backend::footprint(&plan, group)?;
        Ok(Footprint {
            window_bytes: usage.window_bytes,
            scratch_bytes: usage.scratch_bytes + usage.handle_bytes,
            handle_bytes: usage.handle_bytes,
            rows_bytes: plan.rows_bytes(),
            halves_bytes: usage.halves_bytes,
            mapped_bytes: usage.mapped_bytes,
            max_rows: plan.max_rows,
        })
    }
}
