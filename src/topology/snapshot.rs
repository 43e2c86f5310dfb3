//! The cluster's records at one moment. Each is applied by itself, so one that cannot be read
//! affects only its own keyspace.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::ShardId;
use super::envelope::{Unreadable, decode};
use super::names::{TabletAlias, TabletType};
use super::records::{CLUSTER, KeyspaceRecord, ShardRecord, keyspace_key, shard_key};
use crate::routing::range::ShardName;
use crate::xa::ShardTag;

#[derive(Debug, Default, PartialEq)]
pub struct Snapshot {
    pub keyspaces: BTreeMap<String, Arc<KeyspaceRecord>>,
    pub shards: BTreeMap<ShardId, ShardRecord>,
    /// By key. Nobody can change a damaged record, so its last good value stays above for queries.
    /// A newer one is left out, since it may place rows in a way that this gate does not know.
    pub unreadable: BTreeMap<String, Unreadable>,
    /// Shards that their keyspace does not list: not yet, or no longer.
    unlisted: BTreeMap<ShardId, ShardRecord>,
}

/// The keyspace that a record under [`CLUSTER`] belongs to.
fn keyspace_of(key: &str) -> Option<&str> {
    key.strip_prefix(CLUSTER)?.split('/').next()
}

impl Snapshot {
    /// What it would be with another record for a keyspace.
    pub fn with_keyspace(&self, name: &str, record: KeyspaceRecord) -> Self {
        let mut keyspaces = self.keyspaces.clone();
        keyspaces.insert(name.into(), Arc::new(record));
        Self { keyspaces, shards: self.shards.clone(), ..Self::default() }
    }

    /// For work that changes a keyspace, and so must not rest on an old value of its record.
    pub fn keyspace(&self, name: &str) -> Result<&KeyspaceRecord> {
        self.check_readable(&keyspace_key(name))?;
        let record = self.keyspaces.get(name).map(Arc::as_ref);
        record.with_context(|| format!("there is no keyspace `{name}`"))
    }

    /// The same for a shard.
    pub fn shard(&self, id: &ShardId) -> Result<(&KeyspaceRecord, &ShardRecord)> {
        let keyspace = self.keyspace(&id.keyspace)?;
        self.check_readable(&shard_key(&id.keyspace, &id.shard))?;
        let shard = self.shards.get(id);
        Ok((
            keyspace,
            shard.with_context(|| format!("there is no shard {id} with tablets of its own"))?,
        ))
    }

    fn check_readable(&self, key: &str) -> Result<(), Unreadable> {
        self.unreadable.get(key).cloned().map_or(Ok(()), Err)
    }

    /// Each record that cannot be read, with the name of its keyspace.
    pub fn faults(&self) -> impl Iterator<Item = (&str, &Unreadable)> {
        self.unreadable.iter().filter_map(|(key, fault)| Some((keyspace_of(key)?, fault)))
    }

    /// A record of this keyspace, or of the one whose tablets it shares, that cannot be read.
    pub fn fault_of(&self, keyspace: &str) -> Option<&Unreadable> {
        let owner = self.keyspaces.get(keyspace).and_then(|record| record.tablets_of.as_deref());
        let mut faults = self.faults();
        faults.find(|(name, _)| *name == keyspace || Some(*name) == owner).map(|(_, fault)| fault)
    }

    /// The shard whose tablets serve this one: itself, unless its keyspace shares another's.
    pub fn owner(&self, keyspace: &str, shard: &ShardName) -> ShardId {
        let owner = self.keyspaces.get(keyspace).and_then(|record| record.tablets_of.as_deref());
        ShardId { keyspace: owner.unwrap_or(keyspace).into(), shard: shard.clone() }
    }

    pub fn takes_xa(&self, id: &ShardId) -> bool {
        self.shards.get(id).is_some_and(|record| record.takes_xa)
    }

    /// The shards that take clients' writes and may have prepared branches.
    pub fn serving_xa(&self) -> impl Iterator<Item = &ShardId> {
        self.shards.keys().filter(|id| {
            let keyspace = self.keyspaces.get(&id.keyspace);
            self.takes_xa(id)
                && keyspace.is_some_and(|keyspace| keyspace.serves(&id.shard, TabletType::Primary))
        })
    }

    /// Whether a transaction could use two shards, or two keyspaces on one.
    pub fn has_several_shards(&self) -> bool {
        self.keyspaces.len() > 1 || self.shards.len() > 1
    }

