//! Encodes a statement for a shard: as text, in the binary protocol, or as an `EXECUTE`.

use smallvec::SmallVec;

use crate::backend::failure::Failure;
use crate::backend::pool::Lease;
use crate::backend::statements::Arguments;
use crate::cold::cold;
use crate::gate::conns::variable_sql;
use crate::gate::session::request::{Bindings, Request};
use crate::gate::session::vars::SessionVars;
use crate::sql::control::Verb;
use crate::sql::quote;
use crate::sql::splice::{Outbound, Slot};
use crate::wire::statement::{OPEN_CURSOR, Param, ParamType, write_execute};
use crate::wire::{command, field};

/// Puts a statement into the connection's outbox. With `cursor`, returns the statement's id.
pub(super) async fn write_request(
    lease: &mut Lease,
    vars: &SessionVars,
    request: &Request<'_>,
    statement: &Outbound<'_>,
    cursor: bool,
) -> Result<Option<u32>, Failure> {
    match request.bindings {
        Bindings::None => lease.link.out.command(command::QUERY, &statement.sql),
        Bindings::Variables(names) => cold(write_named(lease, vars, names, statement)).await?,
        Bindings::Binary { params, .. } => {
            let chosen: Option<SmallVec<[Param<'_>; 4]>> = statement.slots.as_ref().map(|slots| {
                let of = ParamType { kind: field::LONGLONG, unsigned: true };
                let param = |slot| match slot {
                    &Slot::Client(number) => params.get(number).copied(),
                    Slot::Number(bytes) => Some(Param { of, bytes: Some(bytes) }),
                };
                slots.iter().filter_map(param).collect()
            });
            let params = chosen.as_deref().unwrap_or(params);
            let arguments = Arguments { params, is_null_untyped: request.plan.verb == Verb::Write };
            // A cursor belongs to its statement, so that one is not shared.
            let shared = (!cursor).then_some(arguments);
            let id = match shared.and_then(|own| lease.kept_statement(&statement.sql, own)) {
                Some(id) => id,
                None => cold(prepare(lease, &statement.sql, shared)).await?,
            };
            let flags = if cursor { OPEN_CURSOR } else { 0 };
            write_execute(id, flags, params, &mut lease.link.out);
            return Ok(cursor.then_some(id));
        }
    }
    Ok(None)
}

async fn prepare(
    lease: &mut Lease,
    sql: &[u8],
    shared: Option<Arguments<'_>>,
) -> Result<u32, Failure> {
    let prepared = match shared {
        None => lease.prepare(sql).await,
        Some(_) => lease.prepare_and_keep(sql, shared).await,
    };
    prepared
        .map(|prepared| prepared.head.id)
        .map_err(|failure| failure.before_statement(&lease.label))
}

/// SQL's `EXECUTE` runs as such on the shard too, so that types and names are MySQL's.
async fn write_named(
    lease: &mut Lease,
    vars: &SessionVars,
    names: &[String],
    statement: &Outbound<'_>,
) -> Result<(), Failure> {
    lease.dirty_owner = Some(vars.token);
    let text = quote::bytes(vars.charsets().client, &statement.sql);
    let stored = lease.execute(format!("SET @_shardgate = {text}")).await;
    stored.map_err(|failure| failure.before_statement(&lease.label))?;
    let mut evictions = 0;
    while let Err(failure) = lease.execute("PREPARE _shardgate FROM @_shardgate").await {
        if !lease.evict_for(&failure, &mut evictions).await {
            return Err(failure.before_statement(&lease.label));
        }
    }
    let name =
        |slot: &Slot| if let Slot::Client(number) = slot { names.get(*number) } else { None };
    let used: Vec<&String> = match &statement.slots {
        None => names.iter().collect(),
        Some(slots) => slots.iter().filter_map(name).collect(),
    };
    let list: Vec<_> = used.iter().map(|name| variable_sql(name, vars.dialect().charset)).collect();
    let using: &[u8] = if used.is_empty() { b"" } else { b" USING " };
    let execute = [b"EXECUTE _shardgate", using, &list.join(&b',')].concat();
    lease.link.out.command(command::QUERY, &execute);
    Ok(())
}
