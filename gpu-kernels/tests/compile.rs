//! Every kernel compiles for every supported architecture. This takes NVRTC or hipRTC, and no
//! GPU.

use tenon_gpu_kernels::KernelSource;
use tenon_gpu_kernels::runtime::compiler::{Target, cached_in, compile, with_headers};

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

/// The target ids that an MI250 and an MI300 report.
const AMD_CHIPS: [&str; 2] = ["gfx90a:sramecc+:xnack-", "gfx942:sramecc+:xnack-"];

macro_rules! header {
    ($file:literal) => {
        include_str!(concat!("../../transport-ibgda/kernels/", $file))
    };
}

const QUEUE: (&str, &str) = ("queue.cuh", header!("queue.cuh"));
/// The headers of ibgda's proxy mode, and of its direct mode on each card.
const RMA_HEADERS: [(&str, &[(&str, &str)]); 4] = [
    ("proxy", &[("rma.cuh", header!("proxy.cuh"))]),
    ("mlx5", &[("rma.cuh", header!("mlx5.cuh")), QUEUE]),
    ("bnxt_re", &[("rma.cuh", header!("bnxt_re.cuh")), QUEUE]),
    ("ionic", &[("rma.cuh", header!("ionic.cuh")), QUEUE]),
];
const SENDERS: [(&str, &str); 4] =
    sources! { "ep_chunks.cu" "ep_ll_send.cu" "channel_rma.cu" "collective.cu" };

fn all_sources() -> impl Iterator<Item = KernelSource> {
    SOURCES.map(|(name, text)| KernelSource::new(name, text)).into_iter().chain([USES_THE_CHANNEL])
}

/// Compiles for one of AMD's chips, and fails if a kernel spills vector registers or has any other
/// use for scratch memory. hipRTC has no option for that, so this reads the code object's metadata.
/// Scalar registers may spill, since without scratch they move to a vector register's lanes.
fn compile_for_amd(source: &KernelSource, chip: &'static str) -> Result<(), String> {
    let code = compile(source, chip, &[]).map_err(|error| error.to_string())?;
    // The metadata is MessagePack, in which a number follows its key, and zero is a zero byte.
    for key in [".vgpr_spill_count", ".private_segment_fixed_size"] {
        let entries = code.windows(key.len() + 1).filter(|bytes| bytes.starts_with(key.as_bytes()));
        let are_zero = Vec::from_iter(entries.map(|entry| entry[key.len()] == 0));
        if are_zero.is_empty() || are_zero.contains(&false) {
            return Err(format!("on {chip}, which kernels have a {key} of zero: {are_zero:?}"));
        }
    }
    match waits_for_every_write_back(&code) {
        true => Ok(()),
        false => Err(format!("on {chip}, a release does not wait for its write-back of L2")),
    }
}

/// Whether each `buffer_wbl2` is soon followed by `s_waitcnt vmcnt(0)`. Without that a signal could
/// overtake its data, which no test on a CPU would show.
fn waits_for_every_write_back(code: &[u8]) -> bool {
    let words = Vec::from_iter(code.as_chunks().0.iter().copied().map(u32::from_le_bytes));
    let mut write_backs = words.windows(8).filter(|words| words[0] & 0xffff_3fff == 0xe0a0_0000);
    write_backs.all(|words| words.iter().any(|word| word & 0xffff_c00f == 0xbf8c_0000))
}

#[test]
fn the_list_of_sources_has_every_kernel_file() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap();
    for file in folder.map(|file| file.unwrap().file_name().into_string().unwrap()) {
        assert!(!file.ends_with(".cu") || SOURCES.iter().any(|(name, _)| *name == file), "{file}");
    }
}

#[test]
#[ignore = "needs NVRTC; run `cargo xtask cuda`"]
fn for_nvidia_every_kernel_compiles_with_no_spills() {
    for source in all_sources() {
        for architecture in [80, 90, 100] {
            let cubin = compile(&source, architecture, &NO_SPILLS)
                .unwrap_or_else(|error| panic!("{error}"));
            assert!(cubin.starts_with(b"\x7fELF"));
        }
    }
}

