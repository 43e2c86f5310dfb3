//! Statements that the gate derives from a client's. They are planned and routed like any other,
//! and keep the parameters that their pieces had.

use super::request::{Bindings, Request};
use super::{ExecResult, Session};
use crate::backend::failure::Failure;
use crate::sql::directives::Directives;
use crate::sql::splice::{Outbound, Slot};
use crate::sql::split::Lexed;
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
        let (mut params, mut variables) = (None, Vec::new());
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
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It takes the place of the client's statement.
    Replacement,
    /// It writes rows that a gather has worked out, and must not need one itself.
    WriteBack,
}

impl Session {
    /// Names the future's type, which recursion needs.
    pub(super) fn run_derived<'a>(
        &'a mut self,
        parent: &'a Request<'a>,
        statement: Outbound<'a>,
        role: Role,
    ) -> std::pin::Pin<Box<dyn Future<Output = ExecResult> + Send + 'a>> {
        Box::pin(async move {
            let written_back = role == Role::WriteBack;
            let derived = Derived::new(parent, statement, !written_back)?;
            let text = derived.lexed.text();
            let (view, plan) = self.plan(&text).await?;
            let directives = Directives {
                allow_scatter: parent.directives.allow_scatter || written_back,
                ..parent.directives.clone()
            };
            let request = self.request(&text, derived.bindings(), &plan, &view)?;
            self.dispatch(&Request { directives: &directives, written_back, ..request }).await
        })
    }
}
