//! Collectives on bytes whose lengths only their owners know.
//!
//! The first round carries each length together with the first few bytes, so a short call needs no
//! other. Every rank sees every length, so all agree on whether a second round follows, and on
//! whether the call is over the limit.

use bytemuck::Zeroable;
use tenon_engine::{Call, out_of_memory};
use tenon_transport_core::Result;

use super::shape::check_rank;
use crate::descriptor::CallKind;
use crate::error::invalid;
use crate::operation::OperationExt;
use crate::{Group, Operation};

/// How many bytes travel with their length in the first round.
const INLINE: usize = 248;

/// What the first round carries for one rank: a length in little-endian, and the first bytes.
type Head = [[u8; 8]; 1 + INLINE / 8];

fn head_of(bytes: &[u8]) -> Head {
    let (mut head, inline) = (Head::zeroed(), bytes.len().min(INLINE));
    head[0] = (bytes.len() as u64).to_le_bytes();
    head[1..].as_flattened_mut()[..inline].copy_from_slice(&bytes[..inline]);
    head
}

fn len_of(head: &Head) -> usize {
    usize::try_from(u64::from_le_bytes(head[0])).unwrap_or(usize::MAX)
}

fn inline_of(head: &Head) -> &[u8] {
    &head[1..].as_flattened()[..len_of(head).min(INLINE)]
}

/// The bytes that do not fit in a [`Head`].
fn rest_of(bytes: &[u8]) -> &[u8] {
    bytes.get(INLINE..).unwrap_or_default()
}

impl Group {
    /// The most bytes that one call of [`broadcast_bytes`](Self::broadcast_bytes),
    /// [`gather_bytes`](Self::gather_bytes) or [`all_gather_bytes`](Self::all_gather_bytes) carries,
    /// over all ranks together: 1 GiB.
    pub const MAX_BYTES: usize = 1 << 30;

    /// Replaces `bytes`, on every rank, with the root's, whatever their length.
    ///
    /// ```
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// let mut prompt = if world.rank() == 0 { b"Once upon a time".to_vec() } else { Vec::new() };
    /// world.broadcast_bytes(&mut prompt, 0)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// - `InvalidArgument` on every rank if the root has more than [`MAX_BYTES`](Self::MAX_BYTES).
    ///   The group stays usable.
    /// - `InvalidArgument` if `root` is not in the group, and `Transport` if a rank has no memory
    ///   for the bytes. Otherwise as for [any call on a group](Group#errors).
    pub fn broadcast_bytes(&mut self, bytes: &mut Vec<u8>, root: usize) -> Result<()> {
        let call = self.rooted(CallKind::BroadcastBytes, root)?;
        let is_root = self.rank() == root;
        let mut head = [head_of(if is_root { bytes } else { &[] })];
        self.run(Operation::broadcast(&mut head, root).described_as(call))?;
        let len = self.total_len(call, &head)?;
        if !is_root {
            self.resize(call, bytes, len)?;
            bytes[..len.min(INLINE)].copy_from_slice(inline_of(&head[0]));
        }
        if len > INLINE {
            self.run(Operation::broadcast(&mut bytes[INLINE..], root).described_as(call))?;
        }
        Ok(())
    }

