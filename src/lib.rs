//! shardgate makes many stock MySQL servers look like one. It is a program, not a library: its
//! interfaces are its command line, its config file, SQL and HTTP.

mod admin;
mod advice;
mod backend;
#[cfg_attr(
    not(feature = "internals"),
    allow(dead_code, unused_imports, reason = "tests use more of it")
)]
mod binlog;
mod buffer;
mod catalog;
mod cli;
mod clock;
mod cold;
mod config;
mod control;
mod demo;
mod document;
mod fault;
mod gate;
mod grpc;
mod gtid;
mod health;
mod net;
#[cfg(test)]
mod proptests;
mod routing;
mod schema;
mod serve;
mod sql;
mod task;
mod topology;
mod vstream;
mod wire;
mod workflow;
mod xa;

/// Runs the `shardgate` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}

/// For this crate's own tests and benchmarks. Anything here may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::backend::access::{BackendSettings, Credentials, Secret};
    pub use crate::backend::pool::Pool;
    pub use crate::buffer::machine::{Cause, State as BufferState};
    pub use crate::config::Config;
    pub use crate::demo::install::{Mysqld, find_etcd};
    pub use crate::demo::layout::reserve_port;
    pub use crate::gate::listener::attend;
    pub use crate::grpc::api as vitess;
    pub use crate::gtid::GtidSet;
    pub use crate::health::HealthSettings;
    pub use crate::health::probe::{Mode, Observation, Replication};
    pub use crate::health::shard::{Shard, TabletHealth};
    pub use crate::health::state::ShardIntent;
    pub use crate::routing::cache::PlanCache;
    pub use crate::routing::key::Charsets;
    pub use crate::routing::op::Op;
    pub use crate::routing::planner::Context;
    pub use crate::routing::range::{ShardMap, ShardName};
    pub use crate::routing::sample::catalog;
    pub use crate::serve::start;
    pub use crate::sql::lexer::{Dialect, Token};
    pub use crate::sql::split::next_statement;
    pub use crate::sql::text::Text;
    pub use crate::sql::value::Value;
    pub use crate::topology::Topology;
    pub use crate::topology::etcd::{EtcdSettings, EtcdStore};
    pub use crate::topology::file::FileStore;
    pub use crate::topology::live::Holder;
    pub use crate::topology::names::TabletType;
    pub use crate::topology::records::Counter;
    pub use crate::topology::store::{Store, Swap, Write};
    pub use crate::wire::rows::{Column as ResultColumn, Rows};

    pub mod binlog {
        pub use crate::binlog::*;
    }
}
