//! UPDATE and DELETE: the statement runs on copies of rows that stay locked on their shards, and
//! marks those that it finds. The gate then changes each marked row there by its key.

use std::sync::Arc;

use super::rename::alias;
use super::{Builder, ColumnCodec, Oddities, refusal};
use crate::routing::image::{Datum, Image};
use crate::routing::schema::{Column, Table};
use crate::routing::stored::Access;
use crate::routing::table::ColumnDefault;
use crate::sql::expr::ColumnName;
use crate::sql::outline::{Assignment, Change};
use crate::sql::quote::{self, encoded};
use crate::sql::splice::{Outbound, Splice};
use crate::sql::template::{Replacement, Template};
use crate::sql::text::Span;
use crate::wire::cells::Cells;
use crate::wire::codec::Malformed;
use crate::wire::error::{ServerError, unsupported};

/// A column with its quoted name in the client's character set.
type Named = (ColumnCodec, Vec<u8>);

/// A table whose rows the statement changes.
#[derive(Debug, Clone)]
pub struct Target {
    pub(super) table: usize,
    /// The columns that find a row on its shard.
    identity: Vec<Named>,
    /// Empty for a DELETE.
    assigned: Vec<Named>,
    /// The keyspace and the table that stores the rows, unless they must be written as the statement names them.
    pub stored: Option<(Arc<str>, String)>,
    head: Template,
    /// Whether `IGNORE` may skip a row in one copy of a reference table and not in another.
    pub ignores_by_copy: bool,
    /// Whether the outcome for one row depends on the rows before it.
    pub is_ordered: bool,
    /// Whether its copy has no unique key. A row that `IGNORE` skips on its shard has taken no value
    /// from the next.
    pub(super) lacks_unique_keys: bool,
    /// Whether the rows are written in the order of their keys, which such a copy does not keep.
    is_sorted_by_key: bool,
    /// Whether a row may rightly be gone or skipped when its turn comes.
    pub may_miss_rows: bool,
}

/// One marked row.
#[derive(Debug, Default)]
pub struct Changed {
    /// What follows SET. Rows that agree in it can go in one statement.
    pub assignments: Vec<u8>,
    pub condition: Vec<u8>,
    /// [`Target::assigned_values`], once they are asked for.
    pub set: Option<Image>,
    pub oddities: Oddities,
}

impl Target {
    pub fn is_updated(&self) -> bool {
        !self.assigned.is_empty()
    }

    pub fn is_for(&self, fetch: &super::Fetch) -> bool {
        fetch.label() == super::columns::label(self.table)
    }

    pub(super) fn size_bytes(&self) -> usize {
        let columns = self.identity.iter().chain(&self.assigned);
        self.head.size_bytes() + columns.map(|(codec, _)| codec.size_bytes()).sum::<usize>()
    }

    fn mark(&self) -> String {
        format!("_shardgate_mark_{}", self.table)
    }

    /// Each identifying column, and the copy's column that has its value from before the statement.
    fn formers(&self) -> impl Iterator<Item = (&ColumnCodec, String)> {
        self.identity.iter().enumerate().map(|(position, (codec, name))| {
            match self.assigned.iter().any(|(_, own)| own == name) {
                true => (codec, format!("_shardgate_former_{}_{position}", self.table)),
                false => (codec, codec.column.name.clone()),
            }
        })
    }

    fn overwritten(&self) -> impl Iterator<Item = (&ColumnCodec, String)> {
        self.formers().filter(|(codec, former)| codec.column.name != *former)
    }

    /// The columns that the copy has beyond the table's.
    pub(super) fn definitions(&self) -> Vec<String> {
        let formers = self.overwritten().map(|(codec, former)| codec.definition(&former));
        formers.chain([format!("{} BIGINT UNSIGNED", self.mark())]).collect()
    }

    /// What must run on its copy before the statement does.
    pub fn preparation(&self, copy: &str) -> Option<String> {
        let keep = |(codec, former): (&ColumnCodec, String)| {
            format!("{former} = {}", quote::name(&codec.column.name))
        };
        let sets: Vec<String> = self.overwritten().map(keep).collect();
        (!sets.is_empty()).then(|| format!("UPDATE {copy} SET {}", sets.join(", ")))
    }

    /// Reads the marked rows of its copy, in the order in which the statement found them.
    pub fn select(&self, copy: &str) -> Vec<u8> {
        let assigned = self.assigned.iter().map(|(codec, _)| (codec, codec.column.name.clone()));
        let mut sql = Template::default();
        for (position, (codec, name)) in self.formers().chain(assigned).enumerate() {
            sql.push(if position == 0 { "SELECT " } else { ", " });
            sql.append(&codec.reading(&quote::name(&name).into()));
        }
        let key =
            self.formers().filter(|_| self.is_sorted_by_key).map(|(_, name)| quote::name(&name));
        let order = Vec::from_iter(key.chain([self.mark()])).join(", ");
        sql.push(format!(" FROM {copy} WHERE {} IS NOT NULL ORDER BY {order}", self.mark()));
        sql.into_sql()
    }

