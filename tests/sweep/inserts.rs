//! INSERT, REPLACE and upserts. The rows of a SELECT come in a total order, which decides between
//! duplicates.

use crate::generator::{Generator, Source};
use crate::reads::primary_keys;
use crate::schema::{Column, Kind, Role, Table, names};
use crate::script::Step;
use crate::types::Family;

/// What becomes of a row whose key is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnDuplicate {
    Fail,
    Ignore,
    Replace,
    Update,
}

impl<'a> Generator<'a> {
    fn on_duplicate(&self) -> OnDuplicate {
        let (tag, choice) = match self.dice.below(10) {
            0 => ("INSERT", OnDuplicate::Fail),
            1..4 => ("INSERT IGNORE", OnDuplicate::Ignore),
            4..7 => ("REPLACE", OnDuplicate::Replace),
            _ => ("upsert", OnDuplicate::Update),
        };
        self.tag(tag);
        choice
    }

    fn head(&self, table: &Table, columns: &[&Column], on_duplicate: OnDuplicate) -> String {
        let hint = self.hint();
        let verb = match on_duplicate {
            OnDuplicate::Replace => format!("replace {hint}"),
            OnDuplicate::Ignore => format!("insert {hint}ignore "),
            OnDuplicate::Fail | OnDuplicate::Update => format!("insert {hint}"),
        };
        format!("{verb}into {} ({})", table.name, names(columns.iter().copied()))
    }

