//! Edits that put something else in a table's place, and leave every name in the result as it was.

use crate::sql::expr;
use crate::sql::item::{keep_name, named_by_text};
use crate::sql::outline::{Outline, TableUse};
use crate::sql::quote::encoded;
use crate::sql::splice::Edit;
use crate::sql::text::{Span, Text};
use crate::wire::error::ServerError;

/// The quoted name by which a table goes once it is replaced. Two keyspaces may have tables of one
/// name, and those then need different aliases.
pub fn alias(text: &Text<'_>, outline: &Outline, used: &TableUse) -> Result<Vec<u8>, ServerError> {
    let database =
        |table: &TableUse| table.name.as_ref().and_then(|object| object.database.clone());
    let clashes = |other: &TableUse| {
        !used.has_alias
            && other.block == used.block
            && other.alias == used.alias
            && database(other) != database(used)
    };
    match database(used).filter(|_| outline.tables.iter().any(clashes)) {
        Some(database) => encoded(text, &format!("{database}.{}", used.alias)),
        None => encoded(text, &used.alias),
    }
}

/// Puts `source` in a table's place, and `columns` after its alias.
pub fn replace<Sql: From<Vec<u8>> + PartialEq>(
    text: &Text<'_>,
    outline: &Outline,
    used: &TableUse,
    source: &[u8],
    columns: &[u8],
) -> Result<Edit<Sql>, ServerError> {
    let (mut start, mut sql) = (used.span.start, Vec::new());
    if text.follows(start, &["TABLE"]) {
        (start, sql) = (start - 1, b"SELECT * FROM ".to_vec());
    }
    sql.extend([source, b" AS ", &alias(text, outline, used)?, columns].concat());
    Ok(Edit::new(start..used.index_hints.end, sql))
}

/// Adds what must change along with the `replaced` tables: columns lose their database, and entries
/// of select lists that are named after their text keep that name.
pub fn complete<Sql: From<Vec<u8>> + PartialEq>(
    text: &Text<'_>,
    outline: &Outline,
    replaced: &[&TableUse],
    mut edits: Vec<Edit<Sql>>,
) -> Result<Vec<Edit<Sql>>, ServerError> {
    for at in (0..text.len()).filter(|&at| text.is(at + 1, ".") && text.is(at + 3, ".")) {
        let Some((object, _)) = text.object(at) else { continue };
        let named = replaced.iter().filter(|used| used.is_called(&object.name));
        let exact = named.clone().find(|used| used.name.as_ref() == Some(&object));
        if let Some(used) = exact.or_else(|| {
            named.min_by_key(|used| used.name.as_ref().map(|name| name.database.is_some()))
        }) {
            edits.push(Edit::new(at..at + 4, [alias(text, outline, used)?, b".".into()].concat()));
        }
    }
    let mut starts: Vec<usize> = edits.iter().map(|edit| edit.span.start).collect();
    starts.sort_unstable();
    let is_edited = |span: &Span| {
        starts
            .get(starts.partition_point(|&at| at < span.start))
            .is_some_and(|at| span.contains(at))
            && expr::column(text, span.clone()).is_none()
    };
    edits.extend(named_by_text(text, outline, is_edited).iter().map(|span| keep_name(text, span)));
    Ok(Edit::settle(edits))
}
