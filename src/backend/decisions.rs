//! The table in which a shard keeps the decisions of atomic commits, and the branches that wait for them.
//! A verdict is never merely read: a server can show a row that a failover will discard.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::access::BackendSettings;
use super::admin::{Admin, error_code};
use crate::clock;
use crate::topology::names::Address;
use crate::wire::error::Code;
use crate::xa::{ShardTag, TransactionId, Verdict, Xid};

pub const TABLE: &str = "_shardgate.decision";
/// It stays empty. Reading it gives a transaction its snapshot, which `XA START` cannot ask for.
pub const SNAPSHOT_TABLE: &str = "_shardgate.snapshot";
pub const OPEN_SNAPSHOT: &str = "SELECT 1 FROM _shardgate.snapshot LIMIT 1";
/// An account that can prepare this has all that an atomic commit needs.
pub const RIGHTS_CHECK: &str =
    "INSERT INTO _shardgate.decision (id) SELECT id FROM _shardgate.snapshot";

const FORMAT: u32 = 1;
const COLUMNS: &str = "(id, committed, participants, decided_at, format)";
/// The row with the empty id has, in `participants`, the highest id that has ever been deleted.
pub const DEFINITIONS: [&str; 3] = [
    "CREATE DATABASE IF NOT EXISTS _shardgate",
    "CREATE TABLE IF NOT EXISTS _shardgate.decision (id VARBINARY(64) PRIMARY KEY, committed BOOL NOT NULL, \
     participants MEDIUMBLOB NOT NULL, decided_at BIGINT UNSIGNED NOT NULL, format INT UNSIGNED NOT NULL, \
     asked BIGINT UNSIGNED NOT NULL DEFAULT 0) ENGINE = InnoDB",
    "CREATE TABLE IF NOT EXISTS _shardgate.snapshot (id INT PRIMARY KEY) ENGINE = InnoDB",
];

/// A gate pings the connection of each branch this often while its commit waits for another shard.
pub const HEARTBEAT: Duration = Duration::from_millis(500);
/// A branch whose connection has been idle for this long belongs to a gate that is frozen or cut off.
pub const SILENCE: Duration = Duration::from_secs(3);

/// One row of the table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision {
    pub id: TransactionId,
    pub verdict: Verdict,
    /// The shards of its branches. Only a commit knows them.
    pub participants: Vec<ShardTag>,
}

fn insert(id: impl std::fmt::Display, verdict: Verdict, participants: &str) -> String {
    let committed = u8::from(verdict == Verdict::Commit);
    let now = clock::epoch_seconds();
    format!(
        "INSERT INTO {TABLE} {COLUMNS} VALUES ('{id}', {committed}, '{participants}', {now}, {FORMAT})"
    )
}

/// The statement that makes the commit of its transaction a decision.
pub fn record_commit(id: TransactionId, participants: impl Iterator<Item = ShardTag>) -> String {
    let tags = Vec::from_iter(participants.map(|tag| tag.to_string()));
    insert(id, Verdict::Commit, &tags.join(","))
}

/// The gates' branches that are prepared on a server.
pub async fn prepared(admin: &mut Admin) -> Result<Vec<Xid>> {
    let rows: Vec<(i64, usize, usize, Vec<u8>)> = admin.rows("XA RECOVER").await?;
    let ours =
        rows.iter().filter_map(|(format, split, _, data)| Xid::recovered(*format, *split, data));
    Ok(ours.collect())
}

/// Rolls back every prepared branch of a server whose data is to be replaced, as CLONE would wait for
/// their locks. Nothing is logged for the rest of this connection.
pub async fn discard_branches(admin: &mut Admin) -> Result<()> {
    let rows: Vec<(i64, usize, usize, Vec<u8>)> = match admin.rows("XA RECOVER").await {
        // For want of the privilege, without which no gate prepares a branch either.
        Err(error) if error_code(&error).is_some() => return Ok(()),
        rows => rows?,
    };
    admin.run("SET sql_log_bin = OFF").await?;
    for (format, split, _, data) in rows {
        let (global, branch) = data.split_at(split.min(data.len()));
        let [global, branch] = [global, branch].map(hex::encode);
        admin.run(format!("XA ROLLBACK X'{global}', X'{branch}', {format}")).await?;
    }
    Ok(())
}

/// What to do with a branch that is prepared. If its transaction is undecided, this rolls it back.
pub async fn settle(
    backend: &BackendSettings,
    (primary, deadline): (&Address, Duration),
    id: TransactionId,
) -> Result<Verdict> {
    let admin = &mut Admin::connect(backend, primary, deadline).await?;
    let (verdict, _) = lock_verdict(admin, id).await?;
    commit(admin).await.map(|()| verdict)
}

/// The same for a transaction that may be long over. `None` if its decision may have been deleted.
pub async fn look_up(
    backend: &BackendSettings,
    (primary, deadline): (&Address, Duration),
    id: TransactionId,
) -> Result<Option<Verdict>> {
    let admin = &mut Admin::connect(backend, primary, deadline).await?;
    let (verdict, is_new) = lock_verdict(admin, id).await?;
    let horizon =
        format!("SELECT EXISTS(SELECT 1 FROM {TABLE} WHERE id = '' AND participants >= '{id}')");
    if is_new && admin.row(horizon).await? {
        return admin.run("ROLLBACK").await.map(|()| None);
    }
    commit(admin).await.map(|()| Some(verdict))
}

