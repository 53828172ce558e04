//! The text of kernels and of the headers that they include, embedded in the program.

use crate::runtime::layout::Layout;

/// The [`KernelSource`] of a file in `kernels/`.
macro_rules! source {
    ($file:literal) => {
        $crate::KernelSource::new(
            $file,
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $file)),
        )
    };
}

/// The headers that any source may include.
pub(super) static HEADERS: &[KernelSource] = &[
    source!("channel.cuh"),
    source!("fifo.cuh"),
    source!("rma.cuh"),
    source!("collective.cuh"),
    source!("collective_plan.cuh"),
    source!("reduce.cuh"),
    source!("ep.cuh"),
    source!("ep_ll.cuh"),
    source!("ep_rings.cuh"),
    source!("ep_routing.cuh"),
    source!("ep_rows.cuh"),
    source!("ep_sums.cuh"),
    source!("ep_tokens.cuh"),
    source!("e4m3.cuh"),
    source!("fault.cuh"),
    source!("gemm_epilogue.cuh"),
    source!("gemm_fragments.cuh"),
    source!("gemm_pipeline.cuh"),
    source!("gemm_tiles.cuh"),
    source!("vendor.cuh"),
    source!("amdgcn.cuh"),
    source!("ptx.cuh"),
    source!("types.cuh"),
];

/// The text of a `.cu` file. It may include Tenon's headers, such as `channel.cuh`, and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelSource {
    pub(crate) name: &'static str,
    pub(crate) text: &'static str,
    /// The names and texts of headers that join Tenon's, or take their places.
    pub(crate) headers: &'static [(&'static str, &'static str)],
    /// The structs of the source that Rust mirrors.
    pub(crate) layouts: &'static [Layout],
}

impl KernelSource {
    /// Wraps the `text` of a source, which the compiler's messages will call `name`.
    pub const fn new(name: &'static str, text: &'static str) -> Self {
        Self { name, text, headers: &[], layouts: &[] }
    }

    /// The same source, which compiles only if its structs have these layouts, from `layout!`.
    pub(crate) const fn mirroring(self, layouts: &'static [Layout]) -> Self {
        Self { layouts, ..self }
    }
}
