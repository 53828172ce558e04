//! Pins the bytes of the rendezvous's records and messages.

use std::net::SocketAddr;
use std::time::Duration;

use tenon_test_support::golden::{assert_bytes, assert_variants, encode, error, to_hex};

use super::keys::{AuthFailure, LeaderRecord, MembersRecord};
use super::messages::{JoinRequest, Request, RosterEntry};
use crate::auth::JobKey;
use crate::members::Member;
use crate::net::Frame;

const JOB: [u8; 16] = [7; 16];

/// They cross the wire as `01007f0000018827`.
fn addresses() -> Vec<SocketAddr> {
    vec![([127, 0, 0, 1], 5000).into()]
}

#[test]
fn records_in_the_store_keep_their_layout_in_every_version() {
    const FROZEN: &str =
        "no wire version may change this: it is how ranks learn that theirs differ";
    let mut record = LeaderRecord::new(&JobKey::derive(b"secret", &JOB), JOB, 3, addresses());
    record.version = 200;
    let (bytes, job) = (encode(&record), to_hex(&JOB));
    let before_proof = to_hex(&bytes[..bytes.len() - 32]);
    assert_eq!(before_proof, ["c8", &job, "06", "01007f0000018827"].concat(), "{FROZEN}");

    let auth_failure = AuthFailure { job: JOB, rank: 300, version: 200 };
    assert_eq!(to_hex(&encode(&auth_failure)), [&job, "ac02", "c8"].concat(), "{FROZEN}");

    let members = MembersRecord { run: JOB, addresses: vec![addresses()] };
    assert_eq!(to_hex(&encode(&members)), [&job, "01", "01007f0000018827"].concat(), "{FROZEN}");
}

#[test]
fn proofs_keep_their_bytes() {
    let bytes = encode(&LeaderRecord::new(&JobKey::derive(b"secret", &JOB), JOB, 3, addresses()));
    assert_bytes(
        &bytes[bytes.len() - 32..],
        "b084b5346415df86e177829d65ea365a915028b84a64339a08c016e2ed433395",
    );
}

#[test]
fn requests_and_answers_keep_their_bytes() {
    let member = || Member { host: "h".into(), pid: 4, addresses: addresses() };
    let (heartbeat, shared) = (Duration::new(5, 6), vec![("k".into(), "v".into())]);
    let request = JoinRequest {
        member: member(),
        size: 2,
        shared,
        heartbeat,
        info: Ok(vec![9]),
        launch: Some("l".into()),
        allocation: Some(7),
    };
    assert_variants(&[
        (
            Request::Join(request),
            "00 0168 04 01007f0000018827 02 01016b0176 0506 000109 01016c 0107",
        ),
        (Request::Exchange(Err(error())), "01 01 0701650102"),
        (Request::Expired(heartbeat), "02 0506"),
    ]);
    let entry = Frame::of(&RosterEntry { member: member(), heartbeat, info: vec![9] });
    assert_bytes(entry.bytes(), "0f00000000000000 0168 04 01007f0000018827 0506 0109");
}
