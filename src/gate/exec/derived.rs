//! Statements that the gate derives from a client's. They are planned and routed like any other,
//! under their parent's clock and directives, and keep the parameters that their pieces had.

use std::sync::Arc;

use futures_util::future::LocalBoxFuture;

use super::Executor;
use super::relay::RowWindow;
use crate::backend::failure::Failure;
use crate::catalog::View;
use crate::gate::client::ExecResult;
use crate::gate::session::request::{Bindings, Request};
use crate::health::shard::Shard;
use crate::routing::plan::Plan;
use crate::sql::directives::Directives;
use crate::sql::splice::{Outbound, Slot};
use crate::sql::split::Lexed;
use crate::sql::text::Text;
use crate::wire::statement::Param;

pub struct Derived<'a> {
    pub lexed: Lexed,
    params: Option<Vec<Param<'a>>>,
    variables: Vec<String>,
}

impl<'a> Derived<'a> {
    /// Unless it `replies` to the client, one without parameters goes as plain text.
    pub fn new(
        parent: &Request<'a>,
        statement: Outbound<'_>,
        replies: bool,
    ) -> Result<Self, Failure> {
        let number =
            |slot: &Slot| if let Slot::Client(number) = slot { Some(*number) } else { None };
        let numbers = statement.slots.iter().flatten().filter_map(number);
        let mut params = None;
        let mut variables = Vec::new();
        match parent.bindings {
            Bindings::None => {}
            Bindings::Variables(names) => {
                variables.extend(numbers.filter_map(|number| names.get(number).cloned()))
            }
            Bindings::Binary { params: all, .. } => {
                let own: Vec<_> = numbers.filter_map(|number| all.get(number).copied()).collect();
                params = Some(own).filter(|own| replies || !own.is_empty());
            }
        }
        Ok(Self { lexed: Lexed::new(statement.sql, parent.text.dialect)?, params, variables })
    }

    pub fn bindings(&self) -> Bindings<'_> {
        match &self.params {
            Some(params) => Bindings::Binary { params, cursor: None },
            None if self.variables.is_empty() => Bindings::None,
            None => Bindings::Variables(&self.variables),
        }
    }

    /// `text` is that of [`Self::lexed`], and `planned` its plan.
    pub fn request<'r>(
        &'r self,
        exec: &Executor<'_>,
        parent: &Request<'r>,
        text: &'r Text<'r>,
        (view, plan): (&'r View, &'r Plan),
    ) -> Result<Request<'r>, Failure> {
        let mut request = exec.request(text, self.bindings(), plan, view)?;
        request.inherit(exec.vars, parent);
        Ok(request)
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Role<'a> {
    /// It takes the place of the client's statement.
    Replacement,
    /// It writes rows that a gather has worked out, and must not need one itself.
    WriteBack,
    /// The same on this shard, wherever its plan leads.
    InPlace(&'a Arc<Shard>),
}

/// The future is boxed since it recurs.
pub fn run_derived<'a>(
    exec: &'a mut Executor<'_>,
    parent: &'a Request<'a>,
    statement: Outbound<'a>,
    role: Role<'a>,
) -> LocalBoxFuture<'a, ExecResult> {
    Box::pin(async move {
        let is_write_back = !matches!(role, Role::Replacement);
        let derived = Derived::new(parent, statement, !is_write_back)?;
        let text = derived.lexed.text();
        let (view, plan) = exec.plan(&text).await?;
        let allow_scatter = parent.directives.allow_scatter || is_write_back;
        let directives = &Directives { allow_scatter, ..parent.directives.clone() };
        let request = derived.request(exec, parent, &text, (&view, &plan))?;
        if exec.may_need_snapshots() {
            exec.join_snapshots(&request).await?;
        }
        let has_many_rows = parent.has_many_rows;
        // A write-back has the context of its parent, whose values stand in it already.
        let has_context = is_write_back;
        let request = &Request { directives, is_write_back, has_many_rows, has_context, ..request };
        match role {
            Role::InPlace(shard) => {
                exec.on_shard(request, shard, &request.whole(), &mut RowWindow::relayed()).await
            }
            _ => super::run(exec, request).await,
        }
    })
}