/// A fence lets an administrator's commit through with no acknowledgement, so this looks for one afterwards.
async fn commit(admin: &mut Admin) -> Result<()> {
    admin.run("COMMIT").await?;
    let is_fenced: bool = admin.row("SELECT @@offline_mode OR @@super_read_only").await?;
    ensure!(!is_fenced, "its primary is being replaced");
    Ok(())
}

/// Whether this connection may be the one that has inserted a decision and not committed it. The
/// caller's own lock on the table shows whether MySQL is recording such locks.
async fn may_be_deciding(admin: &mut Admin, connection: u32) -> Result<bool> {
    let sql = "SELECT processlist_id, processlist_id = CONNECTION_ID() FROM performance_schema.threads \
        JOIN performance_schema.metadata_locks ON thread_id = owner_thread_id \
        WHERE object_schema = '_shardgate' AND object_name = 'decision' AND processlist_id IS NOT NULL";
    let holders: Vec<(u64, bool)> = admin.rows_unless_refused(sql).await?;
    Ok(holders.iter().any(|(id, _)| *id as u32 == connection)
        || !holders.iter().any(|(_, is_own)| *is_own))
}

/// Begins a transaction that writes the row, whether it is there or not. The verdict holds once
/// that has committed, since a replica has then acknowledged it and all before it. Also returns
/// whether the row is new.
async fn lock_verdict(admin: &mut Admin, id: TransactionId) -> Result<(Verdict, bool)> {
    let upsert = format!(
        "BEGIN; {} ON DUPLICATE KEY UPDATE asked = asked + 1",
        insert(id, Verdict::RollBack, "")
    );
    admin.run("SET transaction_isolation = 'READ-COMMITTED', innodb_lock_wait_timeout = 1").await?;
    match admin.run(&upsert).await {
        // Its gate may have inserted the row, and stopped before the commit.
        Err(error) if error_code(&error) == Some(Code::LOCK_WAIT_TIMEOUT.0) => {
            if may_be_deciding(admin, id.connection).await? {
                admin.kill(id.connection.into()).await?;
            }
            admin.run(&upsert).await?;
        }
        written => written?,
    }
    let (committed, asked, format): (bool, u64, u32) = admin
        .row(format!("SELECT committed, asked, format FROM {TABLE} WHERE id = '{id}'"))
        .await?;
    ensure!(format <= FORMAT, "its decision has format {format}, which is newer than this gate");
    Ok((verdict(committed), !committed && asked == 0))
}

fn verdict(committed: bool) -> Verdict {
    if committed { Verdict::Commit } else { Verdict::RollBack }
}

/// Those of these that have a decision to commit. It holds only while the table is locked.
pub async fn committed_among(
    admin: &mut Admin,
    ids: &[TransactionId],
) -> Result<Vec<TransactionId>> {
    let sql = format!("SELECT id FROM {TABLE} WHERE committed AND id IN ({})", list(ids));
    Ok(admin.rows::<String>(sql).await?.iter().filter_map(|id| id.parse().ok()).collect())
}

fn list(ids: &[TransactionId]) -> String {
    Vec::from_iter(ids.iter().map(|id| format!("'{id}'"))).join(",")
}

/// The next decisions after `after` that were made before `cutoff`, in seconds since 1970.
pub async fn read_old(
    admin: &mut Admin,
    after: Option<TransactionId>,
    cutoff: u64,
    limit: usize,
) -> Result<Vec<Decision>> {
    let after = after.map(|id| id.to_string()).unwrap_or_default();
    let sql = format!(
        "SELECT id, committed, participants FROM {TABLE} WHERE id > '{after}' AND id < '{cutoff:08x}' \
         AND decided_at < {cutoff} AND format = {FORMAT} ORDER BY id LIMIT {limit}"
    );
    let decision = |(id, committed, tags): &(Vec<u8>, bool, Vec<u8>)| {
        let tags = str::from_utf8(tags).ok()?.split_terminator(',');
        Some(Decision {
            id: str::from_utf8(id).ok()?.parse().ok()?,
            verdict: verdict(*committed),
            participants: tags
                .map(|tag| u64::from_str_radix(tag, 16).ok().map(ShardTag))
                .collect::<Option<_>>()?,
        })
    };
    Ok(admin.rows(sql).await?.iter().filter_map(decision).collect())
}

pub async fn delete(admin: &mut Admin, ids: &[TransactionId]) -> Result<()> {
    let Some(last) = ids.iter().max() else { return Ok(()) };
    let horizon = insert("", Verdict::RollBack, &last.to_string());
    admin
        .run(format!(
            "SET transaction_isolation = 'READ-COMMITTED'; BEGIN; \
             {horizon} ON DUPLICATE KEY UPDATE participants = GREATEST(participants, '{last}'); \
             DELETE FROM {TABLE} WHERE id IN ({}); COMMIT",
            list(ids)
        ))
        .await
}
