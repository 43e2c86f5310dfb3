//! Writes one source's rows to one target's primary.
//!
//! A row can clash in a unique key with an older or a newer state of another: during the copy, and
//! when two sources are not equally far. A state that its source has left behind may be dropped, since
//! a change that is still to come writes that row whole. If both are current, the workflow stops.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::batch::Step;
use super::flow::Leg;
use super::layout::Layout;
use super::sidecar::{Checkpoint, Entry};
use super::stop::Obstacle;
use super::{SOURCE_TYPES, WorkflowContext, applying, programs};
use crate::backend::admin::error_code;
use crate::binlog::{Column, Row, Type, put_literal};
use crate::routing::range::ShardName;
use crate::sql::quote;
use crate::vstream::placer::Oracle;
use crate::vstream::source::{Source, explain};
use crate::wire::error::Code;

const STATEMENT_BYTES: usize = 512 << 10;
const DELETES_AT_ONCE: usize = 200;

pub struct Writer {
    pub server: Source,
    pub entry: Entry,
    context: WorkflowContext,
    source: ShardName,
    /// All that the target has, this one among them.
    sources: Vec<ShardName>,
    primaries: HashMap<ShardName, Source>,
    max_packet: usize,
    oracle: Oracle,
}

fn table_name(layout: &Layout) -> String {
    quote::table(&layout.definition.table.database, layout.name())
}

fn column_name(layout: &Layout, index: usize) -> String {
    let column = layout.definition.table.columns.get(index);
    quote::name(column.map_or("", |column| &column.name))
}

/// The row's values that MySQL does not work out by itself.
fn stored_cells<'a>(
    layout: &'a Layout,
    row: &'a Row,
) -> impl Iterator<Item = (&'a Column, Option<&'a [u8]>)> {
    let cells = layout.definition.table.columns.iter().zip(row.cells());
    cells
        .zip(&layout.definition.generated)
        .filter(|(_, generated)| !**generated)
        .map(|(cell, _)| cell)
}

/// A statement for as many of the rows as fit, and their number.
fn insert(verb: &str, layout: &Layout, rows: &[Row]) -> Result<(Vec<u8>, usize)> {
    let (columns, generated) = (&layout.definition.table.columns, &layout.definition.generated);
    let stored = columns.iter().zip(generated).filter(|(_, generated)| !**generated);
    let names: Vec<String> = stored.map(|(column, _)| quote::name(&column.name)).collect();
    let mut sql =
        format!("{verb} INTO {} ({}) VALUES ", table_name(layout), names.join(",")).into_bytes();
    let mut count = 0;
    for row in rows {
        sql.extend_from_slice(if count == 0 { b"(" } else { b",(" });
        for (column, cell) in stored_cells(layout, row) {
            let is_wide = |cell| column.charset.to_utf8(cell).chars().any(|char| char > '\u{ffff}');
            if matches!(column.kind, Type::Enum | Type::Set)
                && !column.charset.is_binary()
                && cell.is_some_and(is_wide)
            {
                let obstacle = Obstacle::WideLabel { table: layout.name().into() };
                bail!(obstacle.stop(format!(
                    "`{}`.`{}` has a label beyond U+FFFF, which MySQL leaves out of the table's definition",
                    layout.name(),
                    column.name
                )));
            }
            put_literal(column, cell, &mut sql)?;
            sql.push(b',');
        }
        sql.pop_if(|byte| *byte == b',');
        sql.push(b')');
        count += 1;
        if sql.len() >= STATEMENT_BYTES {
            break;
        }
    }
    Ok((sql, count))
}

impl Writer {
    /// Returns it with what the target has so far.
    pub async fn open(
        context: &WorkflowContext,
        flow: &str,
        leg: &Leg,
        (target, sources): (&ShardName, &[ShardName]),
    ) -> Result<(Self, Checkpoint)> {
        let source = &leg.source;
        let (mut server, entry) =
            (context.fenced_connection(target, &applying(source)).await?, Entry::new(flow, source));
        if leg.provisions.has_triggers {
            programs::clear_triggers(context, flow, &mut server).await?;
        }
        let checkpoint = entry.claim(&mut server).await?;
        server.query("SET autocommit = OFF").await?;
        let oracle = Oracle::new(&context.choice(target, &SOURCE_TYPES));
        let max_packet =
            server.row("SELECT @@max_allowed_packet").await.map(|[bytes]| bytes)?.parse()?;
        let (context, source, sources, primaries) =
            (context.clone(), source.clone(), sources.into(), HashMap::new());
        Ok((
            Self { server, entry, context, source, sources, primaries, max_packet, oracle },
            checkpoint,
        ))
    }

