//! Statements and where they go. Keys 1, 2 and 3 lie on shard 0; key 4 on shard 1.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::gather::{Fallbacks, Fetch};
use super::key::Charsets;
use super::op::{Op, Strategy};
use super::planner::{Choices, Context, branch, plan};
use super::range::{ShardMap, ShardName};
use super::sample;
use crate::sql::lexer::Dialect;
use crate::sql::splice::Splice;
use crate::sql::split::Lexed;
use crate::sql::value::Value;

fn route(sql: &str) -> String {
    let (catalog, lexed) = (sample::catalog(), Lexed::new(sql, Dialect::default()).unwrap());
    let (text, map) = (lexed.text(), ShardMap::new(ShardName::even_split(2)).unwrap());
    let context = Context::new(&catalog, "shop");
    let charsets = Charsets { client: "utf8mb4", connection: "utf8mb4" };
    match plan(&text, context).map(|plan| plan.root) {
        Err(error) => error.into_error().code.0.to_string(),
        Ok(Op::Branch(strategy)) => format!("{strategy:?}"),
        Ok(Op::Keyed(keyed)) => {
            let reached = keyed.shards(&map, |key, constant, purpose| {
                key.place(&Value::written(&text, constant), purpose, charsets)
            });
            match *keyed.across {
                _ if reached.may_move => "Gather".into(),
                Op::Branch(strategy) if reached.shards.len() > 1 => format!("{strategy:?}"),
                _ => format!("{:?}", reached.shards),
            }
        }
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
    ("select * from color left join item on qty = code", "Gather"),
    ("select * from item join sale on sale_id = id", "Gather"),
    ("select * from item where id = 4 and qty in (select n from sale)", "Gather"),
    ("select * from item where id = 4 and qty in ((select 1) union select n from sale)", "Gather"),
    ("select * from item where exists (select 1 from item where id = 4)", "Gather"),
    ("select * from (select * from item limit 1) d where id = 4", "Gather"),
    ("select (select max(i.qty)) from item i", "Merge"),
    ("select distinct qty from item", "Merge"),
    ("(select * from item) order by id", "Merge"),
    ("select @a := id from item", "Gather"),
    ("set @a = (select qty from item)", "Gather"),
    ("select * from item where (select 1 from color where 1 and id = 4)", "[0, 1]"),
    ("select * from item where id in (select item_id from sale)", "[0, 1]"),
    ("select count(*) from (select * from item) d", "Merge"),
    ("select * from (select * from item) d where id = 4", "[1]"),
    ("with c as (select * from item) select * from c a, c b where a.id = 4", "Gather"),
    (
        "select * from item where id in (select item_id from sale group by item_id having sum(n) > 1)",
        "[0, 1]",
    ),
    ("select * from item where id in (select item_id from sale group by n)", "Gather"),
    (
        "select * from item left join sale join color on code = n on item_id = id where id = 4",
        "[1]",
    ),
    ("select * from { oj item left outer join sale on item_id = id } where id = 4", "[1]"),
    ("select uuid(), rand(qty), @@server_id, version() from item", "[0, 1]"),
    ("select rand(1) from item", "Gather"),
    ("select * from item join (select rand() r) d", "Gather"),
    ("select new_in_mysql_12(qty) from item", "Gather"),
    ("select * from stock", "Gather"),
    ("select total()", "1235"),
    ("select twice(shade) from color", "Any"),
    ("select * from item join plain.item p", "Gather"),
    ("select sum(qty) from plain.item", "Any"),
    ("select * from nothing", "1146"),
    ("update item set id = 4, qty = 1 where id = 4", "[1]"),
    ("update item set id = 1 where id = 4", "Gather"),
    ("update item set id = id + 1", "Gather"),
    ("update item join color on code = qty set shade = 1", "Gather"),
    ("delete i from item i join color on code = qty", "[0, 1]"),
    ("delete from item limit 1", "Gather"),
    ("update color set shade = 2", "Broadcast"),
    ("update color set shade = rand()", "1235"),
    ("insert into item values (1, 2) on duplicate key update id = values(id)", "Insert"),
    ("insert into item values (1, 2) on duplicate key update id = 9", "1235"),
    ("insert into item select * from item", "Gather"),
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

/// Plans a statement as a merge and as a gather, whatever its route, and gives the fetches.
fn fetches(sql: &str) -> Option<Vec<String>> {
    let (catalog, lexed) = (sample::catalog(), Lexed::new(sql, Dialect::default()).unwrap());
    let context = Context::new(&catalog, "shop");
    let (text, plan) = (&lexed.text(), &plan(&lexed.text(), context).ok()?);
    let plan_as = |strategy| {
        let fallbacks = Fallbacks::default();
        let choices = Choices { strategy, fallbacks, locks_sources: true, ignores_case: false };
        branch(text, context, plan, choices, &[]).ok()
    };
    plan_as(Strategy::Merge);
    let Op::Gather(gather) = plan_as(Strategy::Gather)? else { return None };
    let source = |fetch: &Fetch| {
        let query = fetch.query(Splice::new(text, &[], &[]), 9, &|_| None);
        let sql = String::from_utf8_lossy(&query.sql).into_owned();
        sql.split_once(" FROM ")
            .unwrap()
            .1
            .replace(" LIMIT 9", "")
            .replace('`', "")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    Some(gather.fetches.iter().map(source).collect())
}

const GATHERS: &[(&str, &str)] = &[
    (
        "select n from sale join item on sale_id = qty where id = 4",
        "item WHERE (id = 4); sale WHERE sale_id IN (@join_keys)",
    ),
    (
        "select 1 from item left join sale on n = qty and id = 1 where n is null",
        "item; sale WHERE n IN (@join_keys)",
    ),
    (
        "select 1 from item, sale where ( id = 1 and n = 2 ) or ( id = 3 and rand() )",
        "item WHERE ((id = 1) OR (id = 3)); sale",
    ),
    (
        "select 1 from item where qty not in ( select n from sale where n > 1 for share )",
        "sale WHERE (n > 1) FOR SHARE; item",
    ),
    ("select n from sale union select id from item order by id limit 1", "sale; item"),
    (
        "with c as ( select id k from item ) select * from c , color where k < 5 and shade",
        "color WHERE (shade); item WHERE ( id < 5)",
    ),
    (
        "delete from item where qty > 1 order by id desc limit 2",
        "item WHERE (qty > 1) ORDER BY id DESC limit 2 FOR UPDATE",
    ),
    (
        "select 1 from color , item where shade = qty and exists ( select 1 from sale where item_id = id )",
        "item AS item WHERE (exists ( select 1 from sale where item_id = id )); color WHERE shade IN (@join_keys)",
    ),
    (
        "select 1 from item join sale on item_id = id join item b on b.id = n where n > 1 and item.qty > 2",
        "item WHERE ( qty > 2) AND id IN (SELECT item_id FROM sale WHERE (n > 1)); \
         sale WHERE (n > 1) AND item_id IN (@join_keys); item WHERE id IN (@join_keys)",
    ),
    ("select qty , sum( id ) / count( * ) from item group by qty", "item GROUP BY qty"),
    (
        "select count( distinct n ) from sale where item_id > 1",
        "sale WHERE (item_id > 1) GROUP BY n",
    ),
    ("select 1 from item where rand( 1 ) < 1 and qty = 2", "item"),
    ("insert into item select n , 1 from sale on duplicate key update qty = 2", "sale FOR SHARE"),
];

#[test]
fn a_gather_leaves_out_only_rows_that_play_no_part() {
    for (sql, expected) in GATHERS {
        assert_eq!(fetches(sql).unwrap().join("; "), *expected, "{sql}");
    }
}

#[test]
fn no_jumble_of_words_makes_the_planner_panic() {
    let mut random = StdRng::seed_from_u64(2);
    let extra = "create table alter drop rename show kill set prepare execute using rollback to , ( ) . ; ' ` /*! */ @ @@ ? é";
    let cases = [CASES, GATHERS].concat();
    let words: Vec<&str> = cases
        .iter()
        .flat_map(|(sql, _)| sql.split(' '))
        .chain(extra.split(' ').cycle().take(300))
        .collect();
    for _ in 0..10_000 {
        let mut sql: Vec<&str> = cases[random.random_range(0..cases.len())].0.split(' ').collect();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..sql.len());
            sql[at] = words[random.random_range(0..words.len())];
        }
        sql.truncate(random.random_range(1..sql.len() + 4));
        assert!(!route(&sql.join(" ")).is_empty());
        fetches(&sql.join(" "));
    }
}
