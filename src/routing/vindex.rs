//! The functions from a key to a keyspace id. Stored rows depend on them: they never change.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use des::Des;
use des::cipher::{BlockCipherEncrypt, KeyInit};
use md5::{Digest, Md5};
use twox_hash::XxHash64;

use super::range::KeyspaceId;
use crate::sql::value;

/// The type of a vindex over several columns.
pub const MULTICOL: &str = "multicol";
/// The bytes of its ids, and so the most columns that it can have.
const MULTICOL_BYTES: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Vindex {
    Hash,
    Xxhash,
    Binary,
    BinaryMd5,
    Numeric,
    ReverseBits,
    /// `xxhash` of a text's collation weights, so that equal texts have equal ids.
    CollationXxhash,
}

#[derive(Debug, Clone, Copy)]
pub enum Key<'a> {
    Null,
    Integer(i128),
    Bytes(&'a [u8]),
}

impl Vindex {
    pub const NAMED: [(&str, Self); 7] = [
        ("hash", Self::Hash),
        ("xxhash", Self::Xxhash),
        ("binary", Self::Binary),
        ("binary_md5", Self::BinaryMd5),
        ("numeric", Self::Numeric),
        ("reverse_bits", Self::ReverseBits),
        ("collation_xxhash", Self::CollationXxhash),
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::NAMED
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name))
            .map(|(_, vindex)| *vindex)
    }

    pub fn name(self) -> &'static str {
        Self::NAMED.iter().find(|(_, vindex)| *vindex == self).map_or("", |(name, _)| name)
    }

    pub fn takes_numbers(self) -> bool {
        matches!(self, Self::Hash | Self::Numeric | Self::ReverseBits)
    }

    /// `None` when no shard can hold this key.
    pub fn map(self, key: Key<'_>) -> Option<KeyspaceId> {
        static DES: LazyLock<Des> = LazyLock::new(|| Des::new(&[0; 8].into()));
        let number = || match key {
            Key::Null => None,
            Key::Integer(number) => Some(number),
            Key::Bytes(text) => value::integer(text),
        };
        let unsigned = || u64::try_from(number()?).ok();
        let mut digits = itoa::Buffer::new();
        let mut bytes = move |with: &dyn Fn(&[u8]) -> KeyspaceId| match key {
            Key::Null => with(b""),
            Key::Integer(number) => with(digits.format(number).as_bytes()),
            Key::Bytes(bytes) => with(bytes),
        };
        Some(match self {
            Self::Hash => {
                let bits =
                    unsigned().or_else(|| Some(i64::try_from(number()?).ok()?.cast_unsigned()))?;
                let mut block = bits.to_be_bytes().into();
                DES.encrypt_block(&mut block);
                KeyspaceId::new(&block)
            }
            Self::Numeric => KeyspaceId::new(&unsigned()?.to_be_bytes()),
            Self::ReverseBits => KeyspaceId::new(&unsigned()?.reverse_bits().to_be_bytes()),
            Self::Binary => bytes(&KeyspaceId::new),
            Self::BinaryMd5 => bytes(&|bytes| KeyspaceId::new(&Md5::digest(bytes))),
            Self::Xxhash | Self::CollationXxhash => {
                bytes(&|bytes| KeyspaceId::new(&XxHash64::oneshot(0, bytes).to_le_bytes()))
            }
        })
    }
}

