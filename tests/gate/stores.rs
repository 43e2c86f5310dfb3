//! One suite for both topology stores.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use shardgate::internals::{
    Counter, EtcdSettings, EtcdStore, FileStore, Store, Swap, Topology, Write,
};

use crate::support::etcd::Etcd;

fn write(key: &str, value: Option<&str>) -> Write {
    Write { key: key.into(), expected: None, value: value.map(Into::into), guard: None }
}

async fn increment(topology: &Topology) -> anyhow::Result<u128> {
    let add = |counter: &mut Option<Counter>| {
        counter.get_or_insert_default().next += 1;
        Ok(counter.as_ref().unwrap().next)
    };
    topology.edit("count", add).await
}

async fn suite(open: impl AsyncFn() -> Box<dyn Store>) {
    let store = open().await;
    let changes = store.mirror().subscribe();
    for key in ["a/kept", "a/deleted", "live/guard"] {
        assert_eq!(store.swap(write(key, Some("1"))).await.unwrap(), Swap::Done);
        assert_eq!(store.swap(write(key, Some("again"))).await.unwrap(), Swap::Conflict);
    }
    assert!(changes.has_changed().unwrap());
    let (expected, guard) =
        (store.mirror().version("a/kept"), store.mirror().version("live/guard"));
    let guarded = |expected| Write {
        expected,
        guard: Some(("live/guard", guard.unwrap())),
        ..write("a/kept", Some("2"))
    };
    assert_eq!(store.swap(guarded(expected)).await.unwrap(), Swap::Done);
    assert_eq!(
        store.swap(guarded(expected)).await.unwrap(),
        Swap::Conflict,
        "the key has moved on"
    );
    store.swap(Write { expected: guard, ..write("live/guard", Some("2")) }).await.unwrap();
    let current = store.get("a/kept").await.unwrap().map(|entry| entry.version);
    assert_eq!(
        store.swap(guarded(current)).await.unwrap(),
        Swap::Conflict,
        "the guard has moved on"
    );
    let expected = store.mirror().version("a/deleted");
    assert_eq!(
        store.swap(Write { expected, ..write("a/deleted", None) }).await.unwrap(),
        Swap::Done
    );
    store.close().await;
    drop(store);

    let store = open().await;
    let kept = store.mirror().scan("", |key, entry| (key.to_owned(), entry.value.clone()));
    assert_eq!(kept, [("a/kept".to_owned(), b"2".to_vec())], "live keys go with their gate");

    let topology: Arc<Topology> = Topology::open(store);
    let mut counts: Vec<u128> =
        join_all((0..10).map(|_| increment(&topology))).await.into_iter().flatten().collect();
    counts.sort_unstable();
    assert_eq!(counts, Vec::from_iter(1..=10));

    let lock = topology.lock("x").await.unwrap();
    let mut second = Box::pin(topology.lock("x"));
    tokio::select! { _ = &mut second => panic!("two hold one lock"), other = topology.lock("y") => drop(other.unwrap()) }
    drop(lock);
    second.await.unwrap();

    let term = topology.campaign().await;
    assert_eq!((increment(&term).await.unwrap(), term.end_of_term().now_or_never()), (11, None));
    topology
        .edit("live/controller", |holder: &mut Option<shardgate::internals::Holder>| {
            Ok(holder.take())
        })
        .await
        .unwrap();
    let next = topology.campaign().await;
    assert!(increment(&term).await.unwrap_err().to_string().contains("no longer the controller"));
    assert_eq!(
        (increment(&next).await.unwrap(), term.end_of_term().now_or_never()),
        (12, Some(()))
    );
}

#[tokio::test]
async fn the_folder_store_passes_the_suite_and_serves_one_gate() {
    let folder = tempfile::tempdir().unwrap();
    let first = FileStore::open(&folder.path().join("other")).unwrap();
    assert!(
        FileStore::open(&folder.path().join("other"))
            .unwrap_err()
            .to_string()
            .contains("another gate")
    );
    drop(first);
    suite(async || {
        Box::new(FileStore::open(&folder.path().join("store")).unwrap()) as Box<dyn Store>
    })
    .await;
}

#[tokio::test]
async fn the_etcd_store_passes_the_suite_with_one_member_unreachable() {
    let etcd = Etcd::new(&[]);
    let endpoints = [crate::support::demo::free_port(), etcd.port]
        .map(|port| format!("http://127.0.0.1:{port}").parse().unwrap());
    let settings = EtcdSettings {
        endpoints: endpoints.into(),
        prefix: "/test".into(),
        login: None,
        lease: Duration::from_secs(60),
    };
    etcd.etcdctl(&["put", "/test0", "beside the prefix"]);
    suite(async || Box::new(EtcdStore::open(settings.clone()).await.unwrap()) as Box<dyn Store>)
        .await;
}
