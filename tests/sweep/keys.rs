//! Random schemas with unique and foreign keys, and random writes on them, agree with one MySQL: each
//! reply, and all tables after every few statements.

use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parking_lot::Mutex;

use crate::dice::Dice;
use crate::support::client::{APP, FOUND_ROWS, Login};
use crate::support::demo::Demo;
use crate::support::twins::{Manner, Twins, ask, difference};

const STATEMENTS: usize = 100;
const WORKERS: usize = 3;
/// The tables are compared after every so many statements.
const STRIDE: usize = 5;
/// Of two faults in one statement, the gate may name the other.
const FAULTS: [u16; 6] = [1048, 1062, 1451, 1452, 1761, 1762];

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Number,
    Text,
}

#[derive(Clone)]
struct Column {
    name: String,
    kind: Type,
    is_nullable: bool,
}

struct Table {
    name: String,
    columns: Vec<Column>,
    /// The primary key first.
    unique: Vec<Vec<usize>>,
    /// The columns that an upsert may set only to the new row's values.
    shard_key: Vec<usize>,
    /// MySQL 8.4 can crash, or fail, on a cascade into or out of a table with a key on an expression.
    has_expression: bool,
}

struct Generator {
    dice: Dice,
    tables: Vec<Table>,
}

impl Table {
    fn list(&self, columns: &[usize]) -> String {
        Vec::from_iter(columns.iter().map(|&at| self.columns[at].name.as_str())).join(", ")
    }

    fn sharding(&self) -> String {
        let vindex = |&at: &usize| match self.columns[at].kind {
            Type::Number => "hash",
            Type::Text => "collation_xxhash",
        };
        let (name, columns) = (&self.name, self.list(&self.shard_key));
        match Vec::from_iter(self.shard_key.iter().map(vindex)).as_slice() {
            [only] => format!("on {name} add vindex {only} ({columns})"),
            several => format!(
                "on {name} add vindex {} ({columns}) using multicol with column_vindex = '{}'",
                several.join("_and_"),
                several.join(",")
            ),
        }
    }

    fn add(&mut self, name: String, kind: Type, is_nullable: bool) -> usize {
        self.columns.push(Column { name, kind, is_nullable });
        self.columns.len() - 1
    }
}

impl Generator {
    fn kind(&self) -> Type {
        if self.dice.chance(70) { Type::Number } else { Type::Text }
    }

    /// Returns the statements for the VSchema, and that for the table.
    fn add_table(&mut self, name: String) -> (Vec<String>, String) {
        let dice = &self.dice;
        let mut table = Table {
            name,
            columns: Vec::new(),
            unique: Vec::new(),
            shard_key: vec![0],
            has_expression: false,
        };
        let primary = (0..if dice.chance(20) { 2 } else { 1 })
            .map(|n| table.add(format!("k{n}"), self.kind(), false));
        let primary = primary.collect();
        table.unique.push(primary);
        for number in 0..dice.below(3) {
            let column = table.add(format!("u{number}"), self.kind(), dice.chance(60));
            let other = dice.chance(25).then(|| dice.below(column));
            table.unique.push([column].into_iter().chain(other).collect());
        }
        let mut clauses = Vec::new();
        for number in 0..dice.below(3) {
            let is_own = self.tables.is_empty() || dice.chance(15);
            let parent = if is_own { &table } else { dice.pick(&self.tables) };
            let (key, only_restricts) = (dice.pick(&parent.unique), parent.has_expression);
            let (target, kinds) = (
                format!("{} ({})", parent.name, parent.list(key)),
                Vec::from_iter(key.iter().map(|&at| parent.columns[at].kind)),
            );
            let shares_key =
                !is_own && number == 0 && kinds == [table.columns[0].kind] && dice.chance(25);
            let is_nullable = !shares_key && (is_own || dice.chance(80));
            let add = |(part, kind)| table.add(format!("f{number}_{part}"), kind, is_nullable);
            let columns =
                if shares_key { vec![0] } else { kinds.into_iter().enumerate().map(add).collect() };
            let rule = || {
                dice.one_of(if only_restricts {
                    "restrict"
                } else if is_nullable {
                    "cascade|cascade|set null|restrict"
                } else {
                    "cascade|cascade|no action"
                })
            };
            clauses.push(format!(
                "foreign key ({}) references {target} on delete {} on update {}",
                table.list(&columns),
                rule(),
                rule()
            ));
            if !shares_key && !is_own && dice.chance(15) {
                table.unique.push(columns);
            }
        }
        if dice.chance(25) {
            let column = table.add("p".into(), self.kind(), true);
            let part = match table.columns[column].kind {
                Type::Text if !clauses.is_empty() => "p(1)",
                Type::Number if !clauses.is_empty() => "p",
                Type::Text => dice.one_of("p(1)|p(1)|(lower(p))|(concat(p, k0))"),
                Type::Number => dice.one_of("(p % 5)|(if(p > 2, p, null))|(ifnull(p, 0)), k0"),
            };
            table.has_expression = part.starts_with('(');
            clauses.push(format!("unique ({part})"));
        }
        table.add("v".into(), Type::Number, true);
        let keys = table.unique.iter().enumerate().map(|(number, key)| {
            format!("{} ({})", if number == 0 { "primary key" } else { "unique" }, table.list(key))
        });
        let columns = table.columns.iter().map(|Column { name, kind, is_nullable }| {
            let kind = if *kind == Type::Number { "int" } else { "varchar(4)" };
            format!("{name} {kind}{}", if *is_nullable { "" } else { " not null" })
        });
        let create = format!(
            "create table {} ({})",
            table.name,
            Vec::from_iter(columns.chain(keys).chain(clauses)).join(", ")
        );
        let fit = (1..table.columns.len()).filter(|&at| !table.columns[at].is_nullable);
        let name = table.name.clone();
        let mut layout = match (dice.below(10), dice.any(fit)) {
            (0, _) => vec![format!("add whole table {name}")],
            (1, _) => vec![format!("add reference table {name}")],
            (choice @ 2..6, Some(at)) => {
                table.shard_key = if choice == 5 { vec![at, 0] } else { vec![at] };
                vec![table.sharding()]
            }
            _ => Vec::new(),
        };
        if layout.iter().all(|words| words.starts_with("on ")) && dice.chance(15) {
            let column = &dice.pick(&table.columns).name;
            layout = vec![table.sharding(), format!("on {name} add vindex lookup ({column})")];
        }
        self.tables.push(table);
        (layout.iter().map(|words| format!("alter vschema {words}")).collect(), create)
    }

