//! Writes what only the gate knows of a session, such as `CONNECTION_ID()`, into a statement.

use super::caller::Caller;
use super::vars::SessionVars;
use crate::catalog::Keyspace;
use crate::routing::plan::Plan;
use crate::sql::effects::SessionFact;
use crate::sql::item::keep_name;
use crate::sql::quote;
use crate::sql::splice::Edit;
use crate::sql::text::Text;
use crate::topology::names::TabletType;

/// The values that a backend would get wrong, since it does not know the client.
pub(super) fn fact_edits(
    (caller, vars): (&Caller, &SessionVars),
    keyspace: &Keyspace,
    text: &Text<'_>,
    plan: &Plan,
) -> Vec<Edit> {
    let diagnostics = &vars.diagnostics;
    let user = caller.user();
    let unsigned = |number: u64| format!("CAST({number} AS UNSIGNED)");
    let name = |name: &str| quote::bytes("utf8mb4", name.as_bytes());
    let sql = |fact| match fact {
        SessionFact::ConnectionId => unsigned(caller.handle.id.into()),
        SessionFact::RowCount => format!("CAST({} AS SIGNED)", diagnostics.row_count),
        // The call stays, for the warning that MySQL gives about it.
        SessionFact::FoundRows => format!("IF(1, {}, FOUND_ROWS())", diagnostics.found_rows),
        SessionFact::WarningCount => unsigned(diagnostics.count),
        SessionFact::ErrorCount => unsigned(diagnostics.errors()),
        SessionFact::Option(option) => vars.options.sql(option),
        SessionFact::User => name(&format!("{user}@{}", caller.handle.peer.ip())),
        SessionFact::CurrentUser => name(&format!("{user}@%")),
        SessionFact::LockHolderStart => "CAST(CASE IFNULL(IS_USED_LOCK".into(),
        SessionFact::LockHolderEnd => {
            format!("), 0) {} END AS UNSIGNED)", lock_holders(caller, keyspace))
        }
        SessionFact::Database => {
            vars.target.database.as_deref().map_or("CAST(NULL AS CHAR(64))".into(), name)
        }
    };
    let values = plan.scan.facts.iter().map(|(span, fact)| Edit::new(span.clone(), sql(*fact)));
    let aliases = plan.unnamed_items.iter().map(|item| keep_name(text, item));
    let mut edits: Vec<Edit> = values.chain(aliases).collect();
    edits.sort_by_key(|edit| (edit.span.start, edit.span.end));
    edits
}

/// The branches of a CASE that turns the backend's id for a lock's holder into the gate's.
fn lock_holders(caller: &Caller, keyspace: &Keyspace) -> String {
    let first = keyspace.serving(TabletType::Primary).shards.first();
    let pool = first.and_then(|shard| shard.pick(TabletType::Primary, 0, &[]));
    let holders = pool.map_or(Vec::new(), |pool| caller.gate.registry.lock_holders(&pool));
    let known: String =
        holders.iter().map(|(thread, client)| format!(" WHEN {thread} THEN {client}")).collect();
    // Anyone else is a client of another gate, or of MySQL itself.
    format!(
        "WHEN 0 THEN NULL WHEN CONNECTION_ID() THEN {}{known} ELSE {}",
        caller.handle.id,
        u32::MAX
    )
}
