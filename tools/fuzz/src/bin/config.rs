//! Configuration strings.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| tenon_bootstrap::fuzzing::settings(text));
