//! The parts of the protocol that some drivers need, each beside a plain MySQL.

use mysql_async::prelude::Queryable;

use crate::support::client::{APP, Client, DEPRECATE_EOF, Login, Reply, SESSION_TRACK};
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::LEFT;
use crate::support::process::gate_tool;
use crate::support::twins::Twins;

const CURSOR_EXISTS: u16 = 1 << 6;

fn fetch(client: &mut Client, id: [u8; 4], count: u32) -> Reply {
    client.send(0x1c, &[id, count.to_le_bytes()].concat());
    client.rows(Reply::default())
}

fn clusters() -> (Demo, Demo) {
    (Demo::with_table(), {
        let plain = Demo::shards(1);
        plain.app().ok("create table t (id bigint unsigned primary key, v int)");
        plain.app().ok("insert into t values (1,0),(2,0),(3,0),(4,0),(5,0),(6,0)");
        plain
    })
}

#[test]
fn a_read_of_several_shards_opens_a_real_cursor() {
    let (mut sharded, plain) = clusters();
    sharded.configure("pool_size = 1", "[limits]\ncursor_bytes = '60 MiB'");
    for flags in [DEPRECATE_EOF, 0] {
        let mut twins = Twins::new(&sharded, &plain, Login { flags, ..APP });
        for (sql, counts) in [
            ("select id from t where v = 9", &[1, 1][..]),
            ("select id from t where v = 9 order by id", &[1]),
            ("select id from t", &[6, 0, 1, 1]),
            ("select id from t order by id desc", &[4, 4, 4]),
            ("select count(*) from t", &[2]),
            ("select a.id from t a join t b on a.id = b.id + 1 order by 1", &[2, 9]),
            ("select id, repeat('x', 100000) from t order by id", &[1, 2, 9]),
            ("select id, repeat('x', 17000000 * (id = 4)) from t order by id", &[3, 1, 9]),
            ("show tables", &[9]),
        ] {
            let replies = twins.both(sql, |client| {
                let id = client.prepare(sql).unwrap();
                let mut replies = client.execute(id, 1, &[]);
                for &count in counts {
                    // The cursor holds no connection, and outlives a commit.
                    replies
                        .extend(["select count(*) from t", "commit"].map(|sql| client.query(sql)));
                    replies.push(fetch(client, id, count));
                }
                replies.extend(client.execute(id, 1, &[]));
                replies.push(client.command(0x1a, &id));
                replies.push(fetch(client, id, 1));
                // MySQL's own cursor calls a blob of any size a BLOB.
                for (_, kind) in replies.iter_mut().flat_map(|reply| &mut reply.columns) {
                    *kind = if (249..252).contains(kind) { 252 } else { *kind };
                }
                replies
            });
            assert_eq!(
                (replies[0].status & CURSOR_EXISTS, replies[0].rows.len()),
                (CURSOR_EXISTS, 0)
            );
        }
        for sql in
            ["update t set v = 0", "select id, (select 1 union select id) from t order by id"]
        {
            twins.both(sql, |client| {
                let id = client.prepare(sql).unwrap();
                let replies = [client.execute(id, 1, &[]).remove(0), fetch(client, id, 1)];
                replies.into()
            });
        }
    }
    let mut app = sharded.app();
    let [first, second] =
        [(); 2].map(|()| app.prepare("select repeat('x', 6000000) from t").unwrap());
    assert_eq!(app.execute(first, 1, &[])[0].error, None);
    assert!(app.execute(second, 1, &[])[0].message.contains("limits.cursor_bytes"));
    app.send(0x19, &first);
    assert_eq!(app.execute(second, 1, &[])[0].error, None);
}

#[test]
fn a_client_that_tracks_its_session_hears_of_changes() {
    let (sharded, plain) = clusters();
    for flags in [SESSION_TRACK | DEPRECATE_EOF, SESSION_TRACK] {
        let mut twins = Twins::new(&sharded, &plain, Login { flags, ..APP });
        assert!(
            twins.agree("set names latin1").changes.contains(&"character_set_client=latin1".into())
        );
        for sql in [
            "set time_zone = '+01:00', sql_mode = ''",
            "set autocommit = 0",
            "update t set v = 1",
            "set autocommit = on",
            "use commerce",
            "set session_track_system_variables = concat(@@global.session_track_system_variables, ',sql_mode')",
            "set sql_mode = 'ANSI_QUOTES', session_track_schema = off",
            "use commerce",
            "set session_track_system_variables = 'wait_timeout', @@wait_timeout = 100 + 1",
            "select @@session_track_system_variables = 'wait_timeout', @@wait_timeout, @@session_track_schema",
            "show variables where variable_name like 'session_track%' or variable_name = 'wait_timeout'",
            "set wait_timeout = 0, session_track_state_change = 1, wait_timeout = default",
            "set @a = 1",
            "select id from t where id = 1",
        ] {
            twins.agree(sql);
        }
        for sql in [
            "set autocommit = 2",
            "set autocommit = '1'",
            "set wait_timeout = 'a'",
            "set autocommit = 1.0",
            "set autocommit = 0, nothing = 1",
        ] {
            assert!(twins.query(sql)[0].error.is_some(), "{sql}");
            twins.agree("select @@autocommit");
        }
    }
    let mut app = Client::connect(sharded.port, Login { flags: SESSION_TRACK, ..APP }).unwrap();
    assert_eq!(app.query("use `commerce/-80@primary`").changes, ["schema:commerce:-80"]);
}

