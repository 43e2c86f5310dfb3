//! Holds the statements on a workflow's tables while those are switched. No other table is concerned.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Directory;
use crate::buffer::tables::{Barrier, Phase};
use crate::routing::schema::ObjectNames;
use crate::task::FailureLog;
use crate::topology::Snapshot;
use crate::topology::table_work::{Side, TableWork};
use crate::topology::workflow::{Stage, Workflow};

const RETRY: Duration = Duration::from_millis(50);
/// How often it is asked whether the hold of a workflow that has ended is still needed.
const TIDY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct State {
    barrier: Barrier,
    /// The keyspace that has the live side.
    live: String,
    /// The number of the last switch that has moved writes, and when this gate heard of it.
    moved: Option<(u64, Instant)>,
    /// When the last switch was seen to have ended.
    ended: Option<Instant>,
    is_over: bool,
}

#[derive(Debug)]
pub struct TableHold {
    /// The workflow's id.
    pub id: u32,
    work: TableWork,
    state: Mutex<State>,
    changed: Notify,
    /// Each transaction that has a snapshot has a copy.
    pub readers: Arc<()>,
}

/// A session's right to finish its transaction on the tables.
#[derive(Debug)]
pub struct Pass {
    pub hold: Arc<TableHold>,
    /// The last switch before its last statement.
    number: u32,
}

impl Pass {
    /// Whether a switch has begun since its statement did.
    pub fn is_outdated(&self) -> bool {
        self.hold.state.lock().barrier.hold != self.number
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.hold.state.lock().barrier.leave();
    }
}

impl TableHold {
    fn new(id: u32, work: &TableWork) -> Self {
        let state = State {
            barrier: Barrier::default(),
            live: String::new(),
            moved: None,
            ended: None,
            is_over: false,
        };
        Self {
            id,
            work: work.clone(),
            state: state.into(),
            changed: Notify::new(),
            readers: Arc::default(),
        }
    }

    pub fn covers(&self, keyspace: &str, name: &str) -> bool {
        let is_standby =
            || Side::BOTH.iter().any(|side| side.standby_database(self.id) == keyspace);
        (self.work.involves(keyspace) || is_standby())
            && self.work.held.contains(&name.to_lowercase())
    }

    /// `None` is a workflow that has ended.
    fn follow(&self, workflow: Option<(&Workflow, &TableWork)>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let before = (state.barrier.phase, state.barrier.hold);
        let (stage, hold) =
            workflow.map_or((Stage::Ending, before.1), |(own, work)| (own.stage, work.holds));
        state.barrier.handle_record(stage, hold);
        if state.barrier.phase == Phase::Refreshing && before != (Phase::Refreshing, hold) {
            state.ended = Some(now);
        }
        state.is_over = workflow.is_none();
        if let Some((workflow, work)) = workflow {
            state.live.clone_from(&work.side(work.live()).keyspace);
            let number = workflow.last_switch.as_ref().map(|switch| switch.number);
            if state.moved.map(|(known, _)| known) != number && !work.is_instant() {
                state.moved = number.map(|number| (number, now));
            }
        }
    }

    /// See [`Barrier::enter`]. The pass is added to `passes`, or renewed there.
    pub fn enter(self: &Arc<Self>, passes: &mut Vec<Pass>, may_block: bool) -> bool {
        let own = passes.iter_mut().find(|pass| Arc::ptr_eq(&pass.hold, self));
        let mut state = self.state.lock();
        let (is_let_in, number) =
            (state.barrier.enter(own.is_some(), may_block), state.barrier.hold);
        match own {
            Some(pass) => pass.number = number,
            None if is_let_in => passes.push(Pass { hold: self.clone(), number }),
            None => {}
        }
        is_let_in
    }

    /// Returns when the tables may be used, or after this time.
    pub async fn wait(&self, limit: Duration) {
        let changed = self.changed.notified();
        if self.state.lock().barrier.phase != Phase::Open {
            tokio::time::timeout(limit, changed).await.ok();
        }
    }

