//! Parameters of prepared statements that the gate cuts into pieces for several shards.

use crate::support::client::{APP, integers};
use crate::support::demo::Demo;
use crate::support::twins::Twins;

#[test]
fn parameters_follow_their_pieces() {
    let sharded = Demo::shards(2);
    let plain = Demo::shards(1);
    let mut twins = Twins::new(&sharded, &plain, APP);
    twins.renew_fixture();
    for (sql, values) in [
        (
            "select id + ?, tag from item where qty > ? order by qty * ?, id limit ?, ?",
            &[7, 0, 2, 1, 3][..],
        ),
        (
            "select qty + ?, sale_id from item join sale on item_id = id and n >= ? where id < ? limit ?",
            &[1, 2, 9, 50],
        ),
        (
            "with t as (select id from item where qty > ?) select a.id, ? from t a join t b on a.id = b.id + ?",
            &[1, 8, 2],
        ),
        (
            "update item set qty = ? where id in (select item_id from sale where n > ?) order by id limit ?",
            &[40, 1, 2],
        ),
        (
            "insert into empty_one select id, qty + ? from item where id < ? on duplicate key update v = ?",
            &[3, 7, 0],
        ),
        (
            "insert into empty_one select id, qty + ? from item where id < ? on duplicate key update v = ?",
            &[2, 9, 5],
        ),
        ("select * from item left join empty_one using (id) where id > ?", &[0]),
    ] {
        let reply = twins.prepared(sql, &integers(values, true)).remove(0);
        assert!(reply.affected + reply.rows.len() as u64 > 0, "{sql}: {reply:?}");
    }
}

#[test]
fn one_clients_parameter_types_do_not_reach_the_next() {
    let (sharded, plain) = (Demo::shards(2), Demo::shards(1));
    let connect = || Twins::new(&sharded, &plain, APP);
    connect().agree("create table price (id int primary key, d decimal(10,2))");
    connect().agree("insert into price values (2, 2.25), (4, 4)");
    // No NULLs, new types, the type, and the value.
    let double = [&[0, 1, 5, 0][..], &1.5f64.to_le_bytes()].concat();
    let decimal = [&[0, 1, 246, 0][..], b"\x031.1"].concat();
    for sql in [
        "select d * ? from price where id = 2",
        "select d * ? from price",
        "select sum(a.d * ?) from price a join price b on a.d = b.d",
    ] {
        // A statement that is open already is not prepared again on the shard.
        let mut waiting = connect();
        let ids = [&mut waiting.gate, &mut waiting.plain].map(|own| own.prepare(sql).unwrap());
        assert_eq!(connect().prepared(sql, &double)[0].columns[0].1, 5, "{sql}");
        let mut ids = ids.into_iter();
        let replies = waiting.both(sql, |client| client.execute(ids.next().unwrap(), 0, &decimal));
        assert_eq!(replies[0].columns[0].1, 246, "{sql}");
    }
}
