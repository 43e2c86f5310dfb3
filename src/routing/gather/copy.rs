//! The temporary copy for one use of a table: its columns, and the query that fetches its rows.

use std::collections::BTreeSet;

use super::links::{self, Link};
use super::rename::copy_name;
use super::target::Target;
use super::{Builder, ColumnCodec};
use crate::routing::schema::{Column, ColumnType, Table};
use crate::sql::control::Verb;
use crate::sql::expr::same_name;
use crate::sql::quote;
use crate::sql::quote::encoded;
use crate::sql::splice::Outbound;
use crate::sql::text::Span;
use crate::wire::error::ServerError;

/// The most join keys that one fetch is given, and their most bytes.
const MAX_KEYS: usize = 10_000;
const MAX_KEY_BYTES: usize = 1 << 20;
const MAX_INDEXED_LENGTH: u64 = 255;
/// MySQL allows 64 indexes.
const MAX_INDEXES: usize = 30;

/// The distinct values of a copy's column, as SQL, for as long as they are few.
#[derive(Debug, Clone, Default)]
pub struct Keys {
    values: BTreeSet<Vec<u8>>,
    bytes: usize,
    too_many: bool,
}

impl Keys {
    pub fn size_bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, sql: &[u8]) {
        if self.too_many || sql == b"NULL" || self.values.contains(sql) {
            return;
        }
        self.bytes += sql.len();
        self.values.insert(sql.into());
        if self.values.len() > MAX_KEYS || self.bytes > MAX_KEY_BYTES {
            *self = Self { too_many: true, ..Self::default() };
        }
    }
}

#[derive(Debug)]
struct Join {
    column: Vec<u8>,
    /// A copy that is filled earlier, and one of its columns.
    leader: (usize, usize),
    /// A subquery by which each shard can find the keys for itself.
    local: Option<Outbound<'static>>,
}

#[derive(Debug)]
pub struct Copy {
    pub name: String,
    pub database: String,
    pub table: String,
    pub columns: Vec<ColumnCodec>,
    pub create: String,
    /// The columns whose values later fetches want.
    pub leading: BTreeSet<usize>,
    select: Outbound<'static>,
    source: Outbound<'static>,
    filter: Option<Outbound<'static>>,
    joins: Vec<Join>,
    first_rows: Option<Outbound<'static>>,
    lock: String,
}

impl Copy {
    pub fn locks(&self) -> bool {
        !self.lock.is_empty()
    }

    /// The query for up to `limit` rows, or `None` if no row can play a part. `keys` gives those of
    /// a copy's column; where it does not, the query shows where they will stand.
    pub fn fetch<'k>(
        &self,
        limit: u64,
        keys: impl Fn((usize, usize)) -> Option<&'k Keys>,
    ) -> Option<Outbound<'static>> {
        let (mut out, mut word) = (self.select.clone(), " WHERE ");
        out.append(&self.source);
        if let Some(filter) = &self.filter {
            out.push(std::mem::replace(&mut word, " AND ")).append(filter);
        }
        for join in &self.joins {
            let mut among = Outbound::default();
            match (keys(join.leader), &join.local) {
                (None, _) => among.push("@join_keys"),
                (Some(Keys { too_many: true, .. }), Some(local)) if !self.locks() => {
                    among.append(local)
                }
                (Some(Keys { too_many: true, .. }), _) => continue,
                (Some(keys), _) if keys.values.is_empty() => return None,
                (Some(keys), _) => among
                    .push(keys.values.iter().map(Vec::as_slice).collect::<Vec<_>>().join(&b',')),
            };
            out.push(std::mem::replace(&mut word, " AND "))
                .push(&join.column)
                .push(" IN (")
                .append(&among)
                .push(")");
        }
        match &self.first_rows {
            Some(first_rows) => out.append(first_rows),
            None => out.push(format!(" LIMIT {limit}")),
        };
        out.push(&self.lock);
        Some(out)
    }
}

