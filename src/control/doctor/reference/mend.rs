//! Makes one row of a copy equal to the first shard's. It never changes any other row: what a foreign
//! key or a trigger would pass on is left undone, and reported.

use anyhow::{Result, bail};

use super::compare::Difference;
use super::locks::{Primaries, Transactions};
use super::refusal;
use crate::backend::admin::error_code;
use crate::binlog::{Definition, Row, put_literal};
use crate::sql::expr::same_name;
use crate::sql::quote;
use crate::vstream::source::Source;
use crate::vstream::source::is_lock_conflict;
use crate::wire::error::Code;
use crate::workflow::WorkflowContext;

/// Why a row is left as it is.
#[derive(Debug, thiserror::Error)]
pub enum Blocker {
    #[error("rows of {child} refer to it")]
    Referenced { child: String },
    #[error("a table that the gate's account cannot see has a foreign key to this one")]
    HiddenChild,
    #[error("that would fire trigger `{0}`")]
    Trigger(String),
    #[error("MySQL refuses the change ({0})")]
    Refused(String),
    #[error("MySQL would store other values than the first shard has")]
    StoredOtherwise,
}

impl Blocker {
    /// `target` is the database name that selects the copy's shard.
    pub fn way_out(&self, target: &str) -> String {
        match self {
            Self::Referenced { child } => format!(
                "change or delete those rows of {child} after USE `{target}`, or give the first shard the row that they refer to; then run `shardgate doctor --fix` again"
            ),
            _ => format!("mend the row by hand after USE `{target}`"),
        }
    }
}

/// A foreign key that refers to the table.
struct ForeignKey {
    /// Quoted, with its database.
    child: String,
    /// Each of the child's columns, with the one that it refers to.
    columns: Vec<(String, String)>,
}

pub struct Mender<'a> {
    context: &'a WorkflowContext,
    definition: &'a Definition,
    /// Quoted, with its database.
    table: String,
    foreign_keys: Vec<ForeignKey>,
    has_hidden_child: bool,
    /// The event and the name of each of the table's triggers.
    triggers: Vec<[String; 2]>,
}

impl<'a> Mender<'a> {
    pub async fn new(primaries: &Primaries<'a>, definition: &'a Definition) -> Result<Self> {
        let context = primaries.context;
        let mut server = primaries.other.connect(context).await?;
        let database = quote::text(&definition.table.database);
        let name = quote::text(&definition.table.name);
        let parts: Vec<[String; 5]> = server
            .texts(format!(
                "SELECT table_schema, table_name, constraint_name, column_name, referenced_column_name \
                 FROM information_schema.key_column_usage \
                 WHERE referenced_table_schema = {database} AND referenced_table_name = {name} \
                 ORDER BY 1, 2, 3, ordinal_position"
            ))
            .await?;
        let mut foreign_keys = Vec::new();
        for parts in parts.chunk_by(|left, right| left[..3] == right[..3]) {
            let [database, child, ..] = &parts[0];
            let columns = parts.iter().map(|[.., own, parent]| (own.clone(), parent.clone()));
            foreign_keys.push(ForeignKey {
                child: quote::table(database, child),
                columns: columns.collect(),
            });
        }
        // InnoDB lists every foreign key, whatever tables the account may see. It names a table as
        // its file, where `-` is `@002d`.
        let file = format!("{}/{}", definition.table.database, definition.table.name)
            .replace('-', "@002d");
        let [all] = server
            .row(format!(
                "SELECT COUNT(*) FROM information_schema.innodb_foreign WHERE CAST(ref_name AS BINARY) = {}",
                quote::text(&file)
            ))
            .await?;
        let triggers = server
            .texts(format!(
                "SELECT event_manipulation, trigger_name FROM information_schema.triggers \
                 WHERE event_object_schema = {database} AND event_object_table = {name}"
            ))
            .await?;
        Ok(Self {
            context,
            definition,
            table: quote::table(&definition.table.database, &definition.table.name),
            has_hidden_child: all.parse::<usize>()? > foreign_keys.len(),
            foreign_keys,
            triggers,
        })
    }

