//! Bytes of any origin, put to the engine's two parsers. Property tests and fuzzers share these
//! checks, which panic when a promise is broken.

mod script;
mod side;
#[cfg(test)]
mod tests;

use tenon_transport_core::ErrorKind;

use self::side::{Message, Side};
use crate::wire::ControlMessage;

/// Feeds a link that has transfers under way. Eight bytes choose how the rest, which follows a
/// valid greeting, is split.
pub fn frames(bytes: &[u8]) {
    let Some((&seed, stream)) = bytes.split_first_chunk() else { return };
    let mut side = Side::greeted(u64::from_le_bytes(seed));
    for (tag, len) in (0..).zip([0, 5, 64, 300]) {
        for collective in [false, true] {
            side.receive(Message { tag, collective, len });
            side.send(Message { tag, collective, len });
        }
    }
    if let Err(error) = side.hear(stream) {
        assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
    }
}

/// A notice is refused, or is read as something that survives being passed on.
pub fn notice(bytes: &[u8]) {
    if let Some(encoded) = ControlMessage::decode(bytes).as_ref().map(ControlMessage::encode) {
        assert!(encoded.len() <= bytes.len(), "it holds more than was sent");
        assert_eq!(
            ControlMessage::decode(&encoded).as_ref().map(ControlMessage::encode),
            Some(encoded)
        );
    }
}
