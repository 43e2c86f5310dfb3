//! The statements of one random session.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::client::Client;
use crate::{BLOG, LEFT, RIGHT};

/// Where a row can be stored: the two shards of a table, another keyspace, and the two copies of a
/// reference table.
pub const PLACES: [(&str, &str); 5] = [
    (LEFT, "commerce.e"),
    (RIGHT, "commerce.e"),
    (BLOG, "blog.e"),
    (LEFT, "commerce.r"),
    (RIGHT, "commerce.r"),
];

/// Each inserts the entry `?` into these places. `entry` is unique nowhere, so that a write which
/// is applied twice shows.
const WRITES: [(&str, &[usize]); 8] = [
    ("insert into e (k, entry) values (1, ?)", &[0]),
    ("insert into e (k, entry) values (4, ?)", &[1]),
    ("insert into blog.e (k, entry) values (1, ?)", &[2]),
    ("insert into e (k, entry) values (1, ?), (4, ?)", &[0, 1]),
    ("insert into r (k, entry) values (1, ?)", &[3, 4]),
    ("insert into e (k, entry) select k, ? from seed", &[0, 1]),
    ("insert into blog.e (k, entry) select max(k), ? from seed", &[2]),
    // Its second shard refuses it.
    ("insert into e (k, entry) values (1, ?), (4, null)", &[0]),
];

/// Each gives the entries from `?` on in the two shards of `e`: a scatter, a merge and a gather.
const READS: [&str; 3] = [
    "select entry from e where entry >= ?",
    "select entry from e where entry >= ? order by entry",
    "select entry from e join (select count(*) from seed) s where entry >= ?",
];

#[derive(Debug, Clone, Copy)]
pub enum Step {
    Write(&'static str, &'static [usize]),
    Read(&'static str),
    Begin,
    Commit,
    RollBack,
    Autocommit(bool),
    Savepoint(char),
    RollBackTo(char),
    ImplicitCommit(&'static str),
}

#[derive(Debug)]
pub struct Script {
    pub binary: bool,
    pub deprecates_eof: bool,
    pub steps: Vec<Step>,
}

pub fn create_tables(app: &mut Client) {
    app.ok("alter vschema add reference table r");
    for table in ["e", "blog.e", "r"] {
        app.ok(&format!(
            "create table {table} (k int, id bigint auto_increment, entry bigint not null, primary key (k, id), key (id), key (entry))"
        ));
    }
    app.ok("create table seed (k int primary key)");
    app.ok("insert into seed values (1), (4)");
}

impl Script {
    /// The lowest bits of the seed choose the protocol, the kind of EOF and the first autocommit mode.
    pub fn generate(seed: u64) -> Self {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut steps = vec![if seed & 4 == 0 { Step::Autocommit(false) } else { Step::Begin }];
        for _ in 0..12 {
            let name = *['a', 'b'].choose(random).unwrap();
            steps.push(match random.random_range(0..20) {
                0..10 => {
                    WRITES.choose(random).map(|(sql, places)| Step::Write(sql, places)).unwrap()
                }
                10..12 => Step::Read(READS.choose(random).unwrap()),
                12 => Step::Begin,
                13 => Step::Commit,
                14 => Step::RollBack,
                15 => Step::Autocommit(random.random()),
                16..18 => Step::Savepoint(name),
                18 => Step::RollBackTo(name),
                _ => Step::ImplicitCommit(
                    ["analyze table seed", "drop view if exists v"].choose(random).unwrap(),
                ),
            });
        }
        let (sql, places) = WRITES[3];
        steps.extend([Step::Autocommit(true), Step::Commit, Step::Write(sql, places)]);
        Self { binary: seed & 1 == 0, deprecates_eof: seed & 2 == 0, steps }
    }
}
