//! Opens what the first release stored, and carries on. `tests/rolling_upgrade.rs` recorded it: one
//! shard, in the middle of a reshard to two that has been switched and reversed once.

use std::fs::{self, File};
use std::path::Path;

use serde_json::Value;

use crate::support::consumer::Consumer;
use crate::support::demo::Demo;
use crate::support::process::mysql_tool;

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gate/released");

/// Copies a file or a folder, with each of the recorded addresses replaced by today's.
fn install(from: &Path, to: &Path, addresses: &[(String, String)]) {
    if from.is_dir() {
        fs::create_dir_all(to).unwrap();
        for item in from.read_dir().unwrap().flatten() {
            install(&item.path(), &to.join(item.file_name()), addresses);
        }
        return;
    }
    let text = fs::read_to_string(from).unwrap().replace("127.0.0.1:", "recorded:");
    let moved = |text: String, (old, new): &(String, String)| {
        text.replace(&old.replace("127.0.0.1:", "recorded:"), new)
    };
    fs::write(to, addresses.iter().fold(text, moved)).unwrap();
}

#[test]
fn what_the_first_release_stored_opens_whole_and_carries_on() {
    let mut demo = Demo::shards(1);
    demo.add_shards("-80,80-");
    let status = demo.status();
    demo.kill_gate();
    let released = Path::new(RELEASED);
    let export: Value =
        serde_json::from_reader(File::open(released.join("export.json")).unwrap()).unwrap();
    let mut addresses = Vec::new();
    for tablet in status["tablets"].as_array().unwrap() {
        let [alias, shard, address] =
            ["alias", "shard", "address"].map(|key| tablet[key].as_str().unwrap());
        let recorded = &export["shards"][format!("commerce/{shard}")]["tablets"][alias]["address"];
        addresses.push((recorded.as_str().unwrap().to_owned(), address.to_owned()));
        let mut root = demo.root(alias);
        let is_old = root.ok("select @@version like '8.0.%'") == "1";
        root.ok(if is_old { "reset master" } else { "reset binary logs and gtids" });
        let dump = File::open(released.join(format!("{alias}.sql"))).unwrap();
        assert!(mysql_tool("mysql", &demo.socket(alias)).stdin(dump).status().unwrap().success());
    }
    let topology = demo.dir.join("topology");
    fs::remove_dir_all(&topology).unwrap();
    install(released, &demo.dir, &addresses);
    let export = demo.dir.join("export.json");
    let expected: Value = serde_json::from_reader(File::open(&export).unwrap()).unwrap();
    // The controller adds a field once it has set a shard up for atomic commits.
    let added = regex_lite::Regex::new(r#",\s*"takes_xa": true"#).unwrap();
    let exported = |demo: &Demo| {
        serde_json::from_str::<Value>(&added.replace_all(&demo.sh("topology export"), "")).unwrap()
    };

    // First the export goes into an empty store; then the stored records take its place.
    fs::rename(&topology, demo.dir.join("stored")).unwrap();
    demo.run(&["topology", "restore", export.to_str().unwrap()]);
    demo.restart_gate(|config| config);
    assert!(
        ["keyspaces", "shards", "held"].iter().all(|part| exported(&demo)[part] == expected[part])
    );
    demo.kill_gate();
    fs::remove_dir_all(&topology).unwrap();
    fs::rename(demo.dir.join("stored"), &topology).unwrap();
    demo.restart_gate(|config| config);
    assert_eq!(exported(&demo), expected);

    let mut app = demo.app();
    app.ok("insert into t (v) values (7)");
    let checkpoint = format!("--checkpoint={}", demo.dir.join("checkpoint.json").display());
    let mut consumer = Consumer::start(&demo.config(), &[&checkpoint, "--tablet-type=primary"]);
    assert_eq!(consumer.change().0["after"]["v"], 7);
    demo.sh("reshard status commerce w --wait");
    demo.sh("vdiff commerce w");
    demo.switch("reshard switch-traffic commerce w");
    app.ok("insert into t (v) values (8)");
    while consumer.next()["after"]["v"] != 8 {}
    demo.sh("reshard complete commerce w");
    assert_eq!(app.ok("select count(distinct id), sum(v) from t"), "8,36");
}
