//! From a lexed statement to its shards: plan, check access, route, dispatch.

use std::sync::Arc;
use std::time::Instant;

use super::relay::Rows;
use super::request::{Bindings, Request};
use super::{Outcome, Session};
use crate::backend::access::{Identity, Permission};
use crate::backend::failure::{Failure, Progress};
use crate::gate::directory::{Keyspace, View};
use crate::gate::shapes;
use crate::health::shard::Shard;
use crate::routing::key::{Placement, Purpose};
use crate::routing::plan::{Keyed, Plan, Reached, Route, Tier};
use crate::routing::planner::{Context, PlanError};
use crate::sql::control::Verb;
use crate::sql::expr::Constant;
use crate::sql::lexer::Kind;
use crate::sql::options::sets_option;
use crate::sql::text::Text;
use crate::sql::value::Value;
use crate::topology::names::TabletType;
use crate::wire::capability::FOUND_ROWS;
use crate::wire::error::{Code, ServerError, unsupported};

/// How often one statement is planned, if routing keeps changing under it.
const MAX_PLANS: u8 = 4;

impl Session {
    pub(super) async fn statement(&mut self, text: &Text<'_>, bindings: Bindings<'_>) -> Outcome {
        self.gate.meters.statements.increment(1);
        let (mark, mut plans, began) = (self.client.mark(), 0, Instant::now());
        self.tier = "one shard";
        loop {
            plans += 1;
            match self.attempt(text, bindings).await {
                // Its parts are undone by now.
                Err(Failure { progress: Progress::Rerouted, .. })
                    if plans < MAX_PLANS && self.client.rewind(mark) =>
                {
                    self.release_free();
                    self.state.diagnostics.new_conditions.clear();
                    self.gate.directory.follow_topology();
                    if plans > 1 && self.gate.directory.topology.is_reachable() {
                        Box::pin(self.gate.directory.catch_up()).await.ok();
                    }
                }
                outcome => {
                    self.note_cost(text, began);
                    return outcome;
                }
            }
        }
    }

    fn note_cost(&self, text: &Text<'_>, began: Instant) {
        let now = Instant::now();
        let (took, weight) = (now - began, shapes::weight(now, now - began));
        let is_slow = took >= self.gate.settings().slow_query;
        if weight > 0 || is_slow {
            let (sql, tier, user) =
                (shapes::without_literals(text), self.tier, &self.account.credentials.user);
            if is_slow {
                tracing::warn!(target: "shardgate::slow", seconds = took.as_secs_f64(), tier, user, database = self.target.database, sql, "slow statement");
            }
            self.gate.shapes.count(sql, tier, weight, took);
        }
    }

    async fn attempt(&mut self, text: &Text<'_>, bindings: Bindings<'_>) -> Outcome {
        self.check_held_now()?;
        let (view, plan) = self.plan(text).await?;
        if let Verb::Control(control) = &plan.verb {
            return Box::pin(self.control(control, text, bindings, &view)).await;
        }
        self.state.transaction.check_alive()?;
        if self.state.auto_is_null && (0..text.len()).any(|at| text.are(at, &["IS", "NULL"])) {
            return Err(unsupported(
                "IS NULL while sql_auto_is_null is on; turn it off and use LAST_INSERT_ID()",
            )
            .into());
        }
        let request = self.request(text, bindings, &plan, &view)?;
        if self.held.iter().any(|held| held.pins.opaque) {
            Box::pin(self.recover_variables(&request)).await?;
        }
        let alarm = self.set_alarm(&plan);
        match self.dispatch(&request).await {
            Ok(ending) if alarm.is_none() => Ok(ending),
            outcome => {
                drop(alarm);
                Box::pin(self.apply_verdict(&plan, outcome)).await
            }
        }
    }

