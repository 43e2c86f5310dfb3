//! Holds the refusals and the differences from one MySQL that docs/sql.md lists. Its examples are run as
//! they stand there.

use std::io::Read;
use std::net::TcpStream;

use crate::support::client::{APP, Client, DEPRECATE_EOF, Reply};
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

const MANUAL: &str = include_str!("../../docs/sql.md");
const VSCHEMA: [&str; 2] =
    ["alter vschema add reference table r", "alter vschema on keyless add vindex hash (id)"];
const SCHEMA: &[&str] = &[
    "set names utf8mb4",
    "create table t (id int primary key, v int default 5, s varchar(2000), g int as (v + 1), fulltext (s))",
    "insert into t (id, v) values (1, 1), (2, 2), (3, 3), (4, 4), (5, 5), (6, 6)",
    "create table n (id int auto_increment primary key, k int unique)",
    "create table r (id int primary key, v int)",
    "create table keyless (id int)",
    "create table odd (id int primary key, b varchar(9) default '😀')",
    "create table j (id int primary key, doc json)",
    "insert into j values (1, json_array(date '2024-01-01', 1.25))",
    "create table m (id int primary key) engine = myisam",
    "insert into m values (4)",
    "create view w as select v from t",
    "create view pairs as select v, k from t join n on k = t.id with check option",
    "create view slash as select distinct v, '\\\\' b from t",
    "create view accent as select distinct v, 'é' b from t",
    "create function total() returns int reads sql data return (select count(*) from t)",
    "create function colors() returns int reads sql data return (select count(*) from r)",
    "create procedure p(x int) do x",
    "create procedure finish() commit",
    "create procedure tidy() analyze table r",
    "create procedure recolor() update (r) set v = 1",
];

/// The cells of each row of the last table under a heading.
fn table(heading: &str) -> Vec<Vec<&'static str>> {
    let section = MANUAL.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let last = section.split("\n\n").filter(|block| block.starts_with('|')).last().unwrap();
    let rows = last.lines().filter_map(|line| line.strip_prefix("| ")?.strip_suffix(" |"));
    let rows: Vec<Vec<&str>> = rows.skip(1).map(|row| row.split(" | ").collect()).collect();
    assert!(rows.len() > 4, "{heading}");
    rows
}

