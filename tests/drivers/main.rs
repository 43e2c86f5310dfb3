//! Real drivers, ORMs and tools, each through its usual set-up. `make test-all` runs these.
#![allow(clippy::unwrap_used)]

mod dump;
#[path = "../support/mod.rs"]
mod support;
mod sysbench;

use std::process::Command;

use sqlx::{Executor, MySqlPool};

use crate::support::demo::Demo;
use crate::support::jars;
use crate::support::process::succeed;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/drivers");

fn python(demo: &Demo, script: &str) {
    let mut python = Command::new(std::env::var("PYTHON").unwrap_or("python3".into()));
    assert_eq!(
        succeed(python.arg(format!("{FOLDER}/{script}")).arg(demo.port.to_string())),
        "done\n"
    );
}

#[test]
fn drivers_and_sqlalchemy_work_on_a_sharded_keyspace() {
    let demo = Demo::start(&["--replicas", "0"]);
    for script in ["use_pymysql.py", "use_connector.py", "use_sqlalchemy.py"] {
        python(&demo, script);
    }
    for (program, script) in
        [("php", "use_mysqli.php"), ("php", "use_pdo.php"), ("ruby", "use_mysql2.rb")]
    {
        let arguments = [format!("{FOLDER}/{script}"), demo.port.to_string()];
        assert_eq!(succeed(Command::new(program).args(arguments)), "done\n");
    }
    tokio::runtime::Runtime::new().unwrap().block_on(use_sqlx(demo.port)).unwrap();
    let port = demo.port.to_string();
    let mariadb =
        std::env::var("MARIADB_JAR").unwrap_or("/usr/share/java/mariadb-java-client.jar".into());
    for (maker, jar) in [("mariadb", mariadb), ("mysql", jars::bundled(&["mysql-connector-j-"]))] {
        let arguments = ["-cp", &jar, &format!("{FOLDER}/UseConnectorJ.java"), &port, maker];
        assert_eq!(succeed(Command::new("java").args(arguments)), "done\n");
    }
    // Debian keeps the sources of Go's libraries there.
    let libraries = std::env::var("GOPATH").unwrap_or("/usr/share/gocode".into());
    let mut go = Command::new("go");
    go.envs([("GO111MODULE", "off"), ("CGO_ENABLED", "0"), ("GOPATH", &libraries)]);
    assert_eq!(succeed(go.args(["run", &format!("{FOLDER}/use_go.go"), &port])), "done\n");
}

async fn use_sqlx(port: u16) -> sqlx::Result<()> {
    let url = |password| format!("mysql://app:{password}@127.0.0.1:{port}/commerce");
    assert!(MySqlPool::connect(&url("wrong")).await.unwrap_err().to_string().contains("1045"));
    let pool = MySqlPool::connect(&url("app")).await?;
    let (mut transaction, mut ids) = (pool.begin().await?, Vec::new());
    for email in ["c", "a", "d", "b"] {
        let insert =
            sqlx::query("insert into customer (email, city) values (?, 'Graz')").bind(email);
        ids.push(transaction.execute(insert).await?.last_insert_id() as i64);
    }
    transaction.commit().await?;
    let page =
        sqlx::query_as("select id, email from customer where city = ? order by email limit ?");
    let page: Vec<(i64, String)> = page.bind("Graz").bind(2).fetch_all(&pool).await?;
    assert_eq!(page, [(ids[1], "a".into()), (ids[3], "b".into())]);
    let pairs = sqlx::query_scalar::<_, i64>(
        "select count(*) from customer a join customer b using (city) where a.id = ?",
    );
    assert_eq!(pairs.bind(ids[0]).fetch_one(&pool).await?, 4);
    pool.close().await;
    Ok(())
}
