//! A gate as an operator runs it: signals, limits, the admin port, logs and backups.

use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::client::{APP, Client, Login};
use crate::support::demo::{BINARY, Demo, signal, wait_for};
use crate::support::harness::LEFT;

/// Whether the gate has closed this connection.
fn is_closed(client: &mut Client) -> bool {
    client.read().is_none()
}

#[test]
fn sighup_reloads_accounts_and_limits_and_sigterm_lets_transactions_finish() {
    let mut demo = Demo::with_table();
    let account = "[[accounts]]\nuser = 'few'\npassword = 'few'\nkeyspaces = { commerce = 'read_write' }\nmax_connections = 1";
    demo.kill_gate();
    let (plain, log) = (std::fs::read_to_string(demo.config()).unwrap(), demo.dir.join("log"));
    let mut serve = Command::new(BINARY);
    serve
        .arg("--config")
        .arg(demo.config())
        .args(["serve", "--log-format=json"])
        .stdout(Stdio::null());
    demo.adopt_gate(serve.stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap());
    let logged = |message: &str| {
        let lines = std::fs::read_to_string(&log).unwrap();
        let lines = lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines
            .filter(|line| line["message"].as_str().unwrap().starts_with(message))
            .collect::<Vec<_>>()
    };
    let reload = |more: &str, outcome: &str| {
        let before = logged(outcome).len();
        std::fs::write(demo.config(), format!("{plain}\n{more}")).unwrap();
        signal(demo.pid(), Signal::HUP);
        wait_for(outcome, || (logged(outcome).len() > before).then_some(()));
    };
    let few = || Client::connect(demo.port, Login { user: "few", password: "few", ..APP });
    let mut app = demo.app();

    reload(&format!("{account}\n[limits]\nslow_query = '100ms'"), "reloaded");
    let mut only = few().unwrap();
    assert_eq!(few().err().unwrap().error, Some(1226));
    reload("[limits]\nslow_qeury = 1", "the config is not reloaded");
    only.ok("select sleep(0.1), 'hunter2' from t where id in (1, 4) order by id");
    let slow = wait_for("the line", || logged("slow statement").pop());
    assert_eq!(
        (&slow["sql"], &slow["tier"]),
        (&"select sleep (?), ? from t where id in (?, ...) order by id".into(), &"merge".into())
    );
    let activity = demo.http("GET /api/activity", "");
    assert!(
        activity.contains("order by id")
            && activity.contains("is not reloaded")
            && !activity.contains("hunter2"),
        "{activity}"
    );

    only.ok("begin");
    reload("", "reloaded");
    assert_eq!(few().err().unwrap().error, Some(1045));
    only.ok("update t set v = 1 where id = 1");
    only.ok("commit");
    assert!(is_closed(&mut only));

    let mut forgetful = demo.app();
    forgetful.ok("begin");
    forgetful.ok("update t set v = 9 where id = 1");
    reload("[limits]\nidle_transaction_timeout = '200ms'", "reloaded");
    assert!(is_closed(&mut forgetful));
    reload("", "reloaded");

    let mut idle = demo.app();
    app.ok("begin");
    app.ok("update t set v = v + 1 where id = 1");
    assert!(demo.http("GET /readyz", "").contains("200 OK"));
    signal(demo.pid(), Signal::TERM);
    assert!(is_closed(&mut idle));
    assert!(
        demo.http("GET /readyz", "").contains("503")
            && demo.http("GET /healthz", "").contains("200 OK")
    );
    app.ok("commit");
    assert!(is_closed(&mut app) && demo.wait_for_exit());
    assert_eq!(demo.root(LEFT).ok("select v from t where id = 1"), "2");
}

#[test]
fn an_admin_port_beyond_loopback_needs_the_token_and_takes_a_new_certificate() {
    let mut demo = Demo::shards(1);
    let page = demo.http("GET /", "");
    assert!(page.contains("default-src 'self'") && page.contains("page.js"), "{page}");
    let (open, private) =
        (format!("\"0.0.0.0:{}\"", demo.admin_port), format!("\"127.0.0.1:{}\"", demo.admin_port));
    demo.restart_gate(|config| config.replace(&private, &open));
    for (route, status) in [
        ("/", "401"),
        ("/metrics", "401"),
        ("/api/status", "401"),
        ("/api/topology", "401"),
        ("/healthz", "200"),
    ] {
        assert!(
            demo.http(&format!("GET {route}"), "").starts_with(&format!("HTTP/1.0 {status}")),
            "{route}"
        );
    }
    let (cert, key) = demo.certificate("admin");
    demo.restart_gate(|config| {
        format!("{}\n[admin.tls]\ncert = '{cert}'\nkey = '{key}'", config.replace(&open, &private))
    });
    demo.sh("recovery pause commerce/0");
    demo.certificate("admin");
    demo.refuses("status", "certificate");
    signal(demo.pid(), Signal::HUP);
    wait_for("the new certificate", || demo.command(&["status"]).status.success().then_some(()));
}

#[test]
fn a_backup_of_the_topology_is_restored_only_if_mysql_agrees() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    let export = |demo: &Demo, name| demo.file(name, &demo.sh("topology export"));
    demo.app().ok("create table t (id int primary key)");
    let old = export(&demo, "old.json");
    demo.sh("reparent planned commerce/0");
    let (new, vschema) = (export(&demo, "new.json"), demo.sh("vschema show commerce"));
    demo.refuses(&format!("topology restore {new}"), "another gate is using it");
    demo.kill_gate();
    demo.refuses(&format!("topology restore {old}"), "names zone1-0000000100 as the primary");
    demo.refuses(
        &format!("topology restore {}", demo.file("odd.json", "{\"format\": 9}")),
        "newer shardgate",
    );
    let lowered = std::fs::read_to_string(&new).unwrap().replace("\"epoch\": 2", "\"epoch\": 1");
    demo.sh(&format!("topology restore {}", demo.file("lowered.json", &lowered)));
    demo.restart_gate(|config| config);
    assert_eq!(demo.status()["shards"][0]["epoch"], 2);
    demo.kill_gate();
    std::fs::remove_dir_all(demo.dir.join("topology")).unwrap();
    demo.sh(&format!("topology restore {new}"));
    demo.restart_gate(|config| config);
    demo.app().ok("insert into t values (1)");
    assert_eq!(
        (demo.primary().as_str(), demo.sh("vschema show commerce")),
        ("zone1-0000000101", vschema)
    );
}

#[test]
fn a_backup_that_lacks_a_tablet_is_refused() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=2", "--empty"]);
    demo.refuses("keyspace create wiki --collation bogus", "is no collation");
    let mut backup: serde_json::Value = serde_json::from_str(&demo.sh("topology export")).unwrap();
    let tablets = backup["shards"]["commerce/0"]["tablets"].as_object_mut().unwrap();
    tablets.remove("zone1-0000000102").unwrap();
    let restore = format!("topology restore {}", demo.file("old.json", &backup.to_string()));
    wait_for("both replicas to acknowledge", || {
        let clients = demo.root(LEFT).ok("show status like 'Rpl_semi_sync_source_clients'");
        clients.ends_with(",2").then_some(())
    });
    demo.kill_gate();
    demo.refuses(&restore, "zone1-0000000102 has joined");
    std::fs::remove_dir_all(demo.dir.join("topology")).unwrap();
    demo.refuses(&restore, "more replicas acknowledge");
}
