//! Helpers for golden tests, which pin the bytes of each message that crosses the wire.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tenon_transport_core::{Error, ErrorKind};

/// The message of a check that fails.
pub const CHANGED: &str =
    "what crosses the wire has changed: raise WIRE_VERSION, then renew this test";

/// Checks that `bytes` are those that `hex` spells. Spaces in `hex` only group the fields.
#[track_caller]
pub fn assert_bytes(bytes: &[u8], hex: &str) {
    assert_eq!(to_hex(bytes), hex.replace(' ', ""), "{CHANGED}");
}

/// Checks the bytes of one value of each variant of an enum, given in order, and checks that the
/// enum has no further variant.
#[track_caller]
pub fn assert_variants<T: Serialize + DeserializeOwned>(variants: &[(T, &str)]) {
    for (variant, hex) in variants {
        assert_bytes(&encode(variant), hex);
    }
    let mut next = [0; 256];
    next[0] = variants.len() as u8;
    assert!(postcard::from_bytes::<T>(&next).is_err(), "{CHANGED}");
}

/// The bytes of a control or rendezvous message.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).unwrap()
}

/// Two lower-case digits for each byte.
pub fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// An error for messages to carry. It crosses the wire as `07 0165 0102`.
pub fn error() -> Error {
    Error::new(ErrorKind::Timeout, "e").blaming([2])
}

#[test]
fn errors_keep_their_bytes() {
    use ErrorKind::*;
    assert_bytes(&encode(&error()), "07 0165 0102");
    assert_variants(&[
        (Config, "00"),
        (UnknownTransport, "01"),
        (NotBuiltIn, "02"),
        (Unavailable, "03"),
        (Rendezvous, "04"),
        (InvalidArgument, "05"),
        (Mismatch, "06"),
        (Timeout, "07"),
        (RankFailed, "08"),
        (Aborted, "09"),
        (Fenced, "0a"),
        (Transport, "0b"),
        (Protocol, "0c"),
    ]);
}
