//! Asks a tablet what it is and how far it has come.

use std::time::Duration;

use anyhow::Result;
use mysql_async::Row;

use super::commits::{CommitSample, DiskError};
use crate::backend::admin::{Admin, Process, WAITING_FOR_DISK, cell, error_code};
use crate::gtid::GtidSet;
use crate::sql::quote;
use crate::topology::names::Address;
use crate::topology::table_work::rekey_key;
use crate::wire::error::Code;

/// The three modes of the fence.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Writable,
    /// Only administrators write.
    ReadOnly,
    SuperReadOnly,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Observation {
    pub uuid: String,
    pub executed: GtidSet,
    pub mode: Mode,
    /// Whether only administrators can connect.
    pub offline: bool,
    pub replication: Option<Replication>,
    pub lacks_gtids: bool,
    /// Whether it has `innodb_read_only`: it then reads its primary's storage, as on Aurora.
    pub shares_storage: bool,
    /// Taken now and then, from a primary that has committed nothing since the last probe.
    pub commits: Option<CommitSample>,
}

impl Observation {
    /// What it has applied, or holds in its relay log.
    pub fn received(&self) -> GtidSet {
        match &self.replication {
            Some(threads) => threads.retrieved.union(&self.executed),
            None => self.executed.clone(),
        }
    }

    /// What it has applied and its primary lacks. The two may have been probed in any order.
    pub fn errant(&self, primary: &Self) -> GtidSet {
        let extra = self.executed.minus(&primary.executed);
        extra.minus(&extra.of_server(&primary.uuid))
    }

    /// Whether it applies transactions late on purpose, by `SOURCE_DELAY`.
    pub fn is_delayed(&self) -> bool {
        self.replication.as_ref().is_some_and(|threads| !threads.delay.is_zero())
    }

