//! What each metric means. They come from three recorders, so their HELP lines are added here.

/// By their names after `shardgate_`.
const HELP: &[(&str, &str)] = &[
    ("atomic_commits_total", "Atomic commits over several shards, by their outcome."),
    ("auto_rebuilds_total", "Former primaries that were rebuilt with no operator."),
    ("batched_reads_total", "Point reads that have gone to a shard in a batch."),
    ("batches_total", "Statements that have each stood for several point reads."),
    ("branches_in_doubt", "Prepared branches that the controller cannot end now."),
    ("branches_resolved_total", "Prepared branches that the controller has ended."),
    ("buffer_outages_total", "Times that a shard's requests began to be held."),
    ("buffer_requests_total", "Requests that were held, by how that ended."),
    ("client_connections", "Clients that are connected."),
    ("commits_in_turn_total", "Commits over several shards that could not be atomic."),
    ("cutovers_total", "Switches that have moved writes."),
    ("deadlocks_total", "Deadlocks across shards that the gate has ended."),
    ("idle_transactions_ended_total", "Transactions that were ended for being idle."),
    ("log_lines_dropped_total", "Log lines lost because stderr was not read fast enough."),
    ("logins_refused_total", "Logins that were refused, by error number."),
    ("memory_waits_total", "Gathers and sorts that had to ask for their turn."),
    ("partial_commits_total", "Transactions that did not commit whole."),
    ("pool_connections_idle", "Connections to a tablet that no client is using."),
    ("pool_connections_in_use", "Connections to a tablet that clients are using."),
    ("pool_timeouts_total", "Requests that have waited in vain for a connection."),
    ("pool_waits_total", "Requests that have had to wait for a connection."),
    ("problem", "1 for each thing that stops writes, or would at the next fault."),
    ("reparents_total", "Changes of a shard's primary."),
    ("replays_total", "Statements that were sent to a shard again."),
    (
        "request_duration_seconds",
        "Time from a request's arrival until the last of its reply is ready.",
    ),
    ("rule_refusals_total", "Statements that a query rule has refused or stopped."),
    ("shard_duration_seconds", "Time that a shard has taken over each statement of this gate."),
    ("shard_errors_total", "Statements that have failed on a shard, or could not reach it."),
    ("shard_rows", "MySQL's estimate of the rows on a shard."),
    ("shard_size_bytes", "The size of a shard's tables and their indexes."),
    ("shard_statements_total", "Statements sent to shards."),
    ("snapshot_barriers_total", "Times that commits were held for consistent snapshots."),
    ("statement_errors_total", "Errors sent to clients after their login."),
    ("statements_total", "Clients' statements."),
    ("store_reachable", "0 while the topology store does not answer or takes no writes."),
    ("stream_binlog_readers", "Binlog connections that streams have open."),
    ("stream_look_backs_total", "Times that a stream read an XA branch's rows again."),
    ("stream_moves_total", "Times that a stream changed its tablet."),
    ("stream_shards_waiting", "Shards for which a stream has no tablet to read."),
    ("stream_slow_subscribers_total", "Subscribers that needed a binlog reader of their own."),
    ("streams", "Streams that this gate serves."),
    ("tablet_healthy", "1 if the tablet can do all of its job."),
    ("tablet_lag_seconds", "How far a replica is behind; NaN if that is unknown."),
    ("task_failures_total", "Background work that has failed."),
    ("task_restarts_total", "Background tasks that have panicked and were started again."),
    ("threads_in_use", "The threads that clients are on."),
    ("workflow_lag_seconds", "The greatest lag of all workflows."),
    ("workflows_stopped", "Workflows that need an operator."),
];

/// Takes and gives Prometheus's text format.
pub fn described(metrics: &str) -> String {
    let mut text = String::with_capacity(metrics.len() * 2);
    for line in metrics.lines() {
        let name = line.strip_prefix("# TYPE shardgate_").and_then(|rest| rest.split(' ').next());
        if let Some((name, help)) = HELP.iter().find(|(own, _)| Some(*own) == name) {
            text += &format!("# HELP shardgate_{name} {help}\n");
        }
        text.extend([line, "\n"]);
    }
    text
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_metrics_of_the_manual_are_those_that_have_help() {
        let (_, table) = include_str!("../../docs/operations.md")
            .split_once("| Metric, after `shardgate_`")
            .unwrap();
        let rows = table.lines().skip(2).map_while(|row| row.split('|').nth(1));
        let listed = BTreeSet::from_iter(rows.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
        assert_eq!(listed, super::HELP.iter().map(|(name, _)| *name).collect());
    }
}
