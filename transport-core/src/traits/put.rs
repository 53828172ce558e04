//! Moving bytes between registered buffers, with no copy.

use std::ops::Range;

use super::{Buffer, Memory};
use crate::Result;

/// A device's capability to register existing memory. Its pairs must then offer [`Put`].
///
/// # Safety
/// The buffer must hold on to `memory` for as long as the device can reach it, and the device may
/// write to it only what a peer puts there with its remote key.
pub unsafe trait Register {
    /// Registers `memory` as a source of puts and as a target for them.
    ///
    /// # Errors
    /// If the device cannot register this memory, as when it is over the limit on locked memory.
    fn register(&mut self, memory: &Memory) -> Result<Box<dyn Buffer>>;
}

/// A pair's capability to send from registered buffers, and to write into the other side's.
///
/// Both `try_` methods take as much of `range` as they have room for, and return how much that
/// was. `source` comes from this pair's device. The bytes are read at any time until
/// [`released`](Self::released) counts them, and the caller keeps `source` until then or until it
/// drops the pair.
///
/// The device must report the pair whenever either count may have grown.
///
/// # Safety
/// Neither count may run ahead of the truth. A put may write only the bytes that it names. Once
/// the pair has been dropped, nothing may be read or written on its behalf, or on the other side's.
pub unsafe trait Put {
    /// Appends `range` of `source` to the stream, as [`try_send`](super::Pair::try_send) would.
    ///
    /// # Errors
    /// If the connection has broken, or `source` is not from this pair's device.
    fn try_send_from(&mut self, source: &dyn Buffer, range: Range<usize>) -> Result<usize>;

    /// Writes `range` of `source` at `offset` of the other side's buffer that has `remote_key`.
    /// Puts need keep no order, among themselves or with the stream.
    ///
    /// # Errors
    /// If the connection has broken, `source` is not from this pair's device, or `remote_key` is
    /// malformed.
    fn try_put(
        &mut self,
        source: &dyn Buffer,
        range: Range<usize>,
        remote_key: &[u8],
        offset: usize,
    ) -> Result<usize>;

    /// A running count of the bytes that the two methods above have taken and that the device has
    /// finished reading. It counts in the order in which they were taken, and stops at the first
    /// byte that may still be read. It must reach their sum with no further call of either method.
    ///
    /// # Errors
    /// If a send or a put has failed.
    fn released(&mut self) -> Result<u64>;

    /// A running count of the bytes that the other side has put and that are in place. It counts in
    /// the order in which they were put, and stops at the first byte that is missing. In an
    /// accelerator's memory, the driver must still be told to flush them before a kernel reads
    /// them.
    ///
    /// # Errors
    /// If the connection has broken.
    fn landed(&mut self) -> Result<u64>;
}
