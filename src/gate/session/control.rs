//! The statements that the gate carries out itself.

use std::sync::Arc;

use super::request::Bindings;
use super::{ExecResult, Session};
use crate::backend::failure::Failure;
use crate::catalog::View;
use crate::gate::client::ResultEnd;
use crate::sql::control::{Control, syntax_error};
use crate::sql::expr;
use crate::sql::lexer::Kind;
use crate::sql::split::Lexed;
use crate::sql::text::Text;
use crate::sql::value::{Value, Variable};
use crate::wire::error::{Code, ServerError};

impl Session {
    pub(super) async fn control(
        &mut self,
        control: &Control,
        text: &Text<'_>,
        bindings: Bindings<'_>,
        view: &View,
    ) -> ExecResult {
        match control {
            Control::Nothing if text.sql().trim_ascii().is_empty() => {
                return Err(Code::EMPTY_QUERY.with("Query was empty").into());
            }
            Control::Nothing => {}
            Control::Begin { read_only, snapshot } => {
                self.begin(*read_only, *snapshot).await?;
                if *snapshot {
                    self.take_snapshots(text, view).await?;
                }
            }
            Control::End { commit, chain, release } => {
                return self.end(*commit, *chain, *release).await;
            }
            Control::Savepoint(name) => return self.savepoint("SAVEPOINT", name).await,
            Control::RollbackTo(name) => return self.savepoint("ROLLBACK TO", name).await,
            Control::ReleaseSavepoint(name) => {
                return self.savepoint("RELEASE SAVEPOINT", name).await;
            }
            Control::NextTransaction => {
                let plan = self.plan(text).await?.1;
                self.check_syntax(&self.request(text, bindings, &plan, view)?).await?;
                self.set_next_transaction(text.source(0..text.len()))?;
            }
            Control::UnlockTables => self.unlock_tables().await?,
            // `USE commerce@replica` needs no quotes here, so the name is whatever follows.
            Control::Use => match text.name(1).filter(|_| text.len() == 2) {
                Some(name) => return self.select(name.as_bytes()),
                None if text.len() > 1 => return self.select(text.source(1..text.len())),
                None => return Err(syntax_error(text, 1).into()),
            },
            Control::Kill { connection, id } => {
                return self.kill(self.kill_target(text, *id, bindings)?, *connection).await;
            }
            Control::Prepare(name) => return self.prepare_named(name, text).await,
            Control::Execute(name, variables) => {
                let statement = self
                    .state
                    .named_statements
                    .get(name)
                    .cloned()
                    .ok_or_else(|| unknown_statement(name, "EXECUTE"))?;
                let names: Vec<String> =
                    variables.iter().filter_map(|&at| text.variable(at)).collect();
                let text = statement.text();
                if names.len()
                    != text.tokens.iter().filter(|token| token.kind == Kind::Placeholder).count()
                {
                    return Err(Code::WRONG_ARGUMENTS
                        .with("Incorrect arguments to EXECUTE")
                        .into());
                }
                return self.statement_again(&text, Bindings::Variables(&names)).await;
            }
            Control::Deallocate(name) => self
                .deallocate(name)
                .ok_or_else(|| unknown_statement(name, "DEALLOCATE PREPARE"))?,
            Control::Show(show) => {
                let rows = self.show(*show, text, view)?;
                return Ok(self.client.rows(&rows, bindings.is_binary()));
            }
            Control::AlterVSchema => return self.alter_vschema(text, view).await,
            Control::NextValue { count, table } => {
                let plan = self.plan(text).await?.1;
                let first = self
                    .next_value(&self.request(text, bindings, &plan, view)?, *count, *table)
                    .await?;
                return Ok(self
                    .client
                    .rows(&super::ids::next_value_rows(Some(first)), bindings.is_binary()));
            }
            Control::Vexplain(start) => {
                let rows = self.vexplain(text, *start, bindings).await?;
                return Ok(self.client.rows(&rows, bindings.is_binary()));
            }
        }
        Ok(ResultEnd::default())
    }

