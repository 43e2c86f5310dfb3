//! A write through a view of several tables, or of one with a subquery, becomes a write to those
//! tables: the view's joins, condition and columns take the place of its name and its columns'.

use super::local::is_reserved;
use crate::routing::schema::ViewText;
use crate::routing::scope::{Found, Scope};
use crate::sql::expr::{self, ColumnName, same_name};
use crate::sql::item::{Item, ends_operand};
use crate::sql::lexer::Dialect;
use crate::sql::outline::{Change, Insert, Outline, Source};
use crate::sql::splice::{Edit, Outbound, Splice};
use crate::sql::split::Lexed;
use crate::sql::text::{Span, Text};
use crate::wire::error::{ServerError, unsupported};

pub fn refusal() -> ServerError {
    unsupported(
        "this write through a view of several tables on a sharded keyspace: the view has a CHECK OPTION, \
         is joined, or is upserted or loaded; write to its table",
    )
}

/// Whether the statement changes rows of this view, and does not only join it.
pub fn is_written(scope: &Scope<'_>, table: usize, view: &ViewText) -> bool {
    let Change::Update(assignments) = &scope.outline.change else { return true };
    assignments.iter().any(|set| position(scope, table, view, &set.column).is_some())
}

/// The column of the view that a name can mean.
fn position(scope: &Scope<'_>, table: usize, view: &ViewText, name: &ColumnName) -> Option<usize> {
    let used = &scope.outline.tables[table];
    let position = view.described.iter().position(|column| same_name(&column.name, &name.name));
    position.filter(|_| name.table.as_ref().is_none_or(|alias| used.is_called(alias)))
}

/// Whether it has one table, not counting those of its subqueries.
fn has_one_table(outline: &Outline) -> bool {
    outline.tables.iter().filter(|used| used.block == 0).count() == 1
}

/// The parts of a view's query.
struct Query<'a> {
    text: &'a Text<'a>,
    outline: &'a Outline,
    items: Vec<Item>,
}

pub fn to_tables(
    scope: &Scope<'_>,
    table: usize,
    view: &ViewText,
    placeholders: &[usize],
) -> Result<Outbound<'static>, ServerError> {
    let lexed = Lexed::new(view.query.as_str(), Dialect::default()).map_err(|_| refusal())?;
    let text = &lexed.text();
    let outline = &Outline::of(text).map_err(|_| refusal())?;
    let block = outline.blocks.first().ok_or_else(refusal)?;
    let query = Query { text, outline, items: Item::list(text, block.list.clone()) };
    let is_checked = view.has_check_option && !matches!(scope.outline.change, Change::Delete(_));
    if is_checked
        || !has_one_table(scope.outline)
        || !outline.ctes.is_empty()
        || query.items.len() != view.described.len()
    {
        return Err(refusal());
    }
    let edits = match &scope.outline.change {
        Change::Insert(insert) => insert_edits(scope, insert, view, &query),
        Change::Delete(aliases) if !aliases.is_empty() => None,
        _ if !block.is_row_by_row(text) || block.distinct => None,
        _ => change_edits(scope, table, view, &query),
    };
    let edits = Edit::settle(edits.ok_or_else(refusal)?);
    let mut out = Splice::new(scope.text, placeholders, &edits);
    out.copy_from(0);
    Ok(out.finish())
}

/// MySQL inserts into the one table that all the listed columns are from.
fn insert_edits(
    scope: &Scope<'_>,
    insert: &Insert,
    view: &ViewText,
    query: &Query<'_>,
) -> Option<Vec<Edit>> {
    let positions = match &insert.columns {
        None => (0..query.items.len()).collect(),
        Some(names) => {
            let named =
                |span: &Span| position(scope, 0, view, &expr::column(scope.text, span.clone())?);
            names.iter().map(named).collect::<Option<Vec<_>>>()?
        }
    };
    let names_column = |(_, name): (Span, ColumnName)| position(scope, 0, view, &name).is_some();
    let values = match &insert.source {
        Source::Rows(values) | Source::Set(values) => values.as_slice(),
        Source::Query => &[],
    };
    if !insert.tail.is_empty()
        || values.iter().any(|value| scope.names(value.clone()).any(names_column))
    {
        return None;
    }
    let values = positions.iter().map(|&position| query.items[position].value.clone());
    let alias = expr::column(query.text, values.clone().next()?)?.table?;
    let is_of_table = |value: Span| {
        expr::column(query.text, value).is_some_and(|own| own.table.as_ref() == Some(&alias))
    };
    if !values.clone().all(is_of_table) {
        return None;
    }
    let table =
        query.outline.tables.iter().find(|used| used.block == 0 && used.is_called(&alias))?;
    let names: Vec<&[u8]> = values.map(|value| query.text.bytes(value.end - 1)).collect();
    let mut head = query.text.source(table.span.clone()).to_vec();
    let mut edits = Vec::new();
    match &insert.columns {
        Some(spans) => {
            edits.extend(spans.iter().zip(names).map(|(span, name)| Edit::new(span.clone(), name)))
        }
        None => head.extend([b" (".as_slice(), &names.join(&b','), b")"].concat()),
    }
    let end = if insert.columns.is_some() { insert.head.end } else { insert.rows.start };
    edits.push(Edit::new(scope.outline.tables[0].span.start..end, head));
    Some(edits)
}

