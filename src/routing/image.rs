//! Some of a row's values as they are stored, and the SQL that finds or sets them.

use super::gather::{ColumnCodec, Oddities};
use super::schema::Column;
use crate::sql::expr::same_name;
use crate::sql::{quote, value};
use crate::wire::codec::Malformed;

const NULL: &str = "NULL";

/// One value.
#[derive(Debug, Clone)]
pub struct Datum {
    /// Two that a table has given are the same bytes exactly if this is the same.
    pub sql: String,
    /// As [`ColumnCodec::reading`] gives it, where that is known.
    pub read: Option<Vec<u8>>,
    pub oddities: Oddities,
}

impl Datum {
    pub fn null() -> Self {
        Self::of_sql(NULL)
    }

    pub fn of_sql(sql: impl Into<String>) -> Self {
        Self { sql: sql.into(), read: None, oddities: Oddities::default() }
    }

    pub fn integer(number: i128) -> Self {
        Self { read: Some(number.to_string().into()), ..Self::of_sql(number.to_string()) }
    }

    /// `read` is in the text protocol.
    pub fn stored(codec: &ColumnCodec, read: Option<&[u8]>) -> Result<Self, Malformed> {
        let mut sql = Vec::new();
        let oddities = codec.put(read, false, &mut sql)?;
        Ok(Self {
            sql: String::from_utf8(sql).or(Err(Malformed))?,
            read: read.map(Vec::from),
            oddities,
        })
    }

    /// About as MySQL shows it in a message.
    pub fn printed(&self) -> String {
        let hex = self
            .sql
            .split_once(" X'")
            .and_then(|(_, rest)| hex::decode(rest.trim_end_matches('\'')).ok());
        hex.map_or_else(
            || self.sql.trim_matches('\'').into(),
            |bytes| String::from_utf8_lossy(&bytes).into(),
        )
    }

    pub fn is_null(&self) -> bool {
        self.sql == NULL
    }
}

/// Values by the names of their columns.
#[derive(Debug, Clone, Default)]
pub struct Image(Vec<(String, Datum)>);

impl FromIterator<(String, Datum)> for Image {
    fn from_iter<I: IntoIterator<Item = (String, Datum)>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

/// The select list from whose rows [`Image::read`] makes images.
pub fn select_list(codecs: &[ColumnCodec]) -> String {
    let reading =
        |codec: &ColumnCodec| codec.reading(&quote::name(&codec.column.name).into()).into_sql();
    String::from_utf8_lossy(&Vec::from_iter(codecs.iter().map(reading)).join(&b',')).into_owned()
}

/// A condition for the rows that have the values of any of these.
pub fn any_of<'i>(images: impl IntoIterator<Item = &'i Image>) -> String {
    Vec::from_iter(images.into_iter().map(Image::condition)).join(" OR ")
}

/// Leaves out repeats, and keeps the order.
pub fn distinct(images: impl IntoIterator<Item = Image>) -> Vec<Image> {
    let mut seen = std::collections::HashSet::new();
    images.into_iter().filter(|image| seen.insert(image.condition())).collect()
}

