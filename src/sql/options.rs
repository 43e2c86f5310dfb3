//! The session variables that the gate keeps: its own, and those of MySQL's that a pooled
//! connection cannot have for a client.

use std::collections::HashSet;

use super::control::syntax_error;
use super::expr::{self, Constant};
use super::lexer::Kind;
use super::strategy::{DIRECT, Strategy};
use super::text::{Span, Text};
use super::value::Value;
use crate::wire::error::{Code, ServerError, unsupported};

const MAX_WAIT_TIMEOUT: i128 = 31_536_000;
const MAX_TRACKED_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GateOption {
    ReadYourWrites,
    AllowScatter,
    BatchReads,
    /// In milliseconds; 0 is none.
    QueryTimeout,
    TransactionMode,
    ConsistentReads,
    DdlStrategy,
    Autocommit,
    WaitTimeout,
    TrackSchema,
    TrackStateChange,
    TrackVariables,
    TrackGtids,
    TrackTransactionInfo,
}

/// How a transaction that writes on several shards commits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TransactionMode {
    /// Atomically wherever MySQL allows it, and otherwise in turn with a warning.
    #[default]
    Auto,
    /// Atomically or not at all.
    TwoPc,
    /// In turn.
    Multi,
    /// A transaction may use only one shard.
    Single,
}

impl TransactionMode {
    /// In capitals, as Vitess gives it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "AUTO",
            Self::TwoPc => "TWOPC",
            Self::Multi => "MULTI",
            Self::Single => "SINGLE",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        let all = [Self::Auto, Self::TwoPc, Self::Multi, Self::Single];
        all.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(name))
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::Auto | Self::TwoPc)
    }
}

/// What a `SET` gives a variable.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Assigned {
    Null,
    Integer(i128),
    Text(String),
    /// A value of a type that no variable takes.
    Other,
}

impl From<Value<'_>> for Assigned {
    fn from(value: Value<'_>) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Integer(number) => Self::Integer(number),
            Value::Text(text, _) => Self::Text(String::from_utf8_lossy(&text).into()),
            _ => Self::Other,
        }
    }
}

impl GateOption {
    const ALL: [Self; 14] = [
        Self::ReadYourWrites,
        Self::AllowScatter,
        Self::BatchReads,
        Self::QueryTimeout,
        Self::TransactionMode,
        Self::ConsistentReads,
        Self::DdlStrategy,
        Self::Autocommit,
        Self::WaitTimeout,
        Self::TrackSchema,
        Self::TrackStateChange,
        Self::TrackVariables,
        Self::TrackGtids,
        Self::TrackTransactionInfo,
    ];

    /// Those for which a backend connection has a value of the gate's instead of the client's.
    pub const MASKED: [Self; 4] =
        [Self::WaitTimeout, Self::TrackSchema, Self::TrackStateChange, Self::TrackVariables];

