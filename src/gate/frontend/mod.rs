//! One client's connection: its commands, in turn, on its own task. The front end owns the
//! [`Session`], reads each request, and ends each reply.

mod commands;
mod kill_reason;
pub mod moving;
mod prepared;
mod quoted_use;
mod statement;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::quoted_use::QuotedUse;
pub use self::statement::{run_instead, run_under_rules};
use super::accounts::Account;
use super::client::{Client, ExecResult, ResultEnd};
use super::registry::Registered;
use super::session::Session;
use super::session::caller::Caller;
use super::session::options::Options;
use super::session::request::Bindings;
use super::session::target::Target;
use super::session::vars::SessionVars;
use super::workers::Seat;
use super::{Gate, login, statements};
use crate::backend::failure::Failure;
use crate::cold::cold;
use crate::net::{Link, ReadError};
use crate::sql::control::syntax_error_at_end;
use crate::sql::lexer::{MAX_TOKENS, Token, TooManyTokens};
use crate::sql::split::{is_blank, next_statement};
use crate::wire::capability::{FOUND_ROWS, IGNORE_SPACE, INTERACTIVE, MULTI_STATEMENTS};
use crate::wire::codec::Reader;
use crate::wire::error::Code;
use crate::wire::handshake::Login;
use crate::wire::{command, status};

/// Buffers up to this size stay with a client between requests.
const KEPT_BYTES: usize = 4 << 10;
/// Reading and planning a longer statement takes long enough to hold up a thread's other clients.
const HEAVY_BYTES: usize = 128 << 10;

pub struct Frontend {
    session: Session,
    /// Keeps the client in the registry.
    registered: Registered,
    /// That of the greeting, which `COM_CHANGE_USER` uses again.
    nonce: [u8; 20],
    /// The collation of the login, which a reset goes back to.
    collation: u16,
    /// Whether the request under way has got an error, and how many statements it has run.
    failed: bool,
    statements: u64,
    /// When the request's last statement ended, or else when the request began.
    lap: Instant,
    quoted_use: QuotedUse,
}

/// The request under way, and room for its tokens.
#[derive(Default)]
struct Buffers {
    request: Vec<u8>,
    tokens: Vec<Token>,
}

impl From<TooManyTokens> for Failure {
    fn from(_: TooManyTokens) -> Self {
        Code::LIMIT_REACHED
            .with(format!("the statement has over {MAX_TOKENS} tokens; send it in parts"))
            .into()
    }
}

fn unknown_command() -> Failure {
    Code::UNKNOWN_COMMAND.with("Unknown command").into()
}

impl Frontend {
    /// Ends the login of a client whose password is right. `None` if it must go all the same.
    pub async fn welcome(
        (gate, registered): (Arc<Gate>, Registered),
        (link, nonce): (Link, [u8; 20]),
        account: Arc<Account>,
        login: &Login,
    ) -> Option<Box<Self>> {
        let handle = registered.handle.clone();
        let client = Client::new(link, login.capabilities, handle.clone());
        let session = Session {
            caller: Caller::new(gate, handle, account, client.has(FOUND_ROWS)),
            client,
            vars: SessionVars::default(),
            prepared: Default::default(),
            conns: Default::default(),
            txn: Default::default(),
            passes: Default::default(),
            rule_timeout: None,
            sample_weight: 0,
        };
        let mut frontend = Box::new(Self {
            session,
            registered,
            nonce,
            collation: 0,
            failed: false,
            statements: 0,
            lap: Instant::now(),
            quoted_use: QuotedUse::None,
        });
        let outcome = frontend.start_as(login);
        frontend.finish(outcome.inspect_err(|failure| login::count_refusal(&failure.error)), false);
        let client = &mut frontend.session.client;
        client.flush().await.ok()?;
        if let Some(algorithm) = login.compression {
            client.link.compress(algorithm);
        }
        (!client.is_closing() && frontend.end_request()).then_some(frontend)
    }

    fn start_as(&mut self, login: &Login) -> ExecResult {
        self.collation = login.collation;
        let Caller { gate, handle, account, .. } = &self.session.caller;
        let started = match gate.registry.admit(handle, account) {
            true => Target::default()
                .select(&login.database, account, &gate.directory.view())
                .map_err(Failure::from)
                .and_then(|target| self.start_afresh(target)),
            false => {
                let user = &account.credentials.user;
                let words = format!("User '{user}' has exceeded its account's max_connections");
                Err(Code::LIMIT_REACHED.with(words).into())
            }
        };
        started.inspect_err(|_| self.session.client.close_after_reply())?;
        let vars = &mut self.session.vars;
        vars.changes.schema = vars.target.name();
        Ok(ResultEnd::default())
    }

