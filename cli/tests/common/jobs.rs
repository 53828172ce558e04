//! The library's test jobs, whose ranks are processes that obey the test.

#![allow(dead_code, reason = "the library's tests use the rest")]

#[path = "../../../tests/common/healing.rs"]
pub(crate) mod healing;
#[path = "../../../tests/common/listeners.rs"]
mod listeners;
#[path = "../../../tests/common/network.rs"]
pub(crate) mod network;
#[path = "../../../tests/common/processes.rs"]
pub(crate) mod processes;
