//! Gives AUTO_INCREMENT ids to rows, and values to `SELECT NEXT VALUE`.

use super::evaluate::Question;
use super::request::Request;
use super::{ExecResult, Session};
use crate::backend::failure::Failure;
use crate::catalog::Keyspace;
use crate::gate::ids::Stride;
use crate::routing::insert::{Cell, Fill, Fills, IdColumn, InsertPlan};
use crate::sql::control::syntax_error;
use crate::sql::expr::Constant;
use crate::sql::value::{self, Value};
use crate::sql::{expr, quote};
use crate::topology::names::TabletType;
use crate::wire::error::{Code, unsupported};
use crate::wire::field;
use crate::wire::rows::{Column, Rows};

const MAX_NEXT_VALUES: usize = 100_000;

pub fn next_value_rows(value: Option<u64>) -> Rows {
    let column = Column::number("nextval", field::LONGLONG, 20).signed();
    Rows {
        columns: vec![column],
        rows: value.map(|value| vec![Some(value.to_string().into())]).into_iter().collect(),
    }
}

fn whole_number(value: &Value<'_>) -> Option<i128> {
    match value {
        Value::Integer(number) | Value::Whole(number) => Some(*number),
        Value::Text(digits, _) => value::integer(digits),
        _ => None,
    }
}

impl Session {
    fn stride(&self) -> Stride {
        let setting = |name| self.state.number(name).unwrap_or(1);
        Stride {
            step: setting("auto_increment_increment"),
            offset: setting("auto_increment_offset"),
        }
    }

    /// Finds the highest ids of the tables in a LOCK TABLES while the gate can still read them.
    pub(super) async fn survey_ids(&self, request: &Request<'_>) -> Result<(), Failure> {
        let Some(model) = request.model() else { return Ok(()) };
        for name in (0..request.text.len()).filter_map(|at| request.text.name(at)) {
            let table = model.schema.as_ref().and_then(|schema| schema.tables.get(&name));
            let id = table
                .and_then(|table| model.id_column(&name, table))
                .filter(|id| !id.auto_increment);
            if let Some(column) = id.and_then(|id| IdColumn::new(&name, id).ok()) {
                self.gate.ids.assign(request.keyspace, &column, &mut [], self.stride()).await?;
            }
        }
        Ok(())
    }

    /// An UPDATE that sets AUTO_INCREMENT columns. If it changes a row, later ids stay above its.
    pub(super) async fn update_ids(
        &mut self,
        request: &Request<'_>,
        new_ids: &[(IdColumn, Constant)],
    ) -> ExecResult {
        let read = |(column, constant): &(IdColumn, Constant)| {
            let odd = || {
                unsupported(format_args!(
                    "setting AUTO_INCREMENT column `{}` to anything but an integer",
                    column.name
                ))
            };
            whole_number(&request.value(*constant, &self.state)).ok_or_else(odd)
        };
        let ids = new_ids.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        let ending = self.spread(request).await?;
        for ((column, _), id) in new_ids.iter().zip(ids).filter(|_| ending.ok.affected_rows > 0) {
            // The write is done. The next survey of the table makes up for a failure here.
            if let Err(failure) =
                self.gate.ids.assign(request.keyspace, column, &mut [Some(id)], self.stride()).await
            {
                tracing::warn!(table = column.table, error = %failure.error, "cannot raise the id counter");
            }
        }
        Ok(ending)
    }

    /// The id of every row, given or generated.
    pub(super) async fn give_ids(
        &mut self,
        request: &Request<'_>,
        plan: &InsertPlan,
        column: &IdColumn,
        fills: &mut [Fills],
    ) -> Result<Vec<Option<i128>>, Failure> {
        let mut ids = vec![None; plan.rows.len()];
        let mut unknown = Vec::new();
        for (index, row) in plan.rows.iter().enumerate() {
            if let Cell::Given(_, constant) = row.id {
                let value = constant
                    .map_or(Value::Unknown, |constant| request.value(constant, &self.state));
                ids[index] = whole_number(&value);
                unknown.extend((ids[index].is_none() && value != Value::Null).then_some(index));
            }
        }
        if !unknown.is_empty() {
            let cells = unknown.iter().map(|&row| &plan.rows[row].id).collect();
            let select = "CAST(v AS BINARY)".into();
            let question = Question {
                table: &plan.table,
                column: &column.name,
                cells,
                ignore: plan.ignore,
                null_as_zero: true,
                select,
            };
            for (&row, answer) in
                unknown.iter().zip(self.store_and_read(request, question).await?.rows)
            {
                ids[row] = answer
                    .into_iter()
                    .flatten()
                    .next()
                    .and_then(|digits| value::integer(&digits))
                    .filter(|id| *id != 0);
                // An expression is evaluated once; a constant stays, with any warning that it earns.
                if matches!(plan.rows[row].id, Cell::Given(_, None)) {
                    fills[row].id = ids[row].map(|id| Fill::Sql(id.to_string()));
                }
            }
        }
        if !self
            .state
            .settings
            .get("sql_mode")
            .unwrap_or_default()
            .contains("NO_AUTO_VALUE_ON_ZERO")
        {
            ids.iter_mut().for_each(|id| *id = id.filter(|id| *id != 0));
        }
        let generated: Vec<usize> = (0..ids.len()).filter(|&row| ids[row].is_none()).collect();
        self.gate.ids.assign(request.keyspace, column, &mut ids, self.stride()).await?;
        for row in generated {
            fills[row].id = ids[row].map(|id| Fill::Id(id as u64));
        }
        Ok(ids)
    }