    async fn execute(&mut self, sql: impl AsRef<[u8]>) -> Result<u64> {
        let (needed, place) = (sql.as_ref().len() + 1, &self.server.pool.alias);
        ensure!(
            needed < self.max_packet,
            Obstacle::StatementTooLarge { bytes: needed }
                .stop(format!("a row needs {place} to have a max_allowed_packet over {needed}"))
        );
        Ok(self.server.connection.execute(sql).await.map_err(explain)?.affected_rows)
    }

    /// Deletes what an earlier attempt has copied of a table.
    pub async fn clear(&mut self, layout: &Layout) -> Result<()> {
        while self.execute(format!("DELETE FROM {} LIMIT 10000", table_name(layout))).await? > 0 {
            self.execute("COMMIT").await?;
        }
        Ok(())
    }

    /// For a statement that must find the row which its source had.
    async fn change_one(&mut self, layout: &Layout, sql: impl AsRef<[u8]>) -> Result<()> {
        let obstacle = Obstacle::MissingRow { table: layout.name().into() };
        ensure!(
            self.execute(sql).await? == 1,
            obstacle.stop(format!(
                "the target lacks a row of `{}` that the source has changed; cancel the workflow",
                layout.name()
            ))
        );
        Ok(())
    }

    /// Changes one row with MySQL's checks on.
    async fn replay(&mut self, layout: &Layout, before: &Row, after: Option<&Row>) -> Result<()> {
        const CHECKED: &str = "/*+ SET_VAR(foreign_key_checks = ON) */";
        let mut sql = match after {
            Some(row) => {
                let mut sql = format!("UPDATE {CHECKED} {} SET ", table_name(layout)).into_bytes();
                for (column, cell) in stored_cells(layout, row) {
                    sql.extend(format!("{} = ", quote::name(&column.name)).bytes());
                    put_literal(column, cell, &mut sql)?;
                    sql.push(b',');
                }
                sql.pop();
                sql
            }
            None => format!("DELETE {CHECKED} FROM {}", table_name(layout)).into(),
        };
        sql.extend(format!(" WHERE {} LIMIT 1", condition(layout, before, None)?).bytes());
        self.change_one(layout, sql).await
    }

    pub async fn apply(&mut self, Step { layout, deletes, writes, cascades }: &Step) -> Result<()> {
        if let Some(before) = deletes.first().filter(|_| *cascades) {
            return self.replay(layout, before, writes.first()).await;
        }
        let contested = layout.contested.as_deref().filter(|_| self.sources.len() > 1);
        let (one_by_one, by_key) =
            deletes.split_at(if layout.definition.is_keyless() { deletes.len() } else { 0 });
        for row in one_by_one {
            let sql = format!(
                "DELETE FROM {} WHERE {} LIMIT 1",
                table_name(layout),
                condition(layout, row, None)?
            );
            self.change_one(layout, sql).await?;
        }
        for rows in by_key.chunks(DELETES_AT_ONCE) {
            let conditions = rows.iter().map(|row| condition(layout, row, contested));
            let conditions: Vec<String> = conditions.collect::<Result<_>>()?;
            self.execute(format!(
                "DELETE FROM {} WHERE ({})",
                table_name(layout),
                conditions.join(") OR (")
            ))
            .await?;
        }
        let mut work = vec![writes.as_slice()];
        while let Some(rows) = work.pop() {
            if rows.is_empty() {
                continue;
            }
            let (sql, count) =
                insert(if contested.is_some() { "INSERT" } else { "REPLACE" }, layout, rows)?;
            let (now, later) = rows.split_at(count);
            work.push(later);
            match (self.execute(&sql).await, contested, now) {
                (Ok(_), ..) => {}
                (Err(error), Some(&[key, ..]), [row])
                    if error_code(&error) == Some(Code::DUPLICATE.0) =>
                {
                    work.extend(self.make_room(layout, key, row, sql, error).await?.then_some(now));
                }
                (Err(error), Some(_), _) if error_code(&error) == Some(Code::DUPLICATE.0) => {
                    work.extend(now.chunks(count.div_ceil(8)));
                }
                (Err(error), ..) => return Err(error.context(format!("table `{}`", layout.name()))),
            }
        }
        Ok(())
    }

