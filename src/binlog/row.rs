//! A row in Vitess's form: one buffer of values, and the length of each.

/// Each value is MySQL's own text, with these rules: text is in its column's character set, ENUM
/// and SET are labels, TIMESTAMP is in UTC, BIT is big-endian bytes, numbers have no ZEROFILL,
/// and FLOAT and DOUBLE have the fewest digits that give the same bits again.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Row {
    /// -1 is NULL.
    pub lengths: Vec<i64>,
    pub values: Vec<u8>,
}

/// An insert has only `after`, and a delete only `before`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub before: Option<Row>,
    pub after: Option<Row>,
}

impl Row {
    /// `None` is NULL. It ends early at a length that `values` cannot supply.
    pub fn cells(&self) -> impl Iterator<Item = Option<&[u8]>> {
        let mut rest = self.values.as_slice();
        self.lengths.iter().map_while(move |length| match usize::try_from(*length) {
            Ok(length) => rest.split_off(..length).map(Some),
            Err(_) => Some(None),
        })
    }

    /// `None` for NULL, and past the last column.
    pub fn cell(&self, column: usize) -> Option<&[u8]> {
        self.cells().nth(column).flatten()
    }

    pub fn push(&mut self, cell: Option<&[u8]>) {
        self.lengths.push(cell.map_or(-1, |bytes| bytes.len() as i64));
        self.values.extend_from_slice(cell.unwrap_or_default());
    }

    /// The row of these columns alone, in the order given.
    pub fn project(&self, columns: impl IntoIterator<Item = usize>) -> Self {
        let cells: Vec<_> = self.cells().collect();
        columns.into_iter().map(|column| cells.get(column).copied().flatten()).collect()
    }

    /// The memory that it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.lengths.capacity() * size_of::<i64>() + self.values.capacity()
    }
}

impl<'a> FromIterator<Option<&'a [u8]>> for Row {
    fn from_iter<I: IntoIterator<Item = Option<&'a [u8]>>>(cells: I) -> Self {
        let mut row = Self::default();
        cells.into_iter().for_each(|cell| row.push(cell));
        row
    }
}