    fn value(&self, column: &Column) -> String {
        match column.kind {
            _ if column.is_nullable && self.dice.chance(30) => "null".into(),
            Type::Number => self.dice.one_of("1|2|3|4|5|6|11|1|2|4|6|'4'|2 + 1").into(),
            Type::Text => {
                self.dice.one_of("'a'|'A'|'b'|'c'|'d'|'e'|'é'|'f'|'a'|'b'|'ab'|lower('C')").into()
            }
        }
    }

    /// MySQL finds them in the order of the primary key, since no other index can serve. It is not
    /// asked to sort them all, as a sorted DELETE stops at a row that a cascade has taken.
    fn some_rows(&self, table: &Table) -> String {
        let column = self.dice.pick(&table.columns);
        let (name, test) = (&column.name, self.dice.one_of("=|=|=|>|<>"));
        let equals = |&at: &usize| {
            format!("{} = {}", table.columns[at].name, self.value(&table.columns[at]))
        };
        let condition = match self.dice.below(12) {
            10.. => Vec::from_iter(self.dice.pick(&table.unique).iter().map(equals)).join(" and "),
            0 => "coalesce(v, 0) >= 0".into(),
            1..4 if table.unique[0].len() == 1 => format!("k0 = {}", self.value(&table.columns[0])),
            _ if name.starts_with('f') => format!("v {test} {}", self.dice.below(5)),
            _ => format!("coalesce({name}) {test} {}", self.value(column)),
        };
        let first = format!(" order by {} limit 1", table.list(&table.unique[0]));
        format!("where {condition}{}", self.dice.maybe(15, &first))
    }

    fn insert(&self, table: &Table) -> String {
        let dice = &self.dice;
        let row = || {
            format!(
                "({})",
                Vec::from_iter(table.columns.iter().map(|own| self.value(own))).join(", ")
            )
        };
        let rows = dice.some(if dice.chance(50) { 1 } else { 4 }, row).join(", ");
        let assign = || {
            let at = dice.below(table.columns.len());
            let column @ Column { name, .. } = &table.columns[at];
            let renew = |&at: &usize| format!("{0} = new.{0}", table.columns[at].name);
            match table.unique[0].contains(&at) || dice.chance(60) {
                _ if table.shard_key.contains(&at) => {
                    Vec::from_iter(table.shard_key.iter().map(renew)).join(", ")
                }
                true => renew(&at),
                false => format!("{name} = {}", self.value(column)),
            }
        };
        let name = &table.name;
        match dice.below(10) {
            0..2 => format!("insert into {name} values {rows}"),
            2..6 => format!("insert ignore into {name} values {rows}"),
            6 => format!("replace into {name} values {rows}"),
            _ => format!(
                "insert {}into {name} values {rows} as new on duplicate key update {}",
                dice.maybe(20, "ignore "),
                dice.some(2, assign).join(", ")
            ),
        }
    }

    fn statement(&self, number: usize) -> String {
        let dice = &self.dice;
        let table = dice.pick(&self.tables);
        let ignore = dice.maybe(20, "ignore ");
        let assign = || {
            let column @ Column { name, kind, .. } = dice.pick(&table.columns);
            match *kind == Type::Number && dice.chance(25) {
                true => format!("{name} = {name} {} 1", dice.one_of("+|-")),
                false => format!("{name} = {}", self.value(column)),
            }
        };
        match dice.below(if number < STATEMENTS / 5 { 1 } else { 24 }) {
            20.. => {
                let column = dice.pick(&table.columns);
                format!(
                    "select {} from {} where {} in ({}){}",
                    dice.one_of("*|*|count(*), sum(v)"),
                    table.name,
                    column.name,
                    dice.some(2, || self.value(column)).join(", "),
                    dice.maybe(20, " for update")
                )
            }
            0..10 => self.insert(table),
            10..16 => format!(
                "update {ignore}{} set {} {}",
                table.name,
                dice.some(2, assign).join(", "),
                self.some_rows(table)
            ),
            16..19 => format!("delete {ignore}from {} {}", table.name, self.some_rows(table)),
            19 => dice.one_of("begin|begin|commit|rollback").into(),
        }
    }
}

