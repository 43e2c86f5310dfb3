//! Reads a shard's tables in chunks, each in a transaction of its own, so that no writer waits.
//! MySQL gives no exact position for a snapshot, so each chunk has one from before and one from after.
//! Only `freeze` locks tables, briefly, for those that need an exact position.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::Mutex;

use super::ShardStreamStatus;
use super::durability::DurabilityTracker;
use super::error::{Kind, Result};
use super::filter::Filter;
use super::fitness::{bad_setting, check_not_discarded};
use super::picker::TabletPicker;
use super::position::TableCopy;
use super::ranking::Candidate;
use super::source::{Chunk, Source};
use crate::backend::admin::error_code;
use crate::backend::settings::NET_WRITE_TIMEOUT;
use crate::binlog::{self, Definition};
use crate::gtid::GtidSet;
use crate::sql::quote;
use crate::topology::names::TabletAlias;
use crate::topology::table_work::{Side, is_hidden};
use crate::wire::error::Code;

const SWITCHING: &str = "a workflow is switching some of its tables";
const CATCH_UP: Duration = Duration::from_secs(1);

pub struct Snapshot {
    /// The chunk has all of these transactions, and no DDL on its table beyond them.
    pub before: GtidSet,
    /// It has no transaction beyond these.
    pub after: GtidSet,
    pub tablet: Arc<TabletAlias>,
    /// `None` if the table is gone.
    pub rows: Option<(Arc<Definition>, Chunk)>,
}

/// What a shard has when a stream starts.
pub struct Inventory {
    pub position: GtidSet,
    pub tables: Vec<String>,
    /// A filter may name one, as Debezium's does. It has no rows of its own, so it is skipped.
    pub views: Vec<String>,
    pub warnings: Vec<String>,
}

pub struct Copier {
    pub picker: TabletPicker,
    status: Arc<Mutex<ShardStreamStatus>>,
    source: Option<Source>,
    kept: DurabilityTracker,
    /// It must be forgotten at any DDL.
    pub definition: Option<Arc<Definition>>,
}

impl Copier {
    pub fn new(picker: TabletPicker, status: Arc<Mutex<ShardStreamStatus>>) -> Self {
        Self { picker, status, source: None, kept: DurabilityTracker::default(), definition: None }
    }

    pub fn disconnect(&mut self) {
        (self.source, self.kept) = Default::default();
    }

    /// The connection that it has, if that tablet is still the one to use; or else a new one.
    async fn source(&mut self) -> Result<Source> {
        let shard = self.picker.shard()?;
        let stays = |source: &Source| {
            let tablets = shard.tablets();
            let own = tablets.iter().find(|tablet| Arc::ptr_eq(&tablet.pool, &source.pool));
            own.is_some_and(|own| {
                self.picker
                    .preference
                    .reason_to_leave(
                        &Candidate::from(own),
                        &self.picker.candidates(&shard),
                        Duration::ZERO,
                    )
                    .is_none()
            })
        };
        if let Some(source) = self.source.take().filter(stays) {
            return Ok(source);
        }
        let source = self.picker.connect(|why| self.status.lock().reason = Some(why)).await?;
        self.status.lock().reason = None;
        Ok(source)
    }

    /// Waits until a failover would keep all that a tablet has shown.
    async fn confirm(
        picker: &TabletPicker,
        kept: &mut DurabilityTracker,
        alias: &TabletAlias,
        shown: &GtidSet,
    ) -> anyhow::Result<()> {
        for _ in 0..10 {
            if DurabilityTracker::trusts(picker, alias) || kept.confirm(picker, shown).await? {
                return Ok(());
            }
        }
        anyhow::bail!("it has transactions that no acknowledging replica is known to have")
    }

