//! `ALTER VSCHEMA` and `SELECT NEXT VALUE`.

use super::request::Request;
use super::{Outcome, Session};
use crate::backend::failure::Failure;
use crate::control::vschema;
use crate::gate::client::Ending;
use crate::gate::directory::{Keyspace, View};
use crate::gate::ids::Stride;
use crate::routing::insert::IdColumn;
use crate::routing::planner::no_database;
use crate::sql::control::syntax_error;
use crate::sql::expr;
use crate::sql::quote;
use crate::sql::text::{ObjectName, Text};
use crate::sql::value::Value;
use crate::sql::vschema::AlterVSchema;
use crate::topology::names::TabletType;
use crate::wire::error::{Code, ServerError, unsupported};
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

impl Session {
    fn writable<'a>(
        &self,
        object: &ObjectName,
        view: &'a View,
    ) -> Result<&'a Keyspace, ServerError> {
        let name = object
            .database
            .as_deref()
            .or(self.target.database.as_deref())
            .ok_or_else(no_database)?;
        self.require_write_to(name)?;
        view.keyspaces
            .get(name)
            .ok_or_else(|| Code::UNKNOWN_DATABASE.with(format!("Unknown database '{name}'")))
    }

    pub(super) async fn alter_vschema(&mut self, text: &Text<'_>, view: &View) -> Outcome {
        let AlterVSchema { object, change } = AlterVSchema::of(text)?;
        let keyspace = &self.writable(&object, view)?.name;
        // It looks at the table's rows, and must see this session's.
        self.commit().await?;
        let directory = self.gate.directory.clone();
        let warnings = vschema::alter(&directory, keyspace, &object.name, &change).await?;
        // A text key needs the weights of its collation.
        directory.refresh(keyspace).await.ok();
        let mut ending = Ending::default();
        for warning in warnings {
            self.state.diagnostics.raise("Warning", &Code::GENERAL.with(warning));
            ending.ok.warnings = ending.ok.warnings.saturating_add(1);
        }
        Ok(ending)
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
