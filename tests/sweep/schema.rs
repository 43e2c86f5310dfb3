//! An episode's random tables, views and rows. Every unique key holds the shard key.

use crate::dice::Dice;
use crate::script::Fixture;
use crate::types::{Family, Oddities, Type, Use};

/// Names for columns and for aliases, so that an alias often hides a column. Some are keywords.
pub const NAMES: &[&str] = &["day", "month", "val", "end", "text", "größe"];
/// Statistics that a background thread renews would make plans differ from run to run.
pub const OPTIONS: &str = "stats_persistent = 0";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Part of the primary key. The first is the shard key.
    Key,
    /// Part of a unique key, so set only by inserts.
    Unique,
    /// The small integer that every table has.
    Number,
    Data,
    Generated,
}

#[derive(Debug, Clone)]
pub struct Column {
    pub name: String,
    pub ty: Type,
    pub role: Role,
    pub nullable: bool,
    /// What follows the type and its nullability in the definition.
    clause: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Sharded,
    Reference,
    Temporary,
    View,
}

#[derive(Debug, Clone)]
pub struct Table {
    pub name: String,
    /// The table that stores the rows: another one for a view.
    pub base: String,
    pub kind: Kind,
    pub columns: Vec<Column>,
}

/// Whether `SET timestamp` holds the session's clock, so that times may be stored and compared.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clock {
    Frozen,
    Running,
}

pub struct Schema {
    pub oddities: Oddities,
    pub tables: Vec<Table>,
    pub fixtures: Vec<Fixture>,
}

impl Column {
    fn new(name: &str, ty: Type, role: Role) -> Self {
        Self { name: name.into(), ty, role, nullable: role != Role::Key, clause: String::new() }
    }

    fn definition(&self) -> String {
        let null = match self.role {
            Role::Generated => "",
            _ if self.nullable => " null",
            _ => " not null",
        };
        format!("{} {}{null}{}", self.name, self.ty.sql, self.clause)
    }

    /// A value for the first rows, which are loaded under a lax mode.
    fn first_value(&self, dice: &Dice) -> String {
        if self.nullable && dice.chance(12) {
            return "null".into();
        }
        let odd_share = if self.role == Role::Data { 30 } else { 8 };
        let is_odd = self.ty.family != Family::Json && dice.chance(odd_share);
        dice.pick(if is_odd { &self.ty.odd } else { &self.ty.values }).clone()
    }
}

impl Table {
    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(move |column| column.role == role)
    }

    pub fn shard_key(&self) -> &Column {
        &self.columns[0]
    }

    pub fn number(&self) -> &Column {
        self.with_role(Role::Number).next().unwrap()
    }

    pub fn stored(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| column.role != Role::Generated)
    }

    fn fixture(&self, dice: &Dice) -> Fixture {
        let name = &self.name;
        let mut parts = Vec::from_iter(self.columns.iter().map(Column::definition));
        parts.push(format!("primary key ({})", names(self.with_role(Role::Key))));
        for column in &self.columns[1..] {
            if column.role == Role::Unique {
                parts.push(format!("unique (k, {})", column.name));
            } else if column.ty.fit_for == Use::Index && dice.chance(15) {
                parts.push(format!("key ({}{})", column.name, dice.maybe(20, " desc")));
            }
        }
        let temporary = if self.kind == Kind::Temporary { "temporary " } else { "" };
        let mut create =
            vec![format!("create {temporary}table {name} ({}) {OPTIONS}", parts.join(", "))];
        let mut drop = vec![format!("drop {temporary}table if exists {name}")];
        if self.kind == Kind::Reference {
            create.insert(0, format!("alter vschema add reference table {name}"));
            drop.push(format!("alter vschema drop table {name}"));
        }
        let row = |_| {
            let cells = Vec::from_iter(self.stored().map(|column| column.first_value(dice)));
            format!("({})", cells.join(", "))
        };
        let rows = Vec::from_iter((0..dice.within(8..16)).map(row)).join(", ");
        let cells =
            Vec::from_iter(self.columns.iter().map(|column| column.ty.lossless(&column.name)));
        Fixture {
            name: name.clone(),
            create,
            load: Some(format!(
                "insert ignore into {name} ({}) values {rows}",
                names(self.stored())
            )),
            contents: cells.join(", "),
            drop,
        }
    }
}

pub fn names<'a>(columns: impl IntoIterator<Item = &'a Column>) -> String {
    Vec::from_iter(columns.into_iter().map(|column| column.name.as_str())).join(", ")
}

