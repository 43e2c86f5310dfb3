//! Online schema changes.

use crate::support::client::Client;
use crate::support::consumer::Consumer;
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{FIRST, LEFT, RIGHT};
use crate::support::scribes::{self, Scribes};

fn online(demo: &Demo, flags: &str) -> Client {
    let mut app = demo.app();
    app.ok(&format!("set @@ddl_strategy = 'vitess {flags}'"));
    app
}

#[test]
fn changes_are_made_postponed_cancelled_and_reverted_under_writes() {
    let demo = Demo::shards(2);
    let mut app = online(&demo, "");
    app.migrate(scribes::TABLE);
    let mut stream = Consumer::from_now(&demo.config(), 2, &[]);
    let scribes = Scribes::start([demo.app(), demo.app()]);
    let instant = app.migrate("alter table note add extra varchar(9) not null default 'x'");
    assert_eq!(app.migration(&instant, "is_immediate_operation"), "1");
    let copied = app.migrate("alter table note modify n bigint not null, add key (n)");
    assert_eq!(app.migration(&copied, "is_immediate_operation"), "0");
    assert!(
        app.fails(1105, &format!("revert vitess_migration '{instant}'")).contains("came after it")
    );
    let lines = std::iter::repeat_with(|| stream.next()).filter(|line| line["op"] == "ddl");
    let ddl = Vec::from_iter(lines.take(4).map(|line| line["statement"].to_string()));
    assert_eq!(ddl.iter().filter(|sql| sql.contains("modify n bigint")).count(), 2, "{ddl:?}");

    let mut later = online(&demo, "--postpone-launch --postpone-completion");
    let id = later.ok("alter table note drop extra, algorithm = copy");
    assert!(demo.sh("status").contains("waits for LAUNCH"));
    later.ok(&format!("alter vitess_migration '{id}' launch"));
    later.wait_until_ready(&id);
    assert!(demo.sh("status").contains("alters note"));
    assert!(demo.app().fails(1105, "drop table note").contains(&id));
    later.ok(&format!("alter vitess_migration '{id}' cancel"));
    assert_eq!(later.outcome(&id), "cancelled: ");
    later.ok(&format!("alter vitess_migration '{id}' retry"));
    later.wait_until_ready(&id);
    scribes.audit(&mut app);

    // A revert brings the dropped values back, and keeps later writes.
    app.ok("update note set extra = 'kept'");
    later.ok("alter vitess_migration complete all");
    assert_eq!(later.outcome(&id), "complete: ");
    app.fails(1054, "select extra from note");
    app.ok("update note set n = -n");
    app.ok("insert into note (owner, n, tag) values (1, 1, 'later')");
    let rows = app.ok("select id, n, if(tag = 'later', 'x', 'kept') from note order by id");
    let revert = app.migrate(&format!("revert vitess_migration '{id}'"));
    assert_eq!(app.ok("select id, n, extra from note order by id"), rows);
    app.migrate(&format!("revert vitess_migration '{revert}'"));
    app.fails(1054, "select extra from note");
    let instant = app.migrate("alter table note rename column n to m");
    app.migrate(&format!("revert vitess_migration '{instant}'"));
    app.ok("select n from note");

    app.ok("alter vitess_migration cleanup all");
    wait_for("the clean-up", || {
        demo.root(LEFT).ok("show databases like '\\_shardgate\\_%'").is_empty().then_some(())
    });
    assert_eq!(
        app.query("show vitess_migrations where migration_status = 'complete' and shard = '-80'")
            .rows
            .len(),
        8
    );
    app.fails(1231, "set ddl_strategy = 'vitess --what'");
}

