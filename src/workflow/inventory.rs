//! What a keyspace's servers say of its objects, beyond what the gate needs to route statements.

use std::collections::BTreeMap;

use anyhow::Result;

use super::WorkflowContext;
use super::objects::{Object, read_objects};
use crate::backend::access::Permission;
use crate::routing::program::{Source, SourceKind};
use crate::routing::range::ShardName;
use crate::sql::lexer::Dialect;
use crate::sql::quote;
use crate::sql::split::Lexed;

#[derive(Debug, Clone, Default)]
pub struct TableFacts {
    pub engine: String,
    /// By InnoDB's statistics, on all of the shards.
    pub rows: u64,
    pub bytes: u64,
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
    pub defined: Vec<Defined>,
    /// The account in whose name the gate writes.
    pub own_account: String,
}

fn as_procedure(event: &Object, sql_mode: &str) -> Source {
    let dialect = Dialect::default().with_sql_mode(sql_mode);
    let body = Lexed::whole(event.sql.clone(), dialect).ok().and_then(|lexed| {
        let text = lexed.text();
        let start = (0..text.len()).find(|&at| text.is(at, "DO"))? + 1;
        Some(String::from_utf8_lossy(text.source(start..text.len())).into())
    });
    let (name, kind) = (event.name.clone(), SourceKind::Procedure);
    Source { name, kind, body, digest: 0, dialect, is_strict: false, parameters: Vec::new() }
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
                let table =
                    found.tables.entry(name).or_insert(TableFacts { engine, rows: 0, bytes: 0 });
                table.rows += rows.parse().unwrap_or(0);
                table.bytes += bytes.parse().unwrap_or(0);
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
            let sql = format!(
                "SELECT event_name, sql_mode FROM information_schema.events \
                 WHERE event_schema = {keyspace} AND status = 'ENABLED' AND @@event_scheduler = 'ON'"
            );
            let running: Vec<[String; 2]> = server.texts(sql).await?;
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
