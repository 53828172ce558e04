//! The Redis store, against a real server.

use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use tenon::ErrorKind;
use tenon::store::{RedisStore, Store};

use crate::common::assert_error;
use crate::common::programs::{Program, block_on, eventually, free_port};
use crate::{latecomer, one_of_two, restart, suite};

/// A server that keeps nothing on disk, and a URL that logs in to it.
fn serve() -> (Program, String) {
    let port = free_port();
    let server = Program::start(
        Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--port", &port.to_string()])
            .args(["--save", "", "--requirepass", "hunter2@"])
            .stdout(Stdio::null()),
    );
    eventually("redis-server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    (server, format!("redis://:hunter2%40@127.0.0.1:{port}/2"))
}

#[test]
#[ignore = "needs redis-server"]
fn the_redis_store_behaves() {
    let (_server, url) = serve();
    suite::check(|| RedisStore::client(&url).unwrap());
}

#[test]
#[ignore = "needs redis-server"]
fn a_killed_job_starts_again_on_its_redis_store() {
    restart::play_rank();
    let (_server, url) = serve();
    restart::check(&url, &RedisStore::client(&url).unwrap());
}

#[test]
#[ignore = "needs redis-server"]
fn a_latecomer_at_a_redis_store_is_told_that_its_number_is_taken() {
    latecomer::play_rank();
    let (_server, url) = serve();
    latecomer::check(&url);
}

#[test]
#[ignore = "needs redis-server"]
fn a_wrong_or_missing_password_fails_every_rank_at_once_and_is_not_shown() {
    let (_server, url) = serve();
    for wrong in [url.replace("%40", ""), url.replace(":hunter2%40@", "").replace("/2", "")] {
        for rank in 0..2 {
            let error = tenon::connect(one_of_two(rank).store(&wrong)).unwrap_err();
            assert_error(&error, ErrorKind::Config, &["redis://127.0.0.1", "login"]);
            assert!(!format!("{error:?} {:?}", RedisStore::client(&wrong)).contains("hunter2"));
        }
    }
}

#[test]
fn a_redis_server_that_never_answers_is_a_timeout() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let store = RedisStore::client(&format!("redis://{}", mute.local_addr().unwrap())).unwrap();
    let error = block_on(store.timeout(Duration::from_millis(20)).get("key")).unwrap_err();
    assert_error(&error, ErrorKind::Timeout, &["redis://127.0.0.1"]);
}
