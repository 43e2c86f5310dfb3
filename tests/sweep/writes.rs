//! UPDATE and DELETE. No shard key changes, and no row gets a value that depends on which of several
//! matches is met first.

use crate::generator::{Generator, Source};
use crate::schema::{Clock, Column, Kind, Role, Table};
use crate::script::Step;
use crate::types::{Family, Use};

impl<'a> Generator<'a> {
    pub fn write(&self) -> Step {
        let table = self.table();
        self.target.set(Some(table));
        let target = Source { alias: table.name.clone(), table };
        if table.kind == Kind::View {
            self.tag("write through a view");
        }
        let mut step = match self.dice.below(40) {
            0..12 => self.insert_values(table),
            12..16 => self.insert_select(table),
            16 | 17 => self.refill(table),
            18..28 => self.update(&target),
            28..32 => self.joined_update(table),
            32..36 => self.delete(&target),
            36 => self.joined_delete(table),
            37 => self.renumber(&target),
            _ => self.warning_write(&target),
        };
        if step.probes.is_empty() && self.dice.chance(10) {
            step.probes.push("select row_count(), last_insert_id()".into());
        }
        step
    }

    /// Brings back the first rows, so that the table does not run empty.
    fn refill(&self, table: &Table) -> Step {
        self.tag("refill");
        let fixture =
            self.schema.fixtures.iter().find(|fixture| fixture.name == table.base).unwrap();
        Step { any_row_error: true, ..Step::write(&table.base, fixture.load.clone().unwrap()) }
    }