    /// Forgets all that the session has set. It must hold no connection.
    fn start_afresh(&mut self, target: Target) -> Result<(), Failure> {
        let Session { caller, client, vars, prepared, txn, .. } = &mut self.session;
        let view = caller.gate.directory.view();
        let settings = caller.gate.settings();
        let keyspace = (target.database.as_deref())
            .and_then(|name| view.keyspaces.get(name))
            .or_else(|| caller.keyspaces(&view).next());
        let defaults = keyspace.and_then(|keyspace| keyspace.defaults.as_ref());
        let defaults = defaults.unwrap_or(&view.defaults);
        let options = Options {
            read_your_writes: caller.account.read_your_writes,
            transaction_mode: caller.account.transaction_mode,
            consistent_reads: caller.account.consistent_reads,
            ddl_strategy: caller.account.ddl_strategy.clone(),
            allow_scatter: settings.allow_scatter,
            batch_reads: settings.batch_reads,
            query_timeout_ms: settings.query_timeout_ms,
            ..Options::of_server(defaults, client.has(INTERACTIVE))
        };
        *vars = SessionVars::new(defaults, options, self.collation, client.has(IGNORE_SPACE))?;
        *txn = Default::default();
        prepared.clear();
        self.session.passes = Default::default();
        statements::enter(&mut self.session, target, &view);
        Ok(())
    }

    /// Has this thread watch the client's socket. If that fails, the last one goes on doing so.
    pub fn adopt(&mut self) {
        self.session.client.link.adopt().ok();
    }

    /// Gives the session back, between two requests, if it is to go on on another thread.
    pub async fn serve(mut self: Box<Self>, seat: Option<&Seat>) -> Option<Box<Self>> {
        let mut buffers = Buffers::default();
        while !self.session.client.is_closing() {
            let limit = self.session.caller.gate.settings().max_packet_bytes;
            match self.session.client.link.packet(&mut buffers.request, limit).await {
                Ok(()) => {}
                Err(ReadError::Io(_)) => break,
                Err(ReadError::TooLarge) => {
                    cold(self.refuse_packet()).await;
                    break;
                }
            }
            let began = Instant::now();
            if !self.begin_request(began, buffers.request.len()) {
                break;
            }
            if self.is_heavy(&buffers.request) {
                // The task can only have ended by a panic, which has dropped the session.
                self = cold(self.handle_on_own_thread(buffers)).await.ok()?;
                buffers = Buffers::default();
            } else {
                self.handle(&mut buffers).await;
            }
            self.count_request(began);
            if self.session.client.flush().await.is_err() || !self.end_request() {
                break;
            }
            self.session.client.link.shrink(KEPT_BYTES);
            let token_bytes = buffers.tokens.capacity() * size_of::<Token>();
            if buffers.request.capacity().max(token_bytes) > KEPT_BYTES {
                buffers = Buffers::default();
            }
            if let Some(seat) = seat {
                seat.count_request(began, self.lap);
                if seat.should_move() && self.session.conns.is_empty() {
                    return Some(self);
                }
            }
        }
        cold(self.close()).await;
        None
    }

    fn is_heavy(&mut self, request: &[u8]) -> bool {
        let prepared_bytes = match request {
            [command::STMT_EXECUTE, body @ ..] => (Reader(body).u32().ok())
                .and_then(|id| self.session.prepared.get(id))
                .map_or(0, |statement| statement.lexed.text().sql().len()),
            _ => 0,
        };
        request.len().max(prepared_bytes) > HEAVY_BYTES
    }

    /// The client's own thread goes on watching the sockets, and wakes the other one.
    async fn handle_on_own_thread(
        mut self: Box<Self>,
        mut buffers: Buffers,
    ) -> Result<Box<Self>, tokio::task::JoinError> {
        let runtime = tokio::runtime::Handle::current();
        let handle = move || {
            runtime.block_on(Box::pin(self.handle(&mut buffers)));
            self
        };
        tokio::task::spawn_blocking(handle).await
    }

    async fn handle(&mut self, Buffers { request, tokens }: &mut Buffers) {
        self.session.client.status = self.session.status();
        match request.split_first() {
            Some((&command::QUERY, sql)) => {
                self.quoted_use.handle_query(sql, &self.session.vars.target);
                self.query(sql, tokens).await;
            }
            Some((&command::STMT_EXECUTE, body)) => {
                let outcome = self.execute(body).await;
                self.finish(outcome, false);
            }
            Some((&command, body)) => {
                cold(self.other_command(command, body)).await;
                // Some have no reply, so a flood of them would never give other clients a turn.
                tokio::task::coop::consume_budget().await;
            }
            None => self.finish(Err(unknown_command()), false),
        }
    }

