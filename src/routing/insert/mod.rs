//! Plans an INSERT whose rows go to different shards or need ids, and writes each shard's part.

mod cells;
mod keys;
mod question;

use std::sync::Arc;

use smallvec::SmallVec;

pub use self::cells::Cell;
use self::cells::Cells;
pub(super) use self::cells::{columns_read, listed, native_insert_id, uses_default};
pub use self::keys::{Known, RowKeys};
pub use self::question::Question;
use super::key::{KeyColumn, Placement};
use super::range::KeyspaceId;
use super::schema::{Column, ColumnType};
use super::shard_key::ShardKey;
use super::stored::{Access, Stored};
use crate::sql::expr::{Constant, same_name};
use crate::sql::functions::{self, Nature};
use crate::sql::lexer::Kind;
use crate::sql::outline::{Insert, Source};
use crate::sql::quote::encoded;
use crate::sql::splice::Splice;
use crate::sql::text::{Span, Text};
use crate::wire::error::{Code, ServerError, unsupported};

#[derive(Debug, Clone)]
pub struct Row {
    pub span: Span,
    /// One for each part of the shard key.
    pub key: Cells,
    pub id: Cell,
    /// Where its values name the id column, which is 0 until the row has got its id.
    reads_id: Vec<Span>,
}

#[derive(Debug, Clone)]
pub enum Destination {
    Keyed(Arc<ShardKey>),
    At(KeyspaceId),
    Everywhere,
}

/// A column that gets its ids from the gate.
#[derive(Debug, Clone)]
pub struct IdColumn {
    pub table: String,
    pub name: String,
    pub max: u64,
    /// Whether it is AUTO_INCREMENT in MySQL too, and not only in the VSchema.
    pub is_native: bool,
}

impl IdColumn {
    pub fn new(table: &str, column: &Column) -> Result<Self, ServerError> {
        match column.kind {
            ColumnType::Integer { max, .. } => Ok(Self {
                table: table.into(),
                name: column.name.clone(),
                max: max as u64,
                is_native: column.auto_increment,
            }),
            _ => Err(unsupported("AUTO_INCREMENT on a column that is not an integer")),
        }
    }
}

#[derive(Debug, Clone)]
pub struct InsertPlan {
    pub table: String,
    pub destination: Destination,
    pub id: Option<IdColumn>,
    pub rows: Vec<Row>,
    pub ignore: bool,
    pub upsert: bool,
    /// Whether some value must come from one server, in the order of the rows.
    pub runs_once: bool,
    /// Whether a shard key or an id is worked out from other columns of its row.
    pub key_reads_row: bool,
    /// If the gate must enforce unique or foreign keys for it.
    pub keys: Option<RowKeys>,
    /// The quoted columns. Where the statement has no list, the gate adds the one that it planned by,
    /// so a column order changed behind its back cannot put a row on the wrong shard.
    names: Vec<Vec<u8>>,
    head: Span,
    /// The table, in the place of a view that hides a column which the gate must fill.
    instead_of_view: Option<Vec<u8>>,
    /// The values of `INSERT … SET`, which is sent on as one row.
    set_values: Option<Vec<Span>>,
    tail: Span,
}

/// A value that the gate puts into a row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fill {
    Id(u64),
    Sql(String),
}

#[derive(Debug, Clone, Default)]
pub struct Fills {
    /// Each with the number of its part of the shard key.
    pub key: Vec<(usize, Fill)>,
    pub id: Option<Fill>,
}

impl Fills {
    pub fn of_part(&self, part: usize) -> Option<&Fill> {
        self.key.iter().find(|(own, _)| *own == part).map(|(_, fill)| fill)
    }
}

/// How a part of one row is written. Outside strict mode a NULL for a NOT NULL column is an error in
/// a lone row, and only a warning in one of several. The last two forms make it a warning.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Values,
    /// The same, with its id as a parameter.
    BoundId,
    /// As a query, for values that are literals. It cannot have ON DUPLICATE KEY UPDATE, where NULL
    /// would stay an error.
    Query,
    /// With IGNORE, which forgives other faults too.
    Ignoring,
}

