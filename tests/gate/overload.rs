//! More work than the pools, the memory or a thread can take at once. It queues, and goes on.

use std::sync::Barrier;

use crate::support::client::{APP, Client, Login, integers};
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

/// So long that a test fails by its own patience if anything waits for a pool.
const PATIENT_POOL: &str = "pool_timeout = '1h'";

#[test]
fn transactions_that_enter_shards_in_opposite_orders_all_go_through() {
    let mut demo = Demo::shards(4);
    demo.configure(&format!("pool_size = 2\n{PATIENT_POOL}"), "");
    let mut app = demo.app();
    app.ok("create table t (id int primary key, v int)");
    let rows: Vec<String> = (1..200).map(|id| format!("({id}, 0)")).collect();
    app.ok(&format!("insert into t values {}", rows.join(",")));
    let ids = ["-40", "40-80", "80-c0", "c0-"].map(|shard| {
        let ids = demo.target(&format!("commerce:{shard}")).ok("select id from t");
        ids.split(' ').map(String::from).collect::<Vec<_>>()
    });
    // The pools fill with first statements, and then each transaction needs every other shard.
    let all_full = Barrier::new(8);
    std::thread::scope(|scope| {
        for number in 0..8 {
            let (ids, all_full, mut app) = (&ids, &all_full, demo.app());
            scope.spawn(move || {
                app.ok("begin");
                for step in 0..4 {
                    let id = &ids[(number + step) % 4][number];
                    app.ok(&format!("update t set v = v + 1 where id = {id}"));
                    if step == 0 {
                        all_full.wait();
                    }
                }
                app.ok("commit");
            });
        }
    });
    assert_eq!(app.ok("select sum(v) from t"), "32");
    let open = "select count(*) from performance_schema.processlist where user like 'sg%'";
    wait_for("the pool to shrink", || (demo.root(LEFT).ok(open) == "2").then_some(()));
}

#[test]
fn a_stuck_shard_costs_the_other_nothing() {
    let mut demo = Demo::with_table();
    demo.configure(&format!("pool_size = 2\n{PATIENT_POOL}"), "");
    for (stuck, free_id) in [(RIGHT, 1), (LEFT, 4)] {
        for sql in [
            "select * from t",
            "select * from t order by id",
            "delete from t where id in (7, 8, 9, 10)",
        ] {
            let mut blocker = demo.root(stuck);
            blocker.ok("lock tables t write");
            let waits = demo.counter("pool_waits_total");
            let mut scatters: Vec<Client> = (0..24).map(|_| demo.app()).collect();
            for scatter in &mut scatters {
                scatter.send(0x03, sql.as_bytes());
            }
            wait_for("a queue", || (demo.counter("pool_waits_total") >= waits + 20).then_some(()));
            // Their connection ids make them prefer different shards.
            for mut newcomer in [demo.app(), demo.app()] {
                assert_eq!(
                    newcomer.ok(&format!("select id from t where id = {free_id}")),
                    free_id.to_string()
                );
                newcomer.ok("set names latin1");
            }
            blocker.ok("unlock tables");
            for scatter in &mut scatters {
                assert_eq!(scatter.reply().error, None, "{sql}");
            }
        }
    }
}

#[test]
fn one_accounts_idle_transactions_leave_another_account_its_share() {
    let mut demo = Demo::with_table();
    let other =
        "[[accounts]]\nuser = 'other'\npassword = 'o'\nkeyspaces = { commerce = 'read_write' }";
    demo.configure("pool_size = 4\npool_timeout = '1s'", other);
    let mut idle: Vec<Client> = (0..4).map(|_| demo.app()).collect();
    for app in &mut idle {
        app.ok("begin");
        app.ok("select * from t");
    }
    let refused = demo.app().query("select v from t where id = 1");
    assert_eq!((refused.error, refused.sqlstate.as_str()), (Some(1040), "SG001"));
    let mut other =
        Client::connect(demo.port, Login { user: "other", password: "o", ..APP }).unwrap();
    other.ok("set names latin1");
    assert_eq!(other.query("update t set v = 1").affected, 6);
}

