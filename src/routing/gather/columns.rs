//! The columns and indexes of the copy for one use of a table.

use std::collections::BTreeMap;

use super::links::Link;
use super::rename::alias;
use super::scratch::{self, ROW_NUMBER, ScratchTable};
use super::target::Target;
use super::{Builder, ColumnCodec, Part, refusal};
use crate::routing::schema::{Column, ColumnType};
use crate::routing::scope::Scope;
use crate::routing::table::ColumnDefault;
use crate::sql::expr::{self, same_name};
use crate::sql::fulltext::{self, Usage};
use crate::sql::lexer::Kind;
use crate::sql::outline::Change;
use crate::sql::quote;
use crate::sql::template::{Replacement, Template};
use crate::sql::text::{Span, Text};
use crate::wire::error::{ServerError, unsupported};

const MAX_INDEXED_LENGTH: u64 = 255;
/// MySQL allows 64 indexes.
const MAX_INDEXES: usize = 30;

/// Where the statement has each name, in lower case, and with which qualifier.
pub struct Names {
    places: BTreeMap<String, Vec<(usize, Option<String>)>>,
    /// Whether it asks for some column's default.
    pub uses_defaults: bool,
}

/// A column of a copy whose values the shards work out.
#[derive(Debug, Clone)]
pub struct Computed {
    pub column: Column,
    pub sql: Template,
    /// For a sum, whose type only the shards know: the statement's blank for that type.
    pub blank: Option<usize>,
}

impl Computed {
    pub fn new(part: &Part<'_>, declared: &str, sql: Template) -> Self {
        let name = format!("_shardgate_value_{}", part.computed.len());
        let column = Column {
            name,
            declared: declared.into(),
            nullable: true,
            invisible: true,
            ..Column::default()
        };
        Self { column, sql, blank: None }
    }
}

/// Whether the token asks for a column's default. In `JSON_TABLE` and `JSON_VALUE` a literal follows it.
pub fn is_default(text: &Text<'_>, at: usize) -> bool {
    let value = text.past_any(at + 1, &["-", "+", "NULL", "TRUE", "FALSE"]);
    let has_literal = |at| text.kind(at).is_some_and(Kind::is_literal) || text.is(at, "ON");
    text.is(at, "DEFAULT")
        && (text.is(at + 1, "(") || text.follows(at, &["=", ":=", "(", ","]))
        && (!has_literal(value) || text.is(at + 2, "DUPLICATE"))
}