#[test]
fn wait_timeout_is_the_clients_and_not_its_connections() {
    let (sharded, plain) = clusters();
    let mut holder = sharded.app();
    holder.ok("set wait_timeout = 2");
    holder.ok("do get_lock('leader', 0)");
    // These outlast the holder's timeout, while its own connection to MySQL is silent.
    let Twins { gate, plain } = Twins::new(&sharded, &plain, APP);
    let idlers = [gate, plain].map(|mut idler| {
        idler.ok("set wait_timeout = 4");
        std::thread::spawn(move || {
            let mut goodbye = Vec::new();
            std::io::Read::read_to_end(&mut idler.stream, &mut goodbye).unwrap();
            goodbye
        })
    });
    wait_for("the idle clients to be disconnected", || {
        assert_eq!(holder.command(0x0e, b"").error, None);
        idlers.iter().all(|idler| idler.is_finished()).then_some(())
    });
    let [from_gate, from_mysql] =
        idlers.map(|idler| idler.join().unwrap().escape_ascii().to_string());
    assert_eq!(from_gate, from_mysql);
    assert_eq!(holder.ok("select release_lock('leader')"), "1");
}

#[test]
fn questions_about_a_target_are_answered_for_its_keyspace() {
    let demo = Demo::start(&["--shards=2", "--replicas=1"]);
    demo.wait_for_replicas(&["zone1-0000000101"]);
    let mut app = demo.target("commerce@replica");
    let tables = demo.root(LEFT).ok("show tables");
    for sql in [
        "show tables from `commerce@replica`",
        "show tables in commerce@replica",
        "show tables from `commerce:-80` like '%'",
        "select table_name from information_schema.tables where table_schema = 'commerce@replica'",
    ] {
        wait_for(sql, || (app.query(sql).text() == tables).then_some(()));
    }
    for sql in [
        "show full columns from orders from `X`",
        "show keys from `X`.orders",
        "show create table `X`.orders",
    ] {
        let [target, keyspace] =
            ["commerce@replica", "commerce"].map(|name| app.ok(&sql.replace('X', name)));
        assert_eq!(target, keyspace);
    }
    let id =
        app.prepare("select 1 from information_schema.tables where table_schema like ?").unwrap();
    let reply = app.execute(id, 0, b"\x00\x01\xfd\x00\x10commerce@replica").remove(0);
    assert_eq!(reply.rows.len(), tables.split(' ').count());
    let id = app.prepare("show tables from `commerce@replica`").unwrap();
    assert_eq!(app.execute(id, 0, &[])[0].rows.len(), tables.split(' ').count());
}

#[tokio::test]
async fn clients_may_compress_with_zlib_or_zstd() {
    let demo = Demo::with_table();
    let file = demo.file("rows", &(100..30_000).map(|id| format!("{id}\t1\n")).collect::<String>());
    // A request and a row of over one frame each, many rows, several results, a file and an error.
    let script = format!(
        "select length('{}');\nselect repeat('y', 17000000) from t where id = 4;\n\
         load data local infile '{file}' replace into table t;\nselect id from t order by id;\n\
         delimiter //\nselect 1; select 2//\ndelimiter ;\nselect nothing;\n",
        "x".repeat(17_000_000)
    );
    let script = demo.file("script.sql", &script);
    let [plain, zlib, zstd] = ["uncompressed", "zlib", "zstd"].map(|algorithm| {
        let output = gate_tool("mysql", demo.port)
            .args(["-N", "--local-infile", &format!("--compression-algorithms={algorithm}")])
            .args(["--max-allowed-packet=64M", "commerce"])
            .stdin(std::fs::File::open(&script).unwrap())
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(errors.contains("ERROR 1054"), "{algorithm}: {errors:.500}");
        output.stdout
    });
    assert!(plain.len() > 17_100_000 && plain == zlib && plain == zstd);

    let url = format!(
        "mysql://app:app@127.0.0.1:{}/commerce?prefer_socket=false&compression=on",
        demo.port
    );
    let mut connection = mysql_async::Conn::from_url(url).await.unwrap();
    for _ in 0..2 {
        let ids: Vec<u64> =
            connection.exec("select id from t where v = ? order by id", (1,)).await.unwrap();
        assert_eq!(ids, Vec::from_iter(100..30_000));
        connection.change_user(Default::default()).await.unwrap();
    }
}
