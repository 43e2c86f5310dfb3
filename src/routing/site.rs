//! Where a stored program can run: on any shard, or only on the one that has its whole tables.

use super::constraints::{Constraints, NamedTable};
use super::model::Model;
use super::program::Program;
use super::range::KeyspaceId;
use super::vschema::Layout;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Site {
    /// It uses no table, or only reads reference tables.
    #[default]
    Anywhere,
    At(KeyspaceId),
}

impl Site {
    /// Where both can run. Two ids may share a shard today, but need not after a reshard.
    pub fn with(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Anywhere, site) | (site, Self::Anywhere) => Some(site),
            (ours, theirs) => (ours == theirs).then_some(ours),
        }
    }

    /// Whether it can run wherever a row of this table is.
    pub fn suits(&self, model: &Model, table: &str) -> bool {
        match self {
            Self::Anywhere => true,
            Self::At(id) => model.vschema.home(table).as_ref() == Some(id),
        }
    }

    /// `program` includes all that it reaches. The error says why any one shard would give a wrong result.
    pub fn of(model: &Model, program: &Program) -> Result<Self, String> {
        if program.dynamic {
            return Err("runs SQL that the gate cannot read".into());
        } else if program.defines {
            return Err("runs DDL".into());
        }
        let Some(schema) = &model.schema else { return Ok(Self::Anywhere) };
        let keys = Constraints { model, schema };
        let mut tables = schema.tables_of(program);
        tables.try_fold(Self::Anywhere, |site, (name, table)| match model.vschema.layout(name) {
            Some(Layout::Reference) if program.writes => {
                Err(format!("may write reference table `{name}`"))
            }
            Some(Layout::Reference) => Ok(site),
            Some(Layout::Pinned(_)) if program.writes && model.id_column(name, table).is_some() => {
                Err(format!("may write `{name}`, whose ids the gate makes"))
            }
            Some(Layout::Pinned(_))
                if program.writes && keys.may_need_gate(NamedTable { name, table }) =>
            {
                Err(format!("may write `{name}`, which a foreign key ties to other shards"))
            }
            Some(Layout::Pinned(id)) => site
                .with(Self::At(id))
                .ok_or_else(|| format!("uses `{name}` and a table that is pinned elsewhere")),
            _ => Err(format!("uses sharded table `{name}`")),
        })
    }
}
