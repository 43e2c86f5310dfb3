//! Reads what advice rests on: a keyspace's objects, the statements that it gets, and samples of its rows.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Error, Result};

use super::subjects::{Subject, What, subjects};
use crate::binlog::{Row, Table};
use crate::catalog::workload::Workload;
use crate::routing::constraints::Enforced;
use crate::routing::model::{Catalog, Model};
use crate::routing::planner::{self, Context as Session};
use crate::routing::program_writes;
use crate::routing::range::ShardName;
use crate::routing::vschema::VSchema;
use crate::sql::lexer::Dialect;
use crate::sql::split::Lexed;
use crate::sql::{quote, stand_ins};
use crate::vstream::source::Source;
use crate::workflow::inventory::Inventory;
use crate::workflow::{SOURCE_TYPES, WorkflowContext};

/// A sample has about so many rows, of each shard's first million.
const SAMPLE_ROWS: u64 = 5000;
const SCANNED_ROWS: u64 = 1_000_000;
/// One of fewer rows says nothing.
const LEAST_SAMPLE: usize = 100;
const MAX_STATEMENTS: usize = 2000;

pub struct Survey {
    /// As it is now, with a stand-in for each collation whose weights are not loaded.
    pub model: Model,
    pub catalog: Catalog,
    /// Those that take the writes.
    pub shards: Vec<ShardName>,
    pub inventory: Inventory,
    pub subjects: Vec<Subject>,
    /// How many of the statements write each table.
    pub writes: BTreeMap<String, u64>,
    /// How many shapes of statement could not be judged.
    pub unread: usize,
    /// By table and column: the share of its commonest value.
    pub commonest: BTreeMap<(String, String), f64>,
}

/// Adds what a tablet's digests have. Returns how many of them are cut short.
async fn read_digests(server: &mut Source, keyspace: &str, workload: &Workload) -> Result<usize> {
    let sql = format!(
        "SELECT query_sample_text, count_star - sum_errors FROM performance_schema.events_statements_summary_by_digest \
         WHERE schema_name = {} AND count_star > sum_errors",
        quote::text(keyspace)
    );
    let mut cut = 0;
    for [sample, count] in server.texts(sql).await? {
        let Ok(lexed) = Lexed::new(sample.as_str(), Dialect::default()) else { continue };
        match sample.ends_with("...") {
            true => cut += usize::from(stand_ins::may_use_rows(&lexed.text())),
            false => workload.count(keyspace, &lexed.text(), count.parse().unwrap_or(1)),
        }
    }
    Ok(cut)
}

impl Survey {
    /// Of the objects on these shards, or on all that take writes.
    pub async fn read(context: &WorkflowContext, only: Option<&[ShardName]>) -> Result<Self> {
        Self::read_with(context, only, true).await
    }

    /// The same, with no statements.
    pub async fn of_objects(context: &WorkflowContext) -> Result<Self> {
        Self::read_with(context, None, false).await
    }

    async fn read_with(
        context: &WorkflowContext,
        only: Option<&[ShardName]>,
        has_statements: bool,
    ) -> Result<Self> {
        let (directory, keyspace, shards) =
            (&context.engine.directory, &context.keyspace, context.serving()?);
        directory.refresh(keyspace).await?;
        let inventory = Inventory::read(context, only.unwrap_or(&shards)).await?;
        let (digests, mut unread) = (Workload::default(), 0);
        // Several shards see the gate's statements, and not the application's.
        if let ([shard], true) = (shards.as_slice(), has_statements) {
            for tablet in context.shard(shard)?.tablets().iter().filter(|own| own.verdict.is_ok()) {
                let read = async {
                    read_digests(
                        &mut Source::connect(&context.engine, &tablet.pool).await?,
                        keyspace,
                        &digests,
                    )
                    .await
                };
                // A watch-only gate's account need not have the right.
                unread += read.await.unwrap_or(0);
            }
        }
        let mut seen =
            if has_statements { directory.workload.with(digests, keyspace) } else { Vec::new() };
        unread += seen.split_off(seen.len().min(MAX_STATEMENTS)).len();
        let (catalog, mut model) = (directory.view().catalog.clone(), directory.model(keyspace)?);
        (model.spread, model.unlogged) = (shards.len() > 1, None);
        let schema = Arc::make_mut(model.schema.as_mut().context("its schema cannot be read")?);
        for column in schema.tables.values().flat_map(|table| &table.columns) {
            schema.weights.extend(
                column
                    .collation
                    .clone()
                    .filter(|own| !schema.weights.contains_key(own))
                    .map(|own| (own, Arc::default())),
            );
        }
        let keys = super::keys_of(&model)?;
        let (mut subjects, mut writes) = (subjects(keys, &inventory, seen), BTreeMap::new());
        let mut unplaced = catalog.clone();
        unplaced.insert(model.name.clone(), Model { spread: false, ..model.clone() });
        subjects.retain(|subject| {
            let What::Statement(lexed, count) = &subject.what else { return true };
            let (text, session) = (lexed.text(), Session::new(&unplaced, keyspace));
            // Those that name a table which is gone, or a temporary one, say nothing.
            let Some(written) = program_writes::of_statement(&text, session) else { return false };
            written.into_iter().for_each(|write| *writes.entry(write.table).or_default() += count);
            planner::plan(&text, session).is_ok_and(|plan| {
                plan.keyspace.as_deref() == Some(keyspace) && !plan.reads_metadata
            })
        });
        Ok(Self {
            model,
            catalog,
            shards,
            inventory,
            subjects,
            writes,
            unread,
            commonest: BTreeMap::new(),
        })
    }