impl InsertPlan {
    pub(super) fn new(
        text: &Text<'_>,
        insert: &Insert,
        stored: &Stored<'_>,
        destination: Destination,
    ) -> Result<Self, ServerError> {
        let (table, id) = (&*stored.table, stored.id_column());
        let mut wanted = match &destination {
            Destination::Keyed(key) => Vec::from_iter(key.columns().map(|own| own.name.as_str())),
            _ => Vec::new(),
        };
        wanted.extend(id.map(|id| id.name.as_str()));
        let (spans, set_values) = match &insert.source {
            Source::Rows(rows) => (rows.clone(), None),
            Source::Set(values) => (vec![Span::default()], Some(values.clone())),
            Source::Query => {
                return Err(unsupported(format_args!(
                    "splitting a query's rows for `{}`",
                    stored.name
                )));
            }
        };
        let cells = cells::cells(text, insert, table, &wanted)?;
        let reads_row = |cell: &Cell| match cell {
            Cell::Given(span, None) => !columns_read(text, span.clone(), table).is_empty(),
            _ => false,
        };
        let key_reads_row = cells.iter().flatten().any(reads_row);
        let row = |(span, mut key): (Span, Cells)| {
            let id_cell = id.and_then(|_| key.pop()).unwrap_or(Cell::Absent);
            let values = set_values.as_deref().unwrap_or(std::slice::from_ref(&span));
            let values = values.iter().filter(|_| id.is_some());
            let read = values.flat_map(|value| columns_read(text, value.clone(), table));
            let ids = read.filter(|(_, name)| id.is_some_and(|id| id.name == *name));
            Row { reads_id: ids.map(|(span, _)| span).collect(), span, key, id: id_cell }
        };
        let mut plan = Self {
            table: stored.name.into(),
            destination,
            id: id.map(|id| IdColumn::new(stored.name, id)).transpose()?,
            rows: spans.into_iter().zip(cells).map(row).collect(),
            ignore: insert.ignore,
            upsert: insert.replace || !insert.on_duplicate.is_empty(),
            runs_once: false,
            key_reads_row,
            keys: None,
            names: Vec::new(),
            head: insert.head.clone(),
            instead_of_view: None,
            set_values,
            tail: insert.tail.clone(),
        };
        plan.name_columns(text, insert, stored)?;
        Ok(plan)
    }

