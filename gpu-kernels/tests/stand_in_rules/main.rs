//! The stand-in driver refuses what a real one refuses, and its modes expose what they are meant to.
//! These tests call the driver directly, since Tenon avoids the mistakes that they make. The rules
//! of streams and captures are in the core that both vendors share, and are tested through CUDA.

#[macro_use]
mod driver;
#[path = "../stand_in/mod.rs"]
mod stand_in;

mod amd_rules;
mod nvidia_captures;
mod nvidia_streams;
mod stores;
