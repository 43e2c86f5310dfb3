//! `VStream`: the engine's events in the order and the form that Vitess gives them.
//! A response holds one transaction at most, and nothing else is sent inside one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt, poll_fn};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::Status;

use super::Service;
use super::api::binlogdata::{
    self, FieldEvent, RowChange, RowEvent, ShardGtid, TableLastPk, VEvent, VEventType, VGtid,
};
use super::api::query::{self, Field, QueryResult};
use super::api::topodata;
use super::api::vtgate::{VStreamFlags, VStreamRequest, VStreamResponse};
use crate::binlog::{Change, Row, Table};
use crate::clock;
use crate::gate::accounts::Account;
use crate::topology::names::TabletType;
use crate::vstream::error::{Error, Kind, Result};
use crate::vstream::filter::{Filter, Pattern};
use crate::vstream::journal::Journal;
use crate::vstream::merge::{Output, Request, Stream};
use crate::vstream::position::{KeyValue, ShardPosition, TableCopy, gtid_text};
use crate::vstream::ranking::Preference;
use crate::vstream::shard_stream::Event;

/// Well under the 4 MiB that clients take by default. A larger row goes alone.
const RESPONSE_BYTES: usize = 512 << 10;

pub type Responses = BoxStream<'static, std::result::Result<VStreamResponse, Status>>;

impl From<Error> for Status {
    fn from(Error { kind, message }: Error) -> Self {
        match kind {
            Kind::Invalid => Self::invalid_argument(message),
            Kind::Denied => Self::permission_denied(message),
            Kind::Precondition => Self::failed_precondition(message),
            Kind::Exhausted => Self::resource_exhausted(message),
            Kind::Internal => Self::internal(message),
        }
    }
}

