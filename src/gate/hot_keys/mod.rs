//! The shard-key values that statements name most often. They are users' data, so they go into no
//! metric and no log.

mod sketch;

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use self::sketch::Sketch;
use super::session::Session;
use super::session::request::Request;
use crate::catalog::View;
use crate::routing::insert::Cell;
use crate::routing::key::{Placement, Purpose};
use crate::routing::op::Op;
use crate::routing::range::KeyspaceId;
use crate::routing::shard_key::ShardKey;
use crate::sql::expr::Constant;
use crate::sql::value::Value;
use crate::topology::names::TabletType;

/// Counts are kept for the period under way and the one before it.
const PERIOD_SECONDS: u32 = 10;
const MAX_TABLES: usize = 1000;
/// Longer values are cut off.
const MAX_VALUE_BYTES: usize = 64;
/// A value is reported from this share of its table's statements, seen so many times.
const LEAST_SHARE: f64 = 0.02;
const LEAST_SAMPLES: u64 = 5;
const MAX_REPORTED: usize = 100;

/// What `/api/hot-keys` gives. Fields may be added, never renamed.
#[derive(Debug, Serialize, Deserialize)]
pub struct HotKey {
    pub keyspace: String,
    pub table: String,
    pub column: String,
    /// In hexadecimal after `0x`, if it is not text.
    pub value: String,
    pub shards: Vec<String>,
    /// Of the statements that name a key of the table.
    pub share: f64,
    pub statements_per_second: f64,
}

/// A value as statements spell it, and where it leads if that is known.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Named {
    bytes: SmallVec<[u8; MAX_VALUE_BYTES]>,
    lead: Option<Lead>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Lead {
    /// The id of the key's first column.
    Id(KeyspaceId),
    /// The start of the shard to which MySQL's weights have led.
    Shard(KeyspaceId),
}

struct Table {
    key: Arc<ShardKey>,
    /// The period under way comes first.
    periods: [Sketch<Named>; 2],
}

#[derive(Default)]
struct State {
    /// By keyspace and table.
    tables: BTreeMap<Arc<str>, BTreeMap<String, Table>>,
    /// The lengths of the two periods.
    seconds: [u32; 2],
}

#[derive(Default)]
pub struct HotKeys(Mutex<State>);

/// Counts one value for each table whose key the statement names.
#[cold]
pub(super) fn sample(session: &mut Session, request: &Request<'_>) {
    let weight = std::mem::take(&mut session.sample_weight);
    let any_of = |count: usize| if count > 1 { rand::random_range(0..count) } else { 0 };
    let count = |table: &str, key: &Arc<ShardKey>, constant: Constant| {
        let value = request.value(constant, &session.vars);
        let placement = key.parts.first()?.place(&value, Purpose::Compare, session.vars.charsets());
        let lead = match (placement, session.conns.len()) {
            (Placement::At(id), _) => Some(Lead::Id(id)),
            (Placement::Weigh(_), 1) if session.vars.diagnostics.tier.is_none() => {
                Some(Lead::Shard(session.conns.iter().next()?.shard.id.shard.start().clone()))
            }
            _ => None,
        };
        let named = Named { bytes: spelled(&value)?, lead };
        session.caller.gate.hot_keys.add(&request.keyspace.owner, (table, key), named, weight);
        Some(())
    };
    match &request.plan.root {
        Op::Keyed(keyed) => {
            for named in &keyed.named {
                if let Some(value) = named.values.get(any_of(named.values.len())) {
                    count(&named.table, &named.key, *value);
                }
            }
        }
        Op::Insert(insert) => {
            let cell = insert.rows.get(any_of(insert.rows.len())).and_then(|row| row.key.first());
            if let (Some(key), Some(Cell::Given(_, Some(value)))) = (insert.key(), cell) {
                count(&insert.table, key, *value);
            }
        }
        _ => {}
    }
}