impl Image {
    pub fn read<'r>(
        codecs: &[ColumnCodec],
        cell: impl Fn(usize) -> Option<&'r [u8]>,
    ) -> Result<Self, Malformed> {
        let value = |(at, codec): (usize, &ColumnCodec)| {
            Ok((codec.column.name.clone(), Datum::stored(codec, cell(at))?))
        };
        codecs.iter().enumerate().map(value).collect()
    }

    pub fn values(&self) -> impl Iterator<Item = (&str, &Datum)> {
        self.0.iter().map(|(name, datum)| (name.as_str(), datum))
    }

    pub fn names(&self) -> Vec<&str> {
        self.values().map(|(name, _)| name).collect()
    }

    pub fn get(&self, name: &str) -> Option<&Datum> {
        self.values().find(|(own, _)| same_name(own, name)).map(|(_, datum)| datum)
    }

    pub fn add(&mut self, name: &str, datum: Datum) {
        self.0.push((name.into(), datum));
    }

    /// The same columns, with the values that `set` has for any of them.
    pub fn after(&self, set: &Self) -> Self {
        let value =
            |(name, datum): (&str, &Datum)| (name.into(), set.get(name).unwrap_or(datum).clone());
        self.values().map(value).collect()
    }

    /// Those of these columns that it has.
    pub fn only(&self, columns: &[&Column]) -> Self {
        columns
            .iter()
            .filter_map(|own| Some((own.name.clone(), self.get(&own.name)?.clone())))
            .collect()
    }

    /// Its values of the columns `from`, under the names `to`. `None` if it lacks one.
    pub fn renamed<'n>(
        &self,
        from: impl Iterator<Item = &'n str>,
        to: impl Iterator<Item = &'n str>,
    ) -> Option<Self> {
        from.zip(to).map(|(from, to)| Some((to.into(), self.get(from)?.clone()))).collect()
    }

    pub fn has_null(&self) -> bool {
        self.values().any(|(_, datum)| datum.is_null())
    }

    /// Whether it has the same bytes as `other` in this column. InnoDB calls all else a change.
    pub fn agrees_in(&self, other: &Self, name: &str) -> bool {
        self.get(name).map(|own| &own.sql) == other.get(name).map(|own| &own.sql)
    }

    /// Whether it has all the values of `other`, byte for byte.
    pub fn includes(&self, other: &Self) -> bool {
        other.values().all(|(name, _)| self.agrees_in(other, name))
    }

    pub fn oddities(&self) -> Oddities {
        self.values().map(|(_, datum)| datum.oddities).sum()
    }

    /// Sorts rows about as an index on their first columns does.
    pub fn sort_key(&self) -> Vec<(Option<i128>, Option<Vec<u8>>)> {
        let key =
            |(_, datum): (&str, &Datum)| (value::integer(datum.sql.as_bytes()), datum.read.clone());
        self.values().map(key).collect()
    }

    /// For people to read.
    pub fn describe(&self) -> String {
        const LONGEST: usize = 100;
        let part = |(name, datum): (&str, &Datum)| {
            format!("{name}={:.LONGEST$}", datum.printed().escape_debug().to_string())
        };
        Vec::from_iter(self.values().map(part)).join(", ")
    }

    /// A table of one row, whose columns have its values and the types of these. MySQL has no cast to
    /// most types, but `JSON_TABLE` takes them all.
    pub fn as_table(&self, columns: &[&Column]) -> String {
        let (mut members, mut definitions) = (Vec::new(), Vec::new());
        for (at, column) in columns.iter().enumerate() {
            match self.get(&column.name).filter(|datum| !datum.is_null()) {
                Some(Datum { sql, .. }) if column.type_name() == "json" => {
                    members.push(format!("'v{at}', CAST({sql} AS JSON)"))
                }
                // JSON would take the bytes of UTF-16 or UTF-32 for UTF-8.
                Some(Datum { sql, .. }) if column.collation.is_some() => {
                    members.push(format!("'v{at}', CONVERT({sql} USING utf8mb4)"))
                }
                Some(Datum { sql, .. }) => members.push(format!("'v{at}', {sql}")),
                None => {}
            }
            let collation =
                column.collation.as_ref().map(|own| format!(" COLLATE {}", quote::name(own)));
            let (name, declared) = (quote::name(&column.name), &column.declared);
            definitions
                .push(format!("{name} {declared}{} PATH '$.v{at}'", collation.unwrap_or_default()));
        }
        format!(
            "JSON_TABLE(JSON_OBJECT({}), '$' COLUMNS ({})) given",
            members.join(", "),
            definitions.join(", ")
        )
    }

    /// A condition for the rows that have these values.
    pub fn condition(&self) -> String {
        let test = |(name, datum): (&str, &Datum)| {
            format!(
                "{} {} {}",
                quote::name(name),
                if datum.is_null() { "IS" } else { "=" },
                datum.sql
            )
        };
        Vec::from_iter(self.values().map(test)).join(" AND ")
    }
}
