//! The frame parser and the link's state machine.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tenon_engine::fuzzing::frames(bytes));
