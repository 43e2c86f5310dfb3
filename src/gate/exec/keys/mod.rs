//! The keeper carries out the writes that no shard can check alone: those under a unique or a foreign
//! key that spans shards, and those that move a row.
//!
//! A write comes first, and then a locking read of the rows that could contradict it. Of two
//! transactions that would break the key together, one therefore meets the other's write. That rests on
//! write locks, which a prepared branch keeps through a failover, as it does not its read locks.

mod cascade;
mod change;
mod entries;
pub mod insert;
mod parents;
mod read;
mod relocate;
mod unique;

use std::sync::Arc;

pub use self::change::{Edit, change};
use super::Executor;
use super::derived::Role;
use super::stored_write::{Write, write_as};
use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::diagnostics::is_error;
use crate::gate::session::request::Request;
use crate::routing::constraints::{Constraints, Effect, NamedTable};
use crate::routing::gather::Oddities;
use crate::routing::plan::Plan;
use crate::sql::quote;
use crate::sql::splice::Outbound;
use crate::wire::error::{Code, unsupported};

/// The errors of keys that IGNORE makes into warnings. A cascade's duplicate stays an error.
const IGNORED: [Code; 3] = [Code::DUPLICATE, Code::HAS_CHILDREN, Code::LACKS_PARENT];

struct Keeper<'a> {
    keys: Constraints<'a>,
    /// The client's request, for any shard.
    request: Request<'a>,
    /// Whether it enforces foreign keys, with MySQL's checks off.
    checks: bool,
    /// The plan of its own reads.
    reading: Plan,
}

impl<'a> Keeper<'a> {
    /// Returns it with the table that the client writes.
    fn new(
        exec: &Executor<'_>,
        request: &Request<'a>,
        (keyspace, table): (&Arc<str>, &str),
        effect: &Effect,
    ) -> Result<(Self, NamedTable<'a>), Failure> {
        let model = request.view.planning(exec.vars.target.tablet_type).0.get(keyspace);
        let found =
            model.and_then(Constraints::of).and_then(|keys| Some((keys, keys.table(table)?)));
        let (keys, table) = found.ok_or_else(|| {
            Code::NO_SUCH_TABLE.with(format!("Table '{keyspace}.{table}' doesn't exist"))
        })?;
        let checks =
            request.checks_foreign_keys(exec.vars) && keys.takes_foreign_keys(table, effect);
        let mut request = Request { is_kept: true, targeted: None, ..request.clone() };
        if checks {
            keys.check_triggers(table, effect)?;
            request.fix(exec.vars, "foreign_key_checks", "OFF");
        }
        if request.settings(exec.vars).get("sql_safe_updates") == Some("ON") {
            request.fix(exec.vars, "sql_safe_updates", "OFF");
        }
        Ok((Self { keys, request, checks, reading: Plan::of_own_read(keyspace) }, table))
    }

    /// The table as SQL names it.
    fn name(&self, exec: &Executor<'_>, table: NamedTable<'_>) -> Result<String, Failure> {
        let keyspace = &self.keys.model.name;
        if exec.vars.temporary.iter().any(|own| own.is(keyspace, table.name)) {
            let what = format!(
                "checking a key across shards while a temporary table hides `{}`; rename that one",
                table.name
            );
            return Err(unsupported(what).into());
        }
        Ok(quote::table(keyspace, table.name))
    }
}

/// A statement of the keeper's, and the odd values in it.
struct Statement {
    sql: String,
    oddities: Oddities,
    ignores: bool,
}

impl Statement {
    async fn run(
        &self,
        exec: &mut Executor<'_>,
        request: &Request<'_>,
        role: Role<'_>,
    ) -> ExecResult {
        let sql = quote::in_charset(request.text, &self.sql)?.into();
        let statement = Outbound { sql, slots: Some(Vec::new()) };
        let write =
            Write { statement, oddities: self.oddities, finds_rows: true, ignores: self.ignores };
        write_as(exec, request, write, role).await
    }
}

/// The keeper's statements go where their rows are, even if the session has targeted one shard.
async fn untargeted<'e, T>(
    exec: &mut Executor<'e>,
    work: impl AsyncFnOnce(&mut Executor<'e>) -> T,
) -> T {
    let shard = exec.vars.target.shard.take();
    let outcome = work(exec).await;
    exec.vars.target.shard = shard;
    outcome
}

/// Does the work for one row of a statement. If that `ignores`, a row that breaks a key is undone, and
/// gives `skipped` with a warning.
async fn unless_ignored<'e>(
    exec: &mut Executor<'e>,
    (ignores, mut skipped): (bool, ResultEnd),
    work: impl AsyncFnOnce(&mut Executor<'e>) -> ExecResult,
) -> ExecResult {
    if !ignores {
        return work(exec).await;
    }
    // Each row earns its own warning, which must not pass for a repeat of an earlier row's.
    let earlier = std::mem::take(&mut exec.vars.diagnostics.new_conditions);
    let insert_id = exec.vars.insert_id;
    let outcome = match exec.atomically(work).await {
        Err(failure) if IGNORED.iter().any(|code| failure.error.is(*code)) => {
            exec.vars.insert_id = insert_id;
            let diagnostics = &mut exec.vars.diagnostics;
            diagnostics.new_conditions.retain(|condition| !is_error(condition));
            skipped.ok.warnings = diagnostics.new_conditions.len() as u16;
            diagnostics.warn(&failure.error, &mut skipped);
            Ok(skipped)
        }
        outcome => outcome,
    };
    exec.vars.diagnostics.put_back(earlier);
    outcome
}
