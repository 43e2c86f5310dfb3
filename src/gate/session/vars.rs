//! All that one MySQL would remember about a connection, apart from its transaction. The gate
//! remembers it instead, and gives each backend connection the part that a statement needs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::diagnostics::Diagnostics;
use super::options::Options;
use super::target::Target;
use crate::backend::failure::{Failure, FailureKind};
use crate::backend::settings::Settings;
use crate::catalog::schema::ServerDefaults;
use crate::catalog::{Keyspace, View};
use crate::routing::key::Charsets;
use crate::routing::planner::{Context, Temporary};
use crate::sql::charset::of_collation;
use crate::sql::charset::{Charset, collation_by_id, holds_ascii};
use crate::sql::lexer::Dialect;
use crate::sql::mode::SqlMode;
use crate::sql::value::Variable;
use crate::wire::error::{Code, ServerError};
use crate::wire::ok::Tracked;

const MAX_SESSION_VARIABLE_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct SessionVars {
    /// Marks what this session leaves on a backend connection.
    pub token: u64,
    pub target: Target,
    pub options: Options,
    /// What `SET … = DEFAULT` gives for each of the options.
    pub default_options: Options,
    /// What `LAST_INSERT_ID()` gives.
    pub insert_id: u64,
    pub diagnostics: Diagnostics,
    pub temporary: Vec<Temporary>,
    /// What has changed since the client was last told.
    pub changes: Tracked,
    settings: Settings,
    /// These follow from `settings`.
    dialect: Dialect,
    auto_is_null: bool,
    client_charset: String,
    connection_charset: String,
    sql_mode_source: SqlModeSource,
    ignore_space: bool,
    user_variables: BTreeMap<String, Variable>,
    user_variable_bytes: usize,
}

/// Where the `sql_mode` in a session's settings is from.
#[derive(Debug, Default, PartialEq, Eq)]
enum SqlModeSource {
    /// It is a guess, since no keyspace is selected.
    #[default]
    AnyKeyspace,
    Keyspace(Arc<str>),
    /// The client has set it, so it holds in every keyspace.
    Client,
}

impl SessionVars {
    /// `collation` and `ignore_space` are from the client's login.
    pub fn new(
        defaults: &ServerDefaults,
        options: Options,
        collation: u16,
        ignore_space: bool,
    ) -> Result<Self, ServerError> {
        static LAST_TOKEN: AtomicU64 = AtomicU64::new(0);
        let fallback = || ("utf8mb4".into(), "utf8mb4_0900_ai_ci".into());
        let (charset, collation) = collation_by_id(collation).unwrap_or_else(fallback);
        if !holds_ascii(&charset) && charset != "swe7" {
            return Err(
                Code::BAD_HANDSHAKE.with(format!("{charset} cannot be a client's character set"))
            );
        }
        let mut vars = Self {
            token: LAST_TOKEN.fetch_add(1, Ordering::Relaxed) + 1,
            dialect: defaults.dialect(),
            default_options: options.clone(),
            options,
            ignore_space,
            ..Self::default()
        };
        // These are always explicit, so that the lexer and every shard read a statement alike.
        let explicit = [
            ("sql_mode", &vars.default_sql_mode(defaults)),
            ("character_set_client", &charset),
            ("character_set_results", &charset),
            ("collation_connection", &collation),
        ];
        vars.change_settings(explicit.map(|(name, value)| (name, Some(value.as_str()))));
        Ok(vars)
    }

    fn default_sql_mode(&self, defaults: &ServerDefaults) -> String {
        let extra = self.ignore_space.then_some("IGNORE_SPACE");
        let modes: Vec<&str> =
            extra.into_iter().chain(defaults.sql_mode.split_terminator(',')).collect();
        modes.join(",")
    }

    /// Makes this the target. Unless the client has set `sql_mode`, that of its keyspace applies.
    pub fn select(&mut self, target: Target, view: &View) {
        let keyspace = target.database.as_deref().and_then(|name| view.keyspaces.get(name));
        if let Some(Keyspace { name, defaults: Some(defaults), .. }) = keyspace
            && self.sql_mode_source != SqlModeSource::Client
        {
            self.sql_mode_source = SqlModeSource::Keyspace(name.clone());
            let mode = self.default_sql_mode(defaults);
            if self.settings.get("sql_mode") != Some(&mode) {
                self.change_settings([("sql_mode", Some(mode.as_str()))]);
            }
        }
        self.target = target;
    }

