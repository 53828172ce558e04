//! What follows when something fails, here or on another rank.
//!
//! A group fails as a whole, on every member, with the first cause. The rank that finds the cause
//! tells all others before its own caller hears, so nobody can mistake its leaving for the cause.
//!
//! | Module | Deals with |
//! |---|---|
//! | [`groups`] | Failing a group, and cancelling a task |
//! | [`ranks`] | A rank that dies, leaves or is cut off, and this rank's own abort |
//! | [`stalls`] | Ranks that wait for each other because their calls differ |
//! | `final_check` | A mismatch in a group's last call, which no later call would show |
//! | `deadlines` | Waits that last too long, and whom to blame for them |
//! | `shrink`, `agreement` | The survivors' agreement on a smaller group |

mod agreement;
mod deadlines;
mod final_check;
pub(crate) mod groups;
pub(crate) mod ranks;
mod shrink;
pub(crate) mod stalls;

use std::time::Duration;

pub(crate) use self::deadlines::Deadlines;
pub(crate) use self::final_check::FinalCheck;
pub(crate) use self::shrink::{Agreements, reason_to_shrink};

/// The longest time between two runs of the timers.
pub(crate) const LONGEST_INTERVAL: Duration = Duration::from_secs(2);