    pub(super) async fn dispatch(&mut self, request: &Request<'_>) -> Outcome {
        let (text, plan) = (request.text, request.plan);
        let shard = match (&plan.verb, &plan.route) {
            (Verb::Set, _) if sets_option(text) => {
                return Box::pin(self.set_options(request)).await;
            }
            (Verb::Ddl, _) => return Box::pin(self.ddl(request)).await,
            (Verb::LockTables | Verb::Maintain, _) => {
                return Box::pin(self.on_tables(request)).await;
            }
            (_, Route::Any) => self.any_shard(request),
            (_, Route::Keyed(keyed)) if keyed.new_ids.is_empty() => {
                match self.shards_at_once(request, keyed) {
                    Some(Reached { shards, may_move: false, .. }) if shards.len() == 1 => {
                        &request.serving().shards[shards[0]]
                    }
                    _ => return Box::pin(self.spread(request)).await,
                }
            }
            (_, Route::Keyed(keyed)) => {
                return Box::pin(self.update_ids(request, &keyed.new_ids)).await;
            }
            _ => return Box::pin(self.spread(request)).await,
        };
        self.on_shard(request, shard, &request.whole(), &mut Rows::relayed()).await
    }

    pub(super) fn context<'a>(&'a self, view: &'a View) -> Context<'a> {
        Context {
            catalog: view.planning(self.target.kind).0,
            database: self.target.database.as_deref(),
            targeted: self.target.shard.is_some(),
            temporary: &self.state.temporary,
        }
    }

    pub(super) async fn plan(
        &mut self,
        text: &Text<'_>,
    ) -> Result<(Arc<View>, Arc<Plan>), Failure> {
        let mut refreshed = false;
        loop {
            let view = self.gate.directory.view();
            let mut shape = std::mem::take(&mut self.shape);
            let planned =
                view.planning(self.target.kind).1.plan(text, self.context(&view), &mut shape);
            self.shape = shape;
            match planned {
                Ok(plan) => return Ok((view, plan)),
                Err(PlanError::Stale(keyspace, _)) if !std::mem::replace(&mut refreshed, true) => {
                    self.account.require(&keyspace)?;
                    // Another gate may have made the table a moment ago.
                    if self.gate.directory.topology.is_reachable() {
                        Box::pin(self.gate.directory.catch_up()).await.ok();
                    }
                    Box::pin(self.gate.directory.refresh(&keyspace)).await?;
                }
                Err(PlanError::Stale(_, error) | PlanError::Refused(error)) => {
                    return Err(error.into());
                }
            }
        }
    }

