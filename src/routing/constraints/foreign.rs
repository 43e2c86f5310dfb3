//! A keyspace's foreign keys as a graph: which of them span shards, and which writes the gate must
//! therefore carry out itself. Such a write runs with MySQL's checks off, and the gate enforces every
//! key that it meets, also one whose rows lie together.

use std::collections::BTreeSet;

use super::{Constraints, Effect, NamedTable};
use crate::routing::model::Distribution;
use crate::routing::program_writes::{self, Write};
use crate::routing::vschema::Layout;
use crate::sql::ddl::foreign::{ForeignKey, Rule};
use crate::sql::ddl::trigger::Event;
use crate::sql::expr::same_name;
use crate::sql::quote;
use crate::wire::error::{Code, ServerError, unsupported};

/// How much of a key's description MySQL puts into an error.
const MAX_DESCRIPTION: usize = 192;

/// A foreign key, with the table that has it.
#[derive(Debug, Clone, Copy)]
pub struct Link<'a> {
    pub name: &'a str,
    pub key: &'a ForeignKey,
    pub child: NamedTable<'a>,
}

impl<'a> NamedTable<'a> {
    /// The keys by which it refers to other tables.
    pub fn links(self) -> impl Iterator<Item = Link<'a>> + use<'a> {
        self.table.foreign_keys.iter().map(move |(name, key)| Link { name, key, child: self })
    }

    fn primary_columns(self) -> impl Iterator<Item = &'a str> + use<'a> {
        let primary = self.table.columns.iter().filter(|column| column.is_primary);
        primary.map(|column| column.name.as_str())
    }

    /// Whether its primary key starts with these columns.
    pub fn is_ordered_by<'n>(self, columns: impl Iterator<Item = &'n str>) -> bool {
        self.key_starts_with("PRIMARY", columns)
    }

    /// The same for any unique key.
    pub fn key_starts_with<'n>(
        self,
        key: &str,
        mut columns: impl Iterator<Item = &'n str>,
    ) -> bool {
        let mut parts = self.table.unique_keys.get(key).into_iter().flatten();
        columns.all(|name| {
            parts.next().is_some_and(|part| part.prefix.is_none() && same_name(&part.column, name))
        })
    }
}

impl<'a> Link<'a> {
    /// Whether an UPDATE of these columns of its parent may change what it refers to.
    fn is_followed(&self, parent: NamedTable<'_>, sets: &[&str]) -> bool {
        self.key.parent_columns().any(|name| parent.may_change(sets, name))
    }

    pub fn is(&self, other: &Link<'_>) -> bool {
        (self.child.name, self.name) == (other.child.name, other.name)
    }

    /// The columns whose change makes a row's parent be looked for.
    pub fn checked_columns(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.key.child_columns().chain(self.child.primary_columns())
    }
}

impl<'a> Constraints<'a> {
    /// The keys that refer to a table, in the order in which InnoDB follows them.
    pub fn children(&self, parent: NamedTable<'a>) -> Vec<Link<'a>> {
        let tables =
            self.schema.children(parent.name).map(|(name, table)| NamedTable { name, table });
        let links =
            tables.flat_map(NamedTable::links).filter(|link| link.key.parent == parent.name);
        let mut links = Vec::from_iter(links);
        links.sort_by_key(|link| (!parent.is_ordered_by(link.key.parent_columns()), link.name));
        links
    }

    /// The table, and those on the other side of its foreign keys.
    pub fn with_neighbours(&self, name: &str) -> BTreeSet<String> {
        let parents = self
            .table(name)
            .into_iter()
            .flat_map(|table| table.links())
            .filter_map(|link| self.table(&link.key.parent));
        let children = self.schema.children(name).map(|(child, _)| child);
        parents.map(|own| own.name).chain(children).chain([name]).map(String::from).collect()
    }

    /// Whether a row and its parent can lie on different shards.
    pub fn spans(&self, link: &Link<'_>) -> bool {
        let distribution =
            |own: NamedTable<'_>| self.model.unweighed_distribution(own.name, own.table).ok();
        let parent = self.table(&link.key.parent).and_then(distribution);
        match (distribution(link.child), parent) {
            (None, _) | (_, None | Some(Distribution::Reference)) => false,
            (Some(Distribution::Keyed(child)), Some(Distribution::Keyed(parent))) => {
                let is_joined = |part| {
                    link.key.columns.iter().any(|(ours, theirs)| {
                        child.position(ours) == Some(part) && parent.position(theirs) == Some(part)
                    })
                };
                !(child.colocated_with(&parent) && (0..child.parts.len()).all(is_joined))
            }
            (child, parent) => child != parent,
        }
    }

    /// The keys of a table that span shards.
    pub fn spanning(&self, name: &str) -> Vec<Link<'a>> {
        let links = self.table(name).into_iter().flat_map(NamedTable::links);
        links.filter(|link| self.spans(link)).collect()
    }

