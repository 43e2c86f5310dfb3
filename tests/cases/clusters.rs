//! The clusters that the cases share: one pair for each number of shards, started at its first use.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::case::{Case, Start};
use crate::support::client::{APP, Client, Login};
use crate::support::demo::Demo;
use crate::support::twins::Twins;

const OTHER_SETTINGS: &str = "set names latin1, sql_mode = 'ANSI', time_zone = '-03:00', \
    foreign_key_checks = 0, sql_select_limit = 1, @n = 99, @old = 1";

/// A gate with its shards, and the plain MySQL that it is compared with.
pub struct Pair {
    /// A client of the gate that has other settings, and shares the pooled connections.
    other: Client,
    has_fixture: bool,
    sharded: Demo,
    plain: Demo,
}

impl Pair {
    fn start(shards: u8) -> Self {
        let sharded = Demo::shards(shards);
        let mut other = sharded.app();
        other.ok(OTHER_SETTINGS);
        Self { other, has_fixture: false, sharded, plain: Demo::shards(1) }
    }

    /// New connections to both sides, which then hold what the case starts with and nothing else.
    pub fn connect(&mut self, login: Login<'_>, case: Case) -> Twins {
        let twins = || Twins::new(&self.sharded, &self.plain, APP);
        match case.start {
            Start::Empty => twins().drop_all(),
            Start::Fixture if !self.has_fixture => twins().renew_fixture(),
            Start::Fixture => {}
        }
        self.has_fixture = case.start == Start::Fixture && case.only_reads();
        Twins::new(&self.sharded, &self.plain, login)
    }

    /// Has the other client use every shard and a gather, and checks that it sees its own session.
    pub fn interleave_other_client(&mut self, start: Start) {
        let session = "select @n, @s, last_insert_id(), @@time_zone";
        if start == Start::Fixture {
            self.other.ok(&format!("{session} from empty_one"));
            assert_eq!(
                self.other.ok("select @n, @s, count(distinct body) * 0 from note"),
                "99,NULL,0"
            );
        }
        assert_eq!(self.other.ok(session), "99,NULL,0,-03:00");
    }
}

#[derive(Default)]
pub struct Clusters {
    by_shards: Mutex<BTreeMap<u8, Arc<Mutex<Option<Pair>>>>>,
}

impl Clusters {
    /// Gives a test a pair to itself. A test that fails or panics may leave the two sides unlike,
    /// so its pair is stopped, and the next test starts another.
    pub fn lend(
        &self,
        shards: u8,
        test: impl FnOnce(&mut Pair) -> Result<(), String>,
    ) -> Result<(), String> {
        let slot = self.by_shards.lock().entry(shards).or_default().clone();
        let mut slot = slot.lock();
        let mut pair = slot.take().unwrap_or_else(|| Pair::start(shards));
        test(&mut pair)?;
        *slot = Some(pair);
        Ok(())
    }
}
