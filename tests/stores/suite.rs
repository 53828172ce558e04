//! What every store must do.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tenon::store::Store;
use tenon::{Config, Op};

use crate::common::programs::block_on;

/// Each call of `open` gives another client of one store, which starts empty.
pub(crate) fn check<S: Store + 'static>(open: impl Fn() -> S + Sync) {
    a_value_that_one_client_sets_another_gets(&open(), &open());
    keys_that_differ_are_kept_apart(&open());
    counters_are_decimal_text_and_never_wrap(&open());
    no_add_is_lost_and_no_value_torn(&open);
    jobs_meet_one_after_another(&open);
}

fn a_value_that_one_client_sets_another_gets(writer: &impl Store, reader: &impl Store) {
    assert_eq!(block_on(reader.get("key")).unwrap(), None);
    for value in [vec![], vec![7; 8 << 20], b"\0\r\n\xff".to_vec()] {
        block_on(writer.set("key", &value)).unwrap();
        assert!(block_on(reader.get("key")).unwrap() == Some(value));
    }
}

fn keys_that_differ_are_kept_apart(store: &impl Store) {
    let keys = ["", "a", "A", "a/b", "a/b/", "../a", "lock", "é \0", &"long".repeat(500)];
    for key in keys {
        block_on(store.set(key, key.as_bytes())).unwrap();
    }
    for key in keys {
        assert_eq!(block_on(store.get(key)).unwrap().unwrap(), key.as_bytes());
    }
}

fn counters_are_decimal_text_and_never_wrap(store: &impl Store) {
    let sums = [0, 5, 0, -7].map(|delta| block_on(store.add("count", delta)).unwrap());
    assert_eq!(sums, [0, 5, 5, -2]);
    block_on(store.set("word", b"five")).unwrap();
    assert!(block_on(store.add("word", 1)).is_err());
    assert!(block_on(store.add("count", i64::MIN)).is_err());
    assert_eq!(block_on(store.get("count")).unwrap().unwrap(), b"-2");
}

fn no_add_is_lost_and_no_value_torn<S: Store>(open: &(impl Fn() -> S + Sync)) {
    let tickets = together(4, |client| {
        let store = open();
        let turn = |_| {
            block_on(store.set("contested", &[client as u8; 20_000])).unwrap();
            let value = block_on(store.get("contested")).unwrap().unwrap();
            assert!(value == [value[0]; 20_000]);
            block_on(store.add("tickets", 1)).unwrap()
        };
        Vec::from_iter((0..25).map(turn))
    });
    let mut tickets = tickets.concat();
    tickets.sort_unstable();
    assert_eq!(tickets, Vec::from_iter(1..=100));
}

fn jobs_meet_one_after_another<S: Store + 'static>(open: &(impl Fn() -> S + Sync)) {
    for size in [3, 2] {
        let config = Config::new().size(size).interface("127.0.0.1");
        let counts = together(size, |rank| {
            let config = config.clone().rank(rank).timeout(Duration::from_secs(60));
            let mut world = tenon::connect(config.with_store(Arc::new(open()))).unwrap();
            let mut count = [1_u32];
            world.all_reduce(&mut count, Op::Sum).unwrap();
            count[0] as usize
        });
        assert_eq!(counts, vec![size; size]);
    }
}

fn together<R: Send>(count: usize, work: impl Fn(usize) -> R + Sync) -> Vec<R> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
