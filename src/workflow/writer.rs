//! Writes one source's rows to one target's primary.
//!
//! A row can clash in a unique key with an older or a newer state of another: during the copy, and
//! when two sources are not equally far. A state that its source has left behind may be dropped, since
//! a change that is still to come writes that row whole. If both are current, the workflow stops.
//!
//! A migration's table may refuse what its source has. Its copy is compared when it has ended. From then
//! on no row replaces another, and each one whose values are converted is read back.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::batch::Step;
use super::layout::Layout;
use super::replicator_set::Course;
use super::sidecar::{Checkpoint, Entry};
use super::statements::{self, FOUND_AT_ONCE, Retained, condition, table_name};
use super::stop::Obstacle;
use super::tally::describe_loss;
use super::{SOURCE_TYPES, WorkflowContext, programs};
use crate::backend::admin::error_code;
use crate::binlog::Row;
use crate::routing::range::ShardName;
use crate::sql::quote;
use crate::topology::table_work::{Side, TableWork};
use crate::vstream::placer::RemoteEvaluator;
use crate::vstream::source::{Source, explain};
use crate::wire::error::Code;

pub struct Writer {
    pub server: Source,
    pub entry: Entry,
    /// Of the side that is read.
    context: WorkflowContext,
    /// That side, if a switch fences it by renaming its tables.
    renamed_side: Option<Side>,
    source: ShardName,
    /// All that the target has, this one among them.
    sources: Vec<ShardName>,
    primaries: HashMap<ShardName, Source>,
    max_packet: usize,
    evaluator: RemoteEvaluator,
    /// It writes half of each chunk of a migration's copy, since MySQL inserts on one core for each connection.
    second: Option<Box<Self>>,
}

fn column_name(layout: &Layout, index: usize) -> String {
    let column = layout.definition.table.columns.get(index);
    quote::name(column.map_or("", |column| &column.name))
}

impl Writer {
    /// Returns it with what the target has so far.
    pub async fn open(
        course: &Course,
        source: &ShardName,
        (target, sources): (&ShardName, &[ShardName]),
    ) -> Result<(Self, Checkpoint)> {
        let (context, job) = (&course.to, course.to.applying(source));
        let mut own = Self::connect(course, source, (target, sources), &job).await?;
        if course.workflow.provisions.has_triggers {
            programs::clear_triggers(context, &course.name, &mut own.server).await?;
        }
        let checkpoint = own.entry.claim(&mut own.server).await?;
        if checkpoint.copying && own.may_share(course).await? {
            let mut second =
                Self::connect(course, source, (target, sources), &format!("{job}, too")).await?;
            second.execute("SET autocommit = OFF").await?;
            own.second = Some(second.into());
        }
        own.execute("SET autocommit = OFF").await?;
        Ok((own, checkpoint))
    }

    async fn connect(
        course: &Course,
        source: &ShardName,
        (target, sources): (&ShardName, &[ShardName]),
        job: &str,
    ) -> Result<Self> {
        let mut server = course.to.fenced_connection(target, job).await?;
        if let Some(reshaping) = course.tables().and_then(|work| work.reshaping.as_ref()) {
            server.query(format!("SET timestamp = {}", reshaping.timestamp)).await?;
        }
        Ok(Self {
            max_packet: server
                .row("SELECT @@max_allowed_packet")
                .await
                .map(|[bytes]| bytes)?
                .parse()?,
            server,
            entry: Entry::new(&course.to, &course.name, source),
            context: course.from.clone(),
            renamed_side: course.tables().map(TableWork::live),
            source: source.clone(),
            sources: sources.into(),
            primaries: HashMap::new(),
            evaluator: RemoteEvaluator::new(&course.to.picker(target, &SOURCE_TYPES)),
            second: None,
        })
    }

    /// Whether two connections may write the copy. They commit ahead of the checkpoint, so each write must
    /// bear being made again; and a second unique key would have them lock each other's gaps.
    async fn may_share(&mut self, course: &Course) -> Result<bool> {
        let is_migration = course.tables().is_some_and(|work| work.reshaping.is_some());
        let sql = format!(
            "SELECT COUNT(DISTINCT index_name) FROM information_schema.statistics WHERE table_schema = {} AND NOT non_unique",
            quote::text(&course.to.database)
        );
        Ok(is_migration
            && course.workflow.provisions.snapshot_tables().is_empty()
            && self.server.row(sql).await? == ["1"])
    }

