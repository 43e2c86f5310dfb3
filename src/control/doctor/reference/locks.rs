//! Reads two copies of a reference table at a moment when no write through a gate is half done.
//!
//! A gate writes the first shard before the others, and commits only after it has written them all.
//! So a locking read of the first shard keeps later writes out, and a locking read of another shard
//! after it waits for an earlier write that has yet to commit there.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::backend::pool::Pool;
use crate::health::shard::Shard;
use crate::routing::range::ShardName;
use crate::vstream::source::Source;
use crate::vstream::source::is_lock_conflict;
use crate::workflow::WorkflowContext;

/// REPEATABLE READ locks the gap of an absent row too. If this gate freezes, `wait_timeout` ends the
/// connection, and its locks with it.
const SETTINGS: &str = "SET transaction_isolation = 'REPEATABLE-READ', autocommit = OFF, \
    completion_type = NO_CHAIN, innodb_lock_wait_timeout = 1, lock_wait_timeout = 1, wait_timeout = 10, \
    foreign_key_checks = ON, unique_checks = ON, sql_safe_updates = OFF";
/// How often a transaction is tried while others hold the locks that it needs.
const ATTEMPTS: usize = 3;

/// A shard, and the tablet that was its primary when the comparison began.
pub struct Primary {
    shard: Arc<Shard>,
    pool: Arc<Pool>,
}

pub struct Primaries<'a> {
    pub context: &'a WorkflowContext,
    pub first: Primary,
    pub other: Primary,
}

impl Primary {
    fn find(context: &WorkflowContext, name: &ShardName) -> Result<Self> {
        let shard = context.shard(name)?;
        let pool = shard.require_primary()?;
        Ok(Self { shard, pool })
    }

    pub async fn connect(&self, context: &WorkflowContext) -> Result<Source> {
        Source::connect(&context.engine, &self.pool).await
    }

    fn check_in_office(&self) -> Result<()> {
        let stays = self.shard.primary().is_some_and(|now| Arc::ptr_eq(&now, &self.pool));
        ensure!(
            stays && self.shard.serves(),
            "{} no longer takes the writes of {}",
            self.pool.alias,
            self.shard.id
        );
        Ok(())
    }
}

impl<'a> Primaries<'a> {
    pub fn find(
        context: &'a WorkflowContext,
        first: &ShardName,
        other: &ShardName,
    ) -> Result<Self> {
        Ok(Self {
            context,
            first: Primary::find(context, first)?,
            other: Primary::find(context, other)?,
        })
    }
}

/// A transaction on each of the two primaries. Locks must be taken on `first` before `other`.
pub struct Transactions<'a> {
    primaries: &'a Primaries<'a>,
    pub first: Source,
    pub other: Source,
    conflicts: usize,
}

impl<'a> Transactions<'a> {
    pub async fn open(primaries: &'a Primaries<'a>) -> Result<Self> {
        let mut first = primaries.first.connect(primaries.context).await?;
        let mut other = primaries.other.connect(primaries.context).await?;
        first.query(SETTINGS).await?;
        other.query(SETTINGS).await?;
        Ok(Self { primaries, first, other, conflicts: 0 })
    }

    /// Fails unless the locks on the first shard have kept writers out until now: their connection
    /// is alive, and writes have not moved to another server.
    pub async fn confirm_locks(&mut self) -> Result<()> {
        let [read_only] = self.first.row("SELECT @@global.read_only").await?;
        ensure!(read_only == "0", "{} takes no writes now", self.first.pool.alias);
        self.primaries.first.check_in_office()?;
        self.primaries.other.check_in_office()
    }

    /// Ends an attempt, and undoes what it has not committed. `None` asks for another attempt.
    pub async fn end<T>(&mut self, attempt: Result<T>) -> Result<Option<T>> {
        let outcome = match attempt {
            Ok(outcome) => Some(outcome),
            Err(error) if is_lock_conflict(&error) && self.conflicts + 1 < ATTEMPTS => None,
            Err(error) => return Err(error),
        };
        self.conflicts = if outcome.is_some() { 0 } else { self.conflicts + 1 };
        self.other.query("ROLLBACK").await?;
        self.first.query("ROLLBACK").await?;
        Ok(outcome)
    }
}
