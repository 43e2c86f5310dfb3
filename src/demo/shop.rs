//! The demo's sample data. It goes in through the gate, as an application's would.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use mysql_async::OptsBuilder;

use super::KEYSPACE;
use crate::backend::admin::Admin;
use crate::catalog::Directory;
use crate::schema::vschema;

const VSCHEMA: &str = r#"{
  "sharded": true,
  "vindexes": { "hash": { "type": "hash" } },
  "tables": { "product": { "type": "reference" } }
}"#;

const TABLES: &str = "
CREATE TABLE IF NOT EXISTS product (
  sku VARCHAR(20) PRIMARY KEY, name VARCHAR(100) NOT NULL, price DECIMAL(10, 2) NOT NULL);
CREATE TABLE IF NOT EXISTS customer (
  id BIGINT AUTO_INCREMENT PRIMARY KEY, email VARCHAR(100) NOT NULL UNIQUE, city VARCHAR(50));
CREATE TABLE IF NOT EXISTS orders (
  customer_id BIGINT NOT NULL, id BIGINT AUTO_INCREMENT, sku VARCHAR(20) NOT NULL, quantity INT NOT NULL,
  PRIMARY KEY (customer_id, id), KEY (id),
  FOREIGN KEY (customer_id) REFERENCES customer (id), FOREIGN KEY (sku) REFERENCES product (sku));
INSERT IGNORE INTO product VALUES ('tea', 'Green tea', 4.50), ('mug', 'Stoneware mug', 12.00), ('pot', 'Teapot', 29.90)";

/// It can be repeated after an interruption.
pub async fn fill(directory: &Directory, gate: SocketAddr) -> Result<()> {
    vschema::apply(directory, KEYSPACE, VSCHEMA.as_bytes()).await?;
    let app = OptsBuilder::default()
        .ip_or_hostname(gate.ip().to_string())
        .tcp_port(gate.port())
        .db_name(Some(KEYSPACE));
    let mut app =
        Admin::open(app.user(Some("app")).pass(Some("app")), Duration::from_secs(60)).await?;
    let (cities, skus) = (["Lisbon", "Nairobi", "Osaka", "Quito"], ["tea", "mug", "pot"]);
    let customers: Vec<String> = (1..=20)
        .map(|id| format!("({id}, 'customer{id}@example.com', '{}')", cities[id % 4]))
        .collect();
    let orders: Vec<String> = (1..=50)
        .map(|id| format!("({}, {id}, '{}', {})", (id - 1) % 20 + 1, skus[id % 3], id % 4 + 1))
        .collect();
    let inserts = [("customer", customers), ("orders", orders)]
        .map(|(table, rows)| format!("INSERT IGNORE INTO {table} VALUES {}", rows.join(",")));
    for statement in TABLES.split(';').chain(inserts.iter().map(String::as_str)) {
        app.run(statement).await?;
    }
    Ok(())
}