    /// `row` is one of [`Self::select`].
    pub fn changed(&self, row: &Cells) -> Result<Changed, Malformed> {
        let mut changed = Changed::default();
        for (position, (codec, name)) in self.identity.iter().enumerate() {
            let (value, out) = (row.get(position), &mut changed.condition);
            out.extend_from_slice(if position == 0 { b"" } else { b" AND " });
            out.extend_from_slice(name);
            out.extend_from_slice(if value.is_some() { b" = " } else { b" IS " });
            changed.oddities.has_dates |= codec.put(value, false, out)?.has_dates;
        }
        for (position, (codec, name)) in (self.identity.len()..).zip(&self.assigned) {
            let (value, out) = (row.get(position), &mut changed.assignments);
            out.extend(
                [if out.is_empty() { b"".as_slice() } else { b", " }, name, b" = "].concat(),
            );
            match self.identity.iter().position(|(_, own)| own == name) {
                _ if codec.column.generated => out.extend(b"DEFAULT"),
                Some(former) if row.get(former) == value => out.extend(name),
                _ => changed.oddities.add(codec.put(value, false, out)?),
            }
        }
        Ok(changed)
    }

    /// What finds the row, by stored columns.
    pub fn identity(&self, row: &Cells) -> Result<Image, Malformed> {
        let value = |(position, (codec, _)): (usize, &Named)| {
            Ok((codec.column.stored_name().into(), Datum::stored(codec, row.get(position))?))
        };
        self.identity.iter().enumerate().map(value).collect()
    }

    /// What an UPDATE sets in the row, by stored columns. A key that stays as it is does not count.
    pub fn assigned_values(&self, row: &Cells) -> Result<Option<Image>, Malformed> {
        let mut set = Image::default();
        for (position, (codec, name)) in (self.identity.len()..).zip(&self.assigned) {
            let former = self.identity.iter().position(|(_, own)| own == name);
            if !codec.column.generated && former.is_none_or(|at| row.get(at) != row.get(position)) {
                set.add(codec.column.stored_name(), Datum::stored(codec, row.get(position))?);
            }
        }
        Ok(self.is_updated().then_some(set))
    }

    /// The statement for the rows that meet a condition.
    pub fn statement(
        &self,
        mut out: Splice<'_>,
        assignments: &[u8],
        condition: &[u8],
    ) -> Outbound<'static> {
        self.head.write(&mut out, &[]);
        out.push(assignments).push(" WHERE ").push(condition);
        out.finish()
    }
}

