//! Takes the body of a stored program apart into the statements that can reach a table.

use std::collections::BTreeSet;

use super::functions::is_call;
use super::lexer::Dialect;
use super::quote;
use super::text::{Span, Text};

/// The words that start such a statement, or a subquery.
const STARTS: &[&str] = &[
    "SELECT", "INSERT", "REPLACE", "UPDATE", "DELETE", "WITH", "TABLE", "CALL", "SHOW", "DESCRIBE",
    "EXPLAIN",
];
/// What the user variables start with that stand for a program's own.
const LOCAL: &str = "local ";

/// Where the body starts in what `SHOW CREATE PROCEDURE` or `FUNCTION` prints: at the first line after
/// the parameters that is not indented.
pub fn start_in_routine(text: &Text<'_>) -> Option<usize> {
    let parameters = (0..text.len()).find(|&at| text.is(at, "("))?;
    let starts_line = |at: &usize| {
        text.request.get((text.tokens[*at].start as usize).wrapping_sub(1)) == Some(&b'\n')
    };
    (text.step(parameters)..text.len()).find(starts_line)
}

/// Whether the arguments of a CALL have no function, subquery or assignment.
pub fn has_plain_arguments(text: &Text<'_>) -> bool {
    let count = |word| (0..text.len()).filter(|&at| text.is(at, word)).count();
    count("(") == 1 && count(":=") == 0
}

/// The program's variable that a user variable stands for in [`Body::statement`].
pub fn local_name(variable: &str) -> Option<&str> {
    variable.strip_prefix(LOCAL)
}

pub struct Body<'a> {
    text: Text<'a>,
    /// Each statement or subquery that is inside no other, and each call of a routine outside those.
    pub pieces: Vec<Span>,
    /// Its parameters and variables, in lower case.
    locals: BTreeSet<String>,
    is_trigger: bool,
}

/// The name at this token in lower case, unless it is part of a dotted one or is called.
fn lone_name(text: &Text<'_>, at: usize) -> Option<String> {
    let is_alone = !text.follows(at, &["."]) && !text.is_any(at + 1, &[".", "("]);
    Some(text.name(at).filter(|_| is_alone)?.to_lowercase())
}

/// The tokens of the names in a list that starts here.
fn listed(text: &Text<'_>, first: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(first), |&at| {
        Some(text.past_name(at) + 1).filter(|&next| text.is(next - 1, ",") && next > at + 1)
    })
}

impl<'a> Body<'a> {
    /// A trigger has no `parameters`.
    pub fn new(
        text: Text<'a>,
        parameters: Option<&[&str]>,
        is_routine: impl Fn(&str) -> bool,
    ) -> Self {
        let (mut pieces, mut at) = (Vec::new(), 0);
        while at < text.len() {
            let is_function = text.is_any(at, &["INSERT", "REPLACE"]) && text.is(at + 1, "(");
            let end = if text.is_any(at, STARTS) && !is_function && !text.is(at + 1, "CONSISTENT") {
                text.outermost(at..text.len()).find(|&end| text.is_any(end, &[";", ")"]))
            } else if is_call(&text, at)
                && text.name(at).is_some_and(|name| is_routine(&name.to_lowercase()))
            {
                Some(text.step(at + 1))
            } else {
                at += 1;
                continue;
            };
            let start = if text.follows(at, &["."]) { at.saturating_sub(2) } else { at };
            at = end.unwrap_or(text.len());
            pieces.push(start..at);
        }
        let given = parameters.into_iter().flatten().map(|name| name.to_lowercase());
        let mut body =
            Self { text, pieces, locals: given.collect(), is_trigger: parameters.is_none() };
        body.locals.extend(Vec::from_iter(body.named_after("DECLARE")));
        body
    }

    pub fn dialect(&self) -> Dialect {
        self.text.dialect
    }

    fn named_after(&self, word: &str) -> impl Iterator<Item = String> {
        let text = &self.text;
        let lists = (0..text.len()).filter(move |&at| text.is(at, word));
        lists
            .flat_map(|at| listed(text, at + 1))
            .filter_map(|at| Some(text.name(at)?.to_lowercase()))
    }