    /// The settings for a statement in this keyspace, if they are not the session's. The modes by
    /// which text is read stay the session's, since the statement has been lexed by those.
    pub fn settings_in(&self, keyspace: &Keyspace) -> Option<Settings> {
        match &self.sql_mode_source {
            SqlModeSource::Client => return None,
            SqlModeSource::Keyspace(name) if *name == keyspace.name => return None,
            _ => {}
        }
        let own = self.settings.get("sql_mode").unwrap_or_default();
        let theirs = &keyspace.defaults.as_ref()?.sql_mode;
        if own == theirs {
            return None;
        }
        let mode = SqlMode(theirs).reading_as(SqlMode(own));
        Some(self.settings.with([("sql_mode", Some(mode.as_str()))]))
    }

    /// Takes over variables that the client has set. `None` is the default.
    pub fn set_system_variables<'a>(
        &mut self,
        changes: impl Iterator<Item = (&'a str, Option<&'a str>)> + Clone,
    ) {
        if changes.clone().any(|(name, _)| name == "sql_mode") {
            self.sql_mode_source = SqlModeSource::Client;
        }
        self.change_settings(changes);
    }

    fn change_settings<'a>(
        &mut self,
        changes: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) {
        let settings = self.settings.with(changes);
        let get = |name| settings.get(name).unwrap_or_default();
        self.auto_is_null = get("sql_auto_is_null") == "ON";
        self.client_charset = get("character_set_client").into();
        self.connection_charset = of_collation(get("collation_connection")).into();
        self.dialect = Dialect {
            charset: Charset::named(&self.client_charset),
            ..self.dialect.with_sql_mode(get("sql_mode"))
        };
        self.settings = settings;
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// With `sql_auto_is_null`, `id IS NULL` would find the last row that anyone has inserted on a
    /// pooled connection.
    pub fn auto_is_null(&self) -> bool {
        self.auto_is_null
    }

    pub fn charsets(&self) -> Charsets<'_> {
        Charsets { client: &self.client_charset, connection: &self.connection_charset }
    }

    /// What the planner must know of the session.
    pub fn context<'a>(&'a self, view: &'a View) -> Context<'a> {
        Context {
            nesting: None,
            catalog: view.planning(self.target.tablet_type).0,
            database: self.target.database.as_deref(),
            targeted: self.target.shard.is_some(),
            temporary: &self.temporary,
        }
    }

    /// The changes that the client wants to hear of, which are then forgotten.
    pub fn take_changes(&mut self) -> Option<Box<Tracked>> {
        if self.changes.is_empty() {
            None
        } else {
            self.options.filter(std::mem::take(&mut self.changes))
        }
    }

    pub fn user_variable(&self, name: &str) -> Option<&Variable> {
        self.user_variables.get(name)
    }

    pub fn user_variables(&self) -> impl Iterator<Item = (&String, &Variable)> {
        self.user_variables.iter()
    }

    pub fn set_user_variable(&mut self, name: &str, value: Variable) -> Result<(), Failure> {
        let size = |value: &Variable| name.len() + value.size_bytes();
        let replaced = self.user_variables.get(name).map_or(0, size);
        let total = self.user_variable_bytes - replaced + size(&value);
        if total > MAX_SESSION_VARIABLE_BYTES {
            return Err(variables_too_large());
        }
        self.user_variable_bytes = total;
        self.user_variables.insert(name.into(), value);
        Ok(())
    }

    pub fn take_user_variable(&mut self, name: &str) -> Option<Variable> {
        let value = self.user_variables.remove(name)?;
        self.user_variable_bytes -= name.len() + value.size_bytes();
        Some(value)
    }
}

pub fn variables_too_large() -> Failure {
    let words = "the statement ran, but some of its user variables were not kept: a session's may hold 16 MiB in all, and one 4 MiB";
    Failure::new(FailureKind::VariablesTooLarge, Code::LIMIT_REACHED.with(words))
}
