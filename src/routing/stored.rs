//! A table of a keyspace, as a statement names it: by its own name, or by a view's.

use std::borrow::Cow;
use std::sync::Arc;

use super::constraints::{Constraints, Crossing, Effect, NamedTable};
use super::model::{Distribution, Model};
use super::planner::{Context, PlanError};
use super::schema::{Column, Schema, Table};
use super::shard_key::ShardKey;
use super::view::Shown;
use crate::sql::expr::same_name;
use crate::sql::outline::{Assignment, Change, Insert};
use crate::sql::text::{ObjectName, Text};
use crate::wire::error::Code;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Direct,
    ThroughView { has_check_option: bool },
}

#[derive(Debug, Clone)]
pub struct Stored<'a> {
    pub model: &'a Model,
    pub schema: &'a Schema,
    /// The table that stores the rows.
    pub name: &'a str,
    pub base: &'a Table,
    /// The columns and keys that the statement sees.
    pub table: Cow<'a, Table>,
    pub access: Access,
    /// `None` in a keyspace that has one shard.
    pub distribution: Option<Distribution>,
}

impl<'a> Stored<'a> {
    /// `None` for a temporary table, a system table, and a view unless it `may_be_written` and shows
    /// one table.
    pub fn find(
        object: &ObjectName,
        context: Context<'a>,
        may_be_written: bool,
    ) -> Result<Option<Self>, PlanError> {
        let database = object.database_or(context.database).unwrap_or_default();
        let Some(model) = context.catalog.get(database).filter(|_| !context.is_temporary(object))
        else {
            return Ok(None);
        };
        let missing = || {
            let words = format!("Table '{database}.{}' doesn't exist", object.name);
            PlanError::stale(model, &object.name, Code::NO_SUCH_TABLE.with(words))
        };
        let schema: &Schema = model.schema.as_deref().ok_or_else(missing)?;
        let (name, base, table, access) = if schema.find(&schema.views, &object.name).is_some() {
            // Its query, written out, would find a temporary table of that name instead.
            let is_hidden = |shown: &Shown<'_>| {
                context.temporary.iter().any(|own| own.is(database, shown.name))
            };
            let shown = (may_be_written || !context.temporary.is_empty())
                .then(|| Shown::by_view(schema, database, &object.name));
            let shown = shown.flatten().filter(|shown| may_be_written || is_hidden(shown));
            let Some(Shown { name, base, table, has_check_option }) = shown else {
                return Ok(None);
            };
            (name, base, Cow::Owned(table), Access::ThroughView { has_check_option })
        } else {
            let (name, base) = schema.named_table(&object.name).ok_or_else(missing)?;
            (name, base, Cow::Borrowed(base), Access::Direct)
        };
        if model.spread && model.lacks_weights(name) {
            let why = format!("the collations of `{name}` are not loaded yet");
            return Err(PlanError::stale(model, name, Code::GENERAL.with(why)));
        }
        let distribution = model.spread.then(|| model.distribution(name, base)).transpose();
        let distribution = distribution
            .map_err(|why| PlanError::stale(model, name, Code::NOT_SUPPORTED.with(why)))?;
        Ok(Some(Self { model, schema, name, base, table, access, distribution }))
    }

    /// The keys of its keyspace, and its own place among them.
    pub fn constraints(&self) -> (Constraints<'a>, NamedTable<'a>) {
        let keys = Constraints { model: self.model, schema: self.schema };
        (keys, NamedTable { name: self.name, table: self.base })
    }

    pub fn crossing(&self, effect: &Effect) -> Crossing {
        let (keys, table) = self.constraints();
        keys.crossing(table, effect)
    }

    /// What a statement that writes it does to its rows.
    pub fn effect(&self, text: &Text<'_>, change: &Change) -> Effect {
        match change {
            Change::None => Effect::default(),
            Change::Insert(insert) => self.effect_of_insert(text, insert),
            Change::Update(sets) => {
                Effect { sets: Some(self.set_by(text, sets)), ..Effect::default() }
            }
            Change::Delete(_) => Effect { deletes: true, ..Effect::default() },
        }
    }

    pub fn effect_of_insert(&self, text: &Text<'_>, insert: &Insert) -> Effect {
        let sets =
            (!insert.on_duplicate.is_empty()).then(|| self.set_by(text, &insert.on_duplicate));
        Effect { inserts: true, deletes: insert.replace, sets, ignores: insert.ignore }
    }

    /// The stored columns that these may change.
    fn set_by(&self, text: &Text<'_>, assignments: &[Assignment]) -> Vec<String> {
        let is_change = |set: &&Assignment| set.is_change(text);
        let columns = assignments
            .iter()
            .filter(is_change)
            .filter_map(|set| self.table.column(&set.column.name));
        columns.map(|column| column.stored_name().into()).collect()
    }

    pub fn key(&self) -> Option<&Arc<ShardKey>> {
        match &self.distribution {
            Some(Distribution::Keyed(key)) => Some(key),
            _ => None,
        }
    }

    /// Whether this column alone places a row.
    pub fn is_key(&self, column: &Column) -> bool {
        self.key().is_some_and(|key| key.is_column(column.stored_name()))
    }

    /// Which part of the shard key it is.
    pub fn key_part(&self, column: &Column) -> Option<usize> {
        self.key()?.position(column.stored_name())
    }

    pub fn is_in_key(&self, column: &Column) -> bool {
        self.key_part(column).is_some()
    }

    pub fn is_reference(&self) -> bool {
        self.distribution == Some(Distribution::Reference)
    }

    /// The stored column for which the gate makes ids.
    pub fn id_column(&self) -> Option<&'a Column> {
        self.model.id_column(self.name, self.base)
    }

    pub fn is_id(&self, column: &Column) -> bool {
        self.id_column().is_some_and(|id| same_name(&id.name, column.stored_name()))
    }

    /// Whether rows with equal keys here and there lie on one shard.
    pub fn lies_with(&self, other: &Stored<'_>) -> bool {
        self.model.name == other.model.name
            && self.key().zip(other.key()).is_some_and(|(ours, theirs)| ours.colocated_with(theirs))
    }

    /// Whether foreign keys lead from it back to it, so that a change of one row can hinder or undo
    /// that of another.
    pub fn refers_to_itself(&self) -> bool {
        let mut reached = vec![self.name];
        let mut next = 0;
        while let Some(table) = reached.get(next).map(|name| self.schema.table(name)) {
            next += 1;
            for foreign in table.iter().flat_map(|table| table.foreign_keys.values()) {
                if foreign.parent == self.name {
                    return true;
                } else if !reached.contains(&foreign.parent.as_str()) {
                    reached.push(&foreign.parent);
                }
            }
        }
        false
    }
}
