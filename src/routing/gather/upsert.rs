//! `ON DUPLICATE KEY UPDATE` of a gathered INSERT. It runs on the shards, so what it takes from the
//! query's rows, or from other shards, is staged beside each row and goes back as a literal: an extra.

use super::local::is_reserved;
use super::scratch::{ROW_NUMBER, ScratchTable};
use super::{Builder, ColumnCodec, Oddities};
use crate::routing::schema::{Column, ColumnType, Table};
use crate::routing::scope::Found;
use crate::routing::table::ColumnDefault;
use crate::sql::expr::ColumnName;
use crate::sql::item::ends_operand;
use crate::sql::outline::{Insert, Source};
use crate::sql::template::{Replacement, Template};
use crate::sql::text::{Span, Text};
use crate::wire::error::{ServerError, unsupported};

const MAX_EXTRAS: usize = 500;

#[derive(Default)]
pub struct Upsert {
    extras: Vec<Span>,
    /// The tables of the subqueries that each row's shard evaluates.
    pub on_shards: Vec<usize>,
    /// The query's block, if the extras can join its select list.
    block: Option<usize>,
}

#[derive(Debug, Clone)]
pub struct Extras {
    /// Makes the table [`Self::PROBE`], with no rows and with their types.
    pub probe: Template,
    /// Gives the staged rows their extras, unless the statement does.
    pub fill: Option<Template>,
    usages: Vec<Usage>,
}

/// Where an extra stands.
#[derive(Debug, Clone)]
enum Usage {
    /// It is all that a column is set to.
    Whole { is_text: bool },
    /// In an expression with columns of these collations, which a literal's own would outrank.
    Operand(Vec<String>),
}

fn extra_name(number: usize) -> String {
    format!("_shardgate_extra_{number}")
}

impl Extras {
    pub const PROBE: &str = "_shardgate_probe";

    /// The staging table with the probe's columns, and those columns.
    pub fn added_to(
        &self,
        staging: &ScratchTable,
        probe: &Table,
    ) -> (ScratchTable, Vec<ColumnCodec>) {
        let loose =
            |own: &Column| Column { nullable: true, default: ColumnDefault::None, ..own.clone() };
        let is_extra = |column: &&Column| !column.invisible;
        let codecs: Vec<_> = probe
            .columns
            .iter()
            .filter(is_extra)
            .map(|own| ColumnCodec::new(&loose(own)))
            .collect();
        let table =
            staging.extended(codecs.iter().map(|codec| codec.definition(&codec.column.name)));
        (table, codecs)
    }

    /// Writes SQL for one value of the extra with this number.
    pub fn put(
        &self,
        number: usize,
        codec: &ColumnCodec,
        value: Option<&[u8]>,
        out: &mut Vec<u8>,
    ) -> Result<Oddities, ServerError> {
        let column = &codec.column;
        let written = match self.usages.get(number) {
            Some(Usage::Operand(others))
                if column
                    .collation
                    .as_ref()
                    .is_some_and(|own| others.iter().any(|it| it != own)) =>
            {
                None
            }
            // A label goes into a text as a text, and the other odd types into a number as numbers.
            Some(Usage::Whole { is_text }) => codec.put_typed(value, out).or_else(|| {
                let is_label = matches!(column.type_name(), "enum" | "set");
                (is_label == *is_text).then(|| codec.put(value, false, out).ok())?
            }),
            _ => codec.put_typed(value, out),
        };
        written.ok_or_else(|| {
            unsupported(format_args!(
                "a value of the SELECT in ON DUPLICATE KEY UPDATE across shards, where its type ({}) or its \
                 collation would act otherwise; write VALUES(column)",
                column.type_name()
            ))
        })
    }
}

impl Upsert {
    pub fn tail(&self, text: &Text<'_>, insert: &Insert) -> Template {
        let blank = |(number, span): (usize, &Span)| {
            let mut blank = Template::default();
            blank.blank(number);
            Replacement::new(span.clone(), blank)
        };
        let blanks: Vec<Replacement> = self.extras.iter().enumerate().map(blank).collect();
        let mut tail = Template::from(" ");
        tail.copy_edited(text, insert.tail.clone(), &blanks);
        tail
    }

    /// What follows the staged columns in the statement's column list.
    pub fn listed_extras(&self) -> String {
        let listed = (0..self.extras.len()).filter(|_| self.block.is_some());
        listed.map(|number| format!(", {}", extra_name(number))).collect()
    }
}

