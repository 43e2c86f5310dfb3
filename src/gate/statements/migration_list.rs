//! `SHOW VITESS_MIGRATIONS`.

use std::time::{Duration, UNIX_EPOCH};

use super::migration::visible;
use crate::catalog::View;
use crate::gate::session::Session;
use crate::sql::control::migration::Wanted;
use crate::sql::pattern::like;
use crate::sql::text::Text;
use crate::topology::migration::{Job, Migration, State};
use crate::topology::names::TabletType;
use crate::topology::table_work::TableWork;
use crate::topology::workflow::Kind;
use crate::wire::error::{Code, ServerError};
use crate::wire::rows::Rows;
use crate::workflow::progress::{self, ShardProgress};

const COLUMNS: [&str; 26] = [
    "id",
    "migration_uuid",
    "keyspace",
    "shard",
    "mysql_schema",
    "mysql_table",
    "migration_statement",
    "strategy",
    "options",
    "added_timestamp",
    "started_timestamp",
    "completed_timestamp",
    "migration_status",
    "message",
    "stage",
    "progress",
    "eta_seconds",
    "rows_copied",
    "table_rows",
    "ready_to_complete",
    "postpone_launch",
    "postpone_completion",
    "is_immediate_operation",
    "user_throttle_ratio",
    "reverted_uuid",
    "retain_artifacts_seconds",
];

fn row(own: &Migration, shard: String, copy: Option<&ShardProgress>) -> Vec<Option<String>> {
    let time = |seconds: u64| {
        let text = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds))
            .to_string();
        text.replace('T', " ").replace('Z', "")
    };
    let flag = |is_on: bool| u8::from(is_on).to_string();
    let is_done = own.state == State::Complete || (own.state == State::Running && own.is_ready);
    let (rows, estimate) =
        copy.map_or((own.rows, own.rows), |copy| (copy.rows, copy.estimated_rows));
    let stage = match own.state {
        State::Running if own.is_ready => "ready to complete",
        State::Running if copy.is_some_and(|copy| copy.state == progress::State::Following) => {
            "comparing"
        }
        State::Running => "copying",
        _ => "",
    };
    let message = copy.and_then(|copy| copy.reason.clone()).filter(|_| own.message.is_empty());
    let head = [
        own.number.to_string(),
        own.uuid.clone(),
        own.keyspace.clone(),
        shard,
        own.keyspace.clone(),
        own.table.clone(),
    ];
    let head = head
        .into_iter()
        .chain([&own.statement, &own.strategy.name, &own.strategy.flags].map(String::clone));
    let times = [Some(own.added_at), own.started_at, own.ended_at].map(|own| own.map(time));
    let tail = [
        own.state.name().into(),
        message.unwrap_or_else(|| own.message.clone()),
        stage.into(),
        if is_done { 100 } else { (rows * 100).checked_div(estimate).unwrap_or(0).min(99) }
            .to_string(),
        if is_done {
            0
        } else {
            copy.and_then(|copy| copy.seconds_left).map_or(-1, |left| left as i64)
        }
        .to_string(),
        rows.to_string(),
        estimate.to_string(),
        flag(is_done),
        flag(own.strategy.postpones_launch),
        flag(own.strategy.postpones_completion),
        flag(own.is_instant || own.job == Job::Direct),
        flag(own.is_throttled),
        if let Job::Revert(uuid) = &own.job { uuid.clone() } else { String::new() },
        own.strategy.retention.as_secs().to_string(),
    ];
    head.map(Some).chain(times).chain(tail.map(Some)).collect()
}

/// A row for each migration and shard.
pub(super) fn show(session: &Session, text: &Text<'_>, view: &View) -> Result<Rows, ServerError> {
    let wanted = Wanted::of(text)?;
    let column = |(name, value): &(String, String)| match COLUMNS
        .iter()
        .position(|own| own.eq_ignore_ascii_case(name))
    {
        Some(at) => Ok((at, Some(value.clone()))),
        None => {
            Err(Code::UNKNOWN_COLUMN.with(format!("Unknown column '{name:.64}' in 'where clause'")))
        }
    };
    let equalities: Vec<_> = wanted.equalities.iter().map(column).collect::<Result<_, _>>()?;
    let workflows = progress::gather(&session.caller.gate.directory.topology);
    let mut rows = Rows::of_text(&COLUMNS, []);
    for mut own in visible(
        session,
        view,
        wanted.keyspace.as_deref().or(session.vars.target.database.as_deref()),
    ) {
        let names = [&own.uuid, &own.table, own.state.name()];
        if wanted.pattern.as_ref().is_some_and(|pattern| {
            !names.iter().any(|name| like(pattern.as_bytes(), name.as_bytes()))
        }) {
            continue;
        }
        // The controller stores this reason only once a try has failed.
        if own.state.is_pending() && own.message.is_empty() {
            let table = own.table.to_lowercase();
            let holds =
                |work: &TableWork| work.kind != Kind::Migration && work.held.contains(&table);
            let snapshot = session.caller.gate.directory.topology.snapshot();
            let free = snapshot.check_no_workflow(&own.keyspace, "this migration", holds);
            own.message = free.err().unwrap_or_default();
        }
        let workflow =
            workflows.iter().find(|status| status.workflow == own.uuid && own.state.is_pending());
        let keyspace = view.keyspaces.get(own.keyspace.as_str());
        for shard in
            keyspace.iter().flat_map(|keyspace| keyspace.serving(TabletType::Primary).map.names())
        {
            let copy =
                workflow.and_then(|status| status.shards.iter().find(|copy| copy.shard == *shard));
            let cells = row(&own, shard.to_string(), copy);
            if equalities.iter().all(|(at, value)| cells[*at] == *value) {
                rows.rows
                    .push(cells.into_iter().map(|cell| cell.map(String::into_bytes)).collect());
            }
        }
    }
    Ok(rows)
}
