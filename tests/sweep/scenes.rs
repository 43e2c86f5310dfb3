//! Features that need a table of a certain shape, or several statements. A value that differs from
//! run to run is never compared itself, only something that must hold of it.

use crate::dice::Dice;
use crate::generator::Generator;
use crate::schema::{Kind, OPTIONS};
use crate::script::{Fixture, Step};
use crate::types::Use;

const WORDS: &str = "walnut|cherry|maple|willow|birch";

/// An episode has at most one of these, with a table for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scene {
    Volatile,
    Ids,
    Tree,
    BadDates,
    FullText,
}

fn table_name(seed: u64) -> String {
    format!("x_{seed}")
}

impl Scene {
    pub fn choose(dice: &Dice) -> Option<Self> {
        match dice.below(20) {
            0..4 => Some(Self::Volatile),
            4..7 => Some(Self::Ids),
            7 | 8 => Some(Self::Tree),
            9 => Some(Self::FullText),
            10..13 => Some(Self::BadDates),
            _ => None,
        }
    }

    pub fn fixture(self, dice: &Dice, seed: u64) -> Fixture {
        let name = table_name(seed);
        let rows = |row: &dyn Fn(usize) -> String| Vec::from_iter((1..=8).map(row)).join(", ");
        let (columns, values, contents) = match self {
            Self::Volatile => {
                let key = dice.one_of("k|k|at, k");
                let default = dice.one_of("current_timestamp(6)|(now(6))");
                let columns = format!(
                    "k int, at datetime(6) not null default '2000-01-01', tag varchar(40), \
                     made datetime(6) default {default}, token char(36) default (uuid()), primary key ({key})"
                );
                (columns, format!("(k) values {}", rows(&|k| format!("({k})"))), "k, tag")
            }
            Self::Ids => {
                let ty = dice.one_of("int|mediumint unsigned|bigint");
                let columns = format!("k {ty} auto_increment primary key, n int, copy bigint");
                (columns, "(n) values (0)".into(), "n, copy")
            }
            Self::Tree => {
                let action = dice.one_of("|| on delete cascade");
                let columns = format!(
                    "k int, s int, parent int, primary key (k, s), \
                     foreign key (k, parent) references {name} (k, s){action}"
                );
                let chain =
                    |k| format!("({k}, 1, null), ({k}, 2, 1), ({k}, 3, {})", dice.within(1..3));
                (columns, format!("values {}", rows(&chain)), "k, s, parent")
            }
            Self::BadDates => {
                let dates = "0|0|'1984-00-00'|'2024-05-00'|'2023-02-31'|'2024-01-01'";
                let row = |k| format!("({k}, {}, 0)", dice.one_of(dates));
                let ty = dice.one_of("date|datetime|datetime(3)|timestamp null");
                let columns = format!("k int primary key, day {ty}, n int");
                (columns, format!("values {}", rows(&row)), "k, day, n")
            }
            Self::FullText => {
                let row = |k| format!("({k}, '{} {}')", dice.one_of(WORDS), dice.one_of(WORDS));
                let columns = "k int primary key, body text, fulltext (body)".into();
                (columns, format!("values {}", rows(&row)), "k, body")
            }
        };
        Fixture {
            create: vec![format!("create table {name} ({columns}) {OPTIONS}")],
            load: Some(format!("insert ignore into {name} {values}")),
            contents: contents.into(),
            drop: vec![format!("drop table if exists {name}")],
            name,
        }
    }
}

