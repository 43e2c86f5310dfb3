//! One shard's servers: what to do to them, and the doing. The decisions are pure, and the
//! reconciler reaches the world only through traits, so the simulation runs both.

mod branches;
pub mod decide;
pub mod election;
pub mod emergency;
mod events;
pub mod live;
pub mod rebuild;
pub mod reconciler;
pub mod reparent;
pub mod resolver;
pub mod risk;
pub mod server;
pub mod unacknowledged;
mod watch_only;
pub mod watchdog;
