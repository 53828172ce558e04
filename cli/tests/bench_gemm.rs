//! `tenon bench grouped-gemm`. The sizes are too small for the times to mean anything.

mod common;

use common::{assert_fails, rows, text};

const SMALL: &str = "bench grouped-gemm --groups 3 --n 37 --k 131 --m 1,19 --threads 2";

#[test]
fn every_type_is_timed_and_checked() {
    for (dtype, packed) in [("f32", ""), ("f16", "--packed"), ("bf16", "--device cpu")] {
        let rows = rows(&format!("{SMALL} --dtype {dtype} {packed}"));
        assert_eq!(rows.iter().map(|row| &row["m"]).collect::<Vec<_>>(), [1, 19]);
        for row in rows {
            assert!(row["wrong"] == 0 && row["dtype"] == dtype && row["threads"] == 2, "{row}");
            assert_eq!(row["packed"], packed == "--packed");
            for key in ["time_us", "ceiling_gb_s", "ceiling_gflop_s", "share"] {
                assert!(row[key].as_f64().unwrap() > 0.0, "{key} in {row}");
            }
        }
    }
}

#[test]
fn every_format_is_checked_and_its_rate_counts_the_bytes_that_are_stored() {
    // With the bytes of one matrix's values, scales and zero points.
    for (format, flags, bytes) in [
        ("fp8", "--k 131", 137 * 131 + 2 * 2 * 4),
        ("int8", "--k 131 --dtype f16", 137 * (131 + 4)),
        ("int4", "--k 256", 137 * (128 + 2 * 2)),
        ("int4", "--k 96 --group-size 32 --zero-points --dtype f32", 137 * (48 + 3 * 2 + 3)),
        ("mxfp4", "--k 131", 137 * (66 + 5)),
    ] {
        let command =
            format!("bench grouped-gemm --groups 3 --n 137 --m 1,19 --format {format} {flags}");
        for row in rows(&command) {
            assert!(row["wrong"] == 0 && row["format"] == format, "{row}");
            let [rate, time] = ["weights_gb_s", "time_us"].map(|key| row[key].as_f64().unwrap());
            assert_eq!((rate * time * 1e3).round(), f64::from(3 * bytes), "{row}");
        }
        assert!(rows(&format!("{command} --fp8-rows")).iter().all(|row| row["wrong"] == 0));
        assert!(rows(&format!("{command} --packed")).iter().all(|row| row["wrong"] == 0));
    }
}

#[test]
fn the_table_names_the_shape_and_the_kernel() {
    let table = text(&format!("{SMALL} --kernel portable"));
    assert!(table.contains("bf16: 3 × 37 × 131, portable on 2 threads"), "{table}");
}

#[test]
fn a_model_shares_its_experts_among_the_ranks() {
    let row = &rows("bench grouped-gemm --model deepseek-v2-lite --tp-size 64 --m 1")[0];
    assert_eq!([&row["groups"], &row["n"], &row["k"]], [1, 2816, 2048]);
}

#[test]
fn bad_arguments_are_explained() {
    for (arguments, words) in [
        ("--model deepseek-v2 --tp-size 7", "7 does not divide the model's 160 experts"),
        ("--tp-size 2", "--model"),
        ("--dtype i32", "f32, f16 or bf16, not i32"),
        ("--device tpu", "cpu, gpu"),
        ("--device cuda --kernel avx2", "try tenon, cublas"),
        ("--device cuda --packed", "--packed is for the CPU"),
        ("--device cuda --format int8", "a GPU lacks int8 weights"),
        ("--format int3", "fp8, int8, int4, mxfp4"),
        ("--format fp8 --group-size 32", "need --format int4"),
        ("--groups 1 --n 1 --k 100 --format int4", "group_size"),
        ("--kernel mmx", "portable"),
        ("--groups 4000000000 --n 4000000000", "no memory for the weights"),
        ("--groups 2 --n 1 --k 1 --m 4000000000", "lower --m"),
    ] {
        assert_fails(&format!("bench grouped-gemm {arguments}"), words);
    }
}
