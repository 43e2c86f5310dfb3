//! The columns that place a table's rows, and how their ids make one keyspace id.

use std::ops::RangeInclusive;

use super::key::{KeyColumn, Placement};
use super::range::{KeyspaceId, ShardMap};
use super::schema::Column;
use super::vindex::{MULTICOL, Vindex};
use crate::sql::expr::same_name;

#[derive(Debug, Clone, PartialEq)]
pub struct ShardKey {
    pub parts: Vec<KeyColumn>,
    /// Under `multicol`, how many bytes of the id each part gives. Else it is empty.
    pub widths: Vec<usize>,
}

impl ShardKey {
    /// A key that is no table's own, and places values by their bytes.
    pub fn by_bytes(column: Column, vindex: Vindex) -> Self {
        let only = KeyColumn { column, vindex, exact_spelling: true, weights: None };
        Self { parts: vec![only], widths: Vec::new() }
    }

    /// Its column, if the id of that is the keyspace id.
    pub fn only(&self) -> Option<&KeyColumn> {
        self.parts.first().filter(|_| self.widths.is_empty())
    }

    pub fn columns(&self) -> impl Iterator<Item = &Column> {
        self.parts.iter().map(|part| &part.column)
    }

    /// Which of its parts the table's column of this name is.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns().position(|column| same_name(&column.name, name))
    }

    /// Whether that column alone places a row.
    pub fn is_column(&self, name: &str) -> bool {
        self.columns().all(|column| same_name(&column.name, name))
    }

    /// Its columns' names, for messages.
    pub fn name(&self) -> String {
        self.columns().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
    }

    pub fn vindex_name(&self) -> &'static str {
        self.only().map_or(MULTICOL, |only| only.vindex.name())
    }

    /// Whether rows that MySQL calls equal in this key always lie on one shard.
    pub fn keeps_equals_together(&self) -> bool {
        self.parts.iter().all(KeyColumn::keeps_equals_together)
    }

    /// Whether keys of two tables that are equal in each part lie on the same shard.
    pub fn colocated_with(&self, other: &Self) -> bool {
        self.widths == other.widths
            && self.parts.iter().zip(&other.parts).all(|(ours, theirs)| ours.colocated_with(theirs))
    }

    /// The place of a row, from those of all its parts.
    pub fn join(&self, parts: impl IntoIterator<Item = Placement>) -> Placement {
        let mut parts = parts.into_iter();
        if self.widths.is_empty() {
            return parts.next().unwrap_or(Placement::Unsure);
        }
        let parts = Vec::from_iter(parts);
        match parts.iter().map(Placement::id).collect::<Option<Vec<_>>>() {
            Some(ids) => Placement::At(KeyspaceId::new(&self.prefix(&ids))),
            None if parts.contains(&Placement::Nowhere) => Placement::Nowhere,
            None => Placement::Unsure,
        }
    }

    /// Under `multicol`, the shards of the rows whose first parts have these ids.
    pub fn shards_from(&self, ids: &[&KeyspaceId], map: &ShardMap) -> RangeInclusive<usize> {
        let mut bytes = self.prefix(ids);
        let first = map.find(&KeyspaceId::new(&bytes));
        bytes.resize(self.widths.iter().sum(), 0xff);
        first..=map.find(&KeyspaceId::new(&bytes))
    }

    fn prefix(&self, ids: &[&KeyspaceId]) -> Vec<u8> {
        let cut = |(id, width): (&&KeyspaceId, &usize)| {
            id.bytes().iter().copied().chain(std::iter::repeat(0)).take(*width).collect::<Vec<_>>()
        };
        ids.iter().zip(&self.widths).flat_map(cut).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::vindex::{Key, multicol_parts};

    #[test]
    fn ids_of_several_columns_are_those_of_vitess() {
        let widths =
            multicol_parts(&Default::default(), 3).unwrap().iter().map(|own| own.1).collect();
        let key = ShardKey { parts: Vec::new(), widths };
        let hash = |number| Vindex::Hash.map(Key::Integer(number)).unwrap();
        for (first, id) in
            [(1, "166b40166b40166b"), (255, "254e88166b40166b"), (256, "dd7c0b166b40166b")]
        {
            let placed = key.join([first, 1, 1].map(|number| Placement::At(hash(number))));
            assert_eq!(placed.id().unwrap().to_string(), id);
        }
        let names = ["-166b40", "166b40-166b4080", "166b4080-166b41", "166b41-"];
        let map = ShardMap::new(names.map(|name| name.parse().unwrap()).into()).unwrap();
        assert_eq!(key.shards_from(&[&hash(1)], &map), 1..=2);
        assert_eq!(key.shards_from(&[&hash(1), &hash(1)], &map), 1..=1);
    }
}
