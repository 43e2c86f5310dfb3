//! What a statement's conditions say about the rows of one table, as SQL that a shard can run.

use super::Builder;
use crate::routing::scope::{Found, Resolved};
use crate::sql::expr::same_name;
use crate::sql::lexer::Kind;
use crate::sql::outline::{Condition, Test};
use crate::sql::quote::encoded;
use crate::sql::splice::{Edit, Outbound};
use crate::sql::text::Span;
use crate::sql::{MAX_DEPTH, expr};
use crate::wire::rows::number;

/// Words that cannot be columns.
const RESERVED: &[&str] = &[
    "AND",
    "AS",
    "BETWEEN",
    "BINARY",
    "CASE",
    "CHAR",
    "COLLATE",
    "CURRENT_DATE",
    "CURRENT_TIMESTAMP",
    "DECIMAL",
    "DIV",
    "ELSE",
    "FALSE",
    "FOR",
    "FROM",
    "IN",
    "INTERVAL",
    "IS",
    "LIKE",
    "MOD",
    "NOT",
    "NULL",
    "OF",
    "OR",
    "REGEXP",
    "RLIKE",
    "THEN",
    "TRUE",
    "UNSIGNED",
    "WHEN",
    "XOR",
    "_binary",
    "_latin1",
    "_utf8mb4",
];
/// Words that are keywords unless a table has such a column.
const KEYWORDS: &[&str] = &[
    "DATE",
    "DATETIME",
    "DAY",
    "END",
    "ESCAPE",
    "HOUR",
    "JSON",
    "MEMBER",
    "MINUTE",
    "MONTH",
    "QUARTER",
    "SECOND",
    "SIGNED",
    "TIME",
    "TIMESTAMP",
    "WEEK",
    "YEAR",
];
/// Functions that give the same on every shard, and do nothing else. All shards get one clock.
const FUNCTIONS: &[&str] = &[
    "ABS",
    "BIN_TO_UUID",
    "CAST",
    "CEIL",
    "CEILING",
    "CHAR_LENGTH",
    "COALESCE",
    "CONCAT",
    "CONCAT_WS",
    "CRC32",
    "CURDATE",
    "DATEDIFF",
    "DATE_ADD",
    "DATE_FORMAT",
    "DATE_SUB",
    "DAYOFMONTH",
    "DAYOFWEEK",
    "EXTRACT",
    "FIELD",
    "FIND_IN_SET",
    "FLOOR",
    "FROM_UNIXTIME",
    "GREATEST",
    "HEX",
    "IF",
    "IFNULL",
    "INSTR",
    "ISNULL",
    "JSON_CONTAINS",
    "JSON_EXTRACT",
    "JSON_LENGTH",
    "JSON_OVERLAPS",
    "JSON_UNQUOTE",
    "LEAST",
    "LEFT",
    "LENGTH",
    "LOCATE",
    "LOWER",
    "LTRIM",
    "MD5",
    "NOW",
    "NULLIF",
    "REGEXP_LIKE",
    "REPLACE",
    "RIGHT",
    "ROUND",
    "ROW",
    "RTRIM",
    "SHA2",
    "STR_TO_DATE",
    "SUBSTR",
    "SUBSTRING",
    "SUBSTRING_INDEX",
    "TIMESTAMPDIFF",
    "TO_DAYS",
    "TRIM",
    "UNHEX",
    "UNIX_TIMESTAMP",
    "UPPER",
    "UTC_TIMESTAMP",
    "UUID_TO_BIN",
];
const COMPARISONS: &[&str] = &["=", "<", ">", "<=", ">=", "<>", "!="];

/// A condition, cut at its ANDs and ORs.
pub enum Node {
    All(Vec<Node>),
    Any(Vec<Node>),
    /// A test of one table's row, which a row must pass to play a part.
    Local(usize, Outbound<'static>),
    Opaque,
}

impl Node {
    /// What every row of `table` that plays a part satisfies.
    pub fn implied(&self, table: usize) -> Option<Outbound<'static>> {
        let (parts, word): (Vec<_>, _) = match self {
            Self::Local(own, sql) if *own == table => return Some(sql.clone()),
            Self::Local(..) | Self::Opaque => return None,
            Self::All(nodes) => {
                (nodes.iter().filter_map(|node| node.implied(table)).collect(), " AND ")
            }
            Self::Any(nodes) => {
                (nodes.iter().map(|node| node.implied(table)).collect::<Option<_>>()?, " OR ")
            }
        };
        let (mut parts, mut sql) = (parts.into_iter(), Outbound::default());
        let first = parts.next()?;
        if parts.len() == 0 {
            return Some(first);
        }
        sql.push("(").append(&first);
        for part in parts {
            sql.push(word).append(&part);
        }
        sql.push(")");
        Some(sql)
    }

    fn is_all_about(&self, table: usize) -> bool {
        match self {
            Self::All(nodes) | Self::Any(nodes) => {
                nodes.iter().all(|node| node.is_all_about(table))
            }
            Self::Local(own, _) => *own == table,
            Self::Opaque => false,
        }
    }
}

