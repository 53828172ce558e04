//! The compiler rejects every way of touching a buffer in flight, each for the right reason.
//!
//! To move to a new compiler, name it below, run with `TRYBUILD=overwrite` and read the difference.

#[test]
#[rustversion::attr(
    not(stable(1.95)),
    ignore = "the expected errors are in the words of Rust 1.95"
)]
fn a_buffer_in_flight_cannot_be_read_written_freed_or_moved() {
    trybuild::TestCases::new().compile_fail("tests/borrows/*.rs");
}
