//! Unpacks a compressed transaction a block at a time, as its bytes arrive.

use zstd::stream::raw::{Decoder, InBuffer, Operation, OutBuffer};

use super::error::Error;
use super::queue::Queue;
use crate::wire::codec::Reader;

/// The fields before the compressed bytes fit in this.
pub const MAX_FIELDS_BYTES: usize = 128;
const BLOCK_BYTES: usize = 128 << 10;

/// Reads past the fields that open a payload event.
pub fn skip_fields(reader: &mut Reader<'_>) -> Result<(), Error> {
    const END: u64 = 0;
    const ALGORITHM: u64 = 2;
    const ZSTD: &[u8] = &[0];
    loop {
        let field = reader.varint()?;
        if field == END {
            return Ok(());
        }
        if reader.string()? != ZSTD && field == ALGORITHM {
            return Err(Error::Compression("its algorithm is not zstd".into()));
        }
    }
}

/// zstd refuses a window over 128 MiB, which is what its highest level uses.
pub struct Unpacker {
    zstd: Decoder<'static>,
    inside_frame: bool,
    /// Whether the last step stopped for want of room.
    has_more: bool,
}

fn failed(error: std::io::Error) -> Error {
    Error::Compression(error.to_string())
}

impl Unpacker {
    pub fn new() -> Result<Self, Error> {
        Ok(Self { zstd: Decoder::new().map_err(failed)?, inside_frame: false, has_more: false })
    }

    /// Returns how many bytes of `packed` it used, or `None` if it can do nothing without more.
    pub fn step(&mut self, packed: &[u8], out: &mut Queue) -> Result<Option<usize>, Error> {
        // zstd counts calls that do nothing, and fails after a few.
        if packed.is_empty() && !self.has_more {
            return Ok(None);
        }
        let bytes = out.back();
        let before = bytes.len();
        bytes.reserve(BLOCK_BYTES);
        let mut input = InBuffer::around(packed);
        let hint = self.zstd.run(&mut input, &mut OutBuffer::around_pos(bytes, before));
        self.inside_frame = hint.map_err(failed)? != 0;
        self.has_more = self.inside_frame && bytes.len() == bytes.capacity();
        Ok((input.pos() > 0 || bytes.len() > before).then_some(input.pos()))
    }

    pub fn finish(&self) -> Result<(), Error> {
        match self.inside_frame {
            true => Err(Error::Compression("it ends early".into())),
            false => Ok(()),
        }
    }
}
