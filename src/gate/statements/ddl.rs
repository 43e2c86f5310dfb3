//! Runs DDL on every shard. [`crate::schema`] checks it before, and records it after.

mod from_query;
mod keys;
mod shards;

use self::shards::{Sent, named_shards, on_shards, routed_shards};
use super::transaction::commit_before;
use super::{migration, temporary};
use crate::backend::failure::{Failure, Progress};
use crate::backend::settings::Settings;
use crate::catalog::Directory;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::{Executor, with_one_clock};
use crate::gate::session::Session;
use crate::gate::session::request::{Membership, Request};
use crate::routing::model::Model;
use crate::routing::schema::ObjectNames;
use crate::schema::pending::{self, PendingTable};
use crate::schema::record::AppliedDdl;
use crate::schema::unfinished::{self, DdlSession, UnfinishedDdl};
use crate::schema::{checks, objects, record, turn};
use crate::sql::ddl::{Action, Ddl, is_about_index, only_switches_keys};
use crate::sql::splice::Outbound;
use crate::sql::split::Lexed;
use crate::sql::strategy::Strategy;
use crate::task::log_failure;
use crate::topology::live::Lock;
use crate::wire::error::Code;

pub(super) async fn ddl(session: &mut Session, request: &Request<'_>) -> ExecResult {
    let text = request.text;
    let keyspace = request.keyspace;
    let ddl = Ddl::of(text);
    if temporary::is_temporary(&session.vars, request, &ddl)? {
        session.caller.require_write(&keyspace.name)?;
        return temporary::temporary_ddl(session, request, &ddl).await;
    }
    let action = Action::of(text);
    if let Ddl::Database(name) = &ddl
        && (action == Action::Drop
            || (action == Action::Create && name.as_deref() != Some(&keyspace.name)))
    {
        let message =
            "Access denied; a database is a keyspace here: see `shardgate keyspace create`";
        return Err(Code::DATABASE_DENIED.with(message).into());
    }
    session.caller.require_write(&keyspace.name)?;
    let strategy = Strategy::parse(&session.vars.options.ddl_strategy).unwrap_or_default();
    let is_by_hand = request.targeted.is_some() || request.directives.shards.is_some();
    if let Some(strategy) = strategy.filter(|_| !is_by_hand && !only_switches_keys(text)) {
        return migration::submit(session, request, &ddl, strategy).await;
    }
    run_directly(session, request, &ddl).await
}

fn check_no_workflow(
    directory: &Directory,
    request: &Request<'_>,
    ddl: &Ddl,
) -> Result<(), Failure> {
    let (snapshot, model) =
        (directory.topology.snapshot(), directory.model(&request.keyspace.name)?);
    let checked = snapshot.check_no_workflow(&model.name, "DDL", |work| {
        objects::concerns(request.text, ddl, &model, work)
    });
    Ok(checked.map_err(|why| Code::GENERAL.with(why))?)
}

pub(super) async fn run_directly(
    session: &mut Session,
    request: &Request<'_>,
    ddl: &Ddl,
) -> ExecResult {
    let (text, keyspace) = (request.text, request.keyspace);
    check_no_workflow(&session.caller.gate.directory, request, ddl)?;
    commit_before(session, request).await?;
    let request = &request.with_membership(Membership::Outside);
    if !only_switches_keys(text) {
        return change_schema(session, request, ddl).await;
    }
    let exec = &mut session.executor();
    let shards = named_shards(request)?.unwrap_or_else(|| routed_shards(exec, request));
    let pending = exec.caller.gate.directory.begin_ddl(&keyspace.name);
    let end = on_shards(exec, request, &request.whole(), (None, shards.clone())).await?.outcome?;
    if shards.len() == request.serving().shards.len() {
        pending.set_followed();
    }
    Ok(end)
}

fn is_sharded(request: &Request<'_>) -> bool {
    request.keyspace.record.vschema.sharded && request.targeted.is_none()
}

/// DDL that is being finished on named shards was checked, and recorded, when it first ran.
fn is_managed(request: &Request<'_>) -> bool {
    is_sharded(request) && request.directives.shards.is_none()
}

async fn change_schema(session: &mut Session, request: &Request<'_>, ddl: &Ddl) -> ExecResult {
    let keyspace = request.keyspace;
    let exec = &mut session.executor();
    let directory = &exec.caller.gate.directory;
    named_shards(request)?;
    let _locks =
        if is_sharded(request) { take_turn(exec, request, ddl).await? } else { Vec::new() };
    if keyspace.record.vschema.sharded && !exec.has_locked_tables() {
        let (model, is_by_hand) = (directory.model(&keyspace.name)?, !is_managed(request));
        if unfinished::settle_earlier(directory, &model, (request.text, ddl), is_by_hand).await?
            && is_sharded(request)
        {
            return Ok(ResultEnd::default());
        }
    }
    let before = directory.model(&keyspace.name)?;
    let ddl = before.respell(ddl);
    if is_managed(request)
        && let Err(refusal) = checks::check(directory, keyspace, request.text, &ddl, &before).await
    {
        exec.check_syntax(request).await?;
        return Err(refusal);
    }
    let is_spread = request.plan.is_for_all_shards();
    match &ddl {
        Ddl::CreateTable(create) if is_spread && let Some(query) = create.query => {
            from_query::create(session, request, (create, query), &before).await
        }
        Ddl::AlterTable(table, _) if is_spread => {
            // A new column's default fills the rows of every copy of a reference table.
            let request = &with_one_clock(exec, request).await?;
            keys::alter(exec, request, (&ddl, table), &before).await
        }
        Ddl::Other(Some(table)) if is_spread && is_about_index(request.text) => {
            keys::alter(exec, request, (&ddl, table), &before).await
        }
        _ => apply(exec, request, (&ddl, &request.whole()), &before).await,
    }
}

