//! Which tables, columns and rows a consumer wants, in Vitess's rules. Pure.

use regex_lite::Regex;

use super::error::{Error, Kind, Result};
use crate::routing::range::ShardName;
use crate::routing::vindex::Vindex;
use crate::sql::lexer::Dialect;
use crate::sql::row_filter::{BAD_WHERE, Condition, RowFilter};
use crate::sql::split::Lexed;

const MAX_RULES: usize = 10_000;

/// A name, or with a leading `/` a regular expression.
#[derive(Debug, Clone)]
pub enum Pattern {
    Name(String),
    Regex(Regex),
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self> {
        match text.strip_prefix('/') {
            Some(regex) => Regex::new(regex)
                .map(Self::Regex)
                .map_err(|error| Kind::Invalid.with(format!("`{text:.200}`: {error}"))),
            None => Ok(Self::Name(text.into())),
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Name(own) => own == name,
            Self::Regex(regex) => regex.is_match(name),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Term {
    /// By the table's own shard key, or by this column and vindex.
    InRange(Option<(String, Vindex)>, ShardName),
    /// `value` is SQL that is safe to run.
    Compare { column: String, operator: &'static str, value: String },
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub tables: Pattern,
    /// `None` is all of them.
    pub columns: Option<Vec<String>>,
    pub terms: Vec<Term>,
}

#[derive(Debug, Clone)]
pub struct Filter(pub Vec<Rule>);

impl Filter {
    /// From pairs of `match` and `filter`. With none it lets everything through.
    pub fn parse<'a>(rules: impl ExactSizeIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        if rules.len() > MAX_RULES {
            return Err(Kind::Invalid.with(format!("a filter may have {MAX_RULES} rules")));
        }
        let rules: Vec<Rule> =
            rules.map(|(tables, filter)| Rule::parse(tables, filter)).collect::<Result<_>>()?;
        Ok(Self(if rules.is_empty() { vec![Rule::parse("/", "")?] } else { rules }))
    }

    pub fn of_tables(names: impl Iterator<Item = String>) -> Self {
        Self(
            names
                .map(|name| Rule { tables: Pattern::Name(name), columns: None, terms: Vec::new() })
                .collect(),
        )
    }

    pub fn rule(&self, table: &str) -> Option<&Rule> {
        self.0.iter().find(|rule| rule.tables.matches(table))
    }
}

impl Rule {
    fn parse(tables: &str, filter: &str) -> Result<Self> {
        let bad = |why: &str| -> Error {
            Kind::Invalid.with(format!("the filter for `{tables:.200}`: {why}"))
        };
        let mut rule = Self { tables: Pattern::new(tables)?, columns: None, terms: Vec::new() };
        if let Ok(range) = filter.trim().parse() {
            rule.terms.push(Term::InRange(None, range));
            return Ok(rule);
        }
        let lexed = Lexed::whole(filter, Dialect::default()).map_err(|_| bad("it is too long"))?;
        let table = match &rule.tables {
            Pattern::Name(name) => Some(name.as_str()),
            Pattern::Regex(_) => None,
        };
        let RowFilter { columns, conditions } =
            RowFilter::parse(&lexed.text(), table).map_err(bad)?;
        let terms: Option<Vec<Term>> = conditions.into_iter().map(Term::of).collect();
        rule.columns = columns;
        rule.terms = terms.ok_or_else(|| bad(BAD_WHERE))?;
        Ok(rule)
    }
}

impl Term {
    /// `None` if the condition names a vindex or a key range that does not exist.
    fn of(condition: Condition) -> Option<Self> {
        Some(match condition {
            Condition::InOwnRange { range } => Self::InRange(None, range.parse().ok()?),
            Condition::InRange { column, vindex, range } => {
                Self::InRange(Some((column, Vindex::named(&vindex)?)), range.parse().ok()?)
            }
            Condition::Compare { column, operator, value } => {
                Self::Compare { column, operator, value }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_rule_applies_and_odd_filters_are_refused() {
        let select = "select a, `b` from t where a >= -5 and (in_keyrange(a, 'hash', '-80'))";
        let filter = Filter::parse([("t", select), ("/^t", "80-")].into_iter()).unwrap();
        let rule = filter.rule("t").unwrap();
        assert_eq!((rule.columns.as_ref().unwrap().join(","), rule.terms.len()), ("a,b".into(), 2));
        assert_eq!(
            rule.terms[0],
            Term::Compare { column: "a".into(), operator: ">=", value: "-5".into() }
        );
        assert_eq!(filter.rule("t2").unwrap().terms, [Term::InRange(None, "80-".parse().unwrap())]);
        assert!(filter.rule("u").is_none());
        for odd in [
            "select a + 1 from t",
            "select * from u",
            "select * from t where a = 1 or b = 2",
            "select * from t limit 1",
            "select * from t where a = sleep(1)",
            "select * from t where",
            "80",
        ] {
            assert!(Filter::parse([("t", odd)].into_iter()).is_err(), "{odd}");
        }
    }
}
