//! The controller's passes over tables for their keys, as an operator sees them.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::schema::meter::Meter;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pass {
    pub table: String,
    pub work: String,
    pub rows: u64,
    pub estimated_rows: u64,
}

impl Pass {
    pub fn describe(&self) -> String {
        let Self { table, work, rows, estimated_rows } = self;
        match rows.max(estimated_rows) {
            0 => format!("`{table}`: {work}"),
            _ => format!("`{table}`: {work}, {rows} of ~{estimated_rows} rows"),
        }
    }
}

/// Each pass with its keyspace.
#[derive(Default)]
pub struct Meters(Mutex<Vec<(String, Pass, Weak<Meter>)>>);

impl Meters {
    /// The pass is listed for as long as its meter lives.
    pub fn start(
        &self,
        keyspace: &str,
        table: &str,
        work: &str,
        estimated_rows: u64,
    ) -> Arc<Meter> {
        let (meter, mut passes) = (Arc::<Meter>::default(), self.0.lock());
        let pass = Pass { table: table.into(), work: work.into(), rows: 0, estimated_rows };
        passes.retain(|(.., meter)| meter.strong_count() > 0);
        passes.push((keyspace.into(), pass, Arc::downgrade(&meter)));
        meter
    }

    pub fn list(&self, keyspace: &str) -> Vec<Pass> {
        let passes = self.0.lock();
        let own = passes.iter().filter(|(name, ..)| name == keyspace);
        own.filter_map(|(_, pass, meter)| {
            Some(Pass { rows: meter.upgrade()?.rows(), ..pass.clone() })
        })
        .collect()
    }
}
