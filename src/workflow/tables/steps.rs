//! The steps by which one server's tables get to where a workflow's record wants them. Pure.
//!
//! A side's tables move together, in one RENAME. On their way between their standby and their own names
//! they stop under fenced ones, where they lose or gain their fixtures. Any step can be repeated, so the
//! next controller goes on from wherever it finds them.

use std::collections::BTreeMap;

use crate::topology::table_work::Side;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Live,
    Fenced,
    Standby,
}

/// For each side that the server has.
pub type Places = BTreeMap<Side, Place>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// Ends the sessions that have locks on the tables: those of the gates that have not drained, or of all.
    /// A gate does not count the transactions that have not run a statement since the workflow began.
    EndBlockers {
        of_all: bool,
    },
    /// Each side, from where, and to where.
    Rename(Vec<(Side, Place, Place)>),
    /// Makes the standby's AUTO_INCREMENT counters at least these.
    RaiseIds(BTreeMap<String, u64>),
    /// Writes the journal: for streams, for the flow back, and in a rekey for probes.
    Announce,
    /// Ends every session of the gates that have not drained.
    EndStrangers,
    Strip(Side),
    Equip(Side),
    /// Makes the views that go with a move's tables, or drops those of the side that they have left.
    CreateViews,
    DropViews,
    /// The steps of an instant migration. `Alter` does nothing to a table that it has changed.
    Lock,
    Alter,
    Unlock,
}

/// What a record says, as far as these steps care.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Goal {
    pub live: Side,
    /// Whether the last switch that began has moved the writes.
    pub has_moved: bool,
    pub is_instant: bool,
    /// Whether rows lie on other shards of the same servers on its two sides. A gate that has missed the
    /// switch finds tables under the names that it knows, so MySQL is no fence.
    pub is_rekey: bool,
    pub has_fixtures: bool,
}

/// Keeps every client from the live side's tables.
pub fn closing(goal: Goal, is_forced: bool) -> Vec<Step> {
    let fence = if goal.is_instant {
        Step::Lock
    } else {
        Step::Rename(vec![(goal.live, Place::Live, Place::Fenced)])
    };
    vec![Step::EndBlockers { of_all: is_forced }, fence]
}

/// Gives the live side its names, and puts the other in its standby.
pub fn opening(goal: Goal, places: &Places) -> Vec<Step> {
    if goal.is_instant {
        return goal.has_moved.then_some(Step::Alter).into_iter().chain([Step::Unlock]).collect();
    }
    let (live, other) = (goal.live, goal.live.other());
    let (mut steps, mut moves) = (Vec::new(), Vec::new());
    let [arriving, leaving] = [live, other].map(|side| places.get(&side).copied());
    // A failover without semi-sync can lose the fence.
    if leaving == Some(Place::Live) {
        steps.push(Step::Rename(vec![(other, Place::Live, Place::Fenced)]));
    }
    if goal.has_moved {
        steps.push(Step::Announce);
        steps
            .extend((goal.is_rekey && arriving != Some(Place::Live)).then_some(Step::EndStrangers));
    }
    if leaving.is_some_and(|place| place != Place::Standby) {
        steps.extend(goal.has_fixtures.then_some(Step::Strip(other)));
        moves.push((other, Place::Fenced, Place::Standby));
    }
    let stop = if goal.has_fixtures { Place::Fenced } else { Place::Live };
    moves.extend(
        arriving
            .filter(|place| ![stop, Place::Live].contains(place))
            .map(|place| (live, place, stop)),
    );
    steps.extend((!moves.is_empty()).then_some(Step::Rename(moves)));
    if goal.has_fixtures && arriving.is_some_and(|place| place != Place::Live) {
        steps.extend([Step::Equip(live), Step::Rename(vec![(live, Place::Fenced, Place::Live)])]);
    }
    steps.extend(leaving.is_none().then_some(Step::CreateViews));
    steps.extend(arriving.is_none().then_some(Step::DropViews));
    steps
}
