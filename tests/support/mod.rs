//! What the tests and the benchmarks share.
#![allow(dead_code, reason = "each uses a part")]

pub mod bank;
pub mod book;
pub mod client;
pub mod consumer;
pub mod demo;
pub mod disk;
pub mod etcd;
pub mod gates;
pub mod harness;
pub mod jars;
pub mod ledger;
pub mod migrations;
pub mod plans;
pub mod process;
pub mod relay;
pub mod scribes;
pub mod tpch;
pub mod twins;
