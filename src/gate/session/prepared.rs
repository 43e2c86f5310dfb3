//! The binary protocol. A client's statement is only its text: each execute is planned anew and
//! prepared on whichever pooled connection it lands on.

use std::sync::Arc;

use super::control::unknown_statement;
use super::relay::{Rows, relay};
use super::request::{Bindings, Request};
use super::{ExecResult, Session};
use crate::backend::connection::Prepared;
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ResultEnd;
use crate::routing::plan::Plan;
use crate::sql::control::{Control, Verb, syntax_error};
use crate::sql::quote;
use crate::sql::split::Lexed;
use crate::wire::codec::Reader;
use crate::wire::error::{Code, ServerError};
use crate::wire::reply::Scanner;
use crate::wire::rows::Column;
use crate::wire::statement::{OPEN_CURSOR, ParamType, PrepareOk, parse_params};
use crate::wire::{command, status};

const MAX_STATEMENTS: usize = 16_382;

#[derive(Debug)]
pub struct Statement {
    lexed: Arc<Lexed>,
    /// The database that was selected when it was prepared. Its tables stay those of that one.
    database: Option<String>,
    params: usize,
    types: Vec<ParamType>,
    /// By parameter, in order.
    long_data: Vec<(u16, Vec<u8>)>,
    /// Long data has no reply, so its error waits for the execute.
    error: Option<ServerError>,
}

fn definition(column: &Column) -> Vec<u8> {
    let mut bytes = Vec::new();
    column.put(&mut bytes);
    bytes
}

/// For a statement that no shard has prepared as it is written.
fn described(plan: &Plan, columns: Vec<Vec<u8>>) -> Prepared {
    let params = plan.scan.placeholders.iter().take(u16::MAX.into());
    let params = params.map(|_| definition(&Column::text("?", 0))).collect();
    Prepared { head: PrepareOk::default(), params, columns }
}

impl Session {
    fn room_for_statements(&self) -> usize {
        (self.gate.settings().max_packet_bytes * 2).saturating_sub(self.state.statement_bytes)
    }

    pub(super) fn lex_for_prepare(&self, sql: &[u8]) -> Result<Lexed, Failure> {
        let lexed = Lexed::new(sql, self.state.dialect)?;
        if lexed.has_more {
            return Err(syntax_error(&lexed.text(), lexed.text().len())
                .noting("prepare one statement at a time")
                .into());
        }
        if self.state.statements.len() + self.state.named_statements.len() >= MAX_STATEMENTS
            || lexed.size_bytes() > self.room_for_statements()
        {
            let message = "a session may keep 16,382 prepared statements, of twice limits.max_packet in all; close some";
            return Err(Code::TOO_MANY_STATEMENTS.with(message).into());
        }
        Ok(lexed)
    }

    /// Has a shard prepare the statement, for its columns or for its error.
    pub(super) async fn describe(&mut self, request: &Request<'_>) -> Result<Prepared, Failure> {
        let (index, statement) = (self.any_connection(request).await?, request.whole());
        let lease = &mut self.held[index].lease;
        match lease.prepare(&statement.sql).await {
            Ok(prepared) => {
                lease.remember(&statement.sql, prepared.head.id);
                Ok(prepared)
            }
            Err(failure) => {
                let failure = failure.before_statement(&lease.place);
                Err(self.abort_on_broken_conns(failure))
            }
        }
    }

