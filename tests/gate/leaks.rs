//! No client's setting reaches another, with one pooled connection for them all.

use std::collections::BTreeMap;

use crate::support::client::Client;
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::LEFT;

/// Variables that change by themselves, or with the connection.
const VOLATILE: &[&str] = &[
    "timestamp",
    "pseudo_thread_id",
    "statement_id",
    "gtid_executed",
    "original_commit_timestamp",
];

/// The errors for a variable that no ordinary account can set in its session.
const NOT_SETTABLE: &[u16] = &[1227, 1229, 1235, 1238, 1621];

/// Other values for the variables that are neither switches nor numbers.
const WORDS: &[&str] = &[
    "'latin1'",
    "'latin1_bin'",
    "'utf8mb4_general_ci'",
    "'de_DE'",
    "'+03:00'",
    "'MyISAM'",
    "'ANSI'",
    "'aes-256-cbc'",
    "'index_merge=off'",
    "'enabled=on'",
    "'greedy_search=off'",
    "'commerce/stop'",
    "'time_zone'",
    "'JSON'",
    "'ANONYMOUS'",
    "NULL",
];

fn variables(client: &mut Client) -> BTreeMap<String, String> {
    let reply = client.query("show session variables");
    assert_eq!(reply.error, None, "{}", reply.message);
    let entry = |row: &Vec<u8>| {
        let (name, value) = row[1..].split_at(row[0].into());
        (String::from_utf8_lossy(name).into_owned(), String::from_utf8_lossy(&value[1..]).into())
    };
    let mut all: BTreeMap<_, _> = reply.rows.iter().map(entry).collect();
    all.retain(|name, _| !VOLATILE.contains(&name.as_str()));
    all
}

/// Every switch and enum takes 0 and 1.
fn candidates(current: &str) -> Vec<String> {
    let mut values = vec!["0".to_owned(), "1".to_owned()];
    match current.parse::<f64>() {
        Ok(number) => values.push(format!("{}", (number.min(1e9) * 2.0 + 2.0) as u64)),
        Err(_) if current == "ON" || current == "OFF" => {}
        Err(_) => values.extend(WORDS.iter().map(|word| word.to_string())),
    }
    values
}

#[test]
fn no_session_variable_reaches_another_client() {
    let mut demo = Demo::shards(1);
    demo.configure("pool_size = 1", "");
    let mut other = demo.app();
    other.ok("create table t (id int primary key)");
    other.ok("create table stop (value varchar(30) primary key)");
    let usual = variables(&mut other);
    // A client runs the statement, reads a table and leaves.
    let mut visit = |sql: &str| {
        let mut setter = demo.app();
        let reply = setter.query(sql);
        if reply.error.is_some_and(|code| code != 1644) {
            return reply;
        }
        setter.query("select * from t");
        drop(setter);
        let mut seen = variables(&mut other);
        assert_eq!(seen.len(), usual.len(), "after `{sql}`");
        seen.retain(|name, value| usual[name] != *value);
        assert_eq!(seen, BTreeMap::new(), "after `{sql}`");
        reply
    };

    let mut accepted = Vec::new();
    let mut hinted = 0;
    let running_clock = ("timestamp".to_owned(), "1000".to_owned());
    for (name, current) in usual.clone().into_iter().chain([running_clock]) {
        let before = accepted.len();
        let mut refused = false;
        for value in candidates(&current) {
            let assignment = format!("{name} = {value}");
            match visit(&format!("set session {assignment}")).error {
                None => accepted.push(assignment.clone()),
                // Putting a switch to the value that it has can need a privilege.
                Some(code) if NOT_SETTABLE.contains(&code) && (code != 1227 || value != "0") => {
                    refused = true;
                    break;
                }
                Some(_) => continue,
            }
            let reply = visit(&format!("select /*+ set_var({assignment}) */ * from t"));
            hinted += usize::from(reply.error.is_none() && reply.warnings == 0);
        }
        assert!(refused || accepted.len() > before, "the sweep has no value for {name}");
    }
    assert!(accepted.len() > 250 && hinted > 80, "{} set, {hinted} hinted", accepted.len());

    // A procedure that names a tracking variable keeps its connection, which would hide the rest.
    let (tracking, plain): (Vec<_>, Vec<_>) =
        accepted.iter().partition(|assignment| assignment.starts_with("session_track_"));
    for (procedure, assignments) in [("tracking", tracking), ("plain", plain)] {
        let branches = assignments.iter().enumerate();
        let branches: String =
            branches.map(|(n, set)| format!("when {n} then set session {set}; ")).collect();
        demo.app().ok(&format!(
            "create procedure {procedure}(n int, fails bool) begin \
             case n when -1 then do 0; {branches} end case; \
             if fails then signal sqlstate '45000'; end if; end"
        ));
        for (n, assignment) in assignments.iter().enumerate() {
            assert_eq!(visit(&format!("call {procedure}({n}, false)")).error, None, "{assignment}");
            visit(&format!("call {procedure}({n}, true)"));
        }
    }
}

