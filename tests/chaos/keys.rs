//! Clients that race for the same names, and add children while parents are deleted or moved.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::StdRng;

use crate::habit::Habit;
use crate::load::{connect, first_error, survive};
use crate::support::book::Book;
use crate::support::client::Client;

/// Writers wait for a beat, so that they meet. A name is wanted for a few beats.
const BEAT_MILLIS: u64 = 200;
const BEATS_OF_A_NAME: u64 = 3;

/// What a client was told.
#[derive(Default)]
pub struct Told {
    /// The children that were acknowledged. None is ever deleted.
    pets: Vec<u64>,
    errors: Vec<u16>,
}

pub fn create(app: &mut Client) {
    app.ok("create table person (id bigint primary key, name varchar(20) not null unique)");
    app.ok("create table pet (id bigint primary key, owner bigint not null, foreign key (owner) references person (id))");
    app.ok("alter vschema on pet add vindex lookup (owner)");
}

/// Waits for the next beat, and returns the number of its name.
fn next_name() -> u64 {
    static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let now = BEGAN.elapsed().as_millis() as u64;
    let beat = now / BEAT_MILLIS + 1;
    sleep(Duration::from_millis(beat * BEAT_MILLIS - now));
    beat / BEATS_OF_A_NAME
}

/// `person` was the newest a moment ago.
fn choose_write(random: &mut StdRng, id: u64, name: u64, person: &str) -> String {
    match random.random_range(0..8) {
        0 | 1 => format!("insert into person values ({id}, '{name}')"),
        2 => format!(
            "insert into person values ({id}, '{name}') on duplicate key update name = name"
        ),
        3 => format!("insert into pet values ({id}, {person})"),
        4 => format!("update person set id = {id} where id = {person}"),
        5 => format!("update person set name = '{name}' where id = {person}"),
        _ => format!("delete from person where id = {person}"),
    }
}

pub fn race(book: &Book, port: u16, habit: Habit, mut random: StdRng) -> Told {
    let (mut client, mut told) = (None, Told::default());
    while let Some(id) = book.next_entry() {
        let Some(mut app) = client.take().or_else(|| connect(port, habit)) else {
            sleep(Duration::from_millis(BEAT_MILLIS));
            continue;
        };
        // No gate finds a deadlock that spans two of them.
        let impatient = "set innodb_lock_wait_timeout = 1, autocommit = 1";
        let last = "select ifnull(max(id), 0) from person";
        let person = survive(|| [impatient, last].map(|sql| app.query(sql)));
        let name = next_name();
        let Some([_, person]) = person.filter(|[_, person]| person.error.is_none()) else {
            continue;
        };
        let sql = choose_write(&mut random, id, name, &person.text());
        let is_pet = sql.contains("into pet");
        match first_error(&mut app, &habit.frame(vec![sql], &mut random)) {
            None => told.pets.extend(is_pet.then_some(id)),
            Some(reply) => told.errors.extend(reply.error),
        }
        client = first_error(&mut app, &["rollback".into()]).is_none().then_some(app);
    }
    told
}

/// Checks the rows straight on the shards' primaries, and that their entries find them. Returns how many writes the keys have refused.
pub fn audit(told: &[Told], primaries: &mut [Client; 2], app: &mut Client) -> usize {
    let mut read = |table: &str| {
        let texts = primaries.each_mut().map(|primary| primary.ok(&format!("table {table}")));
        let numbers = |row: &str| {
            let (id, value) = row.split_once(',').unwrap();
            (id.parse::<u64>().unwrap(), value.parse::<u64>().unwrap())
        };
        let mut rows = BTreeMap::new();
        for (id, value) in texts.iter().flat_map(|text| text.split_whitespace()).map(numbers) {
            assert_eq!(rows.insert(id, value), None, "both shards have {table} {id}");
        }
        rows
    };
    let (people, pets) = (read("person"), read("pet"));
    let mut names = BTreeSet::new();
    let repeated = Vec::from_iter(people.iter().filter(|(_, name)| !names.insert(*name)));
    assert!(repeated.is_empty(), "these have the name of another: {repeated:?}");
    let orphans = Vec::from_iter(pets.iter().filter(|(_, owner)| !people.contains_key(owner)));
    assert!(orphans.is_empty(), "these have no parent: {orphans:?}");
    for (id, name) in &people {
        assert_eq!(app.ok(&format!("select id from person where name = '{name}'")), id.to_string());
    }
    for owner in BTreeSet::from_iter(pets.values()) {
        let count = pets.values().filter(|own| *own == owner).count();
        let found = app.ok(&format!("select count(*) from pet where owner = {owner}"));
        assert_eq!(found, count.to_string(), "the lookup misses a pet of {owner}");
    }
    let acknowledged = told.iter().flat_map(|told| &told.pets);
    let lost = Vec::from_iter(acknowledged.filter(|id| !pets.contains_key(id)));
    assert!(lost.is_empty(), "these children are lost: {lost:?}");
    let errors = Vec::from_iter(told.iter().flat_map(|told| &told.errors));
    let refusals =
        [1062, 1451, 1452].map(|code| errors.iter().filter(|own| ***own == code).count());
    assert!(!refusals.contains(&0), "the clients have not met: {refusals:?}");
    refusals.iter().sum()
}
