//! One pooled connection: what it has been told, and the exchange of a request for a reply.
//! A connection whose reply was not read to its end is never used again.

use std::collections::HashMap;
use std::sync::Arc;

use super::access::Identity;
use super::failure::Failure;
use super::settings::{NET_WRITE_TIMEOUT, Settings};
use crate::net::Link;
use crate::wire::codec::{MAX_FRAME, Malformed};
use crate::wire::error::ServerError;
use crate::wire::ok::OkPacket;
use crate::wire::reply::{Part, Scanner};
use crate::wire::rows::{Column, Rows};
use crate::wire::statement::PrepareOk;
use crate::wire::{command, status};

/// With 64 connections this is half of MySQL's default `max_prepared_stmt_count`.
const MAX_STATEMENTS: usize = 128;
const MAX_STATEMENT_BYTES: usize = 1 << 20;
/// Bounds the answer to one of the gate's own questions.
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// With variables tracked, MySQL reports `statement_id` with every reply, which costs it 4% of a point
/// select. So after this many plain statements in a row it tracks only whether anything has changed.
const PLAIN_STREAK: u32 = 100;

const ON_CONNECT: &str = "SET SESSION session_track_system_variables='*', session_track_state_change=ON, \
    session_track_schema=OFF, session_track_transaction_info=OFF";

/// A statement as MySQL prepared it.
#[derive(Debug, Clone, Default)]
pub struct Prepared {
    pub head: PrepareOk,
    pub params: Vec<Vec<u8>>,
    pub columns: Vec<Vec<u8>>,
}

#[derive(Debug)]
pub struct Connection {
    pub link: Link,
    /// The tablet, for messages.
    pub place: Arc<str>,
    pub thread_id: u32,
    pub identity: Arc<Identity>,
    pub settings: Settings,
    /// The session whose variables or other leftovers it holds. Any other must reset it first.
    pub dirty_owner: Option<u64>,
    /// As of the last OK.
    pub status: u16,
    /// Whether a request is under way, or was cut short.
    pub busy: bool,
    /// Whether the gate has prepared or closed a statement, which MySQL reports as a change of state.
    pub changed_by_gate: bool,
    tracks_variables: bool,
    plain_streak: u32,
    /// Statement id and time of last use, by text. All were prepared under `prepared_under`.
    statements: HashMap<Box<[u8]>, (u32, u64), foldhash::fast::RandomState>,
    prepared_under: Settings,
    clock: u64,
}

impl Connection {
    pub(super) async fn new(
        link: Link,
        place: Arc<str>,
        thread_id: u32,
        identity: Arc<Identity>,
    ) -> Result<Self, Failure> {
        let mut connection = Self::over(link, place, thread_id, identity);
        connection.initialize().await?;
        Ok(connection)
    }

    pub fn over(link: Link, place: Arc<str>, thread_id: u32, identity: Arc<Identity>) -> Self {
        Self {
            link,
            place,
            thread_id,
            identity,
            settings: Settings::default(),
            dirty_owner: None,
            status: 0,
            busy: false,
            changed_by_gate: false,
            tracks_variables: true,
            plain_streak: 0,
            statements: HashMap::default(),
            prepared_under: Settings::default(),
            clock: 0,
        }
    }

    pub fn in_transaction(&self) -> bool {
        self.status & status::IN_TRANSACTION != 0
    }

    /// Sends what is in the link's outbox.
    pub async fn send(&mut self) -> Result<(), Failure> {
        self.busy = true;
        // A write that fails has not delivered its last byte, so MySQL runs nothing.
        self.link.flush().await.map_err(|error| Failure::not_sent(&self.place, error))
    }

    pub async fn fill(&mut self) -> Result<(), Failure> {
        self.link.fill().await.map_err(|error| Failure::unanswered(&self.place, error))
    }

    pub fn garbled(&self, malformed: Malformed) -> Failure {
        Failure::unanswered(&self.place, malformed)
    }

    /// Takes note of the OK that ends a result.
    pub fn ended(&mut self, ok: &mut OkPacket) {
        if std::mem::take(&mut self.changed_by_gate) {
            ok.tracked.take_if(|tracked| tracked.variables.is_empty());
        }
        self.status = ok.status;
        self.busy = ok.status & status::MORE_RESULTS != 0;
    }

    /// Takes note of the error that ends a reply.
    pub fn failed(&mut self, error: ServerError) -> Failure {
        if error.ends_connection() && !error.is(crate::wire::error::Code::PACKET_TOO_LARGE) {
            return Failure::unanswered(&self.place, error);
        }
        self.busy = error.ends_connection();
        error.into()
    }

    pub async fn packet(&mut self) -> Result<Vec<u8>, Failure> {
        let mut packet = Vec::new();
        self.link
            .packet(&mut packet, MAX_ANSWER_BYTES)
            .await
            .map_err(|error| Failure::unanswered(&self.place, error))?;
        if packet.first() == Some(&0xff) {
            return Err(self.failed(ServerError::parse(&packet).map_err(|bad| self.garbled(bad))?));
        }
        Ok(packet)
    }

    /// Runs one of the gate's own statements and returns its rows.
    pub async fn query(&mut self, sql: impl AsRef<[u8]>) -> Result<(Rows, OkPacket), Failure> {
        self.link.out.command(command::QUERY, sql.as_ref());
        self.answer().await
    }

    pub async fn execute(&mut self, sql: impl AsRef<[u8]>) -> Result<OkPacket, Failure> {
        Ok(self.query(sql).await?.1)
    }

