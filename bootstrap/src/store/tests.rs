use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use proptest::prelude::*;

use super::wire::{self, MAGIC, MAX_VALUE, Request};
use super::*;
use crate::rendezvous::tests::{free_address, stray_connections};

const TIMEOUT: Duration = Duration::from_secs(10);

fn run<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(future, Instant::now() + TIMEOUT)
}

fn serve() -> (TcpStore, SocketAddr) {
    let address = free_address();
    (TcpStore::serve(address).unwrap(), address)
}

/// A client that can make the requests that only PyTorch's makes.
struct Raw(TcpStream);

impl Raw {
    fn new(address: SocketAddr) -> Self {
        let mut raw = Self(TcpStream::connect(address).unwrap());
        raw.0.set_read_timeout(Some(TIMEOUT)).unwrap();
        raw.expect(Request::Validate(MAGIC), &[]);
        raw
    }

    #[track_caller]
    fn expect(&mut self, request: Request, reply: &[u8]) {
        self.0.write_all(request.encode().bytes()).unwrap();
        let mut found = vec![0; reply.len()];
        self.0.read_exact(&mut found).unwrap();
        assert_eq!(found, reply);
    }
}

fn blob(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

#[test]
fn file_names_keep_their_bytes() {
    assert_eq!(file_name("abc"), "ba7816bf8f01cfea414140de5dae2223");
}

#[test]
fn the_server_compares_deletes_and_gets_many() {
    let (_server, address) = serve();
    let mut client = Raw::new(address);
    let swap = |expected: &[u8], desired: &[u8]| Request::CompareSet {
        key: b"k".into(),
        expected: expected.into(),
        desired: desired.into(),
    };
    client.expect(swap(b"x", b"a"), &blob(b"x"));
    client.expect(swap(b"", b"a"), &blob(b"a"));
    client.expect(swap(b"x", b"b"), &blob(b"a"));
    client.expect(swap(b"a", b"b"), &blob(b"b"));
    client.expect(Request::MultiGet(vec![b"k".into(); 2]), &blob(b"b").repeat(2));
    client.expect(Request::Delete(b"k".into()), &1_i64.to_le_bytes());
    client.expect(Request::Delete(b"k".into()), &0_i64.to_le_bytes());
}

#[test]
fn a_wait_ends_when_all_its_keys_exist_or_it_is_cancelled() {
    let (server, address) = serve();
    let mut client = Raw::new(address);
    client.expect(Request::Wait(vec![b"/never".into()]), &[]);
    client.expect(Request::CancelWait, &[1]);

    client.expect(Request::Wait(vec![b"/a".into(), b"/b".into()]), &[]);
    run(server.set("a", b"")).unwrap();
    client.expect(Request::Ping(*b"ping"), b"ping");
    run(server.add("b", 1)).unwrap();
    let mut reply = [9];
    client.0.read_exact(&mut reply).unwrap();
    assert_eq!(reply, [0]);
}

#[test]
fn a_length_over_the_limit_ends_the_connection_before_its_bytes_arrive() {
    let (server, address) = serve();
    let mut client = Raw::new(address);
    let request = [&[1], &blob(b"k")[..], &(MAX_VALUE as u64 + 1).to_le_bytes()].concat();
    client.0.write_all(&request).unwrap();
    assert_eq!(client.0.read(&mut [0]).unwrap(), 0);

    let error = run(server.set("k", &vec![0; MAX_VALUE + 1])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
}

#[test]
fn strays_and_clients_that_never_read_do_not_hold_up_the_server() {
    let (server, address) = serve();
    run(server.set("big", &vec![0; MAX_VALUE])).unwrap();
    let mut deaf = Raw::new(address);
    (0..100).for_each(|_| deaf.expect(Request::Get(b"/big".into()), &[]));
    let _strays = stray_connections(address);
    assert_eq!(run(TcpStore::client(&server.url()).unwrap().add("n", 1)).unwrap(), 1);
}

#[test]
fn a_client_outlives_its_server_and_finds_the_next_on_the_same_port() {
    let (server, address) = serve();
    let client = TcpStore::client(&server.url()).unwrap();
    assert_eq!(run(client.add("n", 5)).unwrap(), 5);
    drop(server);
    assert_eq!(run(client.add("n", 1)).unwrap_err().kind(), ErrorKind::Rendezvous);
    let _server = TcpStore::serve(address).unwrap();
    assert_eq!(run(client.add("n", 1)).unwrap(), 1);
}

#[test]
fn a_store_that_never_answers_is_a_timeout() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStore::client(&format!("tcp://{}", mute.local_addr().unwrap())).unwrap();
    let error = run(client.timeout(Duration::from_millis(20)).get("k")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);

    let error = block_on(std::future::pending::<Result<()>>(), Instant::now()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
}

fn any_request() -> impl Strategy<Value = Request> {
    let bytes = || prop::collection::vec(any::<u8>(), 0..6);
    let keys = || prop::collection::vec(bytes(), 0..3);
    prop_oneof![
        any::<u32>().prop_map(Request::Validate),
        (bytes(), bytes()).prop_map(|(key, value)| Request::Set { key, value }),
        (bytes(), bytes(), bytes()).prop_map(|(key, expected, desired)| Request::CompareSet {
            key,
            expected,
            desired
        }),
        bytes().prop_map(Request::Get),
        (bytes(), any::<i64>()).prop_map(|(key, delta)| Request::Add { key, delta }),
        keys().prop_map(Request::Check),
        keys().prop_map(Request::Wait),
        bytes().prop_map(Request::Delete),
        keys().prop_map(Request::MultiGet),
        Just(Request::CancelWait),
        any::<[u8; 4]>().prop_map(Request::Ping),
    ]
}

proptest! {
    #![proptest_config(tenon_test_support::seeded(2000))]

    #[test]
    fn a_request_is_read_back_once_all_of_it_has_arrived(request in any_request()) {
        let frame = request.encode();
        let bytes = frame.bytes();
        for cut in 0..bytes.len() {
            prop_assert_eq!(wire::parse(&bytes[..cut], Request::read).unwrap(), None);
        }
        prop_assert_eq!(wire::parse(bytes, Request::read).unwrap(), Some((request, bytes.len())));
    }

    #[test]
    fn a_damaged_request_is_refused_or_read_as_what_it_now_says(
        request in any_request(),
        (at, byte) in any::<(prop::sample::Index, u8)>(),
    ) {
        let mut bytes = request.encode().bytes().to_vec();
        *at.get_mut(&mut bytes) = byte;
        fuzz::requests(&bytes);
    }
}
