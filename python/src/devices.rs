//! Opens GPUs, and has the vendors' libraries found in Python's wheels, such as those that PyTorch
//! installs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tenon::Result;
use tenon::gpu::{Gpu, Vendor};
use tenon_gpu_kernels::ext;
use tenon_gpu_kernels::runtime::Library;
use tenon_transport_core::net::forks;

use crate::error::invalid;
use crate::mutex::lock;

/// By the count of forks when each was opened, and its number. Locked only with the GIL.
static OPENED: Mutex<BTreeMap<(u64, usize), Gpu>> = Mutex::new(BTreeMap::new());

/// Adds the wheels' folders to the search for libraries, once. It must come before the first call
/// that loads a runtime.
fn search_wheels(py: Python<'_>) -> Result<()> {
    static SEARCHED: PyOnceLock<()> = PyOnceLock::new();
    let search = || -> PyResult<()> {
        let folders = py.import("tenon._gpu")?.call_method0("library_folders")?;
        folders.extract::<Vec<PathBuf>>()?.into_iter().for_each(Library::search_in);
        Ok(())
    };
    let searched = SEARCHED.get_or_try_init(py, search);
    searched.copied().map_err(|error| invalid(format!("cannot look in Python's wheels: {error}")))
}

/// The number of the GPU whose memory holds `address`, if any does.
pub(crate) fn ordinal_of(py: Python<'_>, address: u64) -> Result<Option<usize>> {
    search_wheels(py).and_then(|()| ext::ordinal_of(address))
}

/// Says why an array on a GPU of `vendor` cannot be used, if this process uses the other's GPUs.
/// If it has no GPU at all, opening one reports that.
#[inline]
pub(crate) fn require_vendor(py: Python<'_>, vendor: Vendor) -> Result<(), String> {
    match search_wheels(py).and_then(|()| Vendor::of_process()) {
        Ok(own) if own != vendor => Err(format!(
            "is on a GPU of {vendor}'s, but this process uses {own}'s; set TENON_GPU_RUNTIME={}",
            vendor.runtime().to_lowercase()
        )),
        _ => Ok(()),
    }
}

/// Opens the GPU of this number. No GPU's library is looked for or loaded before it is needed.
pub(crate) fn open(py: Python<'_>, ordinal: usize) -> Result<Gpu> {
    search_wheels(py)?;
    let gpu = Gpu::open(ordinal)?;
    lock(&OPENED).entry((forks(), ordinal)).or_insert_with(|| gpu.clone());
    Ok(gpu)
}

/// The GPUs that this process has opened, and not those of a parent that forked it.
pub(crate) fn opened(_: Python<'_>) -> Vec<Gpu> {
    let all = lock(&OPENED);
    all.iter().filter(|((at, _), _)| *at == forks()).map(|(_, gpu)| gpu.clone()).collect()
}
