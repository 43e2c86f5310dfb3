//! The accounts with which clients log in to the gate. MySQL knows nothing of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backend::access::{Credentials, Permission};
use crate::sql::options::TransactionMode;
use crate::wire::error::{Code, ServerError};

#[derive(Debug, Clone)]
pub struct Account {
    pub credentials: Credentials,
    /// By keyspace; `*` stands for all that are not named.
    pub keyspaces: BTreeMap<String, Permission>,
    /// The MySQL account for its statements, in place of the keyspace's own.
    pub backend: Option<Credentials>,
    /// What the session variables of these four names start as.
    pub read_your_writes: bool,
    pub transaction_mode: TransactionMode,
    pub consistent_reads: bool,
    pub ddl_strategy: Arc<str>,
    pub max_connections: Option<usize>,
}

impl Account {
    pub fn has_rights_of(&self, other: &Self) -> bool {
        (&self.credentials, &self.keyspaces, &self.backend)
            == (&other.credentials, &other.keyspaces, &other.backend)
    }

    pub fn permission(&self, keyspace: &str) -> Option<Permission> {
        self.keyspaces.get(keyspace).or_else(|| self.keyspaces.get("*")).copied()
    }

    pub fn require(&self, keyspace: &str) -> Result<Permission, ServerError> {
        let user = &self.credentials.user;
        let denied = || {
            Code::DATABASE_DENIED
                .with(format!("Access denied for user '{user}'@'%' to database '{keyspace}'"))
        };
        self.permission(keyspace).ok_or_else(denied)
    }
}