#[test]
fn the_statement_of_a_client_that_has_gone_is_killed() {
    let mut demo = Demo::with_table();
    demo.configure(&format!("pool_size = 1\n{PATIENT_POOL}"), "");
    // Unlike SLEEP, BENCHMARK does not notice by itself that its connection is closed.
    let slow = "benchmark(1e12, sha2(id, 256))";
    let running = || {
        let sql = "select id from performance_schema.processlist where user like 'sg%' and info like '%sha2(%'";
        [LEFT, RIGHT].map(|tablet| demo.root(tablet).query(sql).rows.len()).iter().sum::<usize>()
    };
    for sql in [
        format!("select {slow} from t where id = 1"),
        format!("select {slow} from t"),
        format!("select id from t where {slow} = 0 order by id"),
        format!("select count(distinct v) from t where {slow} = 0"),
        format!("update t set v = 1 + {slow} where id = 1"),
    ] {
        for says_goodbye in [false, true] {
            let mut gone = demo.app();
            gone.send(0x03, sql.as_bytes());
            wait_for("the statement", || (running() > 0).then_some(()));
            if says_goodbye {
                gone.send(0x01, b"");
            }
            drop(gone);
            assert_eq!(demo.app().ok("select sum(v) from t"), "0", "{sql}");
            wait_for("its end", || (running() == 0).then_some(()));
        }
    }
}

#[test]
fn large_sorts_share_one_budget_and_take_turns() {
    let mut demo = Demo::shards(2);
    demo.configure("", "[limits]\ngather_memory = '25 MiB'");
    let mut app = demo.app();
    app.ok("create table big (id int primary key)");
    app.ok("set cte_max_recursion_depth = 20000");
    app.ok("insert into big with recursive n (i) as (select 1 union all select i + 1 from n where i < 16000) select i from n");
    let sort = |rows| {
        format!(
            "select id + 0 g, count(*) c, repeat('x', 1000) from big where id <= {rows} group by g order by c"
        )
    };
    // None reads yet, so the first keeps its memory and the others must wait for it.
    let mut sorters: Vec<Client> = (0..6).map(|_| demo.app()).collect();
    for sorter in &mut sorters {
        sorter.send(0x03, sort(8000).as_bytes());
    }
    wait_for("a queue", || (demo.counter("memory_waits_total") >= 6).then_some(()));
    assert_eq!(app.query(sort(100)).rows.len(), 100, "a small sort does not queue");
    std::thread::scope(|scope| {
        for sorter in &mut sorters {
            scope.spawn(|| assert_eq!(sorter.reply().rows.len(), 8000));
        }
    });
    assert!(app.fails(1226, &sort(16000)).contains("limits.gather_memory"));
}

#[test]
fn a_server_at_its_limit_of_prepared_statements_has_some_evicted() {
    let mut demo = Demo::with_table();
    demo.configure("pool_size = 4", "");
    let run_many = |label: &str| {
        std::thread::scope(|scope| {
            for mut app in [(); 4].map(|()| demo.app()) {
                scope.spawn(move || {
                    for number in 0..60 {
                        let sql = format!("select {number} {label} from t where id = ?");
                        let id = app.prepare(&sql).unwrap();
                        let reply = app.execute(id, 0, &integers(&[1], true)).remove(0);
                        assert_eq!((reply.error, reply.rows.len()), (None, 1), "{}", reply.message);
                    }
                    app.ok("prepare named from 'select v from t where id = 1'");
                    assert_eq!(app.ok("execute named"), "0");
                });
            }
        });
    };
    run_many("a");
    // Now it is far below what the gate's connections keep, as when other gates take the rest.
    demo.root(LEFT).ok("set global max_prepared_stmt_count = 12");
    run_many("b");
}

#[test]
fn planning_a_huge_statement_holds_up_no_other_client_of_its_thread() {
    let mut demo = Demo::with_table();
    demo.restart_gate(|config| config.replace("[mysql]", "[mysql]\nthreads = 1"));
    let mut other = demo.app();
    let mut huge = demo.app();
    // VEXPLAIN plans it and waits for no server.
    huge.send(
        0x03,
        format!("vexplain select v from t where id in ({}1)", "1,".repeat(400_000)).as_bytes(),
    );
    let planning = std::thread::spawn(move || assert_eq!(huge.read().unwrap(), [4]));
    let mut answers = 0;
    while !planning.is_finished() {
        assert_eq!(other.command(0x0e, b"").error, None);
        answers += 1;
    }
    planning.join().unwrap();
    assert!(answers > 100, "only {answers} pings were answered meanwhile");
}

#[test]
fn a_server_with_fewer_connections_than_the_pool_makes_statements_wait() {
    let demo = Demo::with_table();
    let mut root = demo.root(LEFT);
    let open: u32 = root.ok("select count(*) from performance_schema.processlist").parse().unwrap();
    root.ok(&format!("set global max_connections = {}", open + 3));
    std::thread::scope(|scope| {
        for mut app in [(); 20].map(|()| demo.app()) {
            scope.spawn(move || assert_eq!(app.ok("select sleep(0.05) from t where id = 1"), "0"));
        }
    });
    let refused = "select variable_value > 0 from performance_schema.global_status where variable_name = 'connection_errors_max_connections'";
    assert_eq!(root.ok(refused), "1");
}
