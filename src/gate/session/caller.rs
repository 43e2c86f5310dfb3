//! Who a session's client is, and whose rights its statements run with on MySQL.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::request::Request;
use crate::backend::access::{Identity, Permission};
use crate::backend::pool::AccountId;
use crate::catalog::{Keyspace, View};
use crate::gate::Gate;
use crate::gate::accounts::Account;
use crate::gate::handle::ClientHandle;
use crate::topology::names::TabletType;
use crate::wire::error::{Code, ServerError};

pub struct Caller {
    pub gate: Arc<Gate>,
    pub handle: Arc<ClientHandle>,
    pub account: Arc<Account>,
    pub account_id: AccountId,
    /// Whether affected rows count those found rather than those changed.
    found_rows: bool,
}

impl Caller {
    pub fn new(
        gate: Arc<Gate>,
        handle: Arc<ClientHandle>,
        account: Arc<Account>,
        found_rows: bool,
    ) -> Self {
        let mut hasher = DefaultHasher::new();
        account.credentials.user.hash(&mut hasher);
        Self { gate, handle, account, account_id: hasher.finish(), found_rows }
    }

    /// The same client after `COM_CHANGE_USER`.
    pub fn with_account(&self, account: Arc<Account>) -> Self {
        Self::new(self.gate.clone(), self.handle.clone(), account, self.found_rows)
    }

    pub fn user(&self) -> &str {
        &self.account.credentials.user
    }

    /// How the caller's connections to a keyspace log in.
    pub fn identity(&self, keyspace: &Keyspace) -> Result<Arc<Identity>, ServerError> {
        let permission = self.account.require(&keyspace.owner)?;
        Ok(match &self.account.backend {
            None => keyspace.identity(permission, self.found_rows).clone(),
            Some(own) => Arc::new(Identity {
                credentials: own.clone(),
                database: keyspace.name.to_string(),
                found_rows: self.found_rows,
            }),
        })
    }

    /// A read that falls back to the primary must not be able to write there.
    pub fn reading_identity<'a>(&self, request: &'a Request<'_>) -> &'a Arc<Identity> {
        match self.account.backend {
            Some(_) => &request.identity,
            None => request.keyspace.identity(Permission::ReadOnly, self.found_rows),
        }
    }

    pub fn require_write(&self, keyspace: &str) -> Result<(), ServerError> {
        match self.account.require(keyspace)? {
            Permission::ReadWrite => Ok(()),
            Permission::ReadOnly => Err(Code::COMMAND_DENIED.with(format!(
                "command denied to user '{}'@'%': it may only read '{keyspace}'",
                self.user()
            ))),
        }
    }

    /// The keyspaces that the caller may use.
    pub fn keyspaces<'a, 'v>(
        &'a self,
        view: &'v View,
    ) -> impl Iterator<Item = &'v Keyspace> + Clone + use<'a, 'v> {
        view.keyspaces
            .values()
            .filter(|own| !own.is_standby() && self.account.permission(&own.name).is_some())
    }

    /// Where a statement runs that names no table when no keyspace is selected.
    pub fn default_keyspace<'a>(
        &self,
        view: &'a View,
        tablet_type: TabletType,
    ) -> Result<&'a Keyspace, ServerError> {
        let is_up = |keyspace: &&Keyspace| {
            keyspace.shards.values().any(|shard| shard.pick(tablet_type, 0, &[]).is_some())
        };
        let none = || Code::NO_DATABASE.with("there is no keyspace that this account may use");
        self.keyspaces(view).find(is_up).or_else(|| self.keyspaces(view).next()).ok_or_else(none)
    }
}
