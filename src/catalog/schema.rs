//! Reads a keyspace's schema, and the server's defaults, from one tablet.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use mysql_async::Row;

use super::columns;
use crate::backend::admin::{Admin, cell, error_code};
use crate::routing::key::Weights;
use crate::routing::program::Program;
use crate::routing::schema::{ColumnType, KeyPart, Schema, ViewText};
use crate::routing::vindex::Vindex;
use crate::routing::vschema::{Layout, VSchema};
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

/// `known` lends the collation weights that were read before.
pub async fn read(
    admin: &mut Admin,
    database: &str,
    vschema: &VSchema,
    known: Option<&Schema>,
) -> Result<(Schema, ServerDefaults)> {
    let name = quote::text(database);
    let (folds_case, exists): (u8, bool) = admin
        .row(format!(
            "SELECT @@lower_case_table_names, EXISTS(SELECT 1 FROM information_schema.schemata WHERE schema_name = {name})"
        ))
        .await?;
    anyhow::ensure!(exists, "database `{database}` does not exist yet");
    let defaults = read_defaults(admin).await?;
    let mut schema = Schema { folds_case: folds_case != 0, ..Schema::default() };
    read_tables(admin, &name, &mut schema).await?;
    for (name, table) in &mut schema.tables {
        columns::read_labels(admin, database, name, table).await?;
    }
    let programs = format!(
        "SELECT 'routine', CAST(routine_name AS BINARY), routine_definition, sql_mode FROM information_schema.routines WHERE routine_schema = {name} \
         UNION ALL SELECT 'view', CAST(table_name AS BINARY), view_definition, '' FROM information_schema.views WHERE table_schema = {name} \
         UNION ALL SELECT 'trigger', CAST(event_object_table AS BINARY), action_statement, sql_mode FROM information_schema.triggers WHERE trigger_schema = {name}"
    );
    for (kind, name, body, mode) in
        admin.rows::<(String, String, Option<Vec<u8>>, String)>(programs).await?
    {
        let body = body
            .filter(|body| !body.is_empty())
            .map(|body| String::from_utf8_lossy(&body).into_owned());
        let program = Program::read(body.as_deref(), defaults.dialect().with_sql_mode(&mode));
        match kind.as_str() {
            "routine" => schema.routines.entry(name.to_lowercase()).or_default().merge(&program),
            "view" => drop(schema.views.insert(name, program)),
            _ => schema
                .tables
                .get_mut(&name)
                .into_iter()
                .for_each(|table| table.triggers.merge(&program)),
        }
    }
    read_view_texts(admin, database, &mut schema).await?;
    read_paddings(admin, known, &mut schema).await?;
    for (name, table) in &schema.tables {
        if let Some(Layout::Keyed { column, vindex: Vindex::CollationXxhash }) =
            vschema.layout(name)
            && let Some(ColumnType::Text { charset, collation, .. }) =
                table.column(&column).map(|column| &column.kind)
            && !schema.weights.contains_key(collation)
        {
            let weights = match known.and_then(|known| known.weights.get(collation)) {
                Some(weights) => weights.clone(),
                None => Arc::new(read_weights(admin, charset, collation).await?),
            };
            schema.weights.insert(collation.clone(), weights);
        }
    }
    Ok((schema, defaults))
}

