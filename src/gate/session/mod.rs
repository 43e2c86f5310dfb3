//! One client's connection: its commands, in turn, on its own task.

mod access;
mod aftermath;
mod alarm;
mod control;
mod ddl;
mod ddl_checks;
mod ddl_record;
mod derived;
mod diagnostics;
mod evaluate;
mod exchange;
mod explain;
mod fetch;
mod gather;
mod held;
mod hold;
mod ids;
mod insert;
mod merge;
mod options;
mod own_writes;
mod prepared;
mod relay;
mod request;
mod route;
mod scatter;
mod scratch;
mod show;
mod sources;
mod state;
mod statement;
mod table_locks;
mod temporary;
mod transaction;
mod unit;
mod vschema;
mod write;
mod write_back;

use std::sync::Arc;
use std::time::Instant;

use self::held::ShardConn;
use self::request::Bindings;
use self::state::State;
use super::accounts::Account;
use super::client::{Client, ResultEnd};
use super::registry::Registered;
use super::target::Target;
use super::{Gate, login};
use crate::backend::failure::Failure;
use crate::cold::cold;
use crate::net::ReadError;
use crate::sql::control::syntax_error;
use crate::sql::lexer::{MAX_TOKENS, Token, TooManyTokens};
use crate::sql::split::{is_blank, next_statement};
use crate::wire::capability::{IGNORE_SPACE, MULTI_STATEMENTS};
use crate::wire::codec::Reader;
use crate::wire::error::{Code, ServerError};
use crate::wire::handshake::Login;
use crate::wire::{command, status};

/// Buffers up to this size stay with a client between requests.
const KEPT_BYTES: usize = 4 << 10;

type ExecResult = Result<ResultEnd, Failure>;

pub struct Session {
    gate: Arc<Gate>,
    client: Client,
    registered: Registered,
    account: Arc<Account>,
    /// The collation of the login, which a reset goes back to.
    collation: u16,
    target: Target,
    state: State,
    /// The backend connections in use: for this statement, a transaction, or pinned state.
    held: Vec<ShardConn>,
    /// The size of the request under way, and when it first had to wait in a buffer.
    request_bytes: usize,
    held_since: Option<Instant>,
    writes: own_writes::Writes,
    /// Whether the request under way has got an error, and how its last statement ran.
    failed: bool,
    tier: &'static str,
    /// How many statements it has run, and when the last of them ended or else it began.
    statements: u64,
    lap: Instant,
    /// Scratch space for a statement's shape.
    shape: Vec<u8>,
}

impl From<TooManyTokens> for Failure {
    fn from(_: TooManyTokens) -> Self {
        Code::LIMIT_REACHED
            .with(format!("the statement has over {MAX_TOKENS} tokens; send it in parts"))
            .into()
    }
}

impl Session {
    pub fn new(
        gate: Arc<Gate>,
        client: Client,
        registered: Registered,
        account: Arc<Account>,
    ) -> Self {
        let (target, state) = Default::default();
        Self {
            gate,
            client,
            registered,
            account,
            collation: 0,
            target,
            state,
            held: Vec::new(),
            request_bytes: 0,
            held_since: None,
            writes: Default::default(),
            failed: false,
            tier: "",
            statements: 0,
            lap: Instant::now(),
            shape: Vec::new(),
        }
    }

    /// Ends the login. False if the client must go.
    pub async fn welcome(&mut self, login: &Login) -> bool {
        let outcome =
            self.start_as(login).inspect_err(|failure| login::count_refusal(&failure.error));
        self.finish(outcome, false);
        self.client.flush().await.is_ok() && !self.client.closing
    }

    fn start_as(&mut self, login: &Login) -> ExecResult {
        (self.collation, self.target) = (login.collation, Target::default());
        if !self.gate.registry.admit(&self.registered.handle, &self.account) {
            self.client.closing = true;
            let user = &self.account.credentials.user;
            return Err(Code::LIMIT_REACHED
                .with(format!("User '{user}' has exceeded its account's max_connections"))
                .into());
        }
        self.start_afresh()
            .and_then(|()| self.select(&login.database))
            .inspect_err(|_| self.client.closing = true)
    }

    fn start_afresh(&mut self) -> Result<(), Failure> {
        let last_statement = self.state.last_statement;
        self.state = State::new(
            &self.gate.directory.view().defaults,
            self.collation,
            self.client.has(IGNORE_SPACE),
        )?;
        self.state.last_statement = last_statement;
        self.state.read_your_writes = self.account.read_your_writes;
        self.state.allow_scatter = self.gate.settings().allow_scatter;
        self.state.timeout_ms = self.gate.settings().query_timeout_ms;
        Ok(())
    }

