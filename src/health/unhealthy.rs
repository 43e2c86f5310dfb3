//! Why a tablet is not used. Decisions match the variant; the words are only for people.

use super::commits::CommitFault;
use crate::topology::records::OutOfService;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unhealthy {
    /// No probe has ended since the tablet was added or changed its type.
    #[error("not probed yet")]
    NotProbed,
    /// The probe failed, with this error.
    #[error("{0}")]
    Unreachable(String),
    /// The probe failed during a rebuild, which restarts the server.
    #[error("{stage}: {failure}")]
    UnreachableInRebuild { stage: OutOfService, failure: String },
    #[error("{0}")]
    OutOfService(OutOfService),
    #[error("it is in offline_mode")]
    Offline,
    #[error("not open for writes")]
    ClosedToWrites,
    #[error("replication is not set up")]
    NoReplication,
    #[error("replication is stopped")]
    ReplicationStopped,
    /// Replication stopped with this MySQL error number.
    #[error("replication stopped with error {0}; see SHOW REPLICA STATUS")]
    ReplicationFailed(u32),
    #[error("its disk is full, so it cannot store what the primary sends")]
    DiskFull,
    #[error("it is connected, but has stored nothing from the primary for health.stall_timeout")]
    NotReceiving,
    #[error("its lag is over health.high_lag")]
    Lagging,
}

/// Why a tablet is unhealthy although it still takes the queries that it can.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Impairment {
    #[error("{0}")]
    CannotCommit(CommitFault),
    #[error("{NO_GTIDS}")]
    NoGtids,
}

pub const NO_GTIDS: &str = "it needs log_bin and gtid_mode=ON, which can be turned on while it runs: \
    `shardgate doctor` gives the steps";
