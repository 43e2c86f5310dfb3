//! The decoder on what real servers log.

use std::os::unix::fs::FileExt;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use shardgate::internals::binlog::{AtEnd, Decoder, Error, Item, JsonRows, put_literal};

use crate::samples::{document, samples};
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::LEFT;
use crate::tap::{Tap, changes, decode, everything, story};

const REPLICA: &str = "zone1-0000000101";
const PARTIAL_UPDATE: u8 = 39;
const PAYLOAD: u8 = 40;

impl Tap {
    fn with_table() -> Self {
        let mut tap = Self::start();
        tap.run("create table t (id int primary key, v longtext)");
        tap.skip();
        tap
    }

    fn story_of(&mut self, statements: &str) -> String {
        self.run(statements);
        self.items().map_or_else(|error| error.to_string(), |items| story(&items))
    }

    /// Rows of `t` with ids from 1, in one statement.
    fn fill(&mut self, rows: usize, value: &str) {
        self.run(&format!(
            "insert into t with recursive r (n) as (select 1 union all select n + 1 from r where n < {rows}) \
             select n, {value} from r"
        ));
    }
}

fn count(events: &[Vec<u8>], kind: u8) -> usize {
    events.iter().filter(|event| event[4] == kind).count()
}

#[test]
fn rows_from_before_an_alter_keep_their_old_columns() {
    let mut tap = Tap::with_table();
    tap.run("insert into t values (1, 'a'); flush binary logs");
    tap.run("alter table t drop v, add e enum('x', 'y') first; insert into t values ('y', 2)");
    tap.run("drop table t");
    let tables = tap.items().unwrap().into_iter().filter_map(|item| match item {
        Item::Rows { table, changes, .. } => {
            let mut json = Vec::new();
            JsonRows::new(table).put(changes[0].after.as_ref().unwrap(), &mut json);
            String::from_utf8(json).ok()
        }
        _ => None,
    });
    assert_eq!(tables.collect::<Vec<_>>(), [r#"{"id":1,"v":"a"}"#, r#"{"e":"y","id":2}"#]);
}

#[test]
fn a_replica_logs_the_same_rows_with_generated_columns_and_hidden_ones() {
    let mut tap = Tap::over(Demo::start(&["--shards", "1", "--replicas", "1", "--empty"]));
    let start = tap.position.clone();
    tap.run(
        "set binlog_row_value_options = PARTIAL_JSON; \
         create table t (id int primary key, j json, v int as (id * 2), w text as (j ->> '$[0]'), \
         s int as (id + 1) stored, key ((id + 5)), key ((cast(j as unsigned array)))); \
         insert into t (id, j) values (1, '[1, 2, 3, 4, 5, 6, 7, 8, 9]'); \
         update t set j = json_set(j, '$[0]', 7); update t set id = 2; delete from t",
    );
    let primary = tap.items().unwrap();
    let (mut replica, position) =
        (tap.demo.root(REPLICA), std::mem::replace(&mut tap.position, start));
    let caught_up = format!("select gtid_subset('{position}', @@global.gtid_executed)");
    wait_for("the replica", || (replica.ok(&caught_up) == "1").then_some(()));
    tap.source = REPLICA;
    let relayed = tap.items().unwrap();
    assert_eq!(story(&relayed), story(&primary));
    assert_eq!(relayed, primary);
    assert!(story(&primary).ends_with("( t:-2,[7, 2, 3, 4, 5, 6, 7, 8, 9],4,7,3 )"));
}

#[test]
fn positions_follow_the_servers_with_and_without_tags() {
    let mut tap = Tap::with_table();
    let (mut position, other) = (tap.position.clone(), "0a0b0c0d-1111-2222-3333-fffefdfcfb80");
    let mut sources = vec![format!("{other}:7"), "automatic".into()];
    if tap.sql.ok("select 0 /*!80300 + 1 */") == "1" {
        sources.extend([format!("{other}:a_tag:9000000000000000000"), "automatic:b".into()]);
        sources.push("automatic".into());
    }
    for (id, source) in sources.iter().enumerate() {
        tap.run(&format!(
            "set gtid_next = '{source}', original_commit_timestamp = 1234567890123456"
        ));
        tap.run(&format!("insert into t values ({id}, 'a'); set gtid_next = automatic"));
        let items = tap.items().unwrap();
        assert_eq!(story(&items), format!("( t:+{id},a )"));
        let Item::Begin { gtid, committed_micros } = &items[0] else { panic!() };
        position.insert(gtid);
        assert_eq!((&position, *committed_micros), (&tap.position, 1_234_567_890_123_456));
    }
    let (mut dump, mut decoder) = (tap.dump(AtEnd::Wait), everything());
    let first = std::iter::repeat_with(|| {
        decoder.push(&dump.read().unwrap()[1..]);
        decoder.pull().unwrap()
    });
    assert_eq!(first.flatten().next(), Some(Item::Heartbeat));
}

#[test]
fn statements_arrive_as_utf8_with_their_database() {
    let mut tap = Tap::start();
    tap.run("set names latin1, sql_mode = 'ANSI_QUOTES', auto_increment_increment = 2");
    assert_eq!(tap.sql.query(b"create table caf\xe9 (a int)").error, None);
    tap.run("set names utf8mb4");
    assert_eq!(tap.sql.query(b"create table b (a binary default _binary'\xff')").error, None);
    let items = tap.items().unwrap();
    let [_, Item::Statement(first), _, _, Item::Statement(second), _] = &items[..] else {
        panic!()
    };
    assert_eq!((&*first.database, &*first.sql), ("commerce", "create table café (a int)"));
    assert!(first.dialect.ansi_quotes && !first.lossy && second.lossy);

    // The server writes these two statements itself.
    tap.run("set names latin1, sql_mode = ''");
    assert_eq!(tap.sql.query(b"create table \xe9 (a int) select 5 a").error, None);
    assert_eq!(tap.sql.query(b"drop table \xe9").error, None);
    assert_eq!(
        story(&tap.items().unwrap()),
        "( [CREATE TABLE `é` (\n  `a` int DEFAULT NULL\n)] é:+5 ) \
         ( [DROP TABLE `é` /* generated by server */] )"
    );
}

#[test]
fn changes_that_were_rolled_back_are_never_delivered_silently() {
    let mut tap = Tap::with_table();
    assert_eq!(
        tap.story_of(
            "set global binlog_checksum = NONE; begin; insert into t values (1, 'a'); savepoint abc; \
             insert into t values (2, 'b'); rollback to abc; insert into t values (3, 'c'); commit"
        ),
        "( t:+1,a t:+3,c )"
    );
    // A server that enforces GTID consistency logs no rollback, so one is forged.
    tap.run("begin; delete from t; savepoint abc; commit");
    let mut log = tap.events().concat();
    let at = log.windows(15).position(|bytes| bytes == b"SAVEPOINT `abc`").unwrap();
    log[at..at + 15].copy_from_slice(b"ROLLBACK TO `a`");
    assert_eq!(
        decode(everything(), [log]),
        Err(Error::LoggedRollback { table: "commerce.t".into() })
    );

    let xa = |id, end| format!("xa start 'x'; insert into t values ({id}, 'x'); xa end 'x'; {end}");
    assert_eq!(
        tap.story_of(&xa(5, "xa commit 'x' one phase")),
        "( [XA START X'78',X'',1] t:+5,x [XA COMMIT ONE PHASE] )"
    );
    assert_eq!(
        tap.story_of(&xa(6, "xa prepare 'x'; xa rollback 'x'")),
        "( [XA START X'78',X'',1] t:+6,x [XA PREPARE] ) ( [XA ROLLBACK X'78',X'',1] )"
    );
}

#[test]
fn a_setting_that_loses_data_is_named_unless_the_table_is_not_wanted() {
    let mut tap = Tap::with_table();
    tap.run("create table other (a int); insert into t values (1, 'a')");
    for (scope, name, bad, good) in [
        ("global", "binlog_row_metadata", "MINIMAL", "FULL"),
        ("session", "binlog_row_image", "MINIMAL", "FULL"),
        ("session", "binlog_format", "STATEMENT", "ROW"),
    ] {
        tap.skip();
        tap.run(&format!("set {scope} {name} = {bad}; update t set v = '{name}'"));
        tap.run(&format!("set {scope} {name} = {good}; insert into other values (1)"));
        let events = tap.events();
        let error = decode(everything(), &events).unwrap_err().to_string();
        assert!(error.contains(&format!("set {name}={good}")), "{error}");
        let others = decode(
            Decoder::new(|database, table| (database, table) == ("commerce", "other")),
            &events,
        );
        let expected = Ok("( ) ( other:+1 )".into());
        assert_eq!(others.map(|items| story(&items)), expected);
    }
    let harmless = "set global binlog_checksum = NONE, session binlog_rows_query_log_events = ON; \
        update t set v = 'a'; set binlog_transaction_compression = ON; update t set v = 'b'; \
        set global binlog_checksum = CRC32; update t set v = 'c'";
    assert_eq!(tap.story_of(harmless), "( t:-1,binlog_format+1,a ) ( t:-1,a+1,b ) ( t:-1,b+1,c )");
}

#[test]
fn a_byte_that_rots_on_disk_fails_its_checksum() {
    let mut tap = Tap::with_table();
    tap.run("insert into t values (1, 'sound')");
    let file = tap.sql.ok("show binary logs").rsplit(' ').next().unwrap().to_owned();
    let path = tap.demo.dir.join(LEFT).join("data").join(file.split(',').next().unwrap());
    let at = std::fs::read(&path).unwrap().windows(5).position(|bytes| bytes == b"sound").unwrap();
    std::fs::File::options().write(true).open(path).unwrap().write_at(b"r", at as u64).unwrap();
    assert!(matches!(tap.items(), Err(Error::Checksum { .. })));
}

#[test]
fn a_compressed_transaction_streams_in_pieces_and_commits_only_when_verified() {
    let mut tap = Tap::with_table();
    let value = "concat(repeat(sha2(n, 256), 500), hex(random_bytes(500)))";
    tap.run("set binlog_transaction_compression = ON");
    tap.fill(900, value);
    let definition = tap.definition("t").unwrap();
    let (events, copy) = (tap.events(), tap.copy(&definition, 1000));
    assert_eq!(count(&events, PAYLOAD), 1);
    let mut bytes = events.concat();
    for piece in [7, 4096, bytes.len()] {
        let items = decode(everything().with_event_limit(100_000), bytes.chunks(piece)).unwrap();
        assert!(changes(&items).map(|change| change.after.as_ref().unwrap()).eq(&copy));
        assert_eq!(items.last(), Some(&Item::Commit));
    }
    let small = decode(everything().with_event_limit(10_000), &events);
    assert!(matches!(small, Err(Error::EventTooLarge { limit: 10_000, .. })));

    let (mut waiting, (head, tail)) = (everything(), bytes.split_at(bytes.len() / 2));
    waiting.push(head);
    while waiting.pull().unwrap().is_some() {}
    (0..100).for_each(|_| assert_eq!(waiting.pull(), Ok(None)));
    assert_eq!(decode(waiting, [tail]).unwrap().last(), Some(&Item::Commit));

    let last = bytes.pop().unwrap();
    let mut decoder = everything();
    decoder.push(&bytes);
    let early: Vec<Item> = std::iter::from_fn(|| decoder.pull().unwrap()).collect();
    assert!(changes(&early).count() == 900 && !early.contains(&Item::Commit));
    decoder.push(&[!last]);
    assert!(matches!(decoder.pull(), Err(Error::Checksum { .. })));
}

#[test]
fn partial_json_updates_give_the_whole_document() {
    let (mut tap, mut random) = (Tap::start(), StdRng::seed_from_u64(1));
    tap.run("create table t (id int primary key, a json, n json, b json)");
    tap.run("set binlog_row_value_options = PARTIAL_JSON");
    let start = r#"json_object('pad', repeat('x', 900), 'a', json_array(1, json_array(2, 3), 4), 'o', json_object('k', 1.50, 'é "\n', 2))"#;
    let paths = [
        "$.a[0]",
        "$.a[1][1]",
        "$.a[9]",
        "$.a[last]",
        "$.a[last-1]",
        "$.a[last-9]",
        "$.a[1][last]",
        "$.o.k",
        "$.o.k[0]",
        "$.o.k[1]",
        "$[0].o.k",
        "$.o[last].k",
        "$.o.zz",
        "$.o.é",
        "$.b",
        "$.o",
        r#"$.o."é \\"\\n""#,
        r#"$."a.b[""#,
        r#"$."""#,
    ];
    let definition = tap.definition("t").unwrap();
    let mut expected = Vec::new();
    for round in 0..400 {
        if round % 4 == 0 {
            tap.run(&format!("delete from t; insert into t values (1, {start}, null, {start}), (2, null, '1', {start})"));
            expected.extend(tap.chunk(&definition, None, 2).unwrap());
        }
        let [a, b] = ["a", "b"].map(|column| {
            (0..random.random_range(0..4)).fold(column.to_owned(), |inner, _| {
                let path = paths.choose(&mut random).unwrap();
                match *["set", "set", "replace", "remove"].choose(&mut random).unwrap() {
                    "remove" => format!("json_remove({inner}, '{path}')"),
                    verb => format!(
                        "json_{verb}({inner}, '{path}', {})",
                        document(&mut random, round % 2)
                    ),
                }
            })
        });
        tap.sql.ok(&format!("update t set a = {a}, b = {b}, id = id + 2 order by id desc"));
        expected.extend(tap.chunk(&definition, None, 2).unwrap().into_iter().rev());
    }
    let events = tap.events();
    assert!(count(&events, PARTIAL_UPDATE) > 200);
    let items = decode(everything(), &events).unwrap();
    let logged: Vec<_> = changes(&items).filter_map(|change| change.after.as_ref()).collect();
    assert_eq!(logged.len(), expected.len());
    for (logged, expected) in logged.into_iter().zip(&expected) {
        assert_eq!(crate::tap::show(logged), crate::tap::show(expected));
    }
}

/// Checksums are off, so that the damage reaches the code behind them.
#[test]
fn damaged_events_never_panic() {
    let (mut tap, mut random) = (Tap::start(), StdRng::seed_from_u64(1));
    tap.run("set global binlog_checksum = NONE, session binlog_row_value_options = PARTIAL_JSON");
    let mut logs = Vec::new();
    for (index, group) in samples(&mut random, 80_000).chunks(8).enumerate() {
        let columns =
            group.iter().enumerate().map(|(at, sample)| format!("c{at} {}", sample.column_type));
        let values: Vec<&str> =
            group.iter().map(|sample| &**sample.values.last().unwrap()).collect();
        tap.sql.ok(&format!(
            "create table t (id int primary key, j json, {})",
            columns.collect::<Vec<_>>().join(",")
        ));
        if index % 3 == 0 {
            tap.run("set @unused = 0 /*!80300 , gtid_next = 'automatic:tag' */");
        }
        tap.run(&format!("set binlog_transaction_compression = {}; begin", index % 4 == 0));
        tap.run(&format!(
            "insert into t values (1, json_array({}, repeat('x', 99)), {})",
            document(&mut random, 3),
            values.join(",")
        ));
        tap.run("savepoint s; update t set j = json_set(j, '$[0].a', 1, '$[5]', 2.5); commit");
        tap.run("set gtid_next = automatic; drop table t");
        logs.push(tap.events());
    }
    let rounds = std::env::var("SHARDGATE_ROUNDS").map_or(4000, |rounds| rounds.parse().unwrap());
    let mut refused = 0;
    for _ in 0..rounds {
        let mut events = logs.choose(&mut random).unwrap().clone();
        for _ in 0..random.random_range(1..4) {
            let index = random.random_range(0..events.len());
            let (event, byte) = (&mut events[index], random.random());
            let at = random.random_range(4..event.len());
            match random.random_range(0..8) {
                0 => event.truncate(at.max(19)),
                1 => event.insert(at, byte),
                2 => event[at..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
                _ => {
                    event[at] =
                        *[0, 1, 0x7f, 0x80, 0xfe, byte, event[at] ^ 1].choose(&mut random).unwrap()
                }
            }
            if random.random_bool(0.95) {
                let length = event.len() as u32;
                event[9..13].copy_from_slice(&length.to_le_bytes());
            }
        }
        let items = decode(everything(), &events).inspect_err(|_| refused += 1);
        for item in items.unwrap_or_default() {
            let Item::Rows { table, changes, .. } = item else { continue };
            for row in changes.iter().filter_map(|change| change.after.as_ref()) {
                JsonRows::new(table.clone()).put(row, &mut Vec::new());
                for (column, cell) in table.columns.iter().zip(row.cells()) {
                    put_literal(column, cell, &mut Vec::new()).ok();
                }
            }
        }
    }
    assert!(0 < refused && refused < rounds);
}
