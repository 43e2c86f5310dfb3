//! `INSERT … SELECT` and `LOAD DATA`: MySQL first stores the rows in a temporary table with the
//! target's types, so conversions and their errors are its own. The gate then inserts them as values.

use std::collections::{BTreeMap, BTreeSet};

use super::columns::unknown_default;
use super::scratch::{self, ROW_NUMBER, ScratchTable};
use super::target::check_labels;
use super::upsert::{Extras, Upsert};
use super::{Builder, ColumnCodec, Setting};
use crate::routing::insert::{columns_read, listed};
use crate::routing::planner::PlanError;
use crate::routing::program::Program;
use crate::routing::schema::{Column, Table};
use crate::routing::stored::Stored;
use crate::routing::table::ColumnDefault;
use crate::sql::control::syntax_error;
use crate::sql::outline::{Insert, Source};
use crate::sql::quote::encoded;
use crate::sql::splice::{Outbound, Splice};
use crate::sql::template::{Replacement, Template};
use crate::sql::text::{Span, Text};
use crate::sql::{expr, quote};
use crate::wire::error::{Code, ServerError, unsupported};

#[derive(Debug, Clone)]
pub struct Staging {
    pub table: ScratchTable,
    /// The columns of `table` that are inserted.
    pub written: Vec<ColumnCodec>,
    /// What stands before and after the rows of an INSERT. The blanks of the tail are the extras.
    head: Template,
    tail: Template,
    pub extras: Option<Extras>,
    pub replaces: bool,
    pub ignores: bool,
    /// Whether MySQL takes its rows as several, even if there is one.
    pub has_many_rows: bool,
    /// Whether its ON DUPLICATE KEY UPDATE fails on a NULL for a NOT NULL column under any mode, as
    /// that of a query does.
    pub refuses_nulls: bool,
    /// For each column whose default only its table knows, the rows that say `DEFAULT` for it.
    defaulted: BTreeMap<String, BTreeSet<usize>>,
}

fn find<'a>(table: &'a Table, name: &str) -> Result<&'a Column, ServerError> {
    let unknown = || Code::UNKNOWN_COLUMN.with(format!("Unknown column '{name}' in 'field list'"));
    table.column(name).ok_or_else(unknown)
}

fn list(text: &Text<'_>, columns: &[Column]) -> Result<Vec<u8>, ServerError> {
    let names = columns.iter().map(|column| encoded(text, &column.name));
    Ok(names.collect::<Result<Vec<_>, _>>()?.join(&b','))
}

impl Staging {
    /// `head` goes up to the table's name. The statement fills the `listed` columns, and only reads
    /// the `others`.
    fn new(
        text: &Text<'_>,
        mut head: Template,
        (table, stored): (&Table, Option<&Stored<'_>>),
        listed: Vec<Column>,
        others: Vec<Column>,
    ) -> Result<Self, ServerError> {
        listed.iter().try_for_each(check_labels)?;
        let written: Vec<Column> =
            listed.iter().filter(|column| !column.generated).cloned().collect();
        head.push(" (").push(list(text, &written)?).push(") VALUES ");
        let mut columns = [listed, others].concat();
        for column in &mut columns {
            // It takes NULL for a new id, or a trigger may give it another value.
            column.nullable |= column.auto_increment
                || column.generated
                || stored.is_some_and(|stored| stored.is_id(column))
                || table.triggers != Program::default();
            column.invisible = false;
        }
        scratch::make_room(&mut columns);
        let name = scratch::name_for("_shardgate_rows", columns.iter());
        let codecs = columns.iter().map(ColumnCodec::new).collect();
        Ok(Self {
            table: ScratchTable::new(text, name, codecs, vec![ROW_NUMBER.into()])?,
            written: written.iter().map(ColumnCodec::new).collect(),
            head,
            tail: Template::default(),
            extras: None,
            replaces: false,
            ignores: false,
            has_many_rows: true,
            refuses_nulls: false,
            defaulted: BTreeMap::new(),
        })
    }

    pub fn takes_default(&self, row: usize, column: &Column) -> bool {
        self.defaulted.get(&column.name).is_some_and(|rows| rows.contains(&row))
    }

    /// Reads the rows back in the order in which they came: the written columns, then the extras.
    pub fn select(&self, extras: &[ColumnCodec]) -> Vec<u8> {
        let mut sql = Template::from("SELECT ");
        for codec in self.written.iter().chain(extras) {
            sql.append(&codec.reading(&quote::name(&codec.column.name).into())).push(", ");
        }
        sql.push(format!("1 FROM {} ORDER BY _shardgate_row", self.table.name));
        sql.into_sql()
    }

    /// The INSERT for some rows, which all have these extras.
    pub fn statement(
        &self,
        mut out: Splice<'_>,
        rows: &[u8],
        extras: &[Vec<u8>],
    ) -> Outbound<'static> {
        self.head.write(&mut out, &[]);
        self.tail.write(out.push(rows), extras);
        out.finish()
    }

