//! Debezium's own Vitess connector follows a keyspace through a copy, DDL, transactions across shards,
//! restarts, a failover and a reshard. Its changes must replay to the tables, and only a restart may repeat one.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use serde_json::Value;

use crate::support::demo::{Demo, PATIENT, wait_for};
use crate::support::harness::LEFT;
use crate::support::jars;
use crate::support::process::Running;

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/debezium/RunConnector.java");
const BUNDLED: &[&str] = &[
    "debezium-api-",
    "debezium-config-",
    "debezium-connect-",
    "debezium-connector-common-",
    "debezium-connector-vitess-",
    "debezium-openlineage-",
    "debezium-storage-file-",
    "debezium-embedded-",
    "debezium-util-",
    "connect-",
    "kafka-clients-",
    "jackson-",
    "slf4j-api-",
    "log4j-",
    "protobuf-java-",
    "proto-google-common-",
    "vitess-",
    "perfmark-api-",
    "maven-artifact-",
    "commons-lang3-",
];
/// The bundled gRPC jars are of versions that do not fit each other.
const DEBIANS: &[&str] = &[
    "grpc-api",
    "grpc-context",
    "grpc-core",
    "grpc-netty",
    "grpc-protobuf",
    "grpc-protobuf-lite",
    "grpc-stub",
    "guava",
    "netty-buffer",
    "netty-codec",
    "netty-codec-http",
    "netty-codec-http2",
    "netty-common",
    "netty-handler",
    "netty-resolver",
    "netty-transport",
];
const ROWS: u64 = 40;

struct Connector {
    process: Running,
    changes: Receiver<Value>,
    /// The last transaction that it has given.
    last: Option<Value>,
    /// That of its predecessor. Debezium stores a transaction's position only with the next change.
    may_repeat: Option<Value>,
}

impl Connector {
    fn start(demo: &Demo, may_repeat: Option<Value>) -> Self {
        let manual = include_str!("../../docs/vstream.md").split("```json").nth(1).unwrap();
        let documented: BTreeMap<String, String> =
            serde_json::from_str(manual.split("```").next().unwrap()).unwrap();
        let documented =
            String::from_iter(documented.iter().map(|(key, value)| format!("{key}={value}\n")));
        let properties = format!(
            "{documented}name=test\ndatabase.hostname=127.0.0.1\ndatabase.port={}\n\
             offset.storage.file.filename={}\noffset.flush.interval.ms=0\nconverter.schemas.enable=false\n\
             statistics.metrics.enabled=false\ntombstones.on.delete=false\nretriable.restart.connector.wait.ms=500\n",
            demo.grpc_port,
            demo.dir.join("offsets").display()
        );
        let debians =
            String::from_iter(DEBIANS.iter().map(|name| format!("/usr/share/java/{name}.jar:")));
        let mut java = Command::new("java");
        java.args(["-Dlog4j2.level=WARN", "-cp", &(debians + &jars::bundled(BUNDLED)), PROGRAM]);
        java.arg(demo.file("debezium.properties", &properties));
        let mut process = java.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, changes)) =
            (BufReader::new(process.stdout.take().unwrap()), sync_channel(1000));
        std::thread::spawn(move || {
            let change = |line: String| {
                let Some(json) = line.strip_prefix("change ") else {
                    eprintln!("{line}");
                    return None;
                };
                Some(serde_json::from_str(json).unwrap())
            };
            output
                .lines()
                .map_while(Result::ok)
                .filter_map(change)
                .try_for_each(|own| sender.send(own))
        });
        Self { process: Running(process), changes, last: None, may_repeat }
    }

    fn stop(mut self) -> Option<Value> {
        drop(self.process.0.stdin.take());
        assert!(wait_for("the connector to stop", || self.process.0.try_wait().unwrap()).success());
        self.last
    }

    /// Applies changes until the replica is as the table is. Each must fit the row that it finds.
    #[track_caller]
    fn catch_up(&mut self, replica: &mut BTreeMap<u64, Value>, demo: &Demo) {
        let table = demo.app().ok("select group_concat(id, '=', balance order by id) from account");
        let text = |row: &Value| format!("{}={}", row["id"], row["balance"]);
        while Vec::from_iter(replica.values().map(text)).join(",") != table {
            let change = self.changes.recv_timeout(Duration::from_secs(60)).unwrap();
            let source = &change["source"];
            let positions: Vec<Value> =
                serde_json::from_str(source["vgtid"].as_str().unwrap()).unwrap();
            let transaction = positions.into_iter().find(|own| own["shard"] == source["shard"]);
            assert!(transaction.is_some(), "{change}");
            if transaction == self.may_repeat {
                continue;
            }
            self.last = transaction;
            let (before, after) = (&change["before"], &change["after"]);
            if let Some(id) = before["id"].as_u64() {
                assert_eq!(replica.remove(&id).as_ref().map(text), Some(text(before)), "{change}");
            }
            if let Some(id) = after["id"].as_u64() {
                assert_eq!(replica.insert(id, after.clone()), None, "{change}");
            }
        }
    }
}

/// Transactions over all shards, one of which is rolled back.
fn transfer(demo: &Demo) {
    let mut app = demo.app();
    for end in ["commit", "rollback", "commit"] {
        app.ok("begin");
        app.ok("update account set balance = balance + if(id % 2, 1, -1)");
        app.ok("insert into account (balance) values (0), (0)");
        app.ok("delete from account order by id limit 1");
        app.ok(end);
    }
}

#[test]
fn debezium_replays_a_keyspace_through_all_that_can_happen_to_it() {
    let mut demo = Demo::start(&["--empty"]);
    demo.configure("", PATIENT);
    let mut app = demo.app();
    app.ok("create table account (id bigint auto_increment primary key, balance int not null, \
            name varchar(9) default 'zoë', kind enum('a', 'b') default 'b', opened date default '1970-01-03')");
    (0..ROWS).for_each(|_| drop(app.ok("insert into account (balance) values (100)")));
    let (mut connector, replica) = (Connector::start(&demo, None), &mut BTreeMap::new());
    connector.catch_up(replica, &demo);
    let row = replica.values().next().unwrap();
    assert!(row["name"] == "zoë" && row["kind"] == "b" && row["opened"] == 2, "{row}");
    transfer(&demo);
    connector.catch_up(replica, &demo);

    app.ok("alter table account add note varchar(9) default 'new' after id, drop name");
    transfer(&demo);
    connector.catch_up(replica, &demo);
    assert!(replica.values().all(|row| row["note"] == "new" && row.get("name").is_none()));

    let last = connector.stop();
    transfer(&demo);
    connector = Connector::start(&demo, last);
    connector.catch_up(replica, &demo);

    demo.tablet("kill", LEFT);
    demo.wait_for_successor(LEFT);
    transfer(&demo);
    connector.catch_up(replica, &demo);

    demo.add_shards("80-c0,c0-");
    demo.sh("reshard create commerce split --source-shards 80- --target-shards 80-c0,c0- --wait");
    transfer(&demo);
    demo.switch("reshard switch-traffic commerce split");
    transfer(&demo);
    connector.catch_up(replica, &demo);

    let last = connector.stop();
    transfer(&demo);
    Connector::start(&demo, last).catch_up(replica, &demo);
}
