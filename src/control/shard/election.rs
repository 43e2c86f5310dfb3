//! Who can take over in an emergency, and what it must have first. Pure.
//! It refuses rather than risk a write that was acknowledged.

use std::collections::BTreeMap;
use std::time::Duration;

use super::decide::{Facts, Survey};
use crate::gtid::GtidSet;
use crate::topology::names::{Durability, TabletAlias, TabletType};
use crate::topology::records::{OutOfService, ShardRecord};

/// How long a replica in another cell waits for one in the old primary's.
const REMOTE_HANDICAP: Duration = Duration::from_millis(200);

pub struct Ballot<'a> {
    pub record: &'a ShardRecord,
    pub durability: Durability,
    pub wanted: Option<&'a TabletAlias>,
    pub ignored: &'a [TabletAlias],
    /// Tablets whose receiver is stuck. They can neither lead nor acknowledge.
    pub cannot_store: &'a [TabletAlias],
}

/// The first candidate to have applied `position`, once its handicap is over, becomes the primary.
#[derive(Debug, PartialEq, Eq)]
pub struct Race {
    /// Every transaction that may have been acknowledged.
    pub position: GtidSet,
    /// Those that have the least to apply come first.
    pub candidates: Vec<Candidate>,
    /// The tablets that have received all of it. A candidate that has not catches up from one.
    pub sources: Vec<TabletAlias>,
    /// Replicas in reserve whose relay log has more, which nobody acknowledged.
    pub to_trim: Vec<TabletAlias>,
    /// The tablets that have nothing more, once those are trimmed.
    pub compared: Vec<TabletAlias>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Candidate {
    pub alias: TabletAlias,
    pub handicap: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "{0} does not answer and may hold the only copy of an acknowledged write; bring it back, or pass --ignore-replicas {0}"
    )]
    ReplicaDown(TabletAlias),
    #[error(
        "no tablet that answers has all that {0} was promoted with ({1}); bring it back, or pass --ignore-replicas {0}"
    )]
    InheritanceLost(TabletAlias, GtidSet),
    #[error(
        "no tablet has every transaction ({0}); leave the wrong one out with --ignore-replicas"
    )]
    Diverged(String),
    #[error(
        "a replica has lost transactions that it had received, and may have acknowledged ({1}); bring {0} back, or pass --ignore-replicas {0}"
    )]
    RelayLogLost(TabletAlias, GtidSet),
    #[error(
        "{who} take over: under {durability} that takes a replica that answers{}{obstacles}", if *durability == Durability::None { "" } else { ", and an acknowledging replica for it" }
    )]
    NoCandidate { who: String, durability: Durability, obstacles: String },
}

type Electorate<'a> = BTreeMap<&'a TabletAlias, &'a Facts>;

