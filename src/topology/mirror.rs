//! A store's keys in memory. Reading them never waits, and works while the store is down.

use std::collections::BTreeMap;

use parking_lot::RwLock;
use tokio::sync::watch;

use super::store::{Entry, Version};

#[derive(Debug, Default)]
pub struct Mirror {
    entries: RwLock<BTreeMap<String, Entry>>,
    /// The number of the last write that it shows.
    revision: watch::Sender<u64>,
}

impl Mirror {
    pub fn get(&self, key: &str) -> Option<Entry> {
        self.entries.read().get(key).cloned()
    }

    pub fn version(&self, key: &str) -> Option<Version> {
        self.entries.read().get(key).map(|entry| entry.version)
    }

    /// Reads every entry under `prefix` as of one moment, in order of key.
    pub fn scan<T>(&self, prefix: &str, read: impl Fn(&str, &Entry) -> T) -> Vec<T> {
        let entries = self.entries.read();
        let under =
            entries.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        under.map(|(key, entry)| read(key, entry)).collect()
    }

    pub fn revision(&self) -> u64 {
        *self.revision.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<u64> {
        self.revision.subscribe()
    }

    /// Applies, as one step, those of these writes that it does not show yet.
    pub fn apply(&self, writes: impl IntoIterator<Item = (u64, String, Option<Vec<u8>>)>) {
        let mut entries = self.entries.write();
        let (known, mut last) = (self.revision(), None);
        for (revision, key, value) in writes.into_iter().filter(|write| write.0 > known) {
            match value {
                Some(value) => entries.insert(key, Entry { version: Version(revision), value }),
                None => entries.remove(&key),
            };
            last = Some(revision);
        }
        last.map(|revision| self.revision.send_replace(revision));
    }

    /// Takes a listing of every key, unless it has moved past that since it showed `before`.
    /// A listing older than `before` is from a store that was restored, and is taken.
    pub fn replace(&self, before: u64, revision: u64, listing: BTreeMap<String, Entry>) {
        let mut entries = self.entries.write();
        if revision >= self.revision() || revision < before {
            *entries = listing;
            self.revision.send_replace(revision);
        }
    }
}