impl Builder<'_> {
    pub(super) fn targets(&self) -> Result<Vec<Target>, ServerError> {
        let outline = self.scope.outline;
        let assignments = match &outline.change {
            Change::Update(assignments) => assignments.as_slice(),
            Change::Delete(_) => &[],
            Change::None | Change::Insert(_) => return Ok(Vec::new()),
        };
        let mut targets = Vec::new();
        for table in self.scope.written() {
            let definition = self.tables[table].ok_or_else(super::view_write::refusal)?;
            let assigned = self.assigned(table, definition, assignments)?;
            // The scope does not know the columns of a temporary table.
            if assignments.is_empty() || !assigned.is_empty() {
                targets.push(self.target(table, definition, &assigned)?);
            }
        }
        let are_several = targets.len() > 1;
        for target in &mut targets {
            target.may_miss_rows |= are_several;
        }
        if targets.is_empty() { Err(super::view_write::refusal()) } else { Ok(targets) }
    }

    fn assigned<'t>(
        &self,
        table: usize,
        definition: &'t Table,
        assignments: &[Assignment],
    ) -> Result<Vec<&'t Column>, ServerError> {
        let used = &self.scope.outline.tables[table];
        let mut assigned = Vec::new();
        let own = assignments
            .iter()
            .filter(|set| set.column.table.as_ref().is_none_or(|alias| used.is_called(alias)));
        for column in own.filter_map(|set| definition.column(&set.column.name)) {
            check_labels(column)?;
            assigned.extend(Some(column).filter(|column| !assigned.contains(column)));
        }
        let mut later =
            assignments.iter().skip(1).flat_map(|set| self.scope.names(set.value.clone()));
        let is_generated = |(span, name): (Span, ColumnName)| {
            let block = self.scope.outline.block_of(span.start);
            let is_inner = block != 0 && self.scope.column(block, span).is_some();
            !is_inner
                && name.table.as_ref().is_none_or(|alias| used.is_called(alias))
                && definition.column(&name.name).is_some_and(|own| own.generated)
        };
        if !assigned.is_empty() && later.any(is_generated) {
            return Err(unsupported(
                "reading a generated column after another is set, in an UPDATE that gathers rows; write out its expression",
            ));
        }
        Ok(assigned)
    }

    fn target(
        &self,
        table: usize,
        definition: &Table,
        assigned: &[&Column],
    ) -> Result<Target, ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let (used, stored) = (&outline.tables[table], self.scope.stored[table].as_ref());
        let mut identity = definition.identity().ok_or_else(|| {
            unsupported(format_args!("this write to `{}` across shards, since it has no primary key to find rows by; add one", used.alias))
        })?;
        let is_in_key = |column: &&Column| stored.is_some_and(|stored| stored.is_in_key(column));
        let key: Vec<&Column> = definition.columns.iter().filter(is_in_key).collect();
        for column in &key {
            identity.extend(Some(*column).filter(|column| !identity.contains(column)));
        }
        let named = |columns: &[&Column]| -> Result<Vec<Named>, ServerError> {
            let named = |&column: &&Column| {
                let loose =
                    Column { nullable: true, default: ColumnDefault::None, ..column.clone() };
                Ok((ColumnCodec::new(&loose), encoded(text, &column.name)?))
            };
            columns.iter().map(named).collect()
        };
        let deletes = assigned.is_empty();
        let mut head = Template::from(if deletes { "DELETE " } else { "UPDATE " });
        head.push(self.ignore()).push(if deletes { "FROM " } else { "" }).copy(used.span.clone());
        let reference = stored.filter(|stored| stored.is_reference());
        // Under READ COMMITTED, an UPDATE that scans would pass over a row whose insert has committed
        // on the first shard and not yet on this one. One that looks its key up waits for it.
        let has_index = reference.is_some_and(|own| own.access == Access::Direct)
            && definition.unique_keys.contains_key("PRIMARY");
        head.push(if has_index && !deletes { " FORCE INDEX (PRIMARY)" } else { "" });
        head.push(if deletes { "" } else { " SET " });
        let ignores = outline.ignores(text);
        let refers_to_itself = stored.is_some_and(|stored| stored.refers_to_itself());
        let effects = &self.setting.plan.scan.effects;
        let triggers_assign = !definition.triggers.effects.assigns.is_empty() || effects.opaque;
        let sets = Vec::from_iter(assigned.iter().map(|column| column.stored_name()));
        let keys_need_order =
            stored.filter(|_| self.setting.plan.crossing.any()).is_some_and(|own| {
                let (keys, table) = own.constraints();
                ignores || !keys.is_order_free(table, (!deletes).then_some(&sets))
            });
        let lacks_unique_keys = keys_need_order && ignores && !deletes;
        Ok(Target {
            table,
            lacks_unique_keys,
            is_sorted_by_key: lacks_unique_keys && outline.blocks[0].order.is_none(),
            identity: named(&identity)?,
            assigned: named(assigned)?,
            stored: stored
                .filter(|own| own.access != Access::ThroughView { has_check_option: true })
                .filter(|own| own.key().is_none() || !key.is_empty())
                .map(|own| (own.model.name.clone(), own.name.into())),
            head,
            ignores_by_copy: ignores
                && reference.is_some_and(|own| own.model.has_spread_children(own.name)),
            is_ordered: keys_need_order
                || (outline.blocks[0].order.is_some()
                    && (refers_to_itself || triggers_assign || (ignores && !deletes))),
            may_miss_rows: ignores || refers_to_itself,
        })
    }

    fn ignore(&self) -> &'static str {
        if self.scope.outline.ignores(self.scope.text) { "IGNORE " } else { "" }
    }

    /// Writes the statement for the copies. A DELETE becomes an UPDATE that only marks.
    pub(super) fn marking(
        &self,
        targets: &[Target],
        edits: &[Replacement],
        out: &mut Template,
    ) -> Result<(), ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let deletes = matches!(outline.change, Change::Delete(_));
        out.copy_edited(text, 0..outline.verb, edits).push(" UPDATE ").push(self.ignore());
        out.copy_edited(text, outline.sources.clone(), edits).push(" SET ");
        for (position, target) in targets.iter().enumerate() {
            // UUID_SHORT() counts up, and unlike a variable it earns no warning.
            out.push(if position == 0 { "" } else { ", " });
            out.push(alias(text, outline, &outline.tables[target.table])?);
            out.push(format!(".{} = UUID_SHORT()", target.mark()));
        }
        let rest = outline.sources.end + usize::from(!deletes)..text.len();
        out.push(if deletes { " " } else { ", " }).copy_edited(text, rest, edits);
        Ok(())
    }
}

/// A copy that lacks a label would store a blank for it.
pub(super) fn check_labels(column: &Column) -> Result<(), ServerError> {
    match column.lacks_labels {
        true => Err(refusal(format_args!(
            "setting `{}`, whose labels MySQL prints with `?`,",
            column.name
        ))),
        false => Ok(()),
    }
}
