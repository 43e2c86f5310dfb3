//! Keeps stored programs at work on the side that takes a workflow's writes, and only there.
//!
//! The other side has no triggers, since the flow brings their effects. A switch makes them there once
//! it has every write, and ends the flow's writers to do so. A writer that starts drops those that it
//! finds. Events and privileged routines can write past the fence, so a switch turns them off on the
//! side that it leaves, and [`Programs::settle`] turns them on wherever the writes are afterwards.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep};

use super::WorkflowContext;
use super::objects::read_objects;
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::sql::ddl::event;
use crate::sql::lexer::Dialect;
use crate::sql::quote;
use crate::sql::split::Lexed;
use crate::topology::table_work::Object;
use crate::topology::workflow::{Provisions, Stage};
use crate::vstream::shard_stream::OWN_DDL;
use crate::vstream::source::Source;

const JOB: &str = "programs";
const POLL: Duration = Duration::from_millis(20);
/// How long a switch waits for a moment at which no event runs or is about to.
const PATIENCE: Duration = Duration::from_secs(30);

/// In the order in which those of one table fire.
async fn list_triggers(server: &mut Source, keyspace: &str) -> Result<Vec<[String; 2]>> {
    let sql =
        "SELECT 'TRIGGER', trigger_name FROM information_schema.triggers WHERE trigger_schema";
    server.texts(format!("{sql} = {} ORDER BY action_order", quote::text(keyspace))).await
}

pub async fn read_triggers(context: &WorkflowContext, shard: &ShardName) -> Result<Vec<Object>> {
    let server = &mut context.primary(shard).await?;
    let listed = list_triggers(server, &context.keyspace).await?;
    read_objects(server, &context.keyspace, listed).await
}

async fn drop_triggers(server: &mut Source, keyspace: &str) -> Result<()> {
    for [_, name] in list_triggers(server, keyspace).await? {
        server.query(format!("DROP TRIGGER IF EXISTS {}", quote::table(keyspace, &name))).await?;
    }
    Ok(())
}

/// For a writer that has its job, before it writes.
pub(super) async fn clear_triggers(
    context: &WorkflowContext,
    flow: &str,
    server: &mut Source,
) -> Result<()> {
    if list_triggers(server, &context.keyspace).await?.is_empty() {
        return Ok(());
    }
    context.term.sync().await?;
    let snapshot = context.term.snapshot();
    let mut workflows = snapshot.keyspace(&context.keyspace)?.workflows.values();
    ensure!(
        workflows.any(|own| own.flow() == flow && own.stage != Stage::Switching),
        "writes are moving to this shard"
    );
    drop_triggers(server, &context.keyspace).await
}

/// The text of an event that does not run.
pub fn disabled(event: &Object) -> Result<Vec<u8>> {
    let lexed = Lexed::whole(event.sql.clone(), Dialect::default()).ok();
    let edited = lexed.and_then(|lexed| event::disabled(&lexed.text()));
    edited.with_context(|| format!("cannot read event `{}`", event.name))
}

/// The stored programs of one workflow.
pub struct Programs {
    pub context: WorkflowContext,
    pub provisions: Provisions,
}

impl Programs {
    async fn set_security(&self, server: &mut Source, security: &str) -> Result<()> {
        for (kind, name) in &self.provisions.privileged {
            let name = quote::table(&self.context.keyspace, name);
            server.query(format!("{OWN_DDL}ALTER {kind} {name} SQL SECURITY {security}")).await?;
        }
        Ok(())
    }

    /// Enables the events that this shard is to run, or disables them.
    async fn set_events(&self, shard: &ShardName, status: &str) -> Result<Source> {
        let (keyspace, mut server) =
            (&self.context.keyspace, self.context.fenced_connection(shard, JOB).await?);
        // ALTER EVENT gives an event the session's account and character sets.
        let sql = format!(
            "SELECT event_name, definer, character_set_client, collation_connection FROM information_schema.events \
             WHERE event_schema = {} AND (status = 'ENABLED') <> {}",
            quote::text(keyspace),
            status == "ENABLE"
        );
        for [name, definer, charset, collation] in server.texts(sql).await? {
            if self.provisions.runs(shard, &name)
                || (status != "ENABLE" && self.provisions.events.contains_key(&name))
            {
                let (user, host) = definer.rsplit_once('@').unwrap_or_default();
                let (user, host, name) =
                    (quote::name(user), quote::name(host), quote::table(keyspace, &name));
                let sql = format!("{OWN_DDL}ALTER DEFINER = {user}@{host} EVENT {name} {status}");
                let [charset, collation] =
                    [if sql.is_ascii() { &charset } else { "utf8mb4" }, &collation]
                        .map(quote::text);
                server
                    .query(format!(
                        "SET character_set_client = {charset}, collation_connection = {collation}"
                    ))
                    .await?;
                server.query(sql).await.with_context(|| format!("event {name}"))?;
            }
        }
        Ok(server)
    }

