//! What the ids that clients give do to the ids that the gate makes.

use std::collections::BTreeSet;

use crate::support::demo::Demo;

#[test]
fn a_huge_id_that_is_not_stored_uses_up_nothing() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    app.ok("create table t (id int auto_increment primary key, v int not null)");
    app.ok("create table u (k int, id int auto_increment, v int, primary key (k, id), key (id), unique (k, v))");
    app.ok("insert into u (k, v) values (1, 1)");
    for (sql, error) in [
        ("insert into t values (2147483647, null)", Some(1048)),
        ("insert into t values (2147483640, null), (2147483641, 1)", Some(1048)),
        ("insert into t values (2147483000, null), (null, 1)", Some(1048)),
        ("insert into t values (2147483647, 1), (null, 1)", Some(1062)),
        ("replace into t set id = 2147483646 + 1, v = null", Some(1048)),
        ("insert into u values (1, 2147483647, 1)", Some(1062)),
        ("insert ignore into u values (1, 2147483647, 1)", None),
        ("insert ignore into u values (1, 2147483647, 1), (4, 7, 1)", None),
        ("insert into u values (1, 2147483647, 1) on duplicate key update v = 2", None),
    ] {
        assert_eq!(app.query(sql).error, error, "{sql}");
        for next in ["insert into t (v) values (1)", "insert into u (k) values (1)"] {
            let reply = app.query(next);
            assert!((1..1000).contains(&reply.insert_id), "after {sql}: {reply:?}");
        }
        // Nor is the stored counter spent, from which other gates take their ids.
        let topology = demo.sh("topology export");
        assert!(!topology.contains("214748"), "after {sql}: {topology}");
    }
    app.ok("insert into t values (2000000000, 1)");
    assert_eq!(app.query("insert into t (v) values (1)").insert_id, 2_000_000_001);
    assert_eq!(
        app.query("insert into t values (2100000000, 1), (null, 1)").insert_id,
        2_100_000_001
    );
    assert_eq!(app.query("insert into t (v) values (1)").insert_id, 2_100_000_002);
}

#[test]
fn sparse_ids_seldom_write_the_store() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    app.ok("create table t (id bigint auto_increment primary key)");
    let mut states = BTreeSet::new();
    for step in 1..=200u64 {
        app.ok(&format!("insert into t values ({})", step << 22));
        states.insert(demo.http("GET /api/topology", "").lines().last().unwrap().to_owned());
    }
    assert!((2..=12).contains(&states.len()), "{} states of the store", states.len());
    assert_eq!(app.query("insert into t values ()").insert_id, (200 << 22) + 1);
}
