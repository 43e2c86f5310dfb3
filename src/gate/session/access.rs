//! Whose rights a statement runs with, and in which keyspace.

use std::sync::Arc;

use super::Session;
use super::request::{Bindings, Request};
use crate::backend::access::{Identity, Permission};
use crate::catalog::{Keyspace, View};
use crate::routing::plan::Plan;
use crate::sql::control::Verb;
use crate::sql::expr::Constant;
use crate::sql::lexer::Kind;
use crate::sql::text::Text;
use crate::sql::value::Value;
use crate::topology::names::TabletType;
use crate::wire::capability::FOUND_ROWS;
use crate::wire::error::{Code, ServerError};

impl Session {
    pub(super) fn request<'a>(
        &self,
        text: &'a Text<'a>,
        bindings: Bindings<'a>,
        plan: &'a Plan,
        view: &'a View,
    ) -> Result<Request<'a>, ServerError> {
        let keyspace = match plan.keyspace.as_ref().and_then(|name| view.keyspaces.get(name)) {
            Some(keyspace) => keyspace,
            None => self.default_keyspace(view)?,
        };
        let permission = self.account.require(&keyspace.name)?;
        let identity = self.identity(keyspace, permission);
        let named = self
            .target
            .shard
            .as_ref()
            .filter(|_| self.target.database.as_deref() == Some(&keyspace.name));
        let gone = || {
            Code::UNKNOWN_DATABASE
                .with("the selected shard no longer exists; USE the keyspace again")
        };
        let mut request = Request {
            text,
            bindings,
            plan,
            view,
            keyspace,
            identity,
            kind: self.target.kind,
            targeted: named.map(|name| keyspace.shards.get(name).ok_or_else(gone)).transpose()?,
            edits: if plan.scan.facts.is_empty() {
                Vec::new()
            } else {
                self.fact_edits(text, plan)
            },
            settings: self.state.settings_in(keyspace),
            transactional: plan.uses_tables,
            directives: &plan.directives,
            written_back: false,
        };
        if plan.scan.effects.locks && !plan.uses_tables {
            (request.kind, request.targeted) = (TabletType::Primary, None);
        }
        if request.kind != TabletType::Primary && self.needs_primary(&request) {
            request.kind = TabletType::Primary;
            request.identity = self.reading_identity(&request).clone();
        }
        if plan.reads_metadata && self.account.backend.is_none() {
            self.follow_schema_name(&mut request);
        }
        // A backend account of the client's own may have more rights than the client.
        if self.account.backend.is_some()
            && !plan.reads_only
            && !plan.spans_keyspaces
            && (plan.verb != Verb::Query || plan.uses_tables)
        {
            self.require_write(&request)?;
        }
        Ok(request)
    }

    pub(super) fn identity(&self, keyspace: &Keyspace, permission: Permission) -> Arc<Identity> {
        let found_rows = self.client.has(FOUND_ROWS);
        match &self.account.backend {
            None => keyspace.identity(permission, found_rows).clone(),
            Some(own) => Arc::new(Identity {
                credentials: own.clone(),
                database: keyspace.name.to_string(),
                found_rows,
            }),
        }
    }

    pub(super) fn require_write(&self, request: &Request<'_>) -> Result<(), ServerError> {
        self.require_write_to(&request.keyspace.name)
    }

    pub(super) fn require_write_to(&self, keyspace: &str) -> Result<(), ServerError> {
        let user = &self.account.credentials.user;
        match self.account.require(keyspace)? {
            Permission::ReadWrite => Ok(()),
            Permission::ReadOnly => Err(Code::COMMAND_DENIED.with(format!(
                "command denied to user '{user}'@'%': it may only read '{keyspace}'"
            ))),
        }
    }

    /// Where a statement runs that names no table when no keyspace is selected.
    fn default_keyspace<'a>(&self, view: &'a View) -> Result<&'a Keyspace, ServerError> {
        let mut allowed = view
            .keyspaces
            .values()
            .filter(|keyspace| self.account.permission(&keyspace.name).is_some());
        let is_up = |keyspace: &&Keyspace| {
            keyspace.shards.values().any(|shard| shard.pick(self.target.kind, 0, &[]).is_some())
        };
        let none = || Code::NO_DATABASE.with("there is no keyspace that this account may use");
        allowed.clone().find(is_up).or_else(|| allowed.next()).ok_or_else(none)
    }

    /// A server knows only its own keyspaces, so a question about another one goes there.
    fn follow_schema_name(&self, request: &mut Request<'_>) {
        let constant = |at| match request.text.kind(at)? {
            Kind::String => Some(Constant::Literal(at)),
            Kind::Placeholder => Some(Constant::Placeholder(at)),
            _ => None,
        };
        let keyspace = |at| match request.value(constant(at)?, &self.state) {
            Value::Text(name, _) => request.view.keyspaces.get(str::from_utf8(&name).ok()?),
            _ => None,
        };
        let compared_with_schema = |&at: &usize| {
            let column = (at.saturating_sub(4)..at).rev().find_map(|at| {
                request.text.name(at).filter(|_| !request.text.is_any(at, &["IN", "LIKE"]))
            });
            column.is_some_and(|column| column.to_lowercase().contains("schema"))
        };
        if let Some(named) = (0..request.text.len()).filter(compared_with_schema).find_map(keyspace)
            && let Some(permission) =
                self.account.permission(&named.name).filter(|_| named.name != request.keyspace.name)
        {
            request.identity = named.identity(permission, request.identity.found_rows).clone();
            (request.keyspace, request.targeted) = (named, None);
        }
    }
}
