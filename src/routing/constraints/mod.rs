//! The unique and foreign keys that no shard can check alone, and the writes that they concern.

mod foreign;
mod unique;
mod unique_key;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use self::foreign::{Link, cascade_fires_trigger};
pub use self::unique_key::UniqueKey;
use super::model::Model;
use super::program::{Source, SourceKind};
use super::schema::{Column, Schema, Table};
use super::site::Site;
use crate::sql::ddl::trigger::Event;
use crate::sql::expr::same_name;

/// The tables whose keys of each kind the gates enforce across shards. MySQL has the others' to itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Enforced {
    pub unique: BTreeSet<String>,
    pub foreign: BTreeSet<String>,
    /// Those for whose lookup vindexes every write makes entries.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub lookup: BTreeSet<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Unique,
    Foreign,
    Lookup,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Unique, Self::Foreign, Self::Lookup];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unique => "unique",
            Self::Foreign => "foreign",
            Self::Lookup => "lookup",
        }
    }
}

impl Enforced {
    pub fn is_empty(&self) -> bool {
        Kind::ALL.iter().all(|kind| self.tables(*kind).is_empty())
    }

    pub fn tables(&self, kind: Kind) -> &BTreeSet<String> {
        match kind {
            Kind::Unique => &self.unique,
            Kind::Foreign => &self.foreign,
            Kind::Lookup => &self.lookup,
        }
    }

    pub fn tables_mut(&mut self, kind: Kind) -> &mut BTreeSet<String> {
        match kind {
            Kind::Unique => &mut self.unique,
            Kind::Foreign => &mut self.foreign,
            Kind::Lookup => &mut self.lookup,
        }
    }
}

/// The kinds of key that the gate must enforce for a write.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Crossing {
    /// A unique key, or a lookup.
    pub unique: bool,
    /// Unless the session has their checks off.
    pub foreign: bool,
    /// Whether that is for a whole or a reference table.
    pub is_unsharded: bool,
}

impl Crossing {
    pub fn any(self) -> bool {
        self.unique || self.foreign
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            unique: self.unique || other.unique,
            foreign: self.foreign || other.foreign,
            is_unsharded: self.is_unsharded || other.is_unsharded,
        }
    }
}

/// What a statement does to the rows of one table.
#[derive(Debug, Clone, Default)]
pub struct Effect {
    pub inserts: bool,
    pub deletes: bool,
    /// If it updates rows: the stored columns that it sets.
    pub sets: Option<Vec<String>>,
    /// Whether it is an INSERT IGNORE.
    pub ignores: bool,
}

impl Effect {
    /// An insert, a delete, and an update of every column.
    pub fn each(table: NamedTable<'_>) -> [Self; 3] {
        let all = table.table.columns.iter().map(|column| column.name.clone());
        [
            Self { inserts: true, ..Self::default() },
            Self { deletes: true, ..Self::default() },
            Self { sets: Some(all.collect()), ..Self::default() },
        ]
    }

    /// The triggers that it may fire.
    pub fn fired<'a>(&self, table: NamedTable<'a>) -> Vec<&'a Source> {
        let fires = |source: &&Source| match source.kind {
            SourceKind::Trigger(Event::Insert) => self.inserts,
            SourceKind::Trigger(Event::Update) => self.sets.is_some(),
            _ => self.deletes,
        };
        table.table.triggers.sources.iter().map(|own| &**own).filter(fires).collect()
    }

    pub fn set_columns(&self) -> Option<Vec<&str>> {
        Some(self.sets.as_ref()?.iter().map(String::as_str).collect())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct NamedTable<'a> {
    pub name: &'a str,
    pub table: &'a Table,
}

impl NamedTable<'_> {
    /// Whether an UPDATE that sets these columns may change this one. A part of an index that has no
    /// name is an expression.
    pub fn may_change(self, sets: &[&str], name: &str) -> bool {
        sets.iter().any(|set| same_name(set, name))
            || self.table.column(name).is_none_or(|column| self.table.changes_by_itself(column))
    }
}

