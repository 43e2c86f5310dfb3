//! Checks a consumer's request, and finds where each of its shards starts.

use std::sync::Arc;

use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::Stream;
use crate::gate::accounts::Account;
use crate::topology::ShardId;
use crate::topology::names::TabletType;
use crate::vstream::error::{Kind, Result};
use crate::vstream::filter::{Filter, Pattern};
use crate::vstream::fitness::check_not_discarded;
use crate::vstream::picker::TabletPicker;
use crate::vstream::position::{CURRENT, Position, ShardPosition, TableCopy};
use crate::vstream::ranking::{Candidate, Preference};
use crate::vstream::shard_stream::ShardStream;
use crate::vstream::{Engine, Report, ShardStreamStatus};

pub struct Request {
    pub consumer: String,
    /// `None` may read everything.
    pub account: Option<Arc<Account>>,
    pub vgtid: Vec<ShardPosition>,
    pub filter: Filter,
    /// With no type, replicas; or the primary of a shard that has none.
    pub preference: Preference,
    /// Empty for all that the filter lets through.
    pub tables_to_copy: Vec<Pattern>,
    pub minimize_skew: bool,
    pub stop_on_reshard: bool,
}

/// Spells out `/regex` and empty keyspaces and shards.
fn expand(engine: &Engine, request: &Request) -> Result<Vec<(ShardId, ShardPosition)>> {
    let (snapshot, mut shards) = (engine.directory.topology.snapshot(), Vec::<(ShardId, _)>::new());
    let may_read = |name: &str| {
        request.account.as_ref().is_none_or(|account| account.permission(name).is_some())
    };
    for entry in &request.vgtid {
        let (name, is_fresh) =
            (&entry.keyspace, entry.gtids()?.is_none() && entry.table_p_ks.is_empty());
        let pattern = Pattern::new(if name.is_empty() { "/" } else { name })?;
        match (&pattern, entry.shard.is_empty()) {
            _ if name.is_empty() && entry.gtid != CURRENT => {
                return Err(Kind::Invalid.with("all keyspaces can be streamed only from `current`"));
            }
            (Pattern::Regex(_), _) | (_, true) if !is_fresh => {
                return Err(Kind::Invalid.with("a position needs its keyspace and its shard"));
            }
            (Pattern::Name(_), _) if !may_read(name) => {
                return Err(
                    Kind::Denied.with(format!("this account may not read keyspace `{name:.200}`"))
                );
            }
            _ => {}
        }
        let before = shards.len();
        for (keyspace, record) in
            snapshot.keyspaces.iter().filter(|(name, _)| pattern.matches(name) && may_read(name))
        {
            for shard in record.shards.keys() {
                let wanted = if entry.shard.is_empty() {
                    record.serves(shard, TabletType::Primary)
                } else {
                    entry.shard.parse().is_ok_and(|named| shard.same_range(&named))
                };
                let id = ShardId { keyspace: keyspace.clone(), shard: shard.clone() };
                if wanted && shards.iter().any(|(known, _)| *known == id) {
                    return Err(Kind::Invalid.with(format!("the VGTID names {id} twice")));
                }
                shards.extend(wanted.then(|| {
                    (
                        id,
                        ShardPosition {
                            keyspace: keyspace.clone(),
                            shard: shard.to_string(),
                            ..entry.clone()
                        },
                    )
                }));
            }
        }
        if shards.len() == before {
            let what = if entry.shard.is_empty() {
                format!("keyspace `{name:.200}`")
            } else {
                format!("shard {name:.200}/{:.200}", entry.shard)
            };
            return Err(Kind::Precondition.with(format!("there is no {what}")));
        }
    }
    if shards.is_empty() {
        Err(Kind::Invalid.with("the request needs a VGTID"))
    } else {
        Ok(shards)
    }
}

/// A shard stream that knows where it starts.
struct Prepared {
    shard_stream: ShardStream,
    position: Position,
    copies: bool,
    /// The tables that the filter lets through, if they were looked at.
    tables: Option<Vec<String>>,
    warnings: Vec<String>,
}

