//! One tablet's binlog from a position on, with the rows of each XA transaction where it commits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::branches::{Branches, Missing};
use super::journal::SIDECAR;
use super::picker::TabletPicker;
use super::source::Source;
use crate::backend::pool::Pool;
use crate::binlog::{self, AtEnd, Decoder, Item, Xa};
use crate::gtid::{Gtid, GtidSet};
use crate::wire::codec::MAX_FRAME;
use crate::wire::error::ServerError;

const HEARTBEAT: Duration = Duration::from_millis(250);
/// How many of each server's last transactions are searched for a prepare, in turn. The first
/// searches keep to the server that has committed it, since another's may lie many files back.
const SEARCHES: [(u64, bool); 5] =
    [(64, true), (4096, true), (4096, false), (1 << 18, false), (u64::MAX, false)];

/// One connection that is being sent a binlog.
struct Dump {
    source: Source,
    decoder: Decoder,
    /// Whether the next frame goes on with the last one's packet.
    continued: bool,
}

impl Dump {
    async fn start(mut source: Source, position: &GtidSet, keyspace: &str) -> Result<Self> {
        source.start_dump(position, AtEnd::Wait, HEARTBEAT).await?;
        let keyspace = keyspace.to_owned();
        let decoder = Decoder::new(move |database, table| {
            database == keyspace || (database, table) == (SIDECAR, "journal")
        });
        Ok(Self { source, decoder, continued: false })
    }

    /// `None` when more bytes are needed.
    fn pull(&mut self) -> Result<Option<Item>> {
        loop {
            if let Some(item) = self.decoder.pull()? {
                return Ok(Some(item));
            }
            let Some(frame) = self.source.connection.link.frame() else { return Ok(None) };
            match (std::mem::replace(&mut self.continued, frame.len() == MAX_FRAME), frame) {
                (true, event) | (false, [0, event @ ..]) => self.decoder.push(event),
                (false, [0xff, ..]) => return Err(ServerError::parse(frame)?.into()),
                _ => return Err(anyhow!("it ended the binlog")),
            }
        }
    }

    async fn fill(&mut self) -> Result<()> {
        self.source.connection.link.fill().await.context("connection lost")
    }
}

pub enum Pulled {
    /// Never an [`Item::Xa`].
    Item(Item),
    NeedsBytes,
    NeedsLookBack(Missing),
}

pub struct Reader {
    pub pool: Arc<Pool>,
    dump: Dump,
    branches: Branches,
    due: VecDeque<Item>,
    /// A second dump, which brings the rows of a branch that was too large to keep.
    rereading: Option<(Dump, Gtid, bool)>,
}

impl Reader {
    pub async fn start(source: Source, position: &GtidSet, keyspace: &str) -> Result<Self> {
        Ok(Self {
            pool: source.pool.clone(),
            dump: Dump::start(source, position, keyspace).await?,
            branches: Branches::default(),
            due: VecDeque::new(),
            rereading: None,
        })
    }

    /// Makes this the next item again.
    pub fn put_back(&mut self, item: Item) {
        self.due.push_front(item);
    }

    pub fn pull(&mut self) -> Result<Pulled> {
        loop {
            if let Some(item) = self.due.pop_front() {
                return Ok(Pulled::Item(item));
            }
            let dump = self.rereading.as_mut().map_or(&mut self.dump, |(dump, ..)| dump);
            let Some(item) = dump.pull()? else { return Ok(Pulled::NeedsBytes) };
            let Some((_, wanted, is_inside)) = &mut self.rereading else {
                match self.branches.handle(item, &mut self.due) {
                    Some(missing) => return Ok(Pulled::NeedsLookBack(missing)),
                    None => continue,
                }
            };
            match item {
                Item::Begin { gtid, .. } => *is_inside = gtid == *wanted,
                Item::Rows { .. } if *is_inside => return Ok(Pulled::Item(item)),
                Item::Commit if *is_inside => self.rereading = None,
                _ => {}
            }
        }
    }

    pub async fn fill(&mut self) -> Result<()> {
        self.rereading.as_mut().map_or(&mut self.dump, |(dump, ..)| dump).fill().await
    }

    /// Gets what the transaction `open` commits. `position` is that before it.
    pub async fn look_back(
        &mut self,
        picker: &TabletPicker,
        missing: Missing,
        position: &GtidSet,
        open: &Gtid,
    ) -> Result<()> {
        metrics::counter!("shardgate_stream_look_backs_total").increment(1);
        let mut missing = Some(missing);
        if let Some(Missing::Prepare(xid)) =
            missing.take_if(|own| matches!(own, Missing::Prepare(_)))
        {
            self.branches = Self::find_prepare(&self.pool, picker, &xid, position, open).await?;
            missing = self.branches.handle(Item::Xa(Xa::Commit(xid)), &mut self.due);
        }
        if let Some(Missing::Rows(gtid)) = missing {
            let source = Source::connect(&picker.engine, &self.pool).await?;
            let mut prepare = GtidSet::default();
            prepare.insert(&gtid);
            let dump = Dump::start(source, &position.minus(&prepare), &picker.id.keyspace).await?;
            self.rereading = Some((dump, gtid, false));
        }
        Ok(())
    }

    /// Reads ever more of the binlog before `open` again, and returns the branches that are prepared there.
    async fn find_prepare(
        pool: &Arc<Pool>,
        picker: &TabletPicker,
        xid: &str,
        position: &GtidSet,
        open: &Gtid,
    ) -> Result<Branches> {
        let mut searched = GtidSet::default();
        for (count, is_own) in SEARCHES {
            let mut source = Source::connect(&picker.engine, pool).await?;
            let [purged] = source.row("SELECT @@global.gtid_purged").await?;
            let mut window = position.latest(count).minus(&purged.parse()?);
            if is_own {
                window = window.of_server(&open.source);
            }
            if searched.contains(&window) {
                continue;
            }
            let mut dump =
                Dump::start(source, &position.minus(&window), &picker.id.keyspace).await?;
            let mut branches = Branches::default();
            loop {
                match dump.pull()? {
                    None => dump.fill().await?,
                    Some(Item::Begin { gtid, .. }) if gtid == *open => break,
                    // These transactions have been given already.
                    Some(item) => drop(branches.handle(item, &mut VecDeque::new())),
                }
            }
            if branches.has(xid) {
                return Ok(branches);
            }
            searched = window;
        }
        Err(binlog::Error::PrepareMissing.into())
    }
}
