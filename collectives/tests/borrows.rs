//! The compiler rejects every way of touching a buffer in flight, each for the right reason.
//!
//! When a new compiler rewords its errors, run with `TRYBUILD=overwrite` and read the difference.

#[test]
fn a_buffer_in_flight_cannot_be_read_written_freed_or_moved() {
    trybuild::TestCases::new().compile_fail("tests/borrows/*.rs");
}
