//! Servers that are not set up as the demo's are. What a cloud service does is played by plain MySQL.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use crate::adopt::{adopt, blocks, connect, leave_servers_alone, serve};
use crate::support::client::{APP, Client};
use crate::support::consumer::Consumer;
use crate::support::demo::{BINARY, Demo, free_port, wait_for};
use crate::support::harness::{FIRST, LEFT, SECOND};
use crate::support::ledger::{self, Ledger};
use crate::support::process::gate_tool;

fn leave_alone(demo: &mut Demo) -> Vec<String> {
    leave_servers_alone(demo, &blocks("sql").next().unwrap().replace("shop", "commerce"))
}

/// What `adopt` printed, on both streams.
fn adopt_commerce(demo: &Demo, address: &str, options: &str) -> String {
    let said =
        adopt(demo, &format!("adopt {address} --password secret --databases commerce {options}"));
    String::from_utf8([said.stderr, said.stdout].concat()).unwrap()
}

#[test]
fn the_writer_is_followed_where_readers_only_have_innodb_read_only() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    demo.app().ok("create table t (id int primary key)");
    demo.wait_for_replicas(&[FIRST]);
    let config: toml::Table = std::fs::read_to_string(demo.config()).unwrap().parse().unwrap();
    let addresses = leave_alone(&mut demo);
    let make = |demo: &Demo, alias: &str, is_reader: bool| {
        for sql in [
            "stop replica",
            "reset replica all",
            "reset persist",
            "set global innodb_fast_shutdown = 0",
        ] {
            demo.root(alias).query(sql);
        }
        demo.tablet("stop", alias);
        demo.restart_with(alias, |options| {
            let role = if is_reader { "innodb-read-only = ON" } else { "innodb-read-only = OFF" };
            format!("{}\n{role}\n", options.replace("super-read-only = ON", ""))
        });
    };
    make(&demo, FIRST, true);
    adopt_commerce(&demo, &addresses[0], &format!("--watch-only --replicas {}", addresses[1]));
    // These two share no storage, so the accounts that both have already must stay good.
    let secret = format!("keyspace_secret = {} #", config["backend"]["password"]);
    demo.file(
        "shardgate.toml",
        &std::fs::read_to_string(demo.config()).unwrap().replace("keyspace_secret", &secret),
    );
    serve(&mut demo);
    assert_eq!(
        connect(&demo, "commerce@replica").ok("select @@server_id, count(*) from t"),
        "101,0"
    );
    make(&demo, LEFT, true);
    make(&demo, FIRST, false);
    demo.app().ok("insert into t values (1)");
    assert_eq!((demo.primary(), demo.root(FIRST).ok("table t")), (FIRST.into(), "1".into()));
}

#[test]
fn a_stream_skips_views_and_statements_in_other_databases() {
    let demo = Demo::shards(1);
    let mut app = demo.app();
    app.ok("create table t (id int primary key)");
    app.ok("create view v as select id from t");
    let mut consumer =
        Consumer::from_now(&demo.config(), 1, &["--tables=t,v", "--tablet-type=primary"]);
    let mut root = demo.root(LEFT);
    for sql in [
        "create database other",
        "use other",
        "create table t (id int, v text)",
        "set binlog_format = statement, @v = 'commerce.t'",
        "insert into other.t values (1, 'commerce.t'), (2, @v)",
    ] {
        root.ok(sql);
    }
    assert_eq!(root.load("load data local infile 'x' into table t", b"3\tx\n").affected, 1);
    app.ok("insert into t values (1)");
    assert_eq!(consumer.change().0["after"]["id"], 1);
    root.ok("insert into `commerce` . t values (2)");
    assert!(consumer.finish().1.contains("binlog_format=ROW"));
}

#[test]
fn a_server_with_the_certificate_that_mysql_generated_is_verified_by_its_ca() {
    let mut demo = Demo::shards(1);
    let addresses = leave_alone(&mut demo);
    let ca = demo.dir.join(LEFT).join("data/ca.pem").display().to_string();
    let refusal = |ca: &str, verify: &str| {
        let line = format!(
            "adopt {} --user least --password secret --tls-ca {ca} --tls-verify {verify}",
            addresses[0]
        );
        let output =
            Command::new(BINARY).current_dir(&demo.dir).args(line.split(' ')).output().unwrap();
        assert!(
            !output.status.success()
                && String::from_utf8_lossy(&output.stderr).contains("certificate"),
            "{output:?}"
        );
    };
    refusal(&ca, "identity");
    refusal(&demo.certificate("stranger").0, "ca");
    adopt_commerce(&demo, &addresses[0], &format!("--tls-ca {ca} --tls-verify ca"));
    serve(&mut demo);
    let cipher = connect(&demo, "commerce").ok("show status like 'Ssl_cipher'");
    assert!(cipher.contains("AES") || cipher.contains("CHACHA"), "{cipher}");
}

