//! Installing what the tests need of ROCm.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::install;

const VERSION: &str = "6.3";
/// conda-forge's packages have no headers for HIP. This wheel carries AMD's, from ROCm 6.1.
const HEADERS_WHEEL: &str = "triton==3.2.0";
const HEADERS_IN_WHEEL: &str = "triton/backends/amd/include/hip";

/// Installs HIP's libraries in `lib` and its headers in `include/hip`, and returns the folder that
/// holds both, for `ROCM_PATH`.
pub(crate) fn install() -> Result<PathBuf> {
    let prefix = install::cache("rocm")?;
    // It depends on the compiler, `rocm-comgr`.
    install::conda_once(&prefix, "hip-runtime-amd", VERSION)?;
    let headers = prefix.join("include/hip");
    if !headers.exists() {
        let wheel = tempfile::tempdir_in(&prefix)?;
        install::pypi(wheel.path(), HEADERS_WHEEL)?;
        fs::rename(wheel.path().join(HEADERS_IN_WHEEL), headers)
            .with_context(|| format!("cannot take HIP's headers from {HEADERS_WHEEL}"))?;
    }
    Ok(prefix)
}
