//! The connection on which a gather keeps its temporary tables. It is part of no transaction, comes
//! from a pool of its own, and is reset or closed before anyone else has it.

use std::sync::Arc;

use super::relay::{Rows, interrupted};
use super::request::Request;
use super::sources::{layout, read_columns};
use super::{ExecResult, Session};
use crate::backend::failure::Failure;
use crate::backend::pool::{ConnAffinity, Lease};
use crate::backend::settings::Settings;
use crate::health::shard::Shard;
use crate::routing::plan::{InsertId, Plan};
use crate::sql::splice::Outbound;
use crate::sql::text::Text;
use crate::wire::cells::RowFormat;
use crate::wire::command;

/// MySQL frees the disk space of a session's temporary tables only when it ends.
const MAX_KEPT_BYTES: u64 = 8 << 20;

pub struct Scratch {
    /// `None` once it is lost.
    lease: Option<Lease>,
    shard: Arc<Shard>,
    /// How much has been stored on it.
    pub bytes: u64,
}

/// Under these, every value that a table can hold is stored as it comes.
fn own_settings() -> Settings {
    let settings = [
        ("autocommit", "ON"),
        ("sql_mode", "ALLOW_INVALID_DATES"),
        ("explicit_defaults_for_timestamp", "ON"),
        ("character_set_client", "utf8mb4"),
        ("character_set_results", "utf8mb4"),
        ("collation_connection", "utf8mb4_0900_ai_ci"),
    ];
    Settings::default().with(settings.map(|(name, value)| (name, Some(value))))
}

/// MySQL 8.4 can lose the WHERE of `NOT IN (SELECT … FROM d WHERE …)` where `d` is a query with a
/// LIMIT, unless it materializes the subquery. The few rows of a copy would lead it not to.
fn may_lose_condition(text: &Text<'_>) -> bool {
    let starts_subquery = |at| {
        text.is_any(at, &["IN", "ALL", "ANY", "SOME"])
            && text.is(at + 1, "(")
            && text.is_any(at + 2, &["SELECT", "WITH", "("])
    };
    let is_inner_limit =
        |at| text.is(at, "LIMIT") && (at..text.len()).take(5).any(|at| text.is(at, ")"));
    (0..text.len()).any(starts_subquery) && (0..text.len()).any(is_inner_limit)
}

impl Scratch {
    pub fn lease(&mut self) -> Result<&mut Lease, Failure> {
        self.lease.as_mut().ok_or_else(|| {
            Failure::unanswered(format_args!("shard {}", self.shard.id), "it had the gathered rows")
        })
    }

    /// Readies it for the gate's own SQL.
    pub async fn for_gate(&mut self) -> Result<&mut Lease, Failure> {
        let lease = self.lease()?;
        lease.configure(&own_settings()).await?;
        Ok(lease)
    }

    /// Starts a query of the gate's, whose rows the caller must read.
    pub async fn read(&mut self, sql: &[u8]) -> Result<RowFormat, Failure> {
        let lease = self.for_gate().await?;
        lease.link.out.command(command::QUERY, sql);
        lease.send().await?;
        Ok(layout(&read_columns(lease).await?, false)?)
    }

    pub async fn release(self) {
        if let Some(mut lease) =
            self.lease.filter(|lease| !lease.busy && self.bytes <= MAX_KEPT_BYTES)
            && lease.reset().await.is_ok()
        {
            lease.release();
        }
    }
}

impl Session {
    /// On the tablet where a statement without tables would run.
    pub(super) async fn open_scratch(&mut self, request: &Request<'_>) -> Result<Scratch, Failure> {
        let index = self.any_connection(request).await?;
        let held = &self.held[index];
        let (pool, identity, shard) =
            (held.lease.pool().scratch(), held.lease.identity.clone(), held.shard.clone());
        self.release_free();
        let wish = ConnAffinity {
            identity: &identity,
            settings: &Settings::default(),
            session: self.state.token,
        };
        Ok(Scratch { lease: Some(pool.lease(wish).await?), shard, bytes: 0 })
    }

    pub(super) fn check_not_killed(&self) -> Result<(), Failure> {
        if self.registered.handle.activity.lock().killed { Err(interrupted()) } else { Ok(()) }
    }

    /// Runs the client's statement there, with the session's settings and variables.
    pub(super) async fn on_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
        statement: &Outbound<'_>,
        mut rows: Rows,
    ) -> ExecResult {
        let plan =
            Plan { reads_only: true, insert_id: InsertId::Unchanged, ..request.plan.clone() };
        let mut settings = self.state.settings.with([("autocommit", Some("ON"))]);
        if may_lose_condition(request.text) {
            let switches = settings
                .get("optimizer_switch")
                .unwrap_or("subquery_materialization_cost_based=on");
            let switches =
                switches.replace("materialization_cost_based=on", "materialization_cost_based=off");
            settings = settings.with([("optimizer_switch", Some(switches.as_str()))]);
        }
        let settings = Some(settings);
        let request = &Request { plan: &plan, settings, transactional: false, ..request.clone() };
        let pool = scratch.lease()?.pool().clone();
        let index = self.held.len();
        self.held.extend(
            scratch
                .lease
                .take()
                .map(|lease| super::ShardConn::new(request, scratch.shard.clone(), lease)),
        );
        let outcome = async {
            self.make_ready(request, index).await?;
            self.send(request, index, statement, &mut rows).await?;
            self.receive(request, index, &mut rows).await
        };
        let outcome = outcome.await;
        scratch.lease = self
            .held
            .pop_if(|held| Arc::ptr_eq(held.lease.pool(), &pool))
            .map(|held| held.lease)
            .filter(|lease| !lease.busy);
        // What the statement left there could not be read back.
        outcome.and_then(|ending| scratch.lease().map(|_| ending))
    }
}