    pub(super) async fn check_syntax(&mut self, request: &Request<'_>) -> Result<(), Failure> {
        match self.describe(request).await {
            Err(failure)
                if failure.error.is(Code::SYNTAX) || failure.progress != Progress::Rejected =>
            {
                Err(failure)
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn describe_statement(&mut self, lexed: &Lexed) -> Result<Prepared, Failure> {
        self.check_held_now()?;
        let text = lexed.text();
        let (view, plan) = self.plan(&text).await?;
        let Verb::Control(control) = &plan.verb else {
            let request = self.request(&text, Bindings::None, &plan, &view)?;
            return match plan.spans_keyspaces {
                true => Ok(described(&plan, self.describe_gathered(&request).await?)),
                false => self.describe(&request).await,
            };
        };
        let columns = match control {
            Control::Prepare(_) | Control::Execute(..) | Control::Deallocate(_) | Control::Use => {
                return Err(Code::NOT_PREPARABLE
                    .with("This command is not supported in the prepared statement protocol yet")
                    .into());
            }
            Control::Show(show) => self.show(*show, &text, &view)?.columns,
            Control::Vexplain(_) => super::explain::vexplain_rows(Vec::new()).columns,
            Control::NextValue { .. } => super::ids::next_value_rows(None).columns,
            _ => Vec::new(),
        };
        Ok(described(&plan, columns.iter().map(definition).collect()))
    }

    /// Names the future's type, which recursion needs.
    pub(super) fn describe_again<'a>(
        &'a mut self,
        lexed: &'a Lexed,
    ) -> std::pin::Pin<Box<dyn Future<Output = Result<Prepared, Failure>> + Send + 'a>> {
        Box::pin(self.describe_statement(lexed))
    }

    pub(super) async fn prepare(&mut self, sql: &[u8]) -> Result<(), Failure> {
        let lexed = self.lex_for_prepare(sql)?;
        let Prepared { head, params, columns } = self.describe_statement(&lexed).await?;
        self.state.diagnostics.new_conditions.clear();
        let state = &mut self.state;
        let id = loop {
            state.last_statement = state.last_statement.wrapping_add(1);
            if state.last_statement != 0 && !state.statements.contains_key(&state.last_statement) {
                break state.last_statement;
            }
        };
        state.statement_bytes += lexed.size_bytes();
        let (lexed, database) = (Arc::new(lexed), self.target.database.clone());
        state.statements.insert(
            id,
            Statement {
                lexed,
                database,
                params: params.len(),
                types: Vec::new(),
                long_data: Vec::new(),
                error: None,
            },
        );
        PrepareOk { id, columns: columns.len() as u16, params: params.len() as u16, ..head }
            .write(&mut self.client.link.out);
        for definitions in [params, columns] {
            definitions.iter().for_each(|definition| self.client.column(definition));
            self.client.end_columns();
        }
        Ok(())
    }

    pub(super) async fn execute(&mut self, body: &[u8]) -> ExecResult {
        let mut reader = Reader(body);
        let (id, flags, _iterations) = (reader.u32()?, reader.u8()?, reader.u32()?);
        self.close_cursor(id);
        let statement = self
            .state
            .statements
            .get_mut(&id)
            .ok_or_else(|| unknown_statement(id, "mysqld_stmt_execute"))?;
        let long_data = std::mem::take(&mut statement.long_data);
        self.state.statement_bytes -= long_data.iter().map(|(_, data)| data.len()).sum::<usize>();
        if let Some(error) = statement.error.take() {
            return Err(error.into());
        }
        let params = parse_params(reader.0, statement.params, &mut statement.types, &long_data)?;
        let (lexed, cursor) = (statement.lexed.clone(), (flags & OPEN_CURSOR != 0).then_some(id));
        let selected = (statement.database != self.target.database).then(|| {
            let prepared_in = crate::gate::target::Target {
                database: statement.database.clone(),
                shard: None,
                kind: self.target.kind,
            };
            std::mem::replace(&mut self.target, prepared_in)
        });
        let outcome =
            self.statement(&lexed.text(), Bindings::Binary { params: &params, cursor }).await;
        if let Some(selected) = selected {
            self.target = selected;
        }
        outcome
    }

    pub(super) fn long_data(&mut self, body: &[u8]) {
        let (mut reader, room) = (Reader(body), self.room_for_statements());
        let (Ok(id), Ok(param)) = (reader.u32(), reader.u16()) else { return };
        let Some(statement) = self.state.statements.get_mut(&id) else { return };
        if usize::from(param) >= statement.params {
            statement.error = Some(
                Code::WRONG_ARGUMENTS.with("Incorrect arguments to mysqld_stmt_send_long_data"),
            );
        } else if reader.0.len() > room {
            statement.error =
                Some(Code::LIMIT_REACHED.with("the long data is over twice limits.max_packet"));
        } else {
            self.state.statement_bytes += reader.0.len();
            match statement.long_data.binary_search_by_key(&param, |(known, _)| *known) {
                Ok(found) => statement.long_data[found].1.extend_from_slice(reader.0),
                Err(place) => statement.long_data.insert(place, (param, reader.0.to_vec())),
            }
        }
    }

    pub(super) fn reset_statement(&mut self, body: &[u8]) -> ExecResult {
        let id = Reader(body).u32()?;
        self.close_cursor(id);
        let statement = self
            .state
            .statements
            .get_mut(&id)
            .ok_or_else(|| unknown_statement(id, "mysqld_stmt_reset"))?;
        self.state.statement_bytes -=
            statement.long_data.drain(..).map(|(_, data)| data.len()).sum::<usize>();
        statement.error = None;
        Ok(ResultEnd::default())
    }

    pub(super) fn close_statement(&mut self, body: &[u8]) {
        if self.reset_statement(body).is_ok()
            && let Some(statement) =
                Reader(body).u32().ok().and_then(|id| self.state.statements.remove(&id))
        {
            self.state.statement_bytes -= statement.lexed.size_bytes();
            self.release_free();
        }
    }

    fn close_cursor(&mut self, id: u32) {
        for held in &mut self.held {
            for (_, on_backend) in
                held.pins.cursors.extract_if(.., |(statement, _)| *statement == id)
            {
                held.lease.close_statement(on_backend);
            }
        }
    }

    pub(super) async fn fetch(&mut self, body: &[u8]) -> ExecResult {
        let mut reader = Reader(body);
        let (id, count) = (reader.u32()?, reader.u32()?);
        let found = self.held.iter_mut().find_map(|held| {
            Some((held.pins.cursors.iter().find(|(statement, _)| *statement == id)?.1, held))
        });
        let (on_backend, held) = found.ok_or_else(|| {
            Code::NO_OPEN_CURSOR.with(format!("The statement ({id}) has no open cursor."))
        })?;
        held.lease.link.out.command(
            command::STMT_FETCH,
            &[on_backend.to_le_bytes(), count.to_le_bytes()].concat(),
        );
        held.lease.send().await?;
        let outcome =
            relay(&mut held.lease, &mut self.client, &mut Rows::relayed(), Scanner::Rows, false)
                .await;
        if !outcome.as_ref().is_ok_and(|ending| ending.ok.status & status::LAST_ROW_SENT == 0) {
            self.close_cursor(id);
        }
        outcome
    }

    /// `COM_FIELD_LIST`, which the `mysql` client sends for name completion.
    pub(super) async fn field_list(&mut self, body: &[u8]) -> ExecResult {
        let table = quote::name_bytes(Reader(body).until_zero(), self.state.dialect.charset);
        let lexed = Lexed::new([b"DESCRIBE ".into(), table].concat(), self.state.dialect)?;
        let text = lexed.text();
        let (view, plan) = self.plan(&text).await?;
        let index =
            self.any_connection(&self.request(&text, Bindings::None, &plan, &view)?).await?;
        let lease = &mut self.held[index].lease;
        lease.link.out.command(command::FIELD_LIST, body);
        lease.send().await?;
        relay(lease, &mut self.client, &mut Rows::relayed(), Scanner::Rows, false).await
    }
}
