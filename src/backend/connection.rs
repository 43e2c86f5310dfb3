//! One connection to MySQL: what it has been told, and the exchange of a request for a reply.
//! A connection whose reply was not read to its end is never used again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::access::Identity;
use super::exchange::Exchange;
use super::failure::{Failure, FailureKind, Progress};
use super::settings::{NET_WRITE_TIMEOUT, Settings, Undo};
use super::statements::{Arguments, StatementCache};
use crate::net::Link;
use crate::wire::codec::{MAX_FRAME, Malformed};
use crate::wire::error::{Code, ServerError};
use crate::wire::ok::{OkPacket, Tracked};
use crate::wire::reply::{Part, Scanner};
use crate::wire::rows::{Column, Rows};
use crate::wire::statement::PrepareOk;
use crate::wire::{command, status};

/// Bounds the answer to one of the gate's own questions.
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// With variables tracked, MySQL reports `statement_id` with every reply, which costs it 4% of a point
/// select. So after this many plain statements in a row it tracks only whether anything has changed.
const PLAIN_STREAK: u32 = 100;

/// The variables that are the gate's own on every connection, whatever a client sets. MySQL must not
/// close a connection that holds an idle client's locks, so the gate keeps `wait_timeout` itself.
const GATE_VARIABLES: &str = "session_track_system_variables='*', session_track_state_change=ON, \
    session_track_schema=OFF, session_track_transaction_info=OFF, wait_timeout=2147483";

/// A statement as MySQL prepared it.
#[derive(Debug, Clone, Default)]
pub struct Prepared {
    pub head: PrepareOk,
    pub params: Vec<Vec<u8>>,
    pub columns: Vec<Vec<u8>>,
}

/// When the statements that make a connection ready are sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setup {
    /// Each waits for its answer, since the next must not run if it has failed.
    InTurn,
    /// In one write with a read that does no harm in any case. If one fails, the connection is lost.
    WithRead,
}

/// A statement that has not been answered, and whose failure has not stopped the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Queued {
    Rows { allowed_warnings: usize },
    Setup,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    AwaitingReply,
    /// It is lost, or in a state that the gate does not know. It can only be closed.
    Broken,
}

#[derive(Debug)]
pub struct Connection {
    pub link: Link,
    /// The shard and the tablet, for messages.
    pub label: Arc<str>,
    pub thread_id: u32,
    pub opened: Instant,
    pub exchange: Exchange,
    pub identity: Arc<Identity>,
    /// The session whose variables or other leftovers it holds. Any other must reset it first.
    pub dirty_owner: Option<u64>,
    /// Whether its account has been seen to have the rights for an atomic commit.
    pub may_decide: bool,
    /// What a procedure has reported with its results so far. MySQL says it only once, so it waits
    /// here for the reply's end, which may be an error.
    pub earlier_changes: Option<Box<Tracked>>,
    /// The temporary tables that gathers keep here, empty, by name and definition. The last was used last.
    pub scratch_tables: Vec<(String, Arc<str>)>,
    queued: VecDeque<Queued>,
    /// How many of those have been sent.
    queued_and_sent: usize,
    state: State,
    settings: Settings,
    /// MySQL's status bits as of the last OK.
    status: u16,
    /// Whether the gate has prepared or closed a statement, which MySQL reports as a change of state.
    changed_by_gate: bool,
    tracks_variables: bool,
    plain_streak: u32,
    /// All were prepared under `prepared_under`.
    statements: StatementCache,
    prepared_under: Settings,
}

impl Connection {
    pub fn new(link: Link, label: Arc<str>, thread_id: u32, identity: Arc<Identity>) -> Self {
        Self {
            link,
            label,
            thread_id,
            opened: Instant::now(),
            exchange: Exchange::new(Instant::now()),
            identity,
            dirty_owner: None,
            may_decide: false,
            earlier_changes: None,
            scratch_tables: Vec::new(),
            queued: VecDeque::new(),
            queued_and_sent: 0,
            state: State::Idle,
            settings: Settings::default(),
            status: 0,
            changed_by_gate: false,
            tracks_variables: true,
            plain_streak: 0,
            statements: StatementCache::default(),
            prepared_under: Settings::default(),
        }
    }

