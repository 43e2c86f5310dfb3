//! Reads the DDL that an online schema change carries out.

use serde::{Deserialize, Serialize};

use super::{Alteration, Ddl, dropped_column, is_about_index};
use crate::sql::expr::same_name;
use crate::sql::lexer::Kind;
use crate::sql::quote;
use crate::sql::text::{ObjectName, Span, Text};
use crate::wire::error::{ServerError, unsupported};

/// An `ALTER TABLE`, or a statement that stands for one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Alter {
    /// Up to its first change, with no database's name; and its changes, without `ALGORITHM` and `LOCK`.
    #[serde(with = "hex")]
    head: Vec<u8>,
    #[serde(with = "hex")]
    changes: Vec<u8>,
    /// Whether it asks for `ALGORITHM=COPY`.
    pub wants_copy: bool,
    /// Pairs of an old and a new name.
    renamed: Vec<(String, String)>,
    dropped: Vec<String>,
}

/// The tokens, with none of the comments between them.
fn joined(text: &Text<'_>, span: Span) -> Vec<u8> {
    let mut sql = Vec::new();
    for at in span.clone() {
        let is_apart = at > span.start && text.tokens[at - 1].end < text.tokens[at].start;
        sql.extend(is_apart.then_some(b' '));
        sql.extend(text.bytes(at));
    }
    sql
}

/// Where the `ALGORITHM` or `LOCK` option at this token ends.
fn option_end(text: &Text<'_>, at: usize) -> Option<usize> {
    text.is_any(at, &["ALGORITHM", "LOCK"]).then(|| text.past(at + 1, &["="]) + 1)
}

/// `CREATE INDEX` or `DROP INDEX`, as a change of its table.
fn index_change(text: &Text<'_>) -> Option<Vec<u8>> {
    let on = (0..text.len()).find(|&at| text.is(at, "ON"))?;
    let after = text.past_name(on + 1);
    let end = text.outermost(after..text.len()).find(|&at| option_end(text, at).is_some());
    let verb = if text.is(0, "CREATE") { "ADD" } else { "DROP" };
    Some(
        [verb.into(), joined(text, 1..on), joined(text, after..end.unwrap_or(text.len()))]
            .join(&b' '),
    )
}

impl Alter {
    /// `None` for DDL that rewrites no rows, or that removes them on purpose.
    pub fn of(text: &Text<'_>, ddl: &Ddl) -> Result<Option<(ObjectName, Self)>, ServerError> {
        let (table, alterations) = match ddl {
            Ddl::AlterTable(table, alterations) => (table, alterations.as_slice()),
            Ddl::Other(Some(table)) if is_about_index(text) => (table, [].as_slice()),
            _ => return Ok(None),
        };
        let asks = |at| option_end(text, at).is_some_and(|end| text.is(end - 1, "COPY"));
        let mut own = Self {
            head: quote::in_charset(text, &format!("ALTER TABLE {} ", quote::name(&table.name)))?,
            changes: Vec::new(),
            wants_copy: text.outermost(0..text.len()).any(asks),
            renamed: Vec::new(),
            dropped: Vec::new(),
        };
        if !text.is(0, "ALTER") {
            own.changes = index_change(text).unwrap_or_default();
            return Ok(Some((table.clone(), own)));
        }
        let mut parts = text.list(text.past_name(2)..text.len());
        for part in &mut parts {
            part.start = option_end(text, part.start).unwrap_or(part.start).min(part.end);
        }
        parts.retain(|part| !part.is_empty());
        let is_about_storage = |part: &Span| {
            text.kind(part.start) == Some(Kind::Word)
                && (text.is(part.start + 1, "PARTITION")
                    || text.is_any(part.start, &["DISCARD", "IMPORT"]))
                && text.is_any(
                    part.start,
                    &[
                        "ADD", "DROP", "TRUNCATE", "EXCHANGE", "DISCARD", "IMPORT", "ANALYZE",
                        "CHECK", "REPAIR",
                    ],
                )
        };
        if parts.iter().any(is_about_storage) || (parts.len() == 1 && !ddl.renames().is_empty()) {
            return Ok(None);
        } else if !ddl.renames().is_empty() {
            return Err(unsupported(
                "a new name for a table beside other changes of a migration; send two statements",
            ));
        } else if (0..text.len())
            .any(|at| text.are(at, &["FOREIGN", "KEY"]) && !text.follows(at, &["DROP"]))
        {
            return Err(unsupported(
                "a new foreign key in a migration, whose rows it could not check; add it under ddl_strategy = 'direct'",
            ));
        }
        own.dropped = parts.iter().filter_map(|part| dropped_column(text, part)).collect();
        own.renamed = Vec::from_iter(alterations.iter().filter_map(|change| match change {
            Alteration::Column { old, new, .. } => Some((old.clone(), new.clone())),
            _ => None,
        }));
        own.changes =
            Vec::from_iter(parts.into_iter().map(|part| joined(text, part))).join(b", ".as_slice());
        Ok(Some((table.clone(), own)))
    }

