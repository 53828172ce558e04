//! `tenon plan`.

mod common;

use common::{assert_fails, rows, text};
use serde_json::{Value, json};

fn plan(arguments: &str) -> Value {
    let [row] = rows(&format!("plan {arguments}")).try_into().unwrap();
    row
}

#[test]
fn the_text_gives_the_choice_its_reason_and_the_steps() {
    let text = text("plan broadcast --ranks 3 --bytes 8 --root 2 --algorithm ring --check");
    assert_eq!(
        text,
        "\
broadcast of 8 bytes: 3 ranks on 1 node, root 2
algorithm  ring, because the `algorithm` setting asks for it
also fit   direct, tree
segments   1, each of 1 block
check      passed: 9 steps on 3 ranks

Rank 0 takes 4 steps in each segment
   0  receive output[0] from rank 2
   1  join
   2  send output[0] to rank 1
   3  join
"
    );
}

#[test]
fn a_long_plan_is_cut_short() {
    let text = text("plan all-reduce --ranks 4096 --algorithm ring");
    assert!(text.lines().count() < 30 && text.ends_with(" more\n"), "{text}");
}

#[test]
fn the_choice_follows_the_layout_the_size_and_the_settings() {
    for (flags, algorithm) in [
        ("--bytes 8", "direct"),
        ("--bytes 64M --transport tcp", "ring"),
        ("--bytes 64M --nodes 3+1", "hierarchical"),
        ("--bytes 8 --nodes 2", "hierarchical-tree"),
        ("--bytes 64M --nodes 2 --deterministic", "pairwise"),
        ("--bytes 8 --transport tcp --crowded", "tree"),
        ("--bytes 32K --transport tcp --crowded", "recursive-doubling"),
        ("--bytes 256K --transport tcp --crowded", "pairwise"),
        ("--bytes 64M --transport tcp --dtype f16 --check", "pairwise"),
        ("--bytes 64M --transport tcp --dtype f16 --op max", "ring"),
        ("--bytes 64M --transport tcp --dtype bf16 --accumulate native", "ring"),
        ("--bytes 64M --nodes 3+1 --dtype bf16 --op average --check --simulate", "hierarchical"),
        ("--bytes 64M --nodes 3+1 --dtype i32 --op average", "pairwise"),
    ] {
        assert_eq!(plan(&format!("all-reduce --ranks 4 {flags}"))["algorithm"], algorithm);
    }
    let two = plan("all-reduce --ranks 2 --bytes 64M --transport tcp --dtype f16");
    assert!(two["algorithm"] == "ring" && !two["first_steps"].to_string().contains("merge"));
}

#[test]
fn every_collective_passes_its_check_and_has_a_modelled_time() {
    let names = "all-reduce reduce broadcast barrier all-gather reduce-scatter gather scatter";
    for name in names.split(' ').chain(["all-to-all"]) {
        for flags in ["", "--nodes 3+2 --in-place"] {
            let row = plan(&format!("{name} --ranks 5 --check --simulate {flags}"));
            let times = row["model"]["modelled_time_us"].as_object().unwrap();
            assert_eq!(row["collective"], name);
            assert!(row["checked_steps"].as_u64().unwrap() > row["steps"].as_u64().unwrap());
            assert_eq!(times.len(), 1 + row["also_fit"].as_array().unwrap().len());
            assert!(times.values().all(|time| time.as_f64().unwrap() > 0.0), "{row}");
        }
    }
}

#[test]
fn the_model_takes_its_parameters_from_flags() {
    let flags = "--ranks 8 --nodes 8 --simulate --network-latency 100 --network-overhead 1";
    let model = &plan(&format!("barrier {flags}"))["model"];
    assert_eq!(model["network"]["latency_us"], 100.0);
    assert_eq!(model["modelled_time_us"]["recursive-doubling"], 3.0 * 102.0);
}

#[test]
fn times_are_labelled_as_a_model_and_reach_4096_ranks() {
    let text = text("plan broadcast --ranks 4096 --nodes 512 --bytes 1G --simulate");
    assert!(text.contains("from a model, not a measurement") && text.contains("(chosen)"));
}

#[test]
fn json_claims_no_check_or_model_that_was_not_asked_for() {
    let row = plan("all-gather --ranks 1 --bytes 0");
    let fields = ["ranks", "bytes", "segments", "root", "checked_steps", "model"];
    assert_eq!(json!(fields.map(|field| &row[field])), json!([1, 0, 1, null, null, null]));
}

#[test]
fn the_largest_size_overflows_nothing() {
    let row = plan(&format!("all-reduce --ranks 3 --bytes {} --simulate", usize::MAX));
    assert_eq!(row["bytes"], usize::MAX);
}

#[test]
fn bad_input_is_explained() {
    for (arguments, words) in [
        ("all-sum --ranks 2", "all-reduce, reduce, broadcast"),
        ("barrier", "--ranks"),
        ("barrier --ranks 0", "--ranks is 0; give a number from 1 to 4096"),
        ("barrier --ranks 100000", "--ranks is 100000"),
        ("barrier --ranks 1025 --check", "--check takes up to 1024 ranks"),
        ("reduce --ranks 4 --root 4", "--root is 4, but there are 4 ranks"),
        ("all-reduce --ranks 4 --root 1", "all-reduce has no root"),
        ("reduce --ranks 4 --bytes lots", "as in 512, 64K or 1G"),
        ("reduce --ranks 4 --nodes 5", "every node needs a rank"),
        ("reduce --ranks 4 --nodes 3+2", "adds up to 5 ranks"),
        ("reduce --ranks 4 --transport udp", "shm, tcp"),
        ("reduce --ranks 4 --algorithm rng", "choose from auto, direct"),
        ("gather --ranks 4 --algorithm ring", "ring does not fit this gather; choose from direct"),
        ("reduce --ranks 4 --copy-bandwidth 5", "--simulate"),
        ("reduce --ranks 4 --simulate --copy-bandwidth 0", "a rate of 0 GB/s"),
        ("reduce --ranks 4 --simulate --local-latency nan", "a time of NaN µs"),
    ] {
        assert_fails(&format!("plan {arguments}"), words);
    }
}
