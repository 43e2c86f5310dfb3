//! A session's prepared statements, of the binary protocol and of SQL's `PREPARE`. A statement is
//! only its text: each execute is planned anew, and prepared on whichever connection it lands on.

use std::collections::HashMap;
use std::sync::Arc;

use crate::backend::failure::Failure;
use crate::gate::client::Cursor;
use crate::sql::control::syntax_error_at_end;
use crate::sql::lexer::Dialect;
use crate::sql::split::Lexed;
use crate::wire::error::{Code, ServerError};
use crate::wire::statement::ParamType;

const MAX_STATEMENTS: usize = 16_382;

/// The values that have arrived in pieces, by parameter, in order.
pub type LongData = Vec<(u16, Vec<u8>)>;

/// One of SQL's `PREPARE`.
#[derive(Clone)]
pub struct Named {
    pub lexed: Arc<Lexed>,
    /// See [`Statement::database`].
    pub database: Option<String>,
}

/// One of the binary protocol.
pub struct Statement {
    pub lexed: Arc<Lexed>,
    /// The database that was selected when it was prepared. Its tables stay those of that one.
    pub database: Option<String>,
    pub params: usize,
    pub types: Vec<ParamType>,
    /// Its open cursor, if the gate has the rows.
    pub cursor: Option<Box<Cursor>>,
    long_data: LongData,
    /// Long data has no reply, so its error waits for the execute.
    long_data_error: Option<ServerError>,
}

#[derive(Default)]
pub struct PreparedStatements {
    by_id: HashMap<u32, Statement, foldhash::fast::RandomState>,
    by_name: HashMap<String, Named>,
    last_id: u32,
    /// The size of all, with their long data.
    bytes: usize,
}

pub fn unknown_statement(name: impl std::fmt::Display, command: &str) -> ServerError {
    Code::UNKNOWN_STATEMENT
        .with(format!("Unknown prepared statement handler ({name}) given to {command}"))
}

impl PreparedStatements {
    /// Forgets all statements. Their ids are not used again.
    pub fn clear(&mut self) {
        *self = Self { last_id: self.last_id, ..Self::default() };
    }

    fn room(&self, max_packet_bytes: usize) -> usize {
        (max_packet_bytes * 2).saturating_sub(self.bytes)
    }

    /// Lexes a statement, if there is room to keep it.
    pub fn lex(
        &self,
        sql: &[u8],
        dialect: Dialect,
        max_packet_bytes: usize,
    ) -> Result<Lexed, Failure> {
        let lexed = Lexed::new(sql, dialect)?;
        if lexed.has_more {
            let error = syntax_error_at_end(&lexed.text());
            return Err(error.noting("prepare one statement at a time").into());
        }
        if self.by_id.len() + self.by_name.len() >= MAX_STATEMENTS
            || lexed.size_bytes() > self.room(max_packet_bytes)
        {
            let message = "a session may keep 16,382 prepared statements, of twice limits.max_packet in all; close some";
            return Err(Code::TOO_MANY_STATEMENTS.with(message).into());
        }
        Ok(lexed)
    }

    /// Returns the new statement's id.
    pub fn add(&mut self, lexed: Lexed, database: Option<String>, params: usize) -> u32 {
        self.last_id = self.last_id.wrapping_add(1);
        while self.last_id == 0 || self.by_id.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        self.bytes += lexed.size_bytes();
        let statement = Statement {
            lexed: Arc::new(lexed),
            database,
            params,
            types: Vec::new(),
            cursor: None,
            long_data: Vec::new(),
            long_data_error: None,
        };
        self.by_id.insert(self.last_id, statement);
        self.last_id
    }

    pub fn get(&mut self, id: u32) -> Option<&mut Statement> {
        self.by_id.get_mut(&id)
    }

    /// Closes the statement's cursor, and takes its long data or the error that came with that.
    pub fn reset(&mut self, id: u32) -> Option<(&mut Statement, Result<LongData, ServerError>)> {
        let statement = self.by_id.get_mut(&id)?;
        statement.cursor = None;
        let long_data = std::mem::take(&mut statement.long_data);
        self.bytes -= long_data.iter().map(|(_, data)| data.len()).sum::<usize>();
        let long_data = statement.long_data_error.take().map_or(Ok(long_data), Err);
        Some((statement, long_data))
    }

    pub fn close(&mut self, id: u32) {
        self.reset(id);
        if let Some(statement) = self.by_id.remove(&id) {
            self.bytes -= statement.lexed.size_bytes();
        }
    }

    pub fn add_long_data(&mut self, id: u32, param: u16, data: &[u8], max_packet_bytes: usize) {
        let room = self.room(max_packet_bytes);
        let Some(statement) = self.by_id.get_mut(&id) else { return };
        if usize::from(param) >= statement.params {
            let words = "Incorrect arguments to mysqld_stmt_send_long_data";
            statement.long_data_error = Some(Code::WRONG_ARGUMENTS.with(words));
        } else if data.len() > room {
            let words = "the long data is over twice limits.max_packet";
            statement.long_data_error = Some(Code::LIMIT_REACHED.with(words));
        } else {
            self.bytes += data.len();
            match statement.long_data.binary_search_by_key(&param, |(known, _)| *known) {
                Ok(found) => statement.long_data[found].1.extend_from_slice(data),
                Err(place) => statement.long_data.insert(place, (param, data.to_vec())),
            }
        }
    }

    pub fn add_named(&mut self, name: &str, lexed: Lexed, database: Option<String>) {
        self.remove_named(name);
        self.bytes += lexed.size_bytes() + name.len();
        self.by_name.insert(name.into(), Named { lexed: Arc::new(lexed), database });
    }

    pub fn get_named(&self, name: &str) -> Option<Named> {
        self.by_name.get(name).cloned()
    }

    /// False if there is none of that name.
    pub fn remove_named(&mut self, name: &str) -> bool {
        let removed = self.by_name.remove(name);
        self.bytes -= removed.as_ref().map_or(0, |own| own.lexed.size_bytes() + name.len());
        removed.is_some()
    }
}
