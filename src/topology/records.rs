//! What is stored about the cluster. Things that must change together share a record.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::names::{Address, Durability, Epoch, NewTables, TabletAlias, TabletType};
use super::table_work::MovedIn;
use super::workflow::Workflow;
use crate::gtid::GtidSet;
use crate::routing::constraints::Enforced;
use crate::routing::lookup::Index;
use crate::routing::range::{ShardMap, ShardName};
use crate::routing::vschema::VSchema;

/// The newest that this gate reads. It is raised when older gates must not ignore what a record has.
/// Every older format stays readable.
pub const FORMAT: u32 = 3;

pub trait Record: Serialize + DeserializeOwned + Clone + PartialEq {
    /// The oldest format that says all that it has.
    fn format(&self) -> u32 {
        1
    }
}

/// The fields of a later release, which a rewrite keeps.
pub type UnknownFields = serde_json::Map<String, serde_json::Value>;

impl<R: Record> Record for Arc<R> {
    fn format(&self) -> u32 {
        R::format(self)
    }
}

impl Record for KeyspaceRecord {
    fn format(&self) -> u32 {
        if !self.moved_in.is_empty() || self.workflows.values().any(|own| own.tables.is_some()) {
            return 3;
        }
        let is_plain = self.enforced_keys.is_empty()
            && !(self.vschema.has_later_types() || self.logs_cascades)
            && self.workflows.values().all(|own| own.provisions.is_empty());
        if is_plain { 1 } else { 2 }
    }
}

impl Record for ShardRecord {}
impl Record for Counter {}
impl Record for KnownNames {}

pub const CLUSTER: &str = "cluster/";
pub const KNOWN_NAMES: &str = "held";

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
    /// Whether someone else manages its servers, and the controller only follows.
    #[serde(default)]
    pub watch_only: bool,
    /// The collation of the database when the controller creates it.
    pub collation: String,
    /// The unsharded keyspace whose tablets this one shares.
    pub tablets_of: Option<String>,
    /// Each shard, with the types of traffic that it serves.
    pub shards: BTreeMap<ShardName, BTreeSet<TabletType>>,
    pub vschema: Arc<VSchema>,
    /// The VSchema entries that `CREATE TABLE` made. They go when their table goes.
    pub automatic_tables: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "NewTables::are_sharded")]
    pub new_tables: NewTables,
    /// A gate that ignored this would make duplicates and orphans.
    #[serde(default, skip_serializing_if = "Enforced::is_empty")]
    pub enforced_keys: Enforced,
    /// Whether the gates always carry out cascades, so that streams have them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub logs_cascades: bool,
    /// How far the entries of tables' lookup indexes are built. It is safe to lose.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub backfills: BTreeMap<String, Backfill>,
    /// The number of each table's id counter. A table that is made anew gets a new one.
    pub counters: BTreeMap<String, u64>,
    pub last_counter: u64,
    /// The shards whose traffic is being switched, each with the number of its hold.
    /// Gates drain the shards of one hold together.
    #[serde(default)]
    pub cutovers: BTreeMap<ShardName, u64>,
    #[serde(default)]
    pub workflows: BTreeMap<String, Workflow>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moved_in: Vec<MovedIn>,
    /// How often a workflow has moved primary traffic or has ended, or a lookup has been announced.
    #[serde(default)]
    pub switches: u64,
    /// What `switches` was before and after the last run of announcements.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub announcements: Option<(u64, u64)>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A number in it is new whenever the work must start again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backfill {
    /// Some gates may still write rows without entries.
    New(u32),
    Due(u32),
    /// The seeds of its lookup vindexes, which have all their entries.
    Complete(BTreeSet<u64>),
}

impl KeyspaceRecord {
    /// `switches`, less the announcements that have come since a workflow last raised it.
    pub fn last_move(&self) -> u64 {
        match self.announcements {
            Some((before, after)) if after == self.switches => before,
            _ => self.switches,
        }
    }

    /// Returns the announcement's number.
    pub fn count_announcement(&mut self) -> u64 {
        self.announcements = Some((self.last_move(), self.switches + 1));
        self.switches += 1;
        self.switches
    }

    pub fn has_all_entries(&self, index: &Index) -> bool {
        matches!(self.backfills.get(&index.table), Some(Backfill::Complete(seeds)) if seeds.contains(&index.seed))
    }

    /// Has the entries of these tables built again.
    pub fn rebuild_entries(&mut self, is_meant: impl Fn(&str) -> bool) {
        let Enforced { unique, lookup, .. } = &self.enforced_keys;
        for table in unique.union(lookup).filter(|table| is_meant(table)) {
            let is_new = lookup.contains(table)
                && matches!(self.backfills.get(table), None | Some(Backfill::New(_)));
            let stage = if is_new { Backfill::New } else { Backfill::Due };
            self.backfills.insert(table.clone(), stage(rand::random()));
        }
    }

    pub fn serves(&self, shard: &ShardName, tablet_type: TabletType) -> bool {
        self.shards.get(shard).is_some_and(|kinds| kinds.contains(&tablet_type))
    }