impl Ballot<'_> {
    /// Refuses what would be refused whatever transactions the tablets have. Returns who could lead.
    pub fn check(&self, survey: &Survey) -> Result<Vec<TabletAlias>, Refusal> {
        let voters = survey.iter().collect();
        self.check_quorum(&voters)?;
        Ok(self.eligible(&voters)?.into_keys().cloned().collect())
    }

    /// The tablets must have stopped receiving before the survey.
    pub fn elect(&self, survey: &Survey) -> Result<Race, Refusal> {
        let Self { record, ignored, .. } = *self;
        let voters = &self.counted(survey);
        self.check_quorum(voters)?;
        let all = union(voters.values().map(|facts| facts.received()));
        if let Some(old) = record.primary.as_ref().filter(|old| !ignored.contains(old))
            && !all.contains(&record.inherited)
        {
            return Err(Refusal::InheritanceLost(old.clone(), record.inherited.minus(&all)));
        }
        let holders = |position: &GtidSet| -> Vec<TabletAlias> {
            let exact = voters.iter().filter(|(_, facts)| facts.received() == *position);
            exact.map(|(alias, _)| (*alias).clone()).collect()
        };
        let needed = union(voters.values().map(|facts| must_keep(facts)));
        // A replica in reserve may have the only copy of a write that an ignored one acknowledged.
        let is_enough = ignored.is_empty()
            && needed.contains(&record.inherited)
            && !holders(&needed).is_empty();
        let position = if is_enough { needed } else { all };
        let sources = holders(&position);
        if sources.is_empty() {
            let lacks = voters.iter().map(|(alias, facts)| {
                format!("{alias} lacks {}", position.minus(&facts.received()))
            });
            return Err(Refusal::Diverged(Vec::from_iter(lacks).join("; ")));
        }
        let has_more = voters.iter().filter(|(_, facts)| !position.contains(&facts.received()));
        let to_trim: Vec<TabletAlias> = has_more.map(|(alias, _)| (*alias).clone()).collect();
        let mut eligible = self.eligible(voters)?;
        let can_resupply = |leader: &Facts| {
            to_trim
                .iter()
                .filter_map(|alias| voters.get(alias))
                .all(|trimmed| trimmed.seen.executed.contains(&leader.purged))
        };
        let spares = |leader: &TabletAlias| {
            let mut after = ShardRecord { primary: Some(leader.clone()), ..record.clone() };
            after.tablets.retain(|alias, _| voters.contains_key(alias) && !to_trim.contains(alias));
            after.can_meet(self.durability)
        };
        eligible.retain(|alias, facts| {
            !to_trim.contains(alias) && (can_resupply(facts) || spares(alias))
        });
        if eligible.is_empty() {
            // No primary could open until that relay log is applied.
            return self.elect(&without_reserves(survey));
        }
        Ok(Race {
            candidates: self.rank(&eligible, &position),
            position,
            sources,
            to_trim,
            compared: voters.keys().map(|alias| (*alias).clone()).collect(),
        })
    }

    /// All that the replicas in this survey may have acknowledged. `before` is that of an earlier try
    /// at the same failover, which they must still have: MySQL empties a relay log on slight cause.
    pub fn acknowledged(&self, survey: &Survey, before: &GtidSet) -> Result<GtidSet, Refusal> {
        let lost = before.minus(&union(survey.values().map(Facts::received)));
        if let Some(old) = &self.record.primary
            && !lost.is_empty()
            && self.ignored.is_empty()
            && !survey.contains_key(old)
        {
            return Err(Refusal::RelayLogLost(old.clone(), lost));
        }
        let acking =
            survey.iter().filter(|(alias, _)| self.record.acknowledges(alias, self.durability));
        Ok(union(acking.map(|(_, facts)| must_keep(facts))))
    }

    fn check_quorum(&self, voters: &Electorate<'_>) -> Result<(), Refusal> {
        let Self { record, durability, ignored, .. } = *self;
        // An old primary that answers has every acknowledged write, and is fenced.
        if record.primary.as_ref().is_some_and(|old| voters.contains_key(old)) {
            return Ok(());
        }
        let is_missing = |alias: &&TabletAlias| {
            record.acknowledges(alias, durability)
                && !voters.contains_key(alias)
                && !ignored.contains(alias)
        };
        record
            .tablets
            .keys()
            .find(is_missing)
            .map_or(Ok(()), |alias| Err(Refusal::ReplicaDown(alias.clone())))
    }

    fn eligible<'a>(&self, voters: &Electorate<'a>) -> Result<Electorate<'a>, Refusal> {
        let Self { record, durability, wanted, cannot_store, .. } = *self;
        let mut after = record.clone();
        after
            .tablets
            .retain(|alias, _| voters.contains_key(alias) && !cannot_store.contains(alias));
        for tablet in after.tablets.values_mut() {
            tablet.out_of_service = None;
        }
        let mut eligible = voters.clone();
        eligible.retain(|alias, facts| {
            after.primary = Some((*alias).clone());
            after.tablets.get(alias).is_some_and(|tablet| tablet.tablet_type == TabletType::Replica)
                && after.can_meet(durability)
                && !facts.seen.is_delayed()
                && wanted.is_none_or(|wanted| wanted == *alias)
        });
        if !eligible.is_empty() {
            return Ok(eligible);
        }
        let mut obstacles = String::new();
        for (alias, facts) in voters {
            if cannot_store.contains(alias) {
                obstacles += &format!("; {alias} cannot store what it receives");
            } else if facts.seen.is_delayed() {
                obstacles += &format!("; {alias} is delayed, and so never leads");
            }
        }
        let who = wanted.map_or("no tablet can".into(), |alias| format!("{alias} cannot"));
        Err(Refusal::NoCandidate { who, durability, obstacles })
    }

    fn rank(&self, eligible: &Electorate<'_>, position: &GtidSet) -> Vec<Candidate> {
        let old = self.record.primary.as_ref();
        let is_local = |alias: &TabletAlias| old.is_some_and(|old| old.cell == alias.cell);
        let is_stopped = |facts: &Facts| {
            facts.seen.replication.as_ref().is_some_and(|threads| !threads.applying)
        };
        let mut rivals = eligible.clone();
        rivals.retain(|alias, facts| Some(*alias) != old && !is_stopped(facts));
        let handicap = |alias: &TabletAlias| {
            if !is_local(alias) && rivals.keys().any(|rival| is_local(rival)) {
                REMOTE_HANDICAP
            } else {
                Duration::ZERO
            }
        };
        // An old primary that answers would always be first.
        let mut ranked = Vec::from_iter(eligible);
        ranked.retain(|(alias, _)| Some(**alias) != old || rivals.is_empty());
        ranked.sort_by_key(|(alias, facts)| {
            (is_stopped(facts), position.minus(&facts.seen.executed).count(), handicap(alias))
        });
        let candidate =
            |alias: &TabletAlias| Candidate { alias: alias.clone(), handicap: handicap(alias) };
        ranked.into_iter().map(|(alias, _)| candidate(alias)).collect()
    }

    /// Leaves out a deposed primary that has more than the rest, since nobody acknowledged that;
    /// unless the rest never caught up with its successor, which then never opened.
    fn counted<'a>(&self, survey: &'a Survey) -> Electorate<'a> {
        let regular =
            survey.iter().filter(|(alias, _)| self.record.out_of_service(alias).is_none());
        let known = union(regular.map(|(_, facts)| facts.received()));
        let counts =
            |(alias, facts): &(&TabletAlias, &Facts)| match self.record.out_of_service(alias) {
                None => true,
                Some(OutOfService::Deposed) => {
                    known.contains(&facts.received()) || !known.contains(&self.record.inherited)
                }
                Some(_) => false,
            };
        survey.iter().filter(counts).collect()
    }
}

