//! Reads what tables have beside their columns: keys, triggers and labels.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;

use super::columns;
use super::schema::{Reading, Scope};
use crate::routing::program::SourceKind;
use crate::routing::schema::{Column, KeyPart, Table};
use crate::sql::ddl::foreign::Rule;
use crate::sql::ddl::trigger::{self, Event};
use crate::sql::expr::same_name;
use crate::sql::key_expression::KeyExpression;
use crate::sql::split::Lexed;
use crate::sql::{labels, quote};

type Tables = BTreeMap<String, Table>;

impl Reading<'_> {
    /// Completes these tables, which are all that `scope` covers, and adds them to what is found.
    pub async fn read_tables(&mut self, scope: Scope<'_>, mut tables: Tables) -> Result<()> {
        self.read_foreign_keys(scope, &mut tables).await?;
        self.read_indexes(scope, &mut tables).await?;
        self.read_triggers(scope, &mut tables).await?;
        for (name, mut table) in tables {
            self.read_labels(scope, &name, &mut table).await?;
            self.found.add_table(&name, Arc::new(table));
        }
        Ok(())
    }

    /// The tables have their foreign keys already.
    async fn read_indexes(&mut self, scope: Scope<'_>, tables: &mut Tables) -> Result<()> {
        let sql = format!(
            "SELECT table_name, index_name, non_unique = 0, column_name, sub_part, expression \
             FROM information_schema.statistics WHERE table_schema = {} AND {} ORDER BY 1, 2, seq_in_index",
            quote::text(self.database),
            scope.on("table_name")
        );
        type Part = (String, String, bool, Option<String>, Option<usize>, Option<String>);
        let rows: Vec<Part> = self.admin.rows(sql).await?;
        for index in rows.chunk_by(|a, b| (&a.0, &a.1) == (&b.0, &b.1)) {
            let (table, name, is_unique, ..) = &index[0];
            let Some(table) = tables.get_mut(table) else { continue };
            let parts =
                Vec::from_iter(index.iter().map(|(.., column, prefix, expression)| KeyPart {
                    column: column.clone().unwrap_or_default(),
                    prefix: *prefix,
                    expression: expression.as_deref().and_then(KeyExpression::read),
                }));
            for key in table.foreign_keys.values_mut() {
                let Some((first, rest)) = parts.split_at_checked(key.columns.len()) else {
                    continue;
                };
                if key.child_columns().zip(first).all(|(own, part)| same_name(own, &part.column)) {
                    key.indexed_with.extend(rest.iter().map(|part| part.column.clone()));
                }
            }
            if *is_unique {
                table.unique_keys.entry(name.clone()).or_default().extend(parts);
            }
        }
        Ok(())
    }

    async fn read_foreign_keys(&mut self, scope: Scope<'_>, tables: &mut Tables) -> Result<()> {
        let database = quote::text(self.database);
        let named = scope.on("table_name");
        let sql = format!(
            "SELECT table_name, constraint_name, referenced_table_schema, referenced_table_name, column_name, referenced_column_name \
             FROM information_schema.key_column_usage \
             WHERE table_schema = {database} AND {named} AND referenced_table_name IS NOT NULL ORDER BY 1, 2, ordinal_position"
        );
        let parts: Vec<(String, String, String, String, String, String)> =
            self.admin.rows(sql).await?;
        // The rules of foreign keys are indexed by their parents, and not by their own tables.
        let mut parents = BTreeSet::new();
        for (table, name, parent_database, parent, ours, theirs) in parts {
            let Some(table) = tables.get_mut(&table) else { continue };
            parents.insert(match scope {
                Scope::All => "TRUE".to_owned(),
                Scope::Named(_) => format!(
                    "unique_constraint_catalog = 'def' AND unique_constraint_schema = {} AND referenced_table_name = {}",
                    quote::text(&parent_database),
                    quote::text(&parent)
                ),
            });
            let key = table.foreign_keys.entry(name).or_default();
            let is_ours = parent_database == self.database
                || (self.found.folds_case && same_name(&parent_database, self.database));
            key.parent = if is_ours { parent } else { format!("{parent_database}.{parent}") };
            key.columns.push((ours, theirs));
        }
        for parent in parents {
            let sql = format!(
                "SELECT table_name, constraint_name, delete_rule, update_rule FROM information_schema.referential_constraints \
                 WHERE constraint_schema = {database} AND {named} AND {parent}"
            );
            let rules: Vec<(String, String, String, String)> = self.admin.rows(sql).await?;
            for (table, name, on_delete, on_update) in rules {
                let key =
                    tables.get_mut(&table).and_then(|table| table.foreign_keys.get_mut(&name));
                if let Some(key) = key {
                    (key.on_delete, key.on_update) =
                        (Rule::named(&on_delete), Rule::named(&on_update));
                }
            }
        }
        Ok(())
    }

    async fn read_triggers(&mut self, scope: Scope<'_>, tables: &mut Tables) -> Result<()> {
        let sql = format!(
            "SELECT event_object_table, trigger_name, event_manipulation, action_statement, sql_mode, action_timing = 'BEFORE' \
             FROM information_schema.triggers WHERE trigger_schema = {} AND {} ORDER BY 2",
            quote::text(self.database),
            scope.on("event_object_table")
        );
        type Trigger = (String, String, String, Option<Vec<u8>>, String, bool);
        let triggers: Vec<Trigger> = self.admin.rows(sql).await?;
        for (name, trigger, event, body, sql_mode, is_before) in triggers {
            if let Some(table) = tables.get_mut(&name) {
                let known = self.known.tables.get(&name).map(|known| &known.triggers);
                let (program, own) = (
                    (&mut table.triggers, known),
                    (trigger.as_str(), SourceKind::Trigger(Event::named(&event))),
                );
                let source =
                    self.add_source(program, own, (body.clone(), &sql_mode), Vec::new()).await?;
                table.trigger_events.insert(Event::named(&event));
                let body = source.body.clone().map(String::into_bytes).or(body).unwrap_or_default();
                if is_before && let Ok(lexed) = Lexed::whole(body, source.dialect) {
                    let columns = trigger::assigned_columns(&lexed.text());
                    table.set_by_triggers.extend(columns.iter().map(|name| name.to_lowercase()));
                }
                self.found.trigger_names.entry(name).or_default().insert(trigger.to_lowercase());
            }
        }
        Ok(())
    }

    /// Reading labels opens the table, so that of a locked table is put off.
    async fn read_labels(&mut self, scope: Scope<'_>, name: &str, table: &mut Table) -> Result<()> {
        let lacks_labels = |table: &Table| table.columns.iter().any(|column| column.lacks_labels);
        if !lacks_labels(table) {
            return Ok(());
        }
        if !self.locked_tables().await?.contains(&name.to_lowercase()) {
            columns::read_labels(self.admin, self.database, name, table).await?;
        }
        if !lacks_labels(table) {
            return Ok(());
        }
        self.is_complete = false;
        // A table that is read by name has probably changed, so its old labels may be wrong.
        if let (Scope::All, Some(known)) = (scope, self.known.tables.get(name)) {
            for column in table.columns.iter_mut().filter(|column| column.lacks_labels) {
                keep_labels(column, known);
            }
        }
        Ok(())
    }
}

/// Gives a column the labels that were read before, if nothing shows that it has changed.
fn keep_labels(column: &mut Column, known: &Table) {
    let Some(old) = known.column(&column.name) else { return };
    let kept = Column { declared: old.declared.clone(), lacks_labels: false, ..column.clone() };
    if kept == *old && labels::count(&old.declared) == labels::count(&column.declared) {
        *column = kept;
    }
}
