//! A planned statement with everything that is fixed while it runs.

use std::sync::Arc;

use super::caller::Caller;
use super::facts::fact_edits;
use super::vars::SessionVars;
use crate::backend::access::Identity;
use crate::backend::settings::Settings;
use crate::catalog::{Keyspace, Serving, View};
use crate::health::shard::Shard;
use crate::routing::constraints::Crossing;
use crate::routing::model::Model;
use crate::routing::plan::{InsertId, Plan};
use crate::sql::body::has_plain_arguments;
use crate::sql::control::Verb;
use crate::sql::directives::Directives;
use crate::sql::expr::Constant;
use crate::sql::item::keep_name;
use crate::sql::metadata::compared_with_schema;
use crate::sql::mode::SqlMode;
use crate::sql::splice::{Edit, Outbound, Splice};
use crate::sql::text::Text;
use crate::sql::value::{Value, Variable};
use crate::topology::names::TabletType;
use crate::wire::error::{Code, ServerError};
use crate::wire::statement::Param;

/// What a statement's `?` stand for.
#[derive(Debug, Clone, Copy)]
pub enum Bindings<'a> {
    None,
    /// The binary protocol. `cursor` is the client's statement id if it wants one.
    Binary {
        params: &'a [Param<'a>],
        cursor: Option<u32>,
    },
    /// The user variables of `EXECUTE … USING`.
    Variables(&'a [String]),
}

impl Bindings<'_> {
    pub fn is_binary(self) -> bool {
        matches!(self, Self::Binary { .. })
    }
}

/// What a request has to do with the session's transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Membership {
    /// Its connections join the transaction, if there is one.
    Joins,
    /// It brings no connection into the transaction.
    Outside,
    /// The same, and it starts none on a connection even while autocommit is off.
    Autocommits,
}

/// What a request does with the lookups in its plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookups {
    Used,
    /// They are followed outside the transaction, and lock nothing.
    Explained,
    /// They have led nowhere.
    Skipped,
}

#[derive(Clone)]
pub struct Request<'a> {
    pub text: &'a Text<'a>,
    pub bindings: Bindings<'a>,
    pub plan: &'a Plan,
    pub view: &'a View,
    pub keyspace: &'a Keyspace,
    pub identity: Arc<Identity>,
    pub tablet_type: TabletType,
    /// The one shard that the session has named.
    pub targeted: Option<&'a Arc<Shard>>,
    /// The session's facts, spliced in where the statement asks for them.
    pub edits: Vec<Edit>,
    pub membership: Membership,
    pub lookups: Lookups,
    /// The directives of the client's own statement, also in a statement that is derived from it.
    pub directives: &'a Directives,
    /// Whether it writes rows that a gather has worked out.
    pub is_write_back: bool,
    /// Whether MySQL would take its rows as several, since they are a part of a larger statement's.
    pub has_many_rows: bool,
    /// Whether it is the keeper's, which sees to its keys.
    pub is_kept: bool,
    /// Whether it is half of a row's move to another shard.
    pub moves_row: bool,
    /// Whether it must not see the session's temporary tables, as a view does not.
    pub bypasses_temporary: bool,
    /// Whether its hints and server values have been fixed, for all its parts alike.
    pub has_context: bool,
    /// The variables that are fixed for this statement and for all that are derived from it.
    pub fixed: Vec<(String, String)>,
    /// `None` when they are the session's.
    pub own_settings: Option<Settings>,
}

