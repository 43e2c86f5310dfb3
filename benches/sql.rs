//! SQL across four shards beside one plain MySQL. Linux only.
//!
//! `cargo bench --bench sql [-- joins | tpch | order | deadlock]` prints Markdown. `BENCH_SCALE` is
//! TPC-H's scale (0.1), and `BENCH_ROWS` the size of the table that is sorted (5,000,000).
#![allow(clippy::unwrap_used)]

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Instant;

use crate::support::client::{APP, Client, Login};
use crate::support::demo::Demo;
use crate::support::harness::{LEFT, RIGHT};
use crate::support::process::{memory_mib, setting};
use crate::support::tpch;
use crate::support::twins::Twins;

const SHARDS: u8 = 4;

fn main() {
    let sections: Vec<_> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let all =
        [("joins", joins as fn()), ("tpch", queries), ("order", order), ("deadlock", deadlock)];
    assert!(
        sections.iter().all(|section| all.iter().any(|(name, _)| name == section)),
        "use joins, tpch, order or deadlock"
    );
    if cfg!(debug_assertions) {
        println!("This is a debug build: its figures mean nothing.\n");
    }
    all.iter()
        .filter(|(name, _)| sections.is_empty() || sections.iter().any(|section| section == name))
        .for_each(|(_, run)| run());
}

/// The median time in milliseconds of one MySQL and of the gate. In each round first one and then the
/// other runs `each` of the statements that `sql` numbers. Their rows must agree.
fn timed(twins: &mut Twins, rounds: usize, each: usize, sql: impl Fn(usize) -> String) -> [f64; 2] {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..rounds {
        let mut answers = [Vec::new(), Vec::new()];
        for (side, client) in [&mut twins.plain, &mut twins.gate].into_iter().enumerate() {
            for sql in (round * each..).take(each).map(&sql) {
                let start = Instant::now();
                let reply = client.query(&sql);
                times[side].push(start.elapsed());
                assert_eq!(reply.error, None, "{sql}: {}", reply.message);
                answers[side].push(reply.rows);
            }
        }
        assert!(answers[0] == answers[1], "the rows differ: {}", sql(round * each));
    }
    times.map(|mut times| {
        times.sort_unstable();
        times[times.len() / 2].as_secs_f64() * 1e3
    })
}

/// Both clients use TCP, as an application's would.
fn twins(sharded: &Demo, plain: &Demo) -> Twins {
    let mut root = plain.root(LEFT);
    root.ok("create user direct");
    root.ok("grant all on commerce.* to direct");
    let port = root.ok("select @@port").parse().unwrap();
    let direct = Client::connect(port, Login { user: "direct", password: "", ..APP }).unwrap();
    Twins { gate: sharded.app(), plain: direct }
}

fn route(gate: &mut Client, sql: &str) -> String {
    gate.ok(&format!("vexplain {sql}")).split([',', ' ', ':']).nth(1).unwrap().into()
}

/// An ORM's everyday joins, between tables that are each sharded by their own id.
fn joins() {
    const POSTS: usize = 20_000;
    const JOINS: [(&str, &str); 4] = [
        (
            "A row and its parent",
            "select p.*, u.* from post p join user u on u.id = p.user_id where p.id = #",
        ),
        (
            "A row and two parents",
            "select p.*, u.name, t.name from post p join user u on u.id = p.user_id \
             left join topic t on t.id = p.topic_id where p.id = #",
        ),
        (
            "A row and its five children",
            "select p.title, c.* from post p join comment c on c.post_id = p.id where p.id = # order by c.id",
        ),
        (
            "The latest ten rows and their parents",
            "select p.*, u.name from post p join user u on u.id = p.user_id \
             where p.id between # and # + 9 order by p.id desc",
        ),
    ];
    let (sharded, plain) = (Demo::shards(SHARDS), Demo::shards(1));
    let mut twins = twins(&sharded, &plain);
    let mut load = |table: &str, columns: &str, count: usize, row: &dyn Fn(usize) -> String| {
        twins.agree(&format!("create table {table} (id bigint primary key, {columns})"));
        for ids in Vec::from_iter(1..=count).chunks(1000) {
            let rows = Vec::from_iter(ids.iter().map(|&id| format!("({id}, {})", row(id))));
            twins.agree(&format!("insert into {table} values {}", rows.join(",")));
        }
    };
    load("user", "name varchar(60), email varchar(120), joined datetime", 2000, &|id| {
        format!("'User {id}', 'user{id}@example.com', '2024-01-01'")
    });
    load("topic", "name varchar(60)", 50, &|id| format!("'Topic {id}'"));
    let columns = "user_id bigint, topic_id bigint, title varchar(200), body text, key (user_id)";
    load("post", columns, POSTS, &|id| {
        format!("{}, {}, 'Post {id}', repeat('word ', 40)", id * 7 % 2000 + 1, id % 50 + 1)
    });
    load("comment", "post_id bigint, body varchar(500), key (post_id)", 5 * POSTS, &|id| {
        format!("{}, 'Comment {id}'", id % POSTS + 1)
    });
    println!(
        "| Join | Route | One MySQL, µs | {SHARDS} shards, µs | Ratio |\n|---|---|--:|--:|--:|"
    );
    for (name, sql) in JOINS {
        let sql = |number: usize| sql.replace('#', &(number * 37 % POSTS + 1).to_string());
        let [one, four] = timed(&mut twins, 21, 100, sql).map(|time| time * 1e3);
        let route = route(&mut twins.gate, &sql(0));
        println!("| {name} | {route} | {one:.0} | {four:.0} | {:.1} |", four / one);
    }
    println!();
}

