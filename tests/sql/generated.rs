//! Seeded random queries agree with one MySQL. `QUERIES=FIRST..END` chooses their seeds; each
//! thousand has rows of its own.

use std::collections::BTreeMap;

use crate::generator::{COLUMNS, Generator, TABLES};
use crate::support::client::APP;
use crate::support::demo::Demo;
use crate::support::twins::Twins;

const PER_FIXTURE: u64 = 1000;
/// The seeds whose answers depend on MySQL's plan. Each passes only if MySQL itself gives the gate's
/// answer under another plan.
const PLAN_DEPENDENT: &[u64] = &[800];

fn fill(twins: &mut Twins, seed: u64) {
    let mut generator = Generator::new(!seed);
    for (table, count) in TABLES.into_iter().zip([24, 40, 30, 8]) {
        let key =
            |id: usize| if table == "a" { id } else { (id * id + id / 3 + seed as usize) % 29 };
        let rows: Vec<String> = (0..count).map(|id| generator.row(id, key(id))).collect();
        twins.agree(&format!("delete from {table}"));
        twins.agree(&format!("insert into {table} values {}", rows.join(", ")));
        // Else plans would depend on when InnoDB gets round to its statistics.
        for client in [&mut twins.gate, &mut twins.plain] {
            client.ok(&format!("analyze table {table}"));
        }
    }
}

#[test]
fn generated_queries_agree_on_four_shards() {
    let seeds = std::env::var("QUERIES").unwrap_or("0..1500".into());
    let (first, end) = seeds
        .split_once("..")
        .and_then(|(first, end)| first.parse::<u64>().ok().zip(end.parse().ok()))
        .expect("QUERIES=FIRST..END");
    let (sharded, plain) = (Demo::shards(4), Demo::shards(1));
    let mut twins = Twins::new(&sharded, &plain, APP);
    twins.gate.ok("alter vschema add reference table r");
    for (table, key) in TABLES.into_iter().zip(["k", "k, id", "id", "id"]) {
        twins.agree(&format!("create table {table} ({COLUMNS}, primary key ({key}))"));
    }
    let (mut differences, mut routes, mut with_rows) =
        (Vec::new(), BTreeMap::<String, u64>::new(), 0);
    let mut by_other_plan = Vec::new();
    for seed in first..end {
        if seed == first || seed % PER_FIXTURE == 0 {
            fill(&mut twins, seed / PER_FIXTURE);
        }
        let (sql, manner) = Generator::new(seed).query();
        match twins.compare(&sql, manner) {
            Err(difference) => match twins.agreeing_plan(&sql, manner) {
                Some(plan) => {
                    println!("{seed}: agrees only under {plan}: {difference}");
                    by_other_plan.push(seed);
                }
                None => differences.push(format!("{seed}: {difference}")),
            },
            Ok(reply) if reply.error.is_some() => {
                differences.push(format!("{seed}: {sql}\n  is no valid query: {}", reply.message))
            }
            Ok(reply) => with_rows += u64::from(!reply.rows.is_empty()),
        }
        if seed % 10 == 0 {
            let plan = twins.gate.ok(&format!("vexplain {sql}"));
            *routes.entry(plan.split([',', ' ', ':']).nth(1).unwrap().into()).or_default() += 1;
        }
    }
    println!(
        "{} queries, {with_rows} with rows, {} by another plan; routes of each tenth: {routes:?}",
        end - first,
        by_other_plan.len()
    );
    assert!(differences.is_empty(), "{}\n{} differ", differences.join("\n"), differences.len());
    by_other_plan.retain(|seed| !PLAN_DEPENDENT.contains(seed));
    assert!(by_other_plan.is_empty(), "read these, then add to PLAN_DEPENDENT: {by_other_plan:?}");
    let is_varied = with_rows > (end - first) / 2
        && ["scatter", "merge", "gather"].iter().all(|route| routes.contains_key(*route));
    assert!(is_varied || end - first < PER_FIXTURE, "the queries are too much alike");
}
