//! The gate against real MySQL servers.
#![allow(clippy::unwrap_used)]

mod access;
mod bad_input;
mod cases;
#[path = "../support/client.rs"]
mod client;
#[path = "../support/demo.rs"]
mod demo;
mod drivers;
mod failover;
mod harness;
mod layers;
mod operations;
mod pools;
mod protocol;
mod replicas;
mod routing;
mod tables;
mod transactions;
