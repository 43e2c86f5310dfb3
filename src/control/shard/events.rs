//! Keeps a shard's events running through a change of primary. A replica marks enabled and disabled
//! events alike, so the shard's record lists those that are to run.

use std::collections::BTreeSet;

use anyhow::Result;

use super::reconciler::ShardEnv;
use crate::control::{Controller, ShardWork};
use crate::health::probe::Mode;
use crate::topology::ShardId;
use crate::topology::workflow::{EventSite, Provisions};
use crate::workflow::programs::Programs;

const EVENTS: &str = "SELECT event_schema, event_name, status = 'ENABLED' \
    FROM information_schema.events WHERE status <> 'DISABLED'";

impl Controller {
    /// For a shard whose primary is open.
    pub(in crate::control) async fn keep_events(
        &self,
        id: &ShardId,
        work: &mut ShardWork,
    ) -> Result<()> {
        let goal = work.reconciler.env.goal()?;
        let Some((primary, _)) = goal.primary() else { return Ok(()) };
        if goal.watch_only || work.reconciler.reasons.contains_key(primary) {
            return Ok(());
        }
        let found = work.reconciler.server(primary)?.admin().rows(EVENTS).await;
        let found: Vec<(String, String, bool)> = work.reconciler.check(primary, found)?;
        let snapshot = self.term.snapshot();
        // A switch turns its own events off and on.
        let is_switched_off = |name: &String| {
            let mut all = snapshot.keyspaces.values().flat_map(|own| own.workflows.values());
            all.any(|own| own.provisions.is_unsettled && own.provisions.events.contains_key(name))
        };
        let mut events = BTreeSet::new();
        for (keyspace, name, is_enabled) in found {
            let event = (keyspace.clone(), name.clone());
            let is_due = goal.mode == Mode::Writable
                && goal.record.events.contains(&event)
                && !is_switched_off(&name);
            if !(snapshot.keyspaces.contains_key(&keyspace) && (is_enabled || is_due)) {
                continue;
            }
            if !is_enabled {
                let own = [(name, EventSite::Everywhere)].into();
                let provisions = Provisions { events: own, ..Provisions::default() };
                let programs = Programs { context: self.workflow_context(&keyspace), provisions };
                programs.settle(std::slice::from_ref(&id.shard)).await?;
            }
            events.insert(event);
        }
        if events != goal.record.events {
            self.term
                .edit_shard(id, |record| Ok(std::mem::replace(&mut record.events, events.clone())))
                .await?;
        }
        Ok(())
    }
}
