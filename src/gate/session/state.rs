//! All that one MySQL would remember about a connection. The gate remembers it instead, and
//! gives each backend connection the part that a statement needs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::diagnostics::Diagnostics;
use super::prepared::Statement;
use super::transaction::Transaction;
use crate::backend::settings::Settings;
use crate::catalog::Keyspace;
use crate::catalog::schema::ServerDefaults;
use crate::routing::key::Charsets;
use crate::routing::planner::Temporary;
use crate::sql::charset::{Charset, collation_by_id, holds_ascii};
use crate::sql::lexer::Dialect;
use crate::sql::split::Lexed;
use crate::sql::value::Variable;
use crate::wire::error::{Code, ServerError};

const MAX_VARIABLE_BYTES: usize = 16 << 20;
const LEXICAL_MODES: &[&str] = &[
    "ANSI",
    "ANSI_QUOTES",
    "HIGH_NOT_PRECEDENCE",
    "IGNORE_SPACE",
    "NO_BACKSLASH_ESCAPES",
    "PIPES_AS_CONCAT",
];

#[derive(Debug, Default)]
pub struct State {
    /// Marks what this session leaves on a backend connection.
    pub token: u64,
    pub settings: Settings,
    pub dialect: Dialect,
    /// Whether the client has set `sql_mode`. Until then each keyspace's own default applies.
    pub chose_sql_mode: bool,
    /// The keyspace whose default `sql_mode` is in `settings`.
    defaults_of: Option<Arc<str>>,
    ignore_space: bool,
    pub autocommit: bool,
    /// With it, `id IS NULL` would find the last row that anyone inserted on a pooled connection.
    pub auto_is_null: bool,
    pub read_your_writes: bool,
    pub allow_scatter: bool,
    /// 0 is none.
    pub timeout_ms: u64,
    client_charset: String,
    connection_charset: String,
    pub variables: BTreeMap<String, Variable>,
    variable_bytes: usize,
    pub insert_id: u64,
    pub diagnostics: Diagnostics,
    pub transaction: Transaction,
    pub temporary: Vec<Temporary>,
    pub statements: HashMap<u32, Statement, foldhash::fast::RandomState>,
    pub last_statement: u32,
    /// Those of SQL's `PREPARE`.
    pub named_statements: HashMap<String, Arc<Lexed>>,
    /// The size of both kinds of prepared statement.
    pub statement_bytes: usize,
}

impl State {
    pub fn new(
        defaults: &ServerDefaults,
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
        let sql_mode = sql_mode(defaults, ignore_space);
        let mut state = Self {
            token: LAST_TOKEN.fetch_add(1, Ordering::Relaxed) + 1,
            dialect: defaults.dialect(),
            ignore_space,
            ..Self::default()
        };
        // These are always explicit, so that the lexer and every shard read a statement alike.
        state.adopt(
            Settings::default().with(
                [
                    ("autocommit", "ON"),
                    ("sql_mode", &sql_mode),
                    ("character_set_client", &charset),
                    ("character_set_results", &charset),
                    ("collation_connection", &collation),
                ]
                .map(|(name, value)| (name, Some(value))),
            ),
        );
        Ok(state)
    }

    /// Takes the defaults of the keyspace that the client has selected.
    pub fn select(&mut self, keyspace: &Keyspace) {
        let Some(defaults) = keyspace.defaults.as_ref().filter(|_| !self.chose_sql_mode) else {
            return;
        };
        self.defaults_of = Some(keyspace.name.clone());
        let mode = sql_mode(defaults, self.ignore_space);
        self.adopt(self.settings.with([("sql_mode", Some(mode.as_str()))]));
    }

    /// The settings for a statement in this keyspace, if they are not the session's. The modes by
    /// which text is read stay the session's, since the statement has been lexed by those.
    pub fn settings_in(&self, keyspace: &Keyspace) -> Option<Settings> {
        if self.chose_sql_mode || self.defaults_of.as_ref() == Some(&keyspace.name) {
            return None;
        }
        let is_lexical = |mode: &&str| LEXICAL_MODES.contains(mode);
        let own = self.settings.get("sql_mode").unwrap_or_default();
        let theirs = &keyspace.defaults.as_ref()?.sql_mode;
        if own == theirs {
            return None;
        }
        let lexical = own.split_terminator(',').filter(is_lexical);
        let others = theirs.split_terminator(',').filter(|mode| !is_lexical(mode));
        let mode = lexical.chain(others).collect::<Vec<_>>().join(",");
        Some(self.settings.with([("sql_mode", Some(mode.as_str()))]))
    }

    pub fn adopt(&mut self, settings: Settings) {
        let get = |name| settings.get(name).unwrap_or_default();
        self.autocommit = get("autocommit") == "ON";
        self.auto_is_null = get("sql_auto_is_null") == "ON";
        self.client_charset = get("character_set_client").into();
        self.connection_charset =
            get("collation_connection").split('_').next().unwrap_or_default().into();
        self.dialect = Dialect {
            charset: Charset::named(&self.client_charset),
            ..self.dialect.with_sql_mode(get("sql_mode"))
        };
        self.settings = settings;
    }

    pub fn number(&self, setting: &str) -> Option<u64> {
        self.settings.get(setting)?.parse().ok()
    }

    pub fn charsets(&self) -> Charsets<'_> {
        Charsets { client: &self.client_charset, connection: &self.connection_charset }
    }

    pub fn set_variable(&mut self, name: &str, value: Variable) -> Result<(), ServerError> {
        let size = |value: &Variable| name.len() + value.size_bytes();
        let total = self.variable_bytes - self.variables.get(name).map_or(0, size) + size(&value);
        if total > MAX_VARIABLE_BYTES {
            return Err(variables_too_large());
        }
        self.variable_bytes = total;
        self.variables.insert(name.into(), value);
        Ok(())
    }
}

fn sql_mode(defaults: &ServerDefaults, ignore_space: bool) -> String {
    let extra = ignore_space.then_some("IGNORE_SPACE");
    extra.into_iter().chain(defaults.sql_mode.split_terminator(',')).collect::<Vec<_>>().join(",")
}

pub fn variables_too_large() -> ServerError {
    Code::LIMIT_REACHED.with("the statement ran, but its user variables were not kept: a session's may hold 16 MiB in all, and one 4 MiB")
}
