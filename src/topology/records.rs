//! What is stored about the cluster. Things that must change together share a record.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::names::{Address, Durability, Epoch, TabletAlias, TabletType};
use crate::routing::range::{ShardMap, ShardName};
use crate::routing::vschema::VSchema;

pub trait Record: Serialize + DeserializeOwned + Clone + PartialEq {
    /// Raised when old programs would misread the record. Every older format stays readable.
    const FORMAT: u32 = 1;
}

impl Record for KeyspaceRecord {}
impl Record for ShardRecord {}
impl Record for Counter {}
impl Record for Held {}

pub const CLUSTER: &str = "cluster/";
pub const HELD: &str = "held";

pub fn keyspace_key(keyspace: &str) -> String {
    format!("{CLUSTER}{keyspace}/keyspace")
}

pub fn shard_key(keyspace: &str, shard: &ShardName) -> String {
    format!("{CLUSTER}{keyspace}/shards/{shard}")
}

pub fn counter_key(keyspace: &str, counter: u64) -> String {
    format!("counters/{keyspace}/{counter}")
}

/// All that routing depends on, so that it changes in one write.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyspaceRecord {
    pub durability: Durability,
    /// The collation of the database when the controller creates it.
    pub collation: String,
    /// The unsharded keyspace whose tablets this one shares.
    pub tablets_of: Option<String>,
    /// Each shard, with the types of traffic that it serves.
    pub shards: BTreeMap<ShardName, BTreeSet<TabletType>>,
    pub vschema: VSchema,
    /// The VSchema entries that `CREATE TABLE` made. They go when their table goes.
    pub automatic_tables: BTreeSet<String>,
    /// The number of each table's id counter. A table that is made anew gets a new one.
    pub counters: BTreeMap<String, u64>,
    pub last_counter: u64,
}

impl KeyspaceRecord {
    /// The shards that serve this type of traffic.
    pub fn serving(&self, kind: TabletType) -> Result<ShardMap, String> {
        ShardMap::new(
            self.shards
                .iter()
                .filter(|(_, kinds)| kinds.contains(&kind))
                .map(|(name, _)| name.clone())
                .collect(),
        )
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardRecord {
    pub primary: Option<TabletAlias>,
    pub epoch: Epoch,
    /// RFC 3339, for people to read. The epoch is what orders primaries.
    pub primary_since: Option<String>,
    /// Gates hold the shard's requests while this is set.
    #[serde(default)]
    pub reparenting: bool,
    /// In seconds since 1970.
    pub recovery_paused_until: Option<u64>,
    pub tablets: BTreeMap<TabletAlias, TabletRecord>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TabletRecord {
    pub address: Address,
    /// What the tablet is while it is not the primary.
    #[serde(rename = "type")]
    pub kind: TabletType,
}

impl ShardRecord {
    pub fn type_of(&self, alias: &TabletAlias) -> TabletType {
        match self.tablets.get(alias) {
            _ if self.primary.as_ref() == Some(alias) => TabletType::Primary,
            Some(tablet) => tablet.kind,
            None => TabletType::Drained,
        }
    }

    /// Whether this tablet's acknowledgement makes a write durable.
    pub fn acknowledges(&self, alias: &TabletAlias, durability: Durability) -> bool {
        self.type_of(alias) == TabletType::Replica
            && match durability {
                Durability::None => false,
                Durability::SemiSync => true,
                Durability::CrossCell => {
                    self.primary.as_ref().is_some_and(|primary| primary.cell != alias.cell)
                }
            }
    }

    /// Whether the primary could commit anything under this durability.
    pub fn can_meet(&self, durability: Durability) -> bool {
        durability == Durability::None
            || self.tablets.keys().any(|alias| self.acknowledges(alias, durability))
    }
}

/// The lowest AUTO_INCREMENT id that no gate has reserved. It only rises.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counter {
    pub next: u128,
}

/// All that the topology has ever held, so that the config file never brings back what was removed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub names: BTreeSet<String>,
}
