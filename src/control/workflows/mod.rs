//! The controller's side of every workflow. All kinds have one [`runner`], one [`switch`] with one
//! [`cutover`], one diff and one way to end. They differ in how they are created, and in their fence.

pub mod cutover;
mod ending;
mod handle;
mod live_cutover;
mod migrations;
mod move_tables;
mod rekey;
mod reshard;
pub mod runner;
pub mod shard_fence;
mod switch;
pub mod table_fence;
mod tables;
mod vdiff;