fn default_clause(dice: &Dice, ty: &Type, clock: Clock) -> String {
    let is_moment = matches!(ty.family, Family::Datetime | Family::Timestamp);
    if is_moment && clock == Clock::Frozen && dice.chance(40) {
        let now = format!("current_timestamp{}", ty.sql.trim_start_matches(char::is_alphabetic));
        return format!(" default {now}{}", dice.maybe(50, &format!(" on update {now}")));
    }
    let value = dice.pick(&ty.values);
    let takes_literal = ty.fit_for == Use::Index || matches!(ty.family, Family::Enum | Family::Set);
    // The data dictionary keeps defaults in utf8mb3, and quotes in expressions badly.
    if !value.is_ascii() || value.contains("''") || ty.family == Family::Bytes {
        return String::new();
    }
    match dice.below(10) {
        0..3 if takes_literal => format!(" default {value}"),
        3 => format!(" default ({value})"),
        4 | 5 if ty.is_exact_number() => " default (coalesce(n, 0) + 1)".into(),
        _ => String::new(),
    }
}

fn generated(dice: &Dice) -> Column {
    let (ty, expression) = if dice.chance(60) {
        (Type::small(), dice.one_of("n * 2|n % 3|coalesce(n, 5)"))
    } else {
        let ty = Type::new("varchar(12)", Family::Text, Use::Index, "'n1'|'n2'|'n5'", "'n'");
        (ty, "concat('n', n)")
    };
    let clause = format!(" as ({expression}) {}", dice.one_of("virtual|stored"));
    Column { clause, ..Column::new("g", ty, Role::Generated) }
}

fn random_columns(dice: &Dice, key: &Type, types: &[Type], clock: Clock) -> Vec<Column> {
    let mut columns = vec![Column::new("k", key.clone(), Role::Key)];
    let is_composite = dice.chance(50);
    if is_composite {
        columns.push(Column::new("s", Type::small(), Role::Key));
    }
    columns.push(Column::new("n", Type::small(), Role::Number));
    if is_composite && dice.chance(25) {
        columns.push(Column::new("u", Type::small(), Role::Unique));
    }
    let count = dice.within(3..6);
    for (name, ty) in dice.shuffled(NAMES).into_iter().zip(dice.shuffled(types)).take(count) {
        let nullable = ty.fit_for == Use::Store || dice.chance(70);
        let clause = default_clause(dice, ty, clock);
        columns.push(Column { nullable, clause, ..Column::new(name, ty.clone(), Role::Data) });
    }
    if dice.chance(35) {
        columns.push(generated(dice));
    }
    columns
}

fn widest_columns(dice: &Dice) -> Vec<Column> {
    vec![
        Column::new("k", Type::small(), Role::Key),
        Column::new("n", Type::small(), Role::Number),
        Column { nullable: false, ..Column::new("text", Type::widest(dice), Role::Data) },
    ]
}

/// A view that can be written through. It has no strings, which the gate refuses under some modes.
fn view(dice: &Dice, name: String, base: &Table) -> (Table, Fixture) {
    let mut columns = base.columns.clone();
    columns.retain(|column| column.role != Role::Data || !column.nullable || dice.chance(80));
    let mut items = Vec::new();
    for column in &mut columns {
        if dice.chance(30) {
            items.push(format!("{0} as {0}_v", column.name));
            column.name.push_str("_v");
        } else {
            items.push(column.name.clone());
        }
    }
    let filter = dice.one_of("| where n < 5| where n <> 2 with check option| where n is not null");
    let create =
        format!("create view {name} as select {} from {}{filter}", items.join(", "), base.name);
    let fixture = Fixture {
        name: name.clone(),
        create: vec![create],
        load: None,
        contents: String::new(),
        drop: vec![format!("drop view if exists {name}")],
    };
    (Table { name, base: base.name.clone(), kind: Kind::View, columns }, fixture)
}

impl Schema {
    /// The tables draw on few types, so that they have columns to join on. Their names end in the
    /// seed, so that episodes can share a cluster.
    pub fn new(dice: &Dice, seed: u64, clock: Clock) -> Self {
        let oddities = Oddities { spellings: dice.chance(40), bad_dates: dice.chance(35) };
        let keys = [Type::key(dice, oddities), Type::key(dice, oddities)];
        let mut types = keys.to_vec();
        types.extend((0..4).map(|_| Type::any(dice, oddities)));
        let mut kinds = vec![("a", Kind::Sharded), ("b", Kind::Sharded)];
        match dice.below(10) {
            0..3 => kinds.push(("r", Kind::Reference)),
            3 => kinds.push(("wide", Kind::Sharded)),
            _ => {}
        }
        if dice.chance(40) {
            kinds.push(("tmp", Kind::Temporary));
        }
        let mut tables = Vec::new();
        for (stem, kind) in kinds {
            let key = &keys[usize::from(dice.chance(25))];
            let columns = if stem == "wide" {
                widest_columns(dice)
            } else {
                random_columns(dice, key, &types, clock)
            };
            let name = format!("{stem}_{seed}");
            tables.push(Table { base: name.clone(), name, kind, columns });
        }
        let mut fixtures = Vec::from_iter(tables.iter().map(|table| table.fixture(dice)));
        if dice.chance(50) {
            let (table, fixture) = view(dice, format!("v_{seed}"), &tables[0]);
            tables.push(table);
            fixtures.push(fixture);
        }
        Self { oddities, tables, fixtures }
    }
}