    fn select(&mut self, database: &[u8]) -> ExecResult {
        let view = self.gate.directory.view();
        self.target = self.target.select(database, &self.account, &view)?;
        if let Some(keyspace) =
            self.target.database.as_deref().and_then(|name| view.keyspaces.get(name))
        {
            self.state.select(keyspace);
        }
        self.registered.handle.activity.lock().database = self.target.database.clone();
        Ok(ResultEnd::default())
    }

    pub async fn serve(&mut self) {
        let (mut request, mut tokens) = (Vec::new(), Vec::new());
        while !self.client.closing {
            match self.client.link.packet(&mut request, self.gate.settings().max_packet_bytes).await
            {
                Ok(()) => {}
                Err(ReadError::Io(_)) => break,
                Err(ReadError::TooLarge) => {
                    cold(self.refuse_packet()).await;
                    break;
                }
            }
            let began = Instant::now();
            if !self.begin_request(began) {
                break;
            }
            (self.request_bytes, self.held_since, self.lap) = (request.len(), None, began);
            self.client.status = self.status();
            match request.split_first() {
                Some((&command::QUERY, sql)) => self.query(sql, &mut tokens).await,
                Some((&command::STMT_EXECUTE, body)) => {
                    let outcome = self.execute(body).await;
                    self.finish(outcome, false);
                }
                Some((&command, body)) => cold(self.other_command(command, body)).await,
                None => {
                    self.finish(Err(Code::UNKNOWN_COMMAND.with("Unknown command").into()), false)
                }
            }
            self.count_request(began);
            if self.client.flush().await.is_err() || !self.end_request() {
                break;
            }
            self.client.link.shrink(KEPT_BYTES);
            if request.capacity().max(tokens.capacity() * size_of::<Token>()) > KEPT_BYTES {
                (request, tokens, self.shape) = Default::default();
            }
        }
        cold(self.release_all()).await;
    }

    /// False if the client has been disconnected meanwhile.
    fn begin_request(&self, now: Instant) -> bool {
        let mut activity = self.registered.handle.activity.lock();
        (activity.busy_since, activity.killed, activity.verdict) = (Some(now), false, None);
        !self.client.link.interrupt.is_raised()
    }

    fn count_request(&mut self, began: Instant) {
        if self.statements == 0 {
            self.lap = Instant::now();
        }
        let tally = &mut self.registered.handle.activity.lock().tally;
        tally.count(self.lap - began, std::mem::take(&mut self.failed));
        tally.statements += std::mem::take(&mut self.statements);
    }

    /// False if the session must end now.
    fn end_request(&self) -> bool {
        let is_open = self.in_transaction();
        let mut activity = self.registered.handle.activity.lock();
        (activity.busy_since, activity.killed, activity.idle_in_transaction) =
            (None, false, is_open.then_some(self.lap));
        is_open || !activity.retiring
    }

    async fn refuse_packet(&mut self) {
        let began = Instant::now();
        let skipped = tokio::time::timeout(
            self.gate.settings().login_timeout,
            self.client.link.skip_packet(),
        )
        .await;
        let message = "Got a packet bigger than 'max_allowed_packet' bytes; the gate's limit is limits.max_packet";
        self.finish(Err(Code::PACKET_TOO_LARGE.with(message).into()), false);
        self.count_request(began);
        drop((skipped, self.client.flush().await));
    }

    /// Runs the statements of a `COM_QUERY` one at a time, up to the first that fails.
    async fn query(&mut self, request: &[u8], tokens: &mut Vec<Token>) {
        let mut start = 0;
        loop {
            let (text, next) = match next_statement(request, start, self.state.dialect, tokens) {
                Ok(found) => found,
                Err(too_many) => return self.finish(Err(too_many.into()), false),
            };
            let may_go_on = self.client.has(MULTI_STATEMENTS);
            let outcome =
                match next.filter(|&next| !may_go_on && !is_blank(request, next, text.dialect)) {
                    Some(_) => Err(syntax_error(&text, text.len())
                        .noting("the client did not ask for multi-statements")
                        .into()),
                    None => self.statement(&text, Bindings::None).await,
                };
            let next = next.filter(|_| may_go_on && outcome.is_ok() && !self.client.closing);
            self.finish(outcome, next.is_some());
            match next {
                Some(next) if self.client.flush().await.is_ok() => start = next,
                _ => return,
            }
        }
    }

