//! What stops a shard's writes now, or would at the next fault, with what to do about it.

use serde::{Deserialize, Serialize};

use crate::catalog::Directory;
use crate::control::Recovery;
use crate::control::shard::live::goal;
use crate::control::shard::risk::{self, Finding};
use crate::schema::unfinished::{self, UnfinishedDdl};
use crate::topology::live::{CONTROLLER, Notes, given_up_key, notes_key};
use crate::topology::{ShardId, Snapshot, Topology, Unreadable};

/// Fields may be added, never renamed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Problem {
    /// `store_lost`, `no_controller`, `unreadable_record`, `no_primary`, `at_risk`, `in_doubt` or
    /// `unfinished_ddl`.
    pub kind: String,
    pub cause: String,
    pub keyspace: Option<String>,
    pub shard: Option<String>,
    pub message: String,
    pub fix: String,
}

impl Problem {
    fn new(kind: &str, Finding { cause, why, fix }: Finding) -> Self {
        Self {
            kind: kind.into(),
            cause: cause.into(),
            keyspace: None,
            shard: None,
            message: why,
            fix,
        }
    }

    fn of_shard(kind: &str, id: &ShardId, state: &str, finding: Finding) -> Self {
        Self {
            keyspace: Some(id.keyspace.clone()),
            shard: Some(id.shard.to_string()),
            message: format!("Shard {id} {state}: {}", finding.why),
            ..Self::new(kind, finding)
        }
    }
}

fn of_store(topology: &Topology) -> Option<Problem> {
    let effect = "queries go on, but nothing fails over";
    let (kind, cause, why, fix) = if !topology.is_reachable() {
        let why = format!("The topology store is unreachable: {effect}");
        ("store_lost", "unreachable", why, "check etcd, and this gate's way to it")
    } else if let Some(error) = topology.write_failure() {
        let why = format!("The topology store takes no writes ({error}): {effect}");
        ("store_lost", "writes_fail", why, "check the store's disk, or etcd's alarms")
    } else if topology.version(CONTROLLER).is_none() {
        let why = format!("No gate is the controller: {effect}");
        ("no_controller", "vacant", why, "if none takes over within seconds, read the gates' logs")
    } else {
        return None;
    };
    Some(Problem::new(kind, Finding { cause, why, fix: fix.into() }))
}

fn of_record(keyspace: &str, fault: &Unreadable) -> Problem {
    let (cause, fix) = match fault {
        Unreadable::Newer { .. } => ("newer", "upgrade this gate"),
        Unreadable::Damaged { .. } => {
            ("damaged", "see `shardgate topology export` and `shardgate topology restore`")
        }
    };
    let why = format!("Keyspace {keyspace} cannot be managed by this gate: {fault}");
    let problem = Problem::new("unreadable_record", Finding { cause, why, fix: fix.into() });
    Problem { keyspace: Some(keyspace.into()), ..problem }
}

fn of_shard(
    directory: &Directory,
    snapshot: &Snapshot,
    id: &ShardId,
    recovery: Recovery,
) -> Option<Problem> {
    let topology = &directory.topology;
    let (keyspace, _) = snapshot.shard(id).ok()?;
    if keyspace.serves_anywhere(&id.shard).is_empty() && keyspace.workflow_on(&id.shard).is_none() {
        return None;
    }
    let goal = goal(topology, snapshot, id, recovery).ok()?;
    let tablets = directory.monitor.shard(id)?.states();
    let Notes(notes) = topology.peek(&notes_key(id)).unwrap_or_default();
    let note = goal.record.primary.as_ref().and_then(|primary| notes.get(primary));
    if let Some(finding) = risk::no_primary(&goal, &tablets, note.map(String::as_str)) {
        return Some(Problem::of_shard(
            "no_primary",
            id,
            "has no primary that takes writes",
            finding,
        ));
    }
    let finding = risk::at_risk(&goal, &tablets, topology.version(&given_up_key(id)).is_some())?;
    Some(Problem::of_shard("at_risk", id, "could not survive the next fault", finding))
}

fn of_branches(topology: &Topology, id: &ShardId) -> Option<Problem> {
    let oldest = topology.in_doubt(id).into_iter().next()?;
    let finding = match &oldest.waits_for {
        Some(decider) => Finding {
            cause: "decider_down",
            why: format!("it waits for shard {decider} ({})", oldest.reason),
            fix: format!(
                "give {decider} a primary that takes writes; see `shardgate transactions list`"
            ),
        },
        None => Finding {
            cause: "decider_unknown",
            why: oldest.reason,
            fix: "end it by hand; see `shardgate transactions list` and docs/transactions.md"
                .into(),
        },
    };
    Some(Problem::of_shard(
        "in_doubt",
        id,
        "has a transaction in doubt, which keeps its locks",
        finding,
    ))
}

fn of_ddl(note: UnfinishedDdl) -> Option<Problem> {
    let (shard, code) = note.refusal?;
    let finding = Finding {
        cause: "refused",
        why: format!("it refuses a change of `{}` with error {code}", note.names.join("`, `")),
        fix: "send that DDL again to see why, and mend the cause; or undo it on the other shards"
            .into(),
    };
    Some(Problem::of_shard(
        "unfinished_ddl",
        &ShardId { keyspace: note.keyspace, shard },
        "lacks DDL that others have",
        finding,
    ))
}

/// Those that matter to all shards come first.
pub fn gather(directory: &Directory, snapshot: &Snapshot, recovery: Recovery) -> Vec<Problem> {
    let records = snapshot.faults().map(|(keyspace, fault)| of_record(keyspace, fault));
    let shards =
        snapshot.shards.keys().filter_map(|id| of_shard(directory, snapshot, id, recovery));
    let branches = snapshot.shards.keys().filter_map(|id| of_branches(&directory.topology, id));
    let ddl = unfinished::all(&directory.topology, None).into_iter().filter_map(of_ddl);
    of_store(&directory.topology)
        .into_iter()
        .chain(records)
        .chain(shards)
        .chain(branches)
        .chain(ddl)
        .collect()
}
