//! From servers that exist to a cluster, by the manual and with no more privileges than it lists.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

use crate::shop::{self, Shoppers};
use crate::support::client::{APP, Client, Login};
use crate::support::consumer::Consumer;
use crate::support::demo::{BINARY, Demo, PATIENT, wait_for};
use crate::support::harness::{LEFT, RIGHT};
use crate::support::ledger::{self, Ledger};
use crate::support::scribes::{self, Scribes};

const MANUAL: &str = include_str!("../../docs/servers.md");
const REPLICA: &str = "zone1-0000000101";

pub fn blocks(kind: &str) -> impl Iterator<Item = &'static str> {
    MANUAL.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(kind))
}

fn run(folder: &Path, line: &str) -> Output {
    let output =
        Command::new(BINARY).current_dir(folder).args(line.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    output
}

/// Stops the demo's gate and forgets its cluster. Returns each server's address.
pub fn leave_servers_alone(demo: &mut Demo, grants: &str) -> Vec<String> {
    let status = demo.status();
    demo.kill_gate();
    std::fs::remove_dir_all(demo.dir.join("topology")).unwrap();
    std::fs::remove_file(demo.config()).unwrap();
    let prepare = |tablet: &Value| {
        let mut root = demo.root(tablet["alias"].as_str().unwrap());
        let was_closed = root.ok("select @@super_read_only");
        root.ok("set sql_log_bin = off, global super_read_only = off");
        let grants = match root.ok("select @@version like '8.0.%'").as_str() {
            "1" => grants.replace("SET_ANY_DEFINER, ALLOW_NONEXISTENT_DEFINER", "SET_USER_ID"),
            _ => grants.into(),
        };
        for sql in grants.split(';').filter(|sql| sql.contains("shardgate")) {
            root.ok(&sql
                .replace("TO shardgate", "TO least")
                .replace("USER shardgate", "USER least"));
        }
        root.ok(&format!("set global super_read_only = {was_closed}"));
        tablet["address"].as_str().unwrap().to_owned()
    };
    status["tablets"].as_array().unwrap().iter().map(prepare).collect()
}

/// Runs `adopt` for the demo's ports.
pub fn adopt(demo: &Demo, arguments: &str) -> Output {
    let ports = format!(
        "--port {} --admin-port {} --grpc-port {}",
        demo.port, demo.admin_port, demo.grpc_port
    );
    run(&demo.dir, &format!("{arguments} --user least {ports}"))
}

/// Runs the gate with the config that `adopt` wrote.
pub fn serve(demo: &mut Demo) {
    demo.restart_gate(|config| {
        let (_, rest) = config.split_once("user = \"app\"\npassword = \"").unwrap();
        format!("{}\n{PATIENT}", config.replace(rest.split('"').next().unwrap(), "app"))
    });
}

pub fn connect(demo: &Demo, database: &str) -> Client {
    wait_for("the keyspace", || {
        let mut app = Client::connect(demo.port, Login { database, ..APP }).ok()?;
        app.query("show tables").error.is_none().then_some(app)
    })
}

#[test]
fn the_manual_leads_from_one_mysql_to_two_shards_with_the_least_privileges() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    demo.add_shards("-80,80-");
    let addresses = leave_servers_alone(&mut demo, blocks("sql").next().unwrap());
    let mut root = demo.root(LEFT);
    for sql in [
        &["create database shop", "use shop"],
        shop::SCHEMA,
        &["set global binlog_row_metadata = minimal"],
    ]
    .concat()
    {
        root.ok(sql);
    }
    let definitions = |app: &mut Client| {
        let triggers = "select trigger_name, action_order, action_statement, definer from information_schema.triggers where trigger_schema = 'shop' order by 1";
        let routines = "select routine_definition, security_type, definer from information_schema.routines where routine_schema = 'shop'";
        let events =
            "select event_definition, status, starts, definer from information_schema.events";
        [triggers, routines, events].map(|sql| app.ok(sql))
    };
    let (defined, mut shoppers) = (definitions(&mut root), None::<Shoppers>);
    for line in
        blocks("console").flat_map(str::lines).filter_map(|line| line.strip_prefix("$ shardgate "))
    {
        let line = (1..6).fold(line.to_owned(), |line, n| {
            line.replace(&format!("db{n}:3306"), &addresses[if n == 1 { 0 } else { n }])
        });
        match line.split(' ').next().unwrap() {
            "adopt" => {
                let said = adopt(&demo, &line);
                assert!(String::from_utf8_lossy(&said.stdout).contains("replicas: 1"), "{said:?}");
                assert!(
                    String::from_utf8_lossy(&said.stderr)
                        .contains("binlog_row_metadata is MINIMAL")
                );
            }
            "serve" => {
                serve(&mut demo);
                assert_eq!(connect(&demo, "shop").ok("select count(*) from product"), "2");
                demo.wait_for_tablet(REPLICA, |tablet| tablet["healthy"] == true);
            }
            "plan" => {
                for command in [
                    "keyspace set-durability shop semi_sync",
                    "reparent planned shop/0",
                    "reparent emergency shop/0 --to zone1-100",
                    "keyspace set-durability shop none",
                    "tablet rebuild zone1-101",
                ] {
                    run(&demo.dir, command);
                }
                shoppers
                    .insert(Shoppers::start([(); 2].map(|()| connect(&demo, "shop"))))
                    .wait_for_progress(100);
                let said = String::from_utf8(run(&demo.dir, &line).stdout).unwrap();
                assert!(
                    said.contains("by order_id") && said.contains("Nothing would stop working"),
                    "{said}"
                );
            }
            "reshard" | "vdiff" => {
                demo.switch(&line);
                shoppers.iter().for_each(|own| own.wait_for_progress(6));
            }
            _ => drop(run(&demo.dir, &line)),
        }
    }
    let mut app = connect(&demo, "shop");
    assert_eq!(app.ok("show vitess_shards"), "shop/-80 shop/80-");
    shoppers.unwrap().audit(&mut app);
    assert_eq!(definitions(&mut demo.root("zone1-0000000200")), defined);
    assert!(demo.sh("doctor").contains("problems: 0"));
}

