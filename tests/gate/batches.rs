//! Reads in a batch get the very bytes that they would get alone, whatever happens around them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::client::{APP, Client, DEPRECATE_EOF, Login, SESSION_TRACK, integers};
use crate::support::demo::{Demo, PATIENT, wait_for};
use crate::support::harness::LEFT;
use crate::support::process::{StopOnDrop, setting};

const CLIENTS: usize = 12;

/// A value as a literal, and as a parameter of some type.
#[derive(Clone, Debug)]
struct Spelling {
    sql: Vec<u8>,
    kind: [u8; 2],
    bound: Vec<u8>,
}

fn string(bytes: &[u8], kind: u8) -> Spelling {
    let sql = match kind {
        0xfc => format!("x'{}'", hex::encode(bytes)).into(),
        _ => [b"'", bytes, b"'"].concat(),
    };
    Spelling { sql, kind: [kind, 0], bound: [&[bytes.len() as u8], bytes].concat() }
}

fn texts(all: &[&str]) -> Vec<Spelling> {
    all.iter().map(|text| string(text.as_bytes(), 0xfd)).collect()
}

fn numbers(all: &[i128]) -> Vec<Spelling> {
    let number = |value: &i128| Spelling {
        sql: value.to_string().into(),
        kind: [8, if *value > i64::MAX.into() { 0x80 } else { 0 }],
        bound: (*value as u64).to_le_bytes().into(),
    };
    all.iter().map(number).collect()
}

/// A type of key, the values that its table has, and those that are asked for besides.
struct KeyType {
    declared: String,
    stored: Vec<Spelling>,
    others: Vec<Spelling>,
}

fn text_key(declared: String) -> KeyType {
    let stored = texts(&["a", "B", "é", "ss", "ch", "", "1", "zoë", "c ", "i", "aa", "?"]);
    let mut others = texts(&[
        "A",
        "b",
        "e",
        "ß",
        "CH",
        " ",
        "a ",
        "c",
        "zoe",
        "y",
        "j",
        "å",
        "nobody",
        "far too long",
    ]);
    others.extend([string(b"a", 0xfc), string(b"\xff", 0xfe)].into_iter().chain(numbers(&[0, 1])));
    KeyType { declared, stored, others }
}

fn key_types() -> Vec<KeyType> {
    let key =
        |declared: &str, stored, others| KeyType { declared: declared.into(), stored, others };
    let edges = [
        -1 << 63,
        -8_388_608,
        -128,
        -1,
        0,
        1,
        2,
        3,
        127,
        255,
        (1 << 53) + 1,
        (1 << 63) - 1,
        (1 << 64) - 1,
    ];
    let absent = || {
        [
            numbers(&[4, 5, 1 << 53, 1 << 63]),
            texts(&["1", "02", "3x", "", "1.0", "9007199254740993"]),
        ]
        .concat()
    };
    let mut all = Vec::new();
    for name in [
        "tinyint",
        "smallint unsigned",
        "mediumint",
        "int(5) zerofill",
        "bigint",
        "bigint unsigned",
    ] {
        all.push(key(name, numbers(&edges), absent()));
    }
    for name in ["binary(2)", "varbinary(3)"] {
        let bytes = [&b"ab"[..], b"a", b"\xff\xfe", b"a\x01", b""];
        let others =
            [bytes.map(|own| string(own, 0xfe)).into(), texts(&["AB", "a ", "abcd", "é"])].concat();
        all.push(key(name, bytes.map(|own| string(own, 0xfc)).into(), others));
    }
    let days = || texts(&["2024-02-28", "2024-02-29", "1999-12-31", "0001-01-01"]);
    for name in ["date", "datetime"] {
        all.push(key(
            name,
            days(),
            texts(&["2024-02-30", "2024-03-01", "2024-2-28", "0000-00-00", "soon"]),
        ));
    }
    all.push(key("decimal(5, 1)", numbers(&[1, 2]), texts(&["1", "1.5"])));
    all.extend(
        ["char(5)", "varchar(5)", "varchar(5) charset latin1"].map(|name| text_key(name.into())),
    );
    all
}

/// `{}` stands for the table. Each `?` gets a value of the key.
const SHAPES: [&str; 7] = [
    "select * from {} where k = ?",
    "SELECT `v` AS `k`, x.K, note FROM {} x WHERE (x.k = ?) ORDER BY x.k DESC LIMIT 1",
    "select {}.*, v from commerce.{} where ? = k and gone is null limit 21",
    "select f, j, made from {} where k in (?)",
    "select v from {} where k = ? and note = 'n'",
    "select v from {} where k = ? limit 0",
    "select v from {} where other.k = ?",
];

