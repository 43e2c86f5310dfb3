//! Keyspace ids, the ranges of them that shards own, and the map from one to the other.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A row's place in its keyspace. Trailing zero bytes are dropped, so plain comparison is right.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyspaceId(SmallVec<[u8; 16]>);

impl KeyspaceId {
    pub fn new(bytes: &[u8]) -> Self {
        let length = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        Self(SmallVec::from_slice(&bytes[..length]))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The first eight bytes as a number that sorts as the ids do.
    fn prefix(&self) -> u64 {
        self.0.iter().zip((0..8).rev()).map(|(byte, place)| u64::from(*byte) << (8 * place)).sum()
    }
}

impl fmt::Display for KeyspaceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0))
    }
}

/// A shard's name, which is its key range: `-80`, `80-c0`, or `0` for everything.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ShardName {
    start: KeyspaceId,
    end: Option<KeyspaceId>,
    text: String,
}

impl ShardName {
    pub fn start(&self) -> &KeyspaceId {
        &self.start
    }

    pub fn contains(&self, id: &KeyspaceId) -> bool {
        self.start <= *id && self.end.as_ref().is_none_or(|end| id < end)
    }

    pub fn is_whole_range(&self) -> bool {
        Self::even_split(1).iter().all(|whole| whole.same_range(self))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.contains(&other.start) || other.contains(&self.start)
    }

    pub fn same_range(&self, other: &Self) -> bool {
        (&self.start, &self.end) == (&other.start, &other.end)
    }

    /// Cuts all ids into `count` equal ranges.
    pub fn even_split(count: u16) -> Vec<Self> {
        let count = usize::from(count);
        let bound = |index: usize| match index {
            _ if index == 0 || index == count => String::new(),
            _ if count <= 256 => format!("{:02x}", index * 0x100 / count),
            _ => format!("{:04x}", index * 0x1_0000 / count),
        };
        let name = |index| {
            if count == 1 { "0".into() } else { format!("{}-{}", bound(index), bound(index + 1)) }
        };
        (0..count).filter_map(|index| name(index).parse().ok()).collect()
    }
}

impl FromStr for ShardName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad =
            |why| format!("`{text}` is not a shard name: {why} (examples: -80, 80-c0, c0-, 0)");
        let bounds = if text == "0" { Some(("", "")) } else { text.split_once('-') };
        let (start, end) =
            bounds.filter(|_| text.len() <= 65).ok_or_else(|| bad("it must be START-END"))?;
        let id = |hex: &str| match hex::decode(hex) {
            Ok(bytes) => Ok(KeyspaceId::new(&bytes)),
            Err(_) => Err(bad("each side must be an even number of hex digits")),
        };
        let (start, end) = (id(start)?, (!end.is_empty()).then(|| id(end)).transpose()?);
        if end.as_ref().is_some_and(|end| *end <= start) {
            return Err(bad("its end must be above its start"));
        }
        Ok(Self { start, end, text: text.to_ascii_lowercase() })
    }
}

impl TryFrom<String> for ShardName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ShardName> for String {
    fn from(name: ShardName) -> Self {
        name.text
    }
}

impl fmt::Display for ShardName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

/// Shards that together own every keyspace id exactly once, in order.
#[derive(Debug, Clone)]
pub struct ShardMap {
    names: Vec<ShardName>,
    prefixes: Vec<u64>,
}

impl ShardMap {
    pub fn new(mut names: Vec<ShardName>) -> Result<Self, String> {
        names.sort();
        let mut covered = Some(KeyspaceId::default());
        for (index, name) in names.iter().enumerate() {
            match (&covered, index.checked_sub(1).and_then(|before| names.get(before))) {
                (_, Some(before)) if before.overlaps(name) => {
                    return Err(format!("shards {before} and {name} overlap"));
                }
                (Some(end), _) if *end != name.start => {
                    return Err(format!(
                        "there is a gap: no shard owns the range {end}-{}",
                        name.start
                    ));
                }
                _ => covered = name.end.clone(),
            }
        }
        if let Some(end) = covered {
            return Err(format!("there is a gap: no shard owns the range {end}-"));
        }
        Ok(Self { prefixes: names.iter().map(|name| name.start.prefix()).collect(), names })
    }

    pub fn names(&self) -> &[ShardName] {
        &self.names
    }

    /// The indexes of the shards that own any id of a range.
    pub fn overlapping(&self, range: &ShardName) -> impl Iterator<Item = usize> {
        (self.find(&range.start)..self.names.len()).take_while(|&at| self.names[at].overlaps(range))
    }

    /// The index of the shard that owns `id`.
    pub fn find(&self, id: &KeyspaceId) -> usize {
        let prefix = id.prefix();
        let mut index = self.prefixes.partition_point(|start| *start <= prefix).saturating_sub(1);
        while index > 0 && self.prefixes[index] == prefix && self.names[index].start > *id {
            index -= 1;
        }
        index
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(names: &str) -> Result<ShardMap, String> {
        ShardMap::new(names.split(',').map(str::parse).collect::<Result<_, _>>()?)
    }

    #[test]
    fn ranges_are_half_open_and_padded_with_zeros() {
        let shards = map("C0-,00-8000,80-800000000000000001,800000000000000001-c0").unwrap();
        let find = |hex| shards.find(&KeyspaceId::new(&hex::decode(hex).unwrap()));
        assert_eq!(
            ["", "7fff", "80", "8000000000000000", "800000000000000001", "c0", "ffff"].map(find),
            [0, 0, 1, 1, 2, 3, 3]
        );
    }

    #[test]
    fn gaps_overlaps_and_bad_names_are_named() {
        assert!(map("-40,80-").unwrap_err().contains("range 40-80"));
        assert!(map("-80").unwrap_err().contains("range 80-"));
        assert!(map("-90,80-").unwrap_err().contains("-90 and 80- overlap"));
        assert!(map("0,80-").unwrap_err().contains("overlap"));
        assert!(map("-8").unwrap_err().contains("even number"));
        assert!(map("80-80").unwrap_err().contains("above its start"));
        for count in [1, 3, 256, 1024] {
            assert_eq!(
                ShardMap::new(ShardName::even_split(count)).unwrap().names().len(),
                usize::from(count)
            );
        }
    }
}
