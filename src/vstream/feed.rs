//! Shares one tail among subscribers through a short queue. The fastest sets the pace; one that falls
//! out of the queue gets a feed of its own, and joins an older one again when it has caught up.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::error::{Error, Result};
use super::picker::TabletPicker;
use super::ranking::Preference;
use super::tail::{Batch, Read, Tail};
use super::{Engine, ShardStreamStatus, TICK, Task};
use crate::gtid::GtidSet;
use crate::topology::ShardId;

/// How far the tail reads ahead of the fastest subscriber, and how far the slowest may be behind it.
const AHEAD_BYTES: u64 = 2 << 20;
const QUEUE_BYTES: u64 = 16 << 20;
/// What is kept of that which all have read, for those who are about to join.
const HISTORY_BYTES: u64 = 256 << 10;
const MERGE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Queue {
    /// Each batch with its offset: the bytes that came before it.
    batches: VecDeque<(u64, Arc<Batch>)>,
    end: u64,
    /// The position at the end, and whether that is inside a transaction.
    head: GtidSet,
    is_open: bool,
    /// The offset that each subscriber reads next.
    readers: HashMap<u64, u64>,
    waiting: Option<String>,
    failure: Option<Error>,
}

impl Queue {
    /// The last offset from which everything after this position follows.
    fn entry_for(&self, position: &GtidSet) -> Option<u64> {
        if self.failure.is_some() || !self.head.contains(position) {
            return None;
        }
        let starts = self
            .batches
            .iter()
            .filter_map(|(offset, batch)| Some((*offset, batch.start.as_ref()?)));
        let starts = starts.chain((!self.is_open).then_some((self.end, &self.head)));
        starts.rev().find(|(_, start)| position.contains(start)).map(|(offset, _)| offset)
    }

    fn push(&mut self, batch: Batch) {
        let offset = self.end;
        self.end += batch.bytes as u64;
        self.batches.push_back((offset, Arc::new(batch)));
        let (slowest, fastest) = (self.readers.values().min(), self.readers.values().max());
        let wanted = slowest.unwrap_or(&offset).saturating_sub(HISTORY_BYTES);
        let keep_from =
            wanted.max(self.end.saturating_sub(QUEUE_BYTES)).min(*fastest.unwrap_or(&offset));
        while self.batches.front().is_some_and(|(offset, _)| *offset < keep_from) {
            self.batches.pop_front();
        }
    }
}

struct Shared {
    queue: Mutex<Queue>,
    grown: watch::Sender<()>,
    taken: Notify,
}

pub struct Feed {
    key: (ShardId, Preference),
    shared: Arc<Shared>,
    task: OnceLock<Task>,
}

async fn fill(shared: Arc<Shared>, mut tail: Tail) {
    loop {
        let is_ahead = || {
            let queue = shared.queue.lock();
            queue.readers.values().all(|offset| queue.end - offset > AHEAD_BYTES)
        };
        while is_ahead() {
            shared.taken.notified().await;
        }
        let read = tail.next().await;
        {
            let mut queue = shared.queue.lock();
            match read {
                Ok(Read::Batch(batch)) => {
                    queue.head.clone_from(&tail.position);
                    (queue.is_open, queue.waiting) = (tail.is_inside_transaction(), None);
                    queue.push(batch);
                }
                Ok(Read::Waiting(why)) => queue.waiting = Some(why),
                Err(error) => queue.failure = Some(error),
            }
            shared.grown.send_replace(());
            if queue.failure.is_some() {
                return;
            }
        }
        tokio::task::consume_budget().await;
    }
}

/// A subscriber's place in one feed.
struct Seat {
    feed: Arc<Feed>,
    number: u64,
    grown: watch::Receiver<()>,
}

impl Seat {
    fn take(feed: Arc<Feed>, position: &GtidSet) -> Option<Self> {
        let (number, grown) = (rand::random(), feed.shared.grown.subscribe());
        let mut queue = feed.shared.queue.lock();
        let offset = queue.entry_for(position)?;
        queue.readers.insert(number, offset);
        drop(queue);
        feed.shared.taken.notify_one();
        Some(Self { feed, number, grown })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.feed.shared.queue.lock().readers.remove(&self.number);
    }
}