    /// False if the client has been disconnected meanwhile.
    fn begin_request(&mut self, now: Instant, bytes: usize) -> bool {
        self.lap = now;
        self.session.conns.begin_request(bytes);
        self.session.client.begin_request();
        self.session.caller.handle.begin_request(now)
    }

    fn count_request(&mut self, began: Instant) {
        if self.statements == 0 {
            self.lap = Instant::now();
        }
        let counts = &mut self.session.caller.handle.activity.lock().counts;
        counts.count(self.lap - began, std::mem::take(&mut self.failed));
        counts.statements += std::mem::take(&mut self.statements);
    }

    /// False if the session must end now.
    fn end_request(&self) -> bool {
        let Session { caller, vars, txn, conns, .. } = &self.session;
        let wait_timeout = Duration::from_secs(vars.options.wait_timeout_seconds);
        caller.handle.end_request(self.lap, txn.is_open(), wait_timeout, conns.iter())
    }

    async fn refuse_packet(&mut self) {
        let began = Instant::now();
        let patience = self.session.caller.gate.settings().login_timeout;
        // The client can read the error only once it has sent the whole packet.
        drop(tokio::time::timeout(patience, self.session.client.link.skip_packet()).await);
        let message = "Got a packet bigger than 'max_allowed_packet' bytes; the gate's limit is limits.max_packet";
        self.finish(Err(Code::PACKET_TOO_LARGE.with(message).into()), false);
        self.count_request(began);
        drop(self.session.client.flush().await);
    }

    async fn close(&mut self) {
        let Session { caller, client, .. } = &mut self.session;
        if caller.handle.activity.lock().idled_out {
            let words = "The client was disconnected by the server because of inactivity. See wait_timeout and interactive_timeout for configuring this behavior.";
            client.link.restart_sequence();
            client.fail(&Code::IDLE_TIMEOUT.with(words));
            drop(client.flush().await);
        }
        self.release_conns().await;
    }

    /// Ends all that the session has on any server.
    async fn release_conns(&mut self) {
        self.registered.set_lock_conns(Vec::new());
        self.session.conns.release_all().await;
    }

    /// Tells the registry which of the session's connections may hold named locks.
    #[cold]
    fn report_lock_conns(&mut self) {
        let conns = self.session.conns.iter();
        let holding = conns.filter(|conn| conn.pins.may_hold_named_lock());
        let threads = holding.map(|conn| (conn.lease.pool().clone(), conn.lease.thread_id));
        self.registered.set_lock_conns(threads.collect());
    }

    /// Runs the statements of a `COM_QUERY` one at a time, up to the first that fails.
    async fn query(&mut self, request: &[u8], tokens: &mut Vec<Token>) {
        let mut start = 0;
        loop {
            let dialect = self.session.vars.dialect();
            let (text, next) = match next_statement(request, start, dialect, tokens) {
                Ok(found) => found,
                Err(too_many) => return self.finish(Err(too_many.into()), false),
            };
            let may_go_on = self.session.client.has(MULTI_STATEMENTS);
            let outcome =
                if !may_go_on && next.is_some_and(|next| !is_blank(request, next, dialect)) {
                    let error = syntax_error_at_end(&text);
                    Err(error.noting("the client did not ask for multi-statements").into())
                } else {
                    self.statement(&text, Bindings::None).await
                };
            let goes_on = may_go_on && outcome.is_ok() && !self.session.client.is_closing();
            let next = if goes_on { next } else { None };
            self.finish(outcome, next.is_some());
            match next {
                Some(next) if self.session.client.flush().await.is_ok() => start = next,
                _ => return,
            }
        }
    }

    /// Gives connections back, remembers what the next statement may ask, and ends the reply.
    fn finish(&mut self, outcome: ExecResult, more: bool) {
        let mut outcome = outcome.map_err(|failure| failure.to_wire());
        // This comes before connections go back, so that none is listed while another client has it.
        if self.registered.has_lock_conns()
            || self.session.conns.any(|conn| conn.pins.may_hold_named_lock())
        {
            self.report_lock_conns();
        }
        // MySQL refuses such a write before its transaction starts.
        let never_began = matches!(&outcome, Err(error) if error.is(Code::READ_ONLY_TRANSACTION));
        self.session.driver().end_statement(never_began);
        let status = self.session.status();
        let Session { client, vars, .. } = &mut self.session;
        vars.diagnostics.finish(outcome.as_mut().map_err(|error| &*error));
        client.status = status;
        match outcome {
            Ok(mut end) => {
                end.ok.tracked = vars.take_changes();
                client.end(end, status | if more { status::MORE_RESULTS } else { 0 });
            }
            Err(error) => {
                self.failed = true;
                client.fail(&error);
            }
        }
    }
}
