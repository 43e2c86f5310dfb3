//! The store for one gate: a folder with one JSON file for each record.
//! A write is synced and renamed into place before it counts, so a crash leaves old or new.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use parking_lot::Mutex;

use super::mirror::Mirror;
use super::store::{Entry, LIVE, NotSent, Store, Swap, Version, Write};

#[derive(Debug, Clone)]
pub struct FileStore(Arc<Folder>);

#[derive(Debug)]
struct Folder {
    root: PathBuf,
    mirror: Mirror,
    /// Held through a write. Versions need not outlive the process, which is the only writer.
    writing: Mutex<()>,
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
        let mirror = Mirror::default();
        mirror.replace(0, 0, entries);
        let writing = Mutex::default();
        Ok(Self(Arc::new(Folder { root: root.into(), mirror, writing, _lock: lock })))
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
    fn swap(&self, Write { key, expected, value, guard }: Write) -> Result<Swap> {
        let _writing = self.writing.lock();
        if self.mirror.version(&key) != expected
            || guard.is_some_and(|(key, version)| self.mirror.version(key) != Some(version))
        {
            return Ok(Swap::Conflict);
        }
        if !key.starts_with(LIVE) && (value.is_some() || expected.is_some()) {
            let path = self.root.join(format!("{key}.json"));
            let place = || path.display().to_string();
            replace(&path, value.as_deref()).with_context(place).context(NotSent)?;
            sync_parent(&path).with_context(place)?;
        }
        self.mirror.apply([(self.mirror.revision() + 1, key, value)]);
        Ok(Swap::Done)
    }
}

/// Durably replaces a file, or with `None` deletes it.
pub fn save(path: &Path, content: Option<&[u8]>) -> io::Result<()> {
    replace(path, content)?;
    sync_parent(path)
}

/// After an error the file is as it was.
fn replace(path: &Path, content: Option<&[u8]>) -> io::Result<()> {
    match content {
        Some(content) => {
            path.parent().map_or(Ok(()), create_folder)?;
            let mut draft = path.as_os_str().to_owned();
            draft.push(".draft");
            let mut file = File::create(&draft)?;
            file.write_all(content)?;
            file.sync_all()?;
            fs::rename(draft, path)
        }
        None => fs::remove_file(path),
    }
}

#[async_trait]
impl Store for FileStore {
    fn mirror(&self) -> &Mirror {
        &self.0.mirror
    }

    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        Ok(self.0.mirror.get(key))
    }

    async fn sync(&self) -> Result<()> {
        Ok(())
    }

    async fn swap(&self, write: Write) -> Result<Swap> {
        let folder = self.0.clone();
        tokio::task::spawn_blocking(move || folder.swap(write)).await?
    }

    fn holds_lease(&self) -> bool {
        true
    }

    async fn close(&self) {}
}