    /// The model on several shards under a VSchema. A first split enforces all keys.
    pub fn coming(&self, vschema: VSchema) -> Model {
        if self.model.spread && *self.model.vschema == vschema {
            return self.model.clone();
        }
        let all = || vschema.tables.keys().cloned().collect();
        let enforced = Arc::new(Enforced { unique: all(), foreign: all(), lookup: all() });
        Model {
            enforced,
            ..Model::new(self.model.name.clone(), Arc::new(vschema), self.model.schema.clone())
        }
    }

    pub fn rows(&self, table: &str) -> u64 {
        self.inventory.tables.get(table).map_or(0, |facts| facts.rows)
    }

    pub fn commonest(&self, table: &str, column: &str) -> f64 {
        self.commonest.get(&(table.into(), column.into())).copied().unwrap_or(0.0)
    }
}

/// Reads samples, from a replica of each shard if it has one.
pub struct Sampler<'a> {
    keyspace: &'a str,
    servers: Vec<Source>,
}

impl<'a> Sampler<'a> {
    pub async fn connect(context: &'a WorkflowContext, shards: &[ShardName]) -> Result<Self> {
        let mut servers = Vec::new();
        for shard in shards {
            let pool = context.picker(shard, &SOURCE_TYPES).best()?.map_err(Error::msg)?;
            servers.push(Source::connect(&context.engine, &pool).await?);
        }
        Ok(Self { keyspace: &context.keyspace, servers })
    }

    /// These columns of some of a table's `rows`, and their description.
    pub async fn sample(
        &mut self,
        name: &str,
        columns: &[&str],
        rows: u64,
    ) -> Result<(Arc<Table>, Vec<Row>)> {
        let (shards, mut sample) = (self.servers.len() as u64, Vec::new());
        let first = self.servers.first_mut().context("there is no shard")?;
        let mut definition = first.any_definition(self.keyspace, name).await?;
        let table = Arc::make_mut(&mut definition.table);
        table.columns = columns
            .iter()
            .filter_map(|own| table.columns.get(table.column(own)?).cloned())
            .collect();
        let chance = SAMPLE_ROWS as f64 / rows.clamp(1, SCANNED_ROWS * shards) as f64;
        // An index would give the lowest values first.
        let sql = format!(
            "{} USE INDEX () WHERE RAND(1) < {chance} LIMIT {}",
            definition.select_all(),
            SAMPLE_ROWS.div_ceil(shards)
        );
        for server in &mut self.servers {
            server.scan(&definition, &sql, |row| sample.push(row)).await?;
        }
        Ok((definition.table, sample))
    }
}

/// The share of the commonest of these values. `None` if they are too few.
pub fn top_share<T: std::hash::Hash + Eq>(values: impl ExactSizeIterator<Item = T>) -> Option<f64> {
    let (all, mut counts) = (values.len(), HashMap::<T, usize>::new());
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts.into_values().max().filter(|_| all >= LEAST_SAMPLE).map(|most| most as f64 / all as f64)
}
