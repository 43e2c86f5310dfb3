//! Accounts, passwords and TLS.

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, SslOpts};

use crate::support::client::{APP, Client, Login, MULTI_STATEMENTS};
use crate::support::demo::Demo;
use crate::support::harness::LEFT;

#[test]
fn no_spelling_reaches_past_an_account() {
    let mut demo = Demo::shards(1);
    let tables = "[[keyspaces]]\nname = 'a_b'\n[[keyspaces.shards]]\nname = '0'\n[[accounts]]\nuser = 'shop'\npassword = ''\nkeyspaces = { commerce = 'read_write' }\n\
        [[accounts]]\nuser = 'reader'\npassword = 'r'\nkeyspaces = { commerce = 'read_only' }";
    demo.configure("", tables);
    let mut root = demo.root(LEFT);
    for sql in [
        "create database a_b",
        "create table a_b.secret (x int)",
        "create database other",
        "create table other.secret (x int)",
    ] {
        root.ok(sql);
    }
    let shop = Login { user: "shop", password: "", flags: MULTI_STATEMENTS, ..APP };
    let reader = Login { user: "reader", password: "r", plugin: "mysql_native_password", ..APP };
    for (login, code) in [
        (Login { password: "x", ..shop }, 1045),
        (Login { password: "", ..reader }, 1045),
        (Login { user: "root", ..shop }, 1045),
        (Login { database: "a_b", ..shop }, 1044),
    ] {
        assert_eq!(Client::connect(demo.port, login).err().unwrap().error, Some(code));
    }
    let (mut shop, mut reader) =
        (Client::connect(demo.port, shop).unwrap(), Client::connect(demo.port, reader).unwrap());
    shop.ok("create table t (id int primary key)");
    shop.ok("create procedure dynamic(s text) begin set @s = s; prepare d from @s; execute d; end");
    for sql in [
        "select * from other.secret",
        "select * from a_b.secret",
        "select * from mysql.user",
        "set global max_connections = 5",
        "set @@persist.max_connections = 5",
        "/*!50000 set password = 'x' */",
        "alter user user() identified by 'x'",
        "flush tables with read lock",
        "select 1 into outfile '/tmp/out'",
        "create database more",
    ] {
        for spelling in [sql.to_owned(), format!("call dynamic(\"{sql}\")")] {
            let error = shop.query(&spelling).error;
            assert!(
                matches!(error, Some(1044 | 1045 | 1142 | 1227 | 1243 | 1295 | 3892)),
                "{spelling}: {error:?}"
            );
        }
    }
    for (code, sql) in [
        (1044, "use a_b"),
        (1044, "drop database commerce"),
        (1235, "xa start 'x'"),
        (1235, "set session_track_gtids = own_gtid"),
    ] {
        shop.fails(code, sql);
    }
    shop.fails(1095, &format!("kill {}", reader.id));
    assert_eq!(shop.ok("show keyspaces"), "commerce");
    assert_eq!(reader.ok("select current_user(), count(*) from t"), "reader@%,0");
    for sql in [
        "insert into t values (1)",
        "/*!50000 insert */ t values (1)",
        "drop table t",
        "call dynamic('insert t values (1)')",
    ] {
        assert!(matches!(reader.query(sql).error, Some(1142 | 1370)), "{sql}");
    }
    assert!(
        demo.http("POST /api/commands/shard-add", r#"{"shard":"commerce/-80"}"#).contains(" 401 ")
    );
    assert!(demo.http("PUT /api/vschema/commerce", "{}").contains(" 401 "));
}

#[tokio::test]
async fn tls_is_verified_on_both_sides() {
    let mut demo = Demo::shards(1);
    let [(cert, key), (stranger, _)] = ["good", "stranger"].map(|name| demo.certificate(name));
    let mut root = demo.root(LEFT);
    root.ok(&format!("set global ssl_cert = '{cert}', global ssl_key = '{key}', global ssl_ca = '{cert}', global require_secure_transport = on"));
    root.ok("alter instance reload tls");
    root.ok("flush privileges");
    demo.configure(
        "tls = { ca = 'good.pem' }",
        "[mysql.tls]\ncert = 'good.pem'\nkey = 'good.key'\nrequired = true",
    );
    assert_eq!(Client::connect(demo.port, APP).err().unwrap().error, Some(3159));
    let port = demo.port;
    let connect = |ca: &str| {
        let tls = SslOpts::default().with_root_certs(vec![std::path::PathBuf::from(ca).into()]);
        let options =
            OptsBuilder::default().ip_or_hostname("127.0.0.1").tcp_port(port).prefer_socket(false);
        Conn::new(
            options.user(Some("app")).pass(Some("app")).db_name(Some("commerce")).ssl_opts(tls),
        )
    };
    assert!(connect(&stranger).await.is_err());
    let mut connection = connect(&cert).await.unwrap();
    let (_, cipher): (String, String) =
        connection.query_first("show status like 'Ssl_cipher'").await.unwrap().unwrap();
    assert!(!cipher.is_empty());
    assert_eq!(
        connection
            .query_first::<String, _>("select repeat('x', 3000000)")
            .await
            .unwrap()
            .unwrap()
            .len(),
        3_000_000
    );

    demo.restart_gate(|config| config.replace("ca = 'good.pem'", "ca = 'stranger.pem'"));
    demo.wait_for_reason(LEFT, "certificate");
}
