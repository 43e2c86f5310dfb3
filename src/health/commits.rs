//! Whether a primary that answers can also commit. Pure.
//! A server that is idle, slow, or writing one huge transaction must never pass for a stuck one.

use std::time::{Duration, Instant};

use super::HealthSettings;

/// The slowest pace at which a disk that works is taken to sync what a transaction has written.
const SYNC_BYTES_PER_SECOND: u64 = 10 << 20;
/// How long a commit must hang beside a "disk is full" in the error log.
const FULL_DISK_WAIT: Duration = Duration::from_secs(1);
/// A disk that has failed no write for this long is not known to be full.
const DISK_ERROR_MEMORY: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct CommitSample {
    pub awaits_acks: bool,
    /// The age of the oldest statement that is committing.
    pub longest_commit: Option<Duration>,
    /// All that it has written to its binlog, if it counts that.
    pub binlog_bytes: Option<u64>,
    /// The last write that has failed for lack of space.
    pub disk_error: Option<DiskError>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DiskError {
    /// It tells one entry of the error log from the next.
    pub id: u64,
    pub age: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum CommitFault {
    #[error("no replica has acknowledged its writes for health.ack_timeout")]
    NoAcks,
    #[error("its disk is full, and commits wait for space")]
    DiskFull,
    #[error("its disk is full, and writes fail")]
    OutOfSpace,
    #[error("its commits have not moved for health.stall_timeout, as when a disk hangs")]
    Stuck,
}

impl CommitFault {
    /// Whether another primary would do better.
    pub fn is_own(self) -> bool {
        self != Self::NoAcks
    }

    /// Whether a write would hang. If it only fails, clients must stay able to free some space.
    pub fn hangs_writes(self) -> bool {
        self != Self::OutOfSpace
    }
}

/// Commits that are under way, with none getting through.
#[derive(Debug, Clone, Copy)]
struct Wait {
    /// When it began, or the binlog last grew.
    since: Instant,
    first_bytes: Option<u64>,
    last_bytes: Option<u64>,
}

/// What has been seen of a primary since it last committed. Any commit starts a new one.
#[derive(Debug, Clone, Default)]
pub struct CommitWatch {
    awaits_acks_since: Option<Instant>,
    wait: Option<Wait>,
    first_disk_error: Option<u64>,
    pub fault: Option<CommitFault>,
    /// Whether two samples in a row have found commits that wait for an acknowledgement.
    pub acks_are_overdue: bool,
}

impl CommitWatch {
    pub fn handle_sample(
        &mut self,
        now: Instant,
        sample: &CommitSample,
        settings: &HealthSettings,
    ) {
        if sample.awaits_acks {
            let since = self.awaits_acks_since.unwrap_or(now);
            let fault = (now - since > settings.ack_timeout).then_some(CommitFault::NoAcks);
            let (awaits_acks_since, acks_are_overdue) = (Some(since), since < now);
            *self = Self { awaits_acks_since, fault, acks_are_overdue, ..Self::default() };
            return;
        }
        self.awaits_acks_since = None;
        self.acks_are_overdue = false;
        let hang = self.judge_wait(now, sample, settings.stall_timeout);
        let recent = sample.disk_error.filter(|error| error.age < DISK_ERROR_MEMORY);
        let latest = recent.map(|error| error.id);
        self.first_disk_error = latest.map(|id| self.first_disk_error.unwrap_or(id));
        // One failure may be a single statement that was too big, and has given its space back.
        let keeps_failing = latest != self.first_disk_error;
        self.fault = hang.or(keeps_failing.then_some(CommitFault::OutOfSpace));
    }

    fn judge_wait(
        &mut self,
        now: Instant,
        sample: &CommitSample,
        timeout: Duration,
    ) -> Option<CommitFault> {
        let bytes = sample.binlog_bytes;
        let Some(longest) = sample.longest_commit else {
            self.wait = None;
            return None;
        };
        let wait =
            self.wait.get_or_insert(Wait { since: now, first_bytes: bytes, last_bytes: bytes });
        if wait.last_bytes != bytes {
            wait.since = now;
            wait.last_bytes = bytes;
        }
        // Reads pass through a commit too, so a busy server may show another one each time.
        let waited = longest.min(now - wait.since);
        let is_about_it = |error: DiskError| error.age <= longest + FULL_DISK_WAIT;
        if waited >= FULL_DISK_WAIT && sample.disk_error.is_some_and(is_about_it) {
            return Some(CommitFault::DiskFull);
        }
        // Without a count of bytes, one huge transaction looks like a hang.
        let written = bytes?.saturating_sub(wait.first_bytes?);
        let patience = timeout + Duration::from_secs(written / SYNC_BYTES_PER_SECOND);
        (waited >= patience).then_some(CommitFault::Stuck)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first fault in ten minutes of one sample a second, and its second.
    fn first_fault(sample: impl Fn(u64) -> CommitSample) -> Option<(u64, CommitFault)> {
        let start = Instant::now();
        let mut watch = CommitWatch::default();
        (0..600).find_map(|second| {
            let now = start + Duration::from_secs(second);
            watch.handle_sample(now, &sample(second), &HealthSettings::default());
            Some((second, watch.fault?))
        })
    }

    fn committing(seconds: u64, binlog_bytes: Option<u64>) -> CommitSample {
        let longest_commit = Some(Duration::from_secs(seconds));
        CommitSample { longest_commit, binlog_bytes, ..CommitSample::default() }
    }

    fn after_error(id: u64, age: u64, sample: CommitSample) -> CommitSample {
        CommitSample { disk_error: Some(DiskError { id, age: Duration::from_secs(age) }), ..sample }
    }

    #[test]
    fn a_server_that_is_idle_busy_or_slow_has_no_fault() {
        let idle = CommitSample::default;
        assert_eq!(first_fault(|_| idle()), None);
        assert_eq!(first_fault(|_| committing(0, Some(7))), None, "a flood of reads");
        assert_eq!(first_fault(|at| committing(at, Some(at << 10))), None, "a binlog that grows");
        assert_eq!(first_fault(|at| committing(at, None)), None, "no count of bytes");
        assert_eq!(first_fault(|at| committing(at, Some(at.min(8) << 30))), None, "8 GiB to sync");
        assert_eq!(first_fault(|at| after_error(1, at, idle())), None, "one statement was too big");
        let old_error = |at| after_error(1, at + 60, committing(at, None));
        assert_eq!(first_fault(old_error), None, "the disk was full once");
    }

    #[test]
    fn each_way_of_not_committing_is_named() {
        use CommitFault::{DiskFull, NoAcks, OutOfSpace, Stuck};
        assert_eq!(first_fault(|at| committing(at, Some(7))), Some((20, Stuck)));
        assert_eq!(first_fault(|at| after_error(1, at, committing(at, None))), Some((1, DiskFull)));
        assert_eq!(
            first_fault(|at| after_error(at, 0, CommitSample::default())),
            Some((1, OutOfSpace))
        );
        let unacknowledged = |at| CommitSample { awaits_acks: true, ..committing(at, Some(7)) };
        assert_eq!(first_fault(unacknowledged), Some((11, NoAcks)));
    }
}
