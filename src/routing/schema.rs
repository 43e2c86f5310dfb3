//! What MySQL says of a keyspace's tables and stored programs, as far as routing cares.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::key::Weights;
use crate::sql::control::mentions_tracking;
use crate::sql::effects::{Effects, Scan};
use crate::sql::lexer::{Dialect, Kind};
use crate::sql::split::Lexed;
use crate::sql::text::Text;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Schema {
    pub tables: BTreeMap<String, Table>,
    pub views: BTreeMap<String, Program>,
    /// The views whose definitions the gate may read.
    pub view_texts: BTreeMap<String, ViewText>,
    /// Procedures and functions, by name in lower case.
    pub routines: BTreeMap<String, Program>,
    /// The weights of the collations that shard keys have.
    pub weights: BTreeMap<String, Arc<Weights>>,
    /// The weight of a space under each collation of a column, if it pads texts to compare them.
    pub paddings: BTreeMap<String, Vec<u8>>,
    /// Whether the server ignores the case of table names.
    pub folds_case: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ViewText {
    pub query: String,
    /// Its column list, if it has one.
    pub columns: Vec<String>,
    /// The collation of its strings, if it has any.
    pub collation: Option<String>,
}

impl ViewText {
    /// From what `SHOW CREATE VIEW` gives. `None` if that is not UTF-8.
    pub fn read(create: Vec<u8>, collation: String) -> Option<Self> {
        let lexed = Lexed::whole(create, Dialect::default()).ok()?;
        let text = lexed.text();
        let (_, list) = text.object((0..text.len()).find(|&at| text.is(at, "VIEW"))? + 1)?;
        let columns =
            text.inside(list).into_iter().flatten().filter_map(|at| text.name(at)).collect();
        let start = text.outermost(list..text.len()).find(|&at| text.is(at, "AS"))? + 1;
        let end = text.len() - if text.are(text.len() - 2, &["CHECK", "OPTION"]) { 4 } else { 0 };
        let has_strings = (start..end).any(|at| text.kind(at) == Some(Kind::String));
        let query = String::from_utf8(text.source(start..end).into()).ok()?;
        Some(Self { query, columns, collation: has_strings.then_some(collation) })
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Table {
    pub collation: String,
    pub columns: Vec<Column>,
    pub unique_keys: BTreeMap<String, Vec<KeyPart>>,
    pub foreign_keys: BTreeMap<String, ForeignKey>,
    /// All its triggers as one.
    pub triggers: Program,
}

#[derive(Debug, Clone, PartialEq)]
pub struct KeyPart {
    pub column: String,
    pub prefix_only: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ForeignKey {
    pub parent: String,
    /// Pairs of a column here and a column of the parent.
    pub columns: Vec<(String, String)>,
    /// Whether a change of the parent can write these columns.
    pub rewrites_columns: bool,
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

    /// Whether a type of this name makes an [`Self::Unfit`] column.
    pub fn is_unfit(name: &str) -> bool {
        ["float", "double", "real", "bit", "set", "json"]
            .contains(&name.to_ascii_lowercase().as_str())
    }
}

pub fn same_column(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b) || (!a.is_ascii() && a.to_lowercase() == b.to_lowercase())
}

impl Column {
    /// The first word of its type.
    pub fn type_name(&self) -> &str {
        self.declared.split(['(', ' ']).next().unwrap_or_default()
    }
}

impl Table {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| same_column(&column.name, name))
    }

    /// The columns of a unique key, if it covers them whole and none can be NULL.
    pub fn identifying(&self, key: &str) -> Option<Vec<&Column>> {
        let whole = |part: &KeyPart| {
            self.column(&part.column).filter(|column| !part.prefix_only && !column.nullable)
        };
        self.unique_keys.get(key)?.iter().map(whole).collect()
    }

    pub fn first_primary_column(&self) -> Option<&Column> {
        self.column(&self.unique_keys.get("PRIMARY")?.first()?.column)
    }
}

/// What the body of a routine, trigger or view may do. It errs toward more.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Program {
    pub effects: Effects,
    /// Names, in lower case, that stand where a table can.
    pub tables: BTreeSet<String>,
    pub calls: BTreeSet<String>,
    pub writes: bool,
    /// Has DDL for something other than a temporary table.
    pub defines: bool,
    /// Runs SQL that is not in its text.
    pub dynamic: bool,
}

