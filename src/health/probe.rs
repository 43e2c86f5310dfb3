//! Asks a tablet what it is and how far it has come.

use std::time::Duration;

use anyhow::Result;
use mysql_async::Row;

use crate::backend::admin::{Admin, cell, error_code};
use crate::gtid::GtidSet;
use crate::sql::quote;
use crate::topology::names::Address;
use crate::wire::error::Code;

/// The three modes of the fence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Writable,
    /// Only administrators write.
    ReadOnly,
    SuperReadOnly,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Observation {
    pub uuid: String,
    pub executed: GtidSet,
    pub mode: Mode,
    /// Whether only administrators can connect.
    pub offline: bool,
    pub replication: Option<Replication>,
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
}

pub async fn observe(admin: &mut Admin) -> Result<Observation> {
    let sql = "SELECT @@server_uuid, @@global.gtid_executed, @@global.read_only, @@global.super_read_only, @@global.offline_mode";
    let (uuid, executed, read_only, super_read_only, offline): (String, String, bool, bool, bool) =
        admin.row(sql).await?;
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
        })
    });
    let mode = match (read_only, super_read_only) {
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
    })
}

/// Whether any commit is waiting for a replica's acknowledgement.
pub async fn awaits_acks(admin: &mut Admin) -> Result<bool> {
    let rows: Vec<(String, u64)> =
        admin.rows("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_source_wait_sessions'").await?;
    Ok(rows.iter().any(|(_, sessions)| *sessions > 0))
}

/// The number of the last switch that moved a keyspace's writes away from this tablet's shard.
pub async fn last_switch(admin: &mut Admin, keyspace: &str) -> Result<u64> {
    // An account that may not read it has never written it.
    const ABSENT_OR_DENIED: [Option<u16>; 3] =
        [Some(Code::NO_SUCH_TABLE.0), Some(Code::UNKNOWN_DATABASE.0), Some(Code::COMMAND_DENIED.0)];
    let keyspace = quote::text(keyspace);
    let sql =
        format!("SELECT IFNULL(MAX(id), 0) FROM _shardgate.journal WHERE keyspace = {keyspace}");
    match admin.row(sql).await {
        Err(error) if ABSENT_OR_DENIED.contains(&error_code(&error)) => Ok(0),
        answer => answer,
    }
}
