//! After a statement, and before its connection serves anyone else: reads back what the statement
//! left there, or pins the connection when that cannot be done.

use super::held::variable_sql;
use super::request::Request;
use super::state::variables_too_large;
use super::{ExecResult, Session};
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ResultEnd;
use crate::routing::plan::{InsertId, Route};
use crate::sql::control::Verb;
use crate::sql::value::{Value, Variable};
use crate::sql::{expr, quote};
use crate::wire::field;
use crate::wire::ok::{OkPacket, Tracked};

const MAX_VARIABLE_BYTES: u64 = 4 << 20;
const MAX_LOCK_NAMES: usize = 64;

impl Session {
    /// How `LAST_INSERT_ID()` is learnt for this statement, with these values.
    fn insert_id(&self, request: &Request<'_>) -> InsertId {
        let given = |constant| match request.value(constant, &self.state) {
            Value::Null => Some(false),
            Value::Integer(id) if id != 0 => Some(true),
            _ => None,
        };
        match &request.plan.insert_id {
            _ if request.plan.scan.effects.sets_insert_id => InsertId::Ask,
            InsertId::ByValues(values)
                if values.iter().all(|value| given(*value) == Some(true)) =>
            {
                InsertId::Unchanged
            }
            InsertId::ByValues(values)
                if values.iter().all(|value| given(*value) == Some(false)) =>
            {
                InsertId::FromReply
            }
            InsertId::ByValues(_) => InsertId::Ask,
            plain => plain.clone(),
        }
    }

    pub(super) fn asks_insert_id(&self, request: &Request<'_>) -> bool {
        self.insert_id(request) == InsertId::Ask
    }

    /// The usual case, settled without another word to MySQL.
    pub(super) fn left_nothing(
        &mut self,
        request: &Request<'_>,
        index: usize,
        ResultEnd { ok, .. }: &ResultEnd,
    ) -> bool {
        let (effects, insert_id) = (&request.plan.scan.effects, self.insert_id(request));
        if insert_id == InsertId::FromReply && ok.insert_id != 0 {
            self.state.insert_id = ok.insert_id;
        }
        let held = &mut self.held[index];
        held.joined |= held.lease.in_transaction();
        ok.warnings == 0
            && ok.tracked.is_none()
            && insert_id != InsertId::Ask
            && effects.assigns.is_empty()
            && !(effects.changes_locks || effects.counts_found_rows || effects.opaque)
            && held.joined == held.lease.in_transaction()
            && request.plan.verb != Verb::Direct
    }

    pub(super) async fn aftermath(
        &mut self,
        request: &Request<'_>,
        index: usize,
        mut outcome: ExecResult,
        killed: bool,
    ) -> ExecResult {
        if self.held[index].lease.busy {
            return outcome;
        }
        let was_autocommit = self.state.autocommit;
        match self
            .read_back(request, index, outcome.as_mut().ok().map(|ending| &mut ending.ok), killed)
            .await
        {
            Ok(()) => {}
            Err(failure)
                if failure.progress == Progress::Rejected
                    && failure.error == variables_too_large() =>
            {
                outcome = Err(failure)
            }
            // The statement's own outcome stands, but the session is no longer what the client thinks.
            Err(_) => {
                let effects = &request.plan.scan.effects;
                let held = &mut self.held[index];
                held.pins.opaque |= request.plan.verb == Verb::Set
                    || !effects.assigns.is_empty()
                    || effects.changes_locks
                    || !request.plan.reads_only;
                held.lease.busy = true;
                return outcome;
            }
        }
        let held = &mut self.held[index];
        let ended_there = held.joined && !held.lease.in_transaction();
        held.joined = held.lease.in_transaction();
        match &outcome {
            // When one shard rolls the transaction back, as after a deadlock, all do.
            Err(_) if ended_there => self.roll_back().await,
            Ok(_) if ended_there || (self.state.autocommit && !was_autocommit) => {
                self.commit().await?
            }
            _ => {}
        }
        outcome
    }

