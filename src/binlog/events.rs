//! The events that carry no rows: a transaction's id, and statements.

use std::sync::Arc;

use super::charset::Charset;
use super::number::little_endian;
use crate::gtid::Gtid;
use crate::sql::lexer::Dialect;
use crate::wire::codec::{Malformed, Reader};

/// Type codes of events.
pub mod kind {
    pub const QUERY: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ROTATE: u8 = 4;
    pub const INTVAR: u8 = 5;
    pub const APPEND_BLOCK: u8 = 9;
    pub const DELETE_FILE: u8 = 11;
    pub const RAND: u8 = 13;
    pub const USER_VAR: u8 = 14;
    pub const FORMAT_DESCRIPTION: u8 = 15;
    pub const XID: u8 = 16;
    pub const BEGIN_LOAD_QUERY: u8 = 17;
    pub const EXECUTE_LOAD_QUERY: u8 = 18;
    pub const TABLE_MAP: u8 = 19;
    pub const WRITE_ROWS_V1: u8 = 23;
    pub const UPDATE_ROWS_V1: u8 = 24;
    pub const DELETE_ROWS_V1: u8 = 25;
    pub const INCIDENT: u8 = 26;
    pub const HEARTBEAT: u8 = 27;
    pub const ROWS_QUERY: u8 = 29;
    pub const WRITE_ROWS: u8 = 30;
    pub const UPDATE_ROWS: u8 = 31;
    pub const DELETE_ROWS: u8 = 32;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const PREVIOUS_GTIDS: u8 = 35;
    pub const TRANSACTION_CONTEXT: u8 = 36;
    pub const VIEW_CHANGE: u8 = 37;
    pub const XA_PREPARE: u8 = 38;
    pub const PARTIAL_UPDATE_ROWS: u8 = 39;
    pub const TRANSACTION_PAYLOAD: u8 = 40;
    pub const HEARTBEAT_V2: u8 = 41;
    pub const TAGGED_GTID: u8 = 42;

    /// Events that tell a reader of rows nothing.
    pub const OF_NO_USE: [u8; 13] = [
        BEGIN_LOAD_QUERY,
        APPEND_BLOCK,
        DELETE_FILE,
        STOP,
        ROTATE,
        FORMAT_DESCRIPTION,
        PREVIOUS_GTIDS,
        INTVAR,
        RAND,
        USER_VAR,
        ROWS_QUERY,
        TRANSACTION_CONTEXT,
        VIEW_CHANGE,
    ];
}

/// Reads GTID events. It keeps the text of the last source, which seldom changes.
#[derive(Debug, Default)]
pub struct Gtids {
    last: Option<(u128, Arc<str>)>,
}

impl Gtids {
    /// The id, and when the transaction first committed, in microseconds since 1970.
    pub fn plain(&mut self, body: &[u8]) -> Result<(Gtid, u64), Malformed> {
        const ORIGINAL_FOLLOWS: u64 = 1 << 55;
        let mut reader = Reader(body);
        let _flags = reader.u8()?;
        let uuid = reader.take(16)?.iter().fold(0, |uuid, byte| uuid << 8 | u128::from(*byte));
        let number = little_endian(&mut reader, 8)?;
        let _logical_clock = reader.take(17)?;
        let here = little_endian(&mut reader, 7)?;
        let original = match here & ORIGINAL_FOLLOWS {
            0 => 0,
            _ => little_endian(&mut reader, 7)?,
        };
        let source = match &self.last {
            Some((known, source)) if *known == uuid => source,
            _ => &self.last.insert((uuid, uuid_text(uuid).into())).1,
        };
        identified(source.clone(), number, original, here & !ORIGINAL_FOLLOWS)
    }

    /// The same for an event of 8.3 or later with a tag, which is a list of numbered fields.
    pub fn tagged(body: &[u8]) -> Result<(Gtid, u64), Malformed> {
        let mut reader = Reader(body);
        for _version_size_and_last_required_field in 0..3 {
            prefixed(&mut reader)?;
        }
        let (mut uuid, mut tag, mut number, mut here, mut original) = (0, &b""[..], 0, 0, 0);
        while !reader.is_empty() {
            match prefixed(&mut reader)? {
                0 | 4 | 5 => drop(prefixed(&mut reader)?),
                1 => {
                    for _ in 0..16 {
                        uuid = uuid << 8 | u128::from(prefixed(&mut reader)? as u8);
                    }
                }
                // The lowest bit is the sign.
                2 => number = prefixed(&mut reader)?.rotate_right(1),
                3 => tag = prefixed(&mut reader).and_then(|size| reader.take(size as usize))?,
                6 => here = prefixed(&mut reader)?,
                7 => original = prefixed(&mut reader)?,
                _ => break,
            }
        }
        if tag.len() > 32 || !tag.iter().all(|byte| *byte == b'_' || byte.is_ascii_alphanumeric()) {
            return Err(Malformed);
        }
        let mut source = uuid_text(uuid);
        if !tag.is_empty() {
            source.push(':');
            source.extend(tag.iter().map(|byte| char::from(byte.to_ascii_lowercase())));
        }
        identified(source.into(), number, original, here)
    }
}

