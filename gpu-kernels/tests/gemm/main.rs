//! Grouped GEMM on a GPU, with layouts in device memory and on the host, against the CPU's.
//!
//! Elements are small integers, so that every sum is exact in any order and results must be equal.

#[path = "../stand_in/mod.rs"]
mod stand_in;

mod fnuz;
mod fp8;
mod streams;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use tenon_cpu_kernels::gemm::ext::LayoutExt;
use tenon_cpu_kernels::{Float, bf16, f16, gemm as cpu};
use tenon_gpu_kernels::gemm::{Gemm, Layout, Weights};
use tenon_gpu_kernels::runtime::{Event, Library};
use tenon_gpu_kernels::{Gpu, GpuBuffer, Stream};
use tenon_transport_core::{ErrorKind, Result};

/// What `y` holds at first. No sum of integers equals it.
const UNTOUCHED: f32 = 0.5;

#[derive(Clone, Copy, Debug)]
enum Rows<'a> {
    Contiguous(&'a [u32]),
    Padded(&'a [u32], &'a [u32]),
    Masked(usize, &'a [u32]),
}

impl<'a> Rows<'a> {
    fn on_host(self) -> cpu::Layout<'a> {
        match self {
            Self::Contiguous(offsets) => cpu::Layout::contiguous(offsets),
            Self::Padded(offsets, counts) => cpu::Layout::padded(offsets, counts),
            Self::Masked(slab_rows, counts) => cpu::Layout::masked(slab_rows, counts),
        }
    }

    fn on_device<R>(self, stream: &Stream, body: impl FnOnce(Layout<'_>) -> R) -> R {
        let upload = |list| stream.upload::<u32>(list).unwrap();
        match self {
            Self::Contiguous(offsets) => body(Layout::contiguous(&upload(offsets))),
            Self::Padded(offsets, counts) => {
                body(Layout::padded(&upload(offsets), &upload(counts)))
            }
            Self::Masked(slab_rows, counts) => body(Layout::masked(slab_rows, &upload(counts))),
        }
    }
}

/// The same operands on the host and on the GPU.
struct Case<T> {
    stream: Stream,
    gemm: Gemm,
    shape: [usize; 3],
    host: [Vec<T>; 2],
    x: GpuBuffer<T>,
    w: GpuBuffer<T>,
    y: GpuBuffer<T>,
}

impl<T: Float> Case<T> {
    fn new(rows: usize, shape @ [groups, n, k]: [usize; 3]) -> Self {
        let stream = Gpu::open(0).unwrap().stream().unwrap();
        let mut rng = fastrand::Rng::with_seed(0);
        let host = [rows * k, groups * n * k]
            .map(|len| (0..len).map(|_| T::from_f32(rng.i8(-8..=8).into())).collect::<Vec<_>>());
        let [x, w] = host.each_ref().map(|values| stream.upload(values).unwrap());
        let y = stream.upload(&vec![T::from_f32(UNTOUCHED); rows * n]).unwrap();
        Self { gemm: Gemm::new(&stream).unwrap(), stream, shape, host, x, w, y }
    }

    fn multiply<'a>(&mut self, layout: impl Into<Layout<'a>>) -> Result<()> {
        let [groups, n, k] = self.shape;
        self.gemm.grouped(&self.x, Weights::new(&self.w, groups, n, k)?, layout, &mut self.y)
    }

    fn by_kernel(&mut self, rows: Rows<'_>) -> Result<()> {
        rows.on_device(&self.stream.clone(), |layout| self.multiply(layout))
    }

    fn with_host_layout(&mut self, rows: Rows<'_>) -> Result<()> {
        self.multiply(rows.on_host())
    }

    /// Asserts that `y` holds what the CPU makes of `rows`, and that the rest is untouched.
    #[track_caller]
    fn assert_holds(&self, rows: Rows<'_>) {
        let ([groups, n, k], [x, w], layout) = (self.shape, &self.host, rows.on_host());
        let (used, weights) = (layout.check(groups).unwrap(), cpu::Weights::new(w, groups, n, k));
        let mut expected = vec![T::from_f32(UNTOUCHED); self.y.len()];
        cpu::grouped(&x[..used * k], weights.unwrap(), layout, &mut expected[..used * n]).unwrap();
        for (i, (y, expected)) in
            self.stream.download(&self.y).unwrap().iter().zip(expected).enumerate()
        {
            let (row, column, shape) = (i / n, i % n, self.shape);
            assert_eq!(y.to_f32(), expected.to_f32(), "at {row}, {column} of {shape:?}, {rows:?}");
        }
    }
}

