//! What to do to a shard's servers so that they match its record. Pure.
//! It never opens a primary that could acknowledge a write which no replica has.

use std::collections::BTreeMap;
use std::fmt;

use crate::gtid::GtidSet;
use crate::health::probe::{Mode, Observation};
use crate::topology::names::{Address, Durability, TabletAlias, TabletType};
use crate::topology::records::ShardRecord;

#[derive(Debug, Clone)]
pub struct Facts {
    pub seen: Observation,
    /// Whether the controller has started replication here since the server started.
    pub started_by_controller: bool,
    pub acknowledges: bool,
    /// Whether commits wait for an acknowledgement, and would never give up.
    pub waits_for_acks: bool,
    pub acking_replicas: u64,
}

impl Facts {
    pub fn received(&self) -> GtidSet {
        self.seen.replication.as_ref().map_or(self.seen.executed.clone(), |threads| {
            threads.retrieved.union(&self.seen.executed)
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    SetMode(Mode),
    Acknowledge(bool),
    WaitForAcks(bool),
    Follow(Address),
    Start,
    /// Closes a server that is not the primary, whatever is running on it.
    Fence,
    StopReceiving,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SetMode(_) | Self::Fence => "set read_only",
            Self::StopReceiving => "stop replication",
            Self::Acknowledge(_) => {
                "set semi-sync on the replica (it needs the plugin semisync_replica.so)"
            }
            Self::WaitForAcks(_) => {
                "set semi-sync on the primary (it needs the plugin semisync_source.so)"
            }
            Self::Follow(_) | Self::Start => "start replication",
        })
    }
}

pub struct Goal<'a> {
    pub record: &'a ShardRecord,
    pub durability: Durability,
    /// The primary's mode once it is open.
    pub mode: Mode,
    pub repair: bool,
}

/// `facts` has the tablets that answer. `notes` gets the reasons for which a tablet must wait.
pub fn steps(
    goal: &Goal<'_>,
    facts: &BTreeMap<TabletAlias, Facts>,
    notes: &mut BTreeMap<TabletAlias, String>,
) -> Vec<(TabletAlias, Step)> {
    let Some((primary, address)) = goal
        .record
        .primary
        .as_ref()
        .and_then(|alias| Some((alias, &goal.record.tablets.get(alias)?.address)))
    else {
        return Vec::new();
    };
    let mut steps = Vec::new();
    for (alias, tablet) in facts {
        let mut own = Vec::new();
        let outcome = if alias == primary {
            open_primary(goal, address, tablet, facts, &mut own)
        } else {
            attach(goal, alias, tablet, (address, facts.get(primary)), &mut own)
        };
        notes.extend(outcome.err().map(|reason| (alias.clone(), reason)));
        steps.extend(own.into_iter().map(|step| (alias.clone(), step)));
    }
    steps
}

fn attach(
    goal: &Goal<'_>,
    alias: &TabletAlias,
    tablet: &Facts,
    (source, primary): (&Address, Option<&Facts>),
    steps: &mut Vec<Step>,
) -> Result<(), String> {
    let (acknowledges, drained) = (
        goal.record.acknowledges(alias, goal.durability),
        goal.record.type_of(alias) == TabletType::Drained,
    );
    if tablet.seen.mode != Mode::SuperReadOnly && !drained {
        // Commits that were waiting may finish now, so it is compared only in the next pass.
        steps.push(Step::Fence);
        return Ok(());
    }
    // A former primary's applier would wait for acknowledgements that nobody sends.
    if tablet.waits_for_acks && !drained {
        steps.push(Step::WaitForAcks(false));
    }
    // A replica goes on acknowledging until the primary has stopped waiting for it.
    let still_needed =
        goal.durability == Durability::None && primary.is_none_or(|primary| primary.waits_for_acks);
    if tablet.acknowledges != acknowledges && (acknowledges || !still_needed) {
        steps.push(Step::Acknowledge(acknowledges));
    }
    match &tablet.seen.replication {
        _ if drained => {}
        Some(threads) if threads.source == *source => {
            let stopped = !(threads.receiving && threads.applying);
            if (stopped && goal.repair) || !tablet.started_by_controller {
                steps.push(Step::Start);
            }
        }
        _ => {
            let primary = primary.ok_or("waiting for the primary")?;
            let errant = tablet.received().minus(&primary.seen.executed);
            if !errant.is_empty() {
                // Stopped, it counts as unhealthy and serves no reads.
                steps.extend(
                    tablet
                        .seen
                        .replication
                        .iter()
                        .filter(|threads| threads.receiving)
                        .map(|_| Step::StopReceiving),
                );
                return Err(format!(
                    "it has transactions that the primary lacks ({errant}); give it a copy of the primary's data"
                ));
            }
            steps.push(Step::Follow(source.clone()));
        }
    }
    Ok(())
}

