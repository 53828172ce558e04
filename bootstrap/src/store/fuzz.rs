//! Bytes of any origin, put to the store's parser. Property tests and fuzzers share this check.

use super::wire::{self, Request};

/// Panics unless each request that is read says just what its bytes say, and needs all of them.
pub fn requests(mut bytes: &[u8]) {
    while let Ok(Some((request, length))) = wire::parse(bytes, Request::read) {
        assert_eq!(request.encode().bytes(), &bytes[..length]);
        assert!(matches!(wire::parse(&bytes[..length - 1], Request::read), Ok(None)));
        bytes = &bytes[length..];
    }
}
