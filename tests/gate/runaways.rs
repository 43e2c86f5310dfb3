//! Finding a statement that does harm, and stopping it, as docs/runaway-statements.md has it.

use serde_json::Value;

use crate::support::client::{APP, Client, Login, integers};
use crate::support::demo::{Demo, wait_for};
use crate::support::gates::{Gate, move_to_etcd, store};
use crate::support::harness::{LEFT, RIGHT};

const RUNAWAY: &str = "select sleep(600), 'secret' from t where v in (0, 1)";

/// Waits until the process list has the client in such a state.
#[track_caller]
fn wait_for_state(viewer: &mut Client, id: u32, state: &str) {
    let sql = format!("select state from information_schema.processlist where id = {id}");
    wait_for(state, || viewer.ok(&sql).contains(state).then_some(()));
}

#[test]
fn a_runaway_statement_is_found_killed_and_blocked_on_two_gates() {
    let mut demo = Demo::with_table();
    let etcd = move_to_etcd(&mut demo);
    let gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
    let [mut runaway, mut operator] = [(); 2].map(|()| gates[0].app());
    runaway.send(0x03, RUNAWAY.as_bytes());
    wait_for_state(&mut operator, runaway.id, "running on commerce/-80, commerce/80-");
    assert!(operator.ok("show full processlist").contains(RUNAWAY));
    let found = operator.query("SELECT p.ID, INFO FROM performance_schema.processlist p WHERE command = 'query' ORDER BY time DESC, id LIMIT 1");
    let [id, sql] = &found.cells(&found.rows[0])[..] else { panic!("{found:?}") };
    operator.ok(&format!("kill query {id}"));
    runaway.reply();

    let said = gates[1].run(&["rule", "add", "commerce", "slow", "--like", sql, "--block"]);
    assert!(said.contains("? from t where v in (?, ...)"), "{said}");
    let alike = "SELECT SLEEP(0), 'x' /* again */ FROM `t` WHERE v IN (5)";
    for gate in &gates {
        let mut app = gate.app();
        wait_for("the rule", || app.query(alike).error);
        assert!(app.fails(1105, alike).contains("rule `slow` of keyspace `commerce` blocks"));
        let prepared = app.prepare("select sleep(?), 'x' from t where v in (?, ?)").unwrap();
        assert_eq!(app.execute(prepared, 0, &integers(&[0, 1, 2], true))[0].error, Some(1105));
        app.ok(&format!("prepare s from \"{alike}\""));
        app.fails(1105, "execute s");
        app.ok("select sleep(0), 'x' from t where id in (5)");
    }
    let listed = gates[0].run(&["rule", "list", "commerce", "--json"]);
    assert!(listed.contains(r#""action":"block""#) && !listed.contains("secret"), "{listed}");
    gates[0].run(&["rule", "remove", "commerce", "slow"]);
    wait_for("its end", || gates[1].app().query(alike).error.is_none().then_some(()));
}

#[test]
fn rules_cap_and_time_out_one_account_and_run_out() {
    let mut demo = Demo::with_table();
    demo.configure("", "[[accounts]]\nuser = \"other\"\npassword = \"app\"\nkeyspaces = { commerce = \"read_write\" }");
    let add = |name: &str, like: &str, options: &str| {
        demo.command(
            &[
                &["rule", "add", "commerce", name, "--like", like],
                &Vec::from_iter(options.split(' '))[..],
            ]
            .concat(),
        )
    };
    for (like, options, words) in [
        ("commit", "--block", "must always be able"),
        ("do 1; do 2", "--block", "one statement"),
        ("/* only this */", "--block", "one statement"),
        ("do 1", "--max-concurrent 0", "1 or more"),
        ("do 1", "--block --timeout 1s", "cannot be used with"),
        ("do 1", "--block --account nobody", "no account"),
    ] {
        let output = add("r", like, options);
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
    let [mut app, mut second] = [(); 2].map(|()| demo.app());
    let mut other = Client::connect(demo.port, Login { user: "other", ..APP }).unwrap();
    let sleep = |seconds: u32| format!("select sleep({seconds}) from t where id = 1");
    // Rules come into force in the order in which they were added.
    let settle = |app: &mut Client, marker: &str| {
        assert!(add("marker", marker, "--block").status.success());
        wait_for("the rule", || app.query(marker).error);
    };
    add("cap", &sleep(1), "--max-concurrent 1 --account app");
    settle(&mut app, "do 1");
    app.send(0x03, sleep(600).as_bytes());
    demo.wait_for_running(LEFT, "sleep(600)", 1);
    assert!(second.fails(1105, &sleep(0)).contains("lets 1 statements"));
    other.ok(&sleep(0));
    assert!(!other.ok("show full processlist").contains("sleep(600)"));
    second.ok(&format!("kill query {}", app.id));
    app.reply();
    second.ok(&sleep(0));

    add("cap", &sleep(1), "--timeout 200ms");
    settle(&mut app, "do 1 + 1");
    assert!(other.fails(1317, &sleep(600)).contains("the 200ms that rule `cap`"));
    app.ok("set query_timeout = 50");
    assert!(app.fails(1317, &sleep(600)).contains("query_timeout"));
    assert!(
        demo.http("GET /metrics", "")
            .contains("shardgate_rule_refusals_total{keyspace=\"commerce\"}")
    );

    add("brief", "select `\x1b[2J` from t", "--block --for 3s");
    let status = demo.sh("status");
    assert!(status.contains("[2J") && !status.contains('\x1b'), "{status}");
    wait_for("its end", || {
        (other.query("select `\x1b[2J` from t").error == Some(1054)
            && !demo.sh("status").contains("brief"))
        .then_some(())
    });
}

#[test]
fn the_process_list_says_what_a_statement_waits_for() {
    let mut demo = Demo::with_table();
    demo.configure("pool_size = 3\npool_timeout = '10m'", "");
    let [mut holder, mut waiter, mut viewer] = [(); 3].map(|()| demo.app());
    holder.ok("begin");
    holder.ok("update t set v = 1 where id = 4");
    waiter.send(0x03, b"update t set v = 77 where id = 4");
    let lock = format!(
        "waiting for a lock on shard commerce/80-, tablet {RIGHT}, held by client {}",
        holder.id
    );
    wait_for_state(&mut viewer, waiter.id, &lock);
    wait_for_state(&mut viewer, holder.id, "idle in a transaction");
    let response = demo.http("GET /api/processes", "");
    let all: Value = serde_json::from_str(&response[response.find('{').unwrap()..]).unwrap();
    let shown =
        all["processes"].as_array().unwrap().iter().find(|own| own["id"] == waiter.id).unwrap();
    assert_eq!(shown["sql"], "update t set v = ? where id = ?");

    let mut queue = Vec::from_iter((0..12).map(|_| demo.app()));
    queue.iter_mut().for_each(|app| app.send(0x03, b"update t set v = v + 1 where id = 4"));
    wait_for("a wait for the pool", || {
        viewer
            .ok("show processlist")
            .contains("waiting for a connection to shard commerce/80-")
            .then_some(())
    });
    holder.ok("rollback");
    assert!(queue.iter_mut().chain([&mut waiter]).all(|app| app.reply().error.is_none()));
    demo.sh("recovery pause commerce/80-");
    demo.tablet("stop", RIGHT);
    waiter.send(0x03, b"select v from t where id = 4");
    wait_for("a wait for the shard", || {
        viewer.ok("show processlist").contains("whose requests are held").then_some(())
    });
}