#[derive(Default)]
struct Tally {
    statements: usize,
    changes: usize,
    /// By the plain server's error.
    faults: std::collections::BTreeMap<u16, usize>,
    other_faults: usize,
    differences: Vec<String>,
}

/// An episode ends at its first difference.
fn play((sharded, plain): (&Demo, &Demo), seed: u64, tally: &Mutex<Tally>) {
    let counts_found_rows = seed.is_multiple_of(3);
    let flags = APP.flags | if counts_found_rows { FOUND_ROWS } else { 0 };
    let twins = &mut Twins::new(sharded, plain, Login { flags, ..APP });
    let mut generator = Generator { dice: Dice::new(seed), tables: Vec::new() };
    let mut script = String::new();
    for number in 0..generator.dice.within(2..5) {
        let (layout, create) = generator.add_table(format!("k{seed}_{number}"));
        for layout in layout {
            writeln!(script, "{layout};").unwrap();
            twins.gate.ok(&layout);
        }
        writeln!(script, "{create};").unwrap();
        twins.agree(&create);
    }
    if generator.dice.chance(30) {
        twins.agree("set transaction_isolation = 'READ-COMMITTED'");
    }
    let contents = |table: &Table| {
        format!(
            "select json_array('{}', {}) from {0}",
            table.name,
            table.list(&Vec::from_iter(0..table.columns.len()))
        )
    };
    let contents = Vec::from_iter(generator.tables.iter().map(contents));
    let mut recent = Vec::new();
    for number in 0..STATEMENTS {
        let sql = generator.statement(number);
        let binary = sql != "begin" && generator.dice.chance(25);
        let both = || {
            [&mut twins.gate, &mut twins.plain].map(|client| ask(client, &sql, binary).remove(0))
        };
        let [mut gate, plain] = catch_unwind(AssertUnwindSafe(both))
            .unwrap_or_else(|_| panic!("seed {seed}: a server has gone at\n{script}{sql}"));
        if counts_found_rows && sql.contains("duplicate") && gate.error.is_none() {
            // The reply for one row does not tell an insert from an update that has changed nothing.
            gate.message.clone_from(&plain.message);
        }
        recent.push(sql);
        tally.lock().statements += 1;
        tally.lock().changes += usize::from(plain.affected > 0);
        plain.error.inspect(|code| *tally.lock().faults.entry(*code).or_default() += 1);
        let mut found = difference([&gate, &plain], Manner::default());
        if found.is_some()
            && [&gate, &plain]
                .iter()
                .all(|own| own.error.is_some_and(|code| FAULTS.contains(&code)))
        {
            tally.lock().other_faults += 1;
            found = None;
        }
        let mut due = contents.iter().filter(|_| (number + 1) % STRIDE == 0);
        found = found.or_else(|| due.find_map(|sql| twins.compare(sql, Manner::default()).err()));
        if let Some(found) = found {
            let last = recent[number - number % STRIDE..].join(";\n");
            let rows = Vec::from_iter(contents.iter().map(|sql| twins.plain.ok(sql))).join("\n");
            tally.lock().differences.push(format!("seed {seed}, statement {number}:\n{script}{last};\n{found}\nrows on one MySQL:\n{rows}"));
            break;
        }
    }
    twins.agree("rollback");
    twins.agree(&format!(
        "drop table {}",
        Vec::from_iter(generator.tables.iter().map(|own| own.name.as_str())).join(", ")
    ));
}

/// Fails if any episode of these seeds differs.
pub fn check(sharded: &Demo, plain: &Demo, seeds: std::ops::Range<u64>) {
    let (waiting, tally) = (Mutex::new(seeds), Mutex::<Tally>::default());
    let next_seed = || waiting.lock().next();
    std::thread::scope(|scope| {
        for _ in 0..crate::variable("SWEEP_WORKERS").unwrap_or(WORKERS) {
            scope.spawn(|| {
                std::iter::from_fn(next_seed).for_each(|seed| play((sharded, plain), seed, &tally))
            });
        }
    });
    let Tally { statements, changes, faults, other_faults, differences } = tally.into_inner();
    println!("{}", differences.join("\n\n"));
    println!(
        "{statements} statements: {changes} changed rows; errors {faults:?}, of which {other_faults} named another fault"
    );
    assert!(differences.is_empty(), "{} episodes differ", differences.len());
    assert!(changes * 5 > statements, "too few statements change rows");
    assert!(
        [1062, 1451, 1452].iter().all(|code| faults.contains_key(code)),
        "too few keys are broken"
    );
    assert!(other_faults * 10 < faults.values().sum(), "too many errors differ");
}