    /// Returns every rank's `bytes` to the root, in the order of the ranks. Their lengths may
    /// differ. The other ranks get an empty list.
    ///
    /// ```
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// let report = format!("rank {} is ready", world.rank());
    /// for line in world.gather_bytes(report.as_bytes(), 0)? {
    ///     println!("{}", String::from_utf8_lossy(&line));
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`broadcast_bytes`](Self::broadcast_bytes). The limit is on all ranks' bytes together.
    pub fn gather_bytes(&mut self, bytes: &[u8], root: usize) -> Result<Vec<Vec<u8>>> {
        let call = self.rooted(CallKind::GatherBytes, root)?;
        self.collect_bytes(call, bytes, Some(root))
    }

    /// Returns every rank's `bytes`, in the order of the ranks. Their lengths may differ.
    ///
    /// ```
    /// # fn example(world: &mut tenon::Group, address: &str) -> tenon::Result<()> {
    /// let addresses = world.all_gather_bytes(address.as_bytes())?;
    /// assert_eq!(addresses[world.rank()], address.as_bytes());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`gather_bytes`](Self::gather_bytes).
    pub fn all_gather_bytes(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.all_gather_bytes_as(CallKind::AllGatherBytes.call(), bytes)
    }

    /// [`all_gather_bytes`](Self::all_gather_bytes) as a step of `call`, which the ranks compare and
    /// errors name.
    pub(super) fn all_gather_bytes_as(&mut self, call: Call, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.collect_bytes(call, mine, None)
    }

    /// Gathers on `root`, or with `None` on every rank.
    fn collect_bytes(
        &mut self,
        call: Call,
        mine: &[u8],
        root: Option<usize>,
    ) -> Result<Vec<Vec<u8>>> {
        let mut heads = vec![head_of(mine); self.size()];
        self.run(Operation::all_gather(&mut heads).described_as(call))?;
        self.total_len(call, &heads)?;
        let counts = Vec::from_iter(heads.iter().map(|head| len_of(head).saturating_sub(INLINE)));
        let collects = root.is_none_or(|root| root == self.rank());
        let mut rests = Vec::new();
        if counts.iter().any(|&count| count > 0) {
            self.resize(call, &mut rests, if collects { counts.iter().sum() } else { 0 })?;
            let second = match root {
                Some(root) => Operation::gather(&mut rests, root),
                None => Operation::all_gather(&mut rests),
            };
            self.run(second.input(rest_of(mine)).counts(&counts).described_as(call))?;
        }
        let mut rests = &rests[..];
        let whole = |(head, &count): (&Head, &usize)| {
            let (mut bytes, rest) = (Vec::new(), rests.split_off(..count).unwrap_or_default());
            self.reserve(call, &mut bytes, len_of(head))?;
            bytes.extend_from_slice(inline_of(head));
            bytes.extend_from_slice(rest);
            Ok(bytes)
        };
        heads.iter().zip(&counts).filter(|_| collects).map(whole).collect()
    }

    /// Checks `root`, and returns the descriptor of a call that has one.
    fn rooted(&self, kind: CallKind, root: usize) -> Result<Call> {
        check_rank("root", root, self.size())
            .map_err(|error| self.communicator.refuse(CallKind::name(kind as u8), true, error))?;
        Ok(Call { root: root as u32, ..kind.call() })
    }

    /// The sum of the lengths in `heads`, if it is within the limit.
    fn total_len(&self, call: Call, heads: &[Head]) -> Result<usize> {
        let total = heads.iter().map(len_of).fold(0, usize::saturating_add);
        if total <= Self::MAX_BYTES {
            return Ok(total);
        }
        let error = invalid(format!(
            "{total} bytes in all are over the limit of {} for one call; pass them in pieces",
            Self::MAX_BYTES
        ));
        let me = self.members()[self.rank()];
        Err(error.during(format!("{} on rank {me}", CallKind::name(call.kind))))
    }

    /// Makes room for `len` bytes in all. If there is no memory this fails the group, since the
    /// other ranks may be waiting for this one.
    fn reserve(&self, call: Call, vector: &mut Vec<u8>, len: usize) -> Result<()> {
        let reserved = vector.try_reserve_exact(len.saturating_sub(vector.len()));
        reserved
            .map_err(|_| self.communicator.reject(CallKind::name(call.kind), out_of_memory(len)))
    }

    fn resize(&self, call: Call, vector: &mut Vec<u8>, len: usize) -> Result<()> {
        self.reserve(call, vector, len).map(|()| vector.resize(len, 0))
    }
}
