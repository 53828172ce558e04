//! One rank's process, and whatever it starts.
//!
//! Each rank leads a process group, so a signal reaches the program behind a wrapper script, and
//! Ctrl-C reaches it once, through the launcher. A rank is not reaped until it is dropped: until
//! then its id cannot be reused, so a signal cannot reach an unrelated process.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{fmt, io};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

/// A process group, which is killed on drop.
pub(super) struct Process(Child);

impl Process {
    pub(super) fn spawn(mut command: Command) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        die_with_this_thread(&mut command);
        command.process_group(0).spawn().map(Self)
    }

    pub(super) fn id(&self) -> u32 {
        self.0.id()
    }

    /// How the group's leader exited, if it has. The process is not reaped.
    pub(super) fn peek_exit(&self) -> io::Result<Option<Exit>> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.0)), peek)?;
        Ok(status.and_then(|status| {
            let killed = status.terminating_signal().map(Exit::Killed);
            killed.or(status.exit_status().map(Exit::Code))
        }))
    }

    pub(super) fn signal(&self, signal: Signal) {
        // This fails only if the group has nobody left that the launcher may signal.
        let _ = kill_process_group(Pid::from_child(&self.0), signal);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        // The leader may have moved to another group.
        let _ = self.0.kill();
        // Waiting could take for ever if it is stuck in the kernel. Then `init` reaps it.
        let _ = self.0.try_wait();
    }
}

/// Asks the kernel to kill the process when the calling thread ends, so that no rank outlives a
/// launcher that was itself killed.
#[cfg(target_os = "linux")]
fn die_with_this_thread(command: &mut Command) {
    use rustix::process::{getpid, getppid, set_parent_process_death_signal};

    let launcher = getpid();
    let request = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The launcher may have died just too early for that to take effect.
        if getppid() == Some(launcher) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(request) };
}

/// How a process ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exit {
    /// It exited with this status.
    Code(i32),
    /// This signal killed it.
    Killed(i32),
}

impl Exit {
    pub(super) const SUCCESS: Self = Self::Code(0);

    /// The status that a shell would show.
    pub(super) fn status(self) -> u8 {
        match self {
            Self::Code(status) => status as u8,
            Self::Killed(signal) => 128 | signal as u8,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(status) => write!(f, "exited with status {status}"),
            Self::Killed(signal) => match signal_hook::low_level::signal_name(signal) {
                Some(name) => write!(f, "was killed by {name}"),
                None => write!(f, "was killed by signal {signal}"),
            },
        }
    }
}
