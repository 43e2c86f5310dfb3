//! UPDATE and DELETE: the statement runs on copies of rows that stay locked on their shards, and
//! marks those that it finds. The gate then changes each marked row there by its key.

use super::rename::{alias, copy_name};
use super::{Builder, ColumnCodec};
use crate::routing::model::Distribution;
use crate::routing::schema::{Column, Table};
use crate::sql::outline::Change;
use crate::sql::quote;
use crate::sql::quote::encoded;
use crate::sql::splice::{Outbound, Splice};
use crate::wire::cells::Cells;
use crate::wire::codec::Malformed;
use crate::wire::error::{ServerError, unsupported};

/// A column with its quoted name in the client's character set.
type Named = (ColumnCodec, Vec<u8>);

/// A table whose rows the statement changes.
#[derive(Debug)]
pub struct Target {
    pub(super) table: usize,
    /// The columns that find a row on its shard.
    identity: Vec<Named>,
    /// Empty for a DELETE.
    assigned: Vec<Named>,
    pub key: Option<String>,
    pub head: Outbound<'static>,
    /// Whether `IGNORE` may skip a row in one copy of a reference table and not in another.
    pub ignores_by_copy: bool,
}

/// One marked row.
#[derive(Debug, Default)]
pub struct Changed {
    /// What follows SET. Rows that agree in it can go in one statement.
    pub assignments: Vec<u8>,
    pub condition: Vec<u8>,
    pub changes_key: bool,
}

impl Target {
    pub fn is_updated(&self) -> bool {
        !self.assigned.is_empty()
    }

    pub(super) fn is_identified_by(&self, column: &Column) -> bool {
        self.identity.iter().any(|(codec, _)| codec.column.name == column.name)
    }

    fn mark(&self) -> String {
        format!("_shardgate_mark_{}", self.table)
    }

    /// The copy's column that has the value which an identifying column had before the statement.
    fn former(&self, position: usize) -> String {
        let name = &self.identity[position].0.column.name;
        match self.assigned.iter().any(|(codec, _)| codec.column.name == *name) {
            true => format!("_shardgate_former_{}_{position}", self.table),
            false => name.clone(),
        }
    }

    fn overwritten(&self) -> impl Iterator<Item = (&ColumnCodec, String)> {
        let all = self
            .identity
            .iter()
            .enumerate()
            .map(|(position, (codec, _))| (codec, self.former(position)));
        all.filter(|(codec, former)| codec.column.name != *former)
    }

    /// The columns that the copy has beyond the table's.
    pub(super) fn definitions(&self) -> Vec<String> {
        let formers = self.overwritten().map(|(codec, former)| codec.definition(&former, true));
        formers.chain([format!("{} BIGINT UNSIGNED", self.mark())]).collect()
    }

    /// What must run on the copy before the statement does.
    pub fn preparation(&self) -> Option<String> {
        let keep = |(codec, former): (&ColumnCodec, String)| {
            format!("{former} = {}", quote::name(&codec.column.name))
        };
        let sets: Vec<String> = self.overwritten().map(keep).collect();
        (!sets.is_empty())
            .then(|| format!("UPDATE {} SET {}", copy_name(self.table), sets.join(", ")))
    }

    /// Reads the marked rows in the order in which the statement found them.
    pub fn select(&self) -> Vec<u8> {
        let formers = self
            .identity
            .iter()
            .enumerate()
            .map(|(position, (codec, _))| (codec, self.former(position)));
        let columns = formers
            .chain(self.assigned.iter().map(|(codec, _)| (codec, codec.column.name.clone())));
        let list: Vec<Vec<u8>> =
            columns.map(|(codec, name)| codec.reading(quote::name(&name).as_bytes())).collect();
        let rest = format!(
            " FROM {} WHERE {mark} IS NOT NULL ORDER BY {mark}",
            copy_name(self.table),
            mark = self.mark()
        );
        [b"SELECT ".as_slice(), &list.join(&b','), rest.as_bytes()].concat()
    }

    /// `row` is one of [`Self::select`].
    pub fn changed(&self, row: &Cells) -> Result<Changed, Malformed> {
        let mut changed = Changed::default();
        for (position, (codec, name)) in self.identity.iter().enumerate() {
            let (value, out) = (row.get(position), &mut changed.condition);
            out.extend(
                [
                    if position == 0 { b"".as_slice() } else { b" AND " },
                    name,
                    if value.is_some() { b" = " } else { b" IS " },
                ]
                .concat(),
            );
            codec.put(value, false, out)?;
        }
        for (position, (codec, name)) in (self.identity.len()..).zip(&self.assigned) {
            let (value, out) = (row.get(position), &mut changed.assignments);
            out.extend(
                [if out.is_empty() { b"".as_slice() } else { b", " }, name, b" = "].concat(),
            );
            match self.identity.iter().position(|(_, own)| own == name) {
                Some(former) if row.get(former) == value => out.extend(name),
                _ => {
                    changed.changes_key |= self.key.as_ref() == Some(&codec.column.name);
                    codec.put(value, false, out)?
                }
            }
        }
        Ok(changed)
    }

