//! The fence of a workflow on tables: the side that does not take the writes has no table under a name
//! that clients use. So no other table is concerned.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::cutover::Fence;
use crate::gtid::GtidSet;
use crate::topology::table_work::Side;
use crate::workflow::tables::server::TableServer;
use crate::workflow::tables::steps::{self, Goal, Step};

/// A workflow's record, as its fence needs it.
#[async_trait]
pub trait TableRecord: Send + Sync {
    /// Makes it impossible for the switch under way to be committed later, and says what has become of it.
    async fn conclude(&self) -> Result<Goal>;
}

pub struct TableFence<'a, S> {
    record: &'a dyn TableRecord,
    servers: Vec<S>,
    /// As it was before the switch.
    goal: Goal,
    /// Whether it ends the transactions that are in its way.
    pub is_forced: bool,
    /// The highest AUTO_INCREMENT counter of each table that is fenced.
    next_ids: BTreeMap<String, u64>,
}

async fn take(server: &mut impl TableServer, steps: &[Step]) -> Result<()> {
    for step in steps {
        server.apply(step).await?;
    }
    Ok(())
}

/// A connection that has failed, or has been left in a call, is not used again.
fn check<T>(server: &mut impl TableServer, outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|_| server.disconnect())
}

impl<'a, S: TableServer> TableFence<'a, S> {
    pub fn new(record: &'a dyn TableRecord, servers: Vec<S>, goal: Goal) -> Self {
        Self { record, servers, goal, is_forced: false, next_ids: BTreeMap::new() }
    }

    /// Comes before the hold, to keep that short.
    pub async fn connect(&mut self) -> Result<()> {
        join_all(self.servers.iter_mut().map(TableServer::connect)).await.into_iter().collect()
    }

    /// Brings the servers of one side to where the record wants them.
    pub async fn arrange(&mut self, goal: Goal, side: Side) -> Result<()> {
        let mut arranging = Vec::new();
        for server in self.servers.iter_mut().filter(|server| server.has(side)) {
            arranging.push(async move {
                let work = async {
                    server.connect().await?;
                    let places = server.places().await?;
                    take(server, &steps::opening(goal, &places)).await
                };
                let outcome = work.await;
                check(server, outcome)
            });
        }
        join_all(arranging).await.into_iter().collect()
    }
}

#[async_trait]
impl<S: TableServer> Fence for TableFence<'_, S> {
    async fn close(&mut self, _: bool, deadline: Instant) -> Result<Vec<GtidSet>> {
        let (side, steps, mut fencing) =
            (self.goal.live, &steps::closing(self.goal, self.is_forced), Vec::new());
        for server in self.servers.iter_mut().filter(|server| server.has(side)) {
            fencing.push(async move {
                let work = async {
                    take(server, steps).await?;
                    server.end_of(side).await
                };
                let outcome = timeout_at(deadline, work).await;
                check(
                    server,
                    outcome.unwrap_or_else(|_| {
                        bail!("the tables were not fenced within its time limit")
                    }),
                )
            });
        }
        let mut ends = Vec::new();
        for fenced in join_all(fencing).await {
            let (end, counters) = fenced?;
            ends.push(end);
            for (table, next) in counters {
                let highest = self.next_ids.entry(table).or_default();
                *highest = next.max(*highest);
            }
        }
        Ok(ends)
    }

    /// Ids go on past those of rows that are gone, too.
    async fn confirm(&mut self) -> Result<()> {
        let (side, step, mut raising) =
            (self.goal.live.other(), &Step::RaiseIds(self.next_ids.clone()), Vec::new());
        for server in
            self.servers.iter_mut().filter(|server| server.has(side) && !self.next_ids.is_empty())
        {
            raising.push(async move {
                let outcome = server.apply(step).await;
                check(server, outcome)
            });
        }
        join_all(raising).await.into_iter().collect()
    }

    /// The servers that have only the other side follow later, so that they need not be up.
    async fn open(&mut self, _: bool) -> Result<()> {
        let goal = self.record.conclude().await?;
        self.arrange(goal, goal.live).await
    }
}