fn create(app: &mut Client, table: &str, key: &KeyType, keys: &str) {
    app.ok(&format!(
        "create table {table} (v int auto_increment, k {} not null, note varchar(9) default 'n', gone int, \
         f float default 0.1, j json, made timestamp(3) default now(3), b bit(3) default 5, {keys})",
        key.declared
    ));
    for (number, value) in key.stored.iter().enumerate() {
        let rest = [", null)", ", 1)"][usize::from(number % 4 == 3)];
        app.query(
            [
                format!("insert into {table} (k, gone) values (").as_bytes(),
                &value.sql,
                rest.as_bytes(),
            ]
            .concat(),
        );
    }
}

/// Every packet of a reply.
fn packets(client: &mut Client, has_eofs: bool) -> Vec<Vec<u8>> {
    let (mut all, mut ends) = (Vec::<Vec<u8>>::new(), 1 + usize::from(has_eofs));
    while ends > 0 && all.last().is_none_or(|last| last[0] != 0xff) {
        all.push(client.read().unwrap());
        ends -= usize::from(all.last().unwrap()[0] == 0xfe);
    }
    all
}

/// Clients that batch, and a last one that does not.
struct Crowd {
    clients: Vec<Client>,
    has_eofs: bool,
    dice: StdRng,
}

impl Crowd {
    fn new(demo: &Demo, login: Login<'_>, setting: &str) -> Self {
        let mut clients =
            Vec::from_iter((0..=CLIENTS).map(|_| Client::connect(demo.port, login).unwrap()));
        clients.iter_mut().for_each(|client| drop(client.ok(setting)));
        clients[CLIENTS].ok("set batch_reads = off");
        Self { clients, has_eofs: login.flags & DEPRECATE_EOF == 0, dice: StdRng::seed_from_u64(1) }
    }

    fn compare(&mut self, table: &str, key: &KeyType, shape: &str, is_prepared: bool) {
        let sql = shape.replace("{}", table);
        let ids =
            self.clients.iter_mut().filter(|_| is_prepared).map(|client| client.prepare(&sql));
        let Ok(ids) = ids.collect::<Result<Vec<_>, _>>() else {
            return assert!(shape.contains("other.k"), "{sql} cannot be prepared");
        };
        let (before, after) = sql.split_once('?').unwrap();
        let ask = |at: usize, client: &mut Client, value: &Spelling| match ids.get(at) {
            Some(id) => client
                .send(0x17, &[id, &[0, 1, 0, 0, 0, 0, 1][..], &value.kind, &value.bound].concat()),
            None => client.send(0x03, &[before.as_bytes(), &value.sql, after.as_bytes()].concat()),
        };
        for _ in 0..3 {
            let value = |_| {
                let pool = if self.dice.random_bool(0.6) { &key.stored } else { &key.others };
                // How often MySQL warns of such a parameter depends on the statement's earlier ones.
                let is_odd = |value: &&Spelling| {
                    let digits =
                        || value.bound.len() > 1 && value.bound[1..].iter().all(u8::is_ascii_digit);
                    is_prepared && key.stored[0].kind[0] == 8 && value.kind[0] != 8 && !digits()
                };
                pool.choose(&mut self.dice).filter(|own| !is_odd(own)).unwrap_or(&key.stored[0])
            };
            let values = Vec::from_iter((0..CLIENTS).map(value));
            let (alone, crowd) = self.clients.split_last_mut().unwrap();
            crowd
                .iter_mut()
                .zip(&values)
                .enumerate()
                .for_each(|(at, (client, value))| ask(at, client, value));
            let replies =
                Vec::from_iter(crowd.iter_mut().map(|client| packets(client, self.has_eofs)));
            for ((client, value), reply) in crowd.iter_mut().zip(values).zip(replies) {
                ask(CLIENTS, alone, value);
                let what = format!(
                    "{sql}; {}; {}; prepared: {is_prepared}",
                    key.declared,
                    value.sql.escape_ascii()
                );
                let expected = packets(alone, self.has_eofs);
                if let Some((ours, theirs)) =
                    reply.iter().zip(&expected).find(|(ours, theirs)| ours != theirs)
                {
                    panic!("{what}\n{}\n{}", ours.escape_ascii(), theirs.escape_ascii());
                }
                if self.dice.random_bool(0.05) && expected.last().unwrap()[0] != 0xff {
                    let facts = "select found_rows(), row_count(), @@warning_count";
                    assert_eq!(client.ok(facts), alone.ok(facts), "{what}");
                }
            }
        }
        for (client, id) in self.clients.iter_mut().zip(&ids) {
            client.send(0x19, id);
        }
    }
}

