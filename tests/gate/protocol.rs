//! The protocol's corners, each beside a plain MySQL.

use crate::support::client::*;
use crate::support::demo::Demo;
use crate::support::harness::{LEFT, RIGHT};
use crate::support::twins::Twins;

fn clusters() -> (Demo, Demo) {
    let (sharded, plain) = (Demo::shards(2), Demo::shards(1));
    let mut twins = Twins::new(&sharded, &plain, APP);
    twins.query("create table t (id bigint unsigned primary key, v int, b longblob)");
    twins.query("insert into t (id, v) values (1,1),(2,2),(3,3),(4,4),(18446744073709551610,5)");
    (sharded, plain)
}

#[test]
fn prepared_statements_behave_as_in_mysql() {
    let (sharded, plain) = clusters();
    for (flags, column) in [(DEPRECATE_EOF, "x"), (0, "y")] {
        let mut twins = Twins::new(&sharded, &plain, Login { flags, ..APP });
        let replies =
            twins.both("types sent once, a huge key, and a column added meanwhile", |client| {
                let id = client.prepare("select * from t where id = ?").unwrap();
                let mut replies = client.execute(id, 0, &integers(&[1], true));
                replies.extend(client.execute(id, 0, &integers(&[4], false)));
                client.ok(&format!("alter table t add {column} int default 7"));
                replies.extend(client.execute(id, 0, &integers(&[u64::MAX - 5], false)));
                client.send(0x19, &id);
                replies.extend(client.execute(id, 0, &integers(&[1], true)));
                replies
            });
        assert_eq!(
            (
                replies[2].columns.last().unwrap().0.as_str(),
                replies[2].rows.len(),
                replies[3].error
            ),
            (column, 1, Some(1243))
        );
        let many = format!("select id from t where id in ({})", vec!["?"; 65_535].join(","));
        assert_eq!(
            twins.prepared(&many, &integers(&(2..65_537).collect::<Vec<_>>(), true))[0].rows.len(),
            3
        );
        twins.prepared("select 1 from t limit ?, ?", &integers(&[2, 2], true));
        twins.both("long data in pieces, in a split insert", |client| {
            let id = client.prepare("replace into t (id, b) values (?, ?), (?, 'x')").unwrap();
            [b"ab\xff", b"\0cd"]
                .iter()
                .for_each(|piece| client.send(0x18, &[&id, &[1, 0][..], *piece].concat()));
            let params =
                [&[0, 1, 8, 0, 252, 0, 8, 0][..], &4u64.to_le_bytes(), &2u64.to_le_bytes()]
                    .concat();
            [client.execute(id, 0, &params), vec![client.query("select id, b from t")]].concat()
        });
        twins.both("a cursor", |client| {
            let id = client.prepare("select id from t where id in (1, 2, 3)").unwrap();
            let mut replies = client.execute(id, 1, &[]);
            for _ in 0..3 {
                replies.push(client.query("select v from t where id = 1"));
                client.send(0x1c, &[id, 2u32.to_le_bytes()].concat());
                replies.push(client.rows(Reply::default()));
            }
            replies
        });
        twins.query(format!(
            "create procedure {column}(inout a bigint) begin select a; set a = a + 1; end"
        ));
        let (call, five) = (format!("call {column}(?)"), integers(&[5], true));
        // Without DEPRECATE_EOF, MySQL itself forgets to say that its final OK follows.
        let id = twins.gate.prepare(&call).unwrap();
        let replies = if flags == 0 {
            twins.gate.execute(id, 0, &five)
        } else {
            twins.prepared(&call, &five)
        };
        assert_eq!(
            (replies.len(), replies[1].rows[0][2], replies[1].status & 0x1000),
            (3, 6, 0x1000)
        );
    }
}

