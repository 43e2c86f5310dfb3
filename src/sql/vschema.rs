//! Reads `ALTER VSCHEMA`.

use std::collections::BTreeMap;

use super::control::syntax_error;
use super::lexer::Kind;
use super::text::{ObjectName, Text};
use crate::wire::error::ServerError;

/// The object is a table, or for `CreateVindex` and `DropVindex` a vindex.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AlterVSchema {
    pub object: ObjectName,
    pub change: VSchemaChange,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum VSchemaChange {
    CreateVindex(VindexType),
    DropVindex,
    /// With the entry's `type`.
    AddTable(&'static str),
    AddWholeTable,
    DropTable,
    /// Sets the shard key, or adds a lookup.
    AddVindex {
        vindex: String,
        columns: Vec<String>,
        using: Option<VindexType>,
    },
    /// With no columns, wherever the table has it.
    RemoveVindex {
        vindex: String,
        columns: Vec<String>,
    },
    AutoIncrement {
        column: String,
        sequence: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VindexType {
    pub kind: String,
    pub params: BTreeMap<String, String>,
}

impl AlterVSchema {
    pub fn of(text: &Text<'_>) -> Result<Self, ServerError> {
        read(text).ok_or_else(|| {
            syntax_error(text, 2).noting(
                "the forms are ON table ADD VINDEX name (columns) [USING type], ON table DROP VINDEX name [(columns)], ON table ADD AUTO_INCREMENT column USING sequence, \
                 ADD [REFERENCE | WHOLE] TABLE, ADD SEQUENCE, DROP TABLE, CREATE VINDEX name USING type, and DROP VINDEX",
            )
        })
    }
}

fn read(text: &Text<'_>) -> Option<AlterVSchema> {
    let plain = [
        (&["ADD", "TABLE"][..], VSchemaChange::AddTable("")),
        (&["ADD", "REFERENCE", "TABLE"], VSchemaChange::AddTable("reference")),
        (&["ADD", "WHOLE", "TABLE"], VSchemaChange::AddWholeTable),
        (&["ADD", "SEQUENCE"], VSchemaChange::AddTable("sequence")),
        (&["DROP", "TABLE"], VSchemaChange::DropTable),
        (&["DROP", "SEQUENCE"], VSchemaChange::DropTable),
        (&["DROP", "VINDEX"], VSchemaChange::DropVindex),
    ];
    if let Some((words, change)) = plain.into_iter().find(|(words, _)| text.are(2, words)) {
        let (object, end) = text.object(2 + words.len())?;
        return (end == text.len()).then_some(AlterVSchema { object, change });
    }
    if text.are(2, &["CREATE", "VINDEX"]) {
        let (object, at) = text.object(4)?;
        return Some(AlterVSchema {
            object,
            change: VSchemaChange::CreateVindex(using(text, at)?),
        });
    }
    let (object, at) = text.object(3).filter(|_| text.is(2, "ON"))?;
    let change = if text.are(at, &["ADD", "VINDEX"]) {
        let (columns, rest) = columns(text, at + 3)?;
        let using = if rest == text.len() { None } else { Some(using(text, rest)?) };
        VSchemaChange::AddVindex { vindex: text.name(at + 2)?, columns, using }
    } else if text.are(at, &["DROP", "VINDEX"]) {
        let (columns, _) = (columns(text, at + 3).or(Some((Vec::new(), at + 3))))
            .filter(|(_, rest)| *rest == text.len())?;
        VSchemaChange::RemoveVindex { vindex: text.name(at + 2)?, columns }
    } else if text.are(at, &["ADD", "AUTO_INCREMENT"]) && text.is(at + 3, "USING") {
        let (sequence, _) = text.object(at + 4).filter(|(_, end)| *end == text.len())?;
        let sequence = sequence.database.into_iter().chain([sequence.name]).collect::<Vec<_>>();
        VSchemaChange::AutoIncrement { column: text.name(at + 2)?, sequence: sequence.join(".") }
    } else {
        return None;
    };
    Some(AlterVSchema { object, change })
}

/// The names in the brackets at this token, and where those end.
fn columns(text: &Text<'_>, at: usize) -> Option<(Vec<String>, usize)> {
    let inside = text.inside(at).filter(|inside| !inside.is_empty())?;
    let names = text.list(inside.clone()).into_iter();
    let names = names.map(|name| text.name(name.start).filter(|_| name.len() == 1));
    Some((names.collect::<Option<_>>()?, inside.end + 1))
}

/// `USING type [WITH name = value, …]`, up to the statement's end.
fn using(text: &Text<'_>, at: usize) -> Option<VindexType> {
    let word = |at| text.name(at).or_else(|| String::from_utf8(text.string(at)?.into()).ok());
    let kind = word(at + 1).filter(|_| text.is(at, "USING"))?.to_lowercase();
    if at + 2 < text.len() && !text.is(at + 2, "WITH") {
        return None;
    }
    let params = text.list(at + 3..text.len()).into_iter().map(|param| {
        let name = word(param.start).filter(|_| text.is(param.start + 1, "="))?;
        let value = match (param.start + 2, param.len()) {
            (at, 3) if text.kind(at) == Some(Kind::Integer) => {
                String::from_utf8(text.bytes(at).into()).ok()?
            }
            (at, 3) => word(at)?,
            (at, 5) if text.is(at + 1, ".") => format!("{}.{}", word(at)?, word(at + 2)?),
            _ => return None,
        };
        Some((name, value))
    });
    Some(VindexType { kind, params: params.collect::<Option<_>>()? })
}
