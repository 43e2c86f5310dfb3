//! Tells what kind of statement this is, and reads those that the gate carries out itself.

pub mod kill;
pub mod migration;
pub mod next_value;
pub mod prepare;
pub mod show;
pub mod transaction;

use std::borrow::Cow;

use self::kill::Kill;
use self::next_value::NextValue;
use self::show::Show;
use super::lexer::Kind;
use super::text::Text;
use crate::wire::error::{Code, ServerError, unsupported};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verb {
    Query,
    Write,
    Set,
    Do,
    Call,
    Load,
    Ddl,
    /// ANALYZE, CHECK, OPTIMIZE and REPAIR TABLE.
    Maintain,
    /// CHECKSUM TABLE and HANDLER, which read one server's rows in their own way.
    Direct,
    LockTables,
    /// SHOW and DESCRIBE of what every shard has in common, and whatever MySQL will refuse.
    Describe,
    Control(Control),
}

/// A statement that is about the session or the cluster. It is cached by the statement's shape,
/// so it holds names and token positions, but no literal's value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Control {
    Nothing,
    Begin {
        read_only: Option<bool>,
        snapshot: bool,
    },
    End {
        commit: bool,
        chain: Option<bool>,
        release: Option<bool>,
    },
    Savepoint(String),
    RollbackTo(String),
    ReleaseSavepoint(String),
    /// `SET TRANSACTION`, for the next transaction alone.
    NextTransaction,
    UnlockTables,
    Use,
    Kill(Kill),
    Prepare(String),
    /// The statement's name, and the variables after `USING`.
    Execute(String, Vec<String>),
    Deallocate(String),
    Show(Show),
    /// `SHOW TRANSACTION STATUS FOR 'id'`.
    TransactionStatus,
    /// Where the statement to explain starts, and the workflow after which it is to run.
    Vexplain(usize, Option<String>),
    /// `VEXPLAIN TRACE`.
    Trace,
    AlterVSchema,
    /// `ALTER VITESS_MIGRATION` and `REVERT VITESS_MIGRATION`.
    Migration,
    NextValue(NextValue),
}

pub fn syntax_error(text: &Text<'_>, at: usize) -> ServerError {
    let near: Vec<u8> = text.source(at..text.len()).iter().take(80).copied().collect();
    Code::SYNTAX
        .with([b"You have an error in your SQL syntax near '".as_slice(), &near, b"'"].concat())
}

/// For a statement that is followed by another where only one may stand.
pub fn syntax_error_at_end(text: &Text<'_>) -> ServerError {
    syntax_error(text, text.len())
}

fn denied(what: &str) -> ServerError {
    Code::PRIVILEGE_NEEDED.with(format!(
        "Access denied; {what} cannot be run through shardgate: run it on MySQL itself"
    ))
}

