//! One table as a workflow moves it: its definition on both sides, and where each of its rows belongs.

use std::sync::Arc;

use anyhow::{Error, Result};

use super::WorkflowContext;
use super::column_map::ColumnMap;
use super::replicator_set::Course;
use crate::binlog::{Change, Definition, Row, Table};
use crate::routing::constraints::Constraints;
use crate::routing::model::{Distribution, Model};
use crate::routing::range::{KeyspaceId, ShardName};
use crate::topology::table_work::Side;
use crate::topology::workflow::Kind;
use crate::vstream::placer::{Placer, RemoteEvaluator, distribution};
use crate::vstream::source::Source;

#[derive(Debug, Clone)]
pub enum Home {
    Everywhere,
    At(KeyspaceId),
    /// The vindex does not take its key.
    Nowhere,
}

impl Home {
    pub fn is_on(&self, shard: &ShardName) -> bool {
        match self {
            Self::Everywhere => true,
            Self::At(id) => shard.contains(id),
            Self::Nowhere => false,
        }
    }
}

/// Where a row belongs on the side that is read, and on the side that is written.
#[derive(Debug, Clone)]
pub struct Homes {
    pub from: Home,
    pub to: Home,
}

impl Homes {
    /// Whether a row that is on this source belongs there, and has a place on the other side.
    pub fn fits(&self, source: &ShardName) -> bool {
        self.from.is_on(source) && !matches!(self.to, Home::Nowhere)
    }

    /// Whether the target gets this row from this source. One source gives it each reference table.
    pub fn goes(&self, source: &ShardName, target: &ShardName) -> bool {
        let gives = match self.from {
            Home::Everywhere => source.contains(target.start()),
            _ => self.from.is_on(source),
        };
        gives && self.to.is_on(target)
    }
}

#[derive(Debug)]
enum Spread {
    Whole(Home),
    By(Placer),
}

impl Spread {
    /// With the shard key's columns, if rows of two shards can clash in a unique key when they meet.
    async fn of_side(
        course: &Course,
        side: &WorkflowContext,
        table: &Table,
    ) -> Result<(Self, Option<Vec<usize>>)> {
        let kind = course.workflow.kind();
        // Each row is on the one shard, or stays on its own.
        if kind == Kind::Migration || (kind != Kind::Reshard && side.serving()?.len() == 1) {
            return Ok((Self::Whole(Home::Everywhere), None));
        }
        Self::by_vschema(side, table).await
    }

    async fn by_vschema(
        side: &WorkflowContext,
        table: &Table,
    ) -> Result<(Self, Option<Vec<usize>>)> {
        let (directory, name) = (&side.engine.directory, &table.name);
        Ok(match distribution(directory, &side.database, name).await? {
            Distribution::Reference => (Self::Whole(Home::Everywhere), None),
            Distribution::Pinned(id) => (Self::Whole(Home::At(id)), None),
            Distribution::Keyed(key) => {
                let schema = directory.model(&side.database)?.schema;
                let is_safe =
                    schema.as_ref().and_then(|schema| schema.tables.get(name)).is_some_and(|own| {
                        key.columns().all(|column| own.is_in_every_key(&column.name))
                    });
                let is_contested = !(is_safe && key.keeps_equals_together());
                let placer = Placer::new(table, key)?;
                let contested = is_contested.then(|| placer.indexes());
                (Self::By(placer), contested)
            }
        })
    }

    async fn homes(&self, rows: &[&Row], evaluator: &mut RemoteEvaluator) -> Result<Vec<Home>> {
        Ok(match self {
            Self::Whole(home) => vec![home.clone(); rows.len()],
            Self::By(placer) => {
                let ids = placer.place_all(rows, evaluator).await?;
                ids.into_iter().map(|id| id.map_or(Home::Nowhere, Home::At)).collect()
            }
        })
    }
}

/// Which changes of a table's rows make foreign keys change rows that the workflow needs.
#[derive(Debug, Default)]
pub struct Cascades {
    on_delete: bool,
    /// The columns whose changes do.
    followed: Vec<usize>,
}

impl Cascades {
    pub fn new(course: &Course, model: &Model, table: &Table) -> Self {
        let links =
            Constraints::of(model).and_then(|keys| Some(keys.children(keys.table(&table.name)?)));
        let is_needed =
            |child: &str| course.tables().is_none_or(|work| work.logged.contains(child));
        let keys = || {
            links.iter().flatten().filter(|link| is_needed(link.child.name)).map(|link| link.key)
        };
        let followed = keys()
            .filter(|key| key.on_update.changes_children())
            .flat_map(|key| key.parent_columns());
        Self {
            on_delete: keys().any(|key| key.on_delete.changes_children()),
            followed: followed.filter_map(|name| table.column(name)).collect(),
        }
    }

    /// Whether InnoDB may have changed other rows for this, if its checks were on.
    pub fn are_set_off_by(&self, change: &Change) -> bool {
        match (&change.before, &change.after) {
            (Some(before), Some(after)) => {
                self.followed.iter().any(|&at| before.cell(at) != after.cell(at))
            }
            (before, _) => before.is_some() && self.on_delete,
        }
    }
}

