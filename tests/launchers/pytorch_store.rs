//! Our TCP store against PyTorch's, each as the other's server.

use std::process::Command;

use tenon::store::{Store, TcpStore};

use crate::common::programs::{Program, block_on, eventually, free_port};

/// Takes our side of the conversation in `store.py`.
fn converse(store: &TcpStore, role: &str, port: &str) {
    let mut python =
        Program::start(Command::new("python").args(["-c", include_str!("store.py"), role, port]));
    let get = |key| block_on(store.get(key));
    eventually("PyTorch has written", || get("ready").is_ok_and(|value| value.is_some()));
    assert_eq!(get("theirs").unwrap().unwrap(), b"\0\xff".repeat(500_000));
    assert_eq!(get("missing").unwrap(), None);
    assert_eq!(block_on(store.add("count", -7)).unwrap(), -2);
    block_on(store.set("ours", &b"\xfe\0".repeat(500_000))).unwrap();

    eventually("PyTorch has read", || get("done").unwrap().is_some());
    // PyTorch's server may be gone before it can acknowledge this.
    let _ = block_on(store.set("bye", b""));
    assert!(python.status().success());
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorchs_client_uses_our_server() {
    let store = TcpStore::serve(([127, 0, 0, 1], 0).into()).unwrap();
    converse(&store, "client", store.url().rsplit_once(':').unwrap().1);
}

#[test]
#[ignore = "needs PyTorch"]
fn our_client_uses_pytorchs_server() {
    let port = free_port().to_string();
    converse(&TcpStore::client(&format!("tcp://127.0.0.1:{port}")).unwrap(), "server", &port);
}
