//! What is stored about a reshard. It is part of its keyspace's record, so that it changes in the
//! same write as routing does.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::names::TabletType;
use super::records::{KeyspaceRecord, UnknownFields};
use crate::gtid::GtidSet;
use crate::routing::range::{KeyspaceId, ShardName};

pub const REVERSE: &str = "_reverse";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Workflow {
    pub id: u32,
    pub sources: Vec<ShardName>,
    pub targets: Vec<ShardName>,
    pub stage: Stage,
    /// The cells whose reads of a type go to the other side than the keyspace's `shards` say.
    pub exceptions: BTreeSet<(TabletType, String)>,
    pub last_switch: Option<Switch>,
    /// A gate that ignored these would lose or double their effects.
    #[serde(default, skip_serializing_if = "Provisions::is_empty")]
    pub provisions: Provisions,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// What a schema needs of a workflow beyond the copying of rows by their keys.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provisions {
    /// Whether the gates carry out cascades, so that the binlog has them.
    pub logs_cascades: bool,
    /// The whole tables whose cascades the gates cannot carry out. The other side's MySQL repeats them.
    pub replayed: BTreeSet<String>,
    pub keyless: BTreeSet<String>,
    pub has_triggers: bool,
    /// The events that are enabled on the side that takes the writes.
    pub events: BTreeMap<String, EventSite>,
    /// For each source, those of them that it has run.
    pub ran: BTreeMap<ShardName, BTreeSet<String>>,
    /// The kind and the name of each routine whose definer may be able to write past the fence.
    pub privileged: BTreeSet<(String, String)>,
    /// Whether a switch may have left those events and routines turned off there.
    pub is_unsettled: bool,
}

/// Which of several shards run an event.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventSite {
    /// The owner of this keyspace id.
    At(Vec<u8>),
    Everywhere,
    Nowhere,
}

impl Provisions {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a shard runs an event while it takes writes.
    pub fn runs(&self, shard: &ShardName, event: &str) -> bool {
        let site = self.events.get(event);
        site.is_some_and(|site| {
            self.ran.get(shard).map_or(site.includes(shard), |own| own.contains(event))
        })
    }

    /// The tables whose changes must be applied exactly once.
    pub fn snapshot_tables(&self) -> BTreeSet<String> {
        &self.keyless | &self.replayed
    }
}

impl EventSite {
    fn includes(&self, shard: &ShardName) -> bool {
        match self {
            Self::At(id) => shard.contains(&KeyspaceId::new(id)),
            Self::Everywhere => true,
            Self::Nowhere => shard.is_whole_range(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The targets are getting their schema.
    Creating,
    Running,
    /// The shards that take writes may be fenced. Only the controller that began this stage can
    /// go on to move writes; any other undoes it.
    Switching,
}

/// A move of primary traffic.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    pub number: u64,
    /// Of the shards that it moved to, when they had all writes and had taken none themselves.
    pub positions: Vec<(ShardName, GtidSet)>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl Workflow {
    pub fn shards(&self) -> impl Iterator<Item = &ShardName> {
        self.sources.iter().chain(&self.targets)
    }

    /// The shards that traffic leaves and those that it goes to.
    pub fn sides(&self, to_targets: bool) -> (&[ShardName], &[ShardName]) {
        if to_targets { (&self.sources, &self.targets) } else { (&self.targets, &self.sources) }
    }

    /// Names the flow of changes that has run since the last switch.
    pub fn flow(&self) -> String {
        format!("{:08x}/{}", self.id, self.last_switch.as_ref().map_or(0, |switch| switch.number))
    }
}

impl KeyspaceRecord {
    pub fn workflow_on(&self, shard: &ShardName) -> Option<(&String, &Workflow)> {
        self.workflows.iter().find(|(_, workflow)| workflow.shards().any(|own| own == shard))
    }

    /// If the gates carry out its cascades: the tables whose own they leave to MySQL all the same.
    pub fn unlogged_cascades(&self) -> Option<BTreeSet<String>> {
        let mut all = self.workflows.values().map(|own| &own.provisions);
        let replayed = all.clone().flat_map(|own| own.replayed.iter().cloned());
        (self.logs_cascades || all.any(|own| own.logs_cascades)).then(|| replayed.collect())
    }

    /// Whether its targets take the writes.
    pub fn is_switched(&self, workflow: &Workflow) -> bool {
        workflow.targets.iter().any(|shard| self.serves(shard, TabletType::Primary))
    }

    /// Whether the gates of a cell send this type of traffic to a shard.
    pub fn serves_in(&self, shard: &ShardName, kind: TabletType, cell: &str) -> bool {
        let is_exception = |(_, workflow): (_, &Workflow)| {
            workflow.exceptions.iter().any(|(own, place)| *own == kind && place == cell)
        };
        self.serves(shard, kind) != self.workflow_on(shard).is_some_and(is_exception)
    }

    /// The types of traffic that a shard serves in one cell at least.
    pub fn serves_anywhere(&self, shard: &ShardName) -> BTreeSet<TabletType> {
        let split = self.workflow_on(shard).into_iter().flat_map(|(_, own)| &own.exceptions);
        let whole = self.shards.get(shard).into_iter().flatten();
        whole.chain(split.map(|(kind, _)| kind)).copied().collect()
    }

    pub fn is_switching(&self, shard: &ShardName) -> bool {
        self.workflow_on(shard).is_some_and(|(_, own)| own.stage == Stage::Switching)
    }

    /// Fails while a workflow depends on the schema and the VSchema as they are.
    pub fn check_no_workflow(&self, what: &str) -> Result<(), String> {
        self.workflows.keys().next().map_or(Ok(()), |name| {
            Err(format!(
                "{what} is refused while workflow `{name}` reshards this keyspace; complete or cancel it first"
            ))
        })
    }
}
