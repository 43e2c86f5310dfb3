//! The demo's life, and the commands that build a cluster.

use std::os::unix::fs::PermissionsExt;

use crate::support::client::{APP, Client, Login};
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::LEFT;

#[test]
fn the_demo_stops_all_that_it_started_and_resumes_with_its_data() {
    let mut demo = Demo::start(&[]);
    assert_eq!(demo.dir.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    let status = demo.status();
    let tablets = status["tablets"].as_array().unwrap();
    assert!(
        tablets.len() == 6 && tablets.iter().all(|tablet| tablet["healthy"] == true),
        "{status}"
    );
    assert_eq!(status["shards"][0]["primary"], LEFT);
    assert_eq!(
        demo.root(LEFT)
            .ok("select @@rpl_semi_sync_source_enabled, @@rpl_semi_sync_source_timeout > 1e9"),
        "1,1"
    );
    assert_eq!(demo.target("commerce@replica").query("select * from orders").rows.len(), 50);
    let id = demo.app().query("insert into customer (email) values ('new@example.com')").insert_id;
    assert!(demo.http("GET /metrics", "").contains(
        r#"shardgate_tablet_healthy{keyspace="commerce",shard="-80",tablet="zone1-0000000100"} 1"#
    ));

    // A restarted semi-sync primary stays closed until a replica can acknowledge.
    ["zone1-101", "zone1-102", LEFT].iter().for_each(|alias| demo.tablet("kill", alias));
    demo.tablet("start", LEFT);
    demo.wait_for_reason(LEFT, "stays closed");
    assert_eq!(demo.root(LEFT).ok("select @@super_read_only"), "1");
    demo.tablet("start", "zone1-101");
    demo.wait_for_tablet(LEFT, |tablet| tablet["healthy"] == true);

    assert!(demo.interrupt());
    for tablet in tablets {
        assert!(
            std::os::unix::net::UnixStream::connect(demo.socket(tablet["alias"].as_str().unwrap()))
                .is_err(),
            "{tablet}"
        );
    }
    demo.resume();
    assert_eq!(
        demo.app().ok(&format!("select email from customer where id = {id}")),
        "new@example.com"
    );
}

#[test]
fn commands_build_a_keyspace_from_bare_servers() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=0", "--rdonly=2", "--empty"]);
    let spare = ["zone1-0000000101", "zone1-0000000102"].map(|alias| {
        let address = demo.wait_for_tablet(alias, |_| true)["address"].as_str().unwrap().to_owned();
        demo.run(&["tablet", "remove", alias]);
        for sql in ["stop replica", "reset replica all"] {
            demo.root(alias).ok(sql);
        }
        (alias, address)
    });
    assert!(demo.refused(&["tablet", "remove", LEFT]).contains("is the primary"));
    assert!(
        demo.refused(&["keyspace", "set-durability", "commerce", "semi_sync"])
            .contains("no replica")
    );
    assert!(demo.refused(&["keyspace", "create", "gap", "--shards", "-40,80-"]).contains("40-80"));
    assert!(demo.refused(&["shard", "remove", "commerce/0"]).contains("serves traffic"));
    assert_eq!(demo.command(&["shard", "add", "commerce/8-"]).status.code(), Some(2));
    demo.run(&["shard", "add", "commerce/-80"]);
    demo.run(&["shard", "remove", "commerce/-80"]);
    demo.restart_gate(|config| config);
    assert_eq!(
        demo.status()["tablets"].as_array().unwrap().len(),
        1,
        "the file brings back no removed tablet"
    );

    demo.run(&["keyspace", "create", "blog"]);
    spare
        .iter()
        .for_each(|(alias, address)| drop(demo.run(&["tablet", "add", "blog/0", alias, address])));
    demo.run(&["shard", "init", "blog/0", "--primary", spare[0].0]);
    assert!(
        demo.refused(&["shard", "init", "blog/0", "--primary", spare[1].0]).contains("already")
    );
    demo.run(&["keyspace", "set-durability", "blog", "semi_sync"]);
    assert!(
        demo.refused(&["tablet", "change-type", spare[1].0, "drained"]).contains("last replica")
    );
    demo.run(&["keyspace", "create", "wiki", "--tablets-of", "blog"]);

    let mut blog = demo.target("blog");
    blog.ok("create table post (title text)");
    blog.send(0x03, b"load data local infile 'posts' into table post");
    assert_eq!(blog.read().unwrap(), b"\xfbposts");
    [&b"a\nb"[..], b"\nc\n", b""].iter().for_each(|piece| blog.write(piece));
    assert_eq!(blog.reply().affected, 3);
    let mut replica = demo.target("blog@replica");
    wait_for("the replica", || {
        (replica.query("select count(*) from post").text() == "3").then_some(())
    });
    let mut nowhere = Client::connect(demo.port, Login { database: "", ..APP }).unwrap();
    nowhere.fails(1046, "select * from post");
    nowhere.ok("create table wiki.page select max(title) t from (select 'x' title) d");
    assert_eq!(nowhere.ok("select database(), t from wiki.page"), "NULL,x");
    assert_eq!(
        nowhere.ok("select table_name from information_schema.tables where table_schema = 'wiki'"),
        "page"
    );
    assert_eq!(nowhere.ok("select * from wiki.page, blog.post"), "x,a x,b x,c");
}
