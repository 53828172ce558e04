//! The check that the parser of settings must pass on any text. Property tests and fuzzers share
//! it.

use tenon_transport_core::ErrorKind;

use crate::config::Config;

/// Panics unless `text` parses or is a `Config` error.
pub fn settings(text: &str) {
    if let Err(error) = text.parse::<Config>() {
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
    }
}
