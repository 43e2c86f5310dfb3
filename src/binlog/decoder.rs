//! Turns a binlog into transactions: push its bytes in, pull items out.
//! It never gives a commit for a transaction that it could not read whole and verify.

use std::sync::Arc;

use super::error::Error;
use super::events::{Gtids, Query, Statement, kind};
use super::frames::{Frame, Frames, Header};
use super::images::{Images, RowsHeader};
use super::row::Change;
use super::table::Table;
use super::table_map::TableMaps;
use crate::gtid::Gtid;
use crate::sql::split::Lexed;
use crate::sql::text::ObjectName;

/// The header flag of an event that a reader need not understand.
const IGNORABLE: u16 = 0x80;

/// Every GTID gives one `Begin` and one `Commit`, also for DDL and when nothing in it is wanted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Item {
    Begin {
        gtid: Gtid,
        /// When it committed on the server where it began, in microseconds since 1970.
        committed_micros: u64,
    },
    /// At least one change. `table` is the same `Arc` for as long as the definition is cached.
    Rows {
        table: Arc<Table>,
        changes: Vec<Change>,
        /// Whether `foreign_key_checks` was on, so that InnoDB has run cascades, which it does not log.
        checks_keys: bool,
    },
    /// Alone in its transaction, except that rows follow the CREATE of a `CREATE TABLE … SELECT`.
    Statement(Statement),
    Xa(Xa),
    Commit,
    /// The server is idle, or is skipping what the position has. Never inside a transaction.
    Heartbeat,
}

/// A step of an XA transaction. A prepared one has two GTIDs: the first brings its rows, and a later
/// one says whether they count. Its xid is in the spelling that the server always gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Xa {
    /// It comes before the rows, and one of the next two after them.
    Start(String),
    Prepare,
    CommitOnePhase,
    /// Each of these is alone in its transaction.
    Commit(String),
    RollBack(String),
}

impl std::fmt::Display for Xa {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Start(xid) => write!(f, "XA START {xid}"),
            Self::Prepare => f.write_str("XA PREPARE"),
            Self::CommitOnePhase => f.write_str("XA COMMIT ONE PHASE"),
            Self::Commit(xid) => write!(f, "XA COMMIT {xid}"),
            Self::RollBack(xid) => write!(f, "XA ROLLBACK {xid}"),
        }
    }
}

/// Where in a transaction the decoder is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Between,
    /// After the GTID. A statement here is the whole transaction.
    Identified,
    Begun,
    /// The commit is due, as soon as any compressed event around it has passed its checksum.
    Ended,
}

/// One for each binlog connection, fed from the start of its dump.
pub struct Decoder {
    frames: Frames,
    gtids: Gtids,
    tables: TableMaps,
    stage: Stage,
    /// The rows that are left in the current event, and whether their keys were checked.
    images: Option<(Images, bool)>,
    /// A table whose rows this transaction has given.
    changed: Option<Arc<Table>>,
    failure: Option<Error>,
}

impl Decoder {
    /// `wanted` gets a database and a table name, and its answers are cached. The rows of other
    /// tables are skipped undecoded.
    pub fn new(wanted: impl Fn(&str, &str) -> bool + Send + 'static) -> Self {
        Self {
            frames: Frames::new(),
            gtids: Gtids::default(),
            tables: TableMaps::new(Box::new(wanted)),
            stage: Stage::Between,
            images: None,
            changed: None,
            failure: None,
        }
    }

    /// Sets the size of the largest event to hold in memory; the default is 1 GiB. For a
    /// compressed transaction it applies to each event inside.
    pub fn with_event_limit(mut self, bytes: usize) -> Self {
        self.frames.limit_bytes = bytes;
        self
    }

    /// Adds the next bytes of the binlog: an event, several, or any piece of one. They are kept
    /// until read, so pull until there is nothing more before pushing again.
    pub fn push(&mut self, bytes: &[u8]) {
        if self.failure.is_none() {
            self.frames.push(bytes);
        }
    }

