//! From a lexed statement to a request.

use std::cell::RefCell;
use std::sync::Arc;

use super::Executor;
use crate::backend::failure::{Failure, FailureKind};
use crate::catalog::View;
use crate::cold::cold;
use crate::gate::session::request::{Bindings, Membership, Request};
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
        let mut read_again: Vec<(Arc<str>, String)> = Vec::new();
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
                Err(PlanError::Stale { keyspace, object, .. })
                    if !read_again
                        .iter()
                        .any(|(own, name)| *own == keyspace && *name == object) =>
                {
                    cold(self.read_again(&keyspace, &object)).await?;
                    read_again.push((keyspace, object));
                }
                Err(error) => return Err(error.into_error().into()),
            }
        }
    }

    /// Another gate may have made the object a moment ago. With no name, the whole schema is read.
    async fn read_again(&self, keyspace: &str, object: &str) -> Result<(), Failure> {
        let directory = &self.caller.gate.directory;
        self.caller.account.require(directory.view().owner_of(keyspace))?;
        directory.try_to_catch_up().await;
        Ok(match object {
            "" => directory.refresh(keyspace).await,
            _ => directory.refresh_objects(keyspace, &[object]).await,
        }?)
    }

    /// Has the statement planned again if an object of a keyspace is no longer as it was planned by.
    pub async fn unless_stale(
        &self,
        request: &Request<'_>,
        [keyspace, object]: [&str; 2],
        failure: Failure,
    ) -> Failure {
        // If the schema cannot be read, the failure stands.
        drop(self.read_again(keyspace, object).await);
        let generation = |view: &View| view.catalog.get(keyspace).map(|model| model.generation);
        match generation(&self.caller.gate.directory.view()) == generation(request.view) {
            true => failure,
            false => failure.with_kind(FailureKind::StalePlan),
        }
    }

    /// A request for a piece of the parent's statement that has a plan of its own, as a fetch does.
    pub fn step<'r>(
        &self,
        parent: &Request<'r>,
        plan: &'r Plan,
    ) -> Result<Request<'r>, ServerError> {
        if plan.keyspace.as_ref() == Some(&parent.keyspace.name) {
            return Ok(Request { plan, membership: Membership::Joins, ..parent.clone() });
        }
        let mut request = self.request(parent.text, parent.bindings, plan, parent.view)?;
        request.inherit(self.vars, parent);
        request.edits.clone_from(&parent.edits);
        Ok(request)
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