fn spelled(value: &Value<'_>) -> Option<SmallVec<[u8; MAX_VALUE_BYTES]>> {
    let mut room = [0; MAX_VALUE_BYTES];
    let mut rest = room.as_mut_slice();
    // What does not fit is left out.
    drop(match value {
        Value::Integer(number) | Value::Whole(number) => write!(rest, "{number}"),
        Value::Text(bytes, _) => rest.write_all(bytes),
        Value::Hex(bytes) => rest.write_all(bytes),
        Value::Date(date) => rest.write_all(date.as_bytes()),
        Value::Null | Value::Unknown => return None,
    });
    let length = MAX_VALUE_BYTES - rest.len();
    Some(SmallVec::from_buf_and_len(room, length))
}

fn shown(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(cut) if cut.error_len().is_none() && bytes.len() == MAX_VALUE_BYTES => {
            String::from_utf8_lossy(&bytes[..cut.valid_up_to()]).into()
        }
        Err(_) => format!("0x{}", hex::encode(bytes)),
    }
}

impl HotKeys {
    /// It allocates nothing for a table that it knows.
    fn add(&self, keyspace: &Arc<str>, table: (&str, &Arc<ShardKey>), value: Named, weight: u64) {
        let (name, key) = table;
        let mut state = self.0.lock();
        let tables = state.tables.entry(keyspace.clone()).or_default();
        if !tables.contains_key(name) && tables.len() < MAX_TABLES {
            tables.insert(name.into(), Table { key: key.clone(), periods: Default::default() });
        }
        if let Some(table) = tables.get_mut(name) {
            table.key = key.clone();
            table.periods[0].add(value, weight);
        }
    }

    pub(super) fn end_second(&self) {
        let mut state = self.0.lock();
        state.seconds[0] += 1;
        if state.seconds[0] < PERIOD_SECONDS {
            return;
        }
        state.seconds = [0, PERIOD_SECONDS];
        for tables in state.tables.values_mut() {
            tables.retain(|_, table| {
                table.periods.swap(0, 1);
                table.periods[0].clear();
                table.periods[1].total > 0
            });
        }
    }

    /// The hottest first.
    pub fn report(&self, view: &View) -> Vec<HotKey> {
        let (state, mut all) = (self.0.lock(), Vec::new());
        let seconds = state.seconds.iter().sum::<u32>().max(1);
        for (keyspace, tables) in &state.tables {
            let Some(own) = view.keyspaces.get(keyspace) else { continue };
            let map = &own.serving(TabletType::Primary).map;
            for (name, Table { key, periods }) in tables {
                let mut sums = BTreeMap::<&Named, (u64, u64)>::new();
                for (value, weight, samples) in periods.iter().flat_map(Sketch::values) {
                    let sum = sums.entry(value).or_default();
                    *sum = (sum.0 + weight, sum.1 + samples);
                }
                for (value, (weight, samples)) in sums {
                    let share = weight as f64 / (periods[0].total + periods[1].total) as f64;
                    if share < LEAST_SHARE || samples < LEAST_SAMPLES {
                        continue;
                    }
                    let shards = value.lead.iter().flat_map(|lead| match lead {
                        Lead::Id(id) if key.only().is_none() => key.shards_from(&[id], map),
                        Lead::Id(id) | Lead::Shard(id) => map.find(id)..=map.find(id),
                    });
                    all.push(HotKey {
                        keyspace: keyspace.to_string(),
                        table: name.clone(),
                        column: key.columns().take(1).map(|column| column.name.as_str()).collect(),
                        value: shown(&value.bytes),
                        shards: shards.map(|at| map.names()[at].to_string()).collect(),
                        share,
                        statements_per_second: weight as f64 / f64::from(seconds),
                    });
                }
            }
        }
        all.sort_by(|a, b| b.statements_per_second.total_cmp(&a.statements_per_second));
        all.truncate(MAX_REPORTED);
        all
    }
}
