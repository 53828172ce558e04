//! The `trace` setting, and `tenon trace`.

#[expect(dead_code, reason = "this command has no `--json`")]
mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use common::{assert_fails, text};
use serde_json::Value;
use tenon::ep::{Exchange, Mode, Rows, Settings};
use tenon::{Config, Group, Op, testkit};

const DELAY: Duration = Duration::from_millis(300);

/// Traces three ranks, each a node of its own, into a new folder.
fn trace(rank: impl Fn(&mut Group) + Sync) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    testkit::threads(
        3,
        &Config::new().trace(folder.path()).interface("127.0.0.1"),
        |me, config| {
            let mut world = tenon::connect(config.node(format!("node-{me}"))).unwrap();
            world.barrier().unwrap();
            rank(&mut world);
            world.barrier().unwrap();
        },
    );
    folder
}

/// Merges the traces in `folder`, and returns what that printed and the events.
fn merge(folder: &Path) -> (String, Vec<Value>) {
    let output = folder.join("merged.json");
    let printed = text(&format!("trace {} -o {}", folder.display(), output.display()));
    let mut merged: Value = serde_json::from_slice(&fs::read(output).unwrap()).unwrap();
    (printed, serde_json::from_value(merged["traceEvents"].take()).unwrap())
}

fn named<'a>(events: &'a [Value], start: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["name"].as_str().unwrap().starts_with(start)).collect()
}

/// Checks that two ranks waited long for rank 1 in the call `name`, and that it heads the table.
#[track_caller]
fn assert_rank_1_was_late(folder: &Path, name: &str) {
    let (printed, events) = merge(folder);
    assert!(printed.lines().nth(2).unwrap().trim().starts_with("1 "), "{printed}");
    let calls = named(&events, name);
    assert_eq!(calls.iter().filter(|call| call["args"]["last_to_arrive"] == 1).count(), 3);
    let is_long = |wait: &&Value| wait["dur"].as_f64().unwrap() > DELAY.as_micros() as f64 / 2.0;
    assert_eq!(named(&events, "waiting for rank 1").into_iter().filter(is_long).count(), 2);
}

fn reduce_with_rank_1_late(world: &mut Group) {
    sleep(DELAY * u32::from(world.rank() == 1));
    world.all_reduce(&mut [1.0f32; 8], Op::Sum).unwrap();
}

fn file_of(folder: &Path, rank: usize) -> PathBuf {
    let mut paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.to_str().unwrap().ends_with(&format!("-{rank}.tenontrace"))).unwrap()
}

#[test]
fn the_merged_trace_names_the_rank_that_came_late_whatever_the_hosts_clocks_say() {
    let folder = trace(reduce_with_rank_1_late);
    assert_rank_1_was_late(folder.path(), "all_reduce(8 × f32, sum)");

    // Puts one host's clock about an hour ahead. The header ends with the epoch, in nine bytes of
    // seven bits.
    let path = file_of(folder.path(), 2);
    let mut bytes = fs::read(&path).unwrap();
    let after_host = bytes.windows(6).position(|window| window == b"node-2").unwrap() + 6;
    let epoch = after_host + bytes[after_host..].iter().position(|&byte| byte < 0x80).unwrap() + 1;
    bytes[epoch + 6] ^= 1;
    fs::write(path, bytes).unwrap();
    assert_rank_1_was_late(folder.path(), "all_reduce(8 × f32, sum)");
}

#[test]
fn it_names_the_rank_that_came_late_to_a_dispatch_in_either_mode() {
    for mode in [Mode::LowLatency, Mode::Throughput] {
        let folder = trace(|world| {
            let mut exchange = Exchange::new(world, Settings::new(4, 3, 1, 1).mode(mode)).unwrap();
            sleep(DELAY * u32::from(world.rank() == 1));
            let mut rows = Rows::<f32>::new();
            let id = [(world.rank() as i32 + 1) % 3];
            let handle = exchange.dispatch(&[1.0f32; 4], &id, &[1.0], &mut rows).unwrap();
            exchange.combine(&handle, rows.values(), &mut [0.0; 4]).unwrap();
        });
        assert_rank_1_was_late(folder.path(), "dispatch");
    }
}

#[test]
fn every_call_is_there_after_many_buffers_full() {
    let folder = trace(|world| {
        let mut own = world.split(world.rank(), 0).unwrap();
        (0..20_000).for_each(|_| own.all_reduce(&mut [1u8], Op::Max).unwrap());
    });
    assert!(fs::metadata(file_of(folder.path(), 0)).unwrap().len() > 512 << 10);
    assert_eq!(named(&merge(folder.path()).1, "all_reduce(1 × u8, max)").len(), 60_000);
}

#[test]
fn a_file_of_version_1_keeps_its_meaning() {
    let folder = tempfile::tempdir().unwrap();
    let header = &b"TENONTRC\x01\x02\x01h\x07\x00"[..];
    let begin = b"\x00\xe8\x07\x00\x09\x08\x00\x04\x00\x00\x00\x00\x00\x01\x05";
    let end = b"\x01\xb8\x17\x00\x01";
    fs::write(folder.path().join("a.tenontrace"), [header, begin, end].concat()).unwrap();
    let events = merge(folder.path()).1;
    assert_eq!(events[0]["args"]["name"], "rank 2 on h (pid 7)");
    let [call] = named(&events, "all_reduce(8 × f32, sum)")[..] else { panic!("{events:?}") };
    assert_eq!((call["ts"].as_f64(), call["dur"].as_f64()), (Some(1.0), Some(2.0)));
    assert_eq!(call["args"], serde_json::json!({"number": 5, "outcome": "succeeded"}));
}

#[test]
fn a_file_may_end_anywhere_and_other_bad_input_is_refused() {
    let folder = trace(reduce_with_rank_1_late);
    let (path, shown) = (file_of(folder.path(), 0), folder.path().display());
    let bytes = fs::read(&path).unwrap();
    for length in [0, 4, 12, bytes.len() / 2, bytes.len() - 1] {
        fs::write(&path, &bytes[..length]).unwrap();
        assert!(named(&merge(folder.path()).1, "all_reduce").len() >= 2);
    }
    assert_fails(&format!("trace {shown} -o {}", path.display()), "names a rank's trace");
    for (content, words) in
        [(&b"TENONTRC\x09"[..], "version 9"), (b"some other file", "not a trace")]
    {
        fs::write(&path, content).unwrap();
        assert_fails(&format!("trace {shown} -o {shown}/merged.json"), words);
    }
    assert_fails(&format!("trace {shown}/missing"), "cannot read");
    let empty = tempfile::tempdir().unwrap();
    assert_fails(&format!("trace {}", empty.path().display()), "TENON_TRACE");
}
