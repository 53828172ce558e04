//! Dispatch and combine in the CPU's memory. They are written once, on a window, so they run on
//! every transport.

mod backend;
mod background;
mod combine;
mod copies;
mod dispatch;
mod footprint;
mod rings;
mod routes;
mod scalars;
mod schedule;

use bytemuck::Pod;
use tenon_transport_core::Result;

use crate::memory::zeros;
use crate::space::{Host, Space, Storage};

impl Space for Host {
    type Slice<T: Pod> = [T];
}

impl Storage<Host> for Host {
    type Array<T: Pod> = Vec<T>;
    type Metadata = routes::RouteTables;
    type Backend = backend::HostBackend;

    fn len<T: Pod>(slice: &[T]) -> usize {
        slice.len()
    }

    fn grow<T: Pod>(&self, array: &mut Vec<T>, len: usize, most: usize) -> Result<()> {
        if array.len() < len {
            *array = Vec::new();
            // The next call may bring a little more, and pages that are never touched cost nothing.
            *array = zeros(most.min(len + len / 8).max(len))?;
        }
        Ok(())
    }

    fn front<T: Pod>(array: &Vec<T>, len: usize) -> &[T] {
        &array[..len]
    }

    fn front_mut<T: Pod>(array: &mut Vec<T>, len: usize) -> &mut [T] {
        &mut array[..len]
    }
}