impl Builder<'_> {
    pub(super) fn copies(
        &self,
        copied: &[usize],
        links: &[Link<'_>],
        targets: &[Target],
    ) -> Result<Vec<Copy>, ServerError> {
        let (scope, text, filters) = (self.scope, self.scope.text, self.filters());
        let mut waiting = Vec::new();
        for (&table, definition) in
            copied.iter().filter_map(|table| Some((table, self.tables[*table]?)))
        {
            let target = targets.iter().find(|target| target.table == table);
            let mut copy = self.copy(table, definition, links, target)?;
            for implied in filters.iter().filter_map(|node| node.implied(table)) {
                match &mut copy.filter {
                    Some(filter) => drop(filter.push(" AND ").append(&implied)),
                    none => *none = Some(implied),
                }
            }
            copy.first_rows = self.first_rows(table, &filters);
            waiting.push((table, copy));
        }
        let usable = |link: &&Link<'_>| link.is_comparable() && !self.setting.fallbacks.no_filters;
        let (links, pinned) =
            (links.iter().filter(usable).collect::<Vec<_>>(), links::pinned(scope));
        let (mut order, mut copies) = (Vec::new(), Vec::<Copy>::new());
        let mut narrow = vec![false; self.tables.len()];
        // The table that is likely to give the fewest rows goes first, and lends its keys to others.
        while !waiting.is_empty() {
            let rank = |(table, copy): &(usize, Copy)| {
                let mut leaders = links
                    .iter()
                    .filter(|link| link.follower.table == *table)
                    .map(|link| link.leader.table);
                let mut equal = pinned.iter().filter(|found| found.table == *table);
                let is_key = |column| {
                    scope.stored[*table].as_ref().is_some_and(|stored| stored.is_key(column))
                };
                let signs = [
                    copy.first_rows.is_some() || equal.clone().any(|found| is_key(found.column)),
                    leaders.clone().any(|leader| narrow[leader]),
                    equal.next().is_some(),
                    copy.filter.is_some(),
                    leaders.all(|leader| order.contains(&leader)),
                ];
                signs.iter().position(|sign| *sign).unwrap_or(signs.len())
            };
            let (rank, next) = waiting.iter().map(rank).zip(0..).min().unwrap_or_default();
            let (table, mut copy) = waiting.remove(next);
            narrow[table] = rank < 4;
            for link in links.iter().filter(|link| link.follower.table == table) {
                let Some(position) = order.iter().position(|earlier| *earlier == link.leader.table)
                else {
                    continue;
                };
                let (leader, name) = (&mut copies[position], &link.leader.column.name);
                let Some(at) = leader.columns.iter().position(|codec| codec.column.name == *name)
                else {
                    continue;
                };
                let (column, mut local) = (encoded(text, &link.follower.column.name)?, None);
                if let Some(filter) = leader.filter.as_ref().filter(|_| link.is_local(scope)) {
                    let query = local
                        .insert(Outbound::default())
                        .push("SELECT ")
                        .push(encoded(text, name)?);
                    query.append(&leader.source).push(" WHERE ").append(filter);
                }
                if !copy
                    .joins
                    .iter()
                    .any(|join| join.leader == (position, at) && join.column == column)
                {
                    leader.leading.insert(at);
                    copy.joins.push(Join { column, leader: (position, at), local });
                }
            }
            order.push(table);
            copies.push(copy);
        }
        Ok(copies)
    }

    fn copy(
        &self,
        table: usize,
        definition: &Table,
        links: &[Link<'_>],
        target: Option<&Target>,
    ) -> Result<Copy, ServerError> {
        let (text, used, name) =
            (self.scope.text, &self.scope.outline.tables[table], copy_name(table));
        let (primary, starred) =
            (definition.identifying("PRIMARY").unwrap_or_default(), self.is_starred(table));
        let is_wanted = |column: &&Column| {
            (starred && !column.invisible)
                || self.names.contains(&column.name.to_lowercase())
                || primary.contains(column)
                || target.is_some_and(|target| target.is_identified_by(column))
        };
        let mut columns: Vec<ColumnCodec> =
            definition.columns.iter().filter(is_wanted).map(ColumnCodec::new).collect();
        if columns.iter().all(|codec| codec.column.invisible) {
            columns.extend(
                definition.columns.iter().find(|column| !column.invisible).map(ColumnCodec::new),
            );
        }
        let mut parts: Vec<String> = columns
            .iter()
            .map(|codec| codec.definition(&codec.column.name, codec.column.nullable))
            .collect();
        parts.extend(target.iter().flat_map(|target| target.definitions()));
        parts.extend(self.indexes(table, definition, &columns, links));
        let (mut select, mut source) = (Outbound::default(), self.splice());
        for (position, codec) in columns.iter().enumerate() {
            select
                .push(if position == 0 { "SELECT " } else { ", " })
                .push(codec.reading(&encoded(text, &codec.column.name)?));
        }
        source.push(" FROM ").copy(used.span.clone());
        let object = used.name.as_ref();
        Ok(Copy {
            create: format!(
                "CREATE TEMPORARY TABLE {name} ({}) ENGINE=InnoDB ROW_FORMAT=DYNAMIC",
                parts.join(", ")
            ),
            name,
            database: object
                .and_then(|object| object.database.as_deref())
                .or(self.setting.context.database)
                .unwrap_or_default()
                .into(),
            table: object.map(|object| object.name.clone()).unwrap_or_default(),
            columns,
            leading: BTreeSet::new(),
            select,
            source: source.finish(),
            filter: None,
            joins: Vec::new(),
            first_rows: None,
            lock: if target.is_some() { " FOR UPDATE".into() } else { self.lock(table) },
        })
    }

    /// Whether the statement can use a column of the table without naming it.
    fn is_starred(&self, table: usize) -> bool {
        let (text, used) = (self.scope.text, &self.scope.outline.tables[table]);
        let block = &self.scope.outline.blocks[used.block];
        let only_exists = text
            .are(block.span.start.wrapping_sub(2).min(text.len()), &["EXISTS", "("])
            && self.scope.is_row_by_row(used.block)
            && block.order.is_none();
        let covers = |value: &Span| {
            value.len() < 3
                || text
                    .name(value.end - 3)
                    .is_none_or(|name| name.eq_ignore_ascii_case(&used.alias))
        };
        text.follows(used.span.start, &["TABLE"])
            || self.names.contains("natural")
            || (!only_exists
                && self
                    .scope
                    .items(used.block)
                    .iter()
                    .any(|item| item.is_star(text) && covers(&item.value)))
    }

    /// Unique keys tell MySQL what depends on a grouped column; the others make joins fast.
    fn indexes(
        &self,
        table: usize,
        definition: &Table,
        columns: &[ColumnCodec],
        links: &[Link<'_>],
    ) -> Vec<String> {
        let (mut indexes, mut first_columns) = (Vec::new(), Vec::new());
        for (key, parts) in &definition.unique_keys {
            let is_copied = |name| columns.iter().any(|codec| same_name(&codec.column.name, name));
            if parts.iter().all(|part| !part.prefix_only && is_copied(&part.column)) {
                let kind = match key.as_str() {
                    _ if self.setting.fallbacks.no_unique_keys => "KEY",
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
        for column in links
            .iter()
            .filter(|link| link.follower.table == table)
            .map(|link| link.follower.column)
        {
            let fits = match (&column.kind, column.type_name()) {
                (ColumnType::Text { chars: length, .. }, "char" | "varchar")
                | (ColumnType::Binary { bytes: length, .. }, "binary" | "varbinary") => {
                    (1..=MAX_INDEXED_LENGTH).contains(length)
                }
                (kind, _) => !matches!(
                    kind,
                    ColumnType::Text { .. } | ColumnType::Binary { .. } | ColumnType::Unfit
                ),
            };
            let name = quote::name(&column.name);
            if fits && !first_columns.contains(&name) && indexes.len() < MAX_INDEXES {
                indexes.push(format!("KEY ({name})"));
                first_columns.push(name);
            }
        }
        indexes
    }

    /// The locking clause for a table: that of its block, or of a query that selects from that.
    fn lock(&self, mut table: usize) -> String {
        let (text, outline) = (self.scope.text, self.scope.outline);
        for _ in 0..crate::sql::MAX_DEPTH {
            let used = &outline.tables[table];
            let applies = |clause: &&Span| {
                !text.is(clause.start + 2, "OF")
                    || Span::clone(clause)
                        .any(|at| text.name(at).is_some_and(|name| used.is_called(&name)))
            };
            if let Some(clause) = outline.blocks[used.block].locks.iter().find(applies) {
                let strength = if text.is(clause.start + 1, "UPDATE") { "UPDATE" } else { "SHARE" };
                let patience = match text.keyword(clause.end - 1).as_str() {
                    "NOWAIT" => " NOWAIT",
                    "LOCKED" => " SKIP LOCKED",
                    _ => "",
                };
                return format!(" FOR {strength}{patience}");
            }
            match outline.tables.iter().position(|outer| outer.body == Some(used.block)) {
                Some(outer) => table = outer,
                None => break,
            }
        }
        let shares = self.setting.plan.verb == Verb::Write && self.setting.locks_sources;
        if shares { " FOR SHARE".into() } else { String::new() }
    }
}
