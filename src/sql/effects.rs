//! What a statement reads or leaves in its session, found in its tokens.
//! MySQL's session tracking does not name these, and a pooled connection must not keep them.

use std::collections::BTreeSet;

use super::expr::{self, Constant};
use super::functions::{self, Nature};
use super::hints::SetVars;
use super::lexer::Kind;
use super::options::GateOption;
use super::text::{ObjectName, Span, Text};

/// Finding where a call ends takes time, so calls of `IS_USED_LOCK` past so many are left as they are.
const MAX_FACTS: usize = 4096;

/// Something that only the gate knows about its client.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SessionFact {
    Option(GateOption),
    ConnectionId,
    RowCount,
    FoundRows,
    User,
    CurrentUser,
    Database,
    WarningCount,
    ErrorCount,
    /// The name of `IS_USED_LOCK`, and the bracket that ends its call. It gives a backend's id for
    /// the lock's holder.
    LockHolderStart,
    LockHolderEnd,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Effects {
    /// Every user variable that is named.
    pub variables: BTreeSet<String>,
    pub assigns: BTreeSet<String>,
    pub reads_insert_id: bool,
    pub sets_insert_id: bool,
    /// Uses a named lock in any way.
    pub locks: bool,
    /// May take or release one.
    pub changes_locks: bool,
    pub counts_found_rows: bool,
    pub reads_clock: bool,
    /// Has a function whose value differs from server to server.
    pub random: bool,
    /// Has a function or a variable whose value depends on the server, or on the calls before it.
    pub depends_on_server: bool,
    /// Runs a stored program that may begin, end or rewind a transaction.
    pub controls_transaction: bool,
    /// Whether it has a handler that may catch the error of a deadlock, and so hide a rollback.
    pub hides_rollback: bool,
    /// May leave state that cannot be read back, as a routine with dynamic SQL can.
    pub opaque: bool,
}

/// The effects of a statement, and where it has what the gate must look at again.
#[derive(Debug, Clone, Default)]
pub struct Scan {
    pub effects: Effects,
    pub facts: Vec<(Span, SessionFact)>,
    /// System variables, and calls such as `VERSION()`: one server has one value for each.
    pub server_values: Vec<Span>,
    pub set_vars: SetVars,
    /// The first argument of each `GET_LOCK`, if it is a constant.
    pub lock_names: Vec<Option<Constant>>,
    /// Everything that is called like a function or a procedure.
    pub calls: Vec<ObjectName>,
    /// Whether it is one query block with a locking clause, and so reads the latest rows and no snapshot.
    pub locks_rows: bool,
    /// The position of each `?`.
    pub placeholders: Vec<usize>,
}

impl Effects {
    pub fn merge(&mut self, other: &Self) {
        self.variables.extend(other.variables.iter().cloned());
        self.assigns.extend(other.assigns.iter().cloned());
        self.reads_insert_id |= other.reads_insert_id;
        self.sets_insert_id |= other.sets_insert_id;
        self.locks |= other.locks;
        self.changes_locks |= other.changes_locks;
        self.reads_clock |= other.reads_clock;
        self.random |= other.random;
        self.depends_on_server |= other.depends_on_server;
        self.controls_transaction |= other.controls_transaction;
        self.hides_rollback |= other.hides_rollback;
        self.opaque |= other.opaque;
    }
}

/// Whether the variable at this token is one that a SET assigns.
fn is_set_target(text: &Text<'_>, at: usize) -> bool {
    text.is(0, "SET") && text.is_any(at + 1, &["=", ":="]) && text.follows(at, &["SET", ","])
}

impl Scan {
    pub fn of(text: &Text<'_>) -> Self {
        let mut scan = Self { set_vars: SetVars::of(text), ..Self::default() };
        let mut called = BTreeSet::new();
        let mut after_into = text.is_any(0, &["CALL", "LOAD"]);
        for at in 0..text.len() {
            match text.kind(at) {
                Some(Kind::Placeholder) => scan.placeholders.push(at),
                Some(Kind::UserVariable) => scan.user_variable(text, at, after_into),
                Some(Kind::SystemVariable) => scan.system_variable(text, at),
                Some(Kind::Word | Kind::Name) => {
                    after_into |=
                        text.is(at, "INTO") && text.kind(at + 1) == Some(Kind::UserVariable);
                    scan.locks_rows |= text.are(at, &["LOCK", "IN"])
                        || (text.is(at, "FOR") && text.is_any(at + 1, &["UPDATE", "SHARE"]));
                    scan.word(text, at);
                    let start = if text.follows(at, &["."]) { at.saturating_sub(2) } else { at };
                    if (text.is(at + 1, "(") || text.follows(start, &["CALL"]))
                        && !text.is(at + 1, ".")
                        && called.insert(text.source(start..at + 1))
                    {
                        scan.calls.extend(text.object(start).map(|(object, _)| object));
                    }
                }
                _ => {}
            }
        }
        // Another query block may have no such clause.
        scan.locks_rows =
            scan.locks_rows && (0..text.len()).filter(|&at| text.is(at, "SELECT")).count() == 1;
        scan
    }

