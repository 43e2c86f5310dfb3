//! One unique key, and the SQL that finds the rows which clash with given values in it.

use super::distinct;
use crate::routing::image::{Datum, Image};
use crate::routing::schema::{Column, KeyPart, Schema, Table};
use crate::sql::charset::of_collation;
use crate::sql::key_expression::KeyExpression;
use crate::sql::quote;
use crate::wire::error::{Code, ServerError};

/// How much of the values MySQL puts into an error.
const MAX_ENTRY: usize = 64;

#[derive(Debug, Clone, PartialEq)]
enum Part<'a> {
    Whole(&'a Column),
    Prefix { column: &'a Column, length: usize, pads: bool },
    Expression(&'a KeyExpression, Vec<&'a Column>),
}

#[derive(Debug, Clone)]
pub struct UniqueKey<'a> {
    pub name: &'a str,
    parts: Vec<Part<'a>>,
    /// All that its values depend on.
    pub columns: Vec<&'a Column>,
}

impl<'a> Part<'a> {
    fn columns(&self) -> &[&'a Column] {
        match self {
            Self::Whole(column) | Self::Prefix { column, .. } => std::slice::from_ref(column),
            Self::Expression(_, columns) => columns,
        }
    }

    /// Its value in a row of the table.
    fn sql(&self) -> String {
        match self {
            Self::Whole(column) => quote::name(&column.name),
            Self::Prefix { column, length, .. } => {
                format!("LEFT({}, {length})", quote::name(&column.name))
            }
            Self::Expression(expression, _) => format!("({})", expression.sql),
        }
    }

    /// `None` if the row lacks one of its columns.
    fn condition(&self, row: &Image) -> Option<String> {
        let values = row.only(self.columns());
        let (_, first) =
            values.values().next().filter(|_| values.names().len() == self.columns().len())?;
        let own = self.sql();
        Some(match self {
            Self::Whole(_) => values.condition(),
            Self::Prefix { column, length, pads } => {
                let value = typed(column, &shortened(column, first, *length));
                let prefix = format!("LEFT({value}, {length})");
                format!("({}) AND {own} = {prefix}", starts_like(column, &prefix, *length, *pads))
            }
            Self::Expression(expression, columns) => {
                let table = values.as_table(columns);
                let given = format!("(SELECT {own} FROM {table})");
                // An index has the value rounded to the expression's type, as a derived table has.
                let stored =
                    format!("(SELECT v FROM (SELECT {own} v FROM {table} LIMIT 1) stored_)");
                match expression.is_array {
                    true => format!("JSON_OVERLAPS({own}, {given})"),
                    false => format!("({own} = {stored} OR {own} = {given})"),
                }
            }
        })
    }
}

fn charset(column: &Column) -> &str {
    column.collation.as_deref().map(of_collation).unwrap_or("binary")
}

/// A string as the column would compare it.
fn typed(column: &Column, sql: &str) -> String {
    match &column.collation {
        Some(collation) => {
            format!(
                "CONVERT({sql} USING {}) COLLATE {}",
                quote::name(charset(column)),
                quote::name(collation)
            )
        }
        None => format!("CAST({sql} AS BINARY)"),
    }
}

/// SQL for at least the first `length` characters of a value, which may be far longer.
fn shortened(column: &Column, datum: &Datum, length: usize) -> String {
    let kept = datum.read.as_deref().and_then(|read| match charset(column) {
        "binary" | "ascii" | "latin1" => read.get(..length),
        "utf8" | "utf8mb3" | "utf8mb4" => {
            read.get(..str::from_utf8(read).ok()?.char_indices().nth(length)?.0)
        }
        _ => None,
    });
    kept.map_or_else(|| datum.sql.clone(), |bytes| quote::stored(charset(column), bytes))
}