fn change_edits(
    scope: &Scope<'_>,
    table: usize,
    view: &ViewText,
    query: &Query<'_>,
) -> Option<Vec<Edit>> {
    let (text, outline) = (scope.text, scope.outline);
    let (block, own) = (&outline.blocks[0], &query.outline.blocks[0]);
    let body = |clause: &Span| query.text.source(clause.start + 1..clause.end);
    let mut edits = vec![Edit::new(outline.sources.clone(), body(own.from.as_ref()?))];
    let assigned: Vec<usize> = match &outline.change {
        Change::Update(assignments) => assignments.iter().map(|set| set.value.start - 1).collect(),
        _ => Vec::new(),
    };
    for (span, name) in scope.names(outline.sources.end..text.len()) {
        let at = span.start;
        let Some(position) = position(scope, table, view, &name) else { continue };
        let starts_clause = text.follows(at, &["SET", "WHERE", "BY", "ON", "HAVING", "DISTINCT"]);
        if is_reserved(text, at)
            || (ends_operand(text, at - 1) && !starts_clause)
            || outline.starts_table(at)
        {
            continue;
        }
        let around =
            || (1..outline.blocks.len()).filter(|&block| outline.blocks[block].span.contains(&at));
        match around()
            .map(|block| scope.among(block, scope.all(), &name))
            .find(|own| !matches!(own, Found::Nowhere))
        {
            Some(Found::Column(_)) if !may_pass_over_own_tables(scope, at, &name) => continue,
            Some(_) => return None,
            None => {}
        }
        // In a subquery, a table of the same name would take the place of the view's.
        let hides = |used: &crate::sql::outline::TableUse| {
            around().any(|block| block == used.block)
                && query.outline.tables.iter().any(|own| own.is_called(&used.alias))
        };
        if outline.tables.iter().any(hides) {
            return None;
        }
        let value = query.text.source(query.items[position].value.clone());
        let is_bare = assigned.contains(&span.end) || text.are(at - 2, &["DEFAULT", "("]);
        let sql = if is_bare { value.into() } else { [b"(", value, b")"].concat() };
        edits.push(Edit::new(span, sql));
    }
    let later = [&block.order, &block.limit].into_iter().flatten().map(|clause| clause.start).min();
    let mut last = Vec::new();
    if let Some(filter) = &own.filter {
        last = [b"WHERE (", body(filter), b")"].concat();
        if let Some(clause) = &block.filter {
            let both = [&last, b" AND (".as_slice()].concat();
            edits.push(Edit::new(clause.start..clause.start + 1, both));
            last = b")".into();
        }
    }
    // The order of a view of one table holds unless the statement has its own.
    let is_ordered = has_one_table(query.outline) && block.order.is_none();
    if let Some(order) = own.order.clone().filter(|_| is_ordered) {
        last.extend([b" ", query.text.source(order)].concat());
    }
    let end = later.unwrap_or(text.len());
    edits.push(Edit::new(end..end, last));
    Some(edits)
}

/// Outside an aggregate, a HAVING sees only the columns that its query selects or groups by.
fn may_pass_over_own_tables(scope: &Scope<'_>, at: usize, name: &ColumnName) -> bool {
    let (text, block) = (scope.text, &scope.outline.blocks[scope.outline.block_of(at)]);
    let Some(having) = block.having.clone().filter(|having| having.contains(&at)) else {
        return false;
    };
    let is_around = |call: usize| expr::is_aggregate(text, call) && at < text.step(call + 1);
    let shown = [Some(block.list.clone()), block.group.clone()].into_iter().flatten();
    let mut shown = shown.flat_map(|span| scope.names(span));
    !(having.start..at).any(is_around) && !shown.any(|(_, own)| same_name(&own.name, &name.name))
}
