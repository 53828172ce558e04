//! The calls of `Group` on bytes whose length the receiver does not know in advance.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tenon::{Result, Source};

use super::Group;
use crate::argument::Arg;
use crate::buffer::Buffer;
use crate::error::invalid;
use crate::request;

pub(super) type Bytes<'py> = Bound<'py, PyBytes>;

impl Group {
    pub(super) fn receive_bytes<'py>(
        &self,
        py: Python<'py>,
        source: Arg<Source>,
        tag: Arg<u32>,
    ) -> PyResult<(Bytes<'py>, usize)> {
        let (source, tag) = self.envelope(py, "recv_bytes", source, tag)?;
        let mut bytes = Vec::new();
        let got = self.with_message_handle(py, |group| group.recv_vec(&mut bytes, source, tag))?;
        Ok((to_python(py, &bytes)?, got.source))
    }

    pub(super) fn next_message(
        &self,
        py: Python<'_>,
        source: Arg<Source>,
        tag: Arg<u32>,
    ) -> PyResult<Py<PyAny>> {
        let (source, tag) = self.envelope(py, "probe", source, tag)?;
        let found = self.with_message_handle(py, |group| group.probe(source, tag))?;
        request::received(py, found.map(|found| (found.source, found.count)))
    }

    pub(super) fn broadcast_data<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        root: Arg<usize>,
    ) -> PyResult<Bytes<'py>> {
        let py = data.py();
        let parsed = root.named("root").and_then(|root| match root == self.rank {
            true => Ok((root, copy_of(Buffer::input("data", data)?.as_ref())?)),
            false => Ok((root, Vec::new())),
        });
        let (root, mut bytes) =
            parsed.map_err(|error| self.refuse(py, "broadcast_bytes", error))?;
        self.with(py, |group| group.broadcast_bytes(&mut bytes, root))?;
        to_python(py, &bytes)
    }

    /// Gathers on `root`, or with `None` on every rank.
    pub(super) fn gather_data<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        root: Option<Arg<usize>>,
    ) -> PyResult<Vec<Bytes<'py>>> {
        let (py, name) =
            (data.py(), if root.is_some() { "gather_bytes" } else { "all_gather_bytes" });
        let root = root.map(|root| root.named("root")).transpose();
        let parsed = root.and_then(|root| Ok((root, Buffer::input("data", data)?)));
        let (root, mine) = parsed.map_err(|error| self.refuse(py, name, error))?;
        let all = self.with(py, |group| match root {
            Some(root) => group.gather_bytes(mine.as_ref(), root),
            None => group.all_gather_bytes(mine.as_ref()),
        })?;
        all.into_iter().map(|bytes| to_python(py, &bytes)).collect()
    }

    /// The source and the tag that were passed to the call `name`.
    fn envelope(
        &self,
        py: Python<'_>,
        name: &str,
        source: Arg<Source>,
        tag: Arg<u32>,
    ) -> PyResult<(Source, u32)> {
        let parsed = source.named("source").and_then(|source| Ok((source, tag.named("tag")?)));
        parsed.map_err(|error| self.refuse(py, name, error))
    }
}

fn copy_of(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(bytes.len())
        .map_err(|_| invalid("`data` must be copied, and there is no memory for that"))?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

/// Unlike `PyBytes::new`, this raises `MemoryError` instead of panicking.
fn to_python<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bytes<'py>> {
    PyBytes::new_with(py, bytes.len(), |room| {
        room.copy_from_slice(bytes);
        Ok(())
    })
}
