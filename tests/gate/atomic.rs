//! Which transactions commit atomically, what the others are told, and what becomes of decisions.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::client::{APP, Client, Login};
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

/// Ids 1 and 4 lie on different shards, as do the rows of `loose` with those keys.
const LEFT_WRITE: &str = "update t set v = v + 1 where id = 1";
const RIGHT_WRITE: &str = "update t set v = v + 1 where id = 4";

fn prepares(demo: &Demo) -> u64 {
    let count = |alias| {
        let status = demo.root(alias).ok("show global status like 'Com_xa_prepare'");
        status.rsplit(',').next().unwrap().parse::<u64>().unwrap()
    };
    count(LEFT) + count(RIGHT)
}

/// Runs the statements, and returns how many branches were prepared and the last one's warnings.
#[track_caller]
fn run(demo: &Demo, app: &mut Client, statements: &[&str]) -> (u64, String) {
    let before = prepares(demo);
    let (last, earlier) = statements.split_last().unwrap();
    earlier.iter().for_each(|sql| drop(app.ok(sql)));
    let reply = app.query(last);
    assert_eq!(reply.error, None, "{statements:?}: {}", reply.message);
    let warnings = app.ok("show warnings");
    assert_eq!(reply.warnings > 0, !warnings.is_empty());
    (prepares(demo) - before, warnings)
}

#[test]
fn only_work_that_writes_several_shards_is_prepared() {
    let demo = Demo::with_table();
    let app = &mut demo.app();
    app.ok("alter vschema add reference table r");
    app.ok("create table r (id int primary key)");
    assert_eq!(app.ok("select @@transaction_mode, @@consistent_reads"), "AUTO,0");
    let read = "select count(*) from t";
    let table: [(&[&str], u64); 14] = [
        (&[LEFT_WRITE], 0),
        (&["begin", read, RIGHT_WRITE, "commit"], 0),
        (&["begin", read, LEFT_WRITE, "commit"], 0),
        (&["begin", LEFT_WRITE, RIGHT_WRITE, "rollback"], 0),
        (&["start transaction read only", read, "commit"], 0),
        (&["begin", LEFT_WRITE, RIGHT_WRITE, "commit"], 1),
        (
            &[
                "begin",
                RIGHT_WRITE,
                "savepoint a",
                LEFT_WRITE,
                "rollback to a",
                LEFT_WRITE,
                "begin",
            ],
            1,
        ),
        (&["set autocommit = 0", LEFT_WRITE, RIGHT_WRITE, "set autocommit = 1"], 1),
        (&["start transaction with consistent snapshot", LEFT_WRITE, RIGHT_WRITE, "commit"], 1),
        (&["begin", LEFT_WRITE, RIGHT_WRITE, "create table u (id int primary key)"], 1),
        (&["update t set v = v + 1 where id in (1, 4)"], 1),
        (&["insert into r values (1)"], 1),
        // A temporary table keeps out of the branch's way.
        (
            &[
                "begin",
                RIGHT_WRITE,
                LEFT_WRITE,
                "create temporary table x select id from t",
                "delete from x",
                "commit",
                "drop table x",
            ],
            1,
        ),
        (&["set transaction_mode = 'multi'", "begin", LEFT_WRITE, RIGHT_WRITE, "commit"], 0),
    ];
    for (statements, prepared) in table {
        app.ok("rollback");
        assert_eq!(run(&demo, app, statements), (prepared, String::new()), "{statements:?}");
    }
    assert_eq!(app.ok("select v from t where id in (1, 4) order by id"), "10 9");

    app.ok("create procedure scratch() begin create temporary table if not exists own (a int); insert into own values (1); table own; end");
    let caller = &mut demo.app();
    ["begin", RIGHT_WRITE, LEFT_WRITE].iter().for_each(|sql| drop(caller.ok(sql)));
    for rows in ["1", "1 1"] {
        caller.send(0x03, b"call scratch()");
        assert_eq!(caller.replies()[0].text(), rows);
        caller.ok("commit");
    }

    // New connections have not been asked for their rights yet.
    for (start, write) in [("begin", read), ("start transaction read write", RIGHT_WRITE)] {
        [LEFT, RIGHT].into_iter().for_each(|alias| demo.cut_connections(alias));
        let statements = ["set session transaction read only", start, read, write, "commit"];
        assert_eq!(run(&demo, &mut demo.app(), &statements), (0, String::new()));
    }

    let read_only = "set session transaction read only";
    let statements =
        [read_only, "set @@transaction_read_only = 0", "begin", LEFT_WRITE, RIGHT_WRITE, "commit"];
    assert_eq!(run(&demo, &mut demo.app(), &statements), (1, String::new()));

    app.ok("set transaction_mode = single");
    app.fails(1235, "insert into r values (2)");
    app.ok("begin");
    app.ok(LEFT_WRITE);
    app.fails(1235, RIGHT_WRITE);
    app.fails(1568, "set transaction_mode = 'auto'");
    app.ok("rollback");
    app.fails(1231, "set transaction_mode = 'xa'");

    // A client that leaves with a branch open leaves nothing on the pooled connection.
    for _ in 0..5 {
        let mut leaving = demo.app();
        ["begin", LEFT_WRITE, RIGHT_WRITE].iter().for_each(|sql| drop(leaving.ok(sql)));
    }
    assert_eq!(run(&demo, &mut demo.app(), &["update t set v = 0"]), (1, String::new()));
}