    /// With the statement that loads the file into it.
    pub(super) fn for_load(
        text: &Text<'_>,
        setting: Setting<'_>,
    ) -> Result<(Self, Template), PlanError> {
        let into = (0..text.len())
            .find(|&at| text.are(at, &["INTO", "TABLE"]))
            .ok_or_else(|| syntax_error(text, 1))?;
        let (object, mut rest) =
            text.object(into + 2).ok_or_else(|| syntax_error(text, into + 2))?;
        if !text.is(1, "DATA") || !(0..into).any(|at| text.is(at, "LOCAL")) {
            return Err(unsupported(
                "LOAD XML, or a file of the server's, on a sharded keyspace; use LOAD DATA LOCAL",
            )
            .into());
        } else if (rest..text.len()).any(|at| text.is_any(at, &["SELECT", "TABLE", "DEFAULT"])) {
            return Err(
                unsupported("a subquery or DEFAULT in LOAD DATA on a sharded keyspace").into()
            );
        }
        let stored =
            Stored::find(&object, setting.context, true)?.ok_or_else(super::view_write::refusal)?;
        if text.is(rest, "PARTITION") {
            rest = text.step(rest + 1);
        }
        let is_set = |&at: &usize| text.is(at, "SET") && !text.follows(at, &["CHARACTER", "CHAR"]);
        let set = text.outermost(rest..text.len()).find(is_set).unwrap_or(text.len());
        let listed = text.outermost(rest..set).find_map(|at| text.inside(at));
        let mut columns = if listed.as_ref().is_none_or(|list| list.is_empty()) {
            stored.table.visible_columns().collect()
        } else {
            Vec::new()
        };
        let fields = columns
            .iter()
            .map(|column| encoded(text, &column.name))
            .collect::<Result<Vec<_>, _>>()?
            .join(&b',');
        let assigned = text
            .list(set + 1..text.len())
            .into_iter()
            .map(|part| part.start..text.past_name(part.start));
        for span in text.list(listed.clone().unwrap_or_default()).into_iter().chain(assigned) {
            if let Some(name) = expr::column(text, span) {
                let column = find(&stored.table, &name.name)
                    .map_err(|error| PlanError::stale(stored.model, &object.name, error))?;
                columns.extend(Some(column).filter(|column| !columns.contains(column)));
            }
        }
        if columns.is_empty() {
            return Err(unsupported("LOAD DATA that sets no column on a sharded keyspace").into());
        }
        let replaces = text.follows(into, &["REPLACE"]);
        // With LOCAL, MySQL skips duplicates unless it replaces them.
        let mut head =
            Template::from(if replaces { "REPLACE INTO " } else { "INSERT IGNORE INTO " });
        head.copy(into + 2..rest);
        let columns =
            columns.into_iter().map(|own| Column { default: ColumnDefault::None, ..own.clone() });
        let staging =
            Self::new(text, head, (&stored.table, Some(&stored)), columns.collect(), Vec::new())?;
        let staging = Self { replaces, ignores: !replaces, ..staging };
        let mut out = Template::of(0..into + 2);
        out.push(format!(" {} ", staging.table.name));
        match listed {
            Some(list) => out.copy(rest..list.start).push(fields).copy(list.start..text.len()),
            None => out.copy(rest..set).push(" (").push(fields).push(") ").copy(set..text.len()),
        };
        Ok((staging, out))
    }
}

