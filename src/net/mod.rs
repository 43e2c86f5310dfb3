//! A MySQL connection's socket and buffers, the same toward clients and toward servers.

mod link;
pub mod tls;
mod transport;

pub use link::{Interrupt, Link, ReadError};
