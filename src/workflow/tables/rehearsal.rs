//! Tries a migration on empty copies of its table and that table's neighbours, so that MySQL itself says
//! whether it is valid, what comes of it, and whether it can be done at once.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::fixtures;
use super::set_up::{collation, create_database};
use super::{grant, job, revoke};
use crate::backend::access::{Identity, Permission};
use crate::backend::admin::error_code;
use crate::binlog::{Column, Definition, Type};
use crate::sql::ddl::online::Alter;
use crate::sql::ddl::shown::{ShownKey, foreign_keys};
use crate::sql::quote;
use crate::topology::migration::{Migration, Undo};
use crate::topology::table_work::{Fixtures, Object, Reshaping, Side, rehearsal_database};
use crate::vstream::source::{Source, explain};
use crate::workflow::WorkflowContext;
use crate::workflow::column_map::ColumnMap;
use crate::workflow::objects::{check_labels, create_all, read_tables};
use crate::workflow::stop::unfit;

/// InnoDB changes a table's columns at once only so often, until it is rebuilt.
const ROW_VERSIONS: u32 = 64;

/// What a migration starts from.
pub enum Change<'a> {
    /// With the session's settings.
    Alter(&'a Alter, &'a str),
    /// With the workflow of the migration that it takes back, if its old table is still good.
    Revert(&'a Undo, Option<u32>),
}

pub struct Rehearsed {
    pub reshaping: Reshaping,
    /// Of the old table and of the new one.
    pub fixtures: [Fixtures; 2],
    /// Whether rows can be matched only by all of their values.
    pub is_keyless: bool,
}

struct Stage<'a> {
    /// In the rehearsal's database.
    context: WorkflowContext,
    server: &'a mut Source,
    table: &'a str,
}

