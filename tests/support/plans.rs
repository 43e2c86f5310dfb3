//! Reads what `shardgate plan` says.

use serde_json::Value;

use super::client::Client;
use super::demo::Demo;

/// Its JSON, whether it has found problems or not.
pub fn plan(demo: &Demo, options: &[&str]) -> Value {
    let output = demo.command(&[&["plan", "commerce", "--json"], options].concat());
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(output.status.success(), report["problems"].as_array().unwrap().is_empty());
    report
}

/// Each table with its key, or else with its layout.
pub fn layouts(report: &Value) -> String {
    let layout = |table: &Value| {
        assert_ne!(table["reason"], "", "{table}");
        let place = table["key"].get(0).unwrap_or(&table["layout"]);
        format!("{}:{}", table["table"].as_str().unwrap(), place.as_str().unwrap())
    };
    Vec::from_iter(report["tables"].as_array().unwrap().iter().map(layout)).join(" ")
}

/// The route that a statement takes, in the words of `plan`.
pub fn route(app: &mut Client, explain: &str) -> &'static str {
    let lines = app.query(explain);
    assert_eq!(lines.error, None, "{explain}: {}", lines.message);
    let text = lines.text();
    match text.split(',').nth(1).unwrap() {
        route if route.starts_with("gather") => "gather",
        "every shard" => "every_shard",
        "scatter" | "merge" => "scatter",
        _ if lines.rows.len() > 1 => "scatter",
        _ => "one_shard",
    }
}

/// Applies the VSchema in a report, and adds two empty shards.
pub fn prepare_split(demo: &Demo, report: &Value) {
    demo.run(&[
        "vschema",
        "apply",
        "commerce",
        &demo.file("plan.json", &report["vschema"].to_string()),
    ]);
    demo.add_shards("-80,80-");
}

/// Splits the demo's one shard under the VSchema in a report. `before` runs before the switch.
pub fn split(demo: &Demo, report: &Value, before: impl FnOnce()) {
    prepare_split(demo, report);
    demo.sh("reshard create commerce w --source-shards 0 --target-shards -80,80- --strict --wait");
    before();
    demo.switch("reshard switch-traffic commerce w --strict");
    demo.sh("reshard complete commerce w");
    demo.sh("keys status commerce --wait");
}

/// A keyspace of one shard with no VSchema.
pub fn unsharded() -> Demo {
    let demo = Demo::shards(1);
    demo.run(&["vschema", "apply", "commerce", &demo.file("unsharded.json", "{}")]);
    demo
}
