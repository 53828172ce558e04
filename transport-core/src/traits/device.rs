//! [`Device`], which is one opened network card or rail, and the types that its methods use.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::rma::RmaProvider;
use super::{Allocate, Pair, Register};
use crate::Result;

/// One opened NIC or rail: it makes pairs, and says which of them need attention.
///
/// No method may block. Methods that later releases add will have defaults.
pub trait Device: Send {
    /// Describes the device. Asked once.
    fn info(&self) -> DeviceInfo;

    /// Makes this side of a connection, which [`poll`](Self::poll) will report as `id`.
    ///
    /// # Errors
    /// If the device has run out of something that a connection needs.
    fn pair(&mut self, id: PairId) -> Result<Box<dyn Pair>>;

    /// Adds to `active` each pair that may now send, receive or fail where it last moved nothing.
    ///
    /// Reporting a pair once is enough, since the engine keeps calling it until it moves nothing.
    /// Reporting too many only costs time.
    ///
    /// # Errors
    /// If the whole device has failed. A single broken pair is added to `active` instead, and fails
    /// its own next call.
    fn poll(&mut self, active: &mut Vec<PairId>) -> Result<()>;

    /// Adds to `sleep` the descriptors that become ready when [`poll`](Self::poll) has something to
    /// report, or cancels the sleep if it has something already.
    ///
    /// # Errors
    /// If the whole device has failed.
    fn arm(&mut self, sleep: &mut Sleep) -> Result<()>;

    /// Probes whether pairs can connect to the device that published `locator`.
    ///
    /// Asked only of devices that have a [locator](DeviceInfo::locator()). The relation must be
    /// symmetric and transitive.
    fn reaches(&self, locator: &[u8]) -> bool {
        let _ = locator;
        true
    }

    /// Optional: memory that peers on this device can load and store.
    fn allocator(&mut self) -> Option<&mut dyn Allocate> {
        None
    }

    /// Optional: memory that peers on this device can put into.
    ///
    /// # Safety
    /// Only the engine knows when such memory may be written. So a caller that passes the result
    /// on, as a device that wraps another does, must also pass on the streams and the puts of that
    /// device's pairs unchanged, add none of its own, and drop each pair along with its wrapper.
    ///
    /// ```compile_fail,E0133
    /// # use tenon::transport::{Device, Register};
    /// fn pass_on(wrapped: &mut dyn Device) -> Option<&mut dyn Register> {
    ///     wrapped.registrar()
    /// }
    /// ```
    unsafe fn registrar(&mut self) -> Option<&mut dyn Register> {
        None
    }

    /// Optional: kernels, and perhaps threads, can put to peers without the engine. Of several
    /// rails, the first is asked.
    ///
    /// # Safety
    /// An RMA channel writes to whatever block and addresses it is given. So a caller that opens one
    /// must own its block, and connect it only to the addresses that its peers' ends gave. A caller
    /// that passes the result on, as a device that wraps another does, must deliver the bytes of
    /// its pairs unchanged, since the engine sends those addresses there.
    ///
    /// ```compile_fail,E0133
    /// # use std::sync::Arc;
    /// # use tenon::transport::{Device, rma::RmaProvider};
    /// fn pass_on(wrapped: &dyn Device) -> Option<Arc<dyn RmaProvider>> {
    ///     wrapped.rma_provider()
    /// }
    /// ```
    unsafe fn rma_provider(&self) -> Option<Arc<dyn RmaProvider>> {
        None
    }
}

/// The engine's name for one of a device's pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PairId(pub usize);

/// What a device says about itself.
///
/// A device that wraps another can take that one's info, and change a field.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// A few words for logs and for `tenon doctor`.
    pub description: String,
    /// What [`locator`](Self::locator()) set.
    pub locator: Option<Vec<u8>>,
    /// What [`eager_limit`](Self::eager_limit()) set.
    pub eager_limit: usize,
    /// What [`frame_size`](Self::frame_size()) set.
    pub frame_size: usize,
    /// Whether [`sends_after_exit`](Self::sends_after_exit()) was called.
    pub sends_after_exit: bool,
}

impl DeviceInfo {
    /// A device that reaches every rank, with thresholds that suit a socket.
    pub fn new(description: impl Into<String>) -> Self {
        let description = description.into();
        let (eager_limit, frame_size) = (256 << 10, 512 << 10);
        Self { description, locator: None, eager_limit, frame_size, sends_after_exit: false }
    }

