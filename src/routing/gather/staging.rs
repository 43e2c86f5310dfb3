//! `INSERT … SELECT` and `LOAD DATA`: MySQL first stores the rows in a temporary table with the
//! target's types, so conversions and their errors are its own. The gate then inserts them as values.

use super::{Builder, ColumnCodec, Setting};
use crate::routing::planner::PlanError;
use crate::routing::program::Program;
use crate::routing::schema::{Column, Table};
use crate::routing::scope::Stored;
use crate::sql::control::syntax_error;
use crate::sql::expr::same_name;
use crate::sql::outline::{Insert, Source};
use crate::sql::quote::encoded;
use crate::sql::splice::{Outbound, Splice};
use crate::sql::text::Text;
use crate::sql::{expr, quote};
use crate::wire::error::{Code, ServerError, unsupported};

const NAME: &str = "_shardgate_rows";

#[derive(Debug)]
pub struct Staging {
    pub create: String,
    /// Reads the rows back, in the order in which they came.
    pub select: String,
    pub columns: Vec<ColumnCodec>,
    /// What stands before and after the rows of an INSERT.
    pub head: Outbound<'static>,
    pub tail: Outbound<'static>,
    pub replaces: bool,
    pub ignores: bool,
    /// The quoted columns, in brackets.
    list: Vec<u8>,
}

fn find<'a>(table: &'a Table, name: &str) -> Result<&'a Column, ServerError> {
    table.column(name).ok_or_else(|| {
        Code::UNKNOWN_COLUMN.with(format!("Unknown column '{name}' in 'field list'"))
    })
}

fn visible(table: &Table) -> Vec<&Column> {
    table.columns.iter().filter(|column| !column.invisible).collect()
}

impl Staging {
    /// `head` goes up to the table's name. `id` is the column that takes NULL for a new id.
    fn new(
        text: &Text<'_>,
        mut head: Outbound<'static>,
        (table, id): (&Table, Option<&Column>),
        columns: &[&Column],
    ) -> Result<Self, ServerError> {
        let columns: Vec<ColumnCodec> = columns.iter().copied().map(ColumnCodec::new).collect();
        let names = columns
            .iter()
            .map(|codec| encoded(text, &codec.column.name))
            .collect::<Result<Vec<_>, _>>()?;
        let list = [b" (".as_slice(), &names.join(&b','), b") "].concat();
        head.push(&list).push("VALUES ");
        let (mut definitions, mut readings) = (Vec::new(), Vec::new());
        for codec in &columns {
            let Column { name, nullable, auto_increment, .. } = &codec.column;
            let is_filled_later = *auto_increment
                || id == Some(&codec.column)
                || table.triggers != Program::default();
            definitions.push(codec.definition(name, *nullable || is_filled_later));
            readings.push(
                String::from_utf8_lossy(&codec.reading(quote::name(name).as_bytes())).into_owned(),
            );
        }
        Ok(Self {
            create: format!(
                "CREATE TEMPORARY TABLE {NAME} ({}, _shardgate_row SERIAL PRIMARY KEY) ENGINE=InnoDB ROW_FORMAT=DYNAMIC",
                definitions.join(", ")
            ),
            select: format!("SELECT {} FROM {NAME} ORDER BY _shardgate_row", readings.join(", ")),
            columns,
            head,
            tail: Outbound::default(),
            replaces: false,
            ignores: false,
            list,
        })
    }

