//! Finds where a question about the schema names a database.

use super::expr::Constant;
use super::lexer::Kind;
use super::outline::{Outline, TableUse};
use super::quote;
use super::splice::{Edit, Splice};
use super::text::{ObjectName, Text};

/// The strings and parameters that follow a column such as `table_schema`.
pub fn compared_with_schema<'a>(text: &'a Text<'a>) -> impl Iterator<Item = Constant> + 'a {
    (0..text.len()).filter_map(|at| {
        let constant = match text.kind(at)? {
            Kind::String => Constant::Literal(at),
            Kind::Placeholder => Constant::Placeholder(at),
            _ => return None,
        };
        let before =
            (at.saturating_sub(4)..at).rev().filter(|&at| !text.is_any(at, &["IN", "LIKE"]));
        let column = before.into_iter().find_map(|at| text.name(at))?.to_lowercase();
        (column.contains("schema") || column == "db").then_some(constant)
    })
}

/// The keyspace in a target such as `commerce:-80@replica`. `None` if it has nothing more.
pub fn keyspace_of_target(target: &str) -> Option<&str> {
    Some(target.split_once([':', '/', '@'])?.0)
}

/// The statement with each target that stands for a database cut down to its keyspace. `None` if
/// it names none.
pub fn without_targets(text: &Text<'_>, is_keyspace: impl Fn(&str) -> bool) -> Option<Vec<u8>> {
    let keyspace = |target: &str| {
        keyspace_of_target(target).filter(|name| is_keyspace(name)).map(String::from)
    };
    let mut edits = Vec::new();
    for at in 0..text.len() {
        let Some(name) = text.name(at) else { continue };
        let is_database = text.is(at + 1, ".")
            || (text.is(0, "SHOW")
                && text.follows(at, &["FROM", "IN", "DATABASE", "SCHEMA", "EXISTS"]));
        if !is_database {
            continue;
        } else if let Some(keyspace) = keyspace(&name) {
            edits.push(Edit::new(at..at + 1, quote::name(&keyspace)));
        } else if is_keyspace(&name) && text.kind(at + 1) == Some(Kind::UserVariable) {
            // Without quotes, `@replica` reads as a variable.
            edits.push(Edit::new(at..at + 2, quote::name(&name)));
        }
    }
    for constant in compared_with_schema(text) {
        if let Constant::Literal(at) = constant
            && let Some(target) = text.string(at)
            && let Some(keyspace) = str::from_utf8(&target).ok().and_then(|target| {
                // Drivers escape the wildcards of LIKE.
                keyspace(&target.replace("\\_", "_"))
            })
        {
            // A keyspace's name needs no escapes.
            edits.push(Edit::new(at..at + 1, format!("'{keyspace}'")));
        }
    }
    (!edits.is_empty()).then(|| edited(text, edits))
}

fn edited(text: &Text<'_>, edits: Vec<Edit>) -> Vec<u8> {
    let edits = Edit::settle(edits);
    let mut splice = Splice::new(text, &[], &edits);
    splice.copy(0..text.len());
    splice.finish().sql.into_owned()
}

/// Where a query reads the table of this name in one of these system schemas. `None` if nowhere.
pub fn system_tables(
    text: &Text<'_>,
    selected: Option<&str>,
    table: &str,
    schemas: &[&str],
) -> Option<Vec<TableUse>> {
    text.names().find(|name| name.eq_ignore_ascii_case(table))?;
    let is_it = |object: &ObjectName| {
        let database = object.database_or(selected).unwrap_or_default();
        object.name.eq_ignore_ascii_case(table)
            && schemas.iter().any(|schema| schema.eq_ignore_ascii_case(database))
    };
    let mut tables = Outline::of(text).ok()?.tables;
    tables.retain(|table| table.name.as_ref().is_some_and(is_it));
    (!tables.is_empty()).then_some(tables)
}

impl TableUse {
    /// Puts a derived table or a table function in its place.
    pub fn replaced_by(&self, sql: &str) -> Edit {
        match self.has_alias {
            true => Edit::new(self.span.clone(), sql),
            false => Edit::new(self.span.clone(), format!("{sql} AS {}", quote::name(&self.alias))),
        }
    }
}

/// Where a query reads one of MySQL's process lists.
pub struct ProcessLists(Vec<TableUse>);

impl ProcessLists {
    pub fn of(text: &Text<'_>, selected: Option<&str>) -> Option<Self> {
        let schemas = ["information_schema", "performance_schema"];
        system_tables(text, selected, "processlist", &schemas).map(Self)
    }

    /// The statement with this table function in their place.
    pub fn replaced(&self, text: &Text<'_>, function: &str) -> Vec<u8> {
        edited(text, self.0.iter().map(|table| table.replaced_by(function)).collect())
    }
}

/// Whether it lists the session's variables.
pub fn shows_variables(text: &Text<'_>) -> bool {
    let is_table =
        |at| text.name(at).is_some_and(|name| name.eq_ignore_ascii_case("session_variables"));
    (text.is(0, "SHOW") && text.is(text.past_any(1, &["SESSION", "LOCAL"]), "VARIABLES"))
        || (0..text.len()).any(is_table)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn a_target_becomes_its_keyspace_only_where_it_names_a_database() {
        for (sql, expected) in [
            ("show tables from `shop@replica`", Some("show tables from `shop`")),
            ("show tables in shop@replica like 'a'", Some("show tables in `shop` like 'a'")),
            ("show keys from `shop:-80@rdonly`.t", Some("show keys from `shop` .t")),
            (
                "select 1 from tables where table_schema = 'shop/80-'",
                Some("select 1 from tables where table_schema = 'shop'"),
            ),
            ("select `shop@replica` from tables where table_name = 'shop@replica'", None),
            ("show tables from `other@replica`", None),
        ] {
            let lexed = Lexed::new(sql, Dialect::default()).unwrap();
            let changed = without_targets(&lexed.text(), |name| name == "shop");
            let changed = changed.map(|sql| String::from_utf8(sql).unwrap().trim().to_owned());
            assert_eq!(changed.as_deref(), expected);
        }
    }
}
