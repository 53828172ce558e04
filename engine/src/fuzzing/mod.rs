//! Feeds arbitrary bytes to the engine's two parsers, of frames and of control messages. Property
//! tests and fuzzers share these checks, which panic when an invariant is broken.

mod script;
mod side;
#[cfg(test)]
mod tests;

use tenon_transport_core::ErrorKind;

use self::side::{Message, Side};
use crate::wire::ControlMessage;

/// Feeds `bytes` to a link that has transfers under way and has had a valid `Hello`. The first
/// eight bytes choose how the rest is split into reads.
pub fn frames(bytes: &[u8]) {
    let Some((&seed, stream)) = bytes.split_first_chunk() else { return };
    let mut side = Side::authenticated(u64::from_le_bytes(seed));
    for (tag, len) in (0..).zip([0, 5, 64, 300]) {
        for collective in [false, true] {
            side.receive(Message { tag, collective, len });
            side.send(Message { tag, collective, len });
        }
    }
    let unwanted = Message { tag: 4, collective: false, len: 300 };
    side.send(unwanted).into_iter().for_each(|ordinal| side.withdraw(unwanted, ordinal));
    if let Err(error) = side.feed(stream) {
        assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
    }
}

/// Checks that `bytes` either are refused as a control message, or decode to one that encodes and
/// decodes again unchanged.
pub fn notice(bytes: &[u8]) {
    if let Some(encoded) = ControlMessage::decode(bytes).as_ref().map(ControlMessage::encode) {
        assert!(encoded.len() <= bytes.len(), "it holds more than was sent");
        assert_eq!(
            ControlMessage::decode(&encoded).as_ref().map(ControlMessage::encode),
            Some(encoded)
        );
    }
}
