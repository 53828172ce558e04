//! What engines tell each other over the control plane.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tenon_engine::fuzzing::notice(bytes));
