//! Takes a statement through the rules of the tables that are moving, or have moved: it waits out a
//! switch of them, and then follows them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::run_instead;
use crate::backend::failure::{Failure, FailureKind};
use crate::buffer::{
    self,
    machine::{Cause, End},
};
use crate::catalog::View;
use crate::catalog::holds::{Pass, TableHold};
use crate::catalog::rules::{Rules, Ruling};
use crate::gate::client::ExecResult;
use crate::gate::session::Session;
use crate::gate::session::request::Bindings;
use crate::sql::split::Lexed;
use crate::sql::text::Text;
use crate::topology::names::TabletType;
use crate::wire::error::Code;

/// How long a transaction waits for a hold to drain, before it is taken to be in the way of that.
const RECONSIDER: Duration = Duration::from_millis(50);

/// What one transaction has to do with moving tables.
#[derive(Debug, Default)]
pub struct Passes {
    held: Vec<Pass>,
    /// When it first read, and what keeps the holds of that time from being forgotten.
    snapshot: Option<(Instant, Vec<Arc<()>>)>,
}

/// Gives the passes back, unless a transaction or table locks go on.
#[inline]
pub fn end_statement(session: &mut Session) {
    session.conns.last_switch = None;
    let Passes { held, snapshot } = &session.passes;
    if (!held.is_empty() || snapshot.is_some())
        && !session.txn.is_open()
        && !session.conns.any(|conn| conn.pins.locked_tables)
    {
        session.passes = Passes::default();
    }
}

fn ruling(
    session: &Session,
    text: &Text<'_>,
    view: &View,
    rules: &Rules,
) -> Result<Arc<Ruling>, Failure> {
    let Session { caller, vars, conns, .. } = session;
    // A standby lacks the session's own writes, and grants for accounts that are not the gate's.
    let needs_live = conns.last_write(vars).is_some() || caller.account.backend.is_some();
    let tablet_type = if needs_live { TabletType::Primary } else { vars.target.tablet_type };
    Ok(rules.ruling(text, vars.context(view), tablet_type)?)
}

async fn wait(session: &mut Session, hold: &TableHold, since: Instant) -> Result<(), Failure> {
    let limit = session.caller.gate.directory.monitor.settings().buffer.limits.request_timeout;
    if since.elapsed() > limit {
        buffer::requests(Cause::Cutover, End::RequestTimeout).increment(1);
        let why = "its switch has not ended; held for cutover until buffer.request_timeout";
        return Err(Failure::not_sent(FailureKind::Unavailable, "a table that is moving", why));
    }
    session.client.wait_for("the switch of a table".into(), hold.wait(RECONSIDER)).await
}

/// Returns when the statement may run, with what it must become first.
pub async fn admit(session: &mut Session, text: &Text<'_>) -> Result<Option<Arc<Ruling>>, Failure> {
    let mut held_since = None;
    loop {
        let view = session.caller.gate.directory.view();
        let Some(rules) = &view.rules else { return Ok(None) };
        let ruling = ruling(session, text, &view, rules)?;
        let may_block = session.txn.has_other_than(None)
            && held_since.is_some_and(|since: Instant| since.elapsed() >= RECONSIDER);
        if let Some(hold) =
            ruling.holds.iter().find(|hold| !hold.enter(&mut session.passes.held, may_block))
        {
            wait(session, hold, *held_since.get_or_insert_with(Instant::now)).await?;
        } else if ruling.holds.is_empty()
            || Arc::ptr_eq(&view, &session.caller.gate.directory.view())
        {
            if held_since.is_some() {
                buffer::requests(Cause::Cutover, End::Released).increment(1);
            }
            check_snapshot(session, &view, &ruling)?;
            // A transaction keeps its replicas, and may come to the tables later.
            let holds = if session.txn.autocommits() { &ruling.holds } else { &rules.holds };
            session.conns.last_switch = holds.iter().filter_map(|hold| hold.ended()).max();
            if ruling.redirect.reads_snapshot
                && session.passes.snapshot.is_none()
                && !rules.holds.is_empty()
            {
                let readers = rules.holds.iter().map(|hold| hold.readers.clone());
                session.passes.snapshot = Some((Instant::now(), readers.collect()));
            }
            return Ok(Some(ruling).filter(|own| own.redirect.changes_statement()));
        }
    }
}

/// A snapshot from before a switch shows the new tables as they were while they were being filled. MySQL
/// has the same error for a table that an ALTER has copied.
fn check_snapshot(session: &Session, view: &View, ruling: &Ruling) -> Result<(), Failure> {
    let Session { vars, conns, txn, passes, .. } = session;
    let Some((since, _)) = passes.snapshot.as_ref().filter(|_| ruling.redirect.reads_snapshot)
    else {
        return Ok(());
    };
    let level = vars.settings().get("transaction_isolation").unwrap_or(&view.defaults.isolation);
    let is_joined =
        |database: &str| conns.any(|conn| *conn.keyspace == *database && txn.contains(conn.id));
    let is_stale = |hold: &Arc<TableHold>| {
        hold.has_moved_since(*since)
            && ruling
                .redirect
                .objects
                .iter()
                .any(|own| hold.covers(&own.database, &own.name) && is_joined(&own.database))
    };
    if txn.repeats_reads(level.starts_with("READ-")) && ruling.holds.iter().any(is_stale) {
        return Err(Code::DEFINITION_CHANGED
            .with("Table definition has changed, please retry transaction")
            .into());
    }
    Ok(())
}

/// Does `work` with the statement as the ruling makes it.
pub async fn redirected<T>(
    session: &mut Session,
    text: &Text<'_>,
    Ruling { redirect, .. }: &Ruling,
    work: impl AsyncFnOnce(&mut Session, &Lexed) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let lexed = Lexed::whole(redirect.rewrite(text), text.dialect)?;
    let selected =
        redirect.database.clone().map(|database| session.vars.target.database.replace(database));
    let outcome = work(session, &lexed).await;
    if let Some(selected) = selected {
        session.vars.target.database = selected;
    }
    outcome
}

/// `None` if the statement is to run as it is.
pub async fn run(
    session: &mut Session,
    text: &Text<'_>,
    bindings: Bindings<'_>,
) -> Option<ExecResult> {
    Some(match admit(session, text).await.transpose()? {
        Ok(ruling) => {
            let run = async |session: &mut Session, lexed: &Lexed| {
                run_instead(session, &lexed.text(), bindings).await
            };
            redirected(session, text, &ruling, run).await
        }
        Err(failure) => Err(failure),
    })
}

/// A table that is missing may have been fenced by a switch that this gate is late to hear of.
pub async fn unless_fenced(session: &Session, failure: Failure) -> Failure {
    if !failure.error.is(Code::NO_SUCH_TABLE) || session.passes.held.is_empty() {
        return failure;
    }
    session.caller.gate.directory.try_to_catch_up().await;
    match session.passes.held.iter().any(Pass::is_outdated) {
        true => failure.with_kind(FailureKind::StalePlan),
        false => failure,
    }
}
