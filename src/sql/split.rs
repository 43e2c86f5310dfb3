//! Finds where each statement of a request ends. The `;` inside a stored program ends nothing.

use super::lexer::{Dialect, Kind, Token, TooManyTokens, lex};
use super::text::Text;

/// Lexes the statement that starts at `start` into `tokens`, without its `;`.
/// The second value is where the next statement starts, if there is one.
pub fn next_statement<'a>(
    request: &'a [u8],
    start: usize,
    dialect: Dialect,
    tokens: &'a mut Vec<Token>,
) -> Result<(Text<'a>, Option<usize>), TooManyTokens> {
    tokens.clear();
    let mut blocks = None;
    let mut stop = start;
    loop {
        let from = tokens.len();
        stop = lex(request, stop, dialect, tokens)?;
        let text = Text { request, start, end: stop, tokens, dialect };
        if text.len() == from || !text.is(text.len() - 1, ";") {
            return Ok((Text { request, start, end: stop, tokens, dialect }, None));
        }
        if from == 0 && super::ddl::defines_program(&text) {
            blocks = Some(Blocks::default());
        }
        if blocks.as_mut().is_none_or(|blocks| blocks.all_closed_after(&text, from)) {
            break;
        }
    }
    let versioned = tokens.pop().is_some_and(|semicolon| semicolon.versioned);
    let rest = request.get(stop..).unwrap_or_default();
    let is_filler = |byte: &u8| byte.is_ascii_whitespace() || *byte == b';';
    if versioned && let [b'*', b'/', after @ ..] = rest.trim_ascii_start() {
        let end = request.len() - after.len();
        let next = after.iter().position(|byte| *byte == b';').map(|at| end + at + 1);
        let next = next.filter(|_| !after.iter().all(is_filler));
        return Ok((Text { request, start, end, tokens, dialect }, next));
    }
    let next = (!rest.iter().all(is_filler)).then_some(stop);
    Ok((Text { request, start, end: stop - 1, tokens, dialect }, next))
}

/// A statement that owns its text and tokens.
#[derive(Debug, Clone)]
pub struct Lexed {
    sql: Vec<u8>,
    tokens: Vec<Token>,
    dialect: Dialect,
    end: usize,
    /// Whether another statement followed it.
    pub has_more: bool,
}

impl Lexed {
    pub fn new(sql: impl Into<Vec<u8>>, dialect: Dialect) -> Result<Self, TooManyTokens> {
        let (sql, mut tokens) = (sql.into(), Vec::new());
        let (Text { end, .. }, next) = next_statement(&sql, 0, dialect, &mut tokens)?;
        let has_more = next.is_some_and(|next| !is_blank(&sql, next, dialect));
        Ok(Self { sql, tokens, dialect, end, has_more })
    }

    /// Keeps every `;` and what follows it, as the body of a stored program needs.
    pub fn whole(sql: impl Into<Vec<u8>>, dialect: Dialect) -> Result<Self, TooManyTokens> {
        let (sql, mut tokens, mut end) = (sql.into(), Vec::new(), 0);
        while end < sql.len() {
            end = lex(&sql, end, dialect, &mut tokens)?;
        }
        Ok(Self { sql, tokens, dialect, end, has_more: false })
    }

    pub fn text(&self) -> Text<'_> {
        Text {
            request: &self.sql,
            start: 0,
            end: self.end,
            tokens: &self.tokens,
            dialect: self.dialect,
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.sql.len() + size_of_val(self.tokens.as_slice())
    }
}

/// Whether only comments stand from `start` on.
pub fn is_blank(request: &[u8], start: usize, dialect: Dialect) -> bool {
    let mut tokens = Vec::new();
    lex(request, start, dialect, &mut tokens).is_ok() && tokens.is_empty()
}

#[derive(Debug, PartialEq, Eq)]
enum Open {
    Case,
    /// A `WHEN` or `ELSEIF` whose `THEN` is still to come.
    Condition,
    Other,
}

/// The compound statements that are open.
#[derive(Debug, Default)]
struct Blocks(Vec<Open>);

impl Blocks {
    fn all_closed_after(&mut self, text: &Text<'_>, from: usize) -> bool {
        let open = &mut self.0;
        // Brackets hold only expressions, and there BEGIN and END may be names.
        for at in text.outermost(from..text.len()).filter(|&at| !text.follows(at, &["END"])) {
            let used_as_name = text.follows(at, &["SELECT", "DECLARE", "BY", "AS", "INTO"])
                || (text.kind(at + 1) == Some(Kind::Symbol) && !text.is(at + 1, "("))
                || (at > 0
                    && text.kind(at - 1) == Some(Kind::Symbol)
                    && !text.follows(at, &[";", ")", ":"]));
            match text.keyword(at).as_str() {
                "BEGIN" if !used_as_name => open.push(Open::Other),
                "LOOP" | "WHILE" => open.push(Open::Other),
                "REPEAT" if !text.is(at + 1, "(") => open.push(Open::Other),
                "CASE" => open.push(Open::Case),
                "WHEN" | "ELSEIF" => open.push(Open::Condition),
                "THEN" if open.last() == Some(&Open::Condition) => drop(open.pop()),
                // IF is a function and part of IF EXISTS too; only the statement has a THEN.
                "THEN" => open.push(Open::Other),
                "END"
                    if text.follows(at, &[";", "BEGIN"])
                        || text.is(at + 1, "REPEAT")
                        || open.last() == Some(&Open::Case) =>
                {
                    open.pop();
                }
                _ => {}
            }
        }
        open.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statements(sql: &str) -> Vec<String> {
        let (mut found, mut next, mut tokens) = (Vec::new(), Some(0), Vec::new());
        while let Some(start) = next {
            let (text, after) =
                next_statement(sql.as_bytes(), start, Dialect::default(), &mut tokens).unwrap();
            found.push(String::from_utf8_lossy(text.sql()).trim().to_owned());
            next = after;
        }
        found
    }

    #[test]
    fn a_stored_program_is_one_statement() {
        for program in [
            "create procedure p() begin select begin, end from t; end",
            "create procedure p() select case when a then if(b, 1, 2) end",
            "create definer=`a`@`%` trigger t before insert on x for each row if (a) then set b=1; elseif c then set b=2; end if",
            "create procedure p() l: begin declare exit handler for 1 begin end; repeat do 1; until a end repeat; \
             case a when 1 then if b then leave l; end if; else while c do do 1; end while; end case; end l",
            "create table t (begin int)",
        ] {
            assert_eq!(statements(&format!("{program}; select ';'; ;")), [program, "select ';'"]);
        }
    }
}