fn watch_only_grants() -> String {
    let (before, rest) = blocks("sql").next().unwrap().split_once("-- Not needed").unwrap();
    format!(
        "{before}{}",
        rest.split_once("-- Needed again:").unwrap().1.replace("shop", "commerce")
    )
}

#[test]
fn tables_are_imported_from_a_watch_only_keyspace_and_altered_with_the_least_privileges() {
    let mut demo = Demo::shards(2);
    demo.root(LEFT).ok(scribes::TABLE);
    let lines = blocks("sql").next().unwrap().lines();
    let more = lines.filter(|line| line.contains("DEFINER") || line.contains("_shardgate.*"));
    let grants = format!(
        "{} GRANT SESSION_VARIABLES_ADMIN ON *.* TO shardgate; {}",
        watch_only_grants(),
        Vec::from_iter(more).join("\n")
    );
    let addresses = leave_servers_alone(&mut demo, &grants);
    let mut target = demo.root(RIGHT);
    for sql in blocks("sql").next().unwrap().split(';').filter(|sql| sql.contains("GRANT")) {
        target.ok(&sql.replace("TO shardgate", "TO least"));
    }
    adopt(&demo, &format!("adopt {} --password secret --watch-only", addresses[0]));
    serve(&mut demo);
    connect(&demo, "commerce")
        .ok("create trigger lower before update on note for each row set new.tag = lower(new.tag)");
    let scribes = Scribes::start([(); 2].map(|()| connect(&demo, "commerce")));
    demo.sh("keyspace create shop");
    demo.sh(&format!("tablet add shop/0 zone1-200 {}", addresses[1]));
    demo.sh("shard init shop/0 --primary zone1-200");
    let mut app = connect(&demo, "shop");
    demo.sh("move-tables create shop w --source-keyspace commerce --all-tables --wait");
    for direction in ["switch", "reverse", "switch"] {
        demo.switch(&format!("move-tables {direction}-traffic shop w"));
        scribes.wait_for_progress();
        demo.sh("vdiff shop w");
    }
    demo.sh("move-tables complete shop w");
    let kept = demo
        .root(LEFT)
        .ok("select count(*) from information_schema.tables where table_name = 'note'");
    assert_eq!(kept, "1");
    app.ok("set ddl_strategy = 'online'");
    app.migrate("alter table note add extra int");
    app.migrate("alter table note modify n bigint not null");
    scribes.audit(&mut app);
}

