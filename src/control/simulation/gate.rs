//! A gate's probes and buffers in front of the simulated shards. Each buffer must follow its own
//! shard and no other.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::model::{Model, address, alias};
use super::world::Records;
use crate::backend::access::{BackendSettings, Credentials, Secret};
use crate::backend::pool::Pool;
use crate::buffer::BufferSettings;
use crate::buffer::machine::{Cause, End, Limits};
use crate::health::HealthSettings;
use crate::health::probe::Mode;
use crate::health::shard::Shard;
use crate::health::state::{ShardIntent, TabletState};

const SLOTS: usize = 2;

struct Watched {
    shard: Arc<Shard>,
    pools: Vec<Arc<Pool>>,
    held: Vec<BoxFuture<'static, Result<(), (Cause, End)>>>,
}

pub struct Gate {
    shards: [Watched; 2],
    pub released: u64,
}

impl Gate {
    pub fn new(models: &[Model; 2]) -> Self {
        let never = Duration::from_secs(1 << 24);
        let backend = Arc::new(BackendSettings {
            admin: Credentials::default(),
            replication: Credentials::default(),
            keyspace_secret: Secret::default(),
            tls: None,
            connect_timeout: never,
            pool_size: 1,
            pool_timeout: never,
        });
        let limits = Limits { request_timeout: never, max_outage: never, max_requests: SLOTS };
        let settings = HealthSettings {
            buffer: BufferSettings::new(limits, 1000),
            ..HealthSettings::default()
        };
        let pool =
            |index| Arc::new(Pool::new("k/0", alias(index), address(index), backend.clone()));
        let watched = |model: &Model| Watched {
            shard: Arc::new(Shard::new("k/0".parse().unwrap(), settings.clone())),
            pools: (0..model.nodes.len()).map(pool).collect(),
            held: Vec::new(),
        };
        Self { shards: models.each_ref().map(watched), released: 0 }
    }

    pub fn health(&self, shard: usize) -> Vec<TabletState> {
        self.shards[shard].shard.states()
    }

    /// Every tablet is probed, and one more request comes for each shard.
    pub fn tick(&mut self, models: &mut [Model; 2], records: &Records) {
        for (number, (Watched { shard, pools, held }, model)) in
            self.shards.iter_mut().zip(models).enumerate()
        {
            let record = &records.shards[number];
            let serves = records.routing.serves(number);
            let cutover = (records.routing.is_switching && serves).then_some(Cause::Cutover);
            let hold = cutover.or(record.reparent_hold.map(|_| Cause::Reparent));
            let tablet = |pool: &Arc<Pool>| {
                (
                    pool.clone(),
                    record.type_of(&pool.alias),
                    record.out_of_service(&pool.alias).cloned(),
                )
            };
            shard.set_tablets(
                pools.iter().map(tablet).collect(),
                ShardIntent { serves, hold, switches: 0 },
            );
            let mut is_open = false;
            for index in 0..pools.len() {
                let seen = model.facts(index).seen;
                let answers = model.nodes[index].answers();
                if index == records.primary(number) {
                    let takes_requests =
                        seen.mode == Mode::Writable || (seen.mode == Mode::ReadOnly && !serves);
                    is_open = answers && takes_requests && !seen.offline && hold.is_none();
                }
                let probe = if answers { Ok(seen) } else { Err(String::new()) };
                shard.handle_probe(&alias(index), Instant::now().into_std(), probe);
            }

            let waiting = held.len();
            let own = shard.clone();
            let request = async move {
                own.buffer.hold(std::time::Instant::now(), 100, std::future::pending()).await
            };
            held.push(request.boxed());
            let mut ends = Vec::new();
            held.retain_mut(|request| {
                request.now_or_never().map(|end| ends.push(end.map_err(|(_, end)| end))).is_none()
            });
            let expected = match is_open {
                true => vec![Ok(()); waiting + 1],
                false => vec![Err(End::ShardFull); usize::from(waiting == SLOTS)],
            };
            assert_eq!(ends, expected, "a buffer does not follow its own shard");
            self.released += if is_open { waiting as u64 } else { 0 };
        }
    }
}