#[test]
fn commands_charsets_and_large_packets_behave_as_in_mysql() {
    let (sharded, plain) = clusters();
    for flags in [DEPRECATE_EOF, FOUND_ROWS] {
        let mut twins = Twins::new(&sharded, &plain, Login { flags, ..APP });
        twins.query("update t set v = v");
        assert_eq!(twins.query("select 1; select 2")[0].error, Some(1064));
        twins.both("ping, select a database, ask for multi-statements", |client| {
            let commands: [(u8, &[u8]); 6] = [
                (0x03, b"do 0"),
                (0x0e, b""),
                (0x02, b"commerce"),
                (0x1b, &[0, 0]),
                (0x02, b"nope"),
                (0x63, b""),
            ];
            commands.map(|(command, body)| client.command(command, body)).into()
        });
        assert_eq!(twins.query("select ';'; set sql_mode = 'ANSI_QUOTES'; select \"v\" from t; select nope; select 3").len(), 4);
        twins.query("drop procedure if exists m; create procedure m() begin select 1; select 2; end; call m(); ");
        twins.query("");
        twins.query("/* only this */");
        twins.both("field list", |client| {
            client.send(0x04, b"t\0");
            vec![client.rows(Reply::default())]
        });
        twins.gate.send(0x09, b"");
        assert!(twins.gate.read().unwrap().starts_with(b"Uptime: "));
    }
    let mut twins = Twins::new(&sharded, &plain, Login { flags: MULTI_STATEMENTS, ..APP });
    twins.query(
        [
            b"replace into t (id, b) values (1, _binary'\xff\xfe'), (4, '".as_slice(),
            &vec![b'x'; 17 << 20],
            b"')",
        ]
        .concat(),
    );
    assert!(twins.query("select b, id from t")[0].rows.iter().any(|row| row.len() > 17 << 20));
    twins.prepared("select b from t where id = 4", &[]);
    for length in [0xff_ffff - 4, 0xff_ffff - 5] {
        twins.query(format!("select repeat('y', {length})"));
    }
    twins.query("create table names (name varchar(20) primary key)");
    for (collation, name) in
        [(8, b"Jos\xe9".as_slice()), (28, b"\xbf\x5c"), (13, b"\x95\x5c"), (63, b"plain")]
    {
        let mut twins = Twins::new(&sharded, &plain, Login { collation, ..APP });
        twins.query([b"insert into names values ('", name, b"')"].concat());
        assert_eq!(
            twins.query(
                [b"select name, @@collation_connection from names where name = '", name, b"'"]
                    .concat()
            )[0]
            .rows
            .len(),
            1
        );
    }
}

#[test]
fn reset_and_change_user_leave_nothing_behind() {
    let mut demo = Demo::with_table();
    demo.configure(
        "",
        "[[accounts]]\nuser = 'other'\npassword = 'pw'\nkeyspaces = { commerce = 'read_only' }",
    );
    let other = Login { user: "other", password: "pw", ..APP };
    for change_user in [false, true] {
        let mut client = demo.app();
        for sql in [
            "set @a = 1, time_zone = '+01:00'",
            "create temporary table tmp (a int)",
            "do get_lock('l', 0)",
            "begin",
            "update t set v = 1",
        ] {
            client.ok(sql);
        }
        let statement = client.prepare("select 1").unwrap();
        let reply = if change_user { client.change_user(other) } else { client.command(0x1f, b"") };
        assert_eq!((reply.error, reply.status), (None, 2));
        assert_eq!(client.ok("select @a, @@time_zone, is_free_lock('l')"), "NULL,SYSTEM,1");
        assert_eq!(client.ok("select id from t where v = 1"), "");
        client.fails(1146, "select * from tmp");
        assert_eq!(client.execute(statement, 0, &[])[0].error, Some(1243));
        assert_eq!(
            client.query("update t set v = 0 where id = 1").error,
            change_user.then_some(1142)
        );
    }
    let mut client = demo.app();
    assert_eq!(client.change_user(Login { password: "app", ..other }).error, Some(1045));
    assert_eq!(client.read(), None);
}

#[test]
fn kill_stops_a_statement_on_all_its_shards_and_nothing_else() {
    let demo = Demo::with_table();
    let (mut victim, mut killer) = (demo.app(), demo.app());
    assert_eq!(victim.ok("select connection_id()"), victim.id.to_string());
    // In a transaction the shards are asked side by side once all have joined it.
    for (before, is_at_once) in [
        (&[][..], true),
        (&["begin", "update t set v = 5 where id = 1"], false),
        (&["select v from t where id = 4"], true),
    ] {
        before.iter().for_each(|sql| drop(victim.ok(sql)));
        victim.send(0x03, b"select id from t where sleep(600) = 0");
        demo.wait_for_running(LEFT, "sleep(600)", 1);
        demo.wait_for_running(RIGHT, "sleep(600)", usize::from(is_at_once));
        killer.ok(&format!("kill query {}", victim.id));
        assert_eq!(victim.reply().error, Some(1317));
        [LEFT, RIGHT].iter().for_each(|tablet| demo.wait_for_running(tablet, "sleep(600)", 0));
    }
    killer.ok(&format!("kill query {}", victim.id));
    assert_eq!(victim.ok("select v from t where id = 1"), "5");
    killer.ok(&format!("kill {}", victim.id));
    assert_eq!(victim.read(), None);
    assert_eq!(killer.ok("select v from t where id = 1 for update"), "0");
    killer.fails(1094, "kill 999999");
}