fn queries() {
    let scale = setting("BENCH_SCALE", 0.1);
    let (sharded, plain, tables) = (Demo::shards(SHARDS), Demo::shards(1), tpch::tables(scale));
    let mut twins = twins(&sharded, &plain);
    tpch::VSCHEMA.iter().for_each(|sql| drop(twins.gate.ok(sql)));
    [&mut twins.gate, &mut twins.plain].into_iter().for_each(|client| tpch::load(client, &tables));
    println!(
        "TPC-H at scale {scale}\n\n| Query | Route | One MySQL, ms | {SHARDS} shards, ms | Ratio |\n|--:|---|--:|--:|--:|"
    );
    let mut ratios = Vec::new();
    for (number, sql) in (1..=22)
        .flat_map(|number| tpch::statements(number).into_iter().map(move |sql| (number, sql)))
    {
        if !sql.starts_with("select") {
            twins.agree(&sql);
            continue;
        }
        let [one, four] = timed(&mut twins, 5, 1, |_| sql.clone());
        let route = route(&mut twins.gate, &sql);
        println!("| {number} | {route} | {one:.0} | {four:.0} | {:.1} |", four / one);
        ratios.push(four / one);
    }
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let worst = ratios.iter().copied().fold(0.0, f64::max);
    println!("\nThe geometric mean of the ratios is {mean:.2}, and the highest {worst:.1}.\n");
}

fn order() {
    let (demo, rows) = (Demo::shards(SHARDS), setting("BENCH_ROWS", 5_000_000u64));
    let mut app = demo.app();
    // The `numeric` vindex leaves a key as it is, so each shard can make its own rows.
    app.ok("alter vschema on big add vindex `numeric` (id)");
    app.ok("create table big (id bigint unsigned primary key, word varchar(16))");
    let (each, tablets) =
        (rows / u64::from(SHARDS), (1..=SHARDS).map(|shard| format!("zone1-0000000{shard}00")));
    for (shard, alias) in (0u64..).zip(tablets.clone()) {
        let mut root = demo.root(&alias);
        root.ok(&format!("set cte_max_recursion_depth = {each}"));
        root.ok(&format!(
            "insert into big with recursive n (i) as (select 1 union all select i + 1 from n where i < {each}) \
             select {0} + i, left(md5({0} + i), 16) from n",
            shard << 62
        ));
    }
    let (before, start) = (memory_mib(demo.pid(), "VmHWM"), Instant::now());
    app.send(0x03, b"select word from big order by word");
    (0..2).for_each(|_| drop(app.read()));
    let (mut count, mut last) = (0, Vec::new());
    while let Some(row) = app.read().filter(|packet| packet[0] < 0xfe) {
        assert!(row >= last, "row {count} is out of order");
        (count, last) = (count + 1, row);
    }
    assert_eq!(count, each * u64::from(SHARDS));
    let (seconds, peak) = (start.elapsed().as_secs_f64(), memory_mib(demo.pid(), "VmHWM"));
    println!(
        "ORDER BY a text over {count} rows: {seconds:.1} s; the gate's peak memory went from {before:.1} to {peak:.1} MiB."
    );
    let sent = || {
        let sum = "select sum(sum_rows_sent) from performance_schema.events_statements_summary_by_user_by_event_name where user like 'sg%'";
        tablets
            .clone()
            .map(|alias| demo.root(&alias).ok(sum).parse::<u64>().unwrap())
            .collect::<Vec<_>>()
    };
    let before = sent();
    app.ok("select word from big order by word limit 10");
    let each: Vec<u64> = sent().iter().zip(before).map(|(after, before)| after - before).collect();
    println!("With LIMIT 10 the shards sent {each:?} rows.\n");
}

fn deadlock() {
    let demo = Demo::with_table();
    let (mut first, mut second) = (demo.app(), demo.app());
    let update = |id: u8| format!("update t set v = v + 1 where id = {id}");
    let mut times = [(); 11].map(|()| {
        for (client, id) in [(&mut first, 1), (&mut second, 4)] {
            client.ok("begin");
            client.ok(&update(id));
        }
        first.send(0x03, update(4).as_bytes());
        demo.wait_for_lock_wait(RIGHT);
        let start = Instant::now();
        second.fails(1213, &update(1));
        let time = start.elapsed();
        assert_eq!(first.reply().affected, 1);
        first.ok("commit");
        time.as_millis()
    });
    times.sort_unstable();
    println!(
        "A deadlock across two shards ended after {} ms (median of 11; at most {} ms).\n",
        times[5], times[10]
    );
}