#[test]
fn a_commit_that_one_shard_holds_up_is_not_taken_for_abandoned() {
    let demo = Demo::shards(3);
    let mut app = demo.app();
    app.ok("create table t (id int primary key)");
    app.ok("begin");
    app.ok(&format!(
        "insert into t values {}",
        Vec::from_iter((0..30).map(|id| format!("({id})"))).join(",")
    ));
    let mut blocker = demo.root("zone1-0000000300");
    blocker.ok("flush tables with read lock");
    let mut root = demo.root(RIGHT);
    let mut pings = || root.ok("show global status like 'Com_do'")[7..].parse::<u32>().unwrap();
    let before = pings();
    app.send(0x03, b"commit");
    // That is longer than the resolver waits for a silent gate.
    wait_for("ten heartbeats", || (pings() >= before + 10).then_some(()));
    assert_ne!(demo.root(RIGHT).ok("xa recover"), "");
    drop(blocker);
    assert_eq!((app.reply().error, app.ok("select count(*) from t")), (None, "30".into()));
}

#[test]
fn replicas_keep_up_with_branches_on_unique_and_foreign_keys() {
    let demo = Demo::start(&["--shards=2", "--replicas=1", "--empty"]);
    demo.app().ok("create table parent (owner int, id int, name int, v int, primary key (owner, id), unique (owner, name))");
    demo.app().ok("create table child (owner int, id int, parent int, primary key (owner, id), \
        foreign key (owner, parent) references parent (owner, id) on delete cascade)");
    let write = |seed: u64| {
        let mut random = StdRng::seed_from_u64(seed);
        let mut app = demo.app();
        let level = ["repeatable read", "read committed"][seed as usize % 2];
        app.ok(&format!("set session transaction isolation level {level}"));
        for _ in 0..250 {
            app.ok("begin");
            for owner in [1, 4, 4] {
                let [a, b] = [(); 2].map(|()| random.random_range(0..12));
                // Clashes and deadlocks are part of it.
                app.query(match random.random_range(0..6) {
                    0 => format!("replace into parent values ({owner}, {a}, {b}, 0)"),
                    1 => format!("insert into parent values ({owner}, {a}, {b}, 0) on duplicate key update v = v + 1"),
                    2 => format!("update parent set name = {b} where owner = {owner} and id = {a}"),
                    3 => format!("delete from parent where owner = {owner} and name = {b}"),
                    4 => format!("delete from child where owner = {owner} and id = {a}"),
                    _ => format!("insert into child values ({owner}, {a}, {b})"),
                });
            }
            app.ok("commit");
        }
    };
    std::thread::scope(|scope| (0..6).for_each(|seed| drop(scope.spawn(move || write(seed)))));
    assert!(prepares(&demo) > 500);
    let mut replica = demo.root("zone1-0000000201");
    let state = |root: &mut Client| {
        (root.ok("select @@gtid_executed"), root.ok("checksum table parent, child"))
    };
    wait_for("the replica", || (state(&mut replica) == state(&mut demo.root(RIGHT))).then_some(()));
}

