//! Making progress: what one pass does (`engine`), and which thread makes the passes (`driver`).

mod control;
mod departure;
mod driver;
mod engine;
mod report;
mod revocations;
mod wakeup;
mod watchdog;

pub use self::driver::run_user_code;
pub(crate) use self::driver::{Driver, Guard};
pub(crate) use self::engine::Engine;
pub(crate) use self::wakeup::Wakeup;
