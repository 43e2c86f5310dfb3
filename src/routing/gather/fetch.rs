//! The query that fetches the rows of one copy, narrowed by the join keys of the fetches before it.

use std::collections::{BTreeMap, BTreeSet};

use super::columns::label;
use super::links::Link;
use super::rename::alias;
use super::scratch::ScratchTable;
use super::target::Target;
use super::{Builder, ColumnCodec, Part};
use crate::routing::key::KeyColumn;
use crate::routing::op::{Keyed, Op, Reach};
use crate::routing::plan::Plan;
use crate::sql::control::Verb;
use crate::sql::effects::{Effects, Scan};
use crate::sql::quote::encoded;
use crate::sql::splice::{Outbound, Splice};
use crate::sql::template::Template;
use crate::wire::error::ServerError;

/// The most join keys that one fetch is given, and their most bytes.
const MAX_KEYS: usize = 10_000;
const MAX_KEY_BYTES: usize = 1 << 20;
/// Past so many combinations of several columns' keys, only one column's are offered to an index.
const MAX_COMBINATIONS: usize = 1000;

/// A fetch by its place in the order, and one of its columns.
pub type KeySource = (usize, usize);

/// The distinct values of a copy's column as the shards gave them, for as long as they are few.
#[derive(Debug, Clone, Default)]
pub struct Keys {
    /// Each with the condition's SQL for it, and whether that stands for the column as a number.
    values: BTreeMap<Vec<u8>, (Vec<u8>, bool)>,
    bytes: usize,
    too_many: bool,
}

impl Keys {
    pub fn size_bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, codec: &ColumnCodec, value: &[u8]) {
        if self.too_many || self.values.contains_key(value) {
            return;
        }
        let sql = codec.join_key(value);
        self.bytes += value.len() + sql.0.len();
        self.values.insert(value.into(), sql);
        if self.values.len() > MAX_KEYS || self.bytes > MAX_KEY_BYTES * 3 / 2 {
            *self = Self { too_many: true, ..Self::default() };
        }
    }

    /// `None` if there are too many to send.
    pub fn values(&self) -> Option<impl Iterator<Item = &[u8]>> {
        (!self.too_many).then(|| self.values.keys().map(Vec::as_slice))
    }

    pub fn is_empty(&self) -> bool {
        !self.too_many && self.values.is_empty()
    }

    /// Those whose place in [`Self::values`] passes the test.
    pub fn only(&self, is_wanted: impl Fn(usize) -> bool) -> Self {
        let wanted = self.values.iter().enumerate().filter(|(place, _)| is_wanted(*place));
        Self {
            values: wanted.map(|(_, (value, sql))| (value.clone(), sql.clone())).collect(),
            ..*self
        }
    }

    fn write_test(&self, column: &[u8], out: &mut Splice<'_>) {
        let mut word = "(";
        for (as_number, test) in [(false, " IN ("), (true, " + 0 IN (")] {
            let mut values = self.values.values().filter(|(_, own)| *own == as_number);
            let Some((first, _)) = values.next() else { continue };
            out.push(std::mem::replace(&mut word, " OR ")).push(column).push(test).push(first);
            for (sql, _) in values {
                out.push(",").push(sql);
            }
            out.push(")");
        }
        out.push(if self.values.is_empty() { "(FALSE)" } else { ")" });
    }
}

/// A column whose value must be among some keys.
#[derive(Debug, Clone)]
struct Join {
    column: Vec<u8>,
    leader: KeySource,
    /// How poorly an index finds rows by the column: 0 for a unique one.
    rank: u8,
}

/// A subquery by which each shard finds join keys for itself.
#[derive(Debug, Clone)]
struct SemiJoin {
    /// From the column to the subquery's filter.
    head: Template,
    has_filter: bool,
    joins: Vec<Join>,
    /// The same keys as a fetch brings them, which serve better while they are few.
    unless: Option<KeySource>,
}

