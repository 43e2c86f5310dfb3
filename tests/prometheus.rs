//! Has Prometheus's own `promtool` check the metrics and run the alerts and the dashboard's queries.
#![allow(clippy::unwrap_used)]

mod support;

use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::demo::{Demo, wait_for};

const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/contrib/alerts.yml");
const RISING: &str = "0+1x30";

/// Each alert, the series that it watches, and values of that under which it fires and is quiet.
const CAUSES: &[(&str, &str, [&str; 2])] = &[
    ("PartialCommit", "partial_commits_total", [RISING, "1+0x30"]),
    ("TransactionInDoubt", r#"problem{kind="in_doubt"}"#, ["1+0x30", ""]),
    ("CommitsInTurn", r#"commits_in_turn_total{reason="no_key"}"#, [RISING, "1+0x30"]),
    ("RequestsFailInBuffer", r#"buffer_requests_total{end="request_timeout"}"#, [RISING, "1+0x30"]),
    ("NoPrimary", r#"problem{kind="no_primary"}"#, ["1+0x30", ""]),
    ("ShardAtRisk", r#"problem{kind="at_risk"}"#, ["1+0x30", ""]),
    ("StoreLost", r#"problem{kind="store_lost"}"#, ["1+0x30", ""]),
    ("NoController", r#"problem{kind="no_controller"}"#, ["1+0x30", ""]),
    ("UnreadableRecord", r#"problem{kind="unreadable_record"}"#, ["1+0x30", ""]),
    ("UnfinishedDdl", r#"problem{kind="unfinished_ddl"}"#, ["1+0x30", ""]),
    ("TransactionsSaved", "auto_rebuilds_total", [RISING, "1+0x30"]),
    ("TaskRestarted", "task_restarts_total", [RISING, "1+0x30"]),
    ("TabletUnhealthy", r#"tablet_healthy{tablet="zone1-1"}"#, ["0+0x30", "1+0x30"]),
    ("ReplicaLags", r#"tablet_lag_seconds{tablet="zone1-1"}"#, ["31+0x30", "30+0x30"]),
    ("PoolExhausted", "pool_timeouts_total", [RISING, "1+0x30"]),
    ("StreamWaits", "stream_shards_waiting", ["1+0x30", "0+0x30"]),
    ("WorkflowStopped", "workflows_stopped", ["1+0x30", "0+0x30"]),
];

#[track_caller]
fn promtool(arguments: &[&str], input: &str) {
    let output = Command::new("promtool")
        .args(arguments)
        .stdin(File::open(input).unwrap())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{said}");
}

#[test]
fn the_metrics_are_well_formed_and_each_alert_fires_on_its_cause_alone() {
    let demo = Demo::with_table();
    demo.run(&["rule", "add", "commerce", "r", "--like", "select 1", "--block"]);
    demo.app().ok("update t set v = v + 1");
    let has_sizes = |response: &String| response.contains("shardgate_shard_size_bytes{");
    let response = wait_for("sizes", || Some(demo.http("GET /metrics", "")).filter(has_sizes));
    let metrics = &response[response.find("# HELP").unwrap()..];
    promtool(&["check", "metrics"], &demo.file("metrics.txt", metrics));

    let alerts = std::fs::read_to_string(ALERTS).unwrap();
    assert_eq!(alerts.matches("- alert:").count(), CAUSES.len());
    let mut tests = Vec::<Value>::new();
    for (alert, series, [fires, is_quiet]) in CAUSES {
        let name = format!("shardgate_{}", series.split('{').next().unwrap());
        assert!(metrics.contains(&format!("# TYPE {name} ")), "the gate has no {name}");
        let firing = json!({ "labels": format!("{{alertname=\"Shardgate{alert}\"}}"), "value": 1 });
        for (values, expected) in [(fires, vec![firing]), (is_quiet, Vec::new())] {
            let input = json!({ "series": format!("shardgate_{series}"), "values": values });
            let question = "count by (alertname) (ALERTS{alertstate=\"firing\"})";
            tests.push(json!({
                "interval": "1m",
                "input_series": Vec::from_iter((!values.is_empty()).then_some(input)),
                "promql_expr_test": [{ "expr": question, "eval_time": "20m", "exp_samples": expected }],
            }));
        }
    }
    tests.push(dashboard_test(metrics));
    let file =
        demo.file("alerts.json", &json!({ "rule_files": [ALERTS], "tests": tests }).to_string());
    promtool(&["test", "rules", &file], &file);
}

/// Each query must find something among the gate's real series, and each label of its legend there.
fn dashboard_test(metrics: &str) -> Value {
    let series = metrics.lines().filter(|line| line.starts_with("shardgate_"));
    let series =
        series.map(|line| json!({ "series": line.rsplit_once(' ').unwrap().0, "values": RISING }));
    let dashboard: Value = serde_json::from_str(include_str!("../contrib/dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let question = |target: &Value| {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "5m")
            .replace("$keyspace", "commerce");
        let labels = target["legendFormat"].as_str().unwrap().split("{{").skip(1);
        let labels = Vec::from_iter(labels.map(|rest| rest.split("}}").next().unwrap()));
        let labelled = labels.iter().fold(format!("({query})"), |inner, label| {
            format!("({inner} unless on ({label}) vector(0))")
        });
        json!({ "expr": format!("group({labelled})"), "eval_time": "20m", "exp_samples": [{ "labels": "{}", "value": 1 }] })
    };
    json!({ "interval": "1m", "input_series": Vec::from_iter(series), "promql_expr_test": Vec::from_iter(targets.map(question)) })
}
