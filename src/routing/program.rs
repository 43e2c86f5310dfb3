//! What a stored program may do, as far as its text tells.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::table::Column;
use crate::sql::control::mentions_tracking;
use crate::sql::ddl::trigger::Event;
use crate::sql::effects::{Effects, Scan};
use crate::sql::lexer::Dialect;
use crate::sql::split::Lexed;
use crate::sql::text::Text;

/// What the body of a routine, trigger or view may do. It errs toward more.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Program {
    pub effects: Effects,
    /// Names, in lower case, that stand where a table can.
    pub tables: BTreeSet<String>,
    pub calls: BTreeSet<String>,
    pub writes: bool,
    /// Has a SELECT, which reads the transaction's snapshot unless it locks.
    pub selects: bool,
    /// Has a SET, which may be of a system variable.
    pub sets: bool,
    /// Has DDL for something other than a temporary table.
    pub defines: bool,
    /// Runs SQL that is not in its text.
    pub dynamic: bool,
    /// The routines or triggers that it is made of. A merge leaves them out.
    pub sources: Vec<Arc<Source>>,
}

/// One routine or trigger.
#[derive(Debug, Clone, PartialEq)]
pub struct Source {
    pub name: String,
    pub kind: SourceKind,
    /// `None` unless the gate has read it exactly.
    pub body: Option<String>,
    /// A hash of what `information_schema` prints of it.
    pub digest: u64,
    pub dialect: Dialect,
    /// Whether it fails, rather than cut a value to fit a column.
    pub is_strict: bool,
    /// Each with whether it is only an input.
    pub parameters: Vec<(Column, bool)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Procedure,
    Function,
    Trigger(Event),
}

impl Source {
    pub fn lexed(&self) -> Result<Lexed, String> {
        let lexed = self.body.as_deref().and_then(|body| Lexed::whole(body, self.dialect).ok());
        lexed.ok_or_else(|| "has a text that the gate cannot read".into())
    }

    pub fn program(&self) -> Program {
        Program::read(self.body.as_deref(), self.dialect)
    }
}

impl Program {
    /// `body` is `None` when the gate's account may not read it.
    pub fn read(body: Option<&str>, dialect: Dialect) -> Self {
        match body.and_then(|body| Lexed::whole(body, dialect).ok()) {
            Some(lexed) => Self::of(&lexed.text()),
            None => Self {
                effects: Effects { opaque: true, controls_transaction: true, ..Effects::default() },
                dynamic: true,
                ..Self::default()
            },
        }
    }

    pub fn of(text: &Text<'_>) -> Self {
        const BEFORE_COLUMNS: &[&str] =
            &["AS", "DECLARE", "SELECT", "WHERE", "SET", "AND", "OR", "BY", "=", "RETURN"];
        let is_function =
            |at| text.is_any(at, &["INSERT", "REPLACE", "TRUNCATE"]) && text.is(at + 1, "(");
        let has =
            |words: &[&str]| (0..text.len()).any(|at| text.is_any(at, words) && !is_function(at));
        let Scan { mut effects, calls, .. } = Scan::of(text);
        let dynamic = has(&["PREPARE", "EXECUTE"]);
        let writes = has(&[
            "INSERT", "REPLACE", "UPDATE", "DELETE", "TRUNCATE", "CREATE", "ALTER", "DROP",
            "RENAME",
        ]);
        let defines = (0..text.len()).any(|at| {
            text.is_any(at, &["CREATE", "ALTER", "DROP", "RENAME", "TRUNCATE"])
                && !text.is_any(at + 1, &["TEMPORARY", "PREPARE", "("])
        });
        let names_autocommit = |at| {
            text.is(at, "AUTOCOMMIT")
                || text.variable(at).is_some_and(|name| name.ends_with("autocommit"))
        };
        // These commit implicitly, as DDL does.
        let maintains = |at| {
            text.is_any(at, &["ANALYZE", "OPTIMIZE", "REPAIR", "CHECK", "FLUSH"])
                && text.is_any(at + 1, &["TABLE", "TABLES", "LOCAL", "NO_WRITE_TO_BINLOG"])
        };
        effects.controls_transaction = dynamic
            || defines
            || has(&["COMMIT", "ROLLBACK", "TRANSACTION", "SAVEPOINT"])
            || (0..text.len()).any(maintains)
            || (0..text.len()).any(names_autocommit);
        let names_lock_error =
            (0..text.len()).any(|at| matches!(text.bytes(at), b"1205" | b"1213"));
        effects.hides_rollback =
            has(&["HANDLER"]) && (has(&["SQLEXCEPTION", "SQLSTATE"]) || names_lock_error);
        effects.assigns = effects.variables.clone();
        effects.opaque |= dynamic
            || effects.changes_locks
            || has(&["TEMPORARY"])
            || (0..text.len()).any(|at| mentions_tracking(text, at));
        let mut tables = BTreeSet::new();
        if writes || has(&["TABLE"]) || (0..text.len()).any(|at| text.is(at, "FROM")) {
            let of_row = |at: usize| {
                text.follows(at, &["."])
                    && ["new", "old"]
                        .map(|row| Some(row.to_owned()))
                        .contains(&text.name(at.saturating_sub(2)).map(|name| name.to_lowercase()))
            };
            let places =
                (0..text.len()).filter(|&at| !text.follows(at, BEFORE_COLUMNS) && !of_row(at));
            tables.extend(places.filter_map(|at| text.name(at)).map(|name| name.to_lowercase()));
        }
        let calls = calls.into_iter().map(|call| call.name.to_lowercase()).collect();
        let (selects, sets) = (has(&["SELECT"]), has(&["SET"]));
        Self {
            effects,
            tables,
            calls,
            writes,
            selects,
            sets,
            defines,
            dynamic,
            sources: Vec::new(),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.effects.merge(&other.effects);
        self.tables.extend(other.tables.iter().cloned());
        self.calls.extend(other.calls.iter().cloned());
        self.writes |= other.writes;
        self.selects |= other.selects;
        self.sets |= other.sets;
        self.defines |= other.defines;
        self.dynamic |= other.dynamic;
    }
}