    /// `count` and `table` are token positions. Returns the first of the ids.
    pub(super) async fn next_value(
        &mut self,
        request: &Request<'_>,
        count: Option<usize>,
        table: usize,
    ) -> Result<u64, Failure> {
        let (text, view) = (request.text, request.view);
        let (object, _) = text
            .object(table)
            .filter(|(_, end)| *end == text.len())
            .ok_or_else(|| syntax_error(text, table))?;
        let count = match count.map(|at| {
            expr::constant(text, at..at + 1).map(|count| request.value(count, &self.state))
        }) {
            None => 1,
            Some(Some(Value::Integer(count))) if (1..=MAX_NEXT_VALUES as i128).contains(&count) => {
                count as usize
            }
            Some(_) => {
                return Err(Code::WRONG_ARGUMENTS
                    .with("NEXT VALUES takes a count from 1 to 100,000")
                    .into());
            }
        };
        let keyspace = self.writable(&object, view)?;
        let qualified = format!("{}.{}", keyspace.name, object.name);
        // The gate makes a table's ids, so the table's sequence must come from the same counter.
        let mut counters = Vec::new();
        for model in view.planning(TabletType::Primary).0.values() {
            for (name, spec) in &model.vschema.tables {
                let sequence =
                    spec.auto_increment.as_ref().map(|auto| auto.sequence.replace('`', ""));
                let is_itself = model.name == keyspace.name && *name == object.name;
                let definition = model.schema.as_ref().and_then(|schema| schema.table(name));
                let id = definition
                    .and_then(|table| model.id_column(name, table))
                    .filter(|id| model.spread || !id.auto_increment);
                if let Some(id) = id.filter(|_| {
                    is_itself || sequence.is_some_and(|own| own == qualified || own == object.name)
                }) {
                    counters.extend(
                        view.keyspaces.get(&model.name).zip(Some(IdColumn::new(name, id)?)),
                    );
                }
            }
        }
        match counters.as_slice() {
            [] if keyspace.record.vschema.is_sequence(&object.name) => self.advance_sequence(request, keyspace, &object.name, count).await,
            [] => Err(unsupported(format_args!(
                "NEXT VALUE from `{}`: name a sequence of the VSchema, or a table whose ids the gate makes",
                object.name
            )).into()),
            [(keyspace, column)] => {
                self.require_write_to(&keyspace.name)?;
                let mut ids = vec![None; count];
                self.gate.ids.assign(keyspace, column, &mut ids, Stride { step: 1, offset: 1 }).await?;
                Ok(ids.into_iter().flatten().next().unwrap_or_default() as u64)
            }
            _ => Err(unsupported(format_args!("NEXT VALUE from `{}`, which several tables share; name the table instead", object.name)).into()),
        }
    }

    /// On a connection of its own, so that no rollback gives the ids out again.
    async fn advance_sequence(
        &mut self,
        request: &Request<'_>,
        keyspace: &Keyspace,
        table: &str,
        count: usize,
    ) -> Result<u64, Failure> {
        let identity = self.identity(keyspace, self.account.require(&keyspace.name)?);
        let request = &Request {
            keyspace,
            identity,
            kind: TabletType::Primary,
            targeted: None,
            ..request.clone()
        };
        let mut scratch = self.open_scratch(request).await?;
        let sql = format!(
            "UPDATE {} SET next_id = LAST_INSERT_ID(next_id) + {count} WHERE id = 0",
            quote::name(table)
        );
        let advanced = async { scratch.for_gate().await?.execute(sql).await }.await;
        scratch.release().await;
        match advanced? {
            ok if ok.affected_rows == 1 => Ok(ok.insert_id),
            _ => Err(Code::GENERAL
                .with(format!("sequence `{table}` needs one row, with id 0 and a next_id"))
                .into()),
        }
    }
}