impl Names {
    pub fn of(scope: &Scope<'_>) -> Self {
        let (text, mut places) = (scope.text, BTreeMap::<_, Vec<_>>::new());
        for (span, name) in scope.names(0..text.len()) {
            places.entry(name.name.to_lowercase()).or_default().push((span.start, name.table));
        }
        Self { places, uses_defaults: (0..text.len()).any(|at| is_default(text, at)) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }
}

impl<'a> Builder<'a> {
    /// The columns of a table that the statement may mean outside the `skipped` tokens.
    pub(super) fn columns_named(&self, part: &Part<'a>, skipped: &[Span]) -> Vec<&'a Column> {
        let outline = self.scope.outline;
        let used = &outline.tables[part.table];
        let tail =
            if let Change::Insert(insert) = &outline.change { insert.tail.clone() } else { 0..0 };
        let may_mean_it = |(at, qualifier): &(usize, Option<String>)| {
            (outline.blocks[used.block].span.contains(at) || tail.contains(at))
                && qualifier.as_ref().is_none_or(|name| same_name(name, &used.alias))
                && !skipped.iter().any(|span| span.contains(at))
        };
        let is_starred = self.is_starred(part.table);
        let is_named = |column: &&Column| {
            let mut places =
                self.names.places.get(&column.name.to_lowercase()).into_iter().flatten();
            (is_starred && !column.invisible) || places.any(may_mean_it)
        };
        part.definition.columns.iter().filter(is_named).collect()
    }

    /// Whether the statement can use a column of the table without naming it.
    pub(super) fn is_starred(&self, table: usize) -> bool {
        let (text, used) = (self.scope.text, &self.scope.outline.tables[table]);
        let block = &self.scope.outline.blocks[used.block];
        let only_exists = text
            .are(block.span.start.wrapping_sub(2).min(text.len()), &["EXISTS", "("])
            && self.scope.is_row_by_row(used.block)
            && block.order.is_none();
        let covers = |value: &Span| {
            value.len() < 3
                || text.name(value.end - 3).is_none_or(|name| same_name(&name, &used.alias))
        };
        let mut stars = self.scope.items(used.block).iter().filter(|item| item.is_star(text));
        text.follows(used.span.start, &["TABLE"])
            || block.span.clone().any(|at| text.is(at, "NATURAL") && !text.is(at + 1, "LANGUAGE"))
            || (!only_exists && stars.any(|item| covers(&item.value)))
    }

    /// The table's own columns that its copy has.
    fn columns_copied(&self, part: &Part<'a>) -> Vec<&'a Column> {
        if let Some(grouping) = &part.grouping {
            return grouping.columns.clone();
        }
        let named = self.columns_named(part, &part.absorbed);
        let identity = part.definition.identity().unwrap_or_default();
        let stored = self.scope.stored[part.table].as_ref();
        let finds_row =
            |column| !part.lock.is_empty() && stored.is_some_and(|own| own.is_in_key(column));
        let is_wanted = |column: &&'a Column| {
            column.is_primary
                || named.contains(column)
                || identity.contains(column)
                || finds_row(column)
        };
        let mut columns: Vec<&Column> = part.definition.columns.iter().filter(is_wanted).collect();
        if columns.iter().all(|column| column.invisible) {
            columns.extend(part.definition.visible_columns().next());
        }
        columns
    }

    pub(super) fn copy_name(&self, part: &Part<'a>) -> String {
        let computed = part.computed.iter().map(|computed| &computed.column);
        scratch::name_for(&label(part.table), self.columns_copied(part).into_iter().chain(computed))
    }

    pub(super) fn copy(
        &self,
        part: &Part<'a>,
        links: &[Link<'_>],
        target: Option<&Target>,
    ) -> Result<ScratchTable, ServerError> {
        let mut columns: Vec<Column> = self.columns_copied(part).into_iter().cloned().collect();
        if target.is_some() || !part.computed.is_empty() {
            scratch::make_room(&mut columns);
        }
        for column in &mut columns {
            self.check_default(column)?;
        }
        let mut rest = target.map_or(Vec::new(), Target::definitions);
        rest.extend(self.indexes(part, &columns, links, target));
        if !rest.iter().any(|index| index.starts_with("PRIMARY")) && part.grouping.is_some() {
            rest.push(ROW_NUMBER.into());
        }
        columns.extend(part.computed.iter().map(|computed| computed.column.clone()));
        if let Some(first) = columns.first_mut().filter(|_| part.grouping.is_some()) {
            // A table needs a visible column, and no `*` can meet this one.
            first.invisible = false;
        }
        let codecs = columns.iter().map(ColumnCodec::new).collect();
        ScratchTable::new(self.scope.text, self.copy_name(part), codecs, rest)
    }

    /// Takes a column's default away unless the statement may ask for it, and refuses it if the gate
    /// does not know it.
    pub(super) fn check_default(&self, column: &mut Column) -> Result<(), ServerError> {
        let text = self.scope.text;
        let asks = |(at, _): &(usize, Option<String>)| {
            let end = text.past_name(*at);
            text.are(at.wrapping_sub(2).min(text.len()), &["DEFAULT", "("])
                || (text.is_any(end, &["=", ":="]) && text.is(end + 1, "DEFAULT"))
        };
        let mut places = self.names.places.get(&column.name.to_lowercase()).into_iter().flatten();
        if !self.names.uses_defaults {
            column.default = ColumnDefault::None;
        } else if column.default == ColumnDefault::Unknown && places.any(asks) {
            return Err(unknown_default(column));
        }
        Ok(())
    }

    /// Unique keys tell MySQL what depends on a grouped column; the others make joins fast.
    fn indexes(
        &self,
        part: &Part<'_>,
        columns: &[Column],
        links: &[Link<'_>],
        target: Option<&Target>,
    ) -> Vec<String> {
        let (mut indexes, mut first_columns) = (Vec::new(), Vec::new());
        for (key, parts) in &part.definition.unique_keys {
            let is_copied = |name| columns.iter().any(|column| same_name(&column.name, name));
            if parts.iter().all(|part| part.prefix.is_none() && is_copied(&part.column)) {
                let kind = match key.as_str() {
                    _ if self.setting.fallbacks.no_unique_keys
                        || target.is_some_and(|own| own.lacks_unique_keys) =>
                    {
                        "KEY"
                    }
                    "PRIMARY" => "PRIMARY KEY",
                    _ => "UNIQUE KEY",
                };
                let names: Vec<String> =
                    parts.iter().map(|part| quote::name(&part.column)).collect();
                let name = if key == "PRIMARY" { String::new() } else { quote::name(key) };
                indexes.push(format!("{kind} {name}({})", names.join(", ")));
                first_columns.extend(names.into_iter().take(1));
            }
        }
        let followers = links.iter().filter(|link| link.follower.table == part.table);
        for column in followers.map(|link| link.follower.column) {
            let name = quote::name(&column.name);
            let is_copied = columns.iter().any(|own| own.name == column.name);
            if is_short(column)
                && is_copied
                && !first_columns.contains(&name)
                && indexes.len() < MAX_INDEXES
            {
                indexes.push(format!("KEY ({name})"));
                first_columns.push(name);
            }
        }
        indexes
    }

    /// A copy has no full-text index, so the shards say for each row whether it matches.
    pub(super) fn carry_searches(
        &self,
        parts: &mut [Part<'_>],
        is_absorbed: impl Fn(usize) -> bool,
    ) -> Result<(), ServerError> {
        let (scope, text) = (self.scope, self.scope.text);
        for search in
            fulltext::searches(text).into_iter().filter(|own| !is_absorbed(own.span.start))
        {
            let block = scope.outline.block_of(search.span.start);
            let having = scope.outline.blocks[block].having.as_ref();
            if having.is_some_and(|having| having.contains(&search.span.start)) {
                return Err(unsupported(
                    "MATCH in the HAVING of a statement that gathers rows; put it in the WHERE",
                ));
            }
            let local = self.local_expression(block, search.span.clone());
            let local = local.filter(|local| local.owner.via == local.owner.table);
            let part = local
                .as_ref()
                .and_then(|local| parts.iter_mut().find(|part| part.table == local.owner.table));
            let (Some(part), Some(local)) = (part, local) else {
                return Err(unsupported(
                    "MATCH on the columns of a view or a derived table, or against a subquery, in a statement that \
                     gathers rows; search the table itself, as in `id IN (SELECT id FROM t WHERE MATCH …)`",
                ));
            };
            let (declared, before, after) = match search.usage {
                Usage::Match => ("tinyint", "SIGN(", ")"),
                Usage::Compared(_) | Usage::Rank => ("double", "", ""),
            };
            let mut sql = Template::from(before);
            sql.append(&local.sql).push(after);
            let computed = Computed::new(part, declared, sql);
            let mut value = Template::from("IFNULL(");
            value.push(alias(text, scope.outline, &scope.outline.tables[part.table])?);
            value.push(format!(".{}, 0)", computed.column.name));
            part.edits.push(Replacement::new(search.span, value));
            part.computed.push(computed);
        }
        Ok(())
    }

    /// The column of the target that a span names.
    pub(super) fn inserted_column(&self, span: Span) -> Option<&'a Column> {
        self.tables[0]?.column(&expr::column(self.scope.text, span)?.name)
    }
}

/// What VEXPLAIN calls the copy for an entry of the outline's tables.
pub fn label(table: usize) -> String {
    format!("_shardgate_{table}")
}

pub fn unknown_default(column: &Column) -> ServerError {
    refusal(format_args!("the default of `{}`, which MySQL does not print exactly,", column.name))
}

/// Whether its values are short, and equal only if they are the same: fit to index and to group by.
pub fn is_short(column: &Column) -> bool {
    match (&column.kind, column.type_name()) {
        (ColumnType::Text { chars: length, .. }, "char" | "varchar")
        | (ColumnType::Binary { bytes: length, .. }, "binary" | "varbinary") => {
            (1..=MAX_INDEXED_LENGTH).contains(length)
        }
        (kind, _) => {
            !matches!(kind, ColumnType::Text { .. } | ColumnType::Binary { .. } | ColumnType::Unfit)
        }
    }
}
