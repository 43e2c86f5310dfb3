//! After a statement, and before its connection serves anyone else: reads back what the statement
//! has left there, or pins the connection when that cannot be done.

use super::ShardConn;
use super::sync::variable_sql;
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::session::request::Request;
use crate::gate::session::vars::{SessionVars, variables_too_large};
use crate::routing::op::Op;
use crate::routing::plan::InsertId;
use crate::sql::control::Verb;
use crate::sql::options::GateOption;
use crate::sql::quote;
use crate::sql::value::{Value, Variable};
use crate::wire::codec::Malformed;
use crate::wire::field;
use crate::wire::ok::{OkPacket, Tracked};
use crate::wire::rows::Rows;

const MAX_VARIABLE_BYTES: u64 = 4 << 20;
const MAX_LOCK_NAMES: usize = 64;

impl ShardConn {
    /// Takes what the OK packet tells, and says whether [`Self::read_back`] must ask for more.
    pub fn needs_read_back(
        &self,
        vars: &mut SessionVars,
        request: &Request<'_>,
        ok: &OkPacket,
    ) -> bool {
        let effects = &request.plan.scan.effects;
        let insert_id = request.insert_id(vars);
        if insert_id == InsertId::FromReply && ok.insert_id != 0 {
            vars.insert_id = ok.insert_id;
        }
        ok.warnings > 0
            || ok.tracked.is_some()
            || insert_id == InsertId::Ask
            || !effects.assigns.is_empty()
            || effects.changes_locks
            || effects.counts_found_rows
            || effects.opaque
            || request.plan.verb == Verb::Direct
    }

    /// `ok` is `None` after an error. Afterwards the connection knows whether it is in a transaction,
    /// or is broken. The only failure is that the statement's user variables were too large.
    pub async fn read_back(
        &mut self,
        vars: &mut SessionVars,
        request: &Request<'_>,
        ok: Option<&mut OkPacket>,
        was_killed: bool,
    ) -> Result<(), Failure> {
        let is_unchanged = request.plan.is_plain
            && request.insert_id(vars) != InsertId::Ask
            && ok.as_ref().map_or(&self.lease.earlier_changes, |ok| &ok.tracked).is_none();
        match self.read_state(vars, request, ok, was_killed).await {
            Err(failure) if failure.kind == FailureKind::VariablesTooLarge => return Err(failure),
            // The statement's own outcome stands, but the session is no longer what the client thinks.
            Err(_) => {
                let effects = &request.plan.scan.effects;
                self.pins.opaque |= request.plan.verb == Verb::Set
                    || !effects.assigns.is_empty()
                    || effects.changes_locks
                    || !(request.plan.reads_only || is_unchanged);
                self.lease.set_broken();
            }
            Ok(()) => {}
        }
        Ok(())
    }

    async fn read_state(
        &mut self,
        vars: &mut SessionVars,
        request: &Request<'_>,
        mut ok: Option<&mut OkPacket>,
        was_killed: bool,
    ) -> Result<(), Failure> {
        let plan = request.plan;
        let effects = &plan.scan.effects;
        let failed = ok.is_none();
        let lease = &mut self.lease;
        let mut tracked = match &mut ok {
            Some(ok) => ok.tracked.take(),
            None => lease.earlier_changes.take(),
        };
        // A kill that came too late for the statement may hit the next one instead.
        if was_killed {
            match lease.execute("DO 0").await {
                Ok(end) => tracked = Tracked::merged(tracked, end.tracked),
                Err(failure) if lease.is_broken() => return Err(failure),
                Err(_) => {}
            }
        }
        if ok.as_ref().is_none_or(|ok| ok.warnings > 0) {
            // Its end also tells whether an error has left the transaction open.
            let (conditions, end) = lease.query("SHOW WARNINGS").await?;
            let own_rows = matches!(plan.root, Op::Insert(_));
            let repeats = vars.diagnostics.add_from_shard(conditions.rows, own_rows);
            if let Some(ok) = ok {
                ok.warnings = ok.warnings.saturating_sub(repeats);
            }
            tracked = Tracked::merged(tracked, end.tracked);
        }
        if effects.counts_found_rows && !failed {
            vars.diagnostics.new_found_rows = lease.evaluate_number("FOUND_ROWS()").await?;
        }
        if request.insert_id(vars) == InsertId::Ask || effects.opaque {
            vars.insert_id = lease.evaluate_number("LAST_INSERT_ID()").await?.unwrap_or(0);
        }
        if let Some(tracked) = tracked {
            self.adopt_settings(vars, request, &tracked).await?;
        }
        self.pins.opaque |= effects.opaque || (plan.opens_handler && !failed);
        if effects.changes_locks {
            self.follow_locks(vars, request).await?;
        }
        let mut assigned: Vec<String> = effects.assigns.iter().cloned().collect();
        if effects.opaque {
            assigned.extend(vars.user_variables().map(|(name, _)| name.clone()));
        }
        self.read_variables(vars, &assigned).await
    }

