//! What to do to a shard's servers so that they match its record. Pure.
//! It never opens a primary that could acknowledge a write which no replica has.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::control::Recovery;
use crate::gtid::GtidSet;
use crate::health::probe::{Mode, Observation, Replication};
use crate::topology::names::{Address, Durability, TabletAlias, TabletType};
use crate::topology::records::{OutOfService, ShardRecord};
use crate::xa::{Verdict, Xid};

/// A replica goes into reserve at the first lag, and comes out of it at the second.
const FAR_BEHIND: Duration = Duration::from_secs(30);
const CAUGHT_UP: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub seen: Observation,
    /// Whether the controller has started replication here since the server started.
    pub started_by_controller: bool,
    /// Whether its source's heartbeats come too seldom for the timeout that the controller sets.
    pub has_slow_heartbeat: bool,
    /// Whether it is set to acknowledge, and whether its receiver may be doing so.
    pub acknowledges: bool,
    pub may_acknowledge: bool,
    /// Whether it bears the mark of [`Step::MarkReserve`].
    pub is_marked: bool,
    /// All that it may have acknowledged and no other replica is known to have. `None` if not known.
    pub acknowledged_at_most: Option<GtidSet>,
    /// Whether probes have found that its receiver stores nothing.
    pub is_stuck: bool,
    /// Whether commits wait for an acknowledgement, and would never give up.
    pub waits_for_acks: bool,
    pub waiting_commits: u64,
    /// Whether probes have found that such commits do not move.
    pub acks_are_overdue: bool,
    pub acking_replicas: u64,
    /// What its binlog no longer has, or after a clone never had.
    pub purged: GtidSet,
    /// The gates' prepared branches; and whether they are not known, since it is a replica that is
    /// running or the account may not ask.
    pub prepared: Vec<Branch>,
    pub hides_branches: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Branch {
    pub xid: Xid,
    /// Whether the connection that has prepared it is gone, or silent.
    pub is_abandoned: bool,
}

impl Facts {
    pub fn received(&self) -> GtidSet {
        self.seen.received()
    }

    /// Whether a failover would wait long for what is in its relay log.
    pub fn is_far_behind(&self) -> bool {
        let limit = if self.acknowledges { FAR_BEHIND } else { CAUGHT_UP };
        let is_behind = |threads: &Replication| {
            threads.reported_lag > Some(limit) || (!threads.applying && threads.error != 0)
        };
        self.seen.is_delayed() || self.seen.replication.as_ref().is_some_and(is_behind)
    }

    fn is_attached_to(&self, source: &Address) -> bool {
        self.seen.replication.as_ref().is_some_and(|threads| {
            threads.connected && threads.source == *source && !threads.awaits_disk_space
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    SetMode(Mode),
    /// Closes a server whatever is running on it.
    Fence,
    /// Lets clients in again after a fence that was cut short.
    Admit,
    EndTransactions,
    /// Ends the connections that could prepare or end a branch, since XA passes `read_only`.
    EndBranchSessions,
    Resolve(Xid, Verdict),
    /// It also takes away the mark below.
    Acknowledge(bool),
    /// Notes on a replica, for any controller, that others have all that it has acknowledged.
    /// A restart forgets that.
    MarkReserve,
    WaitForAcks(bool),
    /// Logs a statement that changes nothing. Its acknowledgement counts for all commits before it.
    AskForAck,
    /// It keeps its relay log.
    Follow(Address),
    Start,
    StartApplying,
    /// The next pass starts it again, whoever the controller is by then.
    StopApplying,
    Reconnect,
    StopReceiving,
    SetHeartbeat,
    /// Ends the clients whose locks its applier waits for.
    EndBlockers,
    /// Stops replication, and keeps its settings.
    DiscardRelayLog,
    /// Ends replication for good, and discards the relay log.
    Detach,
    /// The one step that changes the shard's record and not the server.
    SetOutOfService(Option<OutOfService>),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SetMode(_) | Self::Fence => "set read_only",
            Self::Admit => "turn offline_mode off",
            Self::EndTransactions | Self::EndBranchSessions => "end open transactions",
            Self::Resolve(..) => "end a prepared transaction",
            Self::EndBlockers => "end the clients that block replication",
            Self::SetHeartbeat => "set the heartbeat of replication",
            Self::StopReceiving | Self::StopApplying | Self::DiscardRelayLog | Self::Detach => {
                "stop replication"
            }
            Self::Acknowledge(_) | Self::MarkReserve => {
                "set semi-sync on the replica (it needs the plugin semisync_replica.so)"
            }
            Self::WaitForAcks(_) => {
                "set semi-sync on the primary (it needs the plugin semisync_source.so)"
            }
            Self::AskForAck => "have a replica acknowledge the commits that wait",
            Self::Follow(_) | Self::Start | Self::StartApplying | Self::Reconnect => {
                "start replication"
            }
            Self::SetOutOfService(_) => "record its state",
        })
    }
}