/// A condition that holds for every value with this prefix, and that MySQL looks up as one entry of
/// the prefix's index. It uses no index for `LEFT`.
fn starts_like(column: &Column, prefix: &str, length: usize, pads: bool) -> String {
    let name = quote::name(&column.name);
    let text = |bytes: &str| typed(column, &quote::bytes("utf8mb4", bytes.as_bytes()));
    // A shorter value is filled up with what its collation passes over.
    let full = format!("RPAD({prefix}, {length}, {})", text(if pads { " " } else { "\0" }));
    let escape = |sql: String, mark: &str| {
        format!("REPLACE({sql}, {}, {})", text(mark), text(&format!("!{mark}")))
    };
    let pattern = ["!", "%", "_"].into_iter().fold(full.clone(), escape);
    // LIKE compares letter by letter, and so misses that `ß` can be `ss`. The range has those.
    let highest = match charset(column) {
        "utf8mb4" => {
            format!("GREATEST({})", ["\u{fffd}", "\u{ffff}", "\u{10ffff}"].map(text).join(", "))
        }
        "utf8" | "utf8mb3" | "ucs2" | "utf16" | "utf16le" | "utf32" => text("\u{ffff}"),
        "latin1" => text("\u{ff}"),
        _ => text("~"),
    };
    format!(
        "{name} = {prefix} OR {name} LIKE CONCAT({pattern}, {}) ESCAPE '!' \
         OR {name} BETWEEN {full} AND CONCAT({full}, REPEAT({highest}, 2))",
        text("%")
    )
}

impl<'a> UniqueKey<'a> {
    /// `None` if the gate cannot read one of its parts.
    pub fn new(
        name: &'a str,
        parts: &'a [KeyPart],
        table: &'a Table,
        schema: &Schema,
    ) -> Option<Self> {
        let part = |part: &'a KeyPart| {
            let columns = part.columns().iter().map(|name| table.column(name));
            let columns: Vec<&Column> = columns.collect::<Option<_>>()?;
            let column = *columns.first()?;
            let padding = column.collation.as_ref().and_then(|name| schema.paddings.get(name));
            let pads = padding.is_some_and(|space| !space.is_empty());
            Some(match (&part.expression, part.prefix) {
                (Some(expression), _) => Part::Expression(expression, columns),
                (None, Some(length)) => Part::Prefix { column, length, pads },
                (None, None) => Part::Whole(column),
            })
        };
        let parts: Vec<Part<'_>> = parts.iter().map(part).collect::<Option<_>>()?;
        let columns = distinct(parts.iter().flat_map(Part::columns).copied());
        Some(Self { name, parts, columns })
    }

    /// Whether each part is a whole column.
    pub fn is_plain(&self) -> bool {
        self.parts.iter().all(|part| matches!(part, Part::Whole(_)))
    }

    /// Whether rows that differ in this column never clash in it.
    pub fn has_whole(&self, name: &str) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Whole(column) if column.name == name))
    }

    /// The row's values for it. `None` if one is not known.
    pub fn values_in(&self, row: &Image) -> Option<Image> {
        Some(row.only(&self.columns)).filter(|values| values.names().len() == self.columns.len())
    }

    /// Whether a NULL keeps the row from clashing with any other.
    pub fn is_null_in(&self, row: &Image) -> bool {
        let mut stored = self.parts.iter().filter(|part| !matches!(part, Part::Expression(..)));
        stored.any(|part| row.only(part.columns()).has_null())
    }

    /// A condition for the rows that clash with this one, in the parts that it has values for. It is
    /// empty if there are none.
    pub fn condition(&self, row: &Image) -> String {
        Vec::from_iter(self.parts.iter().filter_map(|part| part.condition(row))).join(" AND ")
    }

    /// The value of each part in a row of the table.
    pub fn terms(&self) -> Vec<String> {
        self.parts.iter().map(Part::sql).collect()
    }

    /// A query for how MySQL's error would print these values, unless the gate knows that.
    pub fn printing(&self, values: &Image) -> Option<String> {
        let terms = self.terms().into_iter().map(|term| format!("CONVERT({term} USING utf8mb4)"));
        (!self.is_plain()).then(|| {
            let (terms, table) = (Vec::from_iter(terms).join(", "), values.as_table(&self.columns));
            format!("SELECT CAST(CONCAT_WS('-', {terms}) AS BINARY) FROM {table} LIMIT 1")
        })
    }

    /// `printed` is the result of [`Self::printing`].
    pub fn duplicate(&self, table: &str, values: &Image, printed: Option<&[u8]>) -> ServerError {
        let own = || Vec::from_iter(values.values().map(|(_, datum)| datum.printed())).join("-");
        let entry = printed.map_or_else(own, |text| String::from_utf8_lossy(text).into());
        Code::DUPLICATE
            .with(format!("Duplicate entry '{entry:.MAX_ENTRY$}' for key '{table}.{}'", self.name))
    }
}
