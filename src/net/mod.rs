//! A MySQL connection's socket and buffers, the same toward clients and toward servers.

pub mod door;
mod link;
pub mod tls;
pub mod transport;

pub use link::{Interrupt, Link, ReadError};