#[test]
#[ignore = "needs NVRTC; run `cargo xtask cuda`"]
fn for_nvidia_the_grouped_gemm_compiles_with_no_spills_for_tensor_cores_that_take_fp8() {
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
fn for_nvidia_every_kernel_that_sends_compiles_for_every_rma_header_with_no_spills() {
    for (name, headers) in RMA_HEADERS {
        for (file, text) in SENDERS {
            // That one takes seconds, so it is compiled for only one architecture here.
            let architectures = if file == "collective.cu" { &[90][..] } else { &[80, 90, 100] };
            for &architecture in architectures {
                let source = with_headers(KernelSource::new(file, text), headers);
                compile(&source, architecture, &NO_SPILLS)
                    .unwrap_or_else(|error| panic!("with {name}: {error}"));
            }
        }
    }
}

#[test]
#[ignore = "needs hipRTC; run `cargo xtask hip`"]
fn for_amd_every_kernel_compiles_with_no_spills() {
    for (index, source) in all_sources().enumerate() {
        let file = SOURCES.get(index).map_or("channel.cu", |(file, _)| file);
        for chip in AMD_CHIPS {
            compile_for_amd(&source, chip).unwrap_or_else(|error| panic!("{file}: {error}"));
        }
    }
}

#[test]
#[ignore = "needs hipRTC; run `cargo xtask hip`"]
fn for_amd_every_kernel_that_sends_compiles_for_every_rma_header_with_no_spills() {
    for (name, headers) in RMA_HEADERS {
        for (file, text) in SENDERS {
            for chip in AMD_CHIPS {
                compile_for_amd(&with_headers(KernelSource::new(file, text), headers), chip)
                    .unwrap_or_else(|error| panic!("{file} with {name}: {error}"));
            }
        }
    }
}

#[test]
#[ignore = "needs hipRTC; run `cargo xtask hip`"]
fn for_amd_a_spill_is_found() {
    let greedy = r#"extern "C" __global__ void __launch_bounds__(1024) greedy(volatile float* x) {
        float kept[200];
        #pragma unroll
        for (int i = 0; i < 200; i++) kept[i] = x[i];
        #pragma unroll
        for (int i = 0; i < 200; i++) x[i] = kept[199 - i];
    }"#;
    let error = compile_for_amd(&KernelSource::new("greedy.cu", greedy), "gfx942").unwrap_err();
    assert!(error.contains(".vgpr_spill_count of zero: [false]"), "{error}");
}

#[test]
#[ignore = "needs hipRTC; run `cargo xtask hip`"]
fn for_amd_a_write_back_with_no_wait_is_found() {
    let hasty = r#"extern "C" __global__ void hasty(int* flag) {
        asm volatile("buffer_wbl2" : : : "memory");
        *flag = 1;
    }"#;
    for chip in AMD_CHIPS {
        let error = compile_for_amd(&KernelSource::new("hasty.cu", hasty), chip).unwrap_err();
        assert!(error.contains("does not wait for its write-back"), "{error}");
    }
}

#[test]
#[ignore = "needs NVRTC; run `cargo xtask cuda`"]
fn for_nvidia_a_spill_is_an_error() {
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
fn for_nvidia_the_cache_keeps_a_file_for_each_architecture_and_replaces_a_damaged_one() {
    check_cache(90.into(), 80.into());
}

#[test]
#[ignore = "needs hipRTC; run `cargo xtask hip`"]
fn for_amd_the_cache_keeps_a_file_for_each_target_id_and_replaces_a_damaged_one() {
    check_cache("gfx942:xnack-".into(), "gfx942:xnack+".into());
}

fn check_cache(target: Target, other: Target) {
    let folder = tempfile::tempdir().unwrap();
    let get = |target| cached_in(folder.path(), &USES_THE_CHANNEL, target).unwrap();
    let files =
        || Vec::from_iter(folder.path().read_dir().unwrap().map(|file| file.unwrap().path()));
    let (cubin, file) = (get(target), files().remove(0));
    let written = || file.metadata().unwrap().modified().unwrap();
    let first = written();
    assert!(get(target) == cubin && written() == first, "it was compiled again");

    let whole = std::fs::read(&file).unwrap();
    std::fs::write(&file, &whole[..whole.len() / 2]).unwrap();
    let again = get(target);
    assert!(again.len() == cubin.len() && std::fs::read(&file).unwrap().ends_with(&again));
    assert!(get(other) != cubin && files().len() == 2);
}
