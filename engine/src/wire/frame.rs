//! The wire format of a data connection: a 64-byte header, then at most [`MAX_PAYLOAD`] bytes.

use bytemuck::{Pod, Zeroable};
use tenon_bootstrap::WIRE_VERSION;
use tenon_transport_core::{Error, ErrorKind, Result};

use super::{GroupId, Stamp};

#[cfg(target_endian = "big")]
compile_error!("headers and elements cross the wire as they lie in memory, little-endian");

/// The size of a header in bytes.
pub(crate) const HEADER: usize = size_of::<Header>();
/// The most that follows one header.
pub(crate) const MAX_PAYLOAD: usize = 1 << 20;
/// The most payload in a frame that carries a proof or a remote key.
const MAX_METADATA: usize = 512;
/// Messages are cut only at multiples of this, so no piece splits a built-in element.
pub(crate) const GRAIN: usize = 8;

/// The type of a frame, which also says what the fields of its [`Header`] mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Kind {
    /// The first frame. Its payload proves that the sender belongs to this job.
    Hello = 1,
    /// A whole message, paid for with credit.
    Eager,
    /// Request to send: a message of `len` bytes is ready.
    Rts,
    /// Clear to send: the message's data frames may come, and must carry this `len` as their tag. A
    /// payload is the remote key of the receive's buffer.
    Cts,
    /// The next piece of a message of `len` bytes that has had its CTS.
    Data,
    /// Nothing but the header's credit. It also wakes a peer that is asleep.
    Nop,
    /// The payload is the key with which to map the group's shared buffer numbered `tag`.
    Share,
    /// The payload goes to offset `len` of the group's window numbered `tag`.
    Put,
    /// Raises signal number `len` of the window `tag`. The stamp's `root` holds the writer's group
    /// rank, and its `count` the new value.
    Signal,
    /// The last frame.
    Goodbye,
    /// Like `Data`, or with a tag of zero like `Put`, but the payload is written by RDMA and does
    /// not follow in the stream.
    Placed,
    /// The payload is the remote key of the group's window numbered `tag`.
    WindowKey,
    /// Stop using the remote key of that window, or with a tag of zero the keys of the group's
    /// calls.
    Revoke,
    /// The answer to a `Revoke`.
    Revoked,
    /// The sender is leaving, and will start no more sends or receives outside collectives.
    Closing,
    /// Drop the RTS that has this envelope and whose ordinal on the link is `len`, unless a receive
    /// has matched it.
    Withdraw,
    /// No CTS will come for that RTS, unless one has already. It is the answer to a `Withdraw`, and
    /// is also sent unasked for a group that has been dropped.
    Withdrawn,
}

/// What a receive must share with a message to match it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Envelope {
    pub(crate) group: GroupId,
    pub(super) seq: u32,
    pub(super) tag: u64,
}

impl Envelope {
    /// The envelope of a message with the user's `tag`, outside any collective.
    pub(crate) fn point_to_point(group: GroupId, tag: u64) -> Self {
        Self { group, seq: 0, tag: tag | POINT_TO_POINT }
    }

    pub(crate) fn is_collective(&self) -> bool {
        self.tag & POINT_TO_POINT == 0
    }
}

/// Set in the tag of every message that is not part of a collective.
pub(crate) const POINT_TO_POINT: u64 = 1 << 63;

/// The start of every frame. [`Kind`] says what `tag` and `len` mean in each.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    version: u8,
    kind: u8,
    /// Credit that the sender of this frame gives back.
    pub(crate) credit: u16,
    /// How many bytes follow the header.
    pub(crate) payload: u32,
    pub(crate) group: GroupId,
    pub(crate) tag: u64,
    pub(crate) len: u64,
    pub(crate) stamp: Stamp,
}

impl Header {
    pub(crate) fn new(kind: Kind) -> Self {
        Self { version: WIRE_VERSION, kind: kind as u8, ..Self::zeroed() }
    }

    /// The same header as another kind of frame.
    pub(crate) fn as_kind(self, kind: Kind) -> Self {
        Self { kind: kind as u8, ..self }
    }

    pub(crate) fn envelope(&self) -> Envelope {
        Envelope { group: self.group, seq: self.stamp.seq, tag: self.tag }
    }

    pub(crate) fn is_collective(&self) -> bool {
        self.envelope().is_collective()
    }

    /// Checks everything that can be checked without knowing the state of the connection.
    pub(crate) fn kind(&self) -> Result<Kind> {
        use Kind::*;
        if self.version != WIRE_VERSION {
            return Err(violation(format!("wire version {}, not {WIRE_VERSION}", self.version)));
        }
        let kinds = &[
            Hello, Eager, Rts, Cts, Data, Nop, Share, Put, Signal, Goodbye, Placed, WindowKey,
            Revoke, Revoked, Closing, Withdraw, Withdrawn,
        ];
        let Some(&kind) = kinds.get(usize::from(self.kind).wrapping_sub(1)) else {
            return Err(violation(format!("a frame of unknown kind {}", self.kind)));
        };
        let payload = self.payload as usize;
        let fits = match kind {
            Hello | Share | Cts | WindowKey => payload <= MAX_METADATA,
            Eager => payload <= MAX_PAYLOAD && payload as u64 == self.len,
            Data => payload <= MAX_PAYLOAD && payload as u64 <= self.len,
            Put | Placed => payload <= MAX_PAYLOAD,
            Rts | Nop | Signal | Goodbye | Revoke | Revoked | Closing | Withdraw | Withdrawn => {
                payload == 0
            }
        };
        if fits { Ok(kind) } else { Err(violation(format!("{kind:?} with {payload} bytes"))) }
    }
}

/// The error for a peer that breaks the protocol.
#[cold]
pub(crate) fn violation(what: impl std::fmt::Display) -> Error {
    let message = format!("it sent {what}; check that all ranks run the same build of Tenon");
    Error::new(ErrorKind::Protocol, message)
}