#[test]
fn where_xa_cannot_be_used_auto_warns_and_twopc_refuses() {
    let mut demo = Demo::with_table();
    demo.app().ok("alter vschema on loose add vindex hash (k)");
    demo.app().ok("create table loose (k bigint)");
    for alias in [LEFT, RIGHT] {
        demo.root(alias).ok("create user own identified by 'own'");
        demo.root(alias).ok("grant all on commerce.* to own");
    }
    demo.configure(
        "",
        "[[accounts]]\nuser = 'own'\npassword = 'app'\nkeyspaces = { commerce = 'read_write' }\n\
         backend = { user = 'own', password = 'own' }\ntransaction_mode = 'twopc'",
    );
    let own = || Client::connect(demo.port, Login { user: "own", ..APP }).unwrap();
    assert_eq!(own().ok("select @@transaction_mode"), "TWOPC");
    let check = |connect: &dyn Fn() -> Client,
                 before: &[&str],
                 last: &str,
                 reason: &str,
                 words: &str| {
        let stored = || demo.app().ok("select sum(v) + (select count(*) from loose) from t");
        let (first, app) = (stored(), &mut connect());
        app.ok("set transaction_mode = 'twopc'");
        before.iter().for_each(|sql| drop(app.ok(sql)));
        assert!(app.fails(1235, last).contains(words), "{reason}");
        app.ok("rollback");
        app.ok("unlock tables");
        assert_eq!(stored(), first, "{reason}");

        let app = &mut connect();
        let (prepared, warnings) = run(
            &demo,
            app,
            &[&["set transaction_mode = 'auto'"], before, &[last, "commit"]].concat(),
        );
        assert!(prepared == 0 && warnings.contains(words), "{reason}: {warnings}");
        app.ok("unlock tables");
        assert_eq!(stored().parse::<u32>().unwrap(), first.parse::<u32>().unwrap() + 2, "{reason}");
        assert_eq!(demo.counter(&format!("commits_in_turn_total{{reason=\"{reason}\"}}")), 1);
    };
    let app = || demo.app();
    check(&app, &["begin", LEFT_WRITE], "insert into loose values (4)", "keyless_table", "no key");
    let temporary = "create temporary table x (a int)";
    check(
        &app,
        &[temporary, "begin", RIGHT_WRITE],
        LEFT_WRITE,
        "temporary_tables",
        "temporary table",
    );
    let locked = ["set autocommit = 0", "lock tables t write", LEFT_WRITE];
    check(&app, &locked, RIGHT_WRITE, "locked_tables", "LOCK TABLES");
    check(&own, &["begin", LEFT_WRITE], RIGHT_WRITE, "privilege", "_shardgate.decision");

    for alias in [LEFT, RIGHT] {
        demo.root(alias).ok("grant insert on _shardgate.decision to own");
        demo.root(alias).ok("grant select on _shardgate.snapshot to own");
    }
    assert_eq!(run(&demo, &mut own(), &["update t set v = 0"]).0, 1);
    assert!(demo.sh("doctor").contains("commit in turn: table commerce.loose"));

    // The controller looks at a shard again when it starts.
    demo.root(RIGHT).ok("revoke xa_recover_admin on *.* from shardgate@'127.0.0.1'");
    demo.restart_gate(|config| config);
    wait_for("the shard to be unfit", || {
        run(&demo, &mut demo.app(), &["update t set v = v + 1"]).1.contains("doctor").then_some(())
    });
    assert!(demo.sh("doctor").contains("GRANT XA_RECOVER_ADMIN"));
    demo.root(RIGHT).ok("grant xa_recover_admin on *.* to shardgate@'127.0.0.1'");
    demo.restart_gate(|config| config);
    wait_for("the shard to be fit", || {
        (run(&demo, &mut demo.app(), &["update t set v = v + 1"]).0 == 1).then_some(())
    });
}