    pub fn awaits_disk_space(&self) -> bool {
        self.replication.as_ref().is_some_and(|threads| threads.awaits_disk_space)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Replication {
    pub source: Address,
    /// Also true while it tries to reach a source that is down.
    pub receiving: bool,
    pub connected: bool,
    pub applying: bool,
    pub retrieved: GtidSet,
    pub reported_lag: Option<Duration>,
    /// MySQL's number for the last error. Its text can hold users' values.
    pub error: u32,
    pub delay: Duration,
    /// How far the receiver has read in its source's current binlog file.
    pub read_position: u64,
    pub awaits_disk_space: bool,
}

impl Replication {
    pub fn is_running(&self) -> bool {
        self.receiving || self.applying
    }
}

impl Replication {
    /// Replication that runs well, and has received nothing yet.
    #[cfg(any(test, feature = "internals"))]
    pub fn running(source: Address) -> Self {
        Self {
            source,
            receiving: true,
            connected: true,
            applying: true,
            retrieved: GtidSet::default(),
            reported_lag: Some(Duration::ZERO),
            error: 0,
            delay: Duration::ZERO,
            read_position: 0,
            awaits_disk_space: false,
        }
    }
}

pub async fn observe(admin: &mut Admin) -> Result<Observation> {
    let sql = "SELECT @@server_uuid, @@global.gtid_executed, @@global.read_only, @@global.super_read_only, \
        @@global.offline_mode, @@gtid_mode <> 'ON' OR NOT @@log_bin, @@innodb_read_only";
    let (uuid, executed, read_only, super_read_only, offline, lacks_gtids, shares_storage): (
        String,
        String,
        bool,
        bool,
        bool,
        bool,
        bool,
    ) = admin.row(sql).await?;
    let channels: Vec<Row> = admin.rows("SHOW REPLICA STATUS").await?;
    let replication = channels.first().map(|row| -> Result<_> {
        let text = |name| cell::<String>(row, name).unwrap_or_default();
        let errors =
            ["Last_SQL_Errno", "Last_IO_Errno"].into_iter().filter_map(|name| cell(row, name));
        Ok(Replication {
            source: Address {
                host: text("Source_Host").to_lowercase(),
                port: cell(row, "Source_Port").unwrap_or_default(),
            },
            receiving: text("Replica_IO_Running") != "No",
            connected: text("Replica_IO_Running") == "Yes",
            applying: text("Replica_SQL_Running") == "Yes",
            retrieved: text("Retrieved_Gtid_Set").parse()?,
            reported_lag: cell(row, "Seconds_Behind_Source").map(Duration::from_secs),
            error: errors.into_iter().find(|number| *number != 0).unwrap_or(0),
            delay: Duration::from_secs(cell(row, "SQL_Delay").unwrap_or_default()),
            read_position: cell(row, "Read_Source_Log_Pos").unwrap_or_default(),
            awaits_disk_space: text("Replica_IO_State") == WAITING_FOR_DISK,
        })
    });
    let mode = match (read_only, super_read_only || shares_storage) {
        (_, true) => Mode::SuperReadOnly,
        (true, _) => Mode::ReadOnly,
        _ => Mode::Writable,
    };
    Ok(Observation {
        uuid,
        executed: executed.parse()?,
        mode,
        offline,
        replication: replication.transpose()?,
        lacks_gtids,
        shares_storage,
        commits: None,
    })
}

/// Finds out why a primary commits nothing. None of it needs a free byte of disk, or the binlog's lock.
pub async fn sample_commits(admin: &mut Admin) -> Result<CommitSample> {
    const BINLOG_BYTES: &str = "SELECT sum_number_of_bytes_write FROM performance_schema.file_summary_by_event_name \
        WHERE event_name = 'wait/io/file/sql/binlog' AND count_star > 0";
    // The server's message before it waits for space, and InnoDB's for ENOSPC and EDQUOT; but not
    // for a temporary file, with which one statement could fill the disk of every primary in turn.
    const DISK_ERROR: &str = "SELECT CAST(UNIX_TIMESTAMP(MAX(logged)) * 1000000 AS UNSIGNED), \
        TIMESTAMPDIFF(SECOND, MAX(logged), NOW(6)) FROM performance_schema.error_log \
        WHERE (error_code = 'MY-000035' \
          OR error_code = 'MY-012144' AND (data LIKE '%error number 28. %' OR data LIKE '%error number 122. %')) \
        AND NOT (data LIKE '%#innodb_temp%' OR data LIKE '%ibtmp%' OR data LIKE '%#sql%' OR data LIKE '%fd=%')";
    let processes = admin.processes().await?;
    let committing = processes.iter().filter(|process| process.is_committing());
    let longest_commit = committing.map(|process| process.running).max();
    let mut binlog_bytes = None;
    if longest_commit.is_some() {
        binlog_bytes = admin.rows_unless_refused(BINLOG_BYTES).await?.pop();
    }
    let logged: Option<(Option<u64>, Option<i64>)> =
        admin.rows_unless_refused(DISK_ERROR).await?.pop();
    let disk_error = logged.and_then(|(id, age)| {
        Some(DiskError { id: id?, age: Duration::from_secs(age?.try_into().ok()?) })
    });
    let awaits_acks = processes.iter().any(Process::awaits_ack);
    Ok(CommitSample { awaits_acks, longest_commit, binlog_bytes, disk_error })
}

/// The number of the last switch that moved a keyspace's writes away from this tablet's shard, and
/// that of its last rekey.
pub async fn last_switch(admin: &mut Admin, keyspace: &str) -> Result<(u64, u64)> {
    // An account that may not read it has never written it.
    const ABSENT_OR_DENIED: [Option<u16>; 3] =
        [Some(Code::NO_SUCH_TABLE.0), Some(Code::UNKNOWN_DATABASE.0), Some(Code::COMMAND_DENIED.0)];
    let last = |key: &str| {
        format!(
            "(SELECT IFNULL(MAX(id), 0) FROM _shardgate.journal WHERE keyspace = {})",
            quote::text(key)
        )
    };
    let sql = format!("SELECT {}, {}", last(keyspace), last(&rekey_key(keyspace)));
    match admin.row(sql).await {
        Err(error) if ABSENT_OR_DENIED.contains(&error_code(&error)) => Ok((0, 0)),
        answer => answer,
    }
}
