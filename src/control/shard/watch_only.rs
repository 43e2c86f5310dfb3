//! For servers that someone else manages: the record follows whichever tablet takes writes.

use anyhow::{Result, ensure};

use super::reparent::promote;
use crate::control::Controller;
use crate::health::probe::Mode;
use crate::health::shard::{Shard, TabletHealth};
use crate::task::log_failure;
use crate::topology::names::TabletType;

/// The one tablet that is open and replicates from none, while the recorded primary is not.
fn successor(tablets: &[TabletHealth]) -> Option<&TabletHealth> {
    let mut open = tablets.iter().filter(|tablet| {
        tablet.seen.as_ref().is_some_and(|seen| {
            let follows = seen.replication.as_ref().is_some_and(|threads| threads.is_running());
            seen.mode == Mode::Writable && (tablet.tablet_type == TabletType::Primary || !follows)
        })
    });
    open.next().filter(|only| {
        open.next().is_none()
            && matches!(only.tablet_type, TabletType::Replica | TabletType::Rdonly)
    })
}

impl Controller {
    pub fn is_watch_only(&self, keyspace: &str) -> bool {
        self.term.snapshot().keyspaces.get(keyspace).is_some_and(|record| record.watch_only)
    }

    pub fn check_managed(&self, keyspace: &str) -> Result<()> {
        ensure!(
            !self.is_watch_only(keyspace),
            "keyspace `{keyspace}` is watch-only; use the tools of whoever manages its servers"
        );
        Ok(())
    }

    pub async fn follow_primary(&self, shard: &Shard) {
        let tablets = shard.tablets();
        let Some(alias) =
            successor(&tablets).filter(|_| shard.is_probed()).map(|tablet| &tablet.pool.alias)
        else {
            return;
        };
        let follow = |record: &mut _| {
            promote(record, alias);
            Ok(())
        };
        if log_failure("follow a new primary", self.term.edit_shard(&shard.id, follow).await)
            .is_some()
        {
            crate::control::announce(&shard.id, alias, "observed");
        }
    }
}
