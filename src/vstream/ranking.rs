//! Which tablet a stream reads, and when it leaves one. Pure.
//! It asks only for health: whether the shard serves is no business of a stream's.

use std::time::Duration;

use crate::health::judge::Rank;
use crate::health::shard::TabletHealth;
use crate::health::unhealthy::Unhealthy;
use crate::topology::names::{TabletAlias, TabletType};

/// How long a stream stays on a fallback before it goes back to a better type.
const DWELL: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Preference {
    /// Best first.
    pub kinds: Vec<TabletType>,
    /// Empty allows all. A primary may be in any cell.
    pub cells: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Candidate {
    pub alias: TabletAlias,
    pub kind: TabletType,
    pub verdict: Result<Rank, Unhealthy>,
    pub lag: Option<Duration>,
}

impl From<&TabletHealth> for Candidate {
    fn from(tablet: &TabletHealth) -> Self {
        Self {
            alias: tablet.pool.alias.clone(),
            kind: tablet.tablet_type,
            verdict: tablet.verdict.clone(),
            lag: tablet.lag,
        }
    }
}

/// Why a stream left a tablet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Move {
    Unhealthy,
    TypeChanged,
    Lagging,
    BetterType,
    ConnectionLost,
    Unreadable,
}

impl Move {
    pub fn label(self) -> &'static str {
        match self {
            Self::Unhealthy => "unhealthy",
            Self::TypeChanged => "type_changed",
            Self::Lagging => "lagging",
            Self::BetterType => "better_type",
            Self::ConnectionLost => "connection_lost",
            Self::Unreadable => "unreadable",
        }
    }
}

impl Preference {
    /// The place of a tablet's type in the order, if the tablet may be used at all.
    pub fn order(&self, tablet: &Candidate) -> Option<usize> {
        let in_cell = self.cells.is_empty()
            || tablet.kind == TabletType::Primary
            || self.cells.contains(&tablet.alias.cell);
        self.kinds.iter().position(|kind| *kind == tablet.kind && in_cell)
    }

    /// The healthy tablets, best first: fresh before lagging, then by type, then near before far.
    pub fn rank<'a>(&self, tablets: &'a [Candidate]) -> Vec<&'a Candidate> {
        let key = |tablet: &Candidate| {
            let rank = *tablet.verdict.as_ref().ok()?;
            let lag = tablet.lag.unwrap_or(Duration::MAX);
            Some(((!rank.is_fresh()).then_some(lag), self.order(tablet)?, rank, lag.as_secs()))
        };
        let mut usable: Vec<&Candidate> =
            tablets.iter().filter(|tablet| key(tablet).is_some()).collect();
        usable.sort_by_key(|tablet| key(tablet));
        usable
    }

    /// `others` are the tablets that it could go to, and `stayed` is how long it has been on this one.
    pub fn reason_to_leave(
        &self,
        current: &Candidate,
        others: &[Candidate],
        stayed: Duration,
    ) -> Option<Move> {
        let Some(order) = self.order(current) else { return Some(Move::TypeChanged) };
        let Ok(rank) = current.verdict else { return Some(Move::Unhealthy) };
        let best = self
            .rank(others)
            .into_iter()
            .next()
            .filter(|best| best.verdict.as_ref().is_ok_and(|rank| rank.is_fresh()))?;
        // Two tablets on either side of the threshold are equally poor.
        let clearly_fresher =
            best.lag.is_some_and(|lag| lag * 2 <= current.lag.unwrap_or(Duration::MAX));
        match rank.is_fresh() {
            false => clearly_fresher.then_some(Move::Lagging),
            true => (self.order(best) < Some(order) && stayed >= DWELL).then_some(Move::BetterType),
        }
    }
}

#[cfg(test)]
mod tests {
    use TabletType::{Primary, Rdonly, Replica};

    use super::*;

    fn tablet(alias: &str, kind: TabletType, lag: u64) -> Candidate {
        let rank = if lag <= 30 { Rank::BEST } else { Rank::LAST };
        Candidate {
            alias: alias.parse().unwrap(),
            kind,
            verdict: Ok(rank),
            lag: Some(Duration::from_secs(lag)),
        }
    }

    #[test]
    fn freshness_comes_before_type_and_cells_do_not_bind_a_primary() {
        let tablets = [
            ("a-1", Replica, 90),
            ("a-2", Replica, 60),
            ("b-3", Primary, 0),
            ("b-4", Replica, 0),
            ("a-5", Replica, 1),
            ("a-6", Rdonly, 0),
        ];
        let tablets = tablets.map(|(alias, kind, lag)| tablet(alias, kind, lag));
        let preference = Preference { kinds: vec![Replica, Primary], cells: vec!["a".into()] };
        assert_eq!(
            preference.rank(&tablets).iter().map(|tablet| tablet.alias.uid).collect::<Vec<_>>(),
            [5, 3, 2, 1]
        );
    }

    #[test]
    fn a_stream_leaves_for_a_clearly_better_tablet_and_never_flaps() {
        let preference = Preference { kinds: vec![Replica, Primary], cells: Vec::new() };
        let leave = |(kind, lag), (other, other_lag), stayed| {
            preference.reason_to_leave(
                &tablet("a-1", kind, lag),
                &[tablet("a-2", other, other_lag)],
                Duration::from_secs(stayed),
            )
        };
        assert_eq!(leave((Replica, 31), (Replica, 1), 0), Some(Move::Lagging));
        assert_eq!(leave((Replica, 31), (Replica, 29), 99), None);
        assert_eq!(leave((Replica, 900), (Replica, 40), 99), None);
        assert_eq!(leave((Replica, 20), (Replica, 0), 99), None);
        assert_eq!(
            [1, 9].map(|stayed| leave((Primary, 0), (Replica, 0), stayed)),
            [None, Some(Move::BetterType)]
        );
        assert_eq!(leave((Rdonly, 0), (Rdonly, 0), 0), Some(Move::TypeChanged));
    }
}
