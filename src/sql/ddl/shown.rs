//! Reads and edits what `SHOW CREATE` prints.

use serde::{Deserialize, Serialize};

use crate::sql::lexer::Dialect;
use crate::sql::quote;
use crate::sql::split::Lexed;
use crate::sql::text::{Span, Text};

/// A foreign key, in the pieces that make it anew.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShownKey {
    pub child: String,
    pub name: String,
    /// `None` for the child's own.
    pub parent_database: Option<String>,
    pub parent: String,
    /// Its clause before the parent's name, and after it.
    head: String,
    tail: String,
}

impl ShownKey {
    /// Its clause, for a parent that has this name now.
    pub fn clause(&self, parent: &str) -> String {
        let parent = match &self.parent_database {
            Some(database) => quote::table(database, parent),
            None => quote::name(parent),
        };
        format!("{} {parent} {}", self.head, self.tail)
    }
}

fn lex(sql: &[u8]) -> Option<Lexed> {
    Lexed::whole(sql, Dialect::default()).ok()
}

fn keys_in(text: &Text<'_>) -> Option<Vec<(ShownKey, Span)>> {
    let (child, open) = text.object(2)?;
    let key = |part: Span| {
        text.are(part.start + 2, &["FOREIGN", "KEY"]).then_some(())?;
        let at = text.outermost(part.clone()).find(|&at| text.is(at, "REFERENCES"))? + 1;
        let (parent, after) = text.object(at)?;
        let source = |span| String::from_utf8_lossy(text.source(span)).into();
        let key = ShownKey {
            child: child.name.clone(),
            name: text.name(part.start + 1)?,
            parent_database: parent.database,
            parent: parent.name,
            head: source(part.start..at),
            tail: source(after..part.end),
        };
        Some((key, part))
    };
    Some(text.list(text.inside(open)?).into_iter().filter_map(key).collect())
}

/// Those in a table's definition.
pub fn foreign_keys(table: &[u8]) -> Vec<ShownKey> {
    let keys = lex(table).and_then(|lexed| keys_in(&lexed.text()));
    keys.into_iter().flatten().map(|(key, _)| key).collect()
}

/// The names of its ordinary indexes.
pub fn plain_indexes(table: &[u8]) -> Vec<String> {
    let names = |text: Text<'_>| {
        let parts = text.list(text.inside(text.object(2)?.1)?).into_iter();
        parts
            .filter(|part| text.is(part.start, "KEY"))
            .map(|part| text.name(part.start + 1))
            .collect()
    };
    lex(table).and_then(|lexed| names(lexed.text())).unwrap_or_default()
}

/// A table's definition without some of them.
pub fn without_keys(table: &[u8], is_dropped: impl Fn(&ShownKey) -> bool) -> Vec<u8> {
    let mut sql = table.to_vec();
    let Some(lexed) = lex(table) else { return sql };
    let text = lexed.text();
    for (_, part) in keys_in(&text).into_iter().flatten().rev().filter(|(key, _)| is_dropped(key)) {
        // A column comes first, so a comma stands before each.
        sql.drain(
            text.tokens[part.start - 1].start as usize..text.tokens[part.end - 1].end as usize,
        );
    }
    sql
}

/// The name of a trigger's table, and the bytes that it stands in.
fn table_in(trigger: &[u8]) -> Option<(String, Span)> {
    let lexed = lex(trigger)?;
    let text = lexed.text();
    let at = (0..text.len()).find(|&at| text.is(at, "ON"))? + 1;
    // MySQL quotes it as the trigger's own `sql_mode` says.
    let name = text.name(at).or_else(|| String::from_utf8(text.string(at)?.into()).ok())?;
    Some((name, text.tokens[at].start as usize..text.tokens[at].end as usize))
}

/// The same trigger on the table whose name `rename` gives.
pub fn on_table(trigger: &[u8], rename: impl Fn(&str) -> String) -> Option<Vec<u8>> {
    let (name, span) = table_in(trigger)?;
    Some(
        [&trigger[..span.start], quote::name(&rename(&name)).as_bytes(), &trigger[span.end..]]
            .concat(),
    )
}

/// A stored program that runs as one of the gate's accounts, for another of them.
pub fn with_definer(program: &[u8], [old, new]: [&str; 2]) -> Vec<u8> {
    let replaced = ['`', '"'].into_iter().find_map(|mark| {
        let clause = |user: &str| format!("DEFINER={mark}{user}{mark}@{mark}%{mark}");
        let at = memchr::memmem::find(program, b"DEFINER=")?;
        let rest = program[at..].strip_prefix(clause(old).as_bytes())?;
        Some([&program[..at], clause(new).as_bytes(), rest].concat())
    });
    replaced.unwrap_or_else(|| program.into())
}

/// Whether a stored program has this database's name before another.
pub fn names_database(program: &[u8], database: &str) -> bool {
    lex(program).is_some_and(|lexed| {
        lexed.text().possible_objects().any(|object| object.database.as_deref() == Some(database))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_foreign_key_is_cut_out_of_a_definition_and_made_anew_for_another_name() {
        let table = b"CREATE TABLE `t` (\n  `a` int COMMENT 'x, FOREIGN KEY',\n  \
            CONSTRAINT `f` FOREIGN KEY (`a`) REFERENCES `p` (`id`) ON DELETE CASCADE,\n  \
            CONSTRAINT `g` FOREIGN KEY (`a`) REFERENCES `d`.`q` (`id`)\n) ENGINE=InnoDB";
        let clauses = Vec::from_iter(foreign_keys(table).iter().map(|key| key.clause("z")));
        assert_eq!(
            clauses,
            [
                "CONSTRAINT `f` FOREIGN KEY (`a`) REFERENCES `z` (`id`) ON DELETE CASCADE",
                "CONSTRAINT `g` FOREIGN KEY (`a`) REFERENCES `d`.`z` (`id`)"
            ]
        );
        assert_eq!(
            without_keys(table, |_| true),
            b"CREATE TABLE `t` (\n  `a` int COMMENT 'x, FOREIGN KEY'\n) ENGINE=InnoDB"
        );
    }

    #[test]
    fn a_trigger_gets_another_table_and_definer_in_either_kind_of_quotes() {
        for mark in ["`", "\""] {
            let made = |user, table: &str| {
                format!("CREATE DEFINER=~{user}~@~%~ TRIGGER ~on~ AFTER INSERT ON {table} FOR EACH ROW DO 1").replace('~', mark)
            };
            let moved = on_table(made("a", "~t~").as_bytes(), |name| format!("_{name}")).unwrap();
            assert_eq!(with_definer(&moved, ["a", "b"]), made("b", "`_t`").as_bytes());
            assert_eq!(with_definer(&moved, ["c", "b"]), moved);
        }
    }
}
