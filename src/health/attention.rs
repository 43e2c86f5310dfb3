//! How closely this gate follows one shard. See [`super::pace`].

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::pace::Pace;
use super::shard::Shard;

#[derive(Debug, Default)]
pub struct Attention {
    pace: Mutex<Pace>,
    /// Whether it has been used since its pace was last set.
    is_used: AtomicBool,
    /// Set while it is not probed closely, and until the first close probe of its primary.
    pub(super) is_outdated: AtomicBool,
    /// Whether this gate watches it for the others.
    pub(super) is_watcher: AtomicBool,
    /// Whether the others have yet to be told of a change.
    pub(super) owes_notice: AtomicBool,
    /// Wakes the task that tells them.
    pub(super) has_notices: Arc<Notify>,
    /// When its health or its record last changed, or a gate called for the controller.
    stirred: Mutex<Option<Instant>>,
}

impl Attention {
    pub(super) fn new(has_notices: Arc<Notify>) -> Self {
        Self { has_notices, ..Self::default() }
    }

    pub(super) fn take_use(&self) -> bool {
        self.is_used.swap(false, Relaxed)
    }

    pub(super) fn stir(&self) {
        *self.stirred.lock() = Some(Instant::now());
    }
}

impl Shard {
    pub fn pace(&self) -> Pace {
        *self.attention.pace.lock()
    }

    /// Has it probed closely from now on, for a while. Whoever goes by its tablets' positions calls this.
    #[inline]
    pub fn attend(&self) {
        if !self.attention.is_used.load(Relaxed) {
            self.attention.is_used.store(true, Relaxed);
            self.set_pace(Pace::Close);
        }
    }

    /// Whether a request must wait for a probe, before it goes by what is known of the primary.
    pub fn is_outdated(&self) -> bool {
        self.attention.is_outdated.load(Relaxed)
    }

    /// Whether anything has happened to it within that time.
    pub fn was_stirred_within(&self, time: Duration) -> bool {
        self.attention.stirred.lock().is_some_and(|moment| moment.elapsed() < time)
    }

    pub(super) fn set_pace(&self, pace: Pace) {
        let mut current = self.attention.pace.lock();
        let pace = if self.attention.is_used.load(Relaxed) { Pace::Close } else { pace };
        let before = std::mem::replace(&mut *current, pace);
        if pace != Pace::Close {
            self.attention.is_outdated.store(true, Relaxed);
        }
        drop(current);
        if pace > before {
            if before == Pace::Resting {
                self.forget_timings();
            }
            self.request_probes();
        } else if pace < before && pace == Pace::Resting {
            self.forget_timings();
        }
    }

    pub(super) fn owe_notice(&self) {
        self.attention.owes_notice.store(true, Relaxed);
        self.attention.has_notices.notify_one();
    }

    /// Another gate, or this one, has seen it change.
    pub(super) fn handle_notice(&self) {
        self.attention.stir();
        self.request_probes();
        self.tell_subscribers();
    }

    /// Has the controller look at the shard now. In a small cluster another gate's looks each second anyway.
    pub fn wake_controller(&self) {
        self.tell_subscribers();
        self.owe_notice();
    }
}
