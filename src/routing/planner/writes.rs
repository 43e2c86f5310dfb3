//! Plans for inserts and for writes to reference tables.

use super::{GATHER, PlanError, Planner};
use crate::routing::colocate::Colocation;
use crate::routing::insert::{self, Destination, InsertPlan, RowKeys};
use crate::routing::model::Distribution;
use crate::routing::op::{Broadcast, Op};
use crate::routing::plan::InsertId;
use crate::routing::scope::Scope;
use crate::routing::stored::Stored;
use crate::sql::expr::{self, same_name};
use crate::sql::lexer::Kind;
use crate::sql::outline::{Assignment, Change, Insert, Source};
use crate::wire::error::{Code, ServerError, unsupported};

impl Planner<'_> {
    /// `None` unless the statement inserts rows, or writes a reference table.
    pub(super) fn write(
        &mut self,
        scope: &Scope<'_>,
        runs_once: bool,
    ) -> Result<Option<Op>, PlanError> {
        let written = scope.written();
        let insert = match &scope.outline.change {
            Change::Insert(insert) => Some(insert),
            _ => None,
        };
        let is_ours = self.named.iter().all(|object| self.is_ours(object));
        if is_ours && written.iter().any(|&table| scope.home(table).is_none()) {
            // It is a view of several tables, or no table at all.
            return Ok(Some(GATHER));
        }
        let targets: Vec<&Stored<'_>> =
            written.iter().filter_map(|&table| scope.stored[table].as_ref()).collect();
        if targets.iter().any(|stored| stored.is_reference()) {
            return self.broadcast(scope, insert, &targets, runs_once).map(Some);
        }
        let Some(insert) = insert else { return Ok(None) };
        let [stored] = targets.as_slice() else {
            self.plan.insert_id = InsertId::Ask;
            return Ok(None);
        };
        let spread = || scope.all().skip(1).filter(|&table| scope.is_spread(table));
        let in_tail = |table: usize| insert.tail.contains(&scope.outline.tables[table].span.start);
        let others: Vec<usize> = spread().collect();
        if matches!(insert.source, Source::Query)
            || !others.iter().copied().all(in_tail)
            || (!others.is_empty() && !Colocation::new(scope).leads(0, &others))
        {
            return Ok(Some(GATHER));
        }
        if stored.id_column().is_none() && stored.base.columns.iter().any(|own| own.auto_increment)
        {
            self.plan.insert_id = insert::native_insert_id(self.text, insert, Some(&stored.table));
        }
        let mut plan = self.insert(insert, stored)?;
        plan.runs_once = runs_once;
        Ok(Some(if plan.key_reads_row { GATHER } else { Op::Insert(Box::new(plan)) }))
    }

    fn insert(&self, insert: &Insert, stored: &Stored<'_>) -> Result<InsertPlan, PlanError> {
        let destination = match &stored.distribution {
            Some(Distribution::Keyed(key)) => Destination::Keyed(key.clone()),
            Some(Distribution::Pinned(id)) => Destination::At(id.clone()),
            _ => Destination::Everywhere,
        };
        self.check_upsert(insert, stored)?;
        let plan = self.insert_plan(insert, stored, destination);
        plan.map_err(|error| match error.is(Code::VALUE_COUNT) {
            true => PlanError::stale(self.model, &self.named[0].name, error),
            false => error.into(),
        })
    }

    fn insert_plan(
        &self,
        insert: &Insert,
        stored: &Stored<'_>,
        destination: Destination,
    ) -> Result<InsertPlan, ServerError> {
        let mut plan = InsertPlan::new(self.text, insert, stored, destination)?;
        if self.plan.crossing.any() {
            plan.keys = Some(RowKeys::new(self.text, insert, stored)?);
        }
        Ok(plan)
    }

    /// An INSERT that one shard gets whole. `None` if the gate has nothing to add to it.
    pub(super) fn insert_on_one_shard(
        &self,
        insert: &Insert,
        stored: &Stored<'_>,
    ) -> Result<Option<InsertPlan>, PlanError> {
        let destination = match stored.key() {
            _ if matches!(insert.source, Source::Query) => return Ok(None),
            // With one shard named, the gate still makes the ids and refuses rows of other shards.
            Some(key) => Destination::Keyed(key.clone()),
            // The VSchema asks for ids that MySQL would not make.
            None if stored.id_column().is_some_and(|id| !id.auto_increment) => {
                Destination::Everywhere
            }
            None => return Ok(None),
        };
        if self.plan.crossing.any() {
            self.check_upsert(insert, stored)?;
        }
        let plan = self.insert_plan(insert, stored, destination);
        plan.map(Some).map_err(|error| PlanError::stale(self.model, stored.name, error))
    }

    fn check_upsert(&self, insert: &Insert, stored: &Stored<'_>) -> Result<(), ServerError> {
        let text = self.text;
        // After `AS new (a, b)` a name need not mean the column that it spells.
        let renames_columns =
            text.is(insert.tail.start, "AS") && text.is(insert.tail.start + 2, "(");
        let mut renewed = Vec::new();
        for Assignment { column, value } in &insert.on_duplicate {
            let Some(column) = stored.table.column(&column.name) else { continue };
            // The key of the row that is there, or of the new row, belongs on this shard.
            let wrapped = text.is_any(value.start, &["VALUES", "LAST_INSERT_ID"]);
            let from = expr::column(text, value.start + usize::from(wrapped)..value.end);
            if !renames_columns
                && from.as_ref().and_then(|from| stored.table.column(&from.name)) == Some(column)
            {
                let alias = insert.row_alias(text);
                let is_new = text.is(value.start, "VALUES")
                    || from
                        .and_then(|from| from.table)
                        .zip(alias)
                        .is_some_and(|(own, alias)| same_name(&own, &alias));
                renewed.extend(stored.key_part(column).filter(|_| is_new));
                continue;
            } else if stored.is_in_key(column) {
                return Err(unsupported(format_args!(
                    "changing shard key `{}` in an upsert; use an UPDATE, which moves the row",
                    column.name
                )));
            } else if stored.is_id(column) {
                let name = &column.name;
                return Err(unsupported(format!(
                    "changing AUTO_INCREMENT column `{name}` in an upsert"
                )));
            }
        }
        // Parts of both keys would make a third, unless the two rows must agree in one side's parts.
        let Some(key) = stored.key() else { return Ok(()) };
        let may_differ = |is_renewed: bool| {
            let parts =
                key.columns().enumerate().filter(|(part, _)| renewed.contains(part) == is_renewed);
            parts.into_iter().any(|(_, column)| !stored.base.is_in_every_key(&column.name))
        };
        match may_differ(true) && may_differ(false) {
            true => Err(unsupported(format_args!(
                "changing a part of shard key `{}` in an upsert; use an UPDATE, which moves the row",
                key.name()
            ))),
            false => Ok(()),
        }
    }

    /// A write to a reference table must do the very same on every shard.
    fn broadcast(
        &self,
        scope: &Scope<'_>,
        insert: Option<&Insert>,
        targets: &[&Stored<'_>],
        runs_once: bool,
    ) -> Result<Op, PlanError> {
        if scope.all().any(|table| scope.is_spread(table)) {
            return Ok(GATHER);
        } else if let Some(what) = self.differs_by_shard(scope, insert, targets) {
            let what = format!(
                "{what} in a write to a reference table, whose copies would differ; work it out first, and write it as a value"
            );
            return Err(unsupported(what).into());
        } else if runs_once {
            return Ok(GATHER);
        }
        let has_children = |stored: &&Stored<'_>| self.model.has_spread_children(stored.name);
        let mut broadcast = Broadcast {
            insert: None,
            searches: scope.all().len() > 1 || insert.is_none(),
            ignores_by_copy: insert.is_none()
                && scope.outline.ignores(self.text)
                && targets.iter().any(has_children),
        };
        if let (Some(insert), [stored]) = (insert, targets)
            && (stored.id_column().is_some() || self.plan.crossing.any())
        {
            if matches!(insert.source, Source::Query) {
                return Ok(GATHER);
            }
            broadcast.insert = Some(Box::new(self.insert(insert, stored)?));
        }
        Ok(Op::Broadcast(broadcast))
    }

    fn differs_by_shard(
        &self,
        scope: &Scope<'_>,
        insert: Option<&Insert>,
        targets: &[&Stored<'_>],
    ) -> Option<&str> {
        let (text, effects) = (self.text, &self.plan.scan.effects);
        let has = |words: &[&str]| (0..text.len()).any(|at| text.are(at, words));
        let uses_random_default = |stored: &&Stored<'_>| {
            stored.base.columns.iter().filter(|column| column.random_default).any(|column| {
                has(&["=", "DEFAULT"])
                    || has(&[":=", "DEFAULT"])
                    || has(&["DEFAULT", "("])
                    || insert.is_some_and(|own| {
                        insert::uses_default(text, own, &stored.table, &column.name)
                    })
            })
        };
        let has_local_trigger = |stored: &&Stored<'_>| {
            stored.schema.reach(stored.base.triggers.clone()).effects.depends_on_server
        };
        if effects.random || effects.locks {
            Some("RAND, UUID, SYSDATE or a named lock")
        } else if !effects.assigns.is_empty() || effects.sets_insert_id {
            Some("assigning a variable or LAST_INSERT_ID")
        } else if text.tokens.iter().any(|token| token.kind == Kind::SystemVariable) {
            Some("a system variable")
        } else if targets.iter().any(uses_random_default) {
            Some("a default made by RAND or UUID")
        } else if targets.iter().any(has_local_trigger) {
            Some("a trigger that reads a value of its server")
        } else {
            let mut blocks = scope.outline.blocks.iter();
            let is_unordered = blocks.any(|own| own.limit.is_some() && own.order.is_none());
            (is_unordered || (has(&["LIMIT"]) && !has(&["ORDER"])))
                .then_some("LIMIT without ORDER BY")
        }
    }
}
