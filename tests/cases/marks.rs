//! Tests of the runner itself: that both sides agree is not enough for a statement to pass.

use crate::case::{Case, Start};
use crate::clusters::Pair;
use crate::runner;

type Test = fn(&mut Pair) -> Result<(), String>;

pub const TESTS: [(&str, Test); 2] = [
    ("an_unmarked_statement_that_fails_is_reported", |pair| {
        is_reported(pair, "select tpyo from item", "select tpyo from item\n  fails, but is not")
    }),
    ("a_marked_statement_that_succeeds_is_reported", |pair| {
        is_reported(pair, "select id from item -- fails", "select id from item\n  is marked to")
    }),
];

fn is_reported(pair: &mut Pair, body: &'static str, words: &str) -> Result<(), String> {
    match runner::run(Case { start: Start::Fixture, name: "a mistake", body }, pair) {
        Err(report) if report.contains(words) => Ok(()),
        outcome => Err(format!("`{body}` gave {outcome:?}")),
    }
}
