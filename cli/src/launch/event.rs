//! What the launcher's helper threads tell the supervisor, and the thread that waits for signals.

use std::sync::mpsc::Sender;
use std::{io, thread};

use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// What the supervisor wakes up for.
pub(super) enum Event {
    /// Some rank may have ended.
    ChildChanged,
    /// A rank that has been replaced `times` times has begun or ended a `connect`.
    Connecting { rank: usize, times: u32, has_begun: bool },
    /// The launcher was asked to stop.
    Interrupted(Signal),
    /// The standard output or error of one rank has been copied to its end.
    StreamClosed,
}

/// Starts a thread that turns signals into events, for the rest of the process's life.
pub(super) fn watch_signals(events: Sender<Event>) -> io::Result<()> {
    let mut signals = Signals::new([SIGCHLD, SIGINT, SIGTERM])?;
    let event = |signal| match signal {
        SIGINT => Event::Interrupted(Signal::INT),
        SIGTERM => Event::Interrupted(Signal::TERM),
        _ => Event::ChildChanged,
    };
    let watch = move || signals.forever().try_for_each(|signal| events.send(event(signal)));
    thread::Builder::new().name("signals".into()).spawn(watch).map(drop)
}