fn code_spans(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

/// Runs statements up to the first that fails. Returns the last reply, and whether that was the end.
fn play(client: &mut Client, script: &str) -> (Reply, bool) {
    let mut statements = script.split("; ").peekable();
    loop {
        let reply = client.query(statements.next().unwrap());
        if reply.error.is_some() || statements.peek().is_none() {
            return (reply, statements.peek().is_none());
        }
    }
}

#[test]
fn every_listed_refusal_and_difference_holds() {
    let (sharded, plain) = (Demo::shards(2), Demo::shards(1));
    let direct = || Client::root(&plain.socket(LEFT), APP);
    let (mut app, mut own) = (sharded.app(), direct());
    VSCHEMA.iter().chain(SCHEMA).for_each(|sql| drop(app.ok(sql)));
    SCHEMA.iter().for_each(|sql| drop(own.ok(sql)));

    let common = table("Refusals that you may meet");
    for row in common.iter().chain(&table("Other refusals")) {
        assert!(row[1].starts_with('`'), "{row:?} lacks an example");
        for script in code_spans(row[1]) {
            let (reply, is_last) = play(&mut sharded.app(), script);
            let is_refused = matches!(reply.error, Some(1235 | 1227 | 1044));
            assert!(is_refused && is_last, "{script}: {reply:?}");
        }
    }
    for script in ["begin; delete from t; call tidy()", "call recolor()"] {
        assert_eq!(play(&mut sharded.app(), script).0.error, Some(1235), "{script}");
    }
    assert_eq!(app.ok("select count(*), sum(id), sum(v) from t"), "6,21,21", "nothing has changed");

    for row in table("Differences from one MySQL") {
        let [topic, _, example, one, gate] = row[..] else { panic!("{row:?}") };
        match topic {
            "Snapshots" => shards_share_no_snapshot(&sharded, &mut app),
            "Caught deadlocks" => a_caught_deadlock_ends_the_transaction(&sharded, &mut app),
            "Named locks" => only_the_gates_clients_have_ids(&sharded, &mut app),
            "Messages" => {
                let sql = "insert into t (id, v) values (9, 0), (11, 1e12)";
                assert!(own.fails(1264, sql).ends_with(one.trim_matches('"')));
                assert!(app.fails(1264, sql).ends_with(gate.trim_matches('"')));
            }
            "Column names" => {
                for (mut client, name) in [(direct(), one), (sharded.app(), gate)] {
                    let reply = play(&mut client, example.trim_matches('`')).0;
                    assert_eq!(format!("\"{}\"", reply.columns[0].0), name);
                }
            }
            "Column flags" => a_gathered_column_lacks_flags(&mut app),
            "Protocol" => the_greeting_offers_no_attributes(&sharded),
            _ => {
                assert_ne!(one, gate, "{topic}");
                assert_eq!(outcome(example, direct), one, "{topic}, on one MySQL");
                assert_eq!(outcome(example, || sharded.app()), gate, "{topic}");
            }
        }
    }

    for script in common.iter().flat_map(|row| code_spans(row[2])) {
        assert_eq!(play(&mut sharded.app(), script).0.error, None, "{script}");
    }
    assert_eq!(app.ok("select id from y order by id"), "1 2 3 4 5 6");
    assert_eq!(app.query("analyze table t").rows.len(), 2);
    assert_eq!(app.query("select cast('x' as signed) from t where id in (2, 4)").warnings, 1);
    app.ok("do get_lock('a', 0)");
    assert_eq!(app.ok("select colors() from t union select 1"), "0 1", "a lock is no write");
    a_gather_keeps_the_columns_that_it_knows(&sharded, &mut app);
    ranks_are_refused_only_where_they_show(&mut app);
    vexplain_tells_the_truth_about_ddl(&mut app);
}

fn ranks_are_refused_only_where_they_show(app: &mut Client) {
    let search = "from f where match (s) against ('pear'";
    assert_eq!(app.ok(&format!("select 1 {search}) limit 1")), "1");
    assert_eq!(app.ok(&format!("select id {search}) and id = 4 limit 1")), "4");
    assert_eq!(app.ok(&format!("select id {search} in boolean mode) limit 2")), "1 4");
    let message = app.fails(1235, &format!("select id {search} with query expansion)"));
    assert!(message.contains("EXPANSION"), "{message}");
    app.fails(1235, "select id from f where 0.1 between (0) and match (s) against ('pear')");
    assert_eq!(
        app.ok("select id from f where id between 2 and 4 and match (s) against ('pear')"),
        "4"
    );
    let ranked = "temporary table ranks select id, match (s) against ('pear') from f";
    app.fails(1235, &format!("create {ranked}"));
    assert_eq!(app.query(format!("create /*vt+ ALLOW_SHARD_RANKS */ {ranked}")).affected, 3);
}

fn vexplain_tells_the_truth_about_ddl(app: &mut Client) {
    let plan = app.ok("vexplain create table z select id from t");
    assert!(plan.contains("empty table,80-") && plan.ends_with("select id from t"), "{plan}");
    app.fails(1235, "vexplain alter table t drop id");
    let plan = app.ok("vexplain create temporary table z select a.id from t a, t b");
    assert!(plan.contains("gather: run") && plan.contains("temporary table,-80"), "{plan}");
    assert!(app.ok("vexplain alter table t add z int").contains("every shard,80-"));
}

/// What the last part of an example gives, as the manual shows it.
fn outcome(example: &str, connect: impl Fn() -> Client) -> String {
    let mut clients = Vec::new();
    let mut last = Reply::default();
    for script in code_spans(example) {
        let mut client = connect();
        last = play(&mut client, script).0;
        clients.push(client);
    }
    clients.iter_mut().for_each(|client| drop(client.ok("rollback")));
    last.error.map_or_else(|| format!("`{}`", last.text()), |code| format!("`error {code}`"))
}

/// The gate reads schemas from the first shard, so it never learns of this column.
fn a_gather_keeps_the_columns_that_it_knows(demo: &Demo, app: &mut Client) {
    app.ok("replace into n values (1, 6), (4, 7)");
    demo.root(RIGHT).ok("alter table n add extra int default 8");
    assert_eq!(app.ok("select * from n where id = 4"), "4,7,8");
    assert_eq!(app.ok("select a.* from n a, n b where a.id = 4 and b.id = 1"), "4,7");
}

/// Plain MySQL 8.4 gets these wrong when its tables are as small as a gather's copies.
#[test]
fn a_condition_on_a_limited_query_is_kept() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    include_str!("../cases/fixture.sql").lines().for_each(|sql| drop(app.ok(sql)));
    let first = "(select * from sale order by n, sale_id limit 8)";
    let count = "select count(*) from item where id > 5 and id < 7 and tag";
    for sql in [
        format!("{count} not in (select buyer from {first} d where n * 2 = 3)"),
        format!("{count} <> all (select buyer from {first} d where n * 2 = 3)"),
        format!("with d as {first} {count} not in (select buyer from d where n * 2 = 3)"),
        format!("{count} not in (with d as {first} select buyer from d where n * 2 = 3)"),
        format!("{count} not in (select buyer from (select 1) o join {first} d where n * 2 = 3)"),
    ] {
        assert_eq!(app.ok(&sql), "1", "{sql}");
    }
}