/// Sends DDL that has been checked, with a note by which it is finished if it reaches only some shards.
async fn apply(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (ddl, statement): (&Ddl, &Outbound<'_>),
    before: &Model,
) -> ExecResult {
    let (directory, mut note) = (&exec.caller.gate.directory, None);
    // It is finished with the rights of the keyspace's own account. Under LOCK TABLES it has no turn,
    // so it would be taken for that of a gate that has died.
    if is_managed(request)
        && !exec.has_locked_tables()
        && request.plan.is_for_all_shards()
        && exec.caller.account.backend.is_none()
    {
        // The gate's own DDL has another text than the client's.
        let (sent, vars) = (Lexed::whole(&*statement.sql, request.text.dialect)?, &*exec.vars);
        let session = DdlSession {
            settings: request.settings(vars).assignments_from(&Settings::default()).join(", "),
            charset: vars.charsets().client.into(),
            sql_mode: request.sql_mode(vars).0.into(),
        };
        note = UnfinishedDdl::begin(
            directory,
            (request.keyspace, before),
            (&sent.text(), ddl, &statement.sql),
            session,
        )
        .await?;
    }
    let outcome = send_and_record(exec, request, (ddl, statement), before).await;
    let Some(note) = note else { return outcome };
    let progress = outcome.as_ref().err().map(|failure| failure.progress);
    note.end(directory, progress).await;
    outcome.map_err(|failure| match failure.progress {
        Progress::Partial => failure.noting("the gate keeps trying to finish it"),
        _ => failure,
    })
}

/// Sends it, and makes the view and the VSchema follow it.
async fn send_and_record(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (ddl, statement): (&Ddl, &Outbound<'_>),
    before: &Model,
) -> ExecResult {
    let (text, keyspace, is_managed) = (request.text, request.keyspace, is_managed(request));
    let directory = &exec.caller.gate.directory;
    let shards = named_shards(request)?.unwrap_or_else(|| routed_shards(exec, request));
    let is_for_all = shards.len() == request.serving().shards.len();
    let home = match ddl {
        Ddl::AlterTable(table, _) | Ddl::Other(Some(table)) => before.vschema.home(&table.name),
        _ => None,
    };
    let new_table =
        if is_managed { PendingTable::begin(directory, before, ddl).await? } else { None };
    let pending = directory.begin_ddl(&keyspace.name);
    let sent = on_shards(exec, request, statement, (home, shards)).await;
    let end_note = async || {
        if let Some(table) = &new_table {
            log_failure("end a CREATE TABLE", table.end(directory).await);
        }
    };
    if sent.as_ref().is_err_and(|failure| failure.progress != Progress::OutcomeUnknown) {
        end_note().await;
    }
    let Sent { mut outcome, only_on } = sent?;
    let changed = objects::changed_by(ddl, before);
    let refreshed = refresh(directory, &keyspace.name, changed.as_ref()).await;
    let is_everywhere = outcome.is_ok() && is_for_all;
    if refreshed.is_ok() && is_everywhere && Action::of(text) != Action::Truncate {
        pending.set_followed();
    }
    let applied = AppliedDdl { keyspace, ddl, before, only_on, checks_keys: true };
    let warnings = match refreshed {
        // A sweep reads the schema if that has failed.
        _ if !is_managed => Ok(Vec::new()),
        Ok(()) => record::record(directory, &exec.caller.gate.ids, applied).await,
        Err(error) => Err(error),
    };
    directory.announce_ddl(&keyspace.name, changed.as_ref()).await;
    let warnings = warnings.map_err(|error| {
        Code::GENERAL.with(format!(
            "the DDL ran, but the VSchema is not updated ({error:#}); check it with `shardgate vschema show`"
        ))
    })?;
    end_note().await;
    let mut unused = ResultEnd::default();
    for warning in warnings {
        let end = outcome.as_mut().unwrap_or(&mut unused);
        exec.vars.diagnostics.warn(&Code::GENERAL.with(warning), end);
    }
    outcome
}

/// Waits for earlier DDL on the same objects, and makes the view show them as they are now.
async fn take_turn(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    ddl: &Ddl,
) -> Result<Vec<Lock>, Failure> {
    let keyspace = request.keyspace;
    let directory = &exec.caller.gate.directory;
    exec.release_free();
    exec.wait_for_primaries(request, &Vec::from_iter(&request.serving().shards)).await?;
    let locks = match exec.has_locked_tables() {
        true => exec.client.unless_killed(turn::go_first(directory, keyspace, ddl)).await??,
        false => {
            exec.client
                .wait_for("earlier DDL on its tables".into(), turn::wait(directory, keyspace, ddl))
                .await??
        }
    };
    // A workflow may have begun during the wait.
    check_no_workflow(directory, request, ddl)?;
    if !exec.has_locked_tables() {
        pending::finish_earlier(directory, &keyspace.name, ddl).await?;
    }
    let checked = objects::checked_for(request.text, ddl, &directory.model(&keyspace.name)?);
    directory.refresh_named(&keyspace.name, &checked).await?;
    Ok(locks)
}

async fn refresh(
    directory: &Directory,
    keyspace: &str,
    changed: Option<&ObjectNames>,
) -> anyhow::Result<()> {
    match changed {
        Some(names) => directory.refresh_named(keyspace, names).await,
        None => directory.refresh(keyspace).await,
    }
}
