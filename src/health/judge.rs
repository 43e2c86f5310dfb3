//! From what a probe saw to whether, and how gladly, a tablet is used. Pure.

use std::time::Duration;

use super::HealthSettings;
use super::probe::{Mode, Observation};
use super::unhealthy::Unhealthy;
use crate::topology::names::TabletType;

/// Lower is better. A tablet is used only when none of a lower rank will do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    freshness: Freshness,
    remote: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Freshness {
    Fresh,
    Lagging,
    Unknown,
}

impl Rank {
    pub const BEST: Self = Self { freshness: Freshness::Fresh, remote: false };
    pub const LAST: Self = Self { freshness: Freshness::Unknown, remote: true };

    pub fn is_fresh(self) -> bool {
        self.freshness == Freshness::Fresh
    }
}

/// The tablet's rank, or why it is unhealthy.
pub fn judge(
    kind: TabletType,
    cell: &str,
    seen: &Observation,
    lag: Option<Duration>,
    settings: &HealthSettings,
) -> Result<Rank, Unhealthy> {
    if seen.offline {
        return Err(Unhealthy::Offline);
    }
    if kind == TabletType::Primary {
        return match seen.mode {
            Mode::SuperReadOnly => Err(Unhealthy::ClosedToWrites),
            _ => Ok(Rank::BEST),
        };
    }
    let remote = cell != settings.cell;
    if seen.shares_storage && seen.replication.is_none() {
        return Ok(Rank { freshness: Freshness::Unknown, remote });
    }
    let replication = seen.replication.as_ref().ok_or(Unhealthy::NoReplication)?;
    if replication.awaits_disk_space {
        return Err(Unhealthy::DiskFull);
    }
    if !(replication.receiving && replication.applying) {
        return Err(match replication.error {
            0 => Unhealthy::ReplicationStopped,
            number => Unhealthy::ReplicationFailed(number),
        });
    }
    let freshness = match lag {
        None => Freshness::Unknown,
        Some(lag) if lag <= settings.low_lag => Freshness::Fresh,
        Some(lag) if lag <= settings.high_lag => Freshness::Lagging,
        Some(_) => return Err(Unhealthy::Lagging),
    };
    Ok(Rank { freshness, remote })
}

/// The least loaded of the best-ranked candidates, which must be sorted by rank.
/// `turn` rotates among equals.
pub fn pick<T>(
    candidates: &[(Rank, T)],
    turn: usize,
    usable: impl Fn(&T) -> bool,
    load: impl Fn(&T) -> usize,
) -> Option<&T> {
    candidates.chunk_by(|a, b| a.0 == b.0).find_map(|equals| {
        let rotated = equals.iter().cycle().skip(turn % equals.len()).take(equals.len());
        rotated
            .map(|(_, tablet)| tablet)
            .filter(|tablet| usable(tablet))
            .min_by_key(|tablet| load(tablet))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::health::probe::Replication;

    fn rank(cell: &str, lag: Option<u64>, applying: bool) -> Result<Rank, Unhealthy> {
        let replication = Replication { applying, ..Replication::running("a:1".parse().unwrap()) };
        let seen = Observation { replication: Some(replication), ..Observation::default() };
        judge(
            TabletType::Replica,
            cell,
            &seen,
            lag.map(Duration::from_secs),
            &HealthSettings::default(),
        )
    }

    #[test]
    fn freshness_comes_before_nearness_and_unknown_lag_comes_last() {
        let order = [
            ("zone1", Some(1)),
            ("zone2", Some(0)),
            ("zone1", Some(600)),
            ("zone2", Some(31)),
            ("zone1", None),
        ];
        assert!(order.map(|(cell, lag)| rank(cell, lag, true).unwrap()).is_sorted_by(|a, b| a < b));
        assert_eq!(rank("zone1", Some(7201), true), Err(Unhealthy::Lagging));
        assert_eq!(rank("zone1", Some(0), false), Err(Unhealthy::ReplicationStopped));
    }

    #[test]
    fn equals_share_the_load_and_a_worse_tablet_is_the_last_resort() {
        let worse = rank("zone1", Some(600), true).unwrap();
        let tablets = [
            (Rank::BEST, ("a", 2)),
            (Rank::BEST, ("b", 1)),
            (Rank::BEST, ("c", 1)),
            (worse, ("d", 0)),
        ];
        let choose = |turn, failed: &str| {
            pick(&tablets, turn, |tablet| !failed.contains(tablet.0), |tablet| tablet.1)
                .map(|tablet| tablet.0)
        };
        assert_eq!(
            [choose(1, ""), choose(2, ""), choose(0, "bc"), choose(0, "abc"), choose(0, "abcd")],
            [Some("b"), Some("c"), Some("a"), Some("d"), None]
        );
    }
}
