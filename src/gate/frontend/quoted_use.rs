//! Follows the `mysql` client through a `use` with quotes. It sends the statement, asks for `DATABASE()`,
//! goes back to any earlier database, asks again, and selects the first answer. That names the keyspace
//! alone, so the last step would drop the shard or the tablet type that the user has asked for.

use crate::gate::session::target::Target;

const QUESTION: &[u8] = b"SELECT DATABASE()";

#[derive(Debug, Default)]
pub enum QuotedUse {
    #[default]
    None,
    Sent,
    /// With what the statement has selected.
    AskedOnce(Box<Target>),
    AskedTwice(Box<Target>),
}

impl QuotedUse {
    pub fn handle_query(&mut self, sql: &[u8], current: &Target) {
        *self = match std::mem::take(self) {
            Self::Sent if sql == QUESTION => Self::AskedOnce(Box::new(current.clone())),
            Self::AskedOnce(used) if sql == QUESTION => Self::AskedTwice(used),
            _ if sql.get(..3).is_some_and(|word| word.eq_ignore_ascii_case(b"use")) => Self::Sent,
            _ => Self::None,
        };
    }

    /// For a `COM_INIT_DB`. Returns the target that it stands for, if it is that last step.
    pub fn handle_init_db(&mut self, name: &[u8]) -> Option<String> {
        match std::mem::take(self) {
            Self::AskedTwice(used) if used.database.as_ref()?.as_bytes() == name => {
                return used.name();
            }
            asked @ Self::AskedOnce(_) => *self = asked,
            _ => {}
        }
        None
    }
}
