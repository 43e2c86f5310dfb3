//! Boils many changes down to what a target must delete and then write. Pure.
//! Every row is written whole, so a change that a target has seen already does no harm.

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
        if layout.contested.is_none() {
            deletes.retain(|identity, _| !writes.contains_key(identity));
        }
        Step {
            layout,
            deletes: deletes.into_values().collect(),
            writes: writes.into_values().collect(),
        }
    }
}

#[derive(Default)]
pub struct Batch {
    steps: Vec<Step>,
    open: HashMap<String, Net>,
}

impl Batch {
    fn close(&mut self, table: &str) {
        self.steps.extend(self.open.remove(table).map(Net::into_step));
    }

    pub fn copy(&mut self, layout: &Arc<Layout>, writes: Vec<Row>) {
        self.close(layout.name());
        self.steps.push(Step { layout: layout.clone(), deletes: Vec::new(), writes });
    }

    pub fn change(&mut self, layout: &Arc<Layout>, before: Option<&Row>, after: Option<&Row>) {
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
        std::mem::take(&mut self.steps)
    }
}
