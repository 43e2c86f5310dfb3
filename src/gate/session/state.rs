//! All that one MySQL would remember about a connection. The gate remembers it instead, and
//! gives each backend connection the part that a statement needs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::prepared::Statement;
use super::transaction::Transaction;
use crate::backend::schema::ServerDefaults;
use crate::backend::settings::Settings;
use crate::gate::client::Ending;
use crate::routing::key::Charsets;
use crate::routing::planner::Temporary;
use crate::sql::charset::{Charset, collation_by_id, holds_ascii};
use crate::sql::lexer::Dialect;
use crate::sql::split::Lexed;
use crate::sql::value::Variable;
use crate::wire::error::{Code, ServerError};
use crate::wire::rows::Row;

const MAX_WARNINGS: usize = 1024;
const MAX_VARIABLE_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct State {
    /// Marks what this session leaves on a backend connection.
    pub token: u64,
    pub settings: Settings,
    pub dialect: Dialect,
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
        let extra = ignore_space.then_some("IGNORE_SPACE");
        let sql_mode = extra
            .into_iter()
            .chain(defaults.sql_mode.split_terminator(','))
            .collect::<Vec<_>>()
            .join(",");
        let mut state = Self {
            token: LAST_TOKEN.fetch_add(1, Ordering::Relaxed) + 1,
            dialect: defaults.dialect(),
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

pub fn variables_too_large() -> ServerError {
    Code::LIMIT_REACHED.with("the statement ran, but its user variables were not kept: a session's may hold 16 MiB in all, and one 4 MiB")
}

/// What a statement can ask about the one before it.
#[derive(Debug, Default)]
pub struct Diagnostics {
    /// Rows of `SHOW WARNINGS`.
    pub conditions: Vec<Row>,
    pub count: u64,
    pub row_count: i64,
    pub found_rows: u64,
    /// The same for the statement under way.
    pub new_conditions: Vec<Row>,
    pub new_found_rows: Option<u64>,
    kept: bool,
}

pub fn is_error(condition: &Row) -> bool {
    condition.first().is_some_and(|level| level.as_deref() == Some(b"Error"))
}

impl Diagnostics {
    pub fn raise(&mut self, level: &str, error: &ServerError) {
        self.add([vec![
            Some(level.into()),
            Some(error.code.0.to_string().into()),
            Some(error.message.clone()),
        ]]);
    }

    /// Adds one shard's conditions, and returns how many were left out as repeats. One that a shard
    /// raises once, in the words of an earlier shard, is about the statement and not about a row;
    /// where each shard has `own_rows`, only a deprecation is.
    pub fn add_from_shard(&mut self, conditions: Vec<Row>, own_rows: bool) -> u16 {
        let is_repeat = |condition: &Row| {
            let is_deprecation =
                condition.get(1).is_some_and(|code| code.as_deref() == Some(b"1287"));
            (!own_rows || is_deprecation)
                && self.new_conditions.contains(condition)
                && conditions.iter().filter(|other| *other == condition).count() == 1
        };
        let fresh: Vec<Row> = conditions
            .iter()
            .take(MAX_WARNINGS)
            .filter(|condition| !is_repeat(condition))
            .cloned()
            .collect();
        let repeats = conditions.len().min(MAX_WARNINGS) - fresh.len();
        self.add(fresh);
        repeats as u16
    }

    fn add(&mut self, conditions: impl IntoIterator<Item = Row>) {
        let room = MAX_WARNINGS - self.new_conditions.len();
        self.new_conditions.extend(conditions.into_iter().take(room));
    }

    pub fn errors(&self) -> u64 {
        self.conditions.iter().filter(|condition| is_error(condition)).count() as u64
    }

    /// Marks the statement under way as one that only looks at the diagnostics.
    pub fn keep(&mut self) {
        self.kept = true;
    }

    pub fn finish(&mut self, outcome: Result<&Ending, &ServerError>) {
        let ending = outcome.ok();
        self.row_count = ending
            .filter(|ending| ending.rows.is_none())
            .map_or(-1, |ending| ending.ok.affected_rows as i64);
        if std::mem::take(&mut self.kept) && ending.is_some() {
            return;
        }
        if let Err(error) = outcome
            && !self.new_conditions.iter().any(is_error)
        {
            self.raise("Error", error);
        }
        self.found_rows = self
            .new_found_rows
            .take()
            .or(ending.and_then(|ending| ending.rows))
            .unwrap_or(self.found_rows);
        self.conditions = std::mem::take(&mut self.new_conditions);
        self.count = (self.conditions.len() as u64)
            .max(ending.map_or(0, |ending| ending.ok.warnings.into()));
    }
}