    /// Sets up a connection that is new, or has just been reset.
    pub(super) async fn initialize(&mut self) -> Result<(), Failure> {
        self.set_gate_variables(&format!(", net_write_timeout={NET_WRITE_TIMEOUT}, autocommit=ON"))
            .await
    }

    /// Puts the gate's own variables back after something else has set one.
    pub async fn restore_gate_variables(&mut self) -> Result<(), Failure> {
        self.set_gate_variables("").await
    }

    async fn set_gate_variables(&mut self, more: &str) -> Result<(), Failure> {
        self.execute(format!("SET SESSION {GATE_VARIABLES}{more}")).await?;
        self.tracks_variables = true;
        self.plain_streak = 0;
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        self.state == State::Idle
    }

    pub fn is_broken(&self) -> bool {
        self.state == State::Broken
    }

    pub fn set_broken(&mut self) {
        self.state = State::Broken;
    }

    /// Whether it is idle and its server has not hung up. If not, it is broken from now on.
    pub fn check_idle(&mut self) -> bool {
        if !(self.is_idle() && self.link.is_quiet()) {
            self.set_broken();
        }
        self.is_idle()
    }

    pub fn in_transaction(&self) -> bool {
        self.status & status::IN_TRANSACTION != 0
    }

    pub fn autocommit(&self) -> bool {
        self.status & status::AUTOCOMMIT != 0
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Records variables that a statement has set here.
    pub fn note_settings<'a>(
        &mut self,
        changes: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) {
        self.settings = self.settings.with(changes);
    }

    /// Sends what is in the link's outbox.
    pub async fn send(&mut self) -> Result<(), Failure> {
        if self.is_broken() {
            return Err(self.unsent("connection lost"));
        }
        if self.is_idle() {
            self.exchange = Exchange::new(Instant::now());
        }
        self.state = State::AwaitingReply;
        // A write that fails has not delivered its last byte, so MySQL runs nothing.
        self.link.flush().await.map_err(|error| self.unsent(error))?;
        match self.queued.len() {
            0 => Ok(()),
            count => crate::cold::cold(self.read_queued(count)).await,
        }
    }

    /// Has a statement of the gate's own, which gives no rows, travel with the next request. That
    /// request runs even if this one fails, so it must do no harm then: its reply is never read, and
    /// the connection is closed.
    pub fn queue(&mut self, sql: &[u8], allowed_warnings: usize) {
        self.link.out.command(command::QUERY, sql);
        self.queued.push_back(Queued::Rows { allowed_warnings });
    }

    /// Runs a statement that makes the connection ready.
    pub async fn set_up(&mut self, sql: impl AsRef<[u8]>, setup: Setup) -> Result<(), Failure> {
        if setup == Setup::InTurn {
            return self.execute(sql).await.map(drop);
        }
        self.link.out.command(command::QUERY, sql.as_ref());
        self.queued.push_back(Queued::Setup);
        Ok(())
    }

    /// Sends what was to travel with a read that is not sent after all.
    pub async fn finish_setup(&mut self) {
        if self.queued.contains(&Queued::Setup) && self.execute("DO 0").await.is_err() {
            self.set_broken();
        }
    }

    /// Sends the queued statements, and waits only for those that were sent before.
    pub async fn send_queued(&mut self) -> Result<(), Failure> {
        self.read_queued(self.queued_and_sent).await?;
        self.link.flush().await.map_err(|error| self.unsent(error))?;
        self.queued_and_sent = self.queued.len();
        Ok(())
    }

    async fn read_queued(&mut self, count: usize) -> Result<(), Failure> {
        self.queued_and_sent = 0;
        for _ in 0..count {
            let (packet, queued) = (self.packet().await, self.queued.pop_front());
            let packet = packet.map_err(|failure| match failure.kind {
                FailureKind::ConnectionLost => failure,
                _ if queued == Some(Queued::Setup) => self.unanswered(failure.error),
                FailureKind::Sql => failure.with_kind(FailureKind::RowsDoNotFit),
                _ => failure,
            });
            let packet = packet.inspect_err(|_| self.set_broken())?;
            let ok = OkPacket::parse(&packet).map_err(|bad| self.unanswered(bad))?;
            if let Some(Queued::Rows { allowed_warnings }) = queued
                && usize::from(ok.warnings) > allowed_warnings
            {
                self.set_broken();
                return Err(Failure::misfit());
            }
        }
        Ok(())
    }

