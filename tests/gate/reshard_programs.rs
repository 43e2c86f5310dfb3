//! Reshards of schemas with cascades, triggers, events, routines and tables without a key.

use crate::shop::{self, Shoppers};
use crate::support::consumer::{Consumer, Replay};
use crate::support::demo::{Demo, wait_for};
use crate::support::gates::{
    Gate, assert_finished_and_undone, at_each_step, by_role, move_to_etcd, store,
};
use crate::support::harness::LEFT;
use crate::support::plans::{layouts, plan, prepare_split, unsharded};

const CREATE: &str = "reshard create commerce w --source-shards 0 --target-shards -80,80-";

/// The shop on one shard, with the VSchema that `plan` gives it and two empty shards.
fn shop() -> Demo {
    let demo = unsharded();
    let mut root = demo.root(LEFT);
    shop::SCHEMA.iter().for_each(|sql| drop(root.ok(sql)));
    let report = plan(&demo, &[]);
    assert_eq!(
        layouts(&report),
        "cart:whole cart_line:whole customer:id delivery:whole item:order_id log:whole orders:id product:sku remark:order_id"
    );
    prepare_split(&demo, &report);
    demo
}

#[test]
fn no_effect_is_lost_or_doubled_wherever_the_controller_dies() {
    let mut demo = shop();
    let etcd = move_to_etcd(&mut demo);
    let mut gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
    // The targets have the start of the keyless log when the first controller dies.
    let [controller, other] = by_role(&mut gates);
    let filling = "insert into log with recursive n (i) as (select 1 union all select i + 1 from n where i < 200) \
        select 'old', a.i, json_array(repeat('x', 200)) from n a, n b";
    other.app().ok(filling);
    let shoppers = Shoppers::start([other.app(), other.app()]);
    other.run(&Vec::from_iter(CREATE.split(' ')));
    let mut target = demo.root("zone1-0000000200");
    wait_for("the copy", || (target.ok("select count(*) > 0 from log") == "1").then_some(()));
    controller.restart();
    other.run(&["reshard", "status", "commerce", "w", "--wait"]);
    other.run(&["vdiff", "commerce", "w"]);
    shoppers.audit(&mut other.app());

    let programs = "select (select count(*) from information_schema.triggers where trigger_schema = 'commerce'), status, security_type \
        from information_schema.events, information_schema.routines where routine_name = 'check_out'";
    let outcomes = at_each_step(&mut gates, |round| {
        let (other, steps) = (round.other, round.steps);
        let mut app = other.app();
        for sql in [
            "delete from customer",
            "delete from cart",
            "delete from delivery where source = 'call'",
            "delete from log where source not in ('event', 'old')",
        ] {
            app.ok(sql);
        }
        let shoppers = Shoppers::start([other.app(), other.app()]);
        shoppers.wait_for_progress(3);
        round.switch();
        shoppers.audit(&mut app);
        let is_switched = app.ok("show vitess_shards") != "commerce/0";
        other.run(&["vdiff", "commerce", "w"]);
        let [serving, idle] = if is_switched { ["200", "100"] } else { ["100", "200"] }
            .map(|uid| demo.root(&format!("zone1-0000000{uid}")).ok(programs));
        assert_eq!(serving, "3,ENABLED,DEFINER", "at step {steps}");
        assert!(
            idle.starts_with("0,DISABLED") && !(is_switched && idle.ends_with("DEFINER")),
            "at step {steps}: {idle}"
        );
        round.reverse();
        is_switched
    });
    assert_finished_and_undone(&outcomes);
}

#[test]
fn a_cascade_past_the_gate_stops_a_workflow_and_vdiff_counts_rows_that_have_no_key() {
    let demo = shop();
    let mut app = demo.app();
    demo.root(LEFT).ok("drop event supply");
    Shoppers::start([demo.app(), demo.app()]).wait_for_progress(3);
    demo.sh(&format!("{CREATE} --wait"));
    let mut target = demo.primary_of("-80").1;
    target.ok("update log set amount = 7 limit 1");
    let report =
        String::from_utf8(demo.command(&["vdiff", "commerce", "w", "--json"]).stdout).unwrap();
    assert!(report.contains(r#""mismatched":0,"missing":1,"extra":1"#), "{report}");
    demo.root(LEFT).ok("delete from customer");
    wait_for("the stop", || {
        demo.sh("reshard status commerce w").contains("may have set off a cascade").then_some(())
    });
    demo.refuses("reshard switch-traffic commerce w", "cascade");
    demo.sh("reshard cancel commerce w");

    // Only on whole tables can MySQL repeat a routine's cascades.
    app.ok("create procedure forget(who int) delete from customer where id = who");
    demo.refuses(CREATE, "routine `forget` may set them off");
}

#[test]
fn a_stream_has_the_cascades_that_the_gate_logs() {
    let demo = unsharded();
    let mut app = demo.app();
    for sql in [
        "create table parent (id int auto_increment primary key, u int unique)",
        "create table child (id int primary key, parent int, u int, \
         foreign key (parent) references parent (id) on delete cascade, foreign key (u) references parent (u) on update set null on delete set null)",
        "create procedure wipe() delete from parent",
    ] {
        app.ok(sql);
    }
    demo.refuses("keyspace set-cascades commerce logged", "routine `wipe`");
    app.ok("drop procedure wipe");
    let mut root = demo.root(LEFT);
    root.ok("create database other");
    root.ok("create table other.far (id int primary key, foreign key (id) references commerce.parent (id))");
    demo.refuses("keyspace set-cascades commerce logged", "`other.far`");
    root.ok("drop database other");
    app.ok("create view pair as select parent.u, child.id from parent join child on child.parent = parent.id");
    demo.sh("keyspace set-cascades commerce logged");
    let (mut consumer, mut replay) =
        (Consumer::start(&demo.config(), &["--tablet-type=primary"]), Replay::default());
    app.ok("insert into parent (u) values (1), (2), (3), (4), (5)");
    app.ok("insert into child values (1, 1, 2), (2, 2, 3), (3, 3, 4), (4, 5, 5), (5, 5, 1)");
    replay.until(&mut consumer, |own, _| own.text("child", &["id"]).contains('5'));
    assert_eq!(app.query("delete from parent where id = 1").affected, 1);
    assert!(app.query("replace into parent (u) values (2)").insert_id > 5);
    app.ok("insert into parent (id) values (4) on duplicate key update u = 9");
    app.ok("update pair set u = 8 where id = 4");
    assert_eq!(
        app.load("load data local infile 'f' replace into table parent", b"3\t3\n").affected,
        2
    );
    assert_eq!(app.query("insert into parent (u) values (77)").error, None);
    replay.until(&mut consumer, |own, _| own.text("parent", &["u"]).contains("77"));
    assert_eq!(app.ok("select * from child"), "4,5,NULL 5,5,NULL");
    assert_eq!(replay.text("child", &["id", "parent", "u"]).to_uppercase(), "4,5,NULL 5,5,NULL");
}
