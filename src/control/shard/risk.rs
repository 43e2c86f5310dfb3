//! Whether a shard takes writes, and whether it would after one more fault. Pure.

use super::decide::{Facts, Goal, Survey};
use super::election::{Ballot, Refusal};
use crate::health::commits::CommitFault;
use crate::health::probe::Mode;
use crate::health::state::TabletState;
use crate::health::unhealthy::Impairment;
use crate::topology::names::{Durability, TabletType};

/// Something that an operator should know, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    /// One of a few words, for programs.
    pub cause: &'static str,
    pub why: String,
    pub fix: String,
}

fn finding(cause: &'static str, why: impl ToString, fix: impl ToString) -> Option<Finding> {
    Some(Finding { cause, why: why.to_string(), fix: fix.to_string() })
}

/// Why the shard has no primary that can commit. `note` is what the controller says of its primary.
pub fn no_primary(goal: &Goal, tablets: &[TabletState], note: Option<&str>) -> Option<Finding> {
    let Some(primary) = tablets.iter().find(|tablet| tablet.kind == TabletType::Primary) else {
        return finding("not_initialised", "it has never had one", "run `shardgate shard init`");
    };
    let alias = &primary.alias;
    let replace = match goal.watch_only {
        true => "have whoever manages the servers replace it",
        false => "see `shardgate reparent emergency`",
    };
    let (cause, fix) = match (&primary.seen, primary.impairment()) {
        _ if !primary.is_probed() => return None,
        (None, _) => ("primary_down", format!("start {alias} again, or {replace}")),
        (_, Some(Impairment::CannotCommit(CommitFault::NoAcks))) => {
            ("no_acks", "bring back a replica that can acknowledge".into())
        }
        (_, Some(Impairment::CannotCommit(CommitFault::Stuck))) => {
            ("commits_stuck", format!("check the disk of {alias}, or {replace}"))
        }
        (_, Some(Impairment::CannotCommit(_))) => {
            ("disk_full", format!("free space on {alias}, or {replace}"))
        }
        (Some(seen), _)
            if primary.verdict.is_err()
                || (seen.mode != Mode::Writable && goal.mode == Mode::Writable) =>
        {
            ("primary_closed", "if it lasts, mend what the tablets' reasons name".into())
        }
        _ => return None,
    };
    let trouble = primary.trouble().unwrap_or("not open for writes".into());
    let note = note.map(|note| format!("; {note}")).unwrap_or_default();
    finding(cause, format!("{alias}: {trouble}{note}"), fix)
}

/// Why the loss of one server would stop the shard's writes until a person acts.
pub fn at_risk(goal: &Goal, tablets: &[TabletState], has_given_up: bool) -> Option<Finding> {
    let Goal { record, durability, recovery, .. } = goal;
    if goal.watch_only || !tablets.iter().all(TabletState::is_probed) {
        return None;
    }
    if tablets.iter().any(|tablet| tablet.impairment() == Some(Impairment::NoGtids)) {
        return finding(
            "no_gtids",
            "a failover needs GTIDs on every server",
            "run `shardgate doctor`",
        );
    }
    let replicas = || tablets.iter().filter(|tablet| tablet.kind == TabletType::Replica);
    let (needed, words) =
        if *durability == Durability::None { (1, "a replica") } else { (2, "two replicas") };
    if replicas().count() < needed {
        let why = format!(
            "under durability {durability} a failover takes {words}, and it has {}",
            replicas().count()
        );
        return finding("too_few_replicas", why, "run `shardgate tablet add`");
    }
    if *durability == Durability::None && !recovery.without_semi_sync {
        let why = "under durability none a failover can lose writes, so none is made";
        return finding(
            "durability_none",
            why,
            "run `shardgate keyspace set-durability KEYSPACE semi_sync`",
        );
    }
    if !recovery.enabled {
        let fix = "run `shardgate recovery resume`, or set recovery.enabled";
        return finding("recovery_off", "recovery is off or paused", fix);
    }
    if has_given_up {
        let why = "it has failed over three times in ten minutes without becoming whole";
        return finding("promotion_limit", why, "bring back or remove its unhealthy tablets");
    }
    let troubles =
        replicas().filter_map(|tablet| Some(format!("; {}: {}", tablet.alias, tablet.trouble()?)));
    let troubles: String = troubles.collect();
    let mend = "mend or remove those tablets, or run `shardgate tablet add`";
    let cannot_store = tablets.iter().filter(|tablet| tablet.cannot_store());
    let cannot_store = &Vec::from_iter(cannot_store.map(|tablet| tablet.alias.clone()));
    let ballot =
        Ballot { record, durability: *durability, wanted: None, ignored: &[], cannot_store };
    let is_healthy =
        |alias: &_| tablets.iter().any(|tablet| tablet.alias == *alias && tablet.is_healthy());
    match ballot.check(&survivors(tablets)) {
        Err(Refusal::ReplicaDown(alias)) => {
            let why = format!(
                "{alias} does not answer, and may be the only replica with an acknowledged write"
            );
            finding(
                "replica_down",
                why,
                format!("start it again, or run `shardgate tablet remove {alias}`"),
            )
        }
        Err(refusal) => finding("no_successor", format!("{refusal}{troubles}"), mend),
        Ok(candidates) if !candidates.iter().any(is_healthy) => finding(
            "no_successor",
            format!("no replica that could take over is healthy{troubles}"),
            mend,
        ),
        Ok(_) => {
            let acking =
                record.tablets.keys().filter(|alias| record.acknowledges(alias, *durability));
            let only = Vec::from_iter(acking.filter(|alias| !cannot_store.contains(alias)));
            let [only] = only[..] else { return None };
            finding(
                "one_acknowledger",
                format!("only {only} can acknowledge under {durability}"),
                "run `shardgate tablet add`",
            )
        }
    }
}

/// The tablets that an election would ask if the primary died now.
fn survivors(tablets: &[TabletState]) -> Survey {
    let asked = tablets.iter().filter(|tablet| {
        matches!(tablet.kind, TabletType::Replica | TabletType::Rdonly)
            && tablet.out_of_service.is_none()
    });
    let facts =
        |tablet: &TabletState| Some(Facts { seen: tablet.seen.clone()?, ..Facts::default() });
    asked.filter_map(|tablet| Some((tablet.alias.clone(), facts(tablet)?))).collect()
}
