//! Cuts a stream of bytes into events, verifies their checksums, and opens compressed
//! transactions. Only a compressed event may be read before all of it has arrived.

use crc32fast::Hasher;

use super::error::Error;
use super::events::kind;
use super::payload::{self, Unpacker};
use super::queue::Queue;
use crate::wire::codec::{Malformed, Reader};

const HEADER: usize = 19;
const CHECKSUM: usize = 4;
/// The largest `max_allowed_packet`.
const DEFAULT_LIMIT_BYTES: usize = 1 << 30;

#[derive(Debug, Clone, Copy)]
pub struct Header {
    pub kind: u8,
    pub flags: u16,
    length: usize,
    end: u32,
}

impl Header {
    fn parse(bytes: &[u8]) -> Result<Option<Self>, Malformed> {
        let Some(bytes) = bytes.get(..HEADER) else { return Ok(None) };
        let mut reader = Reader(bytes);
        let (_seconds, kind, _server_id) = (reader.u32()?, reader.u8()?, reader.u32()?);
        let (length, end, flags) = (reader.u32()? as usize, reader.u32()?, reader.u16()?);
        if length < HEADER { Err(Malformed) } else { Ok(Some(Self { kind, flags, length, end })) }
    }
}

pub enum Frame {
    Event(Header),
    /// The compressed transaction that held the events before this has passed its checksum.
    PayloadEnd,
}

/// A compressed event that is being read.
struct Payload {
    header: Header,
    /// Compressed bytes not yet unpacked.
    left: usize,
    /// `None` when nothing is left to verify.
    sum: Option<Hasher>,
}

pub struct Frames {
    pub limit_bytes: usize,
    received: Queue,
    unpacked: Queue,
    unpacker: Option<Unpacker>,
    payload: Option<Payload>,
    /// The size of each event's checksum, as the last format description gave it.
    trailer: usize,
    /// The length of the current event, and where its body ends.
    current: (usize, usize),
}

impl Frames {
    pub fn new() -> Self {
        Self {
            limit_bytes: DEFAULT_LIMIT_BYTES,
            received: Queue::default(),
            unpacked: Queue::default(),
            unpacker: None,
            payload: None,
            trailer: 0,
            current: (0, 0),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.received.back().extend_from_slice(bytes);
    }

    pub fn in_payload(&self) -> bool {
        self.payload.is_some()
    }

    /// The body of the event that [`Self::advance`] gave last.
    pub fn body(&self) -> &[u8] {
        let queue = if self.in_payload() { &self.unpacked } else { &self.received };
        queue.unread().get(HEADER..self.current.1).unwrap_or_default()
    }

    /// Drops the current event and finds the next. `None` asks for more bytes.
    pub fn advance(&mut self) -> Result<Option<Frame>, Error> {
        let (length, _) = std::mem::take(&mut self.current);
        if self.in_payload() {
            self.unpacked.consume(length);
            return self.next_unpacked();
        }
        self.received.consume(length);
        let Some(header) = Header::parse(self.received.unread())? else { return Ok(None) };
        if header.kind == kind::TRANSACTION_PAYLOAD {
            return self.open_payload(header);
        }
        let Some(event) = whole(&self.received, header, self.limit_bytes)? else { return Ok(None) };
        if header.kind == kind::FORMAT_DESCRIPTION {
            self.trailer = match event {
                [.., 0, _, _, _, _] => 0,
                [.., 1, _, _, _, _] => CHECKSUM,
                _ => return Err(Error::Checksum { end: header.end }),
            };
        }
        if self.trailer > 0 {
            verify(header, Hasher::new(), event)?;
        }
        self.current = (header.length, header.length - self.trailer);
        Ok(Some(Frame::Event(header)))
    }

    fn open_payload(&mut self, header: Header) -> Result<Option<Frame>, Error> {
        let (bytes, end) = (self.received.unread(), header.length - self.trailer);
        let mut sum = (self.trailer > 0).then(Hasher::new);
        if let Some(event) = bytes.get(..header.length)
            && let Some(sum) = sum.take()
        {
            verify(header, sum, event)?;
        }
        let Some(opening) = bytes.get(..end.min(HEADER + payload::MAX_FIELDS_BYTES)) else {
            return Ok(None);
        };
        let mut reader = Reader(opening);
        reader.take(HEADER)?;
        payload::skip_fields(&mut reader)?;
        let used = opening.len() - reader.0.len();
        if let Some(sum) = &mut sum {
            sum.update(Reader(opening).take(used)?);
        }
        self.received.consume(used);
        self.payload = Some(Payload { header, left: end - used, sum });
        self.next_unpacked()
    }

    fn next_unpacked(&mut self) -> Result<Option<Frame>, Error> {
        let Some(payload) = &mut self.payload else { return Ok(None) };
        let unpacker = match &mut self.unpacker {
            Some(unpacker) => unpacker,
            none => none.insert(Unpacker::new()?),
        };
        loop {
            if let Some(header) = Header::parse(self.unpacked.unread())?
                && whole(&self.unpacked, header, self.limit_bytes)?.is_some()
            {
                self.current = (header.length, header.length);
                return Ok(Some(Frame::Event(header)));
            }
            let arrived = self.received.unread();
            let packed = arrived.get(..payload.left).unwrap_or(arrived);
            let Some(used) = unpacker.step(packed, &mut self.unpacked)? else { break };
            if let Some(sum) = &mut payload.sum {
                sum.update(Reader(packed).take(used)?);
            }
            payload.left -= used;
            self.received.consume(used);
        }
        let Some(trailer) = self.received.unread().get(..self.trailer) else { return Ok(None) };
        if payload.left > 0 {
            return Ok(None);
        }
        if let Some(sum) = payload.sum.take() {
            verify(payload.header, sum, trailer)?;
        }
        unpacker.finish()?;
        if !self.unpacked.unread().is_empty() {
            return Err(Error::Malformed);
        }
        self.received.consume(self.trailer);
        self.payload = None;
        Ok(Some(Frame::PayloadEnd))
    }
}

/// The event at the front of `queue`, once all of it is there.
fn whole(queue: &Queue, header: Header, limit: usize) -> Result<Option<&[u8]>, Error> {
    if header.length > limit {
        return Err(Error::EventTooLarge { bytes: header.length, limit });
    }
    Ok(queue.unread().get(..header.length))
}

/// `rest` is what `sum` has not seen of an event, with the checksum at its end.
fn verify(header: Header, mut sum: Hasher, rest: &[u8]) -> Result<(), Error> {
    let (covered, stored) = rest.split_last_chunk::<CHECKSUM>().ok_or(Malformed)?;
    sum.update(covered);
    match sum.finalize() == u32::from_le_bytes(*stored) {
        true => Ok(()),
        false => Err(Error::Checksum { end: header.end }),
    }
}
