//! Tells from a server's counters of statements whether DDL has run that the gate has not followed.
//! It errs toward yes: the counters cover every database, and temporary tables too.
//! Reading a label that has a `?` makes such a table, so gates then keep each other sweeping.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;

use super::Directory;
use super::refresh::Reader;
use crate::backend::admin::Admin;

/// Every statement that may be DDL, by its connection and its text.
const RUNNING: &str = "SELECT id, CRC32(info) FROM information_schema.processlist WHERE id <> CONNECTION_ID() \
    AND (info LIKE '%alter%' OR info LIKE '%create%' OR info LIKE '%drop%' OR info LIKE '%rename%')";

/// What one connection has seen of its server's DDL.
#[derive(Debug, Default)]
pub(super) struct DdlCounters {
    /// How many statements the server had started at the last poll.
    started: Option<u64>,
    /// How many this connection has run. Reading labels makes temporary tables.
    in_session: u64,
    /// Those that were counted, but had not ended.
    running: BTreeSet<(u64, u32)>,
}

/// `scope` is `GLOBAL` or `SESSION`.
async fn count(admin: &mut Admin, scope: &str) -> Result<u64> {
    let sql = format!(
        "SHOW {scope} STATUS WHERE variable_name REGEXP '^Com_(alter|create|drop|rename)_'"
    );
    let counters: Vec<(String, u64)> = admin.rows(sql).await?;
    Ok(counters.iter().fold(0, |sum, (_, count)| sum.wrapping_add(*count)))
}

impl DdlCounters {
    /// Whether DDL has started or ended since the last poll, beside the `followed` statements.
    pub async fn poll(&mut self, admin: &mut Admin, followed: u64) -> Result<bool> {
        let started = count(admin, "GLOBAL").await?.wrapping_sub(self.in_session);
        let expected = self.started.replace(started).map(|before| before.wrapping_add(followed));
        let has_started = expected != Some(started);
        if !has_started && self.running.is_empty() {
            return Ok(false);
        }
        // A counter moves when its statement starts, and the schema only when that ends.
        let running: BTreeSet<(u64, u32)> = admin.rows(RUNNING).await?.into_iter().collect();
        if has_started {
            self.running = running;
            return Ok(true);
        }
        let before = self.running.len();
        self.running.retain(|statement| running.contains(statement));
        Ok(self.running.len() < before)
    }

    /// Leaves out the statements of this connection itself.
    pub async fn discount_session(&mut self, admin: &mut Admin) -> Result<()> {
        self.in_session = count(admin, "SESSION").await?;
        Ok(())
    }
}

/// Counts this gate's DDL that needs no sweep. Only a statement that has started and been followed
/// between two polls counts, so that the count never exceeds the server's and hides another.
#[derive(Debug, Default)]
pub(super) struct OwnDdl {
    polls: u64,
    is_polling: bool,
    followed: u64,
}

impl OwnDdl {
    /// Returns how many statements have been followed since the last poll.
    pub fn begin_poll(&mut self) -> u64 {
        self.polls += 1;
        self.is_polling = true;
        std::mem::take(&mut self.followed)
    }

    pub fn end_poll(&mut self) {
        self.is_polling = false;
    }
}

/// A `CREATE`, `ALTER`, `DROP` or `RENAME` that this gate is about to send.
pub struct PendingDdl {
    reader: Arc<Reader>,
    /// How many polls there have been, unless one is under way.
    polls: Option<u64>,
}

impl PendingDdl {
    /// It has run on every shard, and the view shows all that it has changed.
    pub fn set_followed(self) {
        let mut own = self.reader.own_ddl.lock();
        if self.polls == Some(own.polls) {
            own.followed += 1;
        }
    }
}

impl Directory {
    pub fn begin_ddl(&self, keyspace: &str) -> PendingDdl {
        let reader = self.reader(keyspace);
        let own = reader.own_ddl.lock();
        let polls = (!own.is_polling).then_some(own.polls);
        drop(own);
        PendingDdl { reader, polls }
    }
}
