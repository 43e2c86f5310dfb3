//! MySQL's compressed protocol: the stream of frames, cut into envelopes that are packed one by one.

use std::io::{self, Read, Write};

use bytes::BufMut;

use crate::wire::codec::{MAX_FRAME, Malformed};
use crate::wire::handshake::Algorithm;

/// The length as sent, a sequence number, and the length unpacked, or 0 if it is not packed.
const ENVELOPE_HEADER: usize = 7;
/// MySQL sends less than this as it is.
const MIN_PACKED_BYTES: usize = 50;
/// How much goes into one envelope. Packing it holds up the thread's other clients.
const CHUNK_BYTES: usize = 64 << 10;
/// Higher levels cost a shared thread more than they save.
const MAX_ZSTD_LEVEL: u8 = 9;

#[derive(Debug)]
pub struct Compression {
    algorithm: Algorithm,
    /// Bytes from the peer that are not unpacked yet.
    pub received: Vec<u8>,
    /// That of the next envelope.
    pub sequence: u8,
}

impl Compression {
    pub fn new(algorithm: Algorithm, received: Vec<u8>) -> Self {
        Self { algorithm, received, sequence: 0 }
    }

    /// The content of the next envelope, if all of it has been received.
    pub fn unpack(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some((&[a, b, c, sequence, x, y, z], rest)) = self.received.split_first_chunk() else {
            return Ok(None);
        };
        let sent = u32::from_le_bytes([a, b, c, 0]) as usize;
        let unpacked = u32::from_le_bytes([x, y, z, 0]) as usize;
        let Some(payload) = rest.get(..sent) else { return Ok(None) };
        let mut content = Vec::new();
        let limit = unpacked as u64 + 1;
        match self.algorithm {
            _ if unpacked == 0 => content.extend_from_slice(payload),
            Algorithm::Zlib => {
                flate2::bufread::ZlibDecoder::new(payload).take(limit).read_to_end(&mut content)?;
            }
            Algorithm::Zstd { .. } => content = zstd::bulk::decompress(payload, unpacked)?,
        }
        if unpacked != 0 && content.len() != unpacked {
            return Err(Malformed.into());
        }
        self.received.drain(..ENVELOPE_HEADER + sent);
        if self.received.is_empty() {
            self.received = Vec::new();
        }
        self.sequence = sequence.wrapping_add(1);
        Ok(Some(content))
    }

    /// Makes an envelope of the start of `bytes`. Returns it, and how many bytes it holds.
    pub fn pack(&mut self, bytes: &[u8]) -> io::Result<(Vec<u8>, usize)> {
        const { assert!(CHUNK_BYTES <= MAX_FRAME) };
        let chunk = bytes.get(..CHUNK_BYTES).unwrap_or(bytes);
        let packed = match self.algorithm {
            _ if chunk.len() < MIN_PACKED_BYTES => None,
            Algorithm::Zlib => {
                let mut encoder =
                    flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(chunk)?;
                Some(encoder.finish()?)
            }
            Algorithm::Zstd { level } => {
                Some(zstd::bulk::compress(chunk, level.min(MAX_ZSTD_LEVEL).into())?)
            }
        };
        let packed = packed.filter(|packed| packed.len() < chunk.len());
        let payload = packed.as_deref().unwrap_or(chunk);
        let mut envelope = Vec::with_capacity(ENVELOPE_HEADER + payload.len());
        envelope.put_uint_le(payload.len() as u64, 3);
        envelope.put_u8(self.sequence);
        envelope.put_uint_le(if packed.is_some() { chunk.len() as u64 } else { 0 }, 3);
        envelope.put_slice(payload);
        self.sequence = self.sequence.wrapping_add(1);
        Ok((envelope, chunk.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_envelope_that_lies_about_its_size_is_refused() {
        for algorithm in [Algorithm::Zlib, Algorithm::Zstd { level: 3 }] {
            let (envelope, _) = Compression::new(algorithm, Vec::new()).pack(&[7; 1000]).unwrap();
            let unpack = |bytes: &[u8]| Compression::new(algorithm, bytes.into()).unpack();
            assert_eq!(unpack(&envelope).unwrap(), Some(vec![7; 1000]));
            assert_eq!(unpack(&envelope[..envelope.len() - 1]).unwrap(), None);
            for claimed in [1, 0xff] {
                let mut lying = envelope.clone();
                lying[5] = claimed;
                assert!(unpack(&lying).is_err());
            }
        }
    }
}
