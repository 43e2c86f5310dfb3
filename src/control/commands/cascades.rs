//! Has the gates carry out cascades, which InnoDB would leave out of the binlog.

use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use tokio::time::{sleep, timeout};

use crate::advice;
use crate::control::Controller;
use crate::control::arguments::{Cascades, SetCascades};
use crate::health::news;
use crate::schema::backfill::Backfiller;
use crate::topology::features::Feature;
use crate::topology::names::TabletType;
use crate::topology::records::KeyspaceRecord;

const PATIENCE: Duration = Duration::from_secs(30);

impl Controller {
    /// Returns when the writes have ended that began before the gates heard of it.
    pub async fn await_logged_cascades(&self, keyspace: &str) -> Result<()> {
        self.directory.follow_topology();
        sleep(news::MAX_AGE).await;
        let view = self.directory.view();
        let shards = &view
            .keyspaces
            .get(keyspace)
            .context("the keyspace is gone")?
            .serving(TabletType::Primary)
            .shards;
        let backfiller = Backfiller::new(&self.directory, shards.clone())?;
        timeout(PATIENCE, backfiller.outlast_transactions(false)).await.ok().with_context(|| {
            format!("a transaction that may hide a cascade from the binlog has been open for over {PATIENCE:?}; end it")
        })?
    }

    pub(super) async fn set_cascades(
        &self,
        SetCascades { keyspace, cascades }: SetCascades,
    ) -> Result<String> {
        let is_logged = cascades == Cascades::Logged;
        ensure!(
            self.term.all_gates_know(Feature::Provisions),
            "a gate of an older release is running, which cannot do this; upgrade it"
        );
        if is_logged {
            let hidden = advice::hidden_cascades(&self.workflow_context(&keyspace)).await?;
            ensure!(hidden.is_empty(), "{}", hidden.join("\nerror: "));
        }
        let set = |record: &mut KeyspaceRecord| {
            self.term
                .snapshot()
                .check_no_workflow(&keyspace, "this", |_| true)
                .map_err(Error::msg)?;
            record.logs_cascades = is_logged;
            Ok(())
        };
        self.term.edit_keyspace(&keyspace, set).await?;
        if !is_logged {
            return Ok(format!(
                "MySQL now carries out the cascades of {keyspace} where it can, and streams omit those"
            ));
        }
        self.await_logged_cascades(&keyspace).await.context("the change is recorded")?;
        Ok(format!("the gates now carry out the cascades of {keyspace}, so streams have them"))
    }
}