/// Each change is made on `a` online, and on `b` by MySQL itself.
#[test]
fn a_copy_gives_what_alter_table_gives_or_fails_with_a_sample() {
    let demo = Demo::shards(2);
    let (mut app, mut direct) = (online(&demo, "--retain-artifacts 0s"), demo.app());
    for name in ["a", "b"] {
        direct.ok(&format!(
            "create table {name} (id int primary key, i int, d decimal(6,2), f float, t varchar(9) charset latin1, e enum('x','y'), \
             at datetime(3), day date, j text, bits bit(9), raw varbinary(4), z int)"
        ));
        direct.ok(&format!(
            "insert into {name} values (1, 300, 1.25, 0.1, 'é ', 'x', '2001-02-03 04:05:06.700', '2001-02-03', '{{\"b\": 1,\"a\":[2]}}', 257, 'ab', 5), \
             (4, -7, 30, 1e30, '12', 'y', '2001-02-03', null, '3', 0, '', null), (6, 300, null, null, null, null, null, null, null, null, null, 1)"
        ));
    }
    for (change, words) in [
        ("modify i tinyint", "would not keep its value in `i`"),
        ("modify d decimal(6,1)", "id=1 would not keep its value in `d`"),
        ("modify t char(9) charset latin1", "id=1 would not keep its value in `t`"),
        ("modify at datetime", "id=1 would not keep its value in `at`"),
        ("modify z int not null", "id=4"),
        ("add unique (i)", "300"),
        ("add unique (k), add k int not null", "would be lost"),
        ("add check (i > 0)", "is violated"),
        ("add g tinyint as (i * 2) stored", "Out of range"),
        ("modify e int", "use ddl_strategy = 'direct'"),
        ("modify id varchar(9)", "shard key"),
        ("drop nothing", "Can't DROP 'nothing'"),
    ] {
        let id = app.ok(&format!("alter table a {change}"));
        let outcome = app.outcome(&id);
        assert!(outcome.starts_with("failed") && outcome.contains(words), "{change}: {outcome}");
    }
    for change in [
        "modify i varchar(9), modify d decimal(9,4), modify f double, convert to character set utf8mb4, modify e varchar(3), \
         modify at datetime(6), modify day datetime, modify j json, modify bits int, modify raw binary(4), modify id bigint",
        "change i z bigint, change z i text first, add must int not null, add g int as (z + 1) stored, add unique (t), modify e enum('y','x')",
        "drop primary key, add primary key (id, must), drop d, add d int default 3",
        "drop primary key",
        "add primary key (id)",
    ] {
        app.migrate(&format!("alter table a {change}"));
        direct.ok(&format!("alter table b {change}"));
        let [ours, theirs] = ["a", "b"].map(|name| {
            let definition = direct.ok(&format!("show columns from {name}"));
            (definition, direct.query(format!("select * from {name} order by id")).rows)
        });
        assert_eq!(ours, theirs, "{change}");
    }

    // A write that comes after the comparison is checked too.
    for (change, write, words) in [
        (
            "modify z smallint",
            "update a set z = 99999 where id = 1",
            "id=1 would not keep its value in `z`",
        ),
        (
            "add unique (must, id, bits), add unique (raw)",
            "update a set raw = 'same' where id in (4, 6)",
            "Duplicate entry",
        ),
    ] {
        let mut later = online(&demo, "--postpone-completion");
        let id = later.ok(&format!("alter table a {change}"));
        later.wait_until_ready(&id);
        direct.ok(write);
        let outcome = later.outcome(&id);
        assert!(outcome.starts_with("failed") && outcome.contains(words), "{change}: {outcome}");
    }
}

#[test]
fn a_table_keeps_its_foreign_keys_and_triggers_and_a_switch_waits_for_transactions() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    for sql in [
        "create table top (id int primary key)",
        "create table mid (id int primary key, v int check (v < 9), constraint named check (v <> 7), foreign key (id) references top (id) on delete cascade)",
        "create table low (id int primary key, foreign key (id) references mid (id) on delete cascade)",
        "create table other (id int primary key)",
        "create trigger one before insert on mid for each row set new.v = 1",
        "create trigger two before insert on mid for each row set new.v = new.v * 2",
        "create view seen as select id, v from mid",
        "insert into top values (1), (2), (4), (6)",
        "insert into mid (id) values (1), (2), (4)",
        "insert into low values (1), (4)",
    ] {
        app.ok(sql);
    }
    let definitions = || {
        ["mid", "low"].map(|table| {
            demo.root(RIGHT).ok(&format!("show create table {table}")).replace("bigint", "int")
        })
    };
    let (before, mut later) = (definitions(), online(&demo, "--postpone-completion"));
    let id = later.ok("alter table mid modify v bigint");
    later.wait_until_ready(&id);
    app.ok("delete from top where id = 1");

    let [mut open, mut snapshot] = [demo.app(), demo.app()];
    for sql in ["begin", "select * from other"] {
        snapshot.ok(sql);
    }
    open.ok("begin");
    open.ok("update seen set v = 3 where id = 2");
    later.ok(&format!("alter vitess_migration '{id}' complete"));
    wait_for("a try", || later.migration(&id, "message").contains("FORCE_CUTOVER").then_some(()));
    open.ok("commit");
    assert_eq!(later.outcome(&id), "complete: ");
    snapshot.fails(1412, "select * from mid");
    snapshot.ok("rollback");
    assert_eq!(definitions(), before);
    app.ok("insert into mid (id) values (6)");
    app.ok("delete from top where id = 4");
    assert_eq!(
        [app.ok("select * from seen order by id"), app.ok("select * from low")],
        ["2,3 6,2", ""]
    );

    open.ok("begin");
    open.ok("update mid set v = 0");
    let id = online(&demo, "").ok("alter table mid add w int");
    later.ok(&format!("alter vitess_migration '{id}' force_cutover"));
    assert_eq!(later.outcome(&id), "complete: ");
    assert!(open.query("commit").error.is_some());
    assert_eq!(app.ok("select * from mid order by id"), "2,3,NULL 6,2,NULL");
}

