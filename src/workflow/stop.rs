//! Why an attempt of a workflow failed, as data that can be compared with the next attempt's.

use crate::backend::admin::error_code;
use crate::binlog::Row;
use crate::vstream::error::Kind;
use crate::wire::error::Code;

/// A failure that trying again will not mend by itself. Its text may hold users' values.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Stop {
    obstacle: Obstacle,
    message: String,
}

/// What an attempt ran into. Two attempts with equal obstacles failed at the same thing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Obstacle {
    /// Trouble that needs no operator, with MySQL's error number if it has one.
    Passing(Option<u16>),
    /// A target refused a statement. Building the deferred indexes has no one table.
    Refused {
        code: u16,
        table: Option<String>,
    },
    StreamEnded(Kind),
    DdlOnSource,
    ColumnsDiffer {
        table: String,
    },
    HiddenCascade {
        table: String,
    },
    MissingRow {
        table: String,
    },
    StatementTooLarge {
        bytes: usize,
    },
    MisplacedRow {
        table: String,
        identity: Row,
    },
    ClashingRow {
        table: String,
        identity: Row,
    },
    /// A migration's new table does not hold a row as it is.
    CutValue,
    /// What was asked for cannot be done as things are.
    Unfit,
}

impl Obstacle {
    pub fn of(error: &anyhow::Error) -> Self {
        match error.downcast_ref::<Stop>() {
            Some(stop) => stop.obstacle.clone(),
            None => Self::Passing(error_code(error)),
        }
    }

    pub fn stop(self, message: String) -> Stop {
        Stop { obstacle: self, message }
    }
}

pub fn unfit(why: impl Into<String>) -> Stop {
    Obstacle::Unfit.stop(why.into())
}

/// MySQL's errors need an operator, but for those that pass.
pub fn classify(error: anyhow::Error, table: Option<&str>) -> anyhow::Error {
    match error_code(&error).filter(|code| !Code::is_passing(*code)) {
        Some(code) => {
            let obstacle = Obstacle::Refused { code, table: table.map(str::to_owned) };
            obstacle.stop(format!("{error:#}")).into()
        }
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_are_told_apart_by_their_obstacle_and_not_by_their_words() {
        let failure = |table: &str, words: &str| {
            let stop = Obstacle::ColumnsDiffer { table: table.into() }.stop(words.into());
            Obstacle::of(&anyhow::Error::from(stop).context("cannot write"))
        };
        assert_eq!(failure("a", "one wording"), failure("a", "another"));
        assert_ne!(failure("a", "one wording"), failure("b", "one wording"));
    }
}
