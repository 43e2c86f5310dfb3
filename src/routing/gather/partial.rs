//! Lets the shards boil a table's rows down before they are fetched: one row for each group that the
//! statement cannot tell apart, with its counts, sums and extremes.

use super::columns::{Computed, is_short};
use super::filter::Node;
use super::local::is_float;
use super::rename::alias;
use super::{Builder, Part};
use crate::routing::schema::{Column, ColumnType};
use crate::routing::scope::Scope;
use crate::sql::expr;
use crate::sql::lexer::Kind;
use crate::sql::template::{Replacement, Template};
use crate::sql::text::Span;

/// With more, a copy might pass MySQL's limits on columns and on the parts of a key.
const MAX_COLUMNS: usize = 16;
const MAX_AGGREGATES: usize = 100;

pub struct Grouping<'a> {
    /// The columns that the statement needs of each row.
    pub columns: Vec<&'a Column>,
}

/// What the shards work out for one of the statement's aggregates.
enum Partial<'a> {
    /// `None` counts rows.
    Count(Option<Template>),
    Sum(Template),
    Average(Template),
    /// MIN or MAX.
    Extreme(String, &'a Column, Template),
}

impl<'a> Builder<'a> {
    pub(super) fn group(&'a self, parts: &mut [Part<'a>], conditions: &[Node]) {
        let effects = &self.setting.plan.scan.effects;
        let counts_calls = effects.random || effects.sets_insert_id || !effects.assigns.is_empty();
        if self.setting.fallbacks.no_rewrites || counts_calls || self.names.has("_rowid") {
            return;
        }
        let (mut counted_blocks, mut blanks) = (Vec::new(), 0);
        for part in parts {
            let block = self.scope.outline.tables[part.table].block;
            let Some(partials) = self.partials(part) else { continue };
            let counts_rows = partials.iter().any(|(_, own)| matches!(own, Partial::Count(None)));
            let absorbed = self.own_terms(part.table, conditions, false);
            let calls = partials.iter().map(|(span, _)| span.clone());
            let columns =
                self.columns_named(part, &calls.chain(absorbed.clone()).collect::<Vec<_>>());
            // Two copies cannot both stand for the number of rows of one join.
            if (counts_rows && counted_blocks.contains(&block))
                || columns.len() > MAX_COLUMNS
                || !columns.iter().all(|column| is_short(column))
                || part.definition.is_unique_in(&columns)
            {
                continue;
            }
            let Ok(alias) =
                alias(self.scope.text, self.scope.outline, &self.scope.outline.tables[part.table])
            else {
                continue;
            };
            counted_blocks.extend(counts_rows.then_some(block));
            for (span, partial) in partials {
                let total = total(part, &alias, partial, &mut blanks);
                part.edits.push(Replacement::new(span, total));
            }
            if columns.is_empty() && part.computed.is_empty() {
                add(part, Computed::new(part, "bigint", "COUNT(*)".into()), &mut blanks);
            }
            part.absorbed = absorbed;
            part.grouping = Some(Grouping { columns });
        }
    }

    /// The aggregates of the table's block that its shards would take over. `None` if the block
    /// needs each of the table's rows.
    fn partials(&'a self, part: &Part<'a>) -> Option<Vec<(Span, Partial<'a>)>> {
        let (scope, text, outline) = (self.scope, self.scope.text, self.scope.outline);
        let index = outline.tables[part.table].block;
        let block = &outline.blocks[index];
        let is_reference = scope.stored[part.table].as_ref()?.is_reference();
        if is_reference
            || block.intricate
            || block.list.is_empty()
            || !(part.lock.is_empty() && part.computed.is_empty() && part.first_rows.is_none())
            || self.is_starred(part.table)
            || !self.may_narrow(part.table)
            || block.span.clone().any(|at| text.is_any(at, &["OVER", "ROLLUP", "CUBE"]))
        {
            return None;
        }
        let (mut partials, mut aggregates) = (Vec::new(), 0);
        for at in block.span.clone().filter(|&at| expr::is_aggregate(text, at)) {
            let own_block = outline.block_of(at);
            if own_block != 0 && scope.may_aggregate_outside(at) {
                return None;
            } else if own_block == index {
                aggregates += 1;
                let inner = text.inside(at + 1).filter(|_| aggregates <= MAX_AGGREGATES)?;
                let partial = self.partial(part.table, at, inner.clone())?;
                partials.extend(partial.map(|partial| (at..inner.end + 1, partial)));
            }
        }
        let is_only_tested = block.limit.is_none()
            && text.is(block.span.start.wrapping_sub(1), "(")
            && text.follows(block.span.start - 1, &["EXISTS", "IN", "ANY", "SOME"]);
        (aggregates > 0 || block.group.is_some() || block.distinct || is_only_tested)
            .then_some(partials)
    }

    /// The inner `None` is for an aggregate that repeated rows do not change, which stays as it is.
    fn partial(&'a self, table: usize, at: usize, inner: Span) -> Option<Option<Partial<'a>>> {
        let (scope, text) = (self.scope, self.scope.text);
        let used = &scope.outline.tables[table];
        let name = text.keyword(at);
        let argument = text.past(inner.start, &["ALL"])..inner.end;
        let column = scope.column(used.block, argument.clone()).filter(|found| found.via == table);
        let local = self.local_expression(used.block, argument.clone());
        // For a missing row an outer join gives NULL, which only a plain column passes on.
        let own =
            local.filter(|own| own.owner.via == table && (column.is_some() || !used.optional));
        let is_exact = || {
            let mut columns = scope
                .names(argument.clone())
                .filter_map(|(span, _)| scope.column(used.block, span));
            // A quotient carries more digits into a sum than a shard would show of it.
            !argument.clone().any(|at| text.is(at, "/"))
                && !columns.any(|found| is_float(found.column))
        };
        let is_row = argument.len() == 1
            && (text.is(argument.start, "*") || text.kind(argument.start) == Some(Kind::Integer));
        Some(match (name.as_str(), own) {
            ("COUNT" | "SUM" | "AVG" | "MIN" | "MAX", _) if text.is(inner.start, "DISTINCT") => {
                None
            }
            ("BIT_AND" | "BIT_OR", _) => None,
            ("MIN" | "MAX", own) => {
                let column =
                    column.map(|found| found.column).filter(|column| has_plain_order(column));
                own.zip(column).map(|(own, column)| Partial::Extreme(name, column, own.sql))
            }
            ("COUNT", _) if is_row => Some(Partial::Count(None)),
            ("COUNT", Some(own)) => Some(Partial::Count(Some(own.sql))),
            ("SUM", Some(own)) if is_exact() => Some(Partial::Sum(own.sql)),
            ("AVG", Some(own)) if is_exact() && !may_be_double(scope, used.block, at) => {
                Some(Partial::Average(own.sql))
            }
            _ => return None,
        })
    }
}

