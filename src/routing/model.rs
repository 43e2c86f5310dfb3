//! A keyspace as the planner sees it: its VSchema joined with what MySQL says of its tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::constraints::Enforced;
use super::key::KeyColumn;
use super::range::KeyspaceId;
use super::schema::{Column, ColumnType, Schema, Table};
use super::shard_key::ShardKey;
use super::vindex::Vindex;
use super::vschema::{Layout, VSchema};
use crate::sql::ddl::Ddl;

pub const SYSTEM_SCHEMAS: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];

pub fn is_system_schema(name: &str) -> bool {
    SYSTEM_SCHEMAS.iter().any(|system| system.eq_ignore_ascii_case(name))
}

#[derive(Debug, Clone)]
pub struct Model {
    pub name: Arc<str>,
    /// Whether its rows are spread over several shards. If not, every statement passes through.
    pub spread: bool,
    pub vschema: Arc<VSchema>,
    /// The whole tables for which the gate has an id counter, as an older gate or `NEXT VALUE` makes.
    /// MySQL's own ids would run into the blocks that gates have taken from it.
    pub counted: Arc<BTreeSet<String>>,
    pub enforced: Arc<Enforced>,
    /// If the gate carries out cascades so that the binlog has them: the parents that it leaves to MySQL.
    pub unlogged: Option<Arc<BTreeSet<String>>>,
    /// Whether it stands for a keyspace of one shard; see [`Self::on_one_shard`].
    pub is_one_shard: bool,
    /// `None` until it has been read from a tablet.
    pub schema: Option<Arc<Schema>>,
    /// Changes exactly when one of the fields above does, and is never used twice in a process.
    /// It is 0 in a model that no view holds.
    pub generation: u64,
}

/// Every keyspace, by name.
pub type Catalog = BTreeMap<Arc<str>, Model>;

#[derive(Debug, Clone, PartialEq)]
pub enum Distribution {
    Reference,
    Pinned(KeyspaceId),
    Keyed(Arc<ShardKey>),
}

impl Model {
    /// One that has several shards, and no keys that the gate enforces.
    pub fn new(name: Arc<str>, vschema: Arc<VSchema>, schema: Option<Arc<Schema>>) -> Self {
        let (counted, enforced, unlogged) = Default::default();
        Self {
            name,
            spread: true,
            vschema,
            counted,
            enforced,
            unlogged,
            is_one_shard: false,
            schema,
            generation: 0,
        }
    }

    /// The model for writes while one shard takes them all. A statement that the gate must log the
    /// cascades of is planned as for whole tables, and every other passes through.
    pub fn on_one_shard(&self) -> Self {
        let Some(schema) = self.schema.as_deref().filter(|_| self.unlogged.is_some()) else {
            return Self { spread: false, generation: 0, ..self.clone() };
        };
        let makes_ids = |name: &str| {
            let column = schema.table(name).and_then(|table| self.numbered_column(name, table));
            column.is_some_and(|column| !column.auto_increment)
        };
        let vschema = self.vschema.all_whole(schema.tables.keys().map(String::as_str), makes_ids);
        let whole = Self::new(self.name.clone(), Arc::new(vschema), self.schema.clone());
        Self { unlogged: self.unlogged.clone(), is_one_shard: true, ..whole }
    }

    /// A catalog that has it alone.
    pub fn alone(&self) -> Catalog {
        [(self.name.clone(), self.clone())].into()
    }

    /// How a table's rows are spread, or why that is not known.
    pub fn distribution(&self, name: &str, table: &Table) -> Result<Distribution, String> {
        let mut distribution = self.unweighed_distribution(name, table)?;
        if let Distribution::Keyed(key) = &mut distribution {
            Arc::make_mut(key).parts.iter_mut().try_for_each(|part| self.weigh(part))?;
        }
        Ok(distribution)
    }

    /// Gives a column the weights that its vindex needs.
    pub(super) fn weigh(&self, part: &mut KeyColumn) -> Result<(), String> {
        if let (Vindex::CollationXxhash, ColumnType::Text { collation, .. }) =
            (part.vindex, &part.column.kind)
        {
            let known = self.schema.as_ref().and_then(|schema| schema.weights.get(collation));
            let missing = || format!("the weights of collation {collation} are not loaded yet");
            part.weights = Some(known.cloned().ok_or_else(missing)?);
        }
        Ok(())
    }