impl Program {
    /// `body` is `None` when the gate's account may not read it.
    pub fn read(body: Option<&str>, dialect: Dialect) -> Self {
        match body.and_then(|body| Lexed::whole(body, dialect).ok()) {
            Some(lexed) => Self::of(&lexed.text()),
            None => Self {
                effects: Effects { opaque: true, controls_transaction: true, ..Effects::default() },
                dynamic: true,
                ..Self::default()
            },
        }
    }

    pub fn of(text: &Text<'_>) -> Self {
        const BEFORE_COLUMNS: &[&str] =
            &["AS", "DECLARE", "SELECT", "WHERE", "SET", "AND", "OR", "BY", "=", "RETURN"];
        let has = |words: &[&str]| {
            (0..text.len()).any(|at| text.is_any(at, words) && !text.is(at + 1, "("))
        };
        let Scan { mut effects, calls, .. } = Scan::of(text);
        let dynamic = has(&["PREPARE", "EXECUTE"]);
        let writes = has(&[
            "INSERT", "REPLACE", "UPDATE", "DELETE", "TRUNCATE", "CREATE", "ALTER", "DROP",
            "RENAME",
        ]);
        let defines = (0..text.len()).any(|at| {
            text.is_any(at, &["CREATE", "ALTER", "DROP", "RENAME", "TRUNCATE"])
                && !text.is_any(at + 1, &["TEMPORARY", "PREPARE", "("])
        });
        let names_autocommit = |at| {
            text.is(at, "AUTOCOMMIT")
                || text.variable(at).is_some_and(|name| name.ends_with("autocommit"))
        };
        effects.controls_transaction = dynamic
            || defines
            || has(&["COMMIT", "ROLLBACK", "TRANSACTION", "SAVEPOINT"])
            || (0..text.len()).any(names_autocommit);
        effects.assigns = effects.variables.clone();
        effects.opaque |= dynamic
            || effects.changes_locks
            || has(&["TEMPORARY"])
            || (0..text.len()).any(|at| mentions_tracking(text, at));
        let mut tables = BTreeSet::new();
        if writes || has(&["TABLE"]) || (0..text.len()).any(|at| text.is(at, "FROM")) {
            let of_row = |at: usize| {
                text.follows(at, &["."])
                    && ["new", "old"]
                        .map(|row| Some(row.to_owned()))
                        .contains(&text.name(at.saturating_sub(2)).map(|name| name.to_lowercase()))
            };
            let places =
                (0..text.len()).filter(|&at| !text.follows(at, BEFORE_COLUMNS) && !of_row(at));
            tables.extend(places.filter_map(|at| text.name(at)).map(|name| name.to_lowercase()));
        }
        let calls = calls.into_iter().map(|call| call.name.to_lowercase()).collect();
        Self { effects, tables, calls, writes, defines, dynamic }
    }

    pub fn merge(&mut self, other: &Self) {
        self.effects.merge(&other.effects);
        self.tables.extend(other.tables.iter().cloned());
        self.calls.extend(other.calls.iter().cloned());
        self.writes |= other.writes;
        self.defines |= other.defines;
        self.dynamic |= other.dynamic;
    }
}

impl Schema {
    /// The entry for a table's name as a statement spells it.
    pub fn find<'a, T>(
        &self,
        objects: &'a BTreeMap<String, T>,
        name: &str,
    ) -> Option<(&'a String, &'a T)> {
        objects.get_key_value(name).or_else(|| {
            let lower = self.folds_case.then(|| name.to_lowercase())?;
            objects.iter().find(|(known, _)| known.to_lowercase() == lower)
        })
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.find(&self.tables, name).map(|(_, table)| table)
    }

    /// `program` together with every routine, view and trigger that it can reach.
    pub fn reach(&self, mut program: Program) -> Program {
        loop {
            let before = program.clone();
            if before.tables.is_empty() && before.calls.is_empty() {
                return program;
            }
            let named = |name: &String| {
                !before.tables.is_empty() && before.tables.contains(&name.to_lowercase())
            };
            let routines = before.calls.iter().filter_map(|name| self.routines.get(name));
            let views = self.views.iter().filter(|(name, _)| named(name)).map(|(_, view)| view);
            let written = self.tables.iter().filter(|(name, _)| before.writes && named(name));
            for reached in routines.chain(views).chain(written.map(|(_, table)| &table.triggers)) {
                program.merge(reached);
            }
            if program == before {
                return program;
            }
        }
    }
}
