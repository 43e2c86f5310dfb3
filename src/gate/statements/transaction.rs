//! The statements that end a transaction, shape the next, or ask about an earlier one.

use std::time::Duration;

use crate::backend::access::Permission;
use crate::backend::decisions;
use crate::backend::failure::{Failure, FailureKind};
use crate::catalog::View;
use crate::clock;
use crate::gate::session::Session;
use crate::gate::session::caller::Caller;
use crate::gate::session::request::{Bindings, Request};
use crate::routing::plan::Plan;
use crate::sql::control::transaction::{Characteristic, asked_id};
use crate::sql::text::Text;
use crate::wire::error::Code;
use crate::wire::rows::Rows;
use crate::xa::{BadId, ShardTag, TransactionId, Verdict};

const LOOK_UP_LIMIT: Duration = Duration::from_secs(5);

/// `COMMIT` or `ROLLBACK`. What the client leaves unsaid is up to `completion_type`.
pub(super) async fn end(
    session: &mut Session,
    commit: bool,
    chain: Option<bool>,
    release: Option<bool>,
) -> Result<(), Failure> {
    let completion = session.vars.settings().get("completion_type");
    let chain = chain.unwrap_or(completion == Some("CHAIN"));
    let release = release.unwrap_or(completion == Some("RELEASE"));
    session.driver().end(commit, chain).await?;
    if release {
        session.client.close_after_reply();
    }
    Ok(())
}

/// The implicit commit before DDL. MySQL makes none for a statement that does not parse.
pub(super) async fn commit_before(
    session: &mut Session,
    request: &Request<'_>,
) -> Result<(), Failure> {
    if session.txn.has_other_than(None) {
        session.executor().check_syntax(request).await?;
    }
    session.driver().commit().await
}

/// `SET TRANSACTION`.
pub(super) async fn set_next(session: &mut Session, request: &Request<'_>) -> Result<(), Failure> {
    session.executor().check_syntax(request).await?;
    session.driver().set_next(Characteristic::of(request.text))
}

/// Every shard of the selected keyspace joins at once. Any other keyspace does at its first use.
pub(super) async fn take_snapshots(
    session: &mut Session,
    text: &Text<'_>,
    (view, plan): (&View, &Plan),
) -> Result<(), Failure> {
    let Some(selected) = session.vars.target.database.as_deref() else { return Ok(()) };
    let plan = Plan { keyspace: Some(selected.into()), uses_tables: true, ..plan.clone() };
    let request = session.executor().request(text, Bindings::None, &plan, view)?;
    let taken = session.executor().join_snapshots(&request).await;
    if taken.is_err() {
        session.driver().roll_back().await;
    } else if !session.txn.repeats_reads(request.reads_committed(&session.vars)) {
        let words = "WITH CONSISTENT SNAPSHOT has no effect below REPEATABLE READ";
        session.vars.diagnostics.for_end.push(Code::GENERAL.with(words));
    }
    taken
}

/// `SHOW TRANSACTION STATUS`. A transaction that is still undecided is rolled back by it.
pub(super) async fn status(
    session: &Session,
    text: &Text<'_>,
    view: &View,
) -> Result<Rows, Failure> {
    let id: TransactionId = asked_id(text)?
        .parse()
        .map_err(|bad: BadId| Code::WRONG_ARGUMENTS.with(bad.to_string()))?;
    let Caller { gate, account, .. } = &session.caller;
    let writable = view
        .keyspaces
        .values()
        .filter(|own| account.permission(&own.name) == Some(Permission::ReadWrite));
    let mut shards = writable.flat_map(|keyspace| keyspace.shards.values());
    let decider = shards.find(|shard| ShardTag::of(&shard.id) == id.decider);
    // The row for an id of the far future would not be deleted until then.
    let is_plausible = u64::from(id.began) < clock::epoch_seconds() + 3600;
    let mut verdict = None;
    if let Some(shard) = decider.filter(|_| is_plausible) {
        let look_up = async {
            let primary = shard.require_primary()?;
            decisions::look_up(
                &gate.directory.monitor.backend,
                (&primary.address, LOOK_UP_LIMIT),
                id,
            )
            .await
        };
        verdict = look_up.await.map_err(|error| {
            let cause = format!("{error:#}; ask again");
            Failure::not_sent(FailureKind::Unavailable, "cannot tell yet", cause)
        })?;
    }
    let state = match verdict {
        Some(Verdict::Commit) => "COMMITTED",
        Some(Verdict::RollBack) => "ROLLED BACK",
        None => "UNKNOWN",
    };
    Ok(Rows::of_text(&["id", "state"], [vec![id.to_string(), state.into()]]))
}