pub fn classify(text: &Text<'_>) -> Result<Verb, ServerError> {
    let control = |control| Ok(Verb::Control(control));
    let ending_at = |at: usize, statement| {
        if at == text.len() { control(statement) } else { Err(syntax_error(text, at)) }
    };
    let name =
        |at| text.name(at).map(|name| name.to_lowercase()).ok_or_else(|| syntax_error(text, at));
    match text.keyword(0).as_str() {
        _ if text.is_empty() => control(Control::Nothing),
        "WITH"
            if text
                .outermost(0..text.len())
                .find(|&at| text.is_any(at, &["SELECT", "UPDATE", "DELETE"]))
                .is_some_and(|at| !text.is(at, "SELECT")) =>
        {
            Ok(Verb::Write)
        }
        "SELECT" => {
            Ok(NextValue::of(text)
                .map_or(Verb::Query, |next| Verb::Control(Control::NextValue(next))))
        }
        "ALTER" if text.is(1, "VSCHEMA") => control(Control::AlterVSchema),
        "ALTER" | "REVERT" if text.is(1, "VITESS_MIGRATION") => control(Control::Migration),
        "WITH" | "TABLE" | "VALUES" => Ok(Verb::Query),
        "" if text.is(0, "(") => Ok(Verb::Query),
        "INSERT" | "REPLACE" | "UPDATE" | "DELETE" => Ok(Verb::Write),
        "BEGIN" => {
            ending_at(text.past(1, &["WORK"]), Control::Begin { read_only: None, snapshot: false })
        }
        "START" if text.is(1, "TRANSACTION") => transaction::start(text).map(Verb::Control),
        "ROLLBACK" if text.is(text.past(1, &["WORK"]), "TO") => {
            let at = text.len() - 1;
            let expected = text.past(text.past(1, &["WORK"]) + 1, &["SAVEPOINT"]).min(at);
            ending_at(expected + 1, Control::RollbackTo(name(at)?))
        }
        "COMMIT" | "ROLLBACK" => {
            let mut at = text.past(1, &["WORK"]);
            let mut choice = |yes: &[&str], no: &[&str]| {
                let (answer, words) = [(true, yes), (false, no)]
                    .into_iter()
                    .find(|(_, words)| text.are(at, words))?;
                at += words.len();
                Some(answer)
            };
            let chain = choice(&["AND", "CHAIN"], &["AND", "NO", "CHAIN"]);
            let release = choice(&["RELEASE"], &["NO", "RELEASE"]);
            ending_at(at, Control::End { commit: text.is(0, "COMMIT"), chain, release })
        }
        "SAVEPOINT" => ending_at(2, Control::Savepoint(name(1)?)),
        "RELEASE" if text.is(1, "SAVEPOINT") => ending_at(3, Control::ReleaseSavepoint(name(2)?)),
        "USE" => control(Control::Use),
        "KILL" => control(Control::Kill(Kill::of(text))),
        "PREPARE" if text.is(2, "FROM") => control(Control::Prepare(name(1)?)),
        "PREPARE" => Err(syntax_error(text, 2)),
        "EXECUTE" => {
            let (variables, end) = prepare::using(text)?;
            ending_at(end, Control::Execute(name(1)?, variables))
        }
        "DEALLOCATE" | "DROP" if text.is(1, "PREPARE") => {
            ending_at(3, Control::Deallocate(name(2)?))
        }
        "SET" => set(text),
        "SHOW" if text.are(1, &["TRANSACTION", "STATUS"]) => {
            transaction::asked_id(text).and(control(Control::TransactionStatus))
        }
        "SHOW" => {
            Ok(Show::of(text).map_or(Verb::Describe, |show| Verb::Control(Control::Show(show))))
        }
        "VEXPLAIN" if text.is_any(1, &["KEYS", "QUERIES", "ALL"]) => {
            Err(unsupported("this form of VEXPLAIN; use VEXPLAIN PLAN or VEXPLAIN TRACE"))
        }
        "VEXPLAIN" if text.is(1, "TRACE") => control(Control::Trace),
        "VEXPLAIN" if text.is(1, "WORKFLOW") => {
            control(Control::Vexplain(3, Some(text.name(2).ok_or_else(|| syntax_error(text, 2))?)))
        }
        "VEXPLAIN" => control(Control::Vexplain(text.past(1, &["PLAN"]), None)),
        "DO" => Ok(Verb::Do),
        "CALL" => Ok(Verb::Call),
        "LOAD" => Ok(Verb::Load),
        "LOCK" if text.is_any(1, &["TABLE", "TABLES"]) => Ok(Verb::LockTables),
        "UNLOCK" if text.is_any(1, &["TABLE", "TABLES"]) => ending_at(2, Control::UnlockTables),
        "CREATE" | "ALTER" | "DROP" | "RENAME" if text.is_any(1, &["USER", "ROLE", "INSTANCE"]) => {
            Err(denied("a change of accounts or of the server"))
        }
        "CREATE" | "ALTER" | "DROP" | "RENAME" | "TRUNCATE" => Ok(Verb::Ddl),
        "ANALYZE" | "CHECK" | "OPTIMIZE" | "REPAIR" => Ok(Verb::Maintain),
        "CHECKSUM" | "HANDLER" => Ok(Verb::Direct),
        "XA" => {
            Err(unsupported("XA, because a prepared transaction can commit on a fenced server"))
        }
        "GET" => Err(unsupported("GET DIAGNOSTICS outside a stored program; use SHOW WARNINGS")),
        "EXPLAIN" | "DESCRIBE" | "DESC"
            if (1..text.len()).any(|at| text.are(at, &["FOR", "CONNECTION"])) =>
        {
            Err(denied("EXPLAIN FOR CONNECTION"))
        }
        word @ ("GRANT" | "REVOKE" | "FLUSH" | "RESET" | "PURGE" | "CHANGE" | "START" | "STOP"
        | "INSTALL" | "UNINSTALL" | "SHUTDOWN" | "RESTART" | "CLONE" | "BINLOG"
        | "LOCK" | "IMPORT" | "CACHE") => Err(denied(word)),
        _ => Ok(Verb::Describe),
    }
}

