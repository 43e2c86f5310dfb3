//! Gives a shard the tables and grants of atomic commits and of lookups, if all of its servers are fit for them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use crate::backend::access::{BackendSettings, Permission};
use crate::backend::admin::Admin;
use crate::backend::decisions::{DEFINITIONS, OPEN_SNAPSHOT, RIGHTS_CHECK, SNAPSHOT_TABLE, TABLE};
use crate::backend::entries;
use crate::control::doctor::atomic::examine;
use crate::control::shard::reconciler::ShardEnv;
use crate::control::shard::server::DEADLINE;
use crate::control::{Controller, ShardWork};
use crate::health::pace::calm_interval;
use crate::sql::quote;
use crate::topology::ShardId;
use crate::topology::features::Feature;
use crate::topology::names::{Address, TabletAlias, TabletType};

/// How often a shard is looked at again while it is unfit, and after how many calm passes while it is fit.
const RETRY: Duration = Duration::from_secs(5);
const RECHECK_PASSES: u32 = 30;

/// What a shard was last set up for.
#[derive(Debug)]
pub struct Checked {
    at: Instant,
    primary: TabletAlias,
    tablets: Vec<TabletAlias>,
    keyspaces: BTreeSet<String>,
}

/// It writes nothing that is there already.
async fn create(
    admin: &mut Admin,
    (backend, address): (&BackendSettings, &Address),
    keyspaces: &BTreeSet<String>,
) -> Result<()> {
    let count = "SELECT COUNT(*) FROM information_schema.tables \
        WHERE table_schema = '_shardgate' AND table_name IN ('decision', 'snapshot', 'lookup_v1')";
    if admin.row::<u64>(count).await? < 3 {
        admin.run(format!("{}; {}", DEFINITIONS.join("; "), entries::DEFINITION)).await?;
    }
    for keyspace in keyspaces {
        for (permission, check) in
            [(Permission::ReadWrite, RIGHTS_CHECK), (Permission::ReadOnly, OPEN_SNAPSHOT)]
        {
            let account = backend.keyspace_account(keyspace, permission);
            let mut own = Admin::connect_as(&account, backend, address, DEADLINE).await?;
            let mut is_granted = true;
            for sql in [check, &format!("TABLE {}", entries::TABLE)] {
                is_granted &= own.run(format!("PREPARE rights FROM '{sql}'")).await.is_ok();
            }
            if is_granted {
                continue;
            }
            let user = format!("{}@'%'", quote::text(&account.user));
            admin.run(format!("GRANT SELECT ON {SNAPSHOT_TABLE} TO {user}")).await?;
            if permission == Permission::ReadWrite {
                admin.run(format!("GRANT INSERT ON {TABLE} TO {user}")).await?;
                admin
                    .run(format!("GRANT INSERT, UPDATE, DELETE ON {} TO {user}", entries::TABLE))
                    .await?;
            }
            admin.run(format!("GRANT SELECT ON {} TO {user}", entries::TABLE)).await?;
        }
    }
    Ok(())
}

impl Controller {
    /// For a shard whose primary is open. It looks again when that, the tablets or the keyspaces change.
    pub(in crate::control) async fn set_up_xa(
        &self,
        id: &ShardId,
        work: &mut ShardWork,
    ) -> Result<()> {
        let goal = work.reconciler.env.goal()?;
        let Some((primary, address)) = goal.primary() else { return Ok(()) };
        let mut tablets = work.reconciler.answering(&goal);
        tablets.retain(|alias| {
            matches!(goal.record.type_of(alias), TabletType::Primary | TabletType::Replica)
                && work.reconciler.server(alias).is_ok()
        });
        let recheck = calm_interval(self.directory.monitor.tablets()) * RECHECK_PASSES;
        let is_current = work.xa.as_ref().is_some_and(|last| {
            (&last.primary, &last.tablets, &last.keyspaces)
                == (primary, &tablets, &work.provisioned)
                && last.at.elapsed() < if goal.record.takes_xa { recheck } else { RETRY }
        });
        if is_current
            || goal.watch_only
            // Its writes would wait, as for a replica.
            || work.reconciler.reasons.contains_key(primary)
            || !self.term.snapshot().has_several_shards()
            || !self.term.all_gates_know(Feature::AtomicCommit)
        {
            return Ok(());
        }
        let keyspaces = work.provisioned.clone();
        let checked = Checked {
            at: Instant::now(),
            primary: primary.clone(),
            tablets: tablets.clone(),
            keyspaces,
        };
        let is_first = work.xa.replace(checked).is_none();
        let mut obstacles = Vec::new();
        for alias in &tablets {
            let server = work.reconciler.server(alias)?;
            let found = examine(server.admin(), &alias.to_string()).await;
            obstacles.extend(work.reconciler.check(alias, found)?);
        }
        if obstacles.is_empty() {
            self.term.check_term()?;
            let admin = work.reconciler.server(primary)?.admin();
            let created =
                create(admin, (&self.directory.monitor.backend, address), &work.provisioned).await;
            work.reconciler.check(primary, created)?;
        } else if is_first || goal.record.takes_xa {
            tracing::warn!(shard = %id, "transactions over several shards commit in turn; see `shardgate doctor`");
        }
        let takes_xa = obstacles.is_empty();
        if takes_xa != goal.record.takes_xa {
            work.reconciler.env.edit(&|record| record.takes_xa = takes_xa).await?;
        }
        Ok(())
    }
}
