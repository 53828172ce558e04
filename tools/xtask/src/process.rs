//! Running other programs, always under a time limit.

use std::io::{self, BufRead, BufReader, Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use wait_timeout::ChildExt;

/// Enough to download PyTorch, or to build the workspace from nothing.
const DEFAULT_LIMIT: Duration = Duration::from_secs(3600);
/// The time between SIGTERM and SIGKILL, in which a launcher can stop its ranks.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

/// What a program printed, and how it ended.
pub(crate) struct Captured {
    pub(crate) stdout: String,
    stderr: String,
    /// `None` if it ran out of time.
    status: Option<ExitStatus>,
}

impl Captured {
    pub(crate) fn timed_out(&self) -> bool {
        self.status.is_none()
    }

    /// Fails, with the standard error in its message, unless the program succeeded.
    pub(crate) fn check(&self) -> Result<()> {
        match self.status {
            Some(status) if status.success() => Ok(()),
            Some(status) => bail!("{status}\n{}", self.stderr.trim_end()),
            None => bail!("ran out of time"),
        }
    }
}

/// Runs `command` with its output going to the terminal, and fails unless it succeeds.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    match finish(command, DEFAULT_LIMIT)? {
        Some(status) if status.success() => Ok(()),
        Some(status) => bail!("{command:?} failed with {status}"),
        None => bail!("{command:?} ran out of time"),
    }
}

/// Like [`run`], but returns the standard output instead of showing it.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let stdout = tempfile::tempfile()?;
    run(command.stdout(stdout.try_clone()?))?;
    contents(stdout)
}

/// Like [`run`], and also returns the standard output.
pub(crate) fn watch(mut command: Command) -> Result<String> {
    let (reader, writer) = io::pipe()?;
    let echo = thread::spawn(|| {
        let lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
        let lines = lines.map(|line| format!("{}\n", String::from_utf8_lossy(&line)));
        lines.inspect(|line| print!("{line}")).collect()
    });
    let status = finish(command.stdout(writer), DEFAULT_LIMIT)?.context("ran out of time")?;
    // The command owns the pipe's writing end, and the reader ends only once that is closed.
    drop(command);
    let output = echo.join().ok().context("cannot show the output")?;
    ensure!(status.success(), "{status}");
    Ok(output)
}

/// The standard output of a quick query, such as `dpkg-query`, or `None` if it failed.
pub(crate) fn answer(command: &mut Command) -> Option<String> {
    let captured = capture(command, Duration::from_secs(60)).ok()?;
    captured.check().is_ok().then_some(captured.stdout)
}

/// Runs `command` for at most `limit`, and keeps whatever it printed by then.
pub(crate) fn capture(command: &mut Command, limit: Duration) -> Result<Captured> {
    // Unlike pipes, files need no reader competing with a benchmark for a CPU.
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let status = finish(command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?), limit)?;
    Ok(Captured { stdout: contents(stdout)?, stderr: contents(stderr)?, status })
}

/// Runs `command` to its end, or stops it after `limit` and returns `None`.
fn finish(command: &mut Command, limit: Duration) -> Result<Option<ExitStatus>> {
    let spawned = command.stdin(Stdio::null()).spawn();
    let mut child = spawned.with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let status = child.wait_timeout(limit)?;
    if status.is_none() {
        stop(&mut child)?;
    }
    Ok(status)
}

fn stop(child: &mut Child) -> Result<()> {
    kill_process(Pid::from_child(child), Signal::TERM)?;
    if child.wait_timeout(GRACE_PERIOD)?.is_none() {
        child.kill()?;
        child.wait_timeout(GRACE_PERIOD)?;
    }
    Ok(())
}

fn contents(mut file: impl Read + Seek) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(text: &str, limit: Duration) -> Captured {
        capture(Command::new("sh").args(["-c", text]), limit).unwrap()
    }

    #[test]
    fn a_program_that_hangs_is_stopped_and_its_output_kept() {
        let captured = script("echo 8 1.5; exec sleep 60", Duration::from_secs(1));
        assert!(captured.timed_out());
        assert_eq!(captured.stdout, "8 1.5\n");
    }

    #[test]
    fn a_failure_is_reported_in_the_programs_own_words() {
        let captured = script("echo no route >&2; exit 3", Duration::from_secs(60));
        assert_eq!(captured.check().unwrap_err().to_string(), "exit status: 3\nno route");
    }
}