    /// Writes a chunk. Neither connection keeps a lock while it waits for the other.
    async fn write_in_halves(
        &mut self,
        second: &mut Self,
        layout: &Layout,
        rows: &[Row],
    ) -> Result<()> {
        async fn write(writer: &mut Writer, layout: &Layout, rows: &[Row]) -> Result<u64> {
            writer.write_reshaped(layout, rows, true).await?;
            writer.execute("COMMIT").await
        }
        self.execute("COMMIT").await?;
        let (lower, upper) = rows.split_at(rows.len() / 2);
        tokio::try_join!(write(self, layout, lower), write(second, layout, upper)).map(drop)
    }

    /// Returns how many rows it has changed.
    async fn execute(&mut self, sql: impl AsRef<[u8]>) -> Result<u64> {
        Ok(self.execute_with_warnings(sql).await?.0)
    }

    async fn execute_with_warnings(&mut self, sql: impl AsRef<[u8]>) -> Result<(u64, u16)> {
        let (needed, place) = (sql.as_ref().len() + 1, &self.server.pool.alias);
        ensure!(
            needed < self.max_packet,
            Obstacle::StatementTooLarge { bytes: needed }
                .stop(format!("a row needs {place} to have a max_allowed_packet over {needed}"))
        );
        let ok = self.server.connection.execute(sql).await.map_err(explain)?;
        Ok((ok.affected_rows, ok.warnings))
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
                let head = format!("UPDATE {CHECKED} {} SET ", table_name(layout));
                [head.into_bytes(), statements::assignments(layout, row)?].concat()
            }
            None => format!("DELETE {CHECKED} FROM {}", table_name(layout)).into(),
        };
        sql.extend(format!(" WHERE {} LIMIT 1", condition(layout, before, None)?).bytes());
        self.change_one(layout, sql).await
    }

    /// `is_copying` says that rows may come in newer states than the changes around them.
    pub async fn apply(&mut self, step: &Step, is_copying: bool) -> Result<()> {
        let Step { layout, deletes, writes, cascades, is_copied } = step;
        self.second.take_if(|_| !is_copying);
        let contested = layout.contested.as_deref().filter(|_| self.sources.len() > 1);
        if let Some(before) = deletes.first().filter(|_| *cascades) {
            self.replay(layout, before, writes.first()).await?;
        } else if let Some(mut second) = self.second.take_if(|_| *is_copied) {
            self.write_in_halves(&mut second, layout, writes).await?;
            self.second = Some(second);
        } else {
            self.delete(layout, deletes, contested).await?;
            match layout.is_reshaped {
                true => self.write_reshaped(layout, writes, is_copying).await?,
                false => self.write(layout, writes, contested).await?,
            }
        }
        if layout.columns.converts() && !is_copying {
            self.read_back(layout, writes).await?;
        }
        Ok(())
    }

    async fn delete(
        &mut self,
        layout: &Layout,
        rows: &[Row],
        contested: Option<&[usize]>,
    ) -> Result<()> {
        for rows in rows.chunks(if layout.is_keyless { 1 } else { FOUND_AT_ONCE }) {
            let sql = format!(
                "DELETE FROM {} WHERE {}",
                table_name(layout),
                statements::any_of(layout, rows, contested)?
            );
            match layout.is_keyless {
                true => self.change_one(layout, sql + " LIMIT 1").await?,
                false => drop(self.execute(sql).await?),
            }
        }
        Ok(())
    }

    async fn write_reshaped(
        &mut self,
        layout: &Layout,
        mut rows: &[Row],
        is_copying: bool,
    ) -> Result<()> {
        const NULL_REFUSED: u16 = 1048;
        let verb = if is_copying && !layout.is_keyless { "REPLACE" } else { "INSERT" };
        while !rows.is_empty() {
            let (mut next, mut retained) = (rows, Retained::default());
            if let Some(table) = &layout.retained {
                next = &rows[..rows.len().min(FOUND_AT_ONCE)];
                let found =
                    self.server.all_rows(table, &statements::select(layout, table, next)?).await?;
                retained.extend(found.into_iter().map(|row| {
                    (layout.columns.hash_key(&layout.definition, Side::New, &row), row)
                }));
            }
            let (sql, count) = statements::insert(verb, layout, next, &retained)?;
            let (now, later) = rows.split_at(count);
            match (self.execute_with_warnings(sql).await, now) {
                (Ok((_, 0)), _) => {}
                (Ok(_), _) => self.heed_warnings(layout, now).await?,
                // What is a warning for several rows is an error for one.
                (Err(error), [row]) if error_code(&error) == Some(NULL_REFUSED) => {
                    let key = layout.describe(row);
                    bail!(
                        Obstacle::CutValue
                            .stop(format!("the row with {key} would not keep its values: {error}"))
                    );
                }
                (Err(error), _) => return Err(error),
            }
            rows = later;
        }
        Ok(())
    }

    /// Fails if these rows have lost a value, or a column's expression has gone wrong for one of them.
    async fn heed_warnings(&mut self, layout: &Layout, rows: &[Row]) -> Result<()> {
        // A new column gets its type's zero, as by ALTER TABLE.
        const NO_DEFAULT: &str = "1364";
        let mut warnings = self.server.texts("SHOW WARNINGS").await?;
        warnings.retain(|[_, code, _]| code != NO_DEFAULT);
        if warnings.is_empty() {
            return Ok(());
        }
        self.read_back(layout, rows).await?;
        // The other columns have their values, so the warning may be for one such as a blank ENUM.
        let is_about_copied = |message: &str| {
            layout.columns.0.iter().any(|pair| message.contains(&format!("'{}'", pair.new.name)))
        };
        match warnings.iter().find(|[.., message]| !is_about_copied(message)) {
            Some([.., message]) => bail!(
                Obstacle::CutValue.stop(format!("a new column would not get its value: {message}"))
            ),
            None => Ok(()),
        }
    }

    async fn read_back(&mut self, layout: &Layout, rows: &[Row]) -> Result<()> {
        for rows in rows.chunks(FOUND_AT_ONCE) {
            let found = self
                .server
                .all_rows(&layout.target, &statements::select(layout, &layout.target, rows)?)
                .await?;
            let found = HashSet::<u64>::from_iter(
                found.iter().map(|row| layout.columns.hash(Side::New, row)),
            );
            if let Some(row) =
                rows.iter().find(|row| !found.contains(&layout.columns.hash(Side::Old, row)))
            {
                bail!(Obstacle::CutValue.stop(describe_loss(&mut self.server, layout, row).await?));
            }
        }
        Ok(())
    }

    async fn write(
        &mut self,
        layout: &Layout,
        writes: &[Row],
        contested: Option<&[usize]>,
    ) -> Result<()> {
        let mut work = vec![writes];
        while let Some(rows) = work.pop() {
            if rows.is_empty() {
                continue;
            }
            let verb = if contested.is_some() { "INSERT" } else { "REPLACE" };
            let (sql, count) = statements::insert(verb, layout, rows, &Retained::default())?;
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
        let locking = format!("{} WHERE {matches} FOR UPDATE", layout.target.select_all());
        let Some(other) = self.server.one_row(&layout.target, &locking).await?.filter(|_| !is_gone)
        else {
            ensure!(is_gone, "cannot find the row of `{}` that is in the way", layout.name());
            return Ok(true);
        };
        let home = layout
            .homes(&[&other], &mut self.evaluator)
            .await?
            .pop()
            .context("a row has a home")?;
        let (ours, theirs) = (
            self.source.clone(),
            self.sources.iter().find(|source| home.from.is_on(source)).cloned(),
        );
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
        let is_current = match (server.has_now(&layout.definition, row).await, self.renamed_side) {
            // A switch takes the table's name away while its last changes are still to come.
            (Err(error), Some(side)) if error_code(&error) == Some(Code::NO_SUCH_TABLE.0) => {
                server.has_now(&layout.fenced(side), row).await?
            }
            (found, _) => found?,
        };
        self.primaries.insert(source.clone(), server);
        Ok(is_current)
    }
}
