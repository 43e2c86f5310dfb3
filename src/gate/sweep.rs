//! Ends sessions that may not go on, and takes in new settings. It looks at every client once a
//! second, so that no request needs a timer of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::activity::Counted;
use super::{Gate, GateSettings};

impl Gate {
    /// Takes over what the clients have counted.
    fn collect(&self) -> MutexGuard<'_, Counted> {
        let (mut counted, tally) = (self.counted.lock(), self.registry.take_tallies());
        counted.ever.absorb(tally);
        counted.this_second.absorb(tally);
        counted
    }

    pub fn metrics(&self) -> String {
        self.collect().ever.metrics()
    }

    fn sweep(&self) {
        let (limit, is_draining) = (self.settings().idle_transaction_timeout, self.is_draining());
        self.registry.for_each(|handle, activity| {
            activity.retiring |= is_draining
                || activity.account.as_ref().is_some_and(|account| !self.is_current(account));
            match activity.idle_in_transaction {
                _ if activity.busy_since.is_some() => {}
                None if activity.retiring => handle.disconnect(),
                Some(since) if since.elapsed() > limit => {
                    tracing::warn!(
                        client = handle.id,
                        user = activity.user,
                        "a transaction was idle for limits.idle_transaction_timeout"
                    );
                    metrics::counter!("shardgate_idle_transactions_ended_total").increment(1);
                    activity.idle_in_transaction = None;
                    handle.disconnect();
                }
                _ => {}
            }
        });
    }

    pub async fn keep_up(self: Arc<Self>) {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        loop {
            seconds.tick().await;
            self.sweep();
            let second = std::mem::take(&mut self.collect().this_second);
            self.history.lock().push(second);
        }
    }

    /// Sessions of an account that has changed or gone end when their transaction does.
    pub fn reload(&self, settings: GateSettings) {
        self.settings.store(Arc::new(settings));
        self.sweep();
    }

    /// Takes no more clients, and returns when the last transaction has ended or the time is up.
    pub async fn drain(&self) {
        self.draining.send_replace(true);
        let deadline = Instant::now() + self.settings().drain_timeout;
        tracing::info!(clients = self.clients(), "letting transactions finish");
        while self.clients() > 0 && Instant::now() < deadline {
            self.sweep();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}
