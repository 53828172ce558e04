//! One connection, made of a pair on each rail. The stream and the puts are striped separately.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use super::buffer::BondedBuffer;
use super::stripes::{Cursor, first_gap};
use crate::{Buffer, Error, ErrorKind, Lend, Pair, Put, Result};

/// The most slices that one write passes on.
const SLICES: usize = 16;

pub(super) struct BondedPair {
    /// Never empty.
    rails: Vec<Rail>,
    lends: bool,
    puts: bool,
    sent: Cursor,
    received: Cursor,
    put: Cursor,
    /// The pieces of registered buffers that a rail may still read, oldest first.
    in_flight: VecDeque<InFlight>,
    released: u64,
}

struct Rail {
    pair: Box<dyn Pair>,
    /// The bytes that it has taken from buffers.
    taken: u64,
}

struct InFlight {
    rail: usize,
    /// The value that the rail's `released` count reaches once it is done with this piece.
    until: u64,
    len: usize,
}

impl Rail {
    fn putter(&mut self) -> Result<&mut dyn Put> {
        self.pair.putter().ok_or_else(|| Error::new(ErrorKind::Transport, "a rail cannot put"))
    }
}

impl BondedPair {
    pub(super) fn new(mut pairs: Vec<Box<dyn Pair>>) -> Self {
        let lends = pairs.iter_mut().all(|pair| pair.lender().is_some());
        let puts = pairs.iter_mut().all(|pair| pair.putter().is_some());
        let rails = pairs.into_iter().map(|pair| Rail { pair, taken: 0 }).collect();
        let (sent, received, put, in_flight) = Default::default();
        Self { rails, lends, puts, sent, received, put, in_flight, released: 0 }
    }

    /// Offers the rail `index` as much of `range` as fits in the `room` left in its stripe, by
    /// calling `take`, and records what it took.
    fn post_piece(
        &mut self,
        (index, room): (usize, usize),
        source: &dyn Buffer,
        range: Range<usize>,
        take: impl FnOnce(&mut dyn Put, &dyn Buffer, Range<usize>) -> Result<usize>,
    ) -> Result<usize> {
        let (rail, piece) =
            (&mut self.rails[index], range.start..range.start + room.min(range.len()));
        let len = take(rail.putter()?, BondedBuffer::on(source, index)?, piece)?;
        if len > 0 {
            rail.taken += len as u64;
            self.in_flight.push_back(InFlight { rail: index, until: rail.taken, len });
        }
        Ok(len)
    }

    /// Fails if a write has failed on a rail other than `current`. Without this check both sides
    /// would hang: the peer waits for the lost bytes on that rail, while this side reads only
    /// `current`.
    fn check_others(&mut self, current: usize) -> Result<()> {
        let others = self.rails.iter_mut().enumerate().filter(|&(index, _)| index != current);
        others.filter_map(|(_, rail)| rail.pair.putter()).try_for_each(|p| p.released().map(drop))
    }
}

impl Pair for BondedPair {
    fn address(&self) -> Vec<u8> {
        let addresses: Vec<_> = self.rails.iter().map(|rail| rail.pair.address()).collect();
        // Writing plain data to a vector cannot fail.
        postcard::to_stdvec(&addresses).unwrap_or_default()
    }

    fn connect(&mut self, remote: &[u8]) -> Result<()> {
        let addresses = postcard::from_bytes::<Vec<&[u8]>>(remote).ok().filter(|a| !a.is_empty());
        let addresses = addresses
            .ok_or_else(|| Error::new(ErrorKind::Protocol, "the peer's address is unreadable"))?;
        self.rails.truncate(addresses.len());
        self.rails.iter_mut().zip(addresses).try_for_each(|(rail, to)| rail.pair.connect(to))
    }

    fn try_send(&mut self, bytes: &[IoSlice<'_>]) -> Result<usize> {
        let (rail, mut room) = self.sent.next_stripe(self.rails.len());
        let (mut slices, mut count) = ([IoSlice::new(&[]); SLICES], 0);
        for slice in bytes.iter().filter(|slice| !slice.is_empty()).take(SLICES) {
            let piece = &slice[..room.min(slice.len())];
            slices[count] = IoSlice::new(piece);
            count += usize::from(room > 0);
            room -= piece.len();
        }
        Ok(self.sent.advance(self.rails[rail].pair.try_send(&slices[..count])?))
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize> {
        let (rail, room) = self.received.next_stripe(self.rails.len());
        let len = room.min(into.len());
        match self.rails[rail].pair.try_recv(&mut into[..len])? {
            0 => self.check_others(rail).map(|()| 0),
            count => Ok(self.received.advance(count)),
        }
    }

    fn check_sending(&mut self) -> Result<()> {
        self.rails.iter_mut().try_for_each(|rail| rail.pair.check_sending())
    }

    fn lender(&mut self) -> Option<&mut dyn Lend> {
        self.lends.then_some(self)
    }

    fn putter(&mut self) -> Option<&mut dyn Put> {
        self.puts.then_some(self)
    }
}

impl Lend for BondedPair {
    fn peek(&mut self) -> Result<&[u8]> {
        let (rail, room) = self.received.next_stripe(self.rails.len());
        let elsewhere = self.check_others(rail);
        match self.rails[rail].pair.lender().map_or(Ok(&[][..]), Lend::peek)? {
            [] => elsewhere.map(|()| &[][..]),
            lent => Ok(&lent[..room.min(lent.len())]),
        }
    }

    fn consume(&mut self, count: usize) {
        let (rail, _) = self.received.next_stripe(self.rails.len());
        if let Some(lender) = self.rails[rail].pair.lender() {
            lender.consume(self.received.advance(count));
        }
    }
}

// SAFETY: every piece goes to a rail that makes the same promises, and both counts stop at the
// first piece that its rail has not counted. The rails are dropped with the pair.
unsafe impl Put for BondedPair {
    fn try_send_from(&mut self, source: &dyn Buffer, range: Range<usize>) -> Result<usize> {
        let stripe = self.sent.next_stripe(self.rails.len());
        let len = self.post_piece(stripe, source, range, |rail, from, piece| {
            rail.try_send_from(from, piece)
        })?;
        Ok(self.sent.advance(len))
    }

    fn try_put(
        &mut self,
        source: &dyn Buffer,
        range: Range<usize>,
        remote_key: &[u8],
        offset: usize,
    ) -> Result<usize> {
        let stripe = self.put.next_stripe(self.rails.len());
        let key = BondedBuffer::key_on(remote_key, stripe.0)?;
        let len = self.post_piece(stripe, source, range, |rail, from, piece| {
            rail.try_put(from, piece, key, offset)
        })?;
        Ok(self.put.advance(len))
    }

    fn released(&mut self) -> Result<u64> {
        while let Some(&InFlight { rail, until, len }) = self.in_flight.front()
            && self.rails[rail].putter()?.released()? >= until
        {
            self.released += len as u64;
            self.in_flight.pop_front();
        }
        Ok(self.released)
    }

    fn landed(&mut self) -> Result<u64> {
        let rails = self.rails.len();
        self.rails.iter_mut().enumerate().try_fold(u64::MAX, |least, (index, rail)| {
            Ok(least.min(first_gap(index, rails, rail.putter()?.landed()?)))
        })
    }
}
