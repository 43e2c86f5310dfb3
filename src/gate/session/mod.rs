//! The parts of one client's session. Each owns its state; [`Session`] only holds them together,
//! and lends them to a statement.

pub mod caller;
pub mod diagnostics;
mod facts;
pub mod options;
pub mod prepared;
pub mod request;
pub mod target;
pub mod trace;
pub mod vars;

use std::sync::Arc;
use std::time::Duration;

use self::caller::Caller;
use self::prepared::PreparedStatements;
use self::vars::SessionVars;
use super::client::Client;
use super::conns::ShardConns;
use super::exec::Executor;
use super::frontend::moving::Passes;
use super::query_rules::Enforced;
use super::txn::{Transaction, TxnDriver};
use crate::wire::status;

pub struct Session {
    pub caller: Caller,
    pub client: Client,
    pub vars: SessionVars,
    pub prepared: PreparedStatements,
    pub conns: ShardConns,
    pub txn: Transaction,
    pub passes: Passes,
    /// What a query rule gives the statement under way.
    pub rule_timeout: Option<(Duration, Arc<Enforced>)>,
    /// For how many statements the one under way stands in the count of keys; see [`super::sampling`].
    pub sample_weight: u64,
}

impl Session {
    /// What an operator gets to run a statement with.
    pub fn executor(&mut self) -> Executor<'_> {
        Executor::new(
            &self.caller,
            &mut self.client,
            &mut self.vars,
            &mut self.conns,
            &mut self.txn,
        )
    }

    /// What begins and ends transactions.
    pub fn driver(&mut self) -> TxnDriver<'_> {
        TxnDriver {
            txn: &mut self.txn,
            conns: &mut self.conns,
            client: &mut self.client,
            caller: &self.caller,
            diagnostics: &mut self.vars.diagnostics,
        }
    }

    /// The status bits that describe the session in an OK packet.
    pub fn status(&self) -> u16 {
        let flag = |set: bool, bit: u16| if set { bit } else { 0 };
        flag(self.txn.autocommit(), status::AUTOCOMMIT)
            | flag(self.txn.is_open(), status::IN_TRANSACTION)
            | flag(self.txn.is_read_only(), status::IN_READ_ONLY_TRANSACTION)
            | flag(!self.vars.dialect().backslash_escapes, status::NO_BACKSLASH_ESCAPES)
    }
}