fn distinct<'a>(columns: impl IntoIterator<Item = &'a Column>) -> Vec<&'a Column> {
    let mut kept: Vec<&Column> = Vec::new();
    for column in columns {
        kept.extend(Some(column).filter(|column| kept.iter().all(|own| own.name != column.name)));
    }
    kept
}

#[derive(Debug, Clone, Copy)]
pub struct Constraints<'a> {
    pub model: &'a Model,
    pub schema: &'a Schema,
}

impl<'a> Constraints<'a> {
    pub fn of(model: &'a Model) -> Option<Self> {
        Some(Self { model, schema: model.schema.as_deref()? })
    }

    pub fn table(&self, name: &str) -> Option<NamedTable<'a>> {
        self.schema.named_table(name).map(|(name, table)| NamedTable { name, table })
    }

    /// The columns of its shard key, if it has one.
    fn shard_key(&self, table: NamedTable<'a>) -> Vec<&'a Column> {
        let names = self.model.vschema.key_columns(table.name);
        names.iter().filter_map(|name| table.table.column(name)).collect()
    }

    pub fn sets_shard_key(&self, table: NamedTable<'_>, sets: &[&str]) -> bool {
        let names = self.model.vschema.key_columns(table.name);
        names.iter().any(|key| sets.iter().any(|set| same_name(set, key)))
    }

    /// The columns that find a row on its shard, if the table has such.
    pub fn identity(&self, table: NamedTable<'a>) -> Option<Vec<&'a Column>> {
        Some(distinct(table.table.identity()?.into_iter().chain(self.shard_key(table))))
    }

    /// The columns whose values matter to a key, after those that find a row.
    pub fn watched(&self, table: NamedTable<'a>) -> Vec<&'a Column> {
        let identity = self.identity(table).into_iter().flatten();
        let tied = self.tied_columns(table).into_iter().filter_map(|name| table.table.column(name));
        distinct(
            identity.chain(tied).chain(self.global_columns(table)).chain(self.shard_key(table)),
        )
    }

    pub fn crossing(&self, table: NamedTable<'a>, effect: &Effect) -> Crossing {
        let unique = (effect.inserts && !self.global_columns(table).is_empty())
            || effect.set_columns().is_some_and(|sets| self.changes_global_key(table, &sets));
        let foreign = self.needs_gate(table, effect);
        Crossing { unique, foreign, is_unsharded: foreign && self.shard_key(table).is_empty() }
    }

    /// Whether its triggers may use other rows of its shard key.
    pub fn has_tied_triggers(&self, table: NamedTable<'_>) -> bool {
        Site::of(self.model, &self.schema.reach(table.table.triggers.clone())).is_err()
    }

    /// Whether the table has a key of this kind that spans shards, and that the gate can enforce.
    pub fn has_spanning(&self, kind: Kind, name: &str) -> bool {
        match kind {
            Kind::Unique => {
                self.table(name).is_some_and(|table| !self.enforceable_keys(table).is_empty())
            }
            Kind::Foreign => !self.spanning(name).is_empty(),
            Kind::Lookup => !self.model.vschema.lookups(name).is_empty(),
        }
    }

    /// Whether it has such a key that the gate leaves to each shard.
    pub fn has_unenforced(&self, name: &str) -> bool {
        let is_left = |kind| {
            self.has_spanning(kind, name) && !self.model.enforced.tables(kind).contains(name)
        };
        Kind::ALL.into_iter().any(is_left)
    }

    /// The table's keys that hold less than they say, or whose cascades cannot run.
    pub fn warnings(&self, name: &str) -> Vec<String> {
        [self.unique_warnings(name), self.foreign_warnings(name), self.lookup_warnings(name)]
            .concat()
    }
}
