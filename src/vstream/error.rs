//! Why a stream ends. Trouble with a tablet is no such reason: the stream moves or waits.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The request or its position is wrong.
    Invalid,
    Denied,
    /// The cluster cannot serve it as it is.
    Precondition,
    Exhausted,
    Internal,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Kind {
    pub fn with(self, message: impl std::fmt::Display) -> Error {
        Error { kind: self, message: format!("{message:#}") }
    }
}
