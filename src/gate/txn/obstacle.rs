//! What keeps a transaction from committing atomically, and the words for it.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    OlderGate,
    /// The controller has not set the shard up: it is watch-only, too old, or lacks a privilege.
    UnfitShard,
    /// The session's MySQL account may not write decisions, or may only read there.
    Privilege,
    LockedTables,
    /// MySQL lets no XA branch use one. A stored program may have made one unseen.
    TemporaryTables,
    /// A replica's applier would wait for the prepared branch for ever.
    KeylessTable,
    /// A stored program has begun or ended the transaction on a shard.
    StoredProgram,
}

impl Obstacle {
    pub const ALL: [Self; 7] = [
        Self::OlderGate,
        Self::UnfitShard,
        Self::Privilege,
        Self::LockedTables,
        Self::TemporaryTables,
        Self::KeylessTable,
        Self::StoredProgram,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::OlderGate => "older_gate",
            Self::UnfitShard => "unfit_shard",
            Self::Privilege => "privilege",
            Self::LockedTables => "locked_tables",
            Self::TemporaryTables => "temporary_tables",
            Self::KeylessTable => "keyless_table",
            Self::StoredProgram => "stored_program",
        }
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::OlderGate => "a gate of an older release is running; upgrade it",
            Self::UnfitShard => "a shard is not set up for XA; see `shardgate doctor`",
            Self::Privilege => {
                "its MySQL account needs INSERT on _shardgate.decision and SELECT on _shardgate.snapshot"
            }
            Self::LockedTables => "the session has LOCK TABLES in force",
            Self::TemporaryTables => {
                "the session has, or a stored program may make, a temporary table on one of its shards"
            }
            Self::KeylessTable => {
                "it writes a table with no key; `shardgate doctor` lists those that need a primary key"
            }
            Self::StoredProgram => "a stored program has begun or ended it on one shard",
        }
    }

    /// Whether it matters only to a branch.
    pub fn spares_decider(self) -> bool {
        self == Self::TemporaryTables
    }

    pub fn counter(self) -> metrics::Counter {
        metrics::counter!("shardgate_commits_in_turn_total", "reason" => self.label())
    }
}
