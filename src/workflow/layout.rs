//! One table as a workflow moves it: its definition, and where each of its rows belongs.

use std::sync::Arc;

use anyhow::Result;

use super::WorkflowContext;
use crate::binlog::{Change, Definition, Row};
use crate::routing::constraints::Constraints;
use crate::routing::model::Distribution;
use crate::routing::range::{KeyspaceId, ShardName};
use crate::vstream::placer::{Oracle, Placer, distribution};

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

    /// Whether the target gets this row from this source. One source gives it each reference table.
    pub fn goes(&self, source: &ShardName, target: &ShardName) -> bool {
        match self {
            Self::Everywhere => source.contains(target.start()),
            _ => self.is_on(source) && self.is_on(target),
        }
    }
}

#[derive(Debug)]
pub enum Spread {
    Whole(Home),
    By(Placer),
}

#[derive(Debug)]
pub struct Layout {
    pub definition: Definition,
    pub spread: Spread,
    /// The shard key's columns, if rows of two shards can clash in a unique key when they meet.
    pub contested: Option<Vec<usize>>,
    /// Whether foreign keys change other rows when one of its own is deleted, and when one of these
    /// columns changes.
    cascades_deletes: bool,
    followed: Vec<usize>,
}

impl Layout {
    pub async fn new(context: &WorkflowContext, definition: Definition) -> Result<Arc<Self>> {
        let (directory, name) = (&context.engine.directory, &definition.table.name);
        let (spread, contested) = match distribution(directory, &context.keyspace, name).await? {
            Distribution::Reference => (Spread::Whole(Home::Everywhere), None),
            Distribution::Pinned(id) => (Spread::Whole(Home::At(id)), None),
            Distribution::Keyed(key) => {
                let view = directory.view();
                let schema =
                    view.catalog.get(&*context.keyspace).and_then(|model| model.schema.as_ref());
                let table = schema.and_then(|schema| schema.tables.get(name));
                let is_safe = table.is_some_and(|own| {
                    key.columns().all(|column| own.is_in_every_key(&column.name))
                });
                let is_contested = !(is_safe && key.keeps_equals_together());
                let placer = Placer::new(&definition.table, key)?;
                let contested = is_contested.then(|| placer.indexes());
                (Spread::By(placer), contested)
            }
        };
        let model = directory.model(&context.keyspace)?;
        let links = Constraints::of(&model).and_then(|keys| Some(keys.children(keys.table(name)?)));
        let keys = || links.iter().flatten().map(|link| link.key);
        let cascades_deletes = keys().any(|key| key.on_delete.changes_children());
        let followed = keys()
            .filter(|key| key.on_update.changes_children())
            .flat_map(|key| key.parent_columns());
        let followed = followed.filter_map(|name| definition.table.column(name)).collect();
        Ok(Arc::new(Self { definition, spread, contested, cascades_deletes, followed }))
    }

    /// Whether InnoDB may have changed other rows for this, if its checks were on.
    pub fn cascades(&self, change: &Change) -> bool {
        match (&change.before, &change.after) {
            (Some(before), Some(after)) => {
                self.followed.iter().any(|&at| before.cell(at) != after.cell(at))
            }
            (before, _) => before.is_some() && self.cascades_deletes,
        }
    }

    pub fn name(&self) -> &str {
        &self.definition.table.name
    }

    pub async fn homes(&self, rows: &[&Row], oracle: &mut Oracle) -> Result<Vec<Home>> {
        Ok(match &self.spread {
            Spread::Whole(home) => vec![home.clone(); rows.len()],
            Spread::By(placer) => {
                let ids = placer.place_all(rows, oracle).await?;
                ids.into_iter().map(|id| id.map_or(Home::Nowhere, Home::At)).collect()
            }
        })
    }

    /// What tells a row from all others, of any shard.
    pub fn identity(&self, row: &Row) -> Row {
        row.project(self.definition.key.columns().chain(self.contested.iter().flatten().copied()))
    }

    /// A row's key, for people to read.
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
        key.columns().filter_map(part).collect::<Vec<_>>().join(", ")
    }
}
