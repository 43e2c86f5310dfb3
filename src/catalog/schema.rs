//! Reads a keyspace's schema or a part of it, and the server's defaults, from one tablet.
//!
//! `information_schema` uses its index for one name, but reads every table for a list of names. So
//! each object of a part gets queries of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use mysql_async::Row;

use super::columns;
use crate::backend::admin::{Admin, cell, error_code};
use crate::routing::schema::{Column, ObjectNames, Schema, Table};
use crate::routing::vschema::VSchema;
use crate::sql::lexer::Dialect;
use crate::sql::quote;

/// What a new session starts from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerDefaults {
    /// As `8.4.2`.
    pub version: String,
    pub sql_mode: String,
    /// As `REPEATABLE-READ`.
    pub isolation: String,
    pub wait_timeout_seconds: u64,
    pub interactive_timeout_seconds: u64,
    /// `session_track_system_variables`.
    pub tracked_variables: Arc<str>,
}

impl Default for ServerDefaults {
    fn default() -> Self {
        let sql_mode = "ONLY_FULL_GROUP_BY,STRICT_TRANS_TABLES,NO_ZERO_IN_DATE,NO_ZERO_DATE,ERROR_FOR_DIVISION_BY_ZERO,NO_ENGINE_SUBSTITUTION";
        Self { version: "8.4.0".into(), sql_mode: sql_mode.into(), isolation: "REPEATABLE-READ".into(), wait_timeout_seconds: 28_800, interactive_timeout_seconds: 28_800,
 tracked_variables: "time_zone,autocommit,character_set_client,character_set_results,character_set_connection".into() }
    }
}

impl ServerDefaults {
    pub fn dialect(&self) -> Dialect {
        let version = self
            .version
            .split('.')
            .take(3)
            .fold(0u32, |sum, part| sum * 100 + u32::from(part.parse::<u8>().unwrap_or(0)));
        Dialect { version, ..Dialect::default() }.with_sql_mode(&self.sql_mode)
    }
}

pub(super) async fn read_defaults(admin: &mut Admin) -> Result<ServerDefaults> {
    let sql = "SELECT @@version, @@global.sql_mode, @@global.transaction_isolation, @@global.wait_timeout, \
        @@global.interactive_timeout, IFNULL(@@global.session_track_system_variables, '')";
    let (version, sql_mode, isolation, wait_timeout_seconds, interactive_timeout_seconds, tracked): (String, String, String, u64, u64, String) = admin.row(sql).await?;
    Ok(ServerDefaults {
        version: version.split('-').next().unwrap_or_default().into(),
        sql_mode,
        isolation,
        wait_timeout_seconds,
        interactive_timeout_seconds,
        tracked_variables: tracked.into(),
    })
}

/// Which objects a query is about.
#[derive(Debug, Clone, Copy)]
pub(super) enum Scope<'a> {
    All,
    Named(&'a str),
}

impl Scope<'_> {
    /// The condition on the column that holds the objects' names.
    pub(super) fn on(self, column: &str) -> String {
        match self {
            Self::All => "TRUE".into(),
            Self::Named(name) => format!("{column} = {}", quote::text(name)),
        }
    }
}

/// Whether MySQL allows this name. Asking it about any other can be an error.
fn may_exist(name: &&String) -> bool {
    (1..=64).contains(&name.chars().count())
        && name.chars().all(|letter| ('\u{1}'..='\u{ffff}').contains(&letter))
}

/// One reading of a schema.
pub(super) struct Reading<'a> {
    pub admin: &'a mut Admin,
    pub database: &'a str,
    pub vschema: &'a VSchema,
    /// Lends its collations, and what a table's lock keeps from being read again.
    pub known: &'a Schema,
    pub dialect: Dialect,
    pub found: Schema,
    /// False if a lock may have kept something from being read.
    pub is_complete: bool,
    /// The tables that are locked against readers, in lower case. `None` until that matters.
    pub locked: Option<BTreeSet<String>>,
}

