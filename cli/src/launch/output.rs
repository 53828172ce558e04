//! Copying the ranks' output to the launcher's, a whole line at a time, with the rank in front.
//!
//! Bytes pass unchanged, whatever their encoding. If the launcher's own output is closed, the
//! rank's is closed too, as it would be with no launcher between.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};

use super::event::Event;

/// Longer lines are broken, so that a rank that never ends one cannot exhaust memory.
const LONGEST_LINE: u64 = 1 << 20;

/// The threads that copy output: two for each rank, for its standard output and error.
pub(super) struct Relays {
    events: Sender<Event>,
    started: usize,
    /// Nothing is written to this pipe. Closing it wakes every thread at once.
    cut_off: Arc<PipeReader>,
    keep_open: Option<PipeWriter>,
}

impl Relays {
    pub(super) fn new(events: Sender<Event>) -> io::Result<Self> {
        let (cut_off, keep_open) = io::pipe()?;
        Ok(Self { events, started: 0, cut_off: Arc::new(cut_off), keep_open: Some(keep_open) })
    }

    /// Routes both of `command`'s output streams through here.
    pub(super) fn attach(
        &mut self,
        command: &mut Command,
        rank: usize,
        size: usize,
    ) -> io::Result<()> {
        let width = (size - 1).to_string().len();
        let prefix = format!("[{rank:>width$}] ");
        command.stdout(self.start(prefix.clone(), io::stdout())?);
        command.stderr(self.start(prefix, io::stderr())?);
        Ok(())
    }

    /// How many [`Event::StreamClosed`] there will be.
    pub(super) fn streams(&self) -> usize {
        self.started
    }

    /// Ends every stream after what has been written to it so far. A process that has left its
    /// rank's process group could otherwise hold one open for ever.
    pub(super) fn cut_off(&mut self) {
        self.keep_open = None;
    }

    fn start(&mut self, prefix: String, to: impl Write + Send + 'static) -> io::Result<PipeWriter> {
        let (pipe, writer) = io::pipe()?;
        let from = RankOutput { pipe, cut_off: Arc::clone(&self.cut_off), remaining: None };
        let events = self.events.clone();
        thread::Builder::new().name("output".into()).spawn(move || {
            // This fails only if the launcher's own output is closed, so it cannot be reported.
            let _ = copy_lines(BufReader::new(from), &prefix, to);
            let _ = events.send(Event::StreamClosed);
        })?;
        self.started += 1;
        Ok(writer)
    }
}

fn copy_lines(mut from: impl BufRead, prefix: &str, mut to: impl Write) -> io::Result<()> {
    let mut line = Vec::from(prefix);
    while from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        to.write_all(&line)?;
        line.truncate(prefix.len());
    }
    Ok(())
}

/// A pipe that ends when its writers close it, or when it is cut off.
struct RankOutput {
    pipe: PipeReader,
    cut_off: Arc<PipeReader>,
    /// Once cut off, how many bytes are still to be read.
    remaining: Option<u64>,
}

impl Read for RankOutput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining.is_none() {
            let mut fds = [&self.pipe, &self.cut_off].map(|fd| PollFd::new(fd, PollFlags::IN));
            poll(&mut fds, None)?;
            if !fds[1].revents().is_empty() {
                self.remaining = Some(rustix::io::ioctl_fionread(&self.pipe)?);
            }
        }
        let read = (&self.pipe).take(self.remaining.unwrap_or(u64::MAX)).read(buffer)?;
        self.remaining = self.remaining.map(|remaining| remaining - read as u64);
        Ok(read)
    }
}