    /// Sends what is in the outbox and reads the whole reply.
    pub async fn answer(&mut self) -> Result<(Rows, OkPacket), Failure> {
        self.send().await?;
        let (mut scanner, mut rows, mut size) = (Scanner::default(), Rows::default(), 0);
        loop {
            let packet = self.packet().await?;
            size += packet.len();
            let mut read = || match scanner.next(&packet)? {
                _ if size > MAX_ANSWER_BYTES || packet.len() >= MAX_FRAME => Err(Malformed),
                Part::ColumnCount => Ok(None),
                Part::Column => {
                    Column::parse(&packet).map(|column| rows.columns.push(column)).map(|()| None)
                }
                Part::Row => rows.push_text_row(&packet).map(|()| None),
                Part::Ok | Part::End => OkPacket::parse(&packet).map(Some),
                Part::Error | Part::RestOfRow | Part::FileRequest => Err(Malformed),
            };
            if let Some(mut ok) = read().map_err(|bad| self.garbled(bad))? {
                self.ended(&mut ok);
                return Ok((rows, ok));
            }
        }
    }

    /// Takes note of the next statement, and says whether [`Self::track`] is due before it.
    pub fn expect(&mut self, is_plain: bool) -> bool {
        // Only a variable's name would tell a statement's change from the gate's own.
        let counts = is_plain && !self.changed_by_gate;
        self.plain_streak = if counts { self.plain_streak.saturating_add(1) } else { 0 };
        self.tracks_variables != (self.plain_streak < PLAIN_STREAK)
    }

    pub async fn track(&mut self) -> Result<(), Failure> {
        let wanted = self.plain_streak < PLAIN_STREAK;
        if self.tracks_variables != wanted {
            let names = if wanted { "*" } else { "" };
            self.execute(format!("SET SESSION session_track_system_variables='{names}'")).await?;
            self.tracks_variables = wanted;
        }
        Ok(())
    }

    async fn initialize(&mut self) -> Result<(), Failure> {
        self.execute(format!("{ON_CONNECT}, net_write_timeout={NET_WRITE_TIMEOUT}")).await.map(drop)
    }

    pub async fn configure(&mut self, settings: &Settings) -> Result<(), Failure> {
        while self.settings != *settings {
            let Some(assignments) = settings.assignments_from(&self.settings) else {
                self.reset().await?;
                continue;
            };
            self.execute(format!("SET {}", assignments.join(","))).await?;
            self.settings = settings.clone();
        }
        Ok(())
    }

    /// Rolls back and forgets everything that any session left here.
    pub async fn reset(&mut self) -> Result<(), Failure> {
        self.link.out.command(command::RESET_CONNECTION, b"");
        self.answer().await?;
        self.statements.clear();
        self.settings = Settings::default();
        self.initialize().await?;
        (self.dirty_owner, self.tracks_variables, self.plain_streak) = (None, true, 0);
        Ok(())
    }

    /// Prepares a statement that the caller will close or [`Self::remember`].
    pub async fn prepare(&mut self, sql: &[u8]) -> Result<Prepared, Failure> {
        self.expect(false);
        self.track().await?;
        self.changed_by_gate = true;
        self.link.out.command(command::STMT_PREPARE, sql);
        self.send().await?;
        let head = PrepareOk::parse(&self.packet().await?).map_err(|bad| self.garbled(bad))?;
        let mut prepared = Prepared { head, ..Prepared::default() };
        for _ in 0..head.params {
            prepared.params.push(self.packet().await?);
        }
        for _ in 0..head.columns {
            prepared.columns.push(self.packet().await?);
        }
        self.busy = false;
        Ok(prepared)
    }

    /// Closing has no reply, so it travels with the next request.
    pub fn close_statement(&mut self, id: u32) {
        self.changed_by_gate = true;
        self.link.out.command(command::STMT_CLOSE, &id.to_le_bytes());
    }

    /// The id of a statement that is prepared already.
    pub fn statement(&mut self, sql: &[u8]) -> Option<u32> {
        if self.prepared_under != self.settings {
            // These decide how a statement's text was read, once and for all.
            const PARSING: [&str; 4] = [
                "sql_mode",
                "character_set_client",
                "collation_connection",
                "div_precision_increment",
            ];
            if PARSING.iter().any(|name| self.prepared_under.get(name) != self.settings.get(name)) {
                std::mem::take(&mut self.statements)
                    .into_values()
                    .for_each(|(id, _)| self.close_statement(id));
            }
            self.prepared_under = self.settings.clone();
        }
        self.clock += 1;
        let (id, used) = self.statements.get_mut(sql)?;
        *used = self.clock;
        Some(*id)
    }

    /// Keeps a statement for later use, at the cost of those unused for longest.
    pub fn remember(&mut self, sql: &[u8], id: u32) {
        if let Some(old) = self.statement(sql) {
            self.close_statement(old);
        }
        while self.statements.len() >= MAX_STATEMENTS
            || self.statements.keys().map(|sql| sql.len()).sum::<usize>() > MAX_STATEMENT_BYTES
        {
            let oldest = self.statements.values().map(|(_, used)| *used).min();
            let evicted: Vec<_> =
                self.statements.extract_if(|_, (_, used)| Some(*used) == oldest).collect();
            evicted.into_iter().for_each(|(_, (id, _))| self.close_statement(id));
        }
        self.statements.insert(sql.into(), (id, self.clock));
    }
}
