//! A stream as the JSON lines that `shardgate stream` prints.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Engine;
use super::error::Result;
use super::filter::Filter;
use super::merge::{Output, Request, Stream};
use super::position::ShardPosition;
use super::ranking::Preference;
use super::shard_stream::{Event, Mark};
use crate::binlog::{Change, JsonRows, Table, put_json_string};
use crate::topology::names::TabletType;

const FLUSH_BYTES: usize = 64 << 10;
/// An empty line goes out this often, by which either side notices that the other is gone.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// The body of `POST /api/stream`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Arguments {
    pub vgtid: Vec<ShardPosition>,
    pub tables: Vec<String>,
    pub tablet_types: Vec<TabletType>,
    pub cells: Vec<String>,
    pub minimize_skew: bool,
    pub stop_on_reshard: bool,
}

#[derive(Default)]
struct Writer {
    out: Vec<u8>,
    tables: HashMap<String, (Arc<Table>, JsonRows)>,
}

impl Writer {
    fn line(&mut self, value: serde_json::Value) {
        // `op` comes first, so that a reader can tell lines apart by how they start.
        self.out.extend_from_slice(format!("{{\"op\":{}", value["op"]).as_bytes());
        for (key, value) in value.as_object().into_iter().flatten().filter(|(key, _)| *key != "op")
        {
            self.out.extend_from_slice(format!(",\"{key}\":{value}").as_bytes());
        }
        self.out.extend_from_slice(b"}\n");
    }

    fn start(out: &mut Vec<u8>, op: &str, shard: &ShardPosition) {
        for piece in [
            "{\"op\":\"",
            op,
            "\",\"keyspace\":\"",
            &shard.keyspace,
            "\",\"shard\":\"",
            &shard.shard,
            "\",",
        ] {
            out.extend_from_slice(piece.as_bytes());
        }
    }

    fn commit(&mut self, shard: &ShardPosition, mark: Option<&Mark>, vgtid: &[ShardPosition]) {
        Self::start(&mut self.out, "commit", shard);
        self.out.extend_from_slice(b"\"tablet\":");
        // Writing to memory does not fail.
        serde_json::to_writer(&mut self.out, &mark.and_then(|mark| mark.tablet.as_deref())).ok();
        self.out.extend_from_slice(b",\"vgtid\":");
        serde_json::to_writer(&mut self.out, vgtid).ok();
        self.out.extend_from_slice(b"}\n");
    }

    fn rows(
        &mut self,
        shard: &ShardPosition,
        table: &Arc<Table>,
        changes: &[Change],
        copied: bool,
    ) {
        if !self
            .tables
            .get(&table.name)
            .is_some_and(|(known, _)| Arc::ptr_eq(known, table) || known == table)
        {
            if self.tables.len() >= 10_000 {
                self.tables.clear();
            }
            self.tables.insert(table.name.clone(), (table.clone(), JsonRows::new(table.clone())));
        }
        let (Some((_, writer)), out) = (self.tables.get(&table.name), &mut self.out) else {
            return;
        };
        for Change { before, after } in changes {
            let op = match (before, after) {
                _ if copied => "copy",
                (None, _) => "insert",
                (_, None) => "delete",
                _ => "update",
            };
            Self::start(out, op, shard);
            out.extend_from_slice(b"\"table\":");
            put_json_string(&table.name, out);
            for (key, row) in [(",\"before\":", before), (",\"after\":", after)] {
                out.extend_from_slice(key.as_bytes());
                match row {
                    Some(row) => writer.put(row, out),
                    None => out.extend_from_slice(b"null"),
                }
            }
            out.extend_from_slice(b"}\n");
        }
    }

    fn write(&mut self, output: &Output, vgtid: &[ShardPosition]) {
        match output {
            Output::Shard(index, event) => match (event, &vgtid[*index]) {
                (Event::Rows { table, changes, copied, .. }, shard) => {
                    self.rows(shard, table, changes, *copied)
                }
                (Event::Commit(mark) | Event::Advance(mark), shard) => {
                    self.commit(shard, Some(mark), vgtid)
                }
                (Event::Ddl { statement, mark, .. }, shard) => {
                    self.line(json!({ "op": "ddl", "keyspace": shard.keyspace, "shard": shard.shard, "statement": statement.sql }));
                    self.commit(shard, Some(mark), vgtid);
                }
                _ => {}
            },
            Output::CopyCompleted => {
                for keyspace in
                    std::collections::BTreeSet::from_iter(vgtid.iter().map(|shard| &shard.keyspace))
                {
                    self.line(json!({ "op": "copy_completed", "keyspace": keyspace }));
                }
            }
            Output::Resharded(_) => {
                vgtid.last().into_iter().for_each(|shard| self.commit(shard, None, vgtid))
            }
        }
    }
}

/// The lines, in pieces. The stream ends when the receiver is dropped; a failure is its last line.
pub fn open(engine: &Arc<Engine>, arguments: Arguments) -> Result<mpsc::Receiver<Bytes>> {
    let Arguments { vgtid, tables, tablet_types, cells, minimize_skew, stop_on_reshard } =
        arguments;
    let request = Request {
        consumer: "shardgate stream".into(),
        account: None,
        vgtid,
        filter: Filter::parse(tables.iter().map(|table| (table.as_str(), "")))?,
        preference: Preference { kinds: tablet_types, cells },
        tables_to_copy: Vec::new(),
        minimize_skew,
        stop_on_reshard,
    };
    let (mut stream, (sender, lines)) = (Stream::new(engine, request)?, mpsc::channel(2));
    engine.runtime.spawn(async move {
        let mut writer = Writer::default();
        let beat = async {
            while timeout(HEARTBEAT, sender.closed()).await.is_err() {
                sender.try_send(Bytes::from_static(b"\n")).ok();
            }
        };
        let pump = async {
            stream.start().await?;
            stream
                .warnings
                .iter()
                .for_each(|warning| writer.line(json!({ "op": "warning", "message": warning })));
            loop {
                let ready = stream.ready()?;
                if (ready.is_none() && !writer.out.is_empty()) || writer.out.len() >= FLUSH_BYTES {
                    sender.send(std::mem::take(&mut writer.out).into()).await.ok();
                }
                let output = match ready {
                    Some(output) => output,
                    None => stream.next().await?,
                };
                writer.write(&output, &stream.vgtid);
                if stop_on_reshard && matches!(output, Output::Resharded(_)) {
                    return Ok(());
                }
            }
        };
        let outcome: Result<()> = tokio::select! { outcome = pump => outcome, () = beat => return };
        writer.line(outcome.map_or_else(
            |error| json!({ "op": "error", "message": error.message }),
            |()| json!({ "op": "end" }),
        ));
        sender.send(writer.out.into()).await.ok();
    });
    Ok(lines)
}
