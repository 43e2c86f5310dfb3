//! What is stored about a workflow that moves some tables, and not whole shards.
//!
//! Its tables exist twice. One side is live, under their own names in its keyspace's database. The other
//! is the standby: it has the same names in a database of its own, where clients cannot write.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::names::TabletType;
use super::records::UnknownFields;
use super::workflow::Kind;
use crate::routing::model::is_system_schema;
use crate::routing::vschema::VSchema;
use crate::sql::ddl::shown::ShownKey;

/// What starts the name of each database and table that a workflow makes for itself.
const HIDDEN: &str = "_shardgate_";

pub fn is_hidden(name: &str) -> bool {
    name.starts_with(HIDDEN)
}

/// Whether a database is MySQL's or the gate's own.
pub fn is_reserved(name: &str) -> bool {
    is_system_schema(name) || name == "_shardgate" || is_hidden(name)
}

fn digest(name: &str) -> u64 {
    XxHash64::oneshot(0, name.as_bytes())
}

/// Where a workflow tries its objects out.
pub fn rehearsal_database(workflow: u32) -> String {
    format!("{HIDDEN}{workflow:08x}_try")
}

/// What stands in a journal's row, in place of a keyspace, for a switch of tables that streams follow.
pub fn handover_key(keyspace: &str) -> String {
    format!("/tables/{:016x}", digest(keyspace))
}

/// The same for the notice that probes look for: rows lie on other shards than before.
pub fn rekey_key(keyspace: &str) -> String {
    format!("/rekey/{:016x}", digest(keyspace))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Old,
    New,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Old, Self::New];

    pub fn other(self) -> Self {
        if self == Self::Old { Self::New } else { Self::Old }
    }

    fn name(self) -> &'static str {
        if self == Self::Old { "old" } else { "new" }
    }

    pub fn standby_database(self, workflow: u32) -> String {
        format!("{HIDDEN}{workflow:08x}_{}", self.name())
    }

    /// A table's name in its keyspace's database while a switch keeps clients from it.
    pub fn fenced_name(self, table: &str) -> String {
        format!("{HIDDEN}{}_{:016x}", self.name(), digest(table))
    }
}

/// A table, view, routine, trigger or event, or a statement that changes one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Object {
    pub kind: String,
    pub name: String,
    /// The session that it was made in.
    pub settings: String,
    #[serde(with = "hex")]
    pub sql: Vec<u8>,
}

/// What a side has only while it is live.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fixtures {
    /// In the order in which they fire.
    pub triggers: Vec<Object>,
    /// The foreign keys between the workflow's tables and others.
    pub border_keys: Vec<ShownKey>,
}

impl Fixtures {
    pub fn is_empty(&self) -> bool {
        self.triggers.is_empty() && self.border_keys.is_empty()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableSide {
    pub keyspace: String,
    /// It has the entries of the workflow's tables alone.
    pub vschema: Arc<VSchema>,
    pub fixtures: Fixtures,
}

/// How a migration's new table differs from its old one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reshaping {
    /// The DDL that streams are told of.
    pub statement: String,
    pub old: Object,
    pub new: Object,
    /// The old and the new name of each column whose values carry over.
    pub columns: Vec<(String, String)>,
    /// The ALTER, if MySQL does it at once. Nothing is copied then.
    pub instant: Option<Object>,
    /// The database whose table of this name has values for the other columns, from before they were dropped.
    pub retained: Option<String>,
    /// The time that new columns' defaults take, in seconds since 1970.
    pub timestamp: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableWork {
    pub kind: Kind,
    pub names: BTreeSet<String>,
    /// The tables, views and routines whose statements a switch holds, in lower case.
    pub held: BTreeSet<String>,
    /// The tables whose cascades must reach the binlog.
    pub logged: BTreeSet<String>,
    pub old: TableSide,
    pub new: TableSide,
    /// The types of traffic that the new side serves.
    pub on_new: BTreeSet<TabletType>,
    /// How many switches have begun.
    pub holds: u32,
    /// The views, routines and events that a move makes in its target.
    pub programs: Vec<Object>,
    /// The names that a move leads to the live side.
    pub routes: Routes,
    pub reshaping: Option<Reshaping>,
    /// Whether its end drops the standby.
    pub drops_standby: bool,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl TableWork {
    pub fn side(&self, side: Side) -> &TableSide {
        if side == Side::Old { &self.old } else { &self.new }
    }

    /// The side that takes the writes.
    pub fn live(&self) -> Side {
        if self.on_new.contains(&TabletType::Primary) { Side::New } else { Side::Old }
    }

    pub fn involves(&self, keyspace: &str) -> bool {
        self.old.keyspace == keyspace || self.new.keyspace == keyspace
    }

    pub fn is_instant(&self) -> bool {
        self.reshaping.as_ref().is_some_and(|own| own.instant.is_some())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Routes {
    /// Tables and views.
    pub tables: BTreeSet<String>,
    /// In lower case.
    pub routines: BTreeSet<String>,
}

/// A move that is complete. Statements that look for these names in `from` go to the keyspace that has this.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MovedIn {
    pub from: String,
    /// Orders the moves of all keyspaces, since a table may move on, or back.
    pub sequence: u64,
    pub routes: Routes,
    /// Whether `from` has its names back. Those of an earlier move are still led on from there.
    pub is_dropped: bool,
}
