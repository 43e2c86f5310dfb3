//! Values, conditions and aggregates. In a write, no condition here raises a warning: under a strict
//! mode that is an error, and whether a row meets it would depend on the plan.

use crate::generator::{Generator, Source};
use crate::schema::{Column, Role};
use crate::types::{Family, Type, Use};

/// An entry of a select list.
pub struct Item {
    pub sql: String,
    pub is_sortable: bool,
}

impl Item {
    pub fn sortable(sql: String) -> Self {
        Self { sql, is_sortable: true }
    }

    pub fn unsortable(sql: String) -> Self {
        Self { sql, is_sortable: false }
    }
}

/// Makes an integer a BIGINT under every plan. A temporary table would narrow it to INT.
pub fn bigint(sql: &str) -> String {
    format!("cast({sql} as signed)")
}

impl<'a> Generator<'a> {
    /// A column that passes `test`, and its qualified name.
    pub fn column_where(
        &self,
        scope: &[Source<'a>],
        test: impl Fn(&Column) -> bool,
    ) -> Option<(String, &'a Column)> {
        let all = scope
            .iter()
            .flat_map(|source| source.table.columns.iter().map(move |column| (source, column)));
        let (source, column) = self.dice.any(all.filter(|(_, column)| test(column)))?;
        Some((source.name(column), column))
    }

    pub fn column(&self, scope: &[Source<'a>], fit_for: Use) -> (String, &'a Column) {
        self.column_where(scope, |column| column.ty.fit_for >= fit_for).unwrap()
    }

    pub fn number(&self, scope: &[Source<'a>]) -> String {
        self.dice.pick(scope).number()
    }

    pub fn literal<'t>(&self, ty: &'t Type) -> &'t str {
        self.dice.pick(&ty.values).as_str()
    }

    /// A column of each side that can be compared without a conversion that loses anything.
    pub fn pair(&self, left: &[Source<'a>], right: &Source<'a>) -> (String, String) {
        let (name, column) = self.column(left, Use::Compare);
        let matches = |other: &Column| {
            other.ty.sql == column.ty.sql
                || (other.ty.family == Family::Integer && column.ty.family == Family::Integer)
        };
        match self.column_where(std::slice::from_ref(right), matches) {
            Some((other, _)) => (name, other),
            None => (self.number(left), right.number()),
        }
    }

    pub fn join_condition(&self, left: &[Source<'a>], right: &Source<'a>) -> String {
        let first = self.dice.pick(left);
        let key = first.table.shard_key();
        let other_key = right.table.shard_key();
        if key.ty.sql == other_key.ty.sql && key.ty.fit_for >= Use::Compare && self.dice.chance(35)
        {
            self.tag("join on shard keys");
            return format!("{} = {}", first.name(key), right.name(other_key));
        }
        let (one, other) = self.pair(left, right);
        format!("{one} {} {other}", self.dice.one_of("=|=|=|=|=|=|<=>"))
    }

    /// A condition that names one row at most, if the key's type allows that.
    pub fn one_row(&self, source: &Source<'a>) -> Option<String> {
        let equal =
            |column: &Column| format!("{} = {}", source.name(column), self.literal(&column.ty));
        (source.table.shard_key().ty.fit_for == Use::Index)
            .then(|| Vec::from_iter(source.table.with_role(Role::Key).map(equal)).join(" and "))
    }

    /// `depth` limits the nesting; at 0 there is no subquery.
    pub fn condition(&self, scope: &[Source<'a>], depth: usize) -> String {
        let dice = self.dice;
        let inner = || self.condition(scope, depth - 1);
        match dice.below(20) {
            0..4 if depth > 0 => {
                format!("({} {} {})", inner(), dice.one_of("and|or|or|xor"), inner())
            }
            4 if depth > 0 => format!("(not ({}))", inner()),
            5..8 if depth > 0 => self.subquery_condition(scope, depth - 1),
            8..13 => self.key_condition(scope),
            13 if self.target.get().is_none() => self.converting_condition(scope),
            14 => format!("{} {}", self.number(scope), dice.one_of("% 2 = 0|+ 1 > 3|< @v|<> @v")),
            _ => self.comparison(scope),
        }
    }

    fn key_condition(&self, scope: &[Source<'a>]) -> String {
        let key = scope[0].table.shard_key();
        if key.ty.fit_for < Use::Compare {
            return self.comparison(scope);
        }
        self.tag("shard key condition");
        let name = scope[0].name(key);
        if self.dice.chance(60) {
            return format!("{name} = {}", self.literal(&key.ty));
        }
        format!("{name} in ({})", self.dice.some(4, || self.literal(&key.ty)).join(", "))
    }

    fn comparison(&self, scope: &[Source<'a>]) -> String {
        let dice = self.dice;
        let (name, column) = self.column(scope, Use::Compare);
        let value = || self.literal(&column.ty);
        match (dice.below(10), column.ty.family) {
            (0, _) if column.nullable => format!("{name} is {}null", dice.maybe(60, "not ")),
            (1, _) => {
                format!("{name} {}in ({})", dice.maybe(30, "not "), dice.some(3, value).join(", "))
            }
            (2, _) => {
                format!("{name} {}between {} and {}", dice.maybe(50, "not "), value(), value())
            }
            (3, Family::Text) => format!("{name} like {}", dice.one_of("'a%'|'%b%'|'_%'")),
            (3 | 4, Family::Timestamp) => format!("hour({name}) < {}", dice.within(4..20)),
            _ => format!("{name} {} {}", dice.one_of("=|<>|<>|<|<=|>|>=|<=>"), value()),
        }
    }

    /// Compares a number with a text.
    fn converting_condition(&self, scope: &[Source<'a>]) -> String {
        self.tag("conversion");
        let converts = |column: &Column| {
            matches!(column.ty.family, Family::Integer | Family::Text)
                && column.ty.fit_for == Use::Index
        };
        let (name, column) = self.column_where(scope, converts).unwrap();
        let values =
            if column.ty.family == Family::Text { "0|9|10" } else { "'3'|'4x'|2.0|1e0|' 5'" };
        format!("{name} = {}", self.dice.one_of(values))
    }

    fn subquery_condition(&self, scope: &[Source<'a>], depth: usize) -> String {
        let dice = self.dice;
        let source = self.source();
        let inner = std::slice::from_ref(&source);
        let from = source.declared();
        let not = dice.maybe(30, "not ");
        let number = self.number(scope);
        let own = source.number();
        let (left, right) = self.pair(scope, &source);
        match dice.below(10) {
            0..3 => {
                self.tag("IN subquery");
                format!(
                    "{left} {not}in (select {right} from {from} where {})",
                    self.condition(inner, depth)
                )
            }
            3 => {
                self.tag("grouped subquery");
                format!(
                    "{left} {not}in (select {right} from {from} group by {right} having count(*) > 1)"
                )
            }
            4 | 5 => {
                self.tag("EXISTS");
                let link = self.join_condition(scope, &source);
                format!(
                    "({not}exists (select 1 from {from} where {link} and {}))",
                    self.condition(inner, depth)
                )
            }
            6 => {
                self.tag("quantified subquery");
                let operator = dice.one_of("> any|<= all|<> all|= some");
                format!(
                    "{number} {operator} (select {own} from {from} where {})",
                    self.condition(inner, 0)
                )
            }
            7 => {
                self.tag("row subquery");
                let row = format!(
                    "({}, {})",
                    dice.one_of("1|null"),
                    dice.one_of(&format!("null|{number}"))
                );
                let filter = self.one_row(&source).unwrap_or("false".into());
                format!(
                    "{row} {} (select 1, {own} from {from} where {filter})",
                    dice.one_of("=|<>")
                )
            }
            _ => format!(
                "{number} {} {}",
                dice.one_of("<|>=|<>"),
                self.scalar_subquery(scope, &source)
            ),
        }
    }

    /// A small integer from the rows of `source`, correlated if there is a `scope`.
    pub fn scalar_subquery(&self, scope: &[Source<'a>], source: &Source<'a>) -> String {
        let filter = if !scope.is_empty() && self.dice.chance(60) {
            self.tag("correlated subquery");
            self.join_condition(scope, source)
        } else {
            self.tag("scalar subquery");
            self.condition(std::slice::from_ref(source), 0)
        };
        let function = self.dice.one_of("count|max|min");
        format!(
            "(select {function}({}) from {} where {filter})",
            source.number(),
            source.declared()
        )
    }

    pub fn item(&self, scope: &[Source<'a>]) -> Item {
        let dice = self.dice;
        let number = self.number(scope);
        match dice.below(20) {
            0 => Item::unsortable(self.session_value().into()),
            1 => Item::sortable(bigint(&self.scalar_subquery(scope, &self.source()))),
            2 => Item::sortable(format!(
                "case when {} then 'yes' else 'no' end",
                self.comparison(scope)
            )),
            3 => {
                self.tag("INTERVAL");
                Item::sortable(format!(
                    "date '2024-01-31' - interval {number} {}",
                    dice.one_of("day|month")
                ))
            }
            4 => Item::unsortable(format!("{number} / {}", dice.one_of("3|7|0"))),
            5 if self.has_mode("PIPES_AS_CONCAT") => Item::sortable(format!("{number} || 'x'")),
            5 => Item::sortable(bigint(&format!("{} - {number}", self.number(scope)))),
            6..10 => self.function(scope),
            _ => {
                let (sql, column) = self.column(scope, Use::Store);
                Item { sql, is_sortable: column.ty.fit_for >= Use::Sort }
            }
        }
    }

    /// A function of one column; `$` stands for the column.
    fn function(&self, scope: &[Source<'a>]) -> Item {
        let (name, column) = self.column(scope, Use::Store);
        let choices = match column.ty.family {
            Family::Integer | Family::Decimal => "$ * 1.5e0|concat($)|cast($ as decimal(65,2))",
            Family::Date | Family::Datetime => {
                "cast($ as char)|date_format($, '%Y %M')|cast(extract(year_month from $) as signed)"
            }
            Family::Timestamp => "cast($ as char)|date_format($, '%W %H')|cast(week($) as signed)",
            Family::Text if column.ty.fit_for == Use::Index => {
                "upper($)|hex($)|concat($, 'x')|cast(char_length($) as signed)"
            }
            Family::Enum | Family::Set => "concat($)|cast($ as unsigned)",
            Family::Bit | Family::Year => "cast($ as unsigned)",
            Family::Json => "json_type($)|md5($->>'$$.k')",
            Family::Time | Family::Float => "concat($)",
            _ => "md5($)",
        };
        let sql = self.dice.one_of(choices).replace("$$", "\0").replace('$', &name);
        Item::sortable(sql.replace('\0', "$"))
    }

    pub fn aggregate(&self, scope: &[Source<'a>]) -> Item {
        let dice = self.dice;
        let number = self.number(scope);
        let distinct = || {
            let word = dice.maybe(25, "distinct ");
            if !word.is_empty() {
                self.tag("DISTINCT aggregate");
            }
            word
        };
        let exact = || self.column_where(scope, |column| column.ty.is_exact_number()).unwrap().0;
        match dice.below(14) {
            0 | 1 => Item::sortable("count(*)".into()),
            2..5 => {
                Item::sortable(format!("count({}{})", distinct(), self.column(scope, Use::Sort).0))
            }
            5 | 6 => Item::sortable(format!("sum({}{})", distinct(), exact())),
            // The hidden digits of a quotient depend on the plan, so nothing is ordered by one.
            7 => Item::unsortable(format!("avg({}{number})", distinct())),
            8..11 => {
                let has_one_least =
                    |column: &Column| column.ty.fit_for >= Use::Sort && !column.ty.has_spellings;
                let (name, column) = self.column_where(scope, has_one_least).unwrap();
                let sql = format!("{}({name})", dice.one_of("min|max"));
                // Whether the least label is an ENUM or a text depends on the plan.
                let is_label = matches!(column.ty.family, Family::Enum | Family::Set);
                Item::unsortable(if is_label { format!("concat({sql})") } else { sql })
            }
            11 => Item::unsortable(format!(
                "md5(group_concat({}{number} order by {number}))",
                distinct()
            )),
            _ => {
                self.tag("expression over aggregates");
                let choices = "sum($) + count(*)|coalesce(sum($), 0)|sum($) / count(*)|\
                    cast(max($) - min($) as signed)|case when count($) > 1 then 'many' else 'few' end";
                let sql = dice.one_of(choices).replace('$', &number);
                Item { is_sortable: !sql.contains('/'), sql }
            }
        }
    }
}
