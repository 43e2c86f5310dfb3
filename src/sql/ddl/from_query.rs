//! The statements into which the gate splits `CREATE TABLE … query`.

use super::CreateTable;
use crate::sql::directives::Directives;
use crate::sql::expr;
use crate::sql::quote;
use crate::sql::quote::encoded;
use crate::sql::splice::{Outbound, Splice};
use crate::sql::text::Text;
use crate::wire::error::ServerError;

pub struct FromQuery<'a> {
    pub text: &'a Text<'a>,
    pub create: &'a CreateTable,
    /// The token at which the query starts.
    pub query: usize,
}

/// Whether a subquery gives a variable anything but a constant. MySQL may run a subquery even under
/// `LIMIT 0`, and would then do so twice.
pub fn assigns_in_subquery(query: &Text<'_>) -> bool {
    let is_constant = |at: usize| {
        expr::constant(query, at..at + 1).is_some() && query.is_any(at + 1, &[",", ")", "AS"])
    };
    let subqueries =
        (1..query.len()).filter(|&at| query.is_any(at + 1, &["SELECT", "WITH", "VALUES"]));
    let mut checked = 0;
    subqueries.filter(|&at| query.is(at, "(")).any(|open| {
        let unchecked = open.max(checked)..if open < checked { checked } else { query.step(open) };
        checked = unchecked.end;
        unchecked.into_iter().any(|at| query.is(at, ":=") && !is_constant(at + 1))
    })
}

impl FromQuery<'_> {
    /// Makes the table with no rows. For one that `is_new`, it leaves out any `IF NOT EXISTS`, so that
    /// success proves that the table is this statement's to fill, or to drop.
    pub fn empty(&self, mut out: Splice<'_>, is_new: bool) -> Outbound<'static> {
        let name = if is_new { self.text.past(2, &["IF", "NOT", "EXISTS"]) } else { 2 };
        out.push("CREATE TABLE ").copy(name..self.query);
        out.push(if self.text.follows(self.query, &["AS"]) { " (" } else { " AS (" });
        out.copy_from(self.query).push(") LIMIT 0");
        out.finish()
    }

    /// Inserts the query's rows into these columns.
    pub fn fill<'c>(
        &self,
        mut out: Splice<'_>,
        columns: impl Iterator<Item = &'c str>,
        directives: &Directives,
    ) -> Result<Outbound<'static>, ServerError> {
        let text = self.text;
        let end = self.query - usize::from(text.follows(self.query, &["AS"]));
        out.push(if text.follows(end, &["REPLACE"]) { "REPLACE " } else { "INSERT " });
        out.push(if directives.allow_shard_ranks { "/*vt+ ALLOW_SHARD_RANKS */ " } else { "" });
        out.push(if text.follows(end, &["IGNORE"]) { "IGNORE INTO " } else { "INTO " });
        let columns = columns.map(|name| encoded(text, name)).collect::<Result<Vec<_>, _>>()?;
        out.push(self.name()?)
            .push(" (")
            .push(columns.join(&b','))
            .push(") ")
            .copy_from(self.query);
        Ok(out.finish())
    }

    pub fn drop(&self) -> Result<Vec<u8>, ServerError> {
        Ok([b"DROP TABLE ".as_slice(), &self.name()?].concat())
    }

    fn name(&self) -> Result<Vec<u8>, ServerError> {
        quote::object(self.text, &self.create.table)
    }
}
