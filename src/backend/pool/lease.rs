//! A pooled connection while a session has it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Pool;
use super::admission::{AccountId, Slot};
use crate::backend::connection::{Connection, Prepared};
use crate::backend::failure::Failure;
use crate::backend::statements::Arguments;
use crate::wire::error::Code;

/// Buffers up to this size stay with an idle connection.
const IDLE_BUFFER_BYTES: usize = 128 << 10;

/// The right to one of a pool's connections. Dropping it passes the right on.
#[derive(Debug)]
pub(super) struct Permit {
    pool: Arc<Pool>,
    account: AccountId,
    slot: Slot,
    parked: bool,
    /// What goes back among the idle connections in the same step.
    returned: Option<Box<Connection>>,
}

impl Permit {
    pub(super) fn new(pool: Arc<Pool>, account: AccountId, slot: Slot) -> Self {
        Self { pool, account, slot, parked: false, returned: None }
    }

    fn set_parked(&mut self, parked: bool) {
        match (std::mem::replace(&mut self.parked, parked), parked) {
            (false, true) => drop(self.pool.parked.fetch_add(1, Ordering::SeqCst)),
            (true, false) => drop(self.pool.parked.fetch_sub(1, Ordering::SeqCst)),
            _ => {}
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.set_parked(false);
        self.pool.take_back(self.account, self.slot, self.returned.take());
    }
}

/// A connection in use. Dropping it closes the connection, which MySQL answers with a rollback;
/// only [`Lease::release`] puts it back.
#[derive(Debug)]
pub struct Lease {
    pub(super) connection: Box<Connection>,
    pub(super) permit: Permit,
}

impl Lease {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.permit.pool
    }

    pub fn is_parked(&self) -> bool {
        self.permit.parked
    }

    /// A parked connection is kept only for a session's state, and does not hold up a drain.
    pub fn set_parked(&mut self, parked: bool) {
        self.permit.set_parked(parked);
    }

    /// Stops the connection from counting against its pool, since its session waits for another
    /// tablet. It stays so until it is released.
    pub fn lend_slot(&mut self) {
        let slot = std::mem::replace(&mut self.permit.slot, Slot::Lent);
        if slot != Slot::Lent {
            self.permit.pool.admit_after(|state| state.admission.handle_lend(slot));
        }
    }

    pub fn release(self) {
        let Self { mut connection, mut permit } = self;
        if connection.is_idle() && !connection.in_transaction() {
            connection.link.shrink(IDLE_BUFFER_BYTES);
            connection.link.interrupt.set_abort_on_stall(false);
            permit.returned = Some(connection);
        }
    }

    /// Prepares a statement, and keeps it for later use on this connection.
    pub async fn prepare_and_keep(
        &mut self,
        sql: &[u8],
        arguments: Option<Arguments<'_>>,
    ) -> Result<Prepared, Failure> {
        let prepared = self.prepare(sql).await?;
        let most = self.pool().statement_quota.each().unwrap_or(1);
        self.connection.keep_statement((sql, prepared.head.id), arguments, most);
        Ok(prepared)
    }

    /// Prepares a statement that the caller will close.
    pub async fn prepare(&mut self, sql: &[u8]) -> Result<Prepared, Failure> {
        if self.pool().statement_quota.each().is_none() {
            let limit = self.evaluate_number("@@GLOBAL.max_prepared_stmt_count").await?;
            self.pool().statement_quota.fit(limit.unwrap_or(0) as usize);
        }
        let mut evictions = 0;
        loop {
            match self.connection.prepare(sql).await {
                Err(failure) if self.evict_for(&failure, &mut evictions).await => {}
                outcome => return outcome,
            }
        }
    }

    /// Makes room if the server has refused a statement for `max_prepared_stmt_count`: first on this
    /// connection, then on the idle ones. True if it is worth preparing again. `evictions` counts
    /// the calls for one statement.
    pub async fn evict_for(&mut self, failure: &Failure, evictions: &mut u8) -> bool {
        const MAX_EVICTIONS: u8 = 8;
        if !failure.error.is(Code::TOO_MANY_STATEMENTS) || *evictions == MAX_EVICTIONS {
            return false;
        }
        *evictions += 1;
        let kept = self.connection.close_kept_statements();
        self.pool().statement_quota.halve(kept);
        if kept == 0 {
            self.pool().close_idle_statements().await;
            // Busy connections give up theirs when they next prepare one, or come back.
            tokio::time::sleep(std::time::Duration::from_millis(1 << *evictions)).await;
        }
        true
    }
}

impl Deref for Lease {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }
}