    /// The next item, or `None` until more is pushed. After an error it gives only that error.
    pub fn pull(&mut self) -> Result<Option<Item>, Error> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => self.next_item().inspect_err(|error| self.failure = Some(error.clone())),
        }
    }

    fn next_item(&mut self) -> Result<Option<Item>, Error> {
        loop {
            if let Some((images, checks_keys)) = &mut self.images {
                let changes = images.next_batch(self.frames.body())?;
                if !changes.is_empty() {
                    let table = images.table().clone();
                    self.changed.get_or_insert_with(|| table.clone());
                    return Ok(Some(Item::Rows { table, changes, checks_keys: *checks_keys }));
                }
                self.images = None;
            }
            if self.stage == Stage::Ended && !self.frames.in_payload() {
                (self.stage, self.changed) = (Stage::Between, None);
                self.tables.end_statement();
                return Ok(Some(Item::Commit));
            }
            match self.frames.advance()? {
                None => return Ok(None),
                Some(Frame::PayloadEnd) => {}
                Some(Frame::Event(header)) => {
                    if let Some(item) = self.event(header)? {
                        return Ok(Some(item));
                    }
                }
            }
        }
    }

    fn event(&mut self, header: Header) -> Result<Option<Item>, Error> {
        let body = self.frames.body();
        match (header.kind, self.stage) {
            (kind::GTID | kind::TAGGED_GTID, Stage::Between) => {
                let (gtid, committed_micros) = match header.kind {
                    kind::GTID => self.gtids.plain(body),
                    _ => Gtids::tagged(body),
                }?;
                self.stage = Stage::Identified;
                return Ok(Some(Item::Begin { gtid, committed_micros }));
            }
            (kind::QUERY, Stage::Identified | Stage::Begun) => return self.query(),
            (kind::TABLE_MAP, Stage::Begun) => self.tables.map(body)?,
            (
                kind::WRITE_ROWS_V1..=kind::DELETE_ROWS_V1
                | kind::WRITE_ROWS..=kind::DELETE_ROWS
                | kind::PARTIAL_UPDATE_ROWS,
                Stage::Begun,
            ) => {
                let rows = RowsHeader::parse(body)?;
                if let Some(layout) = self.tables.get(rows.table_id)? {
                    self.images =
                        Some((Images::open(header.kind, body, layout)?, rows.checks_keys));
                }
                if rows.ends_statement {
                    self.tables.end_statement();
                }
            }
            (kind::XID, Stage::Begun) => self.stage = Stage::Ended,
            (kind::XA_PREPARE, Stage::Begun) => {
                let step = if body.first() == Some(&1) { Xa::CommitOnePhase } else { Xa::Prepare };
                self.stage = Stage::Ended;
                return Ok(Some(Item::Xa(step)));
            }
            (kind::HEARTBEAT | kind::HEARTBEAT_V2, stage) => {
                return Ok((stage == Stage::Between).then_some(Item::Heartbeat));
            }
            (kind::ANONYMOUS_GTID, _) => return Err(Error::NoGtid),
            (kind::INCIDENT, _) => return Err(Error::Incident),
            (kind::EXECUTE_LOAD_QUERY, Stage::Begun) => {
                self.check_unwanted(&Query::parse(header.kind, body)?)?;
            }
            (other, _) if kind::OF_NO_USE.contains(&other) || header.flags & IGNORABLE != 0 => {}
            (other, _) => return Err(Error::UnexpectedEvent(other)),
        }
        Ok(None)
    }

    /// The server writes the statements that steer a transaction itself, always spelled alike.
    fn query(&mut self) -> Result<Option<Item>, Error> {
        const CREATE_END: &[u8] = b" START TRANSACTION";
        let query = Query::parse(kind::QUERY, self.frames.body())?;
        let starts = |words: &str| query.sql.starts_with(words.as_bytes());
        if starts("ROLLBACK")
            && let Some(table) = &self.changed
        {
            return Err(Error::LoggedRollback { table: table.to_string() });
        }
        let xid = |verb: &str| {
            let xid = query.sql.strip_prefix(verb.as_bytes())?;
            Some(String::from_utf8_lossy(xid).into_owned())
        };
        if let Some(xid) = xid("XA START ") {
            self.stage = Stage::Begun;
            return Ok(Some(Item::Xa(Xa::Start(xid))));
        }
        let end = xid("XA COMMIT ").map(Xa::Commit).or(xid("XA ROLLBACK ").map(Xa::RollBack));
        if let Some(end) = end.filter(|_| self.stage == Stage::Identified) {
            self.stage = Stage::Ended;
            return Ok(Some(Item::Xa(end)));
        }
        match query.sql {
            b"BEGIN" => self.stage = Stage::Begun,
            b"COMMIT" | b"ROLLBACK" => self.stage = Stage::Ended,
            _ if self.stage == Stage::Identified => {
                self.stage = Stage::Ended;
                return Ok(Some(Item::Statement(query.statement()?)));
            }
            sql if starts("CREATE TABLE ") && sql.ends_with(CREATE_END) => {
                let create = sql.strip_suffix(CREATE_END).unwrap_or(sql);
                return Ok(Some(Item::Statement(query.with_utf8_text(create)?)));
            }
            _ if ["SAVEPOINT ", "ROLLBACK TO ", "XA END ", "DROP TEMPORARY "]
                .into_iter()
                .any(starts) => {}
            _ => self.check_unwanted(&query)?,
        }
        Ok(None)
    }

    /// A write that is logged as a statement can be skipped only if nothing in it can name a wanted table.
    fn check_unwanted(&self, query: &Query<'_>) -> Result<(), Error> {
        let Statement { database, sql, dialect, .. } = query.statement()?;
        let lexed = Lexed::whole(sql, dialect).map_err(|_| Error::StatementFormat)?;
        let is_wanted = |object: ObjectName| {
            let database = object.database.as_ref().unwrap_or(&database);
            // The server may ignore the case of names.
            self.tables.is_wanted(database, &object.name)
                || self.tables.is_wanted(&database.to_lowercase(), &object.name.to_lowercase())
        };
        if lexed.text().possible_objects().any(is_wanted) {
            Err(Error::StatementFormat)
        } else {
            Ok(())
        }
    }
}