fn shards_share_no_snapshot(demo: &Demo, app: &mut Client) {
    app.ok("begin");
    app.ok("select v from t where id = 1");
    demo.app().ok("update t set v = 0 where id in (1, 4)");
    assert_eq!(app.ok("select id, v from t where id in (1, 4)"), "1,1 4,0");
    app.ok("commit");
}

fn a_caught_deadlock_ends_the_transaction(demo: &Demo, app: &mut Client) {
    app.ok("create procedure careful() begin declare continue handler for 1213 do 0; \
            select count(*) into @n from r for share; end");
    app.ok("insert into r values (1, 1)");
    // The heavier transaction wins, and each shard has one, since any may get the CALL.
    let mut rivals = [LEFT, RIGHT].map(|tablet| demo.root(tablet));
    for rival in &mut rivals {
        rival.ok("begin");
        rival.ok("update r set v = 2");
        rival.ok("insert into keyless values (1), (2), (3), (4), (5), (6), (7), (8), (9)");
    }
    app.ok("set autocommit = 0");
    app.ok("update t set v = 77 where id in (1, 4)");
    app.send(0x03, b"call careful()");
    let waits = |tablet: &&str| {
        demo.root(tablet).ok("select count(*) from performance_schema.data_lock_waits") == "1"
    };
    let side = wait_for("the CALL to wait", || [LEFT, RIGHT].iter().position(waits));
    rivals[side].ok("select id from t for update");
    assert_eq!(app.reply().error, Some(1213));
    rivals.iter_mut().for_each(|rival| drop(rival.ok("rollback")));
    app.ok("set autocommit = 1");
    assert_eq!(app.ok("select count(*) from t where v = 77"), "0");
    app.ok("delete from r");
}

fn only_the_gates_clients_have_ids(demo: &Demo, app: &mut Client) {
    let (mut client, mut stranger) = (demo.app(), demo.root(LEFT));
    let id = client.ok("select connection_id() from dual where get_lock('ours', 0)");
    stranger.ok("do get_lock('theirs', 0)");
    let holders =
        "select is_used_lock('ours'), is_used_lock('theirs'), is_used_lock('free') is null";
    assert_eq!(app.ok(holders), format!("{id},4294967295,1"));
}

fn a_gathered_column_lacks_flags(app: &mut Client) {
    const AUTO_INCREMENT: u8 = 1 << 1;
    for (sql, flag) in [("select id from n a", AUTO_INCREMENT), ("select a.id from n a, n b", 0)] {
        app.send(0x03, sql.as_bytes());
        let definition = app.read().and(app.read()).unwrap();
        assert!(definition.starts_with(b"\x03def\x08commerce\x01a\x01n\x02id\x02id"), "{sql}");
        assert_eq!(definition[definition.len() - 4] & AUTO_INCREMENT, flag, "{sql}");
        app.rows(Reply::default());
    }
}

fn the_greeting_offers_no_attributes(demo: &Demo) {
    let (mut socket, mut header) = (TcpStream::connect(("127.0.0.1", demo.port)).unwrap(), [0; 4]);
    socket.read_exact(&mut header).unwrap();
    let mut greeting = vec![0; header[0].into()];
    socket.read_exact(&mut greeting).unwrap();
    let at = greeting.iter().position(|byte| *byte == 0).unwrap() + 14;
    let offered = u32::from_le_bytes([0, 1, 5, 6].map(|offset| greeting[at + offset]));
    const QUERY_ATTRIBUTES: u32 = 1 << 27;
    assert_eq!(offered & (QUERY_ATTRIBUTES | DEPRECATE_EOF), DEPRECATE_EOF);
}