fn identified(
    source: Arc<str>,
    number: u64,
    original: u64,
    here: u64,
) -> Result<(Gtid, u64), Malformed> {
    if number == 0 || i64::try_from(number).is_err() {
        return Err(Malformed);
    }
    Ok((Gtid { source, number }, if original == 0 { here } else { original }))
}

fn uuid_text(uuid: u128) -> String {
    let mut text = format!("{uuid:032x}");
    for at in [20, 16, 12, 8] {
        text.insert(at, '-');
    }
    text
}

/// An integer whose first byte ends in as many one bits as further bytes follow.
fn prefixed(reader: &mut Reader<'_>) -> Result<u64, Malformed> {
    let more = reader.0.first().ok_or(Malformed)?.trailing_ones() as usize;
    if more == 8 {
        reader.u8()?;
        return little_endian(reader, 8);
    }
    Ok(little_endian(reader, more + 1)? >> (more + 1))
}

/// DDL, or another statement that changes no rows, such as GRANT.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Statement {
    /// The session's default database; empty if it had none.
    pub database: String,
    pub sql: String,
    /// Whether `sql` lost bytes that are not text, as in a binary default value.
    /// If so it may be shown, but must not be run.
    pub lossy: bool,
    /// How to lex `sql`.
    pub dialect: Dialect,
}

pub struct Query<'a> {
    settings: &'a [u8],
    database: &'a [u8],
    pub sql: &'a [u8],
}

impl<'a> Query<'a> {
    /// `kind` is that of a plain statement, or of a LOAD DATA.
    pub fn parse(kind: u8, body: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(body);
        let _thread_and_duration = reader.take(8)?;
        let (database_length, _error, settings_length) =
            (reader.u8()?, reader.u16()?, reader.u16()?);
        if kind == kind::EXECUTE_LOAD_QUERY {
            let _file = reader.take(13)?;
        }
        let settings = reader.take(settings_length.into())?;
        let database = reader.take(database_length.into())?;
        reader.u8()?;
        Ok(Self { settings, database, sql: reader.0 })
    }

    /// Converts the text from the character set of the client that sent it.
    pub fn statement(&self) -> Result<Statement, Malformed> {
        let (dialect, charset) = self.session()?;
        Ok(self.converted(self.sql, charset, dialect))
    }

    /// For the CREATE that the server writes for a `CREATE TABLE … SELECT`. It is UTF-8, although
    /// the event names the client's character set.
    pub fn with_utf8_text(&self, sql: &[u8]) -> Result<Statement, Malformed> {
        Ok(self.converted(sql, Charset::BINARY, self.session()?.0))
    }

    fn converted(&self, bytes: &[u8], charset: Charset, dialect: Dialect) -> Statement {
        let sql = charset.to_utf8(bytes).into_owned();
        let marks = memchr::memchr_iter(b'?', bytes).count();
        let lossy = sql.as_bytes() != bytes && sql.matches(['?', '\u{fffd}']).count() > marks;
        let database = String::from_utf8_lossy(self.database).into_owned();
        Statement { database, sql, lossy, dialect }
    }

    fn session(&self) -> Result<(Dialect, Charset), Malformed> {
        const ANSI_QUOTES: u64 = 1 << 2;
        const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
        let (mut reader, mut sql_mode, mut charset) = (Reader(self.settings), 0, None);
        // The server writes the character sets after these settings and before all others.
        while !reader.is_empty() {
            match reader.u8()? {
                0 | 3 => drop(reader.u32()?),
                1 => sql_mode = little_endian(&mut reader, 8)?,
                6 => drop(reader.string()?),
                4 => {
                    charset = Charset::of_collation(reader.u16()?);
                    break;
                }
                _ => break,
            }
        }
        let dialect = Dialect {
            ansi_quotes: sql_mode & ANSI_QUOTES != 0,
            backslash_escapes: sql_mode & NO_BACKSLASH_ESCAPES == 0,
            ..Dialect::default()
        };
        Ok((dialect, charset.unwrap_or(Charset::BINARY)))
    }
}
