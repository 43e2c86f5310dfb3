//! `shardgate status` for people.

use std::time::Duration;

use super::table::{table, word};
use crate::admin::status::Status;
use crate::clock;
use crate::topology::query_rule::QueryRule;

pub fn transactions(status: &Status) -> String {
    if !status.gates.iter().any(|gate| gate.controller) {
        return "No gate is the controller, so nobody resolves or lists transactions in doubt."
            .into();
    } else if status.transactions.is_empty() {
        return "No transaction is in doubt.".into();
    }
    let rows = status.transactions.iter().map(|branch| {
        let age = clock::epoch_seconds().saturating_sub(branch.began_at);
        [
            branch.id.clone(),
            branch.shard.to_string(),
            format!("{age}s"),
            branch.waits_for.as_ref().map_or("?".into(), ToString::to_string),
            branch.reason.clone(),
        ]
    });
    table(["TRANSACTION", "PREPARED ON", "AGE", "WAITS FOR", "REASON"], rows)
}

pub fn rules(rules: &[QueryRule]) -> String {
    let rows = rules.iter().map(|rule| {
        let left =
            rule.ends_at.map(|end| Duration::from_secs(end.saturating_sub(clock::epoch_seconds())));
        [
            rule.name.clone(),
            rule.keyspace.clone(),
            rule.action.to_string(),
            rule.account.clone().unwrap_or("all".into()),
            left.map_or("-".into(), |left| humantime::format_duration(left).to_string()),
            rule.shape.clone(),
        ]
    });
    table(["RULE", "KEYSPACE", "ACTION", "ACCOUNT", "ENDS IN", "SHAPE"], rows)
}

pub fn status(status: &Status) -> String {
    let shards = status.shards.iter().map(|shard| {
        let serving: Vec<&str> = shard.serving.iter().map(|kind| kind.name()).collect();
        [
            format!("{}/{}", shard.keyspace, shard.shard),
            shard.primary.as_ref().map_or("none (see `shard init`)".into(), ToString::to_string),
            shard.epoch.0.to_string(),
            shard.durability.to_string(),
            if serving.is_empty() { "nothing".into() } else { serving.join(",") },
            shard.buffer.cause.as_ref().map_or(shard.buffer.state.clone(), |cause| {
                format!("{} for {cause}, {} waiting", shard.buffer.state, shard.buffer.waiting)
            }),
        ]
    });
    let tablets = status.tablets.iter().map(|tablet| {
        let health = if tablet.healthy { "healthy" } else { "UNHEALTHY" };
        [
            tablet.alias.to_string(),
            format!("{}/{}", tablet.keyspace, tablet.shard),
            tablet.kind.to_string(),
            tablet.address.to_string(),
            tablet.lag_seconds.map_or("?".into(), |lag| format!("{lag:.1}s")),
            tablet.reason.as_ref().map_or(health.into(), |reason| format!("{health}: {reason}")),
        ]
    });
    let shards = table(["SHARD", "PRIMARY", "EPOCH", "DURABILITY", "SERVING", "BUFFER"], shards);
    let mut parts =
        vec![shards, table(["TABLET", "SHARD", "TYPE", "ADDRESS", "LAG", "HEALTH"], tablets)];
    if !status.streams.is_empty() {
        let shard_streams = status.streams.iter().flat_map(|stream| {
            stream.shards.iter().map(|(id, shard_stream)| {
                let state = match (&shard_stream.reason, &shard_stream.copying) {
                    (Some(reason), _) => format!("WAITING: {reason}"),
                    (_, Some(table)) => format!("copying {table}"),
                    _ => "following".into(),
                };
                let tablet = shard_stream.tablet.as_ref().map_or("-".into(), ToString::to_string);
                [stream.consumer.clone(), id.to_string(), tablet, state]
            })
        });
        parts.push(table(["STREAM", "SHARD", "TABLET", "STATE"], shard_streams));
    }
    parts.extend(status.workflows.iter().map(super::workflows::describe));
    if !status.migrations.is_empty() {
        let migrations = status.migrations.iter().map(|own| {
            [
                own.uuid.clone(),
                format!("{}.{}", own.keyspace, own.table),
                word(&own.state),
                own.message.clone(),
            ]
        });
        parts.push(table(["MIGRATION", "TABLE", "STATE", "MESSAGE"], migrations));
    }
    parts.extend((!status.rules.is_empty()).then(|| rules(&status.rules)));
    if status.gates.len() > 1 {
        let gates = status.gates.iter().map(|gate| {
            let roles = [(gate.controller, "controller"), (gate.answering, "answering")];
            let roles: Vec<&str> = roles.iter().filter(|role| role.0).map(|role| role.1).collect();
            [gate.name.clone(), roles.join(", ")]
        });
        parts.push(table(["GATE", "ROLE"], gates));
    }
    for tablet in &status.tablets {
        parts.extend(tablet.saved_transactions.as_ref().map(|saved| {
            format!(
                "{} had transactions that nobody acknowledged ({}).\n    They are saved in the table {} on the servers of {}/{}.",
                tablet.alias, saved.gtids, saved.table, tablet.keyspace, tablet.shard
            )
        }));
    }
    if status.gates.windows(2).any(|pair| pair[0].features != pair[1].features) {
        parts.push(
            "The gates are of different releases: what only some of them know is off.".into(),
        );
    }
    let problems =
        status.problems.iter().map(|own| format!("{}\n    fix: {}", own.message, own.fix));
    if !status.problems.is_empty() {
        parts.push(Vec::from_iter(problems).join("\n"));
    }
    parts.join("\n\n")
}