    /// Deletes one row that stands in the way of `insert`; or returns false if that is to be left out.
    async fn make_room(
        &mut self,
        layout: &Layout,
        key: usize,
        row: &Row,
        mut insert: Vec<u8>,
        clash: anyhow::Error,
    ) -> Result<bool> {
        // MySQL finds the row, whatever the kind of its unique key, and leaves it as it is.
        let (name, parts) = (column_name(layout, key), layout.definition.key.columns());
        let (notes, matches): (Vec<_>, Vec<_>) = parts
            .map(|index| {
                let name = column_name(layout, index);
                (format!("@part{index} := {name}"), format!("{name} = @part{index}"))
            })
            .unzip();
        let notes = notes.join(", ");
        insert.extend(format!(" ON DUPLICATE KEY UPDATE {name} = IF(LENGTH(CONCAT_WS('', {notes})), {name}, {name})").bytes());
        self.execute("SAVEPOINT clash").await?;
        let is_gone = self.execute(insert).await? == 1;
        self.execute("ROLLBACK TO clash").await?;
        let matches = matches.join(" AND ");
        let locking = format!("{} WHERE {matches} FOR UPDATE", layout.definition.select_all());
        let Some(other) =
            self.server.one_row(&layout.definition, &locking).await?.filter(|_| !is_gone)
        else {
            ensure!(is_gone, "cannot find the row of `{}` that is in the way", layout.name());
            return Ok(true);
        };
        let home =
            layout.homes(&[&other], &mut self.oracle).await?.pop().context("a row has a home")?;
        let (ours, theirs) =
            (self.source.clone(), self.sources.iter().find(|source| home.is_on(source)).cloned());
        if let Some(theirs) = theirs.filter(|theirs| *theirs != ours) {
            if !self.is_current(layout, &ours, row).await? {
                return Ok(false);
            }
            let obstacle = Obstacle::ClashingRow {
                table: layout.name().into(),
                identity: layout.identity(row),
            };
            ensure!(
                !self.is_current(layout, &theirs, &other).await?,
                obstacle.stop(format!(
                    "the row of `{}` with {} clashes with a row of another source shard ({clash}); change or delete one of them",
                    layout.name(),
                    layout.describe(row)
                ))
            );
        }
        self.execute(format!("DELETE FROM {} WHERE {matches}", table_name(layout)))
            .await
            .map(|_| true)
    }

    /// Whether a source has exactly this row now. If not, a change of the row is still to come from there.
    async fn is_current(&mut self, layout: &Layout, source: &ShardName, row: &Row) -> Result<bool> {
        let mut server = match self.primaries.remove(source) {
            Some(server) => server,
            None => self.context.primary(source).await?,
        };
        let is_current = server.has_now(&layout.definition, row).await?;
        self.primaries.insert(source.clone(), server);
        Ok(is_current)
    }
}

/// For this row, and for no row of another source that has the same key. Without a key, it is for the
/// rows that have all of its values.
fn condition(layout: &Layout, row: &Row, contested: Option<&[usize]>) -> Result<String> {
    let definition = &layout.definition;
    let column = |&index: &usize| Some((definition.table.columns.get(index)?, row.cell(index)));
    let (mut sql, compared) = match definition.is_keyless() {
        true => ("TRUE".into(), Vec::from_iter(stored_cells(layout, row))),
        false => (
            definition.at_key(&definition.key.of(row))?,
            contested.into_iter().flatten().filter_map(column).collect(),
        ),
    };
    for (column, cell) in compared {
        let (name, mut value) = (quote::name(&column.name), Vec::new());
        put_literal(column, cell, &mut value)?;
        let value = String::from_utf8_lossy(&value);
        // The first can use an index, and the second tells apart what a collation does not.
        if column.kind != Type::Json {
            sql += &format!(" AND {name} <=> {value}");
        }
        if column.kind == Type::Json || !column.charset.is_binary() {
            sql += &format!(" AND CAST({name} AS BINARY) <=> CAST({value} AS BINARY)");
        }
    }
    Ok(sql)
}
