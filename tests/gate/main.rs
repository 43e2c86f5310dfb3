//! The gate against real MySQL servers.
#![allow(clippy::unwrap_used)]

mod access;
mod adopt;
mod bad_input;
mod binlog;
mod cases;
mod churn;
#[path = "../support/client.rs"]
mod client;
#[path = "../support/consumer.rs"]
mod consumer;
#[path = "../support/demo.rs"]
mod demo;
mod drivers;
#[path = "../support/etcd.rs"]
mod etcd;
mod failover;
#[path = "../support/gates.rs"]
mod gates;
mod grpc;
mod harness;
mod layers;
mod ledger;
mod many_gates;
mod operations;
mod pools;
mod protocol;
mod recovery;
#[path = "../support/relay.rs"]
mod relay;
mod replicas;
mod reshard;
mod reshard_faults;
mod reshard_rows;
mod routing;
mod running;
mod samples;
mod stores;
mod streams;
mod tables;
mod tap;
mod transactions;
mod values;