    fn name_columns(
        &mut self,
        text: &Text<'_>,
        insert: &Insert,
        stored: &Stored<'_>,
    ) -> Result<(), ServerError> {
        let table = &stored.table;
        let gives_none =
            insert.columns.is_none() && self.rows.iter().all(|row| row.span.is_empty());
        let mut names = if gives_none { Vec::new() } else { listed(text, insert, table)? };
        let shown = |name: &str| {
            Some(table.columns.iter().find(|own| same_name(own.stored_name(), name))?.name.clone())
        };
        match self.absent_columns().map(shown).collect::<Option<Vec<_>>>() {
            Some(added) => names.extend(added),
            None => {
                names = self.bypass_view(insert, stored, &names)?;
                self.head.end -= if text.follows(self.head.end - 1, &["."]) { 3 } else { 1 };
                self.instead_of_view = Some(encoded(text, stored.name)?);
            }
        }
        self.names = names.iter().map(|name| encoded(text, name)).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// The table's names for a view's columns, and for those that the gate adds.
    fn bypass_view(
        &self,
        insert: &Insert,
        stored: &Stored<'_>,
        names: &[String],
    ) -> Result<Vec<String>, ServerError> {
        if stored.access != (Access::ThroughView { has_check_option: false })
            || !insert.tail.is_empty()
        {
            return Err(unsupported(
                "an upsert or a CHECK OPTION through a view that hides the shard key or the AUTO_INCREMENT column; \
                 add that column to the view",
            ));
        } else if stored.table.columns.iter().any(|column| column.stored_name().is_empty()) {
            return Err(
                Code::NOT_INSERTABLE.with("The target table of the INSERT is not insertable-into")
            );
        }
        let stored_name = |name: &String| {
            let unknown =
                || Code::UNKNOWN_COLUMN.with(format!("Unknown column '{name}' in 'field list'"));
            stored.table.column(name).map(|column| column.stored_name().into()).ok_or_else(unknown)
        };
        names
            .iter()
            .map(stored_name)
            .chain(self.absent_columns().map(|name| Ok(name.into())))
            .collect()
    }

    pub fn key(&self) -> Option<&Arc<ShardKey>> {
        match &self.destination {
            Destination::Keyed(key) => Some(key),
            _ => None,
        }
    }

    /// Where a row goes, as far as its constants tell.
    pub fn place_constants(
        &self,
        row: &Row,
        place: impl Fn(&KeyColumn, Constant) -> Placement,
    ) -> Placement {
        let place = |(part, cell): (&KeyColumn, &Cell)| match cell {
            Cell::Given(_, Some(value)) => place(part, *value),
            _ => Placement::Unsure,
        };
        match &self.destination {
            Destination::At(id) => Placement::At(id.clone()),
            Destination::Keyed(key) => key.join(key.parts.iter().zip(&row.key).map(place)),
            Destination::Everywhere => Placement::Unsure,
        }
    }

    /// Whether this part of the shard key is the column that gets ids.
    pub fn part_is_id(&self, part: usize) -> bool {
        let id_part = self.key().zip(self.id.as_ref()).and_then(|(key, id)| key.position(&id.name));
        id_part == Some(part)
    }

    /// The parts of the shard key that are not the id, and that the rows leave out.
    pub fn absent_parts(&self) -> impl Iterator<Item = usize> {
        let cells = self.rows.iter().take(1).flat_map(|row| &row.key).enumerate();
        cells
            .filter(|(part, cell)| **cell == Cell::Absent && !self.part_is_id(*part))
            .map(|own| own.0)
    }

    /// The columns that the gate adds to every row: the id, then the key.
    fn absent_columns(&self) -> impl Iterator<Item = &str> {
        let first = self.rows.first();
        let id = self.id.as_ref().filter(|_| first.is_some_and(|row| row.id == Cell::Absent));
        let key = self.absent_parts().filter_map(|part| self.key()?.parts.get(part));
        id.map(|id| id.name.as_str()).into_iter().chain(key.map(|part| part.column.name.as_str()))
    }

    /// Whether the value of a shard key or an id depends on `LAST_INSERT_ID`.
    pub fn key_reads_insert_id(&self, text: &Text<'_>) -> bool {
        self.key_has(|at| text.is(at, "LAST_INSERT_ID"))
    }

    /// The same for a user variable, which a parameter or a function may stand for too.
    pub fn key_has_variable(&self, text: &Text<'_>) -> bool {
        self.key_has(|at| {
            matches!(text.kind(at), Some(Kind::UserVariable | Kind::Placeholder))
                || (functions::is_call(text, at) && Nature::of_call(text, at).is_none())
        })
    }

    fn key_has(&self, is_wanted: impl Fn(usize) -> bool) -> bool {
        let mut cells = self.rows.iter().flat_map(|row| row.key.iter().chain([&row.id]));
        cells.any(|cell| matches!(cell, Cell::Given(span, _) if span.clone().any(&is_wanted)))
    }

    /// Writes the statement for some of the rows.
    pub fn write(
        &self,
        text: &Text<'_>,
        out: &mut Splice<'_>,
        rows: &[(&Row, &Fills)],
        form: Form,
    ) {
        match (form, rows) {
            (Form::Ignoring, [_]) => {
                let options = text.past_any(1, &["LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED"]);
                out.copy(self.head.start..options).push(" IGNORE ").copy(options..self.head.end)
            }
            _ => out.copy(self.head.clone()),
        };
        if let Some(table) = &self.instead_of_view {
            out.push(" ").push(table);
        }
        if let (Form::Query, [(row, fills)]) = (form, rows) {
            return self.write_as_query(text, out, row, fills);
        }
        out.push(" (").push(self.names.join(&b',')).push(") VALUES ");
        for (index, (row, fills)) in rows.iter().enumerate() {
            out.push(if index == 0 { "(" } else { ",(" });
            let pieces = self.set_values.as_deref().unwrap_or(std::slice::from_ref(&row.span));
            let mut separator = "";
            for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
                row.write_given(
                    out.push(std::mem::replace(&mut separator, ",")),
                    piece,
                    fills,
                    form,
                );
            }
            for fill in row.added(fills) {
                fill.write(out.push(std::mem::replace(&mut separator, ",")), form);
            }
            out.push(")");
        }
        out.push(" ").copy(self.tail.clone());
    }