    /// Whether the key spans shards, and the gate enforces it.
    pub fn is_enforced(&self, link: &Link<'_>) -> bool {
        self.model.enforced.foreign.contains(link.child.name) && self.spans(link)
    }

    /// Whether a write may set off a cascade.
    pub fn cascades(&self, table: NamedTable<'a>, effect: &Effect) -> bool {
        let sets = effect.set_columns();
        self.children(table).iter().any(|link| {
            let (key, follows) = (link.key, |sets: &Vec<&str>| link.is_followed(table, sets));
            (effect.deletes && key.on_delete.changes_children())
                || (key.on_update.changes_children() && sets.as_ref().is_some_and(follows))
        })
    }

    /// Whether MySQL alone would get the foreign keys of this write wrong, or hide what they do.
    pub fn needs_gate(&self, table: NamedTable<'a>, effect: &Effect) -> bool {
        let is_logged =
            self.model.unlogged.as_ref().is_some_and(|others| !others.contains(table.name));
        self.crosses_shards(table, effect)
            || (self.model.spread && is_logged && self.cascades(table, effect))
    }

    fn crosses_shards(&self, table: NamedTable<'a>, effect: &Effect) -> bool {
        let seen = &mut BTreeSet::new();
        let sets = effect.set_columns();
        // Each copy of a reference table would skip the row only if it has children there.
        let is_held_apart = |sets: &Vec<&str>| {
            self.model.vschema.layout(table.name) == Some(Layout::Reference)
                && self.model.has_spread_children(table.name)
                && self.children(table).iter().any(|link| link.is_followed(table, sets))
        };
        self.model.spread
            && ((effect.ignores && sets.as_ref().is_some_and(is_held_apart))
                || (effect.inserts && table.links().any(|link| self.is_enforced(&link)))
                || (effect.deletes && self.deleting_needs_gate(table, seen))
                || sets.is_some_and(|sets| self.updating_needs_gate(table, &sets, seen)))
    }

    /// Whether the gate sees to the foreign keys of a write that it carries out for any reason.
    pub fn takes_foreign_keys(&self, table: NamedTable<'a>, effect: &Effect) -> bool {
        let has_keys = table.links().next().is_some() || !self.children(table).is_empty();
        let may_move = effect.set_columns().is_some_and(|sets| self.sets_shard_key(table, &sets));
        // A row that another shard has in its way may never need the parent that MySQL would miss.
        let may_give_way =
            effect.inserts && effect.sets.is_some() && !self.global_keys(table).is_empty();
        (has_keys && may_move)
            || (may_give_way && table.links().next().is_some())
            || self.needs_gate(table, effect)
    }

