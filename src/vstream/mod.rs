//! The stream engine: a shard's changes in order, from whichever healthy tablet has them.
//!
//! A [`tail`] reads the binlog and changes tablet; a [`feed`] shares one tail among subscribers; a
//! [`shard_stream`] makes one consumer's events of one shard, with the copy; [`merge`] joins the shard streams.

mod branches;
mod copy;
mod cursor;
mod durability;
pub mod error;
mod feed;
pub mod filter;
pub mod fitness;
pub mod journal;
pub mod json;
pub mod merge;
pub mod picker;
pub mod placer;
pub mod position;
pub mod ranking;
mod reader;
mod row_filter;
pub mod shard_stream;
pub mod source;
pub mod tail;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use self::feed::Feed;
use crate::catalog::Directory;
use crate::topology::ShardId;
use crate::topology::names::TabletAlias;

/// How often waiting parts look at the tablets' health again.
const TICK: Duration = Duration::from_millis(100);

pub struct Engine {
    pub directory: Arc<Directory>,
    /// Streams and workflows run here, away from probes and queries.
    pub runtime: Handle,
    max_streams: usize,
    /// Oldest first.
    feeds: Mutex<Vec<Weak<Feed>>>,
    streams: Mutex<Vec<Weak<Report>>>,
}

/// What `status` says of one stream.
struct Report {
    consumer: String,
    shard_streams: Mutex<BTreeMap<ShardId, Arc<Mutex<ShardStreamStatus>>>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ShardStreamStatus {
    pub tablet: Option<TabletAlias>,
    /// The table whose rows it is copying.
    pub copying: Option<String>,
    /// Why it has no tablet.
    pub reason: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StreamStatus {
    pub consumer: String,
    pub shards: BTreeMap<ShardId, ShardStreamStatus>,
}

/// A task that ends when this is dropped.
pub type Task = AbortOnDropHandle<()>;

impl Engine {
    pub fn new(directory: Arc<Directory>, runtime: Handle, max_streams: usize) -> Arc<Self> {
        Arc::new(Self {
            directory,
            runtime,
            max_streams,
            feeds: Mutex::default(),
            streams: Mutex::default(),
        })
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> Task {
        AbortOnDropHandle::new(self.runtime.spawn(work))
    }

    pub fn status(&self) -> Vec<StreamStatus> {
        let status = |report: Arc<Report>| StreamStatus {
            consumer: report.consumer.clone(),
            shards: report
                .shard_streams
                .lock()
                .iter()
                .map(|(id, shard_stream)| (id.clone(), shard_stream.lock().clone()))
                .collect(),
        };
        self.streams.lock().iter().filter_map(Weak::upgrade).map(status).collect()
    }

    /// How many binlog readers there are.
    pub fn readers(&self) -> usize {
        self.feeds.lock().iter().filter(|feed| feed.strong_count() > 0).count()
    }
}
