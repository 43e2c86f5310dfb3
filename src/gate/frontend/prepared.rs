//! The commands of the binary protocol.

use super::{Frontend, moving};
use crate::backend::connection::Prepared;
use crate::backend::failure::Failure;
use crate::cold::cold;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::relay::{RowWindow, relay};
use crate::gate::session::Session;
use crate::gate::session::prepared::unknown_statement;
use crate::gate::session::request::Bindings;
use crate::gate::statements;
use crate::sql::control::prepare::allows_cursor;
use crate::sql::text::Text;
use crate::wire::codec::Reader;
use crate::wire::error::Code;
use crate::wire::reply::Scanner;
use crate::wire::statement::{OPEN_CURSOR, PrepareOk, parse_params};
use crate::wire::{command, status};

impl Frontend {
    pub(super) async fn prepare(&mut self, sql: &[u8]) -> Result<(), Failure> {
        let session = &mut self.session;
        let outcome = statements::prepare(session, sql).await;
        moving::end_statement(session);
        let (lexed, Prepared { head, params, columns }) = outcome?;
        let Session { client, vars, prepared, .. } = session;
        vars.diagnostics.end_prepare();
        let id = prepared.add(lexed, vars.target.database.clone(), params.len());
        PrepareOk { id, columns: columns.len() as u16, params: params.len() as u16, ..head }
            .write(&mut client.link.out);
        for definitions in [params, columns] {
            for definition in &definitions {
                client.column(definition);
            }
            client.end_columns();
        }
        Ok(())
    }

    pub(super) async fn execute(&mut self, body: &[u8]) -> ExecResult {
        let mut reader = Reader(body);
        let id = reader.u32()?;
        let wants_cursor = reader.u8()? & OPEN_CURSOR != 0;
        let _iterations = reader.u32()?;
        let Session { vars, prepared, conns, .. } = &mut self.session;
        conns.close_cursor(id);
        let (statement, long_data) =
            prepared.reset(id).ok_or_else(|| unknown_statement(id, "mysqld_stmt_execute"))?;
        let long_data = long_data?;
        let params = parse_params(reader.0, statement.params, &mut statement.types, &long_data)?;
        let lexed = statement.lexed.clone();
        let selected = vars.target.enter_prepared(&statement.database);
        let text = lexed.text();
        let bindings = Bindings::Binary { params: &params, cursor: wants_cursor.then_some(id) };
        let outcome = match wants_cursor && allows_cursor(&text) {
            true => cold(self.execute_with_cursor(id, &text, bindings)).await,
            false => self.statement(&text, bindings).await,
        };
        if let Some(selected) = selected {
            self.session.vars.target = selected;
        }
        outcome
    }

    /// A shard that runs the whole statement keeps the cursor itself. Any other result stays here.
    async fn execute_with_cursor(
        &mut self,
        id: u32,
        text: &Text<'_>,
        bindings: Bindings<'_>,
    ) -> ExecResult {
        let gate = &self.session.caller.gate;
        let space = gate.budget.cursor_space(gate.settings().cursor_bytes, gate.settings().gather);
        self.session.client.start_spool(space);
        let outcome = self.statement(text, bindings).await;
        let (end, cursor) = self.session.client.open_cursor(outcome).await?;
        if let Some(statement) = self.session.prepared.get(id) {
            statement.cursor = cursor.map(Box::new);
        }
        Ok(end)
    }

    pub(super) fn long_data(&mut self, body: &[u8]) {
        let mut reader = Reader(body);
        let (Ok(id), Ok(param)) = (reader.u32(), reader.u16()) else { return };
        let limit = self.session.caller.gate.settings().max_packet_bytes;
        self.session.prepared.add_long_data(id, param, reader.0, limit);
    }

    pub(super) fn reset_statement(&mut self, body: &[u8]) -> ExecResult {
        let id = Reader(body).u32()?;
        self.session.conns.close_cursor(id);
        match self.session.prepared.reset(id) {
            Some(_) => Ok(ResultEnd::default()),
            None => Err(unknown_statement(id, "mysqld_stmt_reset").into()),
        }
    }

    pub(super) fn close_statement(&mut self, body: &[u8]) {
        let Ok(id) = Reader(body).u32() else { return };
        self.session.conns.close_cursor(id);
        self.session.prepared.close(id);
        self.session.driver().release_free();
    }

    pub(super) async fn fetch(&mut self, body: &[u8]) -> ExecResult {
        let mut reader = Reader(body);
        let id = reader.u32()?;
        let count = reader.u32()?;
        let Session { client, prepared, conns, .. } = &mut self.session;
        let statement =
            prepared.get(id).ok_or_else(|| unknown_statement(id, "mysqld_stmt_fetch"))?;
        let outcome = match (&mut statement.cursor, conns.find_cursor(id)) {
            (Some(cursor), _) => cursor.fetch(client, count).await,
            (None, Some((conn, on_backend))) => {
                let lease = &mut conns.get_mut(conn)?.lease;
                let request = [on_backend.to_le_bytes(), count.to_le_bytes()].concat();
                lease.link.out.command(command::STMT_FETCH, &request);
                lease.send().await?;
                relay(lease, client, &mut RowWindow::relayed(), Scanner::Rows, false).await
            }
            (None, None) => {
                let words = format!("The statement ({id}) has no open cursor.");
                return Err(Code::NO_OPEN_CURSOR.with(words).into());
            }
        };
        if !outcome.as_ref().is_ok_and(|end| end.ok.status & status::LAST_ROW_SENT == 0) {
            statement.cursor = None;
            conns.close_cursor(id);
        }
        outcome
    }
}
