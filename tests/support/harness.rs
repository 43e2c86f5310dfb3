//! Clusters for tests, and ways to look into them.

use std::io::{Read, Write};

use super::client::{APP, Client, Login};
use super::demo::{Demo, wait_for};

/// The primaries of `-80` and `80-`. Under `hash`, keys 1, 2, 3 and 5 lie left; 4 and 6 lie right.
pub const LEFT: &str = "zone1-0000000100";
pub const RIGHT: &str = "zone1-0000000200";
/// The first shard's replicas.
pub const FIRST: &str = "zone1-0000000101";
pub const SECOND: &str = "zone1-0000000102";

/// The problem of this kind in a status, as `cause: message; fix`.
pub fn problem(status: &serde_json::Value, kind: &str) -> Option<String> {
    let found = status["problems"].as_array()?.iter().find(|problem| problem["kind"] == kind)?;
    let [cause, message, fix] =
        ["cause", "message", "fix"].map(|field| found[field].as_str().unwrap());
    Some(format!("{cause}: {message}; {fix}"))
}

impl Demo {
    pub fn shards(count: u8) -> Self {
        Self::start(&["--shards", &count.to_string(), "--replicas", "0", "--empty"])
    }

    /// Two shards with table `t (id, v)`, and rows 1 to 6 in it.
    pub fn with_table() -> Self {
        let demo = Self::shards(2);
        demo.app().ok("create table t (id bigint unsigned primary key, v int)");
        demo.app().ok("insert into t values (1,0),(2,0),(3,0),(4,0),(5,0),(6,0)");
        demo
    }

    pub fn app(&self) -> Client {
        self.target("commerce")
    }

    pub fn target(&self, database: &str) -> Client {
        Client::connect(self.port, Login { database, ..APP }).unwrap()
    }

    /// Straight to a tablet, past the gate.
    pub fn root(&self, alias: &str) -> Client {
        self.root_in(alias, "commerce")
    }

    pub fn root_in(&self, alias: &str, database: &str) -> Client {
        Client::root(&self.socket(alias), Login { database, ..APP })
    }

    /// Restarts the gate with more keys in its `[backend]` table and more tables after the rest.
    pub fn configure(&mut self, backend: &str, tables: &str) {
        self.restart_gate(|config| {
            format!("{}\n{tables}\n", config.replace("[backend]", &format!("[backend]\n{backend}")))
        });
    }

    /// The paths of a new certificate for loopback, and of its key.
    pub fn certificate(&self, name: &str) -> (String, String) {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let (cert, key) = (made.cert.pem(), made.signing_key.serialize_pem());
        (self.file(&format!("{name}.pem"), &cert), self.file(&format!("{name}.key"), &key))
    }

    /// Makes an unsharded keyspace `blog` on what was a replica.
    pub fn add_blog(&self, alias: &str) {
        let address = self.wait_for_tablet(alias, |_| true)["address"].as_str().unwrap().to_owned();
        self.run(&["tablet", "remove", alias]);
        for sql in ["stop replica", "reset replica all"] {
            self.root(alias).ok(sql);
        }
        self.run(&["keyspace", "create", "blog"]);
        self.run(&["tablet", "add", "blog/0", alias, &address]);
        self.run(&["shard", "init", "blog/0", "--primary", alias]);
    }

    /// Waits until these have applied all that the first shard's first primary has.
    pub fn wait_for_replicas(&self, aliases: &[&str]) {
        let position = self.root(LEFT).ok("select @@gtid_executed");
        for alias in aliases {
            assert_eq!(
                self.root(alias)
                    .ok(&format!("select wait_for_executed_gtid_set('{position}', 90)")),
                "0"
            );
        }
    }

    /// Runs a command line that must be refused with these words.
    #[track_caller]
    pub fn refuses(&self, line: &str, words: &str) {
        let reason = self.refused(&Vec::from_iter(line.split_whitespace()));
        assert!(reason.contains(words), "{line}: {reason}");
    }

    /// Straight to the primary of a shard of `commerce`.
    pub fn primary_of(&self, shard: &str) -> (String, Client) {
        let status = self.status();
        let entry =
            status["shards"].as_array().unwrap().iter().find(|entry| entry["shard"] == shard);
        let alias = entry.unwrap()["primary"].as_str().unwrap();
        (alias.into(), self.root(alias))
    }

