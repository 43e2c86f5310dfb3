//! A gate's buffers in front of the simulated shards. Each must follow its own shard and no other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Shared;
use super::model::{address, alias};
use crate::backend::access::{BackendSettings, Credentials, Secret};
use crate::backend::pool::Pool;
use crate::buffer::BufferSettings;
use crate::buffer::machine::{Cause, End, Limits};
use crate::health::HealthSettings;
use crate::health::shard::{Shard, ShardIntent};

const SLOTS: usize = 2;

struct Lane {
    shard: Arc<Shard>,
    pools: Vec<Arc<Pool>>,
    held: Vec<BoxFuture<'static, Result<(), (Cause, End)>>>,
}

pub struct Gate {
    lanes: Vec<Lane>,
    pub released: u64,
}

impl Gate {
    pub fn new(worlds: &[Shared]) -> Self {
        let (nobody, never) = (
            Credentials { user: String::new(), password: Secret::default() },
            Duration::from_secs(1 << 24),
        );
        let backend = Arc::new(BackendSettings {
            admin: nobody.clone(),
            replication: nobody,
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
        let lane = |world: &Shared| Lane {
            shard: Arc::new(Shard::new("k/0".parse().unwrap(), settings.clone())),
            pools: (0..world.lock().model.nodes.len()).map(pool).collect(),
            held: Vec::new(),
        };
        Self { lanes: worlds.iter().map(lane).collect(), released: 0 }
    }

    /// Each shard's primary is probed, and one more request comes for it.
    pub fn tick(&mut self, worlds: &[Shared]) {
        for (Lane { shard, pools, held }, world) in self.lanes.iter_mut().zip(worlds) {
            let model = &mut world.lock().model;
            let (primary, hold) =
                (model.primary(), model.record.reparent_hold.map(|_| Cause::Reparent));
            let tablets =
                pools.iter().map(|pool| (pool.clone(), model.record.type_of(&pool.alias), None));
            shard.set_tablets(tablets.collect(), ShardIntent { serves: true, hold, switches: 0 });
            let node = model.nodes[primary].clone();
            let probe = if node.down || node.hidden {
                Err(String::new())
            } else {
                Ok(model.facts(primary).seen)
            };
            shard.handle_probe(&alias(primary), Instant::now(), probe);

            let (is_open, waiting, own) =
                (node.writable && !node.hidden && hold.is_none(), held.len(), shard.clone());
            held.push(
                async move { own.buffer.hold(Instant::now(), 100, std::future::pending()).await }
                    .boxed(),
            );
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