impl<'a> Request<'a> {
    pub fn new(
        (caller, vars): (&Caller, &SessionVars),
        text: &'a Text<'a>,
        bindings: Bindings<'a>,
        plan: &'a Plan,
        view: &'a View,
    ) -> Result<Self, ServerError> {
        let target = &vars.target;
        let keyspace = match plan.keyspace.as_ref().and_then(|name| view.keyspaces.get(name)) {
            Some(keyspace) => keyspace,
            None => {
                let selected = target.database.as_deref();
                selected.and_then(|name| view.why_missing(name)).map_or(Ok(()), Err)?;
                caller.default_keyspace(view, target.tablet_type)?
            }
        };
        let identity = caller.identity(keyspace)?;
        let targeted = match &target.shard {
            Some(name) if target.database.as_deref() == Some(&keyspace.name) => {
                let gone = "the selected shard no longer exists; USE the keyspace again";
                Some(keyspace.shards.get(name).ok_or_else(|| Code::UNKNOWN_DATABASE.with(gone))?)
            }
            _ => None,
        };
        let has_facts = !plan.scan.facts.is_empty();
        let mut request = Self {
            text,
            bindings,
            plan,
            view,
            keyspace,
            identity,
            tablet_type: target.tablet_type,
            targeted,
            edits: if has_facts {
                fact_edits((caller, vars), keyspace, text, plan)
            } else {
                Vec::new()
            },
            membership: if plan.uses_tables { Membership::Joins } else { Membership::Outside },
            lookups: Lookups::Used,
            directives: &plan.directives,
            is_write_back: false,
            has_many_rows: false,
            is_kept: false,
            moves_row: false,
            bypasses_temporary: false,
            has_context: false,
            fixed: Vec::new(),
            own_settings: vars.settings_in(keyspace),
        };
        // A keyspace's named locks all live on one primary.
        if plan.scan.effects.locks && !plan.uses_tables {
            request.tablet_type = TabletType::Primary;
            request.targeted = None;
        }
        if plan.reads_metadata && caller.account.backend.is_none() {
            request.follow_schema_name(caller, vars);
        }
        // A backend account of the client's own may have more rights than the client.
        if caller.account.backend.is_some()
            && !plan.reads_only
            && !plan.spans_keyspaces()
            && (plan.verb != Verb::Query || plan.uses_tables)
        {
            caller.require_write(&keyspace.name)?;
        }
        Ok(request)
    }

    /// A server knows only its own keyspaces, so a question about another one goes there.
    fn follow_schema_name(&mut self, caller: &Caller, vars: &SessionVars) {
        let view = self.view;
        let keyspace = |constant| match self.value(constant, vars) {
            Value::Text(name, _) => view.keyspaces.get(str::from_utf8(&name).ok()?),
            _ => None,
        };
        let named = compared_with_schema(self.text).find_map(keyspace);
        if let Some(named) = named.filter(|named| named.name != self.keyspace.name)
            && let Ok(identity) = caller.identity(named)
        {
            self.identity = identity;
            self.keyspace = named;
            self.targeted = None;
        }
    }

