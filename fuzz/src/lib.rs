//! What the fuzz targets do with their bytes. It compiles the modules that read untrusted input
//! once more, without the rest of the gate, so that the instrumented build is small.
#![allow(dead_code, unused_imports, reason = "the gate uses more of these modules")]

#[path = "../../src/binlog/mod.rs"]
mod binlog;
#[path = "../../src/net/compression.rs"]
mod compression;
#[path = "../../src/document.rs"]
mod document;
#[path = "../../src/gtid.rs"]
mod gtid;
#[path = "../../src/net/link.rs"]
mod link;
#[path = "../../src/routing/mod.rs"]
mod routing;
#[path = "../../src/sql/mod.rs"]
mod sql;
#[path = "../../src/net/transport.rs"]
mod transport;
#[path = "../../src/wire/mod.rs"]
mod wire;

pub mod events;
pub mod packets;
pub mod statements;
