//! What MySQL says of one table: its columns and keys.

use std::collections::{BTreeMap, BTreeSet};

use super::program::Program;
use crate::sql::ddl::foreign::ForeignKey;
use crate::sql::ddl::trigger::Event;
use crate::sql::ddl::unique::DeclaredPart;
use crate::sql::expr::same_name;
use crate::sql::key_expression::KeyExpression;
use crate::sql::text::Text;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Table {
    pub collation: String,
    pub columns: Vec<Column>,
    pub unique_keys: BTreeMap<String, Vec<KeyPart>>,
    pub foreign_keys: BTreeMap<String, ForeignKey>,
    /// All its triggers as one.
    pub triggers: Program,
    pub trigger_events: BTreeSet<Event>,
    /// The columns that a trigger may set, in lower case.
    pub set_by_triggers: BTreeSet<String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct KeyPart {
    /// Empty for an expression.
    pub column: String,
    /// How many characters of the column it has, or bytes of a binary one, if not all.
    pub prefix: Option<usize>,
    pub expression: Option<KeyExpression>,
}

impl KeyPart {
    pub fn whole(column: &str) -> Self {
        Self { column: column.into(), ..Self::default() }
    }

    /// A part that DDL declares for this table.
    pub fn declared(text: &Text<'_>, part: &DeclaredPart, table: &Table) -> Self {
        match part {
            DeclaredPart::Column(name, prefix) => Self { prefix: *prefix, ..Self::whole(name) },
            DeclaredPart::Expression(span) => {
                let expression =
                    KeyExpression::of(text, span.clone(), |name| table.column(name).is_some());
                Self { expression, ..Self::default() }
            }
        }
    }

    /// The columns that its value depends on.
    pub fn columns(&self) -> &[String] {
        self.expression.as_ref().map_or(std::slice::from_ref(&self.column), |own| &own.columns)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Column {
    pub name: String,
    pub kind: ColumnType,
    /// Its type as MySQL prints it, as `decimal(10,2)`, and the collation if it has one.
    pub declared: String,
    pub collation: Option<String>,
    pub nullable: bool,
    pub auto_increment: bool,
    pub invisible: bool,
    /// MySQL sets it, whatever a statement says: a generated column, or one with ON UPDATE.
    pub computed: bool,
    pub generated: bool,
    /// Its default differs from server to server.
    pub random_default: bool,
    /// Its default, or its value on an update, is the time of the statement.
    pub reads_clock: bool,
    /// SQL for its default, as it would follow `DEFAULT`.
    pub default: ColumnDefault,
    /// Whether it is in the key that InnoDB orders rows by: the primary key, or the unique key that
    /// stands in for it.
    pub is_primary: bool,
    /// Whether it is in the primary key, or first in another index.
    pub is_indexed: bool,
    /// Whether `declared` has `?` for labels of an ENUM or SET that could not be read.
    pub lacks_labels: bool,
    /// In a view: the column of the underlying table that it shows. Empty for an expression.
    pub shows: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ColumnDefault {
    /// It is NULL, or there is none.
    #[default]
    None,
    Sql(String),
    /// MySQL does not print it exactly.
    Unknown,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ColumnType {
    Integer {
        min: i128,
        max: i128,
    },
    Text {
        charset: String,
        collation: String,
        chars: u64,
    },
    Binary {
        bytes: u64,
        padded: bool,
    },
    Decimal {
        scale: usize,
    },
    Date,
    DateTime {
        digits: usize,
    },
    Timestamp,
    /// TIME, YEAR and ENUM: placed by the text that MySQL prints for them.
    Printed,
    /// Equal values can differ in their bytes, so it cannot be a shard key.
    #[default]
    Unfit,
}

impl ColumnType {
    /// The range of an integer type, by any of its names.
    pub fn integer(name: &str, unsigned: bool) -> Option<Self> {
        let bits = match name.to_ascii_lowercase().as_str() {
            "tinyint" => 8,
            "smallint" => 16,
            "mediumint" => 24,
            "int" | "integer" => 32,
            "bigint" => 64,
            _ => return None,
        };
        let min = if unsigned { 0 } else { -(1 << (bits - 1)) };
        Some(Self::Integer { min, max: min + (1 << bits) - 1 })
    }
}

impl Column {
    /// Whether it can be a shard key.
    pub fn can_place_rows(&self) -> bool {
        !self.computed && self.kind != ColumnType::Unfit
    }

    /// Its name in the table that stores it.
    pub fn stored_name(&self) -> &str {
        self.shows.as_deref().unwrap_or(&self.name)
    }

    /// The first word of its type.
    pub fn type_name(&self) -> &str {
        self.declared.split(['(', ' ']).next().unwrap_or_default()
    }
}

impl Table {
    pub fn column(&self, name: &str) -> Option<&Column> {
        let named = self.columns.iter().find(|column| same_name(&column.name, name));
        named.or_else(|| self.row_id().filter(|_| name.eq_ignore_ascii_case("_rowid")))
    }

    /// The column that MySQL also calls `_rowid`: a primary key of one integer.
    fn row_id(&self) -> Option<&Column> {
        let mut primary = self.columns.iter().filter(|column| column.is_primary);
        let only = primary.next().filter(|_| primary.next().is_none())?;
        matches!(only.kind, ColumnType::Integer { .. }).then_some(only)
    }

    /// The columns of a unique key, if it covers them whole and none can be NULL.
    pub fn identifying(&self, key: &str) -> Option<Vec<&Column>> {
        let whole = |part: &KeyPart| {
            self.column(&part.column).filter(|column| part.prefix.is_none() && !column.nullable)
        };
        self.unique_keys.get(key)?.iter().map(whole).collect()
    }

    /// The columns of a key that tells its rows apart: the primary key if it does, else another.
    pub fn identity(&self) -> Option<Vec<&Column>> {
        let keys = std::iter::once("PRIMARY").chain(self.unique_keys.keys().map(String::as_str));
        keys.into_iter().find_map(|key| self.identifying(key))
    }

    /// Whether a replica must search it for the rows that it is to change.
    pub fn is_keyless(&self) -> bool {
        !self.unique_keys.contains_key("PRIMARY") && self.identity().is_none()
    }

    /// Whether no two rows agree in all of these columns.
    pub fn is_unique_in(&self, columns: &[&Column]) -> bool {
        let is_among =
            |part: &KeyPart| columns.iter().any(|own| same_name(&own.name, &part.column));
        self.unique_keys.values().any(|parts| parts.iter().all(is_among))
    }

    /// Whether two rows that clash in any unique key agree in this column.
    pub fn is_in_every_key(&self, name: &str) -> bool {
        let is_it = |part: &KeyPart| part.prefix.is_none() && same_name(&part.column, name);
        self.unique_keys.values().all(|parts| parts.iter().any(is_it))
    }

    /// Whether an UPDATE may give the column a value that it has not asked for.
    pub fn changes_by_itself(&self, column: &Column) -> bool {
        column.computed || self.is_set_by_trigger(column)
    }

    pub fn is_set_by_trigger(&self, column: &Column) -> bool {
        !self.set_by_triggers.is_empty()
            && self.set_by_triggers.contains(&column.name.to_lowercase())
    }

    pub fn visible_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| !column.invisible)
    }

    pub fn first_primary_column(&self) -> Option<&Column> {
        self.column(&self.unique_keys.get("PRIMARY")?.first()?.column)
    }
}
