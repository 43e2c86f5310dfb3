//! The statements that end a transaction, or shape the next.

use crate::backend::failure::Failure;
use crate::catalog::View;
use crate::gate::session::Session;
use crate::gate::session::request::{Bindings, Request};
use crate::routing::plan::Plan;
use crate::sql::control::transaction::Characteristic;
use crate::sql::text::Text;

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

/// A snapshot must be taken now, so every shard of the selected keyspace joins at once.
pub(super) async fn take_snapshots(
    session: &mut Session,
    text: &Text<'_>,
    (view, plan): (&View, &Plan),
) -> Result<(), Failure> {
    let Some(selected) = session.vars.target.database.as_deref() else { return Ok(()) };
    let plan = Plan { keyspace: Some(selected.into()), uses_tables: true, ..plan.clone() };
    let request = session.executor().request(text, Bindings::None, &plan, view)?;
    for shard in request.targeted.map_or(request.serving().shards.as_slice(), std::slice::from_ref)
    {
        if let Err(failure) = session.executor().connect(&request, shard).await {
            session.driver().roll_back().await;
            return Err(failure);
        }
    }
    Ok(())
}
