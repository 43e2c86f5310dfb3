//! A planned statement with everything that is fixed while it runs.

use std::sync::Arc;

use super::Session;
use super::state::State;
use crate::backend::access::Identity;
use crate::backend::settings::Settings;
use crate::catalog::{Keyspace, Serving, View};
use crate::health::shard::Shard;
use crate::routing::model::Model;
use crate::routing::plan::Plan;
use crate::sql::directives::Directives;
use crate::sql::effects::SessionFact;
use crate::sql::expr::Constant;
use crate::sql::item::keep_name;
use crate::sql::quote;
use crate::sql::splice::{Edit, Outbound, Splice};
use crate::sql::text::Text;
use crate::sql::value::{Value, Variable};
use crate::topology::names::TabletType;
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

#[derive(Clone)]
pub struct Request<'a> {
    pub text: &'a Text<'a>,
    pub bindings: Bindings<'a>,
    pub plan: &'a Plan,
    pub view: &'a View,
    pub keyspace: &'a Keyspace,
    pub identity: Arc<Identity>,
    pub kind: TabletType,
    /// The one shard that the session has named.
    pub targeted: Option<&'a Arc<Shard>>,
    /// The session's facts, spliced in where the statement asks for them.
    pub edits: Vec<Edit>,
    /// Settings for this statement alone.
    pub settings: Option<Settings>,
    /// Whether it is part of the session's transaction, if there is one.
    pub transactional: bool,
    /// Those of the client's own statement.
    pub directives: &'a Directives,
    /// Whether it writes rows that a gather has worked out.
    pub written_back: bool,
}

impl<'a> Request<'a> {
    pub fn serving(&self) -> &'a Serving {
        self.keyspace.serving(self.kind)
    }

    pub fn model(&self) -> Option<&'a Model> {
        self.view.catalog.get(&self.keyspace.name)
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
        splice.copy(0..self.text.len());
        splice.finish()
    }

    pub fn value<'v>(&self, constant: Constant, state: &'v State) -> Value<'v>
    where
        'a: 'v,
    {
        let variable = |name: &str| state.variables.get(name).map_or(Value::Null, Variable::value);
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
            Constant::Variable(at) => self
                .text
                .variable(at)
                .filter(|name| !effects.assigns.contains(name))
                .map(|name| variable(&name)),
            Constant::LastInsertId => {
                (!effects.sets_insert_id).then_some(Value::Integer(state.insert_id.into()))
            }
            written => Some(Value::written(self.text, written)),
        }
        .unwrap_or(Value::Unknown)
    }

    /// The user variables that it can read.
    pub fn variables(&self) -> impl Iterator<Item = &'a String> + use<'a> {
        let bound = if let Bindings::Variables(names) = self.bindings { names } else { &[] };
        self.plan.scan.effects.variables.iter().chain(bound)
    }
}

impl Session {
    /// The values that a backend would get wrong, since it does not know the client.
    pub(super) fn fact_edits(&self, text: &Text<'_>, plan: &Plan) -> Vec<Edit> {
        let (diagnostics, user) = (&self.state.diagnostics, &self.account.credentials.user);
        let unsigned = |number: u64| format!("CAST({number} AS UNSIGNED)");
        let name = |name: &str| quote::bytes("utf8mb4", name.as_bytes());
        let sql = |fact| match fact {
            SessionFact::ConnectionId => unsigned(self.registered.handle.id.into()),
            SessionFact::RowCount => format!("CAST({} AS SIGNED)", diagnostics.row_count),
            // The call stays, for the warning that MySQL gives about it.
            SessionFact::FoundRows => format!("IF(1, {}, FOUND_ROWS())", diagnostics.found_rows),
            SessionFact::WarningCount => unsigned(diagnostics.count),
            SessionFact::ErrorCount => unsigned(diagnostics.errors()),
            SessionFact::Option(option) => unsigned(self.option(option)),
            SessionFact::User => name(&format!("{user}@{}", self.registered.handle.peer.ip())),
            SessionFact::CurrentUser => name(&format!("{user}@%")),
            SessionFact::Database => {
                self.target.database.as_deref().map_or("CAST(NULL AS CHAR(64))".into(), name)
            }
        };
        let values = plan
            .scan
            .facts
            .iter()
            .map(|(span, fact)| Edit { span: span.clone(), sql: sql(*fact).into() });
        let aliases = plan.unnamed_items.iter().map(|item| keep_name(text, item));
        let mut edits: Vec<Edit> = values.chain(aliases).collect();
        edits.sort_by_key(|edit| (edit.span.start, edit.span.end));
        edits
    }
}