/// Whether a function or a double may take the average at this token, and so see more digits of it
/// than a quotient of decimals has.
fn may_be_double(scope: &Scope<'_>, block: usize, average: usize) -> bool {
    let (text, block) = (scope.text, &scope.outline.blocks[block]);
    let clauses = [Some(&block.list), block.having.as_ref(), block.order.as_ref()];
    let clause = clauses.into_iter().flatten().find(|clause| clause.contains(&average));
    let terms = text.list(clause.cloned().unwrap_or_default());
    let mut term = terms.into_iter().find(|term| term.contains(&average)).unwrap_or_default();
    term.any(|at| match text.kind(at) {
        Some(Kind::Integer | Kind::Symbol) => false,
        Some(Kind::Word | Kind::Name) if text.is(at + 1, "(") => {
            !expr::is_aggregate(text, at) && !text.is(at, "ROUND")
        }
        Some(Kind::Word | Kind::Name) => false,
        _ => true,
    })
}

/// Whether the least of some values is one of them, and can be stored as they are.
fn has_plain_order(column: &Column) -> bool {
    use ColumnType::{Date, DateTime, Decimal, Integer, Text};
    is_short(column)
        && matches!(
            column.kind,
            Integer { .. } | Decimal { .. } | Date | DateTime { .. } | Text { .. }
        )
}

fn call(name: &str, argument: &Template) -> Template {
    let mut sql = Template::from(format!("{name}("));
    sql.append(argument).push(")");
    sql
}

/// Adds a column unless the copy has one with that value, and returns its place.
fn add(part: &mut Part<'_>, mut computed: Computed, blanks: &mut usize) -> usize {
    part.computed.iter().position(|own| own.sql == computed.sql).unwrap_or_else(|| {
        if computed.column.declared == "decimal" {
            computed.blank = Some(std::mem::replace(blanks, *blanks + 1));
        }
        part.computed.push(computed);
        part.computed.len() - 1
    })
}

/// SQL that gives an aggregate's value from the shards' values, which it adds to the copy.
fn total(part: &mut Part<'_>, alias: &[u8], partial: Partial<'_>, blanks: &mut usize) -> Template {
    let mut column = |like: Option<&Column>, declared: &str, sql: Template| {
        let mut computed = Computed::new(part, declared, sql);
        if let Some(like) = like {
            computed.column.collation.clone_from(&like.collation);
        }
        let place = add(part, computed, blanks);
        let Computed { column, blank, .. } = &part.computed[place];
        (Template::from([alias, b".", column.name.as_bytes()].concat()), blank.unwrap_or(0))
    };
    let mut sql = Template::default();
    match partial {
        Partial::Count(argument) => {
            // A row that an outer join has made up counts once, unless a column of it is counted.
            let missing =
                if argument.is_some() { ", 0)), 0) AS SIGNED)" } else { ", 1)), 0) AS SIGNED)" };
            let (count, _) = column(None, "bigint", call("COUNT", &argument.unwrap_or("*".into())));
            sql.push("CAST(IFNULL(SUM(IFNULL(").append(&count).push(missing)
        }
        Partial::Sum(argument) => {
            let (sum, blank) = column(None, "decimal", call("SUM", &argument));
            sql.push("CAST(").append(&call("SUM", &sum)).push(" AS ").blank(blank).push(")")
        }
        Partial::Average(argument) => {
            let (sum, _) = column(None, "decimal", call("SUM", &argument));
            let (count, _) = column(None, "bigint", call("COUNT", &argument));
            sql.push("(")
                .append(&call("SUM", &sum))
                .push(" / ")
                .append(&call("SUM", &count))
                .push(")")
        }
        Partial::Extreme(name, like, argument) => {
            let (extreme, _) = column(Some(like), &like.declared, call(&name, &argument));
            sql.append(&call(&name, &extreme))
        }
    };
    sql
}
