//! Completion queues, and the completion channel through which they wake a sleeping thread.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use tenon_transport_core::Result;

use super::{Context, Handle, check, set_nonblocking};
use crate::sys::*;

/// The size of a completion on most cards. It is used only to estimate a size in an error message.
const ENTRY_BYTES: usize = 64;

/// A descriptor that becomes readable when an armed queue gains an entry.
#[derive(Debug)]
pub struct CompletionChannel {
    handle: Handle<ibv_comp_channel>,
    context: Arc<Context>,
}

impl CompletionChannel {
    /// Makes a completion channel, which any number of the card's completion queues may share.
    ///
    /// # Errors
    /// If the card or the process has no room for another descriptor.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        let symbols = context.symbols();
        // SAFETY: the context is live, the channel is new, and its descriptor lasts as long.
        let create = || unsafe {
            let raw = (symbols.ibv_create_comp_channel)(context.as_ptr());
            let handle = Handle::new(raw, symbols.ibv_destroy_comp_channel)?;
            set_nonblocking(BorrowedFd::borrow_raw((*raw).fd))?;
            Ok(handle)
        };
        let handle = create().map_err(|error| context.error("make a completion channel", error))?;
        Ok(Arc::new(Self { handle, context: context.clone() }))
    }

    /// Reads and acknowledges every pending event, so that the descriptor is no longer readable.
    pub fn clear(&self) {
        let (symbols, mut queue, mut tag) = (self.context.symbols(), null_mut(), null_mut());
        // SAFETY: the channel is live, and so is the queue: destroying it waits until its events
        // have been acknowledged.
        unsafe {
            while (symbols.ibv_get_cq_event)(self.handle.as_ptr(), &mut queue, &mut tag) == 0 {
                (symbols.ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

impl AsRawFd for CompletionChannel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is live.
        unsafe { (*self.handle.as_ptr()).fd }
    }
}

/// The queue in which the card reports finished requests. If it overflows, every queue pair that
/// uses it fails.
#[derive(Debug)]
pub struct CompletionQueue {
    handle: Handle<ibv_cq>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    notify: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    channel: Arc<CompletionChannel>,
}

impl CompletionQueue {
    pub(super) fn context(&self) -> &Arc<Context> {
        &self.channel.context
    }

    /// Makes a queue with room for at least `entries`.
    ///
    /// # Errors
    /// If the card cannot make so large a queue, or the limit on locked memory is reached.
    pub fn new(channel: &Arc<CompletionChannel>, entries: usize) -> Result<Arc<Self>> {
        let (context, symbols) = (&channel.context, channel.context.symbols());
        let count = entries.try_into().unwrap_or(c_int::MAX);
        // SAFETY: the context and the channel are live, and the queue is new.
        let handle = unsafe {
            let channel = channel.handle.as_ptr();
            let raw = (symbols.ibv_create_cq)(context.as_ptr(), count, null_mut(), channel, 0);
            Handle::new(raw, symbols.ibv_destroy_cq)
        };
        let bytes = entries.saturating_mul(ENTRY_BYTES);
        Ok(Arc::new(Self {
            handle: handle
                .map_err(|error| context.pinning_error("make a completion queue", bytes, error))?,
            poll: context.operation(|ops| ops.poll_cq)?,
            notify: context.operation(|ops| ops.req_notify_cq)?,
            channel: channel.clone(),
        }))
    }

    /// The C object, for a vendor's own calls.
    #[inline]
    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.handle.as_ptr()
    }

    /// Moves waiting completions into `room`, as many as fit, and returns them. In a completion
    /// whose status is an error, only `wr_id`, `status`, `vendor_err` and `qp_num` are valid.
    ///
    /// # Errors
    /// If the queue itself has failed. A failed request is a completion, and not an error.
    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [ibv_wc]) -> Result<&'a [ibv_wc]> {
        let most = room.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the queue is live, and `room` holds `most` entries.
        let count = unsafe { (self.poll)(self.as_ptr(), most, room.as_mut_ptr()) };
        usize::try_from(count).ok().and_then(|count| room.get(..count)).ok_or_else(|| {
            self.channel.context.error("poll for completions", io::Error::other("it has failed"))
        })
    }

    /// Asks for the next completion to make the completion channel readable. Completions that are
    /// already waiting do not, so poll after this call.
    ///
    /// # Errors
    /// If the provider refuses.
    pub fn arm(&self) -> Result<()> {
        // SAFETY: the queue is live.
        check(unsafe { (self.notify)(self.as_ptr(), 0) })
            .map_err(|error| self.channel.context.error("arm a completion queue", error))
    }
}
