//! `tenon bench`, with real processes. The sizes are too small for the times to mean anything.

mod common;

use common::{assert_fails, rows, text};
use serde_json::Value;

const BENCHMARKS: [&str; 11] = [
    "all-reduce",
    "reduce",
    "broadcast",
    "barrier",
    "all-gather",
    "reduce-scatter",
    "gather",
    "scatter",
    "all-to-all",
    "latency",
    "bandwidth",
];

/// Whole elements of any type, for each of up to four ranks. The second takes several segments.
const SIZES: [u64; 2] = [96, 96 << 11];

/// The rows of a run, all of which have the right results.
fn bench(arguments: &str) -> Vec<Value> {
    let [small, large] = SIZES;
    let rows = rows(&format!("bench {arguments} --sizes {small},{large} --iters 2 --no-pin"));
    assert!(!rows.is_empty(), "{arguments}");
    for row in &rows {
        assert!(row["wrong"] == 0 && row["time_us"].as_f64().unwrap() > 0.0, "{row}");
    }
    rows
}

fn run_every_benchmark(flags: &str, transport: impl Fn(&str) -> &str) {
    for name in BENCHMARKS {
        let rows = bench(&format!("{name} {flags}"));
        let sizes: Vec<_> = rows.iter().map(|row| row["bytes"].as_u64().unwrap()).collect();
        assert_eq!(sizes, if name == "barrier" { &[0] } else { &SIZES[..] }, "{name}");
        for row in rows {
            assert!(row["benchmark"] == name && row["transport"] == transport(name), "{row}");
        }
    }
}

#[test]
fn every_benchmark_runs_over_shm() {
    run_every_benchmark("-n 2 --transport shm", |_| "shm");
}

#[test]
fn every_benchmark_runs_over_tcp() {
    run_every_benchmark("-n 3 --transport tcp", |_| "tcp");
}

#[test]
fn every_benchmark_runs_on_simulated_nodes() {
    run_every_benchmark("-n 4 --simulate-nodes 3+1", |name| match name {
        "latency" | "bandwidth" => "tcp",
        _ => "shm,tcp",
    });
}

#[test]
fn types_and_operations_can_be_chosen() {
    for (dtype, size, op) in [
        ("f64", 8, "product"),
        ("f16", 2, "sum"),
        ("bf16", 2, "average"),
        ("i8", 1, "min"),
        ("i32", 4, "average"),
        ("u16", 2, "max"),
        ("u64", 8, "bit-xor"),
    ] {
        let row = &bench(&format!("all-reduce -n 3 --dtype {dtype} --op {op}"))[0];
        assert!(row["dtype"] == dtype && row["count"] == SIZES[0] / size, "{row}");
    }
}

#[test]
fn a_row_has_the_documented_fields() {
    let row = &bench("all-reduce -n 4 --algorithm ring")[0];
    let fields: Vec<_> = row.as_object().unwrap().keys().map(String::as_str).collect();
    assert_eq!(
        fields.join(" "),
        "algbw_gb_s algorithm benchmark busbw_gb_s bytes count device dtype enqueue_us ibgda_mode path ranks stand_in time_us transport wrong"
    );
    assert!(row["algorithm"] == "ring" && row["ranks"] == 4, "{row}");
    assert!(row["enqueue_us"].is_null(), "{row}");
    let number = |field: &str| row[field].as_f64().unwrap();
    assert!((number("algbw_gb_s") * number("time_us") * 1e3 / number("bytes") - 1.0).abs() < 1e-9);
    assert!((number("busbw_gb_s") / number("algbw_gb_s") - 1.5).abs() < 1e-9);
}

#[test]
fn the_table_has_a_heading_and_a_line_for_each_size() {
    let table = text("bench all-reduce -n 2 --sizes 0,8,1K --iters 2");
    assert!(table.starts_with("# all-reduce of f32, sum: 2 ranks over shm\n"), "{table}");
    let sizes = table.lines().skip(2).filter_map(|line| line.split_whitespace().next());
    assert_eq!(sizes.collect::<Vec<_>>(), ["0", "8", "1024"]);
}

#[test]
fn with_no_launcher_it_is_a_world_of_one() {
    assert_eq!(rows("bench all-reduce --sizes 8 --iters 2")[0]["ranks"], 1);
}

#[test]
fn bad_input_is_explained() {
    for (arguments, words) in [
        ("all-sum", "all-reduce"),
        ("barrier -n 0", "at least one rank"),
        ("barrier -n 2 --simulate-nodes 3", "every node needs a rank"),
        ("barrier -n 2 --iters 0", "--iters"),
        ("barrier -n 2 --transport udp", "tcp"),
        ("barrier -n 2 --algorithm rng", "ring"),
        ("barrier -n 2 --timeout soon", "as in 500ms"),
        ("latency -n 1", "needs two ranks"),
        ("all-reduce --sizes 8,lots", "as in 512, 64K or 1G"),
        ("all-reduce --sizes 16000000000G", "pass smaller --sizes"),
        ("all-reduce --dtype f33", "use one of f32"),
        ("all-reduce -n 2 --sizes 8 --op bit-and", "`op`"),
    ] {
        assert_fails(&format!("bench {arguments}"), words);
    }
}
