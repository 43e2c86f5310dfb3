//! What the gate computes for a query, without any I/O: lexing, planning, routing, picking a tablet.
#![allow(clippy::unwrap_used)]

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use shardgate::internals::{
    BackendSettings, Charsets, Context, Credentials, Dialect, HealthSettings, Mode, Observation,
    Op, PlanCache, Pool, Replication, Secret, Shard, ShardIntent, ShardMap, ShardName, TabletType,
    Text, Token, Value, catalog, next_statement,
};

const SHARD_COUNTS: [u16; 5] = [1, 2, 16, 256, 1024];

/// Many keys, so that the branch predictor cannot learn one path through the shard map.
fn point_selects() -> Vec<String> {
    (1..=4096).map(|id| format!("SELECT qty FROM item WHERE id = {id}")).collect()
}

fn lex<'a>(sql: &'a str, tokens: &'a mut Vec<Token>) -> Text<'a> {
    next_statement(black_box(sql.as_bytes()), 0, Dialect::default(), tokens).unwrap().0
}

/// Finds the one shard of a point select.
fn route(route: &Op, text: &Text<'_>, map: &ShardMap) {
    let Op::Keyed(keyed) = route else { panic!("a point select must be routed by its key") };
    let charsets = Charsets { client: "utf8mb4", connection: "utf8mb4" };
    let shards = keyed.shards(map, |key, constant, purpose| {
        key.place(&Value::written(text, constant), purpose, charsets)
    });
    assert_eq!(black_box(shards.shards).len(), 1);
}

fn lexing(criterion: &mut Criterion) {
    let rows: Vec<_> = (1..=1000).map(|id| format!("({id}, 'the name of item {id}')")).collect();
    let insert = format!("INSERT INTO item (id, name) VALUES {}", rows.join(", "));
    let select = "SELECT qty FROM item WHERE id = 4711";
    let (mut group, mut tokens) = (criterion.benchmark_group("lex"), Vec::new());
    for (name, sql) in [("point_select", select), ("insert_1000_rows", &insert)] {
        group.throughput(Throughput::Bytes(sql.len() as u64));
        group.bench_function(name, |bencher| bencher.iter(|| lex(sql, &mut tokens).len()));
    }
}

fn routing(criterion: &mut Criterion) {
    let (catalog, cache, selects) = (catalog(), PlanCache::default(), point_selects());
    let context = Context::new(&catalog, "shop");
    let (mut shape, mut storage) = (Vec::new(), vec![Vec::new(); selects.len()]);
    let texts: Vec<_> =
        selects.iter().zip(&mut storage).map(|(sql, tokens)| lex(sql, tokens)).collect();
    let plan = cache.plan(&texts[0], context, &mut shape).unwrap();
    let again = cache.plan(&texts[1], context, &mut shape).unwrap();
    assert!(Arc::ptr_eq(&plan, &again), "point selects must share a plan");

    criterion.bench_function("plan_cache/hit", |bencher| {
        bencher.iter(|| cache.plan(black_box(&texts[0]), context, &mut shape).unwrap());
    });

    let maps = SHARD_COUNTS.map(|n| (n, ShardMap::new(ShardName::even_split(n)).unwrap()));
    let mut group = criterion.benchmark_group("route");
    for (count, map) in &maps {
        let mut texts = texts.iter().cycle();
        group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
            bencher.iter(|| route(&plan.root, texts.next().unwrap(), map));
        });
    }
    group.finish();

    let mut group = criterion.benchmark_group("cached_point_select");
    for (count, map) in &maps {
        let (mut selects, mut tokens) = (selects.iter().cycle(), Vec::new());
        group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
            bencher.iter(|| {
                let text = lex(selects.next().unwrap(), &mut tokens);
                route(&cache.plan(&text, context, &mut shape).unwrap().root, &text, map);
            });
        });
    }
}

/// A healthy primary and two healthy replicas. Their pools never connect.
fn healthy_shard(name: &ShardName, backend: &Arc<BackendSettings>) -> Shard {
    let shard = Shard::new(format!("shop/{name}").parse().unwrap(), HealthSettings::default());
    let address = || "127.0.0.1:1".parse().unwrap();
    let kinds = [TabletType::Primary, TabletType::Replica, TabletType::Replica];
    let tablet = |(uid, kind)| {
        let alias = format!("zone1-{uid}").parse().unwrap();
        (Arc::new(Pool::new(&shard.id.to_string(), alias, address(), backend.clone())), kind, None)
    };
    let tablets: Vec<_> = (100..).zip(kinds).map(tablet).collect();
    shard.set_tablets(tablets.clone(), ShardIntent { serves: true, ..ShardIntent::default() });
    for (pool, kind, _) in tablets {
        let is_replica = kind == TabletType::Replica;
        let seen = Observation {
            uuid: pool.alias.to_string(),
            mode: if is_replica { Mode::SuperReadOnly } else { Mode::Writable },
            replication: is_replica.then(|| Replication::running(address())),
            ..Observation::default()
        };
        shard.handle_probe(&pool.alias, Instant::now(), Ok(seen));
    }
    shard
}

fn health(criterion: &mut Criterion) {
    let nobody = Credentials { user: "nobody".into(), password: Secret::default() };
    let backend = Arc::new(BackendSettings {
        admin: nobody.clone(),
        replication: nobody,
        keyspace_secret: Secret::default(),
        tls: None,
        connect_timeout: Duration::from_secs(1),
        pool_size: 64,
        pool_timeout: Duration::from_secs(1),
    });
    let mut group = criterion.benchmark_group("pick");
    for kind in [TabletType::Primary, TabletType::Replica] {
        for count in SHARD_COUNTS {
            let names = ShardName::even_split(count);
            let shards: Vec<_> = names.iter().map(|name| healthy_shard(name, &backend)).collect();
            let mut turns = shards.iter().cycle().enumerate();
            group.bench_function(BenchmarkId::new(kind.to_string(), count), |bencher| {
                bencher.iter(|| {
                    let (turn, shard) = turns.next().unwrap();
                    shard.pick(black_box(kind), turn, &[]).unwrap()
                });
            });
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(1));
    targets = lexing, routing, health
}
criterion_main!(benches);
