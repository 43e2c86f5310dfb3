//! Decides which shards a statement needs. A plan is data: it is made once for a shape of
//! statement, holds no value and no shard, and can be made again at any time.

pub mod cache;
mod colocate;
pub mod constraints;
pub mod explain;
pub mod forecast;
pub mod gather;
pub mod image;
pub mod insert;
pub mod key;
pub mod lookup;
pub mod merge;
pub mod model;
pub mod op;
pub mod plan;
pub mod planner;
pub mod point;
pub mod program;
pub mod program_writes;
pub mod range;
pub mod redirect;
pub mod schema;
mod scope;
pub mod shard_key;
pub mod site;
pub mod sizes;
mod stored;
pub mod table;
pub mod view;
pub mod vindex;
pub mod vschema;

#[cfg(any(test, feature = "internals"))]
pub mod sample;
#[cfg(test)]
mod tests;
