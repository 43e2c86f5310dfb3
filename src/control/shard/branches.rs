//! The SQL with which the controller finds and ends a server's XA branches. Those of other
//! programs are never touched.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep};

use super::decide::Branch;
use crate::backend::admin::{Admin, Process, error_code};
use crate::backend::decisions::{self, SILENCE};
use crate::wire::error::Code;
use crate::xa::{Verdict, Xid};

const KILL_LIMIT: Duration = Duration::from_secs(2);
/// The connections whose transactions have written. It lists itself too, if MySQL is recording such locks.
const WRITERS: &str = "SELECT processlist_id, processlist_id = CONNECTION_ID() FROM performance_schema.threads \
    JOIN performance_schema.metadata_locks ON thread_id = owner_thread_id WHERE lock_status = 'GRANTED' \
    AND (lock_type LIKE 'SHARED_WRITE%' AND processlist_id IS NOT NULL OR processlist_id = CONNECTION_ID())";

/// `None` if the account may not ask.
async fn prepared(admin: &mut Admin) -> Result<Option<Vec<Xid>>> {
    match decisions::prepared(admin).await {
        // MySQL gives a lacking privilege as a fault of the resource manager.
        Err(error) if error_code(&error) == Some(Code::XA_FAULT.0) => Ok(None),
        listed => listed.map(Some),
    }
}

pub async fn list(admin: &mut Admin) -> Result<Option<Vec<Branch>>> {
    let Some(xids) = prepared(admin).await? else { return Ok(None) };
    if xids.is_empty() {
        return Ok(Some(Vec::new()));
    }
    let processes = admin.processes().await?;
    let is_alive = |process: &&Process| process.command != "Sleep" || process.running < SILENCE;
    // The protocol gives only the low half of a connection's id.
    let alive: BTreeSet<u32> = processes.iter().filter(is_alive).map(|own| own.id as u32).collect();
    Ok(Some(
        xids.iter().map(|&xid| Branch { xid, is_abandoned: !alive.contains(&xid.owner) }).collect(),
    ))
}

pub async fn resolve(admin: &mut Admin, xid: Xid, verdict: Verdict) -> Result<()> {
    let (verb, label) = match verdict {
        Verdict::Commit => ("COMMIT", "committed"),
        Verdict::RollBack => ("ROLLBACK", "rolled_back"),
    };
    match admin.run(format!("XA {verb} {xid}")).await {
        // Its gate has ended it meanwhile, in the same way.
        Err(error) if error_code(&error) == Some(Code::XA_UNKNOWN_XID.0) => return Ok(()),
        ended => ended?,
    }
    metrics::counter!("shardgate_branches_resolved_total", "verdict" => label).increment(1);
    tracing::info!(transaction = %xid.transaction, verdict = label, "resolved a prepared branch");
    Ok(())
}

/// Returns when no client of a read-only server can prepare or end a branch any more.
pub async fn end_sessions(admin: &mut Admin, own_user: &str) -> Result<()> {
    // In this order, a branch that is prepared meanwhile is among the one or the other. No later
    // transaction can write.
    let writers: Vec<(u64, bool)> = admin.rows_unless_refused(WRITERS).await?;
    let mut doomed: BTreeSet<u32> =
        prepared(admin).await?.iter().flatten().map(|xid| xid.owner).collect();
    doomed.extend(writers.iter().filter(|(_, is_own)| !is_own).map(|(id, _)| *id as u32));
    if !writers.iter().any(|(_, is_own)| *is_own) {
        // Nothing else tells at once which connections have written.
        doomed.extend(admin.processes().await?.iter().map(|process| process.id as u32));
    }
    let deadline = Instant::now() + KILL_LIMIT;
    while !doomed.is_empty() {
        let mut left = admin.processes().await?;
        left.retain(|process| process.is_client(own_user) && doomed.contains(&(process.id as u32)));
        doomed = left.iter().map(|process| process.id as u32).collect();
        ensure!(
            left.is_empty() || Instant::now() < deadline,
            "a connection with a transaction does not end"
        );
        for process in &left {
            admin.kill(process.id).await?;
        }
        sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}