fn one_thread(demo: &mut Demo, tables: &str) {
    demo.restart_gate(|config| config.replace("[mysql]", "[mysql]\nthreads = 1") + "\n" + tables);
}

/// `make batches` takes every collation, and this one in so many.
#[test]
fn generated_reads_of_every_key_type_and_collation_are_as_they_are_alone() {
    let mut demo = Demo::shards(1);
    let (mut root, mut keys) = (demo.root(LEFT), key_types());
    let plain = keys.len();
    let collations = root.ok("select collation_name from information_schema.collations");
    let collations = collations.split(' ').step_by(setting("BATCH_COLLATION_STEP", 40));
    keys.extend(collations.map(|name| text_key(format!("varchar(5) collate `{name}`"))));
    for (number, key) in keys.iter().enumerate() {
        let indexes = ["primary key (k), key (v)", "primary key (v), unique (k)"][number % 2];
        create(&mut root, &format!("t{number}"), key, indexes);
    }
    one_thread(&mut demo, "");
    let old = Login { flags: SESSION_TRACK, collation: 8, ..APP };
    let mut crowds = [
        Crowd::new(&demo, APP, "do 0"),
        Crowd::new(
            &demo,
            old,
            "set sql_select_limit = 1, time_zone = '+03:00', sql_mode = 'pad_char_to_full_length'",
        ),
    ];
    for (number, key) in keys.iter().enumerate() {
        let before = demo.counter("batches_total");
        for (at, shape) in SHAPES.iter().enumerate().filter(|(at, _)| number < plain || *at < 2) {
            for is_prepared in [false, true] {
                crowds[(at + number / 2) % 2].compare(
                    &format!("t{number}"),
                    key,
                    shape,
                    is_prepared,
                );
            }
        }
        let is_unsure = ["datetime", "decimal", "utf16", "utf32", "ucs2", "swe7"]
            .iter()
            .any(|own| key.declared.contains(own));
        assert!(is_unsure || demo.counter("batches_total") > before, "{}", key.declared);
    }
}

#[test]
fn reads_by_shard_keys_and_by_global_keys_are_batched_unless_that_is_turned_off() {
    let mut demo = Demo::shards(2);
    one_thread(&mut demo, "");
    let (mut app, mut crowd) = (demo.app(), Crowd::new(&demo, APP, "do 0"));
    let mut batches = |table: &str, key: &KeyType, shape: &str| {
        let before = demo.counter("batches_total");
        [false, true, false]
            .into_iter()
            .for_each(|is_prepared| crowd.compare(table, key, shape, is_prepared));
        demo.counter("batches_total") - before
    };
    for (number, key) in
        key_types().iter().enumerate().filter(|(number, _)| [4, 7, 12].contains(number))
    {
        let [own, global] = ["own", "global"].map(|name| format!("{name}{number}"));
        create(&mut app, &own, key, "primary key (k), key (v)");
        create(&mut app, &global, key, "primary key (v), unique (k)");
        assert!(batches(&own, key, SHAPES[0]) > 0 && batches(&global, key, SHAPES[0]) > 0, "{own}");
        for shape in [
            "select /*vt+ NO_BATCH */ v from {} where k = ?",
            "select v from {} where k = ? for update",
        ] {
            assert_eq!(batches(&own, key, shape), 0, "{shape}");
        }
    }
    // The gate no longer remembers where these rows are, so their entries are read in batches too.
    app.ok("create table many (id int primary key, k int, unique (k))");
    app.ok(&format!(
        "insert into many values {}",
        Vec::from_iter((1..=200).map(|id| format!("({id}, -{id})"))).join(",")
    ));
    let entries = "select count(*) > 60 from _shardgate.lookup_v1";
    wait_for("the entries", || (demo.root(LEFT).ok(entries) == "1").then_some(()));
    demo.restart_gate(|config| config);
    let mut clients = Vec::from_iter((0..20).map(|_| demo.app()));
    for first in (1..=200).step_by(20) {
        (first..).zip(&mut clients).for_each(|(id, own)| {
            own.send(0x03, format!("select id + 0 from many where k = -{id}").as_bytes())
        });
        (first..)
            .zip(&mut clients)
            .for_each(|(id, own): (u32, _)| assert_eq!(own.reply().text(), id.to_string()));
    }
    assert!(demo.counter("batches_total") > 0);
}

