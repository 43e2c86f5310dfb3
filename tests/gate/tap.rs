//! One real MySQL, read in each of the ways that a stream reads it.

use std::num::NonZeroU32;
use std::time::Duration;

use shardgate::internals::binlog::{
    AtEnd, Change, ChunkRows, DUMP_COMMAND, Decoder, Definition, Error, Item, Row,
    SESSION_SETTINGS, dump_request, dump_settings,
};
use shardgate::internals::{GtidSet, ResultColumn, Rows};

use crate::support::client::Client;
use crate::support::demo::Demo;
use crate::support::harness::LEFT;

pub struct Tap {
    pub sql: Client,
    /// Where [`Tap::events`] starts.
    pub position: GtidSet,
    /// The tablet whose binlog is read.
    pub source: &'static str,
    pub demo: Demo,
}

impl Tap {
    pub fn start() -> Self {
        Self::over(Demo::shards(1))
    }

    pub fn over(demo: Demo) -> Self {
        let mut tap =
            Self { sql: demo.root(LEFT), position: GtidSet::default(), source: LEFT, demo };
        tap.sql.ok(SESSION_SETTINGS);
        tap.sql.ok("set global sync_binlog = 0, global innodb_flush_log_at_trx_commit = 0");
        tap.skip();
        tap
    }

    pub fn run(&mut self, statements: &str) {
        for statement in statements.split(';') {
            self.sql.ok(statement);
        }
    }

    /// Moves the position to the end of the binlog.
    pub fn skip(&mut self) {
        self.position = self.sql.ok("select @@global.gtid_executed").parse().unwrap();
    }

    pub fn dump(&self, at_end: AtEnd) -> Client {
        let mut client = self.demo.root(self.source);
        client.ok(&dump_settings(Duration::from_millis(50)));
        client.send(DUMP_COMMAND, &dump_request(&self.position, NonZeroU32::MAX, at_end));
        client
    }

    /// The events since the last call.
    pub fn events(&mut self) -> Vec<Vec<u8>> {
        let mut dump = self.dump(AtEnd::Stop);
        self.skip();
        let event = || match dump.read().unwrap().as_slice() {
            [0, event @ ..] => Some(event.to_vec()),
            [0xfe, ..] => None,
            error => panic!("{}", String::from_utf8_lossy(error)),
        };
        std::iter::from_fn(event).collect()
    }

    pub fn items(&mut self) -> Result<Vec<Item>, Error> {
        let mut items = decode(everything(), self.events())?;
        items.retain(|item| *item != Item::Heartbeat);
        Ok(items)
    }

    /// Runs a request, and returns the result's columns and its rows' packets.
    fn result(&mut self, command: u8, body: &[u8]) -> (Vec<ResultColumn>, Vec<Vec<u8>>) {
        self.sql.send(command, body);
        let count = match self.sql.read().unwrap().as_slice() {
            [count] => *count,
            error => panic!("{}", String::from_utf8_lossy(error)),
        };
        let columns = (0..count).map(|_| ResultColumn::parse(&self.sql.read().unwrap()).unwrap());
        let (columns, reply) = (columns.collect(), self.sql.rows(Default::default()));
        assert_eq!(reply.error, None, "{}", reply.message);
        (columns, reply.rows)
    }

    /// Through the text protocol.
    pub fn select(&mut self, sql: &str) -> Rows {
        let (columns, packets) = self.result(0x03, sql.as_bytes());
        let mut rows = Rows { columns, rows: Vec::new() };
        packets.iter().for_each(|packet| rows.push_text_row(packet).unwrap());
        rows
    }

    pub fn definition(&mut self, table: &str) -> Result<Definition, Error> {
        let [columns, keys] = Definition::queries("commerce", table).map(|sql| self.select(&sql));
        Definition::parse_any("commerce", table, &columns.rows, &keys.rows)?.require_key()
    }

    pub fn chunk(
        &mut self,
        definition: &Definition,
        after: Option<&Row>,
        limit: u64,
    ) -> Result<Vec<Row>, Error> {
        let sql = definition.chunk_query(after, limit)?;
        let id = self.sql.prepare(&sql).unwrap_or_else(|error| panic!("{sql}: {}", error.message));
        let (columns, packets) = self.result(0x17, &[&id[..], &[0, 1, 0, 0, 0]].concat());
        self.sql.send(0x19, &id);
        let rows = ChunkRows::new(definition.table.clone(), &columns)?;
        packets.iter().map(|packet| rows.decode(packet)).collect()
    }

    pub fn copy(&mut self, definition: &Definition, chunk_rows: u64) -> Vec<Row> {
        let mut rows: Vec<Row> = Vec::new();
        loop {
            let last = rows.last().map(|row| definition.key.of(row));
            let chunk = self.chunk(definition, last.as_ref(), chunk_rows).unwrap();
            let Some(first) = chunk.first() else { return rows };
            assert!(!rows.contains(first), "{} repeats {:?}", definition.table, show(first));
            rows.extend(chunk);
        }
    }
}

pub fn everything() -> Decoder {
    Decoder::new(|_, _| true)
}

pub fn decode(
    mut decoder: Decoder,
    pieces: impl IntoIterator<Item: AsRef<[u8]>>,
) -> Result<Vec<Item>, Error> {
    let mut items = Vec::new();
    for piece in pieces {
        decoder.push(piece.as_ref());
        while let Some(item) = decoder.pull()? {
            items.push(item);
        }
    }
    Ok(items)
}

pub fn changes(items: &[Item]) -> impl Iterator<Item = &Change> {
    items.iter().flat_map(|item| match item {
        Item::Rows { changes, .. } => changes.as_slice(),
        _ => &[],
    })
}

pub fn show(row: &Row) -> String {
    let cell = |cell: Option<&[u8]>| String::from_utf8_lossy(cell.unwrap_or(b"NULL")).into_owned();
    row.cells().map(cell).collect::<Vec<_>>().join(",")
}

/// Items as in `( t:-1,a+1,b [drop table t] )`.
pub fn story(items: &[Item]) -> String {
    let words = items.iter().flat_map(|item| match item {
        Item::Begin { .. } => vec!["(".into()],
        Item::Commit => vec![")".into()],
        Item::Heartbeat => Vec::new(),
        Item::Statement(statement) => vec![format!("[{}]", statement.sql)],
        Item::Xa(step) => vec![format!("[{step}]")],
        Item::Rows { table, changes, .. } => {
            let side = |sign, row: &Option<Row>| {
                row.as_ref().map_or(String::new(), |row| format!("{sign}{}", show(row)))
            };
            let word = |Change { before, after }: &Change| {
                format!("{}:{}{}", table.name, side('-', before), side('+', after))
            };
            changes.iter().map(word).collect()
        }
    });
    words.collect::<Vec<String>>().join(" ")
}