    async fn other_command(&mut self, command: u8, body: &[u8]) {
        let outcome = match command {
            command::QUIT => return self.client.closing = true,
            command::STMT_CLOSE => return self.close_statement(body),
            command::STMT_SEND_LONG_DATA => return self.long_data(body),
            command::STMT_PREPARE => match self.prepare(body).await {
                Ok(()) => return self.release_free(),
                Err(failure) => Err(failure),
            },
            command::STMT_RESET => self.reset_statement(body),
            command::STMT_FETCH => self.fetch(body).await,
            command::PING => {
                self.keeping_diagnostics().and_then(|done| self.check_held_now().map(|()| done))
            }
            command::INIT_DB if body.is_empty() => {
                Err(crate::routing::planner::no_database().into())
            }
            command::INIT_DB => self.select(body),
            command::FIELD_LIST => self.field_list(body).await,
            command::STATISTICS => return self.statistics(),
            command::SET_OPTION => self.set_option(body),
            command::PROCESS_KILL => self.kill(Reader(body).u32().unwrap_or(0).into(), true).await,
            command::RESET_CONNECTION => {
                self.release_all().await;
                self.start_afresh().map(|()| ResultEnd::default())
            }
            command::CHANGE_USER => {
                self.change_user(body).await.inspect_err(|_| self.client.closing = true)
            }
            _ => Err(Code::UNKNOWN_COMMAND.with("Unknown command").into()),
        };
        self.finish(outcome, false);
    }

    fn keeping_diagnostics(&mut self) -> ExecResult {
        self.state.diagnostics.keep();
        Ok(ResultEnd::default())
    }

    fn set_option(&mut self, body: &[u8]) -> ExecResult {
        match Reader(body).u16()? {
            0 => self.client.capabilities |= MULTI_STATEMENTS,
            1 => self.client.capabilities &= !MULTI_STATEMENTS,
            _ => return Err(Code::UNKNOWN_COMMAND.with("Unknown command").into()),
        }
        Ok(ResultEnd { rows: Some(0), ..ResultEnd::default() })
    }

    fn statistics(&mut self) {
        let (uptime, clients) = (self.gate.started.elapsed().as_secs(), self.gate.clients());
        self.client.link.out.frame(format!("Uptime: {uptime}  Threads: {clients}").as_bytes());
    }

    async fn change_user(&mut self, body: &[u8]) -> ExecResult {
        self.release_all().await;
        let login = Login::parse_change_user(body, self.client.capabilities, self.collation)?;
        let deadline = tokio::time::Instant::now() + self.gate.settings().login_timeout;
        let Client { link, nonce, .. } = &mut self.client;
        self.account = login::authenticate(
            &self.gate,
            link,
            &login,
            nonce,
            self.registered.handle.peer,
            deadline,
        )
        .await?;
        self.start_as(&login)
    }

    fn status(&self) -> u16 {
        let flag = |set: bool, bit: u16| if set { bit } else { 0 };
        flag(self.state.autocommit, status::AUTOCOMMIT)
            | flag(self.in_transaction(), status::IN_TRANSACTION)
            | flag(self.state.transaction.is_read_only(), status::IN_READ_ONLY_TRANSACTION)
            | flag(!self.state.dialect.backslash_escapes, status::NO_BACKSLASH_ESCAPES)
    }

    /// Gives connections back, remembers what the next statement may ask, and ends the reply.
    fn finish(&mut self, outcome: ExecResult, more: bool) {
        self.release_free();
        self.stamp_writes();
        if !self.in_transaction() {
            self.state
                .transaction
                .statement_over(outcome.as_ref().err().map(|failure| &failure.error));
        }
        self.state.diagnostics.finish(outcome.as_ref().map_err(|failure| &failure.error));
        self.client.status = self.status();
        match outcome {
            Ok(ending) => self
                .client
                .end(ending, self.client.status | if more { status::MORE_RESULTS } else { 0 }),
            Err(failure) => self.fail(failure.error),
        }
    }

    fn fail(&mut self, error: ServerError) {
        self.failed = true;
        if self.client.inside_packet {
            self.client.link.out.bytes.clear();
            self.client.closing = true;
            return;
        }
        self.client.end_columns();
        error.write(&mut self.client.link.out);
    }
}