#[test]
fn a_migration_outlasts_its_gate_and_its_primaries() {
    let mut demo = Demo::start(&["--shards=1", "--empty"]);
    let mut app = online(&demo, "--postpone-completion");
    demo.app().ok("create table t (id int primary key, v int, pad text, key (v))");
    demo.app().ok("insert into t with recursive n (i) as (select 0 union all select i + 1 from n where i < 199) \
        select a.i * 200 + b.i, a.i, repeat('x', 200) from n a, n b");
    let id = app.ok("alter table t modify v bigint");
    wait_for("the copy", || (app.migration(&id, "progress") != "0").then_some(()));
    demo.sh(&format!("reparent planned commerce/0 --to {FIRST}"));
    demo.restart_gate(|config| config);
    let mut app = demo.app();
    app.ok("update t set v = v + 1 where id % 100 = 0");
    demo.wait_until_whole();
    demo.tablet("kill", FIRST);
    demo.wait_for_successor(FIRST);
    app.ok("delete from t where id < 5");
    let sum = app.ok("select count(*), sum(v) from t");
    app.ok(&format!("alter vitess_migration '{id}' complete"));
    assert_eq!(app.outcome(&id), "complete: ");
    for target in ["commerce", "commerce@replica"] {
        assert_eq!(demo.target(target).ok("select count(*), sum(v) from t"), sum);
        assert!(demo.target(target).ok("show create table t").contains("`v` bigint"));
    }
}

#[test]
fn what_could_not_be_swapped_in_fails_beforehand() {
    let demo = Demo::shards(1);
    let (mut app, mut later) = (online(&demo, ""), online(&demo, "--postpone-completion"));
    for sql in [
        "create table p (id varchar(9) primary key, v int) charset latin1",
        "create table c (id int primary key, p varchar(9), foreign key (p) references p (id), constraint taken check (id > 0)) charset latin1",
        "create table log (name varchar(9))",
        "insert into log values ('a'), ('A')",
    ] {
        demo.app().ok(sql);
    }
    let fails = |app: &mut Client, id: &str, words: &str| {
        let outcome = app.outcome(id);
        assert!(outcome.starts_with("failed") && outcome.contains(words), "{outcome}");
        app.ok("select * from p, c");
    };
    for (change, words) in [
        ("add day date not null", "give it a DEFAULT"),
        ("add mood enum('a', '\u{1f600}') charset utf8mb4, algorithm = copy", "beyond U+FFFF"),
    ] {
        let id = app.ok(&format!("alter table p {change}"));
        fails(&mut app, &id, words);
    }
    app.migrate("alter table p add sure enum('?', '!'), algorithm = copy");
    let id = app.ok("alter table p add constraint taken check (v > 0)");
    fails(&mut app, &id, "taken");
    let id = later.ok("alter table p add constraint soon check (v > 0)");
    later.wait_until_ready(&id);
    demo.app().ok("create table other (v int, constraint soon check (v > 0))");
    later.ok("alter vitess_migration complete all");
    fails(&mut app, &id, "`soon`");
    app.ok("set foreign_key_checks = 0");
    let id = app.ok("alter table p convert to character set utf8mb4");
    fails(&mut app, &id, "c_ibfk_1");
    let id = app.migrate("alter table p modify v bigint");
    demo.app().ok("alter table c rename column p to parent");
    let id = app.ok(&format!("revert vitess_migration '{id}'"));
    fails(&mut app, &id, "c_ibfk_1");

    let id = later.ok("alter table log modify name varchar(9) not null");
    later.wait_until_ready(&id);
    app.ok("delete from log where name = binary 'A'");
    later.ok("alter vitess_migration complete all");
    assert_eq!([later.outcome(&id), app.ok("select * from log")], ["complete: ", "a"]);
}