    /// Reads more of the reply.
    pub async fn fill(&mut self) -> Result<(), Failure> {
        self.exchange.reads(Instant::now);
        self.link.fill().await.map_err(|error| self.unanswered(error))
    }

    /// Gives the connection up before a request has reached MySQL.
    #[cold]
    pub fn unsent(&mut self, cause: impl std::fmt::Display) -> Failure {
        self.set_broken();
        Failure::not_sent(FailureKind::ConnectionLost, &self.label, cause)
    }

    /// Gives the connection up while its reply is due.
    #[cold]
    pub fn unanswered(&mut self, cause: impl std::fmt::Display) -> Failure {
        self.set_broken();
        Failure::unanswered(&self.label, cause)
    }

    /// Takes note of the OK that ends a result.
    pub fn handle_ok(&mut self, ok: &mut OkPacket) {
        if std::mem::take(&mut self.changed_by_gate) {
            ok.tracked.take_if(|tracked| tracked.variables.is_empty());
        }
        self.status = ok.status;
        if ok.status & status::MORE_RESULTS == 0 {
            self.state = State::Idle;
            self.exchange.end(Instant::now());
        }
    }

    /// Takes note of the error that ends a reply.
    pub fn handle_error(&mut self, error: ServerError) -> Failure {
        if error.ends_connection() && !error.is(Code::PACKET_TOO_LARGE) {
            return self.unanswered(error);
        }
        self.exchange.end(Instant::now());
        self.state = if error.ends_connection() { State::Broken } else { State::Idle };
        Failure::from_tablet(error)
    }

