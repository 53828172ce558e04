//! Which vendor's runtime a process gets, what a missing or unsuitable part of ROCm does to it, and
//! jobs whose ranks have GPUs of both vendors. Each case runs in new processes, which must end
//! normally.

#[path = "../../tests/common/mod.rs"]
mod common;
mod stand_in;

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

use common::assert_error;
use common::processes::{Job, as_rank, this_program};
use tenon::ErrorKind::{Config, InvalidArgument, Unavailable};
use tenon::ep::{Exchange, Mode, Rows, Settings};
use tenon::{DevicePath, Op, Operation};
use tenon_gpu_kernels::runtime::{Event, Library};
use tenon_gpu_kernels::{Architecture, Gpu, GpuSlice, KernelSource, Launch, Vendor};

const RUNTIME: &str = "TENON_GPU_RUNTIME";
const CHIP: &str = "STAND_IN_ARCHITECTURE";
const SOURCE: KernelSource = KernelSource::new("runtime.cu", include_str!("runtime.cu"));

/// Runs `body` in a new process that has these `variables`, and has loaded nothing yet. One test may
/// have several such cases, which it tells apart by their lines.
#[track_caller]
fn in_new_process(variables: &[(&str, &OsStr)], body: impl FnOnce()) {
    const CASE: &str = "IN_NEW_PROCESS";
    let line = std::panic::Location::caller().line().to_string();
    if let Ok(case) = env::var(CASE) {
        return if case == line {
            body()
        };
    }
    let mut test = this_program();
    test.args([thread::current().name().unwrap(), "--exact", "--include-ignored"]);
    let output = test.env(CASE, line).envs(variables.iter().copied()).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "{}: {printed}",
        output.status
    );
}

fn text(value: &str) -> &OsStr {
    value.as_ref()
}

/// A loader's path that has the stand-ins of both vendors.
fn both_stand_ins() -> OsString {
    let folders = |name| Vec::from_iter(env::split_paths(&env::var_os(name).unwrap()));
    env::join_paths([folders("LD_LIBRARY_PATH"), folders("STAND_IN_OTHER_VENDOR")].concat())
        .unwrap()
}

fn vendor() -> Vendor {
    Gpu::open(0).unwrap().vendor()
}

#[test]
fn a_bad_runtime_is_refused_with_the_choices() {
    in_new_process(&[(RUNTIME, text("rocm"))], || {
        let words = ["TENON_GPU_RUNTIME is \"rocm\"", "auto, cuda, hip"];
        assert_error(&Gpu::count().unwrap_err(), Config, &words);
    });
}

#[test]
#[ignore = "needs both stand-ins; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_the_gpu_that_is_present_decides_and_the_setting_breaks_a_tie() {
    let both = both_stand_ins();
    let (both, hidden) = (("LD_LIBRARY_PATH", &*both), text("-1"));
    in_new_process(&[], || {
        let gpu = Gpu::open(0).unwrap();
        assert_eq!((gpu.architecture(), gpu.lanes()), (Architecture::Gfx("gfx942"), 64));
    });
    in_new_process(&[both], || assert_eq!(vendor(), Vendor::Nvidia));
    in_new_process(&[both, (RUNTIME, text("hip"))], || assert_eq!(vendor(), Vendor::Amd));
    in_new_process(&[both, ("CUDA_VISIBLE_DEVICES", hidden)], || assert_eq!(vendor(), Vendor::Amd));
    in_new_process(&[both, ("HIP_VISIBLE_DEVICES", hidden), (RUNTIME, text("hip"))], || {
        let words = ["TENON_GPU_RUNTIME=hip", "there is no GPU", "HIP_VISIBLE_DEVICES"];
        assert_error(&Gpu::open(0).unwrap_err(), Unavailable, &words);
    });
}

#[test]
#[ignore = "needs both stand-ins; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_a_hip_that_another_library_has_loaded_wins_if_it_has_a_gpu() {
    let both = both_stand_ins();
    let both = ("LD_LIBRARY_PATH", &*both);
    let after_loading_hip = || {
        // SAFETY: the name ends in a zero, and the stand-in does nothing when it is loaded.
        assert!(!unsafe { libc::dlopen(c"libamdhip64.so.6".as_ptr(), libc::RTLD_NOW) }.is_null());
        vendor()
    };
    in_new_process(&[both], || assert_eq!(after_loading_hip(), Vendor::Amd));
    in_new_process(&[both, ("HIP_VISIBLE_DEVICES", text("-1"))], || {
        assert_eq!(after_loading_hip(), Vendor::Nvidia);
    });
    in_new_process(&[both], || {
        Library::Hip.version().unwrap();
        assert_eq!(vendor(), Vendor::Nvidia, "asking for a version must not decide");
    });
}