    pub fn is_drained(&self) -> bool {
        self.state.lock().barrier.is_drained()
    }

    /// A replica has the tables under their names only if it has all that its primary had by then.
    pub fn ended(&self) -> Option<Instant> {
        self.state.lock().ended
    }

    /// Whether a snapshot from that moment may show the live side before it had every write.
    pub fn has_moved_since(&self, moment: Instant) -> bool {
        self.state.lock().moved.is_some_and(|(_, moved)| moved >= moment)
    }
}

impl Directory {
    /// Must come before the view of this snapshot is published. Returns the holds that it needs.
    pub(super) fn follow_holds(&self, snapshot: &Snapshot) -> Vec<Arc<TableHold>> {
        let mut holds = self.holds.lock();
        for (_, workflow, work) in snapshot.table_workflows() {
            holds.entry(workflow.id).or_insert_with(|| Arc::new(TableHold::new(workflow.id, work)));
        }
        for (id, hold) in holds.iter() {
            let found = snapshot.table_workflows().find(|(_, own, _)| own.id == *id);
            hold.follow(found.map(|(_, own, work)| (own, work)));
            self.holds_changed.notify_one();
        }
        holds.values().cloned().collect()
    }

    pub fn table_hold(&self, workflow: u32) -> Option<Arc<TableHold>> {
        self.holds.lock().get(&workflow).cloned()
    }

    async fn reopen(&self, hold: &TableHold) -> Result<()> {
        let (keyspace, number) = {
            let state = hold.state.lock();
            if state.barrier.phase != Phase::Refreshing {
                return Ok(());
            }
            (state.live.clone(), state.barrier.hold)
        };
        let work = &hold.work;
        let known = self.known(&keyspace).map(|(schema, _)| schema).unwrap_or_default();
        // A sweep during the switch has seen these, and has missed those.
        let fenced =
            work.names.iter().flat_map(|name| Side::BOTH.map(|side| side.fenced_name(name)));
        let held = work.held.iter().flat_map(|name| {
            let tables = known.in_any_case(&known.tables, name).map(|(name, _)| name);
            tables.chain(known.in_any_case(&known.views, name).map(|(name, _)| name))
        });
        let mut tables =
            BTreeSet::from_iter(work.names.iter().chain(&work.routes.tables).chain(held).cloned());
        tables.extend(fenced.filter(|name| known.tables.contains_key(name)));
        self.refresh_named(
            &keyspace,
            &ObjectNames { tables, routines: work.routes.routines.clone() },
        )
        .await?;
        hold.state.lock().barrier.handle_refresh(number);
        hold.changed.notify_waiters();
        Ok(())
    }

    /// Whether its workflow has ended, and no old snapshot or lagging replica can show what was before.
    fn is_spent(&self, hold: &TableHold) -> bool {
        let (state, view) = (hold.state.lock(), self.view());
        let shards =
            view.keyspaces.get(state.live.as_str()).into_iter().flat_map(|own| own.shards.values());
        let is_behind = |ended: Instant| {
            ended.elapsed() < self.monitor.settings().high_lag
                && shards.clone().any(|shard| !shard.behind(ended).is_empty())
        };
        state.is_over
            && state.barrier.phase == Phase::Open
            && !(state.moved.is_some() && Arc::strong_count(&hold.readers) > 1)
            && !state.ended.is_some_and(is_behind)
    }

    /// Opens each hold when its switch has ended, and forgets it when it is spent.
    pub(super) async fn keep_holds(&self) {
        let mut failures = FailureLog::default();
        loop {
            let (holds, mut pause) =
                (Vec::from_iter(self.holds.lock().values().cloned()), TIDY_INTERVAL);
            for hold in &holds {
                if failures.check("read the tables of a switch", self.reopen(hold).await).is_none()
                {
                    pause = RETRY;
                } else if self.is_spent(hold) {
                    self.holds.lock().remove(&hold.id);
                    self.rebuild();
                }
            }
            tokio::time::timeout(pause, self.holds_changed.notified()).await.ok();
        }
    }
}
