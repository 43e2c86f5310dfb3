//! Which gates probe a shard, and how often. Pure: time is passed in.
//!
//! In a small cluster every gate probes every tablet closely. In a large one a gate does so only for the
//! shards that it attends to. Two gates watch each shard for all the others, slowly, and leave a notice
//! in the store when it changes; the others then look for themselves.

use std::time::{Duration, Instant};

use twox_hash::XxHash64;

use super::PROBE_INTERVAL;

const WATCHERS: usize = 2;
/// The intervals for a watched shard's primary and for its replicas.
const WATCHED: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
/// Close probes slow down, as far as those of a watcher, to keep within so many a second.
const CLOSE_PER_SECOND: u32 = 800;
/// How long a gate attends to a shard after it has used it, and after a notice.
pub const AFTER_USE: Duration = Duration::from_secs(30);
pub const AFTER_NOTICE: Duration = Duration::from_secs(2);
/// The controller reads so many tablets of calm shards in a second.
const CALM_PER_SECOND: u32 = 100;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pace {
    /// This gate goes by what it last saw.
    Resting,
    Watched,
    #[default]
    Close,
}

/// Why a gate may probe a shard.
#[derive(Debug, Clone, Copy, Default)]
pub struct Interest {
    pub attends_until: Option<Instant>,
    pub is_watcher: bool,
    /// Whether its own probes have found anything amiss.
    pub is_troubled: bool,
}

impl Interest {
    pub fn attend(&mut self, until: Instant) {
        self.attends_until = self.attends_until.max(Some(until));
    }

    /// Without the store no notice would come, so every gate watches.
    pub fn pace(&self, now: Instant, store_works: bool) -> Pace {
        match self.attends_until {
            Some(until) if now < until => Pace::Close,
            _ if self.is_watcher || self.is_troubled || !store_works => Pace::Watched,
            _ => Pace::Resting,
        }
    }
}

impl Pace {
    /// `close` is how many tablets this gate probes closely.
    pub fn interval(self, is_primary: bool, close: usize) -> Option<Duration> {
        let watched = WATCHED[usize::from(!is_primary)];
        match self {
            Self::Resting => None,
            Self::Watched => Some(watched),
            Self::Close => {
                let shared = Duration::from_secs(close as u64) / CLOSE_PER_SECOND;
                Some(shared.clamp(PROBE_INTERVAL, watched))
            }
        }
    }
}

/// The time between the controller's passes over a shard where nothing is amiss.
pub fn calm_interval(tablets: usize) -> Duration {
    (Duration::from_secs(tablets as u64) / CALM_PER_SECOND).max(Duration::from_secs(1))
}

/// By rendezvous hashing, so that a gate that comes or goes moves only its own shards.
pub fn is_watcher(gate: &str, gates: &[String], shard: &str) -> bool {
    let seed = XxHash64::oneshot(0, shard.as_bytes());
    let rank = |gate: &str| XxHash64::oneshot(seed, gate.as_bytes());
    gates.iter().filter(|other| rank(other) > rank(gate)).count() < WATCHERS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shard_has_two_watchers_and_a_new_gate_takes_only_its_share() {
        let gates = Vec::from_iter((0..10).map(|number| format!("gate-{number}")));
        let watchers = |count: usize, shard: &str| {
            let gates = &gates[..count];
            Vec::from_iter(gates.iter().filter(|gate| is_watcher(gate, gates, shard)))
        };
        let mut moved = 0;
        for shard in (0..1000).map(|number| format!("shop/{number}")) {
            assert_eq!([1, 2, 3, 10].map(|count| watchers(count, &shard).len()), [1, 2, 2, 2]);
            let (before, after) = (watchers(9, &shard), watchers(10, &shard));
            assert_eq!(before != after, after.contains(&&gates[9]));
            moved += usize::from(before != after);
        }
        assert!((150..250).contains(&moved), "{moved}");
    }

    #[test]
    fn a_gate_rests_only_while_others_watch_and_can_tell_it() {
        let (now, mut interest) = (Instant::now(), Interest::default());
        assert_eq!(
            [true, false].map(|works| interest.pace(now, works)),
            [Pace::Resting, Pace::Watched]
        );
        assert_eq!(Interest { is_troubled: true, ..interest }.pace(now, true), Pace::Watched);
        interest.attend(now + AFTER_USE);
        interest.attend(now + AFTER_NOTICE);
        let paces = [AFTER_NOTICE, AFTER_USE].map(|later| interest.pace(now + later, true));
        assert_eq!(paces, [Pace::Close, Pace::Resting]);
    }

    #[test]
    fn close_probes_slow_down_when_they_are_many() {
        let millis =
            |close| [true, false].map(|own| Pace::Close.interval(own, close).unwrap().as_millis());
        assert_eq!([200, 400, 3000].map(millis), [[250, 250], [500, 500], [1000, 3750]]);
    }
}
