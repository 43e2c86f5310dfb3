//! SQL across shards, against one plain MySQL that holds the same rows.
#![allow(clippy::unwrap_used)]

mod ddl;
mod differences;
mod functions;
mod generated;
mod generator;
mod letter_case;
mod limits;
mod load_data;
mod locks;
mod parameters;
mod schema;
mod schema_reads;
mod scratch;
#[path = "../support/mod.rs"]
mod support;
mod workload;
