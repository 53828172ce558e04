//! `tenon bench ep`, with real processes. The shapes are too small for the times to mean anything.

mod common;

use common::{assert_fails, rows, text};
use serde_json::Value;

const MODES: [&str; 2] = ["low-latency", "throughput"];

/// The row of a run that has the right results.
fn bench(arguments: &str) -> Value {
    let [row] = rows(&format!("bench ep {arguments} --iters 2 --no-pin")).try_into().unwrap();
    assert_eq!(row["wrong"], 0, "{row}");
    for field in ["dispatch_us", "combine_us"] {
        assert!(row[field].as_f64().unwrap() > 0.0, "{row}");
    }
    row
}

fn keys(object: &Value) -> String {
    object.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(",")
}

#[test]
fn both_modes_run_on_every_transport() {
    for (job, transport) in [
        ("-n 2 --transport shm", "shm"),
        ("-n 3 --transport tcp", "tcp"),
        ("-n 4 --simulate-nodes 3+1", "shm,tcp"),
    ] {
        for mode in MODES {
            let row = bench(&format!("{job} --mode {mode} --tokens 19 --hidden 200 --experts 13"));
            assert!(row["mode"] == mode && row["transport"] == transport, "{row}");
            assert_eq!(keys(&row["bytes_crossed"]), transport);
        }
    }
}

#[test]
fn every_type_runs_with_and_without_fp8() {
    for dtype in ["f32", "f16", "bf16"] {
        for fp8 in ["", "--fp8"] {
            let row = bench(&format!("-n 2 --tokens 9 --hidden 300 --dtype {dtype} {fp8}"));
            assert!(row["dtype"] == dtype && row["fp8"] != fp8.is_empty(), "{row}");
        }
    }
}

#[test]
fn the_mode_suits_the_number_of_tokens() {
    assert_eq!(
        [128, 300].map(|n| bench(&format!("-n 2 --hidden 8 --tokens {n}"))["mode"].take()),
        MODES
    );
}

#[test]
fn a_rank_may_have_no_expert() {
    bench("-n 3 --tokens 5 --hidden 8 --experts 1 --top-k 1");
}

#[test]
fn the_tables_and_the_bytes_follow_from_the_routing() {
    // Every token goes to both ranks, which are on one node.
    let row = bench("-n 2 --transport tcp --tokens 10 --hidden 4000 --experts 4 --top-k 4");
    let token_bytes = 8000.0;
    for phase in ["dispatch", "combine"] {
        let best = |field: &str| row[phase]["best"][field].as_f64().unwrap();
        let tokens = |field| (best(field) * best("latency_us") * 1e3 / token_bytes).round();
        assert_eq!(["rdma_gb_s", "xgmi_gb_s", "ll_gb_s"].map(tokens), [10.0, 20.0, 40.0]);
    }
    // Partial sums come back as f32.
    for (phase, tokens) in [("dispatch", 20.0), ("combine", 40.0)] {
        let crossed = row["bytes_crossed"]["tcp"][phase].as_f64().unwrap();
        assert!((1.0..1.05).contains(&(crossed / token_bytes / tokens)), "{row}");
    }
    assert_eq!(
        keys(&row),
        "benchmark,bytes_crossed,combine,combine_us,copy_us,dispatch,dispatch_us,dtype,experts,\
         fp8,hidden,ibgda_mode,mode,ranks,tokens,top_k,transport,wrong"
    );
}

#[test]
fn the_text_has_two_tables_then_the_bytes_then_the_copy() {
    let text = text("bench ep -n 2 --hidden 16 --iters 1");
    let heading = "# ep of bf16, low-latency: 2 ranks over shm\n\
                   # 128 tokens a rank, hidden 16, top-8 of 256 experts\n";
    let lines = text.strip_prefix(heading).expect(&text).lines();
    let labels: Vec<_> = lines.filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(
        labels[..labels.len() - 1].join(" "),
        "Dispatch Best Worst Average Combine Best Worst Average Crossed shm dispatch_us"
    );
}

#[test]
fn bad_input_is_explained() {
    for (arguments, words) in [
        ("--tokens 0", "--tokens"),
        ("--hidden 0", "--hidden"),
        ("--iters 0", "--iters"),
        ("--experts 99999999999", "--experts"),
        ("--experts 4", "lower --top-k or raise --experts"),
        ("--mode fast", "low-latency"),
        ("--dtype i8", "f32, f16 or bf16"),
        ("--sizes 8", "--sizes"),
        ("-n 2 --transport udp", "tcp"),
        ("--tokens 16000000 --hidden 16000000", "lower --tokens or --hidden"),
    ] {
        assert_fails(&format!("bench ep {arguments}"), words);
    }
}