#[derive(Debug, Clone)]
pub struct Fetch {
    pub copy: ScratchTable,
    /// The database and the table that the statement has named.
    pub origin: [String; 2],
    /// Its root leads to the shards that may have rows, before any join keys are known.
    pub plan: Plan,
    /// The shard key, if keys of an earlier fetch limit it.
    pub keyed_by: Option<(KeyColumn, KeySource)>,
    /// The columns whose values later fetches want.
    pub leading: BTreeSet<usize>,
    /// The columns that are sums, each with the statement's blank for its type.
    pub sums: Vec<(usize, usize)>,
    /// Whether the statement relies on the shards for more than rows.
    pub is_rewritten: bool,
    /// Whether a repeated row adds nothing.
    pub is_set: bool,
    table: usize,
    /// Up to its conditions.
    select: Template,
    filter: Option<Template>,
    joins: Vec<Join>,
    semi_joins: Vec<SemiJoin>,
    grouping: Vec<u8>,
    first_rows: Option<Template>,
    lock: String,
}

type KnownKeys<'k> = &'k dyn Fn(KeySource) -> Option<&'k Keys>;

/// Adds the conditions of the joins whose keys are few, or not yet known.
fn write_joins(joins: &[Join], keys: KnownKeys<'_>, word: &mut &str, out: &mut Splice<'_>) {
    let count = |join: &Join| keys(join.leader).map_or(0, |keys| keys.values.len());
    let is_sent = |join: &&Join| keys(join.leader).is_none_or(|keys| !keys.too_many);
    let sent = || joins.iter().filter(is_sent);
    // MySQL would work out a range for every combination of keys, and then scan the table after all.
    let are_many = sent().map(count).fold(1, usize::saturating_mul) > MAX_COMBINATIONS;
    let best = sent().min_by_key(|join| (join.rank, count(join)));
    for join in sent() {
        out.push(std::mem::replace(word, " AND "));
        match keys(join.leader) {
            Some(keys) => keys.write_test(&join.column, out),
            None => drop(out.push(&join.column).push(" IN (@join_keys)")),
        }
        if are_many && best.is_some_and(|best| !std::ptr::eq(best, join)) {
            out.push(" + 0");
        }
    }
}

impl Fetch {
    pub fn label(&self) -> String {
        label(self.table)
    }

    pub fn locks(&self) -> bool {
        !self.lock.is_empty()
    }

    pub fn has_filter(&self) -> bool {
        self.filter.is_some()
    }

    pub(super) fn may_ask_one_shard(&self) -> bool {
        let is_bounded = |keyed: &Keyed| !matches!(keyed.groups.as_slice(), [Reach::All]);
        self.keyed_by.is_some()
            || !matches!(&self.plan.root, Op::Keyed(keyed) if !is_bounded(keyed))
    }

    /// Whether the keys show that none of its rows can play a part.
    pub fn is_needless(&self, keys: KnownKeys<'_>) -> bool {
        self.joins.iter().any(|join| keys(join.leader).is_some_and(Keys::is_empty))
    }

    /// The query for up to `limit` rows. Where `keys` has none, it shows where they will stand.
    pub fn query(&self, mut out: Splice<'_>, limit: u64, keys: KnownKeys<'_>) -> Outbound<'static> {
        let mut word = " WHERE ";
        self.select.write(&mut out, &[]);
        if let Some(filter) = &self.filter {
            filter.write(out.push(std::mem::replace(&mut word, " AND ")), &[]);
        }
        write_joins(&self.joins, keys, &mut word, &mut out);
        let are_few = |source| keys(source).is_none_or(|keys| !keys.too_many);
        for semi_join in &self.semi_joins {
            let narrows =
                semi_join.has_filter || semi_join.joins.iter().any(|join| are_few(join.leader));
            if narrows && !semi_join.unless.is_some_and(are_few) {
                semi_join.head.write(out.push(std::mem::replace(&mut word, " AND ")), &[]);
                let mut inner = if semi_join.has_filter { " AND " } else { " WHERE " };
                write_joins(&semi_join.joins, keys, &mut inner, &mut out);
                out.push(")");
            }
        }
        out.push(&self.grouping);
        match &self.first_rows {
            Some(first_rows) => first_rows.write(&mut out, &[]),
            None => drop(out.push(format!(" LIMIT {limit}"))),
        }
        out.push(&self.lock);
        out.finish()
    }

    pub(super) fn size_bytes(&self) -> usize {
        let heads = self.semi_joins.iter().map(|semi_join| &semi_join.head);
        let templates = heads.chain([&self.select]).chain(&self.filter).chain(&self.first_rows);
        let joins =
            self.joins.len() + self.semi_joins.iter().map(|own| own.joins.len()).sum::<usize>();
        let variables = self.plan.scan.effects.variables.len() + self.plan.scan.placeholders.len();
        1024 + self.copy.size_bytes()
            + templates.map(Template::size_bytes).sum::<usize>()
            + 128 * (joins + variables)
    }
}

