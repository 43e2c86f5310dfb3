//! Which tablet a stream reads, and when it should leave it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::Engine;
use super::error::{self, Kind};
use super::ranking::{Candidate, Preference};
use super::source::Source;
use crate::backend::pool::Pool;
use crate::health::shard::Shard;
use crate::topology::ShardId;
use crate::topology::names::TabletAlias;

/// How long a tablet that has failed a stream is passed over.
const PENALTY: Duration = Duration::from_millis(500);

/// One shard's tablets, and what each has done to a stream lately.
pub struct TabletPicker {
    pub engine: Arc<Engine>,
    pub id: ShardId,
    pub preference: Preference,
    refusals: HashMap<TabletAlias, Refusal>,
}

struct Refusal {
    reason: String,
    at: Instant,
    /// Whether trying again is of no use: a setting, a purged or a corrupt binlog.
    lasting: bool,
}

impl TabletPicker {
    pub fn new(engine: Arc<Engine>, id: ShardId, preference: Preference) -> Self {
        Self { engine, id, preference, refusals: HashMap::new() }
    }

    pub fn shard(&self) -> error::Result<Arc<Shard>> {
        let monitor = &self.engine.directory.monitor;
        let owner = monitor.sync().owner(&self.id.keyspace, &self.id.shard);
        monitor
            .shard(&owner)
            .inspect(|shard| shard.attend())
            .ok_or_else(|| Kind::Precondition.with(format!("there is no shard {}", self.id)))
    }

    pub fn refuse(&mut self, alias: &TabletAlias, reason: impl std::fmt::Display, lasting: bool) {
        self.refusals.insert(
            alias.clone(),
            Refusal { reason: format!("{reason:#}"), at: Instant::now(), lasting },
        );
    }

    /// What a tablet lacked may lie behind the stream by now.
    pub fn forgive(&mut self) {
        self.refusals.retain(|_, refusal| refusal.at.elapsed() < PENALTY * 20);
    }

    /// The tablets that are not being passed over.
    pub fn candidates(&self, shard: &Shard) -> Vec<Candidate> {
        let is_refused = |alias| {
            self.refusals
                .get(alias)
                .is_some_and(|refusal| refusal.lasting || refusal.at.elapsed() < PENALTY)
        };
        shard
            .tablets()
            .iter()
            .filter(|tablet| !is_refused(&tablet.pool.alias))
            .map(Candidate::from)
            .collect()
    }

    /// The best tablet; or else, tablet by tablet, why there is none now. It fails if there never will be.
    pub fn best(&self) -> error::Result<Result<Arc<Pool>, String>> {
        let shard = self.shard()?;
        let (tablets, candidates) = (shard.tablets(), self.candidates(&shard));
        let best = self
            .preference
            .rank(&candidates)
            .first()
            .and_then(|best| tablets.iter().find(|tablet| tablet.pool.alias == best.alias));
        if let Some(best) = best {
            return Ok(Ok(best.pool.clone()));
        }
        let (mut reasons, mut hopeless) = (Vec::new(), true);
        for tablet in tablets
            .iter()
            .filter(|tablet| self.preference.order(&Candidate::from(*tablet)).is_some())
        {
            let refusal = self.refusals.get(&tablet.pool.alias);
            hopeless &= refusal.is_some_and(|refusal| refusal.lasting);
            let unhealthy = tablet.verdict.as_ref().err().map(ToString::to_string);
            let reason = unhealthy.as_ref().or(refusal.map(|refusal| &refusal.reason));
            reasons.push(format!(
                "{}: {}",
                tablet.pool.alias,
                reason.map_or("it just failed", String::as_str)
            ));
        }
        let kinds =
            self.preference.kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(" or ");
        let why = match reasons.is_empty() {
            true => {
                return Ok(Err(format!(
                    "shard {} has no {kinds} tablet that the stream may use",
                    self.id
                )));
            }
            false => {
                format!("no {kinds} tablet of shard {} will do ({})", self.id, reasons.join("; "))
            }
        };
        if hopeless { Err(Kind::Precondition.with(why)) } else { Ok(Err(why)) }
    }

    /// Connects to the best tablet. While there is none, `waiting` is told why.
    pub async fn connect(
        &mut self,
        mut waiting: impl FnMut(String) + Send,
    ) -> error::Result<Source> {
        loop {
            match self.best()? {
                Ok(pool) => {
                    match self.while_healthy(&pool, Source::connect(&self.engine, &pool)).await {
                        Ok(source) => return Ok(source),
                        Err(error) => self.refuse(&pool.alias, error, false),
                    }
                }
                Err(why) => {
                    waiting(why);
                    tokio::time::sleep(super::TICK).await;
                }
            }
        }
    }

    /// Gives up on work with a tablet as soon as that stops answering its probes.
    pub async fn while_healthy<T>(
        &self,
        pool: &Pool,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let silent = async {
            loop {
                tokio::time::sleep(super::TICK).await;
                if !self.shard().is_ok_and(|shard| shard.answers(&pool.alias)) {
                    return Err(anyhow!("it does not answer"));
                }
            }
        };
        tokio::select! { done = work => done, failed = silent => failed }
    }
}
