//! Who takes over in an emergency, and when an emergency has come. Pure.
//! It refuses rather than risk a write that was acknowledged.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::gtid::GtidSet;
use crate::topology::names::{Durability, TabletAlias, TabletType};
use crate::topology::records::{OutOfService, ShardRecord};

/// How long a primary must be unreachable before it is replaced.
const GRACE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);
/// A shard that needs more promotions than this in that time needs a person.
const MAX_PROMOTIONS: usize = 3;
const PROMOTION_WINDOW: Duration = Duration::from_secs(600);

pub struct Ballot<'a> {
    pub record: &'a ShardRecord,
    pub durability: Durability,
    pub wanted: Option<&'a TabletAlias>,
    pub ignored: &'a [TabletAlias],
    /// Tablets whose applier is stopped. They are relied on only when no other will do.
    pub stuck: &'a [TabletAlias],
}

#[derive(Debug, PartialEq, Eq)]
pub struct Elected {
    pub primary: TabletAlias,
    /// The tablet that has everything. If it is another, the new primary catches up from it first.
    pub source: TabletAlias,
    /// The tablets that have nothing more than the source has.
    pub compared: Vec<TabletAlias>,
}

impl Ballot<'_> {
    /// `received` has what each tablet that answered has applied or holds in its relay log.
    pub fn elect(&self, received: &BTreeMap<TabletAlias, GtidSet>) -> Result<Elected, String> {
        let Self { record, durability, wanted, ignored, stuck } = *self;
        let received = &self.counted(received);
        // An old primary that answers has every acknowledged write, and is fenced.
        if !record.primary.as_ref().is_some_and(|old| received.contains_key(old)) {
            let is_missing = |alias: &&TabletAlias| {
                record.acknowledges(alias, durability)
                    && !received.contains_key(*alias)
                    && !ignored.contains(alias)
            };
            if let Some(alias) = record.tablets.keys().find(is_missing) {
                return Err(format!(
                    "{alias} does not answer and may hold the only copy of an acknowledged write; bring it back, or pass --ignore-replicas {alias}"
                ));
            }
        }
        let all = union(received.values());
        if let Some(old) = record.primary.as_ref().filter(|old| !ignored.contains(old))
            && !all.contains(&record.inherited)
        {
            return Err(format!(
                "no tablet that answers has all that {old} was promoted with ({}); bring it back, or pass --ignore-replicas {old}",
                record.inherited.minus(&all)
            ));
        }
        let is_complete =
            |alias: &TabletAlias| received.get(alias).is_some_and(|set| set.contains(&all));
        let Some(source) = received
            .keys()
            .filter(|alias| is_complete(alias))
            .min_by_key(|alias| stuck.contains(alias))
        else {
            let lacks: Vec<String> = received
                .iter()
                .map(|(alias, set)| format!("{alias} lacks {}", all.minus(set)))
                .collect();
            return Err(format!(
                "no tablet has every transaction ({}); leave the wrong one out with --ignore-replicas",
                lacks.join("; ")
            ));
        };
        let can_lead = |alias: &&TabletAlias| {
            let mut after = ShardRecord { primary: Some((*alias).clone()), ..record.clone() };
            after.tablets.retain(|other, _| received.contains_key(other));
            after.tablets.values_mut().for_each(|tablet| tablet.out_of_service = None);
            after.tablets.get(*alias).is_some_and(|tablet| tablet.kind == TabletType::Replica)
                && after.can_meet(durability)
        };
        let old = record.primary.as_ref();
        let eligible = received
            .keys()
            .filter(can_lead)
            .filter(|alias| wanted.is_none_or(|wanted| wanted == *alias));
        let primary = eligible.min_by_key(|alias| {
            (
                stuck.contains(alias),
                old == Some(alias),
                !is_complete(alias),
                old.is_some_and(|old| old.cell != alias.cell),
            )
        });
        let primary = primary.ok_or_else(|| {
            let who = wanted.map_or("no tablet can".into(), |alias| format!("{alias} cannot"));
            format!("{who} take over: it takes a replica that answers, with the acknowledging replica that {durability} asks for")
        })?;
        Ok(Elected {
            primary: primary.clone(),
            source: if is_complete(primary) { primary } else { source }.clone(),
            compared: received.keys().cloned().collect(),
        })
    }

    /// Leaves out a deposed primary that has more than the rest, since nobody acknowledged that;
    /// unless the rest never caught up with its successor, which then never opened.
    fn counted(&self, received: &BTreeMap<TabletAlias, GtidSet>) -> BTreeMap<TabletAlias, GtidSet> {
        let regular =
            received.iter().filter(|(alias, _)| self.record.out_of_service(alias).is_none());
        let known = union(regular.map(|(_, set)| set));
        let mut counted = received.clone();
        counted.retain(|alias, set| match self.record.out_of_service(alias) {
            None => true,
            Some(OutOfService::Deposed) => {
                known.contains(set) || !known.contains(&self.record.inherited)
            }
            Some(_) => false,
        });
        counted
    }
}