    fn user_variable(&mut self, text: &Text<'_>, at: usize, after_into: bool) {
        let Some(name) = text.variable(at) else {
            self.effects.opaque = true;
            return;
        };
        if after_into || is_set_target(text, at) || text.is(at + 1, ":=") {
            self.effects.assigns.insert(name.clone());
        }
        self.effects.variables.insert(name);
    }

    fn system_variable(&mut self, text: &Text<'_>, at: usize) {
        let name = text.variable(at).unwrap_or_default();
        match name.trim_start_matches("session.").trim_start_matches("local.") {
            "warning_count" => self.facts.push((at..at + 1, SessionFact::WarningCount)),
            "error_count" => self.facts.push((at..at + 1, SessionFact::ErrorCount)),
            "last_insert_id" | "identity" => self.effects.reads_insert_id = true,
            _ if is_set_target(text, at) => {}
            name => {
                match GateOption::named(name).filter(|option| option.is_unknown_to_backends()) {
                    Some(option) => self.facts.push((at..at + 1, SessionFact::Option(option))),
                    None => {
                        self.server_values.push(at..at + 1);
                        self.effects.reads_clock |= name == "timestamp";
                        self.effects.depends_on_server |= !functions::is_shared_variable(name);
                    }
                }
            }
        }
    }

    fn word(&mut self, text: &Text<'_>, at: usize) {
        let (call, bare_call) = (text.is(at + 1, "("), text.are(at + 1, &["(", ")"]));
        // MySQL finds a built-in function by a quoted name too.
        let name = match text.name(at) {
            Some(name) if call && !text.follows(at, &["."]) => name.to_ascii_uppercase(),
            _ => text.keyword(at),
        };
        let mut fact = |fact| self.facts.push((at..at + if bare_call { 3 } else { 1 }, fact));
        let effects = &mut self.effects;
        match name.as_str() {
            "CONNECTION_ID" if bare_call => fact(SessionFact::ConnectionId),
            "ROW_COUNT" if bare_call => fact(SessionFact::RowCount),
            "FOUND_ROWS" if bare_call => fact(SessionFact::FoundRows),
            "USER" | "SESSION_USER" | "SYSTEM_USER" if bare_call => fact(SessionFact::User),
            "CURRENT_USER" => fact(SessionFact::CurrentUser),
            "DATABASE" | "SCHEMA" if bare_call => fact(SessionFact::Database),
            "LAST_INSERT_ID" if call => {
                effects.reads_insert_id = true;
                effects.sets_insert_id |= !bare_call;
            }
            // SHOW VARIABLES and its table have `last_insert_id` among their rows.
            "VARIABLES" | "SESSION_VARIABLES" => effects.reads_insert_id = true,
            "GET_LOCK" | "RELEASE_LOCK" | "RELEASE_ALL_LOCKS" if call => {
                (effects.locks, effects.changes_locks) = (true, true);
                if name == "GET_LOCK" {
                    let end = (at + 2..text.len()).take(4).find(|&at| text.is(at, ","));
                    self.lock_names.push(end.and_then(|end| expr::constant(text, at + 2..end)));
                }
            }
            "IS_FREE_LOCK" if call => effects.locks = true,
            "IS_USED_LOCK" if call => {
                effects.locks = true;
                if let Some(inner) = text.inside(at + 1).filter(|_| self.facts.len() < MAX_FACTS) {
                    self.facts.push((at..at + 1, SessionFact::LockHolderStart));
                    self.facts.push((inner.end..inner.end + 1, SessionFact::LockHolderEnd));
                }
            }
            "SQL_CALC_FOUND_ROWS" => effects.counts_found_rows = true,
            _ if !call => effects.reads_clock |= functions::is_clock_word(text, at),
            "BENCHMARK" | "SLEEP" => {}
            name => match Nature::named(name) {
                Some(Nature::Clock) => effects.reads_clock = true,
                Some(Nature::Fresh) => {
                    effects.random = true;
                    effects.depends_on_server |= functions::is_seeded(text, at);
                }
                Some(Nature::Server) if bare_call => {
                    effects.depends_on_server = true;
                    self.server_values.push(at..at + 3);
                }
                Some(Nature::Unsafe) => {
                    effects.random = true;
                    effects.depends_on_server = true;
                }
                _ => {}
            },
        }
    }
}