impl<'a> Builder<'a> {
    /// One for each of the parts, which are in their order.
    pub(super) fn fetches(
        &self,
        parts: &[Part<'a>],
        links: &[Link<'_>],
        targets: &[Target],
    ) -> Result<Vec<Fetch>, ServerError> {
        let mut fetches: Vec<Fetch> = Vec::new();
        for part in parts {
            let target = targets.iter().find(|target| target.table == part.table);
            let mut fetch = self.fetch(part, self.copy(part, links, target)?)?;
            fetch.joins = self.joins(part.table, links, &mut fetches)?;
            let key =
                self.scope.stored[part.table].as_ref().and_then(|stored| stored.key()?.only());
            for link in
                links.iter().filter(|link| link.follower.table == part.table && link.narrows)
            {
                let source = source_of(link, &fetches);
                if let (Some(key), Some(source), true) =
                    (key, source, self.scope.is_key(&link.follower))
                {
                    fetch.keyed_by.get_or_insert((key.clone(), source));
                }
                let Some(leader) = parts.iter().find(|own| own.table == link.leader.table) else {
                    continue;
                };
                // A locking read must not decide by rows that it does not lock.
                let is_small =
                    !matches!(self.colocation.reach(part.table), Reach::All) && source.is_none();
                if link.is_local(self.scope)
                    && part.lock.is_empty()
                    && leader.lock.is_empty()
                    && !is_small
                {
                    fetch.semi_joins.push(SemiJoin {
                        head: self.semi_join_head(link, leader)?,
                        has_filter: leader.filter.is_some(),
                        joins: self.joins(leader.table, links, &mut fetches)?,
                        unless: source,
                    });
                }
            }
            fetches.push(fetch);
        }
        Ok(fetches)
    }

    /// The joins by which the fetches so far narrow a table.
    fn joins(
        &self,
        table: usize,
        links: &[Link<'_>],
        fetches: &mut [Fetch],
    ) -> Result<Vec<Join>, ServerError> {
        let mut joins: Vec<Join> = Vec::new();
        for link in links.iter().filter(|link| link.follower.table == table && link.narrows) {
            let Some(leader) = source_of(link, fetches) else { continue };
            let column = encoded(self.scope.text, &link.follower.column.name)?;
            if !joins.iter().any(|join| join.leader == leader && join.column == column) {
                fetches[leader.0].leading.insert(leader.1);
                let follower = link.follower.column;
                let is_unique = self.tables[table].is_some_and(|own| own.is_unique_in(&[follower]));
                let signs = [is_unique, self.scope.is_key(&link.follower), follower.is_indexed];
                let rank = signs.iter().take_while(|holds| !**holds).count() as u8;
                joins.push(Join { column, leader, rank });
            }
        }
        Ok(joins)
    }

    fn semi_join_head(&self, link: &Link<'_>, leader: &Part<'_>) -> Result<Template, ServerError> {
        let text = self.scope.text;
        let mut head = Template::from(encoded(text, &link.follower.column.name)?);
        head.push(" IN (SELECT ").push(encoded(text, &link.leader.column.name)?);
        head.append(&self.source(leader)?);
        if let Some(filter) = &leader.filter {
            head.push(" WHERE ").append(filter);
        }
        Ok(head)
    }

    fn source(&self, part: &Part<'_>) -> Result<Template, ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let used = &outline.tables[part.table];
        let mut source = Template::from(" FROM ");
        source.copy(used.span.clone());
        if part.has_subquery {
            source.push(" AS ").push(alias(text, outline, used)?);
        }
        Ok(source)
    }

    fn fetch(&self, part: &Part<'_>, copy: ScratchTable) -> Result<Fetch, ServerError> {
        let text = self.scope.text;
        let own_columns = copy.columns.len() - part.computed.len();
        let (mut select, mut groups, mut sums) = (Template::default(), Vec::new(), Vec::new());
        for (position, codec) in copy.columns.iter().enumerate() {
            let computed = position.checked_sub(own_columns).map(|at| &part.computed[at]);
            let value = match computed {
                Some(computed) => computed.sql.clone(),
                None => Template::from(encoded(text, &codec.column.name)?),
            };
            select.push(if position == 0 { "SELECT " } else { ", " });
            match computed.and_then(|computed| computed.blank) {
                Some(blank) => {
                    sums.push((position, blank));
                    select.append(&value)
                }
                None => select.append(&codec.reading(&value)),
            };
            match computed {
                Some(_) => {}
                // Other values are grouped by their bytes, so that no spelling is lost.
                None if codec.is_number() => groups.push(encoded(text, &codec.column.name)?),
                None => groups.push((position + 1).to_string().into()),
            }
        }
        select.append(&self.source(part)?);
        let grouping = match &part.grouping {
            None => Vec::new(),
            // A shard that has no rows must give no group.
            Some(_) if groups.is_empty() => b" HAVING COUNT(*) > 0".into(),
            Some(_) => [b" GROUP BY ".as_slice(), &groups.join(&b',')].concat(),
        };
        let object = self.scope.outline.tables[part.table].name.as_ref();
        let database = object.and_then(|object| object.database_or(self.setting.context.database));
        let origin = [database, object.map(|object| object.name.as_str())]
            .map(|name| name.unwrap_or_default().to_owned());
        Ok(Fetch {
            copy,
            plan: self.fetch_plan(part, &origin[0]),
            origin,
            keyed_by: None,
            leading: BTreeSet::new(),
            sums,
            is_rewritten: part.grouping.is_some() || !part.absorbed.is_empty(),
            is_set: part.grouping.is_some() && part.computed.is_empty(),
            table: part.table,
            select,
            filter: part.filter.clone(),
            joins: Vec::new(),
            semi_joins: Vec::new(),
            grouping,
            first_rows: part.first_rows.clone(),
            lock: part.lock.clone(),
        })
    }

    fn fetch_plan(&self, part: &Part<'_>, keyspace: &str) -> Plan {
        let (whole, table) = (self.setting.plan, part.table);
        let effects = Effects {
            variables: whole.scan.effects.variables.clone(),
            reads_insert_id: whole.scan.effects.reads_insert_id,
            ..Effects::default()
        };
        let scan =
            Scan { effects, placeholders: whole.scan.placeholders.clone(), ..Scan::default() };
        let reach = match self.colocation.reach(table) {
            Reach::Values(..) if !self.may_narrow(table) => Reach::All,
            reach => reach,
        };
        let root = match self.scope.is_spread(table) {
            true => {
                let lookup = self.colocation.lookup(table).filter(|_| self.may_narrow(table));
                let lookup = lookup.and_then(|lookup| lookup.locking(&part.lock)).map(Box::new);
                Op::Keyed(Keyed { lookup, ..Keyed::new(vec![reach], Op::Scatter(None)) })
            }
            false => Op::Any,
        };
        let plan = Plan::new(Verb::Query, scan, whole.directives.clone());
        Plan { keyspace: Some(keyspace.into()), root, uses_tables: true, is_plain: true, ..plan }
    }

    /// The locking clause for the fetch of a table.
    pub(super) fn lock(&self, table: usize) -> String {
        let shares = self.setting.plan.verb == Verb::Write && self.setting.locks_sources;
        match self.scope.lock(table) {
            none if none.is_empty() && shares => " FOR SHARE".into(),
            own => own,
        }
    }
}

/// Where the keys of a link come from, if one of these fetches has its leader.
fn source_of(link: &Link<'_>, fetches: &[Fetch]) -> Option<KeySource> {
    let fetch = fetches.iter().position(|fetch| fetch.table == link.leader.table)?;
    let mut columns = fetches[fetch].copy.columns.iter();
    Some((fetch, columns.position(|codec| codec.column.name == link.leader.column.name)?))
}
