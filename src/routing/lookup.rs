//! Lookup indexes find the shards of rows by a key that is not the shard key. An index has an entry for
//! each value, which names the shard that has its rows. The entry lies on the shard that owns the
//! value's id, a hash in which equal values meet.

use twox_hash::XxHash64;

use super::key::{KeyColumn, Placement};
use super::model::Model;
use super::range::{KeyspaceId, ShardName};
use super::schema::{Column, ColumnType};
use super::vindex::Vindex;
use crate::sql::expr::Constant;

/// A statement with more values than this asks every shard.
const MAX_VALUES: usize = 1000;

/// Whether the gate can tell which stored values equal a constant.
pub fn can_be_looked_up(column: &Column) -> bool {
    use ColumnType::{Binary, Date, DateTime, Integer, Text};
    matches!(
        column.kind,
        Integer { .. } | Text { .. } | Binary { .. } | Date | DateTime { digits: 0 }
    )
}

/// Stored entries depend on how it is made: that never changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub u64);

impl ValueId {
    /// Where its entries lie.
    pub fn place(self) -> KeyspaceId {
        KeyspaceId::new(&self.0.to_be_bytes())
    }
}

/// Says that rows with a value lie in a shard's range, or have lain there.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub value: ValueId,
    /// A unique value has one entry, which the next replaces. Any other has one for each shard.
    pub is_unique: bool,
    pub shard: ShardName,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Index {
    pub table: String,
    pub parts: Vec<KeyColumn>,
    /// The entries of a unique key are only hints, since finding the row proves them. Those of any
    /// other index must be complete.
    pub is_unique: bool,
    /// Sets its ids apart from those of other indexes, and of other types of its columns.
    pub seed: u64,
}

impl Index {
    pub fn new(model: &Model, table: &str, columns: &[&Column], is_unique: bool) -> Self {
        let mut identity = format!("{}\0{table}\0{is_unique}", model.name);
        let mut parts = Vec::new();
        for column in columns {
            let (vindex, kind) = match &column.kind {
                ColumnType::Text { collation, .. } => (Vindex::CollationXxhash, collation.as_str()),
                ColumnType::Integer { .. } => (Vindex::Xxhash, "integer"),
                ColumnType::Binary { padded: false, .. } => (Vindex::Xxhash, "bytes"),
                _ => (Vindex::Xxhash, column.declared.as_str()),
            };
            identity += &format!("\0{}\0{kind}", column.name.to_lowercase());
            let column = Column::clone(column);
            let mut part = KeyColumn { column, vindex, exact_spelling: false, weights: None };
            // No statement is planned for a table whose weights are missing.
            model.weigh(&mut part).ok();
            parts.push(part);
        }
        Self {
            table: table.into(),
            parts,
            is_unique,
            seed: XxHash64::oneshot(0, identity.as_bytes()),
        }
    }

    /// From the place of each part's value. `None` unless all are known.
    pub fn value_id<'p>(&self, parts: impl IntoIterator<Item = &'p Placement>) -> Option<ValueId> {
        let chain = |sum, part: &Placement| Some(XxHash64::oneshot(sum, part.id()?.bytes()));
        parts.into_iter().try_fold(self.seed, chain).map(ValueId)
    }

    /// Its columns' names, for messages.
    pub fn name(&self) -> String {
        Vec::from_iter(self.parts.iter().map(|part| part.column.name.as_str())).join(", ")
    }
}

/// The use of an index by one statement.
#[derive(Debug, Clone)]
pub struct Lookup {
    pub index: Index,
    /// For each part, the values that it can have.
    pub values: Vec<Vec<Constant>>,
    /// The clause by which the statement locks the rows, if it does.
    pub lock: &'static str,
    /// Whether the statement is for one unique value, and either shows that it has met the row or has
    /// no effect.
    pub proves_itself: bool,
}

impl Lookup {
    pub fn new(values: Vec<Vec<Constant>>, index: Index) -> Option<Self> {
        Some(Self { index, values, lock: "", proves_itself: false })
            .filter(|own| own.count() <= MAX_VALUES)
    }

    /// How many values of the index it names.
    pub fn count(&self) -> usize {
        self.values.iter().map(Vec::len).fold(1, usize::saturating_mul)
    }

    /// `None` for a statement that would not wait for a lock.
    pub fn locking(self, clause: &str) -> Option<Self> {
        let lock = ["", " FOR SHARE", " FOR UPDATE"].into_iter().find(|own| *own == clause)?;
        Some(Self { lock, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::sample;

    #[test]
    fn the_id_of_a_value_never_changes() {
        let model = &sample::catalog()["shop"];
        let column = model.schema.as_ref().unwrap().tables["item"].column("qty").unwrap();
        let index = Index::new(model, "item", &[column], true);
        let id = index.value_id([&index.parts[0].place_stored(Some(b"7"))]);
        assert_eq!(id, Some(ValueId(2_800_541_447_882_359_274)));
    }
}
