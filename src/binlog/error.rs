//! Why a binlog or a table cannot be read. Where a server setting is the cause, it is named.

use crate::wire::codec::Malformed;

/// A `table` is written `database.name`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the server sent a malformed event or row")]
    Malformed,
    #[error("the binlog event that ends at position {end} fails its checksum: it is corrupt")]
    Checksum { end: u32 },
    #[error("a compressed transaction cannot be unpacked: {0}")]
    Compression(String),
    #[error("a binlog event of {bytes} bytes is over the limit of {limit}")]
    EventTooLarge { bytes: usize, limit: usize },
    #[error("the binlog has an event of type {0}, which is unknown or out of place")]
    UnexpectedEvent(u8),
    #[error("the binlog has an incident event: the server made changes that it could not log")]
    Incident,
    #[error("the binlog has a transaction without a GTID; set gtid_mode=ON")]
    NoGtid,
    #[error("the binlog does not name the columns of {table}; set binlog_row_metadata=FULL")]
    NoMetadata { table: String },
    #[error("the binlog has only some columns of a row of {table}; set binlog_row_image=FULL")]
    PartialImage { table: String },
    #[error(
        "the binlog has a statement in place of the rows that it changed; \
         set binlog_format=ROW, in every session too"
    )]
    StatementFormat,
    #[error(
        "the binlog commits an XA transaction whose rows it no longer has; start again with a copy"
    )]
    PrepareMissing,
    #[error(
        "the binlog has changes to {table} and then a rollback; MySQL logs that only when a \
         transaction also writes to a non-transactional table; set enforce_gtid_consistency=ON"
    )]
    LoggedRollback { table: String },
    #[error("column `{column}` of {table} has {what}, which shardgate cannot read")]
    Unsupported { table: String, column: String, what: String },
    #[error("table {table} does not exist, or the account may not read it")]
    NoTable { table: String },
    #[error("table {table} has no primary key and no unique key of NOT NULL columns; add one")]
    NoKey { table: String },
    #[error("table {table} changed after its definition was read")]
    TableChanged { table: String },
    #[error("the value given for column `{column}` is not one of its type")]
    BadValue { column: String },
}

impl From<Malformed> for Error {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}