    /// Marks the device as reaching only its own node: other ranks there pass `locator`, at most
    /// 256 bytes, to [`Device::reaches`].
    #[must_use]
    pub fn locator(mut self, locator: Vec<u8>) -> Self {
        self.locator = Some(locator);
        self
    }

    /// Sets the largest message that is sent eagerly, before its receive is posted, unless the
    /// config says otherwise.
    #[must_use]
    pub fn eager_limit(mut self, bytes: usize) -> Self {
        self.eager_limit = bytes;
        self
    }

    /// Sets the largest frame, unless the config says otherwise. Large messages are cut into
    /// frames, so this is the most that a small message may have to wait behind.
    #[must_use]
    pub fn frame_size(mut self, bytes: usize) -> Self {
        self.frame_size = bytes;
        self
    }

    /// Says that the system goes on sending what a process had written after that process has
    /// ended, and then ends the stream, as TCP does. A dead peer's pair is then read to its end,
    /// even after a send has failed, where otherwise only what has already arrived is read.
    #[must_use]
    pub fn sends_after_exit(mut self) -> Self {
        self.sends_after_exit = true;
        self
    }
}

/// What will wake a thread that is about to sleep: descriptors, and perhaps a deadline.
pub struct Sleep {
    descriptors: Vec<libc::pollfd>,
    deadline: Option<Instant>,
    cancelled: bool,
}

impl Sleep {
    /// Ends the sleep when `source` can be read.
    pub fn until_readable(&mut self, source: &impl AsRawFd) {
        self.watch(source, libc::POLLIN);
    }

    /// Ends the sleep when `sink` can be written.
    pub fn until_writable(&mut self, sink: &impl AsRawFd) {
        self.watch(sink, libc::POLLOUT);
    }

    /// Ends the sleep at `deadline`, to within about a millisecond, for a device that has a timer
    /// running. Of several deadlines, the earliest counts.
    pub fn until(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |other| other.min(deadline)));
    }

    /// Skips the sleep, because there is something to report already.
    pub fn cancel(&mut self) {
        self.cancelled = true;
    }

    fn watch(&mut self, descriptor: &impl AsRawFd, events: libc::c_short) {
        self.descriptors.push(libc::pollfd { fd: descriptor.as_raw_fd(), events, revents: 0 });
    }

    /// Forgets the descriptors, the deadline and any cancellation, before the devices are armed again.
    pub fn clear(&mut self) {
        self.descriptors.clear();
        self.deadline = None;
        self.cancelled = false;
    }

    /// Sleeps until a descriptor is ready, for at most `limit`. It may wake early, as on a signal.
    ///
    /// The engine calls this after [`Device::arm`], and so may a test. A device must not.
    pub fn wait(&mut self, limit: Duration) {
        if self.cancelled {
            return;
        }
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let limit = left.map_or(limit, |left| left.min(limit));
        let millis = limit.as_micros().div_ceil(1000).try_into().unwrap_or(libc::c_int::MAX);
        let count = self.descriptors.len() as libc::nfds_t;
        // SAFETY: the pointer and count describe a live vector. `poll` only watches descriptors,
        // so one that another thread has closed meanwhile does no more than end the sleep.
        unsafe { libc::poll(self.descriptors.as_mut_ptr(), count, millis) };
    }
}

impl Default for Sleep {
    fn default() -> Self {
        // Reserved now, so that a warm call that has to sleep does not allocate.
        Self { descriptors: Vec::with_capacity(16), deadline: None, cancelled: false }
    }
}

impl std::fmt::Debug for Sleep {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sleep").field("cancelled", &self.cancelled).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleep_ends_at_its_earliest_deadline_until_it_is_cleared() {
        let (short, long) = (Duration::from_millis(20), Duration::from_secs(60));
        let (start, mut sleep) = (Instant::now(), Sleep::default());
        sleep.until(start + short);
        sleep.until(start + long);
        sleep.wait(long);
        assert!((short..long / 2).contains(&start.elapsed()));

        sleep.clear();
        let start = Instant::now();
        sleep.wait(short);
        assert!(start.elapsed() >= short);
    }
}