async fn read_defaults(admin: &mut Admin) -> Result<ServerDefaults> {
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

/// `information_schema` would give them without introducers, column lists and characters of four bytes.
async fn read_view_texts(admin: &mut Admin, database: &str, schema: &mut Schema) -> Result<()> {
    for name in schema.views.keys() {
        let described = format!(
            "SELECT {} FROM information_schema.columns WHERE table_schema = {} AND table_name = {} ORDER BY ordinal_position",
            columns::SELECTED,
            quote::text(database),
            quote::text(name)
        );
        let described = admin.rows::<Row>(described).await?.iter().map(columns::parse).collect();
        let sql = format!("SHOW CREATE VIEW {}", quote::table(database, name));
        match admin.row::<(String, Vec<u8>, String, String)>(sql).await {
            Ok((_, create, _, collation)) => schema.view_texts.extend(
                ViewText::read(create, collation, described).map(|text| (name.clone(), text)),
            ),
            // It is gone, or the gate's account may not read it.
            Err(error) if error_code(&error).is_some() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

async fn read_paddings(
    admin: &mut Admin,
    known: Option<&Schema>,
    schema: &mut Schema,
) -> Result<()> {
    let columns = schema.tables.values().flat_map(|table| &table.columns);
    for collation in columns.filter_map(|column| column.collation.as_ref()) {
        if schema.paddings.contains_key(collation) {
            continue;
        }
        let padding = match known.and_then(|known| known.paddings.get(collation)) {
            Some(padding) => padding.clone(),
            None => {
                let charset = quote::name(collation.split('_').next().unwrap_or_default());
                let space =
                    format!("CONVERT(' ' USING {charset}) COLLATE {}", quote::name(collation));
                admin.row(format!("SELECT IF({space} = '', WEIGHT_STRING({space}), X'')")).await?
            }
        };
        schema.paddings.insert(collation.clone(), padding);
    }
    Ok(())
}

async fn read_tables(admin: &mut Admin, database: &str, schema: &mut Schema) -> Result<()> {
    let columns = format!(
        "SELECT c.table_name t, t.table_collation tc, {} FROM information_schema.columns c JOIN information_schema.tables t ON t.table_name = c.table_name \
         WHERE c.table_schema = {database} AND t.table_schema = {database} AND t.table_type = 'BASE TABLE' ORDER BY 1, ordinal_position",
        columns::SELECTED
    );
    for row in admin.rows::<Row>(columns).await? {
        let table =
            schema.tables.entry(cell(&row, "t").context("a table has no name")?).or_default();
        table.collation = cell(&row, "tc").unwrap_or_default();
        table.columns.push(columns::parse(&row));
    }
    let unique = format!(
        "SELECT table_name, index_name, column_name, sub_part IS NOT NULL FROM information_schema.statistics \
         WHERE table_schema = {database} AND non_unique = 0 ORDER BY 1, 2, seq_in_index"
    );
    for (table, index, column, prefix_only) in
        admin.rows::<(String, String, Option<String>, bool)>(unique).await?
    {
        if let Some(table) = schema.tables.get_mut(&table) {
            table
                .unique_keys
                .entry(index)
                .or_default()
                .push(KeyPart { column: column.unwrap_or_default(), prefix_only });
        }
    }
    let foreign = format!(
        "SELECT k.table_name, k.constraint_name, k.referenced_table_name, column_name, referenced_column_name, \
         update_rule IN ('CASCADE', 'SET NULL') OR delete_rule = 'SET NULL' \
         FROM information_schema.key_column_usage k JOIN information_schema.referential_constraints r USING (constraint_name, table_name) \
         WHERE k.table_schema = {database} AND r.constraint_schema = {database} AND k.referenced_table_name IS NOT NULL ORDER BY 1, 2, ordinal_position"
    );
    for (table, name, parent, ours, theirs, rewrites) in
        admin.rows::<(String, String, String, String, String, bool)>(foreign).await?
    {
        if let Some(table) = schema.tables.get_mut(&table) {
            let key = table.foreign_keys.entry(name).or_default();
            (key.parent, key.rewrites_columns) = (parent, rewrites);
            key.columns.push((ours, theirs));
        }
    }
    Ok(())
}

/// Takes the weights of the ASCII characters from MySQL, and keeps them only if every pair of
/// characters weighs what its two halves do. In Czech, for one, `ch` is a single letter.
async fn read_weights(admin: &mut Admin, charset: &str, collation: &str) -> Result<Weights> {
    let weigh = |text: &str| {
        format!(
            "WEIGHT_STRING(CONVERT({text} USING {}) COLLATE {})",
            quote::name(charset),
            quote::name(collation)
        )
    };
    let ascii = "WITH RECURSIVE c (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM c WHERE n < 127)";
    let singles: Vec<Vec<u8>> = admin
        .rows(format!("{ascii} SELECT {} FROM c ORDER BY n", weigh("CHAR(n USING ascii)")))
        .await?;
    let pairs =
        format!("{ascii} SELECT a.n, b.n, {} FROM c a, c b", weigh("CHAR(a.n, b.n USING ascii)"));
    let pairs: Vec<(usize, usize, Vec<u8>)> = admin.rows(pairs).await?;
    let mut weights = Weights {
        levels: collation.contains("_0900_") && !collation.ends_with("_bin"),
        ..Weights::default()
    };
    let singles: BTreeMap<usize, &[u8]> =
        singles.iter().map(|single| weights.first_level(single)).enumerate().collect();
    let single = |code: usize| singles.get(&code).copied().unwrap_or_default();
    if pairs
        .iter()
        .all(|(a, b, both)| weights.first_level(both) == [single(*a), single(*b)].concat())
    {
        weights.ascii = singles.values().map(|weight| weight.to_vec()).collect();
    }
    weights.space = single(usize::from(b' ')).to_vec();
    Ok(weights)
}
