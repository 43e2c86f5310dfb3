//! Connections to MySQL: pooled ones that carry clients' statements, and the gate's own.

pub mod access;
pub mod admin;
pub mod connection;
pub mod decisions;
pub mod entries;
pub mod exchange;
pub mod failure;
pub mod login;
pub mod pool;
pub mod semi_sync;
pub mod settings;
pub mod statements;