    /// Takes over the system variables that the statement has set.
    async fn adopt_settings(
        &mut self,
        vars: &mut SessionVars,
        request: &Request<'_>,
        tracked: &Tracked,
    ) -> Result<(), Failure> {
        let plan = request.plan;
        let is_explained = matches!(plan.verb, Verb::Set | Verb::Ddl)
            || !plan.scan.effects.assigns.is_empty()
            || !tracked.variables.is_empty();
        self.pins.opaque |= tracked.state_changed && !is_explained;
        vars.changes.absorb(tracked);
        let mut changes: Vec<(String, Option<String>)> = Vec::new();
        for (name, value) in &tracked.variables {
            match name.as_str() {
                // MySQL reports the end of a `SET_VAR`, with the value that the gate has fixed for it.
                _ if plan.scan.set_vars.names.contains(name)
                    && request.fixed.iter().any(|(fixed, _)| fixed == name) => {}
                "last_insert_id" | "identity" => vars.insert_id = value.parse().unwrap_or(0),
                // These are used up by a later statement, so they cannot be replayed.
                "insert_id" | "rand_seed1" | "rand_seed2" | "gtid_next" => self.pins.opaque = true,
                // These make the connection record statements, which no other client may read.
                "profiling" | "optimizer_trace" => self.pins.opaque = true,
                // The status bits tell it, and the transaction machine keeps it.
                "autocommit" => {}
                // The running clock is reported like a fixed one, but only a fixed one stands still.
                "timestamp" => {
                    let now = self.lease.evaluate("@@timestamp").await?;
                    let is_fixed = now.as_deref() == Some(value.as_bytes());
                    changes.push((name.clone(), is_fixed.then(|| value.clone())));
                }
                // A collation implies its character set, and is not always reported with it.
                "character_set_connection" | "character_set_server" | "character_set_database" => {
                    let collation = name.replace("character_set", "collation");
                    let value = self.lease.evaluate(&format!("@@{collation}")).await?;
                    let value = value.map(|value| String::from_utf8_lossy(&value).into());
                    changes.push((collation, value));
                }
                _ => match GateOption::named(name) {
                    // A stored program has set one of the variables that the gate keeps.
                    Some(option) => {
                        vars.options.adopt(option, value);
                        self.lease.restore_gate_variables().await?;
                    }
                    None => changes.push((name.clone(), Some(value.clone()))),
                },
            }
        }
        let changes = || changes.iter().map(|(name, value)| (name.as_str(), value.as_deref()));
        self.lease.note_settings(changes());
        vars.set_system_variables(changes());
        Ok(())
    }

    /// Keeps the connection for as long as it holds a named lock.
    async fn follow_locks(
        &mut self,
        vars: &SessionVars,
        request: &Request<'_>,
    ) -> Result<(), Failure> {
        for name in &request.plan.scan.lock_names {
            match name.map(|name| request.value(name, vars)) {
                Some(Value::Text(name, _))
                    if name.is_ascii()
                        && (1..=64).contains(&name.len())
                        && self.pins.locks.len() < MAX_LOCK_NAMES =>
                {
                    self.pins.locks.insert(quote::bytes("ascii", &name));
                }
                _ => self.pins.opaque = true,
            }
        }
        for name in self.pins.locks.clone() {
            let is_ours = format!("IS_USED_LOCK({name}) = CONNECTION_ID()");
            if self.lease.evaluate_number(&is_ours).await? != Some(1) {
                self.pins.locks.remove(&name);
            }
        }
        Ok(())
    }

    /// Reads user variables with their types.
    pub async fn read_variables(
        &mut self,
        vars: &mut SessionVars,
        names: &[String],
    ) -> Result<(), Failure> {
        let mut outcome = Ok(());
        for name in names {
            self.lease.dirty_owner = Some(vars.token);
            let template = format!(
                "SELECT IF(0, ?, NULL), IF(LENGTH(?) > {MAX_VARIABLE_BYTES}, NULL, CAST(? AS BINARY)), CAST(LENGTH(?) AS BINARY), \
                 CAST(CHARSET(?) AS BINARY), CAST(COLLATION(?) AS BINARY) LIMIT 1"
            );
            let variable = variable_sql(name, vars.dialect().charset);
            let pieces: Vec<&[u8]> = template.split('?').map(str::as_bytes).collect();
            let (rows, _) = self.lease.query(pieces.join(variable.as_slice())).await?;
            let kept = match rows.number(2).is_some_and(|length| length > MAX_VARIABLE_BYTES) {
                true => Err(variables_too_large()),
                false => vars.set_user_variable(name, parse_variable(&rows).ok_or(Malformed)?),
            };
            if kept.is_err() {
                // The connection must not be left with a value that the session lacks.
                self.lease.execute([b"SET ", &*variable, b"=NULL"].concat()).await?;
                outcome = kept;
            }
        }
        outcome
    }
}

/// The columns are a NULL of the variable's type, its bytes, their length, its character set and
/// its collation.
fn parse_variable(rows: &Rows) -> Option<Variable> {
    let word = |column| rows.cell(column).map(|text| String::from_utf8_lossy(text).into_owned());
    let column = rows.columns.first()?;
    Some(match (column.kind, word(1)) {
        (field::LONGLONG, Some(digits)) if column.is_unsigned() => {
            Variable::Unsigned(digits.parse().ok()?)
        }
        (field::LONGLONG, Some(digits)) => Variable::Signed(digits.parse().ok()?),
        (field::LONGLONG, None) => Variable::Number("CAST(NULL AS SIGNED)".into()),
        (field::NEWDECIMAL, Some(digits)) if digits.contains('.') => Variable::Number(digits),
        (field::NEWDECIMAL, digits) => {
            let digits = digits.as_deref().unwrap_or("NULL");
            Variable::Number(format!("CAST({digits} AS DECIMAL(65))"))
        }
        (field::DOUBLE, Some(digits)) if digits.contains('e') => Variable::Number(digits),
        (field::DOUBLE, Some(digits)) => Variable::Number(digits + "e0"),
        (field::DOUBLE, None) => Variable::Number("CAST(NULL AS DOUBLE)".into()),
        _ => Variable::Text {
            bytes: rows.cell(1).map(Vec::from),
            charset: word(3)?,
            collation: word(4)?,
        },
    })
}