#[derive(Debug, Clone, Default)]
pub struct Goal {
    pub record: ShardRecord,
    pub durability: Durability,
    /// The primary's mode once it is open.
    pub mode: Mode,
    /// Whether a cutover has begun, and has not moved writes as far as the record shows.
    pub is_switching: bool,
    /// It is not enabled while it is paused.
    pub recovery: Recovery,
    /// If so, no step is ever taken.
    pub watch_only: bool,
    /// Whether every gate knows that a replica which is far behind may be kept in reserve.
    pub has_reserves: bool,
    /// Whether every gate knows the record of a former primary.
    pub records_former_primary: bool,
}

impl Goal {
    pub fn primary(&self) -> Option<(&TabletAlias, &Address)> {
        self.record.primary_at()
    }
}

/// The facts of the tablets that answer.
pub type Survey = BTreeMap<TabletAlias, Facts>;
/// For each tablet, its steps in order.
pub type Steps = BTreeMap<TabletAlias, Vec<Step>>;
/// Why a tablet must wait.
pub type Reasons = BTreeMap<TabletAlias, String>;

/// `is_back` is whether the primary has only now begun to answer.
pub fn steps(goal: &Goal, survey: &Survey, is_back: bool, reasons: &mut Reasons) -> Steps {
    let Some((primary, address)) = goal.primary().filter(|_| !goal.watch_only) else {
        return Steps::new();
    };
    let mut steps = Steps::new();
    for (alias, tablet) in survey {
        let own: &mut Vec<Step> = steps.entry(alias.clone()).or_default();
        let outcome = if alias == primary {
            open_primary(goal, address, tablet, survey, own)
        } else {
            attach(goal, alias, tablet, survey, (address, survey.get(primary), is_back), own)
        };
        reasons.extend(outcome.err().map(|reason| (alias.clone(), reason)));
    }
    steps
}

fn attach(
    goal: &Goal,
    alias: &TabletAlias,
    tablet: &Facts,
    all: &Survey,
    (source, primary, is_back): (&Address, Option<&Facts>, bool),
    steps: &mut Vec<Step>,
) -> Result<(), String> {
    let (record, replication) = (&goal.record, tablet.seen.replication.as_ref());
    let (out_of_service, drained) =
        (record.out_of_service(alias), record.type_of(alias) == TabletType::Drained);
    match out_of_service {
        Some(OutOfService::Cloning) => return Ok(()),
        // It has the copy only once it has restarted.
        Some(OutOfService::Cloned) if tablet.started_by_controller => return Ok(()),
        _ => {}
    }
    if !drained {
        if tablet.seen.mode != Mode::SuperReadOnly {
            // Commits that were waiting may finish now, so it is compared only in the next pass.
            steps.push(Step::Fence);
            return Ok(());
        }
        // A former primary's applier would wait for acknowledgements that nobody sends.
        steps.extend(tablet.waits_for_acks.then_some(Step::WaitForAcks(false)));
        steps.extend(tablet.seen.offline.then_some(Step::Admit));
        if tablet.waits_for_acks && tablet.waiting_commits > 0 {
            // An XA statement has passed `super_read_only` and commits now, so the comparison waits.
            return Ok(());
        }
    }
    // A replica goes on acknowledging until the primary has stopped waiting for it.
    let still_needed =
        goal.durability == Durability::None && primary.is_none_or(|primary| primary.waits_for_acks);
    let acknowledges =
        record.acknowledges(alias, goal.durability) && !is_in_reserve(goal, tablet, source, all);
    let is_ours =
        |address: &Address| record.tablets.values().any(|tablet| tablet.address == *address);
    let by_hand = !goal.recovery.enabled
        && tablet.started_by_controller
        && replication.is_none_or(|threads| !is_ours(&threads.source));
    let strays = replication.is_some_and(|threads| {
        threads.receiving && (threads.source != *source || out_of_service.is_some())
    });
    if strays && !(drained || by_hand) {
        // It may be acknowledging a former primary, and can be compared only at rest.
        steps.push(Step::StopReceiving);
        return Ok(());
    }
    if tablet.seen.awaits_disk_space() {
        // Its receiver goes on by itself once there is space, and any change to it would hang.
        return Ok(());
    }
    if tablet.acknowledges != acknowledges && (acknowledges || !still_needed) {
        steps.push(Step::Acknowledge(acknowledges));
    } else if let Some(acknowledged) = &tablet.acknowledged_at_most
        && !tablet.is_marked
        && tablet.is_far_behind()
        && all.iter().any(|(other, facts)| {
            record.acknowledges(other, goal.durability)
                && facts.acknowledges
                && facts.received().contains(acknowledged)
        })
    {
        steps.push(Step::MarkReserve);
    }
    match (out_of_service, replication) {
        // A copy has its donor's replication settings, and none of its relay log.
        (Some(OutOfService::Cloned), _) => {
            steps.extend([Step::Detach, Step::SetOutOfService(None)])
        }
        (Some(OutOfService::Quarantined(_) | OutOfService::CloneFailed(_)), _) => {}
        _ if drained && !tablet.prepared.is_empty() => {
            return Err(
                "it has stopped inside an atomic commit, whose rows a dump of it would lack; \
                copy its files, or let it replicate a little further"
                    .into(),
            );
        }
        _ if drained || by_hand => {}
        (None, Some(threads)) if threads.source == *source => {
            let stopped = !(threads.receiving && threads.applying);
            if (stopped && goal.recovery.enabled) || !tablet.started_by_controller {
                steps.push(Step::Start);
            } else if is_back && threads.receiving && !threads.connected {
                steps.push(Step::Reconnect);
            } else if tablet.has_slow_heartbeat && !stopped && primary.is_some() {
                steps.push(Step::SetHeartbeat);
            }
        }
        _ => {
            let errant = errant(tablet, primary.ok_or("waiting for the primary")?);
            steps.push(match out_of_service {
                _ if !errant.is_empty() => {
                    Step::SetOutOfService(Some(OutOfService::Quarantined(errant)))
                }
                Some(_) => Step::SetOutOfService(None),
                None => Step::Follow(source.clone()),
            });
        }
    }
    Ok(())
}