    /// The same for comparing two tables. It cannot place a text.
    pub fn unweighed_distribution(
        &self,
        name: &str,
        table: &Table,
    ) -> Result<Distribution, String> {
        let (columns, widths) = match self.vschema.layout(name) {
            Some(Layout::Reference) => return Ok(Distribution::Reference),
            Some(Layout::Pinned(id)) => return Ok(Distribution::Pinned(id)),
            Some(Layout::Keyed { columns, widths }) => (columns, widths),
            None => {
                return Err(format!(
                    "table `{name}` has no VSchema entry; add one with ALTER VSCHEMA or `shardgate vschema apply`"
                ));
            }
        };
        let exact_spelling = self.vschema.exact_spelling(name);
        let mut parts = Vec::new();
        for (column, vindex) in columns {
            let column = table
                .column(&column)
                .ok_or_else(|| format!("table `{name}` lacks its shard key `{column}`"))?;
            if !column.can_place_rows() {
                return Err(format!(
                    "column `{}` of `{name}` cannot be a shard key: {UNFIT_KEY}",
                    column.name
                ));
            }
            parts.push(KeyColumn { column: column.clone(), vindex, exact_spelling, weights: None });
        }
        Ok(Distribution::Keyed(Arc::new(ShardKey { parts, widths })))
    }

    /// The DDL with each table that exists spelled as MySQL has it, and so as the VSchema does.
    pub fn respell(&self, ddl: &Ddl) -> Ddl {
        let mut ddl = ddl.clone();
        for object in ddl.tables_mut() {
            let schema = self.schema.as_deref();
            if let Some((name, _)) = schema.and_then(|own| own.named_table(&object.name)) {
                object.name = name.into();
            }
        }
        ddl
    }

    /// Whether a table's keys need the weights of a collation that is not loaded.
    pub fn lacks_weights(&self, table: &str) -> bool {
        let Some(schema) = &self.schema else { return false };
        let found = schema.named_table(table);
        let needed = found.map(|(name, table)| weighed_collations(&self.vschema, name, table));
        needed.into_iter().flatten().any(|(_, collation)| !schema.weights.contains_key(collation))
    }

    /// The column for which the gate makes ids. A whole table's are MySQL's own, unless it is told to.
    pub fn id_column<'a>(&self, name: &str, table: &'a Table) -> Option<&'a Column> {
        let is_declared =
            self.vschema.tables.get(name).is_some_and(|spec| spec.auto_increment.is_some());
        let is_ours =
            self.vschema.home(name).is_none() || is_declared || self.counted.contains(name);
        self.numbered_column(name, table).filter(|_| is_ours)
    }

    /// The column that gets ids, whoever makes them.
    pub fn numbered_column<'a>(&self, name: &str, table: &'a Table) -> Option<&'a Column> {
        let declared = self.vschema.tables.get(name).and_then(|spec| spec.auto_increment.as_ref());
        declared
            .and_then(|auto| table.column(&auto.column))
            .or(table.columns.iter().find(|column| column.auto_increment))
    }

    /// Whether rows that are not on every shard can refer to this table's, directly or through
    /// reference tables.
    pub fn has_spread_children(&self, parent: &str) -> bool {
        let Some(schema) = &self.schema else { return false };
        let mut parents = vec![parent];
        let mut next = 0;
        while let Some(&parent) = parents.get(next) {
            next += 1;
            for (name, _) in schema.children(parent) {
                if self.vschema.layout(name) != Some(Layout::Reference) {
                    return true;
                } else if !parents.contains(&name) {
                    parents.push(name);
                }
            }
        }
        false
    }

    /// Why the gate cannot route by a table's shard key, if so.
    pub fn warning(&self, name: &str) -> Option<String> {
        let table = self.schema.as_ref()?.tables.get(name)?;
        let Ok(Distribution::Keyed(key)) = self.unweighed_distribution(name, table) else {
            return None;
        };
        let part = key.parts.iter().find(|part| part.may_part_equals())?;
        Some(format!(
            "vindex `{}` places `{name}`.`{}` by its bytes, so equal keys can lie on different shards and \
             reads scatter; use collation_xxhash, or set the vindex parameter exact_spelling",
            part.vindex.name(),
            part.column.name
        ))
    }
}

/// The character sets and collations by whose weights a table's rows, or their entries, are placed.
pub fn weighed_collations<'a>(
    vschema: &VSchema,
    name: &str,
    table: &'a Table,
) -> Vec<(&'a str, &'a str)> {
    let Some(Layout::Keyed { columns, .. }) = vschema.layout(name) else { return Vec::new() };
    let placing = columns.iter().filter(|(_, vindex)| *vindex == Vindex::CollationXxhash);
    let unique = table.unique_keys.values().flatten().map(|part| part.column.as_str());
    let looked_up = vschema.lookups(name).into_iter().map(|lookup| lookup.column);
    let collation = |name: &str| match &table.column(name)?.kind {
        ColumnType::Text { charset, collation, .. } => Some((charset.as_str(), collation.as_str())),
        _ => None,
    };
    placing
        .map(|(name, _)| name.as_str())
        .chain(unique)
        .chain(looked_up)
        .filter_map(collation)
        .collect()
}

const UNFIT_KEY: &str = "FLOAT, DOUBLE, BIT, SET, JSON, spatial, generated and ON UPDATE columns do not place a row reliably";
