//! PyTorch's store protocol: one opcode byte, then little-endian fields. A blob is a `u64` length
//! and bytes; a list is a `u64` count and blobs.
//!
//! A length over its limit is refused as soon as it is read, before the bytes that it announces.

use std::io;

use crate::net::Frame;

/// What a client must send first.
pub(super) const MAGIC: u32 = 0x3C85_F7CE;

pub(super) const MAX_KEY: usize = 8 << 10;
pub(super) const MAX_VALUE: usize = 8 << 20;
/// The most bytes in a list of keys, lengths included.
const MAX_LIST: usize = 1 << 20;

/// The reply to a check whose keys all exist, and to a wait that is over.
pub(super) const READY: u8 = 0;
/// The reply to a check with a key missing, and to a cancelled wait.
pub(super) const NOT_READY: u8 = 1;

type Bytes = Vec<u8>;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Request {
    Validate(u32),
    Set { key: Bytes, value: Bytes },
    CompareSet { key: Bytes, expected: Bytes, desired: Bytes },
    Get(Bytes),
    Add { key: Bytes, delta: i64 },
    Check(Vec<Bytes>),
    Wait(Vec<Bytes>),
    Delete(Bytes),
    MultiGet(Vec<Bytes>),
    CancelWait,
    Ping([u8; 4]),
}

impl Request {
    pub(super) fn encode(&self) -> Frame {
        let out = Writer::default();
        let out = match self {
            Self::Validate(magic) => out.raw([0]).raw(magic.to_le_bytes()),
            Self::Set { key, value } => out.raw([1]).blob(key).blob(value),
            Self::CompareSet { key, expected, desired } => {
                out.raw([2]).blob(key).blob(expected).blob(desired)
            }
            Self::Get(key) => out.raw([3]).blob(key),
            Self::Add { key, delta } => out.raw([4]).blob(key).raw(delta.to_le_bytes()),
            Self::Check(keys) => out.raw([5]).list(keys),
            Self::Wait(keys) => out.raw([6]).list(keys),
            Self::Delete(key) => out.raw([8]).blob(key),
            Self::MultiGet(keys) => out.raw([10]).list(keys),
            Self::CancelWait => out.raw([12]),
            Self::Ping(nonce) => out.raw([13]).raw(nonce),
        };
        out.finish()
    }

    /// Copies nothing large until the whole request is there, since a partial one is read again.
    pub(super) fn read(input: &mut Reader) -> Result<Self, ParseError> {
        Ok(match input.array()? {
            [0] => Self::Validate(u32::from_le_bytes(input.array()?)),
            [1] => Self::Set { key: input.key()?, value: input.value()?.into() },
            [2] => {
                let (key, expected, desired) = (input.key()?, input.value()?, input.value()?);
                Self::CompareSet { key, expected: expected.into(), desired: desired.into() }
            }
            [3] => Self::Get(input.key()?),
            [4] => Self::Add { key: input.key()?, delta: i64::from_le_bytes(input.array()?) },
            [5] => Self::Check(input.keys()?),
            [6] => Self::Wait(input.keys()?),
            [8] => Self::Delete(input.key()?),
            [10] => Self::MultiGet(input.keys()?),
            [12] => Self::CancelWait,
            [13] => Self::Ping(input.array()?),
            _ => return Err(ParseError::Invalid("an unknown opcode")),
        })
    }
}

#[derive(Default)]
pub(super) struct Writer(Vec<u8>);

impl Writer {
    pub(super) fn raw(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    pub(super) fn blob(self, bytes: &[u8]) -> Self {
        self.raw((bytes.len() as u64).to_le_bytes()).raw(bytes)
    }

    fn list(self, keys: &[Bytes]) -> Self {
        keys.iter().fold(self.raw((keys.len() as u64).to_le_bytes()), |out, key| out.blob(key))
    }

    pub(super) fn finish(self) -> Frame {
        Frame::raw(self.0)
    }
}

/// Why a [`Reader`] went no further.
pub(super) enum ParseError {
    Incomplete,
    Invalid(&'static str),
}

pub(super) struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], ParseError> {
        let (array, rest) = self.0.split_first_chunk().ok_or(ParseError::Incomplete)?;
        self.0 = rest;
        Ok(*array)
    }

    pub(super) fn value(&mut self) -> Result<&'a [u8], ParseError> {
        self.blob(MAX_VALUE)
    }

    fn key(&mut self) -> Result<Bytes, ParseError> {
        self.blob(MAX_KEY).map(Bytes::from)
    }

    fn keys(&mut self) -> Result<Vec<Bytes>, ParseError> {
        let count = self.length(MAX_LIST / 8)?;
        let (mut keys, mut room) = (Vec::new(), MAX_LIST - 8 * count);
        for _ in 0..count {
            let key = self.blob(MAX_KEY.min(room))?;
            room -= key.len();
            keys.push(key);
        }
        Ok(keys.into_iter().map(Bytes::from).collect())
    }

    fn blob(&mut self, limit: usize) -> Result<&'a [u8], ParseError> {
        let length = self.length(limit)?;
        self.0.split_off(..length).ok_or(ParseError::Incomplete)
    }

    fn length(&mut self, limit: usize) -> Result<usize, ParseError> {
        let length = usize::try_from(u64::from_le_bytes(self.array()?)).ok();
        length
            .filter(|&length| length <= limit)
            .ok_or(ParseError::Invalid("a length over the limit"))
    }
}

/// What `read` finds at the start of `bytes` and how long that is, once all of it is there.
pub(super) fn parse<T>(
    bytes: &[u8],
    read: impl Fn(&mut Reader) -> Result<T, ParseError>,
) -> io::Result<Option<(T, usize)>> {
    let mut input = Reader(bytes);
    match read(&mut input) {
        Ok(found) => Ok(Some((found, bytes.len() - input.0.len()))),
        Err(ParseError::Incomplete) => Ok(None),
        Err(ParseError::Invalid(why)) => Err(invalid(why)),
    }
}

pub(super) fn invalid(why: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}