    /// With the statement that loads the file into it.
    pub(super) fn for_load(
        text: &Text<'_>,
        setting: Setting<'_>,
    ) -> Result<(Self, Outbound<'static>), PlanError> {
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
        let stored = Stored::find(&object, setting.context)?
            .ok_or_else(|| unsupported("writing through a view on a sharded keyspace"))?;
        if text.is(rest, "PARTITION") {
            rest = text.step(rest + 1);
        }
        let is_set = |&at: &usize| text.is(at, "SET") && !text.follows(at, &["CHARACTER", "CHAR"]);
        let set = text.outermost(rest..text.len()).find(is_set).unwrap_or(text.len());
        let listed = text.outermost(rest..set).find_map(|at| text.inside(at));
        let mut columns = if listed.as_ref().is_none_or(|list| list.is_empty()) {
            visible(stored.table)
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
                let column = find(stored.table, &name.name)
                    .map_err(|error| PlanError::Stale(stored.model.name.clone(), error))?;
                columns.extend(Some(column).filter(|column| !columns.contains(column)));
            }
        }
        if columns.is_empty() {
            return Err(unsupported("LOAD DATA that sets no column on a sharded keyspace").into());
        }
        let (replaces, placeholders) =
            (text.follows(into, &["REPLACE"]), &setting.plan.scan.placeholders);
        let mut head = Splice::new(text, placeholders, &[]);
        // With LOCAL, MySQL skips duplicates unless it replaces them.
        head.push(if replaces { "REPLACE INTO " } else { "INSERT IGNORE INTO " })
            .copy(into + 2..rest);
        let id = stored.model.id_column(stored.name, stored.table);
        let staging = Self {
            replaces,
            ignores: !replaces,
            ..Self::new(text, head.finish(), (stored.table, id), &columns)?
        };
        let mut out = Splice::new(text, placeholders, setting.edits);
        out.copy(0..into + 2).push(format!(" {NAME} "));
        match listed {
            Some(list) => out.copy(rest..list.start).push(fields).copy(list.start..text.len()),
            None => out.copy(rest..set).push(" (").push(fields).push(") ").copy(set..text.len()),
        };
        Ok((staging, out.finish()))
    }
}

impl Builder<'_> {
    /// Writes the statement that fills the staging table.
    pub(super) fn staging(
        &self,
        insert: &Insert,
        out: &mut Splice<'_>,
    ) -> Result<Staging, ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let table = self.tables[0]
            .ok_or_else(|| unsupported("writing to a table that is in no keyspace"))?;
        if self.setting.plan.scan.effects.sets_insert_id
            && insert.rows.clone().any(|at| text.is(at, "LAST_INSERT_ID"))
        {
            return Err(unsupported("setting LAST_INSERT_ID in an INSERT that gathers rows"));
        } else if outline.tables.iter().any(|used| insert.tail.contains(&used.span.start)) {
            return Err(unsupported(
                "a subquery in ON DUPLICATE KEY UPDATE of an INSERT that gathers rows",
            ));
        }
        let of_source = |at: usize| {
            let Some(name) =
                expr::column(text, at..text.past_name(at)).filter(|_| !text.follows(at, &["."]))
            else {
                return false;
            };
            let is_own = name.table.as_ref().map_or(table.column(&name.name).is_some(), |alias| {
                outline.tables[0].is_called(alias)
            });
            let selected = |block| {
                self.scope
                    .items(block)
                    .iter()
                    .any(|item| item.name.as_ref().is_some_and(|own| same_name(own, &name.name)))
            };
            let stored =
                self.tables.iter().flatten().any(|other| other.column(&name.name).is_some());
            !is_own
                && !text.is(at + 1, "(")
                && (name.table.is_some() || stored || (0..outline.blocks.len()).any(selected))
        };
        if matches!(insert.source, Source::Query)
            && insert.on_duplicate.iter().flat_map(|set| set.value.clone()).any(of_source)
        {
            return Err(unsupported(
                "a column of the SELECT in ON DUPLICATE KEY UPDATE across shards; write VALUES(column)",
            ));
        }
        let named = |span: &crate::sql::text::Span| {
            find(
                table,
                &expr::column(text, span.clone()).map(|column| column.name).unwrap_or_default(),
            )
        };
        let columns = match &insert.columns {
            Some(list) => list.iter().map(named).collect::<Result<_, _>>()?,
            None => visible(table),
        };
        let (mut head, mut tail) = (self.splice(), self.splice());
        head.copy(insert.head.clone());
        tail.push(" ").copy(insert.tail.clone());
        let id = self.scope.stored[0]
            .as_ref()
            .and_then(|stored| stored.model.id_column(stored.name, table));
        let staging = Staging::new(text, head.finish(), (table, id), &columns)?;
        out.push(if insert.ignore { "INSERT IGNORE INTO " } else { "INSERT INTO " }).push(NAME);
        out.push(if matches!(insert.source, Source::Set(_)) {
            b" "
        } else {
            staging.list.as_slice()
        })
        .copy(insert.rows.clone());
        Ok(Staging {
            tail: tail.finish(),
            replaces: insert.replace,
            ignores: insert.ignore,
            ..staging
        })
    }
}