    /// The shards that serve this type of traffic to the gates of a cell.
    pub fn serving(&self, tablet_type: TabletType, cell: &str) -> Result<ShardMap, String> {
        let shards = self.shards.keys().filter(|shard| self.serves_in(shard, tablet_type, cell));
        ShardMap::new(shards.cloned().collect())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardRecord {
    pub primary: Option<TabletAlias>,
    pub epoch: Epoch,
    /// RFC 3339, for people to read.
    pub primary_since: Option<String>,
    /// While this is set, gates hold the shard's requests and report that they have drained.
    pub reparent_hold: Option<u64>,
    /// What the primary had when it was promoted. Every later primary must have it too.
    #[serde(default)]
    pub inherited: GtidSet,
    /// In seconds since 1970.
    pub recovery_paused_until: Option<u64>,
    pub tablets: BTreeMap<TabletAlias, TabletRecord>,
    /// Whether its servers are set up for atomic commits. The controller sets it again if it is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_xa: bool,
    /// The keyspace and the name of each event that its primary runs. A replica cannot tell.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub events: BTreeSet<(String, String)>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TabletRecord {
    pub address: Address,
    /// What the tablet is while it is not the primary.
    #[serde(rename = "type")]
    pub tablet_type: TabletType,
    #[serde(rename = "aside")]
    pub out_of_service: Option<OutOfService>,
    /// From when a failover leaves it out until it is in service again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_primary: Option<FormerPrimary>,
    /// What it alone had, when it was last rebuilt without being asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved: Option<SavedTransactions>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl TabletRecord {
    pub fn new(address: Address, tablet_type: TabletType) -> Self {
        let unknown = UnknownFields::new();
        Self {
            address,
            tablet_type,
            out_of_service: None,
            former_primary: None,
            saved: None,
            unknown,
        }
    }
}

/// How a tablet was replaced as the primary.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FormerPrimary {
    /// In milliseconds since 1970.
    pub replaced_at: u64,
    /// What was wrong with it, if it still answered.
    pub fault: Option<String>,
    /// Whether its successors are known to have every write that it acknowledged.
    pub is_lossless: bool,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedTransactions {
    pub gtids: GtidSet,
    /// In seconds since 1970.
    pub saved_at: u64,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// Why a tablet neither serves nor acknowledges, whatever its type.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutOfService {
    /// It was the primary and took no part in choosing the next, so it may have more than that has.
    Deposed,
    /// It has these transactions, which the primary lacks. Only a rebuild ends this, since a later
    /// transaction can get the same number.
    Quarantined(GtidSet),
    Cloning,
    Cloned,
    CloneFailed(String),
}

impl OutOfService {
    pub fn is_rebuild(&self) -> bool {
        matches!(self, Self::Cloning | Self::Cloned | Self::CloneFailed(_))
    }
}

impl std::fmt::Display for OutOfService {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Deposed => f.write_str("a former primary, not yet compared with the new one"),
            Self::Quarantined(errant) => write!(
                f,
                "quarantined: it has transactions that the primary lacks ({errant}); run `shardgate tablet rebuild`"
            ),
            Self::Cloning => f.write_str("being rebuilt"),
            Self::Cloned => f.write_str("rebuilt, and waiting for its mysqld to be started again"),
            Self::CloneFailed(reason) => {
                write!(f, "its rebuild failed ({reason}); run `shardgate tablet rebuild` again")
            }
        }
    }
}

impl ShardRecord {
    pub fn primary_at(&self) -> Option<(&TabletAlias, &Address)> {
        let alias = self.primary.as_ref()?;
        Some((alias, &self.tablets.get(alias)?.address))
    }

    pub fn type_of(&self, alias: &TabletAlias) -> TabletType {
        match self.tablets.get(alias) {
            _ if self.primary.as_ref() == Some(alias) => TabletType::Primary,
            Some(tablet) => tablet.tablet_type,
            None => TabletType::Drained,
        }
    }

    pub fn out_of_service(&self, alias: &TabletAlias) -> Option<&OutOfService> {
        self.tablets.get(alias)?.out_of_service.as_ref()
    }

    pub fn is_cloning(&self, alias: &TabletAlias) -> bool {
        self.out_of_service(alias) == Some(&OutOfService::Cloning)
    }

    pub fn set_out_of_service(
        &mut self,
        alias: &TabletAlias,
        out_of_service: Option<OutOfService>,
    ) {
        if let Some(tablet) = self.tablets.get_mut(alias) {
            if out_of_service.is_none() {
                tablet.former_primary = None;
            }
            tablet.out_of_service = out_of_service;
        }
    }

    /// Whether this tablet's acknowledgement makes a write durable.
    pub fn acknowledges(&self, alias: &TabletAlias, durability: Durability) -> bool {
        self.type_of(alias) == TabletType::Replica
            && self.out_of_service(alias).is_none()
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

/// A table's AUTO_INCREMENT ids. Its numbers only rise.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Counter {
    /// The lowest id that no gate has reserved.
    pub next: u128,
    /// No gate hands out an id below this, since a client may have given it explicitly.
    #[serde(default)]
    pub floor: u128,
    /// The keyspace's `switches` when `next` was last raised above the rows of all shards.
    #[serde(default)]
    pub switches: u64,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// All that the topology has ever held, so that the config file never brings back what was removed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownNames {
    pub names: BTreeSet<String>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}
