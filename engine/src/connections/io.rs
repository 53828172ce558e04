//! Moves bytes between a pair and the protocol's [`Link`]. No count from a transport is trusted.

use std::io::IoSlice;

use tenon_transport_core::{Error, ErrorKind, Memory, Pair, Put, Result};

use super::reader::Reader;
use crate::protocol::{Expects, Link, MAX_SLICES, MAX_WAITING, SharedKey, Transmit, UpperLayer};
use crate::wire::{GroupId, HEADER, Header, violation};

/// The most reads from one pair in a row, so that one busy peer cannot starve the others.
const READS_IN_A_ROW: usize = 16;

/// What one call of [`Receiver::read`] achieved.
pub(crate) struct ReadOutcome {
    /// Whether any bytes arrived.
    pub(crate) progressed: bool,
    /// The pair had nothing more, so its device will report when it has.
    pub(super) drained: bool,
}

/// The receiving side of one pair.
pub(crate) struct Receiver {
    reader: Reader,
    /// The peer's buffers that have been mapped and not yet taken, by group and number.
    imported: Vec<((GroupId, u64), Memory)>,
}

impl Receiver {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { reader: Reader::new()?, imported: Vec::new() })
    }

    /// Reads frames into `link`. It stops early when a receive completes, so that its task can post
    /// the next receive before that message is read, which saves buffering it.
    pub(crate) fn read(
        &mut self,
        pair: &mut dyn Pair,
        link: &mut Link,
        tasks: &mut impl UpperLayer,
    ) -> Result<ReadOutcome> {
        let transfers = tasks.open_transfers();
        for reads in 0..READS_IN_A_ROW {
            if !self.read_once(pair, link, tasks)? {
                return Ok(ReadOutcome { progressed: reads > 0, drained: true });
            }
            if let Some(key) = link.end_frame(tasks)? {
                self.import(pair, key, tasks)?;
            }
            if tasks.open_transfers() != transfers || link.ended {
                break;
            }
        }
        Ok(ReadOutcome { progressed: true, drained: false })
    }

    /// Reads one header or one piece of a payload. Returns whether anything had arrived.
    #[inline]
    fn read_once(
        &mut self,
        pair: &mut dyn Pair,
        link: &mut Link,
        tasks: &mut impl UpperLayer,
    ) -> Result<bool> {
        let count = match link.expects(tasks) {
            Expects::Header => {
                let mut header = None;
                self.reader.peek_with(pair, HEADER, 0, |bytes| {
                    header = Some(bytemuck::pod_read_unaligned::<Header>(&bytes[..HEADER]));
                    HEADER
                })?;
                let Some(header) = header else { return Ok(false) };
                return link.on_header(header, tasks).map(|()| true);
            }
            Expects::Into(buffer) => self.reader.read(pair, buffer)?,
            Expects::Pieces { least, left } => {
                self.reader.peek_with(pair, least, left, |bytes| link.absorb(bytes, tasks))?
            }
            Expects::Placed => link.on_landed(putter(pair)?.landed()?),
        };
        link.on_payload(count);
        Ok(count > 0)
    }

    /// Maps the shared buffer whose key the peer has sent.
    #[cold]
    fn import(
        &mut self,
        pair: &mut dyn Pair,
        key: SharedKey,
        tasks: &impl UpperLayer,
    ) -> Result<()> {
        let sharer = pair.sharer().filter(|_| self.imported.len() < MAX_WAITING);
        let memory =
            sharer.ok_or_else(|| violation("an unwanted buffer"))?.import(&key.remote_key)?;
        if !tasks.is_over(key.group) {
            self.imported.push(((key.group, key.number), memory));
        }
        Ok(())
    }

    /// The peer's buffer of that group and number, once it has been mapped.
    pub(super) fn take_imported(&mut self, group: GroupId, number: u64) -> Option<Memory> {
        let index = self.imported.iter().position(|(name, _)| *name == (group, number))?;
        Some(self.imported.swap_remove(index).1)
    }

    /// Unmaps the buffers of a group that is over.
    pub(super) fn forget(&mut self, group: GroupId) {
        self.imported.retain(|((other, _), _)| *other != group);
    }
}

/// Makes one write, and completes the sends that are done. Returns whether anything moved.
pub(crate) fn write(
    pair: &mut dyn Pair,
    link: &mut Link,
    tasks: &mut impl UpperLayer,
) -> Result<bool> {
    // Posting a receive marks its link as writable, so there is often nothing to write.
    if !link.has_output() {
        return Ok(false);
    }
    link.prepare(tasks);
    let mut sent = 0;
    if let Some((transmit, offered)) = link.transmit(tasks, &mut [IoSlice::new(&[]); MAX_SLICES])? {
        sent = match transmit {
            Transmit::Copy(slices) => pair.try_send(slices)?,
            Transmit::Send { source, range } => putter(pair)?.try_send_from(source, range)?,
            Transmit::Put { source, range, remote_key, offset } => {
                putter(pair)?.try_put(source, range, remote_key, offset)?
            }
        };
        if sent > offered {
            let message = format!("the transport claims to have sent {sent} of {offered} bytes");
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        link.on_sent(sent, tasks);
    }
    let released = link.has_in_flight() && link.on_released(putter(pair)?.released()?, tasks);
    Ok(sent > 0 || released)
}

fn putter(pair: &mut dyn Pair) -> Result<&mut dyn Put> {
    let message = "bytes were to be put, which this transport cannot do";
    pair.putter().ok_or_else(|| Error::new(ErrorKind::Protocol, message))
}
