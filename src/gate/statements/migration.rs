//! DDL under an online `ddl_strategy`, and Vitess's statements about migrations. The gate only reads and
//! writes their records; the controller does the work.

use std::time::Duration;

use super::ddl::run_directly;
use super::transaction::commit_before;
use crate::backend::failure::Failure;
use crate::backend::settings::Settings;
use crate::catalog::{Directory, View};
use crate::clock::epoch_seconds;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::Session;
use crate::gate::session::caller::Caller;
use crate::gate::session::request::{Bindings, Request};
use crate::routing::planner::no_database;
use crate::sql::control::migration::{MigrationStatement, Order};
use crate::sql::ddl::Ddl;
use crate::sql::ddl::online::Alter;
use crate::sql::strategy::Strategy;
use crate::sql::text::Text;
use crate::topology::features::Feature;
use crate::topology::migration::{Job, Migration, State};
use crate::wire::error::{Code, ServerError, unsupported};
use crate::wire::rows::Rows;

const MAX_PENDING: usize = 100;
const MAX_STATEMENT_BYTES: usize = 64 << 10;
/// How long a statement waits for the controller to follow it.
const PATIENCE: Duration = Duration::from_secs(30);

fn refusal(words: impl Into<Vec<u8>>) -> Failure {
    Code::GENERAL.with(words.into()).into()
}

/// A migration runs with the rights of its keyspace's own account.
fn check_may_migrate(caller: &Caller, view: &View, keyspace: &str) -> Result<(), ServerError> {
    caller.require_write(keyspace)?;
    let direct = "use ddl_strategy = 'direct'";
    if caller.account.backend.is_some() {
        Err(unsupported(format_args!(
            "migrations for an account that has a `backend` of its own; {direct}"
        )))
    } else if view.keyspaces.get(keyspace).is_some_and(|own| own.record.watch_only) {
        Err(unsupported(format_args!("migrations in a watch-only keyspace; {direct}")))
    } else if !caller.gate.directory.topology.all_gates_know(Feature::TableWorkflows) {
        Err(unsupported(format_args!(
            "migrations while a gate of an older release runs; upgrade it, or {direct}"
        )))
    } else {
        Ok(())
    }
}

/// Puts it at the end of its keyspace's queue.
async fn enqueue(directory: &Directory, mut migration: Migration) -> Result<Rows, Failure> {
    let _turn = directory.topology.lock(&format!("migrations/{}", migration.keyspace)).await?;
    directory.catch_up().await?;
    let earlier = directory.topology.migrations(&migration.keyspace);
    if migration.state.is_pending()
        && earlier.iter().filter(|own| own.state.is_pending()).count() >= MAX_PENDING
    {
        return Err(refusal(format!(
            "the keyspace has {MAX_PENDING} migrations pending; wait for them, or cancel some"
        )));
    }
    migration.number = earlier.last().map_or(0, |last| last.number) + 1;
    directory.topology.add_migration(&migration).await?;
    Ok(Rows::of_text(&["uuid"], [vec![migration.uuid]]))
}