/// The vindex of each of `count` columns under `multicol`, and how many bytes of its id it gives.
pub fn multicol_parts(
    params: &BTreeMap<String, String>,
    count: usize,
) -> Result<Vec<(Vindex, usize)>, String> {
    if !(1..=MULTICOL_BYTES).contains(&count) {
        return Err(format!("multicol takes 1 to {MULTICOL_BYTES} columns"));
    } else if params.get("column_count").is_some_and(|own| own.trim().parse() != Ok(count)) {
        return Err(format!("its column_count must be that of the columns, {count}"));
    }
    let list = |name: &str| {
        let given = params.get(name).into_iter().flat_map(|list| list.split(','));
        let mut items =
            Vec::from_iter(given.map(|item| Some(item.trim()).filter(|own| !own.is_empty())));
        if items.len() > count {
            return Err(format!("its {name} has more entries than there are columns"));
        }
        items.resize(count, None);
        Ok(items)
    };
    let width = |text: &str| text.parse::<u8>().ok().filter(|width| *width > 0).map(usize::from);
    let width = |text: &str| width(text).ok_or(format!("`{text}` in its column_bytes is no width"));
    let widths = list("column_bytes")?.into_iter().map(|own| own.map(width).transpose());
    let widths: Vec<Option<usize>> = widths.collect::<Result<_, _>>()?;
    let mut open = widths.iter().filter(|width| width.is_none()).count();
    let mut left = (MULTICOL_BYTES.checked_sub(widths.iter().flatten().sum()))
        .filter(|left| *left >= open)
        .ok_or(format!("its column_bytes need more than {MULTICOL_BYTES} bytes"))?;
    let mut parts = Vec::new();
    for (name, width) in list("column_vindex")?.into_iter().zip(widths) {
        let name = name.unwrap_or("hash");
        let vindex = Vindex::named(name)
            .ok_or_else(|| format!("`{name}` in its column_vindex is no type of vindex"))?;
        let share = || {
            let share = left.div_ceil(open);
            (left, open) = (left - share, open - 1);
            share
        };
        parts.push((vindex, width.unwrap_or_else(share)));
    }
    Ok(parts)
}

#[cfg(test)]
mod tests {
    use super::Key::{Bytes, Integer, Null};
    use super::Vindex::*;
    use super::*;

    #[test]
    fn ids_are_those_of_vitess() {
        for (vindex, key, id) in [
            (Hash, Integer(0), "8ca64de9c1b123a7"),
            (Hash, Integer(1), "166b40b44aba4bd6"),
            (Hash, Bytes(b"2"), "06e7ea22ce92708f"),
            (Hash, Integer(3), "4eb190c9a2fa169c"),
            (Hash, Integer(4), "d2fd8867d50d2dfe"),
            (Hash, Integer(-1), "355550b2150e2451"),
            (Hash, Integer(u64::MAX.into()), "355550b2150e2451"),
            (Hash, Integer(i64::MAX.into()), "f77d48aadda1f1bb"),
            (Hash, Integer(i64::MIN.into()), "95f8a5e5dd31d900"),
            (Xxhash, Integer(1), "d46405367612b4b7"),
            (Xxhash, Integer(-1), "d8e2a6a7c8c7623d"),
            (Xxhash, Integer(u64::MAX.into()), "477cfa8d6d8f1f8d"),
            (Xxhash, Bytes(b"test1"), "d01ab7e4d6978f0b"),
            (Xxhash, Bytes(b"test2"), "87eb11714c0a0e89"),
            (Xxhash, Null, "99e9d85137db46ef"),
            (Binary, Bytes(b"test"), "74657374"),
            (Binary, Integer(1), "31"),
            (Binary, Null, ""),
            (BinaryMd5, Bytes(b"Test"), "0cbc6611f5540bd0809a388dc95a615b"),
            (BinaryMd5, Bytes(b"TEST"), "033bd94b1168d7e4f0d644c3c95e35bf"),
            (BinaryMd5, Integer(1), "c4ca4238a0b923820dcc509a6f75849b"),
            (BinaryMd5, Null, "d41d8cd98f00b204e9800998ecf8427e"),
            (Numeric, Integer(2), "0000000000000002"),
            (ReverseBits, Integer(1), "8000000000000000"),
            (ReverseBits, Integer(6), "6000000000000000"),
        ] {
            assert_eq!(
                vindex.map(key),
                Some(KeyspaceId::new(&hex::decode(id).unwrap())),
                "{vindex:?} {key:?}"
            );
        }
        for (vindex, key) in [
            (Hash, Null),
            (Hash, Bytes(b"x")),
            (Numeric, Integer(-1)),
            (Numeric, Bytes(b"1.1")),
            (ReverseBits, Integer(-1)),
        ] {
            assert_eq!(vindex.map(key), None, "{vindex:?} {key:?}");
        }
    }
}
