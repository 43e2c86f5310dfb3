//! The accounts with which the gate logs in to MySQL.

use std::fmt;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::net::tls::ClientTls;

/// A password or a token. It never shows in logs.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    pub user: String,
    pub password: Secret,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Permission {
    ReadOnly,
    ReadWrite,
}

impl Permission {
    /// What its account may do in a keyspace's database.
    pub fn privileges(self) -> &'static str {
        match self {
            Self::ReadWrite => {
                "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, REFERENCES, INDEX, ALTER, CREATE TEMPORARY TABLES, \
                 LOCK TABLES, EXECUTE, CREATE VIEW, SHOW VIEW, CREATE ROUTINE, ALTER ROUTINE, EVENT, TRIGGER"
            }
            // Without EXECUTE, since a routine runs with its definer's rights and could write. A gather
            // needs temporary tables.
            Self::ReadOnly => "SELECT, SHOW VIEW, CREATE TEMPORARY TABLES",
        }
    }
}

/// What is fixed when a pooled connection logs in. Only equal identities share connections.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Identity {
    pub credentials: Credentials,
    pub database: String,
    /// Whether affected rows count those found rather than those changed.
    pub found_rows: bool,
}

#[derive(Clone)]
pub struct BackendSettings {
    pub admin: Credentials,
    pub replication: Credentials,
    /// The passwords of the keyspaces' accounts derive from it.
    pub keyspace_secret: Secret,
    pub tls: Option<ClientTls>,
    pub connect_timeout: Duration,
    pub pool_size: usize,
    pub pool_timeout: Duration,
}

impl BackendSettings {
    /// The account that has `permission` on one keyspace's database and on nothing else.
    pub fn keyspace_account(&self, keyspace: &str, permission: Permission) -> Credentials {
        let digest = |text: String, bytes| hex::encode(Sha256::digest(text).split_at(bytes).0);
        let suffix = if permission == Permission::ReadWrite { "rw" } else { "ro" };
        // MySQL's user names have at most 32 characters.
        let user = match keyspace.get(..17).filter(|_| keyspace.len() > 26) {
            Some(head) => format!("sg_{head}_{}_{suffix}", digest(keyspace.into(), 4)),
            None => format!("sg_{keyspace}_{suffix}"),
        };
        // The prefix satisfies validate_password.
        let password = format!("Sg-1{}", digest(format!("{user}\0{}", self.keyspace_secret.0), 14));
        Credentials { user, password: Secret(password) }
    }
}