    /// `ok` is `None` after an error.
    async fn read_back(
        &mut self,
        request: &Request<'_>,
        index: usize,
        mut ok: Option<&mut OkPacket>,
        killed: bool,
    ) -> Result<(), Failure> {
        let (plan, failed) = (request.plan, ok.is_none());
        let effects = &plan.scan.effects;
        let mut tracked = ok.as_mut().and_then(|ok| ok.tracked.take());
        let lease = &mut self.held[index].lease;
        if killed {
            // A kill that came too late for the statement may hit the next one instead.
            lease
                .execute("DO 0")
                .await
                .map(drop)
                .or_else(|failure| if lease.busy { Err(failure) } else { Ok(()) })?;
        }
        if ok.as_ref().is_none_or(|ok| ok.warnings > 0) {
            // Its end also tells whether an error has left the transaction open.
            let (conditions, end) = lease.query("SHOW WARNINGS").await?;
            let repeats = self
                .state
                .diagnostics
                .add_from_shard(conditions.rows, matches!(plan.route, Route::Insert(_)));
            ok.into_iter().for_each(|ok| ok.warnings = ok.warnings.saturating_sub(repeats));
            tracked = tracked.or(end.tracked);
        }
        if effects.counts_found_rows && !failed {
            self.state.diagnostics.new_found_rows = self.ask_number(index, "FOUND_ROWS()").await?;
        }
        if self.asks_insert_id(request) || effects.opaque {
            self.state.insert_id = self.ask_number(index, "LAST_INSERT_ID()").await?.unwrap_or(0);
        }
        if let Some(tracked) = tracked {
            self.track(request, index, &tracked).await?;
        }
        self.held[index].pins.opaque |=
            effects.opaque || (request.text.is(0, "HANDLER") && !failed);
        if effects.changes_locks {
            self.follow_locks(request, index).await?;
        }
        let mut assigned: Vec<String> = effects.assigns.iter().cloned().collect();
        if effects.opaque {
            assigned.extend(self.state.variables.keys().cloned());
        }
        self.capture(index, &assigned).await
    }

    async fn ask(&mut self, index: usize, expression: &str) -> Result<Option<Vec<u8>>, Failure> {
        // The cast and the LIMIT make the answer independent of the session's settings.
        let (rows, _) = self.held[index]
            .lease
            .query(format!("SELECT CAST({expression} AS BINARY) LIMIT 1"))
            .await?;
        Ok(rows.cell(0).map(Vec::from))
    }

    pub(super) async fn ask_number(
        &mut self,
        index: usize,
        expression: &str,
    ) -> Result<Option<u64>, Failure> {
        Ok(self.ask(index, expression).await?.and_then(|digits| crate::wire::rows::number(&digits)))
    }

    /// Takes over the system variables that the statement has set.
    async fn track(
        &mut self,
        request: &Request<'_>,
        index: usize,
        tracked: &Tracked,
    ) -> Result<(), Failure> {
        let plan = request.plan;
        let explained = matches!(plan.verb, Verb::Set | Verb::Ddl)
            || !plan.scan.effects.assigns.is_empty()
            || !tracked.variables.is_empty();
        self.held[index].pins.opaque |= tracked.state_changed && !explained;
        let mut changes: Vec<(String, Option<String>)> = Vec::new();
        for (name, value) in &tracked.variables {
            match name.as_str() {
                "last_insert_id" | "identity" => self.state.insert_id = value.parse().unwrap_or(0),
                // These are used up by a later statement, so they cannot be replayed.
                "insert_id" | "rand_seed1" | "rand_seed2" | "gtid_next" => {
                    self.held[index].pins.opaque = true
                }
                // These make the connection record statements, which no other client may read.
                "profiling" | "optimizer_trace" => self.held[index].pins.opaque = true,
                // The running clock is reported like a fixed one, but only a fixed one stands still.
                "timestamp" => {
                    let now = self.ask(index, "@@timestamp").await?;
                    let fixed = now.as_deref() == Some(value.as_bytes());
                    changes.push((name.clone(), fixed.then(|| value.clone())));
                }
                // A collation implies its character set, and is not always reported with it.
                "character_set_connection" | "character_set_server" | "character_set_database" => {
                    let collation = name.replace("character_set", "collation");
                    let value = self.ask(index, &format!("@@{collation}")).await?;
                    changes.push((
                        collation,
                        value.map(|value| String::from_utf8_lossy(&value).into()),
                    ));
                }
                _ => changes.push((name.clone(), Some(value.clone()))),
            }
        }
        self.state.chose_sql_mode |= changes.iter().any(|(name, _)| name == "sql_mode");
        let changes = || changes.iter().map(|(name, value)| (name.as_str(), value.as_deref()));
        let lease = &mut self.held[index].lease;
        lease.settings = lease.settings.with(changes());
        self.state.adopt(self.state.settings.with(changes()));
        Ok(())
    }

