//! Reads DDL as far as the gate must: which objects it touches, and what it does to their keys.

mod column;
pub mod entry;
pub mod event;
pub mod foreign;
pub mod from_query;
pub mod online;
pub mod shown;
pub mod trigger;
pub mod unique;

use twox_hash::XxHash64;

pub use self::column::ColumnDefinition;
use super::expr::same_name;
use super::text::{ObjectName, Span, Text};

#[derive(Debug, Clone)]
pub enum Ddl {
    CreateTable(CreateTable),
    AlterTable(ObjectName, Vec<Alteration>),
    DropTables {
        temporary: bool,
        tables: Vec<ObjectName>,
    },
    DropViews(Vec<ObjectName>),
    RenameTables(Vec<(ObjectName, ObjectName)>),
    /// The table, and the trigger's body.
    CreateTrigger(ObjectName, Span),
    CreateEvent(Option<ObjectName>),
    /// CREATE, ALTER or DROP DATABASE.
    Database(Option<String>),
    /// Anything else, with the object that it names.
    Other(Option<ObjectName>),
}

#[derive(Debug, Clone)]
pub struct CreateTable {
    pub table: ObjectName,
    pub temporary: bool,
    pub like: Option<ObjectName>,
    /// Where the query of `CREATE TABLE … SELECT` starts.
    pub query: Option<usize>,
    /// The VSchema that a dump has for it, as JSON.
    pub entry: Option<String>,
}

#[derive(Debug, Clone)]
pub enum Alteration {
    RenameTo(ObjectName),
    /// A column gets a name and perhaps a definition.
    Column {
        old: String,
        new: String,
        definition: Option<ColumnDefinition>,
    },
    DropColumn(String),
    AddAutoIncrement,
    ConvertCharset,
    DefaultCollation,
    ExchangePartition,
}

impl Alteration {
    /// Whether stored values may be other ones afterwards, or compare otherwise.
    pub fn changes_values(&self) -> bool {
        matches!(self, Self::Column { .. } | Self::DropColumn(_) | Self::ConvertCharset)
    }

    /// Whether it may do that to the column which has this name afterwards.
    pub fn may_rewrite(&self, column: &str, is_generated: bool) -> bool {
        match self {
            _ if is_generated => self.changes_values(),
            Self::Column { new: name, .. } | Self::DropColumn(name) => same_name(name, column),
            _ => false,
        }
    }
}

/// The first word of a DDL statement.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Create,
    Alter,
    Drop,
    Rename,
    Truncate,
}

impl Action {
    pub fn of(text: &Text<'_>) -> Self {
        match text.keyword(0).as_str() {
            "CREATE" => Self::Create,
            "ALTER" => Self::Alter,
            "DROP" => Self::Drop,
            "RENAME" => Self::Rename,
            _ => Self::Truncate,
        }
    }
}

/// Whether it is a dump's `ALTER TABLE t DISABLE KEYS` or `ENABLE KEYS`, which changes no definition.
pub fn only_switches_keys(text: &Text<'_>) -> bool {
    let at = text.past_name(2);
    text.are(0, &["ALTER", "TABLE"])
        && text.is_any(at, &["DISABLE", "ENABLE"])
        && text.is(at + 1, "KEYS")
        && text.len() == at + 2
}

/// The position of the word that says what kind of object a CREATE, ALTER or DROP is about.
fn object_kind(text: &Text<'_>) -> usize {
    const KINDS: &[&str] = &[
        "TABLE",
        "TABLES",
        "VIEW",
        "INDEX",
        "PROCEDURE",
        "FUNCTION",
        "TRIGGER",
        "EVENT",
        "DATABASE",
        "SCHEMA",
    ];
    (1..text.len().min(24))
        .find(|&at| text.is_any(at, KINDS) && !text.follows(at, &["="]))
        .unwrap_or(0)
}

/// Whether it is `CREATE INDEX` or `DROP INDEX`.
pub fn is_about_index(text: &Text<'_>) -> bool {
    text.is(object_kind(text), "INDEX")
}

/// Whether it empties or exchanges partitions or tables, and may leave each name's definition as it was.
fn only_moves_rows(text: &Text<'_>, ddl: &Ddl) -> bool {
    let (mut from, mut to): (Vec<_>, Vec<_>) = ddl.renames().into_iter().unzip();
    from.sort_unstable();
    to.sort_unstable();
    let is_about_rows =
        |at| text.is_any(at, &["TRUNCATE", "EXCHANGE"]) && text.is(at + 1, "PARTITION");
    (!from.is_empty() && from == to) || (0..text.len()).any(is_about_rows)
}

