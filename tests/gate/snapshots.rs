//! Reads over several shards that see each transaction whole.

use std::fs::File;

use rustix::process::Signal;

use crate::support::bank::{self, Bank, SUM, TOTAL};
use crate::support::demo::{Demo, signal};
use crate::support::gates::{Gate, by_role, move_to_etcd, store};
use crate::support::harness::LEFT;
use crate::support::process::{gate_tool, mysql_tool};

#[test]
fn readers_on_any_gate_see_the_right_total_under_transfers() {
    let mut demo = Demo::shards(3);
    bank::create(&mut demo.app());
    let etcd = move_to_etcd(&mut demo);
    let mut gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
    let [one, two] = by_role(&mut gates);
    let bank = Bank::open(&[one.port, two.port, one.port, two.port]);
    let joined = "select sum(a.balance) from account a join account b on b.id = 39 - a.id";
    let on = "set consistent_reads = on";
    let ways: [(&[&str], &[&str], &str); 6] = [
        (&[], &["start transaction with consistent snapshot"], SUM),
        (&[], &["start transaction read only, with consistent snapshot"], joined),
        (&[on], &[], SUM),
        (&[on, "set transaction_isolation = 'READ-COMMITTED'"], &[], joined),
        (&[on], &["begin", "select * from account where id = 1"], SUM),
        (&[on, "set autocommit = 0"], &["select * from account where id = 4 for update"], SUM),
    ];
    std::thread::scope(|scope| {
        for ((setup, before, read), gate) in
            ways.into_iter().zip([&*one, &*two].into_iter().cycle())
        {
            scope.spawn(move || {
                let mut app = gate.app();
                setup.iter().for_each(|sql| drop(app.ok(sql)));
                for _ in 0..60 {
                    before.iter().for_each(|sql| drop(app.ok(sql)));
                    assert_eq!(app.ok(read), TOTAL, "{setup:?} {before:?} {read}");
                    app.ok("commit");
                }
            });
        }
    });
    bank.close();

    let mut app = one.app();
    [on, "set transaction isolation level read committed", "begin"]
        .iter()
        .for_each(|sql| drop(app.ok(sql)));
    app.fails(1235, SUM);
    app.ok("rollback");

    // A transfer that is decided, and whose gate has frozen, is waited for.
    let mut writer = two.app();
    let transfer = b"update account set balance = balance + if(id = 1, 5, -5) where id in (1, 4)";
    let before = app.ok("select balance + 5 from account where id = 1");
    two.freeze_in_commit(3, || writer.send(0x03, transfer));
    assert_eq!(
        app.ok("select sum(balance), sum(if(id = 1, balance, 0)) from account"),
        format!("{TOTAL},{before}")
    );
    signal(two.process.id(), Signal::CONT);
    assert_eq!(writer.reply().error, None);
}