impl Builder<'_> {
    /// Writes the statement that fills the staging table.
    pub(super) fn staging(
        &self,
        insert: &Insert,
        upsert: &Upsert,
        mut edits: Vec<Replacement>,
        out: &mut Template,
    ) -> Result<Staging, ServerError> {
        let (text, stored) = (self.scope.text, self.scope.stored[0].as_ref());
        let table = self.tables[0].ok_or_else(super::view_write::refusal)?;
        if self.setting.plan.scan.effects.sets_insert_id
            && insert.rows.clone().any(|at| text.is(at, "LAST_INSERT_ID"))
        {
            return Err(unsupported("setting LAST_INSERT_ID in an INSERT that gathers rows"));
        }
        let rows: Vec<Vec<Span>> = match &insert.source {
            Source::Rows(rows) => rows.iter().map(|row| text.list(row.clone())).collect(),
            Source::Set(values) => vec![values.clone()],
            Source::Query => Vec::new(),
        };
        let (mut columns, mut defaulted) = (Vec::new(), BTreeMap::new());
        for (position, name) in listed(text, insert, table)?.iter().enumerate() {
            let mut column = find(table, name)?.clone();
            let says_default = |&row: &usize| {
                rows[row]
                    .get(position)
                    .is_some_and(|cell| cell.len() == 1 && text.is(cell.start, "DEFAULT"))
            };
            let with_default: BTreeSet<usize> = (0..rows.len()).filter(says_default).collect();
            if column.default == ColumnDefault::Unknown && !with_default.is_empty() {
                defaulted.insert(column.name.clone(), with_default);
                column.nullable = true;
                column.default = ColumnDefault::None;
            }
            self.check_default(&mut column)?;
            columns.push(column);
        }
        let others = self.read_by_values(insert, (&rows, &defaulted), &mut columns, &mut edits)?;
        let names = list(text, &columns)?;
        let width = columns.len();
        // Its hints are left out: the gate has set their variables, and may have to change one.
        let mut head = Template::of(0..1);
        head.push(" ").copy(1..insert.head.end);
        let mut staging = Staging::new(text, head, (table, stored), columns, others)?;
        let edits = Replacement::settle(edits);
        staging.tail = upsert.tail(text, insert);
        staging.extras = self.extras(insert, upsert, (&staging.table.name, width), &edits);
        out.push(if insert.ignore { "INSERT IGNORE INTO " } else { "INSERT INTO " });
        out.push(&staging.table.name).push(" ");
        if !matches!(insert.source, Source::Set(_)) {
            out.push("(").push(names).push(upsert.listed_extras()).push(") ");
        }
        out.append(&self.rows_with_extras(insert, upsert, &edits));
        Ok(Staging {
            replaces: insert.replace,
            ignores: insert.ignore,
            has_many_rows: rows.len() != 1,
            refuses_nulls: rows.is_empty() && !insert.on_duplicate.is_empty() && !insert.ignore,
            defaulted,
            ..staging
        })
    }

    /// Lets values name the columns of their own row, as the staging table calls them. Returns those
    /// that are not listed, which the values see with their defaults.
    fn read_by_values(
        &self,
        insert: &Insert,
        (rows, defaulted): (&[Vec<Span>], &BTreeMap<String, BTreeSet<usize>>),
        listed: &mut [Column],
        edits: &mut Vec<Replacement>,
    ) -> Result<Vec<Column>, ServerError> {
        let (text, stored) = (self.scope.text, self.scope.stored[0].as_ref());
        let Some(table) = self.tables[0] else { return Ok(Vec::new()) };
        let assigned =
            insert.columns.iter().flatten().filter(|_| matches!(insert.source, Source::Set(_)));
        for span in assigned {
            let Some(column) = self.inserted_column(span.clone()) else { continue };
            edits.push(Replacement::new(span.clone(), encoded(text, &column.name)?));
        }
        let mut others: Vec<Column> = Vec::new();
        for (position, value) in rows.iter().flat_map(|row| row.iter().enumerate()) {
            for (span, _) in columns_read(text, value.clone(), table) {
                let Some(column) = self.inserted_column(span.clone()) else { continue };
                let place = listed.iter().position(|own| own.name == column.name);
                let sees_default = place.is_none_or(|place| place >= position)
                    || defaulted.contains_key(&column.name);
                if column.generated || (sees_default && column.default == ColumnDefault::Unknown) {
                    return Err(unknown_default(column));
                }
                match place {
                    Some(place) => listed[place].default.clone_from(&column.default),
                    None if others.contains(column) => {}
                    None => others.push(column.clone()),
                }
                let name = encoded(text, &column.name)?;
                let is_id =
                    column.auto_increment || stored.is_some_and(|stored| stored.is_id(column));
                let in_call =
                    text.are(span.start.wrapping_sub(2).min(text.len()), &["DEFAULT", "("]);
                let sql = if is_id && !in_call {
                    [b"IFNULL(".as_slice(), &name, b", 0)"].concat()
                } else {
                    name
                };
                edits.push(Replacement::new(span, sql));
            }
        }
        Ok(others)
    }
}