/// All that a tablet has received, unless it is in reserve: then all that it has applied or acknowledged.
fn must_keep(facts: &Facts) -> GtidSet {
    match &facts.acknowledged_at_most {
        Some(acknowledged) if facts.is_far_behind() => acknowledged.union(&facts.seen.executed),
        _ => facts.received(),
    }
}

fn without_reserves(survey: &Survey) -> Survey {
    let mut survey = survey.clone();
    for facts in survey.values_mut() {
        facts.acknowledged_at_most = None;
    }
    survey
}

fn union(sets: impl Iterator<Item = GtidSet>) -> GtidSet {
    sets.fold(GtidSet::default(), |all, set| all.union(&set))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gtid::tests::set;
    use crate::health::probe::{Observation, Replication};
    use crate::topology::records::TabletRecord;

    fn alias(uid: u32) -> TabletAlias {
        TabletAlias { cell: "z".into(), uid }
    }

    fn replica(executed: &str, retrieved: &str) -> Option<Facts> {
        let threads = Replication {
            retrieved: set(retrieved),
            ..Replication::running("db:1".parse().unwrap())
        };
        let seen = Observation {
            executed: set(executed),
            replication: Some(threads),
            ..Observation::default()
        };
        Some(Facts { seen, ..Facts::default() })
    }

    fn has(executed: &str) -> Option<Facts> {
        replica(executed, "")
    }

    fn delayed(retrieved: &str, acknowledged: Option<&str>) -> Option<Facts> {
        let mut facts = replica("A:1", retrieved)?;
        facts.seen.replication.as_mut()?.delay = Duration::from_secs(3600);
        Some(Facts { acknowledged_at_most: acknowledged.map(set), ..facts })
    }

    /// Tablet 0 was the primary, 1 and 2 are replicas, and 3 is rdonly. `options` is the one that is
    /// wanted, the one that is ignored and the one that cannot store.
    fn elect(tablets: [Option<Facts>; 4], options: [Option<u32>; 3]) -> String {
        let kind = |uid| if uid == 3 { TabletType::Rdonly } else { TabletType::Replica };
        let record = ShardRecord {
            primary: Some(alias(0)),
            tablets: (0..4)
                .map(|uid| (alias(uid), TabletRecord::new("db:1".parse().unwrap(), kind(uid))))
                .collect(),
            ..ShardRecord::default()
        };
        let survey = (0..).zip(tablets).filter_map(|(uid, facts)| Some((alias(uid), facts?)));
        let [wanted, ignored, full] = options.map(|uid| uid.map(alias));
        let ballot = Ballot {
            record: &record,
            durability: Durability::SemiSync,
            wanted: wanted.as_ref(),
            ignored: ignored.as_slice(),
            cannot_store: full.as_slice(),
        };
        let uids = |aliases: &[TabletAlias]| Vec::from_iter(aliases.iter().map(|alias| alias.uid));
        ballot.elect(&survey.collect()).map_or_else(
            |refusal| refusal.to_string(),
            |race| {
                let candidates = Vec::from_iter(race.candidates.into_iter().map(|own| own.alias));
                format!(
                    "{:?} from {:?}, trim {:?}",
                    uids(&candidates),
                    uids(&race.sources),
                    uids(&race.to_trim)
                )
            },
        )
    }

    #[test]
    fn the_winner_gets_every_transaction_or_nobody_wins() {
        let none = [None; 3];
        let (four, five) = (|| has("A:1-4"), || has("A:1-5"));
        for (tablets, options, expected) in [
            ([None, four(), five(), None], none, "[2, 1] from [2], trim []"),
            ([None, four(), five(), None], [Some(1), None, None], "[1] from [2]"),
            ([None, four(), four(), five()], none, "[1, 2] from [3]"),
            ([five(), four(), None, None], none, "[1] from [0]"),
            ([None, four(), four(), five()], [Some(3), None, None], "cannot take over"),
            ([None, four(), None, four()], none, "--ignore-replicas z-0000000002"),
            ([None, four(), None, four()], [None, Some(2), None], "acknowledging replica"),
            ([None, four(), four(), None], [None, None, Some(2)], "z-0000000002 cannot store"),
            ([None, has("A:1-4,B:1"), five(), None], none, "no tablet has every"),
        ] {
            let outcome = elect(tablets, options);
            assert!(outcome.contains(expected), "{expected}: {outcome}");
        }
    }

    #[test]
    fn the_least_to_apply_comes_first_and_a_delayed_replica_never_leads() {
        let none = [None; 3];
        let four = || has("A:1-4");
        let cloned = || Some(Facts { purged: set("A:1-2"), ..four()? });
        for (tablets, options, expected) in [
            ([None, replica("A:1", "A:1-5"), four(), None], none, "[2, 1] from [1], trim []"),
            ([None, delayed("A:1-4", None), four(), None], none, "[2] from [1, 2], trim []"),
            ([None, delayed("A:1-5", None), four(), None], none, "[2] from [1], trim []"),
            ([None, delayed("A:1-5", Some("A:1-3")), four(), None], none, "[2] from [2], trim [1]"),
            (
                [None, delayed("A:1-5", Some("A:1-3")), cloned(), None],
                none,
                "[2] from [1], trim []",
            ),
            (
                [None, delayed("A:1-5", Some("A:1-3")), four(), None],
                [None, Some(3), None],
                "[2] from [1], trim []",
            ),
            ([None, delayed("A:1-6", Some("A:1-5")), four(), None], none, "[2] from [1], trim []"),
            ([None, delayed("A:1-4", None), four(), None], [Some(1), None, None], "is delayed"),
        ] {
            let outcome = elect(tablets, options);
            assert!(outcome.contains(expected), "{expected}: {outcome}");
        }
    }
}
