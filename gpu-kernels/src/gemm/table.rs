//! Brings short lists from the host to device memory, in the order of a stream.
//!
//! A kernel writes them, because a launch copies its parameters at once. An asynchronous copy would
//! need its source kept alive.

use bytemuck::Pod;
use tenon_transport_core::Result;

use super::parameters::PLAIN;
use crate::runtime::layout::Layout;
use crate::{GpuBuffer, GpuSlice, Kernel, Launch, Stream};

/// As in `kernels/gemm.cu`. They must fit in a kernel's parameters.
const ENTRIES: usize = 3 * 128;

/// The parameters of `gemm_write_table`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    to: u64,
    addresses: [u64; ENTRIES],
}

pub(super) const LAYOUT: Layout = layout!(Parameters as "tenon::gemm::Table" { to, addresses });

pub(super) struct Table {
    memory: GpuBuffer<u64>,
    write: Kernel,
}

impl Table {
    pub(super) fn new(stream: &Stream) -> Result<Self> {
        let write = stream.gpu().kernel(&PLAIN, "gemm_write_table")?;
        Ok(Self { memory: stream.zeros(ENTRIES)?, write })
    }

    /// Queues the replacement of the table by `lists`, and returns where each will be. The work that
    /// is already on `stream` still finds the old ones.
    pub(super) fn write<T: Pod, const LEN: usize>(
        &mut self,
        stream: &Stream,
        lists: &[[T; LEN]; 3],
    ) -> Result<[&GpuSlice<T>; 3]> {
        const { assert!(size_of::<[[T; LEN]; 3]>() <= size_of::<[u64; ENTRIES]>()) };
        let mut table = Parameters { to: self.memory.address(), addresses: [0; ENTRIES] };
        let bytes: &[u8] = bytemuck::cast_slice(lists.as_flattened());
        bytemuck::cast_slice_mut(&mut table.addresses)[..bytes.len()].copy_from_slice(bytes);
        // SAFETY: each thread writes one entry of the table, and each list lies within it.
        unsafe {
            self.write.launch(stream, Launch::new(1, ENTRIES as u32), &table)?;
            let address = |list: u64| table.to + list * size_of::<[T; LEN]>() as u64;
            Ok([0, 1, 2].map(|list| GpuSlice::from_raw_parts(address(list), LEN)))
        }
    }
}
