//! The wire format of a data connection: a 64-byte header, then at most [`MAX_PAYLOAD`] bytes.

use bytemuck::{Pod, Zeroable};
use tenon_bootstrap::WIRE_VERSION;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::call::Stamp;
use super::context::GroupId;

#[cfg(target_endian = "big")]
compile_error!("headers and elements cross the wire as they lie in memory, little-endian");

pub(super) const HEADER: usize = size_of::<Header>();
/// The most that follows one header.
pub(super) const MAX_PAYLOAD: usize = 1 << 20;
/// The most that follows a header which is addressed to the engine itself.
const MAX_NOTE: usize = 512;
/// Messages are cut only at multiples of this, so no piece splits a built-in element.
pub(super) const GRAIN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    /// The first frame. Its payload proves that the sender belongs to this job.
    Hello = 1,
    /// A whole message, paid for with credit.
    Eager,
    /// A message of `len` bytes is ready to be sent.
    Announce,
    /// The message may come; its data frames must bear `len` as their tag. A payload says where
    /// it may be put.
    Grant,
    /// The next piece of a granted message of `len` bytes.
    Data,
    /// Nothing but the header's credit. It also wakes a sleeper.
    Nudge,
    /// The payload is the remote key of the group's buffer numbered `tag`.
    Offer,
    /// The payload goes to offset `len` of the group's window numbered `tag`.
    Put,
    /// In that window, signal `len` of the writer in the call's `root` rises to its `count`.
    Signal,
    /// The last frame.
    Bye,
    /// Like `Data`, or with no tag like `Put`, but the payload is put and does not follow.
    Placed,
    /// The payload says where puts to the group's window numbered `tag` may be placed.
    Expose,
    /// Place nothing more in that window, or with no tag in the group's calls.
    Recall,
    /// The answer to a `Recall`.
    Recalled,
    /// The sender is leaving, and will start no more sends or receives outside collectives.
    Closing,
}

/// What a receive must share with a message to match it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub(super) group: GroupId,
    pub(super) seq: u32,
    pub(super) tag: u64,
}

impl Label {
    pub(super) fn is_collective(&self) -> bool {
        self.tag & POINT_TO_POINT == 0
    }
}

/// Set in the tag of every message that is not part of a collective.
pub(super) const POINT_TO_POINT: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    version: u8,
    kind: u8,
    /// Credit that the sender of this frame gives back.
    pub(super) credit: u16,
    pub(super) payload: u32,
    pub(super) group: GroupId,
    pub(super) tag: u64,
    pub(super) len: u64,
    pub(super) stamp: Stamp,
}

impl Header {
    pub(super) fn new(kind: Kind) -> Self {
        Self { version: WIRE_VERSION, kind: kind as u8, ..Self::zeroed() }
    }

    /// The same header as another kind of frame.
    pub(super) fn as_kind(self, kind: Kind) -> Self {
        Self { kind: kind as u8, ..self }
    }

    pub(super) fn label(&self) -> Label {
        Label { group: self.group, seq: self.stamp.seq, tag: self.tag }
    }

    pub(super) fn is_collective(&self) -> bool {
        self.label().is_collective()
    }

    /// Checks everything that can be checked without knowing the state of the connection.
    pub(super) fn kind(&self) -> Result<Kind> {
        use Kind::*;
        if self.version != WIRE_VERSION {
            return Err(violation(format!("wire version {}, not {WIRE_VERSION}", self.version)));
        }
        let kinds = &[
            Hello, Eager, Announce, Grant, Data, Nudge, Offer, Put, Signal, Bye, Placed, Expose,
            Recall, Recalled, Closing,
        ];
        let Some(&kind) = kinds.get(usize::from(self.kind).wrapping_sub(1)) else {
            return Err(violation(format!("a frame of unknown kind {}", self.kind)));
        };
        let payload = self.payload as usize;
        let fits = match kind {
            Hello | Offer | Grant | Expose => payload <= MAX_NOTE,
            Eager => payload <= MAX_PAYLOAD && payload as u64 == self.len,
            Data => payload <= MAX_PAYLOAD && payload as u64 <= self.len,
            Put | Placed => payload <= MAX_PAYLOAD,
            Announce | Nudge | Signal | Bye | Recall | Recalled | Closing => payload == 0,
        };
        if fits { Ok(kind) } else { Err(violation(format!("{kind:?} with {payload} bytes"))) }
    }
}

/// The error for a peer that breaks the protocol.
#[cold]
pub(super) fn violation(what: impl std::fmt::Display) -> Error {
    let message = format!("it sent {what}; check that all ranks run the same build of Tenon");
    Error::new(ErrorKind::Protocol, message)
}