#[test]
fn a_watch_only_gate_follows_a_failover_that_someone_else_makes() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    demo.app().ok(ledger::TABLE);
    demo.root(LEFT).ok("create database second");
    let grants = watch_only_grants();
    let addresses = leave_servers_alone(
        &mut demo,
        &format!("{grants} GRANT ALL ON second.* TO shardgate WITH GRANT OPTION"),
    );
    adopt(&demo, &format!("adopt {} --password secret --watch-only", addresses[0]));
    serve(&mut demo);
    let (mut app, mut second) = (connect(&demo, "commerce"), connect(&demo, "second"));
    assert!(demo.sh("doctor").contains("problems: 0"));
    demo.refuses("reparent planned commerce/0", "watch-only");
    let mut consumer = Consumer::from_now(&demo.config(), 1, &["--tablet-type=primary"]);
    let (mut old, mut new) = (demo.root(LEFT), demo.root(REPLICA));
    old.ok("set global read_only = on");
    std::thread::scope(|scope| {
        let write = scope.spawn(|| app.ok("insert into ledger (entry) values (-1)"));
        wait_for("the hold", || {
            (demo.status()["shards"][0]["buffer"]["waiting"] == 1).then_some(())
        });
        demo.wait_for_replicas(&[REPLICA]);
        for sql in ["stop replica", "reset replica all", "set global read_only = off"] {
            new.ok(sql);
        }
        write.join().unwrap();
    });
    assert_eq!(consumer.change().0["after"]["entry"], -1);
    second.ok("create table x (id int)");
    app.ok("delete from ledger");
    assert_eq!(Ledger::start(&[demo.port]).audit(&mut app), [""; 0]);
    assert_eq!(
        (demo.primary().as_str(), old.ok("select @@super_read_only").as_str()),
        (REPLICA, "0")
    );
}

#[test]
fn doctor_passes_on_the_demo_and_finds_what_is_planted() {
    let demo = Demo::start(&["--replicas=1"]);
    assert_eq!(demo.sh("doctor"), "problems: 0; warnings: 0\n");
    let mut replica = demo.root(REPLICA);
    for sql in
        ["set global sync_binlog = 0", "set global super_read_only = off", "flush privileges"]
    {
        // The controller may close it again in between, which FLUSH does not mind.
        replica.query(sql);
    }
    demo.root(LEFT).ok("insert into customer values (4000, 'x', null), (4, 'y', null)");
    demo.root(RIGHT).ok("alter table orders add key (quantity)");
    demo.wait_for_replicas(&[REPLICA]);
    // That fence would end doctor's connection while it logs in.
    wait_for("the fence", || {
        (replica.ok("select @@super_read_only, @@offline_mode") == "1,0").then_some(())
    });
    let findings = |options: &[&str]| {
        let output = demo.command(&[&["doctor"], options].concat());
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stdout).unwrap()
    };
    let report = findings(&["--fix"]);
    for words in [
        "fixed: zone1-0000000101: sync_binlog is 0",
        "errant transactions",
        "`orders` is not as on shard -80",
        "belong on another shard",
        "such as id=4",
    ] {
        assert!(report.contains(words), "{words}: {report}");
    }
    assert!(!findings(&[]).contains("sync_binlog"));
}