#[test]
fn no_first_statement_gives_one_shard_an_earlier_snapshot() {
    let demo = Demo::shards(2);
    let (mut app, mut writer) = (demo.app(), demo.app());
    bank::create(&mut app);
    for sql in [
        "alter vschema add reference table country",
        "create table country (id int primary key)",
        "insert into country values (1)",
        "create table visit (id int primary key, country int)",
        "create trigger look before insert on visit for each row set new.country = (select max(id) from country)",
        "create function best() returns int reads sql data return (select max(id) from country)",
        "set consistent_reads = on",
    ] {
        app.ok(sql);
    }
    let transfer = "update account set balance = balance + if(id = 1, 1, -1) where id in (1, 4)";
    let shown = "tables,full tables,extended full columns from account,index from account,table status,triggers,events,\
        function status,procedure status,collation,character set,charset,create table account,create function best,\
        create trigger look,variables,status,databases,engines,grants,open tables,plugins,warnings";
    let others = [
        "describe account",
        "select count(*) from information_schema.tables",
        "explain select * from account where id = 1",
        "explain analyze select * from account where id = 4",
        "select * from account a join country c where a.id = 2 for update of a",
        "select * from account where id = 2 and best() for update",
        "select * from account where id = 2 and id > (select min(id) from country) for update",
        "insert into visit (id) values (1)",
        "insert into visit (id) values (4)",
        "update account set balance = balance * best() where id = 2",
        "update account set balance = balance * (select max(id) from country) where id = 2",
        "create temporary table scratch select * from country",
        "checksum table country",
        "do best()",
        "set @id = (select max(id) from country)",
    ];
    let firsts =
        shown.split(',').map(|what| format!("show {what}")).chain(others.map(String::from));
    for first in firsts {
        for start in ["begin", "set autocommit = 0"] {
            app.ok(start);
            // One that the gate refuses must leave no snapshot either.
            app.send(0x03, first.as_bytes());
            app.reply();
            writer.ok(transfer);
            assert_eq!(app.ok(SUM), TOTAL, "{start}; {first}");
            app.ok("rollback");
            app.ok("set autocommit = 1");
            app.ok("drop temporary table if exists scratch");
        }
    }

    // A locking read leaves the snapshot to the first plain one, as on one MySQL.
    let balance = "select balance from account where id = 1";
    app.ok("begin");
    app.ok("select * from account where id = 2 for update");
    writer.ok(transfer);
    assert_eq!(app.ok(balance), writer.ok(balance));

    for sql in ["begin", "use `commerce:-80`", SUM, "use commerce"] {
        app.ok(sql);
    }
    app.fails(1235, SUM);
    app.ok("rollback");

    app.ok("set session transaction isolation level read committed");
    app.ok("start transaction with consistent snapshot");
    assert!(app.ok("show warnings").contains("has no effect"));
    for sql in ["rollback", "set transaction isolation level repeatable read", "begin", balance] {
        app.ok(sql);
    }
    writer.ok(transfer);
    assert_eq!(app.ok(SUM), TOTAL);

    for sql in ["rollback", "set transaction_mode = twopc", "start transaction read only"] {
        app.ok(sql);
    }
    for id in [1, 4] {
        app.fails(1792, &format!("update account set balance = 0 where id = {id}"));
    }
    app.ok("commit");
    assert_eq!(app.ok("show warnings"), "");
}

#[test]
fn a_dump_under_transfers_loads_into_other_shards_with_its_total_and_its_keys() {
    let (source, target) = (Demo::shards(2), Demo::shards(3));
    let mut app = source.app();
    bank::create(&mut app);
    for sql in [
        "alter vschema on `note*/;é` add vindex by_owner (owner) using xxhash",
        "create table `note*/;é` (id int primary key, owner bigint not null)",
        "insert into `note*/;é` values (1, 10), (2, 20), (3, 30)",
        "alter vschema add reference table country",
        "create table country (name varchar(9))",
        "insert into country values ('fr')",
    ] {
        app.ok(sql);
    }
    assert!(!app.ok("show create table country").contains("vschema"));
    let run = |program: &str, demo: &Demo, options: &[&str], input: Option<&str>| {
        let mut command = gate_tool(program, demo.port);
        command.arg("--default-character-set=utf8mb4");
        input.map(|file| command.stdin(File::open(file).unwrap()));
        let output = command.args(options).arg("commerce").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let bank = Bank::open(&[source.port; 3]);
    let mut file = String::new();
    for _ in 0..5 {
        let options = ["--single-transaction", "--set-gtid-purged=OFF", "--no-tablespaces"];
        file = source.file("dump.sql", &run("mysqldump", &source, &options, None));
        run("mysql", &target, &[], Some(&file));
        assert_eq!(target.app().ok(SUM), TOTAL);
    }
    bank.close();
    assert_eq!(target.sh("vschema show commerce"), source.sh("vschema show commerce"));
    assert_eq!(target.app().ok("select id from `note*/;é` where owner = 20"), "2");

    target.root(LEFT).ok("create database plain");
    let mut plain = mysql_tool("mysql", &target.socket(LEFT));
    plain.arg("plain");
    assert!(plain.stdin(File::open(&file).unwrap()).status().unwrap().success());
    assert_eq!(target.root(LEFT).ok("select sum(balance) from plain.account"), TOTAL);
    let damaged = "create table d (id int primary key) /*!999999 shardgate vschema {\"x\": 1} */";
    target.app().fails(1210, damaged);
}