impl Builder<'_> {
    /// One node for each of the outline's conditions.
    pub(super) fn filters(&self) -> Vec<Node> {
        let node = |condition: &Condition| match &condition.test {
            Test::Expression(span) if !self.setting.fallbacks.no_filters => {
                self.node(condition, span.clone(), MAX_DEPTH)
            }
            _ => Node::Opaque,
        };
        self.scope.outline.conditions.iter().map(node).collect()
    }

    fn node(&self, condition: &Condition, span: Span, depth: usize) -> Node {
        let span = self.scope.text.unbracketed(span);
        let each = |parts: Vec<Span>| {
            parts.into_iter().map(|part| self.node(condition, part, depth - 1)).collect()
        };
        // The ANDs of a subquery in brackets are its own.
        if self.scope.outline.block_at(span.start).is_some() {
            return Node::Opaque;
        }
        match expr::operands(self.scope.text, span.clone()).filter(|_| depth > 0) {
            Some((alternatives, _)) if alternatives.len() > 1 => Node::Any(each(alternatives)),
            Some((_, terms)) if terms.len() > 1 => Node::All(each(terms)),
            _ => self.local(condition, span).unwrap_or(Node::Opaque),
        }
    }

    fn local(&self, condition: &Condition, span: Span) -> Option<Node> {
        let (scope, text, effects) = (self.scope, self.scope.text, &self.setting.plan.scan.effects);
        let (mut owner, mut edits, mut at) = (None::<Resolved<'_>>, Vec::new(), span.start);
        while at < span.end {
            let name = at..text.past_name(at);
            at = name.end;
            match text.kind(name.start)? {
                Kind::SystemVariable | Kind::Unterminated => return None,
                Kind::UserVariable if !effects.assigns.is_empty() => return None,
                Kind::Word | Kind::Name => {}
                _ => continue,
            }
            let is_keyword = text.is_any(name.start, KEYWORDS);
            if text.is_any(name.start, RESERVED) || text.follows(name.start, &["COLLATE"]) {
                continue;
            } else if text.is(name.end, "(") {
                let is_constant =
                    text.are(name.start, &["LAST_INSERT_ID", "(", ")"]) && !effects.sets_insert_id;
                (is_keyword || is_constant || text.is_any(name.start, FUNCTIONS)).then_some(())?;
                continue;
            }
            let column = expr::column(text, name.clone())?;
            let found = match scope.among(condition.block, condition.sees.clone(), &column) {
                Found::Nowhere if is_keyword && scope.seen_from(condition, &column).is_none() => {
                    continue;
                }
                found => found.column()?,
            };
            if owner
                .replace(found)
                .is_some_and(|other| other.table != found.table || !other.is_direct)
            {
                return None;
            }
            if name.len() > 1 || !same_name(&found.column.name, &column.name) {
                edits.push(Edit::new(name, encoded(text, &found.column.name).ok()?));
            }
        }
        let owner = owner.filter(|owner| scope.filters(condition, owner))?;
        // Where a row is missing an outer join puts NULLs, and they must fail the test as it did.
        if condition.nullable.contains(&owner.via) && !self.rejects_nulls(span.clone()) {
            return None;
        }
        let mut out = self.splice();
        out.push("(").copy_edited(span, &edits).push(")");
        Some(Node::Local(owner.table, out.finish()))
    }

    /// Whether it is a plain comparison of a column.
    fn rejects_nulls(&self, span: Span) -> bool {
        let text = self.scope.text;
        let operator = text.past_name(span.start);
        let is_operand = |at| match text.kind(at) {
            Some(Kind::Word) => text.is_any(at, &["AND", "DATE"]),
            Some(Kind::Symbol) => text.is_any(at, &["(", "-"]),
            _ => true,
        };
        let compares =
            text.is_any(operator, COMPARISONS) || text.is_any(operator, &["IN", "LIKE", "BETWEEN"]);
        text.is_name(span.start)
            && !text.is_any(span.start, RESERVED)
            && ((compares && text.outermost(operator + 1..span.end).all(is_operand))
                || (text.are(operator, &["IS", "NOT", "NULL"]) && operator + 3 == span.end))
    }

    /// The ORDER BY and LIMIT of a block that takes the first rows of this table alone. No shard
    /// need give more than its own first rows.
    pub(super) fn first_rows(&self, table: usize, filters: &[Node]) -> Option<Outbound<'static>> {
        let (scope, text, outline) = (self.scope, self.scope.text, self.scope.outline);
        let index = outline.tables[table].block;
        let block = &outline.blocks[index];
        let limit = block.limit.as_ref().filter(|_| block.keeps_rows(text) && !block.distinct)?;
        let mut conditions = outline
            .conditions
            .iter()
            .zip(filters)
            .filter(|(condition, _)| condition.block == index);
        if outline.tables.iter().filter(|other| other.block == index).count() > 1
            || !conditions.all(|(_, node)| node.is_all_about(table))
        {
            return None;
        }
        let mut out = self.splice();
        let terms =
            block.order.as_ref().map_or(Vec::new(), |order| text.list(order.start + 2..order.end));
        for (position, term) in terms.into_iter().enumerate() {
            let value =
                term.start..term.end - usize::from(text.follows(term.end, &["ASC", "DESC"]));
            let name = &scope.column(index, value)?.column.name;
            let aliases = scope.items(index).iter().filter(|item| item.has_alias);
            if aliases
                .into_iter()
                .any(|item| item.name.as_ref().is_none_or(|alias| same_name(alias, name)))
            {
                return None;
            }
            out.push(if position == 0 { " ORDER BY " } else { ", " })
                .push(encoded(text, name).ok()?);
            out.push(if text.follows(term.end, &["DESC"]) { " DESC" } else { "" });
        }
        let count = |at| number(text.bytes(limit.start + at));
        match limit.len() {
            2 => out.push(" ").copy(limit.clone()),
            4 => out.push(format!(" LIMIT {}", count(1)?.saturating_add(count(3)?))),
            _ => return None,
        };
        Some(out.finish())
    }
}
