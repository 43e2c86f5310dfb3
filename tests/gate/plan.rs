//! What `shardgate plan` proposes, predicts and warns of.

use serde_json::Value;

use crate::support::harness::LEFT;
use crate::support::plans::{layouts, plan, route, split, unsharded};
use crate::support::tpch;

/// A statement's words and names, which its shape in a report starts with.
fn words(sql: &str) -> String {
    let outside_strings = String::from_iter(sql.split('\'').step_by(2));
    outside_strings.chars().filter(char::is_ascii_alphabetic).take(120).collect()
}

#[test]
fn tpch_gets_a_layout_and_then_takes_the_routes_that_were_predicted() {
    let demo = unsharded();
    let mut app = demo.app();
    tpch::load(&mut app, &tpch::tables(0.01));
    let mut statements = Vec::from_iter((1..=22).flat_map(tpch::statements));
    statements.retain(|sql| !sql.starts_with("drop"));
    app.ok(&statements.extract_if(.., |sql| sql.starts_with("create")).next().unwrap());
    statements.extend(
        [
            "select * from orders join lineitem on l_orderkey = o_orderkey where o_orderkey = 7",
            "select n_name from nation where n_nationkey = 3",
            "update part set p_size = p_size where p_partkey = 5",
            "delete from partsupp where ps_availqty < 0",
        ]
        .map(String::from),
    );
    statements.iter().for_each(|sql| drop(app.ok(sql)));
    let report = plan(&demo, &[]);
    assert_eq!(
        layouts(&report),
        "customer:c_custkey lineitem:l_orderkey nation:reference orders:o_orderkey part:p_partkey \
         partsupp:ps_partkey region:reference supplier:reference"
    );
    let predicted = |sql: &String| {
        let mut seen = report["statements"].as_array().unwrap().iter();
        let found = seen.find(|own| words(own["sql"].as_str().unwrap()) == words(sql));
        found.unwrap_or_else(|| panic!("{sql}"))["route"].as_str().unwrap()
    };
    let predicted = Vec::from_iter(statements.iter().map(predicted));
    let mut routes = |explain: &str| {
        Vec::from_iter(statements.iter().map(|sql| route(&mut app, &format!("{explain} {sql}"))))
    };
    split(&demo, &report, || assert_eq!(routes("vexplain workflow w"), predicted));
    assert_eq!(routes("vexplain"), predicted);
    assert!(["one_shard", "scatter", "gather"].iter().all(|route| predicted.contains(route)));
    let fullest = report["tables"][1]["fullest_shard"].as_f64().unwrap();
    assert!((0.25..0.3).contains(&fullest), "{fullest}");
}

#[test]
fn all_that_would_stop_working_is_named_at_once_and_the_proposal_saves_it() {
    let demo = unsharded();
    let mut app = demo.app();
    for sql in [
        "create table tenant (id int primary key, mail varchar(20) unique)",
        "create table doc (id int primary key, tenant int, kind int, key (kind), foreign key (tenant) references tenant (id))",
        "create table tally (id int primary key, docs int)",
        "create table job (id int primary key, state int)",
        "create table hit (id int primary key, seen int)",
        "create table queue (id int primary key)",
        "create trigger counted after insert on doc for each row update tally set docs = docs + 1 where id = new.tenant",
        "create procedure next_job() update job set state = 1 order by id limit 1",
        "create event tidy on schedule every 1 day do delete from hit where seen < 0",
        "create event trim on schedule every 1 day do delete from queue order by id limit 5",
        "insert into tenant with recursive n (i) as (select 1 union all select i + 1 from n where i < 200) select i, i from n",
        "insert into doc select id, id, id > 150 from tenant",
        "select id from tenant where mail = 'secret'",
    ] {
        app.ok(sql);
    }
    // The digests have what has gone past the gate. The commonest filter is on a column that is too uneven.
    for _ in 0..20 {
        demo.root(LEFT).ok("select id from doc where kind = 2");
    }
    let report = plan(&demo, &[]);
    assert_eq!(layouts(&report), "doc:tenant hit:id job:whole queue:whole tally:id tenant:id");
    assert_eq!(report["problems"], Value::Array(Vec::new()));
    assert_eq!(
        (&report["statements"][0]["count"], &report["statements"][0]["route"]),
        (&20.into(), &"scatter".into())
    );
    assert!(
        report["routes"]["lookup"].as_f64() > Some(0.0) && !report.to_string().contains("secret"),
        "{report}"
    );
    assert!(demo.sh("plan commerce").contains("routine `next_job` would stop working otherwise"));

    app.ok("call next_job()");
    for sql in [
        "create table old (id int primary key) engine = myisam",
        "create table stray (id int primary key)",
    ] {
        demo.root(LEFT).ok(sql);
    }
    let entries = ["tenant", "doc", "tally", "job", "hit", "queue", "old"].map(|table| {
        format!(r#""{table}": {{"column_vindexes": [{{"column": "id", "name": "h"}}]}}"#)
    });
    let given = format!(
        r#"{{"sharded": true, "vindexes": {{"h": {{"type": "hash"}}}}, "tables": {{{}}}}}"#,
        entries.join(",")
    );
    let given = demo.file("given.json", &given);
    let report = plan(&demo, &["--vschema", &given]);
    let names =
        report["problems"].as_array().unwrap().iter().map(|own| own["name"].as_str().unwrap());
    let names = Vec::from_iter(names.filter(|name| !name.starts_with("insert")));
    assert_eq!(names, ["counted", "old", "stray", "next_job", "trim", "call next_job ()"]);

    demo.run(&["vschema", "apply", "commerce", &given]);
    demo.add_shards("-80,80-");
    let create = "reshard create commerce w --source-shards 0 --target-shards -80,80-";
    let refusal = demo.refused(&Vec::from_iter(create.split(' ')));
    for words in
        ["`old` uses MyISAM", "`stray` has no VSchema entry", "trigger `counted`", "event `trim`"]
    {
        assert!(refusal.contains(words), "{words}: {refusal}");
    }
    app.ok("drop table old, stray");
    demo.refuses(&format!("{create} --strict"), "routine `next_job`");
    assert!(demo.sh(create).contains("warning: routine `next_job`"));
    demo.sh("reshard status commerce w --wait");
    demo.refuses("reshard switch-traffic commerce w --strict", "trigger `counted`");
    demo.switch("reshard switch-traffic commerce w");
    let enabled = |shard| {
        demo.primary_of(shard).1.ok(
            "select event_name from information_schema.events where status = 'ENABLED' order by 1",
        )
    };
    assert_eq!(["0", "-80", "80-"].map(enabled), ["", "tidy", "tidy"]);
    demo.switch("reshard reverse-traffic commerce w");
    assert_eq!(["0", "-80", "80-"].map(enabled), ["tidy trim", "", ""]);
}
