//! Whether a shard takes writes, and whether it would after one more fault. Pure.

use super::decide::{Facts, Goal, Survey};
use super::election::{Ballot, Refusal};
use crate::health::commits::CommitFault;
use crate::health::probe::Mode;
use crate::health::state::TabletState;
use crate::health::unhealthy::Impairment;
use crate::topology::names::{Durability, TabletType};
use crate::topology::records::OutOfService;

const BRING_BACK: &str = "bring back a replica that can acknowledge";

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
    let Some(primary) = tablets.iter().find(|tablet| tablet.tablet_type == TabletType::Primary)
    else {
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
        (_, Some(Impairment::CannotCommit(CommitFault::NoAcks))) => ("no_acks", BRING_BACK.into()),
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
        _ => return no_acknowledger(goal, tablets),
    };
    let trouble = primary.trouble().unwrap_or("not open for writes".into());
    let note = note.map(|note| format!("; {note}")).unwrap_or_default();
    finding(cause, format!("{alias}: {trouble}{note}"), fix)
}

/// It tells of writes that wait before `health.ack_timeout` does, and when there are none.
fn no_acknowledger(goal: &Goal, tablets: &[TabletState]) -> Option<Finding> {
    let could = |tablet: &TabletState| {
        goal.record.acknowledges(&tablet.alias, goal.durability)
            && (tablet.seen.is_some() || !tablet.is_probed())
            && !tablet.cannot_store()
    };
    if goal.durability == Durability::None || tablets.iter().any(could) {
        return None;
    }
    finding(
        "no_acks",
        format!("no replica that can acknowledge is up{}", troubles(tablets)),
        BRING_BACK,
    )
}

/// What is wrong with each replica, to go after a sentence.
fn troubles(tablets: &[TabletState]) -> String {
    let replicas = tablets.iter().filter(|tablet| tablet.tablet_type == TabletType::Replica);
    replicas
        .filter_map(|tablet| Some(format!("; {}: {}", tablet.alias, tablet.trouble()?)))
        .collect()
}

/// An election cannot tell a replica's errant transaction from an acknowledged one, so it would spread.
fn errant(tablets: &[TabletState]) -> Option<Finding> {
    let primary =
        tablets.iter().find(|tablet| tablet.tablet_type == TabletType::Primary)?.seen.as_ref()?;
    let mut voters = tablets.iter().filter(|tablet| {
        tablet.out_of_service.is_none() && tablet.tablet_type != TabletType::Drained
    });
    let (alias, extra) = voters.find_map(|tablet| {
        Some((&tablet.alias, tablet.seen.as_ref()?.errant(primary)))
            .filter(|(_, extra)| !extra.is_empty())
    })?;
    let why = format!(
        "{alias} has transactions that the primary lacks ({extra}), which a failover would spread or stop at"
    );
    finding("errant_transactions", why, format!("run `shardgate tablet rebuild {alias}`"))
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
    let replicas = || tablets.iter().filter(|tablet| tablet.tablet_type == TabletType::Replica);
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
    if let Some(finding) = errant(tablets) {
        return Some(finding);
    }
    let troubles = troubles(tablets);
    let is_mending = |tablet: &TabletState| {
        matches!(tablet.out_of_service, Some(OutOfService::Cloning | OutOfService::Cloned))
    };
    let mend = match tablets.iter().any(is_mending) {
        true => "wait for the rebuild, and start its mysqld again if nothing else does",
        false => {
            "start those tablets or mend them as their reasons say, or run `shardgate tablet add`"
        }
    };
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
                format!(
                    "start it again; if it is gone for good, run `shardgate tablet remove {alias}` while the primary is up"
                ),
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
        matches!(tablet.tablet_type, TabletType::Replica | TabletType::Rdonly)
            && tablet.out_of_service.is_none()
    });
    let facts =
        |tablet: &TabletState| Some(Facts { seen: tablet.seen.clone()?, ..Facts::default() });
    asked.filter_map(|tablet| Some((tablet.alias.clone(), facts(tablet)?))).collect()
}