/// A replica that is far behind does not acknowledge while one that keeps up does. Otherwise the last
/// write could be in its relay log alone, and a failover would wait until it had applied all before.
fn is_in_reserve(goal: &Goal, tablet: &Facts, source: &Address, all: &Survey) -> bool {
    // When the primary has just died, it matters most that the reserve stays as it is.
    let is_lost = goal.record.primary.as_ref().is_none_or(|primary| !all.contains_key(primary));
    let keeps_up = |(alias, other): (&TabletAlias, &Facts)| {
        goal.record.acknowledges(alias, goal.durability)
            && other.acknowledges
            && (other.is_attached_to(source) || (is_lost && !tablet.acknowledges))
            && !other.is_far_behind()
            && !other.is_stuck
    };
    goal.has_reserves && tablet.is_far_behind() && all.iter().any(keeps_up)
}

/// What a tablet has and a primary lacks, whose facts were read later.
pub fn errant(tablet: &Facts, primary: &Facts) -> GtidSet {
    let extra = tablet.received().minus(&primary.seen.executed);
    match primary.seen.mode {
        Mode::SuperReadOnly => extra,
        // An open primary sends a transaction before it has committed it.
        _ => extra.minus(&extra.of_server(&primary.seen.uuid)),
    }
}

fn open_primary(
    goal: &Goal,
    address: &Address,
    primary: &Facts,
    all: &Survey,
    steps: &mut Vec<Step>,
) -> Result<(), String> {
    let (semi_sync, closed) =
        (goal.durability != Durability::None, primary.seen.mode == Mode::SuperReadOnly);
    if primary.waits_for_acks != semi_sync {
        steps.push(Step::WaitForAcks(semi_sync));
    }
    if closed {
        if primary.seen.replication.as_ref().is_some_and(|threads| threads.is_running()) {
            return Err(
                "it stays closed while it is another server's replica; run STOP REPLICA on it"
                    .into(),
            );
        }
        let lost = goal.record.inherited.minus(&primary.seen.executed);
        if !lost.is_empty() {
            return Err(format!("it stays closed: it has lost transactions that it had ({lost})"));
        }
        for (alias, tablet) in
            all.iter().filter(|(alias, _)| goal.record.out_of_service(alias).is_none())
        {
            let lost =
                tablet.received().of_server(&primary.seen.uuid).minus(&primary.seen.executed);
            if !lost.is_empty() {
                return Err(format!(
                    "it stays closed: it has lost transactions of its own that {alias} has ({lost})"
                ));
            }
        }
    }
    if !is_backed(goal, address, primary, all) {
        let state = if closed { "it stays closed until" } else { "writes wait until" };
        return Err(format!(
            "{state} a replica that can acknowledge under {} is attached and has caught up",
            goal.durability
        ));
    }
    if !closed && misses_ack(goal, address, primary, all) {
        steps.push(Step::AskForAck);
    }
    // A branch that has come through a restart or a promotion lacks its read locks, so clients wait
    // until it is resolved. Administrators write meanwhile, since this shard may decide others.
    let awaits_resolver = primary.seen.mode != Mode::Writable && !primary.prepared.is_empty();
    let mode = if awaits_resolver { Mode::ReadOnly } else { goal.mode };
    if primary.seen.mode != mode || primary.seen.offline {
        steps.push(Step::SetMode(mode));
    }
    Ok(())
}

