//! Every store behaves alike, and jobs meet through each.

#[path = "../common/mod.rs"]
mod common;
mod latecomer;
mod privacy;
#[cfg(feature = "redis")]
mod redis;
mod restart;
mod suite;

use std::fs::{self, File};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;
use std::{future, thread};

use common::assert_error;
use common::programs::{block_on, free_port};
use tenon::store::{FileStore, MemoryStore, PrefixStore, Store, TcpStore, async_trait};
use tenon::{Config, ErrorKind, Result};

#[test]
fn the_memory_store_behaves() {
    let store = MemoryStore::new();
    suite::check(|| store.clone());
}

#[test]
fn the_tcp_store_behaves() {
    let server = TcpStore::serve(([127, 0, 0, 1], 0).into()).unwrap();
    suite::check(|| TcpStore::client(&server.url()).unwrap());
}

#[test]
fn the_file_store_behaves() {
    let folder = tempfile::tempdir().unwrap();
    suite::check(|| FileStore::open(folder.path().join("not/yet/made")).unwrap());
}

#[test]
fn a_prefix_store_behaves_and_keeps_to_its_prefix() {
    let inner = Arc::new(MemoryStore::new());
    for prefix in ["a", "b"] {
        suite::check(|| PrefixStore::new(prefix, inner.clone()));
    }
    block_on(PrefixStore::new("a", inner.clone()).set("mine", b"1")).unwrap();
    let present = ["a/mine", "b/mine", "mine"].map(|key| block_on(inner.get(key)).unwrap());
    assert_eq!(present, [Some(b"1".to_vec()), None, None]);
}

/// A user's store, each of whose operations is pending until another thread wakes it.
struct Remote {
    contents: MemoryStore,
    answers: bool,
}

impl Remote {
    async fn round_trip(&self) {
        let answered = Arc::new(AtomicBool::new(false));
        future::poll_fn(|context| {
            if answered.load(Ordering::Acquire) {
                return Poll::Ready(());
            }
            if self.answers {
                let (answered, waker) = (answered.clone(), context.waker().clone());
                thread::spawn(move || {
                    answered.store(true, Ordering::Release);
                    waker.wake();
                });
            }
            Poll::Pending
        })
        .await;
    }
}

#[async_trait]
impl Store for Remote {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.round_trip().await;
        self.contents.set(key, value).await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.round_trip().await;
        self.contents.get(key).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.round_trip().await;
        self.contents.add(key, delta).await
    }
}

fn one_of_two(rank: usize) -> Config {
    Config::new().rank(rank).size(2).interface("127.0.0.1").timeout(Duration::from_secs(60))
}

#[test]
fn a_users_store_whose_futures_are_pending_behaves() {
    let contents = MemoryStore::new();
    suite::check(|| Remote { contents: contents.clone(), answers: true });
}

#[test]
fn a_users_store_that_never_answers_is_a_timeout() {
    for rank in 0..2 {
        let store = Arc::new(Remote { contents: MemoryStore::new(), answers: false });
        let config = one_of_two(rank).with_store(store).timeout(Duration::from_millis(50));
        assert_error(&tenon::connect(config).unwrap_err(), ErrorKind::Timeout, &["store"]);
    }
}

#[test]
fn a_file_store_that_stays_locked_is_a_timeout() {
    let folder = tempfile::tempdir().unwrap();
    let store = FileStore::open(&folder).unwrap().timeout(Duration::from_millis(20));
    let lock = File::create(privacy::own_part(folder.path()).join("lock")).unwrap();
    lock.lock().unwrap();
    assert_error(&block_on(store.add("n", 1)).unwrap_err(), ErrorKind::Timeout, &["locked"]);
}

#[test]
fn a_folder_that_cannot_be_made_fails_every_rank_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    fs::write(&file, "").unwrap();
    for rank in 0..2 {
        let config = one_of_two(rank).store(format!("file://{}/store", file.display()));
        assert_error(&tenon::connect(config).unwrap_err(), ErrorKind::Config, &["set `store`"]);
    }
}

#[test]
fn a_killed_job_starts_again_on_its_file_store() {
    restart::play_rank();
    let folder = tempfile::tempdir().unwrap();
    let url = format!("file://{}", folder.path().display());
    restart::check(&url, &FileStore::open(&folder).unwrap());
}

#[test]
fn a_latecomer_at_rank_0s_port_is_told_that_its_number_is_taken() {
    latecomer::play_rank();
    latecomer::check(&format!("tcp://127.0.0.1:{}", free_port()));
}

#[test]
fn a_new_job_ignores_another_that_has_the_ports_which_its_store_lists() {
    latecomer::play_rank();
    latecomer::check_reused_ports();
}

#[test]
fn a_latecomer_at_a_file_store_is_told_that_its_number_is_taken() {
    latecomer::play_rank();
    let folder = tempfile::tempdir().unwrap();
    latecomer::check(&format!("file://{}", folder.path().display()));
}
