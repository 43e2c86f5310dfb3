//! Framing and the protocol's integers and strings. Every read is checked.

use bytes::BufMut;

/// The longest payload of one frame. A frame this long is continued by the next.
pub const MAX_FRAME: usize = 0xff_ffff;
pub const HEADER: usize = 4;

/// A packet ended early or held an impossible value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("malformed packet")]
pub struct Malformed;

impl From<Malformed> for std::io::Error {
    fn from(error: Malformed) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, error)
    }
}

/// The payload length and sequence number of the frame that `bytes` starts with.
pub fn frame_header(bytes: &[u8]) -> Option<(usize, u8)> {
    let [a, b, c, sequence] = *bytes.first_chunk::<HEADER>()?;
    Some((u32::from_le_bytes([a, b, c, 0]) as usize, sequence))
}

/// A cursor over one packet's payload.
#[derive(Debug, Clone)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        let (head, rest) = self.0.split_at_checked(count).ok_or(Malformed)?;
        self.0 = rest;
        Ok(head)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(Malformed)?;
        self.0 = rest;
        Ok(*head)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_le_bytes)
    }

    /// A length-encoded integer.
    pub fn varint(&mut self) -> Result<u64, Malformed> {
        match self.u8()? {
            small @ 0..=0xfa => Ok(small.into()),
            0xfc => self.u16().map(u64::from),
            0xfd => {
                let [a, b, c] = self.array()?;
                Ok(u32::from_le_bytes([a, b, c, 0]).into())
            }
            0xfe => self.array().map(u64::from_le_bytes),
            _ => Err(Malformed),
        }
    }

    /// A length-encoded string.
    pub fn string(&mut self) -> Result<&'a [u8], Malformed> {
        let length = usize::try_from(self.varint()?).map_err(|_| Malformed)?;
        self.take(length)
    }

    /// A cell of a text row; `None` is NULL.
    pub fn cell(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        if self.0.first() == Some(&0xfb) {
            self.take(1)?;
            return Ok(None);
        }
        self.string().map(Some)
    }

    /// A string that ends at a zero byte or at the end of the packet.
    pub fn until_zero(&mut self) -> &'a [u8] {
        let mut parts = self.0.splitn(2, |byte| *byte == 0);
        let head = parts.next().unwrap_or_default();
        self.0 = parts.next().unwrap_or_default();
        head
    }
}

/// The writing side of [`Reader`].
pub trait PutWire: BufMut {
    fn put_varint(&mut self, value: u64) {
        match value {
            0..=0xfa => self.put_u8(value as u8),
            0xfb..=0xffff => {
                self.put_u8(0xfc);
                self.put_u16_le(value as u16);
            }
            0x1_0000..=0xff_ffff => {
                self.put_u8(0xfd);
                self.put_uint_le(value, 3);
            }
            _ => {
                self.put_u8(0xfe);
                self.put_u64_le(value);
            }
        }
    }

    fn put_string(&mut self, bytes: &[u8]) {
        self.put_varint(bytes.len() as u64);
        self.put_slice(bytes);
    }

    fn put_with_zero(&mut self, bytes: &[u8]) {
        self.put_slice(bytes);
        self.put_u8(0);
    }
}

impl PutWire for Vec<u8> {}

/// Framed bytes that wait to be sent, and the next sequence number.
#[derive(Debug, Default)]
pub struct Outbox {
    pub bytes: Vec<u8>,
    pub sequence: u8,
}

impl Outbox {
    /// Appends one frame. The payload must fit in it.
    #[inline]
    pub fn frame(&mut self, payload: &[u8]) {
        let header = self.header(payload.len());
        self.bytes.extend_from_slice(&header);
        self.bytes.extend_from_slice(payload);
    }

    /// Appends the packet that `fill` writes, in as many frames as it needs.
    pub fn packet(&mut self, fill: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; HEADER]);
        fill(&mut self.bytes);
        let length = self.bytes.len() - start - HEADER;
        if length < MAX_FRAME {
            let header = self.header(length);
            self.bytes[start..start + HEADER].copy_from_slice(&header);
            return;
        }
        let payload = self.bytes.split_off(start + HEADER);
        self.bytes.truncate(start);
        for chunk in payload.chunks(MAX_FRAME) {
            self.frame(chunk);
        }
        if length.is_multiple_of(MAX_FRAME) {
            self.frame(&[]);
        }
    }

    /// Appends the first packet of a new request.
    pub fn command(&mut self, command: u8, body: &[u8]) {
        self.sequence = 0;
        self.packet(|out| {
            out.push(command);
            out.extend_from_slice(body);
        });
    }

    #[inline]
    fn header(&mut self, length: usize) -> [u8; HEADER] {
        let [a, b, c, _] = (length as u32).to_le_bytes();
        let sequence = self.sequence;
        self.sequence = sequence.wrapping_add(1);
        [a, b, c, sequence]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_survive_at_every_width() {
        for value in [0, 250, 251, 65_535, 65_536, 0xff_ffff, 0x100_0000, u64::MAX] {
            let mut bytes = Vec::new();
            bytes.put_varint(value);
            assert_eq!(Reader(&bytes).varint(), Ok(value));
            bytes.pop();
            assert_eq!(Reader(&bytes).varint(), Err(Malformed));
        }
    }

    #[test]
    fn a_payload_of_exactly_one_frame_ends_with_an_empty_frame() {
        let mut out = Outbox::default();
        out.packet(|bytes| bytes.resize(HEADER + MAX_FRAME, 7));
        assert_eq!(frame_header(&out.bytes), Some((MAX_FRAME, 0)));
        assert_eq!(out.bytes[HEADER + MAX_FRAME..], [0, 0, 0, 1]);
    }
}