    /// The form in which a lone row is held to the rules for one of several.
    pub fn lenient_form(&self, text: &Text<'_>) -> Form {
        let updates = self.tail.clone().any(|at| text.is(at, "DUPLICATE"));
        if updates { Form::Ignoring } else { Form::Query }
    }

    /// A query cannot say `DEFAULT`, so such columns are left out.
    fn write_as_query(&self, text: &Text<'_>, out: &mut Splice<'_>, row: &Row, fills: &Fills) {
        let values = text.list(row.span.clone());
        let is_given = |span: &Span| {
            !text.is(span.start, "DEFAULT")
                || span.len() > 1
                || row.replaced(fills).iter().any(|(own, _)| own == span)
        };
        let given = self.names.iter().zip(&values).filter(|(_, span)| is_given(span));
        let names: Vec<&[u8]> = (given.clone().map(|(name, _)| name.as_slice()))
            .chain(self.names.iter().skip(values.len()).map(Vec::as_slice))
            .collect();
        out.push(" (").push(names.join(&b',')).push(") SELECT ");
        let mut separator = "";
        for (_, span) in given {
            let out = out.push(std::mem::replace(&mut separator, ","));
            row.write_given(out, span, fills, Form::Query);
        }
        for fill in row.added(fills) {
            fill.write(out.push(std::mem::replace(&mut separator, ",")), Form::Query);
        }
    }
}

impl Fill {
    fn write(&self, out: &mut Splice<'_>, form: Form) {
        match self {
            Self::Id(id) if form == Form::BoundId => out.bind(*id),
            Self::Id(id) => out.push(itoa::Buffer::new().format(*id)),
            Self::Sql(sql) => out.push(sql),
        };
    }
}

impl Row {
    /// Its cells that have fills: the id's, then the key's.
    fn filled<'f>(&self, fills: &'f Fills) -> SmallVec<[(&Cell, &'f Fill); 2]> {
        let key = self.key.iter().enumerate().map(|(part, cell)| (cell, fills.of_part(part)));
        let cells = [(&self.id, fills.id.as_ref())].into_iter().chain(key);
        cells.filter_map(|(cell, fill)| Some((cell, fill?))).collect()
    }

    /// The fills for the columns that it leaves out.
    fn added<'f>(&self, fills: &'f Fills) -> impl Iterator<Item = &'f Fill> {
        self.filled(fills).into_iter().filter(|(cell, _)| **cell == Cell::Absent).map(|own| own.1)
    }

    /// The tokens that give way to fills, in order. `None` stands for an id that is not yet made.
    fn replaced<'f>(&self, fills: &'f Fills) -> Vec<(Span, Option<&'f Fill>)> {
        let mut replaced = Vec::new();
        for (cell, fill) in self.filled(fills) {
            if let Cell::Default(span) | Cell::Given(span, _) = cell {
                replaced.push((span.clone(), Some(fill)));
            }
        }
        if matches!(fills.id, Some(Fill::Id(_))) {
            replaced.extend(self.reads_id.iter().map(|span| (span.clone(), None)));
        }
        replaced.sort_by_key(|(span, _)| span.start);
        replaced.dedup_by(|(later, _), (kept, _)| later.start < kept.end);
        replaced
    }

    fn write_given(&self, out: &mut Splice<'_>, piece: &Span, fills: &Fills, form: Form) {
        let mut from = piece.start;
        for (span, fill) in
            self.replaced(fills).into_iter().filter(|(own, _)| piece.contains(&own.start))
        {
            out.copy(from..span.start);
            match fill {
                Some(fill) => fill.write(out, form),
                None => drop(out.push(" 0 ")),
            }
            from = span.end;
        }
        out.copy(from..piece.end);
    }
}
