//! Plans a statement that no shard can run for its own rows. Each use of a table gets a temporary
//! copy on one tablet, and MySQL runs the statement there. A copy may hold rows that play no part,
//! but must never lack one that does.

mod copy;
mod expand;
mod filter;
mod json;
mod links;
mod rename;
mod staging;
mod target;
mod transport;

use std::collections::BTreeSet;

pub use self::copy::{Copy, Keys};
pub use self::expand::expand;
pub use self::staging::Staging;
pub use self::target::{Changed, Target};
pub use self::transport::ColumnCodec;
use super::plan::Plan;
use super::planner::{Context, PlanError};
use super::schema::Table;
use super::scope::Scope;
use crate::sql::control::Verb;
use crate::sql::outline::{Change, Outline};
use crate::sql::splice::{Edit, Outbound, Splice};
use crate::sql::text::{ObjectName, Text};
use crate::wire::error::{ServerError, unsupported};

const MAX_COPIES: usize = 256;

/// What a gather depends on besides its statement.
#[derive(Debug, Clone, Copy)]
pub struct Setting<'a> {
    pub context: Context<'a>,
    pub plan: &'a Plan,
    /// The session's facts.
    pub edits: &'a [Edit],
    /// The session's temporary tables that the statement names.
    pub temporary: &'a [(ObjectName, Table)],
    /// Whether a write locks the rows that it only reads, as it does above READ COMMITTED.
    pub locks_sources: bool,
    pub fallbacks: Fallbacks,
}

/// What an earlier try has shown not to hold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fallbacks {
    /// A shard did not understand a condition outside its statement.
    pub no_filters: bool,
    /// Two shards have the same value in a unique key.
    pub no_unique_keys: bool,
}

/// What becomes of the statement's work on the copies.
#[derive(Debug)]
pub enum Output {
    /// Its result is the client's.
    Reply,
    Insert(Staging),
    Change(Vec<Target>),
}

#[derive(Debug)]
pub struct Gather {
    /// In the order in which they are filled.
    pub copies: Vec<Copy>,
    pub statement: Outbound<'static>,
    pub output: Output,
}

struct Builder<'a> {
    scope: &'a Scope<'a>,
    setting: Setting<'a>,
    /// For each of [`Outline::tables`], the table that is copied for it or written.
    tables: Vec<Option<&'a Table>>,
    /// Every name in the statement, in lower case.
    names: BTreeSet<String>,
}

impl Gather {
    pub fn plan(
        text: &Text<'_>,
        outline: &Outline,
        setting: Setting<'_>,
    ) -> Result<Self, PlanError> {
        if setting.plan.verb == Verb::Load {
            let (staging, statement) = Staging::for_load(text, setting)?;
            return Ok(Self { copies: Vec::new(), statement, output: Output::Insert(staging) });
        }
        check(text, outline, setting.plan)?;
        let scope = Scope::new(text, outline, setting.context)?;
        let tables = outline.tables.iter().zip(&scope.stored).map(|(used, stored)| match stored {
            Some(stored) => Some(stored.table),
            None => setting.temporary_table(used.name.as_ref()?),
        });
        let names = (0..text.len()).filter_map(|at| text.name(at)).map(|name| name.to_lowercase());
        Ok(Builder { scope: &scope, setting, tables: tables.collect(), names: names.collect() }
            .build()?)
    }
}

impl<'a> Setting<'a> {
    fn temporary_table(&self, name: &ObjectName) -> Option<&'a Table> {
        self.temporary.iter().find(|(known, _)| known == name).map(|(_, table)| table)
    }
}

/// Refuses what would act otherwise on a copy than on its table.
fn check(text: &Text<'_>, outline: &Outline, plan: &Plan) -> Result<(), ServerError> {
    let refuse = |what: &str| {
        Err(unsupported(format_args!(
            "{what} in a statement that gathers rows from several shards; limit it to one shard key"
        )))
    };
    let effects = &plan.scan.effects;
    let upsert = match &outline.change {
        Change::Insert(insert) => insert.tail.start,
        _ => text.len(),
    };
    let is_default =
        |at| text.is(at, "DEFAULT") && (plan.verb == Verb::Write || text.is(at + 1, "("));
    if outline.tables.len() > MAX_COPIES {
        refuse("more than 256 uses of tables")
    } else if plan.verb == Verb::Call {
        refuse("CALL")
    } else if effects.locks || effects.opaque {
        refuse("a named lock, or a routine that keeps state,")
    } else if plan.verb != Verb::Write && !plan.reads_only {
        refuse("a function that writes")
    } else if (0..text.len()).any(|at| text.are(at, &[")", "AGAINST"])) {
        refuse("MATCH … AGAINST")
    } else if (0..upsert).any(is_default) {
        refuse("a column's DEFAULT")
    } else {
        Ok(())
    }
}

impl Builder<'_> {
    fn splice(&self) -> Splice<'_> {
        Splice::new(self.scope.text, &self.setting.plan.scan.placeholders, &[])
    }

    fn build(&self) -> Result<Gather, ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let inserts = matches!(outline.change, Change::Insert(_));
        let copied: Vec<usize> = (usize::from(inserts)..self.tables.len())
            .filter(|&table| self.tables[table].is_some())
            .collect();
        let (targets, links) = (self.targets()?, links::find(self.scope));
        let copies = self.copies(&copied, &links, &targets)?;
        let mut edits = self.setting.edits.to_vec();
        edits.extend(rename::to_copies(self.scope, &copied)?);
        let edits = Edit::settle(edits);
        let mut out = Splice::new(text, &self.setting.plan.scan.placeholders, &edits);
        let output = match &outline.change {
            Change::None => {
                out.copy(0..text.len());
                Output::Reply
            }
            Change::Insert(insert) => Output::Insert(self.staging(insert, &mut out)?),
            Change::Update(_) | Change::Delete(_) => {
                self.marking(&targets, &mut out)?;
                Output::Change(targets)
            }
        };
        Ok(Gather { copies, statement: out.finish(), output })
    }
}
