//! A client's transaction over one or more shards. [`machine`] and [`ending`] decide, and do no
//! I/O; [`driver`] and [`atomic`] carry their steps out on the session's connections.

mod atomic;
mod driver;
mod ending;
mod machine;
mod obstacle;
#[cfg(test)]
mod tests;

pub use self::driver::{TxnDriver, spans_shards};
pub use self::machine::{Joining, Reply, SavepointVerb, Writing};
pub use self::obstacle::Obstacle;
use super::conns::ConnId;

/// The transaction of a session, whose participants are its connections.
pub type Transaction = machine::TxnMachine<ConnId>;