    pub fn sql(&self) -> Vec<u8> {
        [self.head.as_slice(), &self.changes].concat()
    }

    /// The same, which fails unless MySQL can do it at once.
    pub fn instant_sql(&self) -> Vec<u8> {
        [self.head.as_slice(), INSTANT.as_bytes(), &self.changes].concat()
    }

    /// The name that a column has afterwards, unless its values are dropped.
    pub fn name_after<'a>(&'a self, column: &'a str) -> Option<&'a str> {
        let renamed = self.renamed.iter().find(|(old, _)| same_name(old, column));
        let is_dropped = self.dropped.iter().any(|own| same_name(own, column));
        (!is_dropped).then(|| renamed.map_or(column, |(_, new)| new))
    }
}

const INSTANT: &str = "ALGORITHM=INSTANT, ";

/// What [`Alter::instant_sql`] gave, for any algorithm.
pub fn by_any_algorithm(sql: &[u8]) -> Vec<u8> {
    let at = memchr::memmem::find(sql, INSTANT.as_bytes());
    at.map_or(sql.into(), |at| [&sql[..at], &sql[at + INSTANT.len()..]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    fn read(sql: &str) -> Result<Option<Alter>, ServerError> {
        let lexed = Lexed::new(sql, Dialect::default()).unwrap();
        Ok(Alter::of(&lexed.text(), &Ddl::of(&lexed.text()))?.map(|(_, own)| own))
    }

    #[test]
    fn each_form_becomes_one_alter_without_its_options() {
        for (sql, expected) in [
            (
                "alter table k.t add a int /* x */ default -1, lock=none, algorithm copy",
                "add a int default -1",
            ),
            ("alter /*vt+ A */ table t algorithm=inplace, /*!80000 drop b */", "drop b"),
            (
                "create unique index i using btree on k.t (a(3)) comment 'c' lock = none",
                "ADD unique index i using btree (a(3)) comment 'c'",
            ),
            ("drop index i on t algorithm=copy", "DROP index i "),
        ] {
            let own = read(sql).unwrap().unwrap();
            assert_eq!(
                String::from_utf8(own.sql()).unwrap(),
                format!("ALTER TABLE `t` {expected}")
            );
            assert_eq!(by_any_algorithm(&own.instant_sql()), own.sql());
            assert_eq!(own.wants_copy, sql.contains("copy"));
        }
        for direct in
            ["drop table t", "alter table t drop partition a, b", "alter table t rename to u"]
        {
            assert_eq!(read(direct), Ok(None), "{direct}");
        }
        assert!(read("alter table t add a int, rename u").is_err());
        assert!(read("alter table t add foreign key (a) references p (id)").is_err());
    }

    #[test]
    fn a_column_is_followed_through_renames_and_drops() {
        let sql = "alter table t change A b int, rename column b to a, drop index i, drop `key`, drop column c, add c int";
        let own = read(sql).unwrap().unwrap();
        assert_eq!(
            ["a", "b", "index", "i", "key", "c"].map(|name| own.name_after(name)),
            [Some("b"), Some("a"), Some("index"), Some("i"), None, None]
        );
    }
}