    /// Whether a parameter may come to hold another value. `is_input` says that a procedure only reads
    /// its argument of that number.
    pub fn may_change(&self, name: &str, is_input: impl Fn(&str, usize) -> bool) -> bool {
        let text = &self.text;
        let is_it = |at| lone_name(text, at).as_deref() == Some(name);
        let is_tested = |at| {
            text.follows(at, &["IF", "ELSEIF", "WHEN", "WHILE", "UNTIL", "AND", "OR", "NOT", "("])
        };
        let is_set = |at: usize| {
            is_it(at)
                && text.is_any(at + 1, &["=", ":="])
                && !is_tested(at)
                && !self.pieces.iter().any(|piece| piece.contains(&at))
        };
        let is_output = |piece: &Span| {
            let Some((procedure, open)) =
                text.object(piece.start + 1).filter(|_| text.is(piece.start, "CALL"))
            else {
                return false;
            };
            let arguments =
                text.list(text.inside(open).unwrap_or_default()).into_iter().enumerate();
            let mut bare = arguments.map(|(number, span)| (number, text.unbracketed(span)));
            bare.any(|(number, span)| {
                span.len() == 1
                    && is_it(span.start)
                    && !is_input(&procedure.name.to_lowercase(), number)
            })
        };
        self.named_after("DECLARE").chain(self.named_after("INTO")).any(|own| own == name)
            || (0..text.len()).any(is_set)
            || self.pieces.iter().any(is_output)
    }

    /// A piece as a statement of its own. User variables stand for the program's, and for the columns
    /// of `NEW` and `OLD`.
    pub fn statement(&self, piece: &Span) -> Vec<u8> {
        let text = &self.text;
        let is_insert = text.is_any(piece.start, &["INSERT", "REPLACE"]);
        let is_query = text.is_any(piece.start, &["SELECT", "WITH"]);
        let outermost = BTreeSet::from_iter(text.outermost(piece.clone()));
        // Here a name is a column's or a table's, even if a variable has it too.
        let column_list = outermost
            .iter()
            .copied()
            .take_while(|&at| !text.is_any(at, &["VALUES", "VALUE", "SET", "SELECT"]));
        let column_list = column_list.filter(|_| is_insert).find_map(|at| text.inside(at));
        let column_list =
            column_list.filter(|list| !text.is_any(list.start, &["SELECT", "WITH", "("]));
        let is_column = |at: usize| {
            text.follows(at, &["AS", "FROM", "JOIN", "INTO", "UPDATE"])
                || (text.follows(at, &["("]) && text.follows(at - 1, &["USING"]))
                || column_list.as_ref().is_some_and(|list| list.contains(&at))
                || (outermost.contains(&at)
                    && text.follows(at, &["SET", ","])
                    && text.is_any(at + 1, &["=", ":="]))
        };
        let mut sql = Vec::from(if text.is_any(piece.start, STARTS) { "" } else { "DO " });
        let mut at = piece.start;
        while at < piece.end {
            if at > piece.start && text.tokens[at - 1].end != text.tokens[at].start {
                sql.push(b' ');
            }
            let row = text.name(at).map(|name| name.to_lowercase()).filter(|name| {
                self.is_trigger
                    && ["new", "old"].contains(&name.as_str())
                    && text.is(at + 1, ".")
                    && !text.follows(at, &["."])
            });
            let (local, next) = match row.zip(text.name(at + 2)) {
                Some((row, column)) => (Some(format!("{row}.{}", column.to_lowercase())), at + 3),
                None => (
                    lone_name(text, at).filter(|name| self.locals.contains(name) && !is_column(at)),
                    at + 1,
                ),
            };
            if is_query && text.is(at, "INTO") && !text.is_any(at + 1, &["OUTFILE", "DUMPFILE"]) {
                at = listed(text, at + 1)
                    .last()
                    .map_or(next, |last| text.past_name(last).max(last + 1));
                continue;
            }
            match local {
                Some(name) => {
                    sql.extend(format!("@{}", quote::name(&format!("{LOCAL}{name}"))).bytes())
                }
                None => sql.extend(text.bytes(at)),
            }
            at = next;
        }
        sql
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn variables_hide_columns_only_in_expressions() {
        let sql = "begin declare n, m int; select a, b into n, @x from t where t.k = k; \
            if (select 1 from u where k = k) and f(k) then insert into t (k, n) values (k, n); end if; \
            update t set n = n + 1, m = replace(m, 'a', '') where id = k; set m = 1; call p(k, j); end";
        let lexed = Lexed::whole(sql, Dialect::default()).unwrap();
        let body = Body::new(lexed.text(), Some(&["K", "j", "m"]), |name| name == "f");
        let shown = |piece| {
            String::from_utf8(body.statement(piece))
                .unwrap()
                .replace("`local ", "")
                .replace('`', "")
        };
        assert_eq!(
            Vec::from_iter(body.pieces.iter().map(shown)),
            [
                "select a, b  from t where t.k = @k",
                "select 1 from u where @k = @k",
                "DO f(@k)",
                "insert into t (k, n) values (@k, @n)",
                "update t set n = @n + 1, m = replace(@m, 'a', '') where id = @k",
                "call p(@k, @j)"
            ]
        );
        let changes = ["k", "j", "m"].map(|name| body.may_change(name, |_, number| number == 0));
        assert_eq!(changes, [false, true, true]);
    }
}