fn open_primary(
    goal: &Goal<'_>,
    address: &Address,
    primary: &Facts,
    all: &BTreeMap<TabletAlias, Facts>,
    steps: &mut Vec<Step>,
) -> Result<(), String> {
    let (semi_sync, closed) =
        (goal.durability != Durability::None, primary.seen.mode == Mode::SuperReadOnly);
    let attached = |tablet: &Facts| {
        tablet
            .seen
            .replication
            .as_ref()
            .is_some_and(|threads| threads.connected && threads.source == *address)
    };
    let mut acking = all.iter().filter(|(alias, tablet)| {
        goal.record.acknowledges(alias, goal.durability) && tablet.acknowledges && attached(tablet)
    });
    let is_backed = primary.acking_replicas > 0
        && acking.any(|(_, tablet)| !closed || tablet.received().contains(&primary.seen.executed));
    if primary.waits_for_acks != semi_sync {
        steps.push(Step::WaitForAcks(semi_sync));
    }
    if closed {
        if primary
            .seen
            .replication
            .as_ref()
            .is_some_and(|threads| threads.receiving || threads.applying)
        {
            return Err(
                "it stays closed while it is another server's replica; run STOP REPLICA on it"
                    .into(),
            );
        }
        for (alias, tablet) in all {
            let lost =
                tablet.received().of_server(&primary.seen.uuid).minus(&primary.seen.executed);
            if !lost.is_empty() {
                return Err(format!(
                    "it stays closed: it has lost transactions of its own that {alias} has ({lost})"
                ));
            }
        }
    }
    if semi_sync && !is_backed {
        let state = if closed { "it stays closed until" } else { "writes wait until" };
        return Err(format!(
            "{state} a replica that can acknowledge under {} is attached and has caught up",
            goal.durability
        ));
    }
    if primary.seen.mode != goal.mode {
        steps.push(Step::SetMode(goal.mode));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gtid::tests::set;
    use crate::health::probe::Replication;
    use crate::topology::records::TabletRecord;

    fn server(executed: &str, following: bool) -> Facts {
        let replication = following.then(|| Replication {
            source: "db:1".parse().unwrap(),
            receiving: true,
            connected: true,
            applying: true,
            retrieved: GtidSet::default(),
            reported_lag: None,
            error: 0,
        });
        Facts {
            seen: Observation {
                uuid: "00000000-0000-0000-0000-00000000000a".into(),
                executed: set(executed),
                mode: Mode::SuperReadOnly,
                replication,
            },
            started_by_controller: following,
            acknowledges: following,
            waits_for_acks: false,
            acking_replicas: 1,
        }
    }

    fn decide(durability: Durability, primary: Facts, replica: Facts) -> String {
        let alias = |uid| TabletAlias { cell: "z".into(), uid };
        let tablet = |uid| {
            (
                alias(uid),
                TabletRecord {
                    address: format!("db:{uid}").parse().unwrap(),
                    kind: TabletType::Replica,
                },
            )
        };
        let record = ShardRecord {
            primary: Some(alias(1)),
            tablets: [tablet(1), tablet(2)].into(),
            ..ShardRecord::default()
        };
        let (goal, mut notes) = (
            Goal { record: &record, durability, mode: Mode::Writable, repair: false },
            BTreeMap::new(),
        );
        let steps = steps(&goal, &[(alias(1), primary), (alias(2), replica)].into(), &mut notes);
        format!(
            "{:?} {:?}",
            steps.into_iter().map(|(_, step)| step).collect::<Vec<_>>(),
            notes.values()
        )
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
        assert!(
            decision.contains("the primary lacks") && !decision.contains("Follow"),
            "{decision}"
        );
    }
}