    /// `copies` says which tables are to be copied; those without a usable key are an error.
    pub async fn inventory(
        &mut self,
        filter: &Filter,
        copies: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Inventory> {
        loop {
            let (mut source, keyspace) = (self.source().await?, self.picker.id.keyspace.clone());
            let (pool, picker, kept) = (source.pool.clone(), &self.picker, &mut self.kept);
            let read = async {
                if let Some(reason) = bad_setting(&mut source).await? {
                    return Ok(Err(reason));
                }
                // `current` must not lie before a write that the consumer has made already.
                let mut position = GtidSet::default();
                if let Some(primary) =
                    picker.shard()?.pick(crate::topology::names::TabletType::Primary, 0, &[])
                {
                    let ask =
                        async { Source::connect(&picker.engine, &primary).await?.visible().await };
                    position = picker.while_healthy(&primary, ask).await?;
                    Self::confirm(picker, kept, &primary.alias, &position).await?;
                }
                let own = source.executed_after(&position, CATCH_UP).await?;
                Self::confirm(picker, kept, &pool.alias, &own).await?;
                let (mut tables, mut keyless) = (source.tables(&keyspace).await?, Vec::new());
                ensure!(!tables.iter().any(|table| is_hidden(table)), SWITCHING);
                tables.retain(|table| filter.rule(table).is_some());
                for table in tables.iter().filter(|table| copies(table)) {
                    match source
                        .definition(&keyspace, table)
                        .await
                        .map_err(anyhow::Error::downcast::<binlog::Error>)
                    {
                        Ok(_) | Err(Ok(binlog::Error::NoTable { .. })) => {}
                        Err(Ok(error)) => keyless.push(error.to_string()),
                        Err(Err(error)) => return Err(error),
                    }
                }
                let views = source.views(&keyspace).await?;
                let mut cascading = source.cascading(&keyspace).await?;
                let snapshot = picker.engine.directory.topology.snapshot();
                let is_logged = snapshot.keyspace(&keyspace).is_ok_and(|own| own.logs_cascades);
                cascading.retain(|table| !is_logged && tables.contains(table));
                let warn = |table| {
                    format!(
                        "the binlog omits what foreign keys' cascades do to {keyspace}.{table}, and so does the stream; \
                         see `shardgate keyspace set-cascades`"
                    )
                };
                let position = if position.is_empty() || tables.iter().any(|table| copies(table)) {
                    own
                } else {
                    position
                };
                Ok(Ok((
                    Inventory {
                        position,
                        tables,
                        views,
                        warnings: cascading.iter().map(warn).collect(),
                    },
                    keyless,
                )))
            };
            match picker.while_healthy(&pool, read).await {
                Ok(Ok((inventory, keyless))) if keyless.is_empty() => return Ok(inventory),
                Ok(Ok((_, keyless))) => {
                    return Err(
                        Kind::Precondition.with(format!("cannot copy: {}", keyless.join("; ")))
                    );
                }
                Ok(Err(setting)) => self.picker.refuse(&pool.alias, setting, true),
                Err(error) => self.picker.refuse(&pool.alias, error, false),
            }
        }
    }

    /// A connection whose snapshot shows these tables exactly as at the position that comes with it, which
    /// has at least `position`.
    pub async fn freeze(
        &mut self,
        tables: &[&str],
        position: &GtidSet,
    ) -> Result<(Source, GtidSet)> {
        let mut attempt = 0;
        loop {
            let mut source = self.source().await?;
            let (pool, picker, kept) = (source.pool.clone(), &self.picker, &mut self.kept);
            let take = async {
                let has_it = source.executed_after(position, CATCH_UP).await?.contains(position);
                ensure!(has_it, "it has not yet reached the stream's position");
                source.query(format!("SET net_write_timeout = {NET_WRITE_TIMEOUT}")).await?;
                let tables = (picker.id.keyspace.as_str(), tables);
                let exact = source.exact_snapshot(&picker.engine, tables, attempt).await?;
                let exact = exact.context("the tables that need one snapshot are locked")?;
                Self::confirm(picker, kept, &pool.alias, &exact).await.map(|()| exact)
            };
            match picker.while_healthy(&pool, take).await {
                Ok(exact) => return Ok((source, exact)),
                Err(error) => {
                    check_not_discarded(&self.picker, position).await?;
                    self.picker.refuse(&pool.alias, error, false);
                }
            }
            attempt += 1;
        }
    }

    /// The next chunk of a table, from a tablet that has at least `position`.
    pub async fn read(&mut self, table: &TableCopy, position: &GtidSet) -> Result<Snapshot> {
        loop {
            let (mut source, keyspace, name) =
                (self.source().await?, self.picker.id.keyspace.clone(), &table.table_name);
            let (pool, picker, kept) = (source.pool.clone(), &self.picker, &mut self.kept);
            let known = self.definition.take().filter(|definition| definition.table.name == *name);
            let had_definition = known.is_some();
            let read = async {
                let has_it = source.executed_after(position, CATCH_UP).await?.contains(position);
                ensure!(has_it, "it has not yet reached the stream's position");
                source.query("BEGIN").await?;
                // This keeps DDL out until the chunk is read.
                let locked = source
                    .query(format!("SELECT 1 FROM {} LIMIT 0", quote::table(&keyspace, name)))
                    .await;
                let exists = locked.map(|_| true).or_else(|error| {
                    if error_code(&error) == Some(Code::NO_SUCH_TABLE.0) {
                        Ok(false)
                    } else {
                        Err(error)
                    }
                })?;
                if !exists {
                    let names = Side::BOTH.map(|side| side.fenced_name(name));
                    let is_it = |own: &String| own == name || names.contains(own);
                    ensure!(!source.tables(&keyspace).await?.iter().any(is_it), SWITCHING);
                }
                let (before, mut rows) = (source.visible().await?, None);
                if exists {
                    let definition = match known {
                        Some(definition) => definition,
                        None => Arc::new(source.definition(&keyspace, name).await?),
                    };
                    let chunk =
                        source.chunk(&definition, table.last_key(&definition).as_ref()).await;
                    rows = Some((definition, chunk.with_context(|| format!("table `{name}`"))?));
                }
                source.query("COMMIT").await?;
                let after = source.visible().await?;
                Self::confirm(picker, kept, &pool.alias, &after).await?;
                Ok(Snapshot { before, after, tablet: Arc::new(pool.alias.clone()), rows })
            };
            match picker.while_healthy(&pool, read).await {
                Ok(snapshot) => {
                    self.definition =
                        snapshot.rows.as_ref().map(|(definition, _)| definition.clone());
                    self.source = Some(source);
                    return Ok(snapshot);
                }
                // The table may have changed; the next try reads its definition again.
                Err(error)
                    if had_definition
                        && (error.is::<binlog::Error>() || error_code(&error).is_some()) => {}
                Err(error) if error.is::<binlog::Error>() => {
                    return Err(Kind::Precondition.with(error));
                }
                Err(error) => {
                    check_not_discarded(&self.picker, position).await?;
                    self.picker.refuse(&pool.alias, error, false);
                }
            }
        }
    }
}
