//! Which of the vendors' libraries, and which sources of kernels, a process gets.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use tenon_gpu_kernels::runtime::Library;
use tenon_gpu_kernels::runtime::compiler::{cached_in, compile};
use tenon_gpu_kernels::{Gpu, KernelSource};
use tenon_transport_core::ErrorKind;

/// Runs `body` in a new process, which has loaded nothing yet, with the variables from `set`.
fn in_new_process(set: impl FnOnce(&mut Command), body: impl FnOnce()) {
    const MARK: &str = "IN_NEW_PROCESS";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let mut test = Command::new(env::current_exe().unwrap());
    set(test.args([thread::current().name().unwrap(), "--exact", "--ignored"]).env(MARK, "1"));
    let output = test.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
}

fn loader_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap()).collect()
}

fn old_cublas() -> PathBuf {
    env::var_os("STAND_IN_OLD_CUBLAS").unwrap().into()
}

#[test]
fn a_library_or_a_symbol_that_is_missing_is_an_error_that_names_it() {
    for library in Library::ALL {
        let error = library.require("noSuchSymbol").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(
            error.to_string().contains(library.name()) && error.to_string().contains("install")
        );
    }
    if let (Err(missing), Err(error)) = (Library::Driver.require("cuInit"), Gpu::count()) {
        assert!(error.to_string().contains(&missing.to_string()), "{error}");
    }
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_for_nvidia_the_drivers_major_version_beats_the_order_of_the_path() {
    let path = env::join_paths([vec![old_cublas()], loader_path()].concat()).unwrap();
    in_new_process(
        |test| _ = test.env("LD_LIBRARY_PATH", path),
        || assert_eq!(Library::Cublas.version().unwrap(), (13, 0)),
    );
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_for_nvidia_a_library_that_the_process_has_loaded_beats_any_other() {
    let body = || {
        let file = OsString::from(old_cublas().join("libcublas.so.12"));
        let file = CString::new(file.into_vec()).unwrap();
        // SAFETY: the name ends in a zero, and the stand-in does nothing when it is loaded.
        assert!(!unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW) }.is_null());
        assert_eq!(Library::Cublas.version().unwrap(), (12, 4));
    };
    in_new_process(|_| {}, body);
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_for_nvidia_nvrtc_is_found_in_a_folder_that_is_named_later() {
    let hide_nvrtc = |test: &mut Command| {
        let (with, without): (Vec<_>, Vec<_>) =
            loader_path().into_iter().partition(|at| at.join("libnvrtc.so.13").exists());
        test.env("LD_LIBRARY_PATH", env::join_paths(without).unwrap()).env("WHEEL", &with[0]);
    };
    in_new_process(hide_nvrtc, || {
        // On a host with a toolkit, the loader finds that one's NVRTC anyway.
        let _ = Library::Nvrtc.version();
        Library::search_in("/no/such/folder");
        Library::search_in(env::var_os("WHEEL").unwrap());
        compile(&KernelSource::new("empty.cu", ""), 90, &[]).unwrap();
    });
}

#[test]
#[ignore = "needs NVRTC; run `cargo xtask cuda`"]
fn for_nvidia_edited_sources_and_headers_replace_the_embedded_ones_and_miss_the_cache() {
    let edited = tempfile::tempdir().unwrap();
    let body = || {
        let folder = PathBuf::from(env::var_os("TENON_KERNELS").unwrap());
        let source = KernelSource::new("mine.cu", "#include \"types.cuh\"");
        let cache = tempfile::tempdir().unwrap();
        let get = || cached_in(cache.path(), &source, 90);
        get().unwrap();
        for file in ["types.cuh", "mine.cu"] {
            fs::write(folder.join(file), format!("#error \"edited {file}\"")).unwrap();
            let error = get().unwrap_err().to_string();
            assert!(error.contains(&format!("edited {file}")), "{error}");
        }
        fs::remove_dir_all(folder).unwrap();
        assert!(get().unwrap_err().to_string().contains("cannot read TENON_KERNELS"));
    };
    in_new_process(|test| _ = test.env("TENON_KERNELS", edited.path()), body);
}