#[test]
fn adopted_replicas_may_have_older_plugins_a_named_channel_and_a_slow_heartbeat() {
    let mut demo = Demo::start(&["--shards=1", "--empty"]);
    demo.app().ok(ledger::TABLE);
    demo.wait_for_replicas(&[FIRST, SECOND]);
    let addresses = leave_alone(&mut demo);
    // MySQL 9 ships only the newer plugins.
    let has_older = demo.root(LEFT).ok("select @@version like '8.%'") == "1";
    let (source, replica) = if has_older { ("master", "slave") } else { ("source", "replica") };
    for alias in [LEFT, FIRST, SECOND] {
        demo.restart_with(alias, |options| {
            let options = options.replace("semisync_source", &format!("semisync_{source}"));
            options.replace("semisync_replica", &format!("semisync_{replica}"))
        });
    }
    let channel = |name: &str, port: &str| {
        format!(
            "change replication source to source_host = '127.0.0.1', source_port = {port}, source_user = 'least', \
             source_password = 'secret', source_auto_position = 1, get_source_public_key = 1 for channel '{name}'"
        )
    };
    let port = demo.root(LEFT).ok("select @@port");
    for alias in [FIRST, SECOND] {
        let mut root = demo.root(alias);
        root.ok("reset replica all");
        root.ok(&channel("main", &port));
        root.ok(&format!("set global rpl_semi_sync_{replica}_enabled = on"));
        root.ok("start replica");
    }
    demo.root(LEFT)
        .ok(&format!("set global rpl_semi_sync_{source}_enabled = on, global read_only = off"));
    let replicas = format!("--replicas {},{}", addresses[1], addresses[2]);

    demo.root(SECOND).ok(&channel("more", &free_port().to_string()));
    let line = format!("adopt {} --user least --password secret {replicas}", addresses[0]);
    let refused =
        Command::new(BINARY).current_dir(&demo.dir).args(line.split(' ')).output().unwrap();
    assert!(
        String::from_utf8_lossy(&refused.stderr).contains("several replication channels"),
        "{refused:?}"
    );
    demo.root(SECOND).ok("reset replica all for channel 'more'");

    demo.delay(SECOND, 1);
    let said = adopt_commerce(&demo, &addresses[0], &replicas);
    assert!(
        said.contains("durability = semi_sync")
            && said.contains("delayed by 1 s")
            && !said.contains("plugin"),
        "{said}"
    );
    demo.delay(SECOND, 0);
    assert!(
        std::fs::read_to_string(demo.config()).unwrap().contains("rebuild_former_primary = true")
    );
    serve(&mut demo);
    let timing = "select channel_name, heartbeat_interval from performance_schema.replication_connection_configuration";
    wait_for("the heartbeat", || (demo.root(SECOND).ok(timing) == "main,1.000").then_some(()));
    connect(&demo, "commerce");
    let ledger = Ledger::start(&[demo.port]);
    demo.sh("reparent planned commerce/0 --to zone1-101");
    assert_eq!(demo.root(FIRST).ok(&format!("select @@rpl_semi_sync_{source}_enabled")), "1");
    demo.wait_until_whole();
    assert_eq!(demo.root(SECOND).ok(timing), "main,1.000");
    demo.tablet("kill", FIRST);
    demo.wait_for_successor(FIRST);
    ledger.audit(&mut demo.app());

    // The series of a tablet end when it is removed.
    assert!(demo.http("GET /metrics", "").contains(FIRST));
    demo.sh("tablet remove zone1-101");
    assert!(!demo.http("GET /metrics", "").contains(FIRST));
}