impl Builder<'_> {
    pub(super) fn upsert(&self, insert: &Insert) -> Result<Upsert, ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let source =
            outline.block_at(insert.rows.start).filter(|_| matches!(insert.source, Source::Query));
        let is_plain = |&block: &usize| {
            !outline.blocks[block].intricate && !outline.blocks[block].list.is_empty()
        };
        let mut upsert = Upsert { block: source.filter(is_plain), ..Upsert::default() };
        for value in insert.on_duplicate.iter().map(|set| &set.value) {
            let mut at = value.start;
            while at < value.end {
                let name = at..text.past_name(at);
                if text.are(at, &["VALUES", "("]) || text.are(at, &["DEFAULT", "("]) {
                    at = text.step(at + 1);
                    continue;
                } else if text.is(at, "(") && outline.block_at(at + 1).is_some() {
                    let span = at - usize::from(text.follows(at, &["EXISTS"]))..text.step(at);
                    if self.stage_subquery(insert, span.clone(), &mut upsert)? {
                        at = span.end;
                        continue;
                    }
                } else if source.is_some_and(|block| self.is_of_source(block, name.clone())) {
                    let block = upsert.block.ok_or_else(beyond_reach)?;
                    if outline.blocks[block].distinct && !self.is_selected(block, name.clone()) {
                        return Err(beyond_reach());
                    }
                    // Only a column can stand before these.
                    let path = if text.is_any(name.end, &["->", "->>"]) { 2 } else { 0 };
                    upsert.extras.push(name.start..name.end + path);
                }
                at = name.end;
            }
        }
        if upsert.extras.len() > MAX_EXTRAS {
            return Err(unsupported(
                "more than 500 columns of the SELECT in ON DUPLICATE KEY UPDATE",
            ));
        }
        Ok(upsert)
    }

    /// Whether the block's list has this column, so that adding it again leaves as many rows distinct.
    fn is_selected(&self, block: usize, name: Span) -> bool {
        let column = |span| self.scope.column(block, span).map(|own| (own.via, &own.column.name));
        let wanted = column(name);
        let mut items = self.scope.items(block).iter();
        items.any(|item| {
            item.is_star(self.scope.text)
                || (wanted.is_some() && column(item.value.clone()) == wanted)
        })
    }

    fn usage(&self, insert: &Insert, extra: &Span) -> Usage {
        let column = |name: &ColumnName| self.tables[0]?.column(&name.name);
        let Some(set) = insert.on_duplicate.iter().find(|set| set.value.contains(&extra.start))
        else {
            return Usage::Operand(Vec::new());
        };
        if set.value == *extra {
            let is_text = |own: &Column| {
                own.collation.is_some() || matches!(own.kind, ColumnType::Binary { .. })
            };
            return Usage::Whole { is_text: column(&set.column).is_some_and(is_text) };
        }
        let names = self.scope.names(set.value.clone()).filter(|(_, name)| self.is_of_target(name));
        Usage::Operand(names.filter_map(|(_, name)| column(&name)?.collation.clone()).collect())
    }

    /// Makes a subquery an extra and returns true, unless each row's shard can evaluate it.
    fn stage_subquery(
        &self,
        insert: &Insert,
        span: Span,
        upsert: &mut Upsert,
    ) -> Result<bool, ServerError> {
        let (scope, text) = (self.scope, self.scope.text);
        let tables: Vec<usize> = scope.outline.tables_in(span.clone()).collect();
        let named: Vec<usize> =
            tables.iter().copied().filter(|&table| self.tables[table].is_some()).collect();
        if named.iter().all(|table| upsert.on_shards.contains(table))
            || self.colocation.leads(0, &named)
        {
            upsert.on_shards.extend(named);
            return Ok(false);
        }
        let row_alias = insert.row_alias(text);
        let is_inserted = |(own, name): (Span, ColumnName)| {
            let is_of_alias = row_alias.is_some() && name.table == row_alias;
            self.is_unknown_inside(own.start, &name) && (is_of_alias || self.is_of_target(&name))
        };
        let has_values = span.clone().any(|at| text.are(at, &["VALUES", "("]));
        if has_values
            || scope.names(span.clone()).any(is_inserted)
            || text.follows(span.start, &["IN", "ANY", "SOME", "ALL"])
        {
            return Err(unsupported(
                "a subquery across shards in ON DUPLICATE KEY UPDATE that gives a list, or depends on the row that is written; \
                 tie it to that row's shard key, or put it in the SELECT",
            ));
        }
        upsert.extras.push(span);
        Ok(true)
    }

    /// Whether no subquery around the token has a table with this column.
    fn is_unknown_inside(&self, at: usize, name: &ColumnName) -> bool {
        let outline = self.scope.outline;
        let mut around =
            (1..outline.blocks.len()).filter(|&block| outline.blocks[block].span.contains(&at));
        around
            .all(|block| matches!(self.scope.among(block, self.scope.all(), name), Found::Nowhere))
    }

    fn is_of_target(&self, name: &ColumnName) -> bool {
        name.table.as_ref().is_none_or(|alias| self.scope.outline.tables[0].is_called(alias))
            && self.tables[0].is_some_and(|table| table.column(&name.name).is_some())
    }

    fn is_of_source(&self, source: usize, span: Span) -> bool {
        let (scope, text, at) = (self.scope, self.scope.text, span.start);
        let Some((_, name)) = scope.names(at..at + 1).next() else { return false };
        let is_word = is_reserved(text, at)
            || text.is(at, "DEFAULT")
            || scope.outline.starts_table(at)
            || text.string(span.end).is_some()
            || (ends_operand(text, at - 1) && !text.follows(at, &["WHERE", "ON", "BY", "HAVING"]));
        !is_word
            && !self.is_of_target(&name)
            && self.is_unknown_inside(at, &name)
            && !matches!(scope.among(source, scope.all(), &name), Found::Nowhere)
    }

    /// The INSERT's rows or query, as the staging table takes them.
    pub(super) fn rows_with_extras(
        &self,
        insert: &Insert,
        upsert: &Upsert,
        edits: &[Replacement],
    ) -> Template {
        let (text, mut out) = (self.scope.text, Template::default());
        let end =
            upsert.block.map_or(insert.rows.end, |block| self.scope.outline.blocks[block].list.end);
        out.copy_edited(text, insert.rows.start..end, edits);
        for (number, span) in upsert.extras.iter().enumerate().filter(|_| upsert.block.is_some()) {
            out.push(", ")
                .copy_edited(text, span.clone(), edits)
                .push(format!(" AS {}", extra_name(number)));
        }
        out.push(" ").copy_edited(text, end..insert.rows.end, edits);
        out
    }

    /// `staged` is the name of the staging table, and the number of columns that the INSERT lists.
    pub(super) fn extras(
        &self,
        insert: &Insert,
        upsert: &Upsert,
        (staged, width): (&str, usize),
        edits: &[Replacement],
    ) -> Option<Extras> {
        let text = self.scope.text;
        let names: Vec<String> = (0..upsert.extras.len()).map(extra_name).collect();
        let mut probe = Template::from(format!(
            "CREATE TEMPORARY TABLE {} ({ROW_NUMBER}) SELECT ",
            Extras::PROBE
        ));
        let mut fill = Template::from(format!("UPDATE {staged} SET "));
        if upsert.block.is_some() {
            let others = (0..width).map(|number| format!("c{number}"));
            probe
                .push(names.join(", "))
                .push(" FROM (")
                .append(&self.rows_with_extras(insert, upsert, edits));
            probe.push(format!(
                ") AS q ({})",
                others.chain(names.clone()).collect::<Vec<_>>().join(", ")
            ));
        } else {
            for (number, (span, name)) in upsert.extras.iter().zip(&names).enumerate() {
                let separator = if number == 0 { "" } else { ", " };
                probe
                    .push(separator)
                    .copy_edited(text, span.clone(), edits)
                    .push(format!(" AS {name}"));
                fill.push(format!("{separator}{name} = ")).copy_edited(text, span.clone(), edits);
            }
        }
        probe.push(" LIMIT 0");
        let usages = upsert.extras.iter().map(|extra| self.usage(insert, extra)).collect();
        (!names.is_empty()).then(|| Extras {
            probe,
            fill: upsert.block.is_none().then_some(fill),
            usages,
        })
    }
}

fn beyond_reach() -> ServerError {
    unsupported(
        "a column of this kind of query in ON DUPLICATE KEY UPDATE across shards; write VALUES(column)",
    )
}