    pub(super) fn request<'a>(
        &self,
        text: &'a Text<'a>,
        bindings: Bindings<'a>,
        plan: &'a Plan,
        view: &'a View,
    ) -> Result<Request<'a>, ServerError> {
        let keyspace = match plan.keyspace.as_ref().and_then(|name| view.keyspaces.get(name)) {
            Some(keyspace) => keyspace,
            None => self.default_keyspace(view)?,
        };
        let permission = self.account.require(&keyspace.name)?;
        let identity = self.identity(keyspace, permission);
        let named = self
            .target
            .shard
            .as_ref()
            .filter(|_| self.target.database.as_deref() == Some(&keyspace.name));
        let gone = || {
            Code::UNKNOWN_DATABASE
                .with("the selected shard no longer exists; USE the keyspace again")
        };
        let mut request = Request {
            text,
            bindings,
            plan,
            view,
            keyspace,
            permission,
            identity,
            kind: self.target.kind,
            targeted: named.map(|name| keyspace.shards.get(name).ok_or_else(gone)).transpose()?,
            edits: if plan.scan.facts.is_empty() {
                Vec::new()
            } else {
                self.fact_edits(text, plan)
            },
            settings: None,
            transactional: plan.uses_tables,
            directives: &plan.directives,
            written_back: false,
        };
        if plan.scan.effects.locks && !plan.uses_tables {
            (request.kind, request.targeted) = (TabletType::Primary, None);
        }
        if request.kind != TabletType::Primary && self.needs_primary(&request) {
            request.kind = TabletType::Primary;
            request.identity = self.reading_identity(&request).clone();
        }
        if plan.reads_metadata && self.account.backend.is_none() {
            self.follow_schema_name(&mut request);
        }
        // A backend account of the client's own may have more rights than the client.
        if self.account.backend.is_some()
            && !plan.reads_only
            && !plan.spans_keyspaces
            && (plan.verb != Verb::Query || plan.uses_tables)
        {
            self.require_write(&request)?;
        }
        Ok(request)
    }

    pub(super) fn identity(&self, keyspace: &Keyspace, permission: Permission) -> Arc<Identity> {
        let found_rows = self.client.has(FOUND_ROWS);
        match &self.account.backend {
            None => keyspace.identity(permission, found_rows).clone(),
            Some(own) => Arc::new(Identity {
                credentials: own.clone(),
                database: keyspace.name.to_string(),
                found_rows,
            }),
        }
    }

    pub(super) fn require_write(&self, request: &Request<'_>) -> Result<(), ServerError> {
        self.require_write_to(&request.keyspace.name)
    }

    pub(super) fn require_write_to(&self, keyspace: &str) -> Result<(), ServerError> {
        let user = &self.account.credentials.user;
        match self.account.require(keyspace)? {
            Permission::ReadWrite => Ok(()),
            Permission::ReadOnly => Err(Code::COMMAND_DENIED.with(format!(
                "command denied to user '{user}'@'%': it may only read '{keyspace}'"
            ))),
        }
    }

    /// Where a statement runs that names no table when no keyspace is selected.
    fn default_keyspace<'a>(&self, view: &'a View) -> Result<&'a Keyspace, ServerError> {
        let mut allowed = view
            .keyspaces
            .values()
            .filter(|keyspace| self.account.permission(&keyspace.name).is_some());
        let is_up = |keyspace: &&Keyspace| {
            keyspace.shards.values().any(|shard| shard.pick(self.target.kind, 0, &[]).is_some())
        };
        let none = || Code::NO_DATABASE.with("there is no keyspace that this account may use");
        allowed.clone().find(is_up).or_else(|| allowed.next()).ok_or_else(none)
    }

    /// A server knows only its own keyspaces, so a question about another one goes there.
    fn follow_schema_name(&self, request: &mut Request<'_>) {
        let constant = |at| match request.text.kind(at)? {
            Kind::String => Some(Constant::Literal(at)),
            Kind::Placeholder => Some(Constant::Placeholder(at)),
            _ => None,
        };
        let keyspace = |at| match request.value(constant(at)?, &self.state) {
            Value::Text(name, _) => request.view.keyspaces.get(str::from_utf8(&name).ok()?),
            _ => None,
        };
        let compared_with_schema = |&at: &usize| {
            let column = (at.saturating_sub(4)..at).rev().find_map(|at| {
                request.text.name(at).filter(|_| !request.text.is_any(at, &["IN", "LIKE"]))
            });
            column.is_some_and(|column| column.to_lowercase().contains("schema"))
        };
        if let Some(named) = (0..request.text.len()).filter(compared_with_schema).find_map(keyspace)
            && let Some(permission) =
                self.account.permission(&named.name).filter(|_| named.name != request.keyspace.name)
        {
            request.identity = named.identity(permission, request.identity.found_rows).clone();
            (request.keyspace, request.permission, request.targeted) = (named, permission, None);
        }
    }

    /// The shard for a statement that any shard can answer.
    pub(super) fn any_shard<'a>(&self, request: &Request<'a>) -> &'a Arc<Shard> {
        let shards = &request.serving().shards;
        if let Some(shard) = request.targeted {
            return shard;
        }
        // A keyspace's named locks all live on its first shard.
        if shards.len() == 1 || request.plan.scan.effects.locks || request.plan.scan.effects.opaque
        {
            return &shards[0];
        }
        let ours = self
            .held
            .iter()
            .filter(|held| held.keyspace == request.keyspace.name && held.kind == request.kind);
        let held = ours
            .max_by_key(|held| held.pins.opaque)
            .and_then(|held| shards.iter().find(|shard| Arc::ptr_eq(shard, &held.shard)));
        let start = if request.plan.verb == Verb::Describe {
            0
        } else {
            self.registered.handle.id as usize % shards.len()
        };
        let healthy = || {
            shards
                .iter()
                .cycle()
                .skip(start)
                .take(shards.len())
                .find(|shard| shard.pick(request.kind, 0, &[]).is_some())
        };
        held.or_else(healthy).unwrap_or(&shards[0])
    }

    /// `None` when MySQL must weigh a key first.
    fn shards_at_once(&self, request: &Request<'_>, keyed: &Keyed) -> Option<Reached> {
        let mut weighed = false;
        let shards = keyed.shards(&request.serving().map, |key, constant, purpose| {
            let placement =
                key.place(&request.value(constant, &self.state), purpose, self.state.charsets());
            weighed |= matches!(placement, Placement::Weigh(_));
            placement
        });
        (!weighed).then_some(shards)
    }

    async fn keyed_shards(
        &mut self,
        request: &Request<'_>,
        keyed: &Keyed,
    ) -> Result<Reached, Failure> {
        let (map, mut placements) = (&request.serving().map, Vec::new());
        let unweighed = keyed.shards(map, |key, constant, purpose: Purpose| {
            let placement =
                key.place(&request.value(constant, &self.state), purpose, self.state.charsets());
            placements.push(placement.clone());
            placement
        });
        let weights = self.weigh(request, &placements).await?;
        if weights.is_empty() {
            return Ok(unweighed);
        }
        Ok(keyed.shards(map, |key, constant, purpose| {
            match key.place(&request.value(constant, &self.state), purpose, self.state.charsets()) {
                Placement::Weigh(sql) => {
                    weights.get(&sql).map_or(Placement::Unsure, |weights| key.by_weights(weights))
                }
                placement => placement,
            }
        }))
    }

    /// The shards that the statement's keys lead to, and its tier unless one can run it alone.
    pub(super) async fn reach<'a>(
        &mut self,
        request: &Request<'a>,
        keyed: &Keyed,
    ) -> Result<(Vec<&'a Arc<Shard>>, Option<Tier>), Failure> {
        let Reached { shards, unbounded, may_move } = self.keyed_shards(request, keyed).await?;
        let tier =
            if may_move { Some(Tier::Gather) } else { (shards.len() > 1).then_some(keyed.across) };
        // Each fetch of a gather is judged for itself.
        let scatters = unbounded && tier.is_some_and(|tier| tier != Tier::Gather);
        if scatters && !(self.state.allow_scatter || request.directives.allow_scatter) {
            let message = "the statement would ask every shard, and allow_scatter is off; give the shard key, or add /*vt+ ALLOW_SCATTER */ after its first word";
            return Err(Code::NOT_SUPPORTED.with(message).into());
        }
        Ok((shards.iter().map(|&index| &request.serving().shards[index]).collect(), tier))
    }

    /// Every route but the plain way to one shard.
    pub(super) async fn spread(&mut self, request: &Request<'_>) -> Outcome {
        let serving = request.serving();
        let shards: Vec<&Arc<Shard>> = match &request.plan.route {
            Route::Insert(insert) => return self.insert(request, insert).await,
            Route::Copies(Some(insert)) => {
                let request = self.with_one_clock(request).await?;
                return self.insert(&request, insert).await;
            }
            Route::Unreadable => {
                self.describe(request).await?;
                return Err(unsupported(
                    "this statement on a sharded keyspace: it cannot tell which tables it uses",
                )
                .into());
            }
            Route::Any => vec![self.any_shard(request)],
            Route::At(id) => vec![&serving.shards[serving.map.find(id)]],
            Route::Copies(None) | Route::All => serving.shards.iter().collect(),
            Route::Gather => return Box::pin(self.gather(request)).await,
            Route::Keyed(keyed) => match self.reach(request, keyed).await? {
                (_, Some(Tier::Gather)) => return Box::pin(self.gather(request)).await,
                (shards, Some(tier)) if tier == Tier::Merge || self.tolerates_errors(request) => {
                    return Box::pin(self.merge(request, &shards)).await;
                }
                (shards, _) => shards,
            },
        };
        if let [shard] = shards.as_slice() {
            return self.on_shard(request, shard, &request.whole(), &mut Rows::relayed()).await;
        }
        let request = &self.with_one_clock(request).await?;
        if request.plan.verb == Verb::Query {
            return self.scatter(request, &shards).await;
        }
        let parts: Vec<_> = shards.into_iter().map(|shard| (shard, request.whole())).collect();
        let endings = self.write(request, &parts).await?;
        Ok(super::scatter::total(request, endings))
    }
}
