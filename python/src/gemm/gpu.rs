//! Grouped GEMM on a GPU. All the calls on one GPU share a [`Gemm`].

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Mutex;

use pyo3::prelude::*;
use tenon::gpu::Stream;
use tenon::gpu::gemm::{Gemm, Layout};
use tenon::{Float, Result};

use super::{AnyWeights, Stored, check_overlap, host_layout, row_type};
use crate::argument::{Arg, Parse};
use crate::buffer::Buffer;
use crate::error::{invalid, raise};
use crate::float::with_float;
use crate::gpu::{self, Cap, Site, StreamArg};
use crate::mutex::lock;

/// By the number of their GPU. Locked only without the GIL.
static GEMMS: Mutex<BTreeMap<usize, Gemm>> = Mutex::new(BTreeMap::new());

/// The offsets and the counts.
enum Sizes {
    Host([Option<Vec<u32>>; 2]),
    Gpu([Option<Buffer>; 2]),
}

struct Call {
    x: Buffer,
    scales: Option<Buffer>,
    weights: AnyWeights,
    sizes: Sizes,
    slab_rows: usize,
    out: Buffer,
}

/// The offsets, the counts, whether those are arrays on the GPU, and the rows of a slab.
#[derive(FromPyObject)]
pub(super) struct LayoutArg<'py>(Bound<'py, PyAny>, Bound<'py, PyAny>, bool, usize);

/// The rows of `x` are in FP8 if they have `scales`.
#[pyfunction]
pub(super) fn gpu_grouped(
    x: &Bound<'_, PyAny>,
    scales: Option<&Bound<'_, PyAny>>,
    weights: Stored<'_>,
    layout: LayoutArg<'_>,
    out: &Bound<'_, PyAny>,
    place: (Arg<Option<StreamArg>>, Arg<Cap>),
) -> PyResult<()> {
    let (py, (stream, cap)) = (x.py(), place);
    let multiply = || {
        let LayoutArg(offsets, counts, are_on_gpu, slab_rows) = layout;
        let mut site = Site::new(stream)?;
        let (x, scales) = (site.input("x", x)?, site.optional("scales", scales)?);
        let weights = AnyWeights::new("weights", &weights, |name, it| site.input(name, it))?;
        let named = [("offsets", &offsets), ("counts", &counts)];
        let sizes = if are_on_gpu {
            let [offsets, counts] =
                named.map(|(name, it)| site.optional(name, Some(it).filter(|it| !it.is_none())));
            Sizes::Gpu([offsets?, counts?])
        } else {
            let [offsets, counts] = named.map(|(name, it)| {
                Parse::parse(it).map_err(|problem| invalid(format!("`{name}`: {problem}")))
            });
            Sizes::Host([offsets?, counts?])
        };
        let mut call = Call { x, scales, weights, sizes, slab_rows, out: site.output("out", out)? };
        check_overlap(&call.x, call.scales.as_ref(), &call.weights, &call.out)?;
        let row_type = row_type(&call.x, call.scales.is_some(), &call.weights, &call.out)?;
        let queue = site.open_on_gpu(py, cap.named("multiprocessors")?)?;
        let stream = queue.stream();
        py.detach(|| with_gemm(stream, |gemm| with_float!(row_type, T => call.queue::<T>(gemm))))
    };
    multiply().map_err(|error| raise(py, error))
}

impl Call {
    fn queue<T: Float>(&mut self, gemm: &mut Gemm) -> Result<()> {
        let layout = match &self.sizes {
            Sizes::Host([offsets, counts]) => {
                host_layout(offsets.as_deref(), counts.as_deref(), self.slab_rows).into()
            }
            Sizes::Gpu([Some(offsets), None]) => Layout::contiguous(offsets.gpu_indices()?),
            Sizes::Gpu([Some(offsets), Some(counts)]) => {
                Layout::padded(offsets.gpu_indices()?, counts.gpu_indices()?)
            }
            Sizes::Gpu([None, Some(counts)]) => {
                Layout::masked(self.slab_rows, counts.gpu_indices()?)
            }
            Sizes::Gpu([None, None]) => return Err(invalid("give `offsets`, `counts` or both")),
        };
        let (weights, y) = (self.weights.gpu_view::<T>("x")?, self.out.gpu_slice_mut::<T>()?);
        match &self.scales {
            None => gemm.grouped(self.x.gpu_slice()?, weights, layout, y),
            Some(scales) if self.x.is_fnuz() => {
                gemm.grouped_fp8(self.x.gpu_fnuz()?, scales.gpu_slice()?, weights, layout, y)
            }
            Some(scales) => {
                gemm.grouped_fp8(self.x.gpu_e4m3()?, scales.gpu_slice()?, weights, layout, y)
            }
        }
    }
}

fn with_gemm(stream: &Stream, body: impl FnOnce(&mut Gemm) -> Result<()>) -> Result<()> {
    let mut gemms = lock(&GEMMS);
    let gemm = match gemms.entry(stream.gpu().ordinal()) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(unknown) => unknown.insert(Gemm::new(stream)?),
    };
    gemm.set_stream(stream).and_then(|()| body(gemm))
}

/// Raises if a GPU has found wrong offsets or counts in a call that has returned, or in the replay
/// of a graph. It does not wait, so synchronise the stream first. A fault is raised once.
#[pyfunction]
pub(super) fn check_gemms(py: Python<'_>) -> PyResult<()> {
    gpu::release_finished();
    py.detach(|| lock(&GEMMS).values().try_for_each(Gemm::check)).map_err(|error| raise(py, error))
}