pub(super) async fn submit(
    session: &mut Session,
    request: &Request<'_>,
    ddl: &Ddl,
    strategy: Strategy,
) -> ExecResult {
    let (text, keyspace) = (request.text, &*request.keyspace.name);
    check_may_migrate(&session.caller, request.view, keyspace)?;
    let sql = &text.sql()[..text.sql().len().min(MAX_STATEMENT_BYTES)];
    let statement = String::from_utf8_lossy(sql).trim().to_owned();
    let gate = session.caller.gate.clone();
    let directory = &gate.directory;
    let migration = match Alter::of(text, ddl)? {
        Some((table, alter)) => {
            if sql.len() < text.sql().len() {
                return Err(unsupported(format_args!(
                    "a migration of over {MAX_STATEMENT_BYTES} bytes"
                ))
                .into());
            }
            session.executor().check_syntax(request).await?;
            commit_before(session, request).await?;
            directory.refresh_objects(keyspace, &[&table.name]).await?;
            let schema = directory.model(keyspace)?.schema;
            let missing = || {
                Code::NO_SUCH_TABLE.with(format!("Table '{keyspace}.{}' doesn't exist", table.name))
            };
            let (name, _) =
                schema.as_ref().and_then(|own| own.named_table(&table.name)).ok_or_else(missing)?;
            let settings =
                request.settings(&session.vars).assignments_from(&Settings::default()).join(", ");
            Migration::new(
                (keyspace, name),
                statement,
                Job::Alter(alter, settings),
                strategy,
                epoch_seconds(),
            )
        }
        None if strategy.is_postponed() => {
            return Err(unsupported(
                "postponing DDL that copies no rows, and so runs at once; send it when it is due",
            )
            .into());
        }
        None => {
            let table = ddl.objects().first().map_or("", |object| &object.name).to_owned();
            let is_in_the_way = |own: &Migration| {
                own.state.is_pending()
                    && ddl.objects().iter().any(|object| object.name == own.table)
            };
            if let Some(earlier) =
                directory.topology.migrations(keyspace).into_iter().find(is_in_the_way)
            {
                return Err(refusal(format!(
                    "migration {} on `{}` is pending; complete or cancel it first",
                    earlier.uuid, earlier.table
                )));
            }
            run_directly(session, request, ddl).await?;
            let mut migration = Migration::new(
                (keyspace, &table),
                statement,
                Job::Direct,
                strategy,
                epoch_seconds(),
            );
            migration.started_at = Some(epoch_seconds());
            migration.end(State::Complete, String::new(), epoch_seconds());
            migration
        }
    };
    let is_done = !migration.state.is_pending();
    let rows = enqueue(directory, migration).await.map_err(|failure| {
        if is_done { failure.noting("the DDL itself has run") } else { failure }
    })?;
    Ok(session.client.rows(&rows, request.bindings.is_binary()))
}

/// Those of the selected keyspace, or of all that the caller may use.
pub(super) fn visible(session: &Session, view: &View, keyspace: Option<&str>) -> Vec<Migration> {
    let keyspaces =
        session.caller.keyspaces(view).filter(|own| keyspace.is_none_or(|name| *own.name == *name));
    keyspaces.flat_map(|own| session.caller.gate.directory.topology.migrations(&own.name)).collect()
}

/// Carries an order out on a record. Returns whether it applies to a migration in this state.
fn obey(migration: &mut Migration, order: Order) -> bool {
    let is_pending = migration.state.is_pending();
    match order {
        Order::Launch if is_pending => migration.strategy.postpones_launch = false,
        Order::Complete if is_pending => migration.strategy.postpones_completion = false,
        Order::PostponeCompletion if is_pending => migration.strategy.postpones_completion = true,
        Order::ForceCutover if is_pending => migration.is_forced = true,
        Order::Cancel if is_pending => migration.wants_cancel = true,
        Order::Throttle | Order::Unthrottle if is_pending => {
            migration.is_throttled = order == Order::Throttle
        }
        Order::Cleanup if !is_pending => migration.strategy.retention = Duration::ZERO,
        Order::Retry
            if matches!(migration.state, State::Failed | State::Cancelled)
                && !migration.has_artifacts =>
        {
            let Migration {
                keyspace, table, statement, job, strategy, uuid, number, added_at, ..
            } = migration.clone();
            *migration = Migration {
                uuid,
                number,
                ..Migration::new((&keyspace, &table), statement, job, strategy, added_at)
            };
        }
        _ => return false,
    }
    true
}

/// Returns the record once it meets the condition, or as it is after a while.
async fn await_record(
    session: &mut Session,
    migration: &Migration,
    condition: impl Fn(&Migration) -> bool,
) -> Result<Option<Migration>, Failure> {
    let topology = &session.caller.gate.directory.topology;
    let (mut changes, current) =
        (topology.changes(), || topology.migration(&migration.keyspace, &migration.uuid));
    let met = async {
        while current().is_some_and(|own| !condition(&own)) && changes.changed().await.is_ok() {}
    };
    session.client.unless_killed(tokio::time::timeout(PATIENCE, met)).await?.ok();
    Ok(current())
}

