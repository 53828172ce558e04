//! Every kernel compiles for every supported architecture. This takes NVRTC, and no GPU.

use tenon_gpu_kernels::KernelSource;
use tenon_gpu_kernels::runtime::compiler::{cached_in, compile, with_headers};

const NO_SPILLS: [&str; 2] =
    ["--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"];
const USES_THE_CHANNEL: KernelSource = KernelSource::new("channel.cu", include_str!("channel.cu"));

macro_rules! sources {
    ($($file:literal)*) => { [$(($file, include_str!(concat!("../kernels/", $file)))),*] };
}

/// The names and texts of Tenon's kernels. They are embedded, since this program also runs on hosts
/// that do not have the sources.
const SOURCES: [(&str, &str); 12] = sources! {
    "gemm_fp8.cu" "gemm_any.cu" "experts.cu"
    "ep_ll_send.cu" "ep_ll_receive.cu"
    "ep_gather.cu" "ep_chunks.cu" "ep_route.cu" "ep_scatter.cu" "gemm.cu" "channel_rma.cu" "collective.cu"
};

#[test]
fn the_list_of_sources_has_every_kernel_file() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap();
    for file in folder.map(|file| file.unwrap().file_name().into_string().unwrap()) {
        assert!(!file.ends_with(".cu") || SOURCES.iter().any(|(name, _)| *name == file), "{file}");
    }
}

#[test]
#[ignore = "needs NVRTC; run `cargo xtask cuda`"]
fn every_kernel_compiles_with_no_spills() {
    for source in
        SOURCES.map(|(name, text)| KernelSource::new(name, text)).iter().chain([&USES_THE_CHANNEL])
    {
        for architecture in [80, 90, 100] {
            let cubin =
                compile(source, architecture, &NO_SPILLS).unwrap_or_else(|error| panic!("{error}"));
            assert!(cubin.starts_with(b"\x7fELF"));
        }
    }
}

#[test]
#[ignore = "needs NVRTC; run `cargo xtask cuda`"]
fn the_grouped_gemm_compiles_with_no_spills_for_tensor_cores_that_take_fp8() {
    for (name, text) in
        SOURCES.into_iter().filter(|(name, _)| name.starts_with("gemm") || *name == "experts.cu")
    {
        for architecture in [89, 120] {
            compile(&KernelSource::new(name, text), architecture, &NO_SPILLS)
                .unwrap_or_else(|error| panic!("{error}"));
        }
    }
}

#[test]
#[ignore = "needs NVRTC; run `cargo xtask cuda`"]
fn every_kernel_that_sends_compiles_for_every_rma_header_with_no_spills() {
    macro_rules! header {
        ($file:literal) => {
            include_str!(concat!("../../transport-ibgda/kernels/", $file))
        };
    }
    const QUEUE: (&str, &str) = ("queue.cuh", header!("queue.cuh"));
    const RMA_HEADERS: [(&str, &[(&str, &str)]); 4] = [
        ("proxy", &[("rma.cuh", header!("proxy.cuh"))]),
        ("mlx5", &[("rma.cuh", header!("mlx5.cuh")), QUEUE]),
        ("bnxt_re", &[("rma.cuh", header!("bnxt_re.cuh")), QUEUE]),
        ("ionic", &[("rma.cuh", header!("ionic.cuh")), QUEUE]),
    ];
    let senders = [
        KernelSource::new("ep_chunks.cu", include_str!("../kernels/ep_chunks.cu")),
        KernelSource::new("ep_ll_send.cu", include_str!("../kernels/ep_ll_send.cu")),
        KernelSource::new("channel_rma.cu", include_str!("../kernels/channel_rma.cu")),
    ];
    // This one takes seconds, so it is compiled for only one architecture here.
    let slow = (KernelSource::new("collective.cu", include_str!("../kernels/collective.cu")), 90);
    for (name, headers) in RMA_HEADERS {
        let all = senders.into_iter().flat_map(|source| [80, 90, 100].map(|it| (source, it)));
        for (source, architecture) in all.chain([slow]) {
            compile(&with_headers(source, headers), architecture, &NO_SPILLS)
                .unwrap_or_else(|error| panic!("with {name}: {error}"));
        }
    }
}

#[test]
#[ignore = "needs NVRTC; run `cargo xtask cuda`"]
fn a_spill_is_an_error() {
    let greedy = r#"extern "C" __global__ void __launch_bounds__(1024, 1) greedy(volatile float* x) {
        float kept[100];
        #pragma unroll
        for (int i = 0; i < 100; i++) kept[i] = x[i];
        #pragma unroll
        for (int i = 0; i < 100; i++) x[i] = kept[99 - i];
    }"#;
    let source = KernelSource::new("greedy.cu", greedy);
    compile(&source, 90, &[]).unwrap();
    let error = compile(&source, 90, &NO_SPILLS).unwrap_err().to_string();
    assert!(error.contains("greedy.cu for sm_90") && error.contains("spill"), "{error}");
}

#[test]
#[ignore = "needs NVRTC; run `cargo xtask cuda`"]
fn the_cache_keeps_a_file_for_each_architecture_and_replaces_one_that_is_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let get = |architecture| cached_in(folder.path(), &USES_THE_CHANNEL, architecture).unwrap();
    let files =
        || Vec::from_iter(folder.path().read_dir().unwrap().map(|file| file.unwrap().path()));
    let (cubin, file) = (get(90), files().remove(0));
    let written = || file.metadata().unwrap().modified().unwrap();
    let first = written();
    assert!(get(90) == cubin && written() == first, "it was compiled again");

    let whole = std::fs::read(&file).unwrap();
    std::fs::write(&file, &whole[..whole.len() / 2]).unwrap();
    assert!(get(90) == cubin && std::fs::read(&file).unwrap() == whole);
    assert!(get(80) != cubin && files().len() == 2);
}
