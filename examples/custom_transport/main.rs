//! Two transports of one's own, and the `tenon` command over them.
//!
//!     cd target/release/examples
//!     tenon run -n 3 -- ./custom_transport
//!     ./custom_transport doctor
//!     ./custom_transport bench all-reduce -n 2 --transport unix
//!     ./custom_transport bench bandwidth -n 2 --transport throttled --set throttled_rate=100M
//!     cargo test --example custom_transport    # the conformance suite
//!
//! `unix.rs` is a whole transport, and `throttled.rs` wraps the built-in TCP. Each has a setting.

#![forbid(unsafe_code)]

#[cfg(test)]
mod conformance;
mod throttled;
mod unix;

use std::process::ExitCode;

use tenon::{Config, Group, Op, Registry, Result};

use crate::throttled::ThrottledDevice;
use crate::unix::UnixDevice;

/// The built-in transports, and these two.
fn registry() -> Registry {
    tenon::registry().with("unix", UnixDevice::open).with_rails("throttled", ThrottledDevice::open)
}

fn main() -> Result<ExitCode> {
    if std::env::args_os().len() > 1 {
        return Ok(tenon_cli::main(registry()));
    }
    let mut world = Group::connect(Config::new().transport("unix"), &registry())?;
    let mut ones = vec![1u32; 1 << 20];
    world.all_reduce(&mut ones, Op::Sum)?;
    assert!(ones.iter().all(|&sum| sum as usize == world.size()));
    println!("{} ranks added up {} numbers over Unix sockets", world.size(), ones.len());
    Ok(ExitCode::SUCCESS)
}
