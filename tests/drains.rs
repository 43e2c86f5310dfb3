//! A transaction that holds up the drain of one shard is never left waiting for another. The gate runs
//! in this process, so that the test decides when a hold reaches each shard, and no drain times out.
#![allow(clippy::unwrap_used)]

mod support;

use shardgate::internals::{BufferState, Cause, Config, Shard, ShardIntent, TabletHealth, start};
use tokio::runtime::Builder;

use crate::support::demo::{Demo, PATIENT, wait_for};

fn set_hold(shard: &Shard, hold: Option<Cause>) {
    let entry = |tablet: TabletHealth| (tablet.pool.clone(), tablet.tablet_type, None);
    let tablets = shard.tablets().into_iter().map(entry).collect();
    shard.set_tablets(tablets, ShardIntent { serves: true, hold, switches: 0 });
}

#[test]
fn a_transaction_that_holds_up_a_drain_enters_the_other_shards_under_the_hold() {
    let mut demo = Demo::with_table();
    demo.configure("", PATIENT);
    demo.kill_gate();
    let settings = Config::read(&demo.config()).unwrap().settings().unwrap();
    let background = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let running = background.block_on(start(settings)).unwrap();
    let [left, right] = ["commerce/-80", "commerce/80-"]
        .map(|id| running.directory.monitor.shard(&id.parse().unwrap()).unwrap());
    let wait_for_waiting = |count| {
        wait_for("the buffer", || (left.buffer.status().2 == count).then_some(()));
    };

    // With a named lock, the session has a connection to the left shard from the start.
    for (first, locks) in [(1, false), (3, true)] {
        let (mut open, mut newcomer) = (demo.app(), demo.app());
        if locks {
            open.ok("do get_lock('job', 0)");
        }
        open.ok("begin");
        open.ok("update t set v = v + 1 where id = 4");
        set_hold(&left, Some(Cause::Cutover));
        open.send(0x03, b"update t set v = v + 1 where id = 1");
        newcomer.send(0x03, b"update t set v = v + 1 where id = 1");
        wait_for_waiting(2);

        set_hold(&right, Some(Cause::Cutover));
        wait_for_waiting(1);
        assert_eq!(open.reply().affected, 1);
        assert_eq!(open.ok("select v from t where id = 1"), first.to_string());
        open.ok("commit");
        assert_eq!(left.buffer.status(), (BufferState::Holding, Some(Cause::Cutover), 1));

        [&left, &right].into_iter().for_each(|shard| set_hold(shard, None));
        assert_eq!(newcomer.reply().affected, 1);
    }
    assert_eq!(demo.app().ok("select id, v from t where v > 0"), "1,4 4,2");
    let released = r#"shardgate_buffer_requests_total{cause="cutover",end="released"} 4"#;
    assert!(demo.http("GET /metrics", "").contains(released));
}
