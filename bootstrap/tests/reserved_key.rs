//! A transport declares one of Tenon's own names. That spoils every config in the program, so this
//! test needs a binary of its own.

use tenon_bootstrap::Config;
use tenon_transport_core::{ErrorKind, Key, keys, parse};

keys! {
    static TIMEOUT: Key<bool> = Key::new("timeout", false, parse::boolean);
}

#[test]
fn a_key_that_takes_one_of_tenons_own_names_is_an_error() {
    let error = Config::new().settings().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("declares the key `timeout`"), "{error}");
}
