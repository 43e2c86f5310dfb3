//! Applies a filter to rows. An update that moves a row into the filter becomes an insert, and one
//! that moves it out a delete.

use std::collections::HashMap;
use std::sync::Arc;

use super::error::{Kind, Result};
use super::filter::{Filter, Term};
use super::picker::TabletPicker;
use super::placer::{Placer, RemoteEvaluator, distribution, typed_sql};
use crate::binlog::{Change, Row, Table, flag};
use crate::catalog::Directory;
use crate::routing::model::Distribution;
use crate::routing::range::ShardName;
use crate::routing::schema::{Column, ColumnType};
use crate::routing::shard_key::ShardKey;
use crate::sql::value::integer;

const MAX_TABLES: usize = 10_000;

enum Test {
    Never,
    InRange(Box<Placer>, ShardName),
    Compare { column: usize, operator: &'static str, value: String },
}

/// A rule, fitted to one definition of a table.
struct TableFilter {
    table: Arc<Table>,
    /// The table as the consumer sees it; `None` if it is not wanted.
    shown: Option<Arc<Table>>,
    columns: Option<Vec<usize>>,
    tests: Vec<Test>,
}

pub struct RowFilter {
    pub filter: Arc<Filter>,
    directory: Arc<Directory>,
    table_filters: HashMap<String, TableFilter>,
    evaluator: RemoteEvaluator,
}

impl RowFilter {
    pub fn new(filter: Arc<Filter>, picker: &TabletPicker) -> Self {
        Self {
            filter,
            directory: picker.engine.directory.clone(),
            table_filters: HashMap::new(),
            evaluator: RemoteEvaluator::new(picker),
        }
    }

    async fn fit(&self, table: &Arc<Table>) -> Result<TableFilter> {
        let mut table_filter =
            TableFilter { table: table.clone(), shown: None, columns: None, tests: Vec::new() };
        let Some(rule) = self.filter.rule(&table.name) else { return Ok(table_filter) };
        let find = |name: &String| {
            table.column(name).ok_or_else(|| {
                Kind::Invalid.with(format!("the filter names column `{name}`, which {table} lacks"))
            })
        };
        table_filter.columns =
            rule.columns.as_ref().map(|names| names.iter().map(find).collect()).transpose()?;
        table_filter.shown = Some(table_filter.columns.as_ref().map_or(table.clone(), |columns| {
            let key: Option<Vec<usize>> = table
                .primary_key
                .iter()
                .map(|key| columns.iter().position(|column| column == key))
                .collect();
            let columns =
                columns.iter().filter_map(|index| table.columns.get(*index)).cloned().collect();
            Arc::new(Table { columns, primary_key: key.unwrap_or_default(), ..(**table).clone() })
        }));
        for term in &rule.terms {
            let (key, range) = match term {
                Term::Compare { column, operator, value } => {
                    table_filter.tests.push(Test::Compare {
                        column: find(column)?,
                        operator,
                        value: value.clone(),
                    });
                    continue;
                }
                Term::InRange(key, range) => (key, range),
            };
            let own = distribution(&self.directory, &table.database, &table.name).await;
            let key = match (key, own) {
                (None, own) => match own.map_err(|error| Kind::Precondition.with(error))? {
                    Distribution::Keyed(key) => key,
                    Distribution::Pinned(id) if !range.contains(&id) => {
                        table_filter.tests.push(Test::Never);
                        continue;
                    }
                    _ => continue,
                },
                (Some((name, vindex)), Ok(Distribution::Keyed(own)))
                    if own.only().is_some_and(|only| only.vindex == *vindex)
                        && own.is_column(name)
                        && find(name).is_ok() =>
                {
                    own
                }
                (Some((name, vindex)), _) => {
                    let kind = table.columns.get(find(name)?).and_then(|column| {
                        ColumnType::integer(
                            column.column_type.trim_end_matches(" unsigned"),
                            column.is_unsigned(),
                        )
                    });
                    let column = Column {
                        name: name.clone(),
                        kind: kind.unwrap_or(ColumnType::Printed),
                        ..Column::default()
                    };
                    Arc::new(ShardKey::by_bytes(column, *vindex))
                }
            };
            table_filter.tests.push(Test::InRange(Placer::new(table, key)?.into(), range.clone()));
        }
        Ok(table_filter)
    }

