//! The commands of the protocol that are neither a query nor an execute.

use super::{Frontend, unknown_command};
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::Session;
use crate::gate::{login, statements};
use crate::routing::planner::no_database;
use crate::wire::capability::MULTI_STATEMENTS;
use crate::wire::codec::Reader;
use crate::wire::command;
use crate::wire::handshake::Login;

impl Frontend {
    pub(super) async fn other_command(&mut self, command: u8, body: &[u8]) {
        let session = &mut self.session;
        let outcome = match command {
            command::QUIT => return session.client.close_after_reply(),
            command::STMT_CLOSE => return self.close_statement(body),
            command::STMT_SEND_LONG_DATA => return self.long_data(body),
            command::STMT_PREPARE => match self.prepare(body).await {
                Ok(()) => return self.session.driver().release_free(),
                Err(failure) => Err(failure),
            },
            command::STMT_RESET => self.reset_statement(body),
            command::STMT_FETCH => self.fetch(body).await,
            command::PING => {
                session.vars.diagnostics.keep();
                session.driver().check_conns().map(|()| ResultEnd::default())
            }
            command::INIT_DB if body.is_empty() => Err(no_database().into()),
            command::INIT_DB => {
                let used = self.quoted_use.handle_init_db(body);
                statements::select(session, used.as_ref().map_or(body, String::as_bytes))
            }
            command::FIELD_LIST => statements::field_list(session, body).await,
            command::STATISTICS => return statistics(session),
            command::SET_OPTION => set_option(session, body),
            command::PROCESS_KILL => {
                statements::kill(session, Reader(body).u32().unwrap_or(0).into(), true).await
            }
            command::RESET_CONNECTION => {
                self.release_conns().await;
                let target = self.session.vars.target.clone();
                self.start_afresh(target).map(|()| ResultEnd::default())
            }
            command::CHANGE_USER => {
                let changed = self.change_user(body).await;
                changed.inspect_err(|_| self.session.client.close_after_reply())
            }
            _ => Err(unknown_command()),
        };
        self.finish(outcome, false);
    }

    async fn change_user(&mut self, body: &[u8]) -> ExecResult {
        self.release_conns().await;
        let Session { caller, client, .. } = &mut self.session;
        let login = Login::parse_change_user(body, client.capabilities, self.collation)?;
        let deadline = tokio::time::Instant::now() + caller.gate.settings().login_timeout;
        let peer = caller.handle.peer;
        let account = login::authenticate(
            &caller.gate,
            &mut client.link,
            &login,
            &self.nonce,
            peer,
            deadline,
        );
        *caller = caller.with_account(account.await?);
        self.start_as(&login)
    }
}

fn set_option(session: &mut Session, body: &[u8]) -> ExecResult {
    match Reader(body).u16()? {
        0 => session.client.capabilities |= MULTI_STATEMENTS,
        1 => session.client.capabilities &= !MULTI_STATEMENTS,
        _ => return Err(unknown_command()),
    }
    Ok(ResultEnd { rows: Some(0), ..ResultEnd::default() })
}

fn statistics(session: &mut Session) {
    let gate = &session.caller.gate;
    let line = format!("Uptime: {}  Threads: {}", gate.started.elapsed().as_secs(), gate.clients());
    session.client.link.out.frame(line.as_bytes());
}