#[derive(Debug)]
pub struct Layout {
    /// On the side that is read. Rows have this form until they are written.
    pub definition: Definition,
    pub target: Definition,
    pub columns: ColumnMap,
    /// Whether the two differ, as in a migration.
    pub is_reshaped: bool,
    /// Whether a row can be found only by all of its values.
    pub is_keyless: bool,
    /// A table like the target, with values for the columns that the rows lack.
    pub retained: Option<Definition>,
    from: Spread,
    /// `None` if it is the same.
    to: Option<Spread>,
    /// The shard key's columns, if rows of two shards can clash in a unique key when they meet.
    pub contested: Option<Vec<usize>>,
    pub cascades: Cascades,
}

fn in_database(definition: &Definition, database: &str) -> Definition {
    let table = Table { database: database.into(), ..Table::clone(&definition.table) };
    Definition { table: Arc::new(table), ..definition.clone() }
}

impl Layout {
    /// From a target's own definition, which no later DDL on the source can have changed.
    pub async fn read(course: &Course, target: &mut Source, name: &str) -> Result<Arc<Self>> {
        let reshaping = course.tables().and_then(|work| work.reshaping.as_ref());
        let theirs = target.any_definition(&course.to.database, name).await?;
        let (definition, columns) = match reshaping {
            None => (in_database(&theirs, &course.from.database), ColumnMap::identity(&theirs)),
            Some(reshaping) => {
                let ours = target.any_definition(&course.from.database, name).await?;
                let columns =
                    ColumnMap::new(&ours, &theirs, &reshaping.columns).map_err(Error::msg)?;
                (ours, columns)
            }
        };
        let (from, contested) = Spread::of_side(course, &course.from, &definition.table).await?;
        let to = match course.tables() {
            Some(_) => Some(Spread::of_side(course, &course.to, &definition.table).await?.0),
            None => None,
        };
        let model = course.from.engine.directory.model(&course.from.keyspace)?;
        Ok(Arc::new(Self {
            is_reshaped: reshaping.is_some(),
            is_keyless: definition.is_keyless()
                || course.workflow.provisions.keyless.contains(name),
            retained: reshaping.and_then(|own| Some(in_database(&theirs, own.retained.as_ref()?))),
            cascades: Cascades::new(course, &model, &definition.table),
            definition,
            target: theirs,
            columns,
            from,
            to,
            contested,
        }))
    }

    /// For a look at where a table's rows lie, with no workflow.
    pub async fn in_place(context: &WorkflowContext, definition: Definition) -> Result<Arc<Self>> {
        let (from, contested) = Spread::by_vschema(context, &definition.table).await?;
        Ok(Arc::new(Self {
            target: definition.clone(),
            columns: ColumnMap::identity(&definition),
            is_reshaped: false,
            is_keyless: definition.is_keyless(),
            retained: None,
            cascades: Cascades::default(),
            definition,
            from,
            to: None,
            contested,
        }))
    }

    pub fn name(&self) -> &str {
        &self.definition.table.name
    }

    /// [`Self::definition`] while a switch keeps clients from that side's table.
    pub fn fenced(&self, side: Side) -> Definition {
        let table =
            Table { name: side.fenced_name(self.name()), ..Table::clone(&self.definition.table) };
        Definition { table: Arc::new(table), ..self.definition.clone() }
    }

    /// Where all rows belong, if neither side shards them.
    pub fn whole(&self) -> Option<Homes> {
        match (&self.from, self.to.as_ref().unwrap_or(&self.from)) {
            (Spread::Whole(from), Spread::Whole(to)) => {
                Some(Homes { from: from.clone(), to: to.clone() })
            }
            _ => None,
        }
    }

    /// Whether each source has the same rows.
    pub fn is_reference(&self) -> bool {
        matches!(self.from, Spread::Whole(Home::Everywhere)) && !self.is_reshaped
    }

    pub async fn homes(
        &self,
        rows: &[&Row],
        evaluator: &mut RemoteEvaluator,
    ) -> Result<Vec<Homes>> {
        let from = self.from.homes(rows, evaluator).await?;
        let to = match &self.to {
            Some(spread) => spread.homes(rows, evaluator).await?,
            None => from.clone(),
        };
        Ok(from.into_iter().zip(to).map(|(from, to)| Homes { from, to }).collect())
    }

    /// What tells a row from all others, of any shard.
    pub fn identity(&self, row: &Row) -> Row {
        row.project(self.definition.key.columns().chain(self.contested.iter().flatten().copied()))
    }

    /// A row's key, or else its first values, for people to read.
    pub fn describe(&self, row: &Row) -> String {
        const LONGEST: usize = 100;
        let Definition { table, key, .. } = &self.definition;
        let part = |index: usize| {
            let (column, cell) = (table.columns.get(index)?, row.cell(index)?);
            let value = match column.charset.is_binary() && !cell.iter().all(u8::is_ascii_graphic) {
                true => format!("0x{}", hex::encode(cell)),
                false => column.charset.to_utf8(cell).escape_debug().to_string(),
            };
            Some(format!("{}={value:.LONGEST$}", column.name))
        };
        let shown = key.columns().chain((0..4).filter(|_| key.parts.is_empty()));
        shown.filter_map(part).collect::<Vec<_>>().join(", ")
    }
}
