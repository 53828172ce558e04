//! The stand-in driver refuses what CUDA refuses, and its modes expose what they are meant to. These
//! tests call the driver directly, since Tenon avoids the mistakes that they make.

#[macro_use]
mod driver;
#[path = "../stand_in/mod.rs"]
mod stand_in;

mod captures;
mod stores;
mod streams;
