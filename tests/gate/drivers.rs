//! The `mysql` client and mysql_async against the demo.

use std::process::Stdio;

use mysql_async::prelude::Queryable;
use mysql_async::{Pool, TxOpts};
use rustix::process::Signal;

use crate::support::demo::{Demo, signal};
use crate::support::harness::{LEFT, RIGHT};
use crate::support::process::gate_tool;

#[tokio::test]
async fn the_mysql_client_and_mysql_async_work() {
    let demo = Demo::start(&["--replicas", "0"]);
    let mysql = |sql: &str| {
        let mut command = gate_tool("mysql", demo.port);
        command.args(["--loose-commands", "-N", "-e", sql]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let output = mysql("use commerce; select city from customer where id = 4; use commerce:80-; select database();\nstatus").wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.starts_with("Lisbon\ncommerce\n") && text.contains("-shardgate"), "{output:?}");

    let ids = "select id from customer where id in (1, 4) order by id;";
    let quoted = format!(
        "use `commerce:80-`; {ids} use commerce; {ids} use `commerce:-80`; {ids} use `commerce`; {ids}"
    );
    let output = mysql(&quoted).wait_with_output().unwrap();
    assert_eq!(output.stdout, b"4\n1\n4\n1\n1\n4\n", "{output:?}");

    let sleeper = mysql("select id from commerce.customer where sleep(600) = 0");
    [LEFT, RIGHT].iter().for_each(|tablet| demo.wait_for_running(tablet, "sleep(600)", 1));
    signal(sleeper.id(), Signal::INT);
    assert!(String::from_utf8_lossy(&sleeper.wait_with_output().unwrap().stderr).contains("1317"));
    [LEFT, RIGHT].iter().for_each(|tablet| demo.wait_for_running(tablet, "sleep(600)", 0));

    let pool = Pool::new(
        format!("mysql://app:app@127.0.0.1:{}/commerce?prefer_socket=false", demo.port).as_str(),
    );
    let mut transaction = pool.start_transaction(TxOpts::default()).await.unwrap();
    transaction
        .exec_drop(
            "insert into customer (email, city) values (?, ?)",
            ("zoë@example.com", None::<String>),
        )
        .await
        .unwrap();
    let id = transaction.last_insert_id().unwrap();
    let orders = [(id, "tea"), (1, "pot"), (4, "mug")];
    transaction
        .exec_batch("insert into orders (customer_id, sku, quantity) values (?, ?, 9)", orders)
        .await
        .unwrap();
    transaction.commit().await.unwrap();
    let mut connection = pool.get_conn().await.unwrap();
    let mut found: Vec<(u64, String)> = connection
        .exec("select customer_id, sku from orders where quantity = ?", (9,))
        .await
        .unwrap();
    found.sort();
    assert_eq!(found, [(1, "pot".into()), (4, "mug".into()), (21, "tea".into())]);
    drop(connection);
    pool.disconnect().await.unwrap();
}
