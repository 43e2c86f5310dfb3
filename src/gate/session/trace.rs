//! What `VEXPLAIN TRACE` notes of each statement that goes to a shard.

use std::time::Duration;

use crate::gate::conns::{ConnId, ShardConn};
use crate::routing::op::Tier;

const MAX_STEPS: usize = 10_000;
const MAX_SQL_BYTES: usize = 1024;

#[derive(Debug)]
pub struct Step {
    pub route: String,
    pub keyspace: String,
    pub shard: String,
    pub rows: u64,
    pub took: Duration,
    pub sql: Vec<u8>,
    /// Its connection, while the reply is due.
    running_on: Option<ConnId>,
}

#[derive(Debug, Default)]
pub struct Trace {
    pub steps: Vec<Step>,
    /// What the operator at work calls its statements, where the tier does not say enough.
    pub route: Option<String>,
}

impl Trace {
    #[cold]
    pub fn begin(&mut self, conn: &ShardConn, tier: Option<Tier>, sql: &[u8]) {
        let route = self.route.as_deref().unwrap_or(Tier::label_of(tier));
        self.begin_as(route.into(), conn, sql);
    }

    #[cold]
    pub fn begin_as(&mut self, route: String, conn: &ShardConn, sql: &[u8]) {
        if self.steps.len() < MAX_STEPS {
            self.steps.push(Step {
                route,
                keyspace: conn.keyspace.to_string(),
                shard: conn.shard.id.shard.to_string(),
                rows: 0,
                took: Duration::ZERO,
                sql: sql.get(..MAX_SQL_BYTES).unwrap_or(sql).into(),
                running_on: Some(conn.id),
            });
        }
    }

    #[cold]
    pub fn end(&mut self, conn: &ShardConn) {
        if let Some(step) = self.steps.iter_mut().rfind(|step| step.running_on == Some(conn.id)) {
            step.running_on = None;
            step.rows = conn.lease.exchange.rows;
            step.took = conn.lease.exchange.took();
        }
    }
}
