//! Tells what kind of statement this is, and reads those that the gate carries out itself.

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

/// A statement that is about the session or the cluster. The numbers are token positions.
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
    Kill {
        connection: bool,
        id: usize,
    },
    Prepare(String),
    Execute(String, Vec<usize>),
    Deallocate(String),
    Show(Show),
    Vexplain(usize),
    AlterVSchema,
    /// `SELECT NEXT … FROM`: where the count stands, if it has one, and where the table does.
    NextValue {
        count: Option<usize>,
        table: usize,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Show {
    Warnings { errors_only: bool },
    Count { errors_only: bool },
    Databases,
    Keyspaces,
    Shards,
    Tablets,
    VSchemaTables,
    VSchemaVindexes,
    Processlist,
}

pub fn syntax_error(text: &Text<'_>, at: usize) -> ServerError {
    let near: Vec<u8> = text.source(at..text.len()).iter().take(80).copied().collect();
    Code::SYNTAX
        .with([b"You have an error in your SQL syntax near '".as_slice(), &near, b"'"].concat())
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
        "SELECT" if text.are(1, &["NEXT", "VALUE"]) && text.is_any(3, &["FROM", "FOR"]) => {
            control(Control::NextValue { count: None, table: 4 })
        }
        "SELECT"
            if text.is(1, "NEXT") && text.is(3, "VALUES") && text.is_any(4, &["FROM", "FOR"]) =>
        {
            control(Control::NextValue { count: Some(2), table: 5 })
        }
        "ALTER" if text.is(1, "VSCHEMA") => control(Control::AlterVSchema),
        "SELECT" | "WITH" | "TABLE" | "VALUES" => Ok(Verb::Query),
        "" if text.is(0, "(") => Ok(Verb::Query),
        "INSERT" | "REPLACE" | "UPDATE" | "DELETE" => Ok(Verb::Write),
        "BEGIN" => {
            ending_at(text.past(1, &["WORK"]), Control::Begin { read_only: None, snapshot: false })
        }
        "START" if text.is(1, "TRANSACTION") => start_transaction(text),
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
        "KILL" => {
            let id = text.past_any(1, &["QUERY", "CONNECTION"]);
            control(Control::Kill { connection: !text.is(1, "QUERY"), id })
        }
        "PREPARE" if text.is(2, "FROM") => control(Control::Prepare(name(1)?)),
        "PREPARE" => Err(syntax_error(text, 2)),
        "EXECUTE" => {
            let variables = if text.is(2, "USING") { text.list(3..text.len()) } else { Vec::new() };
            let end = variables.last().map_or(2, |last| last.end);
            match variables
                .iter()
                .find(|one| one.len() != 1 || text.kind(one.start) != Some(Kind::UserVariable))
            {
                Some(wrong) => Err(syntax_error(text, wrong.start)),
                None => ending_at(
                    end,
                    Control::Execute(name(1)?, variables.iter().map(|one| one.start).collect()),
                ),
            }
        }
        "DEALLOCATE" | "DROP" if text.is(1, "PREPARE") => {
            ending_at(3, Control::Deallocate(name(2)?))
        }
        "SET" => set(text),
        "SHOW" => Ok(show(text).map_or(Verb::Describe, |show| Verb::Control(Control::Show(show)))),
        "VEXPLAIN" if text.is_any(1, &["KEYS", "QUERIES", "ALL", "TRACE"]) => {
            Err(unsupported("this form of VEXPLAIN; use VEXPLAIN PLAN"))
        }
        "VEXPLAIN" => control(Control::Vexplain(text.past(1, &["PLAN"]))),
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

fn start_transaction(text: &Text<'_>) -> Result<Verb, ServerError> {
    let (mut read_only, mut snapshot) = (None, false);
    for option in text.list(2..text.len()) {
        let is = |words: &[&str]| option.len() == words.len() && text.are(option.start, words);
        if is(&["WITH", "CONSISTENT", "SNAPSHOT"]) {
            snapshot = true;
        } else if read_only.is_none() && (is(&["READ", "ONLY"]) || is(&["READ", "WRITE"])) {
            read_only = Some(is(&["READ", "ONLY"]));
        } else {
            return Err(syntax_error(text, option.start));
        }
    }
    Ok(Verb::Control(Control::Begin { read_only, snapshot }))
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

/// Whether a `SET TRANSACTION` may choose an isolation level that locks no gaps.
pub fn may_lower_isolation(text: &Text<'_>) -> bool {
    let sets_isolation = |at| {
        text.is(at, "ISOLATION") || text.variable(at).as_deref() == Some("transaction_isolation")
    };
    let locks_gaps = |at| {
        let level = text.string(at).map_or_else(
            || text.keyword(at),
            |level| String::from_utf8_lossy(&level).to_uppercase(),
        );
        matches!(level.as_str(), "REPEATABLE" | "REPEATABLE-READ" | "SERIALIZABLE")
    };
    (0..text.len()).any(sets_isolation) && !(0..text.len()).any(locks_gaps)
}

/// Whether the token names one of the variables that turn session tracking on and off.
pub fn mentions_tracking(text: &Text<'_>, at: usize) -> bool {
    (text.is_name(at) || text.kind(at) == Some(Kind::SystemVariable))
        && text.bytes(at).windows(14).any(|window| window.eq_ignore_ascii_case(b"session_track_"))
}

fn show(text: &Text<'_>) -> Option<Show> {
    let counted = text.past(1, &["COUNT", "(", "*", ")"]);
    let errors_only = text.is(counted, "ERRORS");
    Some(match text.keyword(text.past(counted, &["FULL"])).as_str() {
        "WARNINGS" | "ERRORS" if counted > 1 => Show::Count { errors_only },
        "WARNINGS" | "ERRORS" => Show::Warnings { errors_only },
        "DATABASES" | "SCHEMAS" => Show::Databases,
        "KEYSPACES" | "VITESS_KEYSPACES" => Show::Keyspaces,
        "VITESS_SHARDS" => Show::Shards,
        "VITESS_TABLETS" => Show::Tablets,
        "VSCHEMA" if text.is(2, "TABLES") => Show::VSchemaTables,
        "VSCHEMA" if text.is(2, "VINDEXES") => Show::VSchemaVindexes,
        "PROCESSLIST" => Show::Processlist,
        _ => return None,
    })
}
