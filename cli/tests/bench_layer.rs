//! `tenon bench moe-layer`. The sizes are too small for the times to mean anything.

mod common;

use common::{assert_fails, rows, text};
use serde_json::json;

const SMALL: &str = "bench moe-layer --experts 5 --top-k 3 --tokens 1,19 --threads 2";

#[test]
fn every_type_and_format_is_timed_and_checked() {
    for (dtype, format, flags) in [
        ("f32", None, "--hidden 131 --inner 37"),
        ("f16", None, "--hidden 131 --inner 37 --packed"),
        ("bf16", None, "--hidden 1 --inner 1"),
        ("bf16", Some("fp8"), "--hidden 131 --inner 137"),
        ("f16", Some("int8"), "--hidden 131 --inner 37"),
        ("bf16", Some("int4"), "--hidden 256 --inner 128 --packed"),
        ("f32", Some("int4"), "--hidden 96 --inner 32 --group-size 32 --zero-points"),
        ("bf16", Some("mxfp4"), "--hidden 131 --inner 37"),
    ] {
        let flag = format.map(|format| format!("--format {format}")).unwrap_or_default();
        let rows = rows(&format!("{SMALL} --dtype {dtype} {flag} {flags}"));
        assert_eq!(rows.iter().map(|row| &row["tokens"]).collect::<Vec<_>>(), [1, 19]);
        for row in rows {
            assert!(row["wrong"] == 0 && row["dtype"] == dtype && row["threads"] == 2, "{row}");
            assert_eq!(row["format"], json!(format));
            assert_eq!(row["packed"], flags.contains("--packed"));
        }
    }
}

#[test]
fn the_rates_count_only_the_experts_that_were_picked() {
    let rows = rows(&format!("{SMALL} --hidden 64 --inner 32"));
    for (row, (tokens, experts)) in rows.iter().zip([(1.0, 3.0), (19.0, 5.0)]) {
        let total = |key: &str| row[key].as_f64().unwrap() * row["time_us"].as_f64().unwrap() * 1e3;
        let weights = 3.0 * 64.0 * 32.0;
        assert_eq!(total("weights_gb_s").round(), experts * weights * 2.0);
        assert_eq!(total("gflop_s").round(), tokens * 3.0 * weights * 2.0);
    }
}

#[test]
fn the_table_names_the_shape_and_the_format() {
    let table = text(&format!("{SMALL} --hidden 64 --inner 32 --format int8"));
    let heading = "bf16 with int8 weights: top-3 of 5 experts, hidden 64, inner 32";
    assert!(table.contains(heading), "{table}");
}

#[test]
fn bad_arguments_are_explained() {
    for (arguments, words) in [
        ("--experts 4", "--top-k 6 is more than the 4 experts"),
        ("--dtype i32", "f32, f16 or bf16, not i32"),
        ("--tokens 0", "--tokens"),
        ("--zero-points", "need --format int4"),
        ("--hidden 128 --inner 72 --format int4", "group_size"),
        ("--hidden 4000000000 --inner 4000000000", "no memory for the up weights"),
    ] {
        assert_fails(&format!("bench moe-layer {arguments}"), words);
    }
}