#[test]
fn a_server_without_gtids_is_told_how_to_turn_them_on_while_it_runs() {
    let mut demo = Demo::shards(1);
    let addresses = leave_alone(&mut demo);
    demo.restart_with(LEFT, |options| {
        options
            .replace("gtid-mode = ON", "gtid-mode = OFF")
            .replace("consistency = ON", "consistency = OFF")
    });
    let mut root = demo.root(LEFT);
    root.ok("set global read_only = off");
    let said = adopt_commerce(&demo, &addresses[0], "");
    serve(&mut demo);
    let tablet = demo.wait_for_reason(LEFT, "gtid_mode=ON");
    assert_eq!(tablet["healthy"], false);
    let refusal =
        Client::connect(demo.port, APP).unwrap().query("create table t (id int primary key)");
    assert!(refusal.message.contains("gtid_mode=ON"), "{refusal:?}");

    let advice = said.lines().find(|line| line.contains("OFF_PERMISSIVE")).unwrap();
    for step in advice.split("SET PERSIST").skip(1) {
        root.ok(&format!("set persist {}", step.split([',', ';']).next().unwrap()));
    }
    connect(&demo, "commerce").ok("create table t (id int primary key)");
}

#[test]
fn other_databases_are_named_before_a_switch_closes_them() {
    let mut demo = Demo::shards(1);
    demo.app().ok(ledger::TABLE);
    demo.add_shards("-80,80-");
    for sql in ["create database `my-blog`", "create table `my-blog`.post (id int)"] {
        demo.root(LEFT).ok(sql);
    }
    let named = |text: String| assert!(text.contains("other databases: `my-blog`"), "{text}");
    named(demo.sh("reshard create commerce w --source-shards 0 --target-shards -80,80-"));
    demo.sh("reshard status commerce w --wait");
    named(demo.switch("reshard switch-traffic commerce w --dry-run"));
    named(demo.refused(&["reshard", "switch-traffic", "commerce", "w", "--strict"]));

    // `script` gives the command a terminal.
    let answer = |answer: &str| {
        let line = format!(
            "{BINARY} --config {} reshard switch-traffic commerce w",
            demo.config().display()
        );
        let mut terminal = Command::new("script");
        terminal.args(["-qec", &line, "/dev/null"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut terminal = terminal.spawn().unwrap();
        terminal.stdin.as_mut().unwrap().write_all(answer.as_bytes()).unwrap();
        let mut shown = String::new();
        terminal.stdout.take().unwrap().read_to_string(&mut shown).unwrap();
        assert!(shown.contains("Go on?"), "{shown}");
        terminal.wait().unwrap().success()
    };
    assert!(!answer("n\n"));
    assert_eq!(demo.root(LEFT).ok("select @@read_only"), "0");
    assert!(answer("y\n"));
    demo.switch("reshard reverse-traffic commerce w --strict");
    named(demo.switch("reshard switch-traffic commerce w"));
    demo.switch("reshard reverse-traffic commerce w");

    let addresses = leave_alone(&mut demo);
    named(adopt_commerce(&demo, &addresses[0], ""));
}

#[test]
fn doctor_says_how_to_make_roots_views_and_routines_fit_for_a_dump() {
    let demo = Demo::shards(1);
    demo.app().ok("create table t (id int primary key)");
    let mut root = demo.root(LEFT);
    let create = |root: &mut Client, definer: &str| {
        root.ok(&format!("create or replace {definer} view v as select id from t"));
        root.ok("drop procedure if exists p");
        root.ok(&format!("create {definer} procedure p() select id from t"));
    };
    create(&mut root, "");
    let report = demo.sh("doctor");
    assert!(
        report.contains("view `v` of root@localhost, routine `p` of root@localhost"),
        "{report}"
    );
    let definer = &report[report.find("DEFINER = ").unwrap()..];
    create(&mut root, definer.split(',').next().unwrap());
    assert_eq!(demo.sh("doctor"), "problems: 0; warnings: 0\n");

    let options = ["--routines", "--no-tablespaces", "--set-gtid-purged=OFF", "commerce"];
    let dump = gate_tool("mysqldump", demo.port).args(options).output().unwrap();
    assert!(dump.status.success(), "{dump:?}");
    let file = File::open(demo.file("dump.sql", &String::from_utf8(dump.stdout).unwrap())).unwrap();
    let loaded = gate_tool("mysql", demo.port).arg("commerce").stdin(file).output().unwrap();
    assert!(loaded.status.success(), "{loaded:?}");
    assert_eq!(
        root.ok("select count(*) from information_schema.routines where routine_name = 'p'"),
        "1"
    );
}
