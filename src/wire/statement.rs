//! The binary protocol's `COM_STMT_EXECUTE` and the reply to `COM_STMT_PREPARE`.

use bytes::BufMut;
use smallvec::SmallVec;

use super::codec::{Malformed, Outbox, PutWire, Reader};
use super::{command, field};

/// The flag that asks for a cursor.
pub const OPEN_CURSOR: u8 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ParamType {
    pub kind: u8,
    pub unsigned: bool,
}

impl ParamType {
    /// The size of a value of this type; `None` when each value says its own.
    pub fn width(self) -> Option<usize> {
        match self.kind {
            field::NULL => Some(0),
            field::TINY => Some(1),
            field::SHORT | field::YEAR => Some(2),
            field::LONG | field::INT24 | field::FLOAT => Some(4),
            field::LONGLONG | field::DOUBLE => Some(8),
            _ => None,
        }
    }
}

/// A bound value, still in the client's encoding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Param<'a> {
    pub of: ParamType,
    /// The value without its length; `None` is NULL.
    pub bytes: Option<&'a [u8]>,
}

pub type Params<'a> = SmallVec<[Param<'a>; 8]>;

impl Param<'_> {
    pub fn integer(&self) -> Option<i128> {
        use field::{LONG, LONGLONG, SHORT, TINY};
        let bytes =
            self.bytes.filter(|_| matches!(self.of.kind, TINY | SHORT | LONG | LONGLONG))?;
        let negative = !self.of.unsigned && bytes.last()? & 0x80 != 0;
        let mut wide = [if negative { 0xff } else { 0 }; 16];
        wide.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(i128::from_le_bytes(wide))
    }
}

/// Reads the parameters of an execute; `body` starts after its iteration count.
///
/// `types` remembers the last types sent, since a client sends them only when they change.
/// `long_data` holds the values that arrived earlier in pieces.
pub fn parse_params<'a>(
    body: &'a [u8],
    count: usize,
    types: &mut Vec<ParamType>,
    long_data: &'a [(u16, Vec<u8>)],
) -> Result<Params<'a>, Malformed> {
    let mut params = Params::new();
    if count == 0 {
        return Ok(params);
    }
    let mut reader = Reader(body);
    let nulls = reader.take(count.div_ceil(8))?;
    if reader.u8()? != 0 {
        let (pairs, _) = reader.take(count * 2)?.as_chunks();
        types.clear();
        types.extend(
            pairs.iter().map(|&[kind, flag]| ParamType { kind, unsigned: flag & 0x80 != 0 }),
        );
    }
    if types.len() != count {
        return Err(Malformed);
    }
    for (index, &of) in types.iter().enumerate() {
        if let Ok(found) = long_data.binary_search_by_key(&index, |(at, _)| usize::from(*at)) {
            let kind = if of.width().is_some() { field::BLOB } else { of.kind };
            let bytes = long_data.get(found).map(|(_, data)| data.as_slice());
            params.push(Param { of: ParamType { kind, ..of }, bytes });
            continue;
        }
        let null = nulls.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 != 0);
        let bytes = match of.width() {
            _ if null => None,
            Some(0) => None,
            Some(width) => Some(reader.take(width)?),
            None => Some(reader.string()?),
        };
        params.push(Param { of, bytes });
    }
    Ok(params)
}

/// Writes an execute that always carries its types: the backend's statement is shared.
pub fn write_execute(id: u32, flags: u8, params: &[Param<'_>], out: &mut Outbox) {
    out.sequence = 0;
    out.packet(|out| {
        out.put_u8(command::STMT_EXECUTE);
        out.put_u32_le(id);
        out.put_u8(flags);
        out.put_u32_le(1);
        if params.is_empty() {
            return;
        }
        for eight in params.chunks(8) {
            let bits = eight.iter().enumerate();
            out.put_u8(bits.map(|(bit, param)| u8::from(param.bytes.is_none()) << bit).sum());
        }
        out.put_u8(1);
        for param in params {
            out.put_slice(&[param.of.kind, if param.of.unsigned { 0x80 } else { 0 }]);
        }
        for param in params {
            match (param.bytes, param.of.width()) {
                (None, _) => {}
                (Some(bytes), Some(_)) => out.put_slice(bytes),
                (Some(bytes), None) => out.put_string(bytes),
            }
        }
    });
}

/// The first packet of the reply to a prepare.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PrepareOk {
    pub id: u32,
    pub columns: u16,
    pub params: u16,
    pub warnings: u16,
}

impl PrepareOk {
    pub fn parse(payload: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        reader.u8()?;
        let (id, columns, params) = (reader.u32()?, reader.u16()?, reader.u16()?);
        reader.u8()?;
        Ok(Self { id, columns, params, warnings: reader.u16()? })
    }

    pub fn write(&self, out: &mut Outbox) {
        out.packet(|out| {
            out.put_u8(0);
            out.put_u32_le(self.id);
            out.put_u16_le(self.columns);
            out.put_u16_le(self.params);
            out.put_u8(0);
            out.put_u16_le(self.warnings);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_are_remembered_when_an_execute_leaves_them_out() {
        let mut types = Vec::new();
        let first = [0, 1, field::SHORT, 0, 0xfe, 0xff];
        assert_eq!(parse_params(&first, 1, &mut types, &[]).unwrap()[0].integer(), Some(-2));
        let again = [0, 0, 42, 0];
        assert_eq!(parse_params(&again, 1, &mut types, &[]).unwrap()[0].integer(), Some(42));
        assert_eq!(parse_params(&again, 1, &mut Vec::new(), &[]), Err(Malformed));
    }
}