    /// `None` if the table is not wanted.
    pub async fn apply(
        &mut self,
        table: &Arc<Table>,
        changes: Arc<[Change]>,
    ) -> Result<Option<(Arc<Table>, Arc<[Change]>)>> {
        match self.table_filters.get_mut(&table.name) {
            Some(table_filter) if Arc::ptr_eq(&table_filter.table, table) => {}
            Some(table_filter) if table_filter.table == *table => {
                table_filter.table = table.clone()
            }
            _ => {
                if self.table_filters.len() >= MAX_TABLES {
                    self.table_filters.clear();
                }
                self.table_filters.insert(table.name.clone(), self.fit(table).await?);
            }
        }
        let Some(TableFilter { shown: Some(shown), columns, tests, .. }) =
            self.table_filters.get(&table.name)
        else {
            return Ok(None);
        };
        if columns.is_none() && tests.is_empty() {
            return Ok(Some((shown.clone(), changes)));
        }
        let mut rows: Vec<&Row> = Vec::new();
        for change in changes.iter() {
            rows.extend(change.before.iter().chain(&change.after));
        }
        let mut passes = vec![true; rows.len()];
        for test in tests {
            let results = test.run(table, &rows, &mut self.evaluator).await?;
            passes.iter_mut().zip(results).for_each(|(passes, result)| *passes &= result);
        }
        let mut passes = passes.into_iter();
        let mut image = |row: &Option<Row>| {
            let row = row.as_ref().filter(|_| passes.next() == Some(true))?;
            Some(
                columns
                    .as_ref()
                    .map_or_else(|| row.clone(), |columns| row.project(columns.iter().copied())),
            )
        };
        let kept = changes
            .iter()
            .map(|change| Change { before: image(&change.before), after: image(&change.after) });
        Ok(Some((
            shown.clone(),
            kept.filter(|change| change.before.is_some() || change.after.is_some()).collect(),
        )))
    }
}

impl Test {
    async fn run(
        &self,
        table: &Table,
        rows: &[&Row],
        evaluator: &mut RemoteEvaluator,
    ) -> Result<Vec<bool>> {
        let (index, operator, value) = match self {
            Self::Never => return Ok(vec![false; rows.len()]),
            Self::InRange(placer, range) => {
                let ids = placer.place_all(rows, evaluator).await?;
                return Ok(ids
                    .iter()
                    .map(|id| id.as_ref().is_some_and(|id| range.contains(id)))
                    .collect());
            }
            Self::Compare { column, operator, value } => (*column, *operator, value),
        };
        let column =
            table.columns.get(index).ok_or_else(|| Kind::Internal.with("a column is gone"))?;
        let is_number =
            value.starts_with(|first: char| first.is_ascii_digit() || "-.".contains(first));
        if is_number && column.flags & (flag::ENUM | flag::SET) != 0 {
            // MySQL would compare the label's position, and a row has only its text here.
            return Err(
                Kind::Invalid.with(format!("compare `{}` with a label, not a number", column.name))
            );
        }
        let is_integer = column.flags & flag::NUMBER != 0 && column.column_type.contains("int");
        if let Some(number) = integer(value.as_bytes()).filter(|_| is_integer) {
            let holds = |order: std::cmp::Ordering| match operator {
                "!=" | "<>" => order.is_ne(),
                _ => operator.contains(["<", "=", ">"][(order as i8 + 1) as usize]),
            };
            return Ok(rows
                .iter()
                .map(|row| {
                    row.cell(index).and_then(integer).is_some_and(|own| holds(own.cmp(&number)))
                })
                .collect());
        }
        let question =
            |row: &&Row| Ok(format!("{} {operator} {value}", typed_sql(column, row.cell(index))?));
        let questions: Vec<String> = rows.iter().map(question).collect::<Result<_>>()?;
        Ok(evaluator
            .ask(&questions)
            .await?
            .iter()
            .map(|answer| answer.as_deref() == Some(b"1"))
            .collect())
    }
}