#[test]
fn no_read_misses_an_acknowledged_write_among_ddl_kills_and_failovers() {
    let mut demo = Demo::start(&["--shards", "1", "--empty"]);
    one_thread(&mut demo, PATIENT);
    let mut app = demo.app();
    app.ok("create table t (id int primary key, v bigint unsigned)");
    app.ok("insert into t values (0, 0), (1, 0), (2, 0)");
    demo.wait_for_replicas(&["zone1-0000000101", "zone1-0000000102"]);
    let (acknowledged, is_over) = ([0, 0, 0].map(AtomicU64::new), AtomicBool::new(false));
    let going = || (1u64..).take_while(|_| !is_over.load(SeqCst));
    let write = || {
        let mut app = demo.app();
        for turn in going() {
            if app.query(format!("update t set v = {turn} where id = {}", turn % 3)).error.is_none()
            {
                acknowledged[turn as usize % 3].store(turn, SeqCst);
            }
        }
    };
    let read = |mut app: Client, number: usize| {
        let statement = app.prepare("select v, id from t where id = ?").unwrap();
        let is_on_replica = number >= 12;
        for id in going().map(|turn| (turn + number as u64) % 4) {
            let least = acknowledged.get(id as usize).map(|own| own.load(SeqCst));
            let reply = match number % 2 {
                0 => app.query(format!("select v, id from t where id = {id}")),
                _ => app.execute(statement, 0, &integers(&[id], true)).remove(0),
            };
            if reply.error == Some(1317) && number < 2 {
                continue;
            }
            assert_eq!((reply.error, reply.rows.len()), (None, least.iter().len()), "{reply:?}");
            let Some(row) = reply.rows.first() else { continue };
            let found = match number % 2 {
                0 => reply.cells(row)[0].parse().unwrap(),
                _ => u64::from_le_bytes(row[2..10].try_into().unwrap()),
            };
            assert!(found == 0 || found % 3 == id, "{found} is another row's");
            assert!(is_on_replica || Some(found) >= least, "{found} is older than {least:?}");
        }
    };
    std::thread::scope(|scope| {
        let _stops = StopOnDrop(&is_over);
        let clients = Vec::from_iter(
            (0..24).map(|at| demo.target(if at < 12 { "commerce" } else { "commerce@replica" })),
        );
        let victims = [clients[0].id, clients[1].id];
        scope.spawn(write);
        for (number, client) in clients.into_iter().enumerate() {
            scope.spawn(move || read(client, number));
        }
        let go_on = || {
            let before = demo.counter("batches_total");
            wait_for("more batches", || {
                (demo.counter("batches_total") > before + 50).then_some(())
            });
        };
        go_on();
        (0..100).for_each(|turn| drop(app.ok(&format!("kill query {}", victims[turn % 2]))));
        for change in ["add w int first", "modify id varchar(5)", "modify id bigint", "drop w"] {
            demo.root(LEFT).ok(&format!("alter table t {change}"));
        }
        go_on();
        demo.sh("reparent planned commerce/0");
        demo.wait_until_whole();
        go_on();
        let primary = demo.primary();
        demo.tablet("kill", &primary);
        demo.wait_for_successor(&primary);
        go_on();
    });
}

#[test]
fn a_client_that_reads_nothing_delays_no_other() {
    let mut demo = Demo::shards(1);
    one_thread(&mut demo, "[limits]\nwrite_timeout = '1h'");
    let mut clients = Vec::from_iter((0..CLIENTS).map(|_| demo.app()));
    clients[0].ok("create table t (id int primary key, body longblob)");
    clients[0].ok(
        "insert into t values (0, repeat('x', 40000000)), (1, 'small'), (2, repeat('y', 2000000))",
    );
    let mut slow = demo.app();
    slow.send(0x03, b"select body from t where id = 0");
    let stuck = format!("select state from information_schema.processlist where id = {}", slow.id);
    wait_for("the slow client", || clients[0].ok(&stuck).starts_with("running on").then_some(()));
    for large in [CLIENTS, 3, CLIENTS] {
        let id = |at| 1 + usize::from(at == large);
        for (at, client) in clients.iter_mut().enumerate() {
            client.send(0x03, format!("select body from t where id = {}", id(at)).as_bytes());
        }
        for (at, client) in clients.iter_mut().enumerate() {
            assert_eq!(client.reply().text().len(), [5, 2_000_000][id(at) - 1]);
        }
    }
    assert!(demo.counter("batches_total") > 0);
    assert_eq!(slow.reply().text().len(), 40_000_000);
}
