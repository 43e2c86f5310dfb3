//! What a keyspace's servers say of its objects, beyond what the gate needs to route statements.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::WorkflowContext;
use super::objects::read_objects;
use crate::backend::access::Permission;
use crate::routing::program::{Source, SourceKind};
use crate::routing::range::ShardName;
use crate::sql::ddl::event;
use crate::sql::lexer::Dialect;
use crate::sql::quote;
use crate::sql::split::Lexed;
use crate::topology::table_work::Object;
use crate::vstream::source;

#[derive(Debug, Clone, Default)]
pub struct TableFacts {
    pub engine: String,
    /// By InnoDB's statistics, on all of the shards.
    pub rows: u64,
    pub bytes: u64,
    /// A table of another database whose foreign key refers to it.
    pub outside_child: Option<String>,
}

/// An object that runs with the rights of the account that defines it.
#[derive(Debug, Clone)]
pub struct Defined {
    /// As in `SHOW CREATE`.
    pub kind: String,
    pub name: String,
    pub definer: String,
}

#[derive(Debug, Clone, Default)]
pub struct Inventory {
    pub tables: BTreeMap<String, TableFacts>,
    /// The events that some shard runs, each as a procedure with its body.
    pub events: BTreeMap<String, Source>,
    /// The names of those that each shard runs.
    pub running: BTreeMap<ShardName, BTreeSet<String>>,
    pub defined: Vec<Defined>,
    /// The account in whose name the gate writes.
    pub own_account: String,
}

fn as_procedure(event: &Object, sql_mode: &str) -> Source {
    let dialect = Dialect::default().with_sql_mode(sql_mode);
    let lexed = Lexed::whole(event.sql.clone(), dialect).ok();
    let body =
        lexed.and_then(|lexed| Some(String::from_utf8_lossy(event::body(&lexed.text())?).into()));
    let (name, kind) = (event.name.clone(), SourceKind::Procedure);
    Source { name, kind, body, digest: 0, dialect, is_strict: false, parameters: Vec::new() }
}

/// The name and the `sql_mode` of each.
pub(super) async fn running_events(
    server: &mut source::Source,
    keyspace: &str,
) -> Result<Vec<[String; 2]>> {
    let sql = "SELECT event_name, sql_mode FROM information_schema.events WHERE status = 'ENABLED' AND @@event_scheduler = 'ON'";
    server.texts(format!("{sql} AND event_schema = {}", quote::text(keyspace))).await
}

impl Inventory {
    pub async fn read(context: &WorkflowContext, shards: &[ShardName]) -> Result<Self> {
        let (backend, keyspace) =
            (&context.engine.directory.monitor.backend, quote::text(&context.keyspace));
        let own = backend.keyspace_account(&context.keyspace, Permission::ReadWrite).user;
        let mut found = Self { own_account: format!("{own}@%"), ..Self::default() };
        for shard in shards {
            let server = &mut context.primary(shard).await?;
            server.query("SET information_schema_stats_expiry = 0").await?;
            let sql = format!(
                "SELECT table_name, engine, table_rows, data_length + index_length FROM information_schema.tables \
                 WHERE table_schema = {keyspace} AND table_type = 'BASE TABLE'"
            );
            for [name, engine, rows, bytes] in server.texts(sql).await? {
                let table = found
                    .tables
                    .entry(name)
                    .or_insert(TableFacts { engine, ..TableFacts::default() });
                table.rows += rows.parse().unwrap_or(0);
                table.bytes += bytes.parse().unwrap_or(0);
            }
            // It shows also the databases that the account may not see.
            let sql = format!(
                "SELECT SUBSTRING(ref_name, INSTR(ref_name, '/') + 1), REPLACE(for_name, '/', '.') \
                 FROM (SELECT REPLACE(ref_name, '@002d', '-') ref_name, REPLACE(for_name, '@002d', '-') for_name FROM information_schema.innodb_foreign) f \
                 WHERE SUBSTRING_INDEX(ref_name, '/', 1) = {keyspace} AND SUBSTRING_INDEX(for_name, '/', 1) <> {keyspace}"
            );
            for [parent, child] in server.texts(sql).await? {
                found.tables.entry(parent).and_modify(|table| table.outside_child = Some(child));
            }
            if shards.first() == Some(shard) {
                for list in [
                    "routine_type, routine_name, definer FROM information_schema.routines WHERE security_type = 'DEFINER' AND routine_schema",
                    "'VIEW', table_name, definer FROM information_schema.views WHERE security_type = 'DEFINER' AND table_schema",
                    "'TRIGGER', trigger_name, definer FROM information_schema.triggers WHERE trigger_schema",
                    "'EVENT', event_name, definer FROM information_schema.events WHERE event_schema",
                ] {
                    let rows = server.texts(format!("SELECT {list} = {keyspace}")).await?;
                    found.defined.extend(rows.into_iter().map(|[kind, name, definer]| Defined {
                        kind,
                        name,
                        definer,
                    }));
                }
            }
            let running = running_events(server, &context.keyspace).await?;
            found
                .running
                .insert(shard.clone(), running.iter().map(|[name, _]| name.clone()).collect());
            let listed = running.iter().map(|[name, _]| ["EVENT".into(), name.clone()]).collect();
            for (event, [name, mode]) in
                read_objects(server, &context.keyspace, listed).await?.iter().zip(running)
            {
                found.events.insert(name, as_procedure(event, &mode));
            }
        }
        Ok(found)
    }
}
