//! `TENON_LOG`: prints Tenon's `tracing` events, for programs that have no subscriber of their own.

use std::io::stderr;

use tenon_transport_core::{Error, ErrorKind, Result};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

pub(crate) fn start() -> Result<()> {
    let Some(level) = std::env::var("TENON_LOG").ok().filter(|level| !level.is_empty()) else {
        return Ok(());
    };
    let level: LevelFilter = level.trim().parse().map_err(|_| {
        let message =
            format!("TENON_LOG is {level:?}; choose from off, error, warn, info, debug, trace");
        Error::new(ErrorKind::Config, message)
    })?;
    let printer = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    let subscriber = tracing_subscriber::registry()
        .with(printer)
        .with(Targets::new().with_target("tenon", level));
    // If the program has a subscriber, the events go there.
    let _ = tracing::subscriber::set_global_default(subscriber);
    Ok(())
}
