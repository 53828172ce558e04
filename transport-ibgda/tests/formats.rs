//! The bytes that direct mode's device code writes and reads, with no card and no model of one.
//!
//! The programs in `formats/` run that code on one thread of the CPU, and are built with g++.

#![cfg(target_os = "linux")]

#[allow(dead_code, reason = "only its layouts are used")]
#[path = "../src/direct/state.rs"]
mod state;
#[allow(dead_code, reason = "only its layouts are used")]
#[path = "../src/direct/mlx5/sys.rs"]
mod sys;

use std::fs;
use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

fn succeed(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{said}", output.status);
}

/// Builds `source` against the stand-in's header for each vendor of GPUs, and runs it.
fn run(name: &str, source: &str) {
    let (here, out) = (Path::new(env!("CARGO_MANIFEST_DIR")), env!("CARGO_TARGET_TMPDIR"));
    let folder = Path::new(out).join(format!("formats-of-{name}"));
    let (program, file) = (folder.join("test"), folder.join("test.cpp"));
    fs::create_dir_all(&folder).unwrap();
    fs::write(&file, source).unwrap();
    // Where it is, this header would find the real vendors' headers beside it.
    fs::copy(here.join("../gpu-kernels/kernels/vendor.cuh"), folder.join("vendor.cuh")).unwrap();
    let paths = ["../tools/stand-ins/gpu", "../gpu-kernels/kernels", "kernels", "tests/formats"];
    let paths = paths.map(|path| format!("-I{}", here.join(path).display()));
    let flags = ["-std=c++17", "-fno-strict-aliasing", "-Wall", "-Werror", "-o"];
    let amd = ["-D__AMDGCN__", "-D__gfx942__"];
    for vendor in [&[][..], &amd] {
        let mut compiler = Command::new("g++");
        compiler.arg("-I").arg(&folder).args(&paths).args(vendor);
        succeed(compiler.args(flags).args([&program, &file]));
        succeed(&mut Command::new(&program));
    }
}

fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// Assertions for a C++ compiler, that a struct of ours is laid out as its namesake is.
macro_rules! same_layout {
    ($module:ident::$name:ident { $($field:ident $(= $theirs:literal)?),* }) => {{
        let (name, size) = (stringify!($name), size_of::<$module::$name>());
        let mut checks = format!("static_assert(sizeof({name}) == {size});\n");
        $(
            let theirs = [$($theirs,)? stringify!($field)][0];
            let offset = offset_of!($module::$name, $field);
            let size = size_of_field(|whole: &$module::$name| &whole.$field);
            checks += &format!("static_assert(offsetof({name}, {theirs}) == {offset});\n");
            checks += &format!("static_assert(sizeof({name}::{theirs}) == {size});\n");
        )*
        checks
    }};
}

#[test]
#[ignore = "needs g++"]
fn the_host_and_the_kernels_agree_on_the_state() {
    let source = [
        "#include <cstddef>\n#include \"ionic.cuh\"\nusing namespace tenon::rma;\n".into(),
        same_layout!(state::State { kind, source, source_key, peers, queues }),
        same_layout!(state::PeerStatus { abandoned, failure }),
        same_layout!(state::Span { start, end }),
        same_layout!(state::Queue {
            requests,
            completions,
            doorbell,
            cq_doorbell,
            doorbell_tag,
            cq_doorbell_tag,
            extra,
            depth,
            completion_depth,
            completion_bytes,
            max_in_flight,
            peer_status,
            read_count,
            spans,
            target,
            target_key,
            first_packet,
            packet_bytes,
            max_request_bytes
        }),
        format!("static_assert(direct::SPANS == {});\n", state::SPANS),
        format!("static_assert(direct::BATCH == {});\nint main() {{}}", state::BATCH),
    ];
    run("state", &source.concat());
}

#[test]
#[ignore = "needs g++ and <infiniband/mlx5dv.h>"]
fn our_mlx5_declarations_are_the_headers() {
    let constant = |name, value| format!("static_assert({name} == {value});\n");
    let source = [
        "#include <cstddef>\n#include <infiniband/mlx5dv.h>\nint main() {}\n".into(),
        same_layout!(sys::mlx5dv_qp {
            dbrec, sq_buf = "sq.buf", sq_wqe_cnt = "sq.wqe_cnt", sq_stride = "sq.stride",
            bf_reg = "bf.reg"
        }),
        same_layout!(sys::mlx5dv_cq { buf, dbrec, cqe_cnt, cqe_size }),
        same_layout!(sys::mlx5dv_obj {
            qp_in = "qp.in", qp_out = "qp.out", cq_in = "cq.in", cq_out = "cq.out"
        }),
        constant("MLX5DV_OBJ_QP", sys::MLX5DV_OBJ_QP),
        constant("MLX5DV_OBJ_CQ", sys::MLX5DV_OBJ_CQ),
        constant("MLX5_SEND_WQE_BB", sys::MLX5_SEND_WQE_BB.into()),
    ];
    run("mlx5dv", &source.concat());
}

#[test]
#[ignore = "needs g++ and <infiniband/mlx5dv.h>"]
fn mlx5_requests_are_those_that_the_headers_setters_make() {
    run("mlx5", include_str!("formats/mlx5.cpp"));
}

#[test]
#[ignore = "needs g++"]
fn bnxt_re_queues_hold_the_expected_bytes() {
    run("bnxt_re", include_str!("formats/bnxt_re.cpp"));
}

#[test]
#[ignore = "needs g++"]
fn ionic_queues_hold_the_expected_bytes() {
    run("ionic", include_str!("formats/ionic.cpp"));
}

#[test]
#[ignore = "needs g++"]
fn a_queue_splits_batches_orders_fills_wraps_and_stops() {
    run("queue", include_str!("formats/queue.cpp"));
}
