//! Finds the keyspace ids of rows, and has MySQL work out what the gate cannot.

use std::sync::Arc;

use anyhow::Context;

use super::error::{Kind, Result};
use super::picker::TabletPicker;
use super::source::Source;
use crate::backend::admin::error_code;
use crate::binlog::{Column, Row, Table, Type, put_literal};
use crate::catalog::Directory;
use crate::routing::key::{Charsets, KeyColumn, Placement, Purpose};
use crate::routing::model::Distribution;
use crate::routing::range::KeyspaceId;
use crate::routing::schema::ColumnType;
use crate::routing::shard_key::ShardKey;
use crate::sql::quote;
use crate::sql::value::{Encoding, Value};
use crate::wire::error::Code;

/// Evaluates expressions on any healthy tablet of a shard.
pub struct RemoteEvaluator {
    picker: TabletPicker,
    source: Option<Source>,
}

impl RemoteEvaluator {
    pub fn new(picker: &TabletPicker) -> Self {
        Self {
            picker: TabletPicker::new(
                picker.engine.clone(),
                picker.id.clone(),
                picker.preference.clone(),
            ),
            source: None,
        }
    }

    pub async fn ask(&mut self, expressions: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        let (mut answers, mut rest) = (Vec::new(), expressions);
        while !rest.is_empty() {
            let mut source = match self.source.take() {
                Some(source) => source,
                None => self.picker.connect(drop).await?,
            };
            let mut bytes = 0;
            let too_much = rest.iter().take(1000).position(|sql| {
                bytes += sql.len();
                bytes > 1 << 20
            });
            let (now, later) = rest.split_at(too_much.unwrap_or(1000).clamp(1, rest.len()));
            let (pool, sql) =
                (source.pool.clone(), format!("SELECT {} AS ``", now.join(" AS ``,")));
            match self.picker.while_healthy(&pool, source.query(sql)).await {
                Ok(rows) => {
                    answers.extend(rows.rows.into_iter().flatten());
                    (rest, self.source) = (later, Some(source));
                }
                Err(error) if error_code(&error).is_some_and(|code| !Code::is_passing(code)) => {
                    return Err(Kind::Invalid.with(error));
                }
                Err(error) => self.picker.refuse(&pool.alias, error, false),
            }
        }
        Ok(answers)
    }
}

/// SQL for a value with the type and the collation that it has in its column.
pub fn typed_sql(column: &Column, cell: Option<&[u8]>) -> Result<String> {
    let mut literal = Vec::new();
    put_literal(column, cell, &mut literal).map_err(|error| Kind::Internal.with(error))?;
    let (literal, digits) = (String::from_utf8_lossy(&literal), column.decimals);
    let collation = crate::sql::charset::collation_by_id(column.collation)
        .filter(|_| cell.is_some() && !column.charset.is_binary());
    Ok(match (column.kind, collation) {
        (Type::Date | Type::Datetime | Type::Timestamp, _) => {
            format!("CAST({literal} AS DATETIME({digits}))")
        }
        (Type::Time, _) => format!("CAST({literal} AS TIME({digits}))"),
        (_, Some((_, collation))) => format!("{literal} COLLATE {}", quote::name(&collation)),
        _ => literal.into(),
    })
}

/// How today's VSchema spreads a table.
pub async fn distribution(
    directory: &Directory,
    keyspace: &str,
    table: &str,
) -> anyhow::Result<Distribution> {
    let known = || {
        let view = directory.view();
        let model = view
            .catalog
            .get(keyspace)
            .with_context(|| format!("there is no keyspace `{keyspace}`"))?;
        let found = model.schema.as_ref().and_then(|schema| schema.tables.get(table));
        model
            .distribution(table, found.with_context(|| format!("there is no table `{table}`"))?)
            .map_err(anyhow::Error::msg)
    };
    if known().is_err() {
        // The table may be new, and its VSchema entry a moment newer.
        drop(directory.lock_tables(keyspace, vec![table]).await);
        directory.refresh(keyspace).await?;
    }
    known()
}

#[derive(Debug, Clone)]
pub struct Placer {
    /// For each part of the key, its column's number and description in the rows.
    columns: Vec<(usize, Column)>,
    key: Arc<ShardKey>,
}

/// `Weigh` carries SQL for the stored form of the value.
fn place(part: &KeyColumn, column: &Column, cell: Option<&[u8]>) -> Result<Placement> {
    let charset = column.charset.name();
    let asked = || Ok(Placement::Weigh(part.stored_sql(&typed_sql(column, cell)?)));
    match (cell, &part.column.kind) {
        (Some(text), ColumnType::Text { .. }) if part.weights.is_some() => {
            let value = Value::Text(text.into(), Encoding::Charset(charset));
            let charsets = Charsets { client: charset, connection: charset };
            match part.place(&value, Purpose::Compare, charsets) {
                Placement::Unsure => asked(),
                placed => Ok(placed),
            }
        }
        (Some(_), ColumnType::Timestamp) => asked(),
        _ => Ok(part.place_stored(cell)),
    }
}

impl Placer {
    pub fn new(table: &Table, key: Arc<ShardKey>) -> Result<Self> {
        let find = |part: &KeyColumn| {
            let name = &part.column.name;
            let found =
                table.column(name).and_then(|at| Some((at, table.columns.get(at)?.clone())));
            found.ok_or_else(|| Kind::Precondition.with(format!("{table} has no column `{name}`")))
        };
        Ok(Self { columns: key.parts.iter().map(find).collect::<Result<_>>()?, key })
    }

    /// The numbers of the key's columns.
    pub fn indexes(&self) -> Vec<usize> {
        self.columns.iter().map(|(index, _)| *index).collect()
    }

    /// `None` for a row whose key has no place.
    pub async fn place_all(
        &self,
        rows: &[&Row],
        evaluator: &mut RemoteEvaluator,
    ) -> Result<Vec<Option<KeyspaceId>>> {
        let mut columns = Vec::new();
        for (part, (index, column)) in self.key.parts.iter().zip(&self.columns) {
            let (mut placements, mut questions) = (Vec::with_capacity(rows.len()), Vec::new());
            for row in rows {
                let mut placement = place(part, column, row.cell(*index))?;
                if let Placement::Weigh(sql) = &mut placement {
                    questions.push(std::mem::take(sql));
                }
                placements.push(placement);
            }
            let mut answers = evaluator.ask(&questions).await?.into_iter();
            columns.push(placements.into_iter().map(move |placement| match placement {
                Placement::Weigh(_) => part.place_stored(answers.next().flatten().as_deref()),
                placed => placed,
            }));
        }
        let join = |_| self.key.join(columns.iter_mut().filter_map(Iterator::next)).id().cloned();
        Ok((0..rows.len()).map(join).collect())
    }
}