    pub fn name(self) -> &'static str {
        match self {
            Self::ReadYourWrites => "read_your_writes",
            Self::AllowScatter => "allow_scatter",
            Self::BatchReads => "batch_reads",
            Self::QueryTimeout => "query_timeout",
            Self::TransactionMode => "transaction_mode",
            Self::ConsistentReads => "consistent_reads",
            Self::DdlStrategy => "ddl_strategy",
            Self::Autocommit => "autocommit",
            Self::WaitTimeout => "wait_timeout",
            Self::TrackSchema => "session_track_schema",
            Self::TrackStateChange => "session_track_state_change",
            Self::TrackVariables => "session_track_system_variables",
            Self::TrackGtids => "session_track_gtids",
            Self::TrackTransactionInfo => "session_track_transaction_info",
        }
    }

    /// By its name in lower case, with or without a session's scope before it.
    pub fn named(name: &str) -> Option<Self> {
        let name = ["session.", "local."]
            .iter()
            .find_map(|scope| name.strip_prefix(scope))
            .unwrap_or(name);
        Self::ALL.into_iter().find(|option| option.name() == name)
    }

    /// Whether MySQL has the variable too.
    pub fn is_mysqls(self) -> bool {
        !matches!(
            self,
            Self::ReadYourWrites
                | Self::AllowScatter
                | Self::BatchReads
                | Self::QueryTimeout
                | Self::TransactionMode
                | Self::ConsistentReads
                | Self::DdlStrategy
        )
    }

    /// Whether a backend would give the wrong value for it, or none.
    pub fn is_unknown_to_backends(self) -> bool {
        !self.is_mysqls() || Self::MASKED.contains(&self)
    }

    /// The value as `SHOW VARIABLES` would give it, and a warning if that is not the one assigned.
    pub fn check(self, assigned: &Assigned) -> Result<(String, Option<ServerError>), ServerError> {
        let name = self.name();
        let word = match assigned {
            Assigned::Null => "NULL".into(),
            Assigned::Integer(number) => number.to_string(),
            Assigned::Text(text) => text.clone(),
            Assigned::Other => String::new(),
        };
        let wrong_value = || {
            let words = format!("Variable '{name}' can't be set to the value of '{word:.200}'");
            Code::WRONG_VALUE_FOR_VARIABLE.with(words)
        };
        let wrong_type = || {
            Code::WRONG_TYPE_FOR_VARIABLE
                .with(format!("Incorrect argument type to variable '{name}'"))
        };
        // The gate's own variables take numbers and TRUE in quotes too.
        let is_lenient = !self.is_mysqls() || matches!(assigned, Assigned::Integer(_));
        let switch = match word.to_uppercase().as_str() {
            "ON" => Some("ON"),
            "OFF" => Some("OFF"),
            "1" | "TRUE" if is_lenient => Some("ON"),
            "0" | "FALSE" if is_lenient => Some("OFF"),
            _ => None,
        };
        let value = match (self, assigned) {
            (_, Assigned::Other) if self.is_mysqls() => return Err(wrong_type()),
            (Self::QueryTimeout, _) => word.parse::<u32>().map_err(|_| wrong_value())?.to_string(),
            (Self::TransactionMode, _) => {
                TransactionMode::named(&word).ok_or_else(wrong_value)?.name().into()
            }
            (Self::DdlStrategy, Assigned::Text(text)) => match Strategy::parse(text) {
                Ok(None) => DIRECT.into(),
                Ok(Some(_)) => text.clone(),
                Err(why) => return Err(wrong_value().noting(why)),
            },
            (Self::DdlStrategy, _) => return Err(wrong_value()),
            (Self::WaitTimeout, Assigned::Integer(seconds)) => {
                let kept = (*seconds).clamp(1, MAX_WAIT_TIMEOUT);
                let words = format!("Truncated incorrect {name} value: '{seconds}'");
                return Ok((
                    kept.to_string(),
                    (kept != *seconds).then(|| Code::TRUNCATED.with(words)),
                ));
            }
            (Self::TrackVariables, Assigned::Null) => String::new(),
            (Self::TrackVariables, Assigned::Text(names)) if names.len() > MAX_TRACKED_BYTES => {
                return Err(wrong_value());
            }
            (Self::TrackVariables, Assigned::Text(names)) => match repeated_name(names) {
                Some(name) => {
                    return Err(
                        Code::DUPLICATE_LIST_ENTRY.with(format!("Duplicate entry '{name}'."))
                    );
                }
                None => names.clone(),
            },
            (Self::WaitTimeout | Self::TrackVariables, _) => return Err(wrong_type()),
            (Self::TrackGtids | Self::TrackTransactionInfo, _) if switch != Some("OFF") => {
                return Err(unsupported(format_args!(
                    "{name}, since a transaction may span servers"
                )));
            }
            _ => switch.ok_or_else(wrong_value)?.into(),
        };
        Ok((value, None))
    }
}

fn repeated_name(list: &str) -> Option<&str> {
    let mut seen = HashSet::new();
    list.split(',')
        .map(str::trim)
        .find(|name| !name.is_empty() && !seen.insert(name.to_lowercase()))
}

/// One of the parts that commas separate in a SET.
#[derive(Debug)]
pub enum SetPart {
    /// It assigns an option. The span is that of the value.
    Option(GateOption, Span),
    /// It is for MySQL.
    Other(Span),
}

/// The form of the value that a SET assigns.
#[derive(Debug)]
pub enum Operand {
    Default,
    /// A bare word, such as `ON`.
    Word(Assigned),
    Constant(Constant),
    /// Only MySQL can evaluate it.
    Expression,
}

impl Operand {
    pub fn of(text: &Text<'_>, span: Span) -> Result<Self, ServerError> {
        if span.is_empty() {
            return Err(syntax_error(text, span.start));
        }
        if let Some(constant) = expr::constant(text, span.clone()) {
            return Ok(Self::Constant(constant));
        }
        if span.len() > 1 || !text.is_name(span.start) {
            return Ok(Self::Expression);
        }
        Ok(match text.keyword(span.start).as_str() {
            "DEFAULT" => Self::Default,
            "TRUE" => Self::Word(Assigned::Integer(1)),
            "FALSE" => Self::Word(Assigned::Integer(0)),
            _ => Self::Word(text.name(span.start).map_or(Assigned::Other, Assigned::Text)),
        })
    }
}

fn assignment(text: &Text<'_>, part: &Span) -> Option<SetPart> {
    let at = text.past_any(part.start, &["SESSION", "LOCAL"]);
    let name = match text.kind(at)? {
        Kind::SystemVariable => text.variable(at)?,
        _ => text.name(at)?.to_lowercase(),
    };
    let option = GateOption::named(&name)?;
    text.is_any(at + 1, &["=", ":="]).then_some(SetPart::Option(option, at + 2..part.end))
}

pub fn set_parts(text: &Text<'_>) -> Vec<SetPart> {
    let parts = text.list(1..text.len()).into_iter();
    parts.map(|part| assignment(text, &part).unwrap_or(SetPart::Other(part))).collect()
}

pub fn sets_option(text: &Text<'_>) -> bool {
    text.list(1..text.len()).iter().any(|part| assignment(text, part).is_some())
}
