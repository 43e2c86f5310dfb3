//! Queries. Where a LIMIT cuts or an order is compared, the order is total, and no result shows one
//! of several equal spellings.

use crate::expressions::{Item, bigint};
use crate::generator::{Generator, Source};
use crate::schema::{NAMES, Role};
use crate::script::Step;
use crate::types::Use;

/// A SELECT before it has its aliases, order and limit.
struct Query {
    distinct: bool,
    items: Vec<Item>,
    /// From FROM to HAVING.
    body: String,
    /// Expressions in which no two rows tie.
    total_order: Vec<String>,
}

impl<'a> Generator<'a> {
    pub fn read(&self) -> Step {
        let query = match self.dice.below(20) {
            0..10 => self.rows(),
            10..16 => self.groups(),
            16 => self.distinct_rows(),
            17 => self.windows(),
            18 => self.derived(),
            _ => return self.set_operation(),
        };
        self.finish(query)
    }

    /// What stands after FROM, and the tables that it brings.
    pub fn joined(&self) -> (String, Vec<Source<'a>>) {
        let dice = self.dice;
        let first = self.source();
        let left = first.declared();
        if dice.chance(62) {
            return (left, vec![first]);
        }
        self.tag("join");
        let second = self.source();
        let right = second.declared();
        let mut scope = vec![first, second];
        let on = self.join_condition(&scope[..1], &scope[1]);
        let join = || dice.one_of("join|join|inner join|left join|left outer join|right join");
        let share_number = scope.iter().all(|source| source.table.number().name == "n");
        let sql = match dice.below(16) {
            0 => {
                self.tag("ODBC join");
                format!("{{ oj {left} left outer join {right} on {on} }}")
            }
            1 if share_number => {
                self.tag("USING");
                format!("{left} {} {right} using (n)", join())
            }
            2 if share_number => {
                self.tag("NATURAL");
                let other = scope.remove(1);
                let side = dice.maybe(40, "left ");
                format!(
                    "{left} natural {side}join (select distinct n from {}) {}",
                    other.table.name, other.alias
                )
            }
            3 | 4 => {
                let third = self.source();
                let inner = self.join_condition(&scope[1..], &third);
                let nested = format!("{right} {} {} on {inner}", join(), third.declared());
                scope.push(third);
                if dice.chance(50) {
                    self.tag("nested join without brackets");
                    format!("{left} left join {nested} on {on}")
                } else {
                    format!("{left} {} ({nested}) on {on}", join())
                }
            }
            5 => {
                let third = self.source();
                let last =
                    format!("{} on {}", third.declared(), self.join_condition(&scope, &third));
                scope.push(third);
                format!("{left} {} {right} on {on} {} {last}", join(), join())
            }
            6 | 7 => format!("{left} {} {right} on {on} and {}", join(), self.condition(&scope, 0)),
            _ => format!("{left} {} {right} on {on}", join()),
        };
        (sql, scope)
    }

    /// FROM and WHERE.
    pub fn filtered(&self) -> (String, Vec<Source<'a>>) {
        let (from, scope) = self.joined();
        if self.dice.chance(35) {
            return (format!("from {from}"), scope);
        }
        (format!("from {from} where {}", self.condition(&scope, 2)), scope)
    }

    fn rows(&self) -> Query {
        let (body, scope) = self.filtered();
        let items = self.dice.some(4, || self.item(&scope));
        Query { distinct: false, items, body, total_order: primary_keys(&scope) }
    }

    fn distinct_rows(&self) -> Query {
        self.tag("DISTINCT");
        let (body, scope) = self.filtered();
        let column = || {
            self.column_where(&scope, |column| {
                column.ty.fit_for >= Use::Sort && !column.ty.has_spellings
            })
        };
        let columns = self.dice.some(2, || column().unwrap().0);
        let items = columns.iter().cloned().map(Item::sortable).collect();
        Query { distinct: true, items, body, total_order: columns }
    }

    fn groups(&self) -> Query {
        self.tag("aggregate");
        let dice = self.dice;
        let (mut body, scope) = self.filtered();
        let mut items = dice.some(3, || self.aggregate(&scope));
        let mut keys = Vec::new();
        if dice.chance(15) {
            items.push(Item::unsortable(self.session_value().into()));
        }
        if dice.chance(65) {
            for (name, column) in dice.some(2, || self.column(&scope, Use::Sort)) {
                if !column.ty.has_spellings {
                    items.push(Item::sortable(name.clone()));
                }
                keys.push(name);
            }
            let generated = scope[0].table.with_role(Role::Generated).next();
            if let Some(column) = generated.filter(|_| dice.chance(40)) {
                self.tag("column that depends on the group");
                items.push(Item::sortable(scope[0].name(column)));
                keys = vec![scope[0].number()];
                items.retain(|item| item.sql.contains('(') || item.sql == scope[0].name(column));
            }
            body += &format!(" group by {}", keys.join(", "));
        }
        if dice.chance(20) {
            self.tag("HAVING");
            let test = dice.one_of("count(*) > 1|sum($) >= 4|max($) < 5|count(distinct $) = 1");
            body += &format!(" having {}", test.replace('$', &self.number(&scope)));
        }
        Query { distinct: false, items: dice.shuffled(items), body, total_order: keys }
    }

