//! The small interface behind which the topology is kept.

use anyhow::Result;
use async_trait::async_trait;

use super::mirror::Mirror;

/// A key under this prefix goes when the gate that created it does.
pub const LIVE: &str = "live/";

/// Identifies one write to one key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Version(pub u64);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub version: Version,
    pub value: Vec<u8>,
}

#[derive(Debug, Clone)]
pub struct Write {
    pub key: String,
    pub expected: Option<Version>,
    /// `None` deletes the key.
    pub value: Option<Vec<u8>>,
    /// Another key that must still be at this version.
    pub guard: Option<(&'static str, Version)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Swap {
    Done,
    /// The key or its guard is no longer at the expected version.
    Conflict,
}

/// Marks the error of a write that has certainly not happened, and never will.
#[derive(Debug, thiserror::Error)]
#[error("cannot write to the topology store")]
pub struct NotSent;

#[async_trait]
pub trait Store: Send + Sync {
    /// The last that is known of every key. It has all that this gate has read or written.
    fn mirror(&self) -> &Mirror;

    /// Asks the store itself.
    async fn get(&self, key: &str) -> Result<Option<Entry>>;

    /// Makes the mirror show all that any gate wrote before this call.
    async fn sync(&self) -> Result<()>;

    /// After any error but [`NotSent`] the write may still have happened.
    async fn swap(&self, write: Write) -> Result<Swap>;

    /// False once this gate's live keys may have expired.
    fn holds_lease(&self) -> bool;

    /// Gives up this gate's live keys at once.
    async fn close(&self);
}
