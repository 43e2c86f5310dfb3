//! From a lexed statement to a request.

use std::cell::RefCell;
use std::sync::Arc;

use super::Executor;
use crate::backend::failure::Failure;
use crate::catalog::View;
use crate::cold::cold;
use crate::gate::session::request::{Bindings, Request};
use crate::routing::plan::Plan;
use crate::routing::planner::PlanError;
use crate::sql::text::Text;
use crate::topology::names::TabletType;
use crate::wire::error::ServerError;

/// The most scratch space that a thread keeps between statements.
const KEPT_BYTES: usize = 64 << 10;

thread_local! {
    /// Scratch space for a statement's shape, so that a known one allocates nothing.
    static SHAPE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

impl Executor<'_> {
    pub async fn plan(&self, text: &Text<'_>) -> Result<(Arc<View>, Arc<Plan>), Failure> {
        let mut is_fresh = false;
        loop {
            let view = self.caller.gate.directory.view();
            let plans = view.planning(self.vars.target.tablet_type).1;
            let planned = SHAPE.with_borrow_mut(|shape| {
                let planned = plans.plan(text, self.vars.context(&view), shape);
                if shape.capacity() > KEPT_BYTES {
                    *shape = Vec::new();
                }
                planned
            });
            match planned {
                Ok(plan) => return Ok((view, plan)),
                Err(PlanError::Stale(keyspace, _)) if !is_fresh => {
                    cold(self.read_schema_again(&keyspace, text)).await?;
                    is_fresh = true;
                }
                Err(PlanError::Stale(_, error) | PlanError::Refused(error)) => {
                    return Err(error.into());
                }
            }
        }
    }

    /// Another gate may have made a table a moment ago.
    async fn read_schema_again(&self, keyspace: &str, text: &Text<'_>) -> Result<(), Failure> {
        let directory = &self.caller.gate.directory;
        self.caller.account.require(keyspace)?;
        directory.try_to_catch_up().await;
        let names: Vec<String> = (0..text.len()).filter_map(|at| text.name(at)).take(64).collect();
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        Ok(directory.refresh_objects(keyspace, &names).await?)
    }

    pub fn request<'r>(
        &self,
        text: &'r Text<'r>,
        bindings: Bindings<'r>,
        plan: &'r Plan,
        view: &'r View,
    ) -> Result<Request<'r>, ServerError> {
        let mut request = Request::new((self.caller, self.vars), text, bindings, plan, view)?;
        if request.tablet_type != TabletType::Primary
            && self.conns.needs_primary(self.vars, &request)
        {
            request.tablet_type = TabletType::Primary;
            request.identity = self.caller.reading_identity(&request).clone();
        }
        Ok(request)
    }

    /// Looks on a pinned connection for the variables that dynamic SQL may have made there.
    pub async fn recover_variables(&mut self, request: &Request<'_>) -> Result<(), Failure> {
        let is_unknown = |name: &&String| self.vars.user_variable(name).is_none();
        let unknown: Vec<String> = request.variables().filter(is_unknown).cloned().collect();
        let pinned = self.conns.iter().filter(|conn| conn.pins.are_opaque()).last();
        match pinned.map(|conn| conn.id) {
            Some(id) => {
                let read = self.conns.get_mut(id)?.read_variables(self.vars, &unknown).await;
                self.end_question(id, read).await
            }
            None => Ok(()),
        }
    }
}