#[test]
fn a_branch_waits_visibly_for_its_decider_and_old_decisions_go() {
    let demo = Demo::with_table();
    let app = &mut demo.app();
    app.ok("update t set v = 1");
    let recent = demo.root(LEFT).ok("select id from _shardgate.decision order by id desc limit 1");
    let state = |id: &str| demo.app().ok(&format!("show transaction status for '{id}'"));
    assert_eq!(state(&recent), format!("{recent},COMMITTED"));
    app.fails(1210, "show transaction status for 'x'");

    // Two transactions of long ago, of which one has left a branch behind on the right.
    let old = |number: u8| format!("0000000{number}{}", &recent[8..]);
    let insert = |number| {
        format!(
            "insert into _shardgate.decision select '{}', 1, participants, unix_timestamp(), 1, 0 from _shardgate.decision where id = '{recent}'",
            old(number)
        )
    };
    [1, 2].map(insert).iter().for_each(|sql| drop(demo.root(LEFT).ok(sql)));
    demo.tablet("stop", LEFT);
    let xid = format!("'{}','4000000000',5457665", old(1));
    let mut root = demo.root(RIGHT);
    for sql in [
        &format!("xa start {xid}"),
        "update t set v = 7 where id = 4",
        &format!("xa end {xid}"),
        &format!("xa prepare {xid}"),
    ] {
        root.ok(sql);
    }
    // Another program's branch is left alone.
    for sql in
        ["xa start 'own'", "update t set v = 8 where id = 6", "xa end 'own'", "xa prepare 'own'"]
    {
        root.ok(sql);
    }
    demo.wait_for_problem("in_doubt", "waits for shard commerce/-80");
    let listed = demo.sh("transactions list");
    assert!(listed.contains(&old(1)) && listed.contains("commerce/80-"), "{listed}");
    let listed: serde_json::Value =
        serde_json::from_str(&demo.sh("transactions list --json")).unwrap();
    assert_eq!(listed["transactions"][0]["xid"], xid);
    assert_eq!(demo.counter("branches_in_doubt"), 1);
    assert_eq!(app.query(format!("show transaction status for '{}'", old(1))).sqlstate, "SG001");

    // After a restart the branch lacks its read locks, so the shard takes no writes beside it.
    demo.tablet("kill", RIGHT);
    demo.tablet("start", RIGHT);
    demo.wait_for_reason(RIGHT, "in doubt");
    assert_eq!(demo.root(RIGHT).ok("select @@read_only"), "1");
    demo.tablet("start", LEFT);
    wait_for("the resolver", || {
        (app.query("select v from t where id = 4").text() == "7").then_some(())
    });
    wait_for("an empty list", || {
        demo.sh("transactions list").starts_with("No transaction").then_some(())
    });
    assert_eq!(demo.root(RIGHT).ok("xa recover"), "1,3,0,own");

    demo.root(LEFT).ok("update _shardgate.decision set decided_at = 0 where id like '0000000%'");
    let left = "select count(*) from _shardgate.decision where id like '0000000%'";
    wait_for("old decisions to go", || (demo.root(LEFT).ok(left) == "0").then_some(()));
    for _ in 0..2 {
        assert!(state(&old(2)).ends_with("UNKNOWN") && state(&old(3)).ends_with("ROLLED BACK"));
    }
    assert!(state(&recent).ends_with("COMMITTED"));
}