#[test]
fn foreign_keys_hold_after_a_dump_has_been_loaded() {
    let mut demo = Demo::shards(1);
    demo.configure("pool_size = 1", "");
    let mut app = demo.app();
    app.ok("create table parent (id int primary key)");
    app.ok("create table child (id int primary key, foreign key (id) references parent (id))");
    let mut dump = demo.app();
    dump.ok("set foreign_key_checks = 0");
    dump.ok("insert into child values (1)");
    dump.ok("set foreign_key_checks = 1");
    app.fails(1452, "insert into child values (2)");
}

#[test]
fn each_keyspace_has_its_own_servers_sql_mode() {
    const LAX: &str = "zone1-0000000101";
    let demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    demo.add_blog(LAX);
    demo.root(LAX).ok("set global sql_mode = ''");
    wait_for("the mode", || {
        let reply = demo.target("blog").query("select @@sql_mode = ''");
        (reply.text() == "1").then_some(())
    });
    for keyspace in ["blog", "commerce"] {
        demo.target(keyspace).ok("create table t (id serial primary key, v int)");
    }
    for selected in ["commerce", "blog", ""] {
        let mut app = demo.target(selected);
        app.fails(1264, "insert into commerce.t (v) values (99999999999)");
        assert_eq!(app.query("insert into blog.t (v) values (99999999999)").warnings, 1);
        app.ok("use commerce");
        assert!(app.ok("select @@sql_mode").contains("STRICT_TRANS_TABLES"));
        app.ok("use blog");
        assert_eq!(app.ok("select @@sql_mode"), "");
        app.ok("set sql_mode = 'STRICT_ALL_TABLES'");
        app.ok("use commerce");
        assert_eq!(app.ok("select @@sql_mode"), "STRICT_ALL_TABLES");
        app.fails(1264, "insert into blog.t (v) values (99999999999)");
    }
}

#[test]
fn a_procedure_that_fails_after_a_result_keeps_its_settings_to_its_caller() {
    let mut demo = Demo::shards(1);
    demo.configure("pool_size = 1", "");
    let mut caller = demo.app();
    caller.ok("create procedure p() begin set foreign_key_checks = 0; select 1; \
         set time_zone = '+05:00'; select 2; set unique_checks = 0; signal sqlstate '45000'; end");
    caller.ok("create table t (id int primary key)");
    caller.ok("insert into t values (1)");
    caller.send(0x03, b"call p()");
    assert_eq!(caller.replies().last().unwrap().error, Some(1644));
    let sql = "select concat(@@foreign_key_checks, @@time_zone, @@unique_checks) from t";
    assert_eq!(demo.app().ok(sql), "1SYSTEM1");
    assert_eq!(caller.ok(sql), "0+05:000");
}

#[test]
fn a_statement_that_fails_half_way_leaves_nothing_on_its_connection() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    app.fails(1226, "set @big = repeat('x', 5000000), @n = 4");
    assert_eq!(app.ok("select id, @big from t where id = @n"), "4,NULL");

    // One MySQL cannot prepare it.
    let warnings = app.prepare("show warnings").unwrap();
    app.ok("select 1 / 0");
    assert_eq!(app.execute(warnings, 0, &[])[0].rows.len(), 1);

    let id = app.ok("select connection_id()");
    app.send(0x03, b"create temporary table copied select id from t where sleep(600) = 0");
    demo.wait_for_running(LEFT, "sleep(600)", 1);
    demo.app().ok(&format!("kill query {id}"));
    assert_eq!(app.reply().error, Some(1317));
    app.ok("create temporary table copied select id from t where id in (1, 4)");
    assert_eq!(app.ok("select id from copied"), "1 4");
}
