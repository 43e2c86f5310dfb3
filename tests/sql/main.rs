//! SQL across shards, against one plain MySQL that holds the same rows.
#![allow(clippy::unwrap_used)]

mod cases;
#[allow(dead_code)]
#[path = "../support/client.rs"]
mod client;
mod compare;
#[allow(dead_code)]
#[path = "../support/demo.rs"]
mod demo;
mod differences;
mod generated;
mod generator;
#[allow(dead_code)]
#[path = "../gate/harness.rs"]
mod harness;
mod limits;
mod locks;
mod schema;
#[path = "../support/tpch.rs"]
mod tpch;
mod workload;
