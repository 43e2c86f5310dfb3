//! The gate's work of each second: ends sessions that may not go on, trims pools, and closes the second's
//! counts. So no request needs a timer of its own. Reloads and drains use the same sweep.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Gate, GateSettings};

impl Gate {
    fn sweep(&self) {
        let limit = self.settings().idle_transaction_timeout;
        let is_draining = self.is_draining();
        self.registry.for_each(|handle, activity| {
            activity.retiring |= is_draining
                || activity.account.as_ref().is_some_and(|account| !self.is_current(account));
            let in_transaction = activity.idle.is_some() && activity.in_transaction;
            match activity.idle {
                _ if activity.busy_since.is_some() => {}
                _ if activity.retiring && !in_transaction => handle.disconnect(),
                Some(idle) if idle.since.elapsed() > idle.wait_timeout => {
                    activity.idled_out = true;
                    handle.disconnect();
                }
                Some(idle) if in_transaction && idle.since.elapsed() > limit => {
                    tracing::warn!(
                        client = handle.id,
                        user = activity.user,
                        "a transaction was idle for limits.idle_transaction_timeout"
                    );
                    metrics::counter!("shardgate_idle_transactions_ended_total").increment(1);
                    activity.idle = None;
                    handle.disconnect();
                }
                _ => {}
            }
        });
    }

    /// Shrinks the pools that an overload has grown. `is_new_minute` also lets them keep more
    /// prepared statements again.
    fn trim_pools(&self, is_new_minute: bool) {
        for shard in
            self.directory.view().keyspaces.values().flat_map(|keyspace| keyspace.shards.values())
        {
            for pool in shard.pools() {
                pool.trim();
                if is_new_minute {
                    pool.renew_statement_quota();
                }
            }
        }
    }

    pub async fn sweep_each_second(self: Arc<Self>) {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        for second in (0..60).cycle() {
            seconds.tick().await;
            self.sweep();
            self.trim_pools(second == 0);
            self.directory.monitor.end_second();
            self.hot_keys.end_second();
            let second = std::mem::take(&mut self.collect().this_second);
            self.history.lock().push(second);
        }
    }

    /// Sessions of an account that has changed or gone end when their transaction does.
    pub fn reload(&self, settings: GateSettings) {
        settings.inform(&self.directory);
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
