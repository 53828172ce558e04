//! The requests that the TCP store's server reads.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tenon_bootstrap::fuzzing::requests(bytes));
