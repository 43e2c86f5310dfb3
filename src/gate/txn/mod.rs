//! A client's transaction over one or more shards. [`machine`] and [`ending`] decide, and do no
//! I/O; [`driver`] carries their steps out on the session's connections.

mod driver;
mod ending;
mod machine;
#[cfg(test)]
mod tests;

pub use self::driver::{TxnDriver, spans_shards};
pub use self::machine::{Reply, SavepointVerb};
use super::conns::ConnId;

/// The transaction of a session, whose participants are its connections.
pub type Transaction = machine::TxnMachine<ConnId>;