    /// The statement for rows whose conditions are joined by OR.
    pub fn statement(&self, rows: &Changed) -> Outbound<'static> {
        let mut out = self.head.clone();
        out.push(&rows.assignments).push(" WHERE ").push(&rows.condition);
        out
    }
}

impl Builder<'_> {
    pub(super) fn targets(&self) -> Result<Vec<Target>, ServerError> {
        let (text, outline, mut targets) = (self.scope.text, self.scope.outline, Vec::new());
        for (table, used) in outline.tables.iter().enumerate().filter(|(_, used)| used.block == 0) {
            let (definition, mut assigned) = (self.tables[table], Vec::new());
            match &outline.change {
                Change::Delete(aliases)
                    if aliases.is_empty() || aliases.iter().any(|name| used.is_called(name)) => {}
                Change::Update(assignments) => {
                    let own = assignments.iter().filter(|set| {
                        set.column.table.as_ref().is_none_or(|alias| used.is_called(alias))
                    });
                    for column in own.filter_map(|set| definition?.column(&set.column.name)) {
                        assigned.extend(Some(column).filter(|column| !assigned.contains(column)));
                    }
                    let is_generated = |at| {
                        text.name(at)
                            .and_then(|name| definition?.column(&name))
                            .is_some_and(|column| column.generated)
                    };
                    if assigned.is_empty() {
                        continue;
                    } else if assignments
                        .iter()
                        .skip(1)
                        .flat_map(|set| set.value.clone())
                        .any(is_generated)
                    {
                        return Err(unsupported(
                            "reading a generated column after another is set, in an UPDATE that gathers rows",
                        ));
                    }
                }
                _ => continue,
            }
            let definition = definition.ok_or_else(|| {
                unsupported("writing through a view or a derived table on a sharded keyspace")
            })?;
            targets.push(self.target(table, definition, &assigned)?);
        }
        if targets.is_empty() && matches!(outline.change, Change::Update(_) | Change::Delete(_)) {
            return Err(unsupported(
                "writing through a view or a derived table on a sharded keyspace",
            ));
        }
        Ok(targets)
    }

    fn target(
        &self,
        table: usize,
        definition: &Table,
        assigned: &[&Column],
    ) -> Result<Target, ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let used = &outline.tables[table];
        let keys =
            std::iter::once("PRIMARY").chain(definition.unique_keys.keys().map(String::as_str));
        let mut identity = keys.into_iter().find_map(|key| definition.identifying(key)).ok_or_else(|| {
            unsupported(format_args!("this write to `{}` across shards, since it has no primary key to find rows by; add one", used.alias))
        })?;
        let key = self.scope.stored[table]
            .as_ref()
            .and_then(|stored| stored.key())
            .map(|key| &key.column);
        identity.extend(key.filter(|key| !identity.contains(key)));
        let named = |columns: &[&Column]| -> Result<Vec<Named>, ServerError> {
            columns
                .iter()
                .map(|column| Ok((ColumnCodec::new(column), encoded(text, &column.name)?)))
                .collect()
        };
        let (mut head, deletes) = (self.splice(), assigned.is_empty());
        head.push(if deletes { "DELETE " } else { "UPDATE " })
            .push(self.ignore())
            .push(if deletes { "FROM " } else { "" });
        head.copy(used.span.clone());
        let reference = (self.scope.stored[table].as_ref())
            .filter(|stored| stored.distribution == Some(Distribution::Reference));
        // Under READ COMMITTED, an UPDATE that scans would pass over a row whose insert has committed
        // on the first shard and not yet on this one. One that looks its key up waits for it.
        if reference.is_some() && !deletes && definition.unique_keys.contains_key("PRIMARY") {
            head.push(" FORCE INDEX (PRIMARY)");
        }
        head.push(if deletes { "" } else { " SET " });
        Ok(Target {
            table,
            identity: named(&identity)?,
            assigned: named(assigned)?,
            key: key.map(|key| key.name.clone()),
            head: head.finish(),
            ignores_by_copy: outline.ignores(text)
                && reference.is_some_and(|stored| stored.model.has_spread_children(stored.name)),
        })
    }

    fn ignore(&self) -> &'static str {
        if self.scope.outline.ignores(self.scope.text) { "IGNORE " } else { "" }
    }

    /// Writes the statement for the copies. A DELETE becomes an UPDATE that only marks.
    pub(super) fn marking(
        &self,
        targets: &[Target],
        out: &mut Splice<'_>,
    ) -> Result<(), ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let deletes = matches!(outline.change, Change::Delete(_));
        out.copy(0..outline.verb)
            .push(" UPDATE ")
            .push(self.ignore())
            .copy(outline.sources.clone())
            .push(" SET ");
        for (position, target) in targets.iter().enumerate() {
            // UUID_SHORT() counts up, and unlike a variable it earns no warning.
            out.push(if position == 0 { "" } else { ", " }).push(alias(
                text,
                outline,
                &outline.tables[target.table],
            )?);
            out.push(format!(".{} = UUID_SHORT()", target.mark()));
        }
        out.push(if deletes { " " } else { ", " })
            .copy(outline.sources.end + usize::from(!deletes)..text.len());
        Ok(())
    }
}