    pub fn primary(&self) -> String {
        self.status()["shards"][0]["primary"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn wait_for_reason(&self, alias: &str, words: &str) -> serde_json::Value {
        self.wait_for_tablet(alias, |tablet| {
            tablet["reason"].as_str().is_some_and(|reason| reason.contains(words))
        })
    }

    #[track_caller]
    pub fn wait_for_problem(&self, kind: &str, words: &str) {
        wait_for(words, || problem(&self.status(), kind).filter(|text| text.contains(words)));
    }

    /// Waits until every tablet is healthy and has caught up, and the shards could fail over.
    #[track_caller]
    pub fn wait_until_whole(&self) {
        let is_well = |tablet: &serde_json::Value| {
            tablet["reason"].is_null()
                && tablet["lag_seconds"].as_f64().is_some_and(|lag| lag < 1.0)
        };
        wait_for("whole shards", || {
            let status = self.status();
            (status["tablets"].as_array()?.iter().all(is_well) && status["problems"][0].is_null())
                .then_some(())
        });
    }

    /// Waits until the first shard has another primary than `old`, and returns it.
    #[track_caller]
    pub fn wait_for_successor(&self, old: &str) -> String {
        wait_for("a new primary", || Some(self.primary()).filter(|primary| primary != old))
    }

    /// Gives a replica a `SOURCE_DELAY`, while the controller may be starting its applier again.
    pub fn delay(&self, alias: &str, seconds: u32) {
        let mut root = self.root(alias);
        let channel = root
            .ok("select channel_name from performance_schema.replication_connection_configuration");
        wait_for("the delay", || {
            root.ok("stop replica sql_thread");
            root.query(format!(
                "change replication source to source_delay = {seconds} for channel '{channel}'"
            ))
            .error
            .is_none()
            .then_some(())
        });
        root.query("start replica sql_thread");
    }

    /// Restarts a tablet's mysqld with its options changed.
    pub fn restart_with(&self, alias: &str, change: impl FnOnce(String) -> String) {
        let options = self.dir.join(alias).join("my.cnf");
        std::fs::write(&options, change(std::fs::read_to_string(&options).unwrap())).unwrap();
        self.tablet("kill", alias);
        self.tablet("start", alias);
    }

    /// Waits until so many of the gate's statements that contain `text` run on a tablet.
    pub fn wait_for_running(&self, alias: &str, text: &str, count: usize) {
        let sql = format!(
            "select count(*) from performance_schema.processlist where user like 'sg%' and info like '%{text}%'"
        );
        let mut root = self.root(alias);
        wait_for(text, || (root.ok(&sql) == count.to_string()).then_some(()));
    }

    /// Waits until some statement on a tablet waits for a row lock.
    pub fn wait_for_lock_wait(&self, alias: &str) {
        let mut root = self.root(alias);
        let waits = "select count(*) from performance_schema.data_lock_waits";
        wait_for("a lock wait", || (root.ok(waits) != "0").then_some(()));
    }

    /// Waits until so many statements on a tablet wait for a metadata lock.
    pub fn wait_for_metadata_lock(&self, alias: &str, count: usize) {
        let mut root = self.root(alias);
        let waits =
            "select count(*) from performance_schema.metadata_locks where lock_status = 'PENDING'";
        wait_for("a metadata lock wait", || (root.ok(waits) == count.to_string()).then_some(()));
    }

    /// The value of a metric without labels, by its name after `shardgate_`.
    pub fn counter(&self, name: &str) -> u64 {
        let metrics = self.http("GET /metrics", "");
        let prefix = format!("shardgate_{name} ");
        metrics.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
    }

    /// Ends the gate's pooled connections to a tablet.
    pub fn cut_connections(&self, alias: &str) {
        let (mut root, ids) = (
            self.root(alias),
            "select id from performance_schema.processlist where user like 'sg%'",
        );
        for id in root.ok(ids).split_whitespace() {
            root.query(format!("kill {id}"));
        }
        wait_for("the connections to end", || root.ok(ids).is_empty().then_some(()));
    }

    pub fn http(&self, request: &str, body: &str) -> String {
        let (mut socket, mut answer) =
            (std::net::TcpStream::connect(("127.0.0.1", self.admin_port)).unwrap(), String::new());
        let request = format!("{request} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        socket
            .write_all(request.as_bytes())
            .and_then(|()| socket.read_to_string(&mut answer))
            .unwrap();
        answer
    }

    /// The admin port's.
    pub fn token(&self) -> String {
        let config: toml::Value =
            toml::from_str(&std::fs::read_to_string(self.config()).unwrap()).unwrap();
        config["admin"]["token"].as_str().unwrap().into()
    }
}
