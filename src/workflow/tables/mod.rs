//! What is particular to a workflow on some tables: its [`standby`] database, its [`set_up`], and the
//! [`steps`] by which a switch exchanges the two sides on one [`server`].

pub mod fixtures;
pub mod rehearsal;
pub mod server;
pub mod set_up;
pub mod steps;

use anyhow::Result;

use super::WorkflowContext;
use crate::backend::access::Permission;
use crate::sql::quote;
use crate::topology::table_work::{Side, TableWork};
use crate::vstream::source::Source;

/// Where a side's tables are while the other is live.
pub fn standby(
    context: &WorkflowContext,
    id: u32,
    work: &TableWork,
    side: Side,
) -> WorkflowContext {
    context.of_keyspace(&work.side(side).keyspace).in_database(side.standby_database(id))
}

/// The connection for a workflow's DDL. A shard can have two, for keyspaces that share its tablets.
fn job(context: &WorkflowContext, id: u32) -> String {
    format!("tables {id} of {}", context.keyspace)
}

/// What follows the rights in a GRANT or REVOKE on the context's database, for one of the keyspace's accounts.
async fn grantee(
    server: &mut Source,
    context: &WorkflowContext,
    permission: Permission,
) -> Result<[String; 2]> {
    let account =
        context.engine.directory.monitor.backend.keyspace_account(&context.keyspace, permission);
    let database = quote::name(&context.database);
    // In a grant, `_` matches any character.
    let is_literal = server.row("SELECT @@partial_revokes").await? == ["1"];
    let database = if is_literal { database } else { database.replace('_', "\\_") };
    Ok([format!("ON {database}.*"), format!("{}@'%'", quote::text(&account.user))])
}

async fn grant(
    server: &mut Source,
    context: &WorkflowContext,
    permission: Permission,
) -> Result<()> {
    let [on, account] = grantee(server, context, permission).await?;
    server.query(format!("GRANT {} {on} TO {account}", permission.privileges())).await.map(drop)
}

async fn revoke(
    server: &mut Source,
    context: &WorkflowContext,
    permission: Permission,
) -> Result<()> {
    let [on, account] = grantee(server, context, permission).await?;
    // It fails where nothing was granted.
    drop(server.query(format!("REVOKE {} {on} FROM {account}", permission.privileges())).await);
    Ok(())
}
