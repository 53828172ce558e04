//! Text of any origin, put to the parser of settings. Property tests and fuzzers share this check.

use tenon_transport_core::ErrorKind;

use crate::config::Config;

/// Panics unless `text` parses or is a `Config` error.
pub fn settings(text: &str) {
    if let Err(error) = text.parse::<Config>() {
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
    }
}
