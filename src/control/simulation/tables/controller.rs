//! A controller that switches the table to and fro through the real cutover and fence. Each of its
//! calls may fail, lose its answer, or land long after it was given up.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use rand::RngExt;
use tokio::time::{Instant, sleep};

use super::world::{Kind, Record, World};
use super::{Shared, TICK};
use crate::control::workflows::cutover::{CutoverEnv, Fence, cut_over};
use crate::control::workflows::table_fence::{TableFence, TableRecord};
use crate::gtid::GtidSet;
use crate::topology::table_work::Side;
use crate::topology::workflow::Stage;
use crate::workflow::tables::server::TableServer;
use crate::workflow::tables::steps::{Goal, Places, Step};

const SERVER: &str = "00000000-0000-0000-0000-000000000001";

async fn call<T: Send + 'static>(
    world: &Shared,
    effect: impl FnOnce(&mut World) -> Result<T> + Send + 'static,
) -> Result<T> {
    let ([is_late, is_unanswered], ticks) = {
        let world = &mut *world.lock();
        ([0.01; 2].map(|odds| world.strikes(odds)), world.random.random_range(0..2))
    };
    let shared = world.clone();
    let sent = tokio::spawn(async move {
        sleep(TICK * if is_late { 1 + 20 * ticks } else { ticks }).await;
        effect(&mut shared.lock())
    });
    ensure!(!is_late, "it has timed out");
    let answer = sent.await?;
    ensure!(!is_unanswered, "its answer is lost");
    answer
}

#[derive(Clone)]
struct Controller {
    world: Shared,
    term: u32,
    /// The record before the switch under way.
    before: Record,
}

impl Controller {
    /// As the store does it: under the term, and only on the revision that was read.
    async fn edit(&self, change: impl Fn(&mut Record) + Send) -> Result<()> {
        let (term, (mut record, revision)) = (self.term, {
            let world = self.world.lock();
            (world.record, world.revision)
        });
        change(&mut record);
        let store = move |world: &mut World| {
            ensure!((world.term, world.revision) == (term, revision), "the record has changed");
            world.revision += u64::from(std::mem::replace(&mut world.record, record) != record);
            Ok(())
        };
        call(&self.world, store).await
    }

    fn fence(&self) -> TableFence<'_, Server> {
        let server =
            |at| Server { world: self.world.clone(), term: self.term, at, connection: None };
        TableFence::new(self, vec![server(0), server(1)], self.world.lock().goal())
    }

    /// What a workflow's runner and its operator do.
    async fn step(&mut self) -> Result<()> {
        let (record, goal, kind, is_stormy) = {
            let world = self.world.lock();
            (world.record, world.goal(), world.kind, world.is_stormy)
        };
        if record.stage != Stage::Running {
            self.world.lock().note(if goal.has_moved {
                "switch finished later"
            } else {
                "switch undone later"
            });
            self.fence().open(false).await?;
            return self.release().await;
        } else if kind == Kind::Move {
            self.fence().arrange(goal, goal.live.other()).await?;
        }
        if is_stormy && (record.live == Side::Old || matches!(kind, Kind::Move | Kind::Rekey)) {
            self.before = record;
            let reader = self.clone();
            let mut fence = reader.fence();
            fence.connect().await?;
            cut_over(self, &mut fence, TICK * 70).await?;
            self.world.lock().note("switch");
        }
        Ok(())
    }
}

#[async_trait]
impl TableRecord for Controller {
    async fn conclude(&self) -> Result<Goal> {
        self.edit(|record| record.stage.conclude(&mut record.holds)).await?;
        Ok(self.world.lock().goal())
    }
}

#[async_trait]
impl CutoverEnv for Controller {
    async fn hold(&mut self) -> Result<()> {
        let holds = self.before.holds + 1;
        self.edit(|record| (record.stage, record.holds) = (Stage::Switching, holds)).await
    }

    async fn drain(&mut self, limit: Duration) -> Result<bool> {
        let deadline = Instant::now() + limit.min(TICK * 10);
        while self.world.lock().gates.iter().any(|gate| gate.drained != Some(self.before.holds + 1))
        {
            if Instant::now() > deadline {
                return Ok(false);
            }
            sleep(TICK).await;
        }
        Ok(true)
    }

    async fn catch_up(&mut self, ends: &[GtidSet], deadline: Instant) -> Result<()> {
        let has_all = |world: &World| {
            let leaving =
                world.servers.iter().filter(|own| own.tables.contains_key(&self.before.live));
            leaving.zip(ends).all(|(server, end)| server.flowed as u128 + 1 >= end.count())
        };
        while !has_all(&self.world.lock()) {
            ensure!(Instant::now() < deadline, "it passed its time limit");
            sleep(TICK).await;
        }
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        let commit = |record: &mut Record| {
            if record.stage == Stage::Switching {
                (record.stage, record.live) = (Stage::Opening, record.live.other());
                (record.switches, record.moved_at) = (record.switches + 1, Some(record.holds));
            }
        };
        self.edit(commit).await
    }

    async fn release(&mut self) -> Result<()> {
        self.edit(|record| record.stage = Stage::Running).await
    }

    fn has_moved(&self) -> Result<bool> {
        Ok(self.world.lock().record.live != self.before.live)
    }
}

struct Server {
    world: Shared,
    term: u32,
    at: usize,
    connection: Option<u32>,
}

impl Server {
    async fn ask<T: Send + 'static>(
        &self,
        effect: impl FnOnce(&mut World, usize) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (at, connection) = (self.at, self.connection.context("it is not connected")?);
        let ask = move |world: &mut World| match world.servers[at].connection == connection {
            true => effect(world, at),
            false => bail!("its connection has been ended"),
        };
        call(&self.world, ask).await
    }
}

#[async_trait]
impl TableServer for Server {
    fn has(&self, side: Side) -> bool {
        self.world.lock().servers[self.at].tables.contains_key(&side)
    }

    async fn connect(&mut self) -> Result<()> {
        if self.connection.is_none() {
            sleep(TICK).await;
            let world = &mut *self.world.lock();
            ensure!(world.term == self.term, "its term is over");
            let server = &mut world.servers[self.at];
            (server.connection, server.is_locked) = (server.connection + 1, false);
            self.connection = Some(server.connection);
        }
        Ok(())
    }

    async fn places(&mut self) -> Result<Places> {
        self.ask(|world, at| {
            Ok(world.servers[at].tables.iter().map(|(side, table)| (*side, table.place)).collect())
        })
        .await
    }

    async fn apply(&mut self, step: &Step) -> Result<()> {
        let step = step.clone();
        self.ask(move |world, at| world.apply(at, &step)).await
    }

    async fn end_of(&mut self, _: Side) -> Result<(GtidSet, BTreeMap<String, u64>)> {
        let length = self.ask(|world, at| Ok(world.servers[at].binlog.len())).await?;
        Ok((format!("{SERVER}:1-{}", length + 1).parse().unwrap(), BTreeMap::new()))
    }

    fn disconnect(&mut self) {
        self.connection = None;
    }
}

pub async fn control(world: Shared, term: u32) {
    let before = world.lock().record;
    let mut own = Controller { world, term, before };
    while own.world.lock().term == term {
        sleep(TICK * 5).await;
        own.step().await.ok();
    }
}
