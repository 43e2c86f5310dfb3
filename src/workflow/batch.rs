//! Boils many changes down to what a target must delete and then write. Pure.
//! Every row is written whole, so a change that a target has seen already does no harm. That does not
//! hold for a table without a key, or for a cascade: those come once, and stay in their order.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::layout::Layout;
use crate::binlog::Row;

/// Its deletes come first.
#[derive(Debug)]
pub struct Step {
    pub layout: Arc<Layout>,
    pub deletes: Vec<Row>,
    pub writes: Vec<Row>,
    /// Whether it is one row's delete or update, whose cascades the target must repeat.
    pub cascades: bool,
    /// Whether its rows are from a chunk of the copy.
    pub is_copied: bool,
}

/// The net effect on one table, by the rows' identities.
struct Net {
    layout: Arc<Layout>,
    deletes: HashMap<Row, Row>,
    writes: HashMap<Row, Row>,
}

impl Net {
    fn into_step(self) -> Step {
        let Self { layout, mut deletes, writes } = self;
        if layout.contested.is_none() && !layout.is_reshaped {
            deletes.retain(|identity, _| !writes.contains_key(identity));
        }
        Step {
            layout,
            deletes: deletes.into_values().collect(),
            writes: writes.into_values().collect(),
            cascades: false,
            is_copied: false,
        }
    }
}

impl Step {
    fn of(layout: &Arc<Layout>, rows: [Option<&Row>; 2], cascades: bool) -> Self {
        let [deletes, writes] = rows.map(|row| Vec::from_iter(row.cloned()));
        Self { layout: layout.clone(), deletes, writes, cascades, is_copied: false }
    }
}

#[derive(Default)]
pub struct Batch {
    steps: Vec<Step>,
    open: HashMap<String, Net>,
    /// For each table that has no key.
    in_order: HashMap<String, Vec<Step>>,
}

impl Batch {
    fn close(&mut self, table: &str) {
        self.steps.extend(self.open.remove(table).map(Net::into_step));
        self.steps.extend(self.in_order.remove(table).into_iter().flatten());
    }

    pub fn copy(&mut self, layout: &Arc<Layout>, writes: Vec<Row>) {
        self.close(layout.name());
        match self
            .steps
            .last_mut()
            .filter(|last| last.is_copied && Arc::ptr_eq(&last.layout, layout))
        {
            Some(last) => last.writes.extend(writes),
            None => self.steps.push(Step {
                writes,
                is_copied: true,
                ..Step::of(layout, [None; 2], false)
            }),
        }
    }

    /// For a change whose cascades must find the earlier changes of the `tied` tables done.
    pub fn replay(
        &mut self,
        layout: &Arc<Layout>,
        rows: [Option<&Row>; 2],
        tied: &BTreeSet<String>,
    ) {
        if rows[0].is_some() {
            tied.iter().for_each(|table| self.close(table));
            self.steps.push(Step::of(layout, rows, true));
        }
    }

    pub fn change(&mut self, layout: &Arc<Layout>, before: Option<&Row>, after: Option<&Row>) {
        if layout.is_keyless {
            let steps = self.in_order.entry(layout.name().into()).or_default();
            match steps.last_mut().filter(|last| before.is_none() || last.writes.is_empty()) {
                Some(last) => {
                    last.deletes.extend(before.cloned());
                    last.writes.extend(after.cloned());
                }
                None => steps.push(Step::of(layout, [before, after], false)),
            }
            return;
        }
        let before = before.map(|row| (layout.identity(row), row));
        // A row that comes and goes is still written, so that AUTO_INCREMENT passes its id.
        let is_unwritten = |(identity, _): &(Row, _)| {
            self.open.get(layout.name()).is_some_and(|net| net.writes.contains_key(identity))
        };
        if after.is_none() && before.as_ref().is_some_and(is_unwritten) {
            self.close(layout.name());
        }
        let net = self.open.entry(layout.name().into()).or_insert_with(|| Net {
            layout: layout.clone(),
            deletes: HashMap::default(),
            writes: HashMap::default(),
        });
        if let Some((identity, row)) = before {
            net.writes.remove(&identity);
            net.deletes.insert(identity, row.clone());
        }
        net.writes.extend(after.map(|row| (layout.identity(row), row.clone())));
    }

    pub fn take(&mut self) -> Vec<Step> {
        self.steps.extend(self.open.drain().map(|(_, net)| net.into_step()));
        self.steps.extend(self.in_order.drain().flat_map(|(_, steps)| steps));
        std::mem::take(&mut self.steps)
    }
}
