//! The store for one gate: a folder with one JSON file for each record.
//! A write is synced and renamed into place before it counts, so a crash leaves old or new.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::store::{Entry, Store, Swap, Version};

#[derive(Debug, Clone)]
pub struct FileStore(Arc<Folder>);

#[derive(Debug)]
struct Folder {
    root: PathBuf,
    entries: RwLock<BTreeMap<String, Entry>>,
    /// Held through a write. Versions need not outlive the process, which is the only writer.
    last_version: Mutex<u64>,
    changes: watch::Sender<()>,
    _lock: File,
}

impl FileStore {
    pub fn open(root: &Path) -> io::Result<Self> {
        create_folder(root)?;
        let lock = File::create(root.join("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::other("another gate is using it; a folder serves one gate")
            }
            TryLockError::Error(error) => error,
        })?;
        let mut entries = BTreeMap::new();
        read_folder(root, "", &mut entries)?;
        Ok(Self(Arc::new(Folder {
            root: root.into(),
            entries: RwLock::new(entries),
            last_version: Mutex::new(0),
            changes: watch::Sender::new(()),
            _lock: lock,
        })))
    }
}

fn read_folder(
    folder: &Path,
    prefix: &str,
    entries: &mut BTreeMap<String, Entry>,
) -> io::Result<()> {
    for item in fs::read_dir(folder)? {
        let item = item?;
        let name = format!("{prefix}{}", item.file_name().to_string_lossy());
        if item.file_type()?.is_dir() {
            read_folder(&item.path(), &format!("{name}/"), entries)?;
        } else if let Some(key) = name.strip_suffix(".json") {
            entries
                .insert(key.into(), Entry { version: Version(0), value: fs::read(item.path())? });
        }
    }
    Ok(())
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

fn create_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() || folder.as_os_str().is_empty() {
        return Ok(());
    }
    folder.parent().map_or(Ok(()), create_folder)?;
    fs::create_dir(folder)?;
    sync_parent(folder)
}

impl Folder {
    fn swap(
        &self,
        key: String,
        expected: Option<Version>,
        value: Option<Vec<u8>>,
    ) -> io::Result<Swap> {
        let mut last_version = self.last_version.lock();
        if self.entries.read().get(&key).map(|entry| entry.version) != expected {
            return Ok(Swap::Conflict);
        }
        let path = self.root.join(format!("{key}.json"));
        match &value {
            Some(value) => {
                path.parent().map_or(Ok(()), create_folder)?;
                let draft = path.with_extension("draft");
                let mut file = File::create(&draft)?;
                file.write_all(value)?;
                file.sync_all()?;
                fs::rename(draft, &path)?;
            }
            None if expected.is_none() => return Ok(Swap::Done),
            None => fs::remove_file(&path)?,
        }
        sync_parent(&path)?;
        *last_version += 1;
        match value {
            Some(value) => {
                self.entries.write().insert(key, Entry { version: Version(*last_version), value })
            }
            None => self.entries.write().remove(&key),
        };
        self.changes.send_replace(());
        Ok(Swap::Done)
    }
}

#[async_trait]
impl Store for FileStore {
    async fn get(&self, key: &str) -> io::Result<Option<Entry>> {
        Ok(self.0.entries.read().get(key).cloned())
    }

    async fn list(&self, prefix: &str) -> io::Result<Vec<(String, Entry)>> {
        let entries = self.0.entries.read();
        let under =
            entries.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        Ok(under.map(|(key, entry)| (key.clone(), entry.clone())).collect())
    }

    async fn swap(
        &self,
        key: &str,
        expected: Option<Version>,
        value: Option<Vec<u8>>,
    ) -> io::Result<Swap> {
        let (folder, key) = (self.0.clone(), key.to_owned());
        tokio::task::spawn_blocking(move || folder.swap(key, expected, value)).await?
    }

    fn watch(&self) -> watch::Receiver<()> {
        self.0.changes.subscribe()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stale_write_conflicts_and_a_good_one_survives_reopening() {
        let folder = tempfile::tempdir().unwrap();
        let store = FileStore::open(folder.path()).unwrap();
        assert!(FileStore::open(folder.path()).unwrap_err().to_string().contains("another gate"));
        let changes = store.watch();
        assert_eq!(store.swap("a/-80", None, Some(b"1".into())).await.unwrap(), Swap::Done);
        assert!(changes.has_changed().unwrap());
        let first = store.get("a/-80").await.unwrap().map(|entry| entry.version);
        assert_eq!(store.swap("a/-80", first, Some(b"2".into())).await.unwrap(), Swap::Done);
        assert_eq!(store.swap("a/-80", first, None).await.unwrap(), Swap::Conflict);
        assert_eq!(store.swap("a/-80", None, Some(b"3".into())).await.unwrap(), Swap::Conflict);
        drop(store);
        let listed = FileStore::open(folder.path()).unwrap().list("a/").await.unwrap();
        assert_eq!(
            listed.iter().map(|(key, entry)| (&**key, &*entry.value)).collect::<Vec<_>>(),
            [("a/-80", &b"2"[..])]
        );
    }
}