    /// Reads one packet of a reply. An ERR packet is a failure.
    pub async fn packet(&mut self) -> Result<Vec<u8>, Failure> {
        let mut packet = Vec::new();
        self.exchange.reads(Instant::now);
        let read = self.link.packet(&mut packet, MAX_ANSWER_BYTES).await;
        read.map_err(|error| self.unanswered(error))?;
        if packet.first() == Some(&0xff) {
            let error = ServerError::parse(&packet).map_err(|bad| self.unanswered(bad))?;
            return Err(self.handle_error(error));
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

    /// Sends statements in one write, and returns the last one's rows or the first failure. MySQL
    /// runs each of them even if an earlier one has failed.
    pub async fn query_together(&mut self, statements: &[&str]) -> Result<Rows, Failure> {
        for sql in statements {
            self.link.out.command(command::QUERY, sql.as_bytes());
        }
        let mut outcome = Ok(Rows::default());
        for _ in statements {
            let answer = self.answer().await.map(|(rows, _)| rows);
            if self.is_broken() {
                // A write that has failed may have delivered the first statements.
                return answer.map_err(|failure| failure.with_progress(Progress::OutcomeUnknown));
            }
            outcome = outcome.and(answer);
        }
        outcome
    }

    /// The value of an expression, whatever the session's settings are.
    pub async fn evaluate(&mut self, expression: &str) -> Result<Option<Vec<u8>>, Failure> {
        let (rows, _) = self.query(format!("SELECT CAST({expression} AS BINARY) LIMIT 1")).await?;
        Ok(rows.cell(0).map(Vec::from))
    }

    pub async fn evaluate_number(&mut self, expression: &str) -> Result<Option<u64>, Failure> {
        Ok(self.evaluate(expression).await?.and_then(|digits| crate::wire::rows::number(&digits)))
    }

    /// Sends what is in the outbox and reads the whole reply.
    pub async fn answer(&mut self) -> Result<(Rows, OkPacket), Failure> {
        self.send().await?;
        let mut scanner = Scanner::default();
        let mut rows = Rows::default();
        let mut size = 0;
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
            if let Some(mut ok) = read().map_err(|bad| self.unanswered(bad))? {
                self.exchange.rows = rows.rows.len() as u64;
                self.handle_ok(&mut ok);
                return Ok((rows, ok));
            }
        }
    }

    /// Counts the statement that is about to run. A plain one can set no variable. Returns whether
    /// [`Self::update_tracking`] has anything to do before it.
    pub fn count_statement(&mut self, is_plain: bool) -> bool {
        // Only a variable's name would tell a statement's change from the gate's own.
        let counts = is_plain && !self.changed_by_gate;
        self.plain_streak = if counts { self.plain_streak.saturating_add(1) } else { 0 };
        self.tracks_variables != (self.plain_streak < PLAIN_STREAK)
    }

    /// Has MySQL name the variables that change, unless a long run of statements has changed none.
    pub async fn update_tracking(&mut self) -> Result<(), Failure> {
        let wanted = self.plain_streak < PLAIN_STREAK;
        if self.tracks_variables != wanted {
            let names = if wanted { "*" } else { "" };
            self.execute(format!("SET SESSION session_track_system_variables='{names}'")).await?;
            self.tracks_variables = wanted;
        }
        Ok(())
    }

    /// Gives the connection these variables, and puts back all others that were set. Turning
    /// autocommit on commits.
    pub async fn configure(
        &mut self,
        settings: &Settings,
        autocommit: bool,
        (undo, mut setup): (Undo, Setup),
    ) -> Result<(), Failure> {
        if undo == Undo::Exactly && !settings.can_restore(&self.settings) {
            self.reset().await?;
        }
        let mut assignments = settings.assignments_from(&self.settings);
        // Under other settings, the text of a read could mean something else.
        if self.autocommit() != autocommit || !settings.parse_alike(&self.settings) {
            setup = Setup::InTurn;
        }
        if self.autocommit() != autocommit {
            assignments.push(format!("@@SESSION.autocommit={}", u8::from(autocommit)));
        }
        if !assignments.is_empty() {
            self.set_up(format!("SET {}", assignments.join(",")), setup).await?;
        }
        self.settings = settings.clone();
        Ok(())
    }

    /// Rolls back and forgets everything that any session left here.
    pub async fn reset(&mut self) -> Result<(), Failure> {
        self.link.out.command(command::RESET_CONNECTION, b"");
        let reset = async {
            self.answer().await?;
            self.initialize().await
        };
        reset.await.inspect_err(|_| self.set_broken())?;
        self.statements.take_all();
        self.scratch_tables.clear();
        self.settings = Settings::default();
        self.dirty_owner = None;
        Ok(())
    }

    /// Prepares a statement that the caller will close or [`Self::keep_statement`].
    pub async fn prepare(&mut self, sql: &[u8]) -> Result<Prepared, Failure> {
        self.count_statement(false);
        self.update_tracking().await?;
        self.changed_by_gate = true;
        self.link.out.command(command::STMT_PREPARE, sql);
        self.send().await?;
        let head = PrepareOk::parse(&self.packet().await?).map_err(|bad| self.unanswered(bad))?;
        let mut prepared = Prepared { head, ..Prepared::default() };
        for _ in 0..head.params {
            prepared.params.push(self.packet().await?);
        }
        for _ in 0..head.columns {
            prepared.columns.push(self.packet().await?);
        }
        self.state = State::Idle;
        Ok(prepared)
    }

    /// Closing has no reply, so it travels with the next request.
    pub fn close_statement(&mut self, id: u32) {
        self.changed_by_gate = true;
        self.link.out.command(command::STMT_CLOSE, &id.to_le_bytes());
    }

    /// Closes every statement that is kept, and returns how many there were.
    pub fn close_kept_statements(&mut self) -> usize {
        let kept = self.statements.len();
        for id in self.statements.take_all() {
            self.close_statement(id);
        }
        kept
    }

    /// The id of a statement that is prepared already.
    pub fn kept_statement(&mut self, sql: &[u8], arguments: Arguments<'_>) -> Option<u32> {
        self.close_statements_of_other_settings();
        self.statements.get(sql, arguments)
    }

    fn close_statements_of_other_settings(&mut self) {
        if self.prepared_under != self.settings {
            if !self.prepared_under.parse_alike(&self.settings) {
                self.close_kept_statements();
            }
            self.prepared_under = self.settings.clone();
        }
    }

    /// Keeps a statement for later use, as one of at `most` so many.
    pub(super) fn keep_statement(
        &mut self,
        statement: (&[u8], u32),
        arguments: Option<Arguments<'_>>,
        most: usize,
    ) {
        self.close_statements_of_other_settings();
        for evicted in self.statements.insert(statement, arguments, most) {
            self.close_statement(evicted);
        }
    }
}
