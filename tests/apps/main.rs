//! Real applications install themselves on four shards with no VSchema, and then do their daily work.
//! Each prints what it sees, and must print the same on one MySQL. `make test-apps` runs these.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use crate::support::demo::Demo;
use crate::support::harness::LEFT;
use crate::support::plans::{layouts, plan, route, split, unsharded};
use crate::support::process::succeed;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/apps");

/// `run` gets the port of a MySQL with an empty database `commerce` and the account `app`.
fn agree(run: impl Fn(&str) -> String) {
    let plain = Demo::shards(1);
    let mut root = plain.root(LEFT);
    root.ok("create user app identified by 'app'");
    root.ok("grant all on commerce.* to app");
    let expected = run(&root.ok("select @@port"));
    assert!(expected.ends_with("done\n"), "{expected}");
    let sharded = Demo::shards(4);
    let printed = run(&sharded.port.to_string());
    for (ours, theirs) in printed.lines().zip(expected.lines()) {
        assert_eq!(ours, theirs);
    }
    assert_eq!(printed, expected);
    let keys = sharded.sh("keys status commerce --wait");
    assert!(!keys.contains("only within"), "{keys}");
    sharded.sh("doctor");
}

fn script(program: &str, name: &str) -> impl Fn(&str) -> String {
    move |port| succeed(Command::new(program).arg(format!("{FOLDER}/{name}")).arg(port))
}

fn python() -> String {
    std::env::var("PYTHON").unwrap_or("python3".into())
}

#[test]
fn django() {
    agree(script(&python(), "use_django.py"));
}

#[test]
fn django_on_an_unsharded_keyspace_gets_a_plan_that_comes_true() {
    let mut demo = unsharded();
    let (script, port) = (format!("{FOLDER}/use_django.py"), demo.port.to_string());
    assert!(succeed(Command::new(python()).args([&script, &port, "--keep"])).ends_with("done\n"));
    // The gate samples, so only MySQL's digests give the same counts each time.
    demo.restart_gate(|config| config);
    let tables = demo.app().ok("show tables").replace(' ', ", ");
    demo.app().ok(&format!("analyze table {tables}"));
    let report = plan(&demo, &[]);
    let proposed = layouts(&report);
    // The others are too small here for either of their columns to be clearly better.
    for wanted in [
        "auth_group:id",
        "auth_user:id",
        "django_admin_log:user_id",
        "django_redirect:site_id",
        "django_session:session_key",
    ] {
        assert!(proposed.split(' ').any(|own| own == wanted), "{wanted}: {proposed}");
    }
    split(&demo, &report, || ());
    let (mut app, mut compared) = (demo.app(), 0);
    for statement in report["statements"].as_array().unwrap() {
        let (shape, predicted) =
            (statement["sql"].as_str().unwrap(), statement["route"].as_str().unwrap());
        // The others' shapes are cut short, or their routes depend on their values.
        if shape.len() < 400 && !shape.contains("...") && predicted != "lookup" {
            let sql =
                shape.replace("LIMIT ?", "LIMIT 1").replace("BY ?", "BY 1").replace('?', "'1'");
            assert_eq!(route(&mut app, &format!("vexplain {sql}")), predicted, "{sql}");
            compared += 1;
        }
    }
    assert!(compared > 20, "{compared}");
}

#[test]
fn alembic() {
    agree(script(&python(), "use_alembic.py"));
}

#[test]
fn wordpress() {
    agree(|port| {
        let step = |step| {
            succeed(
                Command::new("php").arg(format!("{FOLDER}/use_wordpress.php")).args([port, step]),
            )
        };
        step("install") + &step("work")
    });
}

#[test]
fn mediawiki() {
    agree(script(&python(), "use_mediawiki.py"));
}