    /// The key, the number and most other columns, in a random order.
    fn listed(&self, table: &'a Table) -> Vec<&'a Column> {
        let is_listed = |column: &&Column| {
            column.role != Role::Data || self.dice.chance(if column.nullable { 65 } else { 95 })
        };
        self.dice.shuffled(table.stored().filter(is_listed))
    }

    pub fn insert_values(&self, table: &'a Table) -> Step {
        let dice = self.dice;
        if table.kind != Kind::Reference && dice.chance(10) {
            return self.assigning_insert(table);
        }
        let columns = self.listed(table);
        let on_duplicate = self.on_duplicate();
        let row = || {
            let cells = (0..columns.len()).map(|at| self.cell(columns[at], &columns[..at]));
            format!("({})", Vec::from_iter(cells).join(", "))
        };
        let rows = dice.some(if on_duplicate == OnDuplicate::Fail { 2 } else { 4 }, row);
        let mut sql =
            format!("{} values {}", self.head(table, &columns, on_duplicate), rows.join(", "));
        if on_duplicate == OnDuplicate::Update {
            let has_alias = table.kind != Kind::View && dice.chance(30);
            let new_value = |column: &Column| match has_alias {
                true => format!("fresh.{}", column.name),
                false => format!("values({})", column.name),
            };
            sql += if has_alias { " as fresh" } else { "" };
            sql += &self.upsert_clause(table, &columns, new_value);
        }
        Step { any_row_error: true, ..Step::write(&table.base, sql) }
    }

    fn cell(&self, column: &Column, earlier: &[&Column]) -> String {
        let number = earlier.iter().find(|other| other.role == Role::Number);
        let is_integer = column.ty.family == Family::Integer;
        match (self.dice.below(30), number) {
            (0 | 1, _) if column.role == Role::Data => {
                self.tag("DEFAULT");
                "default".into()
            }
            (2 | 3, Some(number)) if is_integer => {
                self.tag("value from an earlier column");
                format!("coalesce({}, 0) + 1", number.name)
            }
            (4, _) if is_integer => "@v".into(),
            (5, _) => format!("coalesce(null, {})", self.literal(&column.ty)),
            _ => self.stored_literal(column),
        }
    }

    fn upsert_clause(
        &self,
        table: &'a Table,
        listed: &[&Column],
        new_value: impl Fn(&Column) -> String,
    ) -> String {
        let dice = self.dice;
        let own = [Source { alias: table.name.clone(), table }];
        let mut assignments = Vec::new();
        for column in self.settable(table).into_iter().take(dice.within(1..3)) {
            let is_listed = listed.iter().any(|other| other.name == column.name);
            let value = if column.role == Role::Number && dice.chance(25) {
                self.tag("upsert with a subquery");
                self.scalar_subquery(&[], &self.source())
            } else if is_listed && dice.chance(60) {
                new_value(column)
            } else {
                self.stored_value(column, &own)
            };
            assignments.push(format!("{} = {value}", own[0].name(column)));
        }
        format!(" on duplicate key update {}", assignments.join(", "))
    }

    /// An upsert that leaves a value in the session. All its values fit, so no row fails halfway.
    fn assigning_insert(&self, table: &'a Table) -> Step {
        let dice = self.dice;
        let columns = Vec::from_iter(table.stored());
        let number = &table.number().name;
        let (tag, value, update) = match dice.below(3) {
            0 => ("variable set in an INSERT", "@v := (@v + 1) % 7", format!("values({number})")),
            1 => ("LAST_INSERT_ID(x) in VALUES", "last_insert_id($)", format!("values({number})")),
            _ => (
                "LAST_INSERT_ID(x) in an upsert",
                "$",
                format!("last_insert_id((coalesce({number}, 0) + 1) % 7)"),
            ),
        };
        self.tag(tag);
        let cell = |column: &&Column| match column.role {
            Role::Number => value.replace('$', &dice.below(7).to_string()),
            _ => self.literal(&column.ty).into(),
        };
        let rows =
            dice.some(4, || format!("({})", Vec::from_iter(columns.iter().map(cell)).join(", ")));
        // IGNORE passes over the rows that a view's CHECK OPTION refuses.
        let ignore = if table.kind == Kind::View { "ignore " } else { "" };
        let head =
            format!("insert {ignore}into {} ({})", table.name, names(columns.iter().copied()));
        let sql = format!(
            "{head} values {} on duplicate key update {number} = {update}",
            rows.join(", ")
        );
        Step { probes: vec!["select @v, last_insert_id()".into()], ..Step::write(&table.base, sql) }
    }

    pub fn insert_select(&self, table: &'a Table) -> Step {
        self.tag("INSERT … SELECT");
        let dice = self.dice;
        if dice.chance(8) {
            return self.insert_json(table);
        }
        let columns = self.listed(table);
        let on_duplicate = self.on_duplicate();
        let (body, scope) = self.filtered();
        let same_type = |column: &Column| {
            self.column_where(&scope, |other| {
                other.ty.sql == column.ty.sql && other.role != Role::Generated
            })
        };
        let item = |column: &&Column| match column.role {
            Role::Key if column.name == table.shard_key().name => {
                same_type(column).map_or_else(|| self.literal(&column.ty).into(), |(name, _)| name)
            }
            Role::Key => format!("coalesce({}, 0)", self.number(&scope)),
            Role::Data if dice.chance(60) => {
                same_type(column).map_or_else(|| self.stored_literal(column), |(name, _)| name)
            }
            _ => self.stored_value(column, &scope),
        };
        let items = Vec::from_iter(columns.iter().map(item)).join(", ");
        let order = self.order_by(primary_keys(&scope));
        let head = self.head(table, &columns, on_duplicate);
        let mut sql = format!("{head} select {items} {body}{order} limit {}", dice.within(1..7));
        if on_duplicate == OnDuplicate::Update {
            let new_value = |column: &Column| {
                // With VALUES() of a view's column and a join, MySQL 8.4 says OK and does nothing.
                if dice.chance(50) && table.name == table.base {
                    return format!("values({})", column.name);
                }
                self.tag("upsert that names the SELECT's columns");
                self.stored_value(column, &scope)
            };
            sql += &self.upsert_clause(table, &columns, new_value);
        }
        Step { any_row_error: true, ..Step::write(&table.base, sql) }
    }

    fn insert_json(&self, table: &'a Table) -> Step {
        self.tag("JSON_TABLE");
        let columns = self.listed(table);
        let item = |column: &&'a Column| match column.role {
            Role::Number => "j.x",
            _ => self.literal(&column.ty),
        };
        let items = Vec::from_iter(columns.iter().map(item)).join(", ");
        let fallback =
            self.dice.one_of("| default '3' on empty| null on empty default '1' on error");
        let document = self.dice.one_of(r#"[{"x": 4}]|[{}]|[{"x": [1]}]"#);
        let from =
            format!("json_table('{document}', '$[*]' columns (x int path '$.x'{fallback})) j");
        let head = self.head(table, &columns, OnDuplicate::Replace);
        Step::write(&table.base, format!("{head} select {items} from {from}"))
    }
}