fn read_position(entry: ShardGtid) -> ShardPosition {
    let table = |table: TableLastPk| {
        let QueryResult { fields, mut rows, .. } = table.lastpk.unwrap_or_default();
        let query::Row { lengths, values } = rows.pop().unwrap_or_default();
        let value = |(field, cell): (&Field, Option<&[u8]>)| {
            KeyValue::new(&field.name, field.r#type, cell.unwrap_or_default())
        };
        TableCopy {
            table_name: table.table_name,
            lastpk: fields.iter().zip(Row { lengths, values }.cells()).map(value).collect(),
        }
    };
    let ShardGtid { keyspace, shard, gtid, table_p_ks } = entry;
    ShardPosition { keyspace, shard, gtid, table_p_ks: table_p_ks.into_iter().map(table).collect() }
}

fn write_position(entry: &ShardPosition) -> ShardGtid {
    let table = |TableCopy { table_name, lastpk }: &TableCopy| {
        let field = |value: &KeyValue| Field {
            name: value.name.clone(),
            r#type: value.kind,
            ..Field::default()
        };
        let key = || QueryResult {
            fields: lastpk.iter().map(field).collect(),
            rows: vec![write_row(
                &lastpk.iter().map(|value| Some(value.value.as_bytes())).collect(),
            )],
            ..QueryResult::default()
        };
        TableLastPk { table_name: table_name.clone(), lastpk: (!lastpk.is_empty()).then(key) }
    };
    let ShardPosition { keyspace, shard, gtid, table_p_ks } = entry;
    ShardGtid {
        keyspace: keyspace.clone(),
        shard: shard.clone(),
        gtid: gtid.clone(),
        table_p_ks: table_p_ks.iter().map(table).collect(),
    }
}

fn write_row(row: &Row) -> query::Row {
    query::Row { lengths: row.lengths.clone(), values: row.values.clone() }
}

fn fields(table: &Table) -> Vec<Field> {
    let field = |column: &crate::binlog::Column| Field {
        name: column.name.clone(),
        r#type: column.kind as i32,
        table: table.name.clone(),
        org_table: table.name.clone(),
        database: table.database.clone(),
        org_name: column.name.clone(),
        column_length: column.length,
        charset: column.collation.into(),
        decimals: column.decimals,
        flags: column.flags,
        column_type: column.column_type.clone(),
    };
    table.columns.iter().map(field).collect()
}

struct Writer {
    flags: VStreamFlags,
    sender: mpsc::Sender<std::result::Result<VStreamResponse, Status>>,
    events: Vec<VEvent>,
    bytes: usize,
    /// Of the transaction under way.
    timestamp: i64,
    shard: ShardPosition,
    /// The definitions that the consumer has, by keyspace, shard and table.
    sent: HashMap<[String; 3], Arc<Table>>,
}

impl Writer {
    fn push(&mut self, kind: VEventType, fill: impl FnOnce(&mut VEvent)) {
        let mut event = VEvent {
            r#type: kind.into(),
            timestamp: self.timestamp,
            current_time: clock::since_epoch().as_nanos() as i64,
            keyspace: self.shard.keyspace.clone(),
            shard: self.shard.shard.clone(),
            ..VEvent::default()
        };
        fill(&mut event);
        self.events.push(event);
    }

    fn push_vgtid(&mut self, vgtid: &[ShardPosition]) {
        self.push(VEventType::Vgtid, |event| {
            event.vgtid = Some(VGtid { shard_gtids: vgtid.iter().map(write_position).collect() })
        });
    }

    async fn flush(&mut self) {
        self.bytes = 0;
        if !self.events.is_empty() {
            self.sender
                .send(Ok(VStreamResponse { events: std::mem::take(&mut self.events) }))
                .await
                .ok();
        }
    }

    /// Ends a response with an event that belongs to no shard.
    async fn send_alone(&mut self, kind: VEventType) {
        (self.shard, self.timestamp) = (ShardPosition::default(), clock::epoch_seconds() as i64);
        self.push(kind, |_| {});
        self.flush().await;
    }

    async fn rows(&mut self, table: &Arc<Table>, changes: &[Change]) {
        let (keyspace, shard) = (self.shard.keyspace.clone(), self.shard.shard.clone());
        let table_name = if self.flags.exclude_keyspace_from_table_name {
            table.name.clone()
        } else {
            format!("{keyspace}.{}", table.name)
        };
        if self.sent.len() >= 100_000 {
            self.sent.clear();
        }
        let known =
            self.sent.insert([keyspace.clone(), shard.clone(), table.name.clone()], table.clone());
        if !known.is_some_and(|known| Arc::ptr_eq(&known, table) || known == *table) {
            let (table_name, keyspace, shard) =
                (table_name.clone(), keyspace.clone(), shard.clone());
            let described = FieldEvent {
                table_name,
                fields: fields(table),
                keyspace,
                shard,
                enum_set_string_values: true,
            };
            self.bytes += prost::Message::encoded_len(&described);
            self.push(VEventType::Field, |event| event.field_event = Some(described));
        }
        let mut is_open = false;
        for change in changes {
            let change = RowChange {
                before: change.before.as_ref().map(write_row),
                after: change.after.as_ref().map(write_row),
            };
            let size = prost::Message::encoded_len(&change) + 8;
            if self.bytes + size > RESPONSE_BYTES && self.bytes > 0 {
                self.flush().await;
                is_open = false;
            }
            if !std::mem::replace(&mut is_open, true) {
                let rows = RowEvent {
                    table_name: table_name.clone(),
                    keyspace: keyspace.clone(),
                    shard: shard.clone(),
                    ..RowEvent::default()
                };
                self.bytes += 2 * prost::Message::encoded_len(&rows) + 32;
                self.push(VEventType::Row, |event| event.row_event = Some(rows));
            }
            self.bytes += size;
            if let Some(rows) = self.events.last_mut().and_then(|event| event.row_event.as_mut()) {
                rows.row_changes.push(change);
            }
        }
    }

    fn push_journal(&mut self, journal: &Journal) {
        let keyspace = || journal.keyspace.clone();
        let target = |(shard, gtids): &(crate::routing::range::ShardName, _)| ShardGtid {
            keyspace: keyspace(),
            shard: shard.to_string(),
            gtid: gtid_text(gtids),
            table_p_ks: Vec::new(),
        };
        let journal = binlogdata::Journal {
            id: journal.id as i64,
            migration_type: binlogdata::MigrationType::Shards.into(),
            shard_gtids: journal.targets.iter().map(target).collect(),
            participants: journal
                .sources
                .iter()
                .map(|shard| binlogdata::KeyspaceShard {
                    keyspace: keyspace(),
                    shard: shard.to_string(),
                })
                .collect(),
            source_workflows: vec![journal.workflow.clone()],
            ..Default::default()
        };
        self.push(VEventType::Journal, |event| event.journal = Some(journal));
    }

    async fn write(&mut self, output: &Output, vgtid: &[ShardPosition]) {
        let (index, event) = match output {
            Output::Shard(index, event) => (*index, event),
            Output::CopyCompleted => return self.send_alone(VEventType::CopyCompleted).await,
            Output::Resharded(journal) => {
                self.shard.keyspace.clone_from(&journal.keyspace);
                self.shard.shard =
                    journal.sources.first().map(ToString::to_string).unwrap_or_default();
                self.timestamp = clock::epoch_seconds() as i64;
                self.push(VEventType::Begin, |_| {});
                if self.flags.stop_on_reshard || self.flags.include_reshard_journal_events {
                    self.push_journal(journal);
                }
                self.push_vgtid(vgtid);
                self.push(VEventType::Commit, |_| {});
                return self.flush().await;
            }
        };
        self.shard.keyspace.clone_from(&vgtid[index].keyspace);
        self.shard.shard.clone_from(&vgtid[index].shard);
        match event {
            Event::Begin { micros, .. } | Event::Ddl { micros, .. } => {
                self.timestamp = (micros / 1_000_000) as i64
            }
            Event::Advance(_) | Event::CopyCompleted => {
                self.timestamp = clock::epoch_seconds() as i64
            }
            _ => {}
        }
        if matches!(event, Event::Commit(_) | Event::Ddl { .. } | Event::Advance(_)) {
            self.push_vgtid(vgtid);
        }
        match event {
            Event::Begin { .. } => return self.push(VEventType::Begin, |_| {}),
            Event::Rows { table, changes, .. } => return self.rows(table, changes).await,
            Event::Commit(_) => self.push(VEventType::Commit, |_| {}),
            Event::Ddl { statement, .. } => {
                self.push(VEventType::Ddl, |event| event.statement.clone_from(&statement.sql))
            }
            Event::Advance(_) => self.push(VEventType::Other, |_| {}),
            Event::CopyCompleted => self.push(VEventType::CopyCompleted, |_| {}),
            Event::Idle | Event::Journal(..) | Event::Handover(_) => {}
        }
        self.flush().await;
    }

    async fn pump(&mut self, mut stream: Stream) -> Result<()> {
        let interval = Duration::from_secs(
            Some(self.flags.heartbeat_interval)
                .filter(|seconds| *seconds > 0)
                .unwrap_or(u32::MAX)
                .into(),
        );
        {
            let mut starting = std::pin::pin!(stream.start());
            while timeout(interval, &mut starting).await.ok().transpose()?.is_none() {
                self.send_alone(VEventType::Heartbeat).await;
            }
        }
        loop {
            match timeout(interval, stream.next()).await.ok().transpose()? {
                Some(output) => {
                    self.write(&output, &stream.vgtid).await;
                    if self.flags.stop_on_reshard && matches!(output, Output::Resharded(_)) {
                        return Ok(());
                    }
                }
                None if stream.is_inside_transaction() => {}
                None => self.send_alone(VEventType::Heartbeat).await,
            }
        }
    }
}

pub fn open(
    service: &Service,
    account: Arc<Account>,
    request: VStreamRequest,
) -> Result<Responses> {
    let kinds = match request.tablet_type() {
        topodata::TabletType::Unknown | topodata::TabletType::Primary => vec![TabletType::Primary],
        topodata::TabletType::Replica => {
            [&[TabletType::Replica], &service.gate.settings().read_fallback[..]].concat()
        }
        topodata::TabletType::Rdonly => {
            [&[TabletType::Rdonly], &service.gate.settings().read_fallback[..]].concat()
        }
        _ => return Err(Kind::Invalid.with("tablet_type must be PRIMARY, REPLICA or RDONLY")),
    };
    let (flags, rules) =
        (request.flags.unwrap_or_default(), request.filter.unwrap_or_default().rules);
    let cells = flags
        .cells
        .split(',')
        .map(str::trim)
        .filter(|cell| !cell.is_empty())
        .map(String::from)
        .collect();
    let request = Request {
        consumer: format!("{} over gRPC", account.credentials.user),
        account: Some(account.clone()),
        vgtid: request
            .vgtid
            .unwrap_or_default()
            .shard_gtids
            .into_iter()
            .map(read_position)
            .collect(),
        filter: Filter::parse(
            rules.iter().map(|rule| (rule.r#match.as_str(), rule.filter.as_str())),
        )?,
        preference: Preference { kinds, cells },
        tables_to_copy: flags
            .tables_to_copy
            .iter()
            .map(|table| Pattern::new(table))
            .collect::<Result<_>>()?,
        minimize_skew: flags.minimize_skew,
        stop_on_reshard: flags.stop_on_reshard,
    };
    let (stream, (sender, mut responses)) =
        (Stream::new(&service.engine, request)?, mpsc::channel(4));
    let (events, bytes, timestamp, shard, sent) = Default::default();
    let mut writer = Writer { flags, sender, events, bytes, timestamp, shard, sent };
    let gate = service.gate.clone();
    let revoked = async move {
        while gate.is_current(&account) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Err(Kind::Denied.with("this account has been changed or removed"))
    };
    let task = service.engine.spawn(async move {
        if let Err(error) =
            tokio::select! { ended = writer.pump(stream) => ended, ended = revoked => ended }
        {
            writer.sender.send(Err(error.into())).await.ok();
        }
    });
    Ok(poll_fn(move |context| {
        let _ends_with_the_call = &task;
        responses.poll_recv(context)
    })
    .boxed())
}
