//! Writes a rank's trace.
//!
//! Records gather in a buffer of fixed size, which the caller that fills it writes out. A thread
//! writes out the rest ten times a second, so that the trace of a rank that hangs or is killed lacks
//! at most that much.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;
use tenon_bootstrap::{JobSettings, Members};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::{EXTENSION, Header, MAGIC, Record, VERSION};
use crate::wire::{Call, GroupId};

const BUFFER: usize = 256 << 10;
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

/// One rank's trace of one world. A forked child must not use it.
#[derive(Debug)]
pub(crate) struct Recorder {
    world: u64,
    start: Instant,
    /// How many spans have begun. They take the odd ids, and the engine's tasks the even ones.
    spans: AtomicU64,
    output: Mutex<Output>,
    finished: Condvar,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Debug)]
struct Output {
    path: PathBuf,
    /// `None` once the trace has ended.
    file: Option<File>,
    buffer: Vec<u8>,
}

impl Recorder {
    /// Fails if calls are to be traced and the folder cannot be made or written to. A newcomer must
    /// know that before it is admitted.
    pub(crate) fn check(settings: &JobSettings) -> Result<()> {
        let Some(folder) = settings.trace() else { return Ok(()) };
        fs::create_dir_all(folder)
            .and_then(|()| Ok(rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?))
            .map_err(|error| unwritable(folder, &error))
    }

    /// Begins the trace of the world named `world`, if `settings` ask for one.
    pub(crate) fn start(
        settings: &JobSettings,
        members: &Members,
        world: u64,
    ) -> Result<Option<Arc<Self>>> {
        let Some(folder) = settings.trace() else { return Ok(None) };
        let rank = settings.rank();
        let path = folder.join(format!("{world:016x}-rank-{rank}.{EXTENSION}"));
        let file = File::create_new(&path).map_err(|error| unwritable(folder, &error))?;
        let (start, epoch) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let (host, epoch) = (members.host(rank).into(), epoch.as_nanos() as u64);
        let mut output = Output { path, file: Some(file), buffer: Vec::with_capacity(BUFFER) };
        output.push(&(MAGIC, VERSION, Header { rank, host, pid: std::process::id(), epoch }));
        output.flush();
        let (spans, finished, thread) = Default::default();
        let this = Arc::new(Self { world, start, spans, output: output.into(), finished, thread });
        let shared = this.clone();
        let builder = thread::Builder::new().name("tenon-trace".into());
        *lock(&this.thread) = Some(builder.spawn(move || shared.flush_until_finished())?);
        Ok(Some(this))
    }

    #[cold]
    pub(crate) fn begin_task(&self, task: usize, group: GroupId, call: Call, number: Option<u64>) {
        self.begin(2 * task as u64, group, call, number);
    }

    #[cold]
    pub(crate) fn end_task(&self, task: usize, has_succeeded: bool) {
        self.end(2 * task as u64, has_succeeded);
    }

    /// Returns the id for [`end`](Self::end).
    pub(crate) fn begin_span(&self, group: GroupId, call: Call, number: Option<u64>) -> u64 {
        let id = 2 * self.spans.fetch_add(1, Ordering::Relaxed) + 1;
        self.begin(id, group, call, number);
        id
    }

    fn begin(&self, id: u64, group: GroupId, call: Call, number: Option<u64>) {
        let (mut output, group) = (lock(&self.output), group.within(self.world));
        output.push(&Record::Begin { time: self.now(), id, group, call, number });
    }

    pub(crate) fn end(&self, id: u64, has_succeeded: bool) {
        let mut output = lock(&self.output);
        output.push(&Record::End { time: self.now(), id, has_succeeded });
    }

    fn now(&self) -> u64 {
        self.start.elapsed().as_nanos() as u64
    }

    /// Writes what is left, closes the file and ends the thread.
    pub(crate) fn finish(&self) {
        let mut output = lock(&self.output);
        output.flush();
        output.file = None;
        drop(output);
        self.finished.notify_all();
        let thread = lock(&self.thread).take();
        let _ = thread.map(JoinHandle::join);
    }

    fn flush_until_finished(&self) {
        let mut output = lock(&self.output);
        while output.file.is_some() {
            let waited = self.finished.wait_timeout(output, FLUSH_INTERVAL);
            output = waited.unwrap_or_else(PoisonError::into_inner).0;
            output.flush();
        }
    }
}

impl Output {
    fn push(&mut self, value: &impl Serialize) {
        /// More than a record takes, so that the buffer never grows for one.
        const ROOM: usize = 128;
        // Writing plain data to a vector cannot fail.
        let _ = postcard::to_io(value, &mut self.buffer);
        if self.buffer.len() + ROOM > BUFFER {
            self.flush();
        }
    }

    /// A full disk ends the trace, and not the job.
    fn flush(&mut self) {
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(&self.buffer)) {
            let path = self.path.display();
            let _ = writeln!(io::stderr(), "tenon: the trace in {path} ends here: {error}");
            self.file = None;
        }
        self.buffer.clear();
    }
}

fn unwritable(folder: &Path, error: &io::Error) -> Error {
    let folder = folder.display();
    let message =
        format!("cannot write a trace in {folder}: {error}; set `trace` to another folder");
    Error::new(ErrorKind::Config, message)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
