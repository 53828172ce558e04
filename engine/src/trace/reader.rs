//! Reads a rank's trace, a record at a time.

use std::io::{self, Read};

use serde::de::DeserializeOwned;

use super::{Header, MAGIC, Record, VERSION};

/// More than any header or record takes.
const LOOKAHEAD: usize = 64 << 10;

/// The records of one file. They end where the file does, even in the middle of one.
#[derive(Debug)]
pub struct Reader<R> {
    input: R,
    buffer: Vec<u8>,
    consumed: usize,
}

impl<R: Read> Reader<R> {
    /// Reads the header.
    ///
    /// # Errors
    /// `InvalidData` if `input` is no trace, or is of a later release. `UnexpectedEof` if it ends
    /// within its header.
    pub fn open(mut input: R) -> io::Result<(Header, Self)> {
        let mut start = Vec::new();
        input.by_ref().take(MAGIC.len() as u64 + 1).read_to_end(&mut start)?;
        match start.strip_prefix(MAGIC) {
            Some([VERSION]) => {}
            Some([version]) => {
                return Err(invalid(format!(
                    "its format has version {version}, and this release reads version {VERSION}; \
                     use the release of Tenon that wrote it"
                )));
            }
            _ if MAGIC.starts_with(&start) => {}
            _ => return Err(invalid("it is not a trace of Tenon's".into())),
        }
        let mut reader = Self { input, buffer: Vec::new(), consumed: 0 };
        let header = reader.read()?.ok_or_else(|| {
            io::Error::new(io::ErrorKind::UnexpectedEof, "it ends within its header")
        })?;
        Ok((header, reader))
    }

    fn read<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            match postcard::take_from_bytes(&self.buffer[self.consumed..]) {
                Ok((value, rest)) => {
                    self.consumed = self.buffer.len() - rest.len();
                    return Ok(Some(value));
                }
                Err(postcard::Error::DeserializeUnexpectedEnd)
                    if self.buffer.len() - self.consumed < LOOKAHEAD => {}
                Err(_) => return Err(invalid("it is damaged".into())),
            }
            self.buffer.drain(..std::mem::take(&mut self.consumed));
            if self.input.by_ref().take(LOOKAHEAD as u64).read_to_end(&mut self.buffer)? == 0 {
                return Ok(None);
            }
        }
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = io::Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Call;

    const VERSION_1: &[u8] = b"TENONTRC\x01\x03\x01h\x04\x05\
        \x00\x06\x07\x08\x01\x02\x03\x04\x05\x06\x07\x08\x01\x09\x01\x0a\x07\x01";

    #[test]
    fn a_file_of_version_1_opens_whole_and_as_far_as_it_goes_if_cut_short() {
        let (count, root, element_size, counts_hash) = (1, 2, 3, 4);
        let call =
            Call { count, root, element_size, counts_hash, kind: 5, dtype: 6, op: 7, algorithm: 8 };
        let records = [
            Record::Begin { time: 6, id: 7, group: 8, call, number: Some(9) },
            Record::End { time: 10, id: 7, has_succeeded: true },
        ];
        for (cut, whole) in [(0, 2), (1, 1), (4, 1), (5, 0)] {
            let (header, reader) = Reader::open(&VERSION_1[..VERSION_1.len() - cut]).unwrap();
            assert_eq!(header, Header { rank: 3, host: "h".into(), pid: 4, epoch: 5 });
            assert_eq!(reader.collect::<io::Result<Vec<_>>>().unwrap(), records[..whole]);
        }
    }

    #[test]
    fn another_version_and_another_kind_of_file_are_refused_by_name() {
        let error = |bytes: &[u8]| Reader::open(bytes).unwrap_err().to_string();
        assert!(error(b"TENONTRC\x02").contains("version 2"));
        assert!(error(b"{}").contains("not a trace"));
    }
}
