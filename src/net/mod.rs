//! Sockets and TLS: a MySQL connection's buffers, the same toward clients and toward servers, and
//! the listener of the HTTP and gRPC ports.

mod compression;
mod link;
pub mod listener;
pub mod tls;
pub mod transport;

pub use link::{Interrupt, Link, ReadError};