impl<'a> Reading<'a> {
    pub fn new(
        admin: &'a mut Admin,
        database: &'a str,
        vschema: &'a VSchema,
        known: &'a Schema,
        defaults: &ServerDefaults,
    ) -> Self {
        let found = Schema {
            folds_case: known.folds_case,
            weights: known.weights.clone(),
            paddings: known.paddings.clone(),
            ..Schema::default()
        };
        let dialect = defaults.dialect();
        Self { admin, database, vschema, known, dialect, found, is_complete: true, locked: None }
    }

    /// Learns how the server compares names. Fails if it lacks the database.
    pub async fn read_database(&mut self) -> Result<()> {
        let sql = format!(
            "SELECT @@lower_case_table_names, EXISTS(SELECT 1 FROM information_schema.schemata WHERE schema_name = {})",
            quote::text(self.database)
        );
        let (folds_case, exists): (u8, bool) = self.admin.row(sql).await?;
        anyhow::ensure!(exists, "database `{}` does not exist yet", self.database);
        self.found.folds_case = folds_case != 0;
        Ok(())
    }

    pub async fn read_all(&mut self) -> Result<()> {
        self.read_database().await?;
        self.read_tables_and_views(Scope::All).await?;
        self.read_routines(Scope::All).await?;
        self.read_collations().await
    }

    /// Reads these objects, unless it has found them already.
    pub async fn read_named(&mut self, names: &ObjectNames) -> Result<()> {
        for name in names.tables.iter().filter(may_exist) {
            let found = &self.found;
            if found.table(name).is_none() && found.find(&found.views, name).is_none() {
                self.read_tables_and_views(Scope::Named(name)).await?;
            }
        }
        for name in names.routines.iter().filter(may_exist) {
            self.read_routines(Scope::Named(name)).await?;
        }
        self.read_collations().await
    }

    async fn read_tables_and_views(&mut self, scope: Scope<'_>) -> Result<()> {
        let condition =
            format!("table_schema = {} AND {}", quote::text(self.database), scope.on("table_name"));
        let sql = format!(
            "SELECT table_name, table_type = 'BASE TABLE', table_collation FROM information_schema.tables WHERE {condition}"
        );
        let listed: Vec<(String, bool, Option<String>)> = self.admin.rows(sql).await?;
        if listed.is_empty() {
            return Ok(());
        }
        let sql = format!(
            "SELECT table_name t, {} FROM information_schema.columns WHERE {condition} ORDER BY 1, ordinal_position",
            columns::SELECTED
        );
        let mut described = BTreeMap::<String, Vec<Column>>::new();
        for row in self.admin.rows::<Row>(sql).await? {
            let name = cell(&row, "t").context("a table has no name")?;
            described.entry(name).or_default().push(columns::parse(&row));
        }
        let has_views = listed.iter().any(|(_, is_table, _)| !is_table);
        let mut tables = BTreeMap::new();
        for (name, _, collation) in listed.into_iter().filter(|(_, is_table, _)| *is_table) {
            // A table without columns was dropped between the two queries.
            if let Some(columns) = described.remove(&name) {
                let collation = collation.unwrap_or_default();
                tables.insert(name, Table { collation, columns, ..Table::default() });
            }
        }
        if !tables.is_empty() {
            self.read_tables(scope, tables).await?;
        }
        if has_views {
            self.read_views(scope, described).await?;
        }
        Ok(())
    }

    /// The tables that a statement would have to wait for. None, without `performance_schema`.
    pub async fn locked_tables(&mut self) -> Result<&BTreeSet<String>> {
        if self.locked.is_none() {
            let sql = format!(
                "SELECT object_name FROM performance_schema.metadata_locks WHERE object_type = 'TABLE' \
                 AND object_schema = {} AND lock_type IN ('SHARED_NO_READ_WRITE', 'EXCLUSIVE')",
                quote::text(self.database)
            );
            let names: Vec<String> = match self.admin.rows(sql).await {
                Err(error) if error_code(&error).is_some() => Vec::new(),
                names => names?,
            };
            self.locked = Some(names.iter().map(|name| name.to_lowercase()).collect());
        }
        Ok(self.locked.get_or_insert_default())
    }
}
