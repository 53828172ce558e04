//! The command's own messages, as opposed to its results and the output of its ranks.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fmt};

/// Prints `message` after the program's name, in one write so that no rank's output splits it.
pub(crate) fn report(message: fmt::Arguments<'_>) {
    let path = PathBuf::from(env::args_os().next().unwrap_or_default());
    let program = path.file_name().unwrap_or("tenon".as_ref()).display();
    // If standard error is closed, there is nowhere to report that.
    let _ = io::stderr().write_all(format!("{program}: {message}\n").as_bytes());
}
