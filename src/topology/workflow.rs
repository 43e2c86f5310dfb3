//! What is stored about a workflow. It is part of the record of its target's keyspace, so that it
//! changes in the same write as routing does.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Snapshot;
use super::names::TabletType;
use super::records::{KeyspaceRecord, UnknownFields};
use super::table_work::{Side, TableWork};
use crate::gtid::GtidSet;
use crate::routing::range::{KeyspaceId, ShardName};

pub const REVERSE: &str = "_reverse";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Reshard,
    MoveTables,
    Rekey,
    Migration,
}

impl Kind {
    pub fn command(self) -> &'static str {
        match self {
            Self::Reshard => "reshard",
            Self::MoveTables => "move-tables",
            Self::Rekey => "rekey",
            Self::Migration => "migration",
        }
    }
}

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
    /// `None` in a reshard, which moves all tables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tables: Option<TableWork>,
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
    /// Whether a switch may have left those events and routines turned off there, or tables fenced on
    /// the side that it has left.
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
    /// A switch of tables has been committed or given up. They are held until the live side has its names.
    Opening,
    /// Routing is final, and the standby is being cleared away.
    Ending,
}

impl Stage {
    /// Ends a switch of tables as it stands. `holds` counts the switches: it changes the record even if
    /// the hold's own write is still on its way, so that gates take no late hold for this one.
    pub fn conclude(&mut self, holds: &mut u32) {
        *holds += u32::from(!matches!(self, Self::Switching | Self::Opening));
        *self = Self::Opening;
    }
}

/// A move of primary traffic.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    pub number: u64,
    /// Of the shards that it moved to, when they had all writes and had taken none themselves.
    pub positions: Vec<(ShardName, GtidSet)>,
    /// For tables: the number of its hold, and where the shards that it moved from were fenced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fenced: Option<(u32, Vec<GtidSet>)>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl Workflow {
    pub fn new(id: u32, sources: Vec<ShardName>, targets: Vec<ShardName>) -> Self {
        Self {
            id,
            sources,
            targets,
            stage: Stage::Creating,
            exceptions: BTreeSet::new(),
            last_switch: None,
            provisions: Provisions::default(),
            tables: None,
            unknown: UnknownFields::new(),
        }
    }

    pub fn kind(&self) -> Kind {
        self.tables.as_ref().map_or(Kind::Reshard, |work| work.kind)
    }

    /// The shards whose whole traffic it moves.
    pub fn shards(&self) -> impl Iterator<Item = &ShardName> {
        self.sources.iter().chain(&self.targets).filter(|_| self.tables.is_none())
    }

    pub fn shards_of(&self, side: Side) -> &[ShardName] {
        if side == Side::Old { &self.sources } else { &self.targets }
    }

    /// Whether a shard of one side gets rows from this one of the other.
    pub fn feeds(&self, source: &ShardName, target: &ShardName) -> bool {
        match &self.tables {
            Some(work) if work.is_instant() => false,
            Some(work) if work.kind != Kind::Migration => true,
            _ => source.overlaps(target),
        }
    }

    /// Whether gates hold the statements on its tables.
    pub fn holds_tables(&self) -> bool {
        self.tables.is_some() && matches!(self.stage, Stage::Switching | Stage::Opening)
    }

    /// What gates report when they have drained for the last switch of its tables.
    pub fn table_hold(&self) -> u64 {
        u64::from(self.id) << 32 | u64::from(self.tables.as_ref().map_or(0, |work| work.holds))
    }

    /// The side of its tables that the gates of a cell send this type of traffic to.
    pub fn side_for(&self, tablet_type: TabletType, cell: &str) -> Side {
        let is_moved = self.tables.as_ref().is_some_and(|work| work.on_new.contains(&tablet_type));
        let is_exception = self.exceptions.contains(&(tablet_type, cell.into()));
        if is_moved != is_exception { Side::New } else { Side::Old }
    }

    /// Whether it is a migration that has done its work, and so is in nobody's way.
    pub fn is_spent(&self) -> bool {
        self.tables.as_ref().is_some_and(|work| {
            work.kind == Kind::Migration
                && (self.stage == Stage::Ending
                    || (work.live() == Side::New && self.stage == Stage::Running))
        })
    }

    /// Why something must wait for it.
    pub fn refusal(&self, name: &str, what: &str) -> String {
        match self.kind() {
            Kind::Reshard => format!(
                "{what} is refused while workflow `{name}` reshards this keyspace; complete or cancel it first"
            ),
            Kind::Migration => format!(
                "{what} is refused while migration {name} runs; see SHOW VITESS_MIGRATIONS, and complete or cancel it first"
            ),
            kind => format!(
                "{what} is refused during workflow `{name}` of `{}`; complete or cancel it first",
                kind.command()
            ),
        }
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
        let reshards = self.workflows.values().filter(|own| own.tables.is_none());
        let mut all = reshards.map(|own| &own.provisions);
        let replayed = all.clone().flat_map(|own| own.replayed.iter().cloned());
        (self.logs_cascades || all.any(|own| own.logs_cascades)).then(|| replayed.collect())
    }

    /// Whether its targets take the writes.
    pub fn is_switched(&self, workflow: &Workflow) -> bool {
        self.is_on_targets(workflow, TabletType::Primary)
    }

    /// Whether its targets serve this type of traffic, but for the cells that are exceptions.
    pub fn is_on_targets(&self, workflow: &Workflow, tablet_type: TabletType) -> bool {
        match &workflow.tables {
            Some(work) => work.on_new.contains(&tablet_type),
            None => workflow.targets.iter().any(|shard| self.serves(shard, tablet_type)),
        }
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

    /// Fails while a reshard depends on the whole schema and VSchema as they are.
    pub fn check_no_reshard(&self, what: &str) -> Result<(), String> {
        let found = self.workflows.iter().find(|(_, own)| own.tables.is_none());
        found.map_or(Ok(()), |(name, own)| Err(own.refusal(name, what)))
    }
}

impl Snapshot {
    /// Each workflow that moves tables, with its name.
    pub fn table_workflows(&self) -> impl Iterator<Item = (&String, &Workflow, &TableWork)> {
        let all = self.keyspaces.values().flat_map(|record| &record.workflows);
        all.filter_map(|(name, own)| Some((name, own, own.tables.as_ref()?)))
    }

    /// Fails while a reshard runs in the keyspace, or a workflow on some of its tables that `is_concerned`.
    pub fn check_no_workflow(
        &self,
        keyspace: &str,
        what: &str,
        is_concerned: impl Fn(&TableWork) -> bool,
    ) -> Result<(), String> {
        self.keyspaces.get(keyspace).map_or(Ok(()), |record| record.check_no_reshard(what))?;
        let found = self.table_workflows().find(|(_, own, work)| {
            work.involves(keyspace) && !own.is_spent() && is_concerned(work)
        });
        found.map_or(Ok(()), |(name, own, _)| Err(own.refusal(name, what)))
    }
}