    pub fn tagged(&self, tag: ShardTag) -> Option<&ShardId> {
        self.shards.keys().find(|id| ShardTag::of(id) == tag)
    }

    pub fn shard_of(&self, alias: &TabletAlias) -> Option<(&ShardId, &ShardRecord)> {
        self.shards.iter().find(|(_, shard)| shard.tablets.contains_key(alias))
    }

    /// `records` has every key, with its value if that has changed since this snapshot.
    pub(super) fn next<'a>(
        &self,
        records: impl Iterator<Item = (&'a str, Option<&'a [u8]>)>,
        decode_keyspace: impl Fn(&str, &[u8]) -> Result<Arc<KeyspaceRecord>, Unreadable>,
    ) -> Self {
        let mut next = Self::default();
        let mut shards = Vec::new();
        for (key, changed) in records {
            match key.split('/').collect::<Vec<_>>()[..] {
                [_, name, "keyspace"] => {
                    let decoded = changed.map(|value| decode_keyspace(key, value));
                    let record = next.choose(self, key, decoded, self.keyspaces.get(name));
                    next.keyspaces.extend(record.map(|record| (name.into(), record)));
                }
                [_, name, "shards", shard] => {
                    // Such a key is no record: a copy that an operator has made, say.
                    let Ok(shard) = shard.parse() else { continue };
                    let id = ShardId { keyspace: name.into(), shard };
                    let known = self.shards.get(&id).or(self.unlisted.get(&id));
                    let record =
                        next.choose(self, key, changed.map(|value| decode(key, value)), known);
                    shards.extend(record.map(|record| (id, record)));
                }
                _ => {}
            }
        }
        // A shard exists from the moment that its keyspace lists it.
        (next.shards, next.unlisted) = shards.into_iter().partition(|(id, _)| {
            next.keyspaces
                .get(&id.keyspace)
                .is_some_and(|record| record.shards.contains_key(&id.shard))
        });
        next
    }

    /// The value to use for a key, given what its new bytes decoded to and what was `known` before.
    fn choose<R: Clone>(
        &mut self,
        previous: &Self,
        key: &str,
        decoded: Option<Result<R, Unreadable>>,
        known: Option<&R>,
    ) -> Option<R> {
        let fault = match decoded {
            Some(Ok(record)) => return Some(record),
            Some(Err(fault)) => {
                tracing::error!(error = %fault, "cannot read a record; only its keyspace is affected");
                Some(fault)
            }
            None => previous.unreadable.get(key).cloned(),
        };
        let is_newer = matches!(fault, Some(Unreadable::Newer { .. }));
        self.unreadable.extend(fault.map(|fault| (key.into(), fault)));
        if is_newer { None } else { known.cloned() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::envelope::encode;

    const KEYS: [&str; 4] =
        ["cluster/a/keyspace", "cluster/a/shards/0", "cluster/b/keyspace", "cluster/b/shards/0"];

    fn change(snapshot: &Snapshot, key: &str, value: &[u8]) -> Snapshot {
        snapshot.next(KEYS.into_iter().map(|own| (own, (own == key).then_some(value))), decode)
    }

    #[test]
    fn a_record_that_cannot_be_read_affects_only_its_own_keyspace() {
        let shards = [("0".parse().unwrap(), Default::default())].into();
        let keyspace = encode(&KeyspaceRecord { shards, ..KeyspaceRecord::default() }).unwrap();
        let shard = encode(&ShardRecord::default()).unwrap();
        let values = [&keyspace, &shard, &keyspace, &shard].map(|value| Some(&value[..]));
        let whole = Snapshot::default().next(KEYS.into_iter().zip(values), decode);
        let [a, b] = ["a/0", "b/0"].map(|id| id.parse::<ShardId>().unwrap());

        for (key, good) in [(KEYS[0], &keyspace), (KEYS[1], &shard)] {
            let damaged = change(&whole, key, b"{");
            assert_eq!((&damaged.keyspaces, &damaged.shards), (&whole.keyspaces, &whole.shards));
            let newer = change(&whole, key, br#"{"format": 4}"#);
            assert!(!newer.shards.contains_key(&a));
            for broken in [damaged, newer] {
                let later = change(&broken, KEYS[3], &shard);
                assert!(later.shard(&a).unwrap_err().is::<Unreadable>() && later.shard(&b).is_ok());
                assert!(Arc::ptr_eq(&later.keyspaces["b"], &whole.keyspaces["b"]));
                assert_eq!(change(&later, key, good), whole);
            }
        }
    }
}