    /// The columns on either side of its foreign keys.
    pub fn tied_columns(&self, table: NamedTable<'a>) -> Vec<&'a str> {
        let ours = table.links().flat_map(|link| link.key.child_columns());
        ours.chain(self.children(table).into_iter().flat_map(|link| link.key.parent_columns()))
            .collect()
    }

    /// Whether any write to it may need the gate for its foreign keys.
    pub fn may_need_gate(&self, table: NamedTable<'a>) -> bool {
        Effect::each(table).iter().any(|effect| self.crosses_shards(table, effect))
    }

    /// The same, or for a cascade that the gate must log.
    pub fn may_need_gate_itself(&self, table: NamedTable<'a>) -> bool {
        Effect::each(table).iter().any(|effect| self.needs_gate(table, effect))
    }

    /// `seen` has the cascades that have been followed, by their tables and the columns that they set.
    fn deleting_needs_gate(
        &self,
        table: NamedTable<'a>,
        seen: &mut BTreeSet<Vec<&'a str>>,
    ) -> bool {
        self.children(table).iter().any(|link| match link.key.on_delete {
            _ if self.is_enforced(link) => true,
            Rule::Cascade => {
                seen.insert(vec![link.child.name]) && self.deleting_needs_gate(link.child, seen)
            }
            Rule::SetNull => self.cascade_needs_gate(
                link,
                Rule::SetNull,
                link.key.child_columns().collect(),
                seen,
            ),
            Rule::NoAction | Rule::Restrict => false,
        })
    }

    fn updating_needs_gate(
        &self,
        table: NamedTable<'a>,
        sets: &[&str],
        seen: &mut BTreeSet<Vec<&'a str>>,
    ) -> bool {
        let changes = |name: &str| table.may_change(sets, name);
        let looks_for_parent = |link: Link<'_>| {
            let indexed = link.key.indexed_with.iter().map(String::as_str);
            self.is_enforced(&link) && link.checked_columns().chain(indexed).any(changes)
        };
        table.links().any(looks_for_parent)
            || self.children(table).iter().any(|link| {
                let rule = link.key.on_update;
                let is_set =
                    |(_, theirs): &&(String, String)| rule == Rule::SetNull || changes(theirs);
                let columns = link.key.columns.iter().filter(is_set).map(|(ours, _)| ours.as_str());
                link.key.parent_columns().any(changes)
                    && (self.is_enforced(link)
                        || (rule.changes_children()
                            && self.cascade_needs_gate(link, rule, columns.collect(), seen)))
            })
    }

    fn cascade_needs_gate(
        &self,
        link: &Link<'a>,
        rule: Rule,
        sets: Vec<&'a str>,
        seen: &mut BTreeSet<Vec<&'a str>>,
    ) -> bool {
        // A parent that takes its children's shard key along, and stays, leaves them in place too.
        let stays = rule == Rule::Cascade
            && !self.model.vschema.key_columns(&link.key.parent).is_empty()
            && !self.spans(link);
        (self.sets_shard_key(link.child, &sets) && !stays)
            || self.changes_global_key(link.child, &sets)
            || (seen.insert([&[link.child.name], sets.as_slice()].concat())
                && self.updating_needs_gate(link.child, &sets, seen))
    }

    /// Whether such a change of several rows at once comes to the same as of one after another.
    /// Without `sets` they are deleted.
    pub fn is_order_free(&self, table: NamedTable<'a>, sets: Option<&[&str]>) -> bool {
        if let Some(sets) = sets {
            return !self.sets_shard_key(table, sets)
                && !self.changes_global_key(table, sets)
                && !self.children(table).iter().any(|link| link.is_followed(table, sets));
        }
        // It does unless a table is changed by one path, and reached by another.
        let (mut changed, mut checked) = (BTreeSet::from([table.name]), BTreeSet::new());
        let mut deleted = vec![table];
        while let Some(parent) = deleted.pop() {
            for Link { key, child, .. } in self.children(parent) {
                let is_free = match key.on_delete {
                    Rule::NoAction | Rule::Restrict => {
                        checked.insert(child.name);
                        true
                    }
                    Rule::Cascade => {
                        deleted.push(child);
                        changed.insert(child.name)
                    }
                    Rule::SetNull => {
                        changed.insert(child.name)
                            && self.is_order_free(child, Some(&Vec::from_iter(key.child_columns())))
                    }
                };
                if !is_free {
                    return false;
                }
            }
        }
        changed.is_disjoint(&checked)
    }

    /// The kinds of write that the gate makes to the child for this key's rules.
    pub fn gates_cascades(&self, link: &Link<'_>) -> Vec<Event> {
        let Some(parent) = self.table(&link.key.parent) else { return Vec::new() };
        let ForeignKey { on_delete, on_update, .. } = *link.key;
        let sets = Some(link.key.parent_columns().map(String::from).collect());
        let is_gates = |effect| self.is_enforced(link) || self.needs_gate(parent, &effect);
        let mut events = Vec::new();
        if on_delete.changes_children() && is_gates(Effect { deletes: true, ..Effect::default() }) {
            events.push(if on_delete == Rule::Cascade { Event::Delete } else { Event::Update });
        }
        if on_update.changes_children() && is_gates(Effect { sets, ..Effect::default() }) {
            events.push(Event::Update);
        }
        events
    }

