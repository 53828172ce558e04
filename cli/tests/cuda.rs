//! The `tenon` command on a GPU.

mod common;

use common::{assert_fails, rows, text};

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn the_doctor_finds_the_gpu_and_its_libraries() {
    let rows = rows("doctor");
    let of = |kind: &str| Vec::from_iter(rows.iter().filter(|row| row["kind"] == kind));
    let (gpu, libraries) = (of("gpu")[0], of("gpu_library"));
    assert!(gpu["usable"] == true && gpu["total_bytes"].as_u64() > Some(0), "{gpu}");
    assert!(gpu["problem"].is_null() && libraries.len() == 3, "{gpu}");
    for library in libraries {
        assert!(library["version"].is_string() && library["vendor"] == gpu["vendor"], "{library}");
    }
    let prefix = if gpu["vendor"] == "AMD" { "gfx" } else { "sm_" };
    assert!(gpu["architecture"].as_str().unwrap().starts_with(prefix), "{gpu}");
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn grouped_gemm_is_checked_with_either_kernel_and_timed_only_on_a_real_gpu() {
    const BENCH: &str = "bench grouped-gemm --device cuda --groups 3 --n 24 --k 144 --m 1,40";
    let is_amd = rows("doctor").iter().any(|row| row["kind"] == "gpu" && row["vendor"] == "AMD");
    let (host, other) = if is_amd { ("host-layout", "cublas") } else { ("cublas", "host-layout") };
    for (arguments, kernel) in [
        ("", "tenon"),
        ("--dtype f16", "tenon"),
        ("--format fp8", "tenon"),
        ("--format fp8 --fp8-rows", "tenon"),
        (&format!("--kernel {host}"), host),
        ("--dtype f32", host),
    ] {
        let rows = rows(&format!("{BENCH} {arguments}"));
        assert_eq!(rows.len(), 2);
        for row in rows {
            assert!(
                row["device"] == "cuda" && row["kernel"] == kernel && row["wrong"] == 0,
                "{row}"
            );
            assert_eq!(row["time_us"].is_null(), row["stand_in"] == true, "{row}");
        }
    }
    assert!(text(BENCH).starts_with("# grouped-gemm of bf16: 3 × 24 × 144, tenon on "));
    assert_fails(&format!("{BENCH} --dtype f32 --kernel tenon"), "bf16 or f16, not f32");
    assert_fails(&format!("{BENCH} --format int8"), "a GPU lacks int8 weights");
    assert_fails(&format!("{BENCH} --fp8-rows --kernel cublas"), "no grouped GEMM in FP8");
    assert_fails(&format!("{BENCH} --kernel {other}"), &format!("try tenon, {host}"));
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn collectives_are_checked_in_device_memory_and_name_their_path() {
    const FLAGS: &str = "--device gpu --sizes 1K --iters 1";
    let names = "all-reduce reduce broadcast all-gather reduce-scatter gather scatter all-to-all \
                 latency bandwidth";
    let within_a_node = names.split_whitespace().map(|name| (format!("{name} -n 2"), "ipc"));
    let across_nodes = ("all-to-all -n 3 --simulate-nodes 2+1".into(), "ipc,staged");
    for (arguments, path) in within_a_node.chain([across_nodes]) {
        let [row] = &rows(&format!("bench {arguments} {FLAGS}"))[..] else { panic!("not one row") };
        assert!(row["device"] == "cuda" && row["path"] == path && row["wrong"] == 0, "{row}");
        assert_eq!(row["time_us"].is_null(), row["stand_in"] == true, "{row}");
    }
    let table = text(&format!("bench all-reduce -n 2 --simulate-nodes 2 --dtype bf16 {FLAGS}"));
    assert!(table.contains(", in the memory of ") && table.ends_with("  staged\n"), "{table}");
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn dispatch_and_combine_are_checked_in_both_modes_and_timed_only_on_a_real_gpu() {
    const BENCH: &str =
        "bench ep --device cuda --tokens 5 --hidden 136 --experts 6 --top-k 3 --iters 1";
    for (arguments, mode) in [
        ("-n 1", "low-latency"),
        ("-n 2 --fp8", "low-latency"),
        ("-n 3 --simulate-nodes 2+1 --mode throughput --dtype f32", "throughput"),
    ] {
        let [row] = &rows(&format!("{BENCH} {arguments}"))[..] else { panic!("not one row") };
        assert!(row["device"] == "cuda" && row["mode"] == mode && row["wrong"] == 0, "{row}");
        let times = ["dispatch_us", "combine_us", "copy_us"].map(|time| &row[time]);
        for time in times.into_iter().chain([&row["dispatch"]["worst"]["latency_us"]]) {
            assert_eq!(time.is_null(), row["stand_in"] == true, "{row}");
        }
    }
    assert!(text(BENCH).starts_with("# ep of bf16, low-latency: 1 rank over cuda-ipc"));
}