/// The kind, as in `SHOW CREATE`, and the names of the objects whose definitions it changes.
pub fn defined_objects(text: &Text<'_>, ddl: &Ddl) -> (&'static str, Vec<String>) {
    let at = object_kind(text);
    let kind =
        ["PROCEDURE", "FUNCTION", "TRIGGER", "EVENT"].into_iter().find(|kind| text.is(at, kind));
    let names = match ddl {
        Ddl::CreateTrigger(..) => Vec::from_iter(
            text.object(text.past(at + 1, &["IF", "NOT", "EXISTS"])).map(|(own, _)| own.name),
        ),
        _ if Action::of(text) == Action::Truncate || only_moves_rows(text, ddl) => Vec::new(),
        _ => ddl.objects().into_iter().map(|own| own.name.clone()).collect(),
    };
    (kind.unwrap_or("TABLE"), names)
}

/// The same for two statements that differ only in their comments and spaces.
pub fn fingerprint(text: &Text<'_>) -> u64 {
    XxHash64::oneshot(0, &Vec::from_iter((0..text.len()).map(|at| text.bytes(at))).join(&0))
}

/// Whether the statement has a body in which `;` may stand.
pub fn defines_program(text: &Text<'_>) -> bool {
    text.is_any(0, &["CREATE", "ALTER"])
        && text.is_any(object_kind(text), &["PROCEDURE", "FUNCTION", "TRIGGER", "EVENT"])
}

impl Ddl {
    pub fn of(text: &Text<'_>) -> Self {
        let kind =
            if text.is(0, "TRUNCATE") { text.past(1, &["TABLE"]) - 1 } else { object_kind(text) };
        let at = text.past(text.past(kind + 1, &["IF", "EXISTS"]), &["IF", "NOT", "EXISTS"]);
        let temporary = text.is(1, "TEMPORARY");
        let object = |at| text.object(at).map(|(object, _)| object);
        let after_on =
            || (at..text.len()).find(|&at| text.is(at, "ON")).and_then(|on| text.object(on + 1));
        let read = || match (text.keyword(0).as_str(), text.keyword(kind).as_str()) {
            (_, "DATABASE" | "SCHEMA") => Some(Self::Database(text.name(at))),
            ("CREATE", "TABLE") => create_table(text, at, temporary).map(Self::CreateTable),
            ("ALTER", "TABLE") => {
                let (table, after) = text.object(at)?;
                let parts = text.list(after..text.len()).into_iter();
                Some(Self::AlterTable(
                    table,
                    parts.filter_map(|part| alteration(text, part)).collect(),
                ))
            }
            ("DROP", "TABLE" | "TABLES") => {
                let tables = text.list(at..text.len()).into_iter().map(|part| object(part.start));
                Some(Self::DropTables { temporary, tables: tables.collect::<Option<_>>()? })
            }
            ("DROP", "VIEW") => {
                let views = text.list(at..text.len()).into_iter().map(|part| object(part.start));
                views.collect::<Option<_>>().map(Self::DropViews)
            }
            ("RENAME", "TABLE" | "TABLES") => {
                let pair = |part: Span| {
                    let (from, to) = text.object(part.start)?;
                    Some((from, object(to + 1)?))
                };
                text.list(at..text.len())
                    .into_iter()
                    .map(pair)
                    .collect::<Option<_>>()
                    .map(Self::RenameTables)
            }
            ("CREATE", "TRIGGER") => {
                after_on().map(|(table, body)| Self::CreateTrigger(table, body..text.len()))
            }
            ("CREATE" | "ALTER", "EVENT") => Some(Self::CreateEvent(object(at))),
            (_, "INDEX") => Some(Self::Other(after_on().map(|(table, _)| table))),
            _ => None,
        };
        read().unwrap_or_else(|| Self::Other(object(at)))
    }

    /// The objects that the statement is about.
    pub fn objects(&self) -> Vec<&ObjectName> {
        match self {
            Self::CreateTable(CreateTable { table, .. })
            | Self::AlterTable(table, _)
            | Self::CreateTrigger(table, _) => {
                vec![table]
            }
            Self::DropTables { tables, .. } | Self::DropViews(tables) => tables.iter().collect(),
            Self::RenameTables(pairs) => pairs.iter().flat_map(|(from, to)| [from, to]).collect(),
            Self::CreateEvent(object) | Self::Other(object) => object.iter().collect(),
            Self::Database(_) => Vec::new(),
        }
    }