#[track_caller]
fn check<T: Float>(
    by: fn(&mut Case<T>, Rows<'_>) -> Result<()>,
    rows: Rows<'_>,
    shape: [usize; 3],
) {
    let mut case = Case::new(rows.on_host().check(shape[0]).unwrap(), shape);
    by(&mut case, rows).unwrap();
    case.assert_holds(rows);
}

#[track_caller]
fn assert_refused(result: Result<()>, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

/// Whether this process has `folder` first on the loader's path, as for [`with_variable`].
fn loading_from(folder: &Path) -> bool {
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let path = env::join_paths([folder.to_owned()].into_iter().chain(env::split_paths(&inherited)));
    with_variable("LD_LIBRARY_PATH", &path.unwrap())
}

/// Whether this process was started with the variable. If not, runs the calling test in one that is.
fn with_variable(name: &str, value: &OsStr) -> bool {
    const MARK: &str = "VARIABLE_IS_SET";
    if env::var_os(MARK).is_some() {
        return true;
    }
    let mut test = Command::new(env::current_exe().unwrap());
    test.args([thread::current().name().unwrap(), "--exact", "--ignored"]);
    let output = test.env(name, value).env(MARK, "1").output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    false
}

const LAYOUTS: [Rows<'_>; 3] = [
    Rows::Contiguous(&[0, 0, 1, 20, 20]),
    Rows::Padded(&[2, 10, 10, 34, 40], &[3, 0, 24, 1]),
    Rows::Masked(9, &[9, 0, 1, 5]),
];

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn the_kernel_agrees_with_the_cpu_in_every_layout_and_type() {
    for rows in LAYOUTS {
        check::<bf16>(Case::by_kernel, rows, [4, 24, 72]);
        check::<f16>(Case::by_kernel, rows, [4, 8, 8]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn the_kernel_is_right_on_both_sides_of_every_edge_of_a_tile() {
    // Groups of 32, 33, 64, 65, 128 and 129 rows.
    check::<bf16>(Case::by_kernel, Rows::Contiguous(&[0, 32, 65, 129, 194, 322, 451]), [6, 40, 64]);
    check::<f16>(Case::by_kernel, Rows::Contiguous(&[0, 3, 133]), [2, 264, 56]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn pipelines_of_every_depth_run_on_from_one_tile_into_the_next() {
    let blocks = Gpu::open(0).unwrap().multiprocessors() as usize;
    // Some blocks get two tiles of different heights, each of more stages than the ring holds.
    let counts: Vec<_> = (0..blocks + 2).map(|group| [1, 40, 7][group % 3]).collect();
    for kib in [99, 163, 227] {
        let mut case = Case::<bf16>::new(counts.len() * 40, [counts.len(), 16, 264]);
        case.gemm = case.gemm.max_shared_memory(kib << 10);
        case.by_kernel(Rows::Masked(40, &counts)).unwrap();
        case.assert_holds(Rows::Masked(40, &counts));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_few_blocks_claim_many_tiles_of_one_stage_each() {
    let counts: Vec<_> = (0..30).map(|group| group % 4).collect();
    for blocks in [1, 3] {
        let mut case = Case::<f16>::new(30 * 3, [30, 8, 8]);
        case.gemm.set_stream(&case.stream.limited_to(blocks).unwrap()).unwrap();
        case.by_kernel(Rows::Masked(3, &counts)).unwrap();
        case.assert_holds(Rows::Masked(3, &counts));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn there_may_be_more_groups_than_one_launch_takes() {
    let mut counts = [0; 300];
    for group in [0, 255, 256, 299] {
        counts[group] = 2;
    }
    check::<bf16>(Case::by_kernel, Rows::Masked(2, &counts), [300, 8, 8]);
    check::<bf16>(Case::with_host_layout, Rows::Masked(2, &[1; 300]), [300, 8, 8]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn any_size_may_be_zero() {
    for by in [Case::<bf16>::by_kernel, Case::with_host_layout] {
        check(by, Rows::Contiguous(&[0]), [0, 8, 8]);
        check(by, Rows::Contiguous(&[0, 0, 0]), [2, 8, 8]);
        check(by, Rows::Masked(3, &[0, 0]), [2, 8, 8]);
        check(by, Rows::Masked(3, &[2, 1]), [2, 0, 8]);
        check(by, Rows::Masked(3, &[2, 1]), [2, 8, 0]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn empty_matrices_may_start_anywhere() {
    let Case { stream, mut gemm, x, mut y, .. } = Case::<bf16>::new(1, [1, 8, 8]);
    let (empty, offsets) = (x.get(1..1).unwrap(), stream.upload(&[0u32, 1]).unwrap());
    let weights = Weights::new(empty, 1, 8, 0).unwrap();
    gemm.grouped(empty, weights, Layout::contiguous(&offsets), &mut y).unwrap();
    assert_eq!(stream.download(&y).unwrap(), [bf16::ZERO; 8]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn rows_after_the_last_offset_on_the_device_are_untouched() {
    let (mut case, rows) = (Case::<bf16>::new(10, [2, 8, 16]), Rows::Contiguous(&[1, 4, 6]));
    case.by_kernel(rows).unwrap();
    case.assert_holds(rows);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn wrong_offsets_and_counts_on_the_device_are_an_error_at_the_next_check() {
    const HUGE: u32 = u32::MAX;
    for (given, words) in [
        (Rows::Contiguous(&[0, 4, 11]), "`offsets[2]` is 11, but `x` and `y` have 10 rows"),
        (Rows::Contiguous(&[0, 5, 4]), "`offsets[2]` is 4, but `offsets[1]` is 5"),
        (Rows::Contiguous(&[HUGE, 7, 9]), "`offsets[1]` is 7, but `offsets[0]` is 4294967295"),
        (Rows::Contiguous(&[11, HUGE - 1, HUGE]), "`offsets[1]` is 4294967294, but `x`"),
        (Rows::Padded(&[0, 3, 99], &[3, 0]), "`offsets[2]` is 99"),
        (Rows::Padded(&[0, 3, 10], &[4, 1]), "`counts[0]` is 4, but the group has room for 3"),
        (Rows::Masked(5, &[5, HUGE]), "`counts[1]` is 4294967295, but the group has room for 5"),
    ] {
        let mut case = Case::<bf16>::new(10, [2, 8, 16]);
        case.by_kernel(given).unwrap();
        assert_refused(case.stream.download(&case.y).map(drop), words);
        case.assert_holds(Rows::Contiguous(&[0, 0, 0]));
        case.by_kernel(Rows::Masked(5, &[5, 2])).unwrap();
        case.assert_holds(Rows::Masked(5, &[5, 2]));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn every_check_finds_the_first_wrong_group_even_in_a_later_launch_or_with_no_rows() {
    let mut case = Case::<f16>::new(0, [600, 8, 8]);
    let mut offsets = [0; 601];
    (offsets[300], offsets[310], offsets[550]) = (1, 2, 3);
    let offsets = case.stream.upload(&offsets).unwrap();
    type Check = fn(&mut Case<f16>) -> Result<()>;
    let checks: [Check; 3] = [
        |case| case.stream.synchronize(),
        |case| case.gemm.check(),
        |case| case.with_host_layout(Rows::Contiguous(&[0; 601])),
    ];
    for check in checks {
        case.multiply(Layout::contiguous(&offsets)).unwrap();
        // An event waits and checks nothing, as another library would.
        let event = Event::new(case.stream.gpu()).unwrap();
        event.record(&case.stream).and_then(|()| event.synchronize()).unwrap();
        assert_refused(check(&mut case), "`offsets[300]` is 1, but `x` and `y` have 0 rows");
        check(&mut case).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn the_kernel_reads_the_offsets_that_earlier_work_on_the_stream_leaves() {
    let mut case = Case::<f16>::new(6, [2, 8, 8]);
    let later = case.stream.upload(&[0, 4, 6]).unwrap();
    let mut offsets = case.stream.zeros::<u32>(3).unwrap();
    case.stream.copy(&mut offsets, &later).unwrap();
    case.multiply(Layout::contiguous(&offsets)).unwrap();
    case.assert_holds(Rows::Contiguous(&[0, 4, 6]));
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_layout_on_the_host_agrees_with_the_cpu_in_every_kind_and_type() {
    for rows in LAYOUTS {
        // The odd shape leaves matrices too poorly aligned for cuBLAS's grouped call, and for matrix
        // cores.
        for shape in [[4, 24, 72], [4, 5, 7]] {
            check::<bf16>(Case::with_host_layout, rows, shape);
            check::<f16>(Case::with_host_layout, rows, shape);
            check::<f32>(Case::with_host_layout, rows, shape);
        }
    }
    check::<f32>(Case::with_host_layout, Rows::Contiguous(&[0, 64, 129]), [2, 130, 33]);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn a_layout_on_the_host_takes_matrices_at_any_address() {
    let Case { stream, mut gemm, host, x, w, mut y, .. } = Case::<bf16>::new(2, [2, 8, 8]);
    let weights = Weights::new(w.get(3..67).unwrap(), 1, 8, 8).unwrap();
    let (x, layout) = (x.get(1..9).unwrap(), cpu::Layout::contiguous(&[0, 1]));
    gemm.grouped(x, weights, layout, y.get_mut(5..13).unwrap()).unwrap();
    let mut expected = [bf16::from_f32(UNTOUCHED); 16];
    let weights = cpu::Weights::new(&host[1][3..67], 1, 8, 8).unwrap();
    cpu::grouped(&host[0][1..9], weights, layout, &mut expected[5..13]).unwrap();
    assert_eq!(stream.download(&y).unwrap(), expected);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn calls_that_are_queued_together_keep_their_own_layouts_from_the_host() {
    let mut case = Case::<bf16>::new(64, [16, 32, 256]);
    for group in 0..16 {
        let mut counts = [0; 16];
        counts[group] = 3;
        case.with_host_layout(Rows::Masked(4, &counts)).unwrap();
    }
    case.assert_holds(Rows::Masked(4, &[3; 16]));
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn bad_arguments_are_named_and_leave_the_gpu_usable() {
    let rows = Rows::Contiguous(&[0, 1, 4]);
    let mut case = Case::<bf16>::new(4, [2, 8, 16]);
    assert_refused(case.by_kernel(Rows::Contiguous(&[0, 4])), "`offsets` has 2 entries");
    assert_refused(case.by_kernel(Rows::Masked(2, &[1, 1, 1])), "`counts` has 3 entries");
    assert_refused(case.by_kernel(Rows::Masked(3, &[1, 1])), "`y` has 32 elements");
    assert_refused(case.by_kernel(Rows::Masked(usize::MAX, &[1, 1])), "`y` has 32 elements");
    assert_refused(case.with_host_layout(Rows::Contiguous(&[0, 5, 4])), "must not decrease");
    assert_refused(case.with_host_layout(Rows::Masked(2, &[1, 3])), "`counts[1]` is 3");
    assert_refused(Weights::new(&case.w, 2, 8, 8).map(drop), "`weights` has 256 elements");
    assert_refused(Weights::new(case.w.get(..0).unwrap(), 0, 1 << 31, 8).map(drop), "under 2³¹");
    assert_refused(Case::<f32>::new(4, [2, 8, 8]).by_kernel(rows), "bf16 or f16, not f32");
    assert_refused(Case::<f16>::new(4, [2, 12, 8]).by_kernel(rows), "n is 12 and k is 8");
    assert_refused(Case::<f16>::new(4, [2, 8, 9]).by_kernel(rows), "multiples of 8");

    let offsets = case.stream.upload(&[0, 1, 2]).unwrap();
    let weights = Weights::new(&case.w, 2, 8, 16).unwrap();
    for (x, words) in [(0..48, "`x` has 48 elements"), (1..33, "align")] {
        let (x, y) = (case.x.get(x).unwrap(), case.y.get_mut(..16).unwrap());
        assert_refused(case.gemm.grouped(x, weights, Layout::contiguous(&offsets), y), words);
    }

    case.assert_holds(Rows::Contiguous(&[0, 0, 0]));
    case.by_kernel(rows).unwrap();
    case.assert_holds(rows);
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn without_nvidia_cublas_the_error_says_what_to_install_and_the_kernel_still_runs() {
    // The loader stops at the first file that has the name, even if it is no library.
    let folder = tempfile::tempdir().unwrap();
    for version in ["", ".11", ".12", ".13"] {
        fs::write(folder.path().join(format!("libcublas.so{version}")), "").unwrap();
    }
    if loading_from(folder.path()) {
        let (mut case, rows) = (Case::<bf16>::new(2, [1, 8, 8]), Rows::Contiguous(&[0, 2]));
        let error = case.with_host_layout(rows).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("nvidia-cublas"), "{error}");
        case.by_kernel(rows).unwrap();
        case.assert_holds(rows);
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_an_nvidia_cublas_before_12_5_gets_a_loop_of_plain_gemms() {
    let folder = env::var("STAND_IN_OLD_CUBLAS").unwrap();
    if loading_from(folder.as_ref()) {
        Library::search_in(folder);
        assert_eq!(Library::Cublas.version().unwrap(), (12, 4));
        for rows in LAYOUTS {
            check::<bf16>(Case::with_host_layout, rows, [4, 24, 72]);
        }
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_amd_gfx90a_agrees_with_the_cpu() {
    if with_variable("STAND_IN_ARCHITECTURE", "gfx90a".as_ref()) {
        let rows = Rows::Contiguous(&[0, 3, 43, 173]);
        check::<bf16>(Case::by_kernel, rows, [3, 264, 72]);
        check::<f16>(Case::with_host_layout, rows, [3, 24, 136]);
        check::<f32>(Case::with_host_layout, rows, [3, 5, 7]);
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_buffer_of_the_second_gpu_is_refused() {
    let (mut case, rows) = (Case::<f16>::new(2, [1, 8, 8]), Rows::Contiguous(&[0, 2]));
    let other = Gpu::open(1).unwrap().stream().unwrap();
    let offsets = other.upload(&[0, 2]).unwrap();
    assert_refused(case.multiply(Layout::contiguous(&offsets)), "`offsets` is on GPU 1");
    case.w = other.zeros(64).unwrap();
    assert_refused(case.by_kernel(rows), "`weights` is on GPU 1");
    assert_refused(case.with_host_layout(rows), "`weights` is on GPU 1");
}
