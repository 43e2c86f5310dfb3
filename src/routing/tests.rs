//! Statements and where they go. Keys 1, 2 and 3 lie on shard 0; key 4 on shard 1.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::key::Charsets;
use super::plan::Route;
use super::planner::{Context, PlanError, plan};
use super::range::{ShardMap, ShardName};
use super::sample;
use crate::sql::lexer::Dialect;
use crate::sql::split::Lexed;
use crate::sql::value::Value;

fn route(sql: &str) -> String {
    let (catalog, lexed) = (sample::catalog(), Lexed::new(sql, Dialect::default()).unwrap());
    let (text, map) = (lexed.text(), ShardMap::new(ShardName::even_split(2)).unwrap());
    let context =
        Context { catalog: &catalog, database: Some("shop"), targeted: false, temporary: &[] };
    let charsets = Charsets { client: "utf8mb4", connection: "utf8mb4" };
    match plan(&text, context).map(|plan| plan.route) {
        Err(PlanError::Refused(error) | PlanError::Stale(_, error)) => error.code.0.to_string(),
        Ok(Route::Keyed(keyed)) => keyed
            .shards(&map, |key, constant, purpose| {
                key.place(&Value::written(&text, constant), purpose, charsets)
            })
            .map_or_else(|error| error.code.0.to_string(), |shards| format!("{shards:?}")),
        Ok(route) => format!("{route:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
    }
}

const CASES: &[(&str, &str)] = &[
    ("select * from item where id = 4", "[1]"),
    (
        "select count(*) from shop.item i where (4.0 = i.id) and qty > 1 order by 1 for update",
        "[1]",
    ),
    ("select * from item where id in (1, '2', 0x03)", "[0]"),
    ("select * from item where id = 1 or (id = 2 and qty = 5)", "[0]"),
    ("select * from item where (qty, id) in ((1, 4), (2, 4))", "[1]"),
    ("select * from item use index for order by (a) where id = null", "[0]"),
    ("select * from item where id = 4 or qty = 1", "[0, 1]"),
    ("select * from item where id = 4 and qty = 1 xor 1", "[0, 1]"),
    ("select * from item where id = 4 and qty = 1 || 1", "[0, 1]"),
    ("select * from item where not id = 4", "[0, 1]"),
    ("select * from item where id = 4 + 1", "[0, 1]"),
    ("select * from item where id = 4 is false", "[0, 1]"),
    ("select * from item where id = '4' '1'", "[0, 1]"),
    ("select * from item where qty between 0 and id = 4", "[0, 1]"),
    ("select * from item where case when qty and id = 4 and 1 then 0 else 1 end", "[0, 1]"),
    ("select * from item where id = '4abc' limit 1, 2", "[0, 1]"),
    ("select * from item join sale on item_id = id where id = 4 group by n", "[1]"),
    ("select * from item left join sale on item_id = id join color on code = qty", "[0, 1]"),
    ("select * from item left join sale on item_id = id and id = 4", "[0, 1]"),
    ("select * from item a join item b using (id) where id = 4", "[1]"),
    ("select * from item where not exists (select 1 from sale where item_id = id)", "[0, 1]"),
    (
        "select * from item where id = 1 union select id, 1 from (select * from item where id = 2) d",
        "[0]",
    ),
    ("with item as (select 1 id) select * from item where id = 4", "Any"),
    ("select * from color left join item on qty = code", "1235"),
    ("select * from item join sale on sale_id = id", "1235"),
    ("select * from item where id = 4 and qty in (select n from sale)", "1235"),
    ("select * from item where id = 4 and qty in ((select 1) union select n from sale)", "1235"),
    ("select * from item where exists (select 1 from item where id = 4)", "1235"),
    ("select * from (select * from item limit 1) d where id = 4", "1235"),
    ("select (select max(i.qty)) from item i", "1235"),
    ("select distinct qty from item", "1235"),
    ("(select * from item) order by id", "1235"),
    ("select @a := id from item", "1235"),
    ("set @a = (select qty from item)", "1235"),
    ("select * from stock", "1235"),
    ("select total()", "1235"),
    ("select twice(shade) from color", "Any"),
    ("select * from item join plain.item p", "1235"),
    ("select sum(qty) from plain.item", "Any"),
    ("select * from nothing", "1146"),
    ("update item set id = 4, qty = 1 where id = 4", "[1]"),
    ("update item set id = 1 where id = 4", "1235"),
    ("update item set id = id + 1", "1235"),
    ("update item join color on code = qty set shade = 1", "1235"),
    ("delete i from item i join color on code = qty", "[0, 1]"),
    ("delete from item limit 1", "1235"),
    ("update color set shade = 2", "Copies"),
    ("update color set shade = rand()", "1235"),
    ("insert into item values (1, 2) on duplicate key update id = values(id)", "Insert"),
    ("insert into item values (1, 2) on duplicate key update id = 9", "1235"),
    ("insert into item select * from item", "1235"),
    ("insert into item values (1)", "1136"),
    ("/*!50000 set */ @a = 1, @@GLOBAL.x = 1", "1227"),
];

#[test]
fn statements_go_to_their_shards_or_are_refused() {
    for (sql, expected) in CASES {
        assert_eq!(route(sql), *expected, "{sql}");
    }
}

#[test]
fn deep_nesting_is_refused_or_scattered_without_recursion() {
    let wrap =
        |open: &str, core: &str| format!("{}{core}{}", open.repeat(20_000), ")".repeat(20_000));
    assert_eq!(route(&format!("select {}", wrap("(select ", "id from item"))), "1235");
    assert_eq!(route(&format!("select * from {}", wrap("(", "item"))), "1235");
    assert_eq!(route(&format!("select * from item where {}", wrap("(", "qty = 4"))), "[0, 1]");
}

#[test]
fn no_jumble_of_words_makes_the_planner_panic() {
    let mut random = StdRng::seed_from_u64(2);
    let extra = "create table alter drop rename show kill set prepare execute using rollback to , ( ) . ; ' ` /*! */ @ @@ ? é";
    let words: Vec<&str> = CASES
        .iter()
        .flat_map(|(sql, _)| sql.split(' '))
        .chain(extra.split(' ').cycle().take(300))
        .collect();
    for _ in 0..10_000 {
        let mut sql: Vec<&str> = CASES[random.random_range(0..CASES.len())].0.split(' ').collect();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..sql.len());
            sql[at] = words[random.random_range(0..words.len())];
        }
        sql.truncate(random.random_range(1..sql.len() + 4));
        assert!(!route(&sql.join(" ")).is_empty());
    }
}