/// The replicas that are connected to this primary and acknowledge what it sends.
fn acknowledging<'a>(
    goal: &Goal,
    address: &Address,
    all: &'a Survey,
) -> impl Iterator<Item = &'a Facts> {
    let acknowledges = |(alias, tablet): &(&TabletAlias, &Facts)| {
        goal.record.acknowledges(alias, goal.durability)
            && tablet.acknowledges
            && tablet.is_attached_to(address)
    };
    all.iter().filter(acknowledges).map(|(_, tablet)| tablet)
}

/// Whether the primary has the replica that its commits need.
pub fn is_backed(goal: &Goal, address: &Address, primary: &Facts, all: &Survey) -> bool {
    let is_closed = primary.seen.mode == Mode::SuperReadOnly;
    let backs = |tablet: &Facts| !is_closed || tablet.received().contains(&primary.seen.executed);
    goal.durability == Durability::None
        || (primary.acking_replicas > 0 && acknowledging(goal, address, all).any(backs))
}

/// A replica acknowledges a transaction only as it arrives. If it was in reserve then, or its
/// connection broke, the commit waits until the next write, and a gate sends none to such a primary.
fn misses_ack(goal: &Goal, address: &Address, primary: &Facts, all: &Survey) -> bool {
    let Observation { uuid, executed, .. } = &primary.seen;
    let has_waiting = |tablet: &Facts| !executed.contains(&tablet.received().of_server(uuid));
    primary.acks_are_overdue
        && primary.waiting_commits > 0
        && acknowledging(goal, address, all).any(has_waiting)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gtid::tests::set;
    use crate::topology::records::TabletRecord;

    fn server(executed: &str, following: bool) -> Facts {
        let replication = following.then(|| Replication::running("db:1".parse().unwrap()));
        Facts {
            seen: Observation {
                uuid: "00000000-0000-0000-0000-00000000000a".into(),
                executed: set(executed),
                mode: Mode::SuperReadOnly,
                replication,
                ..Observation::default()
            },
            started_by_controller: following,
            acknowledges: following,
            acking_replicas: 1,
            ..Facts::default()
        }
    }

    fn decide(durability: Durability, primary: Facts, replica: Facts) -> String {
        let alias = |uid| TabletAlias { cell: "z".into(), uid };
        let tablet = |uid| {
            (
                alias(uid),
                TabletRecord::new(format!("db:{uid}").parse().unwrap(), TabletType::Replica),
            )
        };
        let record = ShardRecord {
            primary: Some(alias(1)),
            tablets: [tablet(1), tablet(2)].into(),
            ..ShardRecord::default()
        };
        let goal = Goal { record, durability, ..Goal::default() };
        let mut notes = BTreeMap::new();
        let steps =
            steps(&goal, &[(alias(1), primary), (alias(2), replica)].into(), false, &mut notes);
        format!("{:?} {:?}", steps.into_values().flatten().collect::<Vec<_>>(), notes.values())
    }

    #[test]
    fn a_semi_sync_primary_opens_only_behind_a_replica_that_has_everything() {
        let opens = |durability, replica| decide(durability, server("A:1-5", false), replica);
        assert_eq!(
            opens(Durability::SemiSync, server("A:1-5", true)),
            "[WaitForAcks(true), SetMode(Writable)] []"
        );
        for waiting in [
            opens(Durability::SemiSync, server("A:1-4", true)),
            opens(Durability::SemiSync, server("A:1-5", false)),
            opens(Durability::CrossCell, server("A:1-5", true)),
        ] {
            assert!(waiting.contains("stays closed") && !waiting.contains("Writable"), "{waiting}");
        }
    }

    #[test]
    fn a_primary_that_came_back_with_less_than_it_had_stays_closed() {
        let decision = decide(Durability::None, server("A:1-3", false), server("A:1-5", true));
        assert!(decision.contains(":4-5") && !decision.contains("Writable"), "{decision}");
    }

    #[test]
    fn an_open_primary_never_stays_asynchronous_for_want_of_a_replica() {
        let mut open = server("A:1", false);
        open.seen.mode = Mode::Writable;
        assert!(
            decide(Durability::SemiSync, open, server("A:1", false))
                .starts_with("[WaitForAcks(true)")
        );
    }

    #[test]
    fn a_server_with_other_data_is_not_attached() {
        let decision = decide(Durability::None, server("A:1", false), server("B:1", false));
        assert!(decision.contains("Quarantined") && !decision.contains("Follow"), "{decision}");
    }
}
