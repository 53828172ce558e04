//! The check that the store's parser must pass on any bytes. Property tests and fuzzers share it.

use super::wire::{self, Request};

/// Panics unless each request that parses encodes back to the same bytes, and needs all of them.
pub fn requests(mut bytes: &[u8]) {
    while let Ok(Some((request, length))) = wire::parse(bytes, Request::read) {
        assert_eq!(request.encode().bytes(), &bytes[..length]);
        assert!(matches!(wire::parse(&bytes[..length - 1], Request::read), Ok(None)));
        bytes = &bytes[length..];
    }
}
