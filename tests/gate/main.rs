//! The gate against real MySQL servers.
#![allow(clippy::unwrap_used)]

mod access;
mod adopt;
mod bad_input;
mod binlog;
mod churn;
mod clients;
mod control_plane;
mod deployment;
mod drivers;
mod explicit_ids;
mod failover;
mod grpc;
mod healing;
mod layers;
mod leaks;
mod logs;
mod many_gates;
mod metadata_locks;
mod operations;
mod overload;
mod pools;
mod protocol;
mod real_servers;
mod recovery;
mod reference_copies;
mod reference_writes;
mod replicas;
mod reshard;
mod reshard_faults;
mod reshard_rows;
mod routing;
mod running;
mod samples;
mod stores;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod tables;
mod tap;
mod transactions;
mod upgrade;
mod values;