    fn windows(&self) -> Query {
        self.tag("window");
        let (body, scope) = self.filtered();
        let total_order = primary_keys(&scope);
        let (partition, _) = self.column(&scope, Use::Sort);
        let function =
            self.dice.one_of("row_number()|count(*)|sum($)").replace('$', &self.number(&scope));
        let window = format!(
            "{function} over (partition by {partition} order by {})",
            total_order.join(", ")
        );
        let items = vec![Item::sortable(self.column(&scope, Use::Sort).0), Item::sortable(window)];
        Query { distinct: false, items, body, total_order }
    }

    /// Joins a table with the groups of another.
    fn derived(&self) -> Query {
        self.tag("derived table");
        let scope = [self.source()];
        let inner = self.source();
        let (outer_column, inner_column) = self.pair(&scope, &inner);
        let groups = format!(
            "select {inner_column} as x, count(*) as c from {} group by {inner_column}",
            inner.declared()
        );
        let join = self.dice.one_of("join|left join");
        let body =
            format!("from {} {join} ({groups}) d on d.x = {outer_column}", scope[0].declared());
        let items = vec![self.item(&scope), Item::sortable("d.c".into())];
        Query { distinct: false, items, body, total_order: primary_keys(&scope) }
    }

    fn set_operation(&self) -> Step {
        self.tag("set operation");
        let dice = self.dice;
        let left = [self.source()];
        let right = [self.source()];
        let (one, other) = self.pair(&left, &right[0]);
        let has_spellings = left[0].table.columns.iter().any(|column| column.ty.has_spellings);
        let side = |scope: &[Source<'a>], column: String| {
            let item = if has_spellings { bigint(&self.number(scope)) } else { column };
            format!(
                "select {item} as x from {} where {}",
                scope[0].declared(),
                self.condition(scope, 0)
            )
        };
        let operator = dice.one_of("union|union all|except|intersect");
        let both = format!("{} {operator} {}", side(&left, one), side(&right, other));
        let sql =
            if dice.chance(30) { format!("with c as ({both}) select x from c") } else { both };
        Step {
            ordered: true,
            ..Step::read(format!("{sql} order by x{}", dice.maybe(40, " limit 3")))
        }
    }

    fn alias(&self, name: &str, item: &Item) -> String {
        // Two strings in a row are one string.
        let may_quote = !item.sql.ends_with('\'');
        match self.dice.below(9) {
            0 | 1 => format!("as {name}"),
            2 => format!("`{name}`"),
            3 => format!("as '{name}'"),
            4 if may_quote => format!("'{name}'"),
            5 if may_quote => format!("\"{name}\""),
            _ => {
                self.tag("bare alias");
                name.into()
            }
        }
    }

    /// The select list, and the names and positions by which its entries can be sorted.
    fn select_list(&self, items: &[Item]) -> (String, Vec<String>) {
        let dice = self.dice;
        let mut names = dice.shuffled(NAMES.iter().chain(&["n", "k"]));
        let mut entries = Vec::new();
        let mut sort_keys = Vec::new();
        let has_aliases = dice.chance(65);
        for (position, item) in (1..).zip(items) {
            let mut sort_key = position.to_string();
            if has_aliases {
                // An alias that repeats the expression's last word is the hardest to tell from it.
                let echo = names.iter().position(|name| item.sql.ends_with(&format!(" {name}")));
                let name = names.remove(echo.filter(|_| dice.chance(60)).unwrap_or(0));
                entries.push(format!("{} {}", item.sql, self.alias(name, item)));
                sort_key = match dice.below(6) {
                    0 => sort_key,
                    1 => format!("`{name}`"),
                    2 if name.is_ascii() => name.to_uppercase(),
                    _ => name.to_string(),
                };
            } else {
                entries.push(item.sql.clone());
            }
            if item.is_sortable {
                sort_keys.push(sort_key);
            }
        }
        (entries.join(", "), sort_keys)
    }

    fn finish(&self, query: Query) -> Step {
        let dice = self.dice;
        let hint = self.hint();
        let (list, sort_keys) = self.select_list(&query.items);
        let counts = dice.maybe(4, "sql_calc_found_rows ");
        let distinct = if query.distinct { "distinct " } else { "" };
        let mut sql = format!("select {hint}{distinct}{counts}{list} {}", query.body);
        let ordered = !query.total_order.is_empty() && (self.is_limited(&hint) || dice.chance(60));
        if ordered {
            let leading = dice.shuffled(sort_keys).into_iter().take(dice.below(3));
            sql += &self.order_by(leading.chain(query.total_order));
            if dice.chance(45) {
                self.tag("LIMIT");
                sql += &format!(
                    " limit {}{}",
                    dice.within(1..6),
                    dice.one_of("|| offset 1| offset 4|, 2")
                );
            }
        }
        let mut step = Step { ordered, ..Step::read(sql) };
        if !counts.is_empty() || dice.chance(12) {
            step.probes.push("select found_rows(), row_count()".into());
        }
        step
    }

    pub fn order_by(&self, keys: impl IntoIterator<Item = String>) -> String {
        let directed = keys.into_iter().map(|key| key + self.dice.maybe(35, " desc"));
        format!(" order by {}", Vec::from_iter(directed).join(", "))
    }
}

pub fn primary_keys(scope: &[Source<'_>]) -> Vec<String> {
    scope.iter().flat_map(Source::primary_key).collect()
}