    pub fn serving(&self) -> &'a Serving {
        self.keyspace.serving(self.tablet_type)
    }

    pub fn model(&self) -> Option<&'a Model> {
        self.view.catalog.get(&self.keyspace.name)
    }

    /// The system variables under which it runs.
    pub fn settings<'s>(&'s self, vars: &'s SessionVars) -> &'s Settings {
        self.own_settings.as_ref().unwrap_or(vars.settings())
    }

    /// Sets a variable for this statement alone, and for all that are derived from it.
    pub fn fix(&mut self, vars: &SessionVars, name: &str, value: &str) {
        self.own_settings = Some(self.settings(vars).with([(name, Some(value))]));
        self.fixed.push((name.into(), value.into()));
    }

    /// Puts it under the context of the statement that it is derived from.
    pub fn inherit(&mut self, vars: &SessionVars, parent: &Request<'a>) {
        self.directives = parent.directives;
        self.bypasses_temporary = parent.bypasses_temporary;
        self.lookups = parent.lookups;
        self.is_kept = parent.is_kept;
        self.moves_row = parent.moves_row;
        for (name, value) in &parent.fixed {
            self.fix(vars, name, value);
        }
    }

    /// Undoes [`Self::fix`], or the session's own setting, where that would do harm.
    pub fn unset(&mut self, vars: &SessionVars, name: &str) {
        if self.settings(vars).get(name).is_some() {
            self.own_settings = Some(self.settings(vars).with([(name, None)]));
        }
    }

    pub fn sql_mode<'s>(&'s self, vars: &'s SessionVars) -> SqlMode<'s> {
        SqlMode(self.settings(vars).get("sql_mode").unwrap_or_default())
    }

    pub fn checks_foreign_keys(&self, vars: &SessionVars) -> bool {
        !matches!(self.settings(vars).get("foreign_key_checks"), Some("OFF" | "0"))
    }

    /// Whether a hint that is yet to be read sets `foreign_key_checks`.
    pub fn hints_foreign_keys(&self) -> bool {
        !self.has_context
            && self.plan.scan.set_vars.names.iter().any(|name| name == "foreign_key_checks")
    }

    /// Whether the gate must enforce keys for it, or may have to.
    pub fn needs_keeper(&self, vars: &SessionVars) -> bool {
        let Crossing { unique, foreign, .. } = self.plan.crossing;
        !self.is_kept
            && (unique
                || (foreign && (self.checks_foreign_keys(vars) || self.hints_foreign_keys())))
    }

    /// A numeric system variable, if the session or the statement has set it.
    pub fn number(&self, vars: &SessionVars, name: &str) -> Option<u64> {
        self.settings(vars).get(name)?.parse().ok()
    }

    /// Adds values to be spliced in. The entries of select lists that have them keep their names.
    pub fn add_edits(&mut self, values: Vec<Edit>) {
        let names = self.plan.unnamed_items.iter().map(|item| keep_name(self.text, item));
        self.edits = Edit::settle(self.edits.drain(..).chain(values).chain(names).collect());
    }

    pub fn with_membership(&self, membership: Membership) -> Self {
        Self { membership, ..self.clone() }
    }

    /// Its isolation level, unless `SET TRANSACTION` has chosen another.
    pub fn isolation<'s>(&'s self, vars: &'s SessionVars) -> Option<&'s str> {
        let default =
            || self.keyspace.defaults.as_ref().map(|defaults| defaults.isolation.as_str());
        self.settings(vars).get("transaction_isolation").or_else(default)
    }

    /// Whether that level locks no gaps.
    pub fn reads_committed(&self, vars: &SessionVars) -> bool {
        matches!(self.isolation(vars), Some("READ-COMMITTED" | "READ-UNCOMMITTED"))
    }

    /// Whether its transactions are read-only unless they say otherwise.
    pub fn is_read_only(&self, vars: &SessionVars) -> bool {
        self.settings(vars).get("transaction_read_only") == Some("ON")
    }

    pub fn splice(&self) -> Splice<'_> {
        Splice::new(self.text, &self.plan.scan.placeholders, &self.edits)
    }

    /// The statement as a shard gets it: the client's own bytes unless something is spliced in.
    pub fn whole(&self) -> Outbound<'a> {
        if self.edits.is_empty() {
            return self.text.sql().into();
        }
        let mut splice = self.splice();
        splice.copy_from(0);
        splice.finish()
    }

    pub fn value<'v>(&self, constant: Constant, vars: &'v SessionVars) -> Value<'v>
    where
        'a: 'v,
    {
        let variable = |name: &str| vars.user_variable(name).map_or(Value::Null, Variable::value);
        let effects = &self.plan.scan.effects;
        match constant {
            Constant::Placeholder(at) => {
                match (self.bindings, self.plan.scan.placeholders.binary_search(&at)) {
                    (Bindings::Binary { params, .. }, Ok(number)) => {
                        params.get(number).map(Value::bound)
                    }
                    (Bindings::Variables(names), Ok(number)) => {
                        names.get(number).map(|name| variable(name))
                    }
                    _ => None,
                }
            }
            // What the statement itself assigns can change from row to row.
            Constant::Variable(_) => constant
                .variable(self.text)
                .filter(|name| !effects.assigns.contains(name) || self.is_plain_call())
                .map(|name| variable(&name)),
            Constant::LastInsertId => {
                (!effects.sets_insert_id).then_some(Value::Integer(vars.insert_id.into()))
            }
            written => Some(Value::written(self.text, written)),
        }
        .unwrap_or(Value::Unknown)
    }

    /// Whether it is a CALL whose arguments assign nothing, so that they are read before any is set.
    fn is_plain_call(&self) -> bool {
        self.plan.verb == Verb::Call && has_plain_arguments(self.text)
    }

    /// The user variables that it can read.
    pub fn variables(&self) -> impl Iterator<Item = &'a String> + use<'a> {
        let bound = if let Bindings::Variables(names) = self.bindings { names } else { &[] };
        self.plan.scan.effects.variables.iter().chain(bound)
    }

    /// How `LAST_INSERT_ID()` is learnt after this statement, with these values.
    pub fn insert_id(&self, vars: &SessionVars) -> InsertId {
        let is_given = |constant: &Constant| match self.value(*constant, vars) {
            Value::Null => Some(false),
            Value::Integer(id) if id != 0 => Some(true),
            _ => None,
        };
        match &self.plan.insert_id {
            _ if self.plan.scan.effects.sets_insert_id => InsertId::Ask,
            InsertId::ByValues(values) if values.iter().all(|id| is_given(id) == Some(true)) => {
                InsertId::Unchanged
            }
            InsertId::ByValues(values) if values.iter().all(|id| is_given(id) == Some(false)) => {
                InsertId::FromReply
            }
            InsertId::ByValues(_) => InsertId::Ask,
            plain => plain.clone(),
        }
    }
}