    /// Whether an event is running, or will be due within `margin`. One that is due more often than
    /// that cannot be waited out. Longer intervals are taken by a unit that every time zone keeps.
    async fn is_busy(&self, server: &mut Source, margin: Duration) -> Result<bool> {
        let (keyspace, margin) = (quote::text(&self.context.keyspace), margin.as_secs() + 1);
        let period = "CASE WHEN interval_field = 'SECOND' THEN interval_value WHEN interval_field LIKE '%SECOND' THEN 1 \
            WHEN interval_field LIKE '%MINUTE' THEN 60 ELSE 900 END";
        let sql = format!(
            "SELECT EXISTS(SELECT 1 FROM performance_schema.threads \
               WHERE name = 'thread/sql/event_worker' AND IFNULL(processlist_db = {keyspace}, TRUE)) \
             OR EXISTS(SELECT 1 FROM (SELECT {period} period, TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(), starts) ahead \
               FROM information_schema.events WHERE event_schema = {keyspace} AND status = 'ENABLED' AND starts IS NOT NULL) e \
               WHERE period > {margin} + 1 AND (ahead % period + period) % period <= {margin})"
        );
        Ok(server.row(sql).await? == ["1"])
    }

    /// Waits, if that does not take long, for a moment at which a switch would miss no run of an event.
    pub async fn await_lull(&self, shards: &[ShardName], limit: Duration) -> Result<()> {
        let began = Instant::now();
        for shard in shards {
            let server = &mut self.context.primary(shard).await?;
            while began.elapsed() < PATIENCE && self.is_busy(server, limit).await? {
                sleep(POLL * 5).await;
            }
        }
        Ok(())
    }

    /// Returns when none of the events runs there any more, with those that still have runs to come.
    pub async fn stop_events(&self, shards: &[ShardName]) -> Result<Vec<String>> {
        let (began, mut left) = (Instant::now(), Vec::new());
        for shard in shards {
            let server = &mut self.set_events(shard, "DISABLE").await?;
            while self.is_busy(server, Duration::ZERO).await? {
                ensure!(
                    began.elapsed() < PATIENCE,
                    "an event has been running on shard {shard} for over {PATIENCE:?}; switch when it has ended"
                );
                sleep(POLL).await;
            }
            let sql = format!(
                "SELECT event_name FROM information_schema.events WHERE event_schema = {} AND (execute_at IS NULL OR last_executed IS NULL)",
                quote::text(&self.context.keyspace)
            );
            let is_own = |name: &String| self.provisions.runs(shard, name);
            left.extend(server.texts(sql).await?.into_iter().map(|[name]| name).filter(is_own));
        }
        let is_elsewhere =
            |name: &&String| !shards.iter().any(|shard| self.provisions.runs(shard, name));
        Ok(left
            .into_iter()
            .chain(self.provisions.events.keys().filter(is_elsewhere).cloned())
            .collect())
    }

    /// Leaves no routine of a fenced shard able to write there, and returns its last position.
    pub async fn leave(&self, shard: &ShardName) -> Result<GtidSet> {
        let server = &mut self.context.fenced_connection(shard, JOB).await?;
        self.set_security(server, "INVOKER").await?;
        server.visible().await
    }

    /// Makes a shard that has all the writes of its `sources` ready for clients' own.
    pub async fn arrive(
        &self,
        shard: &ShardName,
        sources: &[ShardName],
        triggers: &[Object],
    ) -> Result<()> {
        let server = &mut self.context.fenced_connection(shard, JOB).await?;
        self.set_security(server, "DEFINER").await?;
        if triggers.is_empty() {
            return Ok(());
        }
        for source in sources.iter().filter(|source| source.overlaps(shard)) {
            self.context.take_job(server, &self.context.applying(source)).await?;
        }
        drop_triggers(server, &self.context.keyspace).await?;
        server.query(format!("USE {}", quote::name(&self.context.keyspace))).await?;
        for Object { name, settings, sql, .. } in triggers {
            server.query(format!("SET {settings}")).await?;
            server
                .query(sql)
                .await
                .with_context(|| format!("cannot create trigger `{name}` on shard {shard}"))?;
        }
        Ok(())
    }

    /// For the shards that take the writes, whatever has become of a switch. It can be repeated.
    pub async fn settle(&self, shards: &[ShardName]) -> Result<()> {
        for shard in shards {
            self.set_security(&mut self.context.fenced_connection(shard, JOB).await?, "DEFINER")
                .await?;
            self.set_events(shard, "ENABLE").await?;
        }
        Ok(())
    }
}
