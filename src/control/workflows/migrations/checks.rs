//! What a migration's new table must show before it is swapped in: that it has every row with every
//! value, on the shard where it belongs, and that its new unique keys hold across the shards.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::control::Controller;
use crate::control::workflows::handle::WorkflowHandle;
use crate::routing::constraints::UniqueKey;
use crate::routing::constraints::{Constraints, Kind};
use crate::routing::model::Model;
use crate::schema::checks::misplacement;
use crate::schema::enforcement::relax_unique_keys;
use crate::schema::violations::first_clash;
use crate::sql::quote;
use crate::topology::table_work::{Side, TableWork};
use crate::workflow::SOURCE_TYPES;
use crate::workflow::stop::unfit;
use crate::workflow::tally::loss;

/// How many rows a failure names.
const SAMPLES: usize = 3;

fn table_of(work: &TableWork) -> Result<&str> {
    work.names.first().map(String::as_str).context("it has no table")
}

impl Controller {
    /// The keyspace as it will be.
    async fn model_after(&self, named: &WorkflowHandle, work: &TableWork) -> Result<Model> {
        let mut model = self.model_with_standby(named, work).await?;
        Arc::make_mut(&mut model.vschema).copy_table(table_of(work)?, &work.new.vschema);
        Ok(model)
    }

    pub(super) async fn check_placement(
        &self,
        named: &WorkflowHandle,
        work: &TableWork,
    ) -> Result<()> {
        let before = self.directory.model(&named.context.keyspace)?;
        let Some(reshaping) = work.reshaping.as_ref().filter(|_| before.spread) else {
            return Ok(());
        };
        let after = self.model_after(named, work).await?;
        misplacement(table_of(work)?, [&before, &after], &reshaping.columns)
            .map_or(Ok(()), |why| Err(unfit(why).into()))
    }

    /// Returns how many rows there are.
    pub(super) async fn compare_migration(self: &Arc<Self>, named: &WorkflowHandle) -> Result<u64> {
        if named.workflow.tables.as_ref().is_some_and(TableWork::is_instant) {
            return Ok(0);
        }
        let report = self
            .diff(self.named(&named.asked())?, SOURCE_TYPES.into())
            .await?
            .tables
            .pop()
            .unwrap_or_default();
        if report.differences() > 0 {
            let samples = Vec::from_iter(
                report.samples.iter().take(SAMPLES).map(|own| loss(&own.key, &own.columns)),
            );
            let count = report.missing.max(report.extra);
            bail!(unfit(format!(
                "{count} of {} rows would be lost or changed: {}",
                report.rows_compared,
                samples.join("; ")
            )));
        }
        Ok(report.rows_compared)
    }

    /// A value that rows of two shards have in a unique key which the migration adds or changes.
    /// `database` has the new table.
    async fn find_duplicate(
        &self,
        database: &str,
        after: &Model,
        work: &TableWork,
    ) -> Result<Option<String>> {
        let (view, name) = (self.directory.view(), table_of(work)?);
        let keyspace = view.keyspaces.get(database).context("its table is gone")?;
        let keys = Constraints::of(after).context("its schema cannot be read")?;
        let (Some(table), Some(reshaping)) = (keys.table(name), &work.reshaping) else {
            return Ok(None);
        };
        let lines = |sql: &[u8]| {
            Vec::from_iter(
                String::from_utf8_lossy(sql)
                    .lines()
                    .map(|own| own.trim_end_matches(',').to_owned()),
            )
        };
        let [old, new] = [&reshaping.old, &reshaping.new].map(|own| lines(&own.sql));
        let is_new =
            |start: String| new.iter().any(|line| line.starts_with(&start) && !old.contains(line));
        let collation = |lines: &[String]| {
            lines
                .iter()
                .find_map(|line| Some(line.strip_prefix(')')?.split_once("CHARSET=")?.1.to_owned()))
        };
        let is_changed = |key: &UniqueKey<'_>| {
            let start = if key.name == "PRIMARY" {
                "  PRIMARY KEY".into()
            } else {
                format!("  UNIQUE KEY {} ", quote::name(key.name))
            };
            // The table's own collation is that of the columns which name none.
            is_new(start)
                || key
                    .columns
                    .iter()
                    .any(|own| own.generated || is_new(format!("  {} ", quote::name(&own.name))))
                || (collation(&old) != collation(&new)
                    && key.columns.iter().any(|own| own.collation.is_some()))
        };
        let mut changed = keys.global_keys(table);
        changed.retain(|key| reshaping.instant.is_none() && is_changed(key));
        Ok(first_clash(&self.directory, keyspace, table, changed).await?.map(|(key, values)| {
            format!(
                "rows of several shards have {} in unique key `{}`",
                values.describe(),
                key.name
            )
        }))
    }

    pub(super) async fn check_new_keys(
        &self,
        named: &WorkflowHandle,
        work: &TableWork,
    ) -> Result<()> {
        let (before, name) = (self.directory.model(&named.context.keyspace)?, table_of(work)?);
        if !before.spread || work.is_instant() {
            return Ok(());
        }
        let mut after = self.model_after(named, work).await?;
        // A table whose keys are relaxed stays so.
        if Constraints::of(&before).is_some_and(|keys| !keys.has_spanning(Kind::Unique, name)) {
            Arc::make_mut(&mut after.enforced).unique.insert(name.into());
        }
        let found = self
            .find_duplicate(&Side::New.standby_database(named.workflow.id), &after, work)
            .await?;
        found.map_or(Ok(()), |why| Err(unfit(why).into()))
    }

    /// The gates enforce a new key only from the switch on. Returns what to say of a duplicate from just before.
    pub(super) async fn recheck_new_keys(
        &self,
        named: &WorkflowHandle,
        work: &TableWork,
    ) -> Result<String> {
        let (keyspace, name) = (&named.context.keyspace, table_of(work)?);
        self.directory.refresh_objects(keyspace, &[name]).await?;
        let Some(why) =
            self.find_duplicate(keyspace, &self.directory.model(keyspace)?, work).await?
        else {
            return Ok(String::new());
        };
        relax_unique_keys(&self.term, keyspace, name).await?;
        Ok(format!(
            "{why}, so its unique keys hold only within each shard; mend the rows that `shardgate keys enforce` lists, and run it again"
        ))
    }
}