impl Stage<'_> {
    async fn table_in(&mut self, database: &str) -> Result<Object> {
        read_tables(self.server, database, &[self.table.into()].into())
            .await?
            .pop()
            .context("it has no table")
    }

    /// Whether every shard can take one more change at once.
    async fn has_row_versions(&self) -> Result<bool> {
        let name =
            quote::text(&format!("{}/{}", self.context.keyspace, self.table).replace('-', "@002d"));
        for shard in self.context.serving()? {
            let sql = format!(
                "SELECT total_row_versions FROM information_schema.innodb_tables WHERE name = {name}"
            );
            let versions = match self.context.primary(&shard).await?.texts(sql).await {
                // MySQL before 8.0.29 has no such limit.
                Err(error) if error_code(&error).is_some() => Vec::new(),
                found => found?,
            };
            if versions
                .iter()
                .any(|[count]| count.parse().is_ok_and(|count: u32| count >= ROW_VERSIONS))
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fails for a new column that MySQL would not fill for the rows that exist.
    async fn check_defaults(
        &mut self,
        columns: &[(String, String)],
        takes_zero_dates: bool,
    ) -> Result<()> {
        let sql = format!(
            "SELECT column_name, data_type FROM information_schema.columns WHERE table_schema = {} AND table_name = {} \
             AND is_nullable = 'NO' AND column_default IS NULL AND generation_expression = '' \
             AND data_type REGEXP '^(date|timestamp|geom|multi|point|linestring|polygon)'",
            quote::text(&self.context.database),
            quote::text(self.table)
        );
        for [name, kind] in self.server.texts(sql).await? {
            let is_new = columns.iter().all(|(_, own)| own.to_lowercase() != name.to_lowercase());
            let is_date = kind.starts_with("date") || kind == "timestamp";
            ensure!(
                !is_new || (is_date && takes_zero_dates),
                unfit(format!(
                    "the new column `{name}` has no value for the rows that exist; give it a DEFAULT"
                ))
            );
        }
        Ok(())
    }

    /// Runs it with no more rights than its client has. Returns whether it was instant, whether its
    /// session's time zone is UTC, and whether that takes zero dates.
    async fn alter(&mut self, alter: &Alter, settings: &str) -> Result<[bool; 3]> {
        let WorkflowContext { engine, keyspace, database, .. } = &self.context;
        let credentials =
            engine.directory.monitor.backend.keyspace_account(keyspace, Permission::ReadWrite);
        let identity =
            Arc::new(Identity { credentials, database: database.clone(), found_rows: false });
        let mut session = self.server.pool.connect(&identity).await.map_err(explain)?;
        session.execute(format!("SET {settings}")).await.map_err(explain)?;
        let is_instant = !alter.wants_copy
            && self.has_row_versions().await?
            && session.execute(alter.instant_sql()).await.is_ok();
        if !is_instant {
            session.execute(alter.sql()).await.map_err(explain)?;
        }
        let is_utc =
            "UNIX_TIMESTAMP('2001-01-01') = 978307200 AND UNIX_TIMESTAMP('2001-07-01') = 993945600";
        let takes_zero_dates = "@@sql_mode NOT LIKE '%STRICT%NO_ZERO_DATE%'";
        let mut holds = async |test| {
            session.evaluate_number(test).await.map(|own| own == Some(1)).map_err(explain)
        };
        Ok([is_instant, holds(is_utc).await?, holds(takes_zero_dates).await?])
    }

    async fn run(&mut self, migration: &Migration, change: Change<'_>) -> Result<Rehearsed> {
        let (keyspace, database) = (self.context.keyspace.clone(), self.context.database.clone());
        let names = BTreeSet::from([self.table.to_owned()]);
        let before = fixtures::read(self.server, &keyspace, &names).await?;
        let (old, ours) = (
            self.table_in(&keyspace).await?,
            self.server.any_definition(&keyspace, self.table).await?,
        );
        let (columns, instant, is_utc, border_keys, retained, statement);
        match change {
            Change::Alter(alter, settings) => {
                let mut tied = super::fixtures::tied(&before.border_keys);
                let present = self.server.tables(&keyspace).await?;
                tied.retain(|name| present.contains(name));
                let tables = read_tables(self.server, &keyspace, &(&tied | &names)).await?;
                create_all(self.server, &database, tables.iter().collect()).await?;
                grant(self.server, &self.context, Permission::ReadWrite).await?;
                let (is_instant, takes_zero_dates);
                [is_instant, is_utc, takes_zero_dates] = self.alter(alter, settings).await?;
                instant =
                    is_instant.then(|| Object::altering(self.table, alter.instant_sql(), settings));
                let after = |column: &Column| {
                    Some((column.name.clone(), alter.name_after(&column.name)?.into()))
                };
                columns = Vec::from_iter(ours.table.columns.iter().filter_map(after));
                self.check_defaults(&columns, takes_zero_dates).await?;
                border_keys = fixtures::read(self.server, &database, &names).await?.border_keys;
                (retained, statement) = (None, String::from_utf8_lossy(&alter.sql()).into());
            }
            Change::Revert(Undo { reshaping, fixtures, .. }, workflow) => {
                ensure!(old.is_like(&reshaping.new), unfit("the table has been changed since"));
                ensure!(
                    before
                        .border_keys
                        .iter()
                        .all(|key| fixtures.border_keys.iter().any(|then| then.name == key.name)),
                    unfit("the table has gained a foreign key since")
                );
                ensure!(
                    foreign_keys(&reshaping.old.sql).len() == foreign_keys(&old.sql).len(),
                    unfit(
                        "it has dropped a foreign key, whose rows a revert could not check; add that under ddl_strategy = 'direct'"
                    )
                );
                create_all(self.server, &database, vec![&reshaping.old]).await?;
                columns = Vec::from_iter(
                    reshaping.columns.iter().map(|(old, new)| (new.clone(), old.clone())),
                );
                let is_present =
                    |key: &&ShownKey| before.border_keys.iter().any(|now| now.name == key.name);
                border_keys = fixtures.border_keys.iter().filter(is_present).cloned().collect();
                retained = Some(workflow.map(|id| Side::Old.standby_database(id)));
                (instant, is_utc, statement) =
                    (None, true, String::from_utf8_lossy(&reshaping.old.sql).into());
            }
        }
        let (new, theirs) = (
            self.table_in(&database).await?,
            self.server.any_definition(&database, self.table).await?,
        );
        ensure!(
            memchr::memmem::find(&new.sql, b"\n) ENGINE=InnoDB").is_some()
                || memchr::memmem::find(&new.sql, b"*/ ENGINE=InnoDB").is_some(),
            unfit("a migration keeps its table in InnoDB")
        );
        let map = if instant.is_some() {
            ColumnMap::identity(&theirs)
        } else {
            for database in [&keyspace, &database] {
                check_labels(self.server, database, |name| name == self.table).await?;
            }
            checked_map(&ours, &theirs, &columns, is_utc)?
        };
        let is_keyless = instant.is_none() && !map.keeps_key(&ours, &theirs);
        let has_more =
            map.0.len() < theirs.generated.iter().filter(|is_generated| !**is_generated).count();
        let retained = match retained.filter(|_| has_more) {
            Some(Some(database)) if !is_keyless => Some(database),
            Some(_) => bail!(unfit(
                "the values of the columns that it has dropped are gone, or cannot be matched with today's rows; add those columns anew"
            )),
            None => None,
        };
        let after = Fixtures { triggers: before.triggers.clone(), border_keys };
        let timestamp = migration.started_at.unwrap_or(migration.added_at);
        let reshaping = Reshaping { statement, old, new, columns, instant, retained, timestamp };
        Ok(Rehearsed { reshaping, fixtures: [before, after], is_keyless })
    }
}

fn checked_map(
    old: &Definition,
    new: &Definition,
    columns: &[(String, String)],
    is_utc: bool,
) -> Result<ColumnMap> {
    let map = ColumnMap::new(old, new, columns).map_err(unfit)?;
    let crosses_zones = map
        .0
        .iter()
        .find(|pair| (pair.old.kind == Type::Timestamp) != (pair.new.kind == Type::Timestamp));
    match crosses_zones.filter(|_| !is_utc) {
        Some(pair) => bail!(unfit(format!(
            "a copy converts TIMESTAMP column `{}` in UTC alone; SET time_zone = '+00:00' if that is meant, or use ddl_strategy = 'direct'",
            pair.old.name
        ))),
        None => Ok(map),
    }
}

pub async fn rehearse(
    context: &WorkflowContext,
    migration: &Migration,
    change: Change<'_>,
) -> Result<Rehearsed> {
    let (id, shards) = (migration.workflow, context.serving()?);
    let server = &mut context
        .fenced_connection(shards.first().context("there is no shard")?, &job(context, id))
        .await?;
    let (context, collation) =
        (context.in_database(rehearsal_database(id)), collation(server, &context.keyspace).await?);
    create_database(server, &context, &collation).await?;
    let outcome = Stage { context: context.clone(), server, table: &migration.table }
        .run(migration, change)
        .await;
    server.query(format!("DROP DATABASE {}", quote::name(&context.database))).await?;
    revoke(server, &context, Permission::ReadWrite).await.and(outcome)
}
