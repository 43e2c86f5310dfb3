//! The one error of the query path. What happened, where, and how far the request got are data;
//! the words are only for people, and nothing may be decided by them.

use std::fmt;

use crate::wire::codec::Malformed;
use crate::wire::error::{Code, ServerError};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// An error that its number describes: MySQL's answer, or a refusal of the gate's.
    Sql,
    /// A connection to a tablet could not be made, or broke.
    ConnectionLost,
    /// A tablet is at its `max_connections`.
    ServerFull,
    /// The request has waited in vain for a tablet, a pooled connection or memory.
    Unavailable,
    /// Routing or the schema has changed since the statement was planned.
    StalePlan,
    /// The transaction was rolled back when one of its connections broke.
    TransactionLost,
    ClientGone,
    /// The statement ran, but its user variables are too large to keep.
    VariablesTooLarge,
    /// A shard's rows do not fit a gather's copy of their table.
    RowsDoNotFit,
    /// A gather's plan relied on something that does not hold, and a safer plan exists.
    UnsafePlan,
    /// A gather's write-back would itself need a gather.
    NeedsGather,
    /// A write did not change the same number of rows in every copy of a reference table.
    CopiesDiffer,
}

/// Whose doing a failure is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Client,
    Tablet,
    Gate,
}

/// How far the client's request got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// MySQL never had the whole request.
    NotSent,
    /// MySQL or the gate answered with an error.
    Rejected,
    /// MySQL had the request, and whatever it did has been rolled back.
    Undone,
    /// MySQL had the request and did not answer. A write must never be sent again.
    OutcomeUnknown,
    /// It is committed on some shards, and not known to be on the others.
    Partial,
}

/// What the gate was doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    /// Getting a connection, and making it ready for a statement.
    Connect,
    /// Running a statement on one shard.
    Statement,
    /// A merge or a gather, which cannot be repeated shard by shard.
    Combine,
    Commit,
}

#[derive(Debug, Clone)]
pub struct Failure {
    pub kind: FailureKind,
    pub origin: Origin,
    pub progress: Progress,
    pub operation: Operation,
    /// The number, and the words for the cause.
    pub error: ServerError,
    /// What the client is told after the cause: what became of its request, and what to do.
    consequence: String,
}

impl Failure {
    /// A failure that the gate has found, after which the request has had no effect.
    pub fn new(kind: FailureKind, error: ServerError) -> Self {
        Self {
            kind,
            origin: Origin::Gate,
            progress: Progress::Rejected,
            operation: Operation::Statement,
            error,
            consequence: String::new(),
        }
    }

    /// A gather's copy cannot take a row as it was fetched.
    pub fn misfit() -> Self {
        let words = "a shard has a value that its column's type cannot hold";
        Self::new(FailureKind::RowsDoNotFit, Code::GENERAL.with(words))
    }

    /// MySQL's own error.
    pub fn from_tablet(error: ServerError) -> Self {
        Self { origin: Origin::Tablet, ..Self::new(FailureKind::Sql, error) }
    }

    pub fn client_gone(cause: impl fmt::Display) -> Self {
        let error = Code::GENERAL.with(format!("the client is gone: {cause}"));
        Self { origin: Origin::Client, ..Self::new(FailureKind::ClientGone, error) }
    }

    pub fn interrupted() -> Self {
        Code::INTERRUPTED.with("Query execution was interrupted").into()
    }

    /// `place` is a shard or a tablet.
    pub fn not_sent(kind: FailureKind, place: impl fmt::Display, cause: impl fmt::Display) -> Self {
        let lost = kind == FailureKind::ConnectionLost;
        Self {
            origin: if lost { Origin::Tablet } else { Origin::Gate },
            progress: Progress::NotSent,
            operation: Operation::Connect,
            consequence: "; the statement was not sent".into(),
            ..Self::new(kind, Code::GENERAL.with(format!("{place}: {cause}")))
        }
    }

    pub fn unanswered(place: impl fmt::Display, cause: impl fmt::Display) -> Self {
        let error = Code::GENERAL.with(format!("{place}: connection lost ({cause})"));
        Self {
            origin: Origin::Tablet,
            progress: Progress::OutcomeUnknown,
            consequence: "; outcome unknown".into(),
            ..Self::new(FailureKind::ConnectionLost, error)
        }
    }

    /// Restates the failure of a step that comes before a statement: that was then not sent.
    pub fn before_statement(self, place: &str) -> Self {
        match self.progress {
            Progress::OutcomeUnknown => {
                Self::not_sent(FailureKind::ConnectionLost, place, "connection lost")
            }
            _ => self.during(Operation::Connect),
        }
    }

    pub fn during(self, operation: Operation) -> Self {
        Self { operation, ..self }
    }

    pub fn with_progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    pub fn with_kind(self, kind: FailureKind) -> Self {
        Self { kind, ..self }
    }

    /// Adds words in brackets after all others.
    pub fn noting(mut self, note: impl fmt::Display) -> Self {
        self.consequence += &format!(" ({note})");
        self
    }

    /// Whether a server has refused a write because it is read-only.
    pub fn is_fenced(&self) -> bool {
        self.origin == Origin::Tablet && self.error.is(Code::READ_ONLY)
    }

    /// The error as a client gets it. Its SQLSTATE tells a program how far the request got.
    pub fn to_wire(&self) -> ServerError {
        let state = match self.progress {
            Progress::Rejected => self.error.code.1,
            Progress::NotSent | Progress::Undone => *b"SG001",
            Progress::OutcomeUnknown => *b"SG002",
            Progress::Partial => *b"SG003",
        };
        Code(self.error.code.0, state)
            .with([&self.error.message, self.consequence.as_bytes()].concat())
    }
}

/// A refusal of the gate's.
impl From<ServerError> for Failure {
    fn from(error: ServerError) -> Self {
        Self::new(FailureKind::Sql, error)
    }
}

impl From<Malformed> for Failure {
    fn from(malformed: Malformed) -> Self {
        ServerError::from(malformed).into()
    }
}

/// The gate's own work failed before the statement ran.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Code::GENERAL.with(format!("{error:#}")).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sqlstate_tells_how_far_the_request_got() {
        let state = |failure: Failure| String::from_utf8(failure.to_wire().code.1.into()).unwrap();
        let lost = Failure::unanswered("shard 0", "reset");
        assert_eq!(state(lost.clone()), "SG002");
        assert_eq!(state(lost.clone().before_statement("shard 0")), "SG001");
        assert_eq!(state(lost.clone().with_progress(Progress::Undone)), "SG001");
        assert_eq!(state(lost.clone().with_progress(Progress::Partial)), "SG003");
        assert_eq!(state(Failure::from_tablet(Code::DEADLOCK.with(""))), "40001");
        assert_eq!(
            lost.noting("a note").to_wire().to_string(),
            "error 1105: shard 0: connection lost (reset); outcome unknown (a note)"
        );
    }
}
