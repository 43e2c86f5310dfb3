//! Reads from one server which of its connections wait for which.

use anyhow::Result;

use crate::backend::admin::Admin;

/// `data_lock_waits` names the wrong thread for a lock that an INSERT took, but the right transaction.
const ROW_WAITS: &str = "SELECT r.trx_mysql_thread_id, b.trx_mysql_thread_id, CONCAT(w.requesting_engine_lock_id, ' ', b.trx_id) \
    FROM performance_schema.data_lock_waits w \
    JOIN information_schema.innodb_trx r ON r.trx_id = w.requesting_engine_transaction_id \
    JOIN information_schema.innodb_trx b ON b.trx_id = w.blocking_engine_transaction_id LIMIT 100000";

/// Each pending metadata lock beside every other lock on its object. MySQL does not say which of
/// those it waits for.
const METADATA_LOCKS: &str = "SELECT wt.processlist_id, bt.processlist_id, CONCAT(w.owner_event_id, ' ', w.object_instance_begin, ' ', b.object_instance_begin), \
    w.lock_type, b.lock_type, b.lock_status = 'PENDING' \
    FROM performance_schema.metadata_locks w JOIN performance_schema.metadata_locks b \
    ON b.object_type = w.object_type AND b.object_schema <=> w.object_schema AND b.object_name <=> w.object_name \
    AND b.column_name <=> w.column_name AND b.owner_thread_id <> w.owner_thread_id \
    JOIN performance_schema.threads wt ON wt.thread_id = w.owner_thread_id \
    JOIN performance_schema.threads bt ON bt.thread_id = b.owner_thread_id \
    WHERE w.lock_status = 'PENDING' AND b.lock_status IN ('GRANTED', 'PENDING') \
    AND wt.processlist_id IS NOT NULL AND bt.processlist_id IS NOT NULL LIMIT 100000";

/// The waiter's connection id, the holder's, and what tells this wait from a later one of the two.
pub async fn read(admin: &mut Admin) -> Result<Vec<(u64, u64, String)>> {
    let mut waits: Vec<(u64, u64, String)> = admin.rows(ROW_WAITS).await?;
    // An account that may not read these tables still finds deadlocks on rows.
    let pairs: Vec<(u64, u64, String, String, String, bool)> =
        admin.rows_unless_refused(METADATA_LOCKS).await?;
    for (waiter, holder, lock, wanted, other, is_pending) in pairs {
        if blocks(&wanted, &other, is_pending) {
            waits.push((waiter, holder, lock));
        }
    }
    Ok(waits)
}

/// Whether a request for a metadata lock waits for another lock on the same object. One that is
/// itself only pending counts if it has the higher priority.
fn blocks(wanted: &str, other: &str, is_pending: bool) -> bool {
    const IX: &str = "INTENTION_EXCLUSIVE";
    const S: &str = "SHARED";
    const SR: &str = "SHARED_READ";
    const SW: &str = "SHARED_WRITE";
    const SWLP: &str = "SHARED_WRITE_LOW_PRIO";
    const SU: &str = "SHARED_UPGRADABLE";
    const SRO: &str = "SHARED_READ_ONLY";
    const SNW: &str = "SHARED_NO_WRITE";
    const SNRW: &str = "SHARED_NO_READ_WRITE";
    const X: &str = "EXCLUSIVE";
    let (granted, pending): (&[&str], &[&str]) = match wanted {
        IX => (&[S, X], &[S, X]),
        S => (&[IX, X], &[X]),
        "SHARED_HIGH_PRIO" => (&[X], &[]),
        SR => (&[SNRW, X], &[SNRW, X]),
        SW => (&[SRO, SNW, SNRW, X], &[SNW, SNRW, X]),
        SWLP => (&[SRO, SNW, SNRW, X], &[SRO, SNW, SNRW, X]),
        SU => (&[SU, SNW, SNRW, X], &[X]),
        SRO => (&[SW, SWLP, SNRW, X], &[SW, SNRW, X]),
        SNW => (&[SW, SWLP, SU, SNW, SNRW, X], &[X]),
        SNRW => (&[SR, SW, SWLP, SU, SRO, SNW, SNRW, X], &[X]),
        X => return !is_pending,
        _ => return false,
    };
    if is_pending { pending } else { granted }.contains(&other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_waits_behind_pending_ddl_but_not_for_other_readers() {
        assert!(blocks("SHARED_READ", "EXCLUSIVE", true));
        assert!(blocks("EXCLUSIVE", "SHARED_READ", false));
        assert!(!blocks("EXCLUSIVE", "SHARED_READ", true));
        assert!(!blocks("SHARED_READ", "SHARED_UPGRADABLE", false));
    }
}
