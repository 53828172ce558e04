//! The expert layer on a GPU, against the CPU's.

#[path = "../../../tests/common/mod.rs"]
mod common;
#[path = "../stand_in/mod.rs"]
mod stand_in;

mod local;
mod model;
mod over;