fn union<'a>(sets: impl Iterator<Item = &'a GtidSet>) -> GtidSet {
    sets.fold(GtidSet::default(), |all, set| all.union(set))
}

/// Decides when the controller replaces a primary by itself.
#[derive(Debug, Default)]
pub struct Watchdog {
    next_attempt: Option<Instant>,
    promotions: Vec<Instant>,
}

impl Watchdog {
    /// `lost` is whether neither the gate nor any replica is in touch with the primary.
    pub fn should_promote(&mut self, now: Instant, lost: bool) -> bool {
        self.promotions.retain(|then| now - *then < PROMOTION_WINDOW);
        self.next_attempt = lost.then(|| self.next_attempt.unwrap_or(now + GRACE));
        let due = self.next_attempt.is_some_and(|next| now >= next) && !self.has_given_up();
        if due {
            self.next_attempt = Some(now + RETRY);
        }
        due
    }

    pub fn has_given_up(&self) -> bool {
        self.promotions.len() >= MAX_PROMOTIONS
    }

    pub fn handle_promotion(&mut self, now: Instant) {
        self.promotions.push(now);
        self.next_attempt = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gtid::tests::set;
    use crate::topology::records::TabletRecord;

    /// Tablet 0 was the primary, 1 and 2 are replicas, and 3 is rdonly. An empty set does not answer.
    fn elect(
        sets: [&str; 4],
        wanted: Option<u32>,
        ignored: Option<u32>,
    ) -> Result<(u32, u32), String> {
        let alias = |uid| TabletAlias { cell: "z".into(), uid };
        let kind = |uid| if uid == 3 { TabletType::Rdonly } else { TabletType::Replica };
        let tablets = (0..4).map(|uid| {
            (
                alias(uid),
                TabletRecord {
                    address: "db:1".parse().unwrap(),
                    kind: kind(uid),
                    out_of_service: None,
                },
            )
        });
        let record = ShardRecord {
            primary: Some(alias(0)),
            tablets: tablets.collect(),
            ..ShardRecord::default()
        };
        let received = (0..)
            .zip(sets)
            .filter(|(_, text)| !text.is_empty())
            .map(|(uid, text)| (alias(uid), set(text)));
        let (wanted, ignored) = (wanted.map(alias), Vec::from_iter(ignored.map(alias)));
        let ballot = Ballot {
            record: &record,
            durability: Durability::SemiSync,
            wanted: wanted.as_ref(),
            ignored: &ignored,
            stuck: &[],
        };
        ballot.elect(&received.collect()).map(|elected| (elected.primary.uid, elected.source.uid))
    }

    #[test]
    fn the_winner_gets_every_transaction_or_nobody_wins() {
        assert_eq!(elect(["", "A:1-4", "A:1-5", ""], None, None), Ok((2, 2)));
        assert_eq!(elect(["", "A:1-4", "A:1-5", ""], Some(1), None), Ok((1, 2)));
        assert_eq!(
            elect(["", "A:1-4", "A:1-4", "A:1-5"], None, None),
            Ok((1, 3)),
            "an rdonly only gives"
        );
        assert_eq!(elect(["A:1-6", "A:1-4", "", ""], None, None), Ok((1, 0)));
        assert!(
            elect(["", "A:1-4", "A:1-4", "A:1-5"], Some(3), None)
                .unwrap_err()
                .contains("cannot take over")
        );
        assert!(
            elect(["", "A:1-4", "", "A:1-4"], None, None)
                .unwrap_err()
                .contains("--ignore-replicas z-0000000002")
        );
        assert!(
            elect(["", "A:1-4", "", "A:1-4"], None, Some(2))
                .unwrap_err()
                .contains("acknowledging replica")
        );
        assert!(
            elect(["", "A:1-4,B:1", "A:1-5", ""], None, None)
                .unwrap_err()
                .contains("no tablet has every")
        );
    }

    #[test]
    fn a_blip_is_sat_out_and_a_shard_that_keeps_failing_is_left_alone() {
        let (start, mut watchdog) = (Instant::now(), Watchdog::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(
            [(0, true), (1, false), (2, true)]
                .iter()
                .all(|(time, lost)| !watchdog.should_promote(at(*time), *lost))
        );
        for time in [3, 10, 20] {
            watchdog.should_promote(at(time - 1), true);
            assert!(watchdog.should_promote(at(time), true));
            watchdog.handle_promotion(at(time));
        }
        assert_eq!(
            [30, 40, 700].map(|time| watchdog.should_promote(at(time), true)),
            [false, false, true]
        );
    }
}