impl Stream {
    /// Checks the request. Nothing is read until [`Self::start`].
    pub fn new(engine: &Arc<Engine>, mut request: Request) -> Result<Self> {
        let report = Arc::new(Report {
            consumer: request.consumer.clone(),
            shard_streams: Mutex::default(),
        });
        let mut streams = engine.streams.lock();
        streams.retain(|stream| stream.strong_count() > 0);
        if streams.len() >= engine.max_streams {
            return Err(
                Kind::Exhausted.with("this gate has as many streams as limits.max_streams allows")
            );
        }
        streams.push(Arc::downgrade(&report));
        let filter = Arc::new(Filter(std::mem::take(&mut request.filter.0)));
        let (shard_streams, vgtid, warnings, turn, inside, due) = Default::default();
        let stream = Self {
            engine: engine.clone(),
            request,
            filter,
            report,
            shard_streams,
            vgtid,
            warnings,
            turn,
            inside,
            due,
        };
        for (id, _) in expand(engine, &stream.request)? {
            let picker = stream.picker(&id)?;
            if !picker
                .shard()?
                .tablets()
                .iter()
                .any(|tablet| picker.preference.order(&Candidate::from(tablet)).is_some())
            {
                picker.best()?.map_err(|why| Kind::Precondition.with(why))?;
            }
        }
        Ok(stream)
    }

    pub(super) fn picker(&self, id: &ShardId) -> Result<TabletPicker> {
        let mut picker =
            TabletPicker::new(self.engine.clone(), id.clone(), self.request.preference.clone());
        if picker.preference.kinds.is_empty() {
            let has_replica = picker
                .shard()?
                .tablets()
                .iter()
                .any(|tablet| tablet.tablet_type == TabletType::Replica);
            picker.preference.kinds.push(if has_replica {
                TabletType::Replica
            } else {
                TabletType::Primary
            });
        }
        Ok(picker)
    }

    pub(super) fn shard_stream(&self, id: &ShardId) -> Result<ShardStream> {
        let status = Arc::new(Mutex::new(ShardStreamStatus::default()));
        self.report.shard_streams.lock().insert(id.clone(), status.clone());
        Ok(ShardStream::new(self.picker(id)?, self.filter.clone(), status))
    }

    async fn prepare(&self, id: &ShardId, entry: &ShardPosition) -> Result<Prepared> {
        let mut shard_stream = self.shard_stream(id)?;
        if let Some(gtids) = entry.gtids()? {
            check_not_discarded(&shard_stream.copier.picker, &gtids).await?;
            let to_copy = entry
                .table_p_ks
                .iter()
                .filter(|table| self.filter.rule(&table.table_name).is_some());
            let position = Position { gtids, to_copy: to_copy.cloned().collect() };
            return Ok(Prepared {
                shard_stream,
                copies: !entry.table_p_ks.is_empty(),
                position,
                tables: None,
                warnings: Vec::new(),
            });
        }
        let (copies, only) = (entry.gtid.is_empty(), &self.request.tables_to_copy);
        let is_copied = |table: &str| {
            copies && (only.is_empty() || only.iter().any(|pattern| pattern.matches(table)))
        };
        let inventory = shard_stream.copier.inventory(&self.filter, &is_copied).await?;
        let to_copy = inventory
            .tables
            .iter()
            .filter(|table| is_copied(table))
            .cloned()
            .map(TableCopy::new)
            .collect();
        let position = Position { gtids: inventory.position, to_copy };
        Ok(Prepared {
            shard_stream,
            position,
            copies,
            tables: Some([inventory.tables, inventory.views].concat()),
            warnings: inventory.warnings,
        })
    }

    /// Finds every shard's position, which waits for a tablet of each, and starts reading.
    pub async fn start(&mut self) -> Result<()> {
        let (shards, mut preparing) = (expand(&self.engine, &self.request)?, Vec::new());
        for (id, entry) in &shards {
            preparing.push(self.prepare(id, entry));
        }
        let prepared = try_join_all(preparing).await?;
        for rule in &self.filter.0 {
            let lacks = |name| {
                prepared.iter().all(|shard_stream| {
                    shard_stream.tables.as_ref().is_some_and(|tables| !tables.contains(name))
                })
            };
            if let Pattern::Name(name) = &rule.tables
                && lacks(name)
            {
                return Err(Kind::Precondition.with(format!("there is no table `{name:.200}`")));
            }
        }
        for (Prepared { shard_stream, position, copies, warnings, .. }, (_, entry)) in
            prepared.into_iter().zip(&shards)
        {
            for warning in warnings {
                if !self.warnings.contains(&warning) {
                    tracing::warn!(
                        consumer = self.request.consumer,
                        warning,
                        "a stream may be incomplete"
                    );
                    self.warnings.push(warning);
                }
            }
            self.launch(shard_stream, position, copies, entry.gtid == CURRENT);
        }
        Ok(())
    }
}