fn set(text: &Text<'_>) -> Result<Verb, ServerError> {
    if text.is_any(1, &["PASSWORD", "ROLE", "RESOURCE"]) || text.are(1, &["DEFAULT", "ROLE"]) {
        return Err(denied("a change of accounts or roles"));
    }
    let parts = text.list(1..text.len());
    for part in &parts {
        let variable = text
            .variable(part.start)
            .filter(|_| text.kind(part.start) == Some(Kind::SystemVariable));
        let variable = variable.unwrap_or_default();
        if text.is_any(part.start, &["GLOBAL", "PERSIST", "PERSIST_ONLY"])
            || matches!(variable.split_once('.'), Some(("global" | "persist" | "persist_only", _)))
        {
            return Err(denied("SET GLOBAL"));
        }
        // Written with `@@` and no scope, these two mean the next transaction alone.
        if matches!(variable.as_str(), "transaction_isolation" | "transaction_read_only") {
            if parts.len() > 1
                || !text.kind(3).is_some_and(|kind| kind.is_literal() || kind == Kind::Word)
                || text.len() != 4
            {
                return Err(unsupported(format_args!(
                    "this SET of @@{variable}; use SET [SESSION] TRANSACTION"
                )));
            }
            return Ok(Verb::Control(Control::NextTransaction));
        }
    }
    Ok(if text.is(1, "TRANSACTION") { Verb::Control(Control::NextTransaction) } else { Verb::Set })
}

/// What a `USE` selects. `USE commerce@replica` needs no quotes here, so it is whatever follows.
pub fn used_target<'a>(text: &Text<'a>) -> Result<Cow<'a, [u8]>, ServerError> {
    match text.name(1) {
        Some(name) if text.len() == 2 => Ok(name.into_bytes().into()),
        _ if text.len() > 1 => Ok(text.source(1..text.len()).into()),
        _ => Err(syntax_error(text, 1)),
    }
}

/// Whether it ends a transaction, table locks or another statement.
pub fn is_way_out(text: &Text<'_>) -> bool {
    text.is_any(0, &["COMMIT", "ROLLBACK", "UNLOCK", "KILL"])
}

/// Whether the statement has an `IS NULL`, whose meaning `sql_auto_is_null` changes.
pub fn has_is_null(text: &Text<'_>) -> bool {
    (0..text.len()).any(|at| text.are(at, &["IS", "NULL"]))
}

/// Whether the token names one of the variables that turn session tracking on and off.
pub fn mentions_tracking(text: &Text<'_>, at: usize) -> bool {
    (text.is_name(at) || text.kind(at) == Some(Kind::SystemVariable))
        && text.bytes(at).windows(14).any(|window| window.eq_ignore_ascii_case(b"session_track_"))
}