    /// Commits the change to a row that both transactions have locked, unless something blocks it.
    pub async fn mend(
        &self,
        transactions: &mut Transactions<'_>,
        difference: &Difference,
    ) -> Result<Result<(), Blocker>> {
        let Self { definition, table, .. } = self;
        let server = &mut transactions.other;
        let at_key = definition.at_key(&definition.key.of(difference.row()))?;
        let (event, sql, expected) = match difference {
            Difference::Missing(right) => (
                "INSERT",
                format!("INSERT INTO {table} SET {}", self.assignments(right)?),
                Some(right),
            ),
            Difference::Changed { right, .. } => (
                "UPDATE",
                format!("UPDATE {table} SET {} WHERE {at_key}", self.assignments(right)?),
                Some(right),
            ),
            Difference::Extra(_) => ("DELETE", format!("DELETE FROM {table} WHERE {at_key}"), None),
        };
        if let Some([_, name]) = self.triggers.iter().find(|[fired_by, _]| fired_by == event) {
            return Ok(Err(Blocker::Trigger(name.clone())));
        }
        if let Some(blocker) = self.find_children(server, difference, &at_key).await? {
            return Ok(Err(blocker));
        }
        if let Err(error) = server.query(sql).await {
            let is_about_row = error_code(&error).is_some_and(|code| code != Code::READ_ONLY.0)
                && !is_lock_conflict(&error);
            return if is_about_row {
                Ok(Err(Blocker::Refused(error.to_string())))
            } else {
                Err(error)
            };
        }
        let select = format!("{} WHERE {at_key} FOR UPDATE", definition.select_all());
        if server.one_row(definition, &select).await?.as_ref() != expected {
            return Ok(Err(Blocker::StoredOtherwise));
        }
        // From here on a client's write queues behind this one, even if the first shard's lock is lost.
        transactions.confirm_locks().await?;
        self.context.term.check_term()?;
        if let Some(advice) = refusal(self.context) {
            bail!(advice);
        }
        transactions.other.query("COMMIT").await?;
        Ok(Ok(()))
    }

    /// Sets every stored column, so that no default and no ON UPDATE clause applies.
    fn assignments(&self, row: &Row) -> Result<String> {
        let Definition { table, generated, .. } = self.definition;
        let mut assignments = Vec::new();
        for ((column, cell), is_generated) in table.columns.iter().zip(row.cells()).zip(generated) {
            if !is_generated {
                let mut literal = Vec::new();
                put_literal(column, cell, &mut literal)?;
                assignments.push(format!(
                    "{} = {}",
                    quote::name(&column.name),
                    String::from_utf8(literal)?
                ));
            }
        }
        Ok(assignments.join(", "))
    }

    /// Looks for rows that refer to values which mending would take away, and keeps new ones out.
    async fn find_children(
        &self,
        server: &mut Source,
        difference: &Difference,
        at_key: &str,
    ) -> Result<Option<Blocker>> {
        if matches!(difference, Difference::Missing(_)) {
            return Ok(None);
        }
        if self.has_hidden_child {
            return Ok(Some(Blocker::HiddenChild));
        }
        for ForeignKey { child, columns } in &self.foreign_keys {
            if columns.iter().all(|(_, parent)| self.keeps_value(difference, parent)) {
                continue;
            }
            let (own, parents): (Vec<_>, Vec<_>) =
                columns.iter().map(|(own, parent)| (quote::name(own), quote::name(parent))).unzip();
            let mut sql = format!(
                "SELECT 1 FROM {child} WHERE ({}) = (SELECT {} FROM {} WHERE {at_key} FOR SHARE)",
                own.join(", "),
                parents.join(", "),
                self.table
            );
            if *child == self.table {
                sql += &format!(" AND NOT ({at_key})");
            }
            if !server.query(sql + " LIMIT 1 FOR SHARE").await?.rows.is_empty() {
                return Ok(Some(Blocker::Referenced { child: child.clone() }));
            }
        }
        Ok(None)
    }

    /// Whether the row has the same bytes in this column after it is mended.
    fn keeps_value(&self, difference: &Difference, name: &str) -> bool {
        let Difference::Changed { right, wrong } = difference else { return false };
        let index =
            self.definition.table.columns.iter().position(|column| same_name(&column.name, name));
        index.is_some_and(|index| right.cell(index) == wrong.cell(index))
    }
}