    /// MySQL's cascades fire no trigger, and the gate's are statements, which would.
    pub fn check_cascade(&self, link: &Link<'_>, event: Event) -> Result<(), ServerError> {
        match link.child.table.trigger_events.contains(&event) {
            true => Err(cascade_fires_trigger(link)),
            false => Ok(()),
        }
    }

    /// A trigger runs under the settings of its statement, and so would write unchecked.
    pub fn check_triggers(
        &self,
        table: NamedTable<'a>,
        effect: &Effect,
    ) -> Result<(), ServerError> {
        let needs_checks = |write: &Write| {
            self.table(&write.table).is_some_and(|other| {
                let is_tied = |sets: Vec<&str>| {
                    self.tied_columns(other).iter().any(|name| other.may_change(&sets, name))
                };
                (write.effect.inserts && other.links().next().is_some())
                    || (write.effect.deletes && !self.children(other).is_empty())
                    || write.effect.set_columns().is_some_and(is_tied)
            })
        };
        match program_writes::reached(self.model, effect.fired(table))
            .into_iter()
            .find(needs_checks)
        {
            Some(Write { table: other, .. }) => Err(unsupported(format_args!(
                "a trigger of `{}` that may write a foreign key's rows in `{other}`, under a write whose keys the gate enforces; \
                 keep the tables of those keys whole, or let the application run the trigger's statements",
                table.name
            ))),
            None => Ok(()),
        }
    }

    /// The table's keys that hold less than they say, or whose cascades cannot run.
    pub(super) fn foreign_warnings(&self, name: &str) -> Vec<String> {
        let mut warnings = Vec::new();
        for link in self.spanning(name) {
            if !self.is_enforced(&link) {
                warnings.push(format!(
                    "foreign key `{}` of `{name}` is enforced only within each shard: a row is refused when its \
                     parent in `{}` lies on another shard",
                    link.name, link.key.parent
                ));
            }
        }
        for link in self.table(name).into_iter().flat_map(NamedTable::links) {
            let mut events = self.gates_cascades(&link).into_iter();
            let refusal = events.find_map(|event| self.check_cascade(&link, event).err());
            warnings
                .extend(refusal.map(|error| String::from_utf8_lossy(&error.message).into_owned()));
        }
        warnings
    }

    pub fn has_children(&self, link: &Link<'_>) -> ServerError {
        let key = self.describe(link);
        Code::HAS_CHILDREN.with(format!(
            "Cannot delete or update a parent row: a foreign key constraint fails ({key:.MAX_DESCRIPTION$})"
        ))
    }

    pub fn lacks_parent(&self, link: &Link<'_>) -> ServerError {
        let key = self.describe(link);
        Code::LACKS_PARENT.with(format!(
            "Cannot add or update a child row: a foreign key constraint fails ({key:.MAX_DESCRIPTION$})"
        ))
    }

    /// In InnoDB's words.
    fn describe(&self, Link { name, key, child }: &Link<'_>) -> String {
        let list = |names: &mut dyn Iterator<Item = &str>| {
            Vec::from_iter(names.map(quote::name)).join(", ")
        };
        let rule = |event, rule: Rule| {
            rule.words().map_or(String::new(), |words| format!(" ON {event} {words}"))
        };
        format!(
            "{}, CONSTRAINT {} FOREIGN KEY ({}) REFERENCES {} ({}){}{}",
            quote::table(&self.model.name, child.name),
            quote::name(name),
            list(&mut key.child_columns()),
            quote::name(&key.parent),
            list(&mut key.parent_columns()),
            rule("DELETE", key.on_delete),
            rule("UPDATE", key.on_update),
        )
    }
}

pub fn cascade_fires_trigger(link: &Link<'_>) -> ServerError {
    unsupported(format_args!(
        "a trigger of `{}` beside a cascade from `{}` across shards, which would fire it; \
         drop one of the two, or shard the tables by the columns of their keys",
        link.child.name, link.key.parent
    ))
}