    /// Keeps the connection for as long as it holds a named lock.
    async fn follow_locks(&mut self, request: &Request<'_>, index: usize) -> Result<(), Failure> {
        let pins = &mut self.held[index].pins;
        for span in &request.plan.scan.lock_names {
            match expr::constant(request.text, span.clone())
                .map(|name| request.value(name, &self.state))
            {
                Some(Value::Text(name, _))
                    if name.is_ascii()
                        && (1..=64).contains(&name.len())
                        && pins.locks.len() < MAX_LOCK_NAMES =>
                {
                    pins.locks.insert(quote::bytes("ascii", &name));
                }
                _ => pins.opaque = true,
            }
        }
        for name in pins.locks.clone() {
            if self.ask_number(index, &format!("IS_USED_LOCK({name}) = CONNECTION_ID()")).await?
                != Some(1)
            {
                self.held[index].pins.locks.remove(&name);
            }
        }
        Ok(())
    }

    /// Looks on a pinned connection for the variables that dynamic SQL may have made there.
    pub(super) async fn recover_variables(&mut self, request: &Request<'_>) -> Result<(), Failure> {
        let unknown: Vec<String> = request
            .variables()
            .filter(|name| !self.state.variables.contains_key(*name))
            .cloned()
            .collect();
        match self.held.iter().rposition(|held| held.pins.opaque) {
            Some(index) => self.capture(index, &unknown).await,
            None => Ok(()),
        }
    }

    /// Reads user variables with their types.
    pub(super) async fn capture(&mut self, index: usize, names: &[String]) -> Result<(), Failure> {
        for name in names {
            let lease = &mut self.held[index].lease;
            lease.dirty_owner = Some(self.state.token);
            let sql = format!(
                "SELECT IF(0, ?, NULL), IF(LENGTH(?) > {MAX_VARIABLE_BYTES}, NULL, CAST(? AS BINARY)), CAST(LENGTH(?) AS BINARY), \
                 CAST(CHARSET(?) AS BINARY), CAST(COLLATION(?) AS BINARY) LIMIT 1"
            );
            let variable = variable_sql(name, self.state.dialect.charset);
            let (rows, _) = lease
                .query(
                    sql.split('?').map(str::as_bytes).collect::<Vec<_>>().join(variable.as_slice()),
                )
                .await?;
            if rows.number(2).is_some_and(|length| length > MAX_VARIABLE_BYTES) {
                // The connection must not be left with a value that the session lacks.
                lease.execute([b"SET ", &*variable, b"=NULL"].concat()).await?;
                return Err(variables_too_large().into());
            }
            let word =
                |column| rows.cell(column).map(|text| String::from_utf8_lossy(text).into_owned());
            let value = match (
                rows.columns.first().map(|column| (column.kind, column.is_unsigned())),
                word(1),
            ) {
                (Some((field::LONGLONG, true)), Some(digits)) => {
                    digits.parse().ok().map(Variable::Unsigned)
                }
                (Some((field::LONGLONG, false)), Some(digits)) => {
                    digits.parse().ok().map(Variable::Signed)
                }
                (Some((field::LONGLONG, _)), None) => {
                    Some(Variable::Number("CAST(NULL AS SIGNED)".into()))
                }
                (Some((field::NEWDECIMAL, _)), digits) => Some(Variable::Number(match digits {
                    Some(digits) if digits.contains('.') => digits,
                    digits => {
                        format!("CAST({} AS DECIMAL(65))", digits.as_deref().unwrap_or("NULL"))
                    }
                })),
                (Some((field::DOUBLE, _)), digits) => Some(Variable::Number(match digits {
                    Some(digits) if digits.contains('e') => digits,
                    Some(digits) => digits + "e0",
                    None => "CAST(NULL AS DOUBLE)".into(),
                })),
                _ => word(3).zip(word(4)).map(|(charset, collation)| Variable::Text {
                    bytes: rows.cell(1).map(Vec::from),
                    charset,
                    collation,
                }),
            };
            self.state.set_variable(name, value.ok_or(crate::wire::codec::Malformed)?)?;
        }
        Ok(())
    }
}
