//! Holds a shard's requests while it has no primary that takes them.
//! Slots are per shard; only the budget of bytes is shared.

pub mod machine;
pub mod tables;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use metrics::counter;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use self::machine::{Cause, End, Event, Limits, Machine, State};
use crate::topology::ShardId;

#[derive(Debug, Clone)]
pub struct BufferSettings {
    pub limits: Limits,
    /// One permit for each byte that all shards together may hold.
    budget: Arc<Semaphore>,
}

pub const DEFAULT_LIMITS: Limits = Limits {
    request_timeout: Duration::from_secs(10),
    max_outage: Duration::from_secs(20),
    max_requests: 1000,
};
pub const DEFAULT_BYTES: u32 = 256 << 20;

impl BufferSettings {
    pub fn new(limits: Limits, max_bytes: u32) -> Self {
        Self { limits, budget: Arc::new(Semaphore::new(max_bytes as usize)) }
    }
}

#[derive(Debug)]
pub struct Buffer {
    shard: ShardId,
    budget: Arc<Semaphore>,
    machine: Mutex<Machine>,
    /// Whether there is an outage, for queries to read without the lock.
    closed: AtomicBool,
    changed: Notify,
}

/// A request's slot. Dropping it early means that its client has gone.
struct Slot<'a> {
    buffer: &'a Buffer,
    cause: Cause,
    end: End,
    entered: bool,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if self.entered {
            self.buffer.machine.lock().leave();
        }
        requests(self.cause, self.end).increment(1);
    }
}

/// Counts the requests whose wait has ended so.
pub fn requests(cause: Cause, end: End) -> metrics::Counter {
    counter!("shardgate_buffer_requests_total", "cause" => cause.label(), "end" => end.label())
}

/// Shows the counters from the start, so that an alert sees their first rise.
pub fn show_counters() {
    for cause in Cause::ALL {
        End::ALL.into_iter().for_each(|end| requests(cause, end).absolute(0));
    }
}

impl Buffer {
    pub fn new(shard: ShardId, settings: &BufferSettings) -> Self {
        let machine = Mutex::new(Machine::new(settings.limits));
        Self {
            shard,
            budget: settings.budget.clone(),
            machine,
            closed: AtomicBool::new(false),
            changed: Notify::new(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    /// Whether there is an outage that is still being sat out.
    pub fn is_holding(&self) -> bool {
        self.is_closed() && self.status().0 == State::Holding
    }

    /// Its state, the cause, and how many requests wait.
    pub fn status(&self) -> (State, Option<Cause>, usize) {
        let machine = self.machine.lock();
        (machine.state(Instant::now()), machine.cause(), machine.waiting())
    }

    pub fn set_condition(&self, now: Instant, cause: Option<Cause>) {
        let mut machine = self.machine.lock();
        let Some(event) = machine.handle_condition(now, cause) else { return };
        self.closed.store(cause.is_some(), Ordering::SeqCst);
        self.changed.notify_waiters();
        let (shard, waiting) = (&self.shard, machine.waiting());
        match event {
            Event::Began(cause) => {
                counter!("shardgate_buffer_outages_total", "cause" => cause.label()).increment(1);
                tracing::info!(%shard, cause = cause.label(), "holding requests");
            }
            Event::Ended(cause, end) => {
                tracing::info!(%shard, cause = cause.label(), end = end.label(), waiting, "no longer holding requests")
            }
        }
    }

    /// Waits for the shard to open, or until this one request is `admitted`. `since` is when it was
    /// first held.
    pub async fn hold(
        &self,
        since: Instant,
        bytes: usize,
        admitted: impl Future<Output = ()>,
    ) -> Result<(), (Cause, End)> {
        let Some(cause) = self.machine.lock().cause() else { return Ok(()) };
        let mut slot = Slot { buffer: self, cause, end: End::ClientGone, entered: false };
        slot.end = tokio::select! {
            biased;
            end = self.wait(&mut slot.entered, since, bytes) => end,
            () = admitted => End::Released,
        };
        if slot.end == End::Released { Ok(()) } else { Err((cause, slot.end)) }
    }

    async fn wait(&self, entered: &mut bool, since: Instant, bytes: usize) -> End {
        let mut memory = None;
        loop {
            let changed = self.changed.notified();
            let until = match self.machine.lock().poll_request(Instant::now(), since) {
                Ok(until) => until,
                Err(end) => return end,
            };
            if memory.is_none() {
                memory =
                    self.budget.try_acquire_many(u32::try_from(bytes).unwrap_or(u32::MAX)).ok();
                let room = if memory.is_some() {
                    self.machine.lock().enter()
                } else {
                    Err(End::BudgetFull)
                };
                if let Err(end) = room {
                    return end;
                }
                *entered = true;
            }
            tokio::time::timeout_at(until.into(), changed).await.ok();
        }
    }
}