#[test]
#[ignore = "needs ROCm, and a host with no AMD GPU; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_no_library_and_no_driver_are_each_named() {
    let (no_path, hip) = (("LD_LIBRARY_PATH", text("")), (RUNTIME, text("hip")));
    // This is AMD's real library, which finds no /dev/kfd.
    in_new_process(&[no_path, hip], || {
        assert_error(&Gpu::open(0).unwrap_err(), Unavailable, &["there is no GPU", "/dev/kfd"]);
        assert!(Library::Hip.version().unwrap() >= (6, 3) && !stand_in::is_loaded());
    });
    let nowhere = ("ROCM_PATH", text("/no/such/folder"));
    in_new_process(&[no_path, nowhere, ("CUDA_VISIBLE_DEVICES", text("-1"))], || {
        // A host that has ROCm in /opt/rocm still has no GPU.
        let reason =
            if Library::Hip.version().is_ok() { "/dev/kfd" } else { "cannot load libamdhip64" };
        assert_error(&Gpu::count().unwrap_err(), Unavailable, &["For NVIDIA", "For AMD", reason]);
    });
}

#[test]
#[ignore = "needs the stand-in, and no ROCm in /opt/rocm; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_a_missing_hiprtc_is_named_and_then_found_in_a_wheels_folder() {
    let rocm = env::var_os("ROCM_PATH").unwrap();
    in_new_process(&[("ROCM_PATH", text("/no/such/folder")), ("REAL_ROCM", &rocm)], || {
        let gpu = Gpu::open(0).unwrap();
        let error = gpu.kernel(&SOURCE, "count_when_opened").unwrap_err();
        assert_error(&error, Unavailable, &["cannot load libhiprtc", "ROCM_PATH"]);
        assert_eq!(gpu.stream().unwrap().upload(&[1u8]).unwrap().len(), 1);

        let damaged = tempfile::tempdir().unwrap();
        std::fs::write(damaged.path().join("libhiprtc.so.6"), "no library").unwrap();
        Library::search_in(damaged.path());
        let error = Library::Hiprtc.version().unwrap_err();
        assert_error(&error, Unavailable, &["libhiprtc.so.6: file too short"]);

        // In PyTorch's wheel the file's name has no version.
        let wheel = tempfile::tempdir().unwrap();
        let real = PathBuf::from(env::var_os("REAL_ROCM").unwrap()).join("lib");
        for file in real.read_dir().unwrap().map(|file| file.unwrap().file_name()) {
            if !file.to_string_lossy().starts_with("libhiprtc.so.") {
                symlink(real.join(&file), wheel.path().join(&file)).unwrap();
            }
        }
        Library::search_in(wheel.path());
        gpu.kernel(&SOURCE, "count_when_opened").unwrap();
        assert_eq!(Library::Hiprtc.file().unwrap(), wheel.path().join("libhiprtc.so"));
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_a_chip_that_the_kernels_or_the_compiler_do_not_suit_is_named() {
    in_new_process(&[(CHIP, text("gfx1100"))], || {
        assert_error(&Gpu::open(0).unwrap_err(), Unavailable, &["gfx1100", "32 lanes", "gfx90a"]);
    });
    in_new_process(&[(CHIP, text("gfx908"))], || {
        assert_error(&Gpu::open(0).unwrap_err(), Unavailable, &["gfx908", "gfx90a"]);
    });
    in_new_process(&[(CHIP, text("gfx9ff"))], || {
        let error = Gpu::open(0).unwrap().kernel(&SOURCE, "count_when_opened").unwrap_err();
        assert_error(&error, Unavailable, &["libhiprtc", "does not know the chip gfx9ff"]);
    });
}

#[test]
#[ignore = "needs an AMD GPU or the stand-in; run `cargo xtask hip`"]
fn for_amd_a_failure_is_not_left_for_pytorch_to_find() {
    let stream = Gpu::open(0).unwrap().stream().unwrap();
    let last_error = || {
        let function = stand_in::symbol(c"hipGetLastError").unwrap();
        // SAFETY: that is the function's type.
        unsafe { std::mem::transmute::<*mut _, unsafe extern "C" fn() -> i32>(function)() }
    };
    stream.zeros::<u8>(1 << 50).unwrap_err();
    assert_eq!(last_error(), 0);
    let on_host = [0u8];
    // SAFETY: the view is refused before anything uses it.
    stream
        .download(unsafe { GpuSlice::<u8>::from_raw_parts(on_host.as_ptr() as u64, 1) })
        .unwrap_err();
    assert_eq!(last_error(), 0);
}

#[test]
#[ignore = "needs an AMD GPU or the stand-in; run `cargo xtask hip`"]
fn for_amd_an_earlier_event_and_too_large_a_block_spoil_no_capture() {
    in_new_process(&[], || {
        let gpu = Gpu::open(0).unwrap();
        let (stream, event) = (gpu.stream().unwrap(), Event::new(&gpu).unwrap());
        let kernel = gpu.kernel(&SOURCE, "count_when_opened").unwrap();
        event.record(&stream).unwrap();
        stream.synchronize().unwrap();
        let body = || {
            assert!(!tenon_gpu_kernels::ext::is_done(&event)?);
            assert_error(&event.synchronize().unwrap_err(), InvalidArgument, &["being captured"]);
            // SAFETY: the launch is refused.
            let error =
                unsafe { kernel.launch(&stream, Launch::new(1, 2048), &[0u64; 2]) }.unwrap_err();
            assert_error(&error, InvalidArgument, &["threads", "asks for 2048"]);
            Ok(())
        };
        // SAFETY: it captures nothing.
        unsafe { stream.capture(body) }.unwrap();
        assert!(tenon_gpu_kernels::ext::is_done(&event).unwrap());
    });
}

#[test]
#[ignore = "needs an AMD GPU or the stand-in; run `cargo xtask hip`"]
fn for_amd_a_forked_child_gets_an_error() {
    in_new_process(&[], || {
        let gpu = Gpu::open(0).unwrap();
        // SAFETY: no other thread of this process is at work, and the child leaves by `_exit`.
        unsafe {
            let (child, mut status) = (libc::fork(), 1);
            if child == 0 {
                let is_told =
                    gpu.stream().is_err_and(|error| error.to_string().contains("forked child"));
                libc::_exit(i32::from(!is_told));
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
    });
}

/// Three ranks on one host, of which the first has an NVIDIA GPU and the others an AMD one.
fn mixed_job() -> Job {
    let program = |rank| -> Command {
        let mut program = this_program();
        program.env("LD_LIBRARY_PATH", both_stand_ins());
        program.env(RUNTIME, if rank == 0 { "cuda" } else { "hip" });
        program
    };
    Job::start_with(3, "", |_| String::new(), program)
}

#[test]
#[ignore = "needs both stand-ins; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_in_a_mixed_job_collectives_are_staged_between_the_vendors() {
    let Some((mut world, _)) = as_rank() else { return mixed_job().expect_success(0..3) };
    let (rank, stream) = (world.rank(), Gpu::open(0).unwrap().stream().unwrap());
    assert_eq!(stream.gpu().vendor() == Vendor::Nvidia, rank == 0);
    for len in [1, 1000, 300_000] {
        let own = Vec::from_iter((0..len).map(|index| index * (rank as i32 + 1)));
        let mut numbers = stream.upload(&own).unwrap();
        world.run(Operation::all_reduce(stream.on(&mut numbers), Op::Sum)).unwrap();
        assert!(stream.download(&numbers).unwrap().into_iter().eq((0..len).map(|index| index * 6)));
    }
    for peer in (0..3).filter(|&peer| peer != rank) {
        let due = if rank == 0 || peer == 0 { DevicePath::Staged } else { DevicePath::Ipc };
        assert_eq!(world.device_path(peer), Some(due));
    }
}

#[test]
#[ignore = "needs both stand-ins; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_in_a_mixed_job_tokens_go_to_every_expert_and_come_back() {
    const HIDDEN: usize = 384;
    const TOKENS: usize = 70;
    let Some((mut world, _)) = as_rank() else { return mixed_job().expect_success(0..3) };
    let stream = Gpu::open(0).unwrap().stream().unwrap();
    let tokens =
        Vec::from_iter((0..TOKENS * HIDDEN).map(|index| (3 * index + world.rank()) as f32));
    let ids = Vec::from_iter((0..2 * TOKENS as i32).map(|index| index % 3));
    let on_gpu = (stream.upload(&tokens).unwrap(), stream.upload(&ids).unwrap());
    let weights = stream.upload(&[0.5f32; 2 * TOKENS]).unwrap();
    for mode in [Mode::LowLatency, Mode::Throughput] {
        let settings = Settings::new(HIDDEN, 3, 2, TOKENS).mode(mode);
        let mut exchange = Exchange::on(&mut world, settings, &stream).unwrap();
        let (mut rows, mut output) = (Rows::<f32, _>::new(), stream.zeros(tokens.len()).unwrap());
        let handle = exchange.dispatch(&on_gpu.0, &on_gpu.1, &weights, &mut rows).unwrap();
        exchange.combine(&handle, rows.values(), &mut output).unwrap();
        exchange.synchronize().unwrap();
        assert!(stream.download(&output).unwrap() == tokens, "{mode:?}");
    }
}