/// Returns whether the order applies to it.
async fn give_order(
    session: &mut Session,
    migration: &Migration,
    order: Order,
) -> Result<bool, Failure> {
    if order == Order::Retry && matches!(migration.state, State::Failed | State::Cancelled) {
        await_record(session, migration, |own| !own.has_artifacts).await?;
    }
    let topology = &session.caller.gate.directory.topology;
    let applies = topology.edit_migration(migration, |own| obey(own, order)).await?;
    if applies && order == Order::Cancel {
        let ended = await_record(session, migration, |own| !own.state.is_pending()).await?;
        if ended.is_some_and(|own| own.state == State::Complete) {
            return Err(refusal(format!(
                "migration {} was complete before it could be cancelled; revert it",
                migration.uuid
            )));
        }
    }
    Ok(applies)
}

async fn revert(
    session: &mut Session,
    text: &Text<'_>,
    view: &View,
    earlier: &Migration,
) -> Result<Rows, Failure> {
    let Migration { uuid, keyspace, table, .. } = earlier;
    let is_later = |own: &&Migration| {
        own.table == *table
            && own.number > earlier.number
            && (own.state.is_pending() || own.state == State::Complete)
    };
    let why = match visible(session, view, Some(keyspace)).iter().find(is_later) {
        _ if earlier.state != State::Complete => format!("it is {}", earlier.state.name()),
        _ if earlier.job == Job::Direct => "only a change of a table's definition can be".into(),
        Some(later) => format!("{} came after it", later.uuid),
        None if earlier.undo.is_none() || earlier.is_expired(epoch_seconds()) => {
            "what it left has been cleaned up".into()
        }
        None => {
            let strategy = Strategy::parse(&session.vars.options.ddl_strategy)
                .unwrap_or_default()
                .unwrap_or_default();
            let statement = String::from_utf8_lossy(text.sql()).trim().into();
            let migration = Migration::new(
                (keyspace, table),
                statement,
                Job::Revert(uuid.clone()),
                strategy,
                epoch_seconds(),
            );
            return enqueue(&session.caller.gate.directory, migration).await;
        }
    };
    Err(refusal(format!("migration {uuid} cannot be reverted: {why}")))
}

/// `ALTER VITESS_MIGRATION` or `REVERT VITESS_MIGRATION`.
pub(super) async fn steer(
    session: &mut Session,
    text: &Text<'_>,
    bindings: Bindings<'_>,
    view: &View,
) -> ExecResult {
    let statement = MigrationStatement::of(text)?;
    session.driver().commit().await?;
    session.caller.gate.directory.catch_up().await?;
    let chosen = match &statement {
        MigrationStatement::Alter(Some(uuid), _) | MigrationStatement::Revert(uuid) => {
            let found = visible(session, view, None)
                .into_iter()
                .find(|own| own.uuid == uuid.replace('-', "_"));
            vec![found.ok_or_else(|| {
                refusal(format!("there is no migration '{uuid:.64}'; see SHOW VITESS_MIGRATIONS"))
            })?]
        }
        MigrationStatement::Alter(None, _) => visible(
            session,
            view,
            Some(session.vars.target.database.as_deref().ok_or_else(no_database)?),
        ),
    };
    let mut end = ResultEnd::default();
    // A later one may start as soon as an earlier one has ended.
    for migration in chosen.iter().rev() {
        check_may_migrate(&session.caller, view, &migration.keyspace)?;
        match &statement {
            MigrationStatement::Alter(_, order) => {
                end.ok.affected_rows += u64::from(give_order(session, migration, *order).await?)
            }
            MigrationStatement::Revert(_) => {
                let rows = revert(session, text, view, migration).await?;
                return Ok(session.client.rows(&rows, bindings.is_binary()));
            }
        }
    }
    Ok(end)
}
