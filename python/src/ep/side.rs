//! What differs between an exchange in the host's memory and one on a GPU.

use bytemuck::Pod;
use pyo3::prelude::*;
use tenon::ep::{Exchange, Host, Rows, Space};
use tenon::gpu::{GpuSlice, Stream};
use tenon::{Element, Float, Result};
use tenon_gpu_kernels::ep::{RowsArray, borrowed_rows};

use super::pool::{RowsMemory, RowsPool};
use crate::buffer::Buffer;
use crate::error::{describe, invalid};
use crate::shutdown;

/// The routing of a dispatch on either side.
pub(super) enum AnyHandle {
    Host(tenon::ep::Handle),
    Gpu(tenon::ep::Handle<Stream>),
}

/// A Python function that makes one of the arrays of a `Rows` on a GPU, given its name and its number
/// of elements. So the rows belong to the allocator of the caller's library.
pub(super) type Allocate = Py<PyAny>;

/// A kind of memory, with the ways between it and Python's objects.
pub(super) trait Side: Space + Send {
    /// The space of a call that is on `stream`, or else in the host's memory.
    fn of(stream: Option<&Stream>) -> Result<&Self>;

    fn view<E: Element>(buffer: &Buffer) -> Result<&Self::Slice<E>>;

    fn view_mut<E: Element>(buffer: &mut Buffer) -> Result<&mut Self::Slice<E>>;

    fn wrap(handle: tenon::ep::Handle<Self>) -> AnyHandle;

    fn unwrap(handle: &AnyHandle) -> Result<&tenon::ep::Handle<Self>>;

    /// Has `dispatch` fill rows that come from `pool` on the host, and from `allocate` on a GPU.
    fn fill<R: Pod + Send + Sync, V>(
        pool: &RowsPool<R>,
        allocate: Allocate,
        dispatch: impl FnOnce(&mut Rows<R, Self>) -> Result<V>,
    ) -> Result<(Option<RowsMemory>, V)>;

    fn load<T: Float>(exchange: &Exchange<T, Self>) -> Result<Vec<u64>>;

    fn combine_scalars<T: Float>(
        exchange: &mut Exchange<T, Self>,
        handle: &tenon::ep::Handle<Self>,
        scalars: &Buffer,
        out: &mut Buffer,
    ) -> Result<()>;
}

impl Side for Host {
    fn of(stream: Option<&Stream>) -> Result<&Self> {
        stream.map_or(Ok(&Host), |_| {
            Err(invalid(
                "the arrays are on a GPU, but the exchange is for the host's memory; make it with \
                 `device=\"cuda\"`",
            ))
        })
    }

    fn view<E: Element>(buffer: &Buffer) -> Result<&[E]> {
        buffer.slice()
    }

    fn view_mut<E: Element>(buffer: &mut Buffer) -> Result<&mut [E]> {
        buffer.slice_mut()
    }

    fn wrap(handle: tenon::ep::Handle) -> AnyHandle {
        AnyHandle::Host(handle)
    }

    fn unwrap(handle: &AnyHandle) -> Result<&tenon::ep::Handle> {
        if let AnyHandle::Host(handle) = handle { Ok(handle) } else { Err(foreign()) }
    }

    fn fill<R: Pod + Send + Sync, V>(
        pool: &RowsPool<R>,
        _: Allocate,
        dispatch: impl FnOnce(&mut Rows<R>) -> Result<V>,
    ) -> Result<(Option<RowsMemory>, V)> {
        pool.fill(dispatch).map(|(memory, value)| (Some(memory), value))
    }

    fn load<T: Float>(exchange: &Exchange<T>) -> Result<Vec<u64>> {
        Ok(exchange.load().to_vec())
    }

    fn combine_scalars<T: Float>(
        exchange: &mut Exchange<T>,
        handle: &tenon::ep::Handle,
        scalars: &Buffer,
        out: &mut Buffer,
    ) -> Result<()> {
        exchange.combine_scalars(handle, scalars.slice()?, out.slice_mut()?)
    }
}

impl Side for Stream {
    fn of(stream: Option<&Stream>) -> Result<&Self> {
        stream.ok_or_else(|| {
            invalid("the arrays are in the host's memory, but the exchange is on a GPU; move them")
        })
    }

    fn view<E: Element>(buffer: &Buffer) -> Result<&GpuSlice<E>> {
        buffer.gpu_slice()
    }

    fn view_mut<E: Element>(buffer: &mut Buffer) -> Result<&mut GpuSlice<E>> {
        buffer.gpu_slice_mut()
    }

    fn wrap(handle: tenon::ep::Handle<Self>) -> AnyHandle {
        AnyHandle::Gpu(handle)
    }

    fn unwrap(handle: &AnyHandle) -> Result<&tenon::ep::Handle<Self>> {
        if let AnyHandle::Gpu(handle) = handle { Ok(handle) } else { Err(foreign()) }
    }

    fn fill<R: Pod + Send + Sync, V>(
        _: &RowsPool<R>,
        allocate: Allocate,
        dispatch: impl FnOnce(&mut Rows<R, Self>) -> Result<V>,
    ) -> Result<(Option<RowsMemory>, V)> {
        // SAFETY: `address_of_new` checks each array's size. The function that made them holds them
        // until the call returns, and they are ordered on its stream or held by its `Queue`.
        let mut rows =
            unsafe { borrowed_rows(move |array, len| address_of_new::<R>(&allocate, array, len)) };
        dispatch(&mut rows).map(|value| (None, value))
    }

    fn load<T: Float>(exchange: &Exchange<T, Self>) -> Result<Vec<u64>> {
        exchange.stream().download(exchange.load())
    }

    fn combine_scalars<T: Float>(
        _: &mut Exchange<T, Self>,
        _: &tenon::ep::Handle<Self>,
        _: &Buffer,
        _: &mut Buffer,
    ) -> Result<()> {
        Err(invalid("`combine_scalars` is for an exchange in the host's memory"))
    }
}

/// Has Python make an array of `len` elements for rows of `R`. This runs in the middle of a call,
/// since in throughput mode the number of rows is not known before.
fn address_of_new<R>(allocate: &Allocate, array: RowsArray, len: usize) -> Result<u64> {
    if len == 0 {
        return Ok(0);
    }
    let (name, size) = match array {
        RowsArray::Values => ("values", size_of::<R>()),
        RowsArray::Scales => ("scales", size_of::<f32>()),
        RowsArray::Weights => ("weights", size_of::<f32>()),
        RowsArray::Offsets => ("offsets", size_of::<u32>()),
        RowsArray::Counts => ("counts", size_of::<u32>()),
    };
    let make = |py: Python<'_>| {
        let made = allocate.bind(py).call1((name, len)).map_err(|error| {
            invalid(format!("cannot make the rows' {name}: {}", describe(error.value(py))))
        })?;
        let made = Buffer::inspect(name, &made)?;
        match made.device().is_some() && made.addresses().len() == len * size {
            true => Ok(made.address()),
            false => Err(invalid(format!("the rows' `{name}` was made with the wrong size"))),
        }
    };
    shutdown::attach(make).unwrap_or_else(|| Err(invalid("the interpreter is exiting")))
}

fn foreign() -> tenon::Error {
    invalid("`handle` is foreign: pass it to the exchange that made it")
}
