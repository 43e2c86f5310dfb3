//! Sets of MySQL transaction ids: the only clock that orders servers here.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// A set such as `uuid:1-5:9,uuid:tag:1-3`.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GtidSet {
    /// Sorted, disjoint, non-adjacent, inclusive intervals by source (`uuid` or `uuid:tag`).
    sources: BTreeMap<String, Vec<(u64, u64)>>,
}

/// The id of one transaction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gtid {
    /// `uuid` or `uuid:tag`, in lower case.
    pub source: Arc<str>,
    /// From 1 to `i64::MAX`.
    pub number: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not part of a GTID set")]
pub struct BadGtidSet(String);

impl GtidSet {
    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    pub fn has(&self, gtid: &Gtid) -> bool {
        self.intervals(&gtid.source).iter().any(|(from, to)| (from..=to).contains(&&gtid.number))
    }

    pub fn count(&self) -> u128 {
        self.sources.values().flatten().map(|(from, to)| u128::from(to - from) + 1).sum()
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.sources.iter().all(|(source, theirs)| {
            let ours = self.intervals(source);
            theirs.iter().all(|(from, to)| ours.iter().any(|(a, b)| a <= from && to <= b))
        })
    }

    pub fn union(&self, other: &Self) -> Self {
        let mut sum = self.clone();
        for (source, intervals) in &other.sources {
            for interval in intervals {
                sum.add(source, *interval);
            }
        }
        sum
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.minus(&self.minus(other))
    }

    /// What this set has and `other` lacks.
    pub fn minus(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        for (source, intervals) in &self.sources {
            for &(mut from, to) in intervals {
                for &(a, b) in other.intervals(source) {
                    if b < from || a > to || from > to {
                        continue;
                    }
                    if a > from {
                        rest.add(source, (from, a - 1));
                    }
                    from = b + 1;
                }
                if from <= to {
                    rest.add(source, (from, to));
                }
            }
        }
        rest
    }

    /// The transactions that began on one server.
    pub fn of_server(&self, uuid: &str) -> Self {
        let own = self.sources.iter().filter(|(source, _)| source.starts_with(uuid));
        Self {
            sources: own.map(|(source, intervals)| (source.clone(), intervals.clone())).collect(),
        }
    }

    /// Each source (`uuid` or `uuid:tag`) with its inclusive intervals, in order.
    pub fn sources(&self) -> impl Iterator<Item = (&str, &[(u64, u64)])> {
        self.sources.iter().map(|(source, intervals)| (source.as_str(), intervals.as_slice()))
    }

    /// The last `count` numbers of each source.
    pub fn latest(&self, count: u64) -> Self {
        let mut earlier = Self::default();
        for (source, intervals) in &self.sources {
            if let Some((_, last)) = intervals.last().filter(|(_, last)| *last > count) {
                earlier.add(source, (1, last - count));
            }
        }
        self.minus(&earlier)
    }

    pub fn insert(&mut self, gtid: &Gtid) {
        self.add(&gtid.source, (gtid.number, gtid.number));
    }

    fn intervals(&self, source: &str) -> &[(u64, u64)] {
        self.sources.get(source).map_or(&[], Vec::as_slice)
    }

    fn add(&mut self, source: &str, interval: (u64, u64)) {
        let intervals = self.sources.entry(source.to_owned()).or_default();
        intervals.insert(intervals.partition_point(|known| *known < interval), interval);
        intervals.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1 + 1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
    }
}

impl FromStr for GtidSet {
    type Err = BadGtidSet;

    fn from_str(text: &str) -> Result<Self, BadGtidSet> {
        let mut set = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let bad = || BadGtidSet(entry.chars().take(100).collect());
            let entry = entry.to_ascii_lowercase();
            let (uuid, rest) = entry.split_once(':').ok_or_else(bad)?;
            if uuid.len() != 36
                || !uuid.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
            {
                return Err(bad());
            }
            let mut source = uuid.to_owned();
            for part in rest.split(':') {
                if part.starts_with(|first: char| first == '_' || first.is_ascii_alphabetic()) {
                    if !part.bytes().all(|byte| byte == b'_' || byte.is_ascii_alphanumeric()) {
                        return Err(bad());
                    }
                    source = format!("{uuid}:{part}");
                    continue;
                }
                let (from, to) = part.split_once('-').unwrap_or((part, part));
                match (from.parse::<i64>(), to.parse::<i64>()) {
                    (Ok(from), Ok(to)) if 0 < from && from <= to => {
                        set.add(&source, (from as u64, to as u64));
                    }
                    _ => return Err(bad()),
                }
            }
        }
        Ok(set)
    }
}

impl TryFrom<String> for GtidSet {
    type Error = BadGtidSet;

    fn try_from(text: String) -> Result<Self, BadGtidSet> {
        text.parse()
    }
}

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> Self {
        set.to_string()
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (source, intervals)) in self.sources.iter().enumerate() {
            write!(f, "{}{source}", if index == 0 { "" } else { "," })?;
            for (from, to) in intervals {
                if from == to { write!(f, ":{from}") } else { write!(f, ":{from}-{to}") }?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
pub mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Reads a set in which `A`, `B` and `C` stand for whole UUIDs.
    pub fn set(text: &str) -> GtidSet {
        let mut text = text.to_owned();
        for letter in ["A", "B", "C"] {
            let digit = letter.to_lowercase();
            text = text.replace(letter, &format!("00000000-0000-0000-0000-00000000000{digit}"));
        }
        text.parse().unwrap()
    }

    #[test]
    fn text_is_normalised_and_tags_are_sources_of_their_own() {
        assert_eq!(set("B:4:1-3,\nA:7:x:1"), set("A:7,A:x:1,B:1-4"));
        assert!(!set("A:1").contains(&set("A:x:1")));
        assert_eq!(set(&set("A:1-3:5:x:2").to_string()), set("A:1-3:5:x:2"));
        assert_eq!(set("A:1-5:9,B:1-2").latest(6), set("A:4-5:9,B:1-2"));
        assert!("nonsense".parse::<GtidSet>().is_err());
    }

    #[test]
    fn set_algebra_agrees_with_plain_sets() {
        let mut random = StdRng::seed_from_u64(1);
        let of =
            |ids: &BTreeSet<u8>| set(&ids.iter().map(|id| format!("A:{id},")).collect::<String>());
        for _ in 0..500 {
            let mut pick = || (1..12).filter(|_| random.random_bool(0.7)).collect::<BTreeSet<u8>>();
            let (a, b) = (pick(), pick());
            assert_eq!(of(&a).minus(&of(&b)), of(&(&a - &b)));
            assert_eq!(of(&a).union(&of(&b)), of(&(&a | &b)));
            assert_eq!(of(&a).contains(&of(&b)), a.is_superset(&b));
        }
    }
}
