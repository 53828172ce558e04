//! Rounds in which ranks are killed and replaced, so that the job grows as well as shrinks.
//!
//! The round's victim is here the *anchor*, the one rank that is never killed. It is in every group
//! that the job works in, so a group that it has not seen is a second one.

mod oracle;
mod rank;
mod supervisor;

pub(crate) use oracle::judge;
pub(crate) use rank::play;
pub(crate) use supervisor::kill_and_replace;