    /// Names the future's type, which recursion needs.
    fn statement_again<'a>(
        &'a mut self,
        text: &'a Text<'a>,
        bindings: Bindings<'a>,
    ) -> std::pin::Pin<Box<dyn Future<Output = ExecResult> + Send + 'a>> {
        Box::pin(self.statement(text, bindings))
    }

    /// A snapshot must be taken now, so every shard of the selected keyspace joins at once.
    async fn take_snapshots(&mut self, text: &Text<'_>, view: &View) -> Result<(), Failure> {
        let mut plan = Arc::unwrap_or_clone(self.plan(text).await?.1);
        (plan.keyspace, plan.uses_tables) = (self.target.database.as_deref().map(Into::into), true);
        let request = self.request(text, Bindings::None, &plan, view)?;
        let shards =
            request.targeted.map_or(request.serving().shards.as_slice(), std::slice::from_ref);
        for shard in shards.iter().filter(|_| plan.keyspace.is_some()) {
            if let Err(failure) = self.acquire(&request, shard, &mut Vec::new()).await {
                self.roll_back().await;
                return Err(failure);
            }
        }
        Ok(())
    }

    fn kill_target(
        &self,
        text: &Text<'_>,
        at: usize,
        bindings: Bindings<'_>,
    ) -> Result<i128, ServerError> {
        let variable = |name: &str| self.state.variables.get(name).map(Variable::value);
        let value = match (expr::constant(text, at..text.len()), bindings) {
            _ if text.are(at, &["CONNECTION_ID", "(", ")"]) && text.len() == at + 3 => {
                Some(Value::Integer(self.registered.handle.id.into()))
            }
            (Some(expr::Constant::Variable(at)), _) => {
                text.variable(at).and_then(|name| variable(&name))
            }
            (Some(expr::Constant::Placeholder(_)), Bindings::Binary { params: [param], .. }) => {
                Some(Value::bound(param))
            }
            (Some(expr::Constant::Placeholder(_)), Bindings::Variables([name])) => variable(name),
            (constant, _) => constant.map(|constant| Value::written(text, constant)),
        };
        match value {
            Some(Value::Integer(id)) => Some(id),
            Some(Value::Text(digits, _)) => crate::sql::value::integer(&digits),
            _ => None,
        }
        .ok_or_else(|| syntax_error(text, at))
    }

    /// An account may kill only its own connections.
    pub(super) async fn kill(&mut self, id: i128, connection: bool) -> ExecResult {
        let victim = u32::try_from(id).ok().and_then(|id| self.gate.registry.get(id));
        let victim =
            victim.ok_or_else(|| Code::NO_SUCH_THREAD.with(format!("Unknown thread id: {id}")))?;
        if victim.activity.lock().user != self.account.credentials.user {
            return Err(Code::KILL_DENIED.with(format!("You are not owner of thread {id}")).into());
        }
        if victim.id == self.registered.handle.id {
            self.client.closing |= connection;
            return Err(super::relay::interrupted());
        }
        victim.kill(connection).await;
        Ok(ResultEnd::default())
    }

    fn deallocate(&mut self, name: &str) -> Option<()> {
        self.state.statement_bytes -=
            self.state.named_statements.remove(name)?.size_bytes() + name.len();
        Some(())
    }

    async fn prepare_named(&mut self, name: &str, text: &Text<'_>) -> ExecResult {
        self.deallocate(name);
        let sql = match (text.kind(3), text.variable(3)) {
            (Some(Kind::UserVariable), Some(variable)) if text.len() == 4 => {
                match self.state.variables.get(&variable).map(Variable::value) {
                    Some(Value::Text(sql, _)) => Some(sql.into_owned()),
                    _ => Some(b"NULL".to_vec()),
                }
            }
            _ => (3..text.len())
                .map(|at| text.string(at))
                .collect::<Option<Vec<_>>>()
                .map(|pieces| pieces.concat()),
        };
        let statement = self.lex_for_prepare(&sql.ok_or_else(|| syntax_error(text, 3))?)?;
        self.describe_statement(&statement).await?;
        self.state.statement_bytes += statement.size_bytes() + name.len();
        self.state.named_statements.insert(name.into(), Arc::<Lexed>::new(statement));
        let mut ending = ResultEnd::default();
        ending.ok.info = b"Statement prepared".as_slice().into();
        Ok(ending)
    }
}

pub fn unknown_statement(name: impl std::fmt::Display, command: &str) -> ServerError {
    Code::UNKNOWN_STATEMENT
        .with(format!("Unknown prepared statement handler ({name}) given to {command}"))
}