    pub fn ignore(&self, percent: usize) -> &'static str {
        let word = self.dice.maybe(percent, "ignore ");
        if !word.is_empty() {
            self.tag("IGNORE");
        }
        word
    }

    /// A literal to store, now and then one that does not fit.
    pub fn stored_literal(&self, column: &Column) -> String {
        match self.dice.below(30) {
            0 | 1 if column.nullable => "null".into(),
            2 if !matches!(column.role, Role::Key) => {
                if !column.nullable {
                    self.tag("NULL for NOT NULL");
                }
                "null".into()
            }
            3 | 4 => {
                self.tag("odd value");
                self.dice.pick(&column.ty.odd).clone()
            }
            _ => self.literal(&column.ty).into(),
        }
    }

    /// A value for `column` that may be made from the columns of `scope`.
    pub fn stored_value(&self, column: &Column, scope: &[Source<'a>]) -> String {
        let dice = self.dice;
        let is_stored = |other: &Column| other.role != Role::Generated;
        if column.role != Role::Data {
            return match dice.below(3) {
                0 => self.stored_literal(column),
                _ => format!("({} + {}) % 7", self.number(scope), dice.one_of("1|2|3|@v")),
            };
        }
        // A converted value could be a second spelling of a text, or a bad date.
        let may_convert = match column.ty.family {
            _ if column.ty.fit_for == Use::Store => false,
            Family::Text => self.schema.oddities.spellings,
            _ => !column.ty.has_date() || self.schema.oddities.bad_dates,
        };
        let copy = match dice.below(10) {
            0..3 => {
                self.column_where(scope, |other| is_stored(other) && other.ty.sql == column.ty.sql)
            }
            3 if may_convert => {
                self.tag("copy between types");
                self.column_where(scope, |other| is_stored(other) && other.ty.fit_for > Use::Store)
            }
            4 if column.ty.has_date() && self.clock == Clock::Frozen => return "now(6)".into(),
            4 if column.ty.is_exact_number() => return format!("{} / 3", self.number(scope)),
            _ => None,
        };
        copy.map_or_else(|| self.stored_literal(column), |(name, _)| name)
    }

    /// The columns that an UPDATE may set, in a random order.
    pub fn settable(&self, table: &'a Table) -> Vec<&'a Column> {
        self.dice.shuffled(table.with_role(Role::Number).chain(table.with_role(Role::Data)))
    }

    /// Now and then an ORDER BY, a LIMIT or both.
    fn order_and_limit(&self, target: &Source<'a>) -> String {
        let dice = self.dice;
        if target.table.kind == Kind::Reference || dice.chance(55) {
            return String::new();
        }
        self.tag("ordered or limited write");
        if dice.chance(15) {
            return " limit 1000".into();
        }
        let leading =
            dice.chance(60).then(|| self.column(std::slice::from_ref(target), Use::Sort).0);
        let order = self.order_by(leading.into_iter().chain(target.primary_key()));
        format!("{order}{}", dice.maybe(75, &format!(" limit {}", dice.within(1..4))))
    }

    fn update(&self, target: &Source<'a>) -> Step {
        let dice = self.dice;
        let scope = std::slice::from_ref(target);
        let mut assignments = Vec::new();
        for column in self.settable(target.table).into_iter().take(dice.within(1..4)) {
            let value = if column.role == Role::Number && dice.chance(15) {
                self.scalar_subquery(&[], &self.source())
            } else {
                self.stored_value(column, scope)
            };
            assignments.push(format!("{} = {value}", column.name));
        }
        let filter = if dice.chance(85) {
            format!(" where {}", self.condition(scope, 1))
        } else {
            String::new()
        };
        let head = format!("update {}{}{}", self.hint(), self.ignore(20), target.alias);
        let sql = format!(
            "{head} set {}{filter}{}",
            assignments.join(", "),
            self.order_and_limit(target)
        );
        Step { any_row_error: true, ..Step::write(&target.table.base, sql) }
    }

    fn delete(&self, target: &Source<'a>) -> Step {
        let scope = std::slice::from_ref(target);
        let head = format!("delete {}{}from {}", self.hint(), self.ignore(10), target.alias);
        let mut filter = self.condition(scope, 1);
        let tail = self.order_and_limit(target);
        if tail.is_empty() && self.dice.chance(50) {
            filter += &format!(" and {} > 3", target.number());
        }
        Step::write(&target.table.base, format!("{head} where {filter}{tail}"))
    }

    fn joined_update(&self, table: &'a Table) -> Step {
        self.tag("joined UPDATE");
        let dice = self.dice;
        let scope = [self.aliased(table), self.source()];
        let [target, other] = &scope;
        // The other table gives values only if its whole key is matched: then one of its rows does.
        let match_key = |key: &Column| {
            let is_same = |own: &Column| own.ty.sql == key.ty.sql && key.ty.fit_for >= Use::Compare;
            let (name, _) = self.column_where(&scope[..1], is_same)?;
            Some(format!("{} = {name}", other.name(key)))
        };
        let whole_key: Option<Vec<String>> =
            other.table.with_role(Role::Key).map(match_key).collect();
        let (on, givers) = match whole_key {
            Some(parts) if dice.chance(70) => (parts.join(" and "), &scope[1..]),
            _ => (self.join_condition(&scope[..1], other), &scope[..1]),
        };
        // MySQL makes the assignments of a joined UPDATE in no set order, so there is one.
        let column = self.settable(table)[0];
        let assignment = format!("{} = {}", target.name(column), self.stored_value(column, givers));
        let tables = format!(
            "{} {} {}",
            target.declared(),
            dice.one_of("join|join|left join"),
            other.declared()
        );
        let filter = if dice.chance(50) {
            format!(" where {}", self.condition(&scope, 0))
        } else {
            String::new()
        };
        let sql = format!(
            "update {}{}{tables} on {on} set {assignment}{filter}",
            self.hint(),
            self.ignore(20)
        );
        Step { any_row_error: true, ..Step::write(&table.base, sql) }
    }

    fn joined_delete(&self, table: &'a Table) -> Step {
        self.tag("joined DELETE");
        let scope = [self.aliased(table), self.source()];
        let [target, other] = &scope;
        let on = self.join_condition(&scope[..1], other);
        let tables = format!(
            "{} {} {} on {on}",
            target.declared(),
            self.dice.one_of("join|left join"),
            other.declared()
        );
        let head =
            self.dice.one_of("delete $ from|delete from $ using").replace('$', &target.alias);
        Step::write(&table.base, format!("{head} {tables} where {}", self.condition(&scope, 0)))
    }

    /// An UPDATE whose result depends on the order of its rows, or that names the key as `_rowid`.
    fn renumber(&self, target: &Source<'a>) -> Step {
        let table = target.table;
        if table.kind == Kind::Reference {
            return self.update(target);
        }
        let number = &table.number().name;
        let second_key = table.with_role(Role::Key).nth(1);
        let has_rowid = table.shard_key().ty.family == Family::Integer && table.kind != Kind::View;
        let (tag, assignment) = match second_key {
            Some(key) if self.dice.chance(60) => ("key shift", format!("{0} = {0} + 1", key.name)),
            None if has_rowid && self.dice.chance(60) => {
                ("_rowid", format!("{number} = abs(_rowid % 7), _rowid = _rowid"))
            }
            _ => ("seeded RAND", format!("{number} = floor(rand({}) * 7)", self.dice.below(99))),
        };
        self.tag(tag);
        let order = self.order_by(target.primary_key());
        let sql = format!(
            "update {}{} set {assignment}{order}{}",
            self.ignore(30),
            table.name,
            self.dice.maybe(50, " limit 3")
        );
        Step::write(&table.base, sql)
    }

    /// A write whose condition warns on some rows. No index serves it and no LIMIT cuts it, so every
    /// plan tests every row.
    fn warning_write(&self, target: &Source<'a>) -> Step {
        let dice = self.dice;
        let table = target.table;
        if table.kind == Kind::View {
            return self.delete(target);
        }
        self.tag("condition that warns");
        let number = target.number();
        let is_text =
            |column: &Column| column.ty.family == Family::Text && column.ty.fit_for == Use::Index;
        let condition = match self.column_where(std::slice::from_ref(target), is_text) {
            Some((name, _)) if dice.chance(50) => format!("{name} + 0 = 10"),
            _ => dice.one_of("6 / $ > 5|7 % $ = 3|concat($, 'x') = 4").replace('$', &number),
        };
        let ignore = self.ignore(20);
        let head = match dice.below(3) {
            0 => format!("delete {ignore}from {}", table.name),
            _ => format!("update {ignore}{} set {number} = {}", table.name, dice.below(7)),
        };
        let tail = match dice.below(3) {
            0 if table.kind != Kind::Reference => " limit 1000".into(),
            1 if table.kind != Kind::Reference => self.order_by(target.primary_key()),
            _ => String::new(),
        };
        Step::write(&table.base, format!("{head} where {condition}{tail}"))
    }
}