impl Generator<'_> {
    pub fn scene(&self, scene: Scene) -> Step {
        let name = table_name(self.seed);
        match scene {
            Scene::Volatile => match self.dice.below(3) {
                0 => self.volatile_read(&name),
                1 => self.volatile_update(&name),
                _ => self.volatile_insert(&name),
            },
            Scene::Ids => self.generated_ids(&name),
            Scene::Tree => self.ordered_delete(&name),
            Scene::BadDates => self.bad_dates(&name),
            Scene::FullText => self.search(&name),
        }
    }

    fn volatile_read(&self, name: &str) -> Step {
        self.tag("volatile read");
        let choices = "select 'one' from $ join (select ceil(rand() * 7 + 0.5) as pick) d on d.pick = $.k|\
            select count(distinct d.x), count(*) from $, (select uuid() as x) d|\
            select count(distinct concat(now(6), left(k, 0))) from $|\
            select sum(cast(rand(11) * 1000 as signed)) from $";
        Step::read(self.dice.one_of(choices).replace('$', name))
    }

    fn volatile_update(&self, name: &str) -> Step {
        let dice = self.dice;
        let (tag, value) = *dice.pick(&[
            ("UUID", "uuid()"),
            ("clock", "now(6)"),
            ("clock", "utc_timestamp(6)"),
            ("seeded RAND", "rand(5)"),
        ]);
        self.tag(tag);
        let sql = if dice.chance(40) {
            self.tag("volatile derived table");
            format!("update {name} join (select {value} as x) d set tag = d.x")
        } else {
            format!(
                "update {name} set tag = {value}{}",
                dice.one_of("|| where k > 2| order by k limit 5")
            )
        };
        Step {
            probes: vec![format!("select count(tag), count(distinct tag) from {name}")],
            after: vec![format!("update {name} set tag = null")],
            ..Step::write(name, sql)
        }
    }

    fn volatile_insert(&self, name: &str) -> Step {
        self.tag("clock in an INSERT");
        let dice = self.dice;
        let sql = match dice.below(3) {
            0 => format!("insert into {name} (k, at) select k + 10, now(6) from {name}"),
            _ => {
                let rows =
                    Vec::from_iter((11..dice.within(12..17)).map(|k| format!("({k}, now(6))")));
                format!("insert into {name} (k, at) values {}", rows.join(", "))
            }
        };
        let invariants =
            "count(distinct made), count(distinct at), sum(at = made), count(distinct token)";
        Step {
            probes: vec![format!("select {invariants} from {name} where k > 10")],
            after: vec![format!("delete from {name} where k > 10")],
            ..Step::write(name, sql)
        }
    }

    fn generated_ids(&self, name: &str) -> Step {
        self.tag("AUTO_INCREMENT");
        let dice = self.dice;
        let row = || {
            let zero = if self.has_mode("NO_AUTO_VALUE_ON_ZERO") { "null" } else { "0" };
            let id = *dice.pick(&["null", "default", zero]);
            format!("({id}, {}, {})", dice.below(99), dice.one_of("1|n|k|last_insert_id()"))
        };
        let sql = if dice.chance(70) {
            format!("insert into {name} (k, n, copy) values {}", dice.some(4, row).join(", "))
        } else {
            let source = self.source();
            let order = self.order_by(source.primary_key());
            format!(
                "insert into {name} (n) select {} from {}{order} limit 3",
                source.number(),
                source.declared()
            )
        };
        Step {
            before: vec!["do last_insert_id(0)".into()],
            probes: vec![
                format!("select n from {name} where k = last_insert_id()"),
                format!("select n, copy from {name} where k >= last_insert_id() order by k"),
            ],
            after: vec!["do last_insert_id(0)".into()],
            any_insert_id: true,
            ..Step::write(name, sql)
        }
    }

    /// Asks for an id after the column's greatest, so nothing can follow it in an episode.
    pub fn last_id(&self) -> Step {
        self.tag("ids used up");
        let name = table_name(self.seed);
        let create = &self.schema.fixtures.last().unwrap().create[0];
        let greatest = [("k int", i32::MAX.into()), ("k mediumint", (1 << 24) - 1)]
            .into_iter()
            .find_map(|(ty, greatest)| create.contains(ty).then_some(greatest))
            .unwrap_or(i64::MAX);
        Step {
            before: vec![format!("insert into {name} (k) values ({greatest})")],
            ..Step::write(&name, format!("insert into {name} (n) values (1)"))
        }
    }

    /// Whether a parent can go depends on whether its children went before it.
    fn ordered_delete(&self, name: &str) -> Step {
        self.tag("foreign key");
        let dice = self.dice;
        let filter = dice.one_of("| where k > 4| where k in (1, 4, 6)| where s > 1| where k = 3");
        // MySQL 8.4 ends a sorted DELETE, and says OK, at the first row that a cascade has taken.
        let cascades = self.schema.fixtures.last().unwrap().create.concat().contains("cascade");
        let parents_first = if cascades { "s desc, k desc" } else { "s, k" };
        let order =
            dice.one_of(&format!("s desc, k|k, s desc|k desc, s desc|{parents_first}")).to_owned();
        let sql =
            format!("delete from {name}{filter} order by {order}{}", dice.maybe(40, " limit 7"));
        let refill = self.schema.fixtures.last().unwrap().load.clone();
        Step { before: Vec::from_iter(refill), ..Step::write(name, sql) }
    }

    /// Works under any mode on dates that the mode may forbid. No plan for these copies a date.
    fn bad_dates(&self, name: &str) -> Step {
        self.tag("bad dates");
        let dice = self.dice;
        let key = dice.within(1..9);
        let join = format!("{name} a {} {name} b on b.day = a.day", dice.one_of("join|left join"));
        match dice.below(5) {
            0 => Step::read(format!("select count(b.k) from {join}")),
            1 => Step::read(format!("select sum(b.k) from {join} where a.k = {key}")),
            2 => Step::read(format!("select k, day from {name} order by day desc, k limit {key}")),
            3 => Step::write(
                name,
                format!("update {name} set n = n + 1 order by day, k limit {key}"),
            ),
            _ => Step::write(name, format!("update {join} set b.n = {key} where a.k = {key}")),
        }
    }

    /// Boolean mode only: a word's rank depends on the rows of one server.
    fn search(&self, name: &str) -> Step {
        self.tag("MATCH");
        let dice = self.dice;
        let words = format!("{}{}", dice.one_of(WORDS), dice.one_of("|*| -maple| +cherry"));
        let matches = format!("match (x.body) against ('{words}' in boolean mode)");
        let source = self.source();
        let number = source.number();
        let other = source.declared();
        Step::read(match dice.below(4) {
            0 => format!("select x.k from {name} x where {matches} order by x.k"),
            1 => format!("select count(distinct x.body) from {name} x where {matches}"),
            2 => format!(
                "select count(*) from {other} join {name} x on x.k = {number} where {matches}"
            ),
            _ => format!(
                "select count(*) from {other} where {number} in (select k from {name} x where {matches})"
            ),
        })
    }

    /// A step that changes the session for a moment.
    pub fn side_effect(&self) -> Step {
        let view = self.schema.tables.iter().find(|table| table.kind == Kind::View);
        match (self.dice.below(10), view) {
            (0, _) => self.named_lock(),
            (1 | 2, Some(view)) => {
                self.tag("temporary table hides a view's table");
                Step {
                    before: vec![format!("create temporary table {} (z int)", view.base)],
                    after: vec![format!("drop temporary table {}", view.base)],
                    ..Step::read(format!(
                        "select count(*), max({}) from {}",
                        view.number().name,
                        view.name
                    ))
                }
            }
            (3 | 4, _) => self.safe_update(),
            _ => self.table_from_query(),
        }
    }

    fn named_lock(&self) -> Step {
        self.tag("named lock");
        let lock = format!("'lock_{}'", self.seed);
        let question =
            self.dice.one_of("is_used_lock($) = connection_id()|is_free_lock($)|release_lock($)");
        Step {
            before: vec![format!("do get_lock({lock}, 0)")],
            after: vec!["do release_all_locks()".into()],
            ..Step::session(format!("select {}", question.replace('$', &lock)))
        }
    }

    /// Under `sql_safe_updates`, a write that finds its rows by their keys, or one that has no WHERE.
    fn safe_update(&self) -> Step {
        self.tag("sql_safe_updates");
        let table = &self.schema.tables[0];
        let target = self.aliased(table);
        let other = self.aliased(&self.schema.tables[1]);
        let set = format!("set {} = {}", target.number(), self.dice.below(7));
        let sql = match (self.one_row(&target), self.one_row(&other)) {
            (Some(own), Some(others)) if self.dice.chance(70) => {
                format!(
                    "update {}, {} {set} where {own} and {others}",
                    target.declared(),
                    other.declared()
                )
            }
            _ => format!("update {} {set}", target.declared()),
        };
        Step {
            before: vec!["set sql_safe_updates = 1".into()],
            after: vec!["set sql_safe_updates = 0".into()],
            ..Step::write(&table.name, sql)
        }
    }

    fn table_from_query(&self) -> Step {
        self.tag("CREATE TEMPORARY TABLE … SELECT");
        // As in any write, the conditions must not warn.
        self.target.set(Some(&self.schema.tables[1]));
        let (body, scope) = self.filtered();
        let number = self.number(&scope);
        let (name, column) = self.column(&scope, Use::Store);
        let (query, contents) = if self.dice.chance(40) {
            (format!("select {number} as x, count(*) as y {body} group by {number}"), "y".into())
        } else {
            (format!("select {number} as x, {name} as y {body}"), column.ty.lossless("y"))
        };
        let sql = format!("create temporary table copied {}{query}", self.dice.maybe(50, "as "));
        Step {
            probes: vec![format!("select x, y, {contents} from copied limit 100000")],
            after: vec!["drop temporary table if exists copied".into()],
            any_row_error: true,
            ..Step::session(sql)
        }
    }
}