    /// Every name of a table in it.
    pub fn tables_mut(&mut self) -> Vec<&mut ObjectName> {
        match self {
            Self::CreateTable(CreateTable { table, like, .. }) => {
                like.iter_mut().chain([table]).collect()
            }
            Self::AlterTable(table, changes) => {
                let renamed = changes.iter_mut().filter_map(|change| match change {
                    Alteration::RenameTo(to) => Some(to),
                    _ => None,
                });
                renamed.chain([table]).collect()
            }
            Self::CreateTrigger(table, _) | Self::Other(Some(table)) => vec![table],
            Self::DropTables { tables, .. } | Self::DropViews(tables) => {
                tables.iter_mut().collect()
            }
            Self::RenameTables(pairs) => {
                pairs.iter_mut().flat_map(|(from, to)| [from, to]).collect()
            }
            Self::CreateEvent(_) | Self::Database(_) | Self::Other(None) => Vec::new(),
        }
    }

    /// The tables that get new names, in order.
    pub fn renames(&self) -> Vec<(&str, &str)> {
        match self {
            Self::RenameTables(pairs) => {
                pairs.iter().map(|(from, to)| (&*from.name, &*to.name)).collect()
            }
            Self::AlterTable(table, changes) => changes
                .iter()
                .filter_map(|change| match change {
                    Alteration::RenameTo(to) => Some((&*table.name, &*to.name)),
                    _ => None,
                })
                .collect(),
            _ => Vec::new(),
        }
    }

    /// The name that this table has afterwards.
    pub fn name_after<'a>(&'a self, table: &'a ObjectName) -> &'a str {
        self.renames().last().map_or(table.name.as_str(), |(_, to)| to)
    }
}

fn create_table(text: &Text<'_>, at: usize, temporary: bool) -> Option<CreateTable> {
    let (table, at) = text.object(at)?;
    let like = text.past(at, &["("]);
    let like =
        text.is(like, "LIKE").then(|| text.object(like + 1)).flatten().map(|(object, _)| object);
    let starts_query = |at| {
        text.is_any(text.past_any(at, &["("]), &["SELECT", "WITH", "TABLE"])
            || text.are(at, &["VALUES", "ROW"])
    };
    let query = text.outermost(at..text.len()).find(|&at| starts_query(at));
    Some(CreateTable { table, temporary, like, query, entry: entry::carried(text) })
}

fn dropped_column(text: &Text<'_>, part: &Span) -> Option<String> {
    const OTHERS: &[&str] =
        &["INDEX", "KEY", "PRIMARY", "FOREIGN", "CHECK", "CONSTRAINT", "PARTITION"];
    let is_column = text.is(part.start, "DROP") && !text.is_any(part.start + 1, OTHERS);
    is_column.then(|| text.name(text.past(part.start + 1, &["COLUMN"]))).flatten()
}

/// Whether this token of an ADD makes a column AUTO_INCREMENT. SERIAL may be a name too.
fn numbers_rows(text: &Text<'_>, at: usize) -> bool {
    let is_type = || {
        text.is_name(at - 1)
            && text.follows(at - 1, &["ADD", "COLUMN", "(", ","])
            && !text.follows(at, &["ADD", "COLUMN", "INDEX", "KEY", "UNIQUE", "CONSTRAINT"])
    };
    column::says_auto_increment(text, at) || (text.is(at, "SERIAL") && is_type())
}

fn alteration(text: &Text<'_>, part: Span) -> Option<Alteration> {
    let at = text.past(part.start + 1, &["COLUMN"]);
    let column = |old, new, definition: Option<Span>| {
        let definition = definition.map(|span| ColumnDefinition::of(text, span));
        Some(Alteration::Column { old: text.name(old)?, new: text.name(new)?, definition })
    };
    match text.keyword(part.start).as_str() {
        "MODIFY" => column(at, at, Some(at + 1..part.end)),
        "CHANGE" => column(at, at + 1, Some(at + 2..part.end)),
        "RENAME" if text.follows(at, &["COLUMN"]) => column(at, at + 2, None),
        "RENAME" if !text.is_any(at, &["INDEX", "KEY"]) => {
            text.object(text.past_any(at, &["TO", "AS"])).map(|(to, _)| Alteration::RenameTo(to))
        }
        "DROP" => dropped_column(text, &part).map(Alteration::DropColumn),
        "ADD" if part.clone().any(|at| numbers_rows(text, at)) => {
            Some(Alteration::AddAutoIncrement)
        }
        "CONVERT" => Some(Alteration::ConvertCharset),
        "EXCHANGE" => Some(Alteration::ExchangePartition),
        "ADD" => None,
        _ if part
            .clone()
            .any(|at| text.is_any(at, &["CHARSET", "CHARACTER", "CHAR", "COLLATE"])) =>
        {
            Some(Alteration::DefaultCollation)
        }
        _ => None,
    }
}
