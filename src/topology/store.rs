//! The small interface behind which the topology is kept.

use std::io;

use async_trait::async_trait;
use tokio::sync::watch;

/// Identifies one write to one key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Version(pub u64);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub version: Version,
    pub value: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Swap {
    Done,
    /// The key is no longer at the expected version.
    Conflict,
}

#[async_trait]
pub trait Store: Send + Sync {
    async fn get(&self, key: &str) -> io::Result<Option<Entry>>;

    /// Every entry under `prefix` as of one moment, in order of key.
    async fn list(&self, prefix: &str) -> io::Result<Vec<(String, Entry)>>;

    /// Durably writes the key, or with `None` deletes it, if it is still at `expected`.
    async fn swap(
        &self,
        key: &str,
        expected: Option<Version>,
        value: Option<Vec<u8>>,
    ) -> io::Result<Swap>;

    /// Ticks after every write.
    fn watch(&self) -> watch::Receiver<()>;
}