pub struct Subscription {
    engine: Arc<Engine>,
    key: (ShardId, Preference),
    status: Arc<Mutex<ShardStreamStatus>>,
    seat: Option<Seat>,
    next_merge: Instant,
}

impl Subscription {
    pub fn new(picker: &TabletPicker, status: Arc<Mutex<ShardStreamStatus>>) -> Self {
        let key = (picker.id.clone(), picker.preference.clone());
        Self { engine: picker.engine.clone(), key, status, seat: None, next_merge: Instant::now() }
    }

    /// A seat in the oldest feed that has the position and is older than its own.
    fn join(&self, feeds: &[Weak<Feed>], position: &GtidSet) -> Option<Seat> {
        let is_own =
            |feed: &Arc<Feed>| self.seat.as_ref().is_some_and(|seat| Arc::ptr_eq(&seat.feed, feed));
        let older = feeds.iter().filter_map(Weak::upgrade).take_while(|feed| !is_own(feed));
        older.filter(|feed| feed.key == self.key).find_map(|feed| Seat::take(feed, position))
    }

    fn join_or_start(&self, position: &GtidSet) -> Option<Seat> {
        let mut feeds = self.engine.feeds.lock();
        feeds.retain(|feed| feed.strong_count() > 0);
        self.join(&feeds, position).or_else(|| {
            let queue = Mutex::new(Queue { head: position.clone(), ..Queue::default() });
            let shared =
                Arc::new(Shared { queue, grown: watch::Sender::new(()), taken: Notify::new() });
            let feed = Arc::new(Feed {
                key: self.key.clone(),
                shared: shared.clone(),
                task: OnceLock::new(),
            });
            let seat = Seat::take(feed.clone(), position);
            let picker =
                TabletPicker::new(self.engine.clone(), self.key.0.clone(), self.key.1.clone());
            feed.task.get_or_init(|| {
                self.engine.spawn(fill(shared, Tail::new(picker, position.clone())))
            });
            feeds.push(Arc::downgrade(&feed));
            seat
        })
    }

    /// What follows. It may repeat transactions of `position`, and begin an unfinished one again.
    /// Nothing is lost if the wait is given up.
    pub async fn next(
        &mut self,
        position: &GtidSet,
        between_transactions: bool,
    ) -> Result<Arc<Batch>> {
        loop {
            let Some(seat) = &mut self.seat else {
                self.seat = self.join_or_start(position);
                continue;
            };
            seat.grown.mark_unchanged();
            let has_fallen_out = {
                let shared = &seat.feed.shared;
                let mut queue = shared.queue.lock();
                let offset = queue.readers.get(&seat.number).copied().unwrap_or_default();
                let found = queue.batches.binary_search_by_key(&offset, |(offset, _)| *offset);
                let batch = found
                    .ok()
                    .and_then(|index| queue.batches.get(index))
                    .map(|(_, batch)| batch.clone());
                let mut status = self.status.lock();
                if let Some(batch) = batch {
                    queue.readers.insert(seat.number, offset + batch.bytes as u64);
                    shared.taken.notify_one();
                    if status.tablet.as_ref() != Some(&batch.tablet) {
                        (status.tablet, status.reason) = (Some((*batch.tablet).clone()), None);
                    }
                    return Ok(batch);
                }
                if offset == queue.end {
                    queue.failure.clone().map_or(Ok(()), Err)?;
                    if queue.waiting.is_some() {
                        (status.tablet, status.reason) = (None, queue.waiting.clone());
                    }
                }
                offset < queue.end
            };
            if has_fallen_out {
                metrics::counter!("shardgate_stream_slow_subscribers_total").increment(1);
                self.seat = None;
            } else if between_transactions && Instant::now() >= self.next_merge {
                self.next_merge = Instant::now() + MERGE_INTERVAL;
                let feeds = self.engine.feeds.lock().clone();
                self.seat = self.join(&feeds, position).or(self.seat.take());
            } else {
                tokio::time::timeout(TICK * 10, seat.grown.changed()).await.ok();
            }
        }
    }
}
