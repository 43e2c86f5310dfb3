//! A CREATE TABLE is noted in the store while it runs, so that if its gate dies, the table ends up
//! on every shard and in the VSchema, or nowhere.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::enforcement;
use super::record::add_entry;
use crate::backend::admin::error_code;
use crate::catalog::Directory;
use crate::routing::model::Model;
use crate::sql::ddl::Ddl;
use crate::sql::quote;
use crate::task::FailureLog;
use crate::topology::features::Feature;
use crate::topology::names::TabletType;
use crate::topology::records::Record;
use crate::wire::error::Code;

const PREFIX: &str = "pending-tables/";
const INTERVAL: Duration = Duration::from_secs(1);
/// For how many rounds a dead gate's statement may still be running on a server.
const PATIENCE: u32 = 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingTable {
    keyspace: String,
    table: String,
    /// The table that it copies.
    like: Option<String>,
    /// The VSchema that its dump has for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    entry: Option<String>,
}

impl Record for PendingTable {}

fn key(keyspace: &str, table: &str) -> String {
    format!("{PREFIX}{keyspace}/{:x}", XxHash64::oneshot(0, table.to_lowercase().as_bytes()))
}

impl PendingTable {
    /// Notes DDL that creates a table. The caller holds that table's locks, here and below.
    pub async fn begin(directory: &Directory, model: &Model, ddl: &Ddl) -> Result<Option<Self>> {
        let Ddl::CreateTable(create) = ddl else { return Ok(None) };
        let table = create.table.name.clone();
        let exists = model.schema.as_ref().is_none_or(|schema| schema.table(&table).is_some());
        if exists || !directory.topology.all_gates_know(Feature::PendingTables) {
            return Ok(None);
        }
        let like = create.like.as_ref().map(|like| like.name.clone());
        let pending =
            Self { keyspace: model.name.to_string(), table, like, entry: create.entry.clone() };
        directory.topology.publish(&pending.key(), Some(pending.clone())).await?;
        Ok(Some(pending))
    }

    fn key(&self) -> String {
        key(&self.keyspace, &self.table)
    }

    pub async fn end(&self, directory: &Directory) -> Result<()> {
        directory.topology.publish::<Self>(&self.key(), None).await
    }

    /// If any shard has the table, gives it to the others and to the VSchema. Returns whether one has.
    async fn finish(&self, directory: &Directory) -> Result<bool> {
        let Self { keyspace, table, like, entry } = self;
        directory.topology.snapshot().keyspace(keyspace)?;
        let view = directory.view();
        let Some(live) = view.keyspaces.get(keyspace.as_str()) else { return Ok(false) };
        let mut definition = None;
        let mut lacking = Vec::new();
        for shard in &live.serving(TabletType::Primary).shards {
            let mut primary = directory.primary(shard).await?;
            primary.run(format!("USE {}", quote::name(keyspace))).await?;
            match primary
                .row::<(String, String)>(format!("SHOW CREATE TABLE {}", quote::name(table)))
                .await
            {
                Err(error) if error_code(&error) == Some(Code::NO_SUCH_TABLE.0) => {
                    lacking.push(primary)
                }
                shown => definition = Some(shown?.1),
            }
        }
        let Some(definition) = definition else { return Ok(false) };
        for primary in &mut lacking {
            primary.run(format!("SET foreign_key_checks = OFF; {definition}")).await?;
        }
        directory.refresh_objects(keyspace, &[table]).await?;
        let model = directory.model(keyspace)?;
        let change = enforcement::Change {
            tables: &[table.clone()].into(),
            renames: &[],
            alterations: &[],
            before: &Model { schema: None, ..model.clone() },
            after: &model,
            may_enforce: enforcement::obstacle(directory, keyspace).is_none(),
        };
        let add = |record: &mut _| {
            add_entry(record, table, (like.as_deref(), entry.as_deref()), &model);
            change.follow(record);
            Ok(())
        };
        directory.topology.edit_keyspace(keyspace, add).await?;
        directory.follow_topology();
        directory.announce_ddl(keyspace, None).await;
        tracing::warn!(keyspace, table, "finished a CREATE TABLE that was cut short");
        self.end(directory).await.map(|()| true)
    }

    async fn recover(&self, directory: &Directory, gives_up: bool) -> Result<()> {
        let _order = directory.lock_ddl_order(&self.keyspace, &[&self.table]).await?;
        let _entry = directory.lock_tables(&self.keyspace, vec![&self.table]).await?;
        let is_left = directory.topology.peek(&self.key()).as_ref() == Some(self);
        if is_left && !self.finish(directory).await? && gives_up {
            self.end(directory).await?;
        }
        Ok(())
    }
}

/// Finishes what was cut short on the tables that this DDL names, so that it finds them whole.
pub async fn finish_earlier(directory: &Directory, keyspace: &str, ddl: &Ddl) -> Result<()> {
    for object in ddl.objects() {
        if let Some(pending) = directory.topology.peek::<PendingTable>(&key(keyspace, &object.name))
            && !pending.finish(directory).await?
        {
            pending.end(directory).await?;
        }
    }
    Ok(())
}

/// Finishes or forgets each note whose statement no longer holds its locks.
pub async fn recover_forever(directory: Arc<Directory>) {
    let mut rounds = BTreeMap::<String, u32>::new();
    let mut failures = FailureLog::default();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let mut left = directory.topology.peek_all::<PendingTable>(PREFIX);
        left.retain(|_, pending| !directory.has_ddl_on(&pending.keyspace, &[&pending.table]));
        rounds.retain(|key, _| left.contains_key(key));
        for (key, pending) in left {
            let round = rounds.entry(key).or_default();
            *round += 1;
            failures.check(
                "finish a CREATE TABLE",
                pending.recover(&directory, *round > PATIENCE).await,
            );
        }
    }
}
